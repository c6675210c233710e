"""`run`: studies on models, saved as they finish, resumed where they stopped, and gathered in a report."""

import gc
import json
import os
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

from interp.core.arguments import checked
from interp.core.code_hash import code_hash
from interp.core.errors import InputError, InterpError, ModelError, StorageError, first_line, warn
from interp.core.names import DEFAULT_MODEL
from interp.core.progress import task
from interp.core.storage import (
    EditedTable,
    ForeignFile,
    LaterFormat,
    PathLike,
    check_replaceable,
    check_writable,
    locked,
)
from interp.engine import options
from interp.engine.checks.site_checks import check_layers
from interp.loading.checkpoints import Checkpoint
from interp.loading.load import check_loading, load_model
from interp.models.fingerprints import (
    code_names,
    describe,
    fingerprint,
    identity,
    part_settings,
    tokenizer_hash,
    wiring,
)
from interp.models.model import Model
from interp.patching.resuming import resuming_in
from interp.report.page import check_room_for_report, write_report
from interp.report.saved import LOADING, Failure, folder_aside, keep_if_different
from interp.results.result import Result
from interp.runs import cluster
from interp.runs.labels import Models, RunModel, run_models
from interp.studies.catalogue import Finished, Study, StudyLike, expand, find, reusing, run_study
from interp.studies.settings import Settings, recorded_settings


@dataclass(frozen=True)
class Run:
    results: list[Result]
    failures: list[Failure]
    report: Path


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
        out: The folder. A built-in study's result there is reused if all that made it is unchanged. Your own studies
            always run again. An earlier result with other numbers is kept in the model's `set-aside` folder, and one
            for other settings or weights stops the run.
        overwrite: Compute everything afresh, and replace the results that `out` holds when the run starts.
        executor: A submitit executor, which gets one job for each model.
        on_done: Called with each result or failure as it comes.
        **loading: For `load_model`, such as `device` and `dtype`.
    """
    wanted, root = expand(studies), Path(out).expanduser()
    jobs = [Job(model, wanted, settings or Settings(), root, overwrite, loading) for model in run_models(models)]
    if loading.get("revision") and (revised := [job.name for job in jobs if job.given.revision]):
        raise InputError(f"{revised[0]} names its own revision, so no other can be given for all the models.")
    check_loading(**(loading if executor is None else {**loading, "device": "cpu", "n_devices": 1}))
    found = [find(study) for study in wanted]
    if len({study.name.lower() for study in found}) < len(found):
        raise InputError("two of these studies have the same name, so one would overwrite the other. Rename one.")
    check_writable(root)
    check_room_for_report(root)
    for job in jobs:
        job.check_folder(found)

    outcomes: list[Result | Failure] = []

    def done(outcome: Result | Failure) -> None:
        outcomes.append(outcome)
        on_done(outcome)

    if executor is None:
        for job in jobs:
            job(done, alone=len(jobs) == 1)
    else:
        returned = cluster.gather(executor, [job.until_time_limit for job in jobs])
        for job, own in zip(jobs, returned, strict=True):
            for outcome in [job.failed(LOADING, own)] if isinstance(own, Exception) else own:
                done(outcome)
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    return Run([outcome for outcome in outcomes if isinstance(outcome, Result)], failures, write_report(root))


def _state(model: Model) -> tuple[object, ...]:
    """All that a study could leave changed, its `identity` first."""
    edits = [id(edit) for edit in options.active_edits(model)]
    return identity(model), wiring(model), code_names(model), part_settings(model), edits, tokenizer_hash(model)


def _is_in(model: Model, state: tuple[object, ...]) -> bool:
    return _state(model) == state


class _OtherRun(InputError):
    """The folder holds a result of this name that another kind of run made."""


@dataclass(frozen=True)
class Job:
    """All the studies for one model."""

    given: RunModel
    studies: list[StudyLike]
    settings: Settings
    root: Path
    overwrite: bool
    loading: Mapping[str, Any]
    _to_overwrite: dict[str, bytes] = field(default_factory=dict)
    """By study, the records that the folder held when the run started. One that is saved later is another run's."""

    @property
    def name(self) -> str:
        return self.given.name

    @property
    def model(self) -> str | Model:
        return self.given.model

    @property
    def folder(self) -> Path:
        return self.root / self.given.folder

    def check_folder(self, studies: Iterable[Study]) -> None:
        """Refuse, before any model is loaded, a folder in which these studies cannot be saved."""
        with locked(self.root):
            for study in studies:
                if self.overwrite and (path := self._record(study)).exists():
                    self._to_overwrite[study.name] = path.read_bytes()
                self._saved(study)

    def until_time_limit(self) -> list[Result | Failure]:
        """What a cluster's job runs. At its time limit, the studies that have ended are still returned."""
        outcomes: list[Result | Failure] = []
        try:
            self(outcomes.append)
        except cluster.OutOfTime:
            if left := [find(study).name for study in self.studies[len(outcomes) :]]:
                message = (
                    f"the job ran out of time before it finished {', '.join(left)}. Run the command again, without "
                    "--overwrite, to go on. For more time, add --cluster-option timeout_min=MINUTES."
                )
                outcomes.append(self.failed(left[0], InterpError(message)))
        return outcomes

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
            studies = [find(study) for study in self.studies]
            with locked(self.root):
                for study in studies:
                    self._saved(study, signature)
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
            for study in studies:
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
                if not changed_by and not study.is_built_in and not _is_in(model, state):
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

    def _record(self, study: Study) -> Path:
        return self.folder / f"{study.name}.json"

    def _is_to_overwrite(self, study: Study) -> bool:
        path = self._record(study)
        return path.exists() and path.read_bytes() == self._to_overwrite.get(study.name)

    def _study_file(self, study: Study) -> str | None:
        """Relative to the results, so that a project can be moved as a whole."""
        return os.path.relpath(study.file, self.root.resolve()) if study.file else None

    def _saved(self, study: Study, signature: str | None = None) -> Result | None:
        """The study's saved result, if there is one that loads. One that this run must not replace is refused.

        The model's `signature` is compared too, once the model is loaded and that is known.
        """
        check_replaceable(path := self._record(study), "result")
        if not path.exists() or self._is_to_overwrite(study):
            return None
        try:
            saved = Result.load(path)
        except EditedTable as edited:
            self._check_same_run(study, edited.meta, signature)
            return None
        except LaterFormat:
            raise
        except StorageError:
            return None
        self._check_same_run(study, saved.meta, signature)
        return saved

    def _check_same_run(self, study: Study, meta: Mapping[str, Any], signature: str | None) -> None:
        dtype = describe(self.model)["dtype"] if isinstance(self.model, Model) else self.loading.get("dtype", "float32")
        ours = json.loads(json.dumps(self.settings.record())) | {"dtype": str(dtype).removeprefix("torch.")}
        theirs = {**recorded_settings(meta), "dtype": meta.get("dtype")}
        if differing := [name for name in ours if ours[name] != theirs.get(name)]:
            raise self._conflict(study, f"other settings ({', '.join(differing)})")
        if meta.get("study_file", file := self._study_file(study)) != file:
            raise self._conflict(study, f"another study of that name, from {meta['study_file'] or 'a notebook'}")
        if signature and meta.get("identity") != signature:
            upgraded = "" if meta.get("code_hash") == code_hash() else ", or by another version of interp"
            raise self._conflict(study, f"other weights, edits or hooks, or another tokenizer{upgraded}")

    def _result(self, study: Study, model: Model, signature: str) -> Result:
        made_by = {"identity": signature, "fingerprint": fingerprint(model), "code_hash": code_hash()}
        # There is no knowing what a user's study reads, so only a built-in one's result is ever reused.
        if study.is_built_in and not self.overwrite:
            with locked(self.root):
                saved = self._saved(study, signature)
            settings = json.dumps(self.settings.record())  # as text, in which the order of the contexts counts
            if (
                saved
                and made_by.items() <= saved.meta.items()
                and json.dumps(recorded_settings(saved.meta)) == settings
            ):
                return saved
            if saved:
                warn(f"{study.name} is run again, since interp, a library, the tokenizer or the device has changed.")
            elif self._record(study).exists():
                warn(f"{study.name} is run again, since a file of its saved result has changed or is missing.")
        start, unfinished = time.monotonic(), self.folder / f".{study.name}.partial"
        if self.overwrite:
            shutil.rmtree(unfinished, ignore_errors=True)
        with resuming_in(unfinished):
            result = self.given.labelled(run_study(study, model, self.settings))
        seconds = round(time.monotonic() - start, 1)
        this_run = {"study_file": self._study_file(study), "command": self._command(study), "seconds": seconds}
        result = replace(result, meta={**result.meta, **made_by, **this_run})
        self._save(study, result, signature)
        shutil.rmtree(unfinished, ignore_errors=True)
        return result

    def _save(self, study: Study, result: Result, signature: str) -> None:
        """Another run may have saved this study meanwhile, so the folder is checked again. Neither result is lost."""
        with locked(self.root):
            try:
                self._saved(study, signature)
                earlier = None if self._is_to_overwrite(study) else keep_if_different(self.folder, result)
                result.save(self.folder)
            except (_OtherRun, ForeignFile, LaterFormat) as error:
                place = result.save(folder_aside(self.folder, study.name)).parent
                raise StorageError(f"{error} This run's result is in {place}.") from error
        if earlier:
            warn(f"the earlier result of {study.name} is kept in {earlier}, since this run's tables differ from it.")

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

    def _conflict(self, study: Study, what: str) -> InputError:
        return _OtherRun(
            f"{self.folder} holds a {study.name} result made with {what}. Choose another --out, or add --overwrite."
        )
