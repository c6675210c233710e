"""Cross-validation that holds out values, so that a fit cannot pass by remembering each number."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from interp.core.errors import InputError
from interp.tasks.prompts import AnyPrompt, split_key

N_FOLDS = 5

Split = tuple[Tensor, Tensor]
"""Masks of the examples to train on, and of those to test on."""


@dataclass(frozen=True)
class Folds:
    """Each example's group, numbered in a random order. A group's fold is its number modulo `N_FOLDS`."""

    groups: tuple[int, ...]

    @classmethod
    def deal(cls, what: str, keys: Sequence[Hashable], prompts: Sequence[AnyPrompt], seed: int) -> "Folds":
        """Shuffle the groups. Each is identified by its prompts, so the folds depend on neither order nor units."""
        names: dict[Hashable, str] = {}
        for key, prompt in zip(keys, map(repr, prompts), strict=True):
            names[key] = min(prompt, names.get(key, prompt))
        if len(names) < N_FOLDS:
            raise InputError(f"there are only {len(names)} {what}, and {N_FOLDS} are needed to hold some out.")
        order = random.Random(seed).sample(sorted(names, key=names.__getitem__), len(names))
        number = {key: i for i, key in enumerate(order)}
        return cls(tuple(number[key] for key in keys))

    def splits(self, prompts: Sequence[AnyPrompt] | None = None) -> list[Split]:
        """A split for each fold. With `prompts`, training also skips any prompt whose own group is being tested."""
        groups, found = torch.tensor(self.groups), []
        keys: Sequence[Hashable] = self.groups if prompts is None else list(map(split_key, prompts))
        for fold in range(N_FOLDS):
            test = groups % N_FOLDS == fold
            tested = set(compress(keys, test.tolist()))
            train = torch.tensor([key not in tested for key in keys])
            if len(groups[train].unique()) < N_FOLDS - 1:
                raise InputError(
                    "with some values held out, too few prompts are left that share no group with them. "
                    "Say what to hold out with groups=."
                )
            found.append((train, test))
        return found
