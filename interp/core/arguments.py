"""The arguments of public functions: checking them against their annotations, and reading their explanations."""

import functools
import inspect
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from interp.core.errors import InputError, as_number, check_count

F = TypeVar("F", bound=Callable[..., Any])

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
    os.PathLike: "a path",
    Mapping: "a dict",
    Callable: "a function",
    NoneType: "None",
}


def checked(function: F) -> F:
    """Make a function or a class refuse an argument whose type is not the annotated one.

    NumPy and torch scalars become Python's, and `seed=None` becomes a random seed. Only the outermost type is checked:
    the entries of a list and the range of a number are left to the function.
    """
    if inspect.isclass(function):
        function.__init__ = checked(function.__init__)  # type: ignore[method-assign]
        return function
    parameters = inspect.signature(function).parameters
    positional = [name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
    kinds = {name: _kinds(one.annotation) for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD}

    def take(name: str, value: Any) -> Any:
        if name not in kinds or value is parameters[name].default:
            return value
        value, default = as_number(value), parameters[name].default
        if name == "seed":
            return secrets.randbelow(2**31) if value is None else check_count(name, value, 2**64, least=-(2**63))
        if inspect.isfunction(value) and (count := _argument_count(parameters[name].annotation)) is not None:
            check_takes(name, value, count)
        for candidate in (value, *_conversions(value, kinds[name], default)):
            if any(_fits(candidate, kind) for kind in kinds[name]) or candidate is default:
                return candidate
        hint = " As a decorator, this needs brackets." if inspect.isfunction(value) and kinds[name] == [str] else ""
        raise InputError(f"{name} must be {_described(kinds[name])}, not {_shown(value)}.{hint}")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        taken = [*map(take, positional, args), *args[len(positional) :]]
        return function(*taken, **{name: take(name, value) for name, value in kwargs.items()})

    return call  # type: ignore[return-value]


def check_takes(what: str, function: Callable[..., Any], count: int) -> None:
    """Refuse a user's function that cannot be called with `count` positional arguments."""
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind(*range(count))
    except TypeError:
        arguments = "one argument" if count == 1 else f"{count} arguments"
        raise InputError(f"{what} is called with {arguments}, and yours takes {signature}.") from None


def _argument_count(annotation: Any) -> int | None:
    """The number of arguments in a `Callable[[...], ...]` annotation, or None for any other annotation."""
    for part in get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]:
        if get_origin(part) is Callable and isinstance(get_args(part)[0], list):
            return len(get_args(part)[0])
    return None


def _conversions(value: Any, kinds: list[Any], default: Any) -> Iterator[Any]:
    """Unambiguous conversions of a value: None to the default, `1e3` to 1000, and an array to a tensor."""
    if value is None and default is not inspect.Parameter.empty:
        yield default
    if isinstance(value, float) and value.is_integer():
        yield int(value)
    if getattr(value, "shape", None) == (1,) and float in kinds:
        yield value.item()
    if type(value).__name__ == "ndarray" and value.dtype.kind == "f" and any(k.__name__ == "Tensor" for k in kinds):
        yield sys.modules["torch"].from_numpy(value.copy())


def _kinds(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return [kind for part in get_args(annotation) for kind in _kinds(part)]
    if origin is Literal:
        return [str]
    kind = getattr(annotation, "array_type", origin or annotation)  # jaxtyping's shapes stand for their arrays
    is_plain = inspect.isclass(kind) and kind not in (Any, inspect.Parameter.empty) and "numpy._" not in kind.__module__
    return [kind if is_plain else object]


def _fits(value: Any, kind: type) -> bool:
    if kind is bool:
        return value is None or (isinstance(value, Integral) and value in (0, 1))
    if kind is float:
        return isinstance(value, Real)
    if _is_list(kind):
        return isinstance(value, Iterable)
    return isinstance(value, kind)


def _is_list(kind: type) -> bool:
    return kind.__name__ in ("Iterable", "Sequence", "list", "tuple", "frozenset")


def _described(kinds: list[Any]) -> str:
    names = ["a list" if _is_list(kind) else _TYPE_NAMES.get(kind, f"a {kind.__name__}") for kind in kinds]
    return " or ".join(dict.fromkeys(names))


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"a {type(value).__name__}"


def explained_arguments(documented: object) -> dict[str, str]:
    """Map each name under `Args:` to its explanation, joined into one line."""
    section = (inspect.getdoc(documented) or "").partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def inherit_arguments(subclass: type, parent: type) -> None:
    """Append the parent's `Args:` entries to the subclass's docstring, so that `help` shows every argument."""
    own = inspect.cleandoc(subclass.__doc__ or "")
    inherited = (inspect.getdoc(parent) or "").partition("Args:\n")[2]
    subclass.__doc__ = f"{own}\n{inherited}" if "Args:" in own else f"{own}\n\nArgs:\n{inherited}"
