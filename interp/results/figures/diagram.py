"""Drawing a circuit. Each position is a lane, like its residual stream, and the layers run along it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from interp.results.figures.charts import Diagram
from interp.results.figures.looks import small_text

_STEP = 0.2
"""Inches from one node to the next above it. It is the unit of the y axis."""
_LANE_GAP = 1.7
_ARROW = "#D55E00"


def diagram_size(chart: Diagram, panels: Sequence[pd.DataFrame]) -> tuple[float, float]:
    """The width and height of one panel, in inches."""
    last_layer = max((int(rows[chart.x].max()) for rows in panels if len(rows)), default=0)
    steps = max((_Lanes(chart, rows).height for rows in panels), default=0)
    return max(7.0, 2.6 + 0.23 * last_layer), max(2.2, 1.0 + _STEP * steps)


def draw_diagram(
    ax: Axes, chart: Diagram, rows: pd.DataFrame, every_panel: pd.DataFrame, drawable: Callable[[object], str]
) -> dict[str, Any]:
    """Draw one panel, and return the legend's entries. The last collection drawn holds the colour scale."""
    lanes, (nodes, arrows) = _Lanes(chart, rows), _nodes_and_arrows(rows)
    for y in lanes.y.values():
        ax.axhline(y, color="#bbbbbb", linewidth=1, zorder=0)
    for _, arrow in arrows.iterrows():
        _draw_arrow(ax, chart, lanes, arrow)

    # A few nodes score a hundred times what most do, so the scale is logarithmic away from zero.
    reach = max(_nodes_and_arrows(every_panel)[0][chart.value].abs().max(), 1e-9)
    scale = SymLogNorm(10 ** np.floor(np.log10(reach / 3)) / 10, vmin=-reach, vmax=reach)
    look: dict[str, Any] = {"cmap": "RdBu", "norm": scale, "edgecolors": "#333333", "linewidths": 0.5, "zorder": 2}
    look["plotnonfinite"] = True  # an embedding has no score
    is_head = nodes.component == "head"
    for marker, size, some in (("s", 120, nodes[~is_head]), ("o", 150, nodes[is_head])):
        places = [lanes.place(*where) for where in zip(some[chart.x], some[chart.y], some["head"], strict=True)]
        x, y = np.array(places, dtype=float).reshape(-1, 2).T
        ax.scatter(x, y, s=size * small_text(1) ** 2, c=some[chart.value].to_numpy(dtype=float), marker=marker, **look)
        for place, head, value in zip(places, some["head"], some[chart.value], strict=True):
            ink = "white" if abs(scale(value) - 0.5) > 0.3 else "black"
            ax.text(
                *place, "" if pd.isna(head) else str(int(head)), color=ink, ha="center", va="center", size=small_text(7)
            )

    ax.set_yticks(list(lanes.y.values()), [drawable(lane) for lane in lanes.y])
    ax.set(xlim=(-0.7, every_panel[chart.x].max() + 0.7), ylim=(-lanes.height - 0.6, 0), ylabel="")
    ax.xaxis.set_major_locator(MaxNLocator(20, integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="x")
    outline: Any = {"linestyle": "", "color": "#333333", "markerfacecolor": "white", "markersize": 9}
    square = "MLP (at layer 0, the embedding)" if (nodes.component == "embedding").any() else "MLP"
    legend = {square: Line2D([], [], marker="s", **outline), "head, by number": Line2D([], [], marker="o", **outline)}
    if len(arrows):
        legend[chart.labels.get("arrow", "path")] = Line2D([], [], color=_ARROW, linewidth=2)
    return legend


def _draw_arrow(ax: Axes, chart: Diagram, lanes: "_Lanes", arrow: pd.Series) -> None:
    """A path to another position follows its own lane up to the layer of the head that reads it."""
    start = lanes.place(arrow[chart.x], arrow[chart.y], arrow["head"])
    end = lanes.place(arrow.to_layer, arrow.to_position, arrow.to_head)
    value = arrow[chart.value]
    look: dict[str, Any] = {"color": _ARROW, "linewidth": 0.6 + 4 * min(1.0, abs(value))}
    look["linestyle"] = "-" if value > 0 else ":"
    if arrow[chart.y] == arrow.to_position:
        shape = {"connectionstyle": "arc3,rad=-0.45", "shrinkA": 6}  # around any heads in between
    else:
        turn = arrow.to_layer - 0.45, lanes.y[arrow[chart.y]]
        ax.plot([start[0], start[0], turn[0]], [start[1], turn[1], turn[1]], zorder=1, **look)
        start, shape = turn, {"connectionstyle": "arc3,rad=-0.06", "shrinkA": 0}
    ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "shrinkB": 7} | shape | look, zorder=1)


def _nodes_and_arrows(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_arrow = rows.to_layer.notna() if "to_layer" in rows else np.zeros(len(rows), dtype=bool)
    return rows[~is_arrow], rows[is_arrow]


class _Lanes:
    """The lanes' heights, with the first position on top. Each has room above it for its tallest stack of heads."""

    def __init__(self, chart: Diagram, rows: pd.DataFrame) -> None:
        nodes, _ = _nodes_and_arrows(rows)
        heads = nodes[nodes.component == "head"].sort_values(chart.value, key=abs)  # the strongest goes on top
        self.stacks = {where: list(own) for where, own in heads.groupby([chart.x, chart.y])["head"]}
        nodes = nodes.sort_values("token", kind="stable") if "token" in nodes else nodes
        self.y, self.height = {}, 0.0
        for lane in nodes[chart.y].unique():
            self.height += _LANE_GAP + max((len(own) for (_, at), own in self.stacks.items() if at == lane), default=0)
            self.y[lane] = 0.7 - self.height

    def place(self, layer: Any, lane: Any, head: Any) -> tuple[float, float]:
        return layer, self.y[lane] + (0 if pd.isna(head) else 1 + self.stacks[layer, lane].index(head))
