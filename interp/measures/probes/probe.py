"""A fitted linear probe for each layer, which can be saved and applied to other activations."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.core.names import Recipe
from interp.core.progress import each
from interp.core.storage import PathLike
from interp.engine.activations import Activations, ActivationsLike
from interp.measures.inputs import Labels, as_activations, fitting_device, groups_in, label_values, layer_features
from interp.measures.probes.cross_validation import classify
from interp.measures.probes.logistic import WEIGHT_TOLERANCE, solver
from interp.results.tensors import check_same_model, load_tensors, record_groups, save_tensors


@checked
@dataclass(frozen=True, eq=False)
class Probe:
    """What `train_probe` returns: a linear classifier for each layer.

    Args:
        weight: The weights, with a row for each class. They apply to raw activations: the scaling is folded in.
        bias: The bias of each class.
        layers: The layer of each classifier.
        classes: The label that each row stands for.
        meta: The provenance of the activations, and how the probe was trained.
        fitted_on: The groups of the prompts that the probe was fitted on.
    """

    weight: Float[Tensor, "layer k d"] = field(repr=False)
    bias: Float[Tensor, "layer k"] = field(repr=False)
    layers: tuple[int, ...]
    classes: tuple[Any, ...]
    meta: Mapping[str, Any] = field(repr=False)
    fitted_on: frozenset[Hashable] = field(default=frozenset(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        vars(self).update(record_groups(self.fitted_on, self.meta))

    @checked
    def predict(self, acts: ActivationsLike) -> NDArray[Any]:
        """The class of each prompt at each of the activations' layers, shaped (layer, prompt).

        Args:
            acts: `Activations`, or a bare tensor with an entry for each of the probe's layers.
        """
        if not isinstance(acts, Activations):
            bare = as_activations(acts)
            if len(bare.layers) != len(self.layers):
                raise InputError(f"this probe has {len(self.layers)} layers, and the tensor has {len(bare.layers)}.")
            acts = replace(bare, layers=self.layers)
        check_same_model("probe", self.meta, acts.meta)
        found = []
        for layer in acts.layers:
            x = layer_features(acts, layer, self.weight.device)
            if layer not in self.layers or x.shape[1] != self.weight.shape[-1]:
                raise InputError(f"this probe has no layer {layer} that takes {x.shape[1]} features.")
            i = self.layers.index(layer)
            found.append((x.to(self.weight) @ self.weight[i].T + self.bias[i]).argmax(-1).tolist())
        return np.array([[self.classes[k] for k in row] for row in found])

    @checked
    def save(self, path: PathLike) -> Path:
        """Save the probe as safetensors, and return the path.

        Args:
            path: The file to write.
        """
        record = {"layers": self.layers, "classes": self.classes, "meta": dict(self.meta)}
        return save_tensors(path, "probe", {"weight": self.weight, "bias": self.bias}, record)

    @classmethod
    @checked
    def load(cls, path: PathLike) -> "Probe":
        """Load a probe that `save` wrote.

        Args:
            path: The file to read.
        """
        tensors, record = load_tensors(path, "probe")
        classes = tuple(tuple(c) if isinstance(c, list) else c for c in record["classes"])
        return cls(tensors["weight"], tensors["bias"], tuple(record["layers"]), classes, record["meta"])


@checked
def train_probe(acts: ActivationsLike, labels: Labels, *, recipe: Recipe = "converged", seed: int = 0) -> Probe:
    """Train a probe on all of `acts`, for use elsewhere. To learn how well a label can be read, use `fit_probes`.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d).
        labels: A class for each prompt, or a function from a prompt to its class.
        recipe: `converged` trains to the optimum. `paper` is the addition paper's 10 epochs of Adam.
        seed: The seed of the `paper` recipe.
    """
    fitted_on, acts = groups_in(acts), as_activations(acts)
    classes, y = classify("labels", label_values(acts, labels))
    device = fitting_device(acts)
    everything = torch.ones(1, len(y), dtype=torch.bool, device=device)
    fits = []
    for layer in each("training the probe", acts.layers):
        fit = solver(layer_features(acts, layer, device), recipe, seed, WEIGHT_TOLERANCE)
        fits.append(fit(y[None].to(device), everything, len(classes)))
    weight, bias = torch.cat([one.weight for one in fits]).cpu(), torch.cat([one.bias for one in fits]).cpu()
    meta = {**acts.meta, "recipe": recipe, "seed": seed, "converged": [recipe == "converged"] * len(fits)}
    return Probe(weight, bias, acts.layers, classes, meta, fitted_on=fitted_on)
