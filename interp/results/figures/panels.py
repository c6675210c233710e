"""Drawing a chart's rows into one panel."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from interp.results.figures.charts import Bars, Chart, Curves, Diagram, Dots, Grid, Heatmap, Trail
from interp.results.figures.diagram import draw_diagram
from interp.results.figures.looks import DIRECTIONS, GREY, NO_DATA, SIGNED, Palette, own_colour, small_text

_DASHES = ["--", ":", "-.", (0, (6, 2, 1, 2, 1, 2))]


def _caption(names: Sequence[str], values: Sequence[Any]) -> str:
    """Words for a combination of values: text speaks for itself, and a number needs its column's name."""
    words = []
    for name, value in zip(names, values, strict=True):
        if isinstance(value, bool | np.bool_):
            words.append(f"{'with' if value else 'without'} {'BOS' if name == 'bos' else name}")
        elif name == "direction" and value in DIRECTIONS:
            words.append(DIRECTIONS[value])
        else:
            words.append(value if isinstance(value, str) else f"{name} {value}")
    return ", ".join(words)


def groups(table: pd.DataFrame, names: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    if not names:
        yield "", table
        return
    for values, rows in table.groupby(list(names), sort=False, dropna=False):
        yield _caption(names, values), rows


def _interval(rows: pd.DataFrame, column: str, main: str) -> tuple[Any, Any] | None:
    for prefix in (f"{column}_", *([""] if column == main else [])):
        if f"{prefix}low" in rows:
            return rows[f"{prefix}low"].astype(float), rows[f"{prefix}high"].astype(float)
    return None


def _error_bars(rows: pd.DataFrame, column: str, main: str) -> Any:
    bounds = _interval(rows, column, main)
    return bounds and np.abs([rows[column] - bounds[0], bounds[1] - rows[column]])


class Painter:
    """Draws the panels of one chart, and gathers their legend. A row's name is broken at `wrap` characters."""

    def __init__(self, chart: Chart, table: pd.DataFrame, first_colour: int = 0, wrap: int | None = None) -> None:
        self.chart, self.table, self.wrap = chart, table, wrap
        self.legend: dict[str, Any] = {}
        hue = chart.hue if isinstance(chart, Curves | Bars) else ()
        self.palette = Palette([name for name, _ in groups(table, hue)], first_colour)

    def paint(self, ax: Axes, rows: pd.DataFrame, y: str) -> None:
        chart = self.chart
        ax.set(xlabel=self._axis_label(self.label(chart.x)), ylabel=self._axis_label(self.label(y)))
        match chart:
            case Curves():
                self._curves(ax, chart, rows, y)
            case Bars():
                self._bars(ax, chart, rows)
            case Heatmap():
                self._heatmap(ax, chart, rows)
            case Grid():
                self._grid(ax, chart, rows)
            case Trail():
                self._trail(ax, chart, rows)
            case Dots():
                self._dots(ax, chart, rows)
            case Diagram():
                self.legend |= draw_diagram(ax, chart, rows, self.table, drawable)

    def add_colour_bar(self, axes: list[Axes]) -> None:
        """Add the colour bar of a heatmap or a diagram. Other charts have none."""
        chart = self.chart
        if isinstance(chart, Heatmap | Diagram) and axes:
            room: Any = {"shrink": 0.8} if isinstance(chart, Heatmap) else {"shrink": 0.7, "pad": 0.01, "format": "%g"}
            label = self._axis_label(self.label(chart.value))
            bar: Any = axes[0].figure.colorbar(axes[0].collections[-1], ax=axes, label=label, **room)
            bar.solids.set(rasterized=False, edgecolor="face")

    def label(self, column: str) -> str:
        return self.chart.labels.get(column, column.replace("_", " "))

    def _axis_label(self, text: str) -> str:
        return textwrap.fill(text, self.wrap + 4) if self.wrap else text

    def look(self, hue: str) -> dict[str, Any]:
        """The same colour and marker for a hue in every panel. A lone line goes by the name of its measure."""
        return self.palette.look(hue or self.label(self.chart.y))

    def _curves(self, ax: Axes, chart: Curves, rows: pd.DataFrame, y: str) -> None:
        lines = [(hue, line.sort_values(chart.x)) for hue, line in groups(rows, chart.hue)]
        for hue, line in lines:
            look, x = self.look(hue), line[chart.x]
            (drawn,) = ax.plot(x, line[y], linewidth=1.4 * (len(x) > 1), markersize=3 if len(x) > 4 else 6, **look)
            if hue or chart.references:
                self.legend[hue or self.label(y)] = drawn
            if len(x) <= 4:  # too few points for a band to show
                ax.errorbar(x, line[y], _error_bars(line, y, chart.y), fmt="none", color=look["color"], linewidth=1)
            elif bounds := _interval(line, y, chart.y):
                ax.fill_between(x, *bounds, color=look["color"], alpha=0.16 if len(lines) <= 4 else 0.07, lw=0)
        for column, dashes in zip(chart.references if y == chart.y else (), itertools.cycle(_DASHES)):
            known = [(hue, line) for hue, line in lines if line[column].notna().any()]
            shared = all(rows.dropna(subset=column).groupby(chart.x)[column].nunique() == 1)
            for hue, line in known[:1] if shared else known:
                colour = GREY if shared else self.look(hue)["color"]
                look = {"linestyle": dashes, "linewidth": 1, "marker": "x" if len(line) <= 4 else ""}
                ax.plot(line[chart.x], line[column], color=colour, **look)
                if bounds := _interval(line, column, chart.y):
                    ax.fill_between(line[chart.x], *bounds, color=colour, alpha=0.2, linewidth=0)
                self.legend[self.label(column)] = Line2D([], [], color=GREY, **look)
        ax.grid(axis="y")
        if chart.log_x:
            _logarithmic_x(ax, self.table[chart.x])
        elif pd.api.types.is_integer_dtype(rows[chart.x]):
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 5, 10], min_n_ticks=1))
        if chart.log:
            ax.set_yscale("log")
            ax.yaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())
            if chart.limits and chart.limits[0] > 0:
                ax.set_ylim(*chart.limits)
        elif chart.limits:
            margin = 0.03 * (chart.limits[1] - chart.limits[0])
            ax.set_ylim(chart.limits[0] - margin, chart.limits[1] + margin)

    def _bars(self, ax: Axes, chart: Bars, rows: pd.DataFrame) -> None:
        numeric = pd.api.types.is_numeric_dtype(rows[chart.x])  # panels then share one scale
        categories = sorted(self.table[chart.x].unique()) if numeric else list(rows[chart.x].unique())
        by_hue = list(groups(rows, chart.hue))
        width = 0.8 / len(by_hue)
        for i, (hue, bars) in enumerate(by_hue):
            x = bars[chart.x].map(categories.index).to_numpy(dtype=float) + (i + 0.5) * width - 0.4
            errors = _error_bars(bars, chart.y, chart.y)
            drawn = ax.bar(x, bars[chart.y], width, yerr=errors, color=self.look(hue)["color"], error_kw={"lw": 0.8})
            if hue:
                self.legend[hue] = drawn
        self._categories(ax.xaxis, categories, most=18)
        ax.set_xlim(-0.6, len(categories) - 0.4)
        ax.grid(axis="y")

    def _heatmap(self, ax: Axes, chart: Heatmap, rows: pd.DataFrame) -> None:
        xs, ys = (list(rows[name].unique()) for name in (chart.x, chart.y))
        cells = np.full((len(ys), len(xs)), np.nan)
        i, j = rows[chart.y].map(ys.index).to_numpy(dtype=int), rows[chart.x].map(xs.index).to_numpy(dtype=int)
        cells[i, j] = rows[chart.value]
        reach = max(self.table[chart.value].abs().max(), 1e-9)
        signed = (self.table[chart.value] < 0).any()
        colours = SIGNED if signed else mpl.colormaps["Blues"].with_extremes(bad=NO_DATA)
        # Unlike an image, a mesh stays sharp in a PDF. Its edges hide the seams that viewers draw between cells.
        edges = np.arange(len(xs) + 1) - 0.5, np.arange(len(ys) + 1) - 0.5
        ax.pcolormesh(*edges, cells, cmap=colours, vmin=-reach if signed else 0, vmax=reach, edgecolor="face", lw=0.1)
        ax.set_ylim(len(ys) - 0.5, -0.5)
        if chart.text:
            for row, column, text in zip(i, j, rows[chart.text], strict=True):
                ink = "white" if abs(cells[row, column]) > 0.6 * reach else "black"
                ax.text(column, row, drawable(text), color=ink, ha="center", va="center", fontsize=small_text(7))
        self._categories(ax.xaxis, xs, most=17)
        self._categories(ax.yaxis, ys, most=50)

    def _grid(self, ax: Axes, chart: Grid, rows: pd.DataFrame) -> None:
        in_order = {name: rows[name].drop_duplicates() for name in (chart.x, chart.y)}
        xs, ys = (own.sort_values() if pd.api.types.is_numeric_dtype(own) else own for own in in_order.values())
        cells = rows.pivot(index=chart.y, columns=chart.x, values=chart.value).loc[ys, xs].to_numpy(float)
        reach = max(np.nanmax(np.abs(cells), initial=0), 1e-9)
        ax.imshow(cells, cmap=SIGNED, vmin=-reach, vmax=reach, origin="lower", aspect="auto", interpolation="none")
        for axis, name, values in ((ax.xaxis, chart.x, xs.tolist()), (ax.yaxis, chart.y, ys.tolist())):
            if f"{name}_label" in rows:
                axis.set_label_text(drawable(rows[f"{name}_label"].iloc[0]))
            shown = range(len(values)) if len(values) <= 4 else [0, len(values) // 2, len(values) - 1]
            axis.set_ticks(shown, [drawable(values[i]) for i in shown])
            axis.labelpad = 0
            axis.label.set_fontsize(small_text(7.5))
        ax.tick_params(labelsize=small_text(7), length=2, pad=1)
        ax.set_box_aspect(1)
        note = drawable(rows[chart.note].iloc[0]) if chart.note else ""
        lines = [ax.get_title(), note, f"darkest: \N{PLUS-MINUS SIGN}{reach:.3g}"]
        ax.set_title("\n".join(textwrap.fill(line, self.wrap or 29) for line in lines if line), size=small_text(7.5))
        self.legend |= {
            f"{self.label(chart.value)} above 0": Patch(color=SIGNED(0.9)),
            "below 0": Patch(color=SIGNED(0.1)),
            **({"no data": Patch(color=NO_DATA)} if np.isnan(cells).any() else {}),
        }

    def _trail(self, ax: Axes, chart: Trail, rows: pd.DataFrame) -> None:
        ax.plot(rows[chart.x], rows[chart.y], color="#999999", linewidth=0.5, linestyle="--", zorder=1)
        for hue, points in groups(rows.sort_values(chart.hue), [chart.hue]):
            drawn = ax.scatter(points[chart.x], points[chart.y], s=18, linewidths=0, **self.look(hue))
            if hue:
                self.legend[hue] = drawn
        xy = rows[[chart.x, chart.y]].to_numpy(dtype=float)
        extent, labelled = np.ptp(xy, axis=0).clip(min=1e-12), (rows[chart.text] != "").to_numpy()
        texts, halo = rows[chart.text][labelled], [withStroke(linewidth=2, foreground="white")]
        for text, point, spot in zip(texts, xy[labelled], _label_spots(xy[labelled] / extent) * extent, strict=True):
            leader = {"arrowstyle": "-", "linewidth": 0.4, "shrinkA": 0, "shrinkB": 1}
            ax.annotate(
                drawable(text),
                point,
                spot,
                arrowprops=leader,
                ha="center",
                va="center",
                size=small_text(7.5),
                path_effects=halo,
            )
            ax.update_datalim([spot])
        ax.set(xticks=[], yticks=[])

    def _dots(self, ax: Axes, chart: Dots, rows: pd.DataFrame) -> None:
        columns, names = (
            [chart.x, *chart.beside],
            [chart.labels.get(f"{chart.y}: {name}", str(name)) for name in rows[chart.y]],
        )
        for i, column in enumerate(columns):
            y = np.arange(len(rows)) + min(0.3, 0.7 / len(columns)) * (i - (len(columns) - 1) / 2)
            errors = _error_bars(rows, column, chart.x)
            look = {"ls": "", "lw": 1, "ms": 4.5, **self.look(self.label(column))}
            colours = np.array([(not chart.beside and own_colour(name)) or look["color"] for name in names], dtype=str)
            for colour in dict.fromkeys(colours):
                own = colours == colour
                bars = None if errors is None else errors[:, own]
                drawn = ax.errorbar(rows[column][own], y[own], xerr=bars, **look | {"color": colour})
                if chart.beside:
                    self.legend[self.label(column)] = drawn
        for row in np.flatnonzero(rows[chart.x].isna()).tolist():
            ax.text(0.02, row, chart.absent, transform=ax.get_yaxis_transform(), va="center", color="#555555")
        self._categories(ax.yaxis, names, most=100)
        ax.set(
            ylim=(len(rows) - 0.5, -0.5),
            ylabel="",
            xlabel=self._axis_label(chart.labels.get("axis", self.label(chart.x))),
        )
        ax.grid(axis="both" if len(columns) < 3 else "x")
        for row in range(1, len(rows), 2) if len(columns) > 2 else ():  # a line would not show where a row ends
            ax.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", linewidth=0, zorder=0)

    def _categories(self, axis: Any, values: list[Any], most: int) -> None:
        """Label every category if they are words, and at most `most` of them if they are numbers."""
        texts = [drawable(value) for value in values]
        most = most // 2 if self.wrap and axis.axis_name == "x" else most
        step = math.ceil(len(values) / most) if sum(not text.isdigit() for text in texts) <= 1 else 1
        shown = [*range(0, len(values) - step // 2 - 1, step), len(values) - 1]
        crowded = axis.axis_name == "x" and sum(len(texts[i]) for i in shown) > (self.wrap or 45)
        tilt = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        if self.wrap and axis.axis_name == "y":
            texts = [textwrap.fill(text, self.wrap) for text in texts]
        axis.set_ticks(shown, [texts[i] for i in shown], **tilt)


def _logarithmic_x(ax: Axes, values: pd.Series) -> None:
    """Make the x axis logarithmic. A zero, such as step 0 of training, goes just before the smallest other value."""
    first, last = values[values > 0].min(), values.max()
    locator = LogLocator(subs=(1, 2, 5) if last < 1000 * first else (1,))
    if values.min() == 0 < last:
        ax.set_xscale("symlog", linthresh=first, linscale=0.25)
        ax.set_xticks([0, *(tick for tick in locator.tick_values(first, last) if first <= tick <= last)])
    else:
        ax.set_xscale("log")
        if last < 1000 * first:
            ax.xaxis.set_major_locator(locator)
    ax.xaxis.set(major_formatter=StrMethodFormatter("{x:,.10g}"), minor_formatter=NullFormatter())


def _label_spots(points: np.ndarray) -> np.ndarray:
    """A place for each point's label, in units of the panel: the nearest on a spiral that no other label takes."""
    turn = np.arange(200)
    spiral = 0.04 * np.sqrt(1 + turn / 4)[:, None] * np.stack([np.cos(1 + 2.4 * turn), np.sin(1 + 2.4 * turn)], axis=1)
    placed = np.empty((0, 2))
    for point in points:
        free = (np.abs((point + spiral)[:, None] - placed) > (0.06, 0.035)).any(2).all(1)
        placed = np.vstack([placed, point + spiral[free.argmax()]])
    return placed


def drawable(value: object) -> str:
    """The value as text, with escapes for characters that the font lacks. Drawn as boxes, they would look alike."""
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in str(value))
