"""The report's figures: each with its caption and a link to its table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import pandas as pd

from interp.report.training import is_by_step
from interp.results.figures.charts import MAIN_TABLE, Chart, Curves, Diagram, Dots, Heatmap, Trail
from interp.results.figures.drawing import draw
from interp.results.result import Result, data_url, image
from interp.results.tables import to_csv
from interp.studies.records import study_of

_LARGEST_DOWNLOAD = 500_000
"""A further table above this many bytes is linked in the results folder, and not embedded."""

Lead = tuple[pd.DataFrame, Chart, str]
"""A small table, its chart and its caption."""


@dataclass(frozen=True)
class Link:
    file: str
    url: str


@dataclass(frozen=True)
class Shown:
    title: str
    png: bytes
    caption: str
    table: Link
    words: str = ""
    """The words in the picture itself, in which the glossary looks for its terms."""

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


def figures_of(root: Path, folder: Path, result: Result, captions: Mapping[str, str]) -> list[Shown]:
    shown = []
    for chart in result.charts:
        file = folder / result.file_name(chart.name, "png")
        png = file.read_bytes() if file.is_file() else image(result.plot(chart.name), "png")
        caption = captions.get(chart.name or "main") or f"Look for {_what_to_look_for(result, chart)}"
        link = table_link(root, folder, result, chart.table)
        shown.append(Shown(chart.title or result.name, png, caption, link, _words_in(result, chart)))
    return shown


def _what_to_look_for(result: Result, chart: Chart) -> str:
    """For a chart that has no caption, a hint that is made from its kind and its axes."""
    if is_by_step(result):
        return "the steps at which each line rises, and when it parts from its control, if it has one."
    if "compared_results" in result.meta:
        return "where the models' curves part, beyond any bands around them."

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


def declared_leads(results: Mapping[str, Result]) -> dict[str, Lead]:
    """What one study offers for the top of the page, from its result for each model."""
    leads = {}
    for model, result in results.items():
        study = study_of(result)
        if "lead" in study.summaries and len(result.table) and (summary := study.summaries["lead"](result)):
            table, chart = summary
            leads[model] = (table, chart, study.captions.get("lead", ""))
    return leads


def lead_figure(name: str, leads: Mapping[str, Lead], name_models: bool) -> Shown:
    table, chart, caption = next(iter(leads.values()))
    if name_models:  # a model whose run declared another chart is left out
        table = pd.concat(_first_panel(rows, chart, model) for model, (rows, own, _) in leads.items() if own == chart)
        chart = replace(chart, panels=["panel"])
    height = 1.5 if chart.panels and len(table.drop_duplicates(chart.panels)) > 1 else 2.6
    png = image(draw(replace(chart, title=""), table, panel_size=(4.4, height)), "png")
    link = Link(f"{name}.lead.csv", data_url(to_csv(table)[0], "text/csv;charset=utf-8"))
    return Shown(chart.title, png, caption, link)


def _first_panel(rows: pd.DataFrame, chart: Chart, model: str) -> pd.DataFrame:
    first = rows[list(chart.panels)].head(1)
    return (rows.merge(first) if chart.panels else rows).assign(panel=": ".join([model, *map(str, first.iloc[0])]))
