"""Files of ordered items, and of contexts."""

import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice
from interp.core.storage import PathLike
from interp.tasks.files.tables import IsHeader, Table, at, column_name, is_number, number, read_table
from interp.tasks.prompts import Prompt
from interp.tasks.sequences import sequence

_RANKS = "rank", "order", "position"
_INDEXES = "id", "idx", "index", "no", "nr", "row", "unnamed:0", "level0"
_CONTEXT_HEADERS = {"context", "contexts", "pattern", "template", "prompt", "text", "sentence"}

# A mark between cells, unlike the commas of `1,000` and `small, but not tiny`.
_DELIMITER = re.compile(r"(?<!\d)[,;|](?! )|[,;|](?![ \d])")
# A bullet, or a row's number.
_MARKER = re.compile(r"[-*\N{BULLET}] +[^\W\d]|\d++([.)] |  |[,;][^\W\d])")


@checked
def read_items(path: PathLike, *, column: str | None = None) -> tuple[str, ...]:
    """Read an ordered list: one item a line, a column of a table, or a JSON list.

    Args:
        path: The file. The items keep its order, unless a column `rank` or `order` sorts them.
        column: The column that holds the items. By default it is `item`, or else the only column of text.
    """

    def is_header(names: set[str]) -> bool:
        return bool(names & {"item", "items"} or (len(names) > 1 and names & {"rank", "order"}))

    with at(path):
        table, chosen = _read_column(path, "item", column, is_header, _is_word)
        items = table.read(chosen)
        if not table.has_header and len(table.columns) == 1:
            _check_bare_items(table, items, path)
        if len(table.columns) > 1 and items[-1].lower() == "total":
            raise InputError(f"{table.places[-1]}: this could be a row of totals. Remove it, or use a JSON list.")
        return sequence([items[i] for i in _order(table, chosen)])


@checked
def read_contexts(path: PathLike, *, column: str | None = None) -> dict[str, str]:
    """Read contexts such as `It costs [%d]`: one a line, a column of a table, or a JSON list.

    Args:
        path: The file. The contexts are keyed by its column `name` if it has one, and otherwise by their text.
        column: The column that holds the contexts. By default it is `context`, or else the only one with brackets.
    """
    with at(path):
        table, chosen = _read_column(path, "context", column, _CONTEXT_HEADERS.intersection, lambda cell: "[" in cell)
        named_by = next((name for name in ("name", "key") if any(map(_is_word, table.columns.get(name, [])))), chosen)
        contexts: dict[str, str] = {}
        for place, name, text in zip(table.places, table.read(named_by), table.read(chosen), strict=True):
            with at(place):
                Prompt.marked(text, 0)
                if contexts.setdefault(name, text) != text:
                    raise InputError(f"two contexts are named {name!r}. Rename one.")
        return contexts


def _read_column(
    path: PathLike, kind: str, column: str | None, is_header: IsHeader, fits: Callable[[str], bool]
) -> tuple[Table, str]:
    """The table, and its column of entries: the user's, the one named `kind`, or the only one whose cells fit."""
    if column:
        table = read_table(path, lambda names: column_name(column) in names, limits.ITEMS, commas_split=_is_csv(path))
        if not table.has_header:
            raise InputError(f"no header has a column {column!r}. Correct the name, or add the header.")
        return table, check_choice("column", column_name(column), table.columns)
    table = read_table(path, is_header, limits.ITEMS, commas_split=_is_csv(path))
    others = [name for name in table.columns if name not in (*_INDEXES, *_ranks(table))]
    found = [name for name in others if name in (kind, f"{kind}s")]
    found = found or [name for name in others if any(map(fits, table.columns[name]))]
    found = found or [name for name in others if not (table.has_header and name in ("column1", "key"))]
    # With no header, a comma may be part of an entry, and a first row with an empty cell may be a title.
    is_unsure = _is_sheet(path) or not all(cells[0] for cells in table.columns.values())
    shown = [name if table.has_header else cells[0] for name, cells in table.columns.items()]
    if len(found) != 1 or (is_unsure and not table.has_header and len(table.columns) > 1):
        raise InputError(
            f"cannot tell which column holds the {kind}s, of {', '.join(shown)[:200]}. Give it the header "
            f"{kind}, or name it with --{kind}-column (in Python, column=). If each line is one {kind}, "
            "put that header above them."
        )
    entries = table.columns[found[0]]
    if len(table.columns) == 1 and all(map(_MARKER.match, entries[:2])) and f'"{entries[0][:2]}' not in table.text:
        raise InputError(
            f"{table.places[0]}: the lines start with bullets or numbers. Remove those or, if they belong to the "
            f"{kind}s, put each line in quotes."
        )
    return table, found[0]


def _is_csv(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".csv"


def _is_sheet(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".csv", ".tsv")


def _is_word(cell: str) -> bool:
    return cell not in ("", "\0") and not is_number(cell)


def _check_bare_items(table: Table, items: list[str], path: PathLike) -> None:
    """Refuse lines with no header if the first could be a title or a header, or if a line could hold several cells."""
    first, *rest = items
    heads_numbers = not any(map(str.isdigit, first)) and len(rest) > 1 and all(re.search(r"\d", item) for item in rest)
    heads_sheet = _is_sheet(path) and (_is_word(first) or first == "0")
    is_set_off = len(rest) > 1 and f"{first}\n\n" in table.text and f"{rest[0]}\n\n" not in table.text
    if heads_numbers or (heads_sheet and any(map(_is_word, items))) or is_set_off or first[-1] in ":[":
        raise InputError(
            f"{table.places[0]}: {first[:60]!r} could be a header or an item. If it is an item, put the header item "
            "above it. If not, change it to item, or name it with --item-column (in Python, column=)."
        )
    for place, item in zip(table.places, items, strict=True):
        if _DELIMITER.search(item):
            raise InputError(f"{place}: {item[:60]!r} could be one item or several cells. Add a header, such as item.")


def _ranks(table: Table) -> list[str]:
    """The columns that give an order. A column `rank` of words, such as `captain`, does not."""
    return [name for name in _RANKS if any(map(is_number, table.columns.get(name, [])))]


def _order(table: Table, chosen: str) -> list[int]:
    """The rows' indices, by rank. A JSON object has no order, so its numbers must agree with the order written."""
    ranks = [name for name in _ranks(table) if name != chosen]
    if len(ranks) > 1:
        raise InputError(f"the columns {' and '.join(ranks)} could each give the order. Rename or remove one.")
    of_object = [name for name in ("key", "value") if {"key", name} <= set(table.columns) and name != chosen]
    numbered = ranks or [name for name in of_object if all(map(is_number, table.columns[name]))]
    numbers = table.read(numbered[0], number) if numbered else range(len(table.places))
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    for i, j in pairwise(order):
        if numbers[i] == numbers[j] or (i > j and not ranks):
            raise InputError(
                f"{table.places[j]}: cannot tell if this comes before or after {table.places[i]}. Give each item a "
                "number of its own in a column rank, or use a JSON list."
            )
    return order
