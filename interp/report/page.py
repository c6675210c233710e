"""`write_report`: one self-contained HTML file from a folder of saved results."""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.report.claims import CLAIMS
from interp.report.comparison import can_compare, compare
from interp.report.saved import read_folder
from interp.results.charts import MAIN_TABLE
from interp.results.result import Result, data_url, image
from interp.results.tables import to_csv
from interp.storage import PathLike, checksum, keep_if_edited, write_files
from interp.studies.catalogue import HEADLINE, STUDIES

_LEAD = "carry-swap", "readable-versus-used"
_CHECKSUM = ".verdicts.checksum"
_LARGEST_DOWNLOAD = 500_000
"""Further tables above this many bytes are named, not embedded."""


@checked
def write_report(folder: PathLike) -> Path:
    """Write `report.html` and `verdicts.csv`, and for several models the figures that compare them.

    Args:
        folder: Where the results were saved. The report goes there too.
    """
    root = Path(folder).expanduser()
    saved, failures = read_folder(root)
    if not saved and not failures:
        raise InputError(f"{root} holds no results. Make some with `interp run --out {root}`.")
    order = {name: i for i, name in enumerate(STUDIES)}
    by_folder: dict[tuple[Path, str], dict[str, Result]] = defaultdict(dict)
    for place, result in sorted(saved, key=lambda found: (found[0], order.get(found[1].name, len(order)))):
        by_folder[place, str(result.meta.get("model", place.name))][result.name] = result
    models = [_model(place, name, results) for (place, name), results in by_folder.items()]

    judged = [(claim, [claim.verdict(results) for results in by_folder.values()]) for claim in CLAIMS]
    claims = [(topic, list(some)) for topic, some in groupby(judged, key=lambda row: row[0].topic)]
    verdicts = pd.DataFrame(
        [
            (model["name"], claim.study, claim.text, *by_model[i])
            for i, model in enumerate(models)
            for claim, by_model in judged
        ],
        columns=["model", "study", "claim", "verdict", "numbers"],
    ).replace({"numbers": {"": None}})  # an empty text would be written as an apostrophe
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("interp.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    table = to_csv(verdicts)[0]
    page = environment.get_template("page.html").render(
        models=models,
        claims=claims,
        failures=failures,
        differences=_differences(result for _, result in saved),
        comparisons=_comparisons(root, [result for results in by_folder.values() for result in results.values()]),
    )
    files = {"verdicts.csv": table, _CHECKSUM: checksum(table).encode(), "report.html": page.encode(errors="replace")}
    if any(place == root and result.name == "verdicts" for place, result in saved):
        warn(f"{root / 'verdicts.csv'} is the table of a result of yours, so the verdicts are in the report alone.")
        del files["verdicts.csv"], files[_CHECKSUM]
    else:
        written = (root / _CHECKSUM).read_text(errors="replace") if (root / _CHECKSUM).is_file() else None
        keep_if_edited(root / "verdicts.csv", written, checksum(table))
    write_files(root, files)
    return root / "report.html"


def _model(folder: Path, name: str, results: dict[str, Result]) -> dict[str, Any]:
    studies = [_study(folder, result) for result in results.values()]
    figures = {(study["name"], figure["name"]): figure for study in studies for figure in study["figures"]}
    first = [r for r in results.values() if r.name in HEADLINE] or list(results.values())
    meta = next(iter(results.values())).meta
    return {
        "name": name,
        "findings": list(dict.fromkeys(finding for result in first for finding in result.findings)),
        "warnings": list(
            dict.fromkeys(text for result in results.values() for text in result.meta.get("warnings", ()))
        ),
        "lead": figures.get(_LEAD),
        "facts": {
            key: meta[key] for key in ("revision", "class", "dtype", "device", "template", "chat", "bos") if key in meta
        },
        "studies": studies,
    }


def _study(folder: Path, result: Result) -> dict[str, Any]:
    figures = []
    for chart in result.charts:
        file = folder / result.file_name(chart.name, "png")
        png = file.read_bytes() if file.is_file() else image(result.plot(chart.name), "png")
        figures.append({"name": chart.name, "title": chart.title or result.name, "url": data_url(png, "image/png")})
    downloads = {}
    for part, table in result.all_tables.items():
        data, _ = to_csv(table)
        small = part == MAIN_TABLE or len(data) <= _LARGEST_DOWNLOAD
        downloads[result.file_name(part, "csv")] = data_url(data, "text/csv;charset=utf-8") if small else None
    return {
        "name": result.name,
        "summary": STUDIES.get(result.name, ""),
        "findings": result.findings,
        "reading": result.reading,
        "figures": figures,
        "downloads": downloads,
        "command": result.meta.get("command"),
        "provenance": json.dumps(dict(result.meta), ensure_ascii=False, default=str, skipkeys=True),
    }


def _differences(results: Iterable[Result]) -> list[str]:
    """The settings, and for one model the weights, on which the results disagree."""
    seen: dict[str, set[str]] = defaultdict(set)
    for result in results:
        for name, value in result.meta.get("settings", {}).items():
            seen[name].add(json.dumps(value, default=str))
        for name in {"dtype", "identity"} & set(result.meta):
            seen[f"{name.replace('identity', 'weights')} of {result.meta.get('model')}"].add(result.meta[name])
    return [name for name, values in seen.items() if len(values) > 1]


def _comparisons(root: Path, results: list[Result]) -> list[dict[str, Any]]:
    """Only results made with the same settings share a figure."""
    alike = defaultdict(list)
    for result in filter(can_compare, results):
        alike[result.name, json.dumps(result.meta.get("settings"), sort_keys=True, default=str)].append(result)
    found = {}
    for (name, _), group in sorted(alike.items(), key=lambda item: len(item[1])):
        if len({result.meta["model"] for result in group}) == len(group) > 1:
            compared = compare(group, published=group[0].meta.get("settings", {}).get("items") == "0..200")
            compared.save(root)
            study = _study(root, compared)
            found[name] = study | {"name": name, "summary": STUDIES.get(name, ""), "figures": study["figures"][:1]}
    return list(found.values())
