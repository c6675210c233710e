"""A user's file as lines, and as a table of text if it is CSV or one of its relatives."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import chardet

from interp.core import limits
from interp.core.errors import InputError
from interp.core.storage import PathLike

DELIMITERS = "\t;|,"
MARKDOWN_RULE = r"\s*\|[-:|\s]*-[-:|\s]*"
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"
_INDEX = re.compile(r"|unnamed[0-9]*|level0|indexlevel0|(row|problem|question|item|example)?(id|idx|index)|no|nr|row")

Known = Callable[[str], bool]
"""Whether a column of this name is one that the reader looks for."""


@dataclass(frozen=True)
class Row:
    where: str
    """Such as `line 3`."""
    cells: list[str]


@dataclass(frozen=True)
class Table:
    names: list[str] | None
    """As `column_name` gives them. None if there is no header."""
    rows: list[Row]
    above: Sequence[Row] = ()
    """What stands above the header, such as a title."""

    @property
    def width(self) -> int:
        return len(self.names) if self.names else max((len(row.cells) for row in self.rows), default=0)

    def column(self, i: int) -> list[str]:
        return [row.cells[i] if i < len(row.cells) else "" for row in self.rows]

    def name(self, i: int) -> str | None:
        return self.names[i] if self.names else None

    def data_columns(self) -> list[int]:
        """Those that hold something, and are not named as an index or an id."""
        filled = [i for i in range(self.width) if any(self.column(i))]
        return [i for i in filled if self.names is None or not _INDEX.fullmatch(self.names[i])]

    def counts_rows(self, i: int) -> bool:
        """Whether a column runs 0, 1, 2 or 1, 2, 3."""
        return any(self.column(i) == [str(start + k) for k in range(len(self.rows))] for start in (0, 1))


def column_name(cell: str) -> str:
    """`operand1` for `Operand 1`, `operand_1` and so on."""
    return re.sub(r"[\s_:#.]|\A'|(?<=\w\w)-", "", cell.lower())


def is_number(cell: str) -> bool:
    return re.fullmatch(r"'?[-+]?[0-9][0-9.,' ]*([eE][-+]?[0-9]+)?", cell.strip()) is not None


@contextmanager
def at(path: PathLike, row: Row | None = None) -> Iterator[None]:
    """Put the file, and the row, before any refusal made inside the block."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((f"{path}:", f"{path},")):
            raise
        raise InputError(f"{path}{f', {row.where}' if row else ''}: {error}") from None


def read_lines(path: PathLike) -> list[str]:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if len(data) > limits.FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.FILE_BYTES:,} bytes.")
    # chardet takes a file of a few bytes, or a short one that ends in DOS's Ctrl-Z, for binary.
    sample = data.replace(b"\x1a", b" ") * (4 if len(data) < 2**20 else 1)
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)["encoding"]
    try:
        text = data.decode(encoding) if encoding else "\0"
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as CSV or plain text, in UTF-8.")
    lines = re.split(r"\r*\n|\r", re.sub("[\ufeff\u200b\x1a]", "", text))
    if all(map(is_blank, lines)):
        raise InputError(f"{path} is empty.")
    return _written_by_r_as_tabs(_printed_as_tabs(lines))


def _printed_as_tabs(lines: list[str]) -> list[str]:
    """A table as pandas prints it has two spaces or more between its columns, and its index has no name."""
    filled = [line for line in lines if line.strip()]
    has_header = filled[0].startswith(" ") and not re.match(r" +[0-9]", filled[0])
    body = filled[has_header:]
    index = [r"[0-9]+" if has_header else str(i) for i in range(len(body))]
    is_indexed = all(re.match(rf"{i} {{2,}}\S", line) for i, line in zip(index, body, strict=True))
    if is_indexed and len(body) > 1 and (has_header or _differ_after_the_index(body)):
        return [re.sub(" {2,}", "\t", line) for line in lines]
    return lines


def _differ_after_the_index(lines: list[str]) -> bool:
    """Unlike the items `0  km`, `1  km` and `2  km`."""
    return len({line.split(maxsplit=1)[1] for line in lines}) == len(lines)


def _written_by_r_as_tabs(lines: list[str]) -> list[str]:
    """R's `write.table` has spaces between its columns, and no header over the quoted numbers of its rows."""
    header, *body = lines
    if not (any(body) and all(re.match(r'"[0-9]+"[ \t]\S', line) for line in body if line)):
        return lines
    tabbed = [re.sub(r'("[^"]*")| ', lambda found: found[1] or "\t", line) for line in lines]
    is_short = header.startswith('"') and tabbed[0].count("\t") + 1 == tabbed[1].count("\t")
    return [f"\t{tabbed[0]}", *tabbed[1:]] if is_short else lines


def whole_lines(lines: Sequence[str]) -> list[Row]:
    """Each line as one cell, less a spreadsheet's quotes and empty columns."""
    rows = []
    for number, line in enumerate(lines, start=1):
        if not is_blank(line):
            text = line.strip().strip(",;").strip()
            quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
            rows.append(Row(f"line {number}", [quoted[1].replace('""', '"').strip() if quoted else text]))
    return rows


def split_lines(lines: Sequence[str], delimiter: str, *, trim: bool = True) -> list[Row]:
    """The rows, trimmed of empty cells at their ends. None are found if the lines are not CSV with this delimiter."""
    reader, rows, start = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True), [], 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while trim and cells and not cells[-1]:
                cells.pop()
            if any(cells) and (reader.line_num > start or not is_blank(lines[start - 1])):
                rows.append(Row(f"line {start}", cells))
            start = reader.line_num + 1
    except csv.Error:
        return []
    return rows


def under_header(rows: Sequence[Row], header: int) -> Table:
    """A header that comes again, where two exports were joined, is left out."""
    names = list(map(column_name, rows[header].cells))
    below = [row for row in rows[header + 1 :] if list(map(column_name, row.cells)) != names]
    return Table(names, below, rows[:header])


def check_widths(path: PathLike, table: Table) -> None:
    for row in table.rows:
        if len(row.cells) > table.width:
            raise InputError(
                f"{path}, {row.where}: it has more cells than the header's {table.width}. If a number holds a "
                "separator, as in 1,234, write it without. If text does, put it in quotes."
            )


def is_blank(line: str) -> bool:
    """Or an empty row, a comment, or Markdown's fence or the rule under its table's header."""
    return re.fullmatch(r'[\s,;|"]*|\s*(#|//)(\s.*)?|```\w*|sep=.|' + MARKDOWN_RULE, line) is not None
