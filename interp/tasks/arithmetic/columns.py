"""Problems from a table: which columns hold the operands, the operator, the question and the result."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from interp.errors import InputError, warn
from interp.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.reading import Question, check_stated, question_in, stated_number, whole_number
from interp.tasks.arithmetic.wording import OTHER, operator_named
from interp.tasks.tabular import Row, Table, at, is_number

_STEMS = "operand op num number n x addend summand term arg input value val int integer factor"
_OPERANDS = [
    ("a", "b"),
    *(
        (first.format(stem), second.format(stem))
        for stem in _STEMS.split()
        for first, second in [
            ("{}0", "{}1"),
            ("{}1", "{}2"),
            ("{}a", "{}b"),
            ("first{}", "second{}"),
            ("left{}", "right{}"),
        ]
    ),
    *[("x", "y"), ("first", "second"), ("left", "right"), ("lhs", "rhs"), ("augend", "addend")],
    *[("minuend", "subtrahend"), ("multiplicand", "multiplier"), ("dividend", "divisor")],
]
_IMPLIED = {"minuend": "-", "multiplicand": "x", "factor0": "x", "factor1": "x", "factora": "x", "dividend": OTHER}
_OPERATOR = "op", "operator", "operation"
_QUESTION = (
    "problem",
    "question",
    "expression",
    "equation",
    "prompt",
    "input",
    "context",
    "instruction",
    "query",
    "text",
)
_RESULT = "answer", "result", "sum", "total", "difference", "product", "target", "solution", "completion", "output"

_OTHER_RESULTS: dict[str, Callable[[int, int], int | None]] = {
    "the second operand less the first": lambda a, b: b - a,
    "the operands' distance": lambda a, b: abs(a - b),
    "a quotient": lambda a, b: a // b if b else None,
    "a remainder": lambda a, b: a % b if b else None,
}


def is_known(name: str) -> bool:
    return name.removesuffix("s") in (*_QUESTION, *_RESULT) or any(name in pair for pair in _OPERANDS)


def names_operands(names: Sequence[str]) -> tuple[str, str] | None:
    return next((pair for pair in _OPERANDS if set(pair) <= set(names)), None)


def names_question(names: Sequence[str]) -> bool:
    return any(name.removesuffix("s") in _QUESTION for name in names)


@dataclass(frozen=True)
class _Roles:
    operands: tuple[int, int] | None
    question: int | None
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
        problems = _by_results(path, table, roles, problems)
    for i in roles.results:
        _check_results(path, table, i, problems, strict=table.name(i) in ("answer", None))
    return problems


def _roles(table: Table) -> _Roles:
    names, columns = table.names or [], table.data_columns()
    pair = names_operands(names)
    if repeated := [name for name in (*(pair or ()), *_OPERATOR) if names.count(name) > 1]:
        raise InputError(f"the column {repeated[0]!r} occurs twice.")

    def mostly(test: Callable[[str], object], i: int) -> bool:
        return 2 * sum(bool(test(cell)) for cell in table.column(i)[:200]) >= min(len(table.rows), 200)

    by_name = [i for i in columns if table.name(i) in _OPERATOR]
    operator = by_name or [i for i in columns if all(map(operator_named, table.column(i)))][:1]
    questions = [i for i in columns if mostly(_is_question, i)]
    questions.sort(key=lambda i: not names_question([table.name(i) or ""]))
    numbers = [i for i in columns if i not in operator and mostly(lambda cell: stated_number(cell) is not None, i)]
    if pair:
        operands = names.index(pair[0]), names.index(pair[1])
    elif questions := questions or [i for i in columns if names_question([table.name(i) or ""])]:
        later = [i for i in numbers if table.names or i > questions[0]]
        return _Roles(None, questions[0], [], _with_answer(table, later if table.names else later[:1]))
    else:
        operands, numbers = _unnamed_operands(table, [i for i in columns if mostly(is_number, i)])
    results = [i for i in numbers if i not in operands]
    return _Roles(operands, next(iter(questions), None), operator, _with_answer(table, results))


def _with_answer(table: Table, results: list[int]) -> list[int]:
    return list(dict.fromkeys([*(i for i in range(table.width) if table.name(i) == "answer"), *results]))


def _is_question(cell: str) -> bool:
    try:
        return question_in(cell) is not None
    except InputError:
        return True


def _unnamed_operands(table: Table, numbers: list[int]) -> tuple[tuple[int, int], list[int]]:
    """The first two columns of numbers, after any that counts the rows. A third must be their result."""
    candidates = [i for i in numbers if table.name(i) not in _RESULT]
    if len(candidates) > 2 and table.counts_rows(candidates[0]):
        rows = zip(*(map(stated_number, table.column(i)) for i in candidates[:3]), strict=True)
        if len(candidates) > 3 or not all(None not in row and _operators(*row) for row in rows):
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
    text = "" if roles.question is None else row.cells[roles.question]
    if roles.operands is None:
        return read_question(text).problem, True
    a, b = (whole_number(name, row.cells[i]) for name, i in zip("ab", roles.operands, strict=True))
    sign = next(filter(None, (row.cells[i] for i in roles.operator)), "")
    op: Any = (operator_named(sign) or sign) if sign else _IMPLIED.get(table.name(roles.operands[0]) or "")
    if op == OTHER:
        raise InputError(f"only sums, differences and products can be studied, and not {sign or 'divisions'}.")
    if op is None and (asked := question_in(text)) and asked.problem.operands == (min(a, b), max(a, b)):
        return asked.problem if asked.problem.op == "-" else Problem(a, b, asked.problem.op), True
    return Problem(a, b, op or "+"), op is not None


def read_question(text: str) -> Question:
    if not (question := question_in(text)):
        raise InputError(f"{text!r} is not like '123 + 456' or 'What is 123 plus 456?'.")
    check_stated(question.problem, question.stated)
    return question


def _operators(a: int, b: int, result: int | None) -> list[str]:
    return [op for op, value in (("+", a + b), ("-", a - b), ("x", a * b)) if value == result]


def _by_results(path: PathLike, table: Table, roles: _Roles, sums: list[Problem]) -> list[Problem]:
    """Problems with no operator are sums, unless a column holds the results of other operations and none their sums."""
    found: dict[int, list[Any]] = {}
    for i in roles.results:
        fits = [_operators(p.a, p.b, stated_number(cell)) for p, cell in zip(sums, table.column(i), strict=True)]
        shared = [op for op in "+-x" if all(op in own for own in fits)]
        if all(fits):
            found[i] = [(shared or own)[0] for own in fits]
    if not found or any(set(ops) == {"+"} for ops in found.values()):
        return sums
    i, ops = next(iter(found.items()))
    if any(other != ops for other in found.values()):
        raise InputError(f"{path}: its columns hold the results of several operations. Add a column op.")
    if table.name(i) not in (*_RESULT, None):
        warn(f"the column {table.name(i)!r} of {path} does not hold sums, so the operators are read from it.")
    return [replace(problem, op=op) for problem, op in zip(sums, ops, strict=True)]


def _check_results(path: PathLike, table: Table, i: int, problems: list[Problem], *, strict: bool) -> None:
    """Any column but `answer` may be what some model wrote, or a label, so only a pattern in it counts."""
    cells, name = table.column(i), table.name(i)
    wrong = []
    for row, problem, cell in zip(table.rows, problems, cells, strict=True):
        with suppress(*() if strict else (InputError,)), at(path, row):
            wrong.append((row, problem, stated_number(cell)))
            check_stated(problem, cell)
            wrong.pop()
    if (
        not wrong
        or name not in (*_RESULT, "label", "c", "y", "z")
        or re.fullmatch("sum|difference|product", name or "")
    ):
        return
    for meaning, result in [*_OTHER_RESULTS.items(), ("another operation's result", None)]:
        fitting = [n == result(p.a, p.b) if result else bool(_operators(p.a, p.b, n)) for _, p, n in wrong]
        if 2 * sum(fitting) > len(problems) and len({n for _, _, n in wrong} - {0, 1}) > 0:
            row, problem, number = wrong[fitting.index(True)]
            raise InputError(
                f"{path}, {row.where}: {problem} is {problem.answer}, but the column {name!r} has {number}, which "
                f"is {meaning}. Give each problem's operator in a column op, or remove that one."
            )
    if name in _RESULT:
        row, problem, number = wrong[0]
        warn(
            f"in {len(wrong)} of {len(problems)} rows of {path}, the column {name!r} is not the answer: "
            f"on {row.where}, {problem} is {problem.answer}. The true answers are used."
        )
