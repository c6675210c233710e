"""The layout of a results folder: `<model>/<study>.json` for a result, `<model>/<study>.failed` for a failure."""

import itertools
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from interp.core.errors import StorageError
from interp.core.storage import stamp, unstamp, write_files, writing_to
from interp.results.result import Result
from interp.results.tables import to_csv

LOADING = "loading"
"""Stands for the study in the failure of a model that did not load."""


def folder_name(model: str) -> str:
    """`org--name` for a hub name, and the last part of a path."""
    return safe_name(Path(model).resolve().name if Path(model).is_dir() else model)


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", name.replace("/", "--")).strip(".")[-200:] or "model"


def folder_aside(folder: Path, name: str) -> Path:
    """A new folder for a result that cannot stay in `folder`. The report does not read it."""
    with writing_to(aside := folder / "set-aside"):
        places = (aside / f"{name}-{n}" for n in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir()
    return place


def keep_if_different(folder: Path, new: Result) -> Path | None:
    """Copy aside the result that `new` is about to replace, unless its tables are the same. Return where it is."""
    if not (path := folder / f"{new.name}.json").exists():
        return None
    with suppress(StorageError):
        if _as_saved(Result.load(path)) == _as_saved(new):
            return None
    with writing_to(place := folder_aside(folder, new.name)):
        for file in filter(Path.is_file, folder.glob(f"{new.name}.*")):
            shutil.copy2(file, place)
    return place


def _as_saved(result: Result) -> dict[str, bytes]:
    return {part: to_csv(table)[0] for part, table in result.all_tables.items()}


@dataclass(frozen=True)
class Failure:
    model: str
    study: str
    message: str
    details: str = ""
    """The traceback, where the cause is not the user's input."""

    def save(self, folder: Path) -> None:
        write_files(folder, {f"{self.study}.failed": stamp("failure", 1, asdict(self)).encode()})


def read_folder(root: Path) -> tuple[list[tuple[Path, Result]], list[Failure]]:
    """The results in `root` and in its folders. One that cannot be read counts as a failure."""
    results, failures = [], []
    for path in sorted([*root.glob("*.json"), *root.glob("*/*.json"), *root.glob("*/*.failed")]):
        try:
            if path.suffix == ".failed":
                record = unstamp(path.read_bytes(), "failure", 1, path)
                failures.append(Failure(record["model"], record["study"], record["message"], record["details"]))
            elif path.with_suffix(".csv").exists() or b"interp.result" in path.read_bytes()[:100]:
                results.append((path.parent, Result.load(path)))
        except StorageError as error:
            failures.append(Failure(path.parent.name, path.stem, str(error)))
    return [(folder, result) for folder, result in results if "compared_results" not in result.meta], failures
