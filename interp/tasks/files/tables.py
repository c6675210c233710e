"""A user's file as a table of text, whether it holds JSON, CSV or one of its relatives, or one entry a line."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any

from interp.core import limits
from interp.core.errors import InputError
from interp.core.storage import PathLike

LINE_LENGTH = 20_000
CELLS = 20_000_000
TOP = 100
"""A file's layout is told from this many lines."""

_AS_UTF8 = "Save the file as UTF-8 text, which a spreadsheet calls CSV UTF-8."
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff\ufffd]")
_NUMBER = re.compile(r"'?[-+]?(\d{1,30}([.,]\d{0,30})?|\.\d{1,30})([eE][-+]?\d\d?)?")
_THOUSANDS = re.compile(r"'?-?[1-9]\d{0,2}([.,\s]\d{3})+")
# A blank row, a comment, a Markdown fence or rule, or Excel's note of the delimiter.
_SKIPPED = re.compile(r'([\s,;|]|""(?!"))*+|\s*+(#|# .*|// .*)|```\w*|sep=.|[ |:]*+-[-: ]*+\|[-|: ]*+')
# A row as R and NumPy write one: numbers or quoted text, with spaces between.
_SPACED = re.compile(r' *+(("[^"]*+"|-?\d[-+.\deE]*+|NaN|NA|TRUE|FALSE)( ++|\Z)){2,}')
# A context, a problem or a missing value, none of which is the name of a column.
_DATA = re.compile(r"%[ds]|\d\D++\d|\A(?i:na|n/a|nan|none|null)\Z")
_JSON_GAP = re.compile(r"(?:[\s,]++|(?:```|//|# ).*+)*+")
_JSON_START = re.compile(_JSON_GAP.pattern + r"""(\{\s*+["']|\[\s*+["'{\[]|\[\n|\[[-\d][^\[\])]*+\][\s`]*+\Z)""")

IsHeader = Callable[[set[str]], object]
"""True if these column names include one that the reader looks for."""

Row = tuple[str, list[str]]
"""A row's place, such as `line 3`, and its cells."""

Layout = tuple[list[str], str, int]
"""Any header, any delimiter, and the index of the line at which the rows start."""


@dataclass(frozen=True)
class Table:
    columns: dict[str, list[str]]
    """The cells under each name. A column with no name is called `column1`, `column2` and so on."""
    places: list[str]
    has_header: bool
    text: str
    """The whole file, with its titles and comments."""

    def read(self, column: str, parse: Callable[[str], Any] = str, *, optional: bool = False) -> list[Any]:
        """Parse each cell of a column. An empty cell is refused or, if the column is optional, gives None."""
        values = []
        for place, cell in zip(self.places, self.columns[column], strict=True):
            with at(place):
                if cell == "\0" or not (cell or optional):
                    fault = "holds a list or an object" if cell else "is empty"
                    raise InputError(f"the column {column!r} {fault}. Give it one value, or remove the row.")
                if _NOT_TEXT.search(cell):
                    raise InputError(f"{cell[:60]!r} is in an old encoding, or holds a control character. {_AS_UTF8}")
                _check_size(len(cell), LINE_LENGTH, "characters in a cell")
                values.append(parse(unicodedata.normalize("NFC", cell).replace("\xa0", " ")) if cell else None)
        return values


@contextmanager
def at(place: object) -> Iterator[None]:
    """Put a file's name or a line's number before any refusal that is made inside the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def column_name(cell: str) -> str:
    """`operand1` for `Operand 1`, `operand_1` and so on."""
    return "".join(char for char in unicodedata.normalize("NFC", cell).lower() if char not in " \xa0_.#'-")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def number(cell: str) -> Decimal:
    """A number as people, spreadsheets, R and NumPy write one."""
    if _THOUSANDS.fullmatch(cell):
        if "." in cell or "," in cell:
            raise InputError(f"{cell!r} could be thousands or a decimal. Write it without the separator.")
        cell = "".join(cell.split())
    if not is_number(cell):
        raise InputError(
            f"{cell[:60]!r} is not a number (of at most 30 digits, with an exponent under 100). Correct it, or remove "
            "the row."
        )
    return Decimal(cell.lstrip("'").replace(",", "."))


def read_table(path: PathLike, is_header: IsHeader, most: int, *, commas_split: bool) -> Table:
    """Read at most `most` rows. With no known header, only tabs and Markdown part cells unless `commas_split`."""
    text = _read_text(path)
    if Path(path).suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        header, rows = _json_rows(text, is_header, most)
    else:
        header, rows = _text_rows(text, is_header, most, commas_split)
    if not any(any(cells) for _, cells in rows):
        raise InputError("the file is empty, or has only a header.")
    width = len(header or rows[0][1])
    _check_size(width * len(rows), CELLS, "cells")
    for place, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{place}: there are more cells than the table's {width}. If a number holds a separator, as in 1,234, "
                "write it without. If text does, put it in quotes."
            )
    columns: dict[str, list[str]] = {}
    for i, name in enumerate(map(column_name, header or [""] * width)):
        if name in columns:
            raise InputError(f"the column {name!r} occurs twice. Rename or remove one.")
        column = [cells[i] if i < len(cells) else "" for _, cells in rows]
        if name or any(column):
            columns[name or f"column{i + 1}"] = column
    return Table(columns, [place for place, _ in rows], bool(header), text)


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise InputError(f"there are more than {limit:,} {what}, which is the limit. Use a part of the data.")


def _read_text(path: PathLike) -> str:
    """Bytes that are not Unicode become U+FFFD, which `Table.read` refuses in any cell that is used."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    _check_size(len(data), limits.FILE_BYTES, "bytes")
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise InputError(f"this is not text. It may be a workbook, such as .xlsx. {_AS_UTF8}")
    for invisible in "\ufeff\u200b\x1a":
        text = text.replace(invisible, "")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _text_rows(text: str, is_header: IsHeader, most: int, commas_split: bool) -> tuple[list[str], list[Row]]:
    _check_size(text.count("\n"), 2 * most, "lines")
    lines = text.split("\n")
    longest = max(lines, key=len)
    with at(f"line {lines.index(longest) + 1}"):
        _check_size(len(longest), LINE_LENGTH, "characters in a line")
    top = dict(islice(((i, line) for i, line in enumerate(lines) if not _SKIPPED.fullmatch(line)), TOP))
    header, delimiter, start = _layout(lines, top, is_header, commas_split) if top else ([], "", 0)
    _check_size(sum(map(bool, lines[start:])), most, "rows")
    rows = list(_split_rows(lines, start, delimiter))
    for place, cells in rows:
        if cells == header:
            raise InputError(f"{place}: the header comes again. Remove it or, if it is an entry, use a JSON list.")
    return header, rows


def _layout(lines: list[str], top: dict[int, str], is_header: IsHeader, commas_split: bool) -> Layout:
    """Tell the layout from `top`, which has the first lines that are not skipped, by index."""
    first = min(top)
    delimiters = "\t;|, " if _SPACED.fullmatch(top[max(top)]) else "\t;|,"
    splits = {delimiter: [_split(line, delimiter) for line in top.values()] for delimiter in delimiters}
    for delimiter, (cells, *rows) in splits.items():  # R's write.table has no name above its quoted row numbers
        if {len(row) for row in rows} == {len(cells) + 1} and all(line[0] == '"' for line in top.values()):
            return ["", *cells], delimiter, first + 1
    if found := _known_header(lines, top, delimiters, is_header):
        return found
    is_markdown = top[first].startswith("|") and first + 1 not in top
    for delimiter, (cells, *rows) in splits.items():
        splits_cells = commas_split or delimiter == "\t" or delimiter == top[first][0] == "|"
        if min(map(len, [cells, *rows])) > 1 and splits_cells:
            if cells == [str(i) for i in range(len(cells))]:
                raise InputError(f"line {first + 1}: this could be a row, or pandas' header. Add a header of names.")
            return (cells, delimiter, first + 1) if is_markdown or _must_head(cells, rows) else ([], delimiter, first)
    return [], "", first


def _known_header(lines: list[str], top: dict[int, str], delimiters: str, is_header: IsHeader) -> Layout | None:
    """The widest row of known names, since a title may be one such name. NumPy writes its header as a comment."""
    first = min(top)
    found: dict[tuple[str, ...], tuple[int, str]] = {}
    comment = {first - 1: lines[first - 1].lstrip("# ")} if first else {}
    for (i, line), delimiter in product((comment | top).items(), delimiters):
        cells = _split(line, delimiter)
        fits = i in top or (len(cells) == len(_split(top[first], delimiter)) > 1 and _DATA.search(top[first]))
        if fits and all(map(_is_name, cells)) and is_header(set(map(column_name, cells))):
            found.setdefault(tuple(cells), (i, delimiter))
    if not found:
        return None
    header = max(reversed(found), key=len)
    i, delimiter = found[header]
    _check_titles(top, i, delimiter)
    return list(header), delimiter if len(header) > 1 else "", i + 1


def _is_name(cell: str) -> bool:
    return not is_number(cell) and not _DATA.search(cell)


def _must_head(first: list[str], rows: list[list[str]]) -> bool:
    """True if a row of unknown names is a header: it has pandas' empty corner, or words above a column of data."""
    columns = list(zip(*rows, strict=False))
    above_data = any(name and not any(map(_is_name, column)) for name, column in zip(first, columns, strict=False))
    return (above_data and all(map(_is_name, first))) or bool(columns and not first[0] and all(columns[0]))


def _check_titles(top: dict[int, str], header: int, delimiter: str) -> None:
    """Refuse a line above the header that could be a row. One line that a blank line sets off is a title."""
    kinds = {i: [_is_name(cell) for cell in _split(line, delimiter) if cell] for i, line in top.items()}
    above, below = [i for i in top if i < header], [i for i in top if i > header]
    is_set_off = len(above) == 1 and above[0] + 1 < header and header + 1 in top
    for i in above:
        if not any(map(str.isalpha, top[i])) or (below and kinds[i] == kinds[below[0]] and not is_set_off):
            raise InputError(
                f"line {i + 1}: {top[i][:60]!r} could be a title, or an entry above the header on line {header + 1}. "
                "Put '# ' before a title. If both lines are entries, use a JSON list."
            )


def _split(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))]


def _split_rows(lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    """With no delimiter, a line is one cell, less a spreadsheet's quotes and trailing commas."""
    numbered = enumerate(lines[start:], start + 1)
    for i, line in numbered:
        if _SKIPPED.fullmatch(line):
            continue
        whole = line.strip().rstrip(",; ")
        if not delimiter and not (whole.startswith('"') and (whole.endswith('"') or whole.count('"') % 2)):
            yield f"line {i}", whole.split("\t")
            continue
        onwards = (f"{text}\n" for _, text in chain([(i, line.strip(" "))], numbered))  # quotes may span lines
        try:
            cells = next(csv.reader(onwards, delimiter=delimiter or ",", skipinitialspace=True, strict=True))
        except csv.Error:
            raise InputError(f'line {i}: a quote is not closed where its cell ends. Within quotes, write "".') from None
        yield f"line {i}", [cell.strip() for cell in cells]


def _json_rows(text: str, is_header: IsHeader, most: int) -> tuple[list[str], list[Row]]:
    _check_size(max(text.count("{"), text.count("[")), limits.PROMPTS, "JSON objects or lists")
    _check_size(text.count(","), 5 * most, "JSON values")
    _check_size(max(part.count('":') for part in text.replace("{", "}").split("}")), most, "rows")  # one object's keys
    entries = list(islice(_json_values(text), most + 1))
    if len(entries) == 1:
        records = _records(entries[0][1], is_header, most)
        entries = [(f"entry {i}", record) for i, record in enumerate(records, 1)]
    _check_size(len(entries), most, "rows")
    header = list(dict.fromkeys(key for _, entry in entries if isinstance(entry, dict) for key in entry))
    _check_size(len(header) * len(entries), CELLS, "cells")
    rows = []
    for place, entry in entries:
        if header and not isinstance(entry, dict):
            raise InputError(f"{place}: this is not a JSON object, as the others are. Make it one, or remove it.")
        values = map(entry.get, header) if header else entry if isinstance(entry, list) else [entry]
        rows.append((place, [_cell(value) for value in values]))
    first = rows[0][1] if rows and not header else []
    if len(first) > 1 and all(map(_is_name, first)) and is_header(set(map(column_name, first))):
        return first, rows[1:]
    return ["value"] if len(first) == 1 else header, rows


def _cell(value: Any) -> str:
    """A list or an object within a record becomes a zero character, which `Table.read` refuses."""
    return "\0" if isinstance(value, list | dict) else "" if value is None else str(value)


def _json_values(text: str) -> Iterator[tuple[str, Any]]:
    """Each value of JSON or JSON Lines, with its line. Numbers stay text, so that none is rounded."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=str, parse_int=str, strict=False)
    line, start, end = 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: this is not valid JSON ({error.msg}). Correct it.") from None
        except RecursionError:
            raise InputError(f"line {line}: this JSON is nested too deeply. Use a list of records.") from None
        yield f"line {line}", value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"the key {key!r} occurs twice in one object. Rename or remove one.")
    return found


def _records(document: Any, is_header: IsHeader, most: int) -> Iterable[Any]:
    """The rows of one JSON value: a list, a list under a key, or any of pandas' orients."""
    if not isinstance(document, dict):
        return document[: most + 1] if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    objects = {key: value for key, value in document.items() if isinstance(value, dict)}
    _check_size(max(map(len, [document, *lists.values(), *objects.values()])), most, "rows")
    tables = [key for key, value in lists.items() if isinstance(value[0], list | dict)]
    if len(tables) > 1:
        raise InputError(f"there are several lists, under {', '.join(tables[:5])}. Keep one in a file.")
    are_contexts = all(isinstance(value, str) and "[" in value for value in document.values())
    if not are_contexts and is_header(set(map(column_name, document.keys() - lists.keys() - objects.keys()))):
        return [document]
    if tables and "columns" in lists and all(isinstance(row, list) for row in lists[tables[0]]):
        return (dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists[tables[0]])
    if tables:
        return lists[tables[0]]
    if lists:
        objects = {name: dict(zip(map(str, count()), column, strict=False)) for name, column in lists.items()}
    elif len(objects) < len(document):
        return ({"key": key, "value": value} for key, value in document.items())
    keys = dict.fromkeys(key for inner in objects.values() for key in inner)
    are_rows, are_columns = all(map(str.isdecimal, objects)), all(map(str.isdecimal, keys))
    if are_rows and are_columns and len(objects) > 1:
        raise InputError("these objects could be rows or columns, since all their keys are numbers. Name the columns.")
    if not are_columns and (are_rows or not is_header(set(map(column_name, objects)))):
        return ({"key": key} | record for key, record in objects.items())
    _check_size(len(keys) * len(objects), CELLS, "cells")
    return ({"key": key} | {name: column.get(key) for name, column in objects.items()} for key in keys)
