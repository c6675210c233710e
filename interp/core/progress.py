"""Progress bars, with the time left. Outside a notebook the library is silent until `progress_bars` is opened."""

import functools
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TextColumn, TimeElapsedColumn

from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.core.notebook import shown_in_cell

LOG_EVERY = 60
"""Seconds between the lines that stand in for bars where standard error is a file."""

Advance = Callable[[float], None]
T = TypeVar("T")


class _TimeLeft(ProgressColumn):
    """From the mean pace of the whole task. Rich's own looks back 30 seconds, in which a study may finish no step."""

    def render(self, task: Task) -> str:
        if "ends" not in task.fields:
            return ""
        seconds = task.fields["ends"] - time.monotonic()
        if seconds < 1:
            return "" if task.finished else "longer than expected"
        return f"about {seconds / 60:.0f} min left" if seconds > 90 else f"about {seconds:.0f} s left"


class _Display:
    def __init__(self) -> None:
        self.console, self.time_left, self.logged = Console(stderr=True), _TimeLeft(), time.monotonic()
        self.restores = 0
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            self.time_left,
            console=self.console,
            transient=True,
            disable=self.console.is_jupyter or not self.console.is_interactive,
            redirect_stdout=sys.stdout.isatty(),  # output bound for a file must still go there
        )

    def lines(self) -> list[tuple[float, str]]:
        """Each open task's percentage, and its state in words."""
        return [
            (one.percentage, f"{one.description} {one.percentage:.0f}% {self.time_left.render(one)}".strip())
            for one in self.bars.tasks
        ]

    def log_if_due(self) -> None:
        is_log = not (self.console.is_interactive or self.console.is_jupyter)
        if is_log and time.monotonic() - self.logged >= LOG_EVERY:
            self.logged = time.monotonic()
            print("; ".join(text for _, text in self.lines()), file=sys.stderr, flush=True)


@functools.cache
def _default_display() -> _Display | None:
    return _Display() if Console().is_jupyter else None


_display: ContextVar[_Display | None] = ContextVar("display")
_study: ContextVar[Advance | None] = ContextVar("study", default=None)


@contextmanager
def progress_bars(*, show: bool = True) -> Iterator[None]:
    """Show a bar and the time left, on standard error, for each long step in the block. A log gets a line a minute.

    A notebook has them without this, below the running cell.

    Args:
        show: False hides them.
    """
    display = _Display() if show else None
    with display.bars if display else nullcontext():
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def task(description: str, total: float, *, is_even: bool = True) -> Iterator[Advance]:
    """Yield a function to call with each amount of `total` that is done. Only an even pace tells the time left."""
    display = _display.get(_default_display())
    if display is None:
        yield lambda amount: None
        return
    opens_a_cell_output = display.console.is_jupyter and not display.bars.tasks
    bar = display.bars.add_task(description, total=total)
    start, done, left, restores = time.monotonic(), 0.0, total, display.restores

    def advance(amount: float) -> None:
        nonlocal start, done, left, restores
        now, done, left = time.monotonic(), done + amount, left - amount
        if restores != display.restores:
            start, done, restores = now, 0.0, display.restores
        display.bars.advance(bar, amount)
        if is_even and done > 0:
            display.bars.update(bar, ends=now + (now - start) * left / done)
        display.log_if_due()

    try:
        with shown_in_cell(display.lines) if opens_a_cell_output else nullcontext():
            yield advance
    finally:
        display.bars.remove_task(bar)


def each(description: str, steps: Collection[T]) -> Iterator[T]:
    """The steps of a loop, with a bar."""
    with task(description, len(steps)) as advance:
        for step in steps:
            yield step
            advance(1)


def restart_pace() -> None:
    """Saved work was just restored, in no time. The open bars measure their pace afresh, after their next step."""
    if display := _display.get(_default_display()):
        display.restores += 1


@contextmanager
def study_task(name: str) -> Iterator[None]:
    """The bar that `advance_study` moves."""
    with task(name, 1) as advance:
        token = _study.set(advance)
        try:
            yield
        finally:
            _study.reset(token)


@checked
def advance_study(share: float) -> None:
    """Say that one more part of the running study is done, so that its bar can show the time left.

    Args:
        share: That part's rough share of the study's time, from 0 to 1.
    """
    if not 0 <= share <= 1:
        raise InputError(f"share must lie between 0 and 1, not {share!r}.")
    if advance := _study.get():
        advance(share)
