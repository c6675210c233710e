"""Subspaces to patch along, one for each layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.activations import Activations
from interp.errors import InputError, check_choice, check_count
from interp.measures.probes import Labels, Probe, classify, label_values, layer_features, operand_pairs, train_probe
from interp.results.tensors import load_tensors, save_tensors
from interp.storage import PathLike
from interp.tasks.arithmetic.problem import Problem


@dataclass(frozen=True, eq=False)
class Direction:
    """A subspace of rank k at each of some layers. It is a direction proper when k is 1."""

    name: str
    basis: Float[Tensor, "layer rank d"] = field(repr=False)
    """Orthonormal rows. A row is zero where the data span fewer dimensions than the rank."""
    layers: tuple[int, ...]
    meta: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def at(self, layer: int) -> Float[Tensor, "rank d"]:
        if layer not in self.layers:
            raise InputError(f"the direction {self.name!r} has the layers {list(self.layers)}, not {layer}.")
        return self.basis[self.layers.index(layer)]

    @classmethod
    def from_probe(cls, probe: Probe, *, rank: int | None = None) -> "Direction":
        """The span of the differences between a probe's class weights."""
        basis = _leading(probe.weight - probe.weight.mean(1, keepdim=True), rank)
        return cls("probe", basis, probe.layers, probe.meta)

    def random(self, seed: int = 0) -> "Direction":
        """The control: a uniformly random subspace of the same rank at each layer."""
        vectors = [gaussian(self.basis.shape[1:], seed, layer) for layer in self.layers]
        return Direction("random", orthonormal(torch.stack(vectors)), self.layers, {"seed": seed})

    def check_unseen(self, problems: Iterable[Problem]) -> None:
        """Refuse to be tested on an operand pair that it was fitted on."""
        seen = {tuple(pair) for pair in self.meta.get("fitted_on", ())}
        for problem in problems:
            if problem.operands in seen:
                raise InputError(
                    f"the direction {self.name!r} was fitted on the operands of {problem}, so it cannot be tested "
                    "there. interp.split_problems makes separate sets."
                )

    def save(self, path: PathLike) -> Path:
        record = {"name": self.name, "layers": self.layers, "meta": dict(self.meta)}
        return save_tensors(path, "direction", {"basis": self.basis}, record)

    @classmethod
    def load(cls, path: PathLike) -> "Direction":
        tensors, record = load_tensors(path, "direction")
        return cls(record["name"], tensors["basis"], tuple(record["layers"]), record["meta"])


def fit_direction(
    acts: Activations, labels: Labels, kind: str = "mean-diff", *, rank: int | None = None, seed: int = 0
) -> Direction:
    """The subspace that tells the classes apart: by their means, by a `probe`'s weights, or a `random` one.

    The rank is one less than the number of classes, unless a lower `rank` keeps the leading part only.
    """
    check_choice("direction", kind, ("mean-diff", "probe", "random"))
    if acts.values.ndim != 3:
        raise InputError(f"directions are fitted on vectors, and {acts.meta.get('site')} has one for each head.")
    if kind == "probe":
        return Direction.from_probe(train_probe(acts, labels), rank=rank)
    classes, y = classify("labels", label_values(acts, labels))
    members = torch.nn.functional.one_hot(y, len(classes)).T.double()
    shares = members / members.sum(1, keepdim=True)
    means = torch.stack([shares @ layer_features(acts, layer, y.device).double() for layer in acts.layers])
    meta = {**acts.meta, "fitted_on": operand_pairs(acts)}
    found = Direction("mean-diff", _leading(means - means.mean(1, keepdim=True), rank), acts.layers, meta)
    return found.random(seed) if kind == "random" else found


def orthonormal(vectors: Float[Tensor, "*layer k d"]) -> Float[Tensor, "*layer rank d"]:
    """A basis of the rows' span, the most important first."""
    _, strengths, basis = torch.linalg.svd(vectors.detach().cpu().double(), full_matrices=False)
    return (basis * (strengths > 1e-6 * strengths[..., :1])[..., None]).float()


def gaussian(shape: tuple[int, ...], seed: int, layer: int) -> Tensor:
    """A layer's draw does not depend on which other layers are drawn."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1_000_003 * layer + seed + 1))


def _leading(centred: Float[Tensor, "layer k d"], rank: int | None) -> Float[Tensor, "layer rank d"]:
    most = centred.shape[1] - 1
    return orthonormal(centred)[:, : most if rank is None else check_count("rank", rank, most)]
