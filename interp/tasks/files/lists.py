"""The one column of a user's file that holds its items or its contexts."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from interp.core.errors import InputError, warn
from interp.core.storage import PathLike
from interp.tasks.files.json_layouts import NESTED, json_table
from interp.tasks.files.tabular import (
    DELIMITERS,
    MARKDOWN_RULE,
    Row,
    Table,
    at,
    check_widths,
    column_name,
    is_blank,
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

_COUNTED_WITH_NUMBERS = "zero", "none", "nil", "one", "ace", "k"
"""First items of a list that goes on in numerals, such as cards or school grades."""

_ORDER = "rank", "order", "position"
_INTERVAL = r"[\[(][-0-9.]+, ?[-0-9.]+[\])]"


def read_column(path: PathLike, kind: str) -> list[Row]:
    """A row for each item or context, in order. Its cells are its text and, for a context that has one, its name."""
    lines = read_lines(path)
    are_intervals = len(rows := whole_lines(lines)) > 1 and all(re.fullmatch(_INTERVAL, row.cells[0]) for row in rows)
    table = None if are_intervals else json_table(path, lines, lambda name: name.removesuffix("s") == kind)
    table = table or (None if are_intervals else _table(path, lines, kind))
    if table is None:
        rows = _one_a_line(path, rows, kind)
        return _normalised(_without_bullets(rows) if kind == "item" else rows)
    if not table.rows:
        return []
    check_widths(path, table)
    with at(path):
        chosen = _choose(table, kind)
    named = [i for i in table.data_columns() if kind == "context" and table.name(i) in ("name", "key") and i != chosen]
    named = [i for i in named if not table.counts_rows(i)]
    rows = [
        Row(row.where, list(cells))
        for row, *cells in zip(table.rows, *map(table.column, [chosen, *named[:1]]), strict=True)
    ]
    for row in rows:
        if row.cells[0] in ("", NESTED):
            raise InputError(f"{path}, {row.where}: it has {'no' if not row.cells[0] else 'more than one'} {kind}.")
    if kind == "item" and (order := [i for i in _of_ranks(table) if i != chosen]):
        rows = _in_order(path, rows, table.column(order[0]))
    elif kind == "item" and _has_shuffled_keys(table):
        warn(f"the keys of {path} are not in order. The items are read in the order in which they stand.")
    return _normalised(rows)


def _has_shuffled_keys(table: Table) -> bool:
    """As in the JSON of a Series that was sorted, and of a dict whose numbered keys were sorted as text."""
    keys = table.column(0)
    return table.names == ["key", "value"] and all(map(str.isdecimal, keys)) and keys != sorted(keys, key=int)


def _of_ranks(table: Table) -> list[int]:
    """A column `rank` of words holds the items themselves. In a JSON object, a number under each item ranks it."""
    if table.names == ["key", "value"] and _of_text(table, [0, 1]) == [0] and NESTED not in table.column(1):
        return [1]
    return [i for i in range(table.width) if table.name(i) in _ORDER and any(map(is_number, table.column(i)))]


def _is_header(name: str, kind: str) -> bool:
    return name.removesuffix("s") in _HEADERS[kind]


def _is_context(cell: str) -> bool:
    return re.search(r"\[.+\]|%[ds]", cell) is not None


def _table(path: PathLike, lines: Sequence[str], kind: str) -> Table | None:
    """None if each line is one entry. An entry may hold commas, so only a header or the file's suffix tells."""
    for i, (header, rule) in enumerate(pairwise(lines[:1000])):
        is_markdown = "|" in header and not is_blank(header) and re.fullmatch(MARKDOWN_RULE, rule)
        if is_markdown and (rows := split_lines([*[""] * i, *lines[i:]], "|")):
            return under_header(rows, 0)
    for delimiter in DELIMITERS + " ":
        rows = split_lines(lines, delimiter)
        for i, row in enumerate(rows[: max(1, min(len(rows) - 1, 1000))]):
            names = [column_name(cell).removesuffix("s") for cell in row.cells]
            if delimiter == " " and not set(names) <= {kind, *_ORDER}:
                continue
            if len(names) > 1 and _are_names(row) and (kind in names or _is_ranked(names, rows[i + 1 : i + 2])):
                return under_header(rows, i)
    if any(column_name(row.cells[0]).removesuffix("s") == kind for row in whole_lines(lines)):
        has_line_breaks = _is_csv(path) and any(line.startswith('"') and line.count('"') % 2 for line in lines)
        return under_header(split_lines(lines, ","), 0) if has_line_breaks else None
    for delimiter in DELIMITERS:
        rows = split_lines(lines, delimiter)
        widths = {len(row.cells) for row in rows}
        is_ragged = len(widths) > 1 and len({len(row.cells) for row in split_lines(lines, delimiter, trim=False)}) > 1
        if is_ragged or widths <= {1} or (delimiter != "|" and not any(row.cells[0] for row in rows)):
            continue
        headed, texts = under_header(rows, 0), [row.cells[0] for row in whole_lines(lines)]
        is_prose = all(re.search(f"[{delimiter}] ", text) for text in texts) and delimiter in ",;"
        numbered = any(all(map(is_number, headed.column(i))) and not is_number(c) for i, c in enumerate(rows[0].cells))
        has_known_name = any(_is_header(name, kind) for name in headed.names or ())
        if _are_names(rows[0]) and headed.rows and (numbered or kind == "context" or (has_known_name and not is_prose)):
            return headed
        if delimiter == "," and all(re.search(r"[0-9],[0-9]", text) for text in texts):  # 1,000 km or 0,5 l
            are_thousands = all(re.match("[1-9][0-9]*,[0-9]{3}", text) for text in texts)
            may_be_columns = Table(None, rows).counts_rows(0) and not are_thousands
        elif delimiter == "\t" or (not is_prose and (_has_index(rows) or (_is_csv(path) and kind == "item"))):
            return Table(None, rows)
        else:
            may_be_columns = not is_prose
        if may_be_columns and _is_csv(path):
            warn(f"{path} has no header, so each line is one {kind}, such as {texts[0]!r}. Add the header {kind}.")
    return None


def _is_ranked(names: list[str], below: list[Row]) -> bool:
    return len(names) == 2 and names[1] in _ORDER and any(is_number(row.cells[-1]) for row in below)


def _are_names(row: Row) -> bool:
    return all(re.fullmatch(r"[\w .:#()/'-]{0,40}", cell) and not _is_context(cell) for cell in row.cells)


def _has_index(rows: list[Row]) -> bool:
    table = Table(None, rows)
    return len(rows) > 1 and table.counts_rows(0) and all(re.match(r"[^\W\d]|\[.+\] \w", c) for c in table.column(1))


def _is_csv(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".csv", ".tsv")


def _choose(table: Table, kind: str) -> int:
    columns = [i for i in table.data_columns() if i not in _of_ranks(table)]
    if not columns or any(table.name(i) == kind and not any(table.column(i)) for i in range(table.width)):
        raise InputError(f"no column holds any {kind}s.")
    if kind == "context":
        columns = [i for i in columns if any(map(_is_context, table.column(i)))] or columns
    if table.names == ["key", "value"] and kind == "item":  # a JSON object: an index for each item, or its rank
        return 1 if table.counts_rows(0) or _of_text(table, [0, 1]) == [1] else 0
    of_text = _of_text(table, columns)
    for header in _HEADERS[kind]:
        if named := [i for i in columns if (table.name(i) or "").removesuffix("s") == header]:
            if len(named) > 1:
                raise InputError(f"the column {header!r} occurs twice.")
            if header == kind or of_text in ([], named):
                return named[0]
            if not table.counts_rows(named[0]):  # as the months' numbers do
                of_text = list({*named, *of_text})
    columns = of_text or [i for i in columns if not table.counts_rows(i)] or columns[-1:]
    if len(columns) > 1:
        raise InputError(f"there is more than one column that could hold the {kind}s. Give one the header {kind}.")
    return columns[0]


def _of_text(table: Table, columns: list[int]) -> list[int]:
    return [i for i in columns if not all(is_number(cell) or cell == NESTED for cell in table.column(i))]


def _in_order(path: PathLike, rows: list[Row], ranks: list[str]) -> list[Row]:
    numbers = []
    for row, rank in zip(rows, ranks, strict=True):
        try:
            numbers.append(Fraction(rank.lstrip("'").replace(",", ".")))
        except (ValueError, ZeroDivisionError):
            raise InputError(f"{path}, {row.where}: its place in the order, {rank!r}, is not a number.") from None
    if len(rows) > 2 and rows[-1].cells[0].lower() == "total" and numbers[-1] == sum(numbers[:-1]):
        raise InputError(f"{path}, {rows[-1].where}: this looks like a row of totals, and not an item. Remove it.")
    return [rows[i] for i in sorted(range(len(rows)), key=numbers.__getitem__)]


def _one_a_line(path: PathLike, rows: list[Row], kind: str) -> list[Row]:
    for row in rows:
        if "\t" in row.cells[0]:
            raise InputError(f"{path}, {row.where}: there is more than one column. Keep one {kind} a line.")
        if kind == "item" and re.search(r"""[\[{]\s*["'].*["']\s*[,:]|= \[\Z|\bdtype: \w+\Z""", row.cells[0]):
            raise InputError(f"{path}, {row.where}: this is JSON or code among other text. Keep the list alone.")
    texts = [row.cells[0] for row in rows]
    if headers := [i for i, text in enumerate(texts) if text.lower().removesuffix(":") in (kind, f"{kind}s")]:
        return [row for i, row in enumerate(rows) if i > headers[0] and i not in headers]
    first, *rest = texts
    if kind == "context":
        return rows[1:] if rest and not _is_context(first) and len(first.split()) == 1 else rows
    return rows[1:] if rest and _heads_items(path, first, rest) else rows


def _heads_items(path: PathLike, first: str, rest: list[str]) -> bool:
    """Whether a single column's first line is a header. Where it could be either, a warning says how it was read."""
    over_numbers = len(rest) > 1 and not is_number(first) and all(map(is_number, rest))
    is_usual = _is_header(column_name(first), "item")
    names_series = first == "0" and not re.search("[0-9]", "".join(rest))  # as pandas does
    if (over_numbers and is_usual) or (first == "0" and "0" in rest):
        return True
    if _is_csv(path) and (is_usual or names_series or (over_numbers and first.lower() not in _COUNTED_WITH_NUMBERS)):
        warn(f"{path}: its first line, {first!r}, is read as a header. If it is an item, put the header item above it.")
        return True
    if over_numbers or (_is_csv(path) and not is_number(first)):
        warn(f"{path} has no header item, so its first line, {first!r}, is read as an item.")
    return False


def _without_bullets(rows: list[Row]) -> list[Row]:
    """As in Markdown and YAML."""
    if all(re.match(r"[-*\N{BULLET}] +[^\W\d]", row.cells[0]) for row in rows):
        return [Row(row.where, [row.cells[0][1:].strip()]) for row in rows]
    return rows


def _normalised(rows: list[Row]) -> list[Row]:
    return [
        Row(row.where, [unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ") for cell in row.cells])
        for row in rows
    ]
