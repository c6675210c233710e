"""The scale of a sweep: how far an edit moves a run from the base's answer to the source's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError
from interp.core.progress import each
from interp.models.model import Model
from interp.patching import metrics
from interp.patching.accuracy import right_under_each
from interp.patching.alignment import aligned, whole_parts
from interp.patching.edits.kinds import Edit
from interp.patching.grid import greedy_tokens, measure_each
from interp.patching.measurement import MetricName
from interp.tasks.pairs import Pair
from interp.tokenization.encoding import encode
from interp.tokenization.positions import At, Encoded, Format, as_positions, require_answers

PairMetric = MetricName | Callable[[Tensor, Any, Any], Tensor | float]


@dataclass(frozen=True)
class AlignedPair:
    """Both prompts are followed by the source's answer, which is the base's too up to `slot`."""

    index: int
    """Its place among the pairs that were given."""
    base: Encoded
    source: Encoded
    slot: int
    """The position that predicts the first token in which the answers differ. With no answers, the last."""
    tokens: tuple[int, int] | None
    """The base's and the source's token there."""
    reads: tuple[int, ...]
    """The positions whose logits the metric needs."""

    @property
    def given(self) -> Pair:
        """The base and the source, as they were passed in."""
        return self.base.source, self.source.source

    @property
    def shared_names(self) -> dict[str, tuple[int, ...]]:
        """The named positions, less those that are other tokens in the base than in the source."""
        in_base = whole_parts(self.base)
        in_either = {**in_base, **self.source.names}
        return {name: where for name, where in in_either.items() if in_base.get(name, where) == where}

    @property
    def parting(self) -> int:
        """The first position at which the prompts differ. Before it, two unedited runs have the same states."""
        found = metrics.first_difference(self.base.tokens, self.source.tokens)
        return len(self.source.tokens) if found is None else found

    def positions(self, at: At) -> list[int]:
        """Those of `at` that can bear on what is read."""
        named = replace(self.source, names={"slot": (self.slot,)} | self.shared_names)
        for name in as_positions(at):
            if name in self.source.names and name not in named.names:
                raise InputError(
                    f"{name!r} is at other tokens in {self.base} than in {self.source}, and a sweep patches token "
                    "for token. patching.measure with a Replace edit can patch one into the other."
                )
        last = min(self.reads[-1], self.source.answer_slots[-1])
        return [position for position in named.positions(at) if position <= last]


def align_pairs(model: Model, pairs: list[Pair], metric: str | Callable[..., Any], format: Format) -> list[AlignedPair]:
    """The pairs, less those whose answers differ in no token. It is an error if two prompts do not align."""
    bases, sources = (encode(model, side, **format) for side in zip(*pairs, strict=True))
    has_answers = any(prompt.answer for prompt in (*bases, *sources))
    if has_answers or not (callable(metric) or metric == "kl"):
        require_answers([*bases, *sources], "the logit difference of a pair")
    found = []
    for i, (base, source) in enumerate(zip(bases, sources, strict=True)):
        if not aligned(base, source):
            raise InputError(
                f"{base} and {source} do not align token for token. patching.usable_pairs keeps the pairs that do."
            )
        k = metrics.first_difference(base.answer, source.answer) if has_answers else 0
        if k is None:
            continue
        slot = source.slots[k]
        tokens = (base.answer[k], source.answer[k]) if has_answers else None
        continued = replace(
            source,
            source=base.source,
            tokens=base.tokens[: base.n_prompt] + source.tokens[source.n_prompt :],
            names=dict(source.names) | whole_parts(base),
        )
        reads = (slot,) if metric in ("logit-diff", "kl") else source.slots
        found.append(AlignedPair(i, continued, source, slot, tokens, reads))
    return found


def check_own_metric(metric: object, pairs: Sequence[AlignedPair]) -> None:
    """For a method that reports the `effect` alone, where a metric beside the answers would go unused."""
    if metric is not None and (not callable(metric) or any(pair.tokens for pair in pairs)):
        raise InputError("a metric here is a function, for prompts with no answers. Answers give a logit difference.")


@dataclass(frozen=True)
class Scale:
    """Scores one pair's logits, which are those at its `reads`."""

    model: Model
    pair: AlignedPair
    metric: str | Callable[..., Any]
    source_logits: Tensor
    start: float = 0.0
    end: float = 1.0
    """The unscaled effect in the base's own run, and in the source's."""

    def score(self, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, "2"]:
        """The effect, and the metric."""
        value = self.metric_value(logits)
        unscaled = self.logit_difference(logits) if self.pair.tokens else value
        effect = (unscaled - self.start) / (self.end - self.start)
        return torch.stack([effect, value.to(effect)])

    def logit_difference(self, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, ""]:
        assert self.pair.tokens, "only a pair with answers has one"
        base_token, source_token = self.pair.tokens
        return metrics.logit_difference(logits[self.pair.reads.index(self.pair.slot)], source_token, base_token)

    def metric_value(self, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, ""]:
        base, source = self.pair.base, self.pair.source
        if callable(self.metric):
            return metrics.one_number(self.metric(logits[: len(source.answer_slots)], base.source, source.source))
        if self.metric == "kl":
            return metrics.kl_divergence(logits, self.source_logits)
        if self.metric == "logprob":
            return metrics.logprob(logits, source.answer)
        if self.metric == "accuracy":
            return torch.tensor(math.nan)  # logits alone may not settle it, so `measure_effects` fills it in
        return self.logit_difference(logits)


def scaled_batches(
    model: Model, pairs: Sequence[AlignedPair], metric: str | Callable[..., Any], min_gap: float, size: int
) -> Iterator[list[Scale]]:
    """The pairs whose two ends are more than `min_gap` apart, a few at a time so that memory stays bounded."""
    any_kept = False
    for first in each("patching pairs", range(0, len(pairs), size)):
        batch = pairs[first : first + size]
        both = [pair.base for pair in batch] + [pair.source for pair in batch]
        (logits,) = measure_each(model, both, [[]], [pair.reads for pair in batch] * 2, lambda own, _: own).scores
        kept = []
        for pair, as_base, as_source in zip(batch, logits[: len(batch)], logits[len(batch) :], strict=True):
            scale = Scale(model, pair, metric, as_source if metric == "kl" else torch.empty(0))
            unscaled = scale.logit_difference if pair.tokens else scale.metric_value
            start, end = float(unscaled(as_base)), float(unscaled(as_source))
            if abs(end - start) > max(min_gap, 0):
                kept.append(replace(scale, start=start, end=end))
        if kept:
            any_kept = True
            yield kept
    if not any_kept:
        raise InputError(
            f"no pair is left: in each, the answers are equal or the base and the source score within {min_gap} of "
            "each other. Use pairs that the model tells apart, or lower min_gap."
        )


def measure_effects(
    model: Model, batch: Sequence[Scale], running: Sequence[Encoded], variants: Sequence[Sequence[Edit]]
) -> Float[Tensor, "variant pair 3"]:
    """The effect, the metric and the patch's size for each variant. Edits in force act on both sides of a pair."""
    reads = [scale.pair.reads for scale in batch]
    recipe = [(scale.pair, scale.metric, scale.source_logits, scale.start, scale.end) for scale in batch]
    by_accuracy = batch[0].metric == "accuracy"

    def score(logits: Tensor, p: int) -> Tensor:
        scores = batch[p].score(logits)
        return torch.cat([scores.double(), greedy_tokens(logits, p)]) if by_accuracy else scores

    rows, sizes = measure_each(model, running, variants, reads, score, edited_sources=True, recipe=recipe)
    scores = torch.stack([torch.stack([cell[:2] for cell in row]) for row in rows]).cpu()
    if by_accuracy:
        chosen = [[cell[2:].long() for cell in row] for row in rows]
        scores[..., 1] = torch.tensor(right_under_each(model, running, variants, chosen, edited_sources=True))
    return torch.cat([scores, torch.from_numpy(sizes)[..., None]], dim=-1)
