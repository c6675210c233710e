"""Judging answers by their digits: which digit a swap should change, and how a wrong answer is wrong."""

from interp.tasks.arithmetic.places import Place, digit_of, n_digits, sign, with_digit
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.templates import as_template


def same_shape(base: Problem, source: Problem, template: str) -> bool:
    """Whether two problems have one operator, answers of one sign, and numbers that are written equally long."""
    digits_written = as_template(template).digits_written

    def shape(problem: Problem) -> tuple[object, ...]:
        lengths = [digits_written(field, getattr(problem, field)) for field in ("a", "b", "answer")]
        return problem.op, sign(problem.answer), lengths

    return shape(base) == shape(source)


def differs_only_at(place: Place, number: int, answer: int, template: str) -> bool:
    """True if `number` has the answer's sign, written length and digits, except perhaps the digit at `place`."""
    digits_written = as_template(template).digits_written
    same_form = sign(number) == sign(answer) and digits_written("answer", number) == digits_written("answer", answer)
    return same_form and number == with_digit(answer, place, digit_of(number, place))


def other_digits_kept(place: Place, written: int | None, answer: int) -> bool:
    return written is not None and with_digit(written, place, digit_of(answer, place)) == answer


def is_one_carry_off(written: int | None, answer: int) -> bool:
    """Whether a number misses the answer by exactly 10, 100 or a higher power of ten."""
    if written is None:
        return False
    miss = abs(written - answer)
    return miss >= 10 and miss == 10 ** (n_digits(miss) - 1)


def by_carry(problem: Problem) -> str:
    """A problem's group in a table: whether any of its columns carries, or borrows."""
    if problem.op == "-":
        return "borrow" if problem.n_borrows else "no borrow"
    return "carry" if problem.op == "+" and problem.n_carries else "no carry"


def one_hot_operands(problems: list[Problem]) -> list[list[bool]]:
    """The operands' digits as features: what a probe could read from the prompt with no model at all."""
    places = range(max(problem.width for problem in problems))
    rows = []
    for problem in problems:
        digits = [digit_of(operand, place) for operand in (problem.a, problem.b) for place in places]
        rows.append([digit == value for digit in digits for value in range(10)])
    return rows
