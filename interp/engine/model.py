"""What a model is, where it came from, and the record of that which results carry."""

import functools
from dataclasses import dataclass
from importlib import metadata
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from transformer_lens import HookedTransformer
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

from interp.errors import InputError, ModelError, warn

Model = HookedTransformer | TransformerBridge


@dataclass(frozen=True)
class Origin:
    name: str
    revision: str | None
    adds_bos: bool
    """What the checkpoint's own tokenizer does."""


origins: WeakKeyDictionary[torch.nn.Module, Origin] = WeakKeyDictionary()


def check_model(model: object) -> Model:
    if not isinstance(model, HookedTransformer | TransformerBridge):
        raise InputError(f"expected a model from interp.load_model or TransformerLens, not {type(model).__name__}.")
    if getattr(model.cfg, "attention_dir", "causal") != "causal":
        raise ModelError("this model attends in both directions. Only causal language models can be studied.")
    return model


def tokenizer_of(model: Model) -> Any:
    """None if the model has none."""
    return check_model(model).tokenizer


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("1")[0] == tokenizer.bos_token_id


def origin_of(model: Model) -> Origin:
    """As `load_model` recorded it. A model that the user made is looked into once, on first sight."""
    tokenizer = tokenizer_of(model)
    if tokenizer is None and model not in origins:  # not remembered, since it may yet be given one
        return Origin(model.cfg.model_name, None, adds_bos=False)
    if model not in origins:
        origins[model] = Origin(model.cfg.model_name, None, adds_bos(tokenizer) and _added_at_first(tokenizer))
        folded = str(getattr(model.cfg, "normalization_type", "")).endswith("Pre")
        embedding = model.W_E[:64].detach().float()
        if folded or embedding.mean(-1).abs().max() < 1e-6 * embedding.abs().max():
            warn(
                "this model's weights are processed (folded or centred), so distances between its states "
                "differ from the checkpoint's. interp.load_model leaves them unprocessed."
            )
    return origins[model]


def _added_at_first(tokenizer: Any) -> bool:
    """TransformerLens rebuilds a tokenizer to add BOS, so ask the files that it was built from."""
    if not tokenizer.name_or_path:
        return True
    try:
        source = tokenizer.name_or_path
        return adds_bos(AutoTokenizer.from_pretrained(source, local_files_only=True, trust_remote_code=False))
    except (OSError, ValueError):
        warn("cannot tell whether this checkpoint's own tokenizer adds BOS, so it is added. Pass bos= to choose.")
        return True


def device_of(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device


def weights_hash(model: Model, *, sampled: bool = False) -> str:
    """A hash of the weights and of the settings that bear on the forward pass.

    It is never remembered, since an edit through `.data` leaves no trace to watch for. The `sampled`
    hash reads a few values of each tensor: enough to tell checkpoints apart, not to key a cache.
    """
    digest = xxhash.xxh3_128()
    incidental = ("model_name", "tokenizer_name", "device", "n_devices")
    settings = {k: v for k, v in vars(model.cfg).items() if k not in incidental}
    digest.update(repr(sorted(settings.items())).encode())
    if isinstance(model, HookedTransformer):  # some settings are copied into the modules, such as attn_scale
        for part in model.blocks.modules():
            digest.update(repr([v for k, v in vars(part).items() if isinstance(v, float) or k == "attn_type"]).encode())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if sampled and "rotary" in name:  # shared between blocks on the CPU, and copied on a GPU
            continue
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)  # memory order needs no copy
        flat = tensor.detach().permute(order).reshape(-1)
        flat = flat[:: max(1, len(flat) // 64)] if sampled else flat
        digest.update(f"{name} {tuple(tensor.shape)} {order} {tensor.dtype}".encode())
        if len(flat):
            digest.update(flat.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def identity(model: Model) -> str:
    """A hash of all about a model that decides a result: weights, settings and tokenizer."""
    tokenizer = tokenizer_of(model)
    words = () if tokenizer is None else (sorted(tokenizer.get_vocab().items()), tokenizer.chat_template)
    parts = weights_hash(model), *words
    return xxhash.xxh3_128_hexdigest(repr((parts, origin_of(model).adds_bos)).encode())


@functools.cache
def versions() -> dict[str, str]:
    packages = "interp", "torch", "transformer-lens", "transformers", "numpy", "scikit-learn", "pandas"
    return {package: metadata.version(package) for package in packages}


def describe(model: Model) -> dict[str, Any]:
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
