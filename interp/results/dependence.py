"""Standard errors for examples that are not independent: repeated prompts, or pairs that share a prompt."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

from interp.core.errors import InputError
from interp.tasks.prompts import Prompt, Templated, split_key

Members = frozenset[Hashable]
"""The groups that one example belongs to: one for a prompt, and up to two for a pair."""


def group_of(example: Any) -> Hashable:
    """The split key of a prompt or a problem. Anything else is a key already."""
    return split_key(example) if isinstance(example, Prompt | Templated) else example


def numbered_groups(pairs: Iterable[tuple[Any, Any]]) -> list[dict[str, int]]:
    """The columns `base_group` and `source_group` for each pair, so that a saved table shows which pairs overlap."""
    numbers: dict[Hashable, int] = {}
    return [
        {
            f"{side}_group": numbers.setdefault(group_of(prompt), len(numbers))
            for side, prompt in zip(("base", "source"), pair, strict=True)
        }
        for pair in pairs
    ]


def memberships(n: int, groups: Iterable[Any] | None, pairs: Iterable[Any] | None) -> list[Members]:
    """Each example's groups, from the `groups=` or `pairs=` of an interval. With neither, each is its own group."""
    if groups is not None and pairs is not None:
        raise InputError("give groups= for single prompts, or pairs= for pairs of them, but not both.")
    try:
        if pairs is None:
            members = [frozenset([group_of(key)]) for key in _listed(range(n) if groups is None else groups)]
        else:
            members = [frozenset([group_of(base), group_of(source)]) for base, source in _listed(pairs)]
    except (TypeError, ValueError) as error:
        raise InputError(f"groups= takes a key for each value, and pairs= two keys for each: {error}.") from error
    if len(members) != n:
        raise InputError(f"there are {len(members)} {'groups' if pairs is None else 'pairs'} for {n} values.")
    return members


def _listed(keys: Any) -> Iterable[Any]:
    return keys.tolist() if hasattr(keys, "tolist") else keys  # a tensor's elements would hash by identity


class Dependence:
    """Two examples may be correlated if they share a group, and are independent otherwise.

    With one group an example, this gives the usual cluster-robust variance. With two it gives the dyadic one (Aronow,
    Samii and Assenova), in which a prompt links the pairs that it is the base of and those that it is the source of.
    A prompt that is in every pair, such as a fixed corrupted one, is part of the design and links nothing.
    """

    def __init__(self, members: Sequence[Members]) -> None:
        fixed = frozenset.intersection(*members)
        members = [own - fixed or own for own in members]
        self.n = len(members)
        self._by_group = _Totals(members)
        self._by_both = _Totals([[own] if len(own) == 2 else [] for own in members])

        self.most_design_effect = self._linked_products(np.ones(self.n)) / self.n
        """The mean number of examples that one is linked to, itself included."""
        sizes = self._by_group(np.ones(self.n))
        self.degrees_of_freedom = float(min(self.n, sizes.sum() ** 2 / (sizes**2).sum()) - 1)
        """From the effective number of groups, which is less than their count if some are much larger."""

    def _linked_products(self, x: Float[np.ndarray, "n"]) -> float:
        """The sum of `x[i] * x[j]` over linked examples. Those that share both groups would be counted twice."""
        return float(np.square(self._by_group(x)).sum() - np.square(self._by_both(x)).sum())

    def variance(self, residuals: Float[np.ndarray, "n"]) -> float:
        """The variance of a sum, from its terms' residuals. It is never less than if the terms were independent.

        It is NaN if every example is linked to every other.
        """
        unlinked = 1 - self.most_design_effect / self.n
        if unlinked < 1e-9:
            return np.nan
        return max(self._linked_products(residuals) / unlinked, self.independent_variance(residuals))

    def independent_variance(self, residuals: Float[np.ndarray, "n"]) -> float:
        return float(np.square(residuals).sum()) * self.n / (self.n - 1)

    def effective_trials(self, hits: Float[np.ndarray, "n"], weights: Float[np.ndarray, "n"]) -> float:
        """How many independent trials would give a rate as noisy as this weighted one (Korn and Graubard).

        A rate near 0 or 1 hides how alike a group's trials are. So the estimate of the design effect starts from the
        worst case, in which linked trials always agree, and that start counts for as much as one success or failure.
        """
        share, squares = np.average(hits, weights=weights), float(np.square(weights).sum())
        residuals = weights / weights.mean() * (hits - share)
        trials = float(weights.sum() ** 2 / squares)
        if np.ptp(weights) and np.ptp(hits):  # the misses may be among the trials that weigh most
            trials = min(trials, float(share * (1 - share) * self.n**2 / np.square(residuals).sum()))
        worst = max(1.0, self._linked_products(weights) / squares)
        if worst < 1 + 1e-9 or np.isnan(variance := self.variance(residuals)):
            return trials / worst
        design_effect = (variance + worst) / (self.independent_variance(residuals) + 1)
        few_groups = (special.stdtrit(self.degrees_of_freedom, 0.975) / special.stdtrit(self.n - 1, 0.975)) ** 2
        return trials / min(design_effect * float(few_groups), worst)


class _Totals:
    """Adds up a value of the examples within each key. An example may have several keys, or none."""

    def __init__(self, keys_of_each: Sequence[Iterable[Hashable]]) -> None:
        index: dict[Hashable, int] = {}
        cells = [(index.setdefault(key, len(index)), i) for i, keys in enumerate(keys_of_each) for key in keys]
        self._keys, self._examples = np.array(cells, dtype=int).reshape(-1, 2).T

    def __call__(self, x: Float[np.ndarray, "n"]) -> np.ndarray:
        return np.bincount(self._keys, x[self._examples])
