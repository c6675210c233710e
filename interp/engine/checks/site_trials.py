"""Finding out by trial what a model's hook points are.

A Bridge names its points after a `HookedTransformer`'s, but they wrap whatever modules the architecture has. Its
`resid_mid` may be only the MLP's input, its `attn_out` may be scaled or normed before it is added, and its `post` may
be one expert's. So on first use, two short sequences are run with and without an edit at the site.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from interp.core.errors import ModelError, first_line
from interp.engine import options
from interp.models.fingerprints import wiring
from interp.models.hooks import attached, evaluating, without_foreign_hooks
from interp.models.model import Model, architecture_of, device_of
from interp.models.precision import in_float32
from interp.models.sites import BY_KEY, HEAD_SITES, NEURON_SITES, STREAM_SITES, hook_points, site_shape

ABSENT = "the block has no such part"

Point = tuple[str, int]
"""A site and a layer."""

_Change = Callable[[Tensor], Tensor]

_SUMS: dict[str, list[tuple[str, ...]]] = {
    "resid_post": [("resid_pre", "attn_out", "mlp_out"), ("resid_mid", "mlp_out"), ("resid_pre", "attn_out")],
    "resid_mid": [("resid_pre", "attn_out")],
}
"""The ways in which sites add up to the stream. A sublayer's site must take part in one of them."""

_FEEDS = {"z": "attn_out", "v": "attn_out", "post": "mlp_out"}
"""With the first at zero, nothing of the prompt is left in the second."""

_found: WeakKeyDictionary[torch.nn.Module, dict[tuple[object, ...], dict[int, str]]] = WeakKeyDictionary()


def faults_of(model: Model, site: str, editing: bool) -> dict[int, str]:
    """Why the site cannot be read, or edited, at each layer where it cannot."""
    with without_foreign_hooks(model):
        key = site, editing, wiring(model)
    known = _found.setdefault(model, {})
    if key not in known:
        faults = _tried(model, site, editing)
        if site == "resid_post" and (first := faults_of(model, "resid_pre", editing).get(1)):
            faults[0] = first  # layer 0 is the first block's input
        known[key] = faults
    return known[key]


@dataclass(frozen=True)
class Trial:
    """One run of the two sequences, which start alike."""

    tokens: Tensor
    logits: Tensor
    arrived: Mapping[Point, list[Tensor]]
    """What came to each point, each time that it ran."""
    left: Mapping[Point, Tensor]
    """What went on from it, after any change."""

    @classmethod
    def run(cls, model: Model, sites: Sequence[str], changes: Mapping[Point, _Change] | None = None) -> "Trial":
        cfg, arrived, left = model.cfg, defaultdict(list), {}
        length = min(cfg.n_ctx, 19 if cfg.n_heads == 17 else 17)  # so that heads cannot pass for positions
        tokens = torch.randint(cfg.d_vocab, (2, length), generator=torch.Generator().manual_seed(0))
        tokens[1, :2] = tokens[0, :2]

        def visit(point: Point, acts: Tensor) -> Tensor | None:
            if not isinstance(acts, Tensor):
                return None
            arrived[point].append(acts.clone())
            changed = (changes or {}).get(point, lambda same: same)(acts)
            left[point] = changed.clone()
            return None if changed is acts else changed

        hooks = [
            (module, partial(visit, (site, layer)))
            for site in dict.fromkeys(sites)
            for layer, module in hook_points(model, site, range(1, cfg.n_layers + 1)).items()
        ]
        with without_foreign_hooks(model), evaluating(model), options.overridden(edits=()), attached(hooks):
            try:
                with in_float32(model), torch.autocast(device_of(model).type, enabled=False):
                    logits = model(tokens.to(device_of(model)))
            except Exception as error:  # somebody else's model can fail in any way
                raise ModelError(
                    f"{architecture_of(model)} fails with a hook at {sites[0]}: {first_line(error)}"
                ) from error
        return cls(tokens, logits, dict(arrived), left)

    def adds_up(self, site: str, layer: int) -> bool:
        """Whether the site is a term, or the total, of a sum that gives the stream."""
        for total, ways in _SUMS.items():
            for terms in ways:
                if site in (total, *terms) and self.is_sum(total, terms, layer):
                    return True
        return False

    def is_sum(self, total: str, terms: tuple[str, ...], layer: int) -> bool:
        if any((site, layer) not in self.left for site in (total, *terms)):
            return False
        whole, parts = self.arrived[total, layer][0], [self.left[site, layer] for site in terms]
        if any(part.shape != whole.shape for part in parts):
            return False
        return bool((whole - torch.stack(parts).sum(0)).norm() <= 1e-5 * sum(part.norm() for part in parts))

    def after(self, site: str, layer: int) -> Tensor:
        """The first thing downstream of a site that shows whether an edit there was taken up."""
        if site != "resid_post":
            return self.arrived.get(("resid_post", layer), [self.logits])[0]
        return self.arrived.get(("resid_pre", layer + 1), [self.logits])[0]


def _tried(model: Model, site: str, editing: bool) -> dict[int, str]:
    layers = range(1, model.cfg.n_layers + 1)
    watched = site, *STREAM_SITES
    plain = Trial.run(model, watched)
    faults = {layer: fault for layer in layers if (fault := _misread(model, plain, site, layer, editing))}
    sound = [layer for layer in layers if layer not in faults]
    if not sound:
        return faults

    def edited(change: _Change) -> Trial:
        """Each block gets its usual input, so that one run tries them all apart."""
        changes: dict[Point, _Change] = {
            point: partial(_held, acts, change if site == "resid_pre" else torch.clone)
            for point, acts in plain.left.items()
            if point[0] == "resid_pre"
        }
        return Trial.run(model, watched, {(site, layer): change for layer in sound} | changes)

    if site in _FEEDS:
        zeroed, output = edited(torch.zeros_like), _FEEDS[site]
        for layer in (layer for layer in sound if plain.adds_up(output, layer)):
            remainder = zeroed.left[output, layer]
            if not torch.allclose(remainder, remainder[:1, :1], rtol=1e-3, atol=1e-5):
                faults[layer] = f"some of {output} does not pass through it"
    if site in ("pre", "pre_linear"):
        faults = {k: fault for k, fault in faults_of(model, "post", False).items() if fault != ABSENT} | faults
    if editing:
        trial = edited(_shifted if site in STREAM_SITES else _poisoned)
        faults = {layer: fault for layer in sound if (fault := _lost_edit(plain, trial, site, layer))} | faults
    return faults


def _misread(model: Model, trial: Trial, site: str, layer: int, editing: bool) -> str | None:
    if (site, layer) not in trial.arrived:
        return "its hook never fires" if site in ("resid_pre", "resid_post") else ABSENT
    if site in NEURON_SITES and _stands_for_experts(model, site, layer):
        return ABSENT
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
    """A mixture of experts has no one layer of neurons. A Bridge gives their names to its input and output."""
    ends = [hook_points(model, name, [layer]).get(layer) for name in ("mlp.hook_in", "mlp.hook_out")]
    return hook_points(model, site, [layer])[layer] in ends


def _lost_edit(plain: Trial, edited: Trial, site: str, layer: int) -> str | None:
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
    """NaN shows downstream even through weights that are zero, as a pruned head's are."""
    return torch.full_like(acts, torch.nan)


def _held(usual: Tensor, change: _Change, acts: Tensor) -> Tensor:
    return change(usual)
