"""The protocol of the swap studies: fit directions, select their layers, and only then test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS, peak, solved
from interp.studies.common.causal import SplitSums, TooFew, column_features
from interp.studies.common.coordinate import Coordinate, fit_coordinate
from interp.studies.common.decoys import large_digit
from interp.studies.common.phrases import in_words
from interp.studies.swaps.elsewhere import by_position, transfer
from interp.studies.swaps.sizes import Sizes, evenly_spaced

Direction = interp.patching.Direction

_SIGNALS = {
    "mean-diff": "used: swap along the mean difference",
    "pattern": "swap along the probe's pattern",
    "das": "swap along DAS",
    "matched": "random swap of the same size",
    "probe": "swap along the probe",
    "random": "swap along a random direction",
}


@dataclass(frozen=True)
class Hypothesis:
    """That the model uses a feature, with what is needed to put that in doubt."""

    feature: interp.Feature
    decoys: Sequence[interp.Feature]
    """Variables that go with the feature, and might pass a swap in its place."""
    positions: Sequence[tuple[str, ...]]
    """Other places where it may be held. The tokens in a tuple are swapped together."""
    other_column: interp.Feature | None


@dataclass(frozen=True)
class Swap:
    """What the protocol found for one feature."""

    rates: pd.DataFrame
    """Every layer and direction, on the test pairs."""
    tables: dict[str, pd.DataFrame]
    left_out: int
    untested: list[str]
    """The transfer tests for which too few problems are solved."""
    coordinate: Coordinate | None
    """The mean difference and its chosen layer, if the feature is a bit."""


def column_hypotheses(sums: SplitSums) -> dict[str, Hypothesis]:
    """That the model uses the carry, or in subtractions the borrow, of the ones and of the tens."""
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
) -> tuple[dict[str, Swap], list[str]]:
    """Each hypothesis's `Swap` under its key, and a sentence for whatever could not be tested.

    This takes `share` of the study's time.
    """
    sums = replace(sums, positions=[at for one in hypotheses.values() for group in one.positions for at in group])
    swaps, gaps = {}, []
    sums.capture_pool()  # first, or its prefixes would crowd out those that are used again and again
    interp.advance_study(0.12 * share)
    with interp.reusing_prefixes(sums.model):
        for key, hypothesis in hypotheses.items():
            try:
                swaps[key] = swap(sums, hypothesis, sizes, 0.88 * share / len(hypotheses))
            except TooFew as reason:
                gaps.append(str(reason))
                continue
            if untested := ", ".join(swaps[key].untested):
                gaps.append(f"Too few problems are solved to test the {hypothesis.feature.name} on: {untested}.")
    if not swaps:
        raise TooFew(" ".join(gaps) or "The answers are too short to have this feature.")
    return swaps, gaps


def swap(sums: SplitSums, hypothesis: Hypothesis, sizes: Sizes, share: float) -> Swap:
    settings, feature = sums.settings, hypothesis.feature
    test = sums.pairs(sums.test, feature, sizes.test_pairs)

    # Fit on some sums. On others, choose each direction's layer and the best direction.
    mean_diff, probe = sums.direction(feature, "mean-diff"), sums.direction(feature, "probe")
    pattern = probe.pattern(sums.training(feature))
    random, matched = mean_diff.random(settings.seed), mean_diff.matched(settings.seed)
    das, das_shuffled, scores = _learn_and_validate(sums, feature, mean_diff, pattern, sizes)
    chosen = {
        one.name: one.select([int(peak(scores[scores.direction == one.name], "score").layer)])
        for one in (mean_diff, pattern, das)
    }
    best = chosen[peak(scores[scores.direction != "pattern"], "score").direction]
    controls = [replace(one.matched(settings.seed), name=f"{name}-matched") for name, one in chosen.items()]
    interp.advance_study(0.25 * share)

    # Test every direction layer by layer, and each chosen one beside a random patch of its own size.
    directions: list[Any] = ["full", mean_diff, das, das_shuffled, probe, random, pattern, matched, *controls]
    layers = list(mean_diff.layers)
    near = {layer + step for one in chosen.values() for layer in one.layers for step in (-1, 0, 1)} & set(layers)
    tested = sums.interchange(test, feature, directions, sorted({*evenly_spaced(layers, sizes.test_layers), *near}))
    interp.advance_study(0.4 * share)

    # Test the chosen ones again with sources that need not be solved, where a decoy can disagree with the feature.
    unfiltered = sums.interchange(
        sums.unfiltered_pairs(feature, 2 * sizes.test_pairs),
        feature,
        [*chosen.values(), *controls],
        rivals=hypothesis.decoys,
    )
    sources = [_beside_matched(tested.table, "solved"), _beside_matched(unfiltered.table, "unfiltered")]

    # Decode the best one's answers whole, and try it on other sums. Then look for the feature at other positions.
    fewer = sums.pairs(sums.test, feature, sizes.decoded_pairs)
    decoded: list[Any] = [best] if sizes.decodes_best_only else ["full", best, best.matched(settings.seed)]
    whole = sums.interchange(fewer, feature, decoded, best.layers, whole_answer=True)
    transferred, untested = transfer(sums, feature, hypothesis.other_column, best, tested.table, sizes)
    interp.advance_study(0.15 * share)
    positions, best_positions = by_position(sums, feature, hypothesis.positions, chosen["mean-diff"].layers[0], sizes)

    rates = _rates(tested.table, chosen, best, sums.model.cfg.d_model)
    tables = {
        "readable-versus-used": _readable_versus_used(sums, feature, rates, positions),
        "whole-answer": whole.table,
        "whole-answer-pairs": whole.tables["pairs"],
        "transfer": transferred,
        "pairs": tested.tables["pairs"],
        "sizes": rates[["feature", "direction", "layer", "patch_size"]],
        "sources": pd.concat(sources),
        "decoys": _decoys(sums, unfiltered, list(chosen)),
        "positions": positions,
        "best-positions": best_positions,
    }
    is_a_bit = {feature.value(problem) for problem in sums.training(feature).prompts} == {0, 1}
    coordinate = fit_coordinate(sums, feature, chosen["mean-diff"].layers[0]) if is_a_bit else None
    interp.advance_study(0.2 * share)
    return Swap(rates, tables, tested.meta["left_out"], untested, coordinate)


def _learn_and_validate(
    sums: SplitSums, feature: interp.Feature, mean_diff: Direction, pattern: Direction, sizes: Sizes
) -> tuple[Direction, Direction, pd.DataFrame]:
    """DAS and its control, and a `score` for each candidate: the share moved, times the share of controls kept."""
    model, settings = sums.model, sums.settings
    validation = sums.pairs(solved(model, settings, sums.validation), feature, sizes.validation_pairs)
    teachable = solved(model, settings, sums.fit[: sizes.das_problems])
    training = sums.pairs(teachable, feature, sizes.das_pairs)

    # DAS is slow, so it gets only the layers at which the mean difference does best. A tie goes to the later layer.
    layers = sums.shortlist(validation, feature, mean_diff) if sizes.test_layers else sums.layers_to_choose_from()
    screen = sums.interchange(validation, feature, [mean_diff, pattern], layers).table
    promising = screen[screen.direction == "mean-diff"].sort_values(["counterfactual", "layer"]).tail(sizes.das_layers)
    schedule: dict[str, Any] = {"rank": mean_diff.rank, "steps": sizes.das_steps, "seed": settings.seed}
    das, das_shuffled = interp.patching.fit_das(
        model, training, feature, layers=sorted(promising.layer.tolist()), **schedule, **settings.format
    )
    finalists = sums.interchange(validation, feature, [mean_diff, das], das.layers, other_digits=True).table
    candidates = pd.concat([finalists, screen[screen.direction == "pattern"]])
    score = candidates.whole.fillna(candidates.counterfactual) * candidates.kept.fillna(1)
    return das, das_shuffled, candidates.assign(score=score)


def _beside_matched(table: pd.DataFrame, sources: str) -> pd.DataFrame:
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
    """Whom the swapped answers follow, and how many of the disputed pairs' sources the model itself gets right.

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
    """DAS's twin, which was trained on shuffled targets, becomes its `control` column."""
    shuffled = tested[tested.direction == "das-shuffled"].set_index("layer").counterfactual
    table = tested[tested.direction.isin(["full", *_SIGNALS])]
    is_chosen = table.layer == table.direction.map({name: one.layers[0] for name, one in chosen.items()})
    return table.assign(
        control=table.layer.map(shuffled).where(table.direction == "das"),
        best=is_chosen & (table.direction == best.name),
        rank=[d_model if direction == "full" else best.rank for direction in table.direction],
        chosen=is_chosen,
    )


def _readable_versus_used(
    sums: SplitSums, feature: interp.Feature, rates: pd.DataFrame, positions: pd.DataFrame
) -> pd.DataFrame:
    """The swaps beside a probe at the same position, and the mean difference at any operands' digits."""
    probes = interp.fit_probes(sums.acts(feature), feature.value, **sums.settings.probing).table
    lines = [probes.assign(signal="readable: probe accuracy", rate=probes.accuracy, position=feature.at)]
    for name, signal in _SIGNALS.items():
        rows = rates[rates.direction == name].drop(columns="control")  # DAS's is not the probe's
        lines.append(rows.assign(signal=signal, rate=rows.counterfactual))
    at_operands = positions[positions.position.str.contains(" + ", regex=False)]
    signal = "mean difference, at the operands' digits"
    lines.append(at_operands.assign(signal=signal, rate=at_operands.counterfactual))
    columns = ["feature", "signal", "layer", "rate", "low", "high", *CONTROLS, "position", "panel"]
    return pd.concat(lines).assign(feature=feature.name, panel=f"{feature.name}, at {in_words(feature.at)}")[columns]
