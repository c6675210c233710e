"""How many tokens a model can be given, and who set that limit."""

import sys
from dataclasses import dataclass
from typing import Any

from transformer_lens.model_bridge import TransformerBridge

from interp.models.model import Model


@dataclass(frozen=True)
class Context:
    length: int
    cause: str = ""
    """A sentence for the refusal of a longer prompt, where the limit is not the checkpoint's own."""


def context_of(model: Model) -> Context:
    """The limit is `cfg.n_ctx`, unless the model's rotary angles would come to depend on the input's length."""
    cfg, config = model.cfg, _checkpoint_config(model)
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    is_bridge = isinstance(model, TransformerBridge)

    fixed = sys.maxsize
    if any("dynamic" in rope["rope_type"] for rope in _rope_settings(config)):
        # After a longer input, Hugging Face goes back to the usual angles only for one that is below the limit.
        fixed = config.max_position_embeddings - is_bridge
    elif getattr(cfg, "use_dynamic_ntk_rope", False):
        fixed = getattr(cfg, "train_seq_length", None) or fixed
    if fixed < cfg.n_ctx:
        return Context(fixed, "interp stops there, since dynamic rotary scaling would then change every state.")

    if not is_bridge and (switch := longrope_switch(model)) <= cfg.n_ctx:
        return Context(
            switch,
            f"The checkpoint has {stated:,} positions, but interp converts only LongRoPE's short angles. "
            "For longer prompts, pass a TransformerBridge.",
        )
    if config is not None and cfg.n_ctx < (stated or sys.maxsize):
        own = f"has {stated:,} positions" if stated else "states no limit"
        whose = "TransformerLens's" if is_bridge else "interp's"
        return Context(cfg.n_ctx, f"The checkpoint {own}, and this cut is {whose}. Raise model.cfg.n_ctx to lift it.")
    return Context(cfg.n_ctx)


def longrope_switch(model: Model) -> int:
    """The length beyond which LongRoPE gives every position other angles. Without LongRoPE, no input is that long."""
    settings = _rope_settings(_checkpoint_config(model))
    lengths = [rope["original_max_position_embeddings"] for rope in settings if rope["rope_type"] == "longrope"]
    return min(lengths, default=sys.maxsize)


def _checkpoint_config(model: Model) -> Any:
    """Hugging Face's config. A `HookedTransformer` has one only if `load_model` converted it."""
    if isinstance(model, TransformerBridge):
        wrapped: Any = model.original_model
        return wrapped.config.get_text_config()
    return getattr(model, "checkpoint_config", None)


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """A config has one set of rotary settings, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [one for one in (rope, *rope.values()) if isinstance(one, dict) and "rope_type" in one]
