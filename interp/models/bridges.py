"""Making a Bridge's attention use the key-value cache that Hugging Face's decoder layers pass to it."""

from typing import Any

from torch.nn import Module
from torch.utils.hooks import RemovableHandle
from transformer_lens.model_bridge.generalized_components import AttentionBridge


def cache_naming_hooks(block: Module) -> list[RemovableHandle]:
    """Attach hooks that give a block's attention its key-value cache under the name that TransformerLens reads.

    Transformers 5.27 passes the cache as `cache`. Where TransformerLens 3.9 computes attention itself, it looks only
    for `past_key_values`, and without it silently attends to the new tokens alone.
    """
    attentions = (part for part in block.children() if isinstance(part, AttentionBridge))
    rewritten = (part for part in attentions if type(part).forward is not AttentionBridge.forward)
    return [part.register_forward_pre_hook(_under_both_names, with_kwargs=True) for part in rewritten]


def _under_both_names(attention: Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs if kwargs.get("cache") is None else kwargs | {"past_key_values": kwargs["cache"]}
