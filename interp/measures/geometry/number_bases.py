"""The shapes that numbers might lie on, each as a few functions of the number, and controls of the same rank."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, as_ordered, check_count

Array = NDArray[np.float64]

_OTHER_PERIODS, _OTHER_BASES = (3, 7, 11, 13, 17, 19, 23, 29, 31), (7, 9, 11)
_SLOW = 50
"""A circle of this period or more is part of the smooth trend, which the control of other periods keeps."""


@checked
def number_bases(values: Iterable[int], *, periods: Iterable[float] = (2, 5, 10, 100)) -> dict[str, Array]:
    """Bases for `fit_basis`, by name. Each is shaped (value, rank), with no constant or redundant column.

    - `line` is the number, and `log` is `log(1 + n)`, if none is negative.
    - `circle-10` is the cosine and sine of period 10, and so on. The sine of period 2 is zero, so its rank is 1.
    - `helix` is the line and all the circles. Its controls, of its rank, are a `polynomial` and `other-periods`,
      which has 3, 7, 11 and so on in place of the periods under 50.
    - `digit-circles` has each decimal digit on a circle of period 10, and `digit-lines` has each on a line.
      The controls `base-7`, `base-9` and `base-11` have as many digits' circles, in those bases.

    A basis that would be constant is left out, and so is a circle of which the values span less than half.

    Args:
        values: Whole numbers.
        periods: Those of the helix.
    """
    whole = [int(one) if isinstance(one, float) and one.is_integer() else one for one in as_ordered("values", values)]
    n = np.array([check_count("a value", value, 10**15, least=-(10**15)) for value in whole])
    if not np.ptp(n):
        raise InputError("the values are all the same, so they have no shape.")
    listed = as_list("periods", periods, Real)
    if not all(0 < period < math.inf for period in listed):
        raise InputError(f"each period must be a number above 0, not {periods!r}.")
    listed = [period for period in listed if np.ptp(n) >= period / 2]

    line = (n - n.min())[:, None].astype(float)
    bases = {"line": line} | ({"log": np.log1p(n)[:, None]} if n.min() >= 0 else {})
    circles = {f"circle-{period:g}": circle(n, period) for period in listed}
    bases |= circles | {"helix": _independent(np.hstack([line, *circles.values()]))}
    rank = bases["helix"].shape[1]
    others = [period for period in listed if period >= _SLOW]
    others += [other for other in _OTHER_PERIODS if all(period % other for period in listed)]
    bases["other-periods"] = _independent(np.hstack([line, *(circle(n, period) for period in others)]))[:, :rank]
    bases["polynomial"] = legvander(2 * line[:, 0] / line.max() - 1, rank)

    places = range(len(str(abs(n).max())))
    bases["digit-lines"] = np.stack([abs(n) // 10**place % 10 for place in places], axis=1).astype(float)
    for base in (10, *_OTHER_BASES):
        digits = np.hstack([circle(abs(n) // base**place, base) for place in places])
        bases["digit-circles" if base == 10 else f"base-{base}"] = digits
    return {name: kept for name, basis in bases.items() if (kept := _independent(basis)).size}


def circle(values: Sequence[Any] | NDArray[Any], period: float) -> Array:
    """Shaped (value, 2). Rounding makes the sine of a half turn exactly 0."""
    angle = 2 * np.pi * (np.asarray(values, dtype=float) % period / period)
    return np.stack([np.cos(angle), np.sin(angle)], axis=1).round(14)


def _independent(basis: Array) -> Array:
    """Without the columns that a constant and those before them already span."""
    kept: list[int] = []
    scaled = (basis - basis.mean(0)) / np.maximum(basis.std(0), 1e-3)
    for column in range(basis.shape[1]):
        if np.linalg.matrix_rank(scaled[:, [*kept, column]], tol=1e-6) > len(kept):
            kept.append(column)
    return basis[:, kept]
