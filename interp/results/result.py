"""`Result`: tidy tables with their provenance, findings and charts."""

import base64
import html
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.core import storage
from interp.core.arguments import checked
from interp.core.errors import InputError, StorageError, as_list, check_choice, check_count, first_line
from interp.core.storage import EditedTable, PathLike, checksum
from interp.results import exact
from interp.results.figures.charts import MAIN_TABLE, Chart, Curves
from interp.results.figures.drawing import FONT_SIZE, draw_into, draw_to_size
from interp.results.latex import Latex, interval_ends
from interp.results.tables import exact_columns, from_csv, rows_where, tidy, to_csv

FORMAT_VERSION = 4
"""The version that is written. `_read_record` reads the earlier ones."""


@checked
@dataclass(frozen=True, eq=False)
class Result:
    """What a measurement or a study returns.

    Args:
        name: The name of the result's files: letters, digits, `-` and `_`.
        table: The main table, with a row for each measurement.
        meta: Provenance: the model and its revision, dtype, device, BOS, template, seeds, settings and versions.
        tables: Further tables, such as the value for each pair.
        charts: The figures, described by `interp.charts`.
        findings: What was found, in plain sentences.
        reading: How to read the charts.
    """

    name: str
    table: pd.DataFrame = field(repr=False)
    meta: Mapping[str, Any] = field(default_factory=dict, repr=False)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict, repr=False)
    charts: Sequence[Chart] = field(default=(), repr=False)
    findings: Sequence[str] = ()
    reading: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.charts, Iterator):
            object.__setattr__(self, "charts", list(self.charts))
        self._check_names()
        model = self.meta.get("model")
        object.__setattr__(self, "table", tidy(self.table, model))
        object.__setattr__(self, "tables", {name: tidy(table, model) for name, table in self.tables.items()})
        if isinstance(self.findings, str):
            object.__setattr__(self, "findings", [self.findings])

    def _check_names(self) -> None:
        if len(self.charts):
            as_list("charts", self.charts, Chart)
        for name in (self.name, *self.tables, *(chart.name for chart in self.charts if chart.name)):
            if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,80}", name):
                raise InputError(f"{name!r} cannot name a file. Use letters, digits, - and _.")
        if len({chart.name for chart in self.charts}) < len(self.charts):
            raise InputError("a result's charts each need a name of their own.")
        model = self.meta.get("model")
        if not (model is None or pd.api.types.is_scalar(model) or isinstance(model, Path)):
            raise InputError(f"a result's meta['model'] is the model's name, not a {type(model).__name__}.")

    @property
    def all_tables(self) -> dict[str, pd.DataFrame]:
        """The main table and the further ones, by the keys that charts and file names use."""
        return {MAIN_TABLE: self.table, **self.tables}

    @checked
    def plot(
        self,
        name: str | None = None,
        *,
        ax: Axes | Iterable[Axes] | None = None,
        size: float | Sequence[float] | None = None,
        font_size: float | None = None,
        title: str | bool | None = True,
        labels: Mapping[str, str] | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> Figure:
        """Draw a chart, and return its figure. A result without charts plots its table's last column by layer.

        For one column of a paper, use `plot(size=3.25, font_size=8, title=None).savefig("figure.pdf")`. A PDF or SVG
        file is then exactly that wide, and a PDF has TrueType fonts, as journals ask.

        Args:
            name: The chart's name. The default is the first chart.
            ax: Your own axes to draw into, one for each panel. In a single one, the panels of curves or bars are
                merged, and only the main measure is drawn. The figure that holds them is returned.
            size: The figure's width in inches, or its width and height. The panels are arranged to fit.
            font_size: The size of the labels, in points. The default is 9, and the smallest text is 0.78 of it.
            title: Your own title, or None for none. The default is the chart's, above the model's name.
            labels: Your own text for some columns, on the axes and in the legend.
            where: For each of some columns, the value or the values of the rows to draw, such as one panel's.
        """
        charts = {chart.name: chart for chart in self.charts}
        if not charts and (self.table.empty or "layer" not in self.table):
            raise InputError(f"the result {self.name!r} has no chart.")
        charts = charts or {"": Curves(y=self.table.columns[-1], limits=None)}
        if name and not any(charts):
            raise InputError(f"the result {self.name!r} has one chart, with no name. Call plot() without {name!r}.")
        chart = charts[next(iter(charts)) if name is None else check_choice("chart", name, charts)]
        table = self._rows(chart.table, where)
        model = str(self.meta.get("model", "")) if chart.of_model else ""
        if not isinstance(title, str):
            title = "\n".join(filter(None, (chart.title, model))) if title else ""
        chart = replace(chart, title=title, labels={**chart.labels, **(labels or {})})
        if ax is not None and (size is not None or font_size is not None):
            raise InputError("your own axes keep their figure's size and fonts, so ax= takes no size or font_size.")
        axes = None if ax is None else as_list("ax", np.ravel(np.array(ax, dtype=object)), Axes)
        try:
            if axes is not None:
                return draw_into(axes, chart, table, model)
            return draw_to_size(chart, table, size, FONT_SIZE if font_size is None else font_size)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"this {type(chart).__name__} does not fit its table: {first_line(error)}") from error

    @checked
    def to_latex(
        self,
        table: str | None = None,
        *,
        columns: Iterable[str] | Mapping[str, str] | None = None,
        where: Mapping[str, Any] | None = None,
        intervals: bool = True,
        digits: int = 2,
        caption: str = "",
        label: str = "",
        wide: bool = False,
        escape_headers: bool = True,
        unicode: bool = False,
    ) -> str:
        """Return a table as LaTeX, which needs the package booktabs. An estimate is written as `0.91 [0.82, 0.97]`.

        All text prints as it is, in the headers and the caption too. A missing value is a dash.

        Args:
            table: The key of one of the further `tables`. The default is the main table.
            columns: The columns to show, in order, or a dict from each to its header. An estimate brings its interval
                with it. The default is all, less `model` if there is only one.
            where: For each of some columns, the value or the values of the rows to show.
            intervals: False leaves the intervals out, for a narrower table.
            digits: The number of decimal places.
            caption: If given, the tabular is put in a `table` environment with this caption.
            label: The label by which to refer to that table, such as `tab:carry`.
            wide: If True, that table spans both columns of the page.
            escape_headers: If False, the caption and the headers that you give in `columns` are LaTeX of your own.
            unicode: If True, characters such as Greek or Chinese are kept, for XeLaTeX or LuaLaTeX with a font that
                has them. By default they are written as escapes, since pdfLaTeX would stop at them.
        """
        charts = [chart for chart in self.charts if chart.table == (table or MAIN_TABLE)]
        ends = interval_ends(self._rows(table, None), [name for chart in charts for name in (chart.y, chart.x)])
        latex = Latex(check_count("digits", digits, 15, least=0), unicode, escape_headers)
        return latex.floated(latex.tabular(self._rows(table, where), ends, columns, intervals), caption, label, wide)

    def _rows(self, table: str | None, where: Mapping[str, Any] | None) -> pd.DataFrame:
        whole = self.tables[check_choice("table", table, self.tables)] if table else self.table
        if (rows := rows_where(whole, where or {})).empty and where:
            raise InputError(f"the table has no rows where {dict(where)}.")
        return rows

    def file_name(self, part: str, suffix: str) -> str:
        """The name of the file in which `save` writes a table or a chart.

        Args:
            part: The table's key or the chart's name. The main table and an unnamed chart have an empty one.
            suffix: The kind of file, such as `csv`.
        """
        return _file_name(self.name, part, suffix)

    @checked
    def save(self, folder: PathLike) -> Path:
        """Write `<name>.csv`, the figures as PNG and PDF, and last `<name>.json`, whose path is returned.

        Args:
            folder: Where to write the files. A result of the same name there is replaced, but a table or a figure that
                you have edited is first copied to `<name> (edited).csv` or the like. If any other file has one of
                these names, nothing is written.
        """
        self._check_names()  # the dicts and tables may have been changed in place
        files, tables = {}, {}
        for part, table in self.all_tables.items():
            table = tidy(table, None)
            data, dtypes = to_csv(table)
            files[self.file_name(part, "csv")] = data
            tables[part] = {"dtypes": dtypes, "checksum": checksum(data), "exact": exact_columns(table)}
        figures = self._pages()
        for chart in self.charts:
            figure = self.plot(chart.name)
            figures |= {self.file_name(chart.name, kind): image(figure, kind) for kind in ("png", "pdf")}
        own = {"name": self.name, "findings": list(self.findings), "reading": self.reading, "meta": dict(self.meta)}
        record = own | {"tables": tables, "charts": [chart.to_dict() for chart in self.charts]}
        record["figures"] = {name: checksum(data) for name, data in figures.items()}
        if not exact.is_json(record["meta"]):
            record["exact"] = exact.encoded(record["meta"])
        path = Path(folder).expanduser() / f"{self.name}.json"
        self._replace_files(path, files | figures, storage.stamp("result", FORMAT_VERSION, record).encode())
        return path

    def _pages(self) -> dict[str, bytes]:
        """Further files, by name, which are saved and replaced as the figures are."""
        return {}

    def _replace_files(self, path: Path, files: Mapping[str, bytes], record: bytes) -> None:
        """Write the record to `path` and the tables and figures beside it, in place of an earlier result's."""
        storage.check_replaceable(path, "result")
        with storage.writing_to(path.parent):
            earlier = self._earlier_files(path, files)
            for name in files.keys() - earlier.keys():
                if (file := path.with_name(name)).exists() and checksum(file.read_bytes()) != checksum(files[name]):
                    raise storage.ForeignFile.at(file)
            for name, as_saved in earlier.items():
                storage.keep_if_edited(path.with_name(name), as_saved, checksum(files.get(name, b"")))
            storage.write_files(path.parent, {**files, path.name: record})
            for name in earlier.keys() - files.keys():  # parts of the replaced result would pass for this one's
                path.with_name(name).unlink()

    def _earlier_files(self, path: Path, new_files: Iterable[str]) -> dict[str, str | None]:
        """The tables and figures of the result that is saved at `path`, each with its checksum if that is known."""
        if not path.exists():
            return {}
        try:
            before = _read_record(path)
            tables = {self.file_name(part, "csv"): entry["checksum"] for part, entry in before["tables"].items()}
            files = before["figures"] | tables
        except (StorageError, KeyError, TypeError, AttributeError):  # the record is damaged
            files = dict.fromkeys(new_files)
        return {file.name: files[file.name] for file in path.parent.glob(f"{self.name}.*") if file.name in files}

    @classmethod
    @checked
    def load(cls, path: PathLike) -> "Result":
        """Load a result that `save` wrote, in this release or an earlier one.

        Args:
            path: A result's `.json` or `.csv`, or a folder that holds just one result.
        """
        path = Path(path).expanduser()
        if path.is_dir():
            found = sorted(path.glob("*.json"))
            if len(found) != 1:
                raise StorageError(f"{path} holds {len(found)} results. Name the .json file of one.")
            path = found[0]
        path = path.with_name(path.name.partition(".")[0] + ".json")
        try:
            record = _read_record(path)
            charts = [Chart.from_dict(chart) for chart in record["charts"]]
            bare = cls(record["name"], pd.DataFrame(), {}, {}, charts, record["findings"], record["reading"])
            meta = exact.decoded(record["exact"]) if "exact" in record else record["meta"]
            tables = {}
            for part, entry in record["tables"].items():
                file = path.with_name(bare.file_name(part, "csv"))
                if checksum(data := file.read_bytes()) != entry["checksum"]:
                    edited = EditedTable(f"{file} has changed since it was saved, so its provenance no longer holds.")
                    edited.meta = meta
                    raise edited
                tables[part] = from_csv(data, entry["dtypes"], entry["exact"])
            return replace(bare, table=tables.pop(MAIN_TABLE), tables=tables, meta=meta)
        except OSError as error:
            raise StorageError(f"cannot read {error.filename}: {error.strerror}.") from error
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise StorageError(f"{path} is damaged: {error!r}.") from error

    def _repr_html_(self) -> str:
        """What a notebook shows: the findings, the first chart, the main table, and the names of the rest."""
        heading = ", on ".join(str(part) for part in (self.name, self.meta.get("model")) if part)
        parts = [f"<p><b>{html.escape(heading)}</b></p>", *(f"<p>{html.escape(text)}</p>" for text in self.findings)]
        if self.charts:
            parts.append(f'<img width="720" src="{data_url(image(self.plot(), "png"), "image/png")}">')
        parts.append(self.table.to_html(max_rows=12, float_format="{:.3f}".format, show_dimensions="truncate"))
        more = [f".tables[{name!r}]" for name in self.tables] + [f".plot({one.name!r})" for one in self.charts[1:]]
        if more:
            parts.append(f"<p>Also: <code>{html.escape(', '.join(more))}</code></p>")
        return "".join(parts)


def _read_record(path: Path) -> dict[str, Any]:
    """Read a result's `.json`, and bring an earlier format up to the current one.

    Version 2 added `exact` values, and version 3 the chart `Diagram` and the field `log_x`, which has a default.
    Version 4 added the chart `Grid`. A record of any version may lack the checksums of its figures.
    """
    record = storage.unstamp(path.read_bytes(), "result", FORMAT_VERSION, path)
    for entry in record["tables"].values():
        entry.setdefault("exact", {})
    figures = [_file_name(path.stem, chart["name"], kind) for chart in record["charts"] for kind in ("png", "pdf")]
    return {"figures": dict.fromkeys(figures)} | record


def _file_name(*parts: str) -> str:
    return ".".join(filter(None, parts))


def image(figure: Figure, kind: str, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=dpi, metadata={"CreationDate": None} if kind == "pdf" else None)
    return buffer.getvalue()


def data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
