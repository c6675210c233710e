"""`measure_each`: every prompt under every variant of edits. It is `measure` without its table.

Sweeps, attribution, interchange and ablation are built on it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp.engine.logits import Readout
from interp.models.hooks import Write
from interp.models.model import Model
from interp.patching.edits.applying import checked_edits
from interp.patching.edits.kinds import Edit
from interp.patching.edits.sizes import PatchSizes
from interp.patching.edits.sources import SourceCache
from interp.patching.resuming import PartialResult
from interp.tokenization.positions import Encoded, Positions

Score = Callable[[Tensor, int], Tensor]
"""From one prompt's logits, shaped (position, d_vocab), and its index, to what is kept of them."""


class Measured(NamedTuple):
    """Both are by variant, and then by prompt."""

    scores: list[list[Tensor]]
    patch_sizes: np.ndarray


def measure_each(
    model: Model,
    prompts: Sequence[Encoded],
    variants: Sequence[Sequence[Edit]],
    positions: Positions,
    score: Score,
    *,
    edited_sources: bool = False,
    recipe: object = None,
) -> Measured:
    """`score` of the logits at `positions`, and the size of the patch, for each variant and prompt.

    Source prompts run once for all the variants: unedited or, with `edited_sources`, under the edits in force.
    A `recipe` is plain data that holds all that `score` depends on. With one, a study can resume inside this call,
    and the scores come back on the CPU.
    """
    recipe = "greedy" if score is greedy_tokens else recipe
    saved = PartialResult(model, recipe or score, prompts, variants, positions)
    cells = _Cells(len(variants), len(prompts), saved.load())
    if not (missing := cells.missing()):
        return cells.measured()
    writes = writes_of_each(model, prompts, variants, edited_sources)
    for some_variants, some_prompts in missing.items():
        where = [at if p in some_prompts else () for p, at in enumerate(positions)]
        sizes = PatchSizes([writes[v] for v in some_variants])
        new = np.zeros_like(cells.done)
        readout = Readout(model, prompts, where)
        for batch in readout.batches(lambda logits, p: score(logits[0], p), sizes.variants, on_cpu=bool(recipe)):
            for v, p, value in batch:
                cells.scores[some_variants[v]][p], new[some_variants[v], p] = value, True
            if saved.is_due():
                cells.finish(new, some_variants, sizes.lengths(where))
                saved.save(cells.tensors())
        cells.finish(new, some_variants, sizes.lengths(where))
    if saved.is_due(at_end=True):
        saved.save(cells.tensors())
    return cells.measured()


def greedy_tokens(logits: Tensor, prompt: int) -> Tensor:
    """A `Score`: the greedy choice at each position."""
    return logits.max(-1).indices


def writes_of_each(
    model: Model, prompts: Sequence[Encoded], variants: Sequence[Sequence[Edit]], edited_sources: bool = False
) -> list[list[Write]]:
    sources = SourceCache(model, edited=edited_sources)
    writes = []
    for variant in variants:
        writes.append([write for edit in checked_edits(model, variant) for write in edit.writes(prompts, sources)])
    sources.run()
    return writes


class _Cells:
    """What is known so far of each variant and prompt."""

    def __init__(self, n_variants: int, n_prompts: int, saved: dict[str, Tensor] | None) -> None:
        self.scores = [[torch.empty(0)] * n_prompts for _ in range(n_variants)]
        self.sizes, self.done = np.zeros((n_variants, n_prompts)), np.zeros((n_variants, n_prompts), dtype=bool)
        if saved:
            self.sizes, self.done = saved["sizes"].numpy(), saved["done"].numpy()
            shapes = saved["shapes"].tolist()
            values = saved["scores"].split([int(np.prod(shape)) for shape in shapes])
            for (v, p), value, shape in zip(np.argwhere(self.done), values, shapes, strict=True):
                self.scores[v][p] = value.reshape(shape)

    def missing(self) -> dict[tuple[int, ...], set[int]]:
        """Prompts, grouped by the variants that they still lack."""
        groups = defaultdict(set)
        for p in np.flatnonzero(~self.done.all(0)).tolist():
            groups[tuple(np.flatnonzero(~self.done[:, p]).tolist())].add(p)
        return groups

    def finish(self, new: np.ndarray, variants: Sequence[int], sizes: np.ndarray) -> None:
        """Mark the cells that are `new` as done. `sizes` has a row for each of `variants`."""
        rows = list(variants)
        self.sizes[rows] = np.where(new[rows], sizes, self.sizes[rows])
        self.done |= new

    def tensors(self) -> dict[str, Tensor]:
        scores = [self.scores[v][p] for v, p in np.argwhere(self.done)]
        return {
            "done": torch.from_numpy(self.done),
            "sizes": torch.from_numpy(self.sizes),
            "shapes": torch.tensor([list(score.shape) for score in scores], dtype=torch.long),
            "scores": torch.cat([score.flatten() for score in scores]),
        }

    def measured(self) -> Measured:
        return Measured(self.scores, self.sizes)
