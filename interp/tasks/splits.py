"""Train and test splits that keep related examples on one side."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from interp.errors import InputError, as_list
from interp.tasks.arithmetic.problem import Problem


def held_out(groups: Sequence[Hashable], labels: Sequence[Hashable], share: float, seed: int) -> list[bool]:
    """Which examples to test on: `share` of the groups, stratified by the labels that they hold.

    The choice depends on the groups and the seed, not on the order of the examples.
    """
    if not 0 < share < 1:
        raise InputError(f"the test share must lie between 0 and 1, not {share!r}.")
    held: dict[Hashable, set[str]] = defaultdict(set)
    for group, label in zip(groups, labels, strict=True):
        held[group].add(repr(label))
    strata = defaultdict(list)
    for group in sorted(held, key=repr):
        strata[tuple(sorted(held[group]))].append(group)
    rng, chosen = random.Random(seed), set()
    for _, members in sorted(strata.items()):
        count = min(max(1, round(share * len(members))), len(members) - 1)
        chosen.update(rng.sample(members, count))
    return [group in chosen for group in groups]


def split_problems(
    problems: Iterable[Problem], *, test_share: float = 0.2, seed: int = 0
) -> tuple[list[Problem], list[Problem]]:
    """Training and test problems that share no operand pair, in either order."""
    listed = as_list("problems", problems, Problem)
    tested = held_out([p.operands for p in listed], [0] * len(listed), test_share, seed)
    sides: tuple[list[Problem], list[Problem]] = [], []
    for problem, side in zip(listed, tested, strict=True):
        sides[side].append(problem)
    return sides
