"""`fit_regression`: how well a quantity, or its point on a circle, can be read at each layer."""

import math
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

from interp.core.arguments import checked
from interp.core.docstrings import inherit_arguments
from interp.core.errors import InputError, as_list, check_choice
from interp.core.progress import task
from interp.engine.activations import ActivationsLike
from interp.measures.geometry.folds import Split
from interp.measures.geometry.ridge import Ridge, default_penalties
from interp.measures.geometry.targets import RegressionTarget, Target, by_name
from interp.measures.inputs import as_activations, fitting_device, groups_in, label_values, layer_features
from interp.results import intervals
from interp.results.figures.charts import Curves
from interp.results.result import Result


@checked
@dataclass(frozen=True, eq=False)
class Regression(Result):
    """What `fit_regression` returns: a `Result`, and tensors by the target's name, which `save` leaves out.

    A target has one column, or on a circle two: the cosine and the sine.

    Args:
        held_out: Shaped (layer, prompt, column): each prompt's prediction by the fit that held it out.
        weight: Shaped (layer, column, d): the fit on all prompts, on the raw activations.
        bias: Shaped (layer, column).
        covariance: Shaped like `weight`: of the activations with that fit's predictions.
        fitted_on: The groups of the prompts.
    """

    held_out: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    weight: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    bias: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    covariance: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    fitted_on: frozenset[Hashable] = field(default=frozenset(), repr=False)


inherit_arguments(Regression, Result)


class _Fit(NamedTuple):
    """One target at one layer."""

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
        period: Fit the cosine and sine of `2 pi target / period`. Give the number itself, and not its residue, so
            that numbers are held out. A dict gives some targets a period by name.
        penalty: As scikit-learn's `alpha`: one, or several to choose from. By default 23, which suit the
            activations' scale. The table has that of the fit on all prompts.
        groups: A split key for each prompt, to hold out in place of the values and the prompts' own groups.
        seed: Chooses the folds and the control.
    """
    fitted_on, acts = groups_in(acts), as_activations(acts)
    named = by_name(targets)
    periods = (
        {str(name): period[name] for name in period} if isinstance(period, Mapping) else dict.fromkeys(named, period)
    )
    for name in periods:
        check_choice("target", name, named)
    keys = None if groups is None else label_values(acts, groups)
    prepared = [RegressionTarget.of(acts, name, named[name], periods.get(name), keys, seed) for name in named]
    candidates = None if penalty is None else _penalties(penalty)

    sharing = defaultdict(list)
    for target in prepared:
        sharing[target.folds].append(target)
    splits = {folds: folds.splits(acts.prompts if keys is None else None) for folds in sharing}

    fits: dict[str, list[_Fit]] = {name: [] for name in named}
    with task("fitting regressions", len(acts.layers)) as advance:
        for layer in acts.layers:
            x = layer_features(acts, layer, fitting_device(acts)).double()
            whole = Ridge(x)
            for folds, some in sharing.items():
                for target, fit in zip(some, _fit_together(x, whole, some, splits[folds], candidates), strict=True):
                    fits[target.name].append(fit)
            advance(1)

    table = pd.concat([_table(target, acts.layers, fits[target.name]) for target in prepared], ignore_index=True)
    tensors: dict[str, Any] = {
        part: {name: torch.stack([getattr(fit, part) for fit in fits[name]]).float() for name in named}
        for part in ("held_out", "weight", "bias", "covariance")
    }
    labels = {"r2": "held-out R\N{SUPERSCRIPT TWO}", "control": "shuffled values"}
    chart = Curves(y="r2", hue=["target"] if len(named) > 1 else [], references=["control"], labels=labels)
    meta = {**acts.meta, "seeds": [seed], "n": len(acts.prompts), "held_out": "values" if keys is None else "groups"}
    return Regression("regression", table, meta, charts=[chart], fitted_on=fitted_on, **tensors)


def _fit_together(
    x: Float[Tensor, "n d"],
    whole: Ridge,
    targets: Sequence[RegressionTarget],
    splits: Sequence[Split],
    candidates: Tensor | None,
) -> list[_Fit]:
    """Targets that have the same folds, with their controls, as the columns of one regression."""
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


def _table(target: RegressionTarget, layers: Sequence[int], fits: Sequence[_Fit]) -> pd.DataFrame:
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
