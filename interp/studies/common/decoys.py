"""Variables that go with a carry or a digit, and could pass for it in a causal test."""

from dataclasses import replace
from typing import Any

import interp


def large_digit(operand: Any, place: str) -> interp.Feature:
    """The model adds one where a single digit is large. That is the carry in about 3 sums of 4."""

    def is_large(problem: interp.Problem) -> int:
        return int(problem.digit(place, operand) >= 5)

    def counterfactual(base: interp.Problem, source: interp.Problem) -> int:
        return base.answer + (is_large(source) - is_large(base)) * 10 ** (interp.PLACES.index(place) + 1)

    name = f"{operand}'s {place} digit is 5 or more"
    return replace(interp.Feature.carry(place), name=name, value=is_large, counterfactual=counterfactual)


def column_sum(place: str) -> interp.Feature:
    """The model holds the sum of a column's two digits, and adds the base's own carry to it later."""

    def counterfactual(base: interp.Problem, source: interp.Problem) -> int:
        digit = (base.digit(place) + source.column(place) - base.column(place)) % 10
        return base.answer + (digit - base.digit(place)) * 10 ** interp.PLACES.index(place)

    return interp.Feature(f"{place} column's sum", lambda p: p.column(place), f"answer.{place}", place, counterfactual)
