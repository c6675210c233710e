"""Whether the model writes a digit with a carry or without one, under edits at that digit's position."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

import interp
from interp.studies.common.causal import SplitSums


def with_other_carry(problem: interp.Problem, place: str) -> int:
    """The answer if this place's carry were the opposite one."""
    return problem.answer + (1 - 2 * problem.carry(place)) * 10 ** (interp.PLACES.index(place) + 1)


def whose_carry_moves_one_digit(problems: Iterable[interp.Problem], place: str) -> list[interp.Problem]:
    """The problems in which the other carry would change the receiving digit alone, and leave the length as it is."""
    above = interp.PLACES[interp.PLACES.index(place) + 1]
    return [problem for problem in problems if 1 <= problem.digit(above) - problem.carry(place) <= 8]


def prefers_a_carry(
    sums: SplitSums, place: str, problems: Sequence[interp.Problem], variants: Mapping[Any, Any]
) -> pd.DataFrame:
    """A row for each problem and a column for each variant: whether the digit with a carry is likelier than without."""
    options: dict[str, Any] = {"metric": "logit-diff", **sums.settings.format}
    against = [with_other_carry(problem, place) for problem in problems]
    measured = interp.patching.measure(
        sums.model, problems, dict(enumerate(variants.values())), against=against, **options
    )
    is_right = measured.tables["prompts"].pivot(index="prompt", columns="variant", values="value") > 0
    carries = is_right.eq([bool(problem.carry(place)) for problem in problems], axis=0)
    return carries.set_axis(list(variants), axis=1)
