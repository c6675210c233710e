"""What the swap of a feature can come to: the counterfactual, the base's answer or the source's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp.core.errors import InputError
from interp.measures.answers import answer_notation
from interp.models.model import Model
from interp.patching.metrics import first_difference
from interp.tasks.arithmetic.places import digit_of, sign
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.features import Feature
from interp.tasks.pairs import Pair
from interp.tokenization.encoding import encode, with_answer
from interp.tokenization.positions import At, Encoded, Format, as_positions, require_answers


@dataclass(frozen=True)
class SwapPair:
    """A pair that is ready for a swap: where to write, where to look, and what each outcome would be."""

    base: Encoded
    source: Encoded
    differs: bool
    """False in a control pair, whose feature is the same on both sides."""
    answers: dict[str, Any]
    """The whole answer of each outcome."""
    slot: int
    """The base's position that is scored."""
    tokens: dict[str, Any]
    """The token that each outcome has at that position, or None if it has none there."""

    @property
    def target(self) -> int:
        """The counterfactual's token."""
        return self.tokens["counterfactual"]

    @property
    def disagreeing(self) -> frozenset[str]:
        """The outcomes whose token is not the counterfactual's."""
        return frozenset(name for name, token in self.tokens.items() if token != self.target)

    def swapped(self, at: At) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Every token of a position: those to write in the base, and those to read in the source."""
        names = ["prompt" if name == "all" else name for name in as_positions(at)]
        ours, theirs = self.base.positions_as_listed(names), self.source.positions_as_listed(names)
        if len(ours) != len(theirs):
            raise InputError(
                f"{self.base} and its source {self.source} do not align: {at!r} is {len(ours)} and {len(theirs)} "
                f"tokens long. patching.usable_pairs keeps the pairs that do. To swap the last token alone, use "
                f"the position '{names[-1]}[-1]'."
            )
        return ours, theirs

    def outcomes(self, written: int) -> dict[str, bool]:
        """For each outcome, whether the token that the model wrote is that outcome's."""
        return {name: written == token for name, token in self.tokens.items()}


def rival_key(rival: Feature) -> str:
    """The name of the outcome that a rival predicts."""
    return f"rival: {rival.name}"


def swap_pairs(
    model: Model, pairs: list[Pair], feature: Feature, format: Format, rivals: Sequence[Feature] = ()
) -> list[SwapPair]:
    """The pairs whose outcomes can be told apart at one slot."""
    for one in (feature, *rivals):
        if not isinstance(one, Feature):
            raise InputError(f"expected a Feature, such as interp.Feature.carry('tens'), not {one!r}.")
    if len({rival.name for rival in rivals}) < len(rivals):
        raise InputError("two rivals have the same name, so their rows would be mixed.")
    bases, sources = (encode(model, side, **format) for side in zip(*pairs, strict=True))
    require_answers([*bases, *sources], "a swap")
    found = []
    for (base, source), encoded_base, encoded_source in zip(pairs, bases, sources, strict=True):
        differs = bool(feature.value(base) != feature.value(source))
        answers = {"counterfactual": _predicted(feature, base, source), "base": base.answer, "source": source.answer}
        answers |= {rival_key(rival): _predicted(rival, base, source) for rival in rivals}
        prepare = _by_digit if scores_a_digit(feature, encoded_base) else _by_token
        if ready := prepare(model, feature, encoded_base, encoded_source, differs, answers):
            found.append(ready)
    if not found:
        where = f"the {feature.place} digit" if feature.place else "one token"
        raise InputError(
            f"in no pair do the base, the source and the counterfactual answers all differ in {where}. "
            "interp.feature_pairs makes pairs in which they do. If the counterfactual is the source's, set is_output."
        )
    return found


def _predicted(feature: Feature, base: Any, source: Any) -> Any:
    return feature.counterfactual(base, source) if feature.value(base) != feature.value(source) else base.answer


def scores_a_digit(feature: Feature, prompt: Encoded) -> bool:
    return bool(feature.place) and isinstance(prompt.source, Problem)


def _by_token(
    model: Model, feature: Feature, base: Encoded, source: Encoded, differs: bool, answers: dict[str, Any]
) -> SwapPair | None:
    spelt = {name: with_answer(model, base, answer).answer for name, answer in answers.items()}
    k = first_difference(base.answer, spelt["counterfactual" if differs else "source"])
    if feature.place:
        named = base.slots.index(base.positions(f"answer.{feature.place}")[-1])
        k = named if spelt["counterfactual"][:named] == base.answer[:named] else None
    elif k is None and not differs:
        k = base.slots.index(base.positions("answer")[0])
    if k is None or k >= len(spelt["counterfactual"]):
        return None
    tokens = {name: answer[k] if k < len(answer) else None for name, answer in spelt.items()}
    if differs and not _are_apart(feature, tokens):
        return None
    return SwapPair(base, source, differs, answers, base.slots[k], tokens)


def _by_digit(
    model: Model, feature: Feature, base: Encoded, source: Encoded, differs: bool, answers: dict[str, Any]
) -> SwapPair | None:
    """Score the whole token that holds the feature's digit.

    Where a token holds several digits, a wrecked answer often has the wanted one by chance, so all must be right.
    """
    place, notation = str(feature.place), answer_notation(base.format)
    slot = base.positions(f"answer.{place}")[-1]
    k = base.slots.index(slot)
    counterfactual, own = answers["counterfactual"], answers["base"]
    if sign(counterfactual) != sign(own) or len(notation.write(counterfactual)) != len(notation.write(own)):
        return None
    written = {name: with_answer(model, base, number) for name, number in answers.items()}
    tokens = {name: _token_holding(place, prompt) for name, prompt in written.items()}
    if written["counterfactual"].answer[: k + 1] != (*base.answer[:k], tokens["counterfactual"]):
        return None  # the change ripples into tokens that are already written, or moves the digit to another token
    if differs and not _are_apart(feature, {name: digit_of(number, place) for name, number in answers.items()}):
        return None
    return SwapPair(base, source, differs, answers, slot, tokens)


def _token_holding(place: str, prompt: Encoded) -> int | None:
    slots = prompt.names.get(f"answer.{place}")
    return prompt.answer[prompt.slots.index(slots[-1])] if slots else None


def _are_apart(feature: Feature, by_outcome: dict[str, Any]) -> bool:
    if feature.is_output:
        return by_outcome["counterfactual"] != by_outcome["base"]
    return len({by_outcome[name] for name in ("counterfactual", "base", "source")}) == 3
