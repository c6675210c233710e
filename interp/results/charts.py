"""Charts described as data, so that a saved result can be drawn without the code that made it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Fields such as `x`, `y` and `hue` name columns of one of the result's tables."""

    x: str = "layer"
    y: str
    title: str = ""
    name: str = ""
    """Tells a result's charts apart, in `Result.plot` and in file names. The first may go without."""
    table: str = ""
    """A key of `Result.tables`. The default is the main table."""
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Draw only the rows that have one of these values in each of these columns."""
    panels: Sequence[str] = ()
    """A panel for each combination of these columns' values. The last column runs across."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """What to call a column on an axis or in the legend."""
    of_model: bool = True
    """Whether the model's name goes under the title."""

    def to_dict(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Chart":
        kinds = {kind.__name__: kind for kind in Chart.__subclasses__()}
        return kinds[fields["kind"]](**{name: value for name, value in fields.items() if name != "kind"})


@dataclass(frozen=True, kw_only=True)
class Curves(Chart):
    """Lines. A line's band comes from the columns `<y>_low` and `<y>_high`, or else `low` and `high`."""

    hue: Sequence[str] = ()
    beside: Sequence[str] = ()
    """Further columns like `y`, each in a panel to its right."""
    references: Sequence[str] = ()
    """Columns of chance levels and controls, drawn as thin broken lines."""
    limits: Sequence[float] | None = (0, 1)
    """Of the y axis. With None, all panels are fitted to the data together."""
    log: bool = False


@dataclass(frozen=True, kw_only=True)
class Bars(Chart):
    """Bars over the categories of `x`, with intervals as for `Curves`."""

    hue: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Heatmap(Chart):
    """`value` over `x` and `y`, on a scale that is white at zero."""

    value: str
    text: str = ""
    """A column to write in the cells."""


@dataclass(frozen=True, kw_only=True)
class Trail(Chart):
    """Points joined in the table's order, coloured by `hue` and labelled where `text` is not empty."""

    hue: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Dots(Chart):
    """A dot at `x` for each category of `y`, with its interval. A missing `x` is written as `absent`."""

    beside: Sequence[str] = ()
    """Further columns like `x`, drawn in the same panel."""
    absent: str = ""
