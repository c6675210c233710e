"""Subspaces to patch along, one for each layer."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_choice, check_count
from interp.core.storage import PathLike
from interp.engine.activations import ActivationsLike
from interp.measures.geometry.regression import Regression
from interp.measures.inputs import Labels, as_activations, groups_in, label_values, layer_features
from interp.measures.probes.cross_validation import classify
from interp.measures.probes.probe import Probe, train_probe
from interp.results.tensors import load_tensors, record_groups, save_tensors
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.prompts import AnyPrompt, as_prompts, name_of, split_key

DirectionKind = Literal["mean-diff", "probe", "pattern", "random", "matched"]
_ANCHORS = 10_000
"""Added to a layer's number to seed a second draw, independent of the layer's first."""


@checked
@dataclass(frozen=True, eq=False)
class Direction:
    """A subspace to patch along, at each of some layers. At rank 1 it is a single direction.

    A patch along it adds `difference @ reader.T @ basis`, where the difference is the source's state minus the base's.

    Args:
        name: The direction's name in tables.
        basis: Orthonormal rows. A row is zero where the data span fewer dimensions than the rank.
        layers: The layer of each subspace.
        meta: The provenance of the activations, and how the direction was fitted.
        fitted_on: The groups of the training prompts. Testing the direction on these groups is refused.
        reader: The rows that measure the difference, if not the basis. `pattern` and `matched` directions have one.
    """

    name: str
    basis: Float[Tensor, "layer rank d"] = field(repr=False)
    layers: tuple[int, ...]
    meta: Mapping[str, Any] = field(default_factory=dict, repr=False)
    fitted_on: frozenset[Hashable] = field(default=frozenset(), repr=False, kw_only=True)
    reader: Float[Tensor, "layer rank d"] | None = field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.reader is not None and self.reader.shape != self.basis.shape:
            raise InputError(f"a reader is shaped like its basis, {tuple(self.basis.shape)}.")
        vars(self).update(record_groups(self.fitted_on, self.meta))

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @checked
    def at(self, layer: int) -> Float[Tensor, "rank d"]:
        """Return the basis at one layer. This omits any `reader`, so pass the direction itself to an edit.

        Args:
            layer: The layer's number.
        """
        return self.basis[self._index(layer)]

    @checked
    def select(self, layers: Iterable[int]) -> "Direction":
        """Return a copy that holds only some of the layers.

        Args:
            layers: The layers to keep.
        """
        kept = tuple(as_list("layers", layers, int))
        index = [self._index(layer) for layer in kept]
        reader = None if self.reader is None else self.reader[index]
        return replace(self, basis=self.basis[index], layers=kept, reader=reader)

    def _index(self, layer: int) -> int:
        if layer not in self.layers:
            raise InputError(f"the direction {self.name!r} has the layers {list(self.layers)}, not {layer}.")
        return self.layers.index(layer)

    @classmethod
    @checked
    def from_probe(cls, probe: Probe, *, rank: int | None = None) -> "Direction":
        """Make the direction that spans the differences between a probe's class weights.

        The weights cancel noise, and need not point where the signal lies. So a patch along them can be tiny,
        and finding no effect says little. `pattern` fixes that.

        Args:
            probe: The probe.
            rank: Keep only this many leading dimensions. The default is one less than the number of classes.
        """
        return cls("probe", _differences(probe.weight, rank), probe.layers, probe.meta, fitted_on=probe.fitted_on)

    @classmethod
    @checked
    def from_regression(cls, fit: Regression, *, targets: Iterable[str] | str | None = None) -> "Direction":
        """Make a direction that reads along a regression's weights, and writes along their `pattern`.

        After a patch along it, the regression reads the source's value. A patch along the weights themselves,
        `fit.weight[target]`, can be tiny, as for a probe.

        Args:
            fit: A result of `fit_regression`.
            targets: The names of the targets to span together. The default is all.
        """
        if not fit.weight:
            raise InputError("a saved regression has no weights. Fit it again, and save its direction.")
        targets = [targets] if isinstance(targets, str) else targets
        names = fit.weight if targets is None else as_list("targets", targets)
        chosen = [check_choice("target", name, fit.weight) for name in names]
        weight = torch.cat([fit.weight[name] for name in chosen], 1).double()
        covariance = torch.cat([fit.covariance[name] for name in chosen], 1).double()
        deviation = (weight * covariance).sum(-1, keepdim=True).sqrt()  # a target's units must not set its weight
        weight, covariance = (torch.where(deviation > 0, rows / deviation, 0) for rows in (weight, covariance))
        patterns = torch.linalg.pinv(weight @ covariance.mT, rtol=1e-5) @ covariance
        basis, reader = on_orthonormal_basis(patterns, weight)
        layers = tuple(fit.table.layer.unique().tolist())
        return cls("regression", basis, layers, fit.meta, fitted_on=fit.fitted_on, reader=reader)

    @checked
    def pattern(self, acts: ActivationsLike) -> "Direction":
        """Return a direction that reads along this one, and writes along its activation pattern (Haufe et al., 2014).

        The pattern is how the activations vary with the reading. After a patch along it, this direction reads the
        source's value. A good probe's pattern is close to the mean difference, so an effect along the pattern does
        not show that the model reads along the probe's weights.

        Args:
            acts: Training activations, with this direction's layers. Their covariance gives the pattern.
        """
        given, acts = acts, as_activations(acts)
        filters = (self.basis if self.reader is None else self.reader).cpu().double()
        patterns = []
        for layer, rows in zip(self.layers, filters, strict=True):
            x = layer_features(acts, layer, torch.device("cpu")).double()
            if x.shape[1] != rows.shape[1]:
                raise InputError(f"the direction has {rows.shape[1]} dimensions, and the activations {x.shape[1]}.")
            x = x - x.mean(0)
            patterns.append(torch.linalg.pinv(x @ rows.T, rtol=1e-6) @ x)  # the regression of x on the readings
        basis, reader = on_orthonormal_basis(torch.stack(patterns), filters)
        seen = self.fitted_on | groups_in(given)
        return Direction("pattern", basis, self.layers, self.meta, fitted_on=seen, reader=reader)

    @checked
    def matched(self, seed: int = 0) -> "Direction":
        """Return a control: a random subspace in which every patch is as long as the patch along this direction.

        Args:
            seed: Chooses the subspace.
        """
        if self.reader is None:
            basis = reader = orthonormal(self.basis)
        else:
            basis, reader = on_orthonormal_basis(self.basis.cpu().double(), self.reader.cpu().double())
        if self.rank > 1:
            # Rounding decides which basis of a subspace the SVD gives. Turn it to the one nearest some seeded vectors.
            anchors = torch.stack([gaussian(basis.shape[1:], seed, _ANCHORS + layer) for layer in self.layers])
            left, _, right = torch.linalg.svd(anchors.double() @ basis.double().mT)
            reader = (left @ right @ reader.double()).float()
        return replace(self, name="matched", basis=self.random(seed).basis, reader=reader)

    @checked
    def random(self, seed: int = 0) -> "Direction":
        """Return a uniformly random subspace of the same rank at each layer. A patch along it is tiny: see `matched`.

        Args:
            seed: Chooses the subspace.
        """
        vectors = [gaussian(self.basis.shape[1:], seed, layer) for layer in self.layers]
        return Direction("random", orthonormal(torch.stack(vectors)), self.layers, {"seed": seed})

    @checked
    def check_unseen(self, prompts: Iterable[AnyPrompt]) -> None:
        """Raise an `InputError` if the direction was fitted on the group of any of these prompts.

        Args:
            prompts: The problems or prompts on which the direction is to be tested.
        """
        for prompt in as_prompts("prompts", prompts):
            if split_key(prompt) in self.fitted_on:
                seen = f"operands of {prompt}" if isinstance(prompt, Problem) else f"group of {name_of(prompt)!r}"
                raise InputError(
                    f"the direction {self.name!r} was fitted on the {seen}, so it cannot be tested there. "
                    "interp.split_prompts makes separate sets."
                )

    @checked
    def save(self, path: PathLike) -> Path:
        """Save the direction as safetensors, and return the path.

        Args:
            path: The file.
        """
        record = {"name": self.name, "layers": self.layers, "meta": dict(self.meta)}
        tensors = {"basis": self.basis} | ({} if self.reader is None else {"reader": self.reader})
        return save_tensors(path, "direction", tensors, record)

    @classmethod
    @checked
    def load(cls, path: PathLike) -> "Direction":
        """Load a direction that `save` wrote.

        Args:
            path: The file.
        """
        tensors, record = load_tensors(path, "direction")
        reader = tensors.get("reader")  # format 1 differs only in never having one
        return cls(record["name"], tensors["basis"], tuple(record["layers"]), record["meta"], reader=reader)


@checked
def fit_direction(
    acts: ActivationsLike, labels: Labels, kind: DirectionKind = "mean-diff", *, rank: int | None = None, seed: int = 0
) -> Direction:
    """Fit the subspace that tells some classes apart, at each layer.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d), whose layers count from 0.
        labels: A class for each prompt, or a function from a prompt to its class.
        kind: The classes' `mean-diff`, a `probe`'s weights, or that probe's `pattern`. The controls are a `random`
            subspace of the same rank, and a `matched` one, whose patches are as long as the mean difference's.
        rank: Keep only this many leading dimensions. The default is one less than the number of classes.
        seed: Chooses the controls.
    """
    check_choice("direction", kind, DirectionKind)
    given, acts = acts, as_activations(acts)
    if acts.values.ndim != 3:
        raise InputError(f"directions are fitted on vectors, and {acts.meta.get('site')} has one for each head.")
    if kind in ("probe", "pattern"):
        probe = Direction.from_probe(train_probe(given, labels), rank=rank)
        return probe if kind == "probe" else probe.pattern(given)
    _, classes = classify("labels", label_values(acts, labels))
    means = torch.stack([_class_means(layer_features(acts, layer, classes.device), classes) for layer in acts.layers])
    found = Direction("mean-diff", _differences(means, rank), acts.layers, acts.meta, fitted_on=groups_in(given))
    if kind == "mean-diff":
        return found
    return found.random(seed) if kind == "random" else found.matched(seed)


def without_provenance(direction: Direction) -> Direction:
    """Strip a direction that has been checked once, so that each of a call's many edits need not check it again."""
    return replace(direction, meta={}, fitted_on=frozenset())


def _class_means(x: Float[Tensor, "n d"], classes: Int[Tensor, "n"]) -> Float[Tensor, "k d"]:
    members = torch.nn.functional.one_hot(classes).T.double()
    return (members / members.sum(1, keepdim=True)) @ x.double()


def orthonormal(vectors: Float[Tensor, "*layer k d"]) -> Float[Tensor, "*layer rank d"]:
    """An orthonormal basis of the rows' span, in order of singular value."""
    _, strengths, basis = torch.linalg.svd(vectors.detach().cpu().double(), full_matrices=False)
    return (basis * (strengths > 1e-6 * strengths[..., :1])[..., None]).float()


def on_orthonormal_basis(
    writer: Float[Tensor, "layer rank d"], reader: Float[Tensor, "layer rank d"]
) -> tuple[Float[Tensor, "layer rank d"], Float[Tensor, "layer rank d"]]:
    """The basis and the reader that make the same patch as `difference @ reader.T @ writer`."""
    basis = orthonormal(writer)
    return basis, (basis.double() @ writer.mT @ reader).float()


def gaussian(shape: tuple[int, ...], seed: int, layer: int) -> Tensor:
    """Gaussian noise that depends only on the seed and the layer, and not on which other layers are drawn."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1_000_003 * layer + seed + 1))


def _differences(by_class: Float[Tensor, "layer k d"], rank: int | None) -> Float[Tensor, "layer rank d"]:
    """The leading directions in which the classes' vectors differ."""
    most = by_class.shape[1] - 1
    rank = most if rank is None else check_count("rank", rank, most)
    return orthonormal(by_class - by_class.mean(1, keepdim=True))[:, :rank]
