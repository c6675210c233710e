"""Collecting the warnings that a study gives, for its result to record."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from interp.core.errors import InterpWarning

_collecting: ContextVar[list[Warning] | None] = ContextVar("collecting", default=None)
_lock, _catching = threading.Lock(), ExitStack()
_collectors: list[object] = []


@contextmanager
def collected_warnings() -> Iterator[list[Warning]]:
    """Collect this thread's warnings in a list. `catch_warnings` is process-wide, so all threads share one."""
    caught: list[Warning] = []
    with _lock:
        if not _collectors:
            _catch()
        _collectors.append(None)
    token = _collecting.set(caught)
    try:
        yield caught
    finally:
        _collecting.reset(token)
        with _lock:
            _collectors.pop()
            if not _collectors:
                _catching.close()


def _catch() -> None:
    _catching.enter_context(warnings.catch_warnings())
    warnings.simplefilter("always", InterpWarning)
    usual = warnings.showwarning

    def show(message: Any, *more: Any) -> None:
        if (caught := _collecting.get()) is None:
            usual(message, *more)
        else:
            caught.append(message)

    warnings.showwarning = show  # type: ignore[assignment]
