"""Problems from a table: which columns hold the operands, the operator, the question and the result."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from interp.core.errors import InputError, warn
from interp.core.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.wording import OTHER, operator_named, wording
from interp.tasks.files.reading import Question, check_stated, question_in, stated_number, whole_number
from interp.tasks.files.result_columns import (
    RESULT_NAMES,
    check_results,
    operators_giving,
    with_operators_of_results,
)
from interp.tasks.files.tabular import Row, Table, at, is_number

_STEMS = "operand op num number n x addend summand term arg input value val int integer factor"
_FORMS = ("{}0", "{}1"), ("{}1", "{}2"), ("{}a", "{}b"), ("first{}", "second{}"), ("left{}", "right{}")
_OPERANDS = [
    ("a", "b"),
    *((first.format(stem), second.format(stem)) for stem in _STEMS.split() for first, second in _FORMS),
    *[("x", "y"), ("first", "second"), ("left", "right"), ("lhs", "rhs"), ("augend", "addend")],
    *[("minuend", "subtrahend"), ("multiplicand", "multiplier"), ("dividend", "divisor")],
]
_IMPLIED = {"minuend": "-", "multiplicand": "x", "factor": "x", "dividend": OTHER}
_OPERATOR = "op", "operator", "operation"
_MAYBE_OPERATOR = "sign|symbol|task|type|kind|mode|category|op(s|type|name|str|code|sym.*|era.*)"
_THIRD = {("a", "b"): "c", ("x", "y"): "z"}
_QUESTION = "problem question expression equation prompt input context instruction query text".split()  # noqa: SIM905


def is_known(name: str) -> bool:
    return name.removesuffix("s") in (*_QUESTION, *RESULT_NAMES) or any(name in pair for pair in _OPERANDS)


def names_operands(names: Sequence[str]) -> tuple[str, str] | None:
    return next((pair for pair in _OPERANDS if set(pair) <= set(names)), None)


def names_question(names: Sequence[str]) -> bool:
    return any(name.removesuffix("s") in _QUESTION for name in names)


@dataclass(frozen=True)
class _Roles:
    operands: tuple[int, int] | None
    questions: list[int]
    """Without operands, the first is the problem. Beside them, any may show the operator."""
    operator: list[int]
    results: list[int]
    """Every other column of numbers. Any of them may show which operation is meant."""


def problems_in(path: PathLike, table: Table) -> list[Problem]:
    if not table.rows:
        return []
    with at(path):
        roles = _roles(table)
    problems, said = [], []
    for row in table.rows:
        with at(path, row):
            problem, says_operator = _problem(table, roles, replace(row, cells=row.cells + [""] * table.width))
        problems.append(problem)
        said.append(says_operator)
    if not any(said):
        problems = with_operators_of_results(path, table, roles.results, problems)
    check_results(path, table, roles.results, problems, operators_given=all(said))
    return problems


def _roles(table: Table) -> _Roles:
    names, columns = table.names or [], table.data_columns()
    pair = names_operands(names)
    if repeated := [name for name in (*(pair or ()), *_OPERATOR) if names.count(name) > 1]:
        raise InputError(f"the column {repeated[0]!r} occurs twice.")
    if pair and pair[1][-1].isdigit() and (third := f"{pair[1][:-1]}{int(pair[1][-1]) + 1}") in names:
        raise InputError(f"the column {third!r} looks like a third operand, and a problem has two.")

    def mostly(test: Callable[[str], object]) -> list[int]:
        sample = replace(table, rows=table.rows[:200])
        return [i for i in columns if 2 * sum(bool(test(cell)) for cell in sample.column(i)) >= len(sample.rows)]

    operands = (names.index(pair[0]), names.index(pair[1])) if pair else None
    numbers = mostly(lambda cell: is_number(cell) or (stated_number(cell) is not None and not is_question(cell)))
    named = [i for i in columns if names_question([table.name(i) or ""])]
    questions = mostly(is_question)
    if len(questions) > 1:  # a free wording of the problem often stands beside a plain one
        questions.sort(key=lambda i: (i not in named, not all(map(is_question, table.column(i)))))
    if operands and questions and not _holds_operands(table, operands, questions[0], numbers, named):
        operands = None
    if not operands and (asked := questions or named):
        if len(questions) > 1 and not table.names:
            raise InputError("there are several problems in a row. Write one a line.")
        later = [i for i in numbers if table.names or i > asked[0]]
        return _Roles(None, asked, [], _with_answer(table, later if table.names else later[:1]))
    if not operands:
        operands, numbers = _unnamed_operands(table, mostly(is_number))

    def holds_operators(i: int) -> bool:
        """Where none is expected, a column of notes, or of `-` or `x` alone, may be the user's own."""
        expected = not table.names or re.fullmatch(_MAYBE_OPERATOR, names[i]) or min(operands) < i < max(operands)
        cells = set(table.column(i)) - {""}
        return bool(expected) or (all(map(operator_named, cells)) and not cells <= {"-", "x", "X", "*"})

    operator = [i for i in columns if table.name(i) in _OPERATOR]
    operator = operator or list(filter(holds_operators, mostly(operator_named)))[:1]
    results = [i for i in numbers if i not in (*operands, *operator)]
    if pair and _THIRD.get(pair) in names:
        _check_not_added(table, (*operands, names.index(_THIRD[pair])), results)
    return _Roles(operands, list(dict.fromkeys([*named, *questions])), operator, _with_answer(table, results))


def _check_not_added(table: Table, terms: tuple[int, ...], results: list[int]) -> None:
    """A column `c` is usually the result. Where another holds a + b + c, it is a third operand."""
    rows = zip(*(map(stated_number, table.column(i)) for i in terms), strict=True)
    totals = [sum(row) if all(row) else None for row in rows]
    for i in results:
        fits = [total == stated_number(cell) for total, cell in zip(totals, table.column(i), strict=True) if total]
        if fits and all(fits):
            raise InputError(f"the column {table.name(i)!r} adds up three operands, and a problem has two.")


def _holds_operands(table: Table, pair: tuple[int, int], question: int, numbers: list[int], named: list[int]) -> bool:
    """Beside a question, `x` and `y` may be it and its answer, and `A`, `B` and `C` may be choices."""
    if not set(pair) <= set(numbers):
        return False
    cells = table.rows[0].cells + [""] * table.width
    may_be_choices = "c" in (table.names or ()) and question < min(pair)
    are_usual = [table.name(i) for i in pair] == ["a", "b"] and not may_be_choices
    with suppress(InputError):
        if (question in named or not are_usual) and (asked := question_in(cells[question])):
            return {asked.problem.a, asked.problem.b} == {stated_number(cells[i]) for i in pair}
    return True


def _with_answer(table: Table, results: list[int]) -> list[int]:
    return list(dict.fromkeys([*(i for i in range(table.width) if table.name(i) == "answer"), *results]))


def is_question(cell: str) -> bool:
    """Even one that cannot be studied, such as a division."""
    try:
        return question_in(cell) is not None
    except InputError:
        return True


def _unnamed_operands(table: Table, numbers: list[int]) -> tuple[tuple[int, int], list[int]]:
    """The first two columns of numbers, after any that counts the rows. A third must be their result."""
    candidates = [i for i in numbers if table.name(i) not in RESULT_NAMES]
    if len(candidates) > 2 and table.counts_rows(candidates[0]):
        rows = zip(*(map(stated_number, table.column(i)) for i in candidates[:3]), strict=True)
        add_up = sum(None not in row and bool(operators_giving(*row)) for row in rows)
        if len(candidates) > 3 or 2 * add_up <= len(table.rows):
            numbers, candidates = [i for i in numbers if i != candidates[0]], candidates[1:]
    if len(candidates) not in (2, 3):
        raise InputError(
            "cannot tell which columns hold the problems. Name the operands' columns a and b, or write lines "
            "like 123 + 456."
        )
    if table.names and not all(name.isdecimal() for name in table.names if name):
        first, second = (table.name(i) for i in candidates[:2])
        warn(f"no columns are named a and b, so {first!r} and {second!r} are read as the operands.")
    return (candidates[0], candidates[1]), numbers


def _problem(table: Table, roles: _Roles, row: Row) -> tuple[Problem, bool]:
    """The problem, and whether the row says what its operator is."""
    texts = [row.cells[i] for i in roles.questions]
    if roles.operands is None:
        return read_question(texts[0]).problem, True
    a, b = (whole_number(name, row.cells[i]) for name, i in zip("ab", roles.operands, strict=True))
    sign = next(filter(None, (row.cells[i].strip() for i in roles.operator)), "")
    implied = [op for stem, op in _IMPLIED.items() if stem in (table.name(roles.operands[0]) or "")]
    op: Any = (operator_named(sign) or sign) if sign else next(iter(implied), None)
    for text in texts:
        without_thousands = re.sub(r"(?<=[0-9]),(?=[0-9]{3})", "", text) if max(a, b) > 999 else text
        parts = re.split(rf"(?<![0-9])0*({a}|{b})(?![0-9])", without_thousands)[-5:]
        if op is None and len(parts) == 5 and (asked := wording(*parts[::2])):
            op = asked.op
            if op == "-":
                a, b = (int(parts[3]), int(parts[1])) if asked.swapped else (int(parts[1]), int(parts[3]))
    if op == OTHER:
        raise InputError("only the sum, the difference or the product of two numbers can be studied.")
    return Problem(a, b, op or "+"), op is not None


def read_question(text: str) -> Question:
    if not (question := question_in(text)):
        raise InputError(f"{text!r} is not like '123 + 456' or 'What is 123 plus 456?'.")
    check_stated(question.problem, question.stated)
    return question
