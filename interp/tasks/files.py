"""Users' files of problems, ordered lists and contexts, as editors, spreadsheets and pandas really save them.

What can be read in only one way is read. What cannot is refused with its line number.
"""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from interp.arguments import checked
from interp.errors import InputError, as_list
from interp.storage import PathLike
from interp.tasks.arithmetic import columns
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.reading import check_stated, question_in, stated_number
from interp.tasks.arithmetic.wording import operator_named, plain
from interp.tasks.json_layouts import json_table
from interp.tasks.lists import read_column
from interp.tasks.prompts import Prompt
from interp.tasks.sequences import sequence
from interp.tasks.tabular import (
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


@checked
def read_problems(path: PathLike) -> list[Problem]:
    """Read a table or JSON with two operands or a question in each row, or lines like `123 + 456`.

    Args:
        path: The file.
    """
    lines = [unicodedata.normalize("NFKC", line) for line in read_lines(path)]
    table = json_table(path, lines, columns.is_known) or _named_table(path, lines) or _unnamed_table(path, lines)
    if table is None:
        return as_list(f"problems in {path}", _problems_by_line(path, whole_lines(lines)))
    for row in table.above:
        if len(re.findall("[0-9]+", line := " ".join(row.cells))) in (2, 3) and re.fullmatch(
            r"[\s0-9+x*.,;|=-]+", line
        ):
            raise InputError(f"{path}, {row.where}: {line!r} looks like a problem, but is above the header.")
    check_widths(path, table)
    return as_list(f"problems in {path}", columns.problems_in(path, table))


@checked
def read_items(path: PathLike) -> tuple[str, ...]:
    """Read an ordered list: one item a line, a table's column `item`, or a JSON list.

    Args:
        path: The file.
    """
    items = [row.cells[0] for row in read_column(path, "item")]
    with at(path):
        return sequence(items)


@checked
def read_contexts(path: PathLike) -> dict[str, str]:
    """Read contexts such as `It costs [%d]`: one a line, a table's column `context`, or a JSON list.

    Args:
        path: The file. The contexts are keyed by a column `name` if it has one, and otherwise by their text.
    """
    contexts: dict[str, str] = {}
    for row in as_list(f"contexts in {path}", read_column(path, "context")):
        text, name = row.cells[0], row.cells[-1]
        with at(path, row):
            Prompt.marked(text, 0)
            if contexts.setdefault(name, text) != text:
                raise InputError(f"two contexts are named {name!r}.")
    return contexts


def _named_table(path: PathLike, lines: Sequence[str]) -> Table | None:
    """The table under the first header that names the operands or, failing that, the questions."""
    tables: list[tuple[bool, int, Table]] = []
    for delimiter in DELIMITERS + " ":
        rows = split_lines(lines, delimiter)
        for i, row in enumerate(rows[:1000]):
            names = list(map(column_name, row.cells))
            # A title may well hold the words "a" and "b", so with spaces nothing else may be there.
            if delimiter == " " and not all(columns.is_known(name) or name == "op" for name in names):
                continue
            if columns.names_operands(names) or (len(names) > 1 and columns.names_question(names)):
                tables.append((not columns.names_operands(names), len(tables), under_header(rows, i)))
                break
    return min(tables)[-1] if tables else None


def _unnamed_table(path: PathLike, lines: Sequence[str]) -> Table | None:
    """Rows of numbers, or of a problem among numbers, under a header that names neither or under none."""

    def is_data(row: Row) -> bool:
        kinds = [is_number(cell) or _is_problem(cell) for cell in row.cells if cell and not operator_named(cell)]
        return sum(kinds) > 1 or (len(kinds) > 1 and any(map(_is_problem, row.cells)))

    for delimiter in DELIMITERS + " ":
        rows = split_lines(lines, delimiter)
        start = next((i for i, row in enumerate(rows) if is_data(row)), None)
        if start is None or any(_is_problem(delimiter.join(row.cells)) for row in rows[: start + 1]):
            continue
        if delimiter == " " and not all(map(is_number, rows[start].cells)):
            continue
        first = [cell for cell in rows[start].cells if cell]
        if first == [str(i) for i in range(len(first))] and len(rows) > start + 1:  # as pandas numbers its columns
            if len(rows[start].cells) == 2 and rows[start + 1].cells[0] not in ("0", "1"):
                raise InputError(
                    f"{path}, {rows[start].where}: 0,1 could be a header or a problem. Add the header a,b."
                )
            if len(rows[start].cells) > 2:
                return under_header(rows, start)
        if start and len(rows[start - 1].cells) == len(rows[start].cells):
            return under_header(rows, start - 1)
        for row in rows[start:]:
            if len(row.cells) != len(rows[start].cells):
                raise InputError(f"{path}, {row.where}: it has another number of cells than {rows[start].where}.")
        return Table(None, rows[start:], rows[:start])
    return None


def _is_problem(text: str) -> bool:
    try:
        return question_in(text) is not None
    except InputError:
        return True


def _problems_by_line(path: PathLike, rows: Sequence[Row]) -> list[Problem]:
    """A problem's answer may follow it after `=`, after a space, or on the next line. Titles may come first."""
    answers_follow = any(_has_answer_after_a_space(row.cells[0]) for row in rows)  # else `1+2 000` has 2000 in it
    problems: list[Problem] = []
    unanswered = False
    for row in rows:
        (text,), stated = row.cells, ""
        with at(path, row):
            if unanswered and is_number(text) and " " not in text:
                check_stated(problems[-1], text)
                unanswered = False
                continue
            if answers_follow and (match := re.fullmatch(r"(.*[-+x*].*[0-9]) +(-?[0-9]+)", plain(text))):
                text, stated = match.groups()
            is_title = not problems and text[0].isalpha() and not re.search(r"[0-9]\s*[+x*]\s*[0-9]|[0-9].*\?", text)
            try:
                question = columns.read_question(text)
            except InputError:
                if is_title and not re.search(r"\b(plus|minus|times|divided)\b", text):
                    continue
                raise
            check_stated(question.problem, stated)
            problems.append(question.problem)
            unanswered = not (stated or question.stated)
    return problems


def _has_answer_after_a_space(text: str) -> bool:
    problem, _, number = text.rpartition(" ")
    with suppress(InputError):
        return (question := question_in(problem)) is not None and question.problem.answer == stated_number(number)
    return False
