"""Wrong answers to sums, sorted by kind and by the column that decides the carry."""

from collections.abc import Mapping

import pandas as pd

import interp
from interp.studies.common.addition import CARRY_IN, NO_CARRY_IN, carry_in, carrying_places, places

MISSED, SPURIOUS, OTHER, LENGTH = KINDS = ("missed carry", "spurious carry", "other wrong digit", "wrong length")

Written = Mapping[interp.Problem, int | None]
"""The number that the model writes for each sum, or None if it writes none."""


def mistake(problem: interp.Problem, written: int | None, template: str) -> dict[str, object]:
    """The `kind` of a wrong answer, by the first wrong digit that is written: later ones may only follow from it.

    `off_by_one` is the control for the carry errors: the digit is one off, but in the direction that no carry explains.
    """
    wrong_length: dict[str, object] = {"kind": LENGTH, "digit": None, "off_by_one": False}
    if written is None or written < 0:
        return wrong_length

    def error_from(place: str) -> int:
        unit = 10 ** interp.PLACES.index(place)
        return written // unit - problem.answer // unit

    same_length = is_as_long(problem, written, template)
    if same_length:
        spans = problem.prompt(template).answer_spans
        in_order = sorted((place for place in interp.PLACES if place in spans), key=spans.__getitem__)
        place = next(place for place in in_order if error_from(place) % 10)
    else:  # a carry into the top digit can still explain it, as in 1098 for 998
        place = places([problem])[-1]
        if abs(error_from(place)) != 1:
            return wrong_length

    error, receives = error_from(place) % 10, carry_in(problem, place)
    if place != "ones" and error == (9 if receives else 1):
        return {"kind": MISSED if receives else SPURIOUS, "digit": place, "off_by_one": False}
    if same_length:
        return {"kind": OTHER, "digit": place, "off_by_one": error in (1, 9)}
    return wrong_length | {"off_by_one": True}


def is_as_long(problem: interp.Problem, written: int, template: str) -> bool:
    return len(str(problem.prompt(template, answer=written).answer)) == len(str(problem.prompt(template).answer))


def list_mistakes(written: Written, template: str) -> pd.DataFrame:
    rows = [
        {"problem": str(problem), "answer": problem.answer, "written": number, "cascade": has_cascade(problem)}
        | mistake(problem, number, template)
        for problem, number in written.items()
        if number != problem.answer
    ]
    columns = ["problem", "answer", "written", "cascade", "kind", "digit", "off_by_one"]
    return pd.DataFrame(rows, columns=columns).astype({"written": "string"})  # it may be missing, or of any length


def has_cascade(problem: interp.Problem) -> bool:
    """Whether some column carries only because a carry comes into it."""
    return any(problem.column(place) == 9 and carry_in(problem, place) for place in places([problem]))


def share_of(mistakes: pd.DataFrame, which: pd.Series) -> dict[str, float]:
    """A share of the wrong answers, with its interval. `a+b` and `b+a` are one group."""
    return interp.intervals.rate("share", which, groups=[frozenset(text.split("+")) for text in mistakes.problem])


def by_kind(mistakes: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {"kind": kind, "n": int((mistakes.kind == kind).sum())} | share_of(mistakes, mistakes.kind == kind)
        for kind in KINDS
    )


def by_column_sum(written: Written, mistakes: pd.DataFrame) -> pd.DataFrame:
    """How often the digit that receives a column's carry is the first wrong one, and how often the answer is wrong."""
    first_wrong = dict(zip(mistakes.problem, mistakes.digit, strict=True))
    rows = []
    for place in carrying_places(list(written)):
        above = interp.Feature.carry(place).place
        outcomes = pd.DataFrame(
            [
                (p.column(place), carry_in(p, place), first_wrong.get(str(p)) == above, written[p] != p.answer)
                for p in written
            ],
            columns=["column_sum", "carry_in", "digit_wrong", "wrong"],
        ).assign(problem=list(written))
        for (column, incoming), cell in outcomes.groupby(["column_sum", "carry_in"]):
            row = {"place": place, "column_sum": column, "carry_in": CARRY_IN if incoming else NO_CARRY_IN}
            row |= {"n": len(cell)} | interp.intervals.rate("digit_wrong", cell.digit_wrong, groups=cell.problem)
            rows.append(row | interp.intervals.rate("wrong", cell.wrong, prefix="wrong_", groups=cell.problem))
    return pd.DataFrame(rows)


def by_cascade(written: Written) -> pd.DataFrame:
    rows = []
    for cascade in (True, False):
        problems = [problem for problem in written if has_cascade(problem) == cascade]
        wrong = [written[problem] != problem.answer for problem in problems]
        row = {"cascade": cascade, "n": len(wrong), "n_wrong": sum(wrong)}
        rows.append(row | interp.intervals.rate("wrong", wrong, groups=problems))
    return pd.DataFrame(rows)
