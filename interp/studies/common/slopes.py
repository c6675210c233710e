"""Whether something follows a column's sum as an amount, or only its carry."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from numpy.typing import ArrayLike
from sklearn.linear_model import LinearRegression

import interp
from interp.studies.common.causal import FEWEST
from interp.studies.common.phrases import NEAR_TEN

LEAST_SHARE = 0.25
"""The least slope, or jump, that counts. It is a share of the difference between sums with and without the carry."""


def slope_within_sides(
    name: str,
    problems: Sequence[interp.Problem],
    place: str,
    values: Float[ndarray, "n"],
    sides: Sequence[int] = (0, 1),
    own_carry: ArrayLike | None = None,
) -> dict[str, float]:
    """How values rise with the column's sum among problems of one carry, over the gap between the two carries' sums.

    For values that differ by 1 between the carries, a pure amount gives 1 and a bit 0. Columns near 10 are left out,
    since even a bit may be unsure there. `sides` are the values of the carry to use. `own_carry` is the one that
    the model writes. It is held level too, since a bit that is often wrong rises with the sum on average.
    """
    carry, column = np.array([[problem.carry(place), problem.column(place)] for problem in problems]).T
    gap = column[carry == 1].mean() - column[carry == 0].mean()
    (kept,) = np.nonzero(~np.isin(column, NEAR_TEN) & np.isin(carry, sides))
    levels = np.column_stack([carry] if own_carry is None else [carry, np.asarray(own_carry)]).astype(float)
    found = coefficient(name, [problems[i] for i in kept.tolist()], column[kept] / gap, values[kept], levels[kept])
    return {f"n_{name}": len(kept)} | found


def coefficient(
    name: str, problems: Sequence[interp.Problem], x: ArrayLike, y: ArrayLike, others: Float[ndarray, "n k"]
) -> dict[str, float]:
    """The coefficient of `x` in a least-squares fit of `y` that has the `others` too, with a robust interval."""
    n, k = others.shape
    if n < FEWEST + 2 * k:
        return dict.fromkeys([name, f"{name}_low", f"{name}_high"], np.nan)
    both = np.column_stack([x, y]).astype(float)
    x_left, y_left = (both - LinearRegression().fit(others, both).predict(others)).round(9).T
    found = interp.intervals.ratio(name, x_left * y_left, x_left**2, prefix=f"{name}_", groups=problems)
    widening = np.sqrt(n / (n - k - 1))  # for the degrees of freedom that the others took
    return {key: found[name] + widening * (value - found[name]) for key, value in found.items()}
