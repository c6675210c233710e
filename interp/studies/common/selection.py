"""Selecting layers, and reporting the best without the bias that comes from choosing it on the same examples."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

import interp


def pair_groups(rows: pd.DataFrame) -> list[tuple[int, int]]:
    """The `pairs=` for an interval over some rows of a sweep's or a swap's table `pairs`."""
    return list(zip(rows.base_group, rows.source_group, strict=True))


def at_best_layer(rows: pd.DataFrame, score: pd.Series, example: Sequence[str]) -> tuple[pd.DataFrame, int, int]:
    """Keep each example's row at the layer that scores highest on other examples.

    Return those rows, the layer that is chosen most often, and the number of layers, for an interval's `among=`.
    Examples that agree in the first column of `example` count as one.
    """
    scores = rows.assign(score=score.astype(float)).pivot_table("score", index="layer", columns=list(example))
    examples = scores.columns.to_frame(index=False)
    best = interp.intervals.best_on_others(scores, groups=examples[example[0]])
    chosen = examples.assign(layer=scores.index[best])
    return rows.merge(chosen), int(chosen.layer.mode()[0]), len(scores)


def evenly_spaced(layers: list[int], about: int | None) -> list[int]:
    return layers[:: max(1, len(layers) // about)] if about else layers


def at_layers(acts: interp.Activations, layers: Sequence[int]) -> interp.Activations:
    return replace(acts, values=acts.values[[acts.layers.index(layer) for layer in layers]], layers=tuple(layers))
