"""95% intervals, as table columns: one function for each kind of estimate.

Each function returns a dict with the estimate under `name`, and the interval's ends under `low` and `high`.
Examples that share a prompt are not independent. Pass `groups=` for single prompts, or `pairs=` for (base, source)
pairs, and the interval allows for that. For the best of several layers, see `best_on_others`.
"""

import math
from collections.abc import Iterable, Iterator, ValuesView
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from interp.core.arguments import checked
from interp.core.errors import InputError, check_count, first_line
from interp.results.dependence import NO_INTERVAL, Dependence, binomial_interval, memberships, student_interval

_FOLDS = 5

_MIN_MARGIN = 10
"""Divided by n, the smallest margin of a cross-validated R². A weak fit predicts nearly a constant, so its errors
understate how other data would score. 10 is the round number that restores coverage in simulations."""


@checked
def rate(
    name: str,
    hits: ArrayLike,
    *,
    prefix: str = "",
    groups: Iterable[Any] | None = None,
    pairs: Iterable[Any] | None = None,
    weights: ArrayLike | None = None,
    among: int = 1,
    n: int | None = None,
) -> dict[str, float]:
    """Table columns for a share, with the exact binomial interval for its effective number of trials.

    Args:
        name: The name of the share's column.
        hits: Whether each trial succeeded, or the probability that it does. NaN is skipped.
        prefix: Text to put before `low` and `high`, to tell two intervals in one table apart.
        groups: The prompt or problem of each trial, or any other key. Trials that share one may be correlated.
        pairs: In place of `groups`, the (base, source) of each trial: two prompts, problems or keys.
        weights: How much each trial counts, as in a balanced accuracy. By default they count equally.
        among: How many rates this one was picked from. The interval is widened to hold for all at once.
        n: The number of independent trials, if you know it. By default it is estimated from the groups.
    """
    values = _floats("hits", hits).ravel()
    scale = np.ones(len(values)) if weights is None else _floats("weights", weights)
    if scale.shape != values.shape or not (np.isfinite(scale) & (scale > 0)).all():
        raise InputError(f"weights must be {len(values)} numbers above 0, one for each trial.")
    if (outside := values[(values < 0) | (values > 1)]).size:
        raise InputError(f"a rate is a share from 0 to 1, and the hits include {outside[0]:g}. Use intervals.mean.")
    known, members = _without_nan(values, groups, pairs)
    if not members:
        return _columns(name, prefix, math.nan, NO_INTERVAL)
    share = float(np.average(values[known], weights=scale[known]))
    trials = Dependence(members).effective_trials(values[known], scale[known]) if n is None else n
    return _columns(name, prefix, share, binomial_interval(share, trials, among))


@checked
def rate_change(
    name: str,
    hits: ArrayLike,
    before: ArrayLike,
    *,
    prefix: str = "",
    groups: Iterable[Any] | None = None,
    pairs: Iterable[Any] | None = None,
) -> dict[str, float]:
    """Table columns for the change in a share, between two conditions on the same trials.

    The change is the share of trials that are gained less the share that are lost. Their two intervals are combined by
    Newcombe's rule, so there is an interval even if no trial changes.

    Args:
        name: The name of the change's column.
        hits: Whether each trial succeeded.
        before: Whether each trial succeeded in the condition to compare with.
        prefix: Text to put before `low` and `high`, to tell two intervals in one table apart.
        groups: The prompt, problem or other key of each example. Examples that share one may be correlated.
        pairs: In place of `groups`, the (base, source) of each example.
    """
    outcomes = _two_lists("hits and before", hits, before)
    if not np.isin(outcomes, (0, 1)).all():
        raise InputError("hits and before must be True or False. For other values, take the mean of their differences.")
    change = np.subtract(*outcomes)
    linked: dict[str, Any] = {"groups": _materialised(groups), "pairs": _materialised(pairs)}
    gained, gained_low, gained_high = rate("share", change > 0, **linked).values()
    lost, lost_low, lost_high = rate("share", change < 0, **linked).values()
    # No trial is both gained and lost, so the two shares are correlated by minus this.
    exclusion = math.sqrt(gained * lost / ((1 - gained) * (1 - lost))) if gained and lost else 0

    def margin(x: float, y: float) -> float:
        return math.sqrt(x**2 + y**2 + 2 * exclusion * x * y)

    down, up = margin(gained - gained_low, lost_high - lost), margin(gained_high - gained, lost - lost_low)
    return _columns(name, prefix, gained - lost, (max(-1, gained - lost - down), min(1, gained - lost + up)))


@checked
def mean(
    name: str,
    values: ArrayLike,
    *,
    prefix: str = "",
    groups: Iterable[Any] | None = None,
    pairs: Iterable[Any] | None = None,
    among: int = 1,
) -> dict[str, float]:
    """Table columns for a mean, with Student's interval, widened on the side of any long tail.

    Args:
        name: The name of the mean's column.
        values: A number for each example. NaN is skipped, and one value or one group alone has no interval.
            True and False, or the whole numbers 0 and 1, get the interval of a `rate`.
        prefix: Text to put before `low` and `high`, to tell two intervals in one table apart.
        groups: The prompt, problem or other key of each example. Examples that share one may be correlated.
        pairs: In place of `groups`, the (base, source) of each example.
        among: How many means this one was picked from. The interval is widened to hold for all at once.
    """
    values = _materialised(values)
    sample = _floats("values", values).ravel()
    if np.asarray(values).dtype.kind in "biu" and np.isin(sample, (0, 1)).all():
        return rate(name, sample, prefix=prefix, groups=groups, pairs=pairs, among=among)
    known, members = _without_nan(sample, groups, pairs)
    value = float(sample[known].mean()) if members else math.nan
    if not math.isfinite(value):
        return _columns(name, prefix, value, NO_INTERVAL)
    errors = (sample[known] - value) / len(members)
    return _columns(name, prefix, value, student_interval(value, errors, Dependence(members), among))


@checked
def ratio(
    name: str,
    parts: ArrayLike,
    wholes: ArrayLike,
    *,
    prefix: str = "",
    groups: Iterable[Any] | None = None,
    pairs: Iterable[Any] | None = None,
    among: int = 1,
) -> dict[str, float]:
    """Table columns for `sum(parts) / sum(wholes)`, with the interval of a `mean` by the delta method.

    Unlike a mean of ratios, this ratio is not swayed by an example whose whole is near 0. It is meaningful only if
    the sum of the wholes is well above 0, and is NaN if that sum is 0.

    Args:
        name: The name of the ratio's column.
        parts: Each example's term of the numerator.
        wholes: Each example's term of the denominator.
        prefix: Text to put before `low` and `high`, to tell two intervals in one table apart.
        groups: The prompt, problem or other key of each example. Examples that share one may be correlated.
        pairs: In place of `groups`, the (base, source) of each example.
        among: How many ratios this one was picked from. The interval is widened to hold for all at once.
    """
    top, bottom = _two_lists("parts and wholes", parts, wholes)
    members = memberships(len(top), groups, pairs)
    if not bottom.sum():
        return _columns(name, prefix, math.nan, NO_INTERVAL)
    value = float(top.sum() / bottom.sum())
    errors = (top - value * bottom) / bottom.sum()
    return _columns(name, prefix, value, student_interval(value, errors, Dependence(members), among))


@checked
def r_squared(
    name: str,
    errors: ArrayLike,
    baseline: ArrayLike,
    *,
    prefix: str = "",
    groups: Iterable[Any] | None = None,
    pairs: Iterable[Any] | None = None,
    among: int = 1,
    cross_validated: bool = False,
) -> dict[str, float]:
    """Table columns for a held-out R², `1 - sum(errors) / sum(baseline)`. It is NaN if the baseline has no error.

    The interval is that of the ratio's logarithm, by the jackknife, so it stays below 1.

    Args:
        name: The name of the R² column.
        errors: The squared error of each example's held-out prediction.
        baseline: Each example's squared error with no predictor: as a rule, its squared distance from the mean.
        prefix: Text to put before `low` and `high`, to tell two intervals in one table apart.
        groups: The prompt, problem or other key of each example. Examples that share one may be correlated.
        pairs: In place of `groups`, the (base, source) of each example.
        among: How many scores this one was picked from. The interval is widened to hold for all at once.
        cross_validated: Whether each example also trained the other folds' fits. Its noise then enters twice, which
            doubles the variance where the signal is weak. The interval allows for that.
    """
    left, total = _two_lists("errors and baseline", errors, baseline)
    if (left < 0).any() or (total < 0).any():
        raise InputError("errors and baseline are squared errors, so none can be negative.")
    members = memberships(len(left), groups, pairs)
    if not total.sum():
        return _columns(name, prefix, math.nan, NO_INTERVAL)
    unexplained = float(left.sum() / total.sum())
    if not unexplained:
        return _columns(name, prefix, 1.0, (1, 1))
    without_each = np.log1p(-np.minimum([left / left.sum(), total / total.sum()], 0.99))
    influence = without_each[1] - without_each[0]
    influence = (influence - influence.mean()) * math.sqrt(2 if cross_validated else 1)
    margins = np.array(student_interval(0, influence, Dependence(members), among))
    least, most = np.exp(np.hypot(margins, _MIN_MARGIN / len(left) if cross_validated else 0) * [-1, 1])
    return _columns(name, prefix, 1 - unexplained, (1 - unexplained * most, 1 - unexplained * least))


@checked
def auc(
    name: str,
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    prefix: str = "",
    against: ArrayLike | None = None,
    groups: Iterable[Any] | None = None,
    among: int = 1,
) -> dict[str, float]:
    """Table columns for the area under the ROC curve, or for its lead over another predictor's.

    The standard error is DeLong's. An area is also the rate at which a positive example outscores a negative one, so
    its interval is at least as wide as a rate's. That keeps it from closing up where the area is near 0 or 1.

    Args:
        name: The name of the area's column.
        scores: A predictor's score for each example. Higher means positive.
        labels: Whether each example is positive. There must be two of each kind.
        prefix: Text to put before `low` and `high`, to tell two intervals in one table apart.
        against: Another predictor's scores on the same examples. The value is then the difference of the two areas.
        groups: The prompt, problem or other key of each example. Examples that share one may be correlated.
        among: How many areas this one was picked from. The interval is widened to hold for all at once.
    """
    values, truth = _two_lists("scores and labels", scores, labels)
    positive = truth == 1
    if not np.isin(truth, (0, 1)).all() or (fewer := min(positive.sum(), (~positive).sum())) < 2:
        raise InputError("labels must be True or False, with at least two of each.")
    wins = _shares_won(values, positive)
    if against is not None:
        wins -= _shares_won(_two_lists("scores and against", values, against)[1], positive)
    area = float(wins[positive].mean())
    errors = (wins - area) / np.where(positive, positive.sum(), (~positive).sum())
    dependence = Dependence(memberships(len(values), groups, None))
    low, high = student_interval(area, errors, dependence, among, most_degrees=fewer - 1)
    if against is None:
        rate_low, rate_high = binomial_interval(area, len(values) * np.var(truth) * 4, among)
        low, high = max(0, min(low, rate_low)), min(1, max(high, rate_high))
    return _columns(name, prefix, area, (low, high))


def _shares_won(scores: NDArray[np.float64], positive: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each example, the share of the other class that it is correctly ranked against. A tie counts half."""
    others_below = stats.rankdata(scores)
    for own in (positive, ~positive):
        others_below[own] -= stats.rankdata(scores[own])
    return np.where(positive, others_below / (~positive).sum(), 1 - others_below / positive.sum())


@checked
def wilson(rate: float, n: float, *, among: int = 1) -> tuple[float, float]:
    """The ends of Wilson's interval, which many papers report. It is too narrow near 0 and 1, so prefer `rate`.

    Args:
        rate: The share of successes.
        n: The number of independent trials.
        among: How many rates this one was picked from. The interval is widened to hold for all at once (Bonferroni).
    """
    if n <= 0:
        return NO_INTERVAL
    if rate < 0 or rate > 1 + 1e-9:
        raise InputError(f"a rate is a share from 0 to 1, not {rate!r}.")
    z = float(stats.norm.isf(0.025 / check_count("among", among, 10**9)))
    centre = (rate + z**2 / (2 * n)) / (1 + z**2 / n)
    half = z * math.sqrt(max(0.0, rate * (1 - rate)) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


@checked
def best_on_others(scores: ArrayLike, *, groups: Iterable[Any] | None = None) -> NDArray[np.intp]:
    """For each example, the index of the candidate, such as a layer, that scores highest on other examples.

    The highest of many noisy means is too high. The mean of `scores[best_on_others(scores), range(n)]` is not,
    since no example has a say in the candidate that it is scored with. The examples are dealt into 5 folds.
    Among candidates that tie, the first is taken.

    The choice still adds noise to that mean, so pass `among=len(scores)` to the function that gives its interval.

    Args:
        scores: The scores, shaped (candidate, example). Higher is better.
        groups: The prompt or other key of each example. Examples that share one stay in the same fold.
    """
    table = _floats("scores", scores)
    if table.ndim != 2 or not table.size or np.isnan(table).any():
        raise InputError(f"scores must be shaped (candidate, example), with no NaN. These are shaped {table.shape}.")
    keys = [key for (key,) in memberships(table.shape[1], groups, None)]
    fold_of = {key: i % _FOLDS for i, key in enumerate(sorted(set(keys), key=repr))}
    folds = np.array([fold_of[key] for key in keys])
    best = np.array([table[:, folds != fold].sum(1).argmax() for fold in range(_FOLDS)])
    return best[folds]


def _columns(name: str, prefix: str, value: float, ends: tuple[float, float]) -> dict[str, float]:
    return {name: value, f"{prefix}low": float(ends[0]), f"{prefix}high": float(ends[1])}


def _without_nan(values: NDArray[np.float64], groups: Any, pairs: Any) -> tuple[NDArray[np.bool_], list[Any]]:
    """A mask of the values that are not NaN, and the groups of those values."""
    known = ~np.isnan(values)
    return known, list(compress(memberships(len(values), groups, pairs), known))


def _two_lists(what: str, first: Any, second: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    x, y = _floats(what, first), _floats(what, second)
    if x.ndim != 1 or x.shape != y.shape or not np.isfinite([x, y]).all():
        raise InputError(f"{what} must be two lists of finite numbers, of one length.")
    return x, y


def _materialised(values: Any) -> Any:
    """A list in place of a tensor, which may be on a GPU, or of an iterator, which can be read only once."""
    if hasattr(values, "detach"):
        return values.tolist()
    return list(values) if isinstance(values, Iterator | ValuesView) else values


def _floats(what: str, values: Any) -> NDArray[np.float64]:
    try:
        return np.array(_materialised(values), dtype=float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers: {first_line(error)}") from error
