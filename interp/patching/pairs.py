"""Pairs that are patched token for token: which are usable, and the scale on which an effect on them is measured."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.core.progress import each
from interp.engine import options
from interp.engine.collecting import CacheLike
from interp.engine.logits import Readout
from interp.engine.scoring import solves
from interp.models.hooks import Variant
from interp.models.model import Model
from interp.patching import metrics
from interp.patching.edits.kinds import Edit
from interp.patching.variants import greedy_tokens, judge_replies, measure_each
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.pairs import Pair, as_pairs
from interp.tokenization.encoding import encode
from interp.tokenization.positions import At, Encoded, Format, as_positions, is_in_answer, require_answers


@dataclass(frozen=True)
class Usable:
    """The pairs that `usable_pairs` kept, and counts of the rest.

    Args:
        pairs: The usable pairs, in the order given.
        misaligned: How many pairs were left out because their prompts do not align, or because the model writes a
            right answer in other tokens or at other positions than a causal test reads.
        unsolved: How many aligned pairs were left out because the model gets either prompt wrong.
    """

    pairs: list[Pair]
    misaligned: int
    unsolved: int


@checked
def usable_pairs(model: Model, pairs: Iterable[Pair], *, cache: CacheLike = None, **format: Unpack[Format]) -> Usable:
    """Keep the pairs whose prompts align and are both solved by the model, and count the others.

    Two prompts align if they have the same number of tokens, in all and in each part that both name.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems, or of prompts that have answers.
        cache: A `Cache` or a folder that remembers which prompts are solved.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    prompts = sorted({prompt for pair in listed for prompt in pair}, key=repr)
    encoded = dict(zip(prompts, encode(model, prompts, **format), strict=True))
    is_exact = solves(model, prompts, exact_tokens=True, cache=cache, **format)
    inexact = [prompt for prompt, exact in zip(prompts, is_exact, strict=True) if not exact]
    solved = dict(zip(inexact, solves(model, inexact, cache=cache, **format), strict=True)) if inexact else {}
    aligned = [(base, source) for base, source in listed if are_aligned(encoded[base], encoded[source])]
    unsolved = [pair for pair in aligned if not all(solved.get(prompt, True) for prompt in pair)]
    kept = [pair for pair in aligned if not any(prompt in solved for prompt in pair)]
    return Usable(kept, len(listed) - len(kept) - len(unsolved), len(unsolved))


def are_aligned(base: Encoded, source: Encoded) -> bool:
    ours, theirs = _named_parts(base), _named_parts(source)
    return base.n_prompt == source.n_prompt and all(len(ours[n]) == len(theirs[n]) for n in ours.keys() & theirs.keys())


def _named_parts(prompt: Encoded) -> dict[str, tuple[int, ...]]:
    """The named parts of a prompt, without its answer. A problem's parts are its operands, and not their digits."""
    is_problem = isinstance(prompt.source, Problem)
    return {
        name: where for name, where in prompt.names.items() if not (is_in_answer(name) or (is_problem and "." in name))
    }


@dataclass(frozen=True, eq=False)
class AlignedPair:
    """A base and a source, both followed by the source's answer, which up to `slot` is also the base's."""

    index: int
    """The pair's index in the list that the user gave."""
    base: Encoded
    source: Encoded
    slot: int
    """The position that predicts the first token in which the answers differ. With no answers, the last position."""
    tokens: tuple[int, int] | None
    """The base's and the source's answer token at `slot`."""
    diverges_at: int
    """The first position at which the two runs' states can differ. A patch before it would change nothing."""
    metric: str | Callable[..., Any]
    start: float = math.nan
    end: float = math.nan
    """The unscaled effect in the base's own run, and in the source's. `scaled_batches` measures both."""
    source_logits: Tensor | None = None
    """Kept for the KL divergence only."""

    @property
    def given(self) -> Pair:
        """The base and the source as the user gave them."""
        return self.base.source, self.source.source

    @property
    def reads(self) -> tuple[int, ...]:
        """The positions whose logits the metric needs."""
        return (self.slot,) if self.metric in ("logit-diff", "kl") else self.source.slots

    @property
    def shared_names(self) -> dict[str, tuple[int, ...]]:
        """The named positions, except names that cover different tokens in the two prompts."""
        in_base = _named_parts(self.base)
        in_either = {**in_base, **self.source.names}
        return {name: where for name, where in in_either.items() if in_base.get(name, where) == where}

    def positions(self, at: At) -> list[int]:
        """The positions of `at` that come early enough to affect the logits that are read."""
        named = replace(self.source, names={"slot": (self.slot,)} | self.shared_names)
        for name in as_positions(at):
            if name in self.source.names and name not in named.names:
                raise InputError(
                    f"{name!r} is at other tokens in {self.base} than in {self.source}, and a sweep patches token "
                    "for token. patching.measure with a Replace edit can patch one into the other."
                )
        last = min(self.reads[-1], self.source.answer_slots[-1])
        return [position for position in named.positions(at) if position <= last]

    def score(self, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, "2"]:
        """The effect, which is 0 in the base's run and 1 in the source's, and the metric's value."""
        value = self.metric_value(logits)
        unscaled = self.logit_difference(logits) if self.tokens else value
        effect = (unscaled - self.start) / (self.end - self.start)
        return torch.stack([effect, value.to(effect)])

    def logit_difference(self, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, ""]:
        assert self.tokens, "only a pair with answers has one"
        base_token, source_token = self.tokens
        at_slot = logits[self.reads.index(self.slot)]
        return at_slot[source_token] - at_slot[base_token]

    def metric_value(self, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, ""]:
        if callable(self.metric):
            return metrics.one_number(self.metric(logits[: len(self.source.answer_slots)], *self.given))
        if self.source_logits is not None:
            return metrics.kl_divergence(logits, self.source_logits)
        if self.metric == "logprob":
            return metrics.logprob(logits, self.source.answer)
        if self.metric == "accuracy":
            return torch.tensor(math.nan)  # this may need decoding, so `measure_effects` fills it in
        return self.logit_difference(logits)


def align_pairs(model: Model, pairs: list[Pair], metric: str | Callable[..., Any], format: Format) -> list[AlignedPair]:
    """Encode the pairs, and leave out any whose answers differ in no token. Misaligned prompts are an error."""
    bases, sources = (encode(model, side, **format) for side in zip(*pairs, strict=True))
    has_answers = any(prompt.answer for prompt in (*bases, *sources))
    if has_answers or not (callable(metric) or metric == "kl"):
        require_answers([*bases, *sources], "the logit difference of a pair")
    aligned, is_altered = [], options.is_altered(model)  # an edit or a hook may treat equal tokens differently
    for i, (base, source) in enumerate(zip(bases, sources, strict=True)):
        if not are_aligned(base, source):
            raise InputError(
                f"{base} and {source} do not align token for token. patching.usable_pairs keeps the pairs that do."
            )
        k = metrics.first_difference(base.answer, source.answer) if has_answers else 0
        if k is None:
            continue
        continued = replace(
            source,
            source=base.source,
            tokens=base.tokens[: base.n_prompt] + source.tokens[source.n_prompt :],
            names=dict(source.names) | _named_parts(base),
        )
        tokens = (base.answer[k], source.answer[k]) if has_answers else None
        first = 0 if is_altered else metrics.first_difference(continued.tokens, source.tokens)
        diverges_at = len(source.tokens) if first is None else first
        aligned.append(AlignedPair(i, continued, source, source.slots[k], tokens, diverges_at, metric))
    return aligned


def align_for_effect(model: Model, pairs: list[Pair], metric: Any, format: Format) -> list[AlignedPair]:
    """`align_pairs` for a method that reports only the effect, and so has no use for a metric beside answers."""
    aligned = align_pairs(model, pairs, metric or "logit-diff", format)
    if metric is not None and (not callable(metric) or any(pair.tokens for pair in aligned)):
        raise InputError("a metric here is a function, for prompts with no answers. Answers give a logit difference.")
    return aligned


def scaled_batches(model: Model, pairs: list[AlignedPair], min_gap: float, size: int) -> Iterator[list[AlignedPair]]:
    """Measure each pair's `start` and `end`, and yield batches of the pairs whose gap is over `min_gap`."""
    any_kept = False
    for first in each("patching pairs", range(0, len(pairs), size)):
        batch = pairs[first : first + size]
        both = [pair.base for pair in batch] + [pair.source for pair in batch]
        (logits,), _ = measure_each(model, both, [[]], [pair.reads for pair in batch] * 2, lambda own, _: own)
        kept = []
        for pair, as_base, as_source in zip(batch, logits[: len(batch)], logits[len(batch) :], strict=True):
            if pair.metric == "kl":
                pair = replace(pair, source_logits=as_source)
            unscaled = pair.logit_difference if pair.tokens else pair.metric_value
            start, end = float(unscaled(as_base)), float(unscaled(as_source))
            if abs(end - start) > max(min_gap, 0):
                kept.append(replace(pair, start=start, end=end))
        if kept:
            any_kept = True
            yield kept
    if not any_kept:
        raise InputError(
            f"no pair is left: in each, the answers are equal or the base and the source score within {min_gap} of "
            "each other. Use pairs that the model tells apart, or lower min_gap."
        )


def measure_effects(
    model: Model, pairs: Sequence[AlignedPair], running: Sequence[Encoded], variants: Sequence[Sequence[Edit]]
) -> Float[Tensor, "variant pair 3"]:
    """The effect, the metric and the patch's size under each variant. Edits in force act on both sides of a pair."""
    by_accuracy = pairs[0].metric == "accuracy"

    def score(logits: Tensor, p: int) -> Tensor:
        scores = pairs[p].score(logits)
        return torch.cat([scores.double(), greedy_tokens(logits, p)]) if by_accuracy else scores

    reads = [pair.reads for pair in pairs]
    rows, sizes = measure_each(model, running, variants, reads, score, edited_sources=True, recipe=pairs)
    scores = torch.stack([torch.stack([cell[:2] for cell in row]) for row in rows]).cpu()
    if by_accuracy:
        chosen = [[cell[2:].long() for cell in row] for row in rows]
        scores[..., 1] = torch.tensor(judge_replies(model, running, variants, chosen, edited_sources=True))
    return torch.cat([scores, torch.from_numpy(sizes)[..., None]], dim=-1)


def effect_gradient(readout: Readout, pairs: Sequence[AlignedPair], writes: Variant, shares: Tensor) -> Tensor:
    """The gradient of the pairs' summed effect with respect to `shares`, on which the writes depend."""
    (effects,) = readout.scores(lambda logits, p: pairs[p].score(logits[0])[0], [writes], grad=True)
    total = torch.stack(effects).sum()
    if not total.requires_grad:
        raise InputError("this metric has no gradient. Return a tensor that is computed from the logits.")
    return torch.autograd.grad(total, shares)[0]


def too_late(at: object) -> InputError:
    return InputError(f"{at!r} comes after the token at which the answers differ, so it cannot affect it.")
