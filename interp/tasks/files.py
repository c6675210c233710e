"""Users' files of problems, ordered lists and contexts, as editors and spreadsheets really save them.

What can be read in only one way is read. What cannot is refused with its line number.
"""

import codecs
import csv
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from interp import limits
from interp.errors import InputError, as_list
from interp.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.prompts import Prompt
from interp.tasks.sequences import sequence

_Line = tuple[int, str]
_DELIMITERS = ",;\t|"
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": "x", "X": "x"})
_SUM = re.compile(r"([0-9][0-9.,' ]*)([-+x*])\s*([0-9][0-9.,' ]*)(?:=\s*(-?[0-9][0-9.,' ]*)?)?")


def read_problems(path: PathLike) -> list[Problem]:
    """Read a table or JSON Lines with the columns `a`, `b` and optionally `op`, or lines like `123 + 456`.

    Args:
        path: The file.
    """
    lines = [(n, unicodedata.normalize("NFKC", line)) for n, line in _lines(path)]
    if lines[0][1].lstrip().startswith("{"):
        problems = [_from_json(path, line) for line in lines]
    elif header := _find_header(path, lines):
        problems = _from_table(path, lines, *header)
    else:
        problems = _from_sums(path, lines)
    return as_list(f"problems in {path}", problems)


def read_items(path: PathLike) -> tuple[str, ...]:
    """Read an ordered list: one item a line, with an optional header `item`.

    Args:
        path: The file.
    """
    items = [text for _, text in _one_column(path, "item")]
    with _at(path):
        return sequence(items)


def read_contexts(path: PathLike) -> dict[str, str]:
    """Read contexts such as `It costs [%d]`: one a line, with an optional header `context`.

    Args:
        path: The file.
    """
    lines = _one_column(path, "context")
    for number, text in lines:
        with _at(path, number):
            Prompt.marked(text, 0)
    return {text: text for _, text in as_list(f"contexts in {path}", lines)}


@contextmanager
def _at(path: PathLike, line: int | None = None) -> Iterator[None]:
    try:
        yield
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}{f', line {line}' if line else ''}: {error}") from None


def _lines(path: PathLike) -> list[_Line]:
    """The numbered lines that are neither blank, nor empty rows, nor `#` comments."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > limits.FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.FILE_BYTES:,} bytes.")
    text = _decode(data)
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text. Save it as CSV or plain text, in UTF-8.")
    text = re.sub("[\ufeff\u200b\x1a]", "", text)
    numbered = enumerate(re.split(r"\r*\n|\r", text), start=1)
    lines = [(n, line) for n, line in numbered if not re.fullmatch(r'[\s,;|"]*|\s*#(\s.*)?', line)]
    if not lines:
        raise InputError(f"{path} is empty.")
    return lines


def _decode(data: bytes) -> str | None:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _find_header(path: PathLike, lines: list[_Line]) -> tuple[int, str] | None:
    for index, (number, line) in enumerate(lines):
        for delimiter in _DELIMITERS + " ":
            with _at(path, number):
                names = {cell.lower() for cell in _cells(line, delimiter)}
            # A title may well hold the words "a" and "b", so with spaces nothing else may be there.
            if {"a", "b"} <= names and (delimiter != " " or names <= {"a", "b", "op"}):
                return index, delimiter
    return None


def _from_table(path: PathLike, lines: list[_Line], start: int, delimiter: str) -> list[Problem]:
    for number, line in lines[:start]:
        if re.fullmatch(r'[\s0-9+x*.,;|"-]+', line) and len(re.findall("[0-9]+", line)) in (2, 3):
            raise InputError(f"{path}, line {number}: {line!r} looks like a problem, but is above the header.")
    names = [cell.lower() for cell in _cells(lines[start][1], delimiter)]
    width = max(i for i, name in enumerate(names) if name) + 1
    if repeated := [name for name in ("a", "b", "op") if names.count(name) > 1]:
        raise InputError(f"{path}, line {lines[start][0]}: the column {repeated[0]!r} occurs twice.")
    problems = []
    for number, line in lines[start + 1 :]:
        with _at(path, number):
            cells = _cells(line, delimiter)
            if [cell.lower() for cell in cells] == names:  # two exports joined together
                continue
            if any(cells[width:]):
                raise InputError(
                    f"{line!r} has more cells than the header's {width}. "
                    "If a number holds a separator, as in 1,234, write it without."
                )
            problems.append(_problem(dict(zip(names, cells, strict=False))))
    return problems


def _from_json(path: PathLike, line: _Line) -> Problem:
    with _at(path, line[0]):
        try:
            # Pairs, so that a repeated key is seen. Numbers stay text, so that none is rounded.
            fields = json.loads(line[1], object_pairs_hook=tuple, parse_float=_json_number, parse_int=str)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, tuple):
            raise InputError('not a JSON object. Write one a line, like {"a": 12, "b": 34}.')
        row = {key.strip().lower(): "" if value is None else str(value).strip() for key, value in fields}
        if len(row) < len(fields):
            raise InputError("a key occurs twice.")
        return _problem(row)


def _json_number(text: str) -> str:
    return re.sub(r"\.0+$", "", text)


def _from_sums(path: PathLike, lines: list[_Line]) -> list[Problem]:
    problems: list[Problem] = []
    for number, line in lines:
        with _at(path, number):
            text = re.sub(r"\s", " ", line).strip(' ,;"').translate(_SIGNS)
            if match := _SUM.fullmatch(text):
                problems.append(_problem({"a": match[1], "op": match[2], "b": match[3], "answer": match[4] or ""}))
            elif problems or not text[:1].isalpha() or re.search(r"[0-9]\s*[+x*]\s*[0-9]", text):
                raise InputError(f"{line!r} is not like '123 + 456', and no header names columns a and b.")
    return problems


def _problem(row: dict[str, str]) -> Problem:
    op: Any = next(filter(None, (row.get(name) for name in ("op", "operator", "operation"))), "+")
    problem = Problem(_operand(row, "a"), _operand(row, "b"), op.lstrip("'").translate(_SIGNS))
    # A stated answer is not used, but a wrong one shows that the line was misread.
    stated = row.get("answer", "").strip()
    if stated and _operand({"answer": stated.lstrip("-")}, "answer") != abs(problem.answer):
        raise InputError(f"{problem} is {problem.answer}, not {stated}.")
    return problem


def _operand(row: dict[str, str], name: str) -> int:
    text = row.get(name, "").strip().lstrip("'")
    if not text:
        raise InputError(f"there is no value for {name}.")
    if re.fullmatch(r"[0-9]{1,3}([.,][0-9]{3})+", text):
        raise InputError(f"{name} = {text!r} could be thousands or a decimal. Write it without the separator.")
    if re.fullmatch(r"[0-9]{1,3}([ '][0-9]{3})+", text):
        text = re.sub("[ ']", "", text)
    # A spreadsheet's 1.23E+02 is exact only if it shows every digit.
    if (parts := re.fullmatch(r"([0-9])[.,]([0-9]+)[eE]\+?([0-9]{1,2})", text)) and int(parts[3]) <= len(parts[2]):
        text = f"{parts[1]}{parts[2][: int(parts[3])]}.{parts[2][int(parts[3]) :]}"
    if not (whole := re.fullmatch(r"\+?([0-9]{1,40})([.,]0*)?", text)):
        raise InputError(f"{name} = {text!r} is not a whole number of zero or more, written out in digits.")
    return int(whole[1])


def _one_column(path: PathLike, header: str) -> list[_Line]:
    """The lines' text, less a spreadsheet's quotes and empty columns, from below the header if any."""
    lines = []
    for number, line in _lines(path):
        text = line.strip().strip(",;").strip()
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', text):
            text = quoted[1].replace('""', '"').strip()
        if "\t" in text:
            raise InputError(f"{path}, line {number}: there is more than one column. Keep one {header} a line.")
        lines.append((number, unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")))
    headers = [i for i, (_, text) in enumerate(lines) if text.lower() in (header, header + "s")]
    return [line for i, line in enumerate(lines) if not headers or (i > headers[0] and i not in headers)]
