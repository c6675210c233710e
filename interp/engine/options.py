"""State that holds for a block of the user's code: how to run, and which edits are in force."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from interp.engine.hooks import Write, is_hooked
from interp.engine.model import Model
from interp.engine.positions import Encoded
from interp.errors import check_count


@dataclass(frozen=True)
class ActiveEdit:
    """An edit that `patching.apply` has put in force on a model."""

    model: Model
    description: str
    bind: Callable[[Sequence[Encoded]], list[Write]]


@dataclass(frozen=True)
class Options:
    fast: bool = True
    onednn: bool = True
    memory: int | None = None
    edits: tuple[ActiveEdit, ...] = ()


_options: ContextVar[Options] = ContextVar("options", default=Options())  # noqa: B039 (it is frozen)
current = _options.get


@contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    token = _options.set(replace(current(), **changes))
    try:
        yield
    finally:
        _options.reset(token)


@contextmanager
def configure(*, fast: bool | None = None, onednn: bool | None = None, memory: int | None = None) -> Iterator[None]:
    """Change how models are run inside the block. Results change only by float rounding.

    Args:
        fast: False runs whole prompts through `model.forward`.
        onednn: False keeps torch's default matrix multiply on the CPU.
        memory: The working memory of one batch, in bytes.
    """
    if memory is not None:
        check_count("memory", memory, 2**50)
    given = {"fast": fast, "onednn": onednn, "memory": memory}
    with overridden(**{name: value for name, value in given.items() if value is not None}):
        yield


def active_edits(model: Model) -> list[ActiveEdit]:
    return [edit for edit in current().edits if edit.model is model]


def altered(model: Model) -> bool:
    """Whether edits or anybody's hooks are changing what the model computes, or may be."""
    return bool(active_edits(model)) or is_hooked(model)
