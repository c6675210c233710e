"""Charts described as data, so that a saved result can be drawn without the code that made it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from interp.core.arguments import checked
from interp.core.docstrings import inherit_arguments

MAIN_TABLE = ""
"""The key of `Result.table` among a result's tables."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """What every kind of chart has.

    Args:
        x: The column along the x axis.
        y: The column along the y axis.
        title: The figure's title.
        name: Tells a result's charts apart, in `Result.plot` and in file names. The first may go without.
        table: The key in `Result.tables` of the table to draw. The default is the main table.
        where: Draw only the rows that have one of these values in each of these columns.
        panels: A panel for each combination of these columns' values. The last column runs across.
        labels: What to call a column on an axis or in the legend.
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
        """A subclass of the user's is saved as the built-in kind that it is drawn as."""
        kind = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        own = {name: value for name, value in asdict(self).items() if name in kind.__dataclass_fields__}  # type: ignore[attr-defined]
        if not own.get("log_x"):  # without it, version 1 of a result holds the chart
            own.pop("log_x", None)
        return {"kind": kind.__name__, **own}

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Chart":
        """A chart again.

        Args:
            fields: What `to_dict` gave.
        """
        kinds = {kind.__name__: kind for kind in Chart.__subclasses__()}
        return kinds[fields["kind"]](**{name: value for name, value in fields.items() if name != "kind"})


@checked
@dataclass(frozen=True, kw_only=True)
class Curves(Chart):
    """Lines. A line's band comes from the columns `<y>_low` and `<y>_high`, or else `low` and `high`.

    Args:
        hue: A line for each combination of these columns' values.
        beside: Further columns like `y`, each in a panel to its right.
        references: Columns of chance levels and controls, drawn as thin broken lines.
        limits: Of the y axis. With None, all panels are fitted to the data together.
        log: Whether the y axis is logarithmic.
        log_x: Whether the x axis is.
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
        hue: In each category, a bar for each combination of these columns' values.
    """

    hue: Sequence[str] = ()


@checked
@dataclass(frozen=True, kw_only=True)
class Heatmap(Chart):
    """A cell for each `x` and `y`, on a scale that is white at zero.

    Args:
        value: The column that colours the cells.
        text: A column to write in them.
    """

    value: str
    text: str = ""


@checked
@dataclass(frozen=True, kw_only=True)
class Trail(Chart):
    """Points joined in the table's order.

    Args:
        hue: The column that colours them.
        text: The column that labels them, where it is not empty.
    """

    hue: str
    text: str


@checked
@dataclass(frozen=True, kw_only=True)
class Dots(Chart):
    """A dot at `x` for each category of `y`, with its interval.

    Args:
        beside: Further columns like `x`, drawn in the same panel.
        absent: What to write where `x` is missing.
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
