"""How large a patch is, and the control that is as large but points somewhere else."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import xxhash
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from interp.engine.fast.kernels import fetched, sent
from interp.models.hooks import TokenIndex, Variant, Write
from interp.tokenization.positions import Encoded, Positions


class PatchSizes:
    """Run `variants` in place of those given, and `lengths` says how much each changed in each prompt."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._calls: list[tuple[int, int, list[TokenIndex], Tensor]] = []
        self.variants = [
            [self._recording(write, v, w) for w, write in enumerate(variant)] for v, variant in enumerate(variants)
        ]

    def _recording(self, write: Write, v: int, w: int) -> Write:
        def change(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
            values = write.change(acts, indices)
            before, after = acts.detach(), values.detach().to(acts)
            if write.site == "attn_scores":  # a blocked score is infinite, so the pattern is compared
                before, after = before.softmax(-1), after.softmax(-1)
            self._calls.append((v, w, indices, _squared_length(after - before)))
            return values

        return replace(write, change=change)

    def lengths(self, read: Positions) -> Float[np.ndarray, "variant prompt"]:
        """The Euclidean length of all of a variant's changes together, up to the last position that is read."""
        squares = {}  # by token, since a batch that runs out of memory is run again
        on_cpu = fetched([values for *_, values in self._calls])
        for (v, w, indices, _), values in zip(self._calls, on_cpu, strict=True):
            for (prompt, nth), square in zip(indices, values.tolist(), strict=True):
                if self.variants[v][w].positions[prompt][nth] <= max(read[prompt]):
                    squares[v, prompt, w, nth] = square
        totals = np.zeros((len(self.variants), len(read)))
        for (v, prompt, _, _), square in squares.items():
            totals[v, prompt] += square
        return np.sqrt(totals)


def in_a_random_direction(write: Write, prompts: Sequence[Encoded], units: Sequence[int] | None, seed: int) -> Write:
    """A write that moves each token as far as `write` would, within the same heads or neurons."""

    def draw(shape: torch.Size, prompt: int, nth: int) -> Tensor:
        # Seeded by the prompt, so that the draw does not depend on its place in a batch.
        key = f"{seed} {write.site} {write.layer} {prompts[prompt]} {nth}"
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(xxhash.xxh32_intdigest(key.encode())))
        if units is not None:
            noise[[unit for unit in range(len(noise)) if unit not in units]] = 0
        return noise / noise.norm()

    def change(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
        lengths = _squared_length(write.change(acts, indices).to(acts) - acts).sqrt()
        directions = sent(torch.stack([draw(acts.shape[1:], *index) for index in indices]), acts.device).to(acts)
        return acts + torch.einsum("t, t ... -> t ...", lengths, directions)

    return replace(write, change=change)


def _squared_length(changes: Float[Tensor, "token *shape"]) -> Float[Tensor, "token"]:
    return reduce(changes.square(), "token ... -> token", "sum")
