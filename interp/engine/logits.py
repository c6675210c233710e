"""From the residual stream to logits, for the positions that are needed and a few rows at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Unpack

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.engine.hooks import Read, Variant, evaluating, is_hooked
from interp.engine.kernels import FastKernels, linear
from interp.engine.model import Model, device_of
from interp.engine.positions import At, Encoded, Format, Positions
from interp.engine.runner import Runner
from interp.engine.tokens import encode
from interp.tasks.prompts import AnyPrompt

Score = Callable[[Tensor, int], Tensor]
"""From one prompt's logits, shaped (layer, position, d_vocab), and its index, to what is kept of them."""

_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**26}


def logits(
    model: Model, prompts: Iterable[AnyPrompt], *, at: At = "last", **format: Unpack[Format]
) -> Float[Tensor, "prompt d_vocab"]:
    """The model's logits at one position of each prompt, in float32 on the CPU. They see any edits in force.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        at: The position. Of several tokens, the last is read. At a slot of the answer, the true tokens before
            it are fed in.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    readout = Readout(model, encoded, [prompt.positions(at)[-1:] for prompt in encoded])
    (rows,) = readout.scores(lambda own, _: own[0, 0].cpu())
    return torch.stack(rows)


def unembed(
    model: Model, stream: Float[Tensor, "batch pos d_model"], *, norm: bool = True
) -> Float[Tensor, "batch pos d_vocab"]:
    """The end of the model's forward pass: final norm, unembedding and soft cap.

    Without `norm` it is the addition paper's formula, the bare product with `W_U`.
    """
    dtype = next(model.unembed.parameters()).dtype
    stream = stream.to(device_of(model.unembed), dtype)
    if norm and hasattr(model, "ln_final"):
        stream = model.ln_final(stream)
    if norm and (dtype.itemsize >= 4 or is_hooked(model.unembed)):
        with FastKernels():
            logits = model.unembed(stream).float()
    else:  # in float32, since bfloat16 rounds a logit of 20 to the nearest eighth
        logits = torch.cat([linear(stream.float(), rows.float()) for rows in model.W_U.T.split(8192)], dim=-1)
        if not norm:
            return logits
        logits = logits + model.b_U.to(logits)
    cap = getattr(model.cfg, "output_logits_soft_cap", None)
    return cap * torch.tanh(logits / cap) if cap and cap > 0 else logits


class Readout:
    """The logits of some prompts at some positions: the model's own, or the lens's at earlier `layers`."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Encoded],
        positions: Positions,
        *,
        layers: tuple[int, ...] | None = None,
        norm: bool = True,
        reuse: bool = False,
    ) -> None:
        self.model, self.positions, self.norm = model, positions, norm
        # A hook on the last modules expects whole sequences, like any other.
        self.whole = any(is_hooked(getattr(model, name)) for name in ("ln_final", "unembed") if hasattr(model, name))
        if self.whole:
            ends = [max(p.n_prompt, max(at) + 1) if at else 0 for p, at in zip(prompts, positions, strict=True)]
            positions = [range(end) for end in ends]
        read = Read("resid_post", layers or (model.cfg.n_layers,), positions)
        self.runner = Runner(model, prompts, read, reuse=reuse)

    def scores(self, score: Score, variants: Sequence[Variant] = ((),), *, grad: bool = False) -> list[list[Tensor]]:
        """`score` for each variant and prompt. A prompt with no position gets an empty tensor."""
        found = [[torch.empty(0)] * len(self.positions) for _ in variants]
        waiting: list[tuple[int, int, Tensor]] = []
        rows, room = 0, _LOGITS_AT_ONCE["cuda" if device_of(self.model).type == "cuda" else "cpu"]

        def flush() -> None:
            with evaluating(self.model, grad):
                for (v, p, _), own in zip(waiting, self._logits(waiting), strict=True):
                    found[v][p] = score(own, p).clone()  # a view would keep all the logits alive
            waiting.clear()

        with torch.set_grad_enabled(grad):
            for v, p, stream in self.runner.run(variants, grad=grad):
                waiting.append((v, p, stream))
                rows += stream.shape[0] * stream.shape[1]
                if self.whole or rows * self.model.cfg.d_vocab >= room:
                    flush()
                    rows = 0
            if waiting:
                flush()
        return found

    def _logits(self, waiting: list[tuple[int, int, Tensor]]) -> list[Tensor]:
        if self.whole:
            ((_, prompt, stream),) = waiting
            return [unembed(self.model, stream, norm=self.norm)[:, list(self.positions[prompt])]]
        streams = [stream for _, _, stream in waiting]
        joined = rearrange(torch.cat(streams, dim=1), "layer token d_model -> token layer d_model")
        parts = unembed(self.model, joined, norm=self.norm).split([stream.shape[1] for stream in streams])
        return [rearrange(part, "token layer d_vocab -> layer token d_vocab") for part in parts]


def top_token(logits: Float[Tensor, "1 pos d_vocab"], prompt: int) -> Tensor:
    """A `Score`: the greedy choice at each position."""
    return logits[0].max(-1).indices
