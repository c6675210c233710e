"""The protocol of the swap studies: fit directions, screen for their layers, and only then test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS, peak, solved
from interp.studies.common.causal import SplitSums, TooFew, column_features
from interp.studies.common.decoys import large_digit
from interp.studies.common.phrases import PROBE, SWAPS
from interp.studies.common.screening import (
    LayerChoice,
    choose_layer,
    differing,
    mean_difference,
    screening_pairs,
    validation_pairs,
)
from interp.studies.swaps.elsewhere import by_position, transfer
from interp.studies.swaps.sizes import Sizes

Direction = interp.patching.Direction

ON_TEST_PAIRS = ", on the test pairs"
_DIRECTIONS = ("full", "mean-diff", "pattern", "das", "matched", "probe", "random")


@dataclass(frozen=True)
class Hypothesis:
    """The hypothesis that the model uses a feature, with the rivals and the positions that test it."""

    feature: interp.Feature
    decoys: Sequence[interp.Feature]
    """Variables that go with the feature, and might pass a swap in its place."""
    positions: Sequence[tuple[str, ...]]
    """Other positions at which the feature may be held. The tokens in a tuple are swapped together."""
    other_column: interp.Feature | None


@dataclass(frozen=True)
class SwapFindings:
    """What the protocol found for one feature."""

    rates: pd.DataFrame
    """Every direction on the test pairs: at the chosen layers or, in an exhaustive run, at all."""
    tables: dict[str, pd.DataFrame]
    left_out: int
    untested: list[str]
    """The transfer tests for which too few problems are solved."""
    best: Direction
    """The direction that did best on the validation pairs, at its layer."""


def column_hypotheses(sums: SplitSums) -> dict[str, Hypothesis]:
    """A hypothesis for the carry of the ones and of the tens or, in subtractions, for their borrows."""
    features = column_features(sums)
    hypotheses = {}
    for place, feature in features.items():
        all_have_it = place == "ones" or all(min(problem.operands) >= 10 for problem in sums.pool)
        hypotheses[place] = Hypothesis(
            feature,
            decoys=[large_digit(operand, place, sums.op) for operand in ("a", "b")],
            positions=[(f"a.{place}", f"b.{place}"), ("last",)] if all_have_it else [("last",)],
            other_column=features.get("tens" if place == "ones" else "ones"),
        )
    return hypotheses


def swap_each(
    sums: SplitSums, hypotheses: Mapping[str, Hypothesis], sizes: Sizes, share: float = 1.0
) -> tuple[dict[str, SwapFindings], list[str]]:
    """Test each hypothesis. Return the findings by its key, and a sentence for whatever could not be tested.

    This moves the study's progress bar by `share`.
    """
    swaps, gaps = {}, []
    for key, hypothesis in hypotheses.items():
        try:
            swaps[key] = swap(sums, hypothesis, sizes, share / len(hypotheses))
        except TooFew as reason:
            gaps.append(str(reason))
            continue
        if untested := ", ".join(swaps[key].untested):
            gaps.append(f"Too few problems are solved to test the {hypothesis.feature.name} on: {untested}.")
    if not swaps:
        raise TooFew(" ".join(gaps) or "The answers are too short to have this feature.")
    return swaps, gaps


def swap(sums: SplitSums, hypothesis: Hypothesis, sizes: Sizes, share: float) -> SwapFindings:
    settings, feature = sums.settings, hypothesis.feature
    test = sums.pairs(sums.test, feature, sizes.test_pairs)

    # Fit on some sums. On others, screen every layer, and choose each direction's layer and the best direction.
    probe = sums.direction(feature, "probe")
    of_mean_diff = mean_difference(sums, feature)
    of_pattern = choose_layer(sums, feature, probe.pattern(sums.training(feature)))
    mean_diff, pattern = of_mean_diff.direction, of_pattern.direction
    random, matched = mean_diff.random(settings.seed), mean_diff.matched(settings.seed)
    more = sums.interchange(screening_pairs(sums, feature), feature, ["full", matched], mean_diff.layers).table
    screen = pd.concat([of_mean_diff.screen, of_pattern.screen, more], ignore_index=True)
    interp.advance_study(0.4 * share)

    das, das_shuffled, scores = _learn_and_validate(sums, feature, of_mean_diff, sizes)
    chosen = {
        "mean-diff": mean_diff.select([of_mean_diff.layer]),
        "pattern": pattern.select([of_pattern.layer]),
        "das": das.select([int(peak(scores[scores.direction == "das"], "score").layer)]),
    }
    best = chosen[peak(scores, "score").direction]
    controls = [replace(one.matched(settings.seed), name=f"{name}-matched") for name, one in chosen.items()]
    interp.advance_study(0.2 * share)

    # Spend the test pairs at the chosen layers, with each chosen direction beside a random patch of its own size.
    directions: list[Any] = ["full", mean_diff, das, das_shuffled, probe, random, pattern, matched, *controls]
    is_everywhere = sizes.is_exhaustive or settings.layers is not None
    layers = mean_diff.layers if is_everywhere else sorted({one.layers[0] for one in chosen.values()})
    tested = sums.interchange(test, feature, directions, layers)

    # Test the chosen ones again with sources that need not be solved, where a decoy can disagree with the feature.
    unfiltered = sums.interchange(
        sums.unfiltered_pairs(feature, 2 * sizes.test_pairs),
        feature,
        [*chosen.values(), *controls],
        rivals=hypothesis.decoys,
    )
    sources = [beside_matched(tested.table, "solved"), beside_matched(unfiltered.table, "unfiltered")]

    # Decode the best one's answers whole.
    decoded: list[Any] = ["full", best, best.matched(settings.seed)] if sizes.is_exhaustive else [best]
    whole = sums.interchange(
        test if sizes.is_exhaustive else differing(test, feature), feature, decoded, best.layers, whole_answer=True
    )

    rates = _rates(tested.table, chosen, best, sums.model.cfg.d_model)
    curves = rates if is_everywhere else screen
    tables = {
        "screen": screen,
        "readable-versus-used": _readable_versus_used(sums, feature, curves, rates[rates.chosen]),
        "whole-answer": whole.table,
        "whole-answer-pairs": whole.tables["pairs"],
        "pairs": tested.tables["pairs"],
        "sizes": curves[["feature", "direction", "layer", "patch_size"]],
        "sources": pd.concat(sources),
        "decoys": _decoys(sums, unfiltered, list(chosen)),
    }
    untested: list[str] = []
    if sizes.is_exhaustive:
        n = sizes.test_pairs
        tables["transfer"], untested = transfer(sums, feature, hypothesis.other_column, best, tested.table, n)
        tables["positions"], tables["best-positions"] = by_position(sums, feature, hypothesis.positions, n)
    interp.advance_study(0.4 * share)
    return SwapFindings(rates, tables, tested.meta["left_out"], untested, best)


def _learn_and_validate(
    sums: SplitSums, feature: interp.Feature, mean_diff: LayerChoice, sizes: Sizes
) -> tuple[Direction, Direction, pd.DataFrame]:
    """Train DAS and its control where the mean difference does best. Score DAS and the mean difference there."""
    model, settings = sums.model, sums.settings
    training = sums.pairs(solved(model, settings, sums.fit[: sizes.das_problems]), feature, sizes.das_pairs)
    layers = sorted(mean_diff.finalists.layer.tail(sizes.das_layers).tolist())
    schedule: dict[str, Any] = {"rank": mean_diff.direction.rank, "steps": sizes.das_steps, "seed": settings.seed}
    das, shuffled = interp.patching.fit_das(model, training, feature, layers=layers, **schedule, **settings.format)
    candidates = [mean_diff.direction.select([mean_diff.layer]), das]
    rows = sums.interchange(validation_pairs(sums, feature), feature, candidates, layers, other_digits=True).table
    return das, shuffled, rows.assign(score=rows.whole * rows.kept.fillna(1))


def beside_matched(table: pd.DataFrame, sources: str) -> pd.DataFrame:
    """The row of each chosen direction, with its size-matched control as three more columns."""
    controls = table[table.direction.str.endswith("-matched")]
    columns = {
        "direction": controls.direction.str.removesuffix("-matched"),
        "layer": controls.layer,
        "matched": controls.counterfactual,
        "matched_low": controls.low,
        "matched_high": controls.high,
    }
    return table.merge(pd.DataFrame(columns)).assign(sources=sources)


def _decoys(sums: SplitSums, unfiltered: interp.Result, directions: list[str]) -> pd.DataFrame:
    """Whether swapped answers follow the feature or a decoy, and how often the model solves those pairs' sources.

    A swap can read the feature where the model ignores it, and write it where the model keeps a decoy. The answers
    then follow the feature, and only the model's own mistakes give that away.
    """
    by_pair, solved_names = unfiltered.tables["pairs"], set(map(str, sums.test))
    rows = []
    for row in unfiltered.tables["rivals"].to_dict("records"):
        if row["direction"] in directions:
            sources = by_pair.dropna(subset=f"rival: {row['rival']}").drop_duplicates("source_problem")
            is_solved = sources.source_problem.isin(solved_names)
            row |= interp.intervals.rate("solved", is_solved, prefix="solved_", groups=sources.source_group)
            rows.append(row | {"solved_overall": len(sums.test) / len(sums.unfiltered)})
    return pd.DataFrame(rows)


def _rates(tested: pd.DataFrame, chosen: Mapping[str, Direction], best: Direction, d_model: int) -> pd.DataFrame:
    """The study's main table. DAS trained on shuffled targets becomes the `control` column of DAS's rows."""
    shuffled = tested[tested.direction == "das-shuffled"].set_index("layer").counterfactual
    table = tested[tested.direction.isin(_DIRECTIONS)]
    is_chosen = table.layer == table.direction.map({name: one.layers[0] for name, one in chosen.items()})
    return table.assign(
        control=table.layer.map(shuffled).where(table.direction == "das"),
        best=is_chosen & (table.direction == best.name),
        rank=[d_model if direction == "full" else best.rank for direction in table.direction],
        chosen=is_chosen,
    )


def _readable_versus_used(
    sums: SplitSums, feature: interp.Feature, swaps: pd.DataFrame, chosen: pd.DataFrame
) -> pd.DataFrame:
    """One table of lines by layer: the probe, each swap, and the points at which the swaps are judged."""
    probes = interp.fit_probes(sums.acts(feature), feature.value, **sums.settings.probing).table
    lines = [probes.assign(signal=PROBE, rate=probes.accuracy)]
    swaps, chosen = swaps[swaps.direction != "das"], chosen[chosen.direction != "pattern"]
    by_signal = [
        *swaps.groupby(swaps.direction.map(SWAPS), sort=False),
        *chosen.groupby(chosen.direction.map(SWAPS) + ON_TEST_PAIRS, sort=False),
    ]
    for signal, rows in by_signal:
        lines.append(rows[["layer", "n", "low", "high"]].assign(signal=signal, rate=rows.counterfactual))
    about = {
        "feature": feature.name,
        "position": feature.at,
        "panel": f"{feature.name}, at {sums.in_words(feature.at)}",
    }
    columns = ["feature", "signal", "layer", "n", "rate", "low", "high", *CONTROLS, "position", "panel"]
    return pd.concat(lines).assign(**about)[columns]
