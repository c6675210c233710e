"""The statistics behind `intervals`: variances of examples that share prompts, and the two 95% interval formulas."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

from interp.core.errors import InputError, check_count
from interp.tasks.prompts import Prompt, Templated, split_key

Members = frozenset[Hashable]
"""The groups that one example belongs to: one for a prompt, and up to two for a pair."""

NO_INTERVAL = math.nan, math.nan


def _group_of(example: Any) -> Hashable:
    """The split key of a prompt or a problem. Any other value is its own key."""
    return split_key(example) if isinstance(example, Prompt | Templated) else example


def numbered_groups(pairs: Iterable[tuple[Any, Any]]) -> list[dict[str, int]]:
    """The columns `base_group` and `source_group` for each pair, so that a saved table shows which pairs overlap."""
    numbers: dict[Hashable, int] = {}
    return [
        {
            f"{side}_group": numbers.setdefault(_group_of(prompt), len(numbers))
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
            members = [frozenset([_group_of(key)]) for key in _listed(range(n) if groups is None else groups)]
        else:
            members = [frozenset([_group_of(base), _group_of(source)]) for base, source in _listed(pairs)]
    except (TypeError, ValueError) as error:
        raise InputError(f"groups= takes a key for each value, and pairs= two keys for each: {error}.") from error
    if len(members) != n:
        raise InputError(f"there are {len(members)} {'groups' if pairs is None else 'pairs'} for {n} values.")
    return members


def _listed(keys: Any) -> Iterable[Any]:
    return keys.tolist() if hasattr(keys, "tolist") else keys  # a tensor's elements would hash by identity


class Dependence:
    """Which examples are linked: two may be correlated if they share a group, and are independent otherwise.

    With one group for each example, this gives the usual cluster-robust variance. With two it gives the dyadic one
    (Aronow, Samii and Assenova), in which a prompt links all the pairs that have it as their base or their source.
    A prompt that is in every pair, such as a fixed corrupted one, is part of the design and links nothing.
    """

    def __init__(self, members: Sequence[Members]) -> None:
        fixed = frozenset.intersection(*members)
        members = [own - fixed or own for own in members]
        self.n = len(members)
        self._by_group = _totals_by(members)
        self._by_both = _totals_by([[own] if len(own) == 2 else [] for own in members])
        self.mean_links = self._linked_products(np.ones(self.n)) / self.n
        """The mean number of examples that an example is linked to, itself included."""
        sizes = self._by_group(np.ones(self.n))
        self.degrees_of_freedom = float(min(self.n, sizes.sum() ** 2 / (sizes**2).sum()) - 1)
        """One less than the effective number of groups, which is below their count if their sizes differ."""

    def _linked_products(self, x: Float[np.ndarray, "n"]) -> float:
        """The sum of `x[i] * x[j]` over linked examples. Pairs that share both groups are counted once."""
        return float(np.square(self._by_group(x)).sum() - np.square(self._by_both(x)).sum())

    def variance(self, residuals: Float[np.ndarray, "n"]) -> float:
        """The variance of a sum, from its terms' residuals. It is never less than if the terms were independent.

        The variance is NaN if every example is linked to every other.
        """
        unlinked = 1 - self.mean_links / self.n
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


def _totals_by(keys_of_each: Sequence[Iterable[Hashable]]) -> Callable[[np.ndarray], np.ndarray]:
    """A function that sums the examples' values within each key. An example may have several keys, or none."""
    index: dict[Hashable, int] = {}
    cells = [(index.setdefault(key, len(index)), i) for i, keys in enumerate(keys_of_each) for key in keys]
    keys, examples = np.array(cells, dtype=int).reshape(-1, 2).T
    return lambda x: np.bincount(keys, x[examples])


def _tail(among: int) -> float:
    """The probability beyond each end of an interval, such that `among` intervals all hold at once (Bonferroni).

    Two or three count as four. A choice between so few, made on other folds, adds more noise than they would allow.
    """
    return 0.025 if check_count("among", among, 10**9) == 1 else 0.025 / max(among, 4)


def binomial_interval(rate: float, trials: float, among: int = 1) -> tuple[float, float]:
    """Clopper and Pearson's interval. Unlike SciPy's `binomtest`, this takes a fractional number of trials."""
    if not trials > 0 or math.isnan(rate):
        return NO_INTERVAL
    hits, misses = rate * trials, (1 - rate) * trials
    low = special.betaincinv(hits, misses + 1, _tail(among)) if hits > 0 else 0
    high = special.betaincinv(hits + 1, misses, 1 - _tail(among)) if misses > 0 else 1
    return float(low), float(high)


def student_interval(
    estimate: float,
    errors: Float[np.ndarray, "n"],
    dependence: Dependence,
    among: int = 1,
    most_degrees: float = math.inf,
) -> tuple[float, float]:
    """Student's interval for an estimate whose error is the sum of `errors`, one for each example.

    A small sample of skewed values tends to miss their long tail, and then looks more certain than it is. So the end on
    that side is moved out by the first term of the t statistic's Cornish-Fisher expansion (Johnson). The term is
    doubled, since such a sample also understates the skewness, and it can at most double that side's margin.
    """
    variance = dependence.variance(errors)
    if not variance > 0:
        return NO_INTERVAL if math.isnan(variance) else (estimate, estimate)
    t = float(special.stdtrit(min(dependence.degrees_of_freedom, most_degrees), 1 - _tail(among)))
    n, independent = len(errors), dependence.independent_variance(errors)
    skewness = float(np.power(errors / math.sqrt(independent), 3).sum()) * n**2 / ((n - 1) * max(n - 2, 1))
    shift = float(np.clip(2 * skewness * math.sqrt(variance / independent) * (2 * t**2 + 1) / 6, -t, t))
    return estimate - (t - min(shift, 0)) * math.sqrt(variance), estimate + (t + max(shift, 0)) * math.sqrt(variance)
