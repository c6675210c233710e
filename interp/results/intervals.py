"""95% intervals."""

import math

import numpy as np
from numpy.typing import ArrayLike

_Z = 1.959964


def wilson(rate: float, n: float) -> tuple[float, float]:
    """Wilson's interval for a rate. Unlike a bootstrap, it has width at 0 and at 1.

    Args:
        rate: The share of successes.
        n: The number of independent trials.
    """
    if n <= 0:
        return math.nan, math.nan
    centre = (rate + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(max(0.0, rate * (1 - rate)) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def rate(name: str, hits: ArrayLike, *, prefix: str = "", n: int | None = None) -> dict[str, float]:
    """Table columns for a share, with Wilson's interval as `low` and `high`.

    Args:
        name: The share's column.
        hits: Whether each trial succeeded.
        prefix: Goes before `low` and `high`, to tell two intervals in one table apart.
        n: The number of independent trials, if that is fewer than the hits.
    """
    values = np.asarray(hits, dtype=float)
    mean = float(values.mean()) if values.size else math.nan
    low, high = wilson(mean, values.size if n is None else n)
    return {name: mean, f"{prefix}low": low, f"{prefix}high": high}


def mean(name: str, values: ArrayLike, *, prefix: str = "", seed: int = 0) -> dict[str, float]:
    """Table columns for a mean, with a percentile bootstrap as `low` and `high`.

    Args:
        name: The mean's column.
        values: Independent values. NaN is skipped, and one value alone has no interval.
        prefix: Goes before `low` and `high`, to tell two intervals in one table apart.
        seed: Seeds the bootstrap.
    """
    sample = np.asarray(values, dtype=float)
    sample = sample[~np.isnan(sample)]
    low = high = math.nan
    if sample.size > 1:
        rng = np.random.default_rng(seed)
        means = [rng.choice(sample, (100, sample.size)).mean(1) for _ in range(10)]
        low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return {name: float(sample.mean()) if sample.size else math.nan, f"{prefix}low": low, f"{prefix}high": high}
