"""Checking a site and its layers before they are used: a site holds what its name says, or it is refused.

A Bridge names its hook points after a `HookedTransformer`'s, but they wrap whatever modules the architecture has. Its
`resid_mid` may be only the MLP's input, its `attn_out` may be scaled or normed before it is added, and its `post` may
be one expert's. So on first use, two short sequences are run with and without an edit at the site.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import torch
from torch import Tensor
from torch.nn import Module

from interp.core.errors import InputError, ModelError, as_list, check_choice, first_line
from interp.engine import options
from interp.models.dictionary import LATENTS, dictionaries_on, model_site
from interp.models.hooks import attached
from interp.models.model import HookedTransformer, Model, architecture_of, check_model, components, device_of
from interp.models.precision import in_float32
from interp.models.sites import (
    BY_KEY,
    HEAD_SITES,
    NEURON_SITES,
    SHORT_NAMES,
    STREAM_SITES,
    Layers,
    Point,
    hook_points,
    short_name,
    site_shape,
)
from interp.models.wiring import once_per_wiring

_ABSENT = "the block has no such part"

_Change = Callable[[Tensor], Tensor]

_SUMS = [
    ("resid_post", ("resid_pre", "attn_out", "mlp_out")),
    ("resid_post", ("resid_mid", "mlp_out")),
    ("resid_post", ("resid_pre", "attn_out")),
    ("resid_mid", ("resid_pre", "attn_out")),
]
"""The sums of sites that may give the residual stream. A sublayer's site must take part in one of them."""

_FEEDS = {"z": "attn_out", "v": "attn_out", "post": "mlp_out"}
"""For each site, the output that must no longer depend on the prompt once that site is zeroed."""


def check_site(model: Model, site: str) -> str:
    """Check that a site exists, and return its short name. A hook such as `ln1.hook_scale` keeps its own name."""
    check_model(model)
    site = short_name(site)
    if model_site(model, site) not in SHORT_NAMES:
        inside = {name.split(".", 2)[2] for name in model.hook_dict if name.startswith("blocks.")}
        if site not in inside:
            check_choice("site", site, SHORT_NAMES)
    if site == "result" and not model.cfg.use_attn_result:
        raise InputError("the site result is switched off. Use z, or call model.set_use_attn_result(True).")
    return site


def check_layers(model: Model, site: str, layers: Layers, *, editing: bool = False) -> tuple[int, ...]:
    """Check the site at these layers, and return them in the order given. None means all that have the site."""
    if site == LATENTS:
        return _layers_with_latents(model, layers, editing)
    chosen = _layers_in_range(model, site, layers)
    faults = _faults(model, site, chosen, editing)
    present = tuple(layer for layer in chosen if faults.get(layer) != _ABSENT)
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

    Every block must have both, since an analysis by heads and MLPs would silently leave out any other kind of part.
    """
    layers = range(1, check_model(model).cfg.n_layers + 1)
    sites = ["z"] if model.cfg.attn_only else ["z", "mlp_out"]
    return {site: check_layers(model, site, layers, editing=True) for site in sites}


def _layers_with_latents(model: Model, layers: Layers, editing: bool) -> tuple[int, ...]:
    attached = list(dictionaries_on(model))
    chosen = check_layers(model, model_site(model, LATENTS), attached if layers is None else layers, editing=editing)
    if absent := [layer for layer in chosen if layer not in attached]:
        raise InputError(f"layer {absent[0]} has no latents. The layers with a dictionary are {attached}.")
    return chosen


def _layers_in_range(model: Model, site: str, layers: Layers) -> tuple[int, ...]:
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
    """Why the site cannot be used, at each layer where it cannot. TransformerLens's own blocks need no trial."""
    if not (isinstance(model, HookedTransformer) and all(_is_lens_block(model.blocks[max(k - 1, 0)]) for k in layers)):
        return _faults_by_trial(model, site, editing)
    points = {} if site == "mlp_out" and model.cfg.attn_only else hook_points(model, site, layers)
    return {layer: _ABSENT for layer in layers if layer not in points}


def _is_lens_block(block: Module) -> bool:
    """True if the block runs TransformerLens's own `forward`, which fixes the meaning of its sites."""
    return type(block) is components.TransformerBlock and "forward" not in vars(block)


@dataclass(frozen=True)
class SiteTrial:
    """One run of two random sequences that share their first two tokens."""

    tokens: Tensor
    logits: Tensor
    arrived: Mapping[Point, list[Tensor]]
    """The activations that reached each point, once for each time that the point ran."""
    left: Mapping[Point, Tensor]
    """The activations that left each point, after any change."""

    @classmethod
    def run(
        cls, model: Model, sites: Sequence[str], changes: Mapping[Point, _Change], fixed: Mapping[Point, Tensor]
    ) -> "SiteTrial":
        """Watch the sites. At each point, any `fixed` value replaces the activations, and then any change acts."""
        cfg, arrived, left = model.cfg, defaultdict(list), {}
        length = min(cfg.n_ctx, 19 if cfg.n_heads == 17 else 17)  # so that heads cannot pass for positions
        tokens = torch.randint(cfg.d_vocab, (2, length), generator=torch.Generator().manual_seed(0))
        tokens[1, :2] = tokens[0, :2]

        def visit(point: Point, acts: Tensor) -> Tensor | None:
            if not isinstance(acts, Tensor):
                return None
            arrived[point].append(acts.clone())
            changed = fixed[point].clone() if point in fixed else acts
            if point in changes:
                changed = changes[point](changed)
            left[point] = changed.clone()
            return None if changed is acts else changed

        hooks = [
            (module, partial(visit, (site, layer)))
            for site in dict.fromkeys(sites)
            for layer, module in hook_points(model, site, range(1, cfg.n_layers + 1)).items()
        ]
        with options.isolated(model), attached(hooks):
            try:
                with in_float32(model), torch.autocast(device_of(model).type, enabled=False):
                    logits = model(tokens.to(device_of(model)))
            except Exception as error:  # somebody else's model can fail in any way
                cause = first_line(error)
                raise ModelError(f"{architecture_of(model)} fails with a hook at {sites[0]}: {cause}") from error
        return cls(tokens, logits, dict(arrived), left)

    def adds_up(self, site: str, layer: int) -> bool:
        """True if the site is a term or the total of a sum that gives the residual stream."""
        return any(site in (total, *terms) and self.is_sum(total, terms, layer) for total, terms in _SUMS)

    def is_sum(self, total: str, terms: tuple[str, ...], layer: int) -> bool:
        if any((site, layer) not in self.left for site in (total, *terms)):
            return False
        whole, parts = self.arrived[total, layer][0], [self.left[site, layer] for site in terms]
        if any(part.shape != whole.shape for part in parts):
            return False
        return bool((whole - torch.stack(parts).sum(0)).norm() <= 1e-5 * sum(part.norm() for part in parts))

    def after(self, site: str, layer: int) -> Tensor:
        """The nearest activations downstream of a site, which show whether an edit there had an effect."""
        if site != "resid_post":
            return self.arrived.get(("resid_post", layer), [self.logits])[0]
        return self.arrived.get(("resid_pre", layer + 1), [self.logits])[0]


@once_per_wiring
def _faults_by_trial(model: Model, site: str, editing: bool) -> dict[int, str]:
    faults = _faults_in_blocks(model, site, editing)
    if site == "resid_post" and (first := _faults_by_trial(model, "resid_pre", editing).get(1)):
        faults[0] = first  # layer 0 is the first block's input
    return faults


def _faults_in_blocks(model: Model, site: str, editing: bool) -> dict[int, str]:
    layers = range(1, model.cfg.n_layers + 1)
    watched = site, *STREAM_SITES
    plain = SiteTrial.run(model, watched, {}, {})
    faults = {layer: fault for layer in layers if (fault := _reading_fault(model, plain, site, layer, editing))}
    sound = [layer for layer in layers if layer not in faults]
    if not sound:
        return faults

    def edited(change: _Change) -> SiteTrial:
        """Edit the site at every layer. Each block is given its unedited input, so one run tests them separately."""
        inputs = {point: acts for point, acts in plain.left.items() if point[0] == "resid_pre"}
        return SiteTrial.run(model, watched, {(site, layer): change for layer in sound}, inputs)

    if site in _FEEDS:
        zeroed, output = edited(torch.zeros_like), _FEEDS[site]
        for layer in (layer for layer in sound if plain.adds_up(output, layer)):
            remainder = zeroed.left[output, layer]
            if not torch.allclose(remainder, remainder[:1, :1], rtol=1e-3, atol=1e-5):
                faults[layer] = f"some of {output} does not pass through it"
    if site in ("pre", "pre_linear"):
        faults = {k: fault for k, fault in _faults_by_trial(model, "post", False).items() if fault != _ABSENT} | faults
    if editing:
        trial = edited(_shifted if site in STREAM_SITES else _poisoned)
        faults = {layer: fault for layer in sound if (fault := _editing_fault(plain, trial, site, layer))} | faults
    return faults


def _reading_fault(model: Model, trial: SiteTrial, site: str, layer: int, editing: bool) -> str | None:
    if (site, layer) not in trial.arrived:
        return "its hook never fires" if site in ("resid_pre", "resid_post") else _ABSENT
    if site in NEURON_SITES and _stands_for_experts(model, site, layer):
        return _ABSENT
    acts, *again = trial.arrived[site, layer]
    batch, length = trial.tokens.shape
    if site in BY_KEY:
        expected: tuple[int, ...] = batch, model.cfg.n_heads, length, length
    elif site in NEURON_SITES and not editing:  # a Bridge may not know its MLPs' width, which only edits need
        expected = batch, length, acts.shape[-1]
    elif site in (*STREAM_SITES, *HEAD_SITES, *NEURON_SITES):
        expected = batch, length, *site_shape(model, site)
    else:
        return None if acts.shape[:2] == (batch, length) else "it has no position axis"
    if again:
        return "it runs more than once"
    if acts.shape != expected:
        return f"it is shaped {tuple(acts.shape)} where {expected} is expected"
    if site == "resid_post" and (acts[0, :2] - acts[1, :2]).norm() > 1e-2 * acts[0, :2].norm():
        return "a token's state depends on later tokens"
    if site in ("attn_out", "mlp_out", "resid_mid") and not trial.adds_up(site, layer):
        return "the sublayers do not add up to the stream"
    return None


def _stands_for_experts(model: Model, site: str, layer: int) -> bool:
    """True for a mixture of experts. It has no single layer of neurons, and a Bridge hooks its ends instead."""
    ends = [hook_points(model, name, [layer]).get(layer) for name in ("mlp.hook_in", "mlp.hook_out")]
    return hook_points(model, site, [layer])[layer] in ends


def _editing_fault(plain: SiteTrial, edited: SiteTrial, site: str, layer: int) -> str | None:
    if torch.allclose(edited.after(site, layer), plain.after(site, layer)):
        return "an edit there does not reach the stream"
    if site == "resid_mid" and not edited.is_sum("resid_post", ("resid_mid", "mlp_out"), layer):
        return "an edit there changes the MLP's input, and not the stream. Edit attn_out or resid_post"
    if site in ("attn_out", "mlp_out") and not edited.adds_up(site, layer):
        return "an edit there is not what is added to the stream"
    return None


def _shifted(acts: Tensor) -> Tensor:
    noise = torch.randn(acts.shape, generator=torch.Generator().manual_seed(0)).to(acts)
    return acts + noise * (1 + acts.std())


def _poisoned(acts: Tensor) -> Tensor:
    """All NaN, which shows downstream even through zero weights, such as a pruned head's."""
    return torch.full_like(acts, torch.nan)
