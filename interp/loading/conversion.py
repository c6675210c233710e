"""Turning a Hugging Face model into a `HookedTransformer` that shares its weights. It needs TransformerLens 3."""

import tempfile
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformer_lens import HookedTransformer, HookedTransformerConfig, loading_from_pretrained as lens_loading
from transformer_lens.pretrained import weight_conversions as converters

from interp.loading.weight_edits import make_editable
from interp.models.precision import keep_scores_in_float32

MAX_ROTARY_CONTEXT = 4096
"""Every block holds a table of rotary angles, so the context is kept short of the 128k that some allow."""

CONVERTERS = {
    "gpt2": converters.convert_gpt2_weights,
    "gpt_neox": converters.convert_neox_weights,
    "llama": converters.convert_llama_weights,
    "mistral": converters.convert_mistral_weights,
    "qwen2": converters.convert_qwen2_weights,
    "qwen3": converters.convert_qwen3_weights,
    "gemma2": converters.convert_gemma_weights,
    "phi3": converters.convert_phi3_weights,
}


def convert(hf: Any) -> HookedTransformer:
    """The same model, unprocessed, on the CPU. Only `hf.config` decides the architecture.

    The parameters are views of Hugging Face's tensors. So there is one copy of each weight, and it is
    already in the layout into which TransformerLens would otherwise copy each matrix on every call.
    """
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated")
        if converter := CONVERTERS.get(hf.config.model_type):
            cfg = HookedTransformerConfig(**_settings(hf), dtype=hf.dtype, device="cpu")
            weights = converter(hf, cfg)
        else:
            cfg, weights = _by_transformer_lens(hf)
        cfg.init_weights, cfg.tokenizer_name, cfg.trust_remote_code = False, None, False
        cfg.original_architecture = type(hf).__name__
        model = HookedTransformer(cfg, move_to_device=False)
        state = {name: weights[name].detach().to(hf.dtype) for name, _ in model.named_parameters() if name in weights}
        missing = model.load_state_dict(_untied(state), strict=False, assign=True).missing_keys
        if unset := [name for name in missing if "W_" in name]:  # a missing bias is rightly zero
            raise NotImplementedError(f"no weights for {unset[0]}")
        rotary = _rotary_tables(hf, cfg.n_ctx) if converter and cfg.positional_embedding_type == "rotary" else None
        for block in model.blocks:
            keep_scores_in_float32(block.attn)
            if rotary:
                block.attn.rotary_cos, block.attn.rotary_sin = rotary
                extend = partial(_extend_angles, block.attn, hf.base_model.rotary_emb)
                block.attn._extend_rotary_embeddings = extend  # type: ignore[method-assign]
    model.checkpoint_config = hf.config
    make_editable(model)
    return model.eval()


def rotary_bytes(config: Any, *, shared: bool) -> int:
    """The size of a converted model's tables of rotary angles: one pair, or a pair for each block."""
    if not (getattr(config, "rope_parameters", None) or getattr(config, "rotary_dim", None)):
        return 0
    d_head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    positions = min(getattr(config, "max_position_embeddings", MAX_ROTARY_CONTEXT), MAX_ROTARY_CONTEXT)
    return 2 * positions * d_head * torch.float32.itemsize * (1 if shared else config.num_hidden_layers)


def _untied(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A copy wherever two weights are one tensor, as tied embeddings are. An edit to one would change both."""
    seen, own = set(), {}
    for name, weight in weights.items():
        own[name] = weight.clone() if weight.data_ptr() in seen or 0 in weight.stride() else weight
        seen.add(weight.data_ptr())
    return own


def _settings(hf: Any) -> dict[str, Any]:
    c = hf.config
    d_head = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    shape = {
        "n_layers": c.num_hidden_layers,
        "d_model": c.hidden_size,
        "n_heads": c.num_attention_heads,
        "d_head": d_head,
        "d_vocab": c.vocab_size,
    }
    if c.model_type == "gpt2":
        return shape | {
            "n_ctx": c.n_positions,
            "d_mlp": c.n_inner or 4 * c.n_embd,
            "act_fn": c.activation_function,
            "eps": c.layer_norm_epsilon,
            "use_attn_scale": c.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": c.scale_attn_by_inverse_layer_idx,
        }
    rope = c.rope_parameters
    shape |= {
        "n_ctx": min(_positions(c), MAX_ROTARY_CONTEXT),
        "d_mlp": c.intermediate_size,
        "act_fn": getattr(c, "hidden_activation", None) or c.hidden_act,
        "positional_embedding_type": "rotary",
        "rotary_base": rope["rope_theta"],
        "rotary_dim": 2 * len(hf.base_model.rotary_emb.inv_freq),
    }
    if c.model_type == "gpt_neox":
        return shape | {"eps": c.layer_norm_eps, "parallel_attn_mlp": c.use_parallel_residual}
    shape |= {
        "eps": c.rms_norm_eps,
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
        "n_key_value_heads": c.num_key_value_heads,
        "use_qk_norm": c.model_type == "qwen3",
    }
    if c.model_type != "llama" and c.sliding_window:
        kinds = getattr(c, "layer_types", None) or ["sliding_attention"] * c.num_hidden_layers
        local = ["local" if kind == "sliding_attention" else "global" for kind in kinds]
        shape |= {"use_local_attn": True, "window_size": c.sliding_window, "attn_types": local}
    if c.model_type == "gemma2":
        shape |= {
            "use_normalization_before_and_after": True,
            "attn_scale": c.query_pre_attn_scalar**0.5,
            "attn_scores_soft_cap": c.attn_logit_softcapping or -1.0,
            "output_logits_soft_cap": c.final_logit_softcapping or -1.0,
        }
    return shape


def _positions(config: Any) -> int:
    """Past its original context, LongRoPE changes the angles of every position, the early ones too."""
    rope = config.rope_parameters
    return (
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else config.max_position_embeddings
    )


def _rotary_tables(hf: Any, n_ctx: int) -> tuple[Tensor, Tensor]:
    """Hugging Face's own angles, so that each kind of rope scaling is right, LongRoPE included."""
    dtype = torch.promote_types(hf.dtype, torch.float32)
    cos, sin = hf.base_model.rotary_emb(torch.empty(0, dtype=dtype), torch.arange(n_ctx)[None])
    return cos[0], sin[0]


def _extend_angles(attention: Any, rotary_emb: Any, n_ctx: int) -> None:
    """For a user who raises `cfg.n_ctx`. TransformerLens would make the longer table without the rope scaling."""
    if rotary_emb.rope_type in ("longrope", "dynamic"):  # a longer table would change the early rows too
        n_ctx = min(n_ctx, _positions(rotary_emb.config))
    cos, sin = rotary_emb(attention.rotary_cos, torch.arange(n_ctx, device=attention.rotary_cos.device)[None])
    attention.rotary_cos, attention.rotary_sin = cos[0], sin[0]


def _by_transformer_lens(hf: Any) -> tuple[HookedTransformerConfig, dict[str, Tensor]]:
    """TransformerLens guesses from a folder's name, so it is shown the config in a nameless one."""
    with tempfile.TemporaryDirectory() as folder:
        hf.config.save_pretrained(folder)
        cfg = lens_loading.get_pretrained_model_config(folder, fold_ln=False, device="cpu", dtype=hf.dtype)
        return cfg, lens_loading.get_pretrained_state_dict(folder, cfg, hf, dtype=hf.dtype)
