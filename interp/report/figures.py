"""The report's figures: each with what to look for in it, and a link to its table."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from interp.report.training import is_by_step
from interp.results.figures.charts import MAIN_TABLE, Chart, Curves, Diagram, Dots, Heatmap, Trail
from interp.results.figures.drawing import draw
from interp.results.result import Result, data_url, image
from interp.results.tables import to_csv

CAPTIONS = tomllib.loads(files("interp.report").joinpath("captions.toml").read_text(encoding="utf-8"))
for _study in ("borrow-swap", "digit-swap"):
    CAPTIONS[_study] = CAPTIONS["carry-swap"] | CAPTIONS.get(_study, {})

_LARGEST_DOWNLOAD = 500_000
"""A further table above this many bytes is linked in the results folder, and not embedded."""

_LEAD_LINES = {
    "readable: probe accuracy": "a probe predicts the carry",
    "used: swap along the mean difference": "a swap of the mean carry direction works",
    "random swap of the same size": "control: a random change as large",
}


@dataclass(frozen=True)
class Link:
    file: str
    url: str


@dataclass(frozen=True)
class Shown:
    title: str
    png: bytes
    look_for: str
    table: Link
    words: str = ""
    """Those that the picture itself holds, for the glossary."""

    @property
    def url(self) -> str:
        return data_url(self.png, "image/png")

    @property
    def width(self) -> int:
        """In CSS pixels, at which the labels are as large as the page's small print."""
        return round(0.7 * int.from_bytes(self.png[16:20]))  # where a PNG's header has its width

    @property
    def is_narrow(self) -> bool:
        return self.width < 500


def table_link(root: Path, folder: Path, result: Result, part: str) -> Link:
    file, (data, _) = result.file_name(part, "csv"), to_csv(result.all_tables[part])
    if part == MAIN_TABLE or len(data) <= _LARGEST_DOWNLOAD:
        return Link(file, data_url(data, "text/csv;charset=utf-8"))
    return Link(file, quote((folder / file).relative_to(root).as_posix()))


def figures_of(root: Path, folder: Path, result: Result) -> list[Shown]:
    shown = []
    for chart in result.charts:
        file = folder / result.file_name(chart.name, "png")
        png = file.read_bytes() if file.is_file() else image(result.plot(chart.name), "png")
        link = table_link(root, folder, result, chart.table)
        shown.append(Shown(chart.title or result.name, png, look_for(result, chart), link, _words_in(result, chart)))
    return shown


def look_for(result: Result, chart: Chart) -> str:
    """What follows `Look for`. A chart of the user's gets a line made from its axes."""
    if is_by_step(result):
        return "the steps at which each line rises, and when it parts from its control, if it has one."
    if "compared_results" in result.meta:
        return "where the models' curves part, beyond any bands around them."
    if "settings" in result.meta and (caption := CAPTIONS.get(result.name, {}).get(chart.name or "main")):
        return str(caption)

    def label(column: str) -> str:
        return f"\N{LEFT DOUBLE QUOTATION MARK}{chart.labels.get(column) or column}\N{RIGHT DOUBLE QUOTATION MARK}"

    if isinstance(chart, Heatmap | Diagram):
        return f"the darkest places, where {label(chart.value)} is furthest from zero."
    if isinstance(chart, Dots):
        return f"the rows that differ in {label(chart.x)} by more than their intervals."
    if isinstance(chart, Trail):
        return "whether the path runs in short steps, and whether the colours cluster."
    controls = ", and where it leaves the broken lines" if isinstance(chart, Curves) and chart.references else ""
    return f"how {label(chart.y)} changes with {label(chart.x)}{controls}."


def _words_in(result: Result, chart: Chart) -> str:
    table = result.all_tables[chart.table]
    named = [name for name in (*chart.panels, *getattr(chart, "hue", ())) if name in table]
    drawn = [chart.x, chart.y, *getattr(chart, "references", ()), *getattr(chart, "beside", ())]
    values = [str(value) for name in named for value in table[name].unique()]
    return " ".join([chart.title, *named, *values, *(chart.labels.get(column, column) for column in drawn)])


def lead_figure(swaps: Mapping[str, Result]) -> Shown | None:
    """Readable against used, cut down to three lines: a panel for each carry or, of several models, for each model."""
    tables = {model: rows for model, result in swaps.items() if len(rows := _lead_rows(result))}
    if not tables:
        return None
    if len(swaps) > 1:
        first = [(model, rows[rows.feature == rows.feature.iloc[0]]) for model, rows in tables.items()]
        table = pd.concat(rows.assign(panel=f"{model}: " + rows.feature) for model, rows in first)
    else:
        table = pd.concat(tables.values()).assign(panel=lambda rows: "The " + rows.feature)
    chart = Curves(
        y="rate",
        hue=["signal"],
        panels=["panel"],
        references=["operands"],
        labels={"rate": "share of problems", "operands": "control: a probe on the raw digits"},
    )
    height = 2.6 if table.panel.nunique() == 1 else 1.5
    png = image(draw(chart, table, panel_size=(4.4, height)), "png")
    return Shown(
        "Where a probe predicts the carry, and where a swap moves it",
        png,
        "where orange is high: there the model uses this direction. Blue shows a carry of the model's own only above "
        "the probe on raw digits. All is measured just before the digit that takes the carry. Orange can be low "
        "because the signal is still at other tokens, or because the digit is already decided. Intervals are 95%.",
        Link("readable-versus-used.csv", data_url(to_csv(table)[0], "text/csv;charset=utf-8")),
    )


def _lead_rows(result: Result) -> pd.DataFrame:
    curves = result.tables.get("readable-versus-used")
    if curves is None or not set(_LEAD_LINES) <= set(curves.signal):  # as an earlier release's result has no control
        return pd.DataFrame()
    lines = [curves[curves.signal == signal].assign(signal=name) for signal, name in _LEAD_LINES.items()]
    learned = result.table[result.table.best & (result.table.direction == "das")]  # the answer quotes these points
    lines.append(learned.assign(signal="a swap of a direction trained for it", rate=learned.counterfactual))
    return pd.concat(lines)[["model", "feature", "signal", "layer", "rate", "low", "high", "operands"]]
