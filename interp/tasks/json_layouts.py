"""JSON and JSON Lines as a table of text, in the layouts that pandas and public data sets use."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.storage import PathLike
from interp.tasks.tabular import Known, Row, Table, at, column_name, is_blank, under_header

NESTED = "\0nested"
"""Stands for a JSON list or object within a record, which is never an operand or an item."""


def json_table(path: PathLike, lines: Sequence[str], known: Known) -> Table | None:
    """None if the file is not JSON. A context may well start with a bracket."""
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if not is_blank(line)]
    text = "\n".join(line for _, line in numbered).strip()
    named_json = Path(path).suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not re.match(r"""\{\s*["'}]|\[\s*(["'{\]]|\[\s*["0-9]|-?[0-9.]+\s*,)""", text) and not (
        named_json and text[0] in '{["'
    ):
        return None
    with at(path):
        try:
            return _from_entries(_entries(_parse(text), known), known)
        except json.JSONDecodeError as error:
            broken = error
    entries = []
    for number, line in numbered:  # JSON Lines
        with at(path, Row(f"line {number}", [])):
            try:
                entries.append((f"line {number}", _parse(line.strip().removesuffix(","))))
            except json.JSONDecodeError as error:
                if entries:
                    raise InputError(f"this is not valid JSON: {error.msg}.") from None
                line_number = numbered[min(broken.lineno, len(numbered)) - 1][0]
                raise InputError(f"{path}, line {line_number}: this is not valid JSON: {broken.msg}.") from None
    with at(path):
        return _from_entries(entries, known)


def _parse(text: str) -> Any:
    """Numbers stay text, so that none is rounded."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"the key {repeated[0]!r} occurs twice.")
        return dict(pairs)

    with suppress(RecursionError):
        return json.loads(text, object_pairs_hook=unique, parse_float=_Decimal, parse_int=str, strict=False)
    raise InputError("this JSON is nested too deeply.")


class _Decimal(str):
    """A JSON number with a point. Unlike in a CSV, `1.000` there cannot be a thousand."""


def _entries(document: Any, known: Known) -> list[tuple[str, Any]]:
    """The list of records in a document, in any of the layouts that pandas and data sets use."""
    if isinstance(document, dict):
        values, lists = list(document.values()), [key for key, value in document.items() if isinstance(value, list)]
        has_columns = any(known(column_name(key)) for key in document)
        nested = [key for key in lists if any(isinstance(entry, dict | list) for entry in document[key])]
        if {"columns", "data"} <= set(lists):
            rows = [row if isinstance(row, list) else [row] for row in document["data"]]
            document = [dict(zip(map(str, document["columns"]), row, strict=False)) for row in rows]
        elif "data" in lists or {"features", "rows"} <= set(lists):
            document = document.get("data") or document.get("rows") or []
        elif len(nested) == 1 or (len(lists) == 1 and not (has_columns and not known(column_name(lists[0])))):
            document = document[(nested or lists)[0]]
        elif lists and not nested and any(known(column_name(key)) for key in lists):
            document = _by_column({key: dict(enumerate(document[key])) for key in lists}, known)
        elif lists and (nested or not has_columns):
            raise InputError(f"there are several lists, under {', '.join(nested or lists)}. Keep one in the file.")
        elif values and all(isinstance(value, dict) for value in values):
            if all(key.isdecimal() for key in document) and any(not k.isdecimal() for v in values for k in v):
                document = values
            elif len(values) == 1 and not has_columns and not all(key.isdecimal() for key in values[0]):
                return _entries(values[0], known)
            else:
                inner = any(known(column_name(key)) for value in values for key in value)
                document = values if inner and not has_columns else _by_column(document, known)
        elif has_columns:
            document = [document]
        else:
            document = [{"id" if key.isdecimal() else "key": key, "value": value} for key, value in document.items()]
    return [(f"entry {i}", entry) for i, entry in enumerate(document if isinstance(document, list) else [document], 1)]


def _by_column(columns: dict[str, dict[Any, Any]], known: Known) -> list[dict[str, Any]]:
    """Columns of another length than the wanted ones, such as a list of keywords, are left out."""
    wanted = [column for name, column in columns.items() if known(column_name(name))] or list(columns.values())
    if any(column.keys() != wanted[0].keys() for column in wanted):
        raise InputError("the columns are not equally long.")
    alike = {name: column for name, column in columns.items() if column.keys() == wanted[0].keys()}
    return [{name: column[key] for name, column in alike.items()} for key in wanted[0]]


def _from_entries(entries: list[tuple[str, Any]], known: Known) -> Table:
    if not any(isinstance(entry, dict) for _, entry in entries):
        rows = [Row(where, list(map(_cell, one if isinstance(one, list) else [one]))) for where, one in entries]
        has_header = rows and isinstance(entries[0][1], list) and any(known(column_name(c)) for c in rows[0].cells)
        return under_header(rows, 0) if has_header else Table(None, rows)
    records = []
    for where, entry in entries:
        if not isinstance(entry, dict):
            raise InputError(f"{where} is not a JSON object, as the others are.")
        entry = entry["row"] if isinstance(entry.get("row"), dict) else entry  # as the hub's viewer exports them
        records.append({column_name(key): _cell(value) for key, value in entry.items()})
        if len(records[-1]) < len(entry):
            raise InputError(f"in {where}, a key occurs twice.")
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = ([record.get(name, "") for name in names] for record in records)
    return Table(names, [Row(where, own) for (where, _), own in zip(entries, cells, strict=True)])


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    if isinstance(value, _Decimal):
        return re.sub(r"\.00+$", ".0", value)
    return NESTED if isinstance(value, list | dict) else "" if value is None else str(value).strip()
