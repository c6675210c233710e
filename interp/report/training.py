"""Checkpoints of one training run: the step that a label names, and each study's headline measure by step."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from interp.results.figures.charts import MAIN_TABLE, Bars, Chart, Curves, Dots
from interp.results.result import Result
from interp.studies.records import study_of

_STEP = re.compile(
    r"(?:(?<![a-z])(?:steps?|checkpoint|ckpt|iter(?:ation)?)[\s_=:-]*|(?<![^/])(?=[\d,]+k?$))"
    r"(\d{1,3}(?:,\d{3})+|\d+(?:\.\d+(?=k))?)(k?)"
    r"(?![\da-z]|[.,_ ]\d|.*/)"  # it is the whole of a number, in the last part of a path
    r"(?:[_-]tokens\d+[a-z])?",  # OLMo's revisions also count the tokens seen
    re.IGNORECASE,
)


class Step(NamedTuple):
    run: str
    """The rest of the label, which tells training runs apart."""
    step: int


def training_step(label: str) -> Step | None:
    """From `step 100`, `run-a/checkpoint-100`, `pythia-70m@step1k` or a bare number. The last such part counts."""
    matches = list(_STEP.finditer(label))
    if not matches:
        return None
    last = matches[-1]
    step = float(last[1].replace(",", "")) * (1000 if last[2] else 1)
    rest = (part.strip(" ,/@_-()") for part in (label[: last.start()], label[last.end() :]))
    return Step(" ".join(filter(None, rest)), round(step))


def step_of(result: Result) -> Step | None:
    """None unless the result is from a run whose label for the model named a step."""
    recorded = result.meta.get("training")
    return Step(**recorded) if "checkpoint" in result.meta and isinstance(recorded, dict) else None


def is_by_step(result: Result) -> bool:
    """Whether it is a comparison of checkpoints."""
    return "compared_results" in result.meta and all("training" in meta for meta in result.meta["compared_results"])


def across_training(results: Sequence[Result]) -> Result | None:
    """One study's headline measure against the step, if it has one at any of these checkpoints."""
    steps = {result: at for result in results if (at := step_of(result))}
    found = {result: headline(result) for result in sorted(steps, key=steps.__getitem__)}
    measured = {result: one for result, one in found.items() if one}
    if not measured:
        return None
    chart = replace(next(iter(measured.values())).chart, where={})
    rows = pd.concat(one.rows for one in measured.values())
    run, step = (f"training_{name}" if name in rows else name for name in Step._fields)  # the study's own names stay

    # A checkpoint that was not measured leaves a gap, which no line crosses.
    lines = rows[[*chart.panels, *chart.hue]]
    gap = lines.drop_duplicates() if lines.shape[1] else pd.DataFrame(index=[0])
    parts = [
        (one.rows if one else gap).assign(
            model=result.meta["model"], **{run: steps[result].run, step: steps[result].step}
        )
        for result, one in found.items()
    ]
    table = pd.concat(parts, ignore_index=True)
    table = table[["model", run, step, *table.columns.drop(["model", run, step])]]

    if table[run].nunique() > 1:
        chart = replace(chart, hue=[run], panels=[*chart.panels, *chart.hue])
    later = table[step][table[step] > 0].drop_duplicates()
    is_geometric = len(later) > 2 and later.median() < later.max() / 5
    labels = {**chart.labels, step: "training step"}
    chart = replace(chart, x=step, name="", table=MAIN_TABLE, labels=labels, log_x=bool(is_geometric))
    findings = []
    if absent := [str(result.meta["model"]) for result in found if result not in measured]:
        findings.append(f"Not measured at {', '.join(absent)}, whose own results say why. A gap is not a zero.")
    return Result(f"{results[0].name}-compared", table, charts=[chart], findings=findings)


class Headline(NamedTuple):
    """The few numbers that stand for a result when checkpoints are compared: a row for each line and panel."""

    rows: pd.DataFrame
    chart: Curves


def headline(result: Result) -> Headline | None:
    """None if nothing was measured, or if the study declares no headline and its first chart has no such numbers."""
    if result.table.empty:
        return None
    if declared := study_of(result).summaries.get("headline"):
        rows, chart = declared(result)
        return Headline(_drawn(chart, rows), chart)
    return _from_first_chart(result)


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
