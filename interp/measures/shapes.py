"""Rules that read a shape off a curve over layers. Positions are indices into the curve."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from interp.core.arguments import checked
from interp.core.errors import InputError, as_ordered

MIN_CHANGE = 0.08
"""The least rise or fall that counts: ten times the spread of orderliness by chance, for 201 items."""


@dataclass(frozen=True)
class Decline:
    """The indices of a curve's peak and, if it declines in two phases, of its valley and rebound."""

    peak: int
    valley: int | None = None
    rebound: int | None = None

    @property
    def two_phase(self) -> bool:
        return self.valley is not None


@checked
def find_decline(curve: Iterable[float], *, min_change: float = MIN_CHANGE) -> Decline:
    """The curve's first maximum and, if it declines in two phases, its valley and rebound.

    The second phase is the largest rise after the peak that is followed by a fall.

    Args:
        curve: A value for each layer.
        min_change: The smallest rise, and the smallest fall, that counts.
    """
    y = _values(curve)
    peak = int(y.argmax())
    found, largest = Decline(peak), -np.inf
    for rebound in range(peak + 2, len(y) - 1):
        falls_again = y[rebound] - y[rebound:].min() >= min_change and y[rebound] >= y[rebound + 1]
        valley = peak + int(y[peak:rebound].argmin())
        rise = y[rebound] - y[valley]
        if falls_again and rise >= min_change and rise > largest:
            found, largest = Decline(peak, valley, rebound), rise
    return found


@checked
def find_late_rise(curve: Iterable[float], *, min_change: float = MIN_CHANGE) -> int | None:
    """Where the largest rise in the curve's second half begins, or None if there is none.

    The rise begins at the first layer from which the curve stays a quarter of the way up or more, until its top.

    Args:
        curve: A value for each layer.
        min_change: The least rise that counts.
    """
    y = _values(curve)
    half = (len(y) - 1) // 2
    rises = y[half:] - np.minimum.accumulate(y[half:])
    top, rise = half + int(rises.argmax()), rises.max()
    if rise < min_change:
        return None
    return int(np.flatnonzero(y[:top] < y[top] - 0.75 * rise)[-1]) + 1


@dataclass(frozen=True)
class Onset:
    """The indices of a signal's onset and peak, each as (estimate, low, high)."""

    onset: tuple[int, int, int]
    peak: tuple[int, int, int]


@checked
def find_onset(
    curve: Iterable[float], low: Iterable[float], high: Iterable[float], control: Iterable[float], *, share: float = 0.5
) -> Onset | None:
    """Find where a signal first covers a share of the way from its control to its peak, and where it peaks.

    The result is None if the interval never clears the control by 0.08. The peak's height is uncertain, and so is the
    threshold that marks the onset. The onset's interval runs from where the upper band first crosses the lowest
    possible threshold to where the lower band crosses the highest. The peak's interval spans the layers whose upper
    band reaches the top of the lower band.

    Args:
        curve: The signal at each layer.
        low: The lower end of the signal's interval at each layer.
        high: The upper end of the signal's interval at each layer.
        control: What no signal would give at each layer.
        share: The share of the way: above 0, and at most 1. The order of two onsets can depend on it, so try several.
    """
    if not 0 < share <= 1:
        raise InputError(f"the share must be above 0 and at most 1, not {share!r}.")
    y, lower, upper, floor = map(_values, (curve, low, high, control))
    if {len(lower), len(upper), len(floor)} - {1, len(y)}:
        raise InputError("the curve, its interval and its control must be equally long.")
    if (lower - floor).max() < MIN_CHANGE:
        return None
    peak, near_peak = int(y.argmax()), np.flatnonzero(np.broadcast_to(upper, y.shape) >= min(lower.max(), y.max()))

    def first_crossing(band: NDArray[np.float64], height: float, latest: int) -> int:
        return int(min([*np.flatnonzero(band >= (1 - share) * floor + share * height), latest]))

    onset = first_crossing(y, y[peak], peak)
    earliest, latest = first_crossing(upper, lower.max(), onset), first_crossing(lower, upper.max(), near_peak[-1])
    return Onset(onset=(onset, earliest, max(onset, latest)), peak=(peak, int(near_peak[0]), int(near_peak[-1])))


def _values(curve: Iterable[float]) -> NDArray[np.float64]:
    y = np.array(as_ordered("a curve's values", curve, Real), dtype=float)
    if not np.isfinite(y).all():
        raise InputError("a curve must hold no NaN or infinity.")
    return y
