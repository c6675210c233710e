"""The result of `carry-swap` or `digit-swap`: the protocol's tables as sentences, charts and a verdict."""

from collections.abc import Mapping

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS, peak
from interp.studies.common.causal import SplitSums, by_place
from interp.studies.common.claims import Verdict, above, all_of, weakest
from interp.studies.common.swap_protocol import Swap

COLUMNS = ("place", "layer", "direction", "n", "counterfactual", "base", "source", "kept")
READING = (
    "A probe shows that a feature is there. The swap gives the base problem the source's value along one "
    "subspace: only if the answer then changes as arithmetic says it should is the feature used there."
)
USED_RULE = (
    "Along the direction chosen on other pairs, most answers become the counterfactual, more than at random, "
    "and most control pairs are kept."
)


def swap_result(sums: SplitSums, swaps: Mapping[str, Swap], gaps: list[str]) -> interp.Result:
    """The keys of `swaps` become the column `place`."""
    table = by_place({place: swap.rates for place, swap in swaps.items()})
    names = next(iter(swaps.values())).tables
    tables = {name: by_place({place: swap.tables[name] for place, swap in swaps.items()}) for name in names}
    left_out = {place: swap.left_out for place, swap in swaps.items()}
    meta = {"counts": sums.counts, "left_out": left_out, "seeds": list(sums.settings.probing["seeds"])}
    return interp.Result("swap", table, meta, tables, charts(), findings(table, tables["whole-answer"]) + gaps, READING)


def findings(table: pd.DataFrame, whole_answer: pd.DataFrame) -> list[str]:
    others_kept = whole_answer.set_index(["place", "direction"]).others_kept
    sentences = []
    for place, rows in table.groupby("place", sort=False):
        best = rows[rows.best].iloc[0]
        there = rows[rows.layer == best.layer].set_index("direction").counterfactual
        mean_diff = peak(rows[rows.direction == "mean-diff"], "counterfactual")
        sentences.append(
            f"Swapping the {best.feature} at layer {best.layer} along the best direction ({best.direction}, rank "
            f"{best['rank']}) gives the counterfactual digit in {best.counterfactual:.0%} of {best.n} pairs, against "
            f"{there['probe']:.0%} along the probe's and {there['random']:.0%} along a random one. The mean difference "
            f"peaks at {mean_diff.counterfactual:.0%} (layer {mean_diff.layer}). Control pairs keep their digit in "
            f"{best.kept:.0%}, and the answer's other digits survive in {others_kept[place, best.direction]:.0%}."
        )
    return sentences


def charts() -> list[interp.charts.Chart]:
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


def each_is_used(table: pd.DataFrame) -> Verdict:
    """`USED_RULE`, for every place."""
    at_random = table[table.direction == "random"].set_index(["place", "layer"])
    verdicts = []
    for best in table[table.best].itertuples():
        random = at_random.loc[best.place, best.layer]
        most_move = above(best.low, best.high, 0.5)
        controls_stay = above(best.kept_low, best.kept_high, 0.5)
        beats_random = above(best.low, best.high, random.high)
        numbers = (
            f"{best.place}: {best.counterfactual:.2f} at layer {best.layer} "
            f"(kept {best.kept:.2f}, random {random.counterfactual:.2f})"
        )
        verdicts.append(Verdict(weakest([most_move, controls_stay, beats_random]), numbers))
    return all_of(verdicts)
