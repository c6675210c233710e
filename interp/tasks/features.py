"""`Feature`: a variable that a model may use, and the pairs of prompts that can show whether it does."""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice, warn
from interp.core.names import DEFAULT_TEMPLATE
from interp.tasks.arithmetic.pairs import change_operand_digit
from interp.tasks.arithmetic.places import PLACES, Place, digit_of, power, sign, with_digit
from interp.tasks.arithmetic.problem import Operand, Operator, Problem
from interp.tasks.arithmetic.scoring import differs_only_at, same_shape
from interp.tasks.arithmetic.templates import as_template
from interp.tasks.pairs import Pair, draw_pairs
from interp.tasks.prompts import Prompt, as_prompts, followed_by, name_of

_SOURCES_TRIED = 200


def _sources_answer(base: Any, source: Any) -> Any:
    return source.answer


@checked
@dataclass(frozen=True)
class Feature:
    """A causal hypothesis: the model holds `value` at the position `at`, and writes its answer from it.

        Feature("country", value=lambda prompt: prompt.part("country"), at="country")

    Args:
        name: The feature's name in tables and charts.
        value: A function that gives the feature's value for a prompt or a problem.
        at: The position where the feature is read and swapped: a name, or an index.
        place: For problems, the answer's digit that the feature decides, which is then scored alone. With no place,
            the first token at which the counterfactual differs from the base's answer is scored.
        counterfactual: A function of (base, source) that gives the base's answer if this feature alone came from the
            source: text or tokens for prompts, and a number for problems. By default it gives the source's answer.
        is_output: True if the feature is the answer itself, or its digit at `place`. Copying the source's answer is
            then the hypothesis, and not a confound. The default `counterfactual` implies True.
        operators: For problems, the operations that have this feature.
    """

    name: str
    value: Callable[[Any], Hashable]
    at: Any
    place: str | None = None
    counterfactual: Callable[[Any, Any], Any] = _sources_answer
    is_output: bool = False
    _: KW_ONLY
    operators: tuple[Operator, ...] = ("+",)

    def __post_init__(self) -> None:
        if self.counterfactual is _sources_answer:
            object.__setattr__(self, "is_output", True)

    @classmethod
    @checked
    def carry(cls, place: Place) -> "Feature":
        """The carry out of a column, at the position that predicts the digit which receives it.

        Args:
            place: The column that carries.
        """
        name, above = PLACES[power(place)], PLACES[power(power(place) + 1)]
        counterfactual = partial(_with_carry_of, name)
        return cls(f"{name} carry", lambda p: _problem(p).carry(name), f"answer.{above}", above, counterfactual)

    @classmethod
    @checked
    def borrow(cls, place: Place) -> "Feature":
        """The borrow of a column, at the position that predicts the digit which it is taken from.

        Args:
            place: The column that borrows.
        """
        name, above = PLACES[power(place)], PLACES[power(power(place) + 1)]
        return cls(
            f"{name} borrow",
            value=lambda p: _problem(p).borrow(name),
            at=f"answer.{above}",
            place=above,
            counterfactual=partial(_with_borrow_of, name),
            operators=("-",),
        )

    @classmethod
    @checked
    def operand_digit(cls, operand: Operand, place: Place) -> "Feature":
        """A digit of an operand, at its own token.

        Args:
            operand: The operand.
            place: The digit's column.
        """
        check_choice("operand", operand, Operand)
        name = PLACES[power(place)]
        return cls(
            f"{operand}.{name} digit",
            value=lambda p: _problem(p).digit(name, operand),
            at=f"{operand}.{name}",
            place=name,
            counterfactual=partial(_with_operand_digit_of, operand, name),
            operators=("+", "-"),
        )

    @classmethod
    @checked
    def answer_digit(cls, place: Place) -> "Feature":
        """A digit of the answer, at the position that predicts it.

        Args:
            place: The digit's column.
        """
        name = PLACES[power(place)]
        return cls(
            f"answer.{name} digit",
            value=lambda p: _problem(p).digit(name),
            at=f"answer.{name}",
            place=name,
            counterfactual=partial(_with_answer_digit_of, name),
            is_output=True,
            operators=("+", "-"),
        )

    def applies_to(self, prompt: Problem | Prompt, *, template: str = DEFAULT_TEMPLATE) -> bool:
        """True for a problem that has this feature's operator, digit and position, or a prompt that has an answer.

        Args:
            prompt: The problem or the prompt.
            template: How a problem will be written. The zeros that pad a number count as its digits.
        """
        if not isinstance(prompt, Problem):
            return getattr(prompt, "answer", None) is not None
        number, _, part = str(self.at).partition(".")
        digits_written = as_template(template).digits_written
        needed = [("answer", self.place), (number, part)]
        return prompt.op in self.operators and all(
            power(place) < digits_written(of, getattr(prompt, of)) for of, place in needed if place and place != "sign"
        )


@checked
def feature_pairs(
    prompts: Iterable[Any],
    feature: Feature,
    n: int,
    *,
    same: bool = False,
    sources: Iterable[Any] | None = None,
    template: str = DEFAULT_TEMPLATE,
    seed: int = 0,
) -> list[Pair]:
    """(base, source) pairs in which a feature differs or, as a control, is the same.

    Where the feature differs, the base's answer, the source's answer and the counterfactual all differ. So a swap that
    does nothing, one that copies the answer and one that moves the feature can be told apart. If the feature has a
    `place`, the three differ in that digit, and the counterfactual changes no other. Paired problems have numbers of
    the same lengths.

    Args:
        prompts: The prompts or problems to draw from. Each is a base once before any is twice.
        feature: The feature.
        n: The most pairs to return.
        same: Draw control pairs. These share the feature's value but, unless the feature is the answer, differ in
            their answers.
        sources: Other prompts to draw the sources from. A model more often has the feature right in problems that it
            solves, so sources that were not filtered for being solved are the harder test.
        template: How the problems will be written. If it pads numbers, shorter ones pair with longer ones.
        seed: Chooses the pairs.
    """
    listed = as_prompts("prompts", prompts)
    usable = [prompt for prompt in listed if feature.applies_to(prompt, template=template)]
    if not any(getattr(prompt, "answer", None) is not None for prompt in listed):
        raise InputError("pairs are chosen by their answers, and these prompts have none. Give each an answer.")
    if all(isinstance(prompt, Problem) and prompt.op not in feature.operators for prompt in listed):
        warn(f"there are no pairs: the {feature.name} has operators={feature.operators}, and no problem has one.")

    offered = listed if sources is None else as_prompts("sources", sources)
    offered = [prompt for prompt in offered if feature.applies_to(prompt, template=template)]

    def candidates(base: Any, rng: random.Random) -> Iterator[Any]:
        return (rng.choice(offered) for _ in range(_SOURCES_TRIED if offered else 0))

    def fits(base: Any, source: Any) -> bool:
        if isinstance(base, Problem) and not same_shape(base, source, template):
            return False
        return _is_control(feature, base, source) if same else _tells_apart(feature, base, source, template)

    return draw_pairs(usable, n, seed, candidates, fits)


def _is_control(feature: Feature, base: Any, source: Any) -> bool:
    """True if the feature is the same and, where possible, the answers differ, so that a wider swap would show."""
    if feature.value(base) != feature.value(source):
        return False
    if feature.place and isinstance(base, Problem) and not feature.is_output:
        return base.digit(feature.place) != source.digit(feature.place)
    return base.answer != source.answer or (feature.is_output and not feature.place)


def _tells_apart(feature: Feature, base: Any, source: Any, template: str) -> bool:
    if feature.value(base) == feature.value(source):
        return False
    counterfactual = feature.counterfactual(base, source)
    if not isinstance(base, Problem):
        counterfactual = followed_by(base, counterfactual).answer
    outcomes = [base.answer, source.answer, counterfactual]
    if feature.place and isinstance(base, Problem):
        if not differs_only_at(feature.place, counterfactual, base.answer, template):
            return False
        if feature.is_output and counterfactual == source.answer:
            return False  # a swap of the one digit would look like a swap of them all
        outcomes = [digit_of(number, feature.place) for number in outcomes]
    kept, copied, used = outcomes
    return kept not in (copied, used) and (feature.is_output or used != copied)


def _with_carry_of(place: Place, base: Problem, source: Problem) -> int:
    gained = source.carry(place) - base.carry(place)
    return base.answer + gained * 10 ** (power(place) + 1)


def _with_borrow_of(place: Place, base: Problem, source: Problem) -> int:
    lost = source.borrow(place) - base.borrow(place)
    return base.answer - sign(base.answer) * lost * 10 ** (power(place) + 1)


def _with_operand_digit_of(operand: Operand, place: Place, base: Problem, source: Problem) -> int:
    return change_operand_digit(base, operand, place, source.digit(place, operand)).answer


def _with_answer_digit_of(place: Place, base: Problem, source: Problem) -> int:
    return with_digit(base.answer, place, source.digit(place))


def _problem(prompt: Any) -> Problem:
    if not isinstance(prompt, Problem):
        raise InputError(f"this feature is arithmetic, so it needs a Problem, not the prompt {name_of(prompt)!r}.")
    return prompt
