"""The two kinds of model that interp runs, and what it knows of one: its origin and its context length."""

import functools
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import GenerationConfig

from interp.core.errors import InputError, ModelError, warn
from interp.models.tokenizer import leading_tokens, read_tokenizer, restore_splitting, stop_tokens

HAS_HOOKED_TRANSFORMER = metadata.version("transformer-lens").startswith("3.")

if TYPE_CHECKING or HAS_HOOKED_TRANSFORMER:
    from transformer_lens import HookedTransformer, components as components
else:
    components = None

    class HookedTransformer(torch.nn.Module):
        """A placeholder for the class that TransformerLens 4 removed. There, every model is a Bridge."""


Model = HookedTransformer | TransformerBridge


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model came from, and the tokens that start and stop a text under `tokenizer`."""

    name: str
    revision: str | None
    tokenizer: Any = None
    leading_tokens: tuple[int, ...] = ()
    stop_tokens: frozenset[int] = frozenset()


origins: WeakKeyDictionary[torch.nn.Module, Origin] = WeakKeyDictionary()
_warned_of_processing: WeakSet[torch.nn.Module] = WeakSet()

latest_call: WeakKeyDictionary[torch.nn.Module, object] = WeakKeyDictionary()
"""A marker that each call on a model replaces. Between two calls, the user may have changed the model."""


def check_model(model: object) -> Model:
    if not isinstance(model, HookedTransformer | TransformerBridge):
        raise InputError(f"expected a model from interp.load_model or TransformerLens, not {type(model).__name__}.")
    if getattr(model.cfg, "attention_dir", "causal") != "causal":
        raise ModelError("this model attends in both directions. Only causal language models can be studied.")
    if isinstance(model, HookedTransformer) and len(model.blocks) != model.cfg.n_layers:
        raise ModelError(f"this model has {len(model.blocks)} blocks, and its cfg.n_layers is {model.cfg.n_layers}.")
    return model


def tokenizer_of(model: Model) -> Any:
    return check_model(model).tokenizer


def architecture_of(model: Model) -> str:
    """The model's name in an error message, such as `Olmo2ForCausalLM (as a TransformerBridge)`."""
    kind = type(model).__name__
    name = getattr(model.cfg, "architecture", None) or getattr(model.cfg, "original_architecture", None)
    return f"{name} (as a {kind})" if name else f"this {'attention-only ' * model.cfg.attn_only}{kind}"


def device_of(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device


@functools.cache
def versions() -> dict[str, str]:
    packages = ["interp", "torch", "transformer-lens", "transformers", "tokenizers"]
    packages += ["numpy", "scipy", "scikit-learn", "pandas"]
    return {package: metadata.version(package) for package in packages}


def origin_of(model: Model) -> Origin:
    """The origin that `load_model` recorded. For a user's own model or tokenizer, it is worked out on first use."""
    tokenizer, origin = tokenizer_of(model), origins.get(model) or Origin(model.cfg.model_name, None)
    if tokenizer is None:
        return origin
    is_processed = str(getattr(model.cfg, "normalization_type", "")).endswith("Pre")
    if model not in origins and not is_processed:
        embedding = model.W_E[:64].detach().float()
        is_processed = bool(embedding.mean(-1).abs().max() < 1e-6 * embedding.abs().max())
    if origin.tokenizer is not tokenizer:
        stops, leading = stop_tokens(tokenizer, _generation_config(model)), _follow_files(tokenizer)
        origin = origins[model] = replace(origin, tokenizer=tokenizer, leading_tokens=leading, stop_tokens=stops)
    if is_processed and model not in _warned_of_processing:
        _warned_of_processing.add(model)
        warn(
            "this model's weights are processed (folded or centred). Results describe it as it is, and distances "
            "between its states are not the checkpoint's. interp.load_model leaves weights unprocessed."
        )
    return origin


def _follow_files(tokenizer: Any) -> tuple[int, ...]:
    """Make a user's tokenizer split text as its files do, and return the leading tokens that those files give.

    The tokenizer itself cannot be asked for them, since TransformerLens rebuilds it to add BOS.
    """
    leading, source = leading_tokens(tokenizer), tokenizer.name_or_path
    if not source:
        return leading
    try:
        original = read_tokenizer(source, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if leading and tokenizer.init_kwargs.get("add_bos_token"):
            raise ModelError(
                f"TransformerLens makes tokenizers add BOS, and the files of {source}, which say whether this one "
                "should, cannot be read. Set model.tokenizer to the checkpoint's own, or use interp.load_model."
            ) from error
        return leading
    restore_splitting(tokenizer, original)
    return leading and leading_tokens(original)


def _generation_config(model: Model) -> Any:
    if isinstance(model, TransformerBridge):
        return getattr(model.original_model, "generation_config", None)
    if source := tokenizer_of(model).name_or_path:
        with suppress(OSError, ValueError):
            return GenerationConfig.from_pretrained(source, local_files_only=True)
    return None


class Context(NamedTuple):
    """The most tokens that a model can be given and, if the checkpoint allows more, a sentence that says why."""

    length: int
    cause: str = ""


def context_of(model: Model) -> Context:
    """The context length: `cfg.n_ctx`, or less if a longer input would change the rotary angles of every position."""
    cfg, config = model.cfg, _checkpoint_config(model)
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    is_bridge = isinstance(model, TransformerBridge)

    unscaled = sys.maxsize
    if any("dynamic" in rope["rope_type"] for rope in _rope_settings(config)):
        # After a longer input, Hugging Face goes back to the usual angles only for one that is below the limit.
        unscaled = config.max_position_embeddings - is_bridge
    elif getattr(cfg, "use_dynamic_ntk_rope", False):
        unscaled = getattr(cfg, "train_seq_length", None) or unscaled
    if unscaled < cfg.n_ctx:
        return Context(unscaled, "interp stops there, since dynamic rotary scaling would then change every state.")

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
    """The input length beyond which LongRoPE changes every position's angles, or `sys.maxsize` without LongRoPE."""
    settings = _rope_settings(_checkpoint_config(model))
    lengths = [rope["original_max_position_embeddings"] for rope in settings if rope["rope_type"] == "longrope"]
    return min(lengths, default=sys.maxsize)


def _checkpoint_config(model: Model) -> Any:
    """Hugging Face's config, or None for a `HookedTransformer` that `load_model` did not convert."""
    if isinstance(model, TransformerBridge):
        wrapped: Any = model.original_model
        return wrapped.config.get_text_config()
    return getattr(model, "checkpoint_config", None)


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """The config's rotary settings: one set, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [one for one in (rope, *rope.values()) if isinstance(one, dict) and "rope_type" in one]
