"""Direct logit attribution: what the embedding, each head and each MLP add to a logit through the residual stream.

The stream is the sum of their outputs, and a norm is linear once its scale is held at its value in the run. So each
output adds its dot product with one direction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.errors import ModelError, first_line
from interp.engine.checks.sites import check_layers, sublayers
from interp.engine.logits import last_modules, scaled_and_capped
from interp.engine.runner import Runner
from interp.models.hooks import Read, differentiating, evaluating, without_foreign_hooks
from interp.models.model import Model, architecture_of, device_of
from interp.models.precision import in_float32
from interp.tokenization.positions import Encoded


@dataclass(frozen=True)
class DirectEffects:
    """Each component's direct effect on a logit difference. In an attention-only model, `mlps` has no rows."""

    embedding: Float[Tensor, "prompt"]
    heads: Float[Tensor, "layer head prompt"]
    biases: Float[Tensor, "layer prompt"]
    """The effects of the attention layers' output biases, which belong to no head."""
    mlps: Float[Tensor, "mlp prompt"]
    output_bias: Float[Tensor, "prompt"]
    """What the final norm's and the unembedding's biases add, whatever the stream holds."""


def direct_effects(
    model: Model, prompts: Sequence[Encoded], positions: Sequence[int], tokens: Int[Tensor, "prompt 2"]
) -> DirectEffects:
    """The direct effects on the second token's logit minus the first's, at one position of each prompt."""

    def read(site: str, layers: tuple[int, ...]) -> Float[Tensor, "layer prompt *shape"]:
        runner = Runner(model, prompts, Read(site, check_layers(model, site, layers), [[i] for i in positions]))
        rows = {p: values[:, 0].to(torch.float32, copy=True) for _, p, values in runner.run(on_cpu=True)}
        return torch.stack([rows[p] for p in range(len(prompts))], dim=1)

    sites = sublayers(model)
    embedding, stream = read("resid_post", (0, model.cfg.n_layers))
    outputs = {site: read(site, layers) for site, layers in sites.items()}
    with without_foreign_hooks(model), evaluating(model), in_float32(model):
        (against, its_bias), (towards, our_bias) = (_logit_readout(model, stream, own) for own in tokens.T)
        direction = towards - against
        heads, biases = zip(*(_by_head(model, k, z, direction) for k, z in enumerate(outputs["z"], 1)), strict=True)
    mlps = (outputs.get("mlp_out", torch.empty(0, *stream.shape)) * direction).sum(-1)
    return DirectEffects(
        (embedding * direction).sum(-1), torch.stack(heads), torch.stack(biases), mlps, our_bias - its_bias
    )


def _logit_readout(
    model: Model, stream: Float[Tensor, "prompt d_model"], tokens: Int[Tensor, "prompt"]
) -> tuple[Float[Tensor, "prompt d_model"], Float[Tensor, "prompt"]]:
    """The direction and the constant that give each token's logit, with the norm's and any soft cap's scale held."""
    *before, unembedding = last_modules(model).values()
    norm, device = torch.nn.Sequential(*before), device_of(unembedding)
    stream, tokens = stream.to(device), tokens.to(device)
    weights = model.W_U.T[tokens].float()
    raw, at_zero = ((norm(x[None])[0] * weights).sum(-1) + model.b_U.to(device)[tokens] for x in (stream, 0 * stream))
    factor = torch.where(raw == 0, 1.0, scaled_and_capped(model, raw) / raw)
    return _through_norm(model, norm, stream, factor[:, None] * weights).cpu(), (factor * at_zero).cpu()


def _by_head(
    model: Model, layer: int, z: Float[Tensor, "prompt head d_head"], direction: Float[Tensor, "prompt d_model"]
) -> tuple[Float[Tensor, "head prompt"], Float[Tensor, "prompt"]]:
    """The effect of each head of a layer, and the effect of the layer's output bias."""
    block = model.blocks[layer - 1]
    try:
        W_O, b_O = block.attn.W_O.float(), block.attn.b_O
        bias = torch.zeros_like(W_O[0, 0]) if b_O is None else b_O.float()
        results = einsum(z.to(W_O), W_O, "prompt head d_head, head d_head d_model -> head prompt d_model")
    except (AttributeError, RuntimeError) as error:
        cause = first_line(error)
        raise ModelError(f"the heads' outputs in {architecture_of(model)} cannot be computed: {cause}") from error
    direction = direction.to(W_O) * getattr(block, "residual_contribution_scale", 1.0)  # Granite's, on a Bridge
    if (norm := _norm_after_attention(model, block)) is not None:
        direction = _through_norm(model, norm, results.sum(0) + bias, direction)
    return (results * direction).sum(-1).cpu(), (bias * direction).sum(-1).cpu()


def _norm_after_attention(model: Model, block: torch.nn.Module) -> Callable[[Tensor], Tensor] | None:
    """The norm that acts on the heads' summed output before it joins the stream, as in Gemma 2 and OLMo 2, or None."""
    if architecture_of(model).startswith(("Olmo2", "Olmo3", "Exaone4")):
        return getattr(block, "ln1", None)
    return getattr(block, "ln1_post", None)


def _through_norm(
    model: Model,
    norm: Callable[[Tensor], Tensor],
    inputs: Float[Tensor, "prompt d_in"],
    direction: Float[Tensor, "prompt d_out"],
) -> Float[Tensor, "prompt d_in"]:
    """Pull `direction` back through a norm whose scale is held at its value for `inputs`.

    Every norm is A x / scale(x) + b, whatever it centres and however it stores its weights. Its gradient at zero is a
    multiple of A, and its output for `inputs` tells which multiple is wanted.
    """
    with differentiating(model):
        zero = torch.zeros(inputs.shape, device=inputs.device, requires_grad=True)
        offset = norm(zero[None])[0]
        normed = (norm(inputs.clone()[None])[0] - offset).detach()
        pulled, along_normed = (
            torch.autograd.grad(offset, zero, vector.clone(), retain_graph=True)[0] for vector in (direction, normed)
        )
    multiple = normed.square().sum(-1) / (along_normed * inputs).sum(-1)
    return multiple.nan_to_num(0.0)[:, None] * pulled  # it is 0 / 0 for an input of zeros
