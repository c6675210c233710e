"""Hashes that tell whether a model is the same as before: its weights, settings, code and tokenizer."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from interp.core.code_hash import THIS_PROCESS, code_hash
from interp.models.dictionary import dictionaries_on
from interp.models.hooks import parts_of
from interp.models.model import HookedTransformer, Model, device_of, origin_of, tokenizer_of, versions
from interp.models.wiring import bridge_code

_FOLD_BLOCK = 2**22
_INCIDENTAL = "model_name", "tokenizer_name", "device", "n_devices", "name", "training"
"""The attributes that do not affect what a model computes."""
_TOKENIZER_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "padding_side",
    "special_tokens_map",
    "split_special_tokens",
)

_Hash = TypeVar("_Hash")
_known: ContextVar[tuple[Model, dict[object, Any]] | None] = ContextVar("known hashes", default=None)


@contextmanager
def unchanging(model: Model) -> Iterator[None]:
    """Hash the model only once in this block. It is for our own code, which is known to leave the model as it is."""
    token = _known.set((model, {}))
    try:
        yield
    finally:
        _known.reset(token)


def _once_while_unchanging(hash_of: Callable[[Model], _Hash]) -> Callable[[Model], _Hash]:
    @functools.wraps(hash_of)
    def remembered(model: Model) -> _Hash:
        known = _known.get()
        if known is None or known[0] is not model:
            return hash_of(model)
        if hash_of not in known[1]:
            known[1][hash_of] = hash_of(model)
        return known[1][hash_of]

    return remembered


def describe(model: Model) -> dict[str, Any]:
    """The provenance of a model, as a result records it."""
    origin = origin_of(model)
    return {
        "model": origin.name,
        "revision": origin.revision,
        "weights": weights_hash(model, sampled=True),
        "class": type(model).__name__,
        "n_layers": model.cfg.n_layers,
        "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
        "device": "+".join(sorted({str(p.device) for p in model.parameters()})),
        "versions": dict(versions()),
    }


def describe_dictionaries(model: Model) -> dict[str, Any]:
    """The provenance of any attached dictionaries, with a hash of a few values of each one's weights."""
    found = []
    for one in dictionaries_on(model).values():
        held = (
            one.sae.parameters() if isinstance(one.sae, torch.nn.Module) else getattr(one.sae, "__dict__", {}).values()
        )
        weights = [value for value in held if isinstance(value, Tensor)]
        sample = [weight.detach().flatten()[:: max(1, weight.numel() // 64)].tolist() for weight in weights]
        own = {"class": type(one.sae).__name__, "site": one.site, "layer": one.layer, "latents": one.width}
        found.append(own | {"weights": xxhash.xxh3_128_hexdigest(repr(sample).encode()) if sample else None})
    return {"dictionaries": found} if found else {}


@_once_while_unchanging
def fingerprint(model: Model) -> str:
    """A hash of everything that decides a measurement on an unhooked model, apart from the measurement's arguments.

    A saved result, a part of an unfinished study and a cache entry are each reused only under the same fingerprint.
    """
    return xxhash.xxh3_128_hexdigest(repr((computation(model), tokenizer_hash(model), code_hash())).encode())


def identity(model: Model) -> str:
    """A hash that tells models apart, on any device: their weights, config, vocabulary and chat template."""
    tokenizer = tokenizer_of(model)
    words = () if tokenizer is None else (sorted(tokenizer.get_vocab().items()), tokenizer.chat_template)
    adds_bos = bool(origin_of(model).leading_tokens)
    return xxhash.xxh3_128_hexdigest(repr(((weights_hash(model), *words), adds_bos)).encode())


@_once_while_unchanging
def computation(model: Model) -> tuple[object, ...]:
    """Everything that decides the numbers that an unhooked model computes from given tokens."""
    parts = weights_hash(model, on_device=True), code_names(model), bridge_code(parts_of(model)), part_settings(model)
    return versions(), parts, *arithmetic(model)


def arithmetic(model: Model) -> tuple[object, ...]:
    """The kind of device, and the precision of its matrix products as things stand."""
    precision = torch.backends.cuda.matmul.fp32_precision if hasattr(torch.backends, "fp32_precision") else None
    device = device_of(model).type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return device, precision or torch.get_float32_matmul_precision(), autocast


def weights_hash(model: Model, *, sampled: bool = False, on_device: bool = False) -> str:
    """A hash of the weights and of the settings that affect the forward pass.

    It is computed afresh each time, since an edit through `.data` leaves no trace. The `sampled` hash reads a few
    values of each tensor: enough to tell checkpoints apart, but not to key a cache. `on_device` gives a different
    hash, which needs no copy of the weights from a GPU.
    """
    digest = xxhash.xxh3_128()
    settings = {k: v for k, v in vars(model.cfg).items() if k not in _INCIDENTAL}
    digest.update(repr(sorted(settings.items())).encode())
    if isinstance(model, HookedTransformer):  # some settings are copied into the modules, such as attn_scale
        for part in model.blocks.modules():
            digest.update(repr([v for k, v in vars(part).items() if isinstance(v, float) or k == "attn_type"]).encode())
    repeated = set() if sampled or on_device else _repeated_rotary_tables(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in repeated or (sampled and "rotary" in name):  # so that the hash is the same on every device
            continue
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)  # memory order needs no copy
        flat = tensor.detach().permute(order).reshape(-1)
        flat = flat[:: max(1, len(flat) // 64)] if sampled else flat
        digest.update(f"{name} {tuple(tensor.shape)} {order} {tensor.dtype}".encode())
        if on_device and flat.is_cuda:
            flat = block_checksums(flat)
        if len(flat):
            digest.update(flat.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _repeated_rotary_tables(model: Model) -> set[str]:
    """The names of those that equal the block's before. Blocks share one table on the CPU, and hold copies on a GPU."""
    repeated, latest = set(), dict[str, Tensor]()
    for name, table in model.named_buffers():
        if "rotary" in name:
            kind = name.rpartition(".")[2]
            if kind in latest and torch.equal(table, latest[kind].to(table.device)):
                repeated.add(name)
            latest[kind] = table
    return repeated


def block_checksums(values: Tensor) -> Tensor:
    """A 64-bit checksum of each block of values, computed on their device. It misses about one change in 2**32."""
    data = values.contiguous().view(torch.uint8)
    data, whole = data.clone() if data.storage_offset() % 4 else data, len(data) // 4 * 4
    blocks = *data[:whole].view(torch.int32).split(_FOLD_BLOCK), *data[whole:].split(_FOLD_BLOCK)
    return torch.stack([(block * _multipliers(values.device)[: len(block)]).sum() for block in blocks])


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(2**63, size=_FOLD_BLOCK) | 1).to(device)


def tokenizer_hash(model: Model) -> str:
    """A hash of how text is split and decoded, of the chat template, and of the tokens that begin and end a text."""
    if (tokenizer := tokenizer_of(model)) is None:
        return ""
    try:
        # This is tokenizer.json, less the padding and truncation at its top, which every call sets anew.
        rules = tokenizer.backend_tokenizer.to_str().partition('"added_tokens"')[2]
    except Exception:  # the library raises a bare Exception for a tokenizer with parts written in Python
        rules = repr((THIS_PROCESS, id(tokenizer), len(tokenizer)))
    origin = origin_of(model)
    settings = [getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS]
    marks = origin.leading_tokens, sorted(origin.stop_tokens)
    return xxhash.xxh3_128_hexdigest((rules + repr((settings, marks))).encode())


def code_names(model: Model) -> list[str]:
    """The names of each module's class and of the functions that it holds, such as its activation function."""
    functions = FunctionType | BuiltinFunctionType
    return [
        code.__qualname__
        for part in model.modules()
        for code in (type(part), *(value for value in vars(part).values() if isinstance(value, functions)))
    ]


def part_settings(model: Model) -> list[object]:
    """The settings that each module holds, such as a norm's `eps`, and those in the configs of a Bridge's parts."""
    parts = parts_of(model)
    configs = {id(config): config for part in parts if (config := vars(part).get("config")) is not None}
    found: list[object] = [
        (name, _comparable(value))
        for holder in (*parts, *configs.values())
        for name, value in getattr(holder, "__dict__", {}).items()
        if not name.startswith("_") and "cache" not in name and name not in _INCIDENTAL and _is_setting(value)
    ]
    if (wrapped := vars(model).get("original_model")) is not None:
        found.append(wrapped.config.to_json_string(use_diff=False))
    return found


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(one, int | float | str) for one in value)
    if isinstance(value, Tensor):  # a Bridge's aliases of its weights are hashed as weights
        return not isinstance(value, torch.nn.Parameter) and not isinstance(value._base, torch.nn.Parameter)
    return isinstance(value, int | float | str | np.number | functools.partial)


def _comparable(value: Any) -> object:
    if isinstance(value, functools.partial):
        arguments = [(name, _comparable(one)) for name, one in (*enumerate(value.args), *value.keywords.items())]
        return getattr(value.func, "__qualname__", None), arguments
    if isinstance(value, Tensor):
        return xxhash.xxh3_128_hexdigest(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return value.item() if isinstance(value, np.number) else value
