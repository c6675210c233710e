"""Converting activations, labels and targets, as users give them, to what a fit needs."""

import math
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError, as_ordered
from interp.engine.activations import Activations, as_tensor
from interp.tasks.prompts import split_key

Labels = Iterable[Any] | Callable[[Any], Any]
"""A class for each prompt, or a function from a prompt to its class."""

Target = Iterable[Any] | Callable[[Any], Any]
"""A number for each prompt, or a function from a prompt to its number."""


def as_activations(acts: object) -> Activations:
    """Wrap a bare tensor as `Activations`, whose prompts are the examples' indices."""
    if isinstance(acts, Activations):
        return acts
    values = as_tensor("activations", acts).float()
    if values.ndim not in (2, 3) or not values.numel():
        raise InputError(f"activations must be shaped (layer, prompt, d) or (prompt, d), not {tuple(values.shape)}.")
    values = values if values.ndim == 3 else values[None]
    return Activations(values, tuple(range(len(values))), tuple(map(str, range(values.shape[1]))), {})


def groups_in(acts: object) -> frozenset[Hashable]:
    """The split keys of the prompts. A bare tensor has none."""
    return frozenset(map(split_key, acts.prompts)) if isinstance(acts, Activations) else frozenset()


def label_values(acts: Activations, labels: Labels) -> list[Any]:
    """One plain Python value for each prompt."""
    listed = [labels(prompt) for prompt in acts.prompts] if callable(labels) else as_ordered("labels", labels)
    if len(listed) != len(acts.prompts):
        raise InputError(f"there are {len(listed)} labels for {len(acts.prompts)} prompts.")
    listed = [(float(label.left), float(label.right)) if isinstance(label, pd.Interval) else label for label in listed]
    values = [label.tolist() if hasattr(label, "tolist") else label for label in listed]
    for value in values:
        if not isinstance(value, str | int | float | tuple) or value != value:
            raise InputError(f"a label must be a number, a string or a tuple, not {value!r}.")
    return values


def target_values(acts: Activations, name: str, target: Target) -> list[Any]:
    """One finite number for each prompt."""
    values = as_ordered(name, map(target, acts.prompts) if callable(target) else target)
    if len(values) != len(acts.prompts):
        raise InputError(f"{name}: there are {len(values)} values for {len(acts.prompts)} prompts.")
    for value in values:
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"{name}: each prompt needs one finite number, not {value!r}.")
    return values


def fitting_device(acts: Activations) -> torch.device:
    """The GPU that the activations came from, or else the CPU."""
    source = str(acts.meta.get("device", "")).partition("+")[0]
    return torch.device(source if source.startswith("cuda") and torch.cuda.is_available() else "cpu")


def layer_features(acts: Activations, layer: int, device: torch.device) -> Float[Tensor, "n d"]:
    x = acts.layer(layer).detach().flatten(1).to(device, torch.float32)
    if not x.sum().isfinite() and not x.isfinite().all():  # the sum is far quicker, but can overflow
        raise InputError(f"the activations hold NaN or infinity at layer {layer}.")
    return x
