"""Rival hypotheses about what a model holds about a column when it writes the digit above."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from interp.core.arguments import checked
from interp.tasks.arithmetic.places import power
from interp.tasks.arithmetic.problem import Problem


@checked
@dataclass(frozen=True)
class Account:
    """A hypothesis about which variable the carry's direction holds. `compare_accounts` tests it against others.

        Account("larger digit", lambda p, place: max(p.digit(place, "a"), p.digit(place, "b")), graded=True)

    Args:
        name: The hypothesis's name in tables and charts.
        value: A function of a problem and the carrying column's name, such as `tens`, that gives the variable.
        graded: True if the value is an amount, which is fitted with a line. Otherwise each value is a class with a
            level of its own.
    """

    name: str
    value: Callable[[Problem, str], Any]
    _: KW_ONLY
    graded: bool = False


def _three_way(problem: Problem, place: str) -> str:
    column = problem.column(place)
    return "depends on the carry in" if column == 9 else "always carries" if column > 9 else "never carries"


def _potential(problem: Problem, place: str) -> float:
    """The sum of this column and all lower ones, scaled so that its whole part is the carry."""
    unit = 10 ** (power(place) + 1)
    return (problem.a % unit + problem.b % unit) / unit


ACCOUNTS = (
    Account("carry", lambda problem, place: problem.carry(place)),
    Account("lookahead", lambda problem, place: problem.column(place) >= 10),
    Account("three-way", _three_way),
    Account("column-sum", lambda problem, place: problem.column(place), graded=True),
    Account("potential", _potential, graded=True),
    Account("decoy", lambda problem, place: problem.digit(place, "b") >= 5),
)
