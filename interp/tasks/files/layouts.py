"""How a file of problems is laid out: as JSON, as a table with a header or without, or as lines."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from interp.core.errors import InputError, warn
from interp.core.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.wording import normalised, operator_named, plain
from interp.tasks.files import columns
from interp.tasks.files.columns import is_question
from interp.tasks.files.json_layouts import json_table
from interp.tasks.files.reading import check_stated, question_in, stated_number
from interp.tasks.files.tabular import (
    DELIMITERS,
    Row,
    Table,
    at,
    check_widths,
    column_name,
    is_number,
    read_lines,
    split_lines,
    under_header,
    whole_lines,
)

_OPERATION = (
    r"[0-9]\s*[+x*/^]\s*-?[0-9]|[0-9] - |[0-9].*[?=]|\b(plus|minus|times|divided?|add|subtract|multiply|sum)\b"
    r"|\b(take|product of|difference (of|between)) [0-9]"
)
_NOT_A_SUM = (
    r"subtra(ct|hend)\w*|multipl(y|ic)\w*|\bdivi(de|sion)\b(?! of)|\bminus\b(?! sign)|\b(left|remain)\?"
    r'|"op\w*": ?"[-*x/]"'
)


def problems_in(path: PathLike) -> list[Problem]:
    lines = [re.sub(r"\A\(([0-9, ]+)\),?\Z", r"\1", normalised(line)) for line in read_lines(path)]  # (12, 34)
    table = json_table(path, lines, columns.is_known) or _named_table(lines)
    table = table or _under_comment(lines) or _unnamed_table(path, lines)
    if table is None:
        return _problems_by_line(path, whole_lines(lines))
    for row in table.above:
        line = " ".join(row.cells)
        counted = len(re.findall("[0-9]+", line))
        if counted in ((2, 3) if table.names else (1, 2, 3)) and re.fullmatch(r"[\s0-9+x*.,;|=-]+", line):
            where = "above the header" if table.names else "unlike the rows below it"
            raise InputError(f"{path}, {row.where}: {line!r} looks like a problem, but is {where}.")
    check_widths(path, table)
    problems = columns.problems_in(path, table)
    if {problem.op for problem in problems} == {"+"}:
        _check_sums_are_meant(path, "\n".join(lines).lower())
    return problems


def _check_sums_are_meant(path: PathLike, text: str) -> None:
    """Operands with no operator are sums, but a title, a comment, a key or some column may say otherwise."""
    if re.search(r"(?<!e)\+|\bplus\b", text) or not (other := re.search(_NOT_A_SUM, text)):
        return
    if not re.search(r"\b(add|addition|sums?|notes?|comments?)\b", text):
        raise InputError(f"{path} says {other[0]!r}, but no row has an operator. Give each one, in a column op.")
    warn(f"{path} says {other[0]!r}, but its problems are read as sums. If they are not, add a column op.")


def _named_table(lines: Sequence[str]) -> Table | None:
    """The table under the first header that names the operands or, failing that, the questions."""
    of_questions = None
    for delimiter in DELIMITERS + " ":
        rows = split_lines(lines, delimiter)
        for i, row in enumerate(rows[:1000]):
            names = list(map(column_name, row.cells))
            # A title may well hold the words "a" and "b", so with spaces nothing else may be there.
            if delimiter == " " and not all(columns.is_known(name) or name == "op" for name in names):
                continue
            if columns.names_operands(names):
                return under_header(rows, i)
            if not of_questions and delimiter != " " and len(names) > 1 and columns.names_question(names):
                of_questions = None if any(map(is_question, row.cells)) else under_header(rows, i)
    return of_questions


def _under_comment(lines: Sequence[str]) -> Table | None:
    """NumPy writes its header as a comment, whose last line may name the columns."""
    n = len(list(takewhile(lambda line: line.startswith("# "), lines)))
    table = _named_table([*lines[: n - 1], lines[n - 1][2:], *lines[n:]]) if n else None
    return table if table and all(len(row.cells) > 1 and is_number(row.cells[0]) for row in table.rows) else None


def _unnamed_table(path: PathLike, lines: Sequence[str]) -> Table | None:
    """Rows of numbers, or of a problem beside an id or an answer, under a header that names neither or under none."""

    def is_data(row: Row) -> bool:
        cells = [cell for cell in row.cells if cell and not operator_named(cell)]
        if any(map(is_question, cells)):
            return len(cells) > 1
        return sum(map(is_number, cells)) > 1

    for delimiter in DELIMITERS + " ":
        rows = split_lines(lines, delimiter)
        start = next((i for i, row in enumerate(rows) if is_data(row)), None)
        joined = (delimiter.replace("\t", "|").join(row.cells) for row in rows[: (start or 0) + 1])
        if start is None or any(map(_is_one_problem, joined)):
            continue
        first, bare = rows[start], Table(None, rows[start:], rows[:start])
        if delimiter == " " and not all(map(is_number, first.cells)):
            continue
        numbers = [cell for cell in first.cells if cell]
        if numbers == [str(i) for i in range(len(numbers))] and len(bare.rows) > 1:  # as pandas numbers its columns
            if len(first.cells) > 2:
                return under_header(rows, start)
            if bare.rows[1].cells[0] not in ("0", "1"):
                raise InputError(f"{path}, {first.where}: 0,1 could be a header or a problem. Add the header a,b.")
        if start and len((header := rows[start - 1]).cells) == len(first.cells):
            if any(is_number(cell) and cell != "0" for cell in header.cells):
                raise InputError(f"{path}, {header.where}: {header.cells} is neither a header nor like the rows below.")
            return under_header(rows, start - 1)
        thousands = [re.match(r"[1-9][0-9]{0,2},[0-9]{3}\s*[-+x*]", delimiter.join(row.cells)) for row in bare.rows]
        if all(thousands) and not (len(thousands) > 3 and bare.counts_rows(0)):
            raise InputError(
                f"{path}, {first.where}: {delimiter.join(first.cells)!r} could hold thousands, or an id and a problem. "
                "Write it without the separator, or add the header id,problem."
            )
        for row in bare.rows:
            if len(row.cells) != len(first.cells):
                raise InputError(f"{path}, {row.where}: it has another number of cells than {first.where}.")
        return bare
    return None


def _is_one_problem(text: str) -> bool:
    with suppress(InputError):
        return question_in(text) is not None
    return False


def _problems_by_line(path: PathLike, rows: Sequence[Row]) -> list[Problem]:
    """A problem's answer may follow it after `=`, after a space, or on the next line. Titles may come first."""
    texts = _without_numbering([row.cells[0] for row in rows])
    # Otherwise a space sets off thousands, as in `1 + 2 000`.
    answers_follow = any(map(_has_answer_after_a_space, texts))
    problems: list[Problem] = []
    unanswered = False
    for row, text in zip(rows, texts, strict=True):
        with at(path, row):
            if unanswered and re.fullmatch(r"(?i)((a|answer): *)?-?[0-9]+", text):
                check_stated(problems[-1], text)
                unanswered = False
                continue
            if not problems and _is_title(text):
                if len(re.findall("[0-9]+", text)) > 1 and text.endswith("."):
                    warn(f"{path}, {row.where}: {text!r} is taken for a title, and left out.")
                continue
            stated = ""
            parts = re.fullmatch(r"(.*[-+x*].*[0-9]) +(-?[0-9]+)", plain(text))
            if parts and (answers_follow or re.fullmatch(r"[0-9]+[-+x*][0-9]{3}", parts[1])):
                text, stated = parts.groups()
            question = columns.read_question(text)
            check_stated(question.problem, stated)
            problems.append(question.problem)
            unanswered = not (stated or question.stated)
    return problems


def _without_numbering(texts: list[str]) -> list[str]:
    is_numbered = len(texts) > 1 and all(re.match(rf"{i} +[1-9]", text) for i, text in enumerate(texts, 1))
    return [text.split(maxsplit=1)[1] for text in texts] if is_numbered else texts


def _is_title(text: str) -> bool:
    """Or the name that pandas gives a Series. A line that may be a problem is never passed over."""
    may_be_problem = len(re.findall("[0-9]+", text)) > 1 and re.search(_OPERATION, plain(text))
    return text == "0" or (text[:1].isalpha() and not may_be_problem and not is_question(text))


def _has_answer_after_a_space(text: str) -> bool:
    problem, _, number = text.rpartition(" ")
    with suppress(InputError):
        return (question := question_in(problem)) is not None and question.problem.answer == stated_number(number)
    return False
