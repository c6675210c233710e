"""The kinds of edit: where each acts, and what it writes there."""

import functools
import random
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from interp.core.arguments import checked, inherit_arguments
from interp.core.errors import InputError, as_list, as_ordered, check_choice
from interp.engine.activations import Activations, TensorLike, as_tensor
from interp.engine.fast.kernels import to_device
from interp.models.hooks import TokenIndex
from interp.models.model import Model
from interp.models.sites import HEAD_SITES, Layers, Site, site_shape
from interp.patching.edits.directions import Direction
from interp.patching.edits.sources import NewValues, SourceCache, row_by_row
from interp.tasks.prompts import AnyPrompt, as_prompts
from interp.tokenization.positions import At, Encoded, Positions, as_positions

AblationKind = Literal["resample", "mean", "zero"]


@dataclass(frozen=True)
class PerPrompt:
    """Token positions that are already worked out for each prompt of a call, for use as an edit's `at`."""

    positions: Positions
    source_positions: Positions | None = None
    """The positions to read in each prompt's source, if they differ from the positions written."""


@dataclass(frozen=True)
class EditContext:
    """What an edit needs to know about the run in which it acts."""

    prompts: Sequence[Encoded]
    site: str
    layers: tuple[int, ...]
    shape: tuple[int, ...]
    """The shape of one token's activation."""
    sources: SourceCache


@dataclass(frozen=True, kw_only=True, eq=False)
class Edit(ABC):
    """The base class of edits. It says where an edit acts, and each subclass says what is written there.

    Args:
        layers: One layer or several. None means every layer of the site, or of the subspace.
        site: Where in a block, such as `resid_post`, `mlp_out`, `z` or `post`.
        at: The positions. `all` includes generated tokens, unless the values are given or come from other prompts.
        heads: Change only these heads, at `z` or `q`. At `k` or `v` they are key-value heads.
        neurons: Change only these neurons, at `pre` or `post`, or these latents of a dictionary, at `latents`.
        subspace: Change only the component within this subspace. A tensor holds one vector or several, of any norm.
        matched_seed: If set, the edit's random control is applied instead of the edit. `matched` sets it.
    """

    layers: Layers
    site: Site = "resid_post"
    at: At | PerPrompt = "last"
    heads: Sequence[int] | int | None = None
    neurons: Sequence[int] | int | None = None
    subspace: Direction | TensorLike | None = field(default=None, repr=False)
    matched_seed: int | None = None

    def __init_subclass__(cls) -> None:
        inherit_arguments(cls, Edit)

    def __post_init__(self) -> None:
        if not isinstance(self.subspace, Direction | None):
            object.__setattr__(self, "subspace", as_tensor("a subspace", self.subspace))
        for name in ("layers", "at", "heads", "neurons"):  # an iterator could be read only once
            if isinstance(value := getattr(self, name), Iterator | np.ndarray | Tensor):
                object.__setattr__(self, name, as_list(name, value))

    @checked
    def matched(self, seed: int = 0) -> Self:
        """Return this edit's control, which moves each activation as far as the edit would, but in a random direction.

        Each prompt, token and layer has its own direction, within any `heads` or `neurons`. For an edit of
        `latents`, the control moves the activation that the dictionary encodes, in any direction.

        Args:
            seed: Chooses the directions, together with the prompt.
        """
        return replace(self, matched_seed=seed)

    @abstractmethod
    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        """The positions to write in each prompt, and what to write there."""

    def _shape(self, model: Model, site: str) -> tuple[int, ...]:
        """The shape of what the edit changes in one token. Any axis of heads or neurons comes first."""
        return site_shape(model, site)

    def _by_site(self, model: Model) -> list["Edit"]:
        """Split the edit into edits of one site each. Only a circuit's edit spans several sites."""
        return [self]

    def _positions(self, prompts: Sequence[Encoded], *, generated: bool = True) -> Positions:
        """The positions in each prompt. Without `generated` tokens, which no source has, `all` means the prompt."""
        if isinstance(self.at, PerPrompt):
            return self.at.positions
        at = ["prompt" if one == "all" and not generated else one for one in as_positions(self.at)]
        return [prompt.positions_as_listed(at) for prompt in prompts]

    def __str__(self) -> str:
        shown = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        if self.subspace is not None:
            shown["subspace"] = getattr(self.subspace, "name", "") or "given"
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items() if v is not None)})"


@checked
@dataclass(frozen=True, kw_only=True, eq=False)
class Replace(Edit):
    """Write a source prompt's activations at the same named positions, or values of your own.

    Args:
        source: One prompt for all, a list with one for each prompt of a call, or a dict from prompt to source.
        values: Instead of a source, a row for each prompt of a call, in order. A row shaped like one token's
            activation, with every head or neuron, is written at every layer and position. A row with an extra first
            axis gives each position of `at` its own values. `Activations` of the same site give each layer its own.
    """

    source: AnyPrompt | Sequence[Any] | Mapping[Any, AnyPrompt] | None = field(default=None, repr=False)
    values: Tensor | Sequence[Tensor] | Activations | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.source is None) == (self.values is None):
            raise InputError("Replace needs either a source or values, and not both.")

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        positions = self._positions(call.prompts, generated=False)
        if self.values is not None:
            return positions, self._given_values(call, positions)
        sources = call.sources.of(self._source_of_each(call.prompts), call.prompts[0].format)
        reads = self._positions(sources.prompts, generated=False)
        if isinstance(self.at, PerPrompt):
            reads = self.at.source_positions or reads
        for prompt, source, ours, theirs in zip(call.prompts, sources.prompts, positions, reads, strict=True):
            if len(ours) != len(theirs):
                raise InputError(
                    f"{prompt} and its source {source} do not align: {self.at!r} is {len(ours)} and "
                    f"{len(theirs)} tokens long."
                )
        return positions, row_by_row(sources.request(call.site, call.layers, reads))

    def _source_of_each(self, prompts: Sequence[Encoded]) -> list[Any]:
        if isinstance(self.source, AnyPrompt):
            return [self.source] * len(prompts)
        if isinstance(self.source, Mapping):
            if absent := [prompt for prompt in prompts if prompt.source not in self.source]:
                raise InputError(f"Replace has no source for {absent[0]}.")
            return [self.source[prompt.source] for prompt in prompts]
        sources = as_ordered("sources", self.source)  # type: ignore[arg-type]
        if len(sources) != len(prompts):
            raise InputError(f"Replace has {len(sources)} sources, and {len(prompts)} prompts are being run.")
        return sources

    def _given_values(self, call: EditContext, positions: Positions) -> NewValues:
        if not isinstance(self.values, Activations):
            rows = self._fit_rows(self.values, call, positions)
            return row_by_row(lambda layer, p, nth: rows[p][nth])
        if (captured := self.values.meta.get("site", call.site)) != call.site:
            raise InputError(
                f"these activations are of {captured}, and the edit's site is {call.site}. Set site=, or pass "
                "a layer's tensor if that is meant."
            )
        if self.values.meta.get("pooling") == "last" and max(map(len, positions)) > 1:
            raise InputError(
                f"{self.at!r} is several tokens, and these activations are of the last alone. Name one token, or "
                "use source= to write them all."
            )
        by_layer = {layer: self._fit_rows(self.values.layer(layer), call, positions) for layer in call.layers}
        return row_by_row(lambda layer, p, nth: by_layer[layer][p][nth])

    def _fit_rows(self, values: Any, call: EditContext, positions: Positions) -> list[Tensor]:
        """Check the rows of values, and expand each to the shape (position, ...)."""
        given = as_ordered("values", values)
        if len(given) != len(call.prompts):
            raise InputError(f"Replace has {len(given)} rows of values, and {len(call.prompts)} prompts are being run.")
        rows = []
        for prompt, own, where in zip(call.prompts, given, positions, strict=True):
            row, by_position = as_tensor("values", own), (len(where), *call.shape)
            if row.shape not in (call.shape, by_position):
                raise InputError(
                    f"the row of values for {prompt} is shaped {tuple(row.shape)}. At {call.site} and {self.at!r} "
                    f"it must be {call.shape} or {by_position}."
                )
            rows.append(row.expand(by_position))
        return rows


@checked
@dataclass(frozen=True, kw_only=True, eq=False)
class Ablate(Edit):
    """Remove the information in an activation that is specific to the prompt.

    Args:
        kind: `resample` writes a random other prompt's activations, which keeps the model's states in
            distribution. `mean` writes their mean. `zero` writes zeros, which can do damage of its own.
        reference: The prompts to draw from or average over. The default is the prompts of the same call.
        seed: Chooses the other prompt, together with the prompt being run.
    """

    kind: AblationKind = "resample"
    reference: Sequence[AnyPrompt] | None = field(default=None, repr=False)
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("ablation", self.kind, AblationKind)
        if self.reference is not None:
            object.__setattr__(self, "reference", as_prompts("reference", self.reference))

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        if self.kind == "zero":
            return self._positions(call.prompts), lambda acts, layer, indices: torch.zeros_like(acts)
        reference = [prompt.source for prompt in call.prompts] if self.reference is None else self.reference
        sources = call.sources.of(sorted(set(reference), key=repr), call.prompts[0].format)
        positions = self._positions(call.prompts, generated=False)
        source_positions = self._positions(sources.prompts, generated=False)
        activation = sources.request(call.site, call.layers, source_positions)

        by_length = defaultdict(list)
        for i, where in enumerate(source_positions):
            by_length[len(where)].append(i)
        drawn = [
            self._draw_other(prompt, by_length[len(where)], sources.prompts)
            for prompt, where in zip(call.prompts, positions, strict=True)
        ]
        if self.kind == "resample":
            return positions, row_by_row(lambda layer, p, nth: activation(layer, drawn[p], nth))

        @functools.cache
        def mean(layer: int, length: int, nth: int) -> Tensor:
            return torch.stack([activation(layer, source, nth) for source in by_length[length]]).mean(0)

        return positions, row_by_row(lambda layer, p, nth: mean(layer, len(positions[p]), nth))

    def _draw_other(self, prompt: Encoded, candidates: list[int], sources: Sequence[Encoded]) -> int:
        """Draw another prompt's index. The prompt seeds the draw, so its place in a batch does not matter."""
        for i in random.Random(f"{self.seed} {prompt}").sample(candidates, min(2, len(candidates))):
            if sources[i].source != prompt.source:
                return i
        raise InputError(f"no other prompt aligns with {prompt} at {self.at!r}. Give Ablate a reference.")


@checked
@dataclass(frozen=True, kw_only=True, eq=False)
class Steer(Edit):
    """Add a vector. A long vector does harm in any direction, so compare the edit with its `matched()` control.

    Args:
        vector: The vector, shaped like one token's activation. At a head site, one vector may serve every head.
        scale: The factor by which the vector is multiplied.
    """

    vector: TensorLike = field(repr=False)
    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "vector", as_tensor("a vector", self.vector))

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        vector = torch.as_tensor(self.vector)
        if vector.shape not in (call.shape, call.shape[-1:]):
            raise InputError(f"a vector at {call.site} must be shaped {call.shape}, not {tuple(vector.shape)}.")

        def steered(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
            return acts + self.scale * to_device(vector, acts.device).to(acts)

        return self._positions(call.prompts), steered


@checked
@dataclass(frozen=True, kw_only=True, eq=False)
class Custom(Edit):
    """Write the values that your own function returns.

    Args:
        function: Called as `function(acts, layer)`. `acts` has a row for each edited token, from any mix of prompts.
    """

    function: Callable[[Tensor, int], Tensor]

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        return self._positions(call.prompts), lambda acts, layer, indices: self.function(acts.clone(), layer)


def patch_from(
    sources: Sequence[Encoded], positions: Positions, site: str, layers: Layers, units: Sequence[int] | None = None
) -> Replace:
    """The edit of a sweep: each prompt takes its source's activations token for token, at some or all `units`."""
    heads, neurons = (units, None) if site in HEAD_SITES else (None, units)
    return Replace(site=site, layers=layers, at=PerPrompt(positions), heads=heads, neurons=neurons, source=sources)
