"""The report's figures: each with its caption, its files, and a version for phones."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from interp.report.training import is_by_step
from interp.results.figures.charts import MAIN_TABLE, Chart, Curves, Diagram, Dots, Grid, Heatmap, Trail
from interp.results.figures.drawing import draw, draw_for_phone
from interp.results.result import Result, data_url, image
from interp.results.tables import to_csv
from interp.studies.claims import Answer
from interp.studies.records import study_of

_MOST_MAPS_RESTACKED = 24
_LARGEST_DOWNLOAD = 500_000
"""A further table above this many bytes is not in the page, which says where it is."""
_MEDIA_TYPES = {"png": "image/png", "pdf": "application/pdf", "csv": "text/csv;charset=utf-8"}

Lead = tuple[pd.DataFrame, Chart, str]
"""A small table, its chart and its caption."""


@dataclass(frozen=True)
class Download:
    """A file inside the page, so that it travels with it."""

    name: str
    data: bytes

    @property
    def url(self) -> str:
        return data_url(self.data, _MEDIA_TYPES[self.name.rpartition(".")[2]])

    @property
    def width(self) -> int:
        """For a PNG, the width in CSS pixels at which its labels are as large as the page's small print."""
        return round(0.7 * int.from_bytes(self.data[16:20]))  # where a PNG's header has its width


@dataclass(frozen=True)
class LeftOut:
    """A table that is too large for the page. A link to it would break when the page is sent on alone."""

    path: str
    megabytes: float


@dataclass(frozen=True)
class Shown:
    title: str
    caption: str
    png: Download
    pdf: Download
    table: Download | LeftOut
    for_phone: Download | None = None
    """The figure with its panels stacked. Without one, a phone scrolls across a wide figure."""
    words: str = ""
    """The words in the picture itself, in which the glossary looks for its terms."""

    @property
    def is_narrow(self) -> bool:
        return self.png.width < 500


def table_file(root: Path, folder: Path, result: Result, part: str) -> Download | LeftOut:
    name, (data, _) = result.file_name(part, "csv"), to_csv(result.all_tables[part])
    if part == MAIN_TABLE or len(data) <= _LARGEST_DOWNLOAD:
        return Download(name, data)
    return LeftOut((folder / name).relative_to(root).as_posix(), len(data) / 1e6)


def figures_of(root: Path, folder: Path, result: Result, captions: Mapping[str, str], *, restack: bool) -> list[Shown]:
    def saved(chart: Chart, kind: str) -> Download:
        file = folder / result.file_name(chart.name, kind)
        return Download(file.name, file.read_bytes() if file.is_file() else image(result.plot(chart.name), kind))

    shown = []
    for chart in result.charts:
        caption = captions.get(chart.name or "main") or f"Look for {_what_to_look_for(result, chart)}"
        files = saved(chart, "png"), saved(chart, "pdf"), table_file(root, folder, result, chart.table)
        for_phone = None
        if restack and _can_restack(chart, result.all_tables[chart.table]):
            for_phone = Download(files[0].name, image(draw_for_phone(chart, result.all_tables[chart.table]), "png"))
        shown.append(Shown(chart.title or result.name, caption, *files, for_phone, _words_in(result, chart)))
    return shown


def _can_restack(chart: Chart, table: pd.DataFrame) -> bool:
    """False for a diagram, and for a sheet of so many maps that it is better zoomed than scrolled."""
    if isinstance(chart, Grid) and chart.panels and not chart.where:
        return len(table[list(chart.panels)].drop_duplicates()) <= _MOST_MAPS_RESTACKED
    return not isinstance(chart, Diagram)


def evidence_figure(name: str, question: str, answer: Answer) -> Shown | None:
    """The numbers of one answer in the opening, as dots."""
    table = pd.DataFrame(list(answer.rows))
    if table.empty or table.value.isna().all():
        return None
    drawn = table.dropna(subset="value").astype(dict.fromkeys(["value", "low", "high"], float))
    is_share = drawn.quoted.str.contains("%").all()
    drawn[["value", "low", "high"]] *= 100 if is_share else 1
    figure = draw_for_phone(Dots(x="value", y="measure", labels={"value": "per cent" if is_share else "score"}), drawn)
    figure.axes[0].update_datalim([(0, 0), (100 if is_share else 1, 0)])
    figure.axes[0].autoscale(axis="x")
    png, pdf = (Download(f"{name}.{kind}", image(figure, kind)) for kind in ("png", "pdf"))
    caption = "The answer's numbers, with any controls in grey. Bars are 95% intervals."
    return Shown(question, caption, png, pdf, Download(f"{name}.csv", to_csv(table)[0]))


def _what_to_look_for(result: Result, chart: Chart) -> str:
    """For a chart that has no caption, a hint that is made from its kind and its axes."""
    if is_by_step(result):
        return "the steps at which each line rises, and when it parts from its control, if it has one."
    if "compared_results" in result.meta:
        return "where the models' curves part, beyond any bands around them."

    def label(column: str) -> str:
        return f"\N{LEFT DOUBLE QUOTATION MARK}{chart.labels.get(column) or column}\N{RIGHT DOUBLE QUOTATION MARK}"

    if isinstance(chart, Heatmap | Grid | Diagram):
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
        alike = {model: lead for model, lead in leads.items() if replace(lead[1], title=chart.title) == chart}
        table = pd.concat(_first_panel(rows, chart, model) for model, (rows, _, _) in alike.items())
        is_shared = all(own.title == chart.title for _, own, _ in alike.values())  # it may end in a model's own (n)
        chart = replace(chart, panels=["panel"], title=chart.title if is_shared else chart.title.partition(" (")[0])
    height = 1.7 if chart.panels and len(table.drop_duplicates(chart.panels)) > 1 else 2.6
    figure = draw(chart, table, panel_size=(4.4, height))
    png, pdf = (Download(f"{name}.lead.{kind}", image(figure, kind)) for kind in ("png", "pdf"))
    return Shown(chart.title, caption, png, pdf, Download(f"{name}.lead.csv", to_csv(table)[0]))


def _first_panel(rows: pd.DataFrame, chart: Chart, model: str) -> pd.DataFrame:
    first = rows[list(chart.panels)].head(1)
    return (rows.merge(first) if chart.panels else rows).assign(panel=": ".join([model, *map(str, first.iloc[0])]))
