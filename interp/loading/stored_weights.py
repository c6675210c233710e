"""What a checkpoint's weights must be for the loaded model to be the saved one, and the memory that they take."""

import ctypes
import json
import mmap
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from interp.core.errors import ModelError, warn

MERGE_ADAPTER = "Merge it by peft's merge_and_unload(), and save the model to a new folder."

WEIGHT_FILES = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
"""In the order in which transformers looks for them."""

_QUANTISATION_KEYS = "quantization_config", "quantization", "compression_config", "quant_config", "quantize_config"
_QUANTISATION_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quanto_qmap.json",
)
_SCALES = re.compile(r"[._](scales?|scale_inv|zero_point|qzeros|qweight|absmax|SCB)(_\d)?$")

_CONSTANTS = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|position_ids|inv_freq|(cos|sin)_cached)$")
"""Masks and tables that older versions of transformers saved, and that the model now computes."""

_OTHER_PARTS = re.compile(
    r"(model\.)?(v_head|value_head|score|classifier|multiple_choice_head|mtp|visual|vision_\w+|audio_\w+|\w+_projector)\."
)
"""Parts that text does not pass through on its way to the logits."""

_FUSED = re.compile(r"\.(c_attn|query_key_value|qkv_proj|Wqkv|W_pack|gate_up_proj)\.")


def refuse_declared_quantisation(name: str, config: Mapping[str, Any], folder: Path) -> None:
    """Tools declare it in the config, at any depth, or in a file of their own."""
    found = [f"its config has {key}" for key in _keys_with_values(config) if key in _QUANTISATION_KEYS]
    found += [f"it has {file}" for file in _QUANTISATION_FILES if (folder / file).is_file()]
    if found:
        raise _quantised(name, found[0])


def refuse_quantised_tensors(name: str, folder: Path, skeleton: Any) -> None:
    """transformers would cast integers and 8-bit floats to the model's dtype, and drop their scales."""
    indices = tuple(key.rpartition(".")[2] for key, one in skeleton.state_dict().items() if not one.is_floating_point())
    for file in _weight_files(folder, getattr(skeleton.config, "transformers_weights", None)):
        for key, tensor in load_state_dict(str(file), map_location="meta", weights_only=True).items():
            is_narrow = not tensor.is_floating_point() or tensor.dtype.itemsize == 1
            if is_narrow and tensor.ndim > 1 and not (key.endswith(indices) or _CONSTANTS.search(key)):
                raise _quantised(name, f"{key} is stored as {str(tensor.dtype).removeprefix('torch.')}")


def check_all_are_used(name: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    """transformers fills a missing weight with random numbers, and drops one that it does not expect."""
    unused = sorted(key for key in unexpected if not _CONSTANTS.search(key))
    if adapted := [key for key in unused if re.search("lora_|adapter|ia3_", key) and not _OTHER_PARTS.match(key)]:
        raise ModelError(f"{name} holds an adapter's weights, such as {adapted[0]}. {MERGE_ADAPTER}")
    if scales := [key for key in unused if _SCALES.search(key) and not _OTHER_PARTS.match(key)]:
        raise _quantised(name, f"it has {scales[0]}")
    if missing:
        lacked = min(missing)
        if wrapped := [key for key in unused if key.endswith(f".{lacked}")]:
            raise ModelError(
                f"{name} was saved from a wrapper around the language model, so its weights' names start with "
                f"{wrapped[0].removesuffix(lacked)!r}. Call save_pretrained on the model inside it."
            )
        raise ModelError(f"{name} lacks weights, such as {lacked}.")
    if dropped := [key for key in unused if not _OTHER_PARTS.match(key)]:
        raise ModelError(
            f"{name} has weights that its config gives no place, such as {dropped[0]}, so it would not compute what "
            "was saved. Correct config.json or, if they play no part, save the model without them."
        )
    if unused:
        warn(f"{name} has parts beside its language model, such as {unused[0]}. Only the language model is loaded.")


def bytes_held(skeleton: Any, dtype: torch.dtype, *, splits_fused: bool) -> int:
    """The size of the loaded model's tensors, from a model on the meta device.

    A tied weight counts each time, since loading unties it. TransformerLens adds a bias of zeros wherever there is
    none, and a Bridge (`splits_fused`) keeps each fused projection beside its parts.
    """
    weights = skeleton.named_parameters(remove_duplicate=False)
    numbers = sum(weight.numel() * (2 if splits_fused and _FUSED.search(key) else 1) for key, weight in weights)
    linear = (part for part in skeleton.modules() if isinstance(part, torch.nn.Linear))
    numbers += sum(part.out_features for part in linear if part.bias is None)
    return numbers * dtype.itemsize + sum(buffer.nbytes for buffer in skeleton.buffers())


def detach_from_files(hf: torch.nn.Module) -> None:
    """Copy the tensors that are mapped from a file, since a write to that file would change them or end the process."""
    tensors = *hf.parameters(), *hf.buffers()
    users = Counter(tensor.data_ptr() for tensor in tensors)
    for tensor in tensors:
        if not tensor.untyped_storage().resizable():  # torch does not own its memory
            mapped, tensor.data = tensor.data, tensor.data.clone()
            if users[mapped.data_ptr()] == 1:
                _release_pages(mapped)


def _release_pages(mapped: torch.Tensor) -> None:
    """A file stays mapped until its last tensor is copied. Without this, the process would seem to hold two models."""
    start = mapped.data_ptr() + -mapped.data_ptr() % mmap.PAGESIZE
    length = (mapped.data_ptr() + mapped.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and mapped.is_contiguous() and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _quantised(name: str, evidence: str) -> ModelError:
    return ModelError(f"{name} is quantised: {evidence}. Use the checkpoint with the full weights.")


def _keys_with_values(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if value:
            yield key
        if isinstance(value, Mapping):
            yield from _keys_with_values(value)


def _weight_files(folder: Path, named: str | None) -> list[Path]:
    """Those of the checkpoint's files of weights that are on this disk. Its config may have `named` the first."""
    candidates = [named] if named else WEIGHT_FILES
    first = next((folder / file for file in candidates if (folder / file).is_file()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    shards = (folder / shard for shard in sorted(set(json.loads(first.read_text())["weight_map"].values())))
    return [shard for shard in shards if shard.is_file()]
