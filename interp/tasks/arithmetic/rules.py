"""The rules that a neuron may follow in arithmetic: a range, a residue, a digit pattern or a carry."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from interp.core.arguments import checked
from interp.core.errors import as_list
from interp.tasks.arithmetic.places import PLACES, digit_of, n_digits
from interp.tasks.arithmetic.problem import Problem, carry_or_borrow

_NUMBERS: dict[str, Callable[[Problem], int]] = {
    "the result": lambda problem: problem.answer,
    "a": lambda problem: problem.a,
    "b": lambda problem: problem.b,
    "the smaller operand": lambda problem: min(problem.a, problem.b),
    "the larger operand": lambda problem: max(problem.a, problem.b),
}
_PAIRS = {
    "a and b": ("a", "b"),
    "the smaller and larger operand": ("the smaller operand", "the larger operand"),
}
_ORDER = "which operand is larger"
_SHORT_PERIODS, _LONG_PERIODS = (2, 5, 10), (20, 25, 50, 100)
_KNOTS, _KNOTS_OF_A_PAIR = 24, 8
_HARMONICS, _HARMONICS_OF_A_PAIR = 9, 3


@dataclass(frozen=True)
class ArithmeticRule:
    """What a neuron may depend on. Called with a problem, it gives a class or an array of features.

    Args:
        variable: The function that gives them.
        family: The name of a broader rule that contains this one, such as `the operands' last digits`.
        period: The rule repeats when this is added to an operand, so a plot of the operands modulo it shows the rule.
            It is None for a rule that does not repeat.
        is_sorted: Whether it takes the operands as the smaller and the larger, and not as a and b.
    """

    variable: Callable[[Problem], Any]
    family: str
    period: int | None = None
    is_sorted: bool = False

    def __call__(self, problem: Problem) -> Any:
        return self.variable(problem)


@checked
def arithmetic_rules(problems: Iterable[Problem]) -> dict[str, ArithmeticRule]:
    """About 80 rules for `fit_rules`, by name. Each says what a neuron depends on, and leaves the shape to the fit.

    The numbers are the result, a, b, and the smaller and the larger operand. A rule takes one number or both operands:

    - Its *range*: a smooth function of its size.
    - Its residue *mod* 2, 5 or 10: any function of that residue.
    - Its residue *mod* 20, 25, 50 or 100: a smooth function, with no period of 10 or less, and so blind to the ones.
    - Its *digit* at one place, or one number's *last two digits*: any function of them.

    The other rules are each column's sum, its carry or borrow, the next column's digits together with that carry,
    and which operand is larger.

    Args:
        problems: The problems that the rules will be fitted on. They set the ranges and the places.
    """
    listed = as_list("problems", problems, Problem)
    spans = {name: (min(map(number, listed)), max(map(number, listed))) for name, number in _NUMBERS.items()}
    rules = {_ORDER: ArithmeticRule(lambda problem: problem.a > problem.b, _ORDER)}
    for subject, names in ({name: (name,) for name in _NUMBERS} | _PAIRS).items():
        rules |= _rules_about(subject, {name: spans[name] for name in names})

    operators = {problem.op for problem in listed}
    if operators in ({"+"}, {"-"}):
        word, width = "carry" if "+" in operators else "borrow", max(problem.width for problem in listed)
        for k, place in enumerate(PLACES[:width]):
            period, family = 10 ** (k + 1), f"the {place} column and its {word}"
            rules[f"{word} of the {place}"] = ArithmeticRule(partial(carry_or_borrow, place=k), family, period)
            if word == "carry":
                rules[f"sum of the {place} column"] = ArithmeticRule(partial(Problem.column, place=k), family, period)
            if k:
                name = f"{place} digits with their incoming {word}"
                rules[name] = ArithmeticRule(partial(_column_and_carry, k=k), f"the {name}", period)
    return rules


def _rules_about(subject: str, spans: dict[str, tuple[int, int]]) -> dict[str, ArithmeticRule]:
    """The rules of one number or of two together, given each one's least and greatest value."""
    numbers, is_pair = [_NUMBERS[name] for name in spans], len(spans) > 1
    largest, s = max(abs(end) for span in spans.values() for end in span), "s" * is_pair
    is_sorted = subject.endswith("operand")

    def rule(variable: Callable[[Problem], Any], period: int | None) -> ArithmeticRule:
        whose, plural = ("the result's", "") if subject == "the result" else ("the operands'", "s")
        if period is None or period > largest:
            return ArithmeticRule(variable, f"{whose} size{plural}", None, is_sorted)
        digits = n_digits(period - 1)
        family = f"{whose} last digit{plural}" if period <= 10 else f"{whose} residue{plural} mod {10**digits}"
        return ArithmeticRule(variable, family, period, is_sorted)

    def any_function(part: Callable[[int], int], period: int) -> ArithmeticRule:
        return rule(lambda problem: tuple(part(number(problem)) for number in numbers), period)

    def smooth(bases: list[Callable[[int], np.ndarray]], period: int | None) -> ArithmeticRule:
        def features(problem: Problem) -> np.ndarray:
            first, *second = (basis(number(problem)) for basis, number in zip(bases, numbers, strict=True))
            return np.outer(first, *second).ravel() if second else first

        return rule(features, period)

    knots, harmonics = (_KNOTS_OF_A_PAIR, _HARMONICS_OF_A_PAIR) if is_pair else (_KNOTS, _HARMONICS)
    rules = {f"range{s} of {subject}": smooth([partial(_tents, *span, knots) for span in spans.values()], None)}
    for period in (*_SHORT_PERIODS, *(one for one in _LONG_PERIODS if 2 * one <= largest)):
        if period in _SHORT_PERIODS:
            rules[f"{subject} mod {period}"] = any_function(period.__rmod__, period)
        else:
            rules[f"{subject} mod {period}"] = smooth([partial(_waves, period, harmonics)] * len(spans), period)
    for k in range(1, min(n_digits(largest), len(PLACES))):
        rules[f"{PLACES[k]} digit{s} of {subject}"] = any_function(partial(digit_of, place=k), 10 ** (k + 1))
    if not is_pair and largest >= 200:
        rules[f"last two digits of {subject}"] = any_function((100).__rmod__, 100)
    return rules


def _tents(least: int, greatest: int, knots: int, number: int) -> np.ndarray:
    """The basis of functions that are straight between evenly spaced knots."""
    place = (number - least) / max(1, greatest - least) * (knots - 1)
    return np.maximum(0, 1 - np.abs(place - np.arange(knots)))


def _waves(period: int, harmonics: int, number: int) -> np.ndarray:
    """A constant, and the first harmonics of a period, as long as their own periods are over 10."""
    angles = 2 * math.pi * (number % period) / period * np.arange(1, min(harmonics, (period - 1) // 10) + 1)
    return np.concatenate([[1], np.cos(angles), np.sin(angles)])


def _column_and_carry(problem: Problem, k: int) -> tuple[int, ...]:
    return digit_of(problem.a, k), digit_of(problem.b, k), carry_or_borrow(problem, k - 1)
