"""Wrapping a Hugging Face model in a `TransformerBridge`, which runs that model's own modules."""

import copy
from functools import partial
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module

from interp.loading.weight_copies import ReadOnlyCopy


def wrap(hf: Any, name: str) -> TransformerBridge:
    """`boot_transformers` would do too, but for a model with a vision tower it runs `pip install torchvision`."""
    unembedding = hf.get_output_embeddings()
    if unembedding is not None and unembedding.weight is hf.get_input_embeddings().weight:
        unembedding.weight = torch.nn.Parameter(unembedding.weight.detach().clone())
        hf.config.tie_word_embeddings = False
    config = copy.deepcopy(hf.config)
    bridge = build_bridge_from_module(hf, type(hf).__name__, hf_config=config, model_name=name)
    bridge.cfg.d_mlp = getattr(config, "ffn_dim", bridge.cfg.d_mlp)  # it does not know OPT's name for that
    bridge._stack_block_params = partial(_stacked_weights, bridge)  # type: ignore[method-assign]
    return bridge.eval()


def _stacked_weights(bridge: TransformerBridge, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`bridge.W_K` and its kin stack copies of the blocks' weights, so an edit to them raises."""
    return ReadOnlyCopy.of(partial(TransformerBridge._stack_block_params, bridge, *args, **kwargs))
