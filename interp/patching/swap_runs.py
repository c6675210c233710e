"""Running swaps on pairs, and scoring what is written: at one slot, or decoded whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from interp.engine.decoding import greedy, is_answer, text_after
from interp.engine.model import Model, tokenizer_of
from interp.engine.positions import Position, token_text
from interp.engine.tokens import with_answer
from interp.errors import warn
from interp.measures.answers import answers
from interp.patching.applying import apply
from interp.patching.directions import Direction
from interp.patching.edits import Edit, PerPrompt, Replace
from interp.patching.grid import greedy_tokens, measure_each
from interp.patching.outcomes import SwapPair, scores_a_digit
from interp.tasks.arithmetic.scoring import other_digits_kept
from interp.tasks.features import Feature

_PAIRS_AT_ONCE = 512
"""So that the sources' activations take bounded memory."""


@dataclass(frozen=True)
class Swap:
    """One row of `interchange`'s table."""

    direction: str
    site: str
    layer: int
    subspaces: Mapping[Position, Direction | None]
    """The positions that are swapped together. None is the whole vector."""

    @property
    def position(self) -> str:
        return " + ".join(map(str, self.subspaces))

    def of_last_tokens(self, pairs: Sequence[SwapPair]) -> list[Edit]:
        sources = [pair.source for pair in pairs]
        edits: list[Edit] = []
        for name, subspace in self.subspaces.items():
            at = PerPrompt(
                positions=[pair.base.positions(name)[-1:] for pair in pairs],
                source_positions=[source.positions(name)[-1:] for source in sources],
            )
            edits.append(Replace(site=self.site, layers=self.layer, at=at, subspace=subspace, source=sources))
        return edits

    def of_all_tokens(self, pairs: Sequence[SwapPair]) -> list[Edit]:
        sources = [pair.source for pair in pairs]
        return [
            Replace(site=self.site, layers=self.layer, at=name, subspace=subspace, source=sources)
            for name, subspace in self.subspaces.items()
        ]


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
        variants = [swap.of_last_tokens(batch) for swap in swaps]
        written, sizes = measure_each(model, fed, variants, slots, greedy_tokens, edited_sources=True)
        for v, swap in enumerate(swaps):
            for p, pair in enumerate(batch):
                tokens = written[v][p].tolist()
                token = tokens[slots[p].index(pair.slot)]
                outcome: dict[str, Any] = {"written": token_text(tokenizer_of(model), token), **pair.outcomes(token)}
                if other_digits:
                    outcome["whole"] = is_answer(model, fed[p], tokens)
                yield swap, pair, outcome | {"patch_size": sizes[v, p]}


def decoded(model: Model, pairs: Sequence[SwapPair], feature: Feature, swaps: Sequence[Swap]) -> Scored:
    """Greedy decoding under each swap in turn."""
    for name in dict.fromkeys(name for swap in swaps for name in swap.subspaces):
        if any(len(pair.base.positions(name)) > 1 for pair in pairs):
            warn(f"{name!r} is several tokens. With whole_answer all are swapped, and without it only the last.")
    bases, variants = [pair.base for pair in pairs], [swap.of_all_tokens(pairs) for swap in swaps]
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
    budgets = [max(len(prompt.slots) for prompt in by_outcome.values()) for by_outcome in expected]
    found = []
    for pair, by_outcome, tokens in zip(
        pairs, expected, greedy(model, [pair.base for pair in pairs], budgets, keep_end=True), strict=True
    ):
        outcomes = {name: is_answer(model, prompt, tokens) for name, prompt in by_outcome.items()}
        found.append({"written": text_after(model, pair.base, tokens), **outcomes})
    return found
