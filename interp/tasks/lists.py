"""The one column of a user's file that holds its items or its contexts."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from interp.errors import InputError, warn
from interp.storage import PathLike
from interp.tasks.json_layouts import NESTED, json_table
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

_HEADERS = {
    "item": ["item", "word", "token", "text", "string", "label", "name", "value", "number"],
    "context": ["context", "pattern", "template", "prompt", "text", "sentence", "value"],
}
"""Most fitting first. Each may be plural."""

_ORDER = "rank", "order", "position"


def read_column(path: PathLike, kind: str) -> list[Row]:
    """A row for each item or context, in order. Its cells are its text and, for a context that has one, its name."""
    lines = read_lines(path)
    table = json_table(path, lines, lambda name: _is_header(name, kind)) or _table(path, lines, kind)
    if table is None:
        return _normalised(_one_a_line(path, whole_lines(lines), kind))
    if not table.rows:
        return []
    check_widths(path, table)
    with at(path):
        chosen = _choose(table, kind)
    named = [i for i in table.data_columns() if kind == "context" and table.name(i) in ("name", "key") and i != chosen]
    rows = [
        Row(row.where, list(cells))
        for row, *cells in zip(table.rows, *map(table.column, [chosen, *named[:1]]), strict=True)
    ]
    for row in rows:
        if row.cells[0] in ("", NESTED):
            raise InputError(f"{path}, {row.where}: it has {'no' if not row.cells[0] else 'more than one'} {kind}.")
    order = [i for i in range(table.width) if table.name(i) in _ORDER and i != chosen]
    if order and kind == "item":
        rows = _in_order(path, rows, table.column(order[0]))
    return _normalised(rows)


def _is_header(name: str, kind: str) -> bool:
    return name.removesuffix("s") in _HEADERS[kind]


def _is_context(cell: str) -> bool:
    return re.search(r"\[.+\]|%[ds]", cell) is not None


def _table(path: PathLike, lines: Sequence[str], kind: str) -> Table | None:
    """None if each line is one entry. An entry may hold commas, so only a header or a column of numbers tells."""
    if any(row.cells[0].lower() in (kind, f"{kind}s") for row in whole_lines(lines)) and not any(
        re.fullmatch(rf'(?i)\s*[,;\t]"?{kind}s?"?\s*', line) for line in lines
    ):
        return None
    for delimiter in DELIMITERS:
        rows = split_lines(lines, delimiter)
        for i, row in enumerate(rows[:1000]):
            names = list(map(column_name, row.cells))
            if len(names) > 1 and any(n.removesuffix("s") == kind or (not i and _is_header(n, kind)) for n in names):
                table = under_header(rows, i)
                return None if table.names == ["", kind] and not any(table.column(0)) else table
    for delimiter in DELIMITERS:
        rows = split_lines(lines, delimiter)
        widths = {len(row.cells) for row in rows}
        if len(widths) > 1 or widths <= {1} or not any(row.cells[0] for row in rows):
            continue
        is_prose = delimiter in ",;" and all(f"{delimiter} " in row.cells[0] for row in whole_lines(lines))
        if not is_prose and (unnamed := _unnamed_table(path, rows, kind, delimiter)):
            return unnamed
    return None


def _unnamed_table(path: PathLike, rows: list[Row], kind: str, delimiter: str) -> Table | None:
    headed, bare = under_header(rows, 0), Table(None, rows)
    numeric = [i for i in range(bare.width) if len(rows) > 1 and all(map(is_number, headed.column(i)))]
    if any(not is_number(rows[0].cells[i]) for i in numeric):
        return headed
    if kind == "context" and not any(map(_is_context, rows[0].cells)):
        return headed
    if delimiter == "," and len(numeric) == bare.width:  # numbers such as 1,000 or 0,5
        return None
    if delimiter == "\t" or (numeric and (kind == "item" or bare.counts_rows(0))):
        return bare
    return bare if kind == "item" and _is_csv(path) else None


def _is_csv(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".csv", ".tsv")


def _choose(table: Table, kind: str) -> int:
    columns = table.data_columns() or [table.width - 1]
    if kind == "context":
        columns = [i for i in columns if any(map(_is_context, table.column(i)))] or columns
    for header in ["key"] * (table.names == ["key", "value"] and kind == "item") + _HEADERS[kind]:
        if named := [i for i in columns if (table.name(i) or "").removesuffix("s") == header]:
            if len(named) > 1:
                raise InputError(f"the column {header!r} occurs twice.")
            if header == kind or len(_of_text(table, columns)) <= 1:
                return named[0] if header == kind else next(iter(_of_text(table, columns)), named[0])
    columns = [i for i in columns if table.name(i) not in _ORDER] or columns
    columns = _of_text(table, columns) or [i for i in columns if not table.counts_rows(i)] or columns[-1:]
    if len(columns) > 1:
        raise InputError(f"there is more than one column that could hold the {kind}s. Give one the header {kind}.")
    return columns[0]


def _of_text(table: Table, columns: list[int]) -> list[int]:
    return [i for i in columns if not all(is_number(cell) or cell == NESTED for cell in table.column(i))]


def _in_order(path: PathLike, rows: list[Row], ranks: list[str]) -> list[Row]:
    numbers = []
    for row, rank in zip(rows, ranks, strict=True):
        try:
            numbers.append(float(rank.lstrip("'").replace(",", ".")))
        except ValueError:
            raise InputError(f"{path}, {row.where}: its place in the order, {rank!r}, is not a number.") from None
    return [rows[i] for i in sorted(range(len(rows)), key=numbers.__getitem__)]


def _one_a_line(path: PathLike, rows: list[Row], kind: str) -> list[Row]:
    for row in rows:
        if "\t" in row.cells[0]:
            raise InputError(f"{path}, {row.where}: there is more than one column. Keep one {kind} a line.")
    texts = [row.cells[0] for row in rows]
    if headers := [i for i, text in enumerate(texts) if text.lower() in (kind, f"{kind}s")]:
        return [row for i, row in enumerate(rows) if i > headers[0] and i not in headers]
    first, *rest = texts
    if kind == "context":
        return rows[1:] if rest and not _is_context(first) and len(first.split()) == 1 else rows
    if first == "0" and rest and ("0" in rest or not any(map(is_number, rest))):  # pandas' name for a Series
        return rows[1:]
    over_numbers = len(rest) > 1 and not is_number(first) and all(map(is_number, rest))
    if (over_numbers or _is_csv(path)) and _is_header(column_name(first), kind):
        return rows[1:]
    if over_numbers or (_is_csv(path) and not is_number(first)):
        warn(f"{path} has no header item, so its first line, {first!r}, is read as an item.")
    return rows


def _normalised(rows: list[Row]) -> list[Row]:
    return [
        Row(row.where, [unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ") for cell in row.cells])
        for row in rows
    ]
