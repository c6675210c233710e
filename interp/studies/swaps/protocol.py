"""The protocol of the swap studies: fit directions, select their layers, and only then test."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS, peak, solved, token_at
from interp.studies.common.causal import SplitSums, TooFew, column_features
from interp.studies.common.coordinate import Coordinate, fit_coordinate
from interp.studies.common.decoys import large_digit
from interp.studies.common.selection import at_best_layer, evenly_spaced, pair_groups
from interp.studies.swaps.sizes import Sizes

Direction = interp.patching.Direction

_SIGNALS = {
    "mean-diff": "used: swap along the mean difference",
    "pattern": "swap along the probe's pattern",
    "das": "swap along DAS",
    "matched": "random swap of the same size",
    "probe": "swap along the probe",
    "random": "swap along a random direction",
}
_TEMPLATES = ("What is {a}+{b}? The answer is ", "Calculate: {a}+{b} = ")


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
    """Every layer and direction, on the test pairs."""
    tables: dict[str, pd.DataFrame]
    left_out: int
    untested: list[str]
    """The transfer tests for which too few problems are solved."""
    coordinate: Coordinate | None
    """The mean difference and its chosen layer, if the feature is a bit."""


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


def swap(sums: SplitSums, hypothesis: Hypothesis, sizes: Sizes, share: float) -> SwapFindings:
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
    if not (of_pattern := scores[scores.direction == "pattern"]).score.any():  # the first layer's patch may be nothing
        chosen["pattern"] = pattern.select([int(peak(of_pattern, "patch_size").layer)])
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
    return SwapFindings(rates, tables, tested.meta["left_out"], untested, coordinate)


def _learn_and_validate(
    sums: SplitSums, feature: interp.Feature, mean_diff: Direction, pattern: Direction, sizes: Sizes
) -> tuple[Direction, Direction, pd.DataFrame]:
    """Train DAS and its control. Score each candidate as the share moved times the share of control pairs kept."""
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
    """One table of curves: the probe and the swaps at the feature's position, and the swap at the operands' digits."""
    probes = interp.fit_probes(sums.acts(feature), feature.value, **sums.settings.probing).table
    lines = [probes.assign(signal="readable: probe accuracy", rate=probes.accuracy, position=feature.at)]
    for name, signal in _SIGNALS.items():
        rows = rates[rates.direction == name].drop(columns="control")  # DAS's is not the probe's
        lines.append(rows.assign(signal=signal, rate=rows.counterfactual))
    at_operands = positions[positions.position.str.contains(" + ", regex=False)]
    signal = "mean difference, at the operands' digits"
    lines.append(at_operands.assign(signal=signal, rate=at_operands.counterfactual))
    columns = ["feature", "signal", "layer", "rate", "low", "high", *CONTROLS, "position", "panel"]
    return pd.concat(lines).assign(feature=feature.name, panel=f"{feature.name}, at {sums.in_words(feature.at)}")[
        columns
    ]


def by_position(
    sums: SplitSums, feature: interp.Feature, others: Sequence[tuple[str, ...]], best_layer: int, sizes: Sizes
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The mean difference, fitted afresh at each position: by layer, and at a layer chosen on other pairs."""
    settings, layers = sums.settings, sums.layers_to_choose_from()
    layers = sorted({*layers[:2], *evenly_spaced(layers, sizes.position_layers), best_layer})
    pairs = sums.pairs(sums.test, feature, sizes.position_pairs)
    positions = _distinct(sums, pairs[0][0], [(feature.at,), *others])
    train = {at: sums.training(feature, at) for group in positions for at in group}
    options: dict[str, Any] = {"train": train, "seed": settings.seed}
    swaps = sums.interchange(pairs, feature, ["mean-diff"], layers, positions=positions, other_digits=True, **options)

    best = []
    for group, (position, rows) in zip(positions, swaps.tables["pairs"].groupby("position", sort=False), strict=True):
        score = rows.differs * (rows.counterfactual.astype(int) + rows.whole)  # sparing the other digits counts double
        rows, layer, among = at_best_layer(rows, score, ["base_group", "base_problem", "source_problem"])
        moved = rows[rows.differs]
        matched = sums.interchange(list(pairs[: len(moved)]), feature, ["matched"], layer, positions=[group], **options)
        row = {"feature": feature.name, "position": position, "layer": layer, "n": len(moved)}
        row |= interp.intervals.rate("counterfactual", moved.counterfactual, pairs=pair_groups(moved), among=among)
        row |= interp.intervals.rate("whole", moved.whole, prefix="whole_", pairs=pair_groups(moved), among=among)
        row |= {"kept": rows.base[~rows.differs].mean(), "matched": matched.table.counterfactual.item()}
        best.append(row | {"patch_size": moved.patch_size.mean()})
    return swaps.table, pd.DataFrame(best)


def _distinct(sums: SplitSums, problem: interp.Problem, groups: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Drop positions that name the same tokens as an earlier one, as `last` and `answer.hundreds` may."""
    tokens = interp.tokens(sums.model, problem, **sums.settings.format)
    found: dict[tuple[int, ...], tuple[str, ...]] = {}
    for group in groups:
        found.setdefault(tuple(token_at(tokens, at).position for at in group), group)
    return list(found.values())


def transfer(
    sums: SplitSums,
    feature: interp.Feature,
    other: interp.Feature | None,
    best: interp.patching.Direction,
    tested: pd.DataFrame,
    sizes: Sizes,
) -> tuple[pd.DataFrame, list[str]]:
    """Swap along the best direction on other kinds of sum. Also name the tests that have too few solved problems."""
    seed, matched = sums.settings.seed, f"{best.name}-matched"
    directions = ["full", best, best.random(seed), replace(best.matched(seed), name=matched)]
    kinds = {
        "full": "whole vector",
        best.name: "best direction",
        "random": "random direction",
        matched: "random, of the same size",
    }
    tables = [tested[tested.layer.isin(best.layers) & tested.direction.isin(kinds)].assign(test="same")]
    untested = []
    for name, swapped, problems, format in _other_sums(sums, feature, other, sizes.transfer_problems):
        try:
            pairs = sums.pairs(problems, swapped, sizes.transfer_pairs)
        except TooFew:
            untested.append(name)
            continue
        tables.append(sums.interchange(pairs, swapped, directions, best.layers, **format).table.assign(test=name))
    table = pd.concat(tables, ignore_index=True).assign(
        fitted=feature.name, kind=lambda rows: rows.direction.map(kinds)
    )
    return table.replace({"direction": {matched: "matched"}}), untested


def _other_sums(
    sums: SplitSums, feature: interp.Feature, other: interp.Feature | None, n: int
) -> Iterator[tuple[str, interp.Feature, list[interp.Problem], dict[str, Any]]]:
    """Each transfer test: its name, its feature, solved problems for it, and their prompt format."""
    settings = sums.settings
    if other:
        yield "other column", other, sums.test, {}
    seen = {problem.operands for problem in sums.fit}
    for digits in (2, 4):
        sample = interp.sample_problems(n, digits=digits, op=sums.op, answer_digits=digits, seed=settings.seed)
        problems = _solved_if_readable(sums, [problem for problem in sample if problem.operands not in seen])
        if other and not feature.applies_to(sample[0]):  # a two-digit answer has no hundreds
            yield f"{digits} digits, other column", other, problems, {}
        else:
            yield f"{digits} digits", feature, problems, {}
    template = next(text for text in _TEMPLATES if text != settings.template)
    yield "other template", feature, _solved_if_readable(sums, sums.test[:n], template=template), {"template": template}


def _solved_if_readable(sums: SplitSums, problems: list[interp.Problem], **format: Any) -> list[interp.Problem]:
    """The solved problems. There are none if a toy model's vocabulary, context or template has no room for them."""
    try:
        return solved(sums.model, sums.settings, problems, **format)
    except interp.InputError:
        return []
