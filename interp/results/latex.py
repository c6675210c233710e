"""Tables as LaTeX, for the package booktabs and no other."""

import re
import unicodedata
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from interp.core.errors import InputError, as_list, check_choice

_COMMANDS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # at the start of a row, they would extend the \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "\N{OPEN BOX}": r"\textvisiblespace{}",
    "\N{EN DASH}": r"\textendash{}",
    "\N{MINUS SIGN}": "$-$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    "\N{RIGHTWARDS ARROW}": r"$\to$",
    "\N{SUPERSCRIPT TWO}": r"\textsuperscript{2}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0307\u0308\u030a\u030c\u0327", "`'^~.\"rvc", strict=True))
"""The combining marks that LaTeX's default font has, each with its command."""


def as_latex(table: pd.DataFrame, columns: Any, digits: int, caption: str, label: str, unicode: bool) -> str:
    """A tabular, inside a floating table if there is a caption. `Result.to_latex` explains the arguments."""
    if not re.fullmatch(r"[A-Za-z0-9:._/-]*", label):
        raise InputError(f"a label may hold letters, digits and : . _ / - alone, unlike {label!r}.")
    if label and not caption:
        raise InputError("a label needs a caption, without which LaTeX gives the table no number.")
    ends = _interval_ends(table)
    headers = _headers(table, columns, ends)
    # pandas holds whole numbers as floats if any is missing, as a head's is in the row of an MLP.
    table = table.astype(dict.fromkeys({"layer", "head", "neuron"} & _whole_columns(table), "Int64"))

    def cell(row: Mapping[str, Any], column: str) -> str:
        text = _cell(row[column], digits, unicode)
        if column not in ends or any(pd.isna(row[end]) for end in ends[column]):
            return text
        return f"{text} [{', '.join(_cell(row[end], digits, unicode) for end in ends[column])}]"

    alignment = "".join("r" if pd.api.types.is_numeric_dtype(table[column]) else "l" for column in headers)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    lines += [" & ".join(escaped(header, unicode) for header in headers.values()) + r" \\", r"\midrule"]
    lines += [" & ".join(cell(row, column) for column in headers) + r" \\" for row in table.to_dict("records")]
    lines += [r"\bottomrule", r"\end{tabular}"]
    if caption:
        top = [r"\begin{table}", r"\centering", rf"\caption{{{escaped(caption, unicode)}}}"]
        lines = [*top, *[rf"\label{{{label}}}"] * bool(label), *lines, r"\end{table}"]
    return "\n".join(lines) + "\n"


def _headers(table: pd.DataFrame, columns: Any, ends: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    """The columns to show, each with its header."""
    if columns is None:
        hidden = {end for pair in ends.values() for end in pair}
        if "model" in table and table.model.nunique() == 1 and table.shape[1] > 1:
            hidden.add("model")
        columns = [name for name in table.columns if name not in hidden]
    names = [check_choice("column", name, table.columns) for name in as_list("columns", columns)]
    return {name: str(columns[name]) if isinstance(columns, Mapping) else name.replace("_", " ") for name in names}


def _whole_columns(table: pd.DataFrame) -> set[str]:
    return {name for name, values in table.select_dtypes(float).items() if (values.dropna() % 1 == 0).all()}


def _interval_ends(table: pd.DataFrame) -> dict[str, tuple[str, str]]:
    """For each estimate that has an interval, the columns of its two ends.

    `x_low` and `x_high` belong to `x`. A bare `low` and `high` belong to the column before them, as `interp.intervals`
    writes them, if its values lie between the two. Otherwise nothing says whose they are, and they stay columns.
    """
    columns, found = list(table.columns), {}
    for i, low in enumerate(columns):
        prefix = low.removesuffix("low")
        if prefix == low or f"{prefix}high" not in columns:
            continue
        ends = low, f"{prefix}high"
        if prefix.endswith("_") and prefix[:-1] in columns:
            found[prefix[:-1]] = ends
        elif i and _lies_between(table[columns[i - 1]], *(table[end] for end in ends)):
            found.setdefault(columns[i - 1], ends)
    return found


def _lies_between(values: pd.Series, low: pd.Series, high: pd.Series) -> bool:
    if not all(map(pd.api.types.is_float_dtype, (values, low, high))):
        return False
    slack = 1e-6 * (1 + values.abs())
    return not ((values < low - slack) | (values > high + slack)).any()


def _cell(value: Any, digits: int, unicode: bool) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "--"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, Real):
        return escaped(str(value), unicode)
    text = str(value) if isinstance(value, Integral) else f"{value:z.{digits}f}"
    return text.replace("-", "$-$").replace("inf", r"$\infty$")


def escaped(text: str, unicode: bool) -> str:
    """Text that prints as it is. Spaces that LaTeX would drop, and characters that it lacks, are made visible."""
    text = re.sub(
        r"^ +| +$|(?<= ) ", lambda spaces: "\N{OPEN BOX}" * len(spaces[0]), unicodedata.normalize("NFC", text)
    )
    return re.sub("-(?=-)", "-{}", "".join(_character(character, unicode) for character in text))


def _character(character: str, unicode: bool) -> str:
    if character in _COMMANDS:
        return _COMMANDS[character]
    if character.isprintable() and (character.isascii() or unicode):
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    return escaped(ascii(character)[1:-1], unicode)  # such as \n or \u4e2d, as the figures show it too
