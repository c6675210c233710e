"""The outcomes of a swap: the counterfactual answer, the base's, the source's, or the one that a rival predicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp.core.errors import InputError
from interp.engine.decoding import greedy, text_after
from interp.engine.scoring import judge, longest_reply
from interp.measures.answers import answer_notation, answers
from interp.models.model import Model
from interp.patching.metrics import first_difference
from interp.tasks.arithmetic.places import digit_of, sign
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.scoring import other_digits_kept
from interp.tasks.features import Feature
from interp.tasks.pairs import Pair
from interp.tokenization.encoding import encode, with_answer
from interp.tokenization.positions import At, Encoded, Format, as_positions, require_answers


@dataclass(frozen=True)
class SwapPair:
    """An encoded pair, with the answer and the token that each outcome of a swap would give."""

    base: Encoded
    source: Encoded
    differs: bool
    """False for a control pair, whose feature is the same in both prompts."""
    answers: dict[str, Any]
    """The whole answer of each outcome."""
    slot: int
    """The answer position that is scored, in the base."""
    tokens: dict[str, Any]
    """Each outcome's token at that position, or None if its answer has no token there."""

    @property
    def target(self) -> int:
        return self.tokens["counterfactual"]

    def positions(self, at: At) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens of `at` to write in the base, and the tokens to read in the source."""
        names = ["prompt" if name == "all" else name for name in as_positions(at)]
        in_base, in_source = self.base.positions_as_listed(names), self.source.positions_as_listed(names)
        if len(in_base) != len(in_source):
            raise InputError(
                f"{self.base} and its source {self.source} do not align: {at!r} is {len(in_base)} and "
                f"{len(in_source)} tokens long. patching.usable_pairs keeps the pairs that do. To swap the last token "
                f"alone, use the position '{names[-1]}[-1]'."
            )
        return in_base, in_source


def rival_key(rival: Feature) -> str:
    """The name of the outcome that a rival feature predicts."""
    return f"rival: {rival.name}"


def swap_pairs(
    model: Model, pairs: list[Pair], feature: Feature, format: Format, rivals: Sequence[Feature] = ()
) -> list[SwapPair]:
    """Encode the pairs, and keep those whose outcomes can be told apart at one answer position."""
    for one in (feature, *rivals):
        if not isinstance(one, Feature):
            raise InputError(f"expected a Feature, such as interp.Feature.carry('tens'), not {one!r}.")
    if len({rival.name for rival in rivals}) < len(rivals):
        raise InputError("two rivals have the same name, so their rows would be mixed.")
    bases, sources = (encode(model, side, **format) for side in zip(*pairs, strict=True))
    require_answers([*bases, *sources], "a swap")
    kept = []
    for (base, source), encoded_base, encoded_source in zip(pairs, bases, sources, strict=True):
        differs = bool(feature.value(base) != feature.value(source))
        expected = {"counterfactual": _predicted(feature, base, source), "base": base.answer, "source": source.answer}
        expected |= {rival_key(rival): _predicted(rival, base, source) for rival in rivals}
        locate = _token_of_digit if _is_digit_feature(feature, encoded_base) else _first_telling_token
        if found := locate(model, feature, encoded_base, differs, expected):
            kept.append(SwapPair(encoded_base, encoded_source, differs, expected, *found))
    if not kept:
        where = f"the {feature.place} digit" if feature.place else "one token"
        raise InputError(
            f"in no pair do the base, the source and the counterfactual answers all differ in {where}. "
            "interp.feature_pairs makes pairs in which they do. If the counterfactual is the source's, set is_output."
        )
    return kept


def _predicted(feature: Feature, base: Any, source: Any) -> Any:
    return feature.counterfactual(base, source) if feature.value(base) != feature.value(source) else base.answer


def _is_digit_feature(feature: Feature, prompt: Encoded) -> bool:
    return bool(feature.place) and isinstance(prompt.source, Problem)


def _first_telling_token(
    model: Model, feature: Feature, base: Encoded, differs: bool, expected: dict[str, Any]
) -> tuple[int, dict[str, Any]] | None:
    """The feature's place, or else the first answer position at which the outcomes part, and their tokens there."""
    tokenised = {name: with_answer(model, base, answer).answer for name, answer in expected.items()}
    k = first_difference(base.answer, tokenised["counterfactual" if differs else "source"])
    if feature.place:
        named = base.slots.index(base.positions(f"answer.{feature.place}")[-1])
        k = named if tokenised["counterfactual"][:named] == base.answer[:named] else None
    elif k is None and not differs:
        k = base.slots.index(base.positions("answer")[0])
    if k is None or k >= len(tokenised["counterfactual"]):
        return None
    tokens = {name: answer[k] if k < len(answer) else None for name, answer in tokenised.items()}
    return None if differs and not _are_distinct(feature, tokens) else (base.slots[k], tokens)


def _token_of_digit(
    model: Model, feature: Feature, base: Encoded, differs: bool, expected: dict[str, Any]
) -> tuple[int, dict[str, Any]] | None:
    """The answer position of the feature's digit, and the token that holds that digit in each outcome.

    The whole token is scored. Where it holds several digits, a wrecked answer often has the wanted one by chance.
    """
    place, notation = str(feature.place), answer_notation(base.format)
    slot = base.positions(f"answer.{place}")[-1]
    k = base.slots.index(slot)
    counterfactual, own = expected["counterfactual"], expected["base"]
    if sign(counterfactual) != sign(own) or len(notation.write(counterfactual)) != len(notation.write(own)):
        return None
    written = {name: with_answer(model, base, number) for name, number in expected.items()}
    tokens = {name: _token_holding(place, prompt) for name, prompt in written.items()}
    if written["counterfactual"].answer[: k + 1] != (*base.answer[:k], tokens["counterfactual"]):
        return None  # the change ripples into tokens that are already written, or moves the digit to another token
    digits = {name: digit_of(number, place) for name, number in expected.items()}
    return None if differs and not _are_distinct(feature, digits) else (slot, tokens)


def _token_holding(place: str, prompt: Encoded) -> int | None:
    slots = prompt.names.get(f"answer.{place}")
    return prompt.answer[prompt.slots.index(slots[-1])] if slots else None


def _are_distinct(feature: Feature, by_outcome: dict[str, Any]) -> bool:
    if feature.is_output:
        return by_outcome["counterfactual"] != by_outcome["base"]
    return len({by_outcome[name] for name in ("counterfactual", "base", "source")}) == 3


def decode_outcomes(model: Model, pairs: Sequence[SwapPair], feature: Feature) -> list[dict[str, Any]]:
    """Decode each base's reply under the edits in force, and say which outcomes the whole reply equals."""
    if not _is_digit_feature(feature, pairs[0].base):
        return _decode_text(model, pairs)
    problems: list[Any] = [pair.base.source for pair in pairs]
    rows = []
    for pair, number in zip(pairs, answers(model, problems, **pairs[0].base.format), strict=True):
        outcomes = {name: number == answer for name, answer in pair.answers.items()}
        others_kept = other_digits_kept(str(feature.place), number, pair.answers["base"])
        rows.append({"written": "" if number is None else str(number), **outcomes, "others_kept": others_kept})
    return rows


def _decode_text(model: Model, pairs: Sequence[SwapPair]) -> list[dict[str, Any]]:
    expected = [{name: with_answer(model, pair.base, text) for name, text in pair.answers.items()} for pair in pairs]
    budgets = [max(longest_reply(model, prompt) for prompt in by_outcome.values()) for by_outcome in expected]

    def verdicts(i: int, reply: Sequence[int]) -> dict[str, bool | None]:
        return {name: judge(model, prompt, reply) for name, prompt in expected[i].items()}

    bases = [pair.base for pair in pairs]
    replies = greedy(model, bases, budgets, lambda i, reply: None not in verdicts(i, reply).values(), keep_end=True)
    return [
        {"written": text_after(model, bases[i], reply)} | {name: bool(ok) for name, ok in verdicts(i, reply).items()}
        for i, reply in enumerate(replies)
    ]
