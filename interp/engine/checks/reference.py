"""Checking a model against a reference: what Hugging Face, or the same model in float32, computes on a short prompt."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import Module, ModuleList

from interp.core.errors import ModelError, first_line
from interp.engine import options
from interp.models.model import Model, device_of
from interp.models.precision import HALF, in_float32, is_half

PROMPT = "Calculate: 278+145 = 423, and 96+7 = 103."

MOST_DRIFT = 0.05
"""Half precision is refused if it moves the states of some layer by more than this share of their length."""

_accepted_dtypes: WeakKeyDictionary[Module, set[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Reference:
    """A model's logits and its blocks' outputs on some tokens, in float32 at least, whatever the weights' dtype."""

    tokens: Int[Tensor, "batch pos"]
    logits: Float[Tensor, "batch pos d_vocab"]
    states: Tensor

    @classmethod
    def of_hugging_face(cls, hf: Any, tokenizer: Any, name: str) -> "Reference":
        config = hf.config.get_text_config()
        n_ctx = getattr(config, "max_position_embeddings", None)
        tokens = torch.tensor([_prompt_tokens(tokenizer, config.vocab_size)[:n_ctx]])
        stacks = (part for part in hf.get_decoder().modules() if isinstance(part, ModuleList))
        try:
            with torch.no_grad(), in_float32(hf), _outputs_of(next(stacks, ())) as states:
                logits = hf(tokens, use_cache=False).logits
        except Exception as error:  # somebody else's model can fail in any way
            raise ModelError(f"Hugging Face cannot run {name}, a {type(hf).__name__}: {first_line(error)}") from error
        if not logits.isfinite().all():
            raise ModelError(f"{name} gives NaN or infinite logits as {hf.dtype}. Try float32, or check its weights.")
        return cls(tokens, logits, torch.stack(states) if states else torch.empty(0))

    @classmethod
    def of_model(cls, model: Model, tokens: Int[Tensor, "batch pos"] | None = None) -> "Reference":
        if tokens is None:
            tokens = torch.tensor([_prompt_tokens(model.tokenizer, model.cfg.d_vocab)[: model.cfg.n_ctx]])
        with torch.autocast(device_of(model).type, enabled=False), in_float32(model):
            return cls(tokens, *_run(model, tokens))

    def check_logits(self, model: Model) -> None:
        with torch.no_grad(), in_float32(model):
            logits = model(self.tokens.to(device_of(model)))
        if error := self.mismatch(model, logits):
            raise ModelError(f"its log-probabilities are {error:.1%} away from Hugging Face's")

    def mismatch(self, model: Model, logits: Tensor) -> float | None:
        """The error in the log-probabilities, or None if rounding explains it.

        The error is relative to their spread, so that a model with near-uniform predictions is tested too.
        """
        ours, theirs = (one.float().cpu().log_softmax(-1) for one in (logits, self.logits))
        error = float((ours - theirs).norm() / (theirs - theirs.mean(-1, keepdim=True)).norm().clamp(min=1e-6))
        return None if error <= _tolerance(model) else error

    def check_drift(self, model: Model) -> None:
        """Refuse a half-precision model whose states are too far from the reference."""
        name, dtype = model.cfg.model_name, _precision(model)
        logits, states = _run(model, self.tokens)
        if not logits.isfinite().all():
            raise ModelError(f"{name} gives NaN or infinite logits as {dtype}. Try float32, or check its weights.")
        if states.shape == self.states.shape:
            by_layer = _drift(states, self.states)
            moved, what = float(by_layer.max()), f"the states of {name} at layer {int(by_layer.argmax()) + 1}"
        else:  # Hugging Face's blocks could not be told from its other parts
            ours, theirs = (one.float().cpu() - one.float().cpu().mean(-1, True) for one in (logits, self.logits))
            moved, what = float(_drift(ours, theirs).max()), f"the logits of {name}"
        if moved > MOST_DRIFT:
            finer = ", or float16, which is finer in the same memory" if dtype == "bfloat16" else ""
            raise ModelError(
                f"as {dtype}, {what} are {moved:.0%} away from float32's on a short prompt, and the limit is "
                f"{MOST_DRIFT:.0%}. Use float32{finer}."
            )
        _accepted_dtypes.setdefault(model, set()).add(dtype)


def check_new_precision(model: Model) -> None:
    """Check the drift of a half precision that `load_model` has not seen, as after `.to(dtype)` or under autocast."""
    device = device_of(model).type
    if (is_half(model) or torch.is_autocast_enabled(device)) and _precision(model) not in _accepted_dtypes.get(
        model, ()
    ):
        Reference.of_model(model).check_drift(model)


def _precision(model: Model) -> str:
    device = device_of(model).type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else next(model.parameters()).dtype
    return str(dtype).removeprefix("torch.")


def _run(model: Model, tokens: Tensor) -> tuple[Tensor, Tensor]:
    with options.isolated(model), _outputs_of(model.blocks) as states:
        return model(tokens.to(device_of(model))), torch.stack(states)


def _drift(states: Float[Tensor, "layer token d"], reference: Float[Tensor, "layer token d"]) -> Float[Tensor, "layer"]:
    """Each state's distance from its reference, as a share of the reference's length, averaged over the tokens."""
    return ((states - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12)).mean(-1)


def _tolerance(model: Model) -> float:
    """The mismatch to allow. A half-precision conversion rounds Gemma's norms and TransformerLens's rotary angles."""
    if not is_half(model):
        return 1e-3
    rounded_angles = any("rotary_cos" in name and table.dtype in HALF for name, table in model.named_buffers())
    return 0.1 if rounded_angles or "Gemma" in str(model.cfg.original_architecture) else 0.03


def _prompt_tokens(tokenizer: Any, d_vocab: int) -> list[int]:
    """The tokens of `PROMPT`, or arbitrary tokens for a toy model that cannot encode it."""
    try:
        tokens = tokenizer.encode(PROMPT)
    except Exception:  # the tokenizers library raises nothing narrower
        tokens = []
    return tokens if len(set(tokens)) > 4 and max(tokens) < d_vocab else [7 * i % d_vocab for i in range(24)]


@contextmanager
def _outputs_of(blocks: Iterable[Module]) -> Iterator[list[Tensor]]:
    """Collect each block's output, shaped (token, d_model), in the list that this yields."""
    states: list[Tensor] = []

    def keep(block: Module, inputs: Any, output: Any) -> None:
        stream = output if isinstance(output, Tensor) else output[0]
        states.append(stream.flatten(0, -2).to("cpu", torch.float32, copy=True))

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(keep))
        yield states
