"""Run every prompt under every variant of edits. `measure`, sweeps, swaps and ablation are all built on this."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from interp.engine.decoding import text_after
from interp.engine.fast.kernels import to_cpu
from interp.engine.fast.tree import KeyValueCache
from interp.engine.logits import Readout
from interp.engine.scoring import finish_replies, judge, longest_reply, start_of_reply
from interp.measures.answers import number_rule
from interp.models.dictionary import LATENTS
from interp.models.hooks import TokenIndex, Variant, Write
from interp.models.model import Model
from interp.patching.edits.applying import checked_edits
from interp.patching.edits.kinds import Edit
from interp.patching.edits.sources import SourceCache
from interp.patching.partial_results import PartialResult
from interp.tasks.arithmetic.problem import Problem
from interp.tokenization.positions import Encoded, Positions

Score = Callable[[Tensor, int], Tensor]
"""Takes one prompt's logits, shaped (position, d_vocab), and the prompt's index. Returns what is kept of them."""

Measured = tuple[list[list[Tensor]], Float[np.ndarray, "variant prompt"]]
"""The scores and the patch sizes, both indexed by variant and then by prompt."""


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
    """Score the logits at `positions`, and measure the patch's size, for each variant and prompt.

    Source prompts run once for all the variants: unedited or, with `edited_sources`, under the edits in force.
    A `recipe` is plain data that determines `score`. Given one, a study can resume inside this call, and the scores
    come back on the CPU.
    """
    recipe = "greedy" if score is greedy_tokens else recipe
    saved = PartialResult(model, recipe or score, prompts, variants, positions)  # with a function, nothing is saved
    cells = _Cells(len(variants), len(prompts), saved.load())
    if not (missing := cells.missing()):
        return cells.scores, cells.sizes
    writes = variant_writes(model, prompts, variants, edited_sources)
    for rows, columns in missing.items():
        wanted = set(columns)
        reads = [at if p in wanted else () for p, at in enumerate(positions)]
        sizes, block = PatchSizes([writes[v] for v in rows]), np.ix_(rows, columns)
        readout = Readout(model, prompts, reads)
        for batch in readout.batches(lambda logits, p: score(logits[0], p), sizes.variants, on_cpu=bool(recipe)):
            for v, p, value in batch:
                cells.scores[rows[v]][p], cells.done[rows[v], p] = value, True
            if saved.is_due():
                cells.sizes[block] = sizes.lengths(reads)[:, columns]
                saved.save(cells.tensors())
        cells.sizes[block] = sizes.lengths(reads)[:, columns]
    if saved.is_due(at_end=True):
        saved.save(cells.tensors())
    return cells.scores, cells.sizes


def greedy_tokens(logits: Tensor, prompt: int) -> Tensor:
    """A `Score` that keeps the most likely token at each position."""
    return logits.max(-1).indices


def judge_replies(
    model: Model,
    prompts: Sequence[Encoded],
    variants: Sequence[Sequence[Edit]],
    chosen: Sequence[Sequence[Tensor]],
    *,
    edited_sources: bool = False,
) -> list[list[bool]]:
    """Whether the greedy reply is right, as `solves` would judge it, for each variant and prompt.

    `chosen` holds the greedy tokens at the answer positions. Where they do not settle the verdict, decoding goes on
    under the same edits.
    """
    replies = [[start_of_reply(model, p, own.tolist()) for p, own in zip(prompts, row, strict=True)] for row in chosen]
    verdicts = [[judge(model, p, own) for p, own in zip(prompts, row, strict=True)] for row in replies]
    if pending := [v for v, row in enumerate(verdicts) if None in row]:
        # An edit at `all` includes generated tokens, so its positions are worked out for the longest reply.
        padded = [replace(p, tokens=p.tokens[: p.n_prompt] + (0,) * (longest_reply(model, p) - 1)) for p in prompts]
        cache = KeyValueCache(model.cfg.n_layers)
        writes = variant_writes(model, padded, [variants[v] for v in pending], edited_sources)
        for v, variant in zip(pending, writes, strict=True):
            undecided = [verdict is None for verdict in verdicts[v]]
            whole = finish_replies(model, prompts, replies[v], undecided, variant=variant, cache=cache)
            verdicts[v] = [judge(model, p, own) for p, own in zip(prompts, whole, strict=True)]
    return [list(map(bool, row)) for row in verdicts]


def what_was_written(model: Model, prompt: Encoded, chosen: Sequence[int], is_right: bool) -> str:
    """The text of the tokens chosen at the answer positions. For a problem it is their number, or empty if none."""
    text = text_after(model, prompt, chosen)
    if not isinstance(prompt.source, Problem):
        return text
    reading, answer = number_rule(prompt).read(text, ended=True), prompt.source.answer
    # The verdict may rest on more tokens than these, as when the reply restates the sum, so it takes precedence.
    number = answer if is_right else reading.number if reading and reading.number != answer else None
    return "" if number is None else str(number)


def variant_writes(
    model: Model, prompts: Sequence[Encoded], variants: Sequence[Sequence[Edit]], edited_sources: bool = False
) -> list[list[Write]]:
    """Turn each variant's edits into the runner's writes, and run the source prompts that they need."""
    sources = SourceCache(model, edited=edited_sources)
    writes = []
    for variant in variants:
        writes.append([write for edit in checked_edits(model, variant) for write in edit.writes(prompts, sources)])
    sources.run()
    return writes


class PatchSizes:
    """Measures how much some variants change. Run `self.variants` in their place, and then call `lengths`."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._calls: list[tuple[int, int, list[TokenIndex], Tensor]] = []
        self.variants = [
            [self._measuring(write, v, w) for w, write in enumerate(variant)] for v, variant in enumerate(variants)
        ]

    def _measuring(self, write: Write, v: int, w: int) -> Write:
        def record(before: Tensor, after: Tensor, indices: list[TokenIndex]) -> None:
            before, after = before.detach(), after.detach().to(before)
            if write.site == "attn_scores":  # a blocked score is infinite, so the patterns are compared
                before, after = before.softmax(-1), after.softmax(-1)
            self._calls.append((v, w, indices, reduce((after - before).square(), "token ... -> token", "sum")))

        def change(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
            record(acts, values := write.change(acts, indices), indices)
            return values

        # The scale of a latent is arbitrary, so a change to latents is measured by what they decode to.
        return replace(write, on_decoded=record) if write.site == LATENTS else replace(write, change=change)

    def lengths(self, reads: Positions) -> Float[np.ndarray, "variant prompt"]:
        """The Euclidean length of all of a variant's changes together, up to the last position that is read."""
        squares = {}  # keyed by token, so that a batch that ran out of memory and ran again is counted once
        on_cpu = to_cpu([values for *_, values in self._calls])
        for (v, w, indices, _), values in zip(self._calls, on_cpu, strict=True):
            for (prompt, nth), square in zip(indices, values.tolist(), strict=True):
                if self.variants[v][w].positions[prompt][nth] <= max(reads[prompt]):
                    squares[v, prompt, w, nth] = square
        totals = np.zeros((len(self.variants), len(reads)))
        for (v, prompt, _, _), square in squares.items():
            totals[v, prompt] += square
        return np.sqrt(totals)


class _Cells:
    """The scores and patch sizes computed so far, in a form that can be saved and restored."""

    def __init__(self, n_variants: int, n_prompts: int, saved: dict[str, Tensor] | None) -> None:
        self.scores = [[torch.empty(0)] * n_prompts for _ in range(n_variants)]
        self.sizes, self.done = np.zeros((n_variants, n_prompts)), np.zeros((n_variants, n_prompts), dtype=bool)
        if saved:
            self.sizes, self.done = saved["sizes"].numpy(), saved["done"].numpy()
            shapes = saved["shapes"].tolist()
            values = saved["scores"].split([int(np.prod(shape)) for shape in shapes])
            for (v, p), value, shape in zip(np.argwhere(self.done), values, shapes, strict=True):
                self.scores[v][p] = value.reshape(shape)

    def missing(self) -> dict[tuple[int, ...], list[int]]:
        """The unfinished prompts, grouped by the variants that they still lack."""
        groups = defaultdict(list)
        for p in np.flatnonzero(~self.done.all(0)).tolist():
            groups[tuple(np.flatnonzero(~self.done[:, p]).tolist())].append(p)
        return groups

    def tensors(self) -> dict[str, Tensor]:
        scores = [self.scores[v][p] for v, p in np.argwhere(self.done)]
        return {
            "done": torch.from_numpy(self.done),
            "sizes": torch.from_numpy(self.sizes),
            "shapes": torch.tensor([list(score.shape) for score in scores], dtype=torch.long),
            "scores": torch.cat([score.flatten() for score in scores]),
        }
