"""Files of arithmetic problems: a question in each row, or two operands and perhaps an operator."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, as_ordered, check_choice
from interp.core.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.wording import OTHER, operator_named, plain, plain_wording, wording
from interp.tasks.files.tables import TOP, Table, at, column_name, is_number, number, read_table

_STEMS = "operand", "op", "num", "number", "n", "x", "v", "addend", "summand", "term", "factor", "input", "value"
_OPERANDS = {("a", "b"): "c", ("x", "y"): "z", ("0", "1"): "2", ("first", "second"): "third", ("left", "right"): ""}
"""The names of two operands, and the name that would come third. That column must be the answer, and no operand."""
_OPERANDS |= {("lhs", "rhs"): "", ("minuend", "subtrahend"): "", ("multiplicand", "multiplier"): ""}
_OPERANDS |= {(stem + one, stem + two): stem + three for stem in _STEMS for one, two, three in ("012", "123", "abc")}
_OPERANDS |= {(f"first{stem}", f"second{stem}"): f"third{stem}" for stem in _STEMS}
_IMPLIED = {"minuend": "-", "multiplicand": "x", "factor": "x", "dividend": OTHER}
_OPERATORS = "op", "operator", "operation", "sign", "symbol"
_QUESTIONS = "problem", "question", "expression", "expr", "equation", "prompt", "input", "context", "text"
_ANSWERS = "answer", "result", "sum", "total", "difference", "product", "target", "solution"
_LONGEST_QUESTION = 300

_NUMERAL = re.compile(r"([0-9]++(?:[.,][0-9]++)*+)")
_BEFORE_ANSWER = re.compile(r"(=>?|->|\?|:|\bis|\bequals)[ $]*+(-?)\Z")
_NOT_A_SUM = re.compile(
    r"subtra(ct|hend)|multipl(y|ic)|\b(divide|division|products?|differences?|times|minus(?! sign))\b|\b(left|remain)\?"
)
_JSON_WORD = re.compile(r'"\w{1,20}": *+"([^"]{1,20})"')


@checked
def read_problems(path: PathLike, *, columns: str | Iterable[str] | None = None) -> list[Problem]:
    """Read lines like `123 + 456`, or a table or JSON with a question or two operands in each row.

    Args:
        path: The file.
        columns: The column of questions, or the two columns of operands and optionally the operator's, as a list or
            as text such as `left,right`. By default they are found by their usual names, such as `a`, `b` and `op`.
    """
    given = columns.split(",") if isinstance(columns, str) else columns
    wanted = [] if given is None else [column_name(name) for name in as_ordered("columns", given, str)]
    if len(set(wanted)) < len(wanted) or len(wanted) > 3:
        raise InputError(f"columns must name a question, or two operands and perhaps an operator, not {columns!r}.")

    with at(path):
        table = read_table(path, set(wanted).issubset if wanted else _is_header, limits.PROMPTS, commas_split=True)
        table = table if table.has_header or wanted else _with_names(table)
        chosen = [check_choice("column", name, table.columns) for name in wanted] or _choose(table)
        third = _OPERANDS.get((chosen[0], chosen[-1]), "")
        answers = [name for name in (*_ANSWERS, third) if name in table.columns and name not in chosen]
        problems = table.read(chosen[0], read_question) if len(chosen) == 1 else _from_operands(table, chosen, answers)
        _check_answers(table, answers, problems)
        return problems


def _is_header(names: set[str]) -> bool:
    return any(names >= set(pair) for pair in _OPERANDS) or any(name.rstrip("s") in _QUESTIONS for name in names)


def _with_names(table: Table) -> Table:
    """Name the columns of a table with no header. Its numbers are the operands and then the answer."""
    cells = [column[0] for column in table.columns.values()]
    has_question = len(cells) == 1 or not is_number(cells[0])
    numbers = iter(["problem", "answer"] if has_question else ["a", "b", "answer"])
    names = ["op" if operator_named(cell) and not has_question else next(numbers, "") for cell in cells]
    if "" in names or names.count("op") > 1 or (len(cells) > 1 and any(map(_is_question, cells[1:]))):
        raise InputError(
            f"{table.places[0]}: cannot tell what the cells {cells[:6]} hold. Add a header, such as a,b or id,problem, "
            "and write numbers without separators."
        )
    return replace(table, columns=dict(zip(names, table.columns.values(), strict=True)))


def _choose(table: Table) -> list[str]:
    """The two columns of operands, or else the column of questions. The first row's cells must agree on a problem."""
    first = {name: column[0] for name, column in table.columns.items()}
    named = [name for name in first if name.rstrip("s") in _QUESTIONS]
    asked = {name: read_question(first[name]) for name in (*named, *first) if _is_question(first[name])}
    pairs = [pair for pair in _OPERANDS if set(pair) <= set(first) - set(asked)]
    if len(pairs) == 1 or ("a", "b") in pairs:
        if all({problem.a, problem.b} == {_stated(first[name]) for name in pairs[0]} for problem in asked.values()):
            return list(pairs[0])
    elif not pairs and len(set(asked.values()) or named) == 1:
        return list(asked or named)[:1]
    raise InputError(
        f"cannot tell which columns hold the problems, of {', '.join(first)[:200]}. Name the question's column, or "
        "the two operands', with --problem-columns (in Python, columns=)."
    )


def _operand(cell: str) -> int:
    """An exponent may hide rounded digits, as in a spreadsheet's 1.2E+15. R's 1e+05 hides none."""
    value = number(cell)
    _, digits, exponent = value.as_tuple()
    if value < 0 or value != int(value) or (int(exponent) > 0 and (len(digits) > 1 or value >= 10**10)):
        raise InputError(f"{cell!r} is not a whole number of zero or more. Write one out in digits.")
    return int(value)


def _operator(cell: str) -> str:
    if not (op := operator_named(cell)):
        raise InputError(f"{cell[:60]!r} is not an operator. Write +, -, x or *.")
    return op


def _stated(cell: str) -> int | None:
    """The whole number at the end of a cell such as `-27`, `88.0`, `1,234` or `The answer is 88.`"""
    last = cell.replace("\N{MINUS SIGN}", "-").strip().rpartition(" ")[2].strip("$.")
    with suppress(InputError):
        value = number(last.replace(",", "") if len(last.rpartition(",")[2]) == 3 else last)
        return int(value) if value == int(value) else None
    return None


def _problem(a: int, b: int, op: Any) -> Problem:
    if op == OTHER:
        raise InputError("only the sum, the difference or the product of two numbers can be studied. Remove this row.")
    return Problem(a, b, op)


def read_question(cell: str) -> Problem:
    """One operation on two numbers, in signs or in plain English. An answer may follow, and must be right."""
    parts = _NUMERAL.split(" ".join(plain(cell).split())) if len(cell) <= _LONGEST_QUESTION else []
    stated = ""
    if len(parts) == 7 and not parts[6].strip(" .$") and (mark := _BEFORE_ANSWER.search(parts[4])):
        parts, stated = [*parts[:4], parts[4][: mark.start()]], mark[2] + parts[5]
    if len(parts) != 5 or not (asked := plain_wording(*parts[::2])):
        raise InputError(
            f"{cell[:60]!r} is not one operation on two whole numbers. Write it like 123 + 456 or 123 + 456 = 579. "
            "If it is a title, put '# ' before it."
        )
    a, b = _operand(parts[1]), _operand(parts[3])
    problem = _problem(b, a, asked.op) if asked.swapped else _problem(a, b, asked.op)
    if problem.answer < 0 and "difference" in cell.lower():
        raise InputError(f"{cell!r} could ask for {problem.answer} or for {-problem.answer}. Write it with a minus.")
    if stated and _stated(stated) != problem.answer:
        raise InputError(f"{problem} is {problem.answer}, not {stated}. Correct or remove the answer.")
    return problem


def _is_question(cell: str) -> bool:
    with suppress(InputError):
        return bool(read_question(cell))
    return False


def _from_operands(table: Table, chosen: list[str], answers: list[str]) -> list[Problem]:
    """A row's operator comes from its column, from a question beside it, or from the operands' names."""
    operator = chosen[2] if len(chosen) > 2 else _operator_column(table)
    ops = table.read(operator, _operator, optional=True) if operator else [None] * len(table.places)
    operands = zip(table.read(chosen[0], _operand), table.read(chosen[1], _operand), strict=True)
    others = {name: column for name, column in table.columns.items() if name not in chosen}
    implied = next((op for word, op in _IMPLIED.items() if word in chosen[0]), None)
    problems, says_operator = [], False
    for i, (a, b) in enumerate(operands):
        with at(table.places[i]):
            op = ops[i] or implied
            said = _problem(a, b, op) if op else _asked_about(a, b, (column[i] for column in others.values()))
            problems.append(said or Problem(a, b))
        says_operator |= said is not None
    return problems if says_operator else _with_operator_of_answers(replace(table, columns=others), problems, answers)


def _operator_column(table: Table) -> str | None:
    """The column named for operators, or one that mostly holds them. A dash or an x alone may be the user's mark."""
    if named := [name for name in _OPERATORS if name in table.columns]:
        return named[0]
    for name, column in table.columns.items():
        signs = [cell for cell in column[:TOP] if operator_named(cell)]
        if 2 * len(signs) > len(column[:TOP]):
            if set(signs) <= set("-xX*"):
                raise InputError(f"the column {name!r} could hold operators or marks. Call it op, or add a column op.")
            return name
    return None


def _asked_about(a: int, b: int, cells: Iterable[str]) -> Problem | None:
    """The problem that one of a row's cells asks about its two operands."""
    for cell in cells:
        parts = _NUMERAL.split(cell[-_LONGEST_QUESTION:])
        for i in range(len(parts) - 4, 0, -2):
            first, second = _stated(parts[i]), _stated(parts[i + 2])
            before, between, after = "".join(parts[:i]), parts[i + 1], "".join(parts[i + 3 :])
            if {first, second} == {a, b} and (asked := wording(before, between, after)):
                starts_from_b = asked.op == "-" and (second if asked.swapped else first) == b
                return _problem(b, a, asked.op) if starts_from_b else _problem(a, b, asked.op)
    return None


def _with_operator_of_answers(others: Table, sums: list[Problem], answers: list[str]) -> list[Problem]:
    """Operands alone are sums, unless the answers are all differences or all products. Any other hint is refused."""
    if any(_holds_answers(column, sums) for column in others.columns.values()):
        return sums
    readings = [[Problem(p.a, p.b, "-") for p in sums], [Problem(p.a, p.b, "x") for p in sums]] if answers else []
    fitting = [reading for reading in readings if any(_holds_answers(others.columns[n], reading) for n in answers)]
    if len(fitting) == 1:
        return fitting[0]
    for name, column in others.columns.items():
        if name not in answers and 2 * sum(map(_holds_other_result, column[:TOP], sums)) >= len(column[:TOP]):
            raise InputError(f"the column {name!r} holds results of another operation than a sum. Add a column op.")
    text = others.text.lower().replace("\\u00d7", "x").replace("\\u2212", "-")
    operators = (word for word in _JSON_WORD.finditer(text) if operator_named(word[1]) not in (None, "+"))
    if hint := _NOT_A_SUM.search(text) or next(operators, None):
        line = text.count("\n", 0, hint.start()) + 1
        raise InputError(f"line {line}: this says {hint[0]!r}, but no row has an operator. Add a column op.")
    return sums


def _holds_answers(column: list[str], problems: list[Problem]) -> bool:
    return all(_stated(cell) == problem.answer for cell, problem in zip(column, problems, strict=True))


def _holds_other_result(cell: str, problem: Problem) -> bool:
    a, b, value = problem.a, problem.b, _stated(cell)
    return value in (a - b, b - a, a * b, *divmod(a, b or 1)) and value not in (0, 1, a, b, a + b)


def _check_answers(table: Table, answers: list[str], problems: list[Problem]) -> None:
    """A stated answer is never used, but a wrong one shows that its row was misread."""
    is_confirmed = any(_holds_answers(table.columns[name], problems) for name in answers)
    for name in answers:
        for place, cell, problem in zip(table.places, table.columns[name], problems, strict=True):
            if (name == "answer" or not is_confirmed) and cell not in ("", "\0") and _stated(cell) != problem.answer:
                raise InputError(
                    f"{place}: {problem} is {problem.answer}, not {cell[:60]}. Correct the row, or give its operator "
                    f"in a column op. If the column {name!r} holds no answers, rename it."
                )
