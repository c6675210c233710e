"""What arithmetic says the base's answer would be, if one of its variables came from the source."""

from dataclasses import replace

from interp.tasks.arithmetic.places import Place, power, sign, with_digit
from interp.tasks.arithmetic.problem import Operand, Problem


def with_carry_of(place: Place, base: Problem, source: Problem) -> int:
    gained = source.carry(place) - base.carry(place)
    return base.answer + gained * 10 ** (power(place) + 1)


def with_borrow_of(place: Place, base: Problem, source: Problem) -> int:
    lost = source.borrow(place) - base.borrow(place)
    return base.answer - sign(base.answer) * lost * 10 ** (power(place) + 1)


def with_operand_digit_of(operand: Operand, place: Place, base: Problem, source: Problem) -> int:
    return change_operand_digit(base, operand, place, source.digit(place, operand)).answer


def with_answer_digit_of(place: Place, base: Problem, source: Problem) -> int:
    return with_digit(base.answer, place, source.digit(place))


def change_operand_digit(problem: Problem, operand: Operand, place: Place, digit: int) -> Problem:
    changed = with_digit(getattr(problem, operand), place, digit)
    return replace(problem, a=changed) if operand == "a" else replace(problem, b=changed)
