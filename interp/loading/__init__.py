"""From a checkpoint to a `HookedTransformer` or a Bridge that gives Hugging Face's numbers."""
