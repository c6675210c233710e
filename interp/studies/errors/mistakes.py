"""Wrong answers to sums, sorted by size, by kind and by the column that decides the carry."""

from collections import Counter
from collections.abc import Mapping

import pandas as pd

import interp
from interp.studies.common.addition import CARRY_IN, NO_CARRY_IN, carry_in, carrying_places, places
from interp.studies.common.causal import FEWEST
from interp.studies.common.phrases import listed, percent

MISSED, SPURIOUS, OTHER, LENGTH = KINDS = ("missed carry", "spurious carry", "other wrong digit", "wrong length")

Written = Mapping[interp.Problem, int | None]
"""The number that the model writes for each sum, or None if it writes none."""
Tables = Mapping[str, pd.DataFrame]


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


def one_token_mistake(problem: interp.Problem, written: int | None, template: str) -> dict[str, object]:
    """Like `mistake`, for digits that are written all at once. None comes first, so a carry must explain all of it."""
    if written is None or written < 0:
        return mistake(problem, written, template)
    difference = written - problem.answer
    zeros = len(str(difference)) - len(str(difference).rstrip("0"))
    if zeros < len(str(problem.answer)) and abs(difference) == 10**zeros:
        place, receives = interp.PLACES[zeros], carry_in(problem, interp.PLACES[zeros])
        if zeros and (difference < 0) == receives:
            return {"kind": MISSED if receives else SPURIOUS, "digit": place, "off_by_one": False}
        return {"kind": OTHER, "digit": place, "off_by_one": zeros > 0}
    if is_as_long(problem, written, template):
        return {"kind": OTHER, "digit": interp.PLACES[zeros], "off_by_one": False}
    return {"kind": LENGTH, "digit": None, "off_by_one": False}


def is_as_long(problem: interp.Problem, written: int, template: str) -> bool:
    return len(str(problem.prompt(template, answer=written).answer)) == len(str(problem.prompt(template).answer))


def list_mistakes(written: Written, template: str, one_token: bool = False) -> pd.DataFrame:
    sort = one_token_mistake if one_token else mistake
    rows = [
        {
            "problem": str(problem),
            "answer": problem.answer,
            "written": None if number is None else str(number),
            "cascade": has_cascade(problem),
        }
        | sort(problem, number, template)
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


def by_size(written: Written) -> pd.DataFrame:
    """How often each `difference` occurs, which is the number written less the true one. The commonest comes first."""
    sizes = Counter(number - p.answer for p, number in written.items() if number is not None and number != p.answer)
    rows = sorted((one for one in sizes.items() if abs(one[0]) < 2**63), key=lambda one: (-one[1], abs(one[0]), one[0]))
    return pd.DataFrame(rows, columns=["difference", "n"], dtype="int64")


def by_column_sum(written: Written, mistakes: pd.DataFrame) -> pd.DataFrame:
    """How often the digit that receives a column's carry is the wrong one, and how often the answer is wrong.

    Of several wrong digits, that is the first written or, within one token, the lowest.
    """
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


def sort_mistakes(written: Written, template: str, one_token: bool) -> dict[str, pd.DataFrame]:
    wrong = list_mistakes(written, template, one_token)
    tables = {"mistakes": wrong, "sizes": by_size(written), "kinds": by_kind(wrong)}
    return tables | {"column-sums": by_column_sum(written, wrong), "cascades": by_cascade(written)}


def which_digit(one_token: object) -> str:
    """The word for the wrong digit that a mistake is sorted by."""
    return "lowest" if one_token else "first"


def findings(tables: Tables, one_token: bool) -> list[str]:
    which = which_digit(one_token)
    if len(tables["mistakes"]) < FEWEST:
        return [about_the_kinds(tables)]
    return [about_the_kinds(tables), about_the_sizes(tables), about_the_columns(tables, which)]


def about_the_sizes(tables: Tables) -> str:
    sizes, n = tables["sizes"], len(tables["mistakes"])
    if sizes.empty:
        return "No wrong answer is a number."
    commonest = listed(f"{row.difference:+} ({row.n})" for row in sizes.head(4).itertuples())
    right_digit = sizes.n[sizes.difference % 10 == 0].sum()
    return f"The commonest errors are of {commonest}. In {right_digit} of all {n}, the last digit is right."


def about_the_kinds(tables: Tables) -> str:
    wrong, n = tables["mistakes"], tables["cascades"].n.sum()
    if wrong.empty:
        return f"None of {n} answers is wrong."
    kinds = ", ".join(f"{row.kind} {row.n}" for row in tables["kinds"].itertuples())
    return (
        f"Of {n} answers, {len(wrong)} are wrong. By their first wrong token: {kinds}. The control, a digit that "
        f"is one off in a way that no carry explains, occurs in {wrong.off_by_one.sum()}."
    )


def about_the_columns(tables: Tables, which: str) -> str:
    cascades, others = tables["cascades"].itertuples()
    parts = []
    for place, rows in tables["column-sums"].groupby("place", sort=False):
        near = rows.column_sum.between(8, 10)
        wrong = rows.n * rows.digit_wrong
        if near.any() and not near.all():
            rates = [wrong[some].sum() / rows.n[some].sum() for some in (near, ~near)]
            parts.append(
                f"The digit above the {place} is the {which} wrong one in {percent(rates[0])} of sums whose {place} "
                f"column makes 8 to 10, and in {percent(rates[1])} of the rest."
            )
    if cascades.n and others.n:
        parts.append(
            f"Cascades, where a 9 passes a carry on, are {cascades.n_wrong} of the {len(tables['mistakes'])} wrong "
            f"answers: {percent(cascades.wrong)} of {cascades.n} cascades are wrong, and {percent(others.wrong)} of "
            "other sums."
        )
    return " ".join(parts) or "The sums are too alike to compare their columns."


def charts(tables: Tables, one_token: bool) -> list[interp.charts.Chart]:
    which = which_digit(one_token)
    labels = {
        "share": "share of the wrong answers",
        "column_sum": "the column's sum",
        "digit_wrong": f"the digit above is the {which} wrong one",
        "n": "wrong answers",
    }
    by_column = interp.charts.Curves(
        name="column-sums",
        table="column-sums",
        x="column_sum",
        y="digit_wrong",
        hue=["carry_in"],
        panels=["place"],
        title="Errors by the sum of the carrying column",
        labels=labels,
    )
    if tables["sizes"].empty:
        return [by_column]
    sizes = interp.charts.Bars(
        name="sizes",
        table="sizes",
        x="difference",
        y="n",
        where={"difference": tables["sizes"].difference.head(12).tolist()},
        title="The commonest errors",
        labels=labels | {"difference": "the number written, less the true answer"},
    )
    title = "Wrong answers, by their first wrong token"
    return [
        sizes,
        by_column,
        interp.charts.Dots(name="kinds", table="kinds", x="share", y="kind", title=title, labels=labels),
    ]
