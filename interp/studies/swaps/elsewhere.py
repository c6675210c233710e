"""The swap protocol's exhaustive tables: the swap at other positions, and on other kinds of sum."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import solved, token_at
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.phrases import RANDOM_CHANGE
from interp.studies.common.selection import at_best_layer, pair_groups

_POSITION_PAIRS, _TRANSFER_PAIRS = 150, 100
_TEMPLATES = ("What is {a}+{b}? The answer is ", "Calculate: {a}+{b} = ")


def by_position(
    sums: SplitSums, feature: interp.Feature, others: Sequence[tuple[str, ...]], n_pairs: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The mean difference, fitted afresh at each position: by layer, and at a layer chosen on other pairs."""
    settings, layers = sums.settings, sums.layers_to_choose_from()
    pairs = sums.pairs(sums.test, feature, min(n_pairs, _POSITION_PAIRS))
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
    n_pairs: int,
) -> tuple[pd.DataFrame, list[str]]:
    """Swap along the best direction on other kinds of sum. Also name the tests that have too few solved problems."""
    seed, matched = sums.settings.seed, f"{best.name}-matched"
    directions = ["full", best, best.random(seed), replace(best.matched(seed), name=matched)]
    kinds = {
        "full": "swap of the whole state",
        best.name: "best direction",
        "random": "control: a random direction",
        matched: RANDOM_CHANGE,
    }
    tables = [tested[tested.layer.isin(best.layers) & tested.direction.isin(kinds)].assign(test="same")]
    untested, n_pairs = [], min(n_pairs, _TRANSFER_PAIRS)
    for name, swapped, problems, format in _other_sums(sums, feature, other, 2 * max(n_pairs, FEWEST)):
        try:
            pairs = sums.pairs(problems, swapped, n_pairs)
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
