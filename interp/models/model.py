"""What a model is, and where it came from."""

import functools
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import GenerationConfig

from interp.core.errors import InputError, ModelError, warn
from interp.models.hooked_transformer import HookedTransformer
from interp.models.special_tokens import leading_tokens, stop_tokens
from interp.models.tokenizer_file import read_tokenizer, restore_splitting

Model = HookedTransformer | TransformerBridge


@dataclass(frozen=True)
class Origin:
    name: str
    revision: str | None
    tokenizer: Any = None
    """The one that the rest is true of."""
    leading_tokens: tuple[int, ...] = ()
    """What the checkpoint's own tokenizer puts before a text: BOS, as a rule, or nothing."""
    stop_tokens: frozenset[int] = frozenset()


origins: WeakKeyDictionary[torch.nn.Module, Origin] = WeakKeyDictionary()
_warned: WeakSet[torch.nn.Module] = WeakSet()


def check_model(model: object) -> Model:
    if not isinstance(model, HookedTransformer | TransformerBridge):
        raise InputError(f"expected a model from interp.load_model or TransformerLens, not {type(model).__name__}.")
    if getattr(model.cfg, "attention_dir", "causal") != "causal":
        raise ModelError("this model attends in both directions. Only causal language models can be studied.")
    if isinstance(model, HookedTransformer) and len(model.blocks) != model.cfg.n_layers:
        raise ModelError(f"this model has {len(model.blocks)} blocks, and its cfg.n_layers is {model.cfg.n_layers}.")
    return model


def tokenizer_of(model: Model) -> Any:
    """None if the model has none."""
    return check_model(model).tokenizer


def architecture_of(model: Model) -> str:
    """What a refusal calls the model: `Olmo2ForCausalLM (as a TransformerBridge)`."""
    kind = type(model).__name__
    name = getattr(model.cfg, "architecture", None) or getattr(model.cfg, "original_architecture", None)
    return f"{name} (as a {kind})" if name else f"this {'attention-only ' * model.cfg.attn_only}{kind}"


def origin_of(model: Model) -> Origin:
    """As `load_model` recorded it. A model that the user made, or gave another tokenizer, is looked into once."""
    tokenizer, origin = tokenizer_of(model), origins.get(model)
    if tokenizer is None:
        return origin or Origin(model.cfg.model_name, None)
    processed = str(getattr(model.cfg, "normalization_type", "")).endswith("Pre")
    if origin is None:
        embedding = model.W_E[:64].detach().float()
        processed = processed or bool(embedding.mean(-1).abs().max() < 1e-6 * embedding.abs().max())
    if origin is None or origin.tokenizer is not tokenizer:
        known = origin or Origin(model.cfg.model_name, None)
        stops = stop_tokens(tokenizer, _generation_config(model))
        origin = origins[model] = Origin(known.name, known.revision, tokenizer, _follow_files(tokenizer), stops)
    if processed and model not in _warned:
        _warned.add(model)
        warn(
            "this model's weights are processed (folded or centred). Results describe it as it is, and distances "
            "between its states are not the checkpoint's. interp.load_model leaves weights unprocessed."
        )
    return origin


def _follow_files(tokenizer: Any) -> tuple[int, ...]:
    """Make a user's tokenizer split text as its files do, and return the tokens that they put before a text.

    The tokenizer itself cannot say which those are, since TransformerLens rebuilds it to add BOS.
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
    """A Bridge holds it. Otherwise it may lie beside the tokenizer's files."""
    if isinstance(model, TransformerBridge):
        return getattr(model.original_model, "generation_config", None)
    if source := tokenizer_of(model).name_or_path:
        with suppress(OSError, ValueError):
            return GenerationConfig.from_pretrained(source, local_files_only=True)
    return None


def device_of(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device


@functools.cache
def versions() -> dict[str, str]:
    packages = ["interp", "torch", "transformer-lens", "transformers", "tokenizers"]
    packages += ["numpy", "scipy", "scikit-learn", "pandas"]
    return {package: metadata.version(package) for package in packages}
