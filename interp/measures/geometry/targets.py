"""From a regression's targets, as users give them, to columns of numbers with their folds and their control."""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError, as_list, as_number, as_ordered
from interp.engine.activations import Activations, as_tensor
from interp.measures.geometry.folds import N_FOLDS, Folds
from interp.measures.geometry.number_bases import circle

Target = Iterable[Any] | Callable[[Any], Any]
"""A number for each prompt, or a function from a prompt to its number."""


@dataclass(frozen=True)
class RegressionTarget:
    name: str
    period: float | None
    folds: Folds
    real: Float[Tensor, "n column"]
    shuffled: Float[Tensor, "n column"]
    """Prompts that share a value still share one, so a fit that remembers values scores here too."""

    @classmethod
    def of(
        cls, acts: Activations, name: str, target: Any, period: Any, groups: Sequence[Hashable] | None, seed: int
    ) -> "RegressionTarget":
        values = numbers_for(acts, name, target)
        distinct = sorted(set(values))
        if len(distinct) < N_FOLDS:
            raise InputError(
                f"{name}: a regression needs {N_FOLDS} distinct values, and there are {len(distinct)}. "
                "For classes, use fit_probes. With a period, give the number and not its residue."
            )
        swapped = dict(zip(distinct, random.Random(f"control {seed}").sample(distinct, len(distinct)), strict=True))
        real, shuffled = (_columns(name, each, as_number(period)) for each in (values, [swapped[v] for v in values]))
        return cls(name, period, Folds.deal("groups", groups or values, acts.prompts, seed), real, shuffled)


def by_name(targets: Any) -> dict[str, Any]:
    """The columns of an array are named by their indices."""
    if not isinstance(targets, Mapping | pd.DataFrame) and not callable(targets):
        listed = as_ordered("targets", targets)
        if isinstance(listed[0], str) or not isinstance(listed[0], Iterable):
            return {"target": listed}
        targets = dict(enumerate(as_tensor("targets", listed).unbind(1)))
    named = {"target": targets} if callable(targets) else {str(name): one for name, one in targets.items()}
    if any(isinstance(one, Real) for one in as_list("targets", named.values())):
        raise InputError("a dict of targets has a list for each target's name. For one target, pass its values.")
    return named


def numbers_for(acts: Activations, name: str, target: Target) -> list[Any]:
    """One finite number for each prompt."""
    values = as_ordered(name, map(target, acts.prompts) if callable(target) else target)
    if len(values) != len(acts.prompts):
        raise InputError(f"{name}: there are {len(values)} values for {len(acts.prompts)} prompts.")
    for value in values:
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"{name}: each prompt needs one finite number, not {value!r}.")
    return values


def _columns(name: str, values: list[Any], period: Any) -> Float[Tensor, "n column"]:
    if period is None:
        return torch.tensor(values, dtype=torch.float64)[:, None]
    if not isinstance(period, Real) or not 0 < float(period) < math.inf:
        raise InputError(f"a period must be a number above 0, not {period!r}.")
    points = torch.from_numpy(circle(values, float(period)))
    if points.std(0).max() < 1e-6:
        raise InputError(f"{name}: with a period of {period}, every value is at the same point of the circle.")
    return points
