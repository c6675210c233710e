"""Laying out a chart's panels, in a new figure or in the user's axes, without touching matplotlib's global state."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from interp.core.errors import InputError, as_number, check_choice
from interp.results.figures.charts import Bars, Chart, Curves, Diagram, Dots, Grid, Heatmap, Trail
from interp.results.figures.diagram import diagram_size
from interp.results.figures.looks import COLOURS, GREY
from interp.results.figures.panels import Painter, drawable, groups
from interp.results.tables import rows_where

_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # a token such as $5 is text
_STYLE: Any = _PLAIN_TEXT | {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
FONT_SIZE = 9
"""In points. Every length in inches here is for text of this size."""

_PHONE_WIDTH = 3.9
_NARROW, _NARROW_WRAP = 4.5, 24
"""A panel below this width, in inches, has the names of its rows broken at this many characters."""


class _Panel(NamedTuple):
    title: str
    rows: pd.DataFrame
    y: str


class _Figure(Figure):
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with mpl.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # journals refuse the default Type 3 fonts
            super().savefig(*args, **kwargs)


def draw_for_phone(chart: Chart, table: pd.DataFrame) -> Figure:
    """Draw a chart with its panels stacked, so narrow that its labels can be read on a phone."""
    return draw_to_size(chart, table, _PHONE_WIDTH)


def draw_to_size(chart: Chart, table: pd.DataFrame, size: Any, font_size: float = FONT_SIZE) -> Figure:
    """Draw a chart at a width in inches, or at a width and a height, or else at the size that suits its panels."""
    if not 4 <= font_size <= 72:
        raise InputError(f"font_size is in points, from 4 to 72, not {font_size!r}.")
    if size is None:
        return draw(chart, table, font_size=font_size)
    inches = [as_number(length) for length in (size if isinstance(size, Iterable) else [size])]
    if len(inches) not in (1, 2) or not all(isinstance(length, int | float) and 1 <= length <= 50 for length in inches):
        raise InputError(f"size is a width, or a width and a height, in inches from 1 to 50, not {size!r}.")
    width, *height = (length * FONT_SIZE / font_size for length in inches)
    panels = _panels(chart, rows := _rows_to_draw(chart, table))
    most = max(1, _panels_across(chart, rows, len(panels)))
    if height:  # the arrangement with the largest panels, of about the usual shape
        room = {n: min(width / n / 1.3, height[0] / max(1, math.ceil(len(panels) / n))) for n in range(1, most + 1)}
        across = max(room, key=room.__getitem__)
    else:
        across = max(1, min(most, int(width / (1.5 if isinstance(chart, Grid) else 2.3))))
    wrap = _NARROW_WRAP if width / across < (1.9 if isinstance(chart, Grid) else _NARROW) else None
    panel_size = width / across, _panel_height(chart, panels, width / across, wrap)
    figure = draw(chart, table, panel_size, wrap, across, font_size)
    figure.set_size_inches(inches[0], inches[1] if height else figure.get_figheight())
    return figure


def draw(
    chart: Chart,
    table: pd.DataFrame,
    panel_size: tuple[float, float] | None = None,
    wrap: int | None = None,
    across: int | None = None,
    font_size: float = FONT_SIZE,
) -> Figure:
    """Draw a chart in a new figure, which grows with its font. Panels of a given `panel_size` stand in one column."""
    table = _rows_to_draw(chart, table)
    panels, painter = _panels(chart, table), Painter(chart, table, wrap=wrap)
    across = across or (1 if panel_size else _panels_across(chart, table, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    width, height = panel_size or _panel_size(chart, table, panels, across)
    same_scale, zoom, full_height = isinstance(chart, Curves | Bars), font_size / FONT_SIZE, height * down + 0.7
    with mpl.rc_context(_STYLE | {"font.size": font_size, "axes.titlesize": 9.5 * zoom}):
        figure = _Figure(layout="constrained")
        grid = figure.subplots(down, across, squeeze=False, sharex=isinstance(chart, Curves | Dots), sharey=same_scale)
        for ax, (title, rows, y) in zip(grid.flat, panels, strict=False):
            ax.set_title(_wrapped(title, max(32 if panel_size is None else 16, int(width * 12) - 8 * bool(wrap))))
            ax.tick_params(labelleft=True, labelbottom=True, labelsize=font_size)
            painter.paint(ax, rows, y)
            if same_scale and len(_measures(chart)) == 1 and not ax.get_subplotspec().is_first_col():
                ax.set_ylabel("")
        for ax in grid.flat[len(panels) :]:
            ax.remove()
        painter.add_colour_bar(figure.axes)
        if chart.title:
            title = _wrapped(chart.title, int(width * across * 11))
            figure.suptitle(title, fontsize=11 * zoom)
            full_height += 0.18 * title.count("\n") * bool(panel_size)
        elif wrap:
            full_height -= 0.4
        if legend := {textwrap.fill(name, int(width * across * 12)): one for name, one in painter.legend.items()}:
            fit = int(width * across * 14 // (8 + max(map(len, legend))))
            lines = math.ceil(len(legend) / max(1, fit))
            full_height += 0.2 * lines + 0.15 * sum(name.count("\n") for name in legend)
            figure.legend(legend.values(), legend, loc="outside lower center", ncols=math.ceil(len(legend) / lines))
    figure.set_size_inches(width * across * zoom, full_height * zoom)
    return figure


def draw_into(axes: list[Axes], chart: Chart, table: pd.DataFrame, model: str) -> Figure:
    """Draw a chart over whatever the axes hold. Added lines take unused colours, and name `model` in the legend."""
    table = _rows_to_draw(chart, table)
    chart = _fitted_to(len(axes), chart, table)
    taken = {to_hex(line.get_color()).upper() for ax in axes for line in ax.lines}
    painter, is_overlay = (
        Painter(
            chart,
            table,
            first_colour=len(taken - {GREY}) and 1 + max(map(COLOURS.index, taken & set(COLOURS)), default=0),
        ),
        axes[0].has_data(),
    )
    with mpl.rc_context(_PLAIN_TEXT):
        for ax, panel in zip(axes, _panels(chart, table), strict=True):
            _paint_over(ax, painter, panel if len(axes) > 1 else panel._replace(title=chart.title))
        painter.add_colour_bar(axes)
        legend = {f"{name} ({model})" if is_overlay and model else name: one for name, one in painter.legend.items()}
        if not legend and isinstance(chart, Curves) and axes[0].lines:
            legend = {model or painter.label(chart.y): Line2D([], [], **painter.look(""))}
        if legend:
            earlier = axes[0].get_legend()
            handles: list[Any] = earlier.legend_handles if earlier else []
            labels = [text.get_text() for text in earlier.texts] if earlier else []
            axes[0].legend([*handles, *legend.values()], [*labels, *legend], fontsize="small")
    figure: Any = axes[0].get_figure(root=True)
    return figure


def _paint_over(ax: Axes, painter: Painter, panel: _Panel) -> None:
    is_overlay = ax.has_data()
    painter.paint(ax, panel.rows, panel.y)
    if is_overlay and isinstance(painter.chart, Curves):
        ax.autoscale(axis="y")
    if not ax.get_title():
        ax.set_title(_wrapped(panel.title, max(20, int(11 * ax.bbox.width / ax.figure.dpi))))
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label, *ax.get_xticklabels(), *ax.get_yticklabels()):
        text.set(parse_math=False, usetex=False)


def _fitted_to(n_axes: int, chart: Chart, table: pd.DataFrame) -> Chart:
    """The chart with as many panels as there are axes: whole, with its main measure alone, or with panels merged."""
    forms = [chart]
    if isinstance(chart, Curves):
        forms.append(replace(chart, beside=()))
    if isinstance(main := forms[-1], Curves | Bars):
        varying = [name for name in main.panels if table[name].nunique() > 1 and name not in (main.x, *main.hue)]
        forms.append(replace(main, panels=(), hue=[*varying, *main.hue]))
    by_count = {len(_panels(form, table)): form for form in reversed(forms)}
    if n_axes not in by_count:
        raise InputError(f"this chart takes {' or '.join(map(str, sorted(by_count)))} axes, and ax has {n_axes}.")
    return by_count[n_axes]


def _rows_to_draw(chart: Chart, table: pd.DataFrame) -> pd.DataFrame:
    for name in (chart.x, chart.y, *chart.panels):
        check_choice("column", name, map(str, table.columns))
    return rows_where(table, chart.where)


def _measures(chart: Chart) -> list[str]:
    return [chart.y, *(chart.beside if isinstance(chart, Curves) else ())]


def _panels(chart: Chart, table: pd.DataFrame) -> list[_Panel]:
    return [_Panel(title, rows, y) for title, rows in groups(table, chart.panels) for y in _measures(chart)]


def _panels_across(chart: Chart, table: pd.DataFrame, n_panels: int) -> int:
    if isinstance(chart, Diagram):
        return 1
    if isinstance(chart, Grid):
        return max(1, min(n_panels, 4 if n_panels <= 16 else 6))
    across = len(_measures(chart))
    if across == 1 and chart.panels:
        across = max(1, table[chart.panels[-1]].nunique())
    if across == n_panels > 3 or across > 5:  # one long row is folded
        return 2 if across == 4 else 3
    return across


def _panel_size(chart: Chart, table: pd.DataFrame, panels: list[_Panel], across: int) -> tuple[float, float]:
    width, height = (7.0, 3.6) if across == 1 else (max(3.3, 8.6 / across), 2.9)
    if isinstance(chart, Grid):
        width, height = (1.9, 2.55 if chart.note else 2.2) if len(panels) > 2 else (3.6, 3.8)
    elif isinstance(chart, Trail):
        width = height = 6.0 if len(panels) == 1 else 4.6
    elif isinstance(chart, Heatmap | Dots):
        height = max(2.4, 1.1 + _row_height(chart, 0.2) * table[chart.y].nunique())
        if isinstance(chart, Dots):  # long names must leave room for the dots
            width = max(width, 2.4 + 0.065 * max((len(str(name)) for name in table[chart.y]), default=0))
    elif isinstance(chart, Diagram):
        return diagram_size(chart, [panel.rows for panel in panels])
    return width, height


def _panel_height(chart: Chart, panels: list[_Panel], width: float, wrap: int | None) -> float:
    """The height, in inches, of a panel whose width is given."""
    if isinstance(chart, Grid):
        return width + (0.65 if chart.note else 0.3)
    if isinstance(chart, Trail):
        return width
    if isinstance(chart, Diagram):
        return diagram_size(chart, [panel.rows for panel in panels])[1]
    if not isinstance(chart, Heatmap | Dots):
        return min(max(2.0, 0.56 * width), 3.6)
    names = [panel.rows[chart.y].drop_duplicates() for panel in panels]
    lines = max((len(textwrap.wrap(str(name), wrap or 200)) for own in names for name in own), default=1)
    rows = _row_height(chart, 0.06 + 0.14 * lines) * max(map(len, names), default=1)
    return max(1.4 * isinstance(chart, Heatmap), 0.3 * len(names) ** 0.5 + rows + 0.4)


def _row_height(chart: Heatmap | Dots, least: float) -> float:
    """In inches. A row of many dots needs more than its name does."""
    return max(least, 0.11 * (1 + len(chart.beside))) if isinstance(chart, Dots) and len(chart.beside) > 1 else least


def _wrapped(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(drawable(line), width) for line in text.splitlines())
