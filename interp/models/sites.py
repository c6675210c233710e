"""The names of hook sites, and layers in the papers' numbering: layer 0 is the embedding, and layer k is block k-1."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, get_args

from torch.nn import Module
from transformer_lens.model_bridge import TransformerBridge

from interp.core.errors import InputError
from interp.models.dictionary import LATENTS, first_dictionary
from interp.models.model import Model

Layers = int | Iterable[int] | None

StreamSite = Literal["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"]
HeadSite = Literal["q", "k", "v", "z", "result"]
NeuronSite = Literal["pre", "pre_linear", "post"]
Site = StreamSite | HeadSite | NeuronSite | str
"""A site's short name, the name of any hook within a block, or `latents` inside `with_dictionary`."""

Point = tuple[str, int]
"""A site and a layer."""

STREAM_SITES, HEAD_SITES, NEURON_SITES = get_args(StreamSite), get_args(HeadSite), get_args(NeuronSite)
BY_KEY = ("attn_scores", "pattern")
"""The sites that are shaped (batch, head, query, key). A position at these sites is the query's."""

SHORT_NAMES = {
    **{name: f"hook_{name}" for name in STREAM_SITES},
    **{name: f"attn.hook_{name}" for name in (*HEAD_SITES, *BY_KEY, "rot_q", "rot_k")},
    **{name: f"mlp.hook_{name}" for name in NEURON_SITES},
}


def short_name(site: str) -> str:
    """The short form of a hook's name, such as `z` for `attn.hook_z`. Other names are returned unchanged."""
    return next((short for short, long in SHORT_NAMES.items() if long == site), site)


def hook_points(model: Model, site: str, layers: Iterable[int]) -> dict[int, Module]:
    """The module whose output is the site, at each layer. Layers that lack the site are left out."""
    names = {k: f"blocks.{k - 1}.{SHORT_NAMES.get(site, site)}" if k else "blocks.0.hook_resid_pre" for k in layers}
    if isinstance(model, TransformerBridge):  # a Bridge's hook names are aliases, not paths of modules
        known = model.hook_dict
        return {layer: known[name] for layer, name in names.items() if name in known}
    points = {}
    for layer, name in names.items():
        with suppress(AttributeError):
            points[layer] = model.get_submodule(name)
    return points


def hook_point(model: Model, site: str, layer: int) -> Module:
    return hook_points(model, site, [layer])[layer]


def site_shape(model: Model, site: str) -> tuple[int, ...]:
    """The shape of one position's activation, at a site that can be edited."""
    cfg = model.cfg
    if site == LATENTS:
        return (first_dictionary(model).width,)
    grouped = site in ("k", "v") and not getattr(cfg, "ungroup_grouped_query_attention", False)
    if site in HEAD_SITES:
        heads = (cfg.n_key_value_heads if grouped else None) or cfg.n_heads
        return heads, cfg.d_model if site == "result" else cfg.d_head
    if site in NEURON_SITES:
        return (cfg.d_mlp or 0,)
    if site not in STREAM_SITES:
        editable = ", ".join(STREAM_SITES + HEAD_SITES + NEURON_SITES)
        hint = " patching.Knockout stops a head from attending to a position." if site in BY_KEY else ""
        raise InputError(f"{site} can be read but not edited. Edit {editable}.{hint}")
    return (cfg.d_model,)
