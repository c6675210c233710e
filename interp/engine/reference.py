"""What Hugging Face computes on a short prompt, which a loaded model is held to."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import Module, ModuleList

from interp.engine.hooks import evaluating
from interp.engine.model import Model, device_of
from interp.engine.precision import drift, in_float32, is_half
from interp.errors import ModelError, first_line, warn

PROMPT = "Calculate: 278+145 = 423, and 96+7 = 103."

MOST_DRIFT = 0.05
"""Half precision gets a warning if it moves the states of some layer by more than this share of their length."""


@dataclass(frozen=True)
class Reference:
    """It is computed in float32 at least, whatever the weights' dtype."""

    tokens: Int[Tensor, "1 pos"]
    logits: Float[Tensor, "1 pos d_vocab"]
    states: Tensor
    """Each block's output."""

    @classmethod
    def of(cls, hf: Any, tokenizer: Any, name: str) -> "Reference":
        config = hf.config.get_text_config()
        tokens = torch.tensor(
            [_prompt(tokenizer, config.vocab_size)[: getattr(config, "max_position_embeddings", None)]]
        )
        stacks = (part for part in hf.get_decoder().modules() if isinstance(part, ModuleList))
        try:
            with torch.no_grad(), in_float32(hf), _outputs_of(next(stacks, ())) as states:
                logits = hf(tokens, use_cache=False).logits
        except Exception as error:  # somebody else's model can fail in any way
            raise ModelError(f"Hugging Face cannot run {name}, a {type(hf).__name__}: {first_line(error)}") from error
        if not logits.isfinite().all():
            raise ModelError(f"{name} gives NaN or infinite logits as {hf.dtype}. Try float32, or check its weights.")
        return cls(tokens, logits, torch.stack(states) if states else torch.empty(0))

    def check_logits(self, model: Model) -> None:
        """Compare log-probabilities, relative to their spread so that a near-uniform model is tested too."""
        with torch.no_grad(), in_float32(model):
            logits = model(self.tokens.to(device_of(model)))
        ours, theirs = (one.float().cpu().log_softmax(-1) for one in (logits, self.logits))
        error = float((ours - theirs).norm() / (theirs - theirs.mean(-1, keepdim=True)).norm().clamp(min=1e-6))
        # In half precision a conversion rounds what it derives, such as Gemma's scaled embedding.
        if not error <= (0.03 if is_half(model) else 1e-3):
            raise ModelError(f"its log-probabilities are {error:.1%} away from Hugging Face's")

    def check_drift(self, model: Model, name: str) -> None:
        dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
        with evaluating(model), _outputs_of(model.blocks) as states:
            logits = model(self.tokens.to(device_of(model)))
        if not logits.isfinite().all():
            raise ModelError(f"{name} gives NaN or infinite logits as {dtype}. Try float32, or check its weights.")
        if torch.stack(states).shape != self.states.shape:
            warn(f"cannot measure how far {dtype} moves the states of {name}. Compare them with float32's.")
        elif (by_layer := drift(torch.stack(states), self.states)).max() > MOST_DRIFT:
            warn(
                f"as {dtype}, the states of {name} are {by_layer.max():.0%} away from float32's at layer "
                f"{int(by_layer.argmax()) + 1}, on a short prompt. Confirm what you find in float32."
            )


def _prompt(tokenizer: Any, d_vocab: int) -> list[int]:
    """A toy vocabulary may not spell the prompt, and then any tokens will do."""
    try:
        tokens = tokenizer.encode(PROMPT)
    except Exception:  # the tokenizers library raises nothing narrower
        tokens = []
    return tokens if len(set(tokens)) > 4 and max(tokens) < d_vocab else [7 * i % d_vocab for i in range(24)]


@contextmanager
def _outputs_of(blocks: Iterable[Module]) -> Iterator[list[Tensor]]:
    """A list that fills with each block's output, shaped (token, d_model)."""
    states: list[Tensor] = []

    def keep(block: Module, inputs: Any, output: Any) -> None:
        stream = output if isinstance(output, Tensor) else output[0]
        states.append(stream.flatten(0, -2).to("cpu", torch.float32, copy=True))

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(keep))
        yield states
