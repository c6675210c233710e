"""Which layers and positions decide the answer's first digit."""

from dataclasses import replace

import interp
from interp.studies.common.addition import places
from interp.studies.common.causal import Data, unless_too_few


@unless_too_few("site", "layer", "position", "effect")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    data = Data.of(model, settings)
    leading = interp.Feature.answer_digit(places(data.pool)[-1])
    n = settings.pairs or settings.by_preset(12, 100)
    usable = data.usable(interp.feature_pairs(data.test, leading, 4 * n, seed=settings.seed))
    result = interp.patching.sweep(
        model, usable.pairs[:n], layers=settings.layers, seed=settings.seed, **settings.format
    )

    last = result.table[result.table.position == "last"]
    moved = last[last.effect >= 0.5]
    finding = (
        f"What decides the answer's first digit reaches the last position at layer {moved.layer.min()}: patching "
        f"that one state there moves the answer {moved.effect.iloc[0]:.0%} of the way to the source's."
        if len(moved)
        else "In none of these layers does patching the last position move the answer halfway to the source's."
    )
    reading = (
        "Each cell replaces one state of the base problem with the source's. Dark cells hold what decides the answer, "
        "so the picture shows where that moves from the operands to the last position. The table has the intervals."
    )
    counts = data.counts | {"misaligned": usable.misaligned, "unsolved": usable.unsolved}
    return replace(result, meta={**result.meta, "counts": counts}, findings=[finding], reading=reading)
