"""The models that a run is given: where each is loaded from, and what its results are called."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from interp.core.errors import InputError, as_list, warn
from interp.core.names import MODEL_SETS
from interp.core.storage import PathLike
from interp.models.fingerprints import describe
from interp.models.model import Model, check_model
from interp.report.saved import folder_name, safe_name
from interp.report.training import training_step
from interp.results.result import Result

Models = Mapping[Any, PathLike | Model] | Iterable[PathLike | Model] | PathLike | Model


@dataclass(frozen=True)
class RunModel:
    """One model of a run: a hub name, a folder or the loaded model, with the user's label for it."""

    model: str | Model
    revision: str | None = None
    label: str | None = None

    @property
    def source(self) -> str:
        return self.model if isinstance(self.model, str) else describe(self.model)["model"]

    @property
    def name(self) -> str:
        return self.label or self.source

    @property
    def folder(self) -> str:
        return safe_name(self.label) if self.label else folder_name(self.source)

    @property
    def flags(self) -> list[str]:
        """The flags that name this model on the command line."""
        if not self.label:
            return ["--model", self.source]
        return ["--checkpoint", f"{self.label}={'@'.join(filter(None, (self.source, self.revision)))}"]

    def labelled(self, result: Result) -> Result:
        """The result with the label in place of the model's own name, which `meta["checkpoint"]` keeps."""
        if not self.label:
            return result
        meta = {**result.meta, "model": self.label, "checkpoint": self.source}
        if found := training_step(self.label):
            meta["training"] = found._asdict()
        renaming = {"model": {meta["checkpoint"]: self.label}}
        tables = {name: table.replace(renaming) for name, table in result.tables.items()}
        return replace(result, table=result.table.replace(renaming), tables=tables, meta=meta)


def run_models(models: Models) -> list[RunModel]:
    """The `models` argument of `run` as a list, in which no two models share a results folder."""
    if isinstance(models, Mapping):
        listed = [_run_model(models[key], _label(key)) for key in as_list("models", models)]
        labels: dict[object, str] = {}
        for one in listed:
            if (first := labels.setdefault((one.model, one.revision), one.name)) != one.name:
                raise InputError(
                    f"{first!r} and {one.name!r} are the same model, so they would get the same results. To keep a "
                    "model as it is at one step of training, save it or take a copy.deepcopy."
                )
    else:
        given = as_list("models", [models] if isinstance(models, str | os.PathLike | Model) else models)
        listed = list(dict.fromkeys(_run_model(model) for some in map(_models_named, given) for model in some))
    if len({one.folder.lower() for one in listed}) < len(listed):
        raise InputError(
            "two of these models have the same name, so their results would share a folder. "
            "Give each a label: {'label': model, ...} in Python, or --checkpoint LABEL=MODEL."
        )
    return listed


def checkpoints_named(arguments: Iterable[str]) -> dict[str, str]:
    """`--checkpoint`'s values, by label. Each is `LABEL=SOURCE`, a source alone, or a folder of checkpoints."""
    found: list[tuple[str, str]] = []
    for argument in arguments:
        path = Path(argument).expanduser()
        if path.is_dir():  # asked first, since a folder may be called `lr=3e-4`
            folders = [config.parent for config in path.glob("*/config.json")] or [path]
            own = [("/".join(folder.absolute().parts[-2:]), str(folder)) for folder in folders]
            found += sorted(own, key=lambda named: training_step(named[0]) or (named[0], 0))
        else:
            found.append(_label_and_source(argument))
    labels = [label for label, _ in dict.fromkeys(found)]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"two checkpoints are called {repeated[0]!r}. Give each its own label, as LABEL=SOURCE.")
    if len(labels) > 1 and not any(map(training_step, labels)):
        warn(f"no checkpoint's name gives its step, so none is drawn against it. Label them: 'step 100={found[0][1]}'.")
    return dict(found)


def _models_named(given: object) -> Iterable[object]:
    """A paper's name stands for its checkpoints, unless the user has a checkpoint in a folder of that name."""
    if isinstance(given, str) and given in MODEL_SETS and not Path(given, "config.json").exists():
        return MODEL_SETS[given]
    return [given]


def _label_and_source(argument: str) -> tuple[str, str]:
    """Split `LABEL=SOURCE`. A label and a folder can both hold a `=`, and a hub name cannot."""
    splits = [(argument[:i], argument[i + 1 :]) for i in range(1, len(argument) - 1) if argument[i] == "="]
    to_folders = [(label, source) for label, source in splits if Path(source).expanduser().is_dir()]
    return (to_folders or splits[-1:] or [(argument, argument)])[0]


def _label(key: object) -> str:
    if isinstance(key, Integral):
        return f"step {key}"
    if not isinstance(key, str) or not key.strip():
        raise InputError(f"a model's label is some text, or a step of training as a whole number, not {key!r}.")
    return key


def _run_model(model: object, label: str | None = None) -> RunModel:
    if not isinstance(model, str | os.PathLike):
        return RunModel(check_model(model), label=label)
    name = os.path.expanduser(model)  # noqa: PTH111
    if not Path(name).is_dir() and (revised := re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)@(.+)", name)):
        return RunModel(revised[1], revised[2], label or name)
    return RunModel(name, label=label)
