"""Shares of a behaviour, on the scale from a number's mean state (0) to its real one (1)."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

import interp

REAL, MEAN = "real", "mean"
SOME = 0.1
"""The least share that counts as a part of the behaviour."""


def without(part: str) -> str:
    return f"without {part}"


def random_like(part: str) -> str:
    """The state that is changed as much as by removing a part, in a random direction."""
    return f"random like {part}"


@dataclass(frozen=True)
class Recovery:
    scores: pd.DataFrame
    """Of one layer: a row for each number, and a column for each state that was written there."""
    among: int = 1
    """How many layers the intervals must hold for at once."""

    @classmethod
    def by_layer(cls, prompts: pd.DataFrame, *, widened: bool = False) -> dict[int, "Recovery"]:
        """From the study's table `prompts`, for the layers at which fits were written."""
        layers = prompts[prompts.state == "line"].layer.unique().tolist()
        tables = {n: prompts[prompts.layer == n].pivot(index="number", columns="state", values="value") for n in layers}
        return {layer: cls(table, len(layers) if widened else 1) for layer, table in tables.items()}

    def lead(self, state: str, over: str = MEAN, name: str = "share", prefix: str = "") -> dict[str, Any]:
        """How much more of the behaviour one state gives than another, paired by number, with its interval."""
        gain, gap = self.scores[state] - self.scores[over], self.scores[REAL] - self.scores[MEAN]
        return interp.intervals.ratio(name, gain, gap, prefix=prefix, among=self.among)

    def line_beats_its_controls(self) -> bool:
        """Both when it is written alone and when it is removed."""
        leads = self.lead("line", "shuffled-line"), self.lead(random_like("line"), without("line"))
        return all(lead["low"] > 0 for lead in leads)
