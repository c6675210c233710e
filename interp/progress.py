"""Progress bars. The library is silent unless the caller opens `progress_bars`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show a bar on standard error for each long step run inside the block."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_interactive,
        redirect_stdout=sys.stdout.isatty(),  # output bound for a file must still go there
    ) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def task(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield a function to call after each of `total` steps."""
    display = _display.get()
    if display is None:
        yield lambda steps=1: None
        return
    bar = display.add_task(description, total=total)
    try:
        yield lambda steps=1: display.advance(bar, steps)
    finally:
        display.remove_task(bar)
