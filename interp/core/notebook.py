"""Progress bars in a notebook. They are plain HTML, so they need no widgets."""

import html
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

REDRAW_EVERY = 1.0
"""Seconds. A call that ends sooner shows nothing."""


@contextmanager
def shown_in_cell(lines: Callable[[], list[tuple[float, str]]]) -> Iterator[None]:
    """Draw a bar for each percentage and text, below the running cell, and clear them at the end."""
    from IPython.display import DisplayHandle  # the notebook has loaded it already

    ended = threading.Event()

    def redraw() -> None:
        output, is_shown = DisplayHandle(), False
        while not ended.wait(REDRAW_EVERY):
            bars = [f'<progress max="100" value="{done:.0f}"></progress> {html.escape(text)}' for done, text in lines()]
            show = output.update if is_shown else output.display
            show({"text/html": "<br>".join(bars)}, raw=True)
            is_shown = True
        if is_shown:
            output.update({"text/html": ""}, raw=True)

    drawing = threading.Thread(target=copy_context().run, args=[redraw], daemon=True)  # the context names the cell
    drawing.start()
    try:
        yield
    finally:
        ended.set()
        drawing.join()
