"""A study's headline measure: the few numbers that stand for its result when checkpoints are compared."""

from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from interp.results.charts import Bars, Curves, Dots
from interp.results.result import Result
from interp.studies.patching import arrival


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


def _from_first_chart(result: Result) -> Headline | None:
    """A curve over layers gives its best layer. Each bar or dot becomes a line."""
    chart = result.charts[0] if result.charts else Curves(y=result.table.columns[-1], limits=None, title=result.name)
    rows = result.all_tables[chart.table]
    for name, values in chart.where.items():
        rows = rows[rows[name].isin(values)]
    common: dict[str, Any] = {"panels": chart.panels, "title": chart.title, "labels": chart.labels, "limits": None}
    if rows.empty or not pd.api.types.is_numeric_dtype(rows[chart.x if isinstance(chart, Dots) else chart.y]):
        return None
    if isinstance(chart, Bars):
        return Headline(rows, Curves(y=chart.y, hue=[*chart.hue, chart.x], **common))
    if isinstance(chart, Dots):
        return Headline(rows, Curves(y=chart.x, hue=[chart.y], **common))
    if not isinstance(chart, Curves) or chart.x != "layer":
        return None
    lines = [*chart.panels, *chart.hue]
    if len(rows) == 1:
        return Headline(rows, chart)
    if "layer" not in rows:  # as in a result that has no chart
        return None
    best = result.tables.get("best")
    if best is not None and {chart.y, *lines, *chart.references} <= set(best):
        return Headline(best, replace(chart, where={}, title=f"{chart.title}, at a layer chosen on other examples"))
    ranked = rows.sort_values(chart.y, ascending=False, kind="stable")
    peaks = (ranked.drop_duplicates(lines) if lines else ranked.head(1)).sort_index()
    return Headline(peaks, replace(chart, title=f"{chart.title}, at each line's highest layer (which flatters it)"))


_OF_STUDY = {
    "orderliness": _orderliness,
    "lens": _lens,
    "patching": _patching,
    **dict.fromkeys(["carry-swap", "borrow-swap", "digit-swap"], _swap),
}
