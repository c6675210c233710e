"""Tables as CSV that a spreadsheet shows as they are, and that load back unchanged."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from interp.errors import InputError

# Text that a spreadsheet would run as a formula, trim, or turn into a number, a date or a truth value.
_FRAGILE = re.compile(r"\A(?:[=+\-@'\s]|[0-9.,:/$%()eE\s-]*\Z|(?i:true|false)\Z)")
_NUMBERS: dict[str, Callable[[str], Any]] = {"b": "True".__eq__, "i": int, "u": int, "f": float}
_WORDS = {"True": True, "False": False}


def tidy(table: pd.DataFrame, model: str | None) -> pd.DataFrame:
    """The table in the form that loads back unchanged, with the model's name as its first column."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"a result's tables must be pandas DataFrames, not {type(table).__name__}.")
    table = table.reset_index(drop=not any(table.index.names))  # a named index is data
    names = ["_".join(filter(None, map(str, c))) if isinstance(c, tuple) else str(c) for c in table.columns]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"a result's table has two columns named {repeated[0]!r}. Rename one.")
    table = table.set_axis(pd.Index(names, dtype=str), axis=1)
    for name in names:
        if len(table) and str(table[name].dtype) in ("object", "category"):  # such as tensors of one number
            plain = [value.item() if getattr(value, "ndim", None) == 0 else value for value in table[name]]
            table[name] = pd.Series(plain)
    return table if model is None or "model" in table else table.assign(model=model)[["model", *names]]


def to_csv(table: pd.DataFrame) -> tuple[bytes, dict[str, str]]:
    """The file, and each column's type. Fragile text gets the leading apostrophe that spreadsheets know."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_cell(str(name)) for name in table.columns)
    writer.writerows([_cell(value) for value in row] for row in table.astype(object).itertuples(index=False))
    return text.getvalue().encode(), {str(name): str(dtype) for name, dtype in table.dtypes.items()}


def from_csv(data: bytes, dtypes: dict[str, str]) -> pd.DataFrame:
    _, *rows = csv.reader(io.StringIO(data.decode(), newline=""))
    columns = {}
    for i, (name, dtype) in enumerate(dtypes.items()):
        parse = _NUMBERS.get(pd.api.types.pandas_dtype(dtype).kind, _any if dtype == "object" else _text)
        columns[name] = pd.Series([parse(row[i]) if row[i] else None for row in rows], dtype=dtype)
    return pd.DataFrame(columns)


def _cell(value: object) -> str:
    if isinstance(value, str):
        return "'" + value if _FRAGILE.match(value) or _any(value) is not value else value
    return "" if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)) else str(value)


def _text(cell: str) -> str:
    return cell.removeprefix("'")


def _any(cell: str) -> object:
    """A cell of a column of mixed types. Text that would pass for a number was given an apostrophe."""
    if cell.startswith("'"):
        return cell[1:]
    for parse in (int, float):
        try:
            return parse(cell)
        except ValueError:
            continue
    return _WORDS.get(cell, cell)
