"""Progress bars with the time left. Outside a notebook, the library is silent until `progress_bars` is opened."""

import functools
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from interp.core.arguments import checked
from interp.core.errors import InputError

Advance = Callable[[float], None]
T = TypeVar("T")


class _Bars(Progress):
    """Rich's bars. Rich animates them only in a terminal, so `report` shows them in a notebook or a log."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[left]}"),
            console=console,
            speed_estimate_period=math.inf,  # a study may finish no step in the default 30 seconds
            get_time=time.monotonic,
            transient=True,
            disable=console.is_jupyter or not console.is_interactive,
            redirect_stdout=sys.stdout.isatty(),  # output bound for a file must still go there
        )
        self.reported = time.monotonic()
        self.cell_output: Any = None

    def report(self) -> None:
        """Redraw the bars in a notebook once a second, or write them to a log once a minute."""
        if not self.disable or time.monotonic() - self.reported < (1 if self.console.is_jupyter else 60):
            return
        self.reported = time.monotonic()
        if not self.console.is_jupyter:
            lines = [f"{bar.description} {bar.percentage:.0f}% {bar.fields['left']}".strip() for bar in self.tasks]
            print("; ".join(lines), file=sys.stderr, flush=True)
        elif self.cell_output:
            self.cell_output.update(self.make_tasks_table(self.tasks))
        else:
            from IPython.display import display  # rich's own live display would need ipywidgets

            self.cell_output = display(self.make_tasks_table(self.tasks), display_id=True)


@functools.cache
def _default_bars() -> _Bars | None:
    return _Bars() if Console().is_jupyter else None


_bars: ContextVar[_Bars | None] = ContextVar("bars")
_study: ContextVar[Advance | None] = ContextVar("study", default=None)


@contextmanager
def progress_bars(*, show: bool = True) -> Iterator[None]:
    """Show a bar and the time left for each long step in the block, on standard error. A log gets a line a minute.

    A notebook shows the bars by default, below the running cell.

    Args:
        show: Pass False to hide the bars.
    """
    with _Bars() if show else nullcontext() as bars:
        token = _bars.set(bars)
        try:
            yield
        finally:
            _bars.reset(token)


@contextmanager
def task(description: str, total: float, *, is_even: bool = True) -> Iterator[Advance]:
    """Open a bar, and yield the function that advances it. The time left is shown only if the pace `is_even`."""
    bars = _bars.get(_default_bars())
    if bars is None:
        yield lambda amount: None
        return
    if not bars.tasks:
        bars.reported = time.monotonic()
    number = bars.add_task(description, total=total, left="")
    (bar,) = [one for one in bars.tasks if one.id == number]
    bars.advance(bar.id, 0)  # rich measures the pace from the first advance on

    def advance(amount: float) -> None:
        bars.advance(bar.id, amount)
        bars.update(bar.id, left=_time_left(bar.time_remaining) if is_even else "")
        bars.report()

    try:
        yield advance
    finally:
        bars.remove_task(bar.id)
        if bars.cell_output and not bars.tasks:
            bars.cell_output.update({"text/html": ""}, raw=True)
            bars.cell_output = None


def _time_left(seconds: float | None) -> str:
    if not seconds:
        return ""
    return f"about {seconds / 60:.0f} min left" if seconds > 90 else f"about {seconds:.0f} s left"


def each(description: str, steps: Collection[T]) -> Iterator[T]:
    """Iterate over `steps`, with a bar."""
    with task(description, len(steps)) as advance:
        for step in steps:
            yield step
            advance(1)


def restart_pace() -> None:
    """Make the open bars measure their pace afresh, after saved work has been restored in no time."""
    if bars := _bars.get(_default_bars()):
        for bar in bars.tasks:
            bars.reset(bar.id, completed=bar.completed)  # type: ignore[arg-type]


@contextmanager
def study_task(name: str) -> Iterator[None]:
    """Open the bar that `advance_study` moves."""
    with task(name, 1) as advance:
        token = _study.set(advance)
        try:
            yield
        finally:
            _study.reset(token)


@checked
def advance_study(share: float) -> None:
    """Report that one more part of the running study is done, so that the study's bar can show the time left.

    Args:
        share: The part's rough share of the study's time, from 0 to 1.
    """
    if not 0 <= share <= 1:
        raise InputError(f"share must lie between 0 and 1, not {share!r}.")
    if advance := _study.get():
        advance(share)
