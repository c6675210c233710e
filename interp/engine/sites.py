"""Hook sites and layers, in the papers' numbering: layer 0 is the embedding, layer k is block k-1."""

from collections.abc import Iterable
from numbers import Integral
from typing import Literal, get_args

from transformer_lens.hook_points import HookPoint

from interp.engine.model import Model, check_model
from interp.errors import InputError, as_list, check_choice

Layers = int | Iterable[int] | None

StreamSite = Literal["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"]
HeadSite = Literal["q", "k", "v", "z", "result"]
NeuronSite = Literal["pre", "pre_linear", "post"]
Site = StreamSite | HeadSite | NeuronSite | str
"""A short name, or any hook's name within a block."""

STREAM_SITES, HEAD_SITES, NEURON_SITES = get_args(StreamSite), get_args(HeadSite), get_args(NeuronSite)
BY_KEY = ("attn_scores", "pattern")
"""Sites shaped (batch, head, query, key). A position there is the query's."""

_SHORT = {
    **{name: f"hook_{name}" for name in STREAM_SITES},
    **{name: f"attn.hook_{name}" for name in (*HEAD_SITES, *BY_KEY, "rot_q", "rot_k")},
    **{name: f"mlp.hook_{name}" for name in NEURON_SITES},
}


def check_site(model: Model, site: str) -> str:
    """The short name of a site, given that or its name within a block, such as `ln1.hook_scale`."""
    inside = [name.removeprefix("blocks.0.") for name in check_model(model).hook_dict if name.startswith("blocks.0.")]
    short = {long: name for name, long in _SHORT.items() if long in inside}
    site = short.get(site, site) if site in inside else check_choice("site", site, short.values())
    if site == "result" and not model.cfg.use_attn_result:
        raise InputError("the site result is switched off. Use z, or call model.set_use_attn_result(True).")
    return site


def check_layers(model: Model, site: str, layers: Layers) -> tuple[int, ...]:
    """The layers asked for, in the order given; by default all that the site has."""
    valid = range(0 if site == "resid_post" else 1, model.cfg.n_layers + 1)
    if layers is None:
        return tuple(valid)
    listed = as_list("layers", [layers] if isinstance(layers, Integral | int) else layers, Integral)
    for layer in listed:
        if layer not in valid:
            nearest = valid[-1] if layer < 0 else min(max(layer, valid[0]), valid[-1])
            raise InputError(f"{site} has layers {valid[0]} to {valid[-1]}, not {layer}. The nearest is {nearest}.")
    return tuple(dict.fromkeys(int(layer) for layer in listed))


def hook_point(model: Model, site: str, layer: int) -> HookPoint:
    name = f"blocks.{layer - 1}.{_SHORT.get(site, site)}" if layer else "blocks.0.hook_resid_pre"
    points = getattr(model, "mod_dict", None) or {}
    return points[name] if name in points else model.hook_dict[name]


def site_shape(model: Model, site: str) -> tuple[int, ...]:
    """The shape of one position's activation, at a site that can be edited."""
    cfg = model.cfg
    grouped = site in ("k", "v") and not getattr(cfg, "ungroup_grouped_query_attention", False)
    if site in HEAD_SITES:
        heads = (cfg.n_key_value_heads if grouped else None) or cfg.n_heads
        return heads, cfg.d_model if site == "result" else cfg.d_head
    if site in NEURON_SITES:
        return (cfg.d_mlp or 0,)
    if site not in STREAM_SITES:
        raise InputError(
            f"{site} can be read but not edited. Edit {', '.join(STREAM_SITES + HEAD_SITES + NEURON_SITES)}."
        )
    return (cfg.d_model,)
