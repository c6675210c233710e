"""`Feature`: a variable that a model may use, and the pairs of prompts that can show whether it does."""

import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice, warn
from interp.core.names import DEFAULT_TEMPLATE
from interp.tasks.arithmetic import counterfactuals
from interp.tasks.arithmetic.places import PLACES, Place, digit_of, power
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
        name: What tables and charts call it.
        value: From a prompt or a problem to the feature's value there.
        at: The position where it is read and swapped: a name, or an index.
        place: For problems, the digit of the answer that it decides, which is then scored alone. Without one,
            the first token at which the counterfactual leaves the base's answer is scored.
        counterfactual: From (base, source) to the base's answer if this feature alone came from the source:
            text or tokens for prompts, and a number for problems. By default it is the source's answer.
        is_output: True if the feature is the answer or that digit itself, so that copying the source's is the
            hypothesis and no confound. The default `counterfactual` implies it.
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
        """The carry out of a column, at the slot of the digit that receives it.

        Args:
            place: The column that carries.
        """
        name, above = PLACES[power(place)], PLACES[power(power(place) + 1)]
        counterfactual = partial(counterfactuals.with_carry_of, name)
        return cls(f"{name} carry", lambda p: _problem(p).carry(name), f"answer.{above}", above, counterfactual)

    @classmethod
    @checked
    def borrow(cls, place: Place) -> "Feature":
        """The borrow of a column, at the slot of the digit that it is taken from.

        Args:
            place: The column that borrows.
        """
        name, above = PLACES[power(place)], PLACES[power(power(place) + 1)]
        return cls(
            f"{name} borrow",
            value=lambda p: _problem(p).borrow(name),
            at=f"answer.{above}",
            place=above,
            counterfactual=partial(counterfactuals.with_borrow_of, name),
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
            counterfactual=partial(counterfactuals.with_operand_digit_of, operand, name),
            operators=("+", "-"),
        )

    @classmethod
    @checked
    def answer_digit(cls, place: Place) -> "Feature":
        """A digit of the result, at its slot.

        Args:
            place: The digit's column.
        """
        name = PLACES[power(place)]
        return cls(
            f"answer.{name} digit",
            value=lambda p: _problem(p).digit(name),
            at=f"answer.{name}",
            place=name,
            counterfactual=partial(counterfactuals.with_answer_digit_of, name),
            is_output=True,
            operators=("+", "-"),
        )

    def applies_to(self, problem: Problem | Prompt, *, template: str = DEFAULT_TEMPLATE) -> bool:
        """Whether a problem has this feature's operator, digit and position, or a prompt has an answer.

        Args:
            problem: The problem or the prompt.
            template: How a problem will be written. The zeros that pad a number are digits of it.
        """
        if not isinstance(problem, Problem):
            return getattr(problem, "answer", None) is not None
        number, _, part = str(self.at).partition(".")
        digits_written = as_template(template).digits_written
        needed = [("answer", self.place), (number, part)]
        return problem.op in self.operators and all(
            power(place) < digits_written(of, getattr(problem, of)) for of, place in needed if place and place != "sign"
        )


@checked
def feature_pairs(
    problems: Iterable[Any],
    feature: Feature,
    n: int,
    *,
    same: bool = False,
    sources: Iterable[Any] | None = None,
    template: str = DEFAULT_TEMPLATE,
    seed: int = 0,
) -> list[Pair]:
    """(base, source) pairs in which a feature differs or, as a control, is the same.

    Where it differs, the base's answer, the source's and the counterfactual all differ, so that keeping the
    first, copying the second and using the source's feature can be told apart. If the feature has a `place`,
    they differ in that digit, and the counterfactual changes no other. Paired problems have numbers of the
    same lengths.

    Args:
        problems: The problems or prompts to draw from. Each is a base once before any is twice.
        feature: The feature.
        n: The most pairs to return.
        same: Draw control pairs, which have the same value of the feature and, unless it is the answer, other
            answers.
        sources: Draw the sources from these instead. A model solves a problem more often where it has the feature
            right, so sources that were not filtered for that are the harder test.
        template: How the problems will be written. If it pads numbers, shorter ones pair with longer ones.
        seed: Chooses the pairs.
    """
    listed = as_prompts("problems", problems)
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
    """A swap of more than the feature must show, so the source needs an answer of its own wherever it can have one."""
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


def _problem(prompt: Any) -> Problem:
    if not isinstance(prompt, Problem):
        raise InputError(f"this feature is arithmetic, so it needs a Problem, not the prompt {name_of(prompt)!r}.")
    return prompt
