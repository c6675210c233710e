"""The result of a swap study: the protocol's tables as sentences and charts."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS
from interp.studies.common.causal import FEWEST, SplitSums, by_place
from interp.studies.common.phrases import RANDOM_CHANGE, SWAPS, in_words, percent, span
from interp.studies.swaps.protocol import ON_TEST_PAIRS, Hypothesis, SwapFindings
from interp.studies.swaps.verdicts import das_is_borne_out, rows_of
from interp.studies.tested import TESTED_SUMS, Tested, tested_sums

COLUMNS = ("place", "layer", "direction", "n", "counterfactual", "base", "source", "kept")
READING = (
    "A probe shows that a feature can be predicted, if only from the operands' digits. The swap gives the base "
    "problem the source's value along one subspace, at one position: if the answer then changes as arithmetic says "
    "it should, that subspace is used there. It may hold a graded quantity, such as the column's sum, from which the "
    "feature is made later."
)
CAPTIONS = {
    "readable-versus-used": "Look for layers where a swap is above the random change as large. A probe that is "
    "high earlier shows a feature of the model's own only where it beats the probe on the input digits.",
    "main": "Look for a direction that gives the counterfactual and does not copy the source's answer. It then moves "
    "the one feature, and not the whole problem.",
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
    sums: SplitSums, hypotheses: Mapping[str, Hypothesis], swaps: Mapping[str, SwapFindings], gaps: list[str]
) -> interp.Result:
    """Stack the findings of each place. Any hypothesis that is missing from `swaps` is recorded as untested."""
    table = by_place({place: swap.rates for place, swap in swaps.items()})
    names = next(iter(swaps.values())).tables
    tables = {name: by_place({place: swap.tables[name] for place, swap in swaps.items()}) for name in names}
    trials = (one for place, swap in swaps.items() for one in _decoded(sums, hypotheses[place].feature, swap))
    tables[TESTED_SUMS] = tested_sums(sums.settings, trials)
    meta = {
        **sums.meta,
        "left_out": {place: swap.left_out for place, swap in swaps.items()},
        "untested_places": [place for place in hypotheses if place not in swaps],
        "seeds": list(sums.settings.probing["seeds"]),
    }
    sentences = []
    for best in table[table.best].itertuples():
        sentences += [
            about_the_best(best, tables, sums.one_token),
            about_decoys(best, tables["decoys"]),
            about_the_others(best, table, tables["pairs"]),
        ]
        if "positions" in tables:
            sentences += about_positions(best, tables["best-positions"], tables["positions"], sums.one_token)
    is_screened = table.layer.nunique() < tables["screen"].layer.nunique()
    return interp.Result("swap", table, meta, tables, charts(tables, is_screened), sentences + gaps, READING)


def _decoded(sums: SplitSums, feature: interp.Feature, swap: SwapFindings) -> Iterator[Tested]:
    """Every test pair under the best swap, with the whole answer that the model then wrote."""
    named, pairs = {str(problem): problem for problem in sums.test}, swap.tables["whole-answer-pairs"]
    for row in pairs[pairs.direction == swap.best.name].itertuples():
        base, source = named[row.base_problem], named[row.source_problem]
        edit = f"{feature.name} from {source}, layer {row.layer}" + (
            "" if row.differs else " (control: it is the same)"
        )
        predicted = feature.counterfactual(base, source) if row.differs else base.answer
        yield Tested(base, base.answer, edit, predicted, row.written)


def about_the_best(best: Any, tables: Mapping[str, pd.DataFrame], one_token: bool) -> str:
    scored = "answer" if one_token else "digit"
    solved, unfiltered = rows_of(tables["sources"], best).itertuples()
    others_kept = rows_of(tables["whole-answer"], best).others_kept.item()
    return (
        f"Swapping the {best.feature} at {in_words(best.position, one_token)}, at the layer and along the direction "
        f"chosen on other pairs (layer {best.layer}, {best.direction}, rank {best.rank}), gives the counterfactual "
        f"{scored} in {percent(best.counterfactual)} of {best.n} pairs of solved problems, and in "
        f"{percent(unfiltered.counterfactual)} of {unfiltered.n} with unfiltered sources. A random change as large "
        f"gives {percent(solved.matched)}. Control pairs keep their {scored} in {percent(best.kept)}, and the answer's "
        f"other digits survive in {percent(others_kept)}."
    )


def about_decoys(best: Any, decoys: pd.DataFrame) -> str:
    sentences = []
    for row in rows_of(decoys, best).itertuples():
        if row.n < FEWEST:
            sentences.append(f"Too few pairs tell the {best.feature} from the decoy [{row.rival}].")
            continue
        idle = " (a swap that does nothing would score 50%)" if 0 < row.n_differs < row.n else ""
        sentences.append(
            f"On {row.n} pairs where the decoy [{row.rival}] disagrees, {percent(row.follows_feature)} of answers "
            f"follow the {best.feature}{idle} and {percent(row.follows_rival)} the decoy; the model itself solves "
            f"{percent(row.solved)} of their sources."
        )
    return " ".join(sentences)


def about_the_others(best: Any, table: pd.DataFrame, by_pair: pd.DataFrame) -> str:
    rows = table[table.place == best.place]
    mean_diff, pattern = (rows[rows.chosen & (rows.direction == name)].iloc[0] for name in ("mean-diff", "pattern"))
    weights = rows[(rows.direction == "probe") & (rows.layer == pattern.layer)].iloc[0]
    sentence = (
        f"At that position the mean difference moves {percent(mean_diff.counterfactual)} (layer {mean_diff.layer}). "
        f"What the probe reads moves {percent(pattern.counterfactual)} when written along its pattern (layer "
        f"{pattern.layer}, patch size {pattern.patch_size:.3g}), and {percent(weights.counterfactual)} along its "
        f"weights (patch size {weights.patch_size:.3g})."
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
                f"{start} at most {percent(tried.counterfactual.max())} of {row.n} pairs at the {len(tried)} layers "
                f"tried, with patches of size up to {tried.patch_size.max():.3g}."
            )
        else:
            sentences.append(
                f"{start} most of {row.n} pairs at {len(most)} of the {len(tried)} layers tried, from {most.min()} to "
                f"{most.max()}. At the best (mostly layer {row.layer}) it moves {percent(row.counterfactual)}, and "
                f"{percent(row.whole)} with the other digits intact. A random change as large moves "
                f"{percent(row.matched)}."
            )
    return sentences


def charts(tables: Mapping[str, pd.DataFrame], is_screened: bool) -> list[interp.charts.Chart]:
    labels = {
        "counterfactual": "becomes the counterfactual",
        "source": "copies the source",
        "kept": "same-feature pairs kept",
        "whole": "and the other digits survive",
        "control": "control: DAS on shuffled targets",
    }
    by_direction: dict[str, Any] = {"hue": ["direction"], "panels": ["feature"]}
    if is_screened:
        main = interp.charts.Curves(
            table="screen",
            y="counterfactual",
            beside=["source"],
            title=f"Screening each direction, on {span(tables['screen'].n)} pairs",
            labels=labels,
            **by_direction,
        )
    else:
        main = interp.charts.Curves(
            y="counterfactual",
            beside=["source", "kept"],
            references=["control"],
            title="Swapping along each direction, at the feature's own position",
            labels=labels,
            **by_direction,
        )
    everywhere = [
        interp.charts.Curves(
            name="readable-versus-used",
            table="readable-versus-used",
            y="rate",
            hue=["signal"],
            panels=["panel"],
            references=list(CONTROLS),
            title="What a probe predicts, and what a swap moves" + on_few_pairs(tables["readable-versus-used"]),
            labels={"rate": "accuracy, or share moved", **CONTROLS},
        ),
        main,
        interp.charts.Curves(
            name="sizes",
            table="sizes",
            y="patch_size",
            limits=None,
            title="The size of each patch (the control lies on the mean difference)",
            labels={"patch_size": "mean length of the change"},
            **by_direction,
        ),
    ]
    if "positions" not in tables:
        return list(everywhere)
    return [
        *everywhere,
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


def on_few_pairs(curves: pd.DataFrame) -> str:
    """For a title: how many pairs the swaps' lines rest on, and how many the tested points."""
    lines, points = (span(curves.n[curves.signal == SWAPS["mean-diff"] + end]) for end in ("", ON_TEST_PAIRS))
    return f" ({lines} pairs)" if lines == points else f" (lines: {lines} pairs; points: {points} others)"


def best_swap(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    best = result.table[result.table.best][["place", "direction"]]
    title = "The swap, at the layer and along the direction chosen on other pairs"
    labels = {"counterfactual": "share of answers moved", "matched": RANDOM_CHANGE}
    chart = interp.charts.Curves(
        y="counterfactual", hue=["feature"], references=["matched"], title=title, labels=labels
    )
    return best.merge(result.tables["sources"].query("sources == 'solved'")), chart
