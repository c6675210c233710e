"""`Activations`: a tensor by layer and prompt, which remembers what it is of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError, as_list
from interp.tasks.prompts import AnyPrompt


@dataclass(frozen=True, eq=False)
class Activations:
    """What `capture` returns.

    Args:
        values: Float32, on the CPU. After layer and prompt, the shape is (d_model,) on the residual stream, and
            (head, d_head) at a head.
        layers: The layer of each entry along the first axis.
        prompts: The prompt of each entry along the second.
        meta: Provenance: the model, the site, the position and how the prompts were put.
    """

    values: Float[Tensor, "layer prompt *shape"] = field(repr=False)
    layers: tuple[int, ...]
    prompts: tuple[AnyPrompt, ...] = field(repr=False)
    meta: Mapping[str, Any] = field(repr=False)

    def layer(self, layer: int) -> Float[Tensor, "prompt *shape"]:
        """The values at one layer.

        Args:
            layer: The layer's number, which is not its index if only some were captured.
        """
        if layer not in self.layers:
            nearest = min(self.layers, key=lambda other: abs(other - layer))
            raise InputError(f"layer {layer} was not captured. The nearest that was is {nearest}.")
        return self.values[self.layers.index(layer)]

    def select(self, prompts: Iterable[AnyPrompt]) -> "Activations":
        """A copy that holds only some of the prompts.

        Args:
            prompts: Those to keep, in the order wanted.
        """
        index = {prompt: i for i, prompt in enumerate(self.prompts)}
        chosen = as_list("prompts", prompts)
        if absent := [prompt for prompt in chosen if prompt not in index]:
            raise InputError(f"{absent[0]} was not captured.")
        return replace(self, values=self.values[:, [index[prompt] for prompt in chosen]], prompts=tuple(chosen))


ActivationsLike = Activations | Tensor | np.ndarray
"""A bare tensor is shaped (layer, example, d), or (example, d) for one layer. Its layers count from 0."""
