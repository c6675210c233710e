"""One name and one colour for each thing that is drawn in several figures. All colours are colour-blind-safe.

A name may go on after a comma, as in `size, ones`. Controls are grey, and nothing else is.
"""

from typing import Any

import matplotlib as mpl

GREY, NO_DATA = "#666666", "#dddddd"
SIGNED = mpl.colormaps["RdBu"].with_extremes(bad=NO_DATA)
"""For maps of a value that is white at zero, and blue above."""
DIRECTIONS = {
    "full": "swap of the whole state",
    "mean-diff": "swap along the mean difference",
    "das": "swap along a trained direction",
    "pattern": "swap along the probe's pattern",
    "probe": "swap along the probe's weights",
    "matched": "control: a random change as large",
    "random": "control: a random direction",
    "das-shuffled": "control: DAS on shuffled targets",
}
"""What a legend calls the values of a column `direction`."""

_RESERVED = {
    "probe accuracy": "#0072B2",
    DIRECTIONS["mean-diff"]: "#D55E00",
    DIRECTIONS["das"]: "#E69F00",
    DIRECTIONS["pattern"]: "#CC79A7",
    DIRECTIONS["full"]: "#000000",
}
COLOURS = ("#332288", "#009E73", "#882255", "#56B4E9", "#999933", "#8C510A", *_RESERVED.values())
"""For lines that have no colour of their own, in turn. Only a crowded figure reaches the reserved ones."""

_SETS = (
    ("size", "mod 100", "mod 10", "mod 2"),
    ("no carry in", "with a carry in"),
    ("the true new sum", "the nearest number that ends so", "any number that ends so", "ten off"),
    ("the carry", "cascades"),
    ("carry", "lookahead", "three-way", "column-sum", "potential", "decoy"),
    (DIRECTIONS["probe"],),
)
"""Things that are drawn together. Each keeps its place among the `COLOURS`, whichever others are there."""
_OWN = _RESERVED | {name: colour for names in _SETS for name, colour in zip(names, COLOURS, strict=False)}
_MARKERS = "os^vDP*X<>"


def small_text(points: float) -> float:
    """The size of text that has this many points where the labels have 9, at the font size that is in use."""
    return mpl.rcParams["font.size"] * points / 9


def own_colour(name: str) -> str | None:
    return GREY if name.startswith("control") else _OWN.get(name.partition(",")[0])


class Palette:
    """The looks of one figure's lines. Markers differ too, for print in grey."""

    def __init__(self, names: list[str], skip: int = 0) -> None:
        """With `skip`, the axes hold that many lines already, so every line takes a new colour."""
        self._skip, self._looks = skip, dict[str, dict[str, Any]]()
        taken = set() if skip else set(map(own_colour, names))
        self._free = [colour for colour in COLOURS if colour not in taken]
        self._n_given = skip

    def look(self, name: str) -> dict[str, Any]:
        if name not in self._looks:
            index = self._skip + len(self._looks)
            if self._skip or not (colour := own_colour(name)):
                colour, self._n_given = self._free[self._n_given % len(self._free)], self._n_given + 1
            self._looks[name] = {"color": colour, "marker": _MARKERS[(index + index // 10) % 10]}
        return self._looks[name]
