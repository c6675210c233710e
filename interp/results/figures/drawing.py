"""Laying out a chart's panels, in a new figure or in the user's axes, without touching matplotlib's global state."""

import math
import textwrap
from dataclasses import replace
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from interp.core.errors import InputError, check_choice
from interp.results.figures.charts import Bars, Chart, Curves, Diagram, Dots, Grid, Heatmap, Trail
from interp.results.figures.diagram import diagram_size
from interp.results.figures.looks import COLOURS, GREY
from interp.results.figures.panels import Painter, drawable, groups

_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # a token such as $5 is text
_STYLE: Any = _PLAIN_TEXT | {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
_PHONE_WIDTH, _PHONE_WRAP = 3.9, 24
"""In inches, and the characters in a line of a row's name."""


class _Panel(NamedTuple):
    title: str
    rows: pd.DataFrame
    y: str


def draw_for_phone(chart: Chart, table: pd.DataFrame) -> Figure:
    """Draw a chart with its panels stacked, so narrow that its labels can be read on a phone."""
    rows = _rows_to_draw(chart, table)
    if isinstance(chart, Grid):
        return draw(chart, table, across=2)
    height = _PHONE_WIDTH if isinstance(chart, Trail) else 2.2
    if isinstance(chart, Heatmap | Dots):
        names = [own[chart.y].drop_duplicates() for _, own, _ in _panels(chart, rows)]
        lines = max((len(textwrap.wrap(str(name), _PHONE_WRAP)) for own in names for name in own), default=1)
        height = (
            0.3 * len(names) ** 0.5
            + _row_height(chart, 0.06 + 0.14 * lines) * max(map(len, names), default=1)
            + 0.4 * bool(chart.title)
        )
    return draw(chart, table, (_PHONE_WIDTH, height), _PHONE_WRAP)


def draw(
    chart: Chart,
    table: pd.DataFrame,
    panel_size: tuple[float, float] | None = None,
    wrap: int | None = None,
    across: int | None = None,
) -> Figure:
    """Draw a chart in a new figure. With a `panel_size`, in inches, the panels stand in one column."""
    table = _rows_to_draw(chart, table)
    panels, painter = _panels(chart, table), Painter(chart, table, wrap=wrap)
    across = across or (1 if panel_size else _panels_across(chart, table, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    width, height = panel_size or _panel_size(chart, table, panels, across)
    same_scale = isinstance(chart, Curves | Bars)
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(width * across, height * down + 0.7), layout="constrained")
        grid = figure.subplots(down, across, squeeze=False, sharex=isinstance(chart, Curves | Dots), sharey=same_scale)
        for ax, (title, rows, y) in zip(grid.flat, panels, strict=False):
            ax.set_title(_wrapped(title, max(32, int(width * 12))))
            ax.tick_params(labelleft=True, labelbottom=True)
            painter.paint(ax, rows, y)
            if same_scale and len(_measures(chart)) == 1 and not ax.get_subplotspec().is_first_col():
                ax.set_ylabel("")
        for ax in grid.flat[len(panels) :]:
            ax.remove()
        painter.add_colour_bar(figure.axes)
        if chart.title:
            title = _wrapped(chart.title, int(width * across * 11))
            figure.suptitle(title, fontsize=11)
            figure.set_figheight(figure.get_figheight() + 0.18 * title.count("\n") * bool(panel_size))
        if legend := {textwrap.fill(name, int(width * across * 12)): one for name, one in painter.legend.items()}:
            fit = int(width * across * 14 // (8 + max(map(len, legend))))
            lines = math.ceil(len(legend) / max(1, fit))
            figure.set_figheight(figure.get_figheight() + 0.2 * lines)
            figure.legend(legend.values(), legend, loc="outside lower center", ncols=math.ceil(len(legend) / lines))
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
    columns = [str(name) for name in table.columns]
    for name in (chart.x, chart.y, *chart.panels, *chart.where):
        check_choice("column", name, columns)
    for name, values in chart.where.items():
        table = table[table[name].isin(values)]
    return table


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


def _row_height(chart: Heatmap | Dots, least: float) -> float:
    """In inches. A row of many dots needs more than its name does."""
    return max(least, 0.11 * (1 + len(chart.beside))) if isinstance(chart, Dots) and len(chart.beside) > 1 else least


def _wrapped(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(drawable(line), width) for line in text.splitlines())
