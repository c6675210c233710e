"""`load_model`: a checkpoint as a `HookedTransformer` or a Bridge, checked against Hugging Face."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities.multi_gpu import get_device_for_block_index

from interp.core.arguments import checked
from interp.core.errors import InputError, ModelError, check_choice, check_count, first_line, warn
from interp.core.names import DEFAULT_MODEL, DType
from interp.core.storage import PathLike
from interp.engine.checks.reference import Reference
from interp.loading.bridging import wrap
from interp.loading.checkpoints import Checkpoint
from interp.loading.stored_weights import bytes_held, detach_from_files
from interp.models.hooked_transformer import HAS_HOOKED_TRANSFORMER, HookedTransformer
from interp.models.model import Model, Origin, origins
from interp.models.precision import HALF
from interp.models.special_tokens import allow_padding, leading_tokens, stop_tokens

if HAS_HOOKED_TRANSFORMER:
    from interp.loading.conversion import CONVERTERS, convert, rotary_bytes

_loading = threading.RLock()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Out of the caller's modes, and one load at a time, since Hugging Face patches torch while it loads.

    Weights made under `inference_mode` could be neither edited nor differentiated through.
    """
    with (
        _loading,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@checked
@_undisturbed()
def load_model(
    name: PathLike = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: DType | torch.dtype = "float32",
    revision: str | None = None,
    n_devices: int = 1,
    trust_remote_code: bool = False,
) -> Model:
    """Load a hub name or a folder, with unprocessed weights and the checkpoint's own tokenizer.

    A model whose conversion does not reproduce Hugging Face's log-probabilities comes back as a
    `TransformerBridge`, with a warning. Under TransformerLens 4 every model is a Bridge. Half precision is refused
    if it moves the states of some layer by more than 5%.

    Args:
        name: A hub name, or a folder that `save_pretrained` wrote.
        device: Where to run it. The default is CUDA when there is one, otherwise the CPU.
        dtype: The precision of its weights and states.
        revision: A branch, tag or commit on the hub.
        n_devices: Spread the blocks over this many GPUs.
        trust_remote_code: Let the checkpoint run its own code.
    """
    name = os.path.expanduser(name)  # noqa: PTH111 (a hub name is not a path)
    precision, devices = check_loading(device=device, dtype=dtype, n_devices=n_devices)
    checkpoint = Checkpoint(name, revision, trust_remote_code)
    checkpoint.check_fits(_memory_needed(checkpoint.skeleton, precision, devices), precision, devices)
    tokenizer = checkpoint.tokenizer()

    # Half precision is judged against the weights as they are stored. Those are mapped, so they take no memory.
    hf = checkpoint.model("auto" if precision in HALF else precision)
    reference = stored = Reference.of(hf, tokenizer, name)
    if hf.dtype != precision:
        del hf
        gc.collect()
        hf = checkpoint.model(precision)
        reference = Reference.of(hf, tokenizer, name)
    if devices[0].type == "cpu":  # any other device gets copies
        detach_from_files(hf)
    stops = stop_tokens(tokenizer, getattr(hf, "generation_config", None))
    origin = Origin(name, checkpoint.commit, tokenizer, leading_tokens(tokenizer), stops)

    make = _converted if HAS_HOOKED_TRANSFORMER else _bridge
    model = make(name, hf, devices, reference)
    _give_tokenizer(model, origin)
    model.cfg.model_name = name
    origins[model] = origin
    if precision in HALF:
        stored.check_drift(model)
    return model


def check_loading(
    *, device: str | torch.device | None = None, dtype: str | torch.dtype = "float32", n_devices: int = 1, **rest: Any
) -> tuple[torch.dtype, list[torch.device]]:
    """Check the arguments of `load_model` that can be checked without a model."""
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


def _memory_needed(skeleton: Any, dtype: torch.dtype, devices: list[torch.device]) -> int:
    """In bytes. An architecture that has no converter of ours may become either kind of model, so both count."""
    if not HAS_HOOKED_TRANSFORMER:
        return bytes_held(skeleton, dtype, splits_fused=True)
    is_ours = skeleton.config.model_type in CONVERTERS
    tables = rotary_bytes(skeleton.config.get_text_config(), shared=is_ours and devices[0].type == "cpu")
    return bytes_held(skeleton, dtype, splits_fused=not is_ours) + tables


def _converted(name: str, hf: Any, devices: list[torch.device], reference: Reference) -> Model:
    try:
        model = convert(hf)
        reference.check_logits(model)
    except Exception as error:  # an architecture that TransformerLens lacks fails in many ways
        bridge = _bridge(name, hf, devices, reference)
        warn(
            f"{name} cannot be converted faithfully ({first_line(error)}). "
            "It runs as a TransformerBridge, which matches Hugging Face, on the slower plain path."
        )
        return bridge
    _place(model, devices)
    return model


def _bridge(name: str, hf: Any, devices: list[torch.device], reference: Reference) -> TransformerBridge:
    if len(devices) > 1:
        raise ModelError(f"{name} runs only as a TransformerBridge. To spread it, boot one yourself and pass it.")
    try:
        bridge = wrap(hf.to(devices[0]), name)
        reference.check_logits(bridge)
    except Exception as error:
        cause = first_line(error).partition(" Available")[0]
        raise ModelError(f"TransformerLens cannot run {name}, a {type(hf).__name__}, faithfully: {cause}") from error
    return bridge


def _give_tokenizer(model: Model, origin: Origin) -> None:
    """`set_tokenizer` would rebuild it to add BOS. This way `model.to_tokens` agrees with the checkpoint."""
    tokenizer = origin.tokenizer
    allow_padding(tokenizer)
    if tokenizer.bos_token is None and "bos_token" not in str(tokenizer.chat_template):  # a chat would start with it
        tokenizer.bos_token = tokenizer.eos_token
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos = bool(origin.leading_tokens)


def _place(model: HookedTransformer, devices: list[torch.device]) -> None:
    """Put each block where `forward` sends its input. TransformerLens's own mover goes by free memory."""
    cfg = model.cfg
    cfg.device, cfg.n_devices = str(devices[0]), len(devices)
    for i, block in enumerate(model.blocks):
        block.to(get_device_for_block_index(i, cfg))
    for name, module in model.named_children():
        if name != "blocks":
            module.to(get_device_for_block_index(cfg.n_layers - 1 if name in ("ln_final", "unembed") else 0, cfg))
