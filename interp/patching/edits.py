"""The vocabulary of edits, and `apply`, which puts them in force."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from interp.engine import options
from interp.engine.direct import editing_direct_calls
from interp.engine.hooks import Write
from interp.engine.model import Model, describe
from interp.engine.sites import HEAD_SITES, NEURON_SITES, Layers, check_layers, check_site, site_shape
from interp.engine.tokens import AnyPrompt, At, Encoded, encode
from interp.errors import InputError, as_list, check_choice, check_count
from interp.patching.directions import Direction, orthonormal
from interp.patching.writes import Donors, NewValues, Positions, confined
from interp.results.tensors import check_same_model
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.prompts import DEFAULT_TEMPLATE, Prompt


@dataclass(frozen=True, kw_only=True, eq=False)
class Edit(ABC):
    """Where an edit acts. Its subclasses say what it writes there."""

    layers: Layers
    """None is every layer that the site, or the subspace, has."""
    site: str = "resid_post"
    at: At = "last"
    """`all` takes in generated tokens too, unless the values come from another prompt, which has none."""
    heads: Sequence[int] | None = None
    """At `z` or `q`; at `k` or `v` these are key-value heads."""
    neurons: Sequence[int] | None = None
    """At `pre` or `post`."""
    subspace: Direction | Tensor | None = field(default=None, repr=False)
    """Change only the component within it. A tensor is one vector or several, of any length."""

    @abstractmethod
    def _values(self, run: "Binding", prompts: Sequence[Encoded]) -> tuple[Positions, Callable[[int], NewValues]]:
        """The positions to write in each prompt, and for a layer the function that gives the new values."""

    def __str__(self) -> str:
        shown = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        if self.subspace is not None:
            shown["subspace"] = getattr(self.subspace, "name", "") or "given"
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items() if v is not None)})"


@dataclass(frozen=True, kw_only=True, eq=False)
class Replace(Edit):
    """Write the activations that a source prompt has at the same named positions."""

    source: AnyPrompt | Sequence[AnyPrompt] | Mapping[Any, AnyPrompt] = field(repr=False)
    """One for every prompt, a list with one for each prompt of a call, or a dict from prompt to source."""

    def _values(self, run: "Binding", prompts: Sequence[Encoded]) -> tuple[Positions, Callable[[int], NewValues]]:
        if isinstance(self.source, Mapping):
            if absent := [prompt for prompt in prompts if prompt.source not in self.source]:
                raise InputError(f"Replace has no source for {absent[0]}.")
            sources = [self.source[prompt.source] for prompt in prompts]
        elif isinstance(self.source, Problem | Prompt | str):
            sources = [self.source] * len(prompts)
        elif len(sources := list(self.source)) != len(prompts):
            raise InputError(f"Replace has {len(sources)} sources, and {len(prompts)} prompts are being run.")
        donors, encoded, given = run.donors(sources, prompts[0])
        positions = run.shared_positions(prompts)
        for prompt, source, ours, theirs in zip(prompts, encoded, positions, given, strict=True):
            if len(ours) != len(theirs):
                raise InputError(
                    f"{prompt} and its source {source} do not align: {self.at!r} is {len(ours)} and "
                    f"{len(theirs)} tokens long."
                )
        return positions, donors.at


@dataclass(frozen=True, kw_only=True, eq=False)
class Ablate(Edit):
    """Remove what is particular to the prompt.

    `resample` writes a random other prompt's activations, which keeps the model among states that it knows.
    `mean` writes their mean. `zero` writes zeros, which can do damage of its own.
    """

    kind: str = "resample"
    reference: Sequence[AnyPrompt] | None = field(default=None, repr=False)
    """The prompts to draw from or average over. The default is the prompts of the same call."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("ablation", self.kind, ("resample", "mean", "zero"))

    def _values(self, run: "Binding", prompts: Sequence[Encoded]) -> tuple[Positions, Callable[[int], NewValues]]:
        if self.kind == "zero":
            return [p.positions(self.at) for p in prompts], lambda layer: lambda acts, _: torch.zeros_like(acts)
        reference = [p.source for p in prompts] if self.reference is None else as_list("reference", self.reference)
        donors, encoded, given = run.donors(sorted(set(reference), key=repr), prompts[0])
        positions = run.shared_positions(prompts)
        by_length: dict[int, list[int]] = {}
        for i, where in enumerate(given):
            by_length.setdefault(len(where), []).append(i)
        pools = [by_length.get(len(where), []) for where in positions]
        for prompt, pool in zip(prompts, pools, strict=True):
            if all(encoded[i].source == prompt.source for i in pool[:2]):
                raise InputError(f"no other prompt aligns with {prompt} at {self.at!r}. Give Ablate a reference.")
        if self.kind == "mean":
            means = {n: torch.stack([donors.values[i] for i in pool]).mean(0) for n, pool in by_length.items()}
            return positions, Donors(run.layers, {p: means[len(at)] for p, at in enumerate(positions)}).at
        drawn = {}
        for p, (prompt, pool) in enumerate(zip(prompts, pools, strict=True)):
            two = random.Random(f"{self.seed} {prompt}").sample(pool, min(2, len(pool)))  # not by batch order
            drawn[p] = donors.values[next(i for i in two if encoded[i].source != prompt.source)]
        return positions, Donors(run.layers, drawn).at


@dataclass(frozen=True, kw_only=True, eq=False)
class Steer(Edit):
    """Add `scale` times a vector."""

    vector: Tensor = field(repr=False)
    scale: float = 1.0

    def _values(self, run: "Binding", prompts: Sequence[Encoded]) -> tuple[Positions, Callable[[int], NewValues]]:
        if self.vector.shape not in (run.shape, run.shape[-1:]):
            raise InputError(f"a vector at {run.site} must be shaped {run.shape}, not {tuple(self.vector.shape)}.")
        positions = [prompt.positions(self.at) for prompt in prompts]
        return positions, lambda layer: lambda acts, _: acts + self.scale * self.vector.to(acts)


@dataclass(frozen=True, kw_only=True, eq=False)
class Custom(Edit):
    """Write `function(acts, layer)`. `acts` has a row for each edited position, from any mix of prompts."""

    function: Callable[[Tensor, int], Tensor]

    def _values(self, run: "Binding", prompts: Sequence[Encoded]) -> tuple[Positions, Callable[[int], NewValues]]:
        positions = [prompt.positions(self.at) for prompt in prompts]
        return positions, lambda layer: lambda acts, _: self.function(acts.clone(), layer)


class Binding:
    """An edit, checked against a model."""

    def __init__(self, model: Model, edit: Edit) -> None:
        self.model, self.edit = model, edit
        self.site = check_site(model, edit.site)
        self.shape = site_shape(model, self.site)
        fitted = edit.subspace.layers if isinstance(edit.subspace, Direction) else None
        self.layers = check_layers(model, self.site, fitted if edit.layers is None else edit.layers)
        self.units: list[int] | None = None
        for name, units, sites in (("heads", edit.heads, HEAD_SITES), ("neurons", edit.neurons, NEURON_SITES)):
            if units is not None:
                if self.site not in sites:
                    raise InputError(f"{self.site} has no {name}. They are at {', '.join(sites)}.")
                last = self.shape[0] - 1
                self.units = sorted({check_count(f"each of {name}", u, last, least=0) for u in as_list(name, units)})
        self.bases = {layer: basis_at(model, edit.subspace, self.site, layer) for layer in self.layers}
        if isinstance(edit.subspace, Direction):
            check_same_model("direction", edit.subspace.meta, describe(model))
        self._last: tuple[object, Any] = None, None

    def writes(self, prompts: Sequence[Encoded]) -> list[Write]:
        """One for each layer."""
        positions, new = self.edit._values(self, prompts)
        return [
            confined(self.site, layer, positions, new(layer), units=self.units, basis=self.bases[layer])
            for layer in self.layers
        ]

    def shared_positions(self, prompts: Sequence[Encoded]) -> Positions:
        at = [self.edit.at] if isinstance(self.edit.at, str | int) else self.edit.at
        return [prompt.positions(["prompt" if one == "all" else one for one in at]) for prompt in prompts]

    def donors(self, sources: Sequence[AnyPrompt], like: Encoded) -> tuple[Donors, list[Encoded], Positions]:
        """The sources' unedited activations. Decoding asks for the same ones on every pass."""
        key = list(sources), like.format
        if self._last[0] != key:
            encoded = encode(self.model, sources, **like.format)
            positions = self.shared_positions(encoded)
            with options.overridden(edits=()):
                donors = Donors.run(self.model, encoded, self.site, self.layers, positions)
            self._last = key, (donors, encoded, positions)
        return self._last[1]


def basis_at(model: Model, subspace: Direction | Tensor | None, site: str, layer: int) -> Tensor | None:
    if subspace is None:
        return None
    vectors = subspace.at(layer) if isinstance(subspace, Direction) else torch.atleast_2d(subspace)
    width = site_shape(model, site)[-1]
    if vectors.ndim != 2 or vectors.shape[1] != width or not vectors.isfinite().all():
        raise InputError(f"a subspace at {site} needs finite vectors of length {width}, not {tuple(vectors.shape)}.")
    return orthonormal(vectors)


@contextmanager
def apply(model: Model, edits: Edit | Iterable[Edit], *, template: str = DEFAULT_TEMPLATE) -> Iterator[None]:
    """Put edits in force: whatever runs the model inside the block sees them. Blocks may nest.

    Edits at the same site and layer act in the order given. In a direct call, such as
    `model.run_with_cache(text)`, text that fits `template` has a problem's named positions.
    """
    listed = as_list("edits", [edits] if isinstance(edits, Edit) else edits, Edit)
    active = [options.ActiveEdit(model, str(edit), Binding(model, edit).writes) for edit in listed]
    with options.overridden(edits=(*options.current().edits, *active)), editing_direct_calls(model, template):
        yield
