"""95% intervals, and two ways to keep them honest when the best of several candidates is reported."""

import math
from collections.abc import Hashable, Iterable, Iterator, ValuesView
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from interp.arguments import checked
from interp.errors import InputError, check_count, first_line
from interp.results.bootstrap import ratio_bounds

_Z = 1.959964
_FOLDS = 10


@checked
def wilson(rate: float, n: float, *, among: int = 1) -> tuple[float, float]:
    """Wilson's interval for a rate. Unlike a bootstrap, it has width at 0 and at 1.

    Args:
        rate: The share of successes.
        n: The number of independent trials.
        among: How many rates this one was picked from. The interval is widened to hold for all at once (Bonferroni).
    """
    if n <= 0:
        return math.nan, math.nan
    if rate < 0 or rate > 1 + 1e-9:
        raise InputError(f"a rate is a share from 0 to 1, not {rate!r}.")
    z = _Z if among == 1 else float(stats.norm.isf(_tail(among)))
    centre = (rate + z**2 / (2 * n)) / (1 + z**2 / n)
    half = z * math.sqrt(max(0.0, rate * (1 - rate)) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


@checked
def rate(name: str, hits: ArrayLike, *, prefix: str = "", n: int | None = None) -> dict[str, float]:
    """Table columns for a share, with Wilson's interval as `low` and `high`.

    Args:
        name: The share's column.
        hits: Whether each trial succeeded.
        prefix: Goes before `low` and `high`, to tell two intervals in one table apart.
        n: The number of independent trials, if that is fewer than the hits.
    """
    values = _floats("hits", hits)
    mean = float(values.mean()) if values.size else math.nan
    low, high = wilson(mean, values.size if n is None else n)
    return {name: mean, f"{prefix}low": low, f"{prefix}high": high}


@checked
def mean(name: str, values: ArrayLike, *, prefix: str = "", seed: int = 0, among: int = 1) -> dict[str, float]:
    """Table columns for a mean, with a percentile bootstrap as `low` and `high`.

    Args:
        name: The mean's column.
        values: Independent values. NaN is skipped, and one value alone has no interval.
        prefix: Goes before `low` and `high`, to tell two intervals in one table apart.
        seed: Seeds the bootstrap.
        among: How many means this one was picked from. The interval is then Student's, widened to hold for all at
            once, since a bootstrap cannot reach so far into the tails.
    """
    sample = _floats("values", values)
    sample = sample[~np.isnan(sample)]
    low = high = math.nan
    if sample.size > 1 and among != 1:
        half = float(stats.t.isf(_tail(among), sample.size - 1) * stats.sem(sample))
        low, high = float(sample.mean()) - half, float(sample.mean()) + half
    elif sample.size > 1:
        rng = np.random.default_rng(abs(seed))
        means = [rng.choice(sample, (100, sample.size)).mean(1) for _ in range(10)]
        low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return {name: float(sample.mean()) if sample.size else math.nan, f"{prefix}low": low, f"{prefix}high": high}


@checked
def ratio(
    name: str, parts: ArrayLike, wholes: ArrayLike, *, prefix: str = "", seed: int = 0, among: int = 1
) -> dict[str, float]:
    """Table columns for `sum(parts) / sum(wholes)`, with a percentile bootstrap of the pairs as `low` and `high`.

    Unlike a mean of ratios, it is not swayed by an example whose whole is near 0. The sum of the wholes must be well
    above 0 for it to mean anything, and it is NaN if that is 0.

    Args:
        name: The ratio's column.
        parts: A value for each independent example.
        wholes: Another for each.
        prefix: Goes before `low` and `high`, to tell two intervals in one table apart.
        seed: Seeds the bootstrap.
        among: How many ratios this one was picked from. The interval is then Student's, by the delta method, and
            widened to hold for all at once.
    """
    top, bottom = _floats("parts", parts), _floats("wholes", wholes)
    if top.ndim != 1 or top.shape != bottom.shape or not np.isfinite([top, bottom]).all():
        raise InputError("parts and wholes must be two lists of finite numbers, of one length.")
    value = float(top.sum() / bottom.sum()) if bottom.sum() else math.nan
    if among != 1 or top.size < 2 or math.isnan(value):
        linearised = value + (top - value * bottom) * top.size / (bottom.sum() or math.nan)
        return mean(name, linearised, prefix=prefix, among=among)
    [[low, high]] = ratio_bounds(top[None], bottom, seed).tolist()
    return {name: value, f"{prefix}low": low, f"{prefix}high": high}


@checked
def best_on_others(scores: ArrayLike, *, groups: Iterable[Hashable] | None = None) -> NDArray[np.intp]:
    """For each example, the index of the candidate, such as a layer, that scores highest on other examples.

    The highest of many noisy means is too high. The mean of `scores[best_on_others(scores), range(n)]` is not,
    since no example has a say in the candidate that it is scored with. The examples are dealt into 10 folds.
    Among candidates that tie, the first is taken.

    Args:
        scores: Shaped (candidate, example). Higher is better.
        groups: A key for each example. Those that share one are not independent, so they stay in one fold.
    """
    table = _floats("scores", scores)
    if table.ndim != 2 or not table.size or np.isnan(table).any():
        raise InputError(f"scores must be shaped (candidate, example), with no NaN. These are shaped {table.shape}.")
    keys = list(range(table.shape[1]) if groups is None else groups)
    if len(keys) != table.shape[1]:
        raise InputError(f"there are {len(keys)} groups for {table.shape[1]} examples.")
    fold_of = {key: i % _FOLDS for i, key in enumerate(sorted(set(keys), key=repr))}
    folds = np.array([fold_of[key] for key in keys])
    best = np.array([table[:, folds != fold].sum(1).argmax() for fold in range(_FOLDS)])
    return best[folds]


def _tail(among: int) -> float:
    return 0.025 / check_count("among", among, 10**9)


def _floats(what: str, values: Any) -> NDArray[np.float64]:
    try:
        values = values.tolist() if hasattr(values, "detach") else values  # a tensor, which may be on a GPU
        return np.array(list(values) if isinstance(values, Iterator | ValuesView) else values, dtype=float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers: {first_line(error)}") from error
