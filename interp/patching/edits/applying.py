"""Turning edits into the runner's writes, and `apply`, which puts edits in force for a block of code."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import xxhash
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_count
from interp.core.names import DEFAULT_TEMPLATE
from interp.engine import options
from interp.engine.activations import Activations
from interp.engine.checks.sites import check_layers, check_site
from interp.engine.dictionaries.latents import Spliced
from interp.engine.fast.kernels import to_device
from interp.engine.model_calls import editing_direct_calls
from interp.models.dictionary import LATENTS
from interp.models.fingerprints import describe, describe_dictionaries
from interp.models.hooks import TokenIndex, Write
from interp.models.model import Model
from interp.models.sites import HEAD_SITES, NEURON_SITES
from interp.patching.edits.directions import Direction, orthonormal
from interp.patching.edits.kinds import Edit, EditContext, Replace
from interp.patching.edits.knockout import Knockout
from interp.patching.edits.sources import NewValues, SourceCache
from interp.results.tensors import check_same_model
from interp.tasks.arithmetic.problem import last_prompt_in
from interp.tasks.arithmetic.templates import as_template
from interp.tokenization.positions import Encoded, Positions


@checked
@contextmanager
def apply(model: Model, edits: Edit | Iterable[Edit], *, template: str = DEFAULT_TEMPLATE) -> Iterator[None]:
    """Put edits in force: whatever runs the model inside the block sees them, or is refused. Blocks may nest.

    Args:
        model: The model.
        edits: One edit, or a list of any length. Edits at the same site and layer act in the order given. A
            dictionary encodes its site after the edits there, so edits of `latents` come last.
        template: In a direct call, such as `model.run_with_cache(text)`, named positions come from the last problem
            in the text that fits this template. Any other input has only `last`, `prompt`, `all` and indices.
    """
    as_template(template)
    active = []
    is_empty = isinstance(edits, list | tuple) and not edits  # as in `measure`, that is the unedited model
    for edit in [] if is_empty else as_list("edits", [edits] if isinstance(edits, Edit) else edits, Edit):
        parts = checked_edits(model, [edit])
        bind = partial(_writes_of, parts, SourceCache(model))
        active.append(options.ActiveEdit(model, str(edit), tuple(part.site for part in parts), bind))
    recognise = partial(last_prompt_in, template=template)
    with options.in_force(model, active), editing_direct_calls(model, template, recognise):
        yield


class CheckedEdit:
    """An edit whose site, layers, units and subspace are known to fit a model."""

    def __init__(self, model: Model, edit: Edit) -> None:
        self.model, self.edit = model, edit
        self.site = check_site(model, edit.site)
        self.shape = edit._shape(model, self.site)
        layers = _default_layers(edit) if edit.layers is None else edit.layers
        self.layers = check_layers(model, self.site, layers, editing=True)
        self.units: list[int] | None = None
        with_neurons = *NEURON_SITES, LATENTS
        for name, units, sites in (("heads", edit.heads, HEAD_SITES), ("neurons", edit.neurons, with_neurons)):
            if units is not None:
                if self.site not in sites and (name, self.site) != ("heads", "attn_scores"):
                    raise InputError(f"{self.site} has no {name}. They are at {', '.join(sites)}.")
                listed, last = as_list(name, [units] if isinstance(units, int) else units), self.shape[0] - 1
                self.units = sorted({check_count(f"each of {name}", unit, last, least=0) for unit in listed})
        self.subspaces = {layer: self._subspace_at(layer) for layer in self.layers}
        if isinstance(edit.subspace, Direction):
            check_same_model("direction", edit.subspace.meta, describe(model) | describe_dictionaries(model))
            if self.site == LATENTS and edit.subspace.name == "matched":
                raise InputError("a latent's scale is arbitrary, so no direction is matched there. Use edit.matched().")

    def writes(self, prompts: Sequence[Encoded], sources: SourceCache) -> list[Write]:
        """The edit's write at each layer. The writes can be used once `sources` has run."""
        positions, new = self.edit._values(EditContext(prompts, self.site, self.layers, self.shape, sources))
        writes = []
        for layer, (basis, reader) in self.subspaces.items():
            write = partial_write(self.site, layer, positions, new, units=self.units, basis=basis, reader=reader)
            if self.edit.matched_seed is not None and not isinstance(self.edit, Knockout):  # that has its own control
                (write,), units = Spliced(self.model, [write]).writes, None if self.site == LATENTS else self.units
                write = _in_random_direction(write, prompts, units, self.edit.matched_seed)
            writes.append(write)
        return writes

    def _subspace_at(self, layer: int) -> tuple[Tensor | None, Tensor | None]:
        """The subspace's basis at a layer, and its reader if it has one."""
        subspace, width = self.edit.subspace, self.shape[-1]
        if subspace is None:
            return None, None
        vectors = subspace.at(layer) if isinstance(subspace, Direction) else torch.atleast_2d(subspace)
        if vectors.ndim != 2 or vectors.shape[1] != width or not vectors.isfinite().all():
            raise InputError(
                f"a subspace at {self.site} needs finite vectors of length {width}, not {tuple(vectors.shape)}."
            )
        if isinstance(subspace, Direction) and subspace.reader is not None:
            return vectors, subspace.reader[subspace.layers.index(layer)]
        return orthonormal(vectors), None


def checked_edits(model: Model, edits: Iterable[Edit]) -> list[CheckedEdit]:
    return [CheckedEdit(model, part) for edit in edits for part in edit._by_site(model)]


def partial_write(
    site: str,
    layer: int,
    positions: Positions,
    new: NewValues,
    *,
    units: Sequence[int] | None = None,
    basis: Float[Tensor, "rank d"] | None = None,
    reader: Float[Tensor, "rank d"] | None = None,
) -> Write:
    """A write of `new` that changes only some heads or neurons, and only within a subspace."""

    def change(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
        values = new(acts, layer, indices)
        if not isinstance(values, Tensor) or values.shape != acts.shape:
            got = tuple(values.shape) if isinstance(values, Tensor) else values
            raise InputError(f"an edit at {site} must give a tensor shaped {tuple(acts.shape)}, not {got}.")
        if basis is not None:
            # Copies, since autograd cannot keep a tensor that was made under inference_mode.
            writes = to_device(basis, acts.device).to(acts, copy=True)
            reads = writes if reader is None else to_device(reader, acts.device).to(acts, copy=True)
            values = acts + ((values - acts) @ reads.T) @ writes
        if units is None:
            return values
        index = to_device(torch.tensor(units), acts.device)
        return acts.index_copy(1, index, values.to(acts).index_select(1, index))

    return Write(site, layer, positions, change)


def _in_random_direction(write: Write, prompts: Sequence[Encoded], units: Sequence[int] | None, seed: int) -> Write:
    """The matched control: a write that moves each token as far as `write` would, within the same heads or neurons."""

    def draw(shape: torch.Size, prompt: int, nth: int) -> Tensor:
        # Seeded by the prompt, so that the draw does not depend on its place in a batch.
        key = f"{seed} {write.site} {write.layer} {prompts[prompt]} {nth}"
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(xxhash.xxh32_intdigest(key.encode())))
        if units is not None:
            noise[[unit for unit in range(len(noise)) if unit not in units]] = 0
        return noise / noise.norm()

    def change(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
        difference = write.change(acts, indices).to(acts) - acts
        lengths = reduce(difference.square(), "token ... -> token", "sum").sqrt()
        directions = to_device(torch.stack([draw(acts.shape[1:], *index) for index in indices]), acts.device).to(acts)
        return acts + torch.einsum("t, t ... -> t ...", lengths, directions)

    return replace(write, change=change)


def _default_layers(edit: Edit) -> tuple[int, ...] | None:
    if isinstance(edit.subspace, Direction):
        return edit.subspace.layers
    return edit.values.layers if isinstance(edit, Replace) and isinstance(edit.values, Activations) else None


def _writes_of(edits: Sequence[CheckedEdit], sources: SourceCache, prompts: Sequence[Encoded]) -> list[Write]:
    sources.forget_earlier_calls()
    writes = [write for edit in edits for write in edit.writes(prompts, sources)]
    sources.run()
    return writes
