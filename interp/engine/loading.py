"""`load_model`: a checkpoint as a `HookedTransformer`, checked against Hugging Face."""

import os
from typing import Any

import torch
from torch import Tensor
from transformer_lens import HookedTransformer
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities.multi_gpu import get_device_for_block_index

from interp.engine.checkpoints import Checkpoint
from interp.engine.conversion import check_faithful, convert
from interp.engine.model import Model, Origin, adds_bos, origins
from interp.errors import InputError, ModelError, check_choice, check_count, first_line, warn
from interp.names import DEFAULT_MODEL, DType
from interp.storage import PathLike

_CHECK_PROMPT = "Calculate: 278+145 = 423, and 96+7 = 103."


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
    `TransformerBridge`, with a warning.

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
    checkpoint.check_fits(precision, devices)
    tokenizer, hf = checkpoint.tokenizer(), checkpoint.model(precision)
    origin = Origin(name, checkpoint.commit, adds_bos(tokenizer))
    tokens = torch.tensor([tokenizer.encode(_CHECK_PROMPT)[: getattr(hf.config, "max_position_embeddings", None)]])
    with torch.no_grad():
        expected = hf(tokens).logits
    if not expected.isfinite().all():
        raise ModelError(f"{name} gives NaN or infinite logits as {precision}. Try float32, or check its weights.")

    model: Model
    try:
        model = convert(hf)
        check_faithful(model, tokens, expected)
    except Exception as error:  # an architecture that TransformerLens lacks fails in many ways
        model = _bridge(name, hf, tokenizer, devices, tokens, expected)
        warn(
            f"{name} cannot be converted faithfully ({first_line(error)}). "
            "It runs as a TransformerBridge, on the slower plain path."
        )
    else:
        _give_tokenizer(model, tokenizer, origin.adds_bos)
        _place(model, devices)
    model.cfg.model_name = name
    origins[model] = origin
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


def _bridge(
    name: str, hf: Any, tokenizer: Any, devices: list[torch.device], tokens: Tensor, expected: Tensor
) -> TransformerBridge:
    if len(devices) > 1:
        raise ModelError(f"{name} runs only as a TransformerBridge. To spread it, boot one yourself and pass it.")
    try:
        bridge = TransformerBridge.boot_transformers(
            name, hf_model=hf.to(devices[0]), tokenizer=tokenizer, device=devices[0], dtype=hf.dtype
        )
        check_faithful(bridge.eval(), tokens.to(devices[0]), expected)
    except Exception as error:
        raise ModelError(f"TransformerLens cannot run {name} faithfully: {first_line(error)}") from error
    return bridge


def _give_tokenizer(model: HookedTransformer, tokenizer: Any, bos: bool) -> None:
    """`set_tokenizer` would rebuild it to add BOS. This way `model.to_tokens` agrees with the checkpoint."""
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.bos_token = tokenizer.bos_token or tokenizer.eos_token
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos = bos


def _place(model: HookedTransformer, devices: list[torch.device]) -> None:
    """Put each block where `forward` sends its input. TransformerLens's own mover goes by free memory."""
    cfg = model.cfg
    cfg.device, cfg.n_devices = str(devices[0]), len(devices)
    for i, block in enumerate(model.blocks):
        block.to(get_device_for_block_index(i, cfg))
    for name, module in model.named_children():
        if name != "blocks":
            module.to(get_device_for_block_index(cfg.n_layers - 1 if name in ("ln_final", "unembed") else 0, cfg))
