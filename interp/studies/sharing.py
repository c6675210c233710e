"""What the studies of one run share: finished results, solved problems, and their work on one pool of problems."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from interp.engine.fast.reuse import KeptPrefixes
from interp.models.model import Model
from interp.studies.settings import Settings

PREFIX_MEMORY = 2**30
"""Enough for the keys and values of the default model's 1,000 sums."""

_in_force: ContextVar["SharedWork | None"] = ContextVar("shared work", default=None)


@dataclass(eq=False)
class PoolWork:
    """What has been computed on one pool of problems. It is large, so a run keeps that of its latest pool alone."""

    pool: tuple[Hashable, ...]
    prefixes: KeptPrefixes
    states: dict[Any, Any] = field(default_factory=dict)
    """The pool's activations, by position."""
    found: dict[Hashable, Any] = field(default_factory=dict)
    """Smaller things, such as directions and the layers that were chosen for them."""


@dataclass(eq=False)
class SharedWork:
    """A run's work so far, which holds only for this model in this state, with these settings."""

    model: Model
    settings: Settings
    is_unchanged: Callable[[], bool] = lambda: True
    """Whether the model has the weights, hooks and edits that it had."""
    results: dict[str, Any] = field(default_factory=dict)
    solved: dict[Hashable, dict[Any, bool]] = field(default_factory=dict)
    """For each way of asking and judging, whether the model solves each problem."""
    written: dict[Hashable, dict[Any, int | None]] = field(default_factory=dict)
    """For each way of asking, the number that the model writes for each problem."""
    _latest: PoolWork | None = None

    def on(self, pool: Sequence[Hashable]) -> PoolWork:
        if self._latest is None or self._latest.pool != tuple(pool):
            self._latest = PoolWork(tuple(pool), KeptPrefixes(self.model, PREFIX_MEMORY))
        return self._latest

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)


def for_next_study(model: Model, settings: Settings) -> SharedWork:
    """The run's work, if it holds for a study that is about to start. Otherwise that study starts from nothing."""
    work = _in_force.get()
    if work and work.model is model and work.settings is settings and work.is_unchanged():
        return work
    return SharedWork(model, settings)


def for_this_study(model: Model, settings: Settings) -> SharedWork:
    """The work that the running study may build on. Outside a study there is none."""
    work = _in_force.get()
    return work if work and work.model is model else SharedWork(model, settings)
