"""`fit_regression`: how well a quantity, or its point on a circle, can be read at each layer."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked, inherit_arguments
from interp.core.errors import InputError, as_list, as_number, as_ordered, check_choice
from interp.core.progress import each
from interp.engine.activations import ActivationsLike, as_tensor
from interp.measures import inputs
from interp.measures.geometry.bases import circle
from interp.measures.geometry.folds import N_FOLDS, Folds, Split
from interp.measures.geometry.ridge import Ridge, default_penalties
from interp.measures.inputs import Target
from interp.results import intervals
from interp.results.figures.charts import Curves
from interp.results.result import Result


@checked
@dataclass(frozen=True, eq=False)
class Regression(Result):
    """What `fit_regression` returns: a `Result`, with tensors under each target's name. `save` omits those.

    A target has one column, or on a circle two: the cosine and the sine.

    Args:
        held_out: Each prompt's prediction by the fit that held it out, shaped (layer, prompt, column).
        weight: The weights of the fit on all prompts, for the raw activations, shaped (layer, column, d).
        bias: The bias of that fit, shaped (layer, column).
        covariance: The covariance of the activations with that fit's predictions, shaped like `weight`.
        fitted_on: The groups of the prompts that were fitted.
    """

    held_out: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    weight: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    bias: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    covariance: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    fitted_on: frozenset[Hashable] = field(default=frozenset(), repr=False)


inherit_arguments(Regression, Result)


class _Target(NamedTuple):
    """A target as columns of numbers, with its folds and its shuffled control."""

    name: str
    period: float | None
    folds: Folds
    real: Tensor
    shuffled: Tensor


class _Fit(NamedTuple):
    """The fit of one target at one layer."""

    held_out: Tensor
    control: Tensor
    weight: Tensor
    bias: Tensor
    covariance: Tensor
    penalty: Tensor


@checked
def fit_regression(
    acts: ActivationsLike,
    targets: Target | Mapping[str, Target],
    period: float | Mapping[Any, float | None] | None = None,
    *,
    penalty: float | Iterable[float] | None = None,
    groups: Iterable[Hashable] | None = None,
    seed: int = 0,
) -> Regression:
    """Fit a ridge regression for each target and layer, and score it on values that it has not seen.

    A target's values are dealt into 5 folds, and each fold is predicted by a fit on the others. That fit chooses its
    penalty by leaving out each of its own values in turn. `r2` is that of all the predictions together, and `low` and
    `high` take the `n` values as the examples. The `control` swaps the values among themselves at random.

    A circle can be read from any states that cluster by residue, whatever their shape. `fit_basis` tests the shape.
    `patching.Direction.from_regression` makes a direction of the fit.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d). They are centred, not scaled.
        targets: A number for each prompt, or a function from a prompt to one. For several targets, a dict of
            either, or an array or table with a column for each.
        period: If given, fit the cosine and sine of `2 pi target / period`. Pass the number itself, not its residue,
            so that numbers are held out. A dict gives some targets a period by name.
        penalty: The ridge penalty (scikit-learn's `alpha`), or several to choose from. The default is 23 values that
            suit the activations' scale. The table reports the penalty of the fit on all prompts.
        groups: A split key for each prompt, to hold out in place of the values and the prompts' own groups.
        seed: The seed of the folds and of the control.
    """
    fitted_on, acts = inputs.groups_in(acts), inputs.as_activations(acts)
    named = _by_name(targets)
    periods = period if isinstance(period, Mapping) else dict.fromkeys(named, period)
    periods = {check_choice("target", str(name), named): value for name, value in periods.items()}
    keys = None if groups is None else inputs.label_values(acts, groups)
    prepared = []
    for name in named:
        values = inputs.target_values(acts, name, named[name])
        real, shuffled = _real_and_shuffled(name, values, as_number(periods.get(name)), seed)
        folds = Folds.deal("groups", keys or values, acts.prompts, seed)
        prepared.append(_Target(name, periods.get(name), folds, real, shuffled))
    candidates = None if penalty is None else _penalties(penalty)

    by_folds = defaultdict(list)
    for target in prepared:
        by_folds[target.folds].append(target)
    splits = {folds: folds.splits(acts.prompts if keys is None else None) for folds in by_folds}

    fits: dict[str, list[_Fit]] = {name: [] for name in named}
    for layer in each("fitting regressions", acts.layers):
        x = inputs.layer_features(acts, layer, inputs.fitting_device(acts)).double()
        whole = Ridge(x)
        for folds, some in by_folds.items():
            for target, fit in zip(some, _fit_together(x, whole, some, splits[folds], candidates), strict=True):
                fits[target.name].append(fit)

    table = pd.concat([_table(target, acts.layers, fits[target.name]) for target in prepared], ignore_index=True)
    tensors: dict[str, Any] = {
        part: {name: torch.stack([getattr(fit, part) for fit in fits[name]]).float() for name in named}
        for part in ("held_out", "weight", "bias", "covariance")
    }
    labels = {"r2": "held-out R\N{SUPERSCRIPT TWO}", "control": "shuffled values"}
    chart = Curves(y="r2", hue=["target"] if len(named) > 1 else [], references=["control"], labels=labels)
    meta = {**acts.meta, "seeds": [seed], "n": len(acts.prompts), "held_out": "values" if keys is None else "groups"}
    return Regression("regression", table, meta, charts=[chart], fitted_on=fitted_on, **tensors)


def _by_name(targets: Any) -> dict[str, Any]:
    """The targets as a dict. A single one is named `target`, and an array's columns are named by their indices."""
    if not isinstance(targets, Mapping | pd.DataFrame) and not callable(targets):
        listed = as_ordered("targets", targets)
        if isinstance(listed[0], str) or not isinstance(listed[0], Iterable):
            return {"target": listed}
        targets = dict(enumerate(as_tensor("targets", listed).unbind(1)))
    named = {"target": targets} if callable(targets) else {str(name): one for name, one in targets.items()}
    if any(isinstance(one, Real) for one in as_list("targets", named.values())):
        raise InputError("a dict of targets has a list for each target's name. For one target, pass its values.")
    return named


def _real_and_shuffled(name: str, values: list[Any], period: Any, seed: int) -> tuple[Tensor, Tensor]:
    """A target's columns, and its control's. Equal values stay equal, so a fit that memorises them scores in both."""
    distinct = sorted(set(values))
    if len(distinct) < N_FOLDS:
        raise InputError(
            f"{name}: a regression needs {N_FOLDS} distinct values, and there are {len(distinct)}. "
            "For classes, use fit_probes. With a period, give the number and not its residue."
        )
    swapped = dict(zip(distinct, random.Random(f"control {seed}").sample(distinct, len(distinct)), strict=True))
    return _columns(name, values, period), _columns(name, [swapped[value] for value in values], period)


def _columns(name: str, values: list[Any], period: Any) -> Float[Tensor, "n column"]:
    if period is None:
        return torch.tensor(values, dtype=torch.float64)[:, None]
    if not isinstance(period, Real) or not 0 < float(period) < math.inf:
        raise InputError(f"a period must be a number above 0, not {period!r}.")
    points = torch.from_numpy(circle(values, float(period)))
    if points.std(0).max() < 1e-6:
        raise InputError(f"{name}: with a period of {period}, every value is at the same point of the circle.")
    return points


def _fit_together(
    x: Float[Tensor, "n d"],
    whole: Ridge,
    targets: Sequence[_Target],
    splits: Sequence[Split],
    candidates: Tensor | None,
) -> list[_Fit]:
    """Fit targets that have the same folds, and their controls, as the columns of one regression."""
    parts = [target.real for target in targets] + [target.shuffled for target in targets]
    y, widths = torch.cat(parts, dim=1).to(x.device), [part.shape[1] for part in parts]
    groups = torch.tensor(targets[0].folds.groups)

    def fit(ridge: Ridge, rows: Any) -> tuple[Tensor, Tensor, Tensor]:
        """A circle's two columns share a penalty, so that the fit does not depend on where its angle starts."""
        penalties = default_penalties(x[rows]) if candidates is None else candidates.to(x)
        errors = ridge.left_out_errors(y[rows], groups[rows].tolist(), penalties).split(widths, dim=1)
        chosen = torch.cat([penalties[own.sum(1).argmin()].expand(own.shape[1]) for own in errors])
        return *ridge.fit(y[rows], chosen), chosen

    held_out = torch.empty_like(y)
    for train, test in splits:
        weight, bias, _ = fit(Ridge(x[train]), train)
        held_out[test] = x[test] @ weight.T + bias
    weight, bias, chosen = fit(whole, slice(None))
    covariance = ((x - whole.mean) @ weight.T).T @ (x - whole.mean) / len(x)

    predictions = held_out.cpu().split(widths, dim=1)
    by_part = (tensor.cpu().split(widths) for tensor in (weight, bias, covariance, chosen))
    return list(map(_Fit, predictions, predictions[len(targets) :], *by_part))


def _table(target: _Target, layers: Sequence[int], fits: Sequence[_Fit]) -> pd.DataFrame:
    def by_group(differences: Tensor) -> np.ndarray:
        return np.bincount(target.folds.groups, differences.square().sum(1).numpy())

    spread = by_group(target.real - target.real.mean(0))
    errors = [by_group(target.real - fit.held_out) for fit in fits]
    scores = pd.DataFrame(intervals.r_squared("r2", own, spread, cross_validated=True) for own in errors)
    shuffled_spread = by_group(target.shuffled - target.shuffled.mean(0)).sum()
    return pd.DataFrame(
        {
            "target": target.name,
            "period": float(target.period or math.nan),
            "layer": layers,
            "n": len(spread),
            **scores,
            "control": [1 - by_group(target.shuffled - fit.control).sum() / shuffled_spread for fit in fits],
            "penalty": [fit.penalty[0].item() for fit in fits],
        }
    )


def _penalties(penalty: Any) -> Tensor:
    listed = as_list("penalties", [penalty] if isinstance(penalty, Real) else penalty, Real)
    if not all(0 < one < math.inf for one in listed):
        raise InputError(f"a penalty must be above 0 and finite, not {penalty!r}.")
    return torch.tensor(listed, dtype=torch.float64)
