"""Running swaps on pairs, and scoring what is written: at one slot, or decoded whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from interp.engine.decoding import greedy, text_after
from interp.engine.scoring import judge, longest_reply
from interp.measures.answers import answers
from interp.models.model import Model, tokenizer_of
from interp.patching.accuracy import right_under_each
from interp.patching.edits.applying import apply
from interp.patching.edits.directions import Direction
from interp.patching.edits.kinds import Edit, PerPrompt, Replace
from interp.patching.grid import greedy_tokens, measure_each
from interp.patching.swaps.outcomes import SwapPair, scores_a_digit
from interp.tasks.arithmetic.scoring import other_digits_kept
from interp.tasks.features import Feature
from interp.tokenization.encoding import with_answer
from interp.tokenization.positions import Position, token_text

_PAIRS_AT_ONCE = 512
"""So that the sources' activations take bounded memory."""


@dataclass(frozen=True)
class Swap:
    """One row of `interchange`'s table."""

    direction: str
    site: str
    layer: int
    group: Sequence[Position]
    """The positions that are swapped together."""
    subspaces: Mapping[Position, Direction | None]
    """The subspace at each of those positions, or at each of their tokens. None is the whole vector."""

    @property
    def position(self) -> str:
        return " + ".join(map(str, self.group))

    def edits(self, pairs: Sequence[SwapPair]) -> list[Edit]:
        sources = [pair.source for pair in pairs]
        edits: list[Edit] = []
        for name, subspace in self.subspaces.items():
            at = PerPrompt(*zip(*(pair.swapped(name) for pair in pairs), strict=True))
            edits.append(Replace(site=self.site, layers=self.layer, at=at, subspace=subspace, source=sources))
        return edits


Scored = Iterator[tuple[Swap, SwapPair, dict[str, Any]]]


def at_slot(model: Model, pairs: Sequence[SwapPair], swaps: Sequence[Swap], other_digits: bool) -> Scored:
    """One pass for all the swaps. For `other_digits`, the counterfactual answer is fed and every slot is read."""
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        batch = pairs[start : start + _PAIRS_AT_ONCE]
        if other_digits:
            fed = [with_answer(model, pair.base, pair.answers["counterfactual"]) for pair in batch]
            slots = [prompt.slots for prompt in fed]
        else:
            fed, slots = [pair.base for pair in batch], [(pair.slot,) for pair in batch]
        variants = [swap.edits(batch) for swap in swaps]
        written, sizes = measure_each(model, fed, variants, slots, greedy_tokens, edited_sources=True)
        whole = right_under_each(model, fed, variants, written, edited_sources=True) if other_digits else []
        for v, swap in enumerate(swaps):
            for p, pair in enumerate(batch):
                tokens = written[v][p].tolist()
                token = tokens[slots[p].index(pair.slot)]
                outcome: dict[str, Any] = {"written": token_text(tokenizer_of(model), token), **pair.outcomes(token)}
                if other_digits:
                    outcome["whole"] = whole[v][p]
                yield swap, pair, outcome | {"patch_size": sizes[v, p]}


def decoded(model: Model, pairs: Sequence[SwapPair], feature: Feature, swaps: Sequence[Swap]) -> Scored:
    """Greedy decoding under each swap in turn."""
    bases, variants = [pair.base for pair in pairs], [swap.edits(pairs) for swap in swaps]
    sizes = measure_each(model, bases, variants, [base.slots[-1:] for base in bases], greedy_tokens).patch_sizes
    score = _whole_numbers if scores_a_digit(feature, bases[0]) else _whole_answers
    for swap, edits, by_pair in zip(swaps, variants, sizes, strict=True):
        with apply(model, edits):
            outcomes = score(model, pairs, feature)
        for pair, outcome, size in zip(pairs, outcomes, by_pair, strict=True):
            yield swap, pair, outcome | {"patch_size": size}


def _whole_numbers(model: Model, pairs: Sequence[SwapPair], feature: Feature) -> list[dict[str, Any]]:
    problems: list[Any] = [pair.base.source for pair in pairs]
    found = []
    for pair, number in zip(pairs, answers(model, problems, **pairs[0].base.format), strict=True):
        outcomes = {name: number == answer for name, answer in pair.answers.items()}
        others_kept = other_digits_kept(str(feature.place), number, pair.answers["base"])
        found.append({"written": "" if number is None else str(number), **outcomes, "others_kept": others_kept})
    return found


def _whole_answers(model: Model, pairs: Sequence[SwapPair], feature: Feature) -> list[dict[str, Any]]:
    expected = [
        {name: with_answer(model, pair.base, answer) for name, answer in pair.answers.items()} for pair in pairs
    ]
    budgets = [max(longest_reply(model, prompt) for prompt in by_outcome.values()) for by_outcome in expected]

    def verdicts(i: int, reply: Sequence[int]) -> dict[str, bool | None]:
        return {name: judge(model, prompt, reply) for name, prompt in expected[i].items()}

    bases = [pair.base for pair in pairs]
    replies = greedy(model, bases, budgets, lambda i, reply: None not in verdicts(i, reply).values(), keep_end=True)
    return [
        {"written": text_after(model, bases[i], reply)} | {name: bool(ok) for name, ok in verdicts(i, reply).items()}
        for i, reply in enumerate(replies)
    ]
