"""JSON and JSON Lines as a table of text, in the layouts that pandas and public data sets use."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from interp.core.errors import InputError
from interp.core.storage import PathLike
from interp.tasks.arithmetic.wording import operator_named
from interp.tasks.files.tabular import Known, Row, Table, at, column_name, is_blank, under_header

_SHARED = "op", "operator", "operation", "task"
_OPERAND_LISTS = "operands", "addends", "factors", "terms", "numbers", "nums", "args"

NESTED = "\0nested"
"""Stands for a JSON list or object within a record, which is never an operand or an item."""


def json_table(path: PathLike, lines: Sequence[str], known: Known) -> Table | None:
    """None if the file is not JSON. A context may well start with a bracket."""
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if not is_blank(line)]
    text = "\n".join(line for _, line in numbered).strip()
    named_json = Path(path).suffix.lower() in (".json", ".jsonl", ".ndjson")
    looks_json = re.match(r"""\{\s*["']|\[\s*\n|\[\s*(["'{\]]|\[\s*["0-9]|-?[0-9.]+\s*,[^)]*\Z)""", text)
    if not (looks_json or (named_json and text[0] in '{["')):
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
                if not named_json and re.search("%[ds]", line) and not entries and "]" in line[:-1]:
                    return None  # a context such as {"age": [%d]}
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
    records = _records(document, known) if isinstance(document, dict) else document
    return [(f"entry {i}", entry) for i, entry in enumerate(records if isinstance(records, list) else [records], 1)]


def _records(document: dict[str, Any], known: Known) -> list[Any]:
    """The list of records in a JSON object, in any of the layouts that pandas and data sets use."""
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    objects = {key: value for key, value in document.items() if isinstance(value, dict)}
    wanted = {key for key in document if known(column_name(key))}
    if wanted - {*lists, *objects} and not wanted & {key for key in lists if len(lists[key]) > 1}:
        return [document]
    if {"columns", "data"} <= set(lists):
        rows = [row if isinstance(row, list) else [row] for row in lists["data"]]
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in rows]
    if lists:
        key, records = _from_lists(lists, known)
        # What is said once of the whole file may be which operation it holds.
        shared = {k: v for k, v in document.items() if k.lower() in _SHARED and isinstance(v, str)}
        shared = shared or ({"task": key} if operator_named(key) else {})
        if shared and all(isinstance(record, list) for record in records):
            return [[*record, *shared.values()] for record in records]
        return [shared | record if isinstance(record, dict) else record for record in records]
    if not objects or len(objects) < len(document):
        return [{"key": key, "value": value} for key, value in document.items()]
    first = next(iter(objects.values()))
    if len(objects) == 1 and not wanted and not all(key.isdecimal() for key in first):
        return _records(first, known)
    numbered = all(key.isdecimal() for key in objects)
    inner_named = any(known(column_name(key)) or (numbered and not key.isdecimal()) for key in first)
    if not wanted and (inner_named or (numbered and len(objects) > len(first))):
        return list(objects.values())
    return _by_column(objects, known)


def _from_lists(lists: dict[str, list[Any]], known: Known) -> tuple[str, list[Any]]:
    """The one list of records and its key, or records made from a list for each column."""
    nested = [key for key, entries in lists.items() if any(isinstance(entry, dict | list) for entry in entries)]
    wanted = [key for key in lists if known(column_name(key))]
    if "data" in lists or {"features", "rows"} <= set(lists):
        nested = ["data" if "data" in lists else "rows"]
    if len(nested or lists) == 1:
        (key,) = nested or lists
        return key, lists[key]
    if nested or not (wanted or len(set(map(len, lists.values()))) == 1):
        raise InputError(f"there are several lists, under {', '.join(nested or lists)}. Keep one in the file.")
    return "data", _by_column({key: dict(enumerate(entries)) for key, entries in lists.items()}, known)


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
        record: dict[str, str] = {}
        for key, value in entry.items():
            if (name := column_name(key)) in record and known(name):
                raise InputError(f"in {where}, the key {key!r} occurs twice.")
            if name in _OPERAND_LISTS and isinstance(value, list):
                record |= {f"{name[:-1]}{i}": _cell(one) for i, one in enumerate(value, 1)}
            elif name == "messages" and isinstance(value, list) and all(isinstance(one, dict) for one in value):
                record |= {str(turn.get("role")): _cell(turn.get("content")) for turn in value}
            else:
                record[name] = _cell(value)
        records.append(record)
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = ([record.get(name, "") for name in names] for record in records)
    return Table(names, [Row(where, own) for (where, _), own in zip(entries, cells, strict=True)])


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    if isinstance(value, _Decimal):
        return re.sub(r"\.00+$", ".0", value)
    return NESTED if isinstance(value, list | dict) else "" if value is None else str(value)
