"""`load_model`: loading a checkpoint as a `HookedTransformer` or a Bridge, and checking it against Hugging Face."""

import copy
import ctypes
import gc
import mmap
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.utilities.multi_gpu import get_device_for_block_index

from interp.core.arguments import checked
from interp.core.errors import InputError, ModelError, check_choice, check_count, first_line, warn
from interp.core.names import DEFAULT_MODEL, DType
from interp.core.storage import PathLike
from interp.engine import options
from interp.engine.checks.paths import why_plain
from interp.engine.checks.reference import Reference
from interp.loading.checkpoints import Checkpoint
from interp.loading.read_only import ReadOnlyCopy
from interp.models.bridges import cache_naming_hooks
from interp.models.model import HAS_HOOKED_TRANSFORMER, HookedTransformer, Model, Origin, origins
from interp.models.precision import HALF
from interp.models.tokenizer import allow_padding, leading_tokens, stop_tokens

if HAS_HOOKED_TRANSFORMER:
    from interp.loading.conversion import convert, converter_for, overwrites_weights, rotary_bytes

_FUSED = re.compile(r"\.(c_attn|query_key_value|qkv_proj|Wqkv|W_pack|gate_up_proj)\.")
"""The names of fused projections, which a Bridge keeps beside their split parts."""

_load_lock = threading.RLock()


@contextmanager
def _loading_alone() -> Iterator[None]:
    """Load one model at a time, since Hugging Face patches torch while it loads, and outside the caller's modes.

    Weights made under `inference_mode` could be neither edited nor differentiated through.
    """
    with (
        _load_lock,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@checked
@_loading_alone()
def load_model(
    name: PathLike = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: DType | torch.dtype = "float32",
    revision: str | None = None,
    n_devices: int = 1,
    trust_remote_code: bool = False,
) -> Model:
    """Load a model from the hub or a folder, with unprocessed weights and the checkpoint's own tokenizer.

    A model whose conversion does not reproduce Hugging Face's log-probabilities comes back as a
    `TransformerBridge`, with a warning. Under TransformerLens 4 every model is a Bridge. A Bridge is also tried
    on the fast path, with a warning if it fails. Half precision is refused if it moves some layer's states by over 5%.

    Args:
        name: A hub name, or a folder that `save_pretrained` wrote.
        device: Where to run the model. The default is CUDA when there is one, otherwise the CPU.
        dtype: The precision of the weights and states.
        revision: A branch, tag or commit on the hub.
        n_devices: Spread the blocks over this many GPUs.
        trust_remote_code: Let the checkpoint run its own code.
    """
    name = os.path.expanduser(name)  # noqa: PTH111 (a hub name is not a path)
    precision, devices = check_loading(device=device, dtype=dtype, n_devices=n_devices)
    checkpoint = Checkpoint(name, revision, trust_remote_code)
    _check_fits(checkpoint, precision, devices)
    tokenizer = checkpoint.tokenizer()

    # Half precision is judged against the weights as they are stored. Those are memory-mapped, so they cost little.
    hf = checkpoint.model("auto" if precision in HALF else precision)
    reference = stored = Reference.of_hugging_face(hf, tokenizer, name)
    if hf.dtype != precision:
        del hf
        gc.collect()
        hf = checkpoint.model(precision)
        reference = Reference.of_hugging_face(hf, tokenizer, name)
    if devices[0].type == "cpu":  # any other device gets copies
        detach_from_files(hf)
    stops = stop_tokens(tokenizer, getattr(hf, "generation_config", None))
    origin = Origin(name, checkpoint.commit, tokenizer, leading_tokens(tokenizer), stops)

    model, unconverted = _as_hooked_transformer(hf, devices, reference) if HAS_HOOKED_TRANSFORMER else (None, None)
    if model is None:
        if unconverted and overwrites_weights(hf.config):
            hf = checkpoint.model(precision)
            detach_from_files(hf)
        model = _as_bridge(name, hf, devices, reference)
    _give_tokenizer(model, origin)
    model.cfg.model_name = name
    origins[model] = origin
    if precision in HALF:
        stored.check_drift(model)
    if isinstance(model, TransformerBridge):
        _warn_of_bridge(model, name, unconverted)
    return model


def check_loading(
    *, device: str | torch.device | None = None, dtype: str | torch.dtype = "float32", n_devices: int = 1, **rest: Any
) -> tuple[torch.dtype, list[torch.device]]:
    """Check the arguments of `load_model` that need no checkpoint, and return the dtype and the devices."""
    for name in rest:
        check_choice("argument", name, ("device", "dtype", "n_devices", "revision", "trust_remote_code"))
    return getattr(torch, check_choice("dtype", str(dtype).removeprefix("torch."), DType)), _devices(device, n_devices)


def _devices(device: str | torch.device | None, count: int) -> list[torch.device]:
    check_count("n_devices", count, 64)
    try:
        first = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=first).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {device!r} is not available here. Use cpu, or cuda with a GPU.") from error
    if count == 1:
        return [first]
    if first.type != "cuda" or (first.index or 0) + count > torch.cuda.device_count():
        raise InputError(f"n_devices={count} needs that many GPUs from {first} on; there are too few.")
    return [torch.device("cuda", (first.index or 0) + i) for i in range(count)]


def _as_hooked_transformer(
    hf: Any, devices: list[torch.device], reference: Reference
) -> tuple[Model | None, str | None]:
    """The converted model or, if the conversion fails or does not match the reference, the cause."""
    try:
        model = convert(hf)
        reference.check_logits(model)
    except Exception as error:  # an architecture that TransformerLens lacks fails in many ways
        return None, first_line(error)
    _place(model, devices)
    return model, None


def _warn_of_bridge(bridge: TransformerBridge, name: str, unconverted: str | None) -> None:
    """Try a Bridge on the fast path. Warn if it fails, or if it is a Bridge because it could not be converted."""
    with options.overridden(fast=True):
        slow = why_plain(bridge)
    if unconverted or slow:
        cause = f"{name} cannot be converted faithfully ({unconverted})." if unconverted else f"{name} has loaded."
        path = f", on the slower plain path: {slow.rstrip('.')}" if slow else ""
        warn(f"{cause} It runs as a TransformerBridge, which matches Hugging Face{path}.")


def _as_bridge(name: str, hf: Any, devices: list[torch.device], reference: Reference) -> TransformerBridge:
    if len(devices) > 1:
        raise ModelError(f"{name} runs only as a TransformerBridge. To spread it, boot one yourself and pass it.")
    try:
        bridge = _wrapped(hf.to(devices[0]), name)
        reference.check_logits(bridge)
    except Exception as error:
        cause = first_line(error).partition(" Available")[0]
        raise ModelError(f"TransformerLens cannot run {name}, a {type(hf).__name__}, faithfully: {cause}") from error
    return bridge


def _wrapped(hf: Any, name: str) -> TransformerBridge:
    """Wrap a model in a Bridge. `boot_transformers` would run `pip install torchvision` for one with a vision tower."""
    unembedding = hf.get_output_embeddings()
    if unembedding is not None and unembedding.weight is hf.get_input_embeddings().weight:
        unembedding.weight = torch.nn.Parameter(unembedding.weight.detach().clone())
        hf.config.tie_word_embeddings = False
    config = copy.deepcopy(hf.config)
    bridge = build_bridge_from_module(hf, type(hf).__name__, hf_config=config, model_name=name)
    bridge.cfg.d_mlp = getattr(config, "ffn_dim", bridge.cfg.d_mlp)  # a Bridge does not read OPT's name for the width
    bridge._stack_block_params = partial(_stacked_weights, bridge)  # type: ignore[method-assign]
    for block in bridge.blocks:
        cache_naming_hooks(block)
    return bridge.eval()


def _stacked_weights(bridge: TransformerBridge, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Make `bridge.W_K` and the like read-only, since they are stacked copies of the blocks' weights."""
    return ReadOnlyCopy.of(partial(TransformerBridge._stack_block_params, bridge, *args, **kwargs))


def _give_tokenizer(model: Model, origin: Origin) -> None:
    """Give the model the checkpoint's tokenizer. `set_tokenizer` would rebuild it to add BOS."""
    tokenizer = origin.tokenizer
    allow_padding(tokenizer)
    if tokenizer.bos_token is None and "bos_token" not in str(tokenizer.chat_template):  # else a chat would get EOS
        tokenizer.bos_token = tokenizer.eos_token
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos = bool(origin.leading_tokens)


def _place(model: HookedTransformer, devices: list[torch.device]) -> None:
    """Move each block to the device where `forward` sends its input. TransformerLens's mover goes by free memory."""
    cfg = model.cfg
    cfg.device, cfg.n_devices = str(devices[0]), len(devices)
    for i, block in enumerate(model.blocks):
        block.to(get_device_for_block_index(i, cfg))
    for name, module in model.named_children():
        if name != "blocks":
            module.to(get_device_for_block_index(cfg.n_layers - 1 if name in ("ln_final", "unembed") else 0, cfg))


def _check_fits(checkpoint: Checkpoint, dtype: torch.dtype, devices: list[torch.device]) -> None:
    needed = _bytes_needed(checkpoint.skeleton, dtype, devices[0])
    room = {"main memory": psutil.virtual_memory().available}
    if devices[0].type == "cuda":
        room["GPU memory"] = sum(torch.cuda.mem_get_info(device)[0] for device in devices)
    for where, free in room.items():
        if needed > free:
            raise ModelError(
                f"{checkpoint.name} needs {needed / 1e9:.1f} GB as {dtype}, and {free / 1e9:.1f} GB of {where} "
                "is free. Use dtype bfloat16, more devices or a smaller model."
            )


def _bytes_needed(skeleton: Any, dtype: torch.dtype, device: torch.device) -> int:
    """The size of the loaded model. Without a converter of ours it may become either kind, so both kinds' extras count.

    A tied weight counts each time, since loading unties it. TransformerLens adds a zero bias wherever there is none.
    """
    has_converter = HAS_HOOKED_TRANSFORMER and converter_for(skeleton.config) is not None
    weights = skeleton.named_parameters(remove_duplicate=False)
    numbers = sum(weight.numel() * (2 if _FUSED.search(key) and not has_converter else 1) for key, weight in weights)
    linear = (part for part in skeleton.modules() if isinstance(part, torch.nn.Linear))
    numbers += sum(part.out_features for part in linear if part.bias is None)
    size = numbers * dtype.itemsize + sum(buffer.nbytes for buffer in skeleton.buffers())
    if HAS_HOOKED_TRANSFORMER:
        size += rotary_bytes(skeleton.config.get_text_config(), shared=has_converter and device.type == "cpu")
    return size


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
    """Free a copied tensor's pages. The file stays mapped until the last copy, which would look like two models."""
    start = mapped.data_ptr() + -mapped.data_ptr() % mmap.PAGESIZE
    length = (mapped.data_ptr() + mapped.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and mapped.is_contiguous() and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
