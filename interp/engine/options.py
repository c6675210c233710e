"""The settings that hold inside a `with` block: how models are run, and which edits are in force."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from interp.core.arguments import checked
from interp.core.errors import InputError, check_count
from interp.models.dictionary import dictionaries_on
from interp.models.hooks import Write, evaluating, is_hooked, lock_of, without_foreign_hooks
from interp.models.model import Model
from interp.models.wiring import is_stock
from interp.tokenization.positions import Encoded


@dataclass(frozen=True)
class ActiveEdit:
    """An edit that `patching.apply` has put in force on a model. `bind` gives its writes for some prompts."""

    model: Model
    description: str
    sites: tuple[str, ...]
    bind: Callable[[Sequence[Encoded]], list[Write]]


@dataclass(frozen=True)
class Options:
    fast: bool = True
    onednn: bool = True
    memory: int | None = None
    edits: tuple[ActiveEdit, ...] = ()
    blocks: tuple[object, ...] = ()
    """A marker for each enclosing `in_force` block, which stays even while that block's edits are set aside."""
    decoding: object = None
    """A marker for the enclosing `decoding` block, or None."""


_options: ContextVar[Options] = ContextVar("options", default=Options())  # noqa: B039 (it is frozen)
current = _options.get

_open_blocks: dict[object, Model] = {}
"""The open `in_force` blocks of all threads, each with its model."""


@contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    token = _options.set(replace(current(), **changes))
    try:
        yield
    finally:
        _options.reset(token)


@checked
@contextmanager
def configure(*, fast: bool | None = None, onednn: bool | None = None, memory: int | None = None) -> Iterator[None]:
    """Change how models are run inside the block. Results change only by float rounding.

    Args:
        fast: False turns the fast path off, so that whole prompts go through `model.forward`.
        onednn: False keeps torch's default matrix multiply on the CPU.
        memory: The working memory of one batch, in bytes.
    """
    if memory is not None:
        check_count("memory", memory, 2**50)
    given = {"fast": fast, "onednn": onednn, "memory": memory}
    with overridden(**{name: value for name, value in given.items() if value is not None}):
        yield


@contextmanager
def decoding() -> Iterator[None]:
    """Mark the passes of one decoding. The model cannot change between them, so an edit's sources run only once."""
    with overridden(decoding=object()):
        yield


@contextmanager
def in_force(model: Model, edits: Sequence[ActiveEdit]) -> Iterator[None]:
    """Put edits in force on a model for the block, after any that are in force already."""
    block = object()
    with lock_of(model):
        active_edits(model)  # raises if another thread has edits in force
        _open_blocks[block] = model
    try:
        with overridden(edits=(*current().edits, *edits), blocks=(*current().blocks, block)):
            yield
    finally:
        del _open_blocks[block]


def active_edits(model: Model) -> list[ActiveEdit]:
    """The edits in force on a model. Raises if another thread has some, since they may or may not be meant here."""
    if any(edited is model and block not in current().blocks for block, edited in _open_blocks.copy().items()):
        raise InputError(
            "another thread has edits in force on this model. Use one thread or, to share its edits, submit "
            "contextvars.copy_context().run from inside its patching.apply block."
        )
    return [edit for edit in current().edits if edit.model is model]


def is_altered(model: Model) -> bool:
    """True if edits, hooks, dictionaries or replaced code may be deciding what a run gives."""
    return bool(active_edits(model) or dictionaries_on(model)) or is_hooked(model) or not is_stock(model)


@contextmanager
def isolated(model: Model) -> Iterator[None]:
    """Run the bare model, as a check needs to: without the user's hooks, the edits in force, dropout or gradients."""
    with without_foreign_hooks(model), evaluating(model), overridden(edits=()):
        yield
