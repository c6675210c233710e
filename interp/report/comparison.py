"""Several models in one figure."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list
from interp.report.training import across_training, step_of
from interp.results.figures.charts import MAIN_TABLE, Bars, Chart, Curves
from interp.results.result import Result


def can_compare(result: Result) -> bool:
    first = result.charts[0] if result.charts else None
    return isinstance(first, Curves | Bars) and {"model", "n_layers"} <= set(result.meta)


def _shared_chart(results: list[Result]) -> Chart:
    """The first of the results' own charts whose columns are in every table. A study may have changed between runs."""

    def fits_all(chart: Any) -> bool:
        drawn = {*chart.panels, *chart.hue, *getattr(chart, "references", ())}
        return all(drawn <= set(result.all_tables.get(chart.table, ())) for result in results)

    charts = [result.charts[0] for result in results]
    return next(filter(fits_all, charts), charts[0])


def _title(results: list[Result]) -> str:
    """A title can name a task or a list of items. Where these differ, each is given with its own models."""
    models = defaultdict(list)
    for result in results:
        models[result.charts[0].title].append(result.meta["model"])
    if len(models) == 1:
        return results[0].charts[0].title
    return "\n".join(f"{', '.join(names)}: {title}" for title, names in models.items())


@checked
def compare(results: Iterable[Result], *, published: bool = False) -> Result:
    """One study's first chart, for several models: by relative depth and, as the chart `layers`, by layer.

    If `run` labelled every result with a step of training, the first chart is the study's headline measure by step.

    Args:
        results: That study's result for each model.
        published: Also draw a paper's curve, marked as such, if the study has one for these settings. `orderliness` has
            that of Llama 3.1 for the numbers 0 to 200.
    """
    listed = as_list("results", results, Result)
    meta = {"compared_results": [dict(result.meta) for result in listed]}
    is_one_study = len({result.name for result in listed}) == 1
    if is_one_study and all(map(step_of, listed)) and (by_step := across_training(listed)):
        return replace(_with_layers(by_step, listed), meta=meta)
    if not is_one_study or not all(map(can_compare, listed)):
        raise InputError("only results of one study, whose first chart is of curves or bars, can be compared.")
    return replace(_side_by_side(listed, published), meta=meta)


def _with_layers(by_step: Result, results: list[Result]) -> Result:
    """Add each checkpoint's own curve, if the study has one by layer."""
    drawn = sorted(filter(can_compare, results), key=lambda result: step_of(result) or ())
    if not drawn or drawn[0].charts[0].x != "layer":
        return by_step
    layers = _side_by_side(drawn, published=False)
    chart = replace(layers.charts[-1], name="layers", table="layers")
    return replace(by_step, tables={"layers": layers.table}, charts=[*by_step.charts, chart])


def _side_by_side(listed: list[Result], published: bool) -> Result:
    chart: Any = _shared_chart(listed)
    tables = [result.all_tables[chart.table] for result in listed]
    if "layer" in tables[0]:
        tables = [t.assign(depth=t.layer / result.meta["n_layers"]) for t, result in zip(tables, listed, strict=True)]
    if published and (rows := listed[0].meta.get("published_rows")):
        tables.append(pd.DataFrame(rows))

    # A few lines for each model can share a panel. More than that each get their own.
    table = pd.concat(tables, ignore_index=True)
    crowded = len(table.drop_duplicates(["model", *chart.hue])) > 8
    layout = {"hue": ["model"], "panels": [*chart.panels, *chart.hue]} if crowded else {"hue": ["model", *chart.hue]}
    chart = replace(chart, name="", table=MAIN_TABLE, title=_title(listed), **layout)
    charts: list[Chart] = [chart]
    if isinstance(chart, Curves) and chart.x == "layer":
        labels = {**chart.labels, "depth": "relative depth (layer / number of layers)"}
        charts = [replace(chart, x="depth", labels=labels), replace(chart, name="layers")]
    return Result(f"{listed[0].name}-compared", table, charts=charts)
