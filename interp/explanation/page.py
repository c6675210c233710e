"""An explanation as HTML: a page of its own, or a part of a notebook. It has no script, and loads nothing."""

from dataclasses import replace
from typing import Any

import jinja2
import pandas as pd
from matplotlib.colors import to_hex

from interp.explanation import summary
from interp.results.figures.drawing import draw
from interp.results.figures.looks import SIGNED
from interp.results.result import Result, data_url, image

_LAYERS_OF_LEAD_IN = 4
_PANEL_INCHES = 4.0, 1.75


class Explanation(Result):
    """A `Result` that is shown and saved as a page."""

    def _repr_html_(self) -> str:
        return self._render("explanation.html")

    def _pages(self) -> dict[str, bytes]:
        return {self.file_name("", "html"): self._render("page.html").encode(errors="replace")}

    def _render(self, template: str) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("interp.explanation", "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {"percent": summary.percent, "number": summary.number, "colour": _colour}
        tables = {name: _rows(table) for name, table in self.tables.items()}
        return environment.get_template(template).render(
            meta=self.meta,
            findings=self.findings,
            read=self._findings_after(summary.READ),
            tested=self._findings_after(summary.TESTED),
            tables=tables,
            confidence=self.tables["tokens"].probability.prod(),
            lens=_lens_rows(self.tables["lens"]),
            parts=_rows(summary.largest(self.table)),
            n_parts=len(self.table),
            by_name={row["name"]: row for row in _rows(self.table)},
            attention=_grouped(self.tables.get("attention"), "name"),
            plots=_grouped(self.tables.get("plots"), "name"),
            figures={chart.name: self._figure(chart) for chart in self.charts if chart.name in ("lens", "swaps")},
        )

    def _findings_after(self, label: str) -> list[str]:
        return [finding.removeprefix(label) for finding in self.findings if finding.startswith(label)]

    def _figure(self, chart: Any) -> str:
        figure = draw(replace(chart, title=""), self.tables[chart.table], _PANEL_INCHES)
        return data_url(image(figure, "png", dpi=220), "image/png")


def _rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows as dicts, with None for what is missing."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def _grouped(table: pd.DataFrame | None, column: str) -> dict[str, list[dict[str, Any]]]:
    return {} if table is None else {name: _rows(rows) for name, rows in table.groupby(column, sort=False)}


def _lens_rows(lens: pd.DataFrame) -> dict[str, dict[str, list[dict[str, Any]]]]:
    """The lens's rows by layer. The `late` ones start a little before any token comes to the top for good."""
    unsettled = lens.layer.where(lens["rank"] > 1, -1).groupby(lens.token).max()
    first = unsettled.min() + 1 - _LAYERS_OF_LEAD_IN
    return {"early": _grouped(lens[lens.layer < first], "layer"), "late": _grouped(lens[lens.layer >= first], "layer")}


def _colour(value: float, reach: float) -> str:
    return to_hex(SIGNED(0.5 + 0.5 * value / (reach or 1)))
