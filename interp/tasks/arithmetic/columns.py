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
from interp.tasks.arithmetic.wording import OTHER, operator_named, wording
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
_IMPLIED = {"minuend": "-", "multiplicand": "x", "factor": "x", "dividend": OTHER}
_OPERATOR = "op", "operator", "operation"
_MAYBE_OPERATOR = "sign", "symbol", "task", "type", "kind", "mode", "category"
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

_RESULTS: dict[str, Callable[[int, int], tuple[float, ...]]] = {
    "a sum": lambda a, b: (a + b,),
    "a difference": lambda a, b: (a - b, b - a),
    "a product": lambda a, b: (a * b,),
    "a quotient": lambda a, b: (a // b, round(a / b, 1)) if b else (),
    "a power": lambda a, b: (a**b,) if b < 64 else (),
    "a remainder": lambda a, b: (a % b,) if b else (),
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
    confirmed = any([p.answer for p in problems] == list(map(stated_number, table.column(i))) for i in roles.results)
    for i in roles.results:
        if table.name(i) == "answer" or (table.name(i) or "0").isdecimal():
            for row, problem, cell in zip(table.rows, problems, table.column(i), strict=True):
                with at(path, row):
                    check_stated(problem, cell.strip())
        elif not confirmed and not (all(said) and table.name(i) not in _RESULT):
            _check_for_another_operation(path, table, i, problems)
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
    questions = sorted(mostly(is_question), key=lambda i: i not in named)
    if operands and questions and not _holds_operands(table, operands, questions[0], numbers, named):
        operands = None
    if not operands and (asked := questions or named):
        if len(questions) > 1 and not table.names:
            raise InputError("there are several problems in a row. Write one a line.")
        later = [i for i in numbers if table.names or i > asked[0]]
        return _Roles(None, asked[0], [], _with_answer(table, later if table.names else later[:1]))
    if not operands:
        operands, numbers = _unnamed_operands(table, mostly(is_number))

    def holds_operators(i: int) -> bool:
        """A column of `-` or `x` alone may be marks of the user's."""
        expected = table.name(i) in (*_MAYBE_OPERATOR, None) or min(operands) < i < max(operands)
        return expected or not set(table.column(i)) <= {"-", "x", "X", "*", ""}

    operator = [i for i in columns if table.name(i) in _OPERATOR]
    operator = operator or list(filter(holds_operators, mostly(operator_named)))[:1]
    results = [i for i in numbers if i not in (*operands, *operator)]
    return _Roles(operands, next(iter(named), None), operator, _with_answer(table, results))


def _holds_operands(table: Table, pair: tuple[int, int], question: int, numbers: list[int], named: list[int]) -> bool:
    """Beside a question, `x` and `y` may be it and its answer, and `A` and `B` may be choices."""
    if not set(pair) <= set(numbers):
        return False
    cells = table.rows[0].cells + [""] * table.width
    with suppress(InputError):
        if question in named and (asked := question_in(cells[question])):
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
    sign = next(filter(None, (row.cells[i].strip() for i in roles.operator)), "")
    implied = [op for stem, op in _IMPLIED.items() if stem in (table.name(roles.operands[0]) or "")]
    op: Any = (operator_named(sign) or sign) if sign else next(iter(implied), None)
    parts = re.split(rf"(?<![0-9])({a}|{b})(?![0-9])", text)[-5:]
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


def _operators(a: int, b: int, result: int | None) -> list[str]:
    return [op for op, value in (("+", a + b), ("-", a - b), ("x", a * b)) if value == result]


def _by_results(path: PathLike, table: Table, roles: _Roles, sums: list[Problem]) -> list[Problem]:
    """Problems with no operator are sums, unless a column holds the results of other operations and none their sums."""
    found: dict[int, list[Any]] = {}
    for i in roles.results:
        stated = list(map(stated_number, table.column(i)))
        fits = [_operators(p.a, p.b, number) for p, number in zip(sums, stated, strict=True)]
        is_flag = set(stated) <= {0, 1, None} and table.name(i) not in (*_RESULT, None)  # such as a carry
        if not is_flag and all(fits):
            shared = [op for op in "+-x" if all(op in own for own in fits)]
            found[i] = [(shared or own)[0] for own in fits]
    if not found or any(set(ops) == {"+"} for ops in found.values()):
        return sums
    i, ops = next(iter(found.items()))
    if any(other != ops for other in found.values()):
        raise InputError(f"{path}: its columns hold the results of several operations. Add a column op.")
    if table.name(i) not in (*_RESULT, None):
        warn(f"the column {table.name(i)!r} of {path} does not hold sums, so the operators are read from it.")
    return [replace(problem, op=op) for problem, op in zip(sums, ops, strict=True)]


def _check_for_another_operation(path: PathLike, table: Table, i: int, problems: list[Problem]) -> None:
    """Any column but `answer` may be what some model wrote, or a label, so only a pattern in it counts."""
    name, wrong = table.name(i), []
    for row, problem, cell in zip(table.rows, problems, table.column(i), strict=True):
        if cell.strip() and stated_number(cell) != problem.answer:
            number = round(float(cell), 1) if re.fullmatch(r"[0-9]+\.[0-9]+", cell) else stated_number(cell)
            wrong.append((row, problem, number))
    for meaning, results in _RESULTS.items():
        fitting = [(row, p, n) for row, p, n in wrong if n in results(p.a, p.b) and n not in (0, 1, p.a, p.b)]
        if fitting and 2 * len(fitting) >= len(problems):
            row, problem, number = fitting[0]
            raise InputError(
                f"{path}, {row.where}: {problem} is {problem.answer}, but the column {name!r} has {number}, which "
                f"is {meaning}. Give each problem's operator in a column op, or remove that one."
            )
    if wrong and name in _RESULT:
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
