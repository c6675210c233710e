"""Checking a site and its layers before they are used: a site means what it says, or it is refused."""

from collections.abc import Iterable
from numbers import Integral

from torch.nn import Module

from interp.core.errors import InputError, ModelError, as_list, check_choice
from interp.engine.checks.site_trials import ABSENT, faults_of
from interp.models.hooked_transformer import HookedTransformer, components
from interp.models.model import Model, architecture_of, check_model
from interp.models.sites import SHORT_NAMES, Layers, hook_points, short_name


def check_site(model: Model, site: str) -> str:
    """The short name of a site, given that or its name within a block, such as `ln1.hook_scale`."""
    check_model(model)
    site = short_name(site)
    if site not in SHORT_NAMES:
        inside = {name.split(".", 2)[2] for name in model.hook_dict if name.startswith("blocks.")}
        if site not in inside:
            check_choice("site", site, SHORT_NAMES)
    if site == "result" and not model.cfg.use_attn_result:
        raise InputError("the site result is switched off. Use z, or call model.set_use_attn_result(True).")
    return site


def check_layers(model: Model, site: str, layers: Layers, *, editing: bool = False) -> tuple[int, ...]:
    """The layers asked for, in the order given; by default all that have the site. Not every block has attention."""
    chosen = _in_range(model, site, layers)
    faults = _faults(model, site, chosen, editing)
    present = tuple(layer for layer in chosen if faults.get(layer) != ABSENT)
    if not present or (layers is not None and present != chosen):
        where = "" if layers is None else f" at layer {next(layer for layer in chosen if layer not in present)}"
        raise InputError(f"{architecture_of(model)} has no site {site}{where}.")
    for layer in present:
        if layer in faults:
            raise ModelError(
                f"the site {site} cannot be {'edited' if editing else 'read'} in {architecture_of(model)}: "
                f"at layer {layer}, {faults[layer]}."
            )
    return present


def sublayers(model: Model) -> dict[str, tuple[int, ...]]:
    """The layers of `z` and, unless the model is attention-only, of `mlp_out`.

    Every block must have them, since a part that is neither a head nor an MLP would be left out of any account.
    """
    layers = range(1, check_model(model).cfg.n_layers + 1)
    sites = ["z"] if model.cfg.attn_only else ["z", "mlp_out"]
    return {site: check_layers(model, site, layers, editing=True) for site in sites}


def _in_range(model: Model, site: str, layers: Layers) -> tuple[int, ...]:
    valid = range(0 if site == "resid_post" else 1, model.cfg.n_layers + 1)
    if layers is None:
        return tuple(valid)
    listed = as_list("layers", [layers] if isinstance(layers, Integral | int) else layers, Integral)
    for layer in listed:
        if layer not in valid:
            nearest = valid[-1] if layer < 0 else min(max(layer, valid[0]), valid[-1])
            raise InputError(f"{site} has layers {valid[0]} to {valid[-1]}, not {layer}. The nearest is {nearest}.")
    return tuple(dict.fromkeys(int(layer) for layer in listed))


def _faults(model: Model, site: str, layers: Iterable[int], editing: bool) -> dict[int, str]:
    """What is wrong, at the layers where something is. TransformerLens's own blocks need no trial."""
    if not (isinstance(model, HookedTransformer) and all(_is_usual(model.blocks[max(k - 1, 0)]) for k in layers)):
        return faults_of(model, site, editing)
    points = {} if site == "mlp_out" and model.cfg.attn_only else hook_points(model, site, layers)
    return {layer: ABSENT for layer in layers if layer not in points}


def _is_usual(block: Module) -> bool:
    """The block's own code gives its sites their meaning, whatever has been spliced into it."""
    return type(block) is components.TransformerBlock and "forward" not in vars(block)
