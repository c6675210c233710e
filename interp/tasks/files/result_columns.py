"""What a table's other columns of numbers show: which operation is meant, and whether the rows were read rightly."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from interp.core.errors import InputError, warn
from interp.core.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.files.reading import check_stated, stated_number
from interp.tasks.files.tabular import Table, at

RESULT_NAMES = "answer", "result", "sum", "total", "difference", "product", "target", "solution", "completion", "output"

_OPERATIONS: dict[str, Callable[[int, int], tuple[float, ...]]] = {
    "a sum": lambda a, b: (a + b,),
    "a difference": lambda a, b: (a - b, b - a),
    "a product": lambda a, b: (a * b,),
    "a quotient": lambda a, b: (a // b, round(a / b, 1)) if b else (),
    "a power": lambda a, b: (a**b,) if b < 64 else (),
    "a remainder": lambda a, b: (a % b,) if b else (),
}


def operators_giving(a: int, b: int, result: int | None) -> list[str]:
    return [op for op, value in (("+", a + b), ("-", a - b), ("x", a * b)) if value == result]


def with_operators_of_results(path: PathLike, table: Table, columns: list[int], sums: list[Problem]) -> list[Problem]:
    """Problems with no operator are sums, unless a column holds the results of other operations and none their sums."""
    found: dict[int, list[Any]] = {}
    for i in columns:
        stated = list(map(stated_number, table.column(i)))
        fits = [operators_giving(p.a, p.b, number) for p, number in zip(sums, stated, strict=True)]
        is_flag = set(stated) <= {0, 1, None} and table.name(i) not in (*RESULT_NAMES, None)  # such as a carry
        if not is_flag and all(fits):
            shared = [op for op in "+-x" if all(op in own for own in fits)]
            found[i] = [(shared or own)[0] for own in fits]
    if not found or any(set(ops) == {"+"} for ops in found.values()):
        return sums
    i, ops = next(iter(found.items()))
    if any(other != ops for other in found.values()):
        raise InputError(f"{path}: its columns hold the results of several operations. Add a column op.")
    if table.name(i) not in (*RESULT_NAMES, None):
        warn(f"the column {table.name(i)!r} of {path} does not hold sums, so the operators are read from it.")
    return [replace(problem, op=op) for problem, op in zip(sums, ops, strict=True)]


def check_results(
    path: PathLike, table: Table, columns: list[int], problems: list[Problem], *, operators_given: bool
) -> None:
    """An `answer`, or a column with no name, must be right in every row. Others must not show another operation."""
    confirmed = any([p.answer for p in problems] == list(map(stated_number, table.column(i))) for i in columns)
    for i in columns:
        if table.name(i) == "answer" or (table.name(i) or "0").isdecimal():
            for row, problem, cell in zip(table.rows, problems, table.column(i), strict=True):
                with at(path, row):
                    check_stated(problem, cell.strip())
        elif not confirmed and not (operators_given and table.name(i) not in RESULT_NAMES):
            _check_for_another_operation(path, table, i, problems)


def _check_for_another_operation(path: PathLike, table: Table, i: int, problems: list[Problem]) -> None:
    """Any column but `answer` may be what some model wrote, or a label, so only a pattern in it counts."""
    name, wrong = table.name(i), []
    for row, problem, cell in zip(table.rows, problems, table.column(i), strict=True):
        if cell.strip() and stated_number(cell) != problem.answer:
            number = round(float(cell), 1) if re.fullmatch(r"[0-9]+\.[0-9]+", cell) else stated_number(cell)
            wrong.append((row, problem, number))
    for meaning, results in _OPERATIONS.items():
        fitting = [(row, p, n) for row, p, n in wrong if n in results(p.a, p.b) and n not in (0, 1, p.a, p.b)]
        if fitting and 2 * len(fitting) >= len(problems):
            row, problem, number = fitting[0]
            raise InputError(
                f"{path}, {row.where}: {problem} is {problem.answer}, but the column {name!r} has {number}, which "
                f"is {meaning}. Give each problem's operator in a column op, or remove that one."
            )
    if wrong and name in RESULT_NAMES:
        row, problem, _ = wrong[0]
        if len(wrong) == len(problems) > 1 and name not in ("output", "completion"):
            raise InputError(
                f"{path}, {row.where}: {problem} is {problem.answer}, and in no row does the column {name!r} hold "
                "the answer. If it is not meant to, rename it."
            )
        warn(
            f"in {len(wrong)} of {len(problems)} rows of {path}, the column {name!r} is not the answer: "
            f"on {row.where}, {problem} is {problem.answer}. The true answers are used."
        )
