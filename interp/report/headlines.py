"""A study's headline measure: the few numbers that stand for its result when checkpoints are compared."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from interp.results.figures.charts import Bars, Chart, Curves, Dots
from interp.results.result import Result
from interp.studies.components.patching import arrival


class Headline(NamedTuple):
    rows: pd.DataFrame
    """One for each line and panel of the chart."""
    chart: Curves


def headline(result: Result) -> Headline | None:
    """None if nothing was measured, or if the study's first chart is a picture with no such numbers."""
    if result.table.empty:
        return None
    return _OF_STUDY.get(result.name, _from_first_chart)(result)


def _orderliness(result: Result) -> Headline:
    rows = result.tables["shapes"].query("metric == 'euclidean'")
    chart = Curves(
        y="orderliness",
        hue=["bos"],
        panels=["pooling"],
        references=["token_null"],
        title="Orderliness at its highest layer, by pooling",
        labels={"token_null": "random vectors that know the tokens (one layer)"},
    )
    return Headline(rows.assign(token_null=result.tables["null"].token_null.item()), chart)


def _lens(result: Result) -> Headline:
    labels = {"top1": "share in which it is the top token", "control": "another problem's answer"}
    title = f"The answer's first token in the lens, at layer {result.table.layer.iloc[-1]}"
    return Headline(result.table.tail(1), Curves(y="top1", references=["control"], title=title, labels=labels))


def _patching(result: Result) -> Headline:
    found = arrival(result.tables["pairs"], result.meta["slot"])
    title = "The first layer at which the answer's first digit is decided at its slot"
    chart = Curves(y="layer", title=title, limits=(0, result.meta["n_layers"]))
    return Headline(pd.DataFrame({"layer": [float("nan") if found is None else found[0]]}), chart)


def _swap(result: Result) -> Headline:
    best = result.table[result.table.best][["place", "direction"]]
    title = "The swap, at the layer and along the direction chosen on other pairs"
    labels = {"counterfactual": "share of answers moved", "matched": "random swap of the same size"}
    chart = Curves(y="counterfactual", hue=["feature"], references=["matched"], title=title, labels=labels)
    return Headline(best.merge(result.tables["sources"].query("sources == 'solved'")), chart)


def _ablation(result: Result) -> Headline:
    title = "Resampling each part, at the layer where it does most harm to other sums"
    labels = {"accuracy": "share of solved sums that stay right", "matched": "random change of the same size"}
    chart = Curves(y="accuracy", panels=["removed"], references=["matched"], title=title, labels=labels)
    return Headline(result.tables["worst"], chart)


def _from_first_chart(result: Result) -> Headline | None:
    """A curve over layers gives its best layer if the study chose one, or else up to four.

    Each bar or dot becomes a line.
    """
    chart = result.charts[0] if result.charts else _default_chart(result)
    rows = _drawn(chart, result.all_tables[chart.table])
    if rows.empty or not pd.api.types.is_numeric_dtype(rows[chart.x if isinstance(chart, Dots) else chart.y]):
        return None
    common: dict[str, Any] = {"panels": chart.panels, "title": chart.title, "labels": chart.labels, "limits": None}
    if isinstance(chart, Bars):
        return Headline(rows, Curves(y=chart.y, hue=[*chart.hue, chart.x], **common))
    if isinstance(chart, Dots):
        return Headline(rows, Curves(y=chart.x, hue=[chart.y], **common))
    if isinstance(chart, Curves) and len(rows) == 1:
        return Headline(rows, chart)
    if isinstance(chart, Curves) and chart.x == "layer" and "layer" in rows:
        return _at_best_layer(chart, rows, result.tables.get("best"))
    return None


def _at_best_layer(chart: Curves, rows: pd.DataFrame, best: pd.DataFrame | None) -> Headline:
    def first_of_each_line(table: pd.DataFrame) -> pd.DataFrame:
        return table.drop_duplicates(lines) if lines else table.head(1)

    lines = [*chart.panels, *chart.hue]
    if best is not None and {chart.y, *lines, *chart.references, *chart.where} <= set(best):
        best = _drawn(chart, best)
        if 0 < len(best) == len(first_of_each_line(best)):
            return Headline(best, replace(chart, title=f"{chart.title}, at a layer chosen on other examples"))
    # A line's maximum would be biased up, and the worst layer of a loss. So the layers are fixed in advance.
    layers = sorted(set(rows.layer.dropna()) - {0}) or [0]
    shown = layers[:: -math.ceil(len(layers) / 4)]
    panels = [*chart.panels, "layer"] if len(shown) > 1 else chart.panels
    title = f"{chart.title}, at " + ("evenly spaced layers" if len(shown) > 1 else f"layer {shown[0]}")
    return Headline(rows[rows.layer.isin(shown)], replace(chart, panels=panels, title=title))


def _default_chart(result: Result) -> Curves:
    """Of the last column that is not a count or the end of an interval."""
    measures = [name for name in result.table if not re.fullmatch(r"layer|n|n_.*|(.*_)?(low|high)", name)]
    return Curves(y=(measures or list(result.table))[-1], limits=None, title=result.name)


def _drawn(chart: Chart, rows: pd.DataFrame) -> pd.DataFrame:
    for name, values in chart.where.items():
        rows = rows[rows[name].isin(values)]
    return rows


_OF_STUDY = {
    "orderliness": _orderliness,
    "lens": _lens,
    "ablation": _ablation,
    "patching": _patching,
    **dict.fromkeys(["carry-swap", "borrow-swap", "digit-swap"], _swap),
}
