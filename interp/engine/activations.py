"""`capture`: one vector per prompt and layer, at a named position."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from jaxtyping import Float
from torch import Tensor

from interp.engine.hooks import Read
from interp.engine.model import Model
from interp.engine.recording import CacheLike, record
from interp.engine.runner import Runner, run_record
from interp.engine.sites import BY_KEY, Layers, check_layers, check_site
from interp.engine.tokens import AnyPrompt, At, Format, Position, encode
from interp.errors import InputError, as_list, check_choice


@dataclass(frozen=True, eq=False)
class Activations:
    values: Float[Tensor, "layer prompt *shape"] = field(repr=False)
    """Float32, on the CPU. The shape is (d_model,) on the residual stream, and (head, d_head) at a head."""
    layers: tuple[int, ...]
    prompts: tuple[AnyPrompt, ...] = field(repr=False)
    meta: Mapping[str, Any] = field(repr=False)

    def layer(self, layer: int) -> Float[Tensor, "prompt *shape"]:
        """The values at a layer's number, which is not its index if only some were captured."""
        if layer not in self.layers:
            nearest = min(self.layers, key=lambda other: abs(other - layer))
            raise InputError(f"layer {layer} was not captured. The nearest that was is {nearest}.")
        return self.values[self.layers.index(layer)]

    def select(self, prompts: Iterable[AnyPrompt]) -> "Activations":
        """A copy that holds only these prompts."""
        index = {prompt: i for i, prompt in enumerate(self.prompts)}
        chosen = as_list("prompts", prompts)
        if absent := [prompt for prompt in chosen if prompt not in index]:
            raise InputError(f"{absent[0]} was not captured.")
        return replace(self, values=self.values[:, [index[prompt] for prompt in chosen]], prompts=tuple(chosen))


def capture(
    model: Model,
    prompts: Iterable[AnyPrompt],
    *,
    at: At = "target",
    site: str = "resid_post",
    layers: Layers = None,
    pooling: str = "last",
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> Activations:
    """Activations at the tokens of `at`, pooled by taking the `last` of them or their `mean`.

    The `target` is the whole prompt, less any BOS, unless `Prompt.marked` says otherwise. So the default
    is the last prompt token. With `cache`, the values stream to that folder and come back memory-mapped.
    """
    return _capture(model, prompts, [at], site, layers, pooling, cache, format)[0]


def capture_each(
    model: Model,
    prompts: Iterable[AnyPrompt],
    positions: Iterable[Position],
    *,
    site: str = "resid_post",
    layers: Layers = None,
    pooling: str = "last",
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> dict[Position, Activations]:
    """`capture` at each of several positions, from one pass of the model."""
    listed = as_list("positions", positions, (str, int))
    return dict(zip(listed, _capture(model, prompts, listed, site, layers, pooling, cache, format), strict=True))


def _capture(
    model: Model,
    prompts: Iterable[AnyPrompt],
    ats: Sequence[At],
    site: str,
    layers: Layers,
    pooling: str,
    cache: CacheLike,
    format: Format,
) -> list[Activations]:
    check_choice("pooling", pooling, ("last", "mean"))
    encoded = encode(model, prompts, **format)
    site = check_site(model, site)
    chosen = check_layers(model, site, layers)
    pooled = {repr(at): [prompt.positions(at)[-1 if pooling == "last" else 0 :] for prompt in encoded] for at in ats}

    def compute(names: Sequence[str]) -> Iterator[tuple[str, int, Tensor]]:
        positions = [[i for name in names for i in pooled[name][p]] for p in range(len(encoded))]
        for _, p, values in Runner(model, encoded, Read(site, chosen, positions)).run():
            for name, part in zip(names, values.split([len(pooled[name][p]) for name in names], dim=1), strict=True):
                # In float64 the mean does not depend on the order, so "12" and "21" tie exactly at layer 0.
                yield name, p, part[:, 0] if part.shape[1] == 1 else part.cpu().double().mean(1)

    recipes = {
        name: (site, chosen, [(prompt.tokens[: at[-1] + 1], at) for prompt, at in zip(encoded, where, strict=True)])
        for name, where in pooled.items()
    }
    # The key axis is as long as the longest prompt run, which the recipe does not hold.
    found = record(model, len(encoded), recipes, compute, None if site in BY_KEY else cache)
    meta = run_record(model, encoded) | {"site": site, "pooling": pooling}
    sources = tuple(prompt.source for prompt in encoded)
    return [Activations(found[repr(at)], chosen, sources, meta | {"at": at}) for at in ats]
