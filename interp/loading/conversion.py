"""Converting a Hugging Face model to a `HookedTransformer` that shares its weights. This needs TransformerLens 3."""

import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformer_lens import HookedTransformer, HookedTransformerConfig, loading_from_pretrained as lens_loading
from transformer_lens.components import GroupedQueryAttention
from transformer_lens.pretrained import weight_conversions as converters
from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

from interp.core.errors import ModelError
from interp.engine.checks.reference import Reference
from interp.loading.read_only import ReadOnlyCopy
from interp.loading.weights import GRANITE, granite_weights, is_plain_granite, olmo2_weights
from interp.models.precision import keep_scores_in_float32

MAX_ROTARY_CONTEXT = 4096
"""The cap on a converted model's context. Every block holds a table of rotary angles, which is large at 128k."""

_Converter = Callable[[Any, HookedTransformerConfig], dict[str, Tensor]]

_CONVERTERS: dict[str, _Converter] = {
    "gpt2": converters.convert_gpt2_weights,
    "gpt_neox": converters.convert_neox_weights,
    "llama": converters.convert_llama_weights,
    "mistral": converters.convert_mistral_weights,
    "qwen2": converters.convert_qwen2_weights,
    "qwen3": converters.convert_qwen3_weights,
    "gemma2": converters.convert_gemma_weights,
    "phi3": converters.convert_phi3_weights,
    "olmo2": olmo2_weights,
}

_STACKED_WEIGHTS = "W_Q", "W_K", "W_V", "W_O", "W_in", "W_out", "b_Q", "b_K", "b_V", "b_O", "b_in", "b_out"


def converter_for(config: Any) -> _Converter | None:
    """The function that renames the weights, if this file maps the config. Other configs go to TransformerLens."""
    if config.model_type in GRANITE:
        return granite_weights if is_plain_granite(config) else None
    return _CONVERTERS.get(config.model_type)


def overwrites_weights(config: Any) -> bool:
    """True if `convert` changes the weights that it is given, so that Hugging Face's model is no longer usable."""
    return converter_for(config) is granite_weights


def convert(hf: Any) -> HookedTransformer:
    """Convert a model on the CPU, without processing its weights. Only `hf.config` decides the architecture.

    The parameters are views of Hugging Face's tensors. So there is one copy of each weight, and it already has the
    layout into which TransformerLens would otherwise copy each matrix on every call.
    """
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated")
        if converter := converter_for(hf.config):
            cfg = HookedTransformerConfig(**_lens_settings(hf), dtype=hf.dtype, device="cpu")
            weights = converter(hf, cfg)
        else:
            cfg, weights = _converted_by_lens(hf)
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
    _make_editable(model)
    return model.eval()


def rotary_bytes(config: Any, *, shared: bool) -> int:
    """The size of a converted model's tables of rotary angles: one pair, or a pair for each block."""
    if not (getattr(config, "rope_parameters", None) or getattr(config, "rotary_dim", None)):
        return 0
    # Reading the attribute raises where it varies by layer, as in Gemma 4.
    d_head = vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads
    positions = min(getattr(config, "max_position_embeddings", MAX_ROTARY_CONTEXT), MAX_ROTARY_CONTEXT)
    return 2 * positions * d_head * torch.float32.itemsize * (1 if shared else config.num_hidden_layers)


def _untied(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy any weight that shares its tensor with another, as tied embeddings do, so that an edit changes only one."""
    seen, own = set(), {}
    for name, weight in weights.items():
        own[name] = weight.clone() if weight.data_ptr() in seen or 0 in weight.stride() else weight
        seen.add(weight.data_ptr())
    return own


def _lens_settings(hf: Any) -> dict[str, Any]:
    c = hf.config
    d_head = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
    settings = {
        "n_layers": c.num_hidden_layers,
        "d_model": c.hidden_size,
        "n_heads": c.num_attention_heads,
        "d_head": d_head,
        "d_vocab": c.vocab_size,
    }
    if c.model_type == "gpt2":
        return settings | {
            "n_ctx": c.n_positions,
            "d_mlp": c.n_inner or 4 * c.n_embd,
            "act_fn": c.activation_function,
            "eps": c.layer_norm_epsilon,
            "use_attn_scale": c.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": c.scale_attn_by_inverse_layer_idx,
        }
    settings |= {
        "n_ctx": min(_fixed_context(c), MAX_ROTARY_CONTEXT),
        "d_mlp": c.intermediate_size,
        "act_fn": getattr(c, "hidden_activation", None) or c.hidden_act,
        "positional_embedding_type": "rotary",
        "rotary_base": c.rope_parameters["rope_theta"],
        "rotary_dim": 2 * len(hf.base_model.rotary_emb.inv_freq),
    }
    if c.model_type == "gpt_neox":
        return settings | {"eps": c.layer_norm_eps, "parallel_attn_mlp": c.use_parallel_residual}
    settings |= {
        "eps": c.rms_norm_eps,
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
        "n_key_value_heads": c.num_key_value_heads,
        "use_qk_norm": c.model_type == "qwen3",
    }
    if c.model_type in GRANITE:
        d_mlp = getattr(c, "shared_intermediate_size", c.intermediate_size)
        return settings | {"d_mlp": d_mlp, "attn_scale": 1 / c.attention_multiplier}
    if c.model_type not in ("llama", "olmo2") and c.sliding_window:
        kinds = getattr(c, "layer_types", None) or ["sliding_attention"] * c.num_hidden_layers
        local = ["local" if kind == "sliding_attention" else "global" for kind in kinds]
        settings |= {"use_local_attn": True, "window_size": c.sliding_window, "attn_types": local}
    if c.model_type == "gemma2":
        settings |= {
            "use_normalization_before_and_after": True,
            "attn_scale": c.query_pre_attn_scalar**0.5,
            "attn_scores_soft_cap": c.attn_logit_softcapping or -1.0,
            "output_logits_soft_cap": c.final_logit_softcapping or -1.0,
        }
    return settings


def _fixed_context(config: Any) -> int:
    """The longest input whose rotary angles are the usual ones. Beyond it, LongRoPE changes every position's."""
    if config.rope_parameters["rope_type"] == "longrope":
        return config.rope_parameters["original_max_position_embeddings"]
    return config.max_position_embeddings


def _rotary_tables(hf: Any, n_ctx: int) -> tuple[Tensor, Tensor]:
    """The cosines and sines that Hugging Face computes, so that every kind of rotary scaling is followed."""
    dtype = torch.promote_types(hf.dtype, torch.float32)
    cos, sin = hf.base_model.rotary_emb(torch.empty(0, dtype=dtype), torch.arange(n_ctx)[None])
    return cos[0], sin[0]


def _extend_angles(attention: Any, rotary_emb: Any, n_ctx: int) -> None:
    """Lengthen the rotary tables after a user raises `cfg.n_ctx`. TransformerLens's own method ignores the scaling."""
    if rotary_emb.rope_type in ("longrope", "dynamic"):  # a longer table would change the early rows too
        n_ctx = min(n_ctx, _fixed_context(rotary_emb.config))
    cos, sin = rotary_emb(attention.rotary_cos, torch.arange(n_ctx, device=attention.rotary_cos.device)[None])
    attention.rotary_cos, attention.rotary_sin = cos[0], sin[0]


def _converted_by_lens(hf: Any) -> tuple[HookedTransformerConfig, dict[str, Tensor]]:
    """Convert by TransformerLens's own tables. It guesses from a folder's name, so it is given a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        hf.config.save_pretrained(folder)
        cfg = lens_loading.get_pretrained_model_config(folder, fold_ln=False, device="cpu", dtype=hf.dtype)
        return cfg, lens_loading.get_pretrained_state_dict(folder, cfg, hf, dtype=hf.dtype)


def _make_editable(model: HookedTransformer) -> None:
    """Make every edit of a weight either reach the model or raise, and make `process_weights_` safe."""
    _guard_stacks()
    vars(model)["_has_read_only_stacks"] = True
    for block in model.blocks:
        if type(block.attn) is GroupedQueryAttention:
            block.attn.__class__ = UngroupedAttention if block.attn.repeat_kv_heads == 1 else SharedKeyAttention
    model.process_weights_ = partial(_process_weights, model)  # type: ignore[method-assign]


class UngroupedAttention(GroupedQueryAttention):
    """Attention with a key-value head for each query head, where `W_K` can be the weight itself and not a copy."""

    W_K = property(lambda self: self._W_K)
    W_V = property(lambda self: self._W_V)
    b_K = property(lambda self: self._b_K)
    b_V = property(lambda self: self._b_V)


def _read_only(weight: Any) -> property:
    return property(lambda attention: ReadOnlyCopy.of(partial(weight.fget, attention)), weight.fset)


class SharedKeyAttention(GroupedQueryAttention):
    """Grouped attention, where `W_K` and the like are copies that repeat each shared head. Editing them raises."""

    W_K = _read_only(GroupedQueryAttention.W_K)
    W_V = _read_only(GroupedQueryAttention.W_V)
    b_K = _read_only(GroupedQueryAttention.b_K)
    b_V = _read_only(GroupedQueryAttention.b_V)


@cache
def _guard_stacks() -> None:
    """Make `model.W_V` and the other stacked copies of the blocks' weights read-only, on converted models alone.

    They are properties, so the class has to be patched: a converted model must stay a plain `HookedTransformer`.
    """

    def guarded(stack: Any, model: HookedTransformer) -> Any:
        return ReadOnlyCopy.of(partial(stack, model)) if "_has_read_only_stacks" in vars(model) else stack(model)

    for name in _STACKED_WEIGHTS:
        original = getattr(HookedTransformer, name)
        setattr(HookedTransformer, name, property(partial(guarded, original.fget), doc=original.__doc__))


def _process_weights(
    model: HookedTransformer,
    fold_ln: bool = True,
    center_writing_weights: bool = True,
    center_unembed: bool = True,
    refactor_factored_attn_matrices: bool = False,
) -> None:
    """Run `process_weights_` without the steps that would change what this architecture predicts."""
    cfg, before = model.cfg, Reference.of_model(model)
    norms_come_first = cfg.original_architecture not in POST_NORM_ARCHITECTURES
    has_sinks = any("sinks" in name for name in model.state_dict())  # attention then sums to less than 1
    model.load_and_process_state_dict(
        model.state_dict(),
        fold_ln=fold_ln and norms_come_first,
        center_writing_weights=center_writing_weights and norms_come_first,
        center_unembed=center_unembed and cfg.output_logits_soft_cap <= 0,
        fold_value_biases=not has_sinks,
        refactor_factored_attn_matrices=refactor_factored_attn_matrices,
    )
    if error := before.mismatch(model, Reference.of_model(model).logits):
        raise ModelError(
            f"processing has moved the log-probabilities of {cfg.model_name} by {error:.1%}. "
            "Load it again, and use it unprocessed."
        )
