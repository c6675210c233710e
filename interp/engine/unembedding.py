"""The end of a model's forward pass, from the residual stream to the logits."""

from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import Module
from transformer_lens.model_bridge import TransformerBridge

from interp.core.errors import ModelError
from interp.engine.checks.site_trials import Trial
from interp.engine.fast.kernels import FastKernels, linear
from interp.models.fingerprints import is_stock, replaced_methods, wiring
from interp.models.hooked_transformer import HookedTransformer
from interp.models.hooks import evaluating, is_hooked, without_foreign_hooks
from interp.models.model import Model, architecture_of, device_of
from interp.models.precision import in_float32

_checked: WeakKeyDictionary[Module, object] = WeakKeyDictionary()


def last_modules(model: Model) -> dict[str, Module]:
    """Those that it has of the final norm, a projection down to the embeddings' width, and the unembedding."""
    children = dict(model.named_children())
    return {name: children[name] for name in ("ln_final", "project_out", "unembed") if name in children}


def unembed(
    model: Model, stream: Float[Tensor, "batch pos d_model"], *, norm: bool = True
) -> Float[Tensor, "batch pos d_vocab"]:
    """The final norm, the unembedding, and any scaling or soft cap of the logits.

    Without `norm` it is the addition paper's formula, the bare product with `W_U`.
    """
    *before, unembedding = last_modules(model).values()
    dtype = next(unembedding.parameters()).dtype
    stream = stream.to(device_of(unembedding), dtype)
    for module in before:
        if norm or module is not getattr(model, "ln_final", None):
            stream = module(stream)
    if norm and (dtype.itemsize >= 4 or is_hooked(unembedding) or not is_stock(unembedding)):
        with FastKernels():
            logits = unembedding(stream).float()
    else:  # in float32, since bfloat16 rounds a logit of 20 to the nearest eighth
        logits = torch.cat([linear(stream.float(), rows.float()) for rows in model.W_U.T.split(8192)], dim=-1)
        if not norm:
            return logits
        logits = logits + model.b_U.to(logits)
    return scaled_and_capped(model, logits)


def scaled_and_capped(model: Model, logits: Float[Tensor, "*batch token"]) -> Float[Tensor, "*batch token"]:
    """Whatever the model does to each logit after the unembedding."""
    if isinstance(model, TransformerBridge):
        return model.adapter.apply_output_logits_transform(logits)
    cap = model.cfg.output_logits_soft_cap
    return cap * torch.tanh(logits / cap) if cap and cap > 0 else logits


def check_unembedding(model: Model) -> None:
    """Every logit comes from `unembed`, so at the last layer it must give the model's own output."""
    if type(model) is HookedTransformer and not any(replaced_methods(model)):
        return
    with without_foreign_hooks(model):
        if _checked.get(model) == (now := wiring(model)):
            return
        trial = Trial.run(model, ["resid_post"])
        refusal = f"the logits of {architecture_of(model)} cannot be read from the site resid_post"
        try:
            with evaluating(model), in_float32(model), torch.autocast(device_of(model).type, enabled=False):
                ours = unembed(model, trial.left["resid_post", model.cfg.n_layers])
                error = float((ours - trial.logits.to(ours)).norm() / trial.logits.norm().clamp(min=1e-12))
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as cause:
            raise ModelError(f"{refusal}: it does not end in a norm and an unembedding.") from cause
    if not error < 1e-3:
        raise ModelError(f"{refusal}: the last layer's lens is {error:.1%} away from its output.")
    _checked[model] = now
