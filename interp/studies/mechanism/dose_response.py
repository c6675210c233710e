"""The coordinate against the column sum, and the swap's effect against the coordinate."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

import interp
from interp.studies.common.addition import CARRY_IN, NO_CARRY_IN
from interp.studies.common.selection import pair_groups

_BINS = 10


def dose(trials: pd.DataFrame) -> pd.DataFrame:
    """A row for each column sum and carry in."""
    rows = []
    for (column, incoming), cell in trials.groupby(["column_sum", "carry_in"]):
        sources = cell.drop_duplicates("source_problem")
        row = {"column_sum": column, "carry_in": CARRY_IN if incoming else NO_CARRY_IN, "n": len(sources)}
        row |= interp.intervals.mean(
            "coordinate", sources.coordinate, prefix="coordinate_", groups=sources.source_group
        )
        row |= interp.intervals.rate("carries", cell.carries, prefix="carries_", pairs=pair_groups(cell))
        rows.append(row | {"matched": cell.matched.mean(), "solved": sources.solved.mean()})
    return pd.DataFrame(rows)


def response(trials: pd.DataFrame) -> pd.DataFrame:
    """A row for each tenth of the sources by their coordinate, and each kind of base."""
    rows = []
    for base_carries, some in trials.groupby("base_carries"):
        for _, cell in some.groupby((some.coordinate.rank() - 1) * _BINS // len(some)):
            base = "the base carries" if base_carries else "the base does not"
            row = {"base": base, "n": len(cell), "coordinate": cell.coordinate.mean()}
            row |= interp.intervals.rate("carries", cell.carries, pairs=pair_groups(cell))
            rows.append(row | {"matched": cell.matched.mean()})
    return pd.DataFrame(rows)


def by_layer(coordinates: Mapping[int, pd.Series], problems: Sequence[interp.Problem], place: str) -> pd.DataFrame:
    """The mean coordinate for each layer and column sum."""
    return pd.DataFrame(
        {"layer": layer, "column_sum": column, "n": len(cell)}
        | interp.intervals.mean("coordinate", cell, groups=[problems[i] for i in cell.index])
        for layer, values in coordinates.items()
        for column, cell in values.groupby(np.array([problem.column(place) for problem in problems]))
    )
