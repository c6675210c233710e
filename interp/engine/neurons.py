"""Single MLP neurons: naming them, capturing only their activations, and how large their outputs are."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, ModelError, as_list, check_count, first_line
from interp.engine.checks.sites import check_layers
from interp.engine.runner import Runner
from interp.models.hooks import Read
from interp.models.model import Model, architecture_of
from interp.models.sites import Layers, site_shape
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Format, Position, as_positions

Neurons: TypeAlias = pd.DataFrame | Iterable[Sequence[Any]]
"""Tuples (layer, neuron) or (layer, neuron, position), or a table with columns of those names."""


class Neuron(NamedTuple):
    layer: int
    neuron: int
    position: Position

    def __str__(self) -> str:
        return f"layer {self.layer}, neuron {self.neuron}"


def as_neurons(model: Model, neurons: Neurons, at: Position) -> list[Neuron]:
    """Check some neurons against a model. One that names no position is at `at`."""
    if isinstance(neurons, pd.DataFrame):
        if not {"layer", "neuron"} <= set(neurons):
            raise InputError("a table of neurons needs the columns layer and neuron.")
        neurons = neurons.filter(Neuron._fields).to_numpy(object).tolist()
    found, last = [], site_shape(model, "post")[0] - 1
    for given in as_list("neurons", neurons):
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        parts = as_list("a neuron's parts", given) if is_list else []
        if len(parts) == 2:
            parts.append(at)
        if len(parts) != 3 or not isinstance(parts[2], str | int):
            raise InputError(f"a neuron is (layer, neuron) or (layer, neuron, position), not {given!r}.")
        layer, index, position = parts
        check_layers(model, "post", [layer], editing=True)
        found.append(Neuron(layer, check_count("a neuron's index", index, last, least=0), position))
    return found


@checked
def capture_neurons(
    model: Model, prompts: Iterable[AnyPrompt], neurons: Neurons, *, at: Position = "last", **format: Unpack[Format]
) -> Float[Tensor, "prompt neuron"]:
    """The activations of some MLP neurons, at the site `post`, from one pass. Unlike `capture`, this keeps no others.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        neurons: Tuples (layer, neuron) or (layer, neuron, position), or a table with columns of those names, such as
            that of `patching.top_neurons`.
        at: The position of a neuron that names none. If a position has several tokens, the last is read.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded, listed = encode(model, prompts, **format), as_neurons(model, neurons, at)
    layers, names = sorted({one.layer for one in listed}), list(dict.fromkeys(one.position for one in listed))
    index = torch.tensor([(layers.index(one.layer), names.index(one.position), one.neuron) for one in listed]).unbind(1)
    read = Read("post", tuple(layers), [[prompt.positions(name)[-1] for name in names] for prompt in encoded])
    values = torch.empty(len(encoded), len(listed), dtype=torch.float32)
    for _, p, acts in Runner(model, encoded, read).run(on_cpu=True):
        values[p] = acts[index]
    return values


@checked
def neuron_sizes(
    model: Model,
    prompts: Iterable[AnyPrompt],
    *,
    at: Position | Iterable[Position] = "last",
    layers: Layers = None,
    **format: Unpack[Format],
) -> pd.DataFrame:
    """A table of every MLP neuron's `size`: its standard deviation over prompts, times its output vector's length.

    The largest come first, and the other columns are `layer`, `neuron` and `position`. Neurons that matter tend to be
    large, so compare them with other large ones.

    Args:
        model: The model.
        prompts: At least two prompts, problems or texts.
        at: A position, or a list of them. If a position has several tokens, the last is read.
        layers: One layer, several, or by default all.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded, chosen = encode(model, prompts, **format), check_layers(model, "post", layers, editing=True)
    names = list(dict.fromkeys(as_list("positions", as_positions(at), (str, int))))  # type: ignore[arg-type]
    if len(encoded) < 2:
        raise InputError("a neuron's size is how much it varies, so it takes at least two prompts.")
    read = Read("post", tuple(chosen), [[prompt.positions(name)[-1] for name in names] for prompt in encoded])
    mean, squares = torch.zeros(2, len(chosen), len(names), site_shape(model, "post")[0], dtype=torch.float64)
    for n, (_, _, acts) in enumerate(Runner(model, encoded, read).run(on_cpu=True), 1):  # Welford's method
        step = acts - mean
        mean += step / n
        squares += step * (acts - mean)
    lengths = torch.stack([output_weights(model, layer).norm(dim=1) for layer in chosen])
    sizes = (squares / (len(encoded) - 1)).sqrt() * lengths[:, None]
    keys = pd.MultiIndex.from_product([chosen, names, range(sizes.shape[-1])], names=["layer", "position", "neuron"])
    table = keys.to_frame(index=False)[list(Neuron._fields)].assign(size=sizes.flatten().numpy())
    return table.sort_values("size", ascending=False, kind="stable", ignore_index=True)


def output_weights(model: Model, layer: int) -> Float[Tensor, "neuron d_model"]:
    """The vector that each neuron of a layer adds to the MLP's output, for each unit of its activation."""
    try:
        return model.blocks[layer - 1].mlp.W_out.detach().to("cpu", torch.float32)
    except (AttributeError, RuntimeError) as error:
        cause = first_line(error)
        raise ModelError(f"the neurons' output weights in {architecture_of(model)} cannot be read: {cause}") from error
