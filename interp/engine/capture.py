"""`capture`: one vector per prompt and layer, at a named position."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Unpack

from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import as_list, check_choice
from interp.engine.activations import Activations
from interp.engine.checks.sites import check_layers, check_site
from interp.engine.collecting import CacheLike, collect
from interp.engine.dictionaries.reconstruction import reconstructions
from interp.engine.runner import Runner, run_provenance
from interp.models.dictionary import LATENTS
from interp.models.hooks import Read
from interp.models.model import Model, longrope_switch
from interp.models.sites import BY_KEY, Layers, Site
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import blind_to_sign, encode
from interp.tokenization.positions import At, Encoded, Format, Position, as_positions, is_in_answer

Pooling = Literal["last", "mean"]

_PROMPTS_TO_RECONSTRUCT = 256


@checked
def capture(
    model: Model,
    prompts: Iterable[AnyPrompt],
    *,
    at: At = "target",
    site: Site = "resid_post",
    layers: Layers = None,
    pooling: Pooling = "last",
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> Activations:
    """Capture one activation vector for each prompt and layer, at a named position.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        at: The position. The `target` is the whole prompt, less any BOS, unless a span of that name says
            otherwise. So the default is the last prompt token.
        site: Where in a block to read, such as `resid_post`, `mlp_out`, `z` or `pattern`. At a dictionary's
            `latents`, `meta["explained"]` gives the share of the variance that it explains on up to 256 of the prompts.
        layers: One layer, several, or by default all. Layer 0 is the embedding, and k is block k-1.
        pooling: Where a position has several tokens, take the `last` one or their `mean`.
        cache: A `Cache` or a folder. The values are written there as they come, and returned memory-mapped.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    return _capture(model, prompts, [at], site, layers, pooling, cache, format)[0]


@checked
def capture_each(
    model: Model,
    prompts: Iterable[AnyPrompt],
    positions: Iterable[Position],
    *,
    site: Site = "resid_post",
    layers: Layers = None,
    pooling: Pooling = "last",
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> dict[Position, Activations]:
    """Capture activations at each of several positions, from one pass of the model.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        positions: Names or indices, which are the keys of the result.
        site: Where in a block to read, such as `resid_post`, `mlp_out`, `z` or `pattern`.
        layers: One layer, several, or by default all. Layer 0 is the embedding, and k is block k-1.
        pooling: Where a position has several tokens, take the `last` one or their `mean`.
        cache: A `Cache` or a folder. The values are written there as they come, and returned memory-mapped.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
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
    check_choice("pooling", pooling, Pooling)
    encoded = encode(model, prompts, **format)
    in_answer = [any(is_in_answer(str(one)) for one in as_positions(at)) for at in ats]
    if not all(in_answer) and (blind := blind_to_sign(model, encoded)) != encoded:
        if any(in_answer):  # positions in the answer need the true tokens, so each position gets its own pass
            sources = [prompt.source for prompt in encoded]
            return [_capture(model, sources, [at], site, layers, pooling, cache, format)[0] for at in ats]
        encoded = blind
    site = check_site(model, site)
    chosen = check_layers(model, site, layers)
    kept = slice(-1, None) if pooling == "last" else slice(None)
    pooled = {repr(at): [prompt.positions(at)[kept] for prompt in encoded] for at in ats}

    def compute(names: Sequence[str]) -> Iterator[tuple[str, int, Tensor]]:
        positions = [[i for name in names for i in pooled[name][p]] for p in range(len(encoded))]
        for _, p, values in Runner(model, encoded, Read(site, chosen, positions)).run(on_cpu=True):
            for name, part in zip(names, values.split([len(pooled[name][p]) for name in names], dim=1), strict=True):
                # In float64 the mean does not depend on the order, so "12" and "21" tie exactly at layer 0.
                yield name, p, part[:, 0] if part.shape[1] == 1 else part.double().mean(1)

    # Later tokens do not affect a state, unless there are enough of them to switch LongRoPE's angles.
    switch = longrope_switch(model)
    switched = [prompt.n_prompt > switch for prompt in encoded]
    recipes = {
        name: (site, chosen, switched, [(p.tokens[: at[-1] + 1], at) for p, at in zip(encoded, where, strict=True)])
        for name, where in pooled.items()
    }
    # Attention sites are not cached: their key axis is as long as the longest prompt, which the recipe omits.
    found = collect(model, len(encoded), recipes, compute, None if site in BY_KEY else cache)
    meta = run_provenance(model, encoded, site) | {"site": site, "pooling": pooling}
    given = tuple(prompt.source for prompt in encoded)
    by_position = [{"at": at} | (_explained(model, encoded, at) if site == LATENTS else {}) for at in ats]
    return [Activations(found[repr(own["at"])], chosen, given, meta | own) for own in by_position]


def _explained(model: Model, prompts: Sequence[Encoded], at: At) -> dict[str, Any]:
    """For `meta`: the share of the variance that each dictionary explains, on a sample of the prompts."""
    sample = random.Random(0).sample(prompts, min(len(prompts), _PROMPTS_TO_RECONSTRUCT))
    return {"explained": {layer: one.explained for layer, one in reconstructions(model, sample, at).items()}}
