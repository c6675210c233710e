"""From the residual stream to logits, for the positions that are needed and a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Unpack

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.engine.checks.site_checks import check_layers
from interp.engine.fast.kernels import fetched
from interp.engine.fast.tree import KeyValueCache
from interp.engine.runner import Runner
from interp.engine.unembedding import check_unembedding, last_modules, unembed
from interp.models.fingerprints import is_stock
from interp.models.hooks import Read, Variant, evaluating, is_hooked
from interp.models.model import Model, device_of
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import At, Encoded, Format, Positions

Score = Callable[[Tensor, int], Tensor]
"""From one prompt's logits, shaped (layer, position, d_vocab), and its index, to what is kept of them."""

_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**26}


@checked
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
    (rows,) = readout.scores(lambda own, _: own[0, 0], on_cpu=True)
    return torch.stack(rows)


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
        cache: KeyValueCache | None = None,
    ) -> None:
        self.model, self.positions, self.norm = model, positions, norm
        layers = check_layers(model, "resid_post", layers or model.cfg.n_layers)
        check_unembedding(model)
        # A hook on the last modules, or one of the user's own, expects whole sequences like any other.
        self.whole = any(is_hooked(part) or not is_stock(part) for part in last_modules(model).values())
        if self.whole:
            ends = [max(p.n_prompt, max(at) + 1) if at else 0 for p, at in zip(prompts, positions, strict=True)]
            positions = [range(end) for end in ends]
        read = Read("resid_post", layers, positions)
        self.runner = Runner(model, prompts, read, reuse=reuse, cache=cache)

    def scores(
        self, score: Score, variants: Sequence[Variant] = ((),), *, grad: bool = False, on_cpu: bool = False
    ) -> list[list[Tensor]]:
        """`score` for each variant and prompt. A prompt with no position gets an empty tensor."""
        found = [[torch.empty(0)] * len(self.positions) for _ in variants]
        for batch in self.batches(score, variants, grad=grad, on_cpu=on_cpu):
            for v, p, value in batch:
                found[v][p] = value
        return found

    def batches(
        self, score: Score, variants: Sequence[Variant] = ((),), *, grad: bool = False, on_cpu: bool = False
    ) -> Iterator[list[tuple[int, int, Tensor]]]:
        """The same scores as they are computed, each with its variant and prompt."""
        waiting: list[tuple[int, int, Tensor]] = []
        rows, room = 0, _LOGITS_AT_ONCE["cuda" if device_of(self.model).type == "cuda" else "cpu"]

        def scored() -> list[tuple[int, int, Tensor]]:
            with evaluating(self.model, grad):
                pairs = zip(waiting, self._logits(waiting), strict=True)
                values = [score(own, p).clone() for (_, p, _), own in pairs]  # a view would keep all the logits
            values = fetched(values) if on_cpu else values
            return [(v, p, value) for (v, p, _), value in zip(waiting, values, strict=True)]

        for v, p, stream in self.runner.run(variants, grad=grad):
            waiting.append((v, p, stream))
            rows += stream.shape[0] * stream.shape[1]
            if self.whole or rows * self.model.cfg.d_vocab >= room:
                yield scored()
                waiting, rows = [], 0
        if waiting:
            yield scored()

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
