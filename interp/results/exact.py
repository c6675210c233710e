"""Tagged JSON for the values that CSV and plain JSON would change, such as tuples, intervals and dates."""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp.core.errors import warn
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.prompts import Prompt

# For each tag: the class, a function to simpler parts, and a function back from them. Subclasses come first.
_KINDS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "dict": (dict, lambda value: list(map(list, value.items())), dict),
    "set": (set, lambda value: sorted(value, key=repr), set),
    "frozenset": (frozenset, lambda value: sorted(value, key=repr), frozenset),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    "complex": (complex, str, complex),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (PurePath, str, Path),
    "NA": (type(pd.NA), str, lambda _: pd.NA),
    "NaT": (type(pd.NaT), str, lambda _: pd.NaT),
    "interval": (pd.Interval, lambda value: [value.left, value.right, value.closed], lambda parts: pd.Interval(*parts)),
    "period": (pd.Period, lambda value: [str(value), value.freqstr], lambda parts: pd.Period(*parts)),
    "timestamp": (dt.datetime, lambda value: value.isoformat(), pd.Timestamp),
    "date": (dt.date, str, dt.date.fromisoformat),
    "time": (dt.time, str, dt.time.fromisoformat),
    "timedelta": (dt.timedelta, lambda value: str(pd.Timedelta(value)), pd.Timedelta),
    "array": (np.ndarray, lambda value: [value.tolist(), value.dtype.str], lambda parts: np.array(*parts)),
    "tensor": (
        torch.Tensor,
        lambda value: [value.tolist(), str(value.dtype).removeprefix("torch.")],
        lambda parts: torch.tensor(parts[0], dtype=getattr(torch, parts[1])),
    ),
    "table": (pd.DataFrame, lambda value: value.to_dict("tight"), lambda parts: pd.DataFrame.from_dict(parts, "tight")),
    "series": (
        pd.Series,
        lambda value: {"data": value.tolist(), "index": value.index.tolist(), "name": value.name},
        lambda parts: pd.Series(**parts),
    ),
    "problem": (Problem, lambda value: [value.a, value.b, value.op], lambda parts: Problem(*parts)),
    "prompt": (Prompt, lambda value: dict(vars(value)), lambda parts: Prompt(**parts)),
}


def encoded(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(encoded, value))
    for name, (kind, parts, _) in _KINDS.items():
        if isinstance(value, kind):
            return {name: encoded(parts(value))}
    warn(f"a {type(value).__name__} cannot be saved as it is, so it is saved as its text and will load as that.")
    return str(value)


def decoded(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, parts),) = value.items()
        return _KINDS[name][2](decoded(parts))
    return list(map(decoded, value)) if isinstance(value, list) else value


def is_json(value: Any) -> bool:
    """True if plain JSON gives the value back unchanged."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_json(inner) for key, inner in value.items())
    if isinstance(value, list):
        return all(map(is_json, value))
    return value is None or isinstance(value, str | int | float | np.number | np.bool_)
