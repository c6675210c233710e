"""Granite's and OLMo 2's weights under TransformerLens's names. Its own converters do not serve these families."""

from collections.abc import Iterator
from typing import Any

from einops import rearrange
from torch import Tensor
from torch.nn import Parameter
from transformer_lens import HookedTransformerConfig

GRANITE = "granite", "granitemoehybrid"


def is_plain_granite(config: Any) -> bool:
    """True if every block of a Granite model has rotary attention and one MLP. Others have experts or Mamba layers.

    TransformerLens's gate has no bias, so the MLP must have none.
    """
    kinds = getattr(config, "layer_types", None) or ["attention"]
    is_rotary = getattr(config, "position_embedding_type", "rope") == "rope"
    has_other_mlp = getattr(config, "num_local_experts", 0) or getattr(config, "mlp_bias", False)
    return is_rotary and set(kinds) <= {"attention", "full_attention"} and not has_other_mlp


def granite_weights(hf: Any, cfg: HookedTransformerConfig) -> dict[str, Tensor]:
    """Granite's weights, with each multiplier folded into the weights just before it. They replace `hf`'s own.

    So every site keeps the checkpoint's scale, and TransformerLens's identities hold: the heads' `z @ W_O` add up to
    `attn_out`. The logits' divisor goes into the final norm, which leaves `W_U` as the checkpoint has it.
    """
    config, model = hf.config, hf.model
    model.embed_tokens.weight = Parameter(model.embed_tokens.weight * config.embedding_multiplier)  # this unties it
    model.norm.weight = Parameter(model.norm.weight / config.logits_scaling)
    for layer in model.layers:
        mlp_output = layer.shared_mlp.output_linear if hasattr(layer, "shared_mlp") else layer.mlp.down_proj
        for weight in (*layer.self_attn.o_proj.parameters(), mlp_output.weight):
            weight.data = weight.data * config.residual_multiplier  # not in place, since it may be mapped from a file
    return dict(_llama_like(hf, cfg, "input_layernorm", "post_attention_layernorm"))


def olmo2_weights(hf: Any, cfg: HookedTransformerConfig) -> dict[str, Tensor]:
    """OLMo 2's weights. Its `ln1` and `ln2` norm the sublayers' outputs, and its queries and keys have norms too."""
    weights = dict(_llama_like(hf, cfg, "post_attention_layernorm", "post_feedforward_layernorm"))
    for i, layer in enumerate(hf.model.layers):
        weights[f"blocks.{i}.attn.q_norm.w"] = layer.self_attn.q_norm.weight
        weights[f"blocks.{i}.attn.k_norm.w"] = layer.self_attn.k_norm.weight
    return weights


def _llama_like(hf: Any, cfg: HookedTransformerConfig, ln1: str, ln2: str) -> Iterator[tuple[str, Tensor]]:
    """Views of the weights of a model that is laid out like Llama. `ln1` and `ln2` name a layer's norms."""
    yield "embed.W_E", hf.model.embed_tokens.weight
    yield "ln_final.w", hf.model.norm.weight
    yield "unembed.W_U", hf.lm_head.weight.T
    for i, layer in enumerate(hf.model.layers):
        own = {"ln1.w": getattr(layer, ln1).weight, "ln2.w": getattr(layer, ln2).weight}
        own |= _attention(layer.self_attn, cfg.d_head) | _mlp(layer)
        yield from ((f"blocks.{i}.{name}", weight) for name, weight in own.items() if weight is not None)


def _attention(attention: Any, d_head: int) -> dict[str, Tensor | None]:
    weights = {
        "attn.W_O": rearrange(attention.o_proj.weight, "d_model (head d) -> head d d_model", d=d_head),
        "attn.b_O": attention.o_proj.bias,
    }
    for name, part in (("{}_Q", attention.q_proj), ("_{}_K", attention.k_proj), ("_{}_V", attention.v_proj)):
        weights["attn." + name.format("W")] = rearrange(part.weight, "(head d) d_model -> head d_model d", d=d_head)
        weights["attn." + name.format("b")] = None if part.bias is None else part.bias.view(-1, d_head)
    return weights


def _mlp(layer: Any) -> dict[str, Tensor]:
    if hasattr(layer, "shared_mlp"):  # Granite 4 keeps the gate and the input in one matrix
        (gate, up), down = layer.shared_mlp.input_linear.weight.chunk(2), layer.shared_mlp.output_linear.weight
    else:
        gate, up, down = layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight, layer.mlp.down_proj.weight
    return {"mlp.W_gate": gate.T, "mlp.W_in": up.T, "mlp.W_out": down.T}
