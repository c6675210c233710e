"""From `Activations` and labels, as users give them, to the tensors that a fit needs."""

from collections.abc import Callable, Hashable, Iterable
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


def as_activations(acts: object) -> Activations:
    """The examples of a bare tensor are named by their indices."""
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


def fitting_device(acts: Activations) -> torch.device:
    """The GPU if the activations came from one."""
    source = str(acts.meta.get("device", "")).partition("+")[0]
    return torch.device(source if source.startswith("cuda") and torch.cuda.is_available() else "cpu")


def layer_features(acts: Activations, layer: int, device: torch.device) -> Float[Tensor, "n d"]:
    x = acts.layer(layer).detach().flatten(1).to(device, torch.float32)
    if not x.sum().isfinite() and not x.isfinite().all():  # the sum is far quicker, but can overflow
        raise InputError(f"the activations hold NaN or infinity at layer {layer}.")
    return x
