"""Which layers and positions decide the answer's first digit or, if that is one token, the whole answer.

The tables and the chart are those of `sweep`, in `patching/sweeps.py`.
"""

from dataclasses import replace

import pandas as pd

import interp
from interp.studies.common.addition import first_written_place, token_at
from interp.studies.common.causal import split_sums, unless_too_few
from interp.studies.common.phrases import percent
from interp.studies.common.selection import pair_groups

READING = (
    "Each cell replaces one state of the base problem with the source's. Dark cells hold what decides the answer, "
    "so the picture shows where that moves from the operands to the last position. The table has the intervals."
)
CAPTIONS = {
    "main": "Look for where the dark cells jump from the operands to the last position. Each cell copies one "
    "state from a source problem into the base, and dark means that the answer follows.",
}


@interp.study(captions=CAPTIONS)
@unless_too_few("site", "layer", "position", "effect")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Pair solved sums whose answers differ in the first digit, and patch the stream at each layer and position."""
    sums = split_sums(model, settings)
    first_digit = replace(interp.Feature.answer_digit(first_written_place(settings, sums.pool)), operators=(sums.op,))
    n = settings.pairs or settings.by_preset(12, 100)
    usable = sums.usable(interp.feature_pairs(sums.test, first_digit, 4 * n, seed=settings.seed))
    pairs = usable.pairs[:n]
    sweep = interp.patching.sweep(model, pairs, layers=settings.layers, seed=settings.seed, **settings.format)

    slot = token_at(interp.tokens(model, pairs[0][1], **settings.format), first_digit.at).label
    counts = sums.counts | {"misaligned": usable.misaligned, "unsolved": usable.unsolved}
    meta = {**sweep.meta, **sums.meta, "counts": counts, "slot": slot}
    return interp.Result(
        "patching",
        sweep.table,
        meta,
        sweep.tables,
        sweep.charts,
        findings(sweep.tables["pairs"], slot, sums.one_token),
        READING,
    )


def arrival(by_pair: pd.DataFrame, slot: str) -> tuple[int, pd.Series] | None:
    """The first layer at which patching this position clearly moves the answer past halfway, and the effects there."""
    by_layer = by_pair[by_pair.position == slot].groupby("layer")
    for layer, rows in by_layer:
        if interp.intervals.mean("effect", rows.effect, pairs=pair_groups(rows), among=by_layer.ngroups)["low"] > 0.5:
            return layer, rows.effect
    return None


def findings(by_pair: pd.DataFrame, slot: str, one_token: bool) -> list[str]:
    """`slot` is the position that predicts the first digit. A sign or padding puts it after the last one."""
    where = "the last position" if slot == "last" else "its answer position"
    decided = "between two one-token answers" if one_token else "the answer's first digit"
    if (found := arrival(by_pair, slot)) is None:
        return [f"In none of these layers does patching {where} clearly move the answer past halfway to the source's."]
    layer, effects = found
    return [
        f"Enough to decide {decided} reaches {where} at layer {layer}: patching that whole state moves "
        f"the logit difference {percent(effects.mean())} of the way to the source's, in {len(effects)} pairs of solved "
        "problems. At no earlier layer is it clearly past halfway."
    ]


@run.headline
def deciding_layer(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    found = arrival(result.tables["pairs"], result.meta["slot"])
    title = "The first layer at which the answer's first token is decided at its position"
    chart = interp.charts.Curves(y="layer", title=title, limits=(0, result.meta["n_layers"]))
    return pd.DataFrame({"layer": [float("nan") if found is None else found[0]]}), chart
