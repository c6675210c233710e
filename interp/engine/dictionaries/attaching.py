"""`with_dictionary`, and the checks that a dictionary belongs where it is attached."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from interp.core.arguments import checked
from interp.core.errors import InputError, first_line
from interp.engine.checks.sites import check_layers, check_site
from interp.models.dictionary import LATENTS, Dictionary, attaching, dictionaries_on
from interp.models.model import Model, check_model, device_of
from interp.models.sites import STREAM_SITES, Point, Site, short_name, site_shape


@checked
@contextmanager
def with_dictionary(model: Model, sae: Any, *, site: Site | None = None, layer: int | None = None) -> Iterator[None]:
    """Attach a sparse dictionary for the block. Its latents are then the site `latents` at its layer.

        with interp.with_dictionary(model, sae, site="resid_post", layer=2):
            interp.capture(model, prompts, site="latents", layers=2)
            patching.Ablate(kind="zero", site="latents", layers=2, neurons=[5, 9])

    The reconstruction's error is added back, so the model changes only where a latent is edited. `score_dictionary`
    says how large that error is. Blocks may nest, for dictionaries of one site and width at different layers.

    Args:
        model: The model.
        sae: Anything with `encode` and `decode`, such as a SAELens dictionary. `encode` takes activations shaped
            (token, width), and returns latents shaped (token, latent). Each token's must depend on it alone. A torch
            module gets them in its own dtype and on its own device, and anything else in float32 on the model's.
        site: The site that it was trained on. The default is the one that a SAELens dictionary records, or else
            `resid_post`.
        layer: The layer that it was trained on. Layer k is block k-1, so `blocks.1.hook_resid_post` is layer 2. A
            SAELens dictionary records this too.
    """
    check_model(model)
    if not all(callable(getattr(sae, name, None)) for name in ("encode", "decode")):
        raise InputError(f"a dictionary needs the methods encode and decode, which a {type(sae).__name__} lacks.")
    site, layer = _place_of(model, sae, site, layer)
    shape = site_shape(model, site)
    input_shape = shape if getattr(sae, "hook_z_reshaping_mode", False) else (math.prod(shape),)
    dictionary = _tried(model, Dictionary(sae, site, layer, input_shape, 1, _expects_centring(model, sae, site)))
    for other in dictionaries_on(model).values():
        if other.layer == layer or (other.site, other.width) != (site, dictionary.width):
            raise InputError(
                f"a dictionary of {other.width:,} latents is already attached at {other.site}, layer {other.layer}. "
                "Another must have that site and width, and a different layer. Or use it in a block of its own."
            )
    with attaching(model, dictionary):
        yield


def _place_of(model: Model, sae: Any, site: str | None, layer: int | None) -> Point:
    """The site and layer to attach at: those given, checked against those that the dictionary records."""
    hook, output = _recorded(sae, "hook_name"), _recorded(sae, "hook_name_out")
    if output not in (None, hook):
        raise InputError(f"this is a transcoder from {hook} to {output}. A dictionary must decode to its own input.")
    if named := _point_named(str(site)):
        raise InputError(f"give the hook {site} as site={named[0]!r}, layer={named[1]}. Layer k is block k-1.")
    own = _point_named(str(hook))
    if hook and own is None and None in (site, layer):
        raise InputError(f"this dictionary was trained on {hook}, which is no site's name. Give both site= and layer=.")
    own_site, own_layer = own or ("resid_post", None)
    site, layer = check_site(model, site or own_site), own_layer if layer is None else layer
    if site == LATENTS:
        raise InputError("site= is the model's site that the dictionary encodes, such as resid_post.")
    if layer is None:
        raise InputError("this dictionary does not record the layer that it was trained on. Give layer=.")
    if own is not None and _in_stream(*own) != _in_stream(site, layer):
        raise InputError(
            f"this dictionary was trained on {hook}, which is site={own_site!r} and layer={own_layer}, and not on "
            f"{site} at layer {layer}. Layer k is block k-1."
        )
    check_layers(model, site, layer)
    return site, layer


def _recorded(sae: Any, name: str) -> Any:
    """A setting in a SAELens dictionary's config, or None."""
    config = getattr(sae, "cfg", None)
    return getattr(getattr(config, "metadata", None), name, None) or getattr(config, name, None)


def _point_named(hook: str) -> Point | None:
    """The site and layer of a hook's name in TransformerLens, or of a module in Hugging Face. None for other names."""
    if found := re.fullmatch(r"blocks\.(\d+)\.(.+)", hook):
        of_bridge = {"hook_in": "resid_pre", "hook_out": "resid_post"}
        return of_bridge.get(found[2]) or short_name(found[2]), int(found[1]) + 1
    if found := re.fullmatch(r"[\w.]+\.(?:layers|h)\.(\d+)(\.mlp)?", hook):
        return "mlp_out" if found[2] else "resid_post", int(found[1]) + 1
    return ("resid_post", 0) if hook == "hook_embed" else None


def _in_stream(site: str, layer: int) -> Point:
    """A block's input is the output of the block before."""
    return ("resid_post", layer - 1) if site == "resid_pre" else (site, layer)


def _expects_centring(model: Model, sae: Any, site: str) -> bool:
    """True if the dictionary was trained on a model whose writing weights TransformerLens had centred.

    That subtracts each token's mean from all that is written to the stream, and is done only under LayerNorm.
    """
    loaded_with = _recorded(sae, "model_from_pretrained_kwargs") or {}
    has_layer_norm = str(model.cfg.normalization_type).startswith("LN")
    return bool(loaded_with.get("center_writing_weights")) and has_layer_norm and site in STREAM_SITES


@torch.no_grad()
def _tried(model: Model, dictionary: Dictionary) -> Dictionary:
    """Try the dictionary on random activations, and return it with its width."""
    site, width = dictionary.site, math.prod(dictionary.input_shape)
    if (own := _recorded(dictionary.sae, "d_in")) not in (None, width):
        raise InputError(f"this dictionary takes activations of width {own}, and {site} has width {width} here.")
    noise = torch.randn(7, *site_shape(model, site), generator=torch.Generator().manual_seed(0))
    acts = torch.einsum("t ..., t -> t ...", noise, torch.logspace(-1, 2, 7)).to(device_of(model))
    try:
        together = dictionary.encode(acts)
        dictionary.decode(together, acts)
        apart = torch.cat([dictionary.encode(part) for part in acts.split([3, 4])])
    except InputError:
        raise
    except Exception as error:  # somebody else's dictionary can fail in any way
        raise InputError(
            f"this dictionary fails on {site}, which has width {width} here: {first_line(error)}"
        ) from error
    # The tolerance lets rounding in half precision swap the smallest of a token's top k.
    if ((together - apart).norm(dim=1) > 0.3 * together.norm(dim=1)).any():
        raise InputError(
            "this dictionary's latents for a token depend on the other tokens in its batch, or on chance. Call its "
            "eval(), and load a BatchTopK dictionary in its form for inference."
        )
    return replace(dictionary, width=together.shape[1])
