"""Tables as CSV that a spreadsheet shows as they are, and that load back unchanged."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import pandas as pd

from interp.core.errors import InputError, as_number, check_choice
from interp.results import exact

# Text that a spreadsheet would run as a formula, trim, or turn into a number, a date or a truth value.
_FRAGILE = re.compile(r"\A(?:[=+\-@'\s]|[0-9.,:/$%()eE\s-]*\Z|(?i:true|false)\Z)")
_NUMBERS: dict[str, Callable[[str], Any]] = {"b": "True".__eq__, "i": int, "u": int, "f": float}
_WORDS = {"True": True, "False": False}
_keys_are_columns: ContextVar[bool] = ContextVar("keys_are_columns", default=False)


@contextmanager
def keys_in_columns() -> Iterator[None]:
    """Inside the block, results drop an unnamed integer index. The built-in studies keep every key in a column."""
    token = _keys_are_columns.set(True)
    try:
        yield
    finally:
        _keys_are_columns.reset(token)


def tidy(table: pd.DataFrame, model: str | None) -> pd.DataFrame:
    """The table in a form that loads back unchanged, with the model's name as its first column."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"a result's tables must be pandas DataFrames, not {type(table).__name__}.")
    table = _with_row_names(table)
    names = ["_".join(filter(None, map(str, c))) if isinstance(c, tuple) else str(c) for c in table.columns]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"a result's table has two columns named {repeated[0]!r}. Rename one.")
    table = table.set_axis(pd.Index(names, dtype=str), axis=1)
    for name in names:
        if len(table) and str(table[name].dtype) in ("object", "category"):  # such as tensors of one number
            plain = pd.Series(list(map(as_number, table[name])), dtype=object).infer_objects()
            if not any(isinstance(value, int) and abs(value) > 2**53 for value in table[name]) or plain.dtype != float:
                table[name] = plain
    return table if model is None or "model" in table else table.assign(model=model)[["model", *names]]


def _with_row_names(table: pd.DataFrame) -> pd.DataFrame:
    """Turn the index into columns, unless it only numbers the rows from 0 or repeats the column of its own name.

    The numbers that filtering and sorting leave behind are kept too, since nothing tells them from layers or heads.
    """
    index, columns = table.index, {}
    for i, name in enumerate(index.names):
        level = index.get_level_values(i)
        is_numbered = name is None and index.nlevels == 1 and (pd.api.types.is_integer_dtype(level) or level.empty)
        if is_numbered and (_keys_are_columns.get() or level.equals(pd.RangeIndex(len(level)))):
            continue
        if name in table and list(level) == list(table[name]):
            continue
        name = ("index" if index.nlevels == 1 else f"level_{i}") if name is None else name
        columns[f"{name}_index" if name in table or name in columns else name] = pd.Series(level.array)
    table = table.reset_index(drop=True)
    for place, (name, level) in enumerate(columns.items()):
        table.insert(place, name, level)
    return table


def rows_where(table: pd.DataFrame, where: Mapping[str, Any]) -> pd.DataFrame:
    """The rows that have, in each of some columns, the given value or one of the given values."""
    for name, values in where.items():
        column = table[check_choice("column", name, map(str, table.columns))]
        table = table[column.isin(values if pd.api.types.is_list_like(values) else [as_number(values)])]
    return table


def to_csv(table: pd.DataFrame) -> tuple[bytes, dict[str, str]]:
    """The CSV's bytes, and each column's dtype. Text that a spreadsheet would alter gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_format_cell(str(name)) for name in table.columns)
    writer.writerows([_format_cell(value) for value in row] for row in table.astype(object).itertuples(index=False))
    data = text.getvalue().encode(errors="backslashreplace")
    return data, {str(name): str(dtype) for name, dtype in table.dtypes.items()}


def exact_columns(table: pd.DataFrame) -> dict[str, list[Any]]:
    """The columns that CSV would not give back unchanged, as tagged JSON."""
    read = from_csv(*to_csv(table))
    return {name: exact.encoded(table[name].tolist()) for name in table if not _same(table[name], read[name])}


def from_csv(data: bytes, dtypes: dict[str, str], exactly: dict[str, list[Any]] | None = None) -> pd.DataFrame:
    limit = csv.field_size_limit(max(len(data), csv.field_size_limit()))
    try:
        _, *rows = csv.reader(io.StringIO(data.decode(), newline=""))
    finally:
        csv.field_size_limit(limit)
    columns = {}
    for i, (name, dtype) in enumerate(dtypes.items()):
        if exactly and name in exactly:
            columns[name] = pd.Series(exact.decoded(exactly[name]), dtype=object)
            with suppress(TypeError, ValueError):
                columns[name] = columns[name].astype(dtype)
        else:
            columns[name] = _parse_column([row[i] for row in rows], dtype)
    return pd.DataFrame(columns)


def _parse_column(cells: list[str], dtype: str) -> pd.Series:
    """Parse a column's cells as `dtype`, or keep them as text if that fails."""
    try:
        special = {"object": _parse_mixed, "interval": _parse_interval}.get(dtype.partition("[")[0], _parse_text)
        parse = _NUMBERS.get(pd.api.types.pandas_dtype(dtype).kind, special)
        return pd.Series([parse(cell) if cell else None for cell in cells], dtype=dtype)
    except (TypeError, ValueError, NotImplementedError):
        return pd.Series([_parse_text(cell) if cell else None for cell in cells], dtype=object)


def _same(column: pd.Series, read: pd.Series) -> bool:
    if column.dtype != object:
        return bool(column.equals(read))
    return all(
        type(ours) is type(theirs) and repr(ours) == repr(theirs) for ours, theirs in zip(column, read, strict=True)
    )


def _parse_interval(cell: str) -> pd.Interval:
    closed = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}.get(cell[0] + cell[-1])
    left, right = map(_parse_mixed, cell[1:-1].split(", "))
    return pd.Interval(left, right, closed)


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return "'" + value if _FRAGILE.match(value) or _parse_mixed(value) is not value else value
    return "" if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)) else str(value)


def _parse_text(cell: str) -> str:
    return cell.removeprefix("'")


def _parse_mixed(cell: str) -> object:
    """Parse a cell of a column of mixed types. Text that would pass for a number was given an apostrophe."""
    if cell.startswith("'"):
        return cell[1:]
    for parse in (int, float):
        try:
            return parse(cell)
        except ValueError:
            continue
    return _WORDS.get(cell, cell)
