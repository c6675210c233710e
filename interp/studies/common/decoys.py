"""Variables that go with a carry, a borrow or a digit, and could pass for it in a causal test."""

from dataclasses import replace
from typing import Any

import interp


def large_digit(operand: Any, place: str, op: str = "+") -> interp.Feature:
    """The decoy that one digit is 5 or more. It agrees with the carry, or the borrow, about 3 times in 4."""
    step = 10 ** (interp.PLACES.index(place) + 1) * (-1 if op + operand == "-b" else 1)

    def is_large(problem: interp.Problem) -> int:
        return int(problem.digit(place, operand) >= 5)

    def counterfactual(base: interp.Problem, source: interp.Problem) -> int:
        return base.answer + (is_large(source) - is_large(base)) * step

    real = interp.Feature.borrow(place) if op == "-" else interp.Feature.carry(place)
    return replace(real, name=f"{operand}'s {place} digit is 5 or more", value=is_large, counterfactual=counterfactual)


def column_sum(place: str) -> interp.Feature:
    """The decoy that the model holds the sum of a column's two digits, and adds the base's own carry later."""

    def counterfactual(base: interp.Problem, source: interp.Problem) -> int:
        digit = (base.digit(place) + source.column(place) - base.column(place)) % 10
        return base.answer + (digit - base.digit(place)) * 10 ** interp.PLACES.index(place)

    return interp.Feature(f"{place} column's sum", lambda p: p.column(place), f"answer.{place}", place, counterfactual)
