"""The package's exceptions and warning, and the checks of input that many modules share."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral
from typing import Any, get_args

from interp.core import limits


class InterpError(Exception):
    """The base class of every error that the user can fix. The message is one line that names the cause."""


class InputError(InterpError, ValueError):
    """An argument, a setting or a file's content is wrong."""


class ModelError(InterpError):
    """A model cannot be found, loaded or run."""


class StorageError(InterpError):
    """A file cannot be written, or a saved one cannot be read back."""


class InterpWarning(UserWarning):
    """A warning that the work went on, but that something may affect its numbers."""


def warn(message: str) -> None:
    warnings.warn(message, InterpWarning, stacklevel=3)


def first_line(error: BaseException) -> str:
    """The first line of an error's message, for quoting in one of our own."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def check_choice(what: str, name: object, valid: Any) -> str:
    """Return `name` if it is in `valid`, a `Literal` or a collection of names. Otherwise suggest the nearest."""
    names = list(get_args(valid) or valid)
    if isinstance(name, str) and name in names:
        return name
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise InputError(f"unknown {what} {name!r}: {hint}Choose from {', '.join(names)}.")


def as_number(value: Any) -> Any:
    """Convert a NumPy scalar or a 0-dimensional tensor to a Python value. Return anything else unchanged."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def check_count(what: str, value: object, most: int, *, least: int = 1) -> int:
    """Return `value` if it is a whole number within the limits."""
    value = as_number(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def check_switch(what: str, value: Any) -> bool | None:
    """Return True, False or None, and refuse anything else. Text such as "false" would count as true."""
    if isinstance(value, str) or hasattr(value, "__len__") or value not in (None, True, False):
        raise InputError(f"{what} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)


def as_list(what: str, values: Iterable[Any], kinds: type | tuple[type, ...] = object) -> list[Any]:
    """Return `values` as a list. Refuse one that is empty, too long, or holds other types than `kinds`."""
    if hasattr(values, "columns"):
        raise InputError(f"{what} must be a list, not a table. Pass one of its columns, or make a list from its rows.")
    if isinstance(values := as_number(values), str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"{what} must be a list, not {values!r}. For one alone, write [...] around it.")
    found = [as_number(value) for value in islice(values, limits.PROMPTS + 1)]
    if not found:
        raise InputError(f"the list of {what} is empty.")
    if len(found) > limits.PROMPTS:
        raise InputError(f"too many {what}: the limit is {limits.PROMPTS:,}.")
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    for value in found:
        is_mask = isinstance(value, bool) and (int in kinds or Integral in kinds)  # it would count as 0 or 1
        if is_mask or not isinstance(value, kinds):
            raise InputError(f"{what} must each be a {' or '.join(kind.__name__ for kind in kinds)}, not {value!r}.")
    return found


def as_ordered(what: str, values: Iterable[Any], kinds: type | tuple[type, ...] = object) -> list[Any]:
    """Like `as_list`, for values whose order matters. A dict would give its keys, and a set any order."""
    if isinstance(values, Mapping):
        raise InputError(f"{what} must be a list, not a dict. Pass its values, in order.")
    if isinstance(values, set | frozenset):
        raise InputError(f"{what} must be a list, since a set has no order.")
    return as_list(what, values, kinds)
