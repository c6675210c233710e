"""`run`: studies on models, saved as they finish, resumed where they stopped, and gathered in a report."""

import gc
import json
import shlex
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from interp import cluster
from interp.arguments import also_called, checked
from interp.engine import options
from interp.engine.checkpoints import Checkpoint
from interp.engine.fingerprints import code_names, describe, identity, part_settings, wiring
from interp.engine.loading import check_loading, load_model
from interp.engine.model import Model
from interp.engine.site_checks import check_layers
from interp.errors import InputError, InterpError, ModelError, StorageError, first_line, warn
from interp.names import DEFAULT_MODEL
from interp.patching.resuming import resuming_in
from interp.progress import task
from interp.report.page import write_report
from interp.report.saved import LOADING, Failure
from interp.results.result import Result
from interp.run_models import Models, RunModel, run_models
from interp.storage import EditedTable, LaterFormat, PathLike, check_writable
from interp.studies.catalogue import STUDIES, Finished, Study, StudyLike, expand, find, reusing, run_study
from interp.studies.settings import Settings


@dataclass(frozen=True)
class Run:
    results: list[Result]
    failures: list[Failure]
    report: Path


@also_called("out", "folder")
@checked
def run(
    studies: Iterable[StudyLike] | StudyLike = (),
    models: Models = (DEFAULT_MODEL,),
    settings: Settings | None = None,
    *,
    out: PathLike = "results",
    overwrite: bool = False,
    executor: Any = None,
    on_done: Callable[[Result | Failure], None] = lambda _: None,
    **loading: Any,
) -> Run:
    """What `interp run` does: run studies on models, save each result as it ends, and write the report.

    A study or a model that fails is recorded, and the others go on.

    Args:
        studies: Names, `all`, files or functions, as for `run_study`. The default is the main ones.
        models: Hub names, `name@revision`, folders, loaded models, or a paper's name for its checkpoints. Each is
            loaded when its turn comes. With a dict, the keys label the results. Where labels name a step of training,
            as `"step 100"`, `"checkpoint-100"` and `100` do, the report draws each study against the step.
        settings: The default is `Settings()`.
        out: The folder. A result that it holds for the same model and settings is kept. One for other settings
            stops the run before it starts.
        overwrite: Compute everything afresh, whatever `out` holds.
        executor: A submitit executor, which gets one job for each model.
        on_done: Called with each result or failure as it comes.
        **loading: For `load_model`, such as `device` and `dtype`.
    """
    wanted, root = expand(studies), Path(out).expanduser()
    jobs = [Job(model, wanted, settings or Settings(), root, overwrite, loading) for model in run_models(models)]
    if loading.get("revision") and (revised := [job.name for job in jobs if job.given.revision]):
        raise InputError(f"{revised[0]} names its own revision, so no other can be given for all the models.")
    check_loading(**(loading if executor is None else {**loading, "device": "cpu", "n_devices": 1}))
    names = [find(study).name for study in wanted]
    if len(set(names)) < len(names):
        raise InputError("two of these studies have the same name, so one would overwrite the other. Rename one.")
    for job in jobs:
        job.check_saved(names)
    check_writable(root)

    outcomes: list[Result | Failure] = []

    def done(outcome: Result | Failure) -> None:
        outcomes.append(outcome)
        on_done(outcome)

    if executor is None:
        for job in jobs:
            job(done, alone=len(jobs) == 1)
    else:
        for job, found in zip(jobs, cluster.gather(executor, jobs), strict=True):
            for outcome in [job.failed(LOADING, found)] if isinstance(found, Exception) else found:
                done(outcome)
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    return Run([outcome for outcome in outcomes if isinstance(outcome, Result)], failures, write_report(root))


def _state(model: Model) -> tuple[object, ...]:
    """All that a study could leave changed, its `identity` first."""
    edits = [id(edit) for edit in options.active_edits(model)]
    marks = [getattr(model.tokenizer, name, None) for name in ("special_tokens_map", "padding_side")]
    return identity(model), wiring(model), code_names(model), part_settings(model), edits, repr(marks)


def _is_in(model: Model, state: tuple[object, ...]) -> bool:
    return _state(model) == state


@dataclass(frozen=True)
class Job:
    """All the studies for one model."""

    given: RunModel
    studies: list[StudyLike]
    settings: Settings
    root: Path
    overwrite: bool
    loading: Mapping[str, Any]
    _saved: dict[str, Result] = field(default_factory=dict)
    _saved_meta: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """Also of the results that no longer load, since the user has edited a table."""

    @property
    def name(self) -> str:
        return self.given.name

    @property
    def model(self) -> str | Model:
        return self.given.model

    @property
    def folder(self) -> Path:
        return self.root / self.given.folder

    def check_saved(self, studies: Iterable[str]) -> None:
        """Read what is saved, and refuse now if it was made with other settings."""
        dtype = describe(self.model)["dtype"] if isinstance(self.model, Model) else self.loading.get("dtype", "float32")
        ours = json.loads(json.dumps(self.settings.record())) | {"dtype": str(dtype).removeprefix("torch.")}
        for study in studies:
            if self.overwrite or not (path := self.folder / f"{study}.json").exists():
                continue
            try:
                self._saved[study] = Result.load(path)
                meta = self._saved_meta[study] = self._saved[study].meta
            except LaterFormat:
                raise
            except StorageError as error:
                warn(f"{error} The study is run again.")
                if not isinstance(error, EditedTable):
                    continue
                meta = self._saved_meta[study] = error.meta
            theirs = {**meta.get("settings", {}), "dtype": meta.get("dtype")}
            if differing := [name for name in ours if ours[name] != theirs.get(name)]:
                raise self._conflict(study, f"other settings ({', '.join(differing)})")

    def __call__(
        self, done: Callable[[Result | Failure], None] = lambda _: None, *, alone: bool = False
    ) -> list[Result | Failure]:
        """With `alone`, a model that does not load is an error, since nothing else is left to do."""
        gc.collect()  # a model refers to itself, so the one before is not freed until now
        torch.cuda.empty_cache()
        try:
            model = self.model if isinstance(self.model, Model) else self._load()
            check_layers(model, "resid_post", self.settings.layers)
            state = _state(model)
            # What edits and hooks do cannot be compared between runs.
            signature = f"altered {time.time_ns()}" if options.altered(model) else str(state[0])
            for name, meta in self._saved_meta.items():
                if meta.get("identity") != signature:
                    raise self._conflict(name, "other weights, edits or hooks, or another tokenizer")
        except Exception as error:
            if alone:
                raise
            done(failure := self.failed(LOADING, error))
            return [failure]
        (self.folder / f"{LOADING}.failed").unlink(missing_ok=True)

        outcomes: list[Result | Failure] = []
        finished: dict[str, Result] = {}
        changed_by = None
        with task(self.name, len(self.studies), is_even=False) as advance:
            for study in map(find, self.studies):
                try:
                    if changed_by:
                        if isinstance(self.model, Model):
                            raise ModelError(
                                f"the study {changed_by} changed the model's weights or hooks and did not put them "
                                "back. Run it last, or give the model by its name so that it can be loaded again."
                            )
                        model = None  # type: ignore[assignment]  # so that two copies are never held
                        gc.collect()
                        model = self._load()
                        state, changed_by = _state(model), None
                    with reusing(Finished(model, partial(_is_in, model, state), self.settings, finished)):
                        finished[study.name] = self._result(study, model, signature)
                    (self.folder / f"{study.name}.failed").unlink(missing_ok=True)
                    outcomes.append(finished[study.name])
                except Exception as error:
                    outcomes.append(self.failed(study.name, error))
                if not changed_by and study.name not in STUDIES and not _is_in(model, state):
                    changed_by = study.name
                done(outcomes[-1])
                advance(1)
        return outcomes

    def failed(self, study: str, error: Exception) -> Failure:
        if isinstance(error, InterpError):
            failure = Failure(self.name, study, str(error))
        else:
            message = f"{type(error).__name__}: {first_line(error)}"
            failure = Failure(self.name, study, message, "".join(traceback.format_exception(error)))
        failure.save(self.folder)
        return failure

    def _load(self) -> Model:
        loading = {**self.loading, "revision": self.given.revision} if self.given.revision else self.loading
        if self.settings.layers:  # the config is enough to refuse these, before a long wait for the weights
            source = {key: value for key, value in loading.items() if key in ("revision", "trust_remote_code")}
            config = Checkpoint(self.given.source, **source).config.get_text_config()
            if (deepest := max(self.settings.layers)) > (last := getattr(config, "num_hidden_layers", deepest)):
                raise InputError(f"{self.name} has layers 0 to {last}, not {deepest}. The nearest is {last}.")
        return load_model(self.given.source, **loading)

    def _result(self, study: Study, model: Model, signature: str) -> Result:
        if saved := self._saved.get(study.name):
            if study.code and saved.meta.get("code") == study.code:
                return saved
            warn(f"the code of {study.name} may have changed since its result was saved, so it is run again.")
        start, unfinished = time.monotonic(), self.folder / f".{study.name}.partial"
        if self.overwrite:
            shutil.rmtree(unfinished, ignore_errors=True)
        with resuming_in(unfinished):
            result = self.given.labelled(run_study(study, model, self.settings))
        command = self._command(study)
        seconds = round(time.monotonic() - start, 1)
        result = replace(
            result,
            meta={**result.meta, "identity": signature, "code": study.code, "command": command, "seconds": seconds},
        )
        result.save(self.folder)
        shutil.rmtree(unfinished, ignore_errors=True)
        return result

    def _command(self, study: Study) -> str:
        """The one that would give this result again."""
        words = ["interp", "run", study.argument, *self.given.flags]
        for key, value in self.loading.items():
            flag = "--" + key.replace("_", "-")
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words.append(f"{flag}={str(value).removeprefix('torch.')}")
        return shlex.join([*words, *self.settings.flags()])

    def _conflict(self, study: str, what: str) -> InputError:
        return InputError(
            f"{self.folder} holds a {study} result made with {what}. Choose another --out, or add --overwrite."
        )
