"""State that holds for a block of the user's code: how to run, and which edits are in force."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from interp.core.arguments import checked
from interp.core.errors import InputError, check_count
from interp.engine.fast.memo import Memo, PrefixMemo, RunMemo
from interp.models.fingerprints import is_stock
from interp.models.hooks import Write, is_hooked, turn_on
from interp.models.model import Model, check_model, device_of
from interp.tokenization.positions import Encoded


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
    blocks: tuple[object, ...] = ()
    """A token for each `in_force` block that this code is inside, even while its edits are set aside."""
    decoding: object = None
    """A token for the `decoding` block that this code is inside, if any."""
    memos: tuple[Memo, ...] = ()
    """One for each `reusing_runs` or `reusing_prefixes` block that this code is inside."""


_options: ContextVar[Options] = ContextVar("options", default=Options())  # noqa: B039 (it is frozen)
current = _options.get

_open_blocks: dict[object, Model] = {}
"""Those of every thread."""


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
        fast: False runs whole prompts through `model.forward`.
        onednn: False keeps torch's default matrix multiply on the CPU.
        memory: The working memory of one batch, in bytes.
    """
    if memory is not None:
        check_count("memory", memory, 2**50)
    given = {"fast": fast, "onednn": onednn, "memory": memory}
    with overridden(**{name: value for name, value in given.items() if value is not None}):
        yield


@checked
@contextmanager
def reusing_runs(model: Model, *, memory: int = 256 * 2**20) -> Iterator[None]:
    """Keep the model's latest unedited runs, so that many calls on the same few prompts compute only what they change.

    Results change only by float rounding. Each call first hashes the weights, and the runs are dropped if those have
    changed. On a GPU that would cost more than it saves, so there the block does nothing.

    Args:
        model: The model.
        memory: The most bytes to keep.
    """
    memo = RunMemo(check_model(model), check_count("memory", memory, 2**50))
    with overridden(memos=(memo, *current().memos)):
        yield


@checked
@contextmanager
def reusing_prefixes(model: Model, *, memory: int = 512 * 2**20) -> Iterator[None]:
    """Keep the keys and values of unedited prompts, so that later calls start at the first position they read or edit.

    Use it for many calls on one few-shot context, or on the last tokens of the same prompts. Results change only by
    float rounding. Each call first hashes the weights, and all is dropped if those have changed.

    Args:
        model: The model.
        memory: The most bytes to keep. The prompts that come first are kept, by calls that reach the last layer.
    """
    memo = PrefixMemo(check_model(model), check_count("memory", memory, 2**50))
    with overridden(memos=(memo, *current().memos)):
        yield


def memo_of(model: Model) -> Memo | None:
    """The innermost block's. Under autocast the same model computes other numbers, so there is none."""
    device = device_of(model).type
    memos = [memo for memo in current().memos if memo.model is model]
    if not memos or torch.is_autocast_enabled(device) or (device != "cpu" and isinstance(memos[0], RunMemo)):
        return None
    return memos[0]


@contextmanager
def decoding() -> Iterator[None]:
    """The passes of one decoding. The model stays the same between them, so edits need run their sources only once."""
    with overridden(decoding=object()):
        yield


@contextmanager
def in_force(model: Model, edits: Sequence[ActiveEdit]) -> Iterator[None]:
    block = object()
    with turn_on(model):
        active_edits(model)
        _open_blocks[block] = model
    try:
        with overridden(edits=(*current().edits, *edits), blocks=(*current().blocks, block)):
            yield
    finally:
        del _open_blocks[block]


def active_edits(model: Model) -> list[ActiveEdit]:
    """A new thread inherits no edits, and there is no telling whether it was meant to. So it is refused."""
    if any(edited is model and block not in current().blocks for block, edited in _open_blocks.copy().items()):
        raise InputError(
            "another thread has edits in force on this model. Use one thread or, to share its edits, submit "
            "contextvars.copy_context().run from inside its patching.apply block."
        )
    return [edit for edit in current().edits if edit.model is model]


def altered(model: Model) -> bool:
    """Whether edits, or anybody's hooks or code, are changing what the model computes, or may be."""
    return bool(active_edits(model)) or is_hooked(model) or not is_stock(model)
