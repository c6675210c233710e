"""`Result`: tidy tables with their provenance, findings and charts."""

import base64
import html
import io
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
import xxhash
from matplotlib.figure import Figure

from interp.errors import InputError, StorageError, check_choice
from interp.results.charts import MAIN_TABLE, Chart, Curves
from interp.results.drawing import draw
from interp.results.tables import from_csv, tidy, to_csv
from interp.storage import PathLike, stamp, unstamp, write_files

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Result:
    """What a measurement or a study returns.

    Args:
        name: Names its files: letters, digits, `-` and `_`.
        table: The main table, with a row for each measurement.
        meta: Provenance: the model and its revision, dtype, device, BOS, template, seeds, settings and versions.
        tables: Further tables, such as the value for each pair.
        charts: Its figures, described by `interp.charts`.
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
        for name in (self.name, *self.tables, *(chart.name for chart in self.charts if chart.name)):
            if not re.fullmatch(r"[\w-]{1,80}", name):
                raise InputError(f"{name!r} cannot name a file. Use letters, digits, - and _.")
        if len({chart.name for chart in self.charts}) < len(self.charts):
            raise InputError("a result's charts each need a name of their own.")
        model = self.meta.get("model")
        object.__setattr__(self, "table", tidy(self.table, model))
        object.__setattr__(self, "tables", {name: tidy(table, model) for name, table in self.tables.items()})
        if isinstance(self.findings, str):
            object.__setattr__(self, "findings", [self.findings])

    @property
    def all_tables(self) -> dict[str, pd.DataFrame]:
        """The main table and the further ones, by the keys that charts and file names use."""
        return {MAIN_TABLE: self.table, **self.tables}

    def plot(self, name: str | None = None) -> Figure:
        """Draw a chart. A result that has none gets its table's last column by layer.

        Args:
            name: The chart's name. The default is the first chart.
        """
        charts = {chart.name: chart for chart in self.charts}
        if not charts and (self.table.empty or "layer" not in self.table):
            raise InputError(f"the result {self.name!r} has no chart.")
        charts = charts or {"": Curves(y=self.table.columns[-1], limits=None)}
        chart = charts[next(iter(charts)) if name is None else check_choice("chart", name, charts)]
        table = self.tables[check_choice("table", chart.table, self.tables)] if chart.table else self.table
        model = str(self.meta.get("model", "")) if chart.of_model else ""
        return draw(replace(chart, title="\n".join(filter(None, (chart.title, model)))), table)

    def file_name(self, part: str, suffix: str) -> str:
        """What `save` calls a table or a chart.

        Args:
            part: The table's key or the chart's name. The main table and an unnamed chart have an empty one.
            suffix: The kind of file, such as `csv`.
        """
        return ".".join(filter(None, (self.name, part, suffix)))

    def save(self, folder: PathLike) -> Path:
        """Write `<name>.csv`, the figures as PNG and PDF, and last `<name>.json`, whose path is returned.

        Args:
            folder: Where to write them. A result of the same name there is replaced.
        """
        files, tables = {}, {}
        for part, table in self.all_tables.items():
            data, dtypes = to_csv(table)
            files[self.file_name(part, "csv")] = data
            tables[part] = {"dtypes": dtypes, "checksum": _checksum(data)}
        for chart in self.charts:
            figure = self.plot(chart.name)
            files |= {self.file_name(chart.name, kind): image(figure, kind) for kind in ("png", "pdf")}
        own = {"name": self.name, "findings": list(self.findings), "reading": self.reading, "meta": dict(self.meta)}
        record = own | {"tables": tables, "charts": [chart.to_dict() for chart in self.charts]}
        files[f"{self.name}.json"] = stamp("result", FORMAT_VERSION, record).encode()
        path, earlier = Path(folder) / f"{self.name}.json", []
        with suppress(OSError, StorageError, KeyError, TypeError):
            before = unstamp(path.read_bytes(), "result", FORMAT_VERSION, path)
            earlier += [self.file_name(part, "csv") for part in before["tables"]]
            earlier += [self.file_name(chart["name"], kind) for chart in before["charts"] for kind in ("png", "pdf")]
        write_files(path.parent, files)
        for file in path.parent.glob(f"{self.name}.*"):  # parts of the replaced result would pass for this one's
            if file.name in earlier and file.name not in files:
                file.unlink()
        return path

    @classmethod
    def load(cls, path: PathLike) -> "Result":
        """Read what `save` wrote.

        Args:
            path: A result's `.json` or `.csv`, or a folder that holds just one result.
        """
        path = Path(path)
        if path.is_dir():
            found = sorted(path.glob("*.json"))
            if len(found) != 1:
                raise StorageError(f"{path} holds {len(found)} results. Name the .json file of one.")
            path = found[0]
        path = path.with_name(path.name.partition(".")[0] + ".json")
        try:
            record = unstamp(path.read_bytes(), "result", FORMAT_VERSION, path)
            charts = [Chart.from_dict(chart) for chart in record["charts"]]
            bare = cls(record["name"], pd.DataFrame(), {}, {}, charts, record["findings"], record["reading"])
            tables = {}
            for part, entry in record["tables"].items():
                file = path.with_name(bare.file_name(part, "csv"))
                if _checksum(data := file.read_bytes()) != entry["checksum"]:
                    raise StorageError(f"{file} has changed since it was saved, so its provenance no longer holds.")
                tables[part] = from_csv(data, entry["dtypes"])
            return replace(bare, table=tables.pop(MAIN_TABLE), tables=tables, meta=record["meta"])
        except OSError as error:
            raise StorageError(f"cannot read {error.filename}: {error.strerror}.") from error
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise StorageError(f"{path} is damaged: {error!r}.") from error

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(finding)}</p>" for finding in self.findings]
        if self.charts:
            parts.append(f'<img width="720" src="{data_url(image(self.plot(), "png"), "image/png")}">')
        return "".join([*parts, self.table.to_html(max_rows=12, float_format="{:.3f}".format)])


def image(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with mpl.rc_context({"pdf.fonttype": 42}):  # journals refuse the default Type 3 fonts
        figure.savefig(buffer, format=kind, dpi=150, metadata={"CreationDate": None} if kind == "pdf" else None)
    return buffer.getvalue()


def data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data.replace(b"\r\n", b"\n"))  # git may change the line endings
