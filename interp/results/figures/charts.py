"""Charts described as data, so that a saved result can be drawn without the code that made it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from interp.core.arguments import checked, inherit_arguments

MAIN_TABLE = ""
"""The key of `Result.table` among a result's tables."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """The base class of the charts, with the fields that they all have.

    Args:
        x: The column along the x axis.
        y: The column along the y axis.
        title: The figure's title.
        name: The chart's name in `Result.plot` and in file names. One of a result's charts may have none.
        table: The key in `Result.tables` of the table to draw. The default is the main table.
        where: For each of some columns, the values of the rows to draw.
        panels: Columns whose combinations of values each get a panel. The last column runs across.
        labels: The text that stands for a column on an axis or in the legend.
        of_model: Whether the model's name goes under the title.
    """

    x: str = "layer"
    y: str
    title: str = ""
    name: str = ""
    table: str = MAIN_TABLE
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    panels: Sequence[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    of_model: bool = True

    def __post_init__(self) -> None:
        vars(self).update({name: value.tolist() for name, value in vars(self).items() if hasattr(value, "tolist")})

    def __init_subclass__(cls) -> None:
        inherit_arguments(cls, Chart)

    def to_dict(self) -> dict[str, Any]:
        """The chart as plain values, for saving. A user's subclass is saved as the built-in kind that it extends."""
        kind = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        own = {name: value for name, value in asdict(self).items() if name in kind.__dataclass_fields__}  # type: ignore[attr-defined]
        return {"kind": kind.__name__, **own}

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Chart":
        """Rebuild a chart from its plain values.

        Args:
            fields: The dict that `to_dict` returned.
        """
        kinds = {kind.__name__: kind for kind in Chart.__subclasses__()}
        return kinds[fields["kind"]](**{name: value for name, value in fields.items() if name != "kind"})


@checked
@dataclass(frozen=True, kw_only=True)
class Curves(Chart):
    """A line chart. A line's band comes from the columns `<y>_low` and `<y>_high`, or else `low` and `high`.

    Args:
        hue: Columns whose combinations of values each get a line.
        beside: Further columns like `y`, each in a panel to its right.
        references: Columns of chance levels and controls, drawn as thin broken lines.
        limits: The ends of the y axis. With None, all panels are fitted to the data together.
        log: Whether the y axis is logarithmic.
        log_x: Whether the x axis is logarithmic.
    """

    hue: Sequence[str] = ()
    beside: Sequence[str] = ()
    references: Sequence[str] = ()
    limits: Sequence[float] | None = (0, 1)
    log: bool = False
    log_x: bool = False


@checked
@dataclass(frozen=True, kw_only=True)
class Bars(Chart):
    """Bars over the categories of `x`, with intervals as for `Curves`.

    Args:
        hue: Columns whose combinations of values each get a bar in every category.
    """

    hue: Sequence[str] = ()


@checked
@dataclass(frozen=True, kw_only=True)
class Heatmap(Chart):
    """A cell for each `x` and `y`, on a scale that is white at zero.

    Args:
        value: The column that colours the cells.
        text: A column whose values are written in the cells.
    """

    value: str
    text: str = ""


@checked
@dataclass(frozen=True, kw_only=True)
class Grid(Chart):
    """Small square maps over `x` and `y`, such as operand plots. Each panel has a scale of its own, white at zero.

    The columns `<x>_label` and `<y>_label`, if there are any, give each panel's axes their own labels.

    Args:
        value: The column that colours the cells.
        note: A column that gives each panel a second line under its title.
    """

    value: str
    note: str = ""


@checked
@dataclass(frozen=True, kw_only=True)
class Trail(Chart):
    """Points joined in the table's order.

    Args:
        hue: The column that colours the points.
        text: The column that labels the points, where it is not empty.
    """

    hue: str
    text: str


@checked
@dataclass(frozen=True, kw_only=True)
class Dots(Chart):
    """A dot at `x` for each category of `y`, with its interval. `labels={"column: value": "text"}` renames a category.

    Args:
        beside: Further columns like `x`, drawn in the same panel.
        absent: The text to write where `x` is missing.
    """

    beside: Sequence[str] = ()
    absent: str = ""


@checked
@dataclass(frozen=True, kw_only=True)
class Diagram(Chart):
    """A circuit: a lane for each position in `y`, with the layers of `x` along it.

    A row is a node, with a `component` and a `head`. An MLP is a square on its lane, and a head a numbered circle above
    it. A row that also has `to_layer`, `to_position` and `to_head` is an arrow from one node to another.
    A column `token`, if there is one, puts the lanes in order.

    Args:
        value: The column that colours the nodes, and sets the arrows' widths.
    """

    y: str = "position"
    value: str
