"""Tables as LaTeX, for the package booktabs and no other."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from interp.core.errors import InputError, as_list, check_choice

Ends = Mapping[str, tuple[str, str]]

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
    "\N{MINUS SIGN}": "$-$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    "\N{RIGHTWARDS ARROW}": r"$\to$",
}
_IN_PDFLATEX = re.compile("(?![\xab\xbb\xd0\xde\xf0\xfe])[ -\xff\u2013\u2014\u2018\u2019\u201c\u201d\u2026\u20ac]")
"""What its default font prints from UTF-8: Latin-1 without guillemets, eth and thorn, and some punctuation."""


@dataclass(frozen=True)
class Latex:
    """Writes tables. `Result.to_latex` explains the fields and the arguments."""

    digits: int
    unicode: bool
    escape_headers: bool

    def tabular(self, table: pd.DataFrame, ends: Ends, columns: Any, intervals: bool) -> str:
        headers = self._headers(table, ends, columns)
        # pandas holds whole numbers as floats if any is missing, as a head's is in the row of an MLP.
        table = table.astype(dict.fromkeys({"layer", "head", "neuron"} & _whole_columns(table), "Int64"))

        def cell(row: Mapping[str, Any], column: str) -> str:
            text = self._cell(row[column])
            if not intervals or column not in ends or any(pd.isna(row[end]) for end in ends[column]):
                return text
            return f"{text} [{', '.join(self._cell(row[end]) for end in ends[column])}]"

        alignment = "".join("r" if pd.api.types.is_numeric_dtype(table[column]) else "l" for column in headers)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", " & ".join(headers.values()) + r" \\", r"\midrule"]
        lines += [" & ".join(cell(row, column) for column in headers) + r" \\" for row in table.to_dict("records")]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def floated(self, tabular: str, caption: str, label: str, wide: bool) -> str:
        """The tabular inside a floating table, if there is a caption."""
        if not re.fullmatch(r"[A-Za-z0-9:._/-]*", label):
            raise InputError(f"a label may hold letters, digits and : . _ / - alone, unlike {label!r}.")
        if not caption:
            if label or wide:
                raise InputError("a label or a wide table needs a caption. Without one, there is only a tabular.")
            return tabular
        kind = "table*" if wide else "table"
        lines = [rf"\begin{{{kind}}}", r"\centering", rf"\caption{{{self._own_text(caption)}}}"]
        lines += [rf"\label{{{label}}}"] if label else []
        return "\n".join([*lines, rf"{tabular}\end{{{kind}}}", ""])

    def _headers(self, table: pd.DataFrame, ends: Ends, columns: Any) -> dict[str, str]:
        """The columns to show, each with its header."""
        if columns is None:
            hidden = {end for pair in ends.values() for end in pair}
            if "model" in table and table.model.nunique() == 1 and table.shape[1] > 1:
                hidden.add("model")
            columns = [name for name in table.columns if name not in hidden]
        names = [check_choice("column", name, table.columns) for name in as_list("columns", columns)]
        if isinstance(columns, Mapping):
            return {name: self._own_text(str(columns[name])) for name in names}
        return {name: escaped(name.replace("_", " "), self.unicode) for name in names}

    def _own_text(self, text: str) -> str:
        return escaped(text, self.unicode) if self.escape_headers else text

    def _cell(self, value: Any) -> str:
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return "--"
        if isinstance(value, bool | np.bool_):
            return "yes" if value else "no"
        if not isinstance(value, Real):
            return escaped(str(value), self.unicode)
        text = str(value) if isinstance(value, Integral) else f"{value:z.{self.digits}f}"
        return text.replace("-", "$-$").replace("inf", r"$\infty$")


def _whole_columns(table: pd.DataFrame) -> set[str]:
    return {name for name, values in table.select_dtypes(float).items() if (values.dropna() % 1 == 0).all()}


def interval_ends(table: pd.DataFrame, plotted: Collection[str]) -> Ends:
    """For each estimate that has an interval, the columns of its two ends.

    `x_low` and `x_high` belong to `x`. A bare `low` and `high` belong to a column whose values lie between them: the
    one that is `plotted` with them, or else the one just before, as `interp.intervals` writes them. Otherwise nothing
    says whose they are, and they stay columns.
    """
    columns = list(table.columns)
    found = {name: (f"{name}_low", f"{name}_high") for name in columns if {f"{name}_low", f"{name}_high"} <= {*columns}}
    if {"low", "high"} <= {*columns}:
        candidates = [name for name in (*plotted, *columns[: columns.index("low")][-1:]) if name not in found]
        for name in candidates:
            if name in columns and _lies_between(table[name], table.low, table.high):
                return found | {name: ("low", "high")}
    return found


def _lies_between(values: pd.Series, low: pd.Series, high: pd.Series) -> bool:
    if not all(map(pd.api.types.is_float_dtype, (values, low, high))):
        return False
    slack = 1e-6 * (1 + values.abs())
    return bool(values.between(low - slack, high + slack)[low.notna() & high.notna()].all())


def escaped(text: str, unicode: bool) -> str:
    """Text that prints as it is. Spaces that LaTeX would drop, and characters that it lacks, are made visible."""
    text = re.sub(
        r"^ +| +$|(?<= ) ", lambda spaces: "\N{OPEN BOX}" * len(spaces[0]), unicodedata.normalize("NFC", text)
    )
    return re.sub("-(?=-)", "-{}", "".join(_character(character, unicode) for character in text))


def _character(character: str, unicode: bool) -> str:
    if character in _COMMANDS:
        return _COMMANDS[character]
    if character.isprintable() and (unicode or _IN_PDFLATEX.match(character)):
        return character
    return escaped(ascii(character)[1:-1], unicode)  # such as \n or \u4e2d, as the figures show it too
