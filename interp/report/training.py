"""Checkpoints of one training run: the step that a label names, and each study's headline measure by step."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from interp.report.headlines import headline
from interp.results.figures.charts import MAIN_TABLE
from interp.results.result import Result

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
