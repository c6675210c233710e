"""A feature of a problem, and what the answer would be if the model took it from another problem."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from interp.errors import check_choice
from interp.tasks.arithmetic.problem import PLACES, Place, Problem, power, with_digit


@dataclass(frozen=True)
class Feature:
    """A causal hypothesis: the model holds `value` at the position `at`, and writes one digit from it."""

    name: str
    value: Callable[[Problem], Hashable]
    at: str
    """The position where the feature is read and swapped."""
    place: str
    """The digit of the answer that it decides."""
    counterfactual: Callable[[Problem, Problem], int]
    """The answer to the base if this feature alone came from the source."""
    is_output: bool = False
    """True if the feature is that digit itself, so that copying the source's digit is the hypothesis."""

    @classmethod
    def carry(cls, place: Place) -> "Feature":
        """The carry out of `place`, at the slot of the digit that receives it."""
        k = power(place)
        into = PLACES[power(k + 1)]
        return cls(
            f"{PLACES[k]} carry",
            lambda p: p.carry(k),
            f"answer.{into}",
            into,
            lambda base, source: base.answer + (source.carry(k) - base.carry(k)) * 10 ** (k + 1),
        )

    @classmethod
    def operand_digit(cls, operand: str, place: Place) -> "Feature":
        """A digit of `a` or `b`, at its own token."""
        check_choice("operand", operand, "ab")
        name = PLACES[power(place)]

        def counterfactual(base: Problem, source: Problem) -> int:
            return with_operand_digit(base, operand, name, source.digit(name, operand)).answer

        at = f"{operand}.{name}"
        return cls(f"{at} digit", lambda p: p.digit(name, operand), at, name, counterfactual)

    @classmethod
    def answer_digit(cls, place: Place) -> "Feature":
        """A digit of the result, at its slot."""
        name = PLACES[power(place)]
        return cls(
            f"answer.{name} digit",
            lambda p: p.digit(name),
            f"answer.{name}",
            name,
            lambda base, source: with_digit(base.answer, name, source.digit(name)),
            is_output=True,
        )

    def applies_to(self, problem: Problem) -> bool:
        """Whether the problem is a sum that has this feature's digit and position."""
        number, _, place = self.at.partition(".")
        needed = [("answer", self.place), *([(number, place)] if place else [])]
        return problem.op == "+" and all(power(p) < len(str(getattr(problem, n))) for n, p in needed)


def with_operand_digit(problem: Problem, operand: str, place: Place, digit: int) -> Problem:
    changed = with_digit(getattr(problem, operand), place, digit)
    return replace(problem, a=changed) if operand == "a" else replace(problem, b=changed)
