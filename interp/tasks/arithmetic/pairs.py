"""Minimal pairs of sums or of subtractions: the source is the base with one column changed.

Both problems of a pair have operands and answers that are written equally long.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_choice
from interp.core.names import DEFAULT_TEMPLATE
from interp.tasks.arithmetic.places import Place, power, with_digit
from interp.tasks.arithmetic.problem import Operand, Problem, carry_or_borrow
from interp.tasks.arithmetic.scoring import same_shape
from interp.tasks.pairs import Candidates, draw_pairs


@checked
def digit_pairs(
    problems: Iterable[Problem],
    place: Place,
    n: int,
    *,
    operand: Operand = "a",
    flip_carry: bool | None = None,
    keep_digit: bool = False,
    template: str = DEFAULT_TEMPLATE,
    seed: int = 0,
) -> list[tuple[Problem, Problem]]:
    """Pairs whose source is the base with one operand digit changed.

    Args:
        problems: The bases. Each is used once before any is used twice.
        place: The column of the digit that changes.
        n: The most pairs to return.
        operand: The operand whose digit changes.
        flip_carry: True keeps the pairs in which the change flips that column's carry and no other. False keeps
            the pairs in which no carry changes. In a subtraction, borrows take the place of carries.
        keep_digit: Change the other operand's digit too, so that the answer keeps its digit in this column. Then
            a flipped carry is the first difference even in an answer that is written from the ones up.
        template: How the problems will be written. If it pads numbers, shorter ones pair with longer ones.
        seed: Chooses the bases and the new digits.
    """
    k = power(place)

    def fits(base: Problem, source: Problem) -> bool:
        if not same_shape(base, source, template):
            return False
        if flip_carry is None:
            return True
        flipped = [j for j in range(base.width) if carry_or_borrow(base, j) != carry_or_borrow(source, j)]
        return flipped == ([k] if flip_carry else [])

    return draw_pairs(as_list("problems", problems, Problem), n, seed, _column_changed(operand, k, keep_digit), fits)


@checked
def cascade_pairs(
    problems: Iterable[Problem], place: Place, n: int, *, template: str = DEFAULT_TEMPLATE, seed: int = 0
) -> list[tuple[Problem, Problem]]:
    """Pairs in which a change one column down flips the carry, or the borrow, that a column passes on.

    Args:
        problems: The problems to draw bases from. A base's column sums to 9 or, in a subtraction, has equal digits.
        place: The column that passes the carry on.
        n: The most pairs to return.
        template: How the problems will be written. If it pads numbers, shorter ones pair with longer ones.
        seed: Chooses the bases and the new digits.
    """
    k = power(place)
    if k == 0:
        raise InputError("nothing cascades through the ones: no carry comes into that column.")

    def passes_on(problem: Problem) -> bool:
        if problem.op == "-":
            return problem.digit(k, "a") == problem.digit(k, "b")
        return problem.column(k) == 9

    def fits(base: Problem, source: Problem) -> bool:
        return same_shape(base, source, template) and carry_or_borrow(base, k) != carry_or_borrow(source, k)

    bases = list(filter(passes_on, as_list("problems", problems, Problem)))
    return draw_pairs(bases, n, seed, _column_changed("a", k - 1), fits)


def change_operand_digit(problem: Problem, operand: Operand, place: Place, digit: int) -> Problem:
    changed = with_digit(getattr(problem, operand), place, digit)
    return replace(problem, a=changed) if operand == "a" else replace(problem, b=changed)


def _column_changed(operand: Operand, place: Place, keep_digit: bool = False) -> Candidates:
    check_choice("operand", operand, Operand)
    other: Operand = "b" if operand == "a" else "a"

    def candidates(base: Problem, rng: random.Random) -> Iterator[Problem]:
        for digit in rng.sample(range(10), 10):
            source = change_operand_digit(base, operand, place, digit)
            if keep_digit:
                rise = digit - base.digit(place, operand)
                balancing = base.digit(place, other) + (rise if base.op == "-" else -rise)
                source = change_operand_digit(source, other, place, balancing % 10)
            yield source

    return candidates
