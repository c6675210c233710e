"""A swap away from where it was found: at other positions, and on other sums."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import solved
from interp.studies.common.causal import SplitSums, TooFew, slot_of
from interp.studies.common.selection import at_best_layer, pair_groups
from interp.studies.swaps.sizes import Sizes, evenly_spaced

_TEMPLATES = ("What is {a}+{b}? The answer is ", "Calculate: {a}+{b} = ")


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
    """Of two names for one token, such as `last` and the first digit's slot, the first."""
    tokens = interp.tokens(sums.model, problem, **sums.settings.format)
    found: dict[tuple[int, ...], tuple[str, ...]] = {}
    for group in groups:
        found.setdefault(tuple(slot_of(tokens, at).position for at in group), group)
    return list(found.values())


def transfer(
    sums: SplitSums,
    feature: interp.Feature,
    other: interp.Feature | None,
    best: interp.patching.Direction,
    tested: pd.DataFrame,
    sizes: Sizes,
) -> tuple[pd.DataFrame, list[str]]:
    """The best direction used unchanged elsewhere, and the tests for which too few problems are solved."""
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
    """Each transfer test: its name, its feature, solved problems for it, and how they are put."""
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
    """An adder trained from scratch solves nothing that its vocabulary, context or template has no room for."""
    try:
        return solved(sums.model, sums.settings, problems, **format)
    except interp.InputError:
        return []
