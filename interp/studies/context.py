"""Orderliness after a context, against none (Liu et al., Figure 4)."""

from typing import Any

import pandas as pd

import interp
from interp.studies.common.claims import FAILS, HOLDS, NUMBER_LINE, UNSURE, Verdict, claim
from interp.studies.common.number_lists import LABELS, bos_choices, curve, states, with_bos, with_chance, with_own_bos

NONE, MEAN = "no context", "mean of the contexts, \N{PLUS-MINUS SIGN} 1 deviation"
READING = (
    "Each context is the same text before every item. "
    "The paper finds that contexts lower orderliness in the middle layers, and there only."
)


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Score the items alone, and then after each context. Average the contexts at each layer."""
    curves, summaries = [], []
    for bos in bos_choices(model, settings):
        bare = curve(states(model, settings, "[%d]", bos), bos=bos, context=NONE)
        framed = [
            curve(states(model, settings, pattern, bos), bos=bos, context=name)
            for name, pattern in settings.context_patterns.items()
        ]
        curves += [bare, *framed]
        summaries += [bare, mean_of(framed)]
    table, summary = with_chance(pd.concat(curves), settings), with_chance(pd.concat(summaries), settings)
    return interp.Result("context", table, {}, {"summary": summary}, charts(), findings(summary), READING)


def mean_of(curves: list[pd.DataFrame]) -> pd.DataFrame:
    scores = pd.concat([one.orderliness for one in curves], axis=1)
    mean, deviation = scores.mean(axis=1), scores.std(axis=1)
    return curves[0].assign(
        context=MEAN, orderliness=mean, deviation=deviation, low=mean - deviation, high=mean + deviation
    )


def findings(summary: pd.DataFrame) -> list[str]:
    sentences = []
    for bos, rows in summary.groupby("bos", sort=False):
        means = rows.groupby("context").orderliness.mean()
        sentences.append(
            f"Averaged over the layers, orderliness is {means[MEAN]:.2f} after a context and "
            f"{means[NONE]:.2f} with none ({with_bos(bos)})."
        )
    return sentences


def charts() -> list[interp.charts.Chart]:
    shared: dict[str, Any] = {
        "y": "orderliness",
        "hue": ["context"],
        "panels": ["bos"],
        "references": ["chance"],
        "title": "Orderliness in context (last token, Euclidean)",
        "labels": LABELS,
        "limits": None,
    }
    return [interp.charts.Curves(table="summary", **shared), interp.charts.Curves(name="each", **shared)]


@claim(
    NUMBER_LINE,
    "Context lowers orderliness in the middle layers.",
    rule="Over the paper's depths, 5/32 to 20/32, every context is below none. It fails if their mean is not.",
    of_shape=True,
)
def context_lowers_orderliness(result: interp.Result) -> Verdict:
    rows, depth = with_own_bos(result.table), result.meta["n_layers"]
    middle = rows[rows.layer.between(depth * 5 / 32, depth * 20 / 32)]
    if middle.empty:
        return Verdict(UNSURE, "no middle layer was measured")
    means = middle.groupby("context", sort=False).orderliness.mean()
    bare, framed = means.iloc[0], means.iloc[1:]
    numbers = f"{framed.mean():.2f} against {bare:.2f}; {(framed < bare).sum()} of {len(framed)} lower"
    if framed.max() < bare:
        return Verdict(HOLDS, numbers)
    return Verdict(FAILS if framed.mean() >= bare else UNSURE, numbers)
