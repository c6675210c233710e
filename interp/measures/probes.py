"""A fitted linear probe for each layer, which can be saved and applied to other activations."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor

from interp.engine.activations import Activations
from interp.errors import InputError, as_list, check_choice, warn
from interp.measures.logistic import Features, Fits, fit_by_adam
from interp.names import RECIPES
from interp.results.tensors import check_same_model, load_tensors, save_tensors
from interp.storage import PathLike
from interp.tasks.arithmetic.problem import Problem

Labels = Iterable[Any] | Callable[[Any], Any]
"""A class for each prompt, or a function from a prompt to its class."""

MIN_EXAMPLES = 10


@dataclass(frozen=True, eq=False)
class Probe:
    weight: Float[Tensor, "layer k d"] = field(repr=False)
    """On the raw activations: the scaling is folded in."""
    bias: Float[Tensor, "layer k"] = field(repr=False)
    layers: tuple[int, ...]
    classes: tuple[Any, ...]
    meta: Mapping[str, Any] = field(repr=False)

    def predict(self, acts: Activations) -> NDArray[Any]:
        """The class of each prompt at each of the activations' layers, shaped (layer, prompt)."""
        check_same_model("probe", self.meta, acts.meta)
        found = []
        for layer in acts.layers:
            x = layer_features(acts, layer, self.weight.device)
            if layer not in self.layers or x.shape[1] != self.weight.shape[-1]:
                raise InputError(f"this probe has no layer {layer} that takes {x.shape[1]} features.")
            i = self.layers.index(layer)
            found.append((x.to(self.weight) @ self.weight[i].T + self.bias[i]).argmax(-1).tolist())
        return np.array([[self.classes[k] for k in row] for row in found])

    def save(self, path: PathLike) -> Path:
        record = {"layers": self.layers, "classes": self.classes, "meta": dict(self.meta)}
        return save_tensors(path, "probe", {"weight": self.weight, "bias": self.bias}, record)

    @classmethod
    def load(cls, path: PathLike) -> "Probe":
        tensors, record = load_tensors(path, "probe")
        classes = tuple(tuple(c) if isinstance(c, list) else c for c in record["classes"])
        return cls(tensors["weight"], tensors["bias"], tuple(record["layers"]), classes, record["meta"])


def train_probe(acts: Activations, labels: Labels, *, recipe: str = "converged", seed: int = 0) -> Probe:
    """Fit on all of `acts`, to use elsewhere. To learn how well a label can be read, use `fit_probes`."""
    classes, y = classify("labels", label_values(acts, labels))
    device = fitting_device(acts)
    everything = torch.ones(1, len(y), dtype=torch.bool, device=device)
    fits = [
        solver(layer_features(acts, layer, device), recipe, seed)(y[None].to(device), everything, len(classes))
        for layer in acts.layers
    ]
    converged = [bool(fit.converged) for fit in fits]
    if recipe == "converged" and not all(converged):
        warn(f"the probe at layer {acts.layers[converged.index(False)]} did not converge.")
    weight, bias = torch.cat([fit.weight for fit in fits]).cpu(), torch.cat([fit.bias for fit in fits]).cpu()
    meta = {**acts.meta, "recipe": recipe, "seed": seed, "converged": converged, "fitted_on": operand_pairs(acts)}
    return Probe(weight, bias, acts.layers, classes, meta)


def solver(
    x: Float[Tensor, "n d"], recipe: str, seed: int
) -> Callable[[Int[Tensor, "fit n"], Bool[Tensor, "fit n"], int], Fits]:
    if check_choice("recipe", recipe, RECIPES) == "converged":
        return Features(x).fit
    return lambda labels, train, k: fit_by_adam(x, labels, train, k, seed)


def operand_pairs(acts: Activations) -> list[list[int]]:
    return [list(pair) for pair in sorted({p.operands for p in acts.prompts if isinstance(p, Problem)})]


def label_values(acts: Activations, labels: Labels) -> list[Any]:
    """One plain Python value for each prompt."""
    listed = [labels(prompt) for prompt in acts.prompts] if callable(labels) else as_list("labels", labels)
    if len(listed) != len(acts.prompts):
        raise InputError(f"there are {len(listed)} labels for {len(acts.prompts)} prompts.")
    values = [label.tolist() if hasattr(label, "tolist") else label for label in listed]
    for value in values:
        if not isinstance(value, str | int | float | tuple) or value != value:
            raise InputError(f"a label must be a number, a string or a tuple, not {value!r}.")
    return values


def classify(name: str, values: list[Any]) -> tuple[tuple[Any, ...], Int[Tensor, "n"]]:
    """The classes, and each value's index among them."""
    counts = Counter(values)
    if len(counts) < 2:
        raise InputError(f"{name}: every example is {values[0]!r}, and a single class leaves nothing to tell apart.")
    if len(values) < MIN_EXAMPLES or sum(count > 1 for count in counts.values()) < 2:
        raise InputError(
            f"{name}: too few examples ({len(values)} in {len(counts)} classes). "
            f"A probe needs {MIN_EXAMPLES}, and two classes that each occur twice."
        )
    index = {value: i for i, value in enumerate(sorted(counts, key=lambda value: (type(value).__name__, value)))}
    return tuple(index), torch.tensor([index[value] for value in values])


def fitting_device(acts: Activations) -> torch.device:
    """The GPU if the activations came from one."""
    source = str(acts.meta.get("device", "")).partition("+")[0]
    return torch.device(source if source.startswith("cuda") and torch.cuda.is_available() else "cpu")


def layer_features(acts: Activations, layer: int, device: torch.device) -> Float[Tensor, "n d"]:
    x = acts.layer(layer).detach().flatten(1).to(device, torch.float32)
    if not x.isfinite().all():
        raise InputError(f"the activations hold NaN or infinity at layer {layer}.")
    return x
