"""`HookedTransformer` and its parts, which TransformerLens 4 removed. There, every model is a Bridge."""

from importlib import metadata
from typing import TYPE_CHECKING

import torch

__all__ = ["HAS_HOOKED_TRANSFORMER", "HookedTransformer", "components"]

HAS_HOOKED_TRANSFORMER = metadata.version("transformer-lens").startswith("3.")

if TYPE_CHECKING or HAS_HOOKED_TRANSFORMER:
    from transformer_lens import HookedTransformer, components
else:
    components = None

    class HookedTransformer(torch.nn.Module):
        """No model is one, so the code that is kept for them, such as the fast path, never runs."""
