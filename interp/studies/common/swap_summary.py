"""The result of `carry-swap` or `digit-swap`: the protocol's tables for each feature, as charts and sentences."""

from collections.abc import Mapping

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS, peak
from interp.studies.common.causal import Data, TooFew, stacked
from interp.studies.common.swap_protocol import Swap

COLUMNS = ("place", "layer", "direction", "n", "counterfactual", "base", "source", "kept")


def swap_study(
    data: Data, features: Mapping[str, tuple[interp.Feature, interp.Feature | None]], n: int, das_layers: int
) -> interp.Result:
    """Each feature comes with its like in another column, and is keyed by what the `place` column calls it."""
    parts, findings, gaps, left_out = {}, [], [], {}
    for place, (feature, other) in features.items():
        try:
            swap = Swap(data, feature, n, das_layers)
        except TooFew as reason:
            gaps.append(str(reason))
            continue
        rates, whole, (transfer, untested) = swap.rates(), swap.whole_answer(), swap.transfer(other)
        parts[place] = {"": rates, "readable-versus-used": swap.readable_versus_used(), "whole-answer": whole}
        parts[place] |= {"transfer": transfer, "pairs": swap.result.tables["pairs"]}
        left_out[place] = swap.result.meta["left_out"]
        findings.append(_finding(feature, rates, whole))
        if untested:
            gaps.append(f"Too few problems are solved to test the {feature.name} on: {', '.join(untested)}.")
    if not parts:
        raise TooFew(" ".join(gaps) or "The answers are too short to have this feature.")

    reading = (
        "A probe shows that a feature is there. The swap gives the base problem the source's value along one "
        "subspace: only if the answer then changes as arithmetic says it should is the feature used there."
    )
    meta = {"counts": data.counts, "left_out": left_out, "seeds": list(data.settings.probing["seeds"])}
    tables = stacked(parts)
    return interp.Result("swap", tables.pop(""), meta, tables, _charts(), findings + gaps, reading)


def _charts() -> list[interp.charts.Chart]:
    labels = {
        "counterfactual": "becomes the counterfactual",
        "source": "copies the source",
        "kept": "same-feature pairs kept",
        "control": "DAS on shuffled targets",
    }
    return [
        interp.charts.Curves(
            name="readable-versus-used",
            table="readable-versus-used",
            y="rate",
            hue=["signal"],
            panels=["feature"],
            references=list(CONTROLS),
            title="Readable versus used",
            labels={"rate": "accuracy, or share moved", **CONTROLS},
        ),
        interp.charts.Curves(
            y="counterfactual",
            beside=["source", "kept"],
            hue=["direction"],
            panels=["feature"],
            references=["control"],
            title="Swapping along each direction",
            labels=labels,
        ),
        interp.charts.Bars(
            name="transfer",
            table="transfer",
            x="test",
            y="counterfactual",
            hue=["kind"],
            panels=["fitted"],
            title="The best direction and layer, tested elsewhere",
            labels=labels | {"test": ""},
        ),
    ]


def _finding(feature: interp.Feature, table: pd.DataFrame, whole: pd.DataFrame) -> str:
    best = table[table.best].iloc[0]
    there = table[table.layer == best.layer].set_index("direction").counterfactual
    others = whole.set_index("direction").others_kept[best.direction]
    mean_diff = peak(table[table.direction == "mean-diff"], "counterfactual")
    return (
        f"Swapping the {feature.name} at layer {best.layer} along the best direction ({best.direction}, rank "
        f"{best['rank']}) gives the counterfactual digit in {best.counterfactual:.0%} of {best.n} pairs, against "
        f"{there['probe']:.0%} along the probe's and {there['random']:.0%} along a random one. The mean difference "
        f"peaks at {mean_diff.counterfactual:.0%} (layer {mean_diff.layer}). Control pairs keep their digit in "
        f"{best.kept:.0%}, and the answer's other digits survive in {others:.0%}."
    )
