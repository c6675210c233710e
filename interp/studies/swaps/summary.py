"""The result of a swap study: the protocol's tables as sentences and charts."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS
from interp.studies.common.causal import FEWEST, SplitSums, by_place
from interp.studies.common.phrases import in_words
from interp.studies.swaps.protocol import SwapFindings
from interp.studies.swaps.verdicts import das_is_borne_out, rows_of

COLUMNS = ("place", "layer", "direction", "n", "counterfactual", "base", "source", "kept")
READING = (
    "A probe shows that a feature can be predicted, if only from the operands' digits. The swap gives the base "
    "problem the source's value along one subspace, at one position: if the answer then changes as arithmetic says "
    "it should, that subspace is used there. It may hold a graded quantity, such as the column's sum, from which the "
    "feature is made later. A rate is an average over all pairs, and may be lower where the source's column is near "
    "the threshold."
)
CAPTIONS = {
    "readable-versus-used": "Look for layers where a swap is above the random swap of the same size. A probe that is "
    "high earlier shows a feature of the model's own only where it beats the probe on the operands' digits.",
    "main": "Look for a direction that is high on the left, low in the middle and high on the right. It then moves "
    "the one feature, without copying the source's answer or spoiling pairs that should not change.",
    "sizes": "Look for directions whose patches are far smaller than the rest. Such a patch can do nothing even along "
    "a direction that is used.",
    "positions": "Look for the layer at which one position stops working and another starts: the feature moves "
    "between tokens there. If the other digits do not survive, the swap changes more than the feature.",
    "transfer": "Look for bars that stay high away from the sums that the direction was fitted on, while their random "
    "controls stay low.",
}
TERMS = {
    "Unfiltered sources": "sources that the model need not get right. Otherwise both sums of a pair are ones that it "
    "solves.",
    "Decoy": "a variable that often goes with the carry, such as a large digit, and could be mistaken for it.",
}


def swap_result(
    sums: SplitSums, places: Iterable[str], swaps: Mapping[str, SwapFindings], gaps: list[str]
) -> interp.Result:
    """Stack the findings of each place. Any of `places` that is missing from `swaps` is recorded as untested."""
    table = by_place({place: swap.rates for place, swap in swaps.items()})
    names = next(iter(swaps.values())).tables
    tables = {name: by_place({place: swap.tables[name] for place, swap in swaps.items()}) for name in names}
    meta = {
        **sums.meta,
        "left_out": {place: swap.left_out for place, swap in swaps.items()},
        "untested_places": [place for place in places if place not in swaps],
        "seeds": list(sums.settings.probing["seeds"]),
    }
    sentences = []
    for best in table[table.best].itertuples():
        sentences += [
            about_the_best(best, tables, sums.one_token),
            about_decoys(best, tables["decoys"]),
            about_the_others(best, table, tables["pairs"]),
        ]
        sentences += about_positions(best, tables["best-positions"], tables["positions"], sums.one_token)
    return interp.Result("swap", table, meta, tables, charts(tables), sentences + gaps, READING)


def about_the_best(best: Any, tables: Mapping[str, pd.DataFrame], one_token: bool) -> str:
    scored = "answer" if one_token else "digit"
    solved, unfiltered = rows_of(tables["sources"], best).itertuples()
    others_kept = rows_of(tables["whole-answer"], best).others_kept.item()
    return (
        f"Swapping the {best.feature} at {in_words(best.position, one_token)}, at the layer and along the direction "
        f"chosen on other pairs (layer {best.layer}, {best.direction}, rank {best.rank}), gives the counterfactual "
        f"{scored} in {best.counterfactual:.0%} of {best.n} pairs of solved problems, and in "
        f"{unfiltered.counterfactual:.0%} of {unfiltered.n} with unfiltered sources. A random patch of the same size "
        f"gives {solved.matched:.0%}. Control pairs keep their {scored} in {best.kept:.0%}, and the answer's other "
        f"digits survive in {others_kept:.0%}."
    )


def about_decoys(best: Any, decoys: pd.DataFrame) -> str:
    sentences = []
    for row in rows_of(decoys, best).itertuples():
        if row.n < FEWEST:
            sentences.append(f"Too few pairs tell the {best.feature} from the decoy [{row.rival}].")
            continue
        idle = " (a swap that does nothing would score 50%)" if 0 < row.n_differs < row.n else ""
        sentences.append(
            f"On {row.n} pairs where the decoy [{row.rival}] disagrees, {row.follows_feature:.0%} of answers follow "
            f"the {best.feature}{idle} and {row.follows_rival:.0%} the decoy; the model itself solves "
            f"{row.solved:.0%} of their sources."
        )
    return " ".join(sentences)


def about_the_others(best: Any, table: pd.DataFrame, by_pair: pd.DataFrame) -> str:
    rows = table[table.place == best.place]
    mean_diff, pattern = (rows[rows.chosen & (rows.direction == name)].iloc[0] for name in ("mean-diff", "pattern"))
    weights = rows[(rows.direction == "probe") & (rows.layer == pattern.layer)].iloc[0]
    sentence = (
        f"At that position the mean difference moves {mean_diff.counterfactual:.0%} (layer {mean_diff.layer}). What "
        f"the probe reads moves {pattern.counterfactual:.0%} when written along its pattern (layer {pattern.layer}, "
        f"patch size {pattern.patch_size:.3g}), and {weights.counterfactual:.0%} along its weights (patch size "
        f"{weights.patch_size:.3g})."
    )
    if best.direction == "das" and not das_is_borne_out(table, by_pair, best):
        sentence += " DAS's controls do not bear it out, so it may have found a path that the model never takes."
    return sentence


def about_positions(best: Any, chosen: pd.DataFrame, by_layer: pd.DataFrame, one_token: bool) -> list[str]:
    sentences = []
    for row in chosen[(chosen.place == best.place) & (chosen.position != best.position)].itertuples():
        tried = by_layer[(by_layer.place == row.place) & (by_layer.position == row.position)]
        start = f"At {in_words(row.position, one_token)}, the mean difference for the {row.feature} moves"
        most = tried.layer[tried.counterfactual > 0.5]
        if most.empty:
            sentences.append(
                f"{start} at most {tried.counterfactual.max():.0%} of {row.n} pairs at the {len(tried)} layers tried, "
                f"with patches of size up to {tried.patch_size.max():.3g}."
            )
        else:
            sentences.append(
                f"{start} most of {row.n} pairs at {len(most)} of the {len(tried)} layers tried, from {most.min()} to "
                f"{most.max()}. At the best (mostly layer {row.layer}) it moves {row.counterfactual:.0%}, and "
                f"{row.whole:.0%} with the other digits intact. A random patch of that size moves {row.matched:.0%}."
            )
    return sentences


def charts(tables: Mapping[str, pd.DataFrame]) -> list[interp.charts.Chart]:
    labels = {
        "counterfactual": "becomes the counterfactual",
        "source": "copies the source",
        "kept": "same-feature pairs kept",
        "whole": "and the other digits survive",
        "control": "DAS on shuffled targets",
    }
    # Patches along these two are too small to show anything. The second figure has them, beside their sizes.
    tiny = ("swap along the probe", "swap along a random direction")
    signals = [signal for signal in tables["readable-versus-used"].signal.unique() if signal not in tiny]
    by_direction: dict[str, Any] = {"hue": ["direction"], "panels": ["feature"]}
    return [
        interp.charts.Curves(
            name="readable-versus-used",
            table="readable-versus-used",
            y="rate",
            where={"signal": signals},
            hue=["signal"],
            panels=["panel"],
            references=list(CONTROLS),
            title="What a probe predicts, and what a swap moves",
            labels={"rate": "accuracy, or share moved", **CONTROLS},
        ),
        interp.charts.Curves(
            y="counterfactual",
            beside=["source", "kept"],
            references=["control"],
            title="Swapping along each direction, at the feature's own position",
            labels=labels,
            **by_direction,
        ),
        interp.charts.Curves(
            name="sizes",
            table="sizes",
            y="patch_size",
            limits=None,
            title="The size of each patch (matched lies on mean-diff)",
            labels={"patch_size": "mean length of the change"},
            **by_direction,
        ),
        interp.charts.Curves(
            name="positions",
            table="positions",
            y="counterfactual",
            beside=["whole", "kept"],
            hue=["position"],
            panels=["feature"],
            title="Swapping along the mean difference at each position",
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


def best_swap(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    best = result.table[result.table.best][["place", "direction"]]
    title = "The swap, at the layer and along the direction chosen on other pairs"
    labels = {"counterfactual": "share of answers moved", "matched": "random swap of the same size"}
    chart = interp.charts.Curves(
        y="counterfactual", hue=["feature"], references=["matched"], title=title, labels=labels
    )
    return best.merge(result.tables["sources"].query("sources == 'solved'")), chart
