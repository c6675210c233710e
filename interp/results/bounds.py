"""The two formulas behind every 95% interval: the exact binomial one for a rate, and Student's for the rest."""

import math

import numpy as np
from jaxtyping import Float
from scipy import special

from interp.core.errors import check_count
from interp.results.dependence import Dependence

Bounds = tuple[float, float]
NONE = math.nan, math.nan


def tail(among: int) -> float:
    """The chance that is left beyond each end, so that this many intervals all hold at once (Bonferroni).

    Two or three count as four. A choice between so few, made on other folds, adds more noise than they would allow.
    """
    return 0.025 if check_count("among", among, 10**9) == 1 else 0.025 / max(among, 4)


def binomial(rate: float, trials: float, among: int = 1) -> Bounds:
    """Clopper and Pearson's interval. SciPy's `binomtest` has it too, but not for an effective number of trials."""
    if not trials > 0 or math.isnan(rate):
        return NONE
    hits, misses = rate * trials, (1 - rate) * trials
    low = special.betaincinv(hits, misses + 1, tail(among)) if hits > 0 else 0
    high = special.betaincinv(hits + 1, misses, 1 - tail(among)) if misses > 0 else 1
    return float(low), float(high)


def student(
    estimate: float,
    errors: Float[np.ndarray, "n"],
    dependence: Dependence,
    among: int = 1,
    most_degrees: float = math.inf,
) -> Bounds:
    """Student's interval for an estimate whose error is the sum of `errors`, one for each example.

    A small sample of skewed values tends to miss their long tail, and then looks more certain than it is. So the end on
    that side is moved out by the first term of the t statistic's Cornish-Fisher expansion (Johnson). The term is
    doubled, since such a sample also understates the skewness, and it can at most double that side's margin.
    """
    variance = dependence.variance(errors)
    if not variance > 0:
        return NONE if math.isnan(variance) else (estimate, estimate)
    t = float(special.stdtrit(min(dependence.degrees_of_freedom, most_degrees), 1 - tail(among)))
    n, independent = len(errors), dependence.independent_variance(errors)
    skewness = float(np.power(errors / math.sqrt(independent), 3).sum()) * n**2 / ((n - 1) * max(n - 2, 1))
    shift = float(np.clip(2 * skewness * math.sqrt(variance / independent) * (2 * t**2 + 1) / 6, -t, t))
    return estimate - (t - min(shift, 0)) * math.sqrt(variance), estimate + (t + max(shift, 0)) * math.sqrt(variance)
