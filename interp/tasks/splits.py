"""Train and test splits that keep related examples on one side."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.tasks.prompts import AnyPrompt, as_prompts, split_key

P = TypeVar("P", bound=AnyPrompt)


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


@checked
def split_prompts(prompts: Iterable[P], *, test_share: float = 0.2, seed: int = 0) -> tuple[list[P], list[P]]:
    """Training and test prompts that share no `group`. A problem's group is its operand pair, in either order.

    Args:
        prompts: Prompts, problems or texts. Each side keeps their order.
        test_share: The share of the groups to test on.
        seed: Chooses the test groups.
    """
    listed = as_prompts("prompts", prompts)
    tested = held_out([split_key(prompt) for prompt in listed], [0] * len(listed), test_share, seed)
    train = [prompt for prompt, is_tested in zip(listed, tested, strict=True) if not is_tested]
    test = [prompt for prompt, is_tested in zip(listed, tested, strict=True) if is_tested]
    return train, test


@checked
def split_problems(problems: Iterable[P], *, test_share: float = 0.2, seed: int = 0) -> tuple[list[P], list[P]]:
    """Training and test problems that share no operand pair, in either order.

    Args:
        problems: The problems, or anything else that `split_prompts` takes.
        test_share: The share of the operand pairs to test on.
        seed: Chooses the test pairs.
    """
    return split_prompts(as_prompts("problems", problems), test_share=test_share, seed=seed)
