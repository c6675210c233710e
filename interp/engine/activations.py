"""`Activations`: a tensor indexed by layer and prompt, with a record of where it came from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_number
from interp.tasks.prompts import AnyPrompt, as_prompts

TensorLike = Tensor | np.ndarray | Sequence[Any]


def as_tensor(what: str, values: Any) -> Tensor:
    """Convert a tensor, an array, a table or a list of those to a tensor of floats."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        if not isinstance(values, Tensor):
            values = np.array(values)  # a copy, since torch takes neither a reversed array nor a read-only one
            values = torch.from_numpy(values if values.dtype.kind == "f" else values.astype(float))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be an array of numbers, with every vector of one length.") from error
    return values if values.is_floating_point() else values.double()


@checked
@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """The activations that `capture` returns. `len` gives the number of prompts.

    Args:
        values: A float32 tensor on the CPU. It is shaped (layer, prompt, d_model) on the residual stream, and
            (layer, prompt, head, d_head) at a head's site.
        layers: The layer of each entry along the first axis.
        prompts: The prompt of each entry along the second axis.
        meta: The provenance: the model, the site, the position and the prompts' format.
    """

    values: Float[Tensor, "layer prompt *shape"]
    layers: tuple[int, ...]
    prompts: tuple[AnyPrompt, ...]
    meta: Mapping[str, Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(map(as_number, self.layers)))
        object.__setattr__(self, "prompts", tuple(self.prompts))
        counts = (len(self.layers), len(self.prompts)) if self.prompts else (len(self.layers),)
        if self.values.shape[: len(counts)] != counts:
            raise InputError(
                f"values shaped {tuple(self.values.shape)} are not of {len(self.layers)} layers "
                f"by {len(self.prompts)} prompts."
            )

    def __len__(self) -> int:
        return self.values.shape[1]

    def __repr__(self) -> str:
        layers = list(self.layers)
        shown = layers if len(layers) <= 6 else f"[{layers[0]}, {layers[1]}, ..., {layers[-1]}]"
        where = "".join(f", {key}={self.meta[key]!r}" for key in ("site", "at", "explained") if key in self.meta)
        return f"Activations(shape={tuple(self.values.shape)}, layers={shown}{where})"

    @checked
    def layer(self, layer: int) -> Float[Tensor, "prompt *shape"]:
        """The values at one layer.

        Args:
            layer: The layer's number, which is not its index if only some were captured.
        """
        if layer not in self.layers:
            nearest = min(self.layers, key=lambda other: abs(other - layer))
            raise InputError(f"layer {layer} was not captured. The nearest that was is {nearest}.")
        return self.values[self.layers.index(layer)]

    @checked
    def select(self, prompts: Iterable[AnyPrompt]) -> "Activations":
        """Copy the activations of some of the prompts.

        Args:
            prompts: The prompts to keep, in the order wanted.
        """
        index = {prompt: i for i, prompt in enumerate(self.prompts)}
        chosen = as_prompts("prompts", prompts)
        if absent := [prompt for prompt in chosen if prompt not in index]:
            raise InputError(f"{absent[0]} was not captured.")
        return replace(self, values=self.values[:, [index[prompt] for prompt in chosen]], prompts=tuple(chosen))


ActivationsLike = Activations | TensorLike
"""A bare tensor is shaped (layer, example, d), or (example, d) for one layer. Its layers count from 0."""
