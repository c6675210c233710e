"""The shape of numbers' states: bases such as the helix, the fit of states by a basis, and their spectrum."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.polynomial.legendre import legvander
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, as_ordered, check_choice, check_count
from interp.core.progress import each
from interp.engine.activations import Activations, ActivationsLike, TensorLike, as_tensor
from interp.measures.geometry.folds import Folds
from interp.measures.geometry.ridge import Ridge
from interp.measures.inputs import Target, as_activations, layer_features, target_values
from interp.results.figures.charts import Curves
from interp.results.result import Result

_CPU = torch.device("cpu")
_OTHER_PERIODS, _OTHER_BASES = (3, 7, 11, 13, 17, 19, 23, 29, 31), (7, 9, 11)
_SLOW = 50
"""A circle of this period or more is part of the smooth trend, which the control of other periods keeps."""


@checked
def number_bases(values: Iterable[float], *, periods: Iterable[float] = (2, 5, 10, 100)) -> dict[str, np.ndarray]:
    """Bases for `fit_basis`, by name. Each is shaped (value, rank), with no constant or redundant column.

    - `line` is the number, and `log` is `log(1 + n)`, if none is negative.
    - `circle-10` is the cosine and sine of period 10, and so on. The sine of period 2 is zero, so its rank is 1.
    - `helix` is the line and all the circles. Two controls have the same rank: a `polynomial` and `other-periods`,
      which has 3, 7, 11 and so on in place of the periods under 50.
    - `digit-circles` has each decimal digit on a circle of period 10, and `digit-lines` has each on a line.
      The controls `base-7`, `base-9` and `base-11` have as many digits' circles, in those bases.

    A basis that would be constant is left out, and so is a circle of which the values span less than half.

    Args:
        values: The whole numbers at which to evaluate the bases.
        periods: The periods of the helix's circles.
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


def circle(values: Sequence[Any] | np.ndarray, period: float) -> Float[np.ndarray, "value 2"]:
    """The cosine and sine of each value's angle. Rounding makes the sine of a half turn exactly 0."""
    angle = 2 * np.pi * (np.asarray(values, dtype=float) % period / period)
    return np.stack([np.cos(angle), np.sin(angle)], axis=1).round(14)


def _independent(basis: Float[np.ndarray, "value column"]) -> Float[np.ndarray, "value rank"]:
    """The basis without any column that a constant and the earlier columns already span."""
    kept: list[int] = []
    scaled = (basis - basis.mean(0)) / np.maximum(basis.std(0), 1e-3)
    for column in range(basis.shape[1]):
        if np.linalg.matrix_rank(scaled[:, [*kept, column]], tol=1e-6) > len(kept):
            kept.append(column)
    return basis[:, kept]


@checked
def fit_basis(
    acts: ActivationsLike,
    values: Target,
    basis: TensorLike | Mapping[str, TensorLike] | int,
    *,
    remove: Iterable[str] | str | None = None,
    seed: int = 0,
) -> Activations:
    """Predict each prompt's state from its row of a basis, by a least-squares fit on the other values.

        fitted = fit_basis(acts, numbers, number_bases(numbers)["helix"])

    This goes the other way from `fit_regression`, which reads the number from the state. The values are dealt into 5
    folds. The fitted states can be compared with the real states, or written into a model by `patching.Replace`.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d).
        values: The values to hold out: a number for each prompt, or a function from a prompt to one.
        basis: An array shaped (prompt, rank), or a dict of such parts, which are fitted together. A whole number is
            a count of principal components, found on other values. A state is projected on the components, so this
            fit, unlike the others, sees the state that it predicts. With 0, each state is the mean of the others.
        remove: Names of parts of the basis. The result is then the real states, less what these parts add to the fit.
            No other part may contain them, as a helix contains a line.
        seed: The seed of the folds.
    """
    acts = as_activations(acts)
    folds = Folds.deal("distinct values", target_values(acts, "values", values), acts.prompts, seed)
    if isinstance(basis, int):
        rank, columns = check_count("the number of components", basis, 10**6, least=0), None
        _, removed = _columns({}, remove, len(acts.prompts))
    else:
        columns, removed = _columns(basis, remove, len(acts.prompts))
        if _rank(columns) < _rank(columns[:, removed]) + _rank(columns[:, ~removed]):
            raise InputError(f"other parts of the basis contain some of {remove!r}, so it cannot be removed alone.")

    fitted = torch.empty(len(acts.layers), len(acts.prompts), acts.values[0, 0].numel())
    for train, test in each("fitting the basis", folds.splits()):
        if columns is not None:
            scaled = _standardised(columns, train)
            least_squares = torch.linalg.pinv(scaled[train], rtol=1e-10)
        for i, layer in enumerate(acts.layers):
            x = layer_features(acts, layer, _CPU).double()
            mean = x[train].mean(0)
            if columns is None:
                components = Ridge(x[train]).components(rank)
                found = mean + (x[test] - mean) @ components @ components.T
            elif remove is None:
                found = mean + scaled[test] @ (least_squares @ (x[train] - mean))
            else:
                found = x[test] - (scaled[test] * removed) @ (least_squares @ (x[train] - mean))
            fitted[i, test] = found.float()
    return replace(acts, values=fitted.reshape(acts.values.shape))


def _standardised(columns: Float[Tensor, "n rank"], rows: Any) -> Float[Tensor, "n rank"]:
    """Standardise by the statistics of `rows`. A column that is constant there, such as period 2's sine, becomes 0."""
    deviation = columns[rows].std(0)
    is_constant = deviation <= 1e-12 * columns[rows].abs().amax(0).clamp(min=1)
    return (columns - columns[rows].mean(0)) / torch.where(is_constant, math.inf, deviation)


def _rank(columns: Float[Tensor, "n rank"]) -> int:
    return int(torch.linalg.matrix_rank(_standardised(columns, slice(None)), rtol=1e-10)) if columns.numel() else 0


def _columns(basis: Any, remove: Any, n: int) -> tuple[Float[Tensor, "n rank"], Tensor]:
    """The basis's parts side by side, and a mask of the columns to remove."""
    if remove is not None and not (isinstance(basis, Mapping) and basis):
        raise InputError("remove= names parts of the basis, which must then be a dict of them.")
    parts = basis if isinstance(basis, Mapping) else {"basis": basis}
    names = [] if remove is None else as_list("parts to remove", [remove] if isinstance(remove, str) else remove)
    gone = [check_choice("part", name, list(map(str, parts))) for name in names]
    columns, removed = [torch.zeros(n, 1, dtype=torch.float64)], [False]  # so that an empty basis fits the mean
    for name, given in parts.items():
        part = as_tensor("a basis", given).detach().cpu().double()
        if part.ndim not in (1, 2) or len(part) != n or not part.isfinite().all():
            raise InputError(f"a basis needs a row of finite numbers for each of {n} prompts, not {tuple(part.shape)}.")
        columns.append(part if part.ndim == 2 else part[:, None])
        removed += [str(name) in gone] * columns[-1].shape[1]
    return torch.cat(columns, dim=1), torch.tensor(removed)


@checked
def fourier_spectrum(acts: ActivationsLike, values: Target) -> Result:
    """The `power` of the states along the number, by `layer` and `period`, as a share of their variance.

    For N values the periods are N/1 to N/(N/2) steps, and the powers add up to 1. A period shorter than two steps shows
    as a longer one. From 30 values on, the last few are left out, so that N is a multiple of ten and 2, 5 and 10 are
    among the periods. Prompts that share a value are averaged.

    Noise has 2/N at each period, and a line has most at the longest. A peak may come from round numbers' being
    more common, so check it with `fit_regression(..., period=)` on the other numbers.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d).
        values: A whole number for each prompt, or a function from a prompt to one. They must be evenly spaced.
    """
    acts = as_activations(acts)
    given = target_values(acts, "values", values)
    if any(value != int(value) or abs(value) > 10**15 for value in given) or len(set(given)) < 2:
        raise InputError("a spectrum needs at least two distinct values, all whole numbers of at most 15 digits.")
    distinct, index, counts = np.unique(np.array(given, dtype=np.int64), return_inverse=True, return_counts=True)
    steps = np.diff(distinct)
    if steps.min() != steps.max():
        raise InputError(f"a spectrum needs evenly spaced values, and these are {steps.min()} to {steps.max()} apart.")
    size = len(distinct) if len(distinct) < 30 else len(distinct) // 10 * 10
    cycles = np.arange(1, size // 2 + 1)

    tables = []
    for layer in acts.layers:
        x = layer_features(acts, layer, _CPU).double()
        sums = x.new_zeros(len(distinct), x.shape[1]).index_add(0, torch.from_numpy(index), x)
        states = (sums / torch.from_numpy(counts)[:, None])[:size]
        power = torch.fft.rfft(states, dim=0)[1:].abs().square().sum(1).numpy()
        power *= np.where(2 * cycles == size, 1, 2)  # every other frequency has a mirror image
        variance = float((states - states.mean(0)).square().sum())
        share = power / (size * variance) if variance > 1e-10 * states.square().sum() else math.nan
        tables.append(pd.DataFrame({"layer": layer, "period": steps[0] * size / cycles, "power": share}))
    shown = {"layer": list(acts.layers[:: math.ceil(len(acts.layers) / 4)])}
    labels = {"power": "share of the variance"}
    chart = Curves(x="period", y="power", panels=["layer"], where=shown, limits=None, log_x=True, labels=labels)
    table = pd.concat(tables, ignore_index=True)
    return Result("spectrum", table, {**acts.meta, "n": len(given)}, charts=[chart])
