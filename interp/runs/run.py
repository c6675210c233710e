"""`run`: studies on models, saved as they finish, resumed where they stopped, and gathered in a report."""

import gc
import json
import os
import shlex
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from interp.core import storage
from interp.core.arguments import checked
from interp.core.code_hash import code_hash
from interp.core.errors import InputError, InterpError, ModelError, StorageError, first_line, warn
from interp.core.names import DEFAULT_MODEL
from interp.core.progress import task
from interp.engine import options
from interp.engine.checks.sites import check_layers
from interp.loading.checkpoints import Checkpoint
from interp.loading.load import check_loading, load_model
from interp.models import fingerprints, wiring
from interp.models.model import Model
from interp.patching.partial_results import resuming_in
from interp.report.page import check_room_for_report, write_report
from interp.report.saved import LOADING, Failure, folder_aside, keep_if_different
from interp.report.training import training_step
from interp.results.result import Result
from interp.runs import cluster
from interp.runs.labels import Models, RunModel, run_models
from interp.studies.catalogue import ON_ITEMS, StudyLike, expand, takes_operation
from interp.studies.default_run import studies_for
from interp.studies.finding import NamedStudy, find
from interp.studies.prompt_choice import PromptChoice, choose_prompt
from interp.studies.running import run_study
from interp.studies.settings import Settings, recorded_settings, requested_settings
from interp.studies.sharing import SharedWork


@dataclass(frozen=True)
class Run:
    """What `run` returns: the results, the failures, and the path of the report."""

    results: list[Result]
    failures: list[Failure]
    report: Path


@checked
def run(
    studies: Iterable[StudyLike] | StudyLike = (),
    models: Models = (DEFAULT_MODEL,),
    settings: Settings | None = None,
    *,
    out: storage.PathLike = "results",
    overwrite: bool = False,
    executor: Any = None,
    on_done: Callable[[Result | Failure], None] = lambda _: None,
    **loading: Any,
) -> Run:
    """Run studies on models, save each result as it ends, and write the report. This is `interp run`.

    A study or a model that fails is recorded, and the others go on. If the settings have no template, each model gets
    the addition paper's, or the best of `best_template`'s if it does clearly better with that. The checkpoints of a
    training run all get the paper's.

    Args:
        studies: Names, `all`, files or functions, as for `run_study`. By default, one model gets those that answer
            the report's four questions for its kind of tokenizer. Several models get those of both kinds.
        models: Hub names, `name@revision`, folders, loaded models, or a paper's name for its checkpoints. Each is
            loaded when its turn comes. With a dict, the keys label the results. Where labels name a step of training,
            as `"step 100"`, `"checkpoint-100"` and `100` do, the report draws each study against the step.
        settings: The studies' settings. The default is `Settings()`.
        out: The results folder. A built-in study's result there is reused if all that made it is unchanged. Your own
            studies always run again. An earlier result with other numbers is kept in the model's `set-aside` folder,
            and one for other settings or weights stops the run.
        overwrite: Whether to compute everything afresh, and replace the results that `out` holds when the run starts.
        executor: A submitit executor, which gets one job for each model.
        on_done: A function to call with each result or failure as it comes.
        **loading: Arguments for `load_model`, such as `device` and `dtype`.
    """
    studies, settings = list(studies) if isinstance(studies, Iterator) else studies, settings or Settings()
    wanted, listed, root = expand(studies, settings.op), run_models(models), Path(out).expanduser()
    suits_the_model = not studies and len(listed) == 1 and settings.op == "+"
    jobs = [_Job(given, wanted, suits_the_model, settings, root, overwrite, loading) for given in listed]

    # Refuse whatever can be refused before a model is loaded.
    if loading.get("revision") and (revised := [job.given.name for job in jobs if job.given.revision]):
        raise InputError(f"{revised[0]} names its own revision, so no other can be given for all the models.")
    check_loading(**(loading if executor is None else {**loading, "device": "cpu", "n_devices": 1}))
    found = [find(study) for study in wanted]
    if len({study.name.lower() for study in found}) < len(found):
        raise InputError("two of these studies have the same name, so one would overwrite the other. Rename one.")
    storage.check_writable(root)
    check_room_for_report(root)
    for job in jobs:
        job.check_folder(found)

    results, failures = [], []
    for outcome in _run_here(jobs) if executor is None else _run_on_cluster(jobs, executor):
        if isinstance(outcome, Result):
            results.append(outcome)
        else:
            failures.append(outcome)
        on_done(outcome)
    return Run(results, failures, write_report(root))


def _run_here(jobs: list["_Job"]) -> Iterator[Result | Failure]:
    for job in jobs:
        yield from job.outcomes(alone=len(jobs) == 1)


def _run_on_cluster(jobs: list["_Job"], executor: Any) -> Iterator[Result | Failure]:
    for job, returned in zip(jobs, cluster.gather(executor, [job.until_time_limit for job in jobs]), strict=True):
        yield from [job.failed(LOADING, returned)] if isinstance(returned, Exception) else returned


class _OtherRun(InputError):
    """The folder holds a result of this name that was made with other settings or weights, or by another study."""


@dataclass(frozen=True)
class _Job:
    """All the studies for one model. A model's `signature` identifies its weights, hooks and edits."""

    given: RunModel
    studies: list[StudyLike]
    suits_the_model: bool
    """Whether to narrow the studies down, once the model is loaded, to those for its kind."""
    settings: Settings
    root: Path
    overwrite: bool
    loading: Mapping[str, Any]
    to_overwrite: dict[Path, bytes] = field(default_factory=dict)
    """The records that the folder held when the run started. A record that is saved later is another run's."""

    @property
    def folder(self) -> Path:
        return self.root / self.given.folder

    def check_folder(self, studies: Iterable[NamedStudy]) -> None:
        """Refuse a folder in which these studies cannot be saved, and note which of its results to overwrite."""
        with storage.locked(self.root):
            for study in studies:
                if self.overwrite and (path := self._record(study)).exists():
                    self.to_overwrite[path] = path.read_bytes()
                self._saved(study)

    def until_time_limit(self) -> list[Result | Failure]:
        """Run as a cluster's job. At the time limit, return the studies that have ended, and a failure for the rest."""
        outcomes: list[Result | Failure] = []
        try:
            for outcome in self.outcomes():
                outcomes.append(outcome)
        except cluster.OutOfTime:
            if left := [find(study).name for study in self.studies[len(outcomes) :]]:
                message = (
                    f"the job ran out of time before it finished {', '.join(left)}. Run the command again, without "
                    "--overwrite, to go on. For more time, add --cluster-option timeout_min=MINUTES."
                )
                outcomes.append(self.failed(left[0], InterpError(message)))
        return outcomes

    def outcomes(self, *, alone: bool = False) -> Iterator[Result | Failure]:
        """Load the model and run each study. If this job is `alone`, a model that does not load raises its error."""
        try:
            model = self._load()
            check_layers(model, "resid_post", self.settings.layers)
            state = _state(model)
            # What edits and hooks do cannot be compared between runs.
            signature = f"altered {time.time_ns()}" if options.is_altered(model) else str(state[0])
            if self.suits_the_model:
                self.studies[:] = studies_for(model, self.settings)
            studies = [find(study) for study in self.studies]
            with storage.locked(self.root):
                for study in studies:
                    self._saved(study, signature)
        except Exception as error:
            if alone:
                raise
            yield self.failed(LOADING, error)
            return
        (self.folder / f"{LOADING}.failed").unlink(missing_ok=True)

        shared: dict[tuple[str, bool], SharedWork] = {}
        changed_by = None
        choose = cache(lambda may_add_chat: choose_prompt(model, self.settings, may_add_chat=may_add_chat))
        with task(self.given.name, len(studies), is_even=False) as advance:
            for study in studies:
                outcome: Result | Failure
                try:
                    if changed_by and isinstance(self.given.model, Model):
                        raise ModelError(
                            f"the study {changed_by} changed the model's weights or hooks and did not put them "
                            "back. Run it last, or give the model by its name so that it can be loaded again."
                        )
                    if changed_by:
                        shared.clear()
                        model = work = None  # type: ignore[assignment]  # so that two copies are never held
                        model = self._load()
                        state, changed_by = _state(model), None
                    # Chat would change all the prompts of a user's study, and not only its sums.
                    choice = choose(study.is_built_in) if self._chooses_prompt(study) else PromptChoice(self.settings)
                    work = shared.setdefault(
                        (choice.settings.template, choice.settings.chat),
                        SharedWork(model, choice.settings, partial(_is_in, model, state)),
                    )
                    with work.in_use():
                        outcome = work.results[study.name] = self._result(study, model, signature, choice)
                    (self.folder / f"{study.name}.failed").unlink(missing_ok=True)
                except Exception as error:
                    outcome = self.failed(study.name, error)
                if not changed_by and not study.is_built_in and not _is_in(model, state):
                    changed_by = study.name
                yield outcome
                advance(1)

    def failed(self, study: str, error: Exception) -> Failure:
        """Record a failure in the folder. An error that is not the user's to fix comes with its traceback."""
        if isinstance(error, InterpError):
            failure = Failure(self.given.name, study, str(error))
        else:
            message = f"{type(error).__name__}: {first_line(error)}"
            failure = Failure(self.given.name, study, message, "".join(traceback.format_exception(error)))
        failure.save(self.folder)
        return failure

    def _load(self) -> Model:
        gc.collect()  # a model refers to itself, so the one before is not freed until now
        torch.cuda.empty_cache()
        if isinstance(self.given.model, Model):
            return self.given.model
        loading = {**self.loading, "revision": self.given.revision} if self.given.revision else self.loading
        if self.settings.layers:  # the config is enough to refuse these, before a long wait for the weights
            source = {key: value for key, value in loading.items() if key in ("revision", "trust_remote_code")}
            config = Checkpoint(self.given.source, **source).config.get_text_config()
            if (deepest := max(self.settings.layers)) > (last := getattr(config, "num_hidden_layers", deepest)):
                raise InputError(f"{self.given.name} has layers 0 to {last}, not {deepest}. The nearest is {last}.")
        return load_model(self.given.source, **loading)

    def _chooses_prompt(self, study: NamedStudy) -> bool:
        """A curve across training would mean nothing if the prompt changed along it."""
        if self.settings.has_template or (self.given.label and training_step(self.given.label)):
            return False
        return not study.is_built_in or (study.name not in ON_ITEMS and takes_operation(study.name, self.settings.op))

    def _result(self, study: NamedStudy, model: Model, signature: str, choice: PromptChoice) -> Result:
        """Reuse the study's saved result if possible. Otherwise run the study, resuming its parts, and save it."""
        made_by = {"identity": signature, "fingerprint": fingerprints.fingerprint(model), "code_hash": code_hash()}
        # There is no knowing what a user's study reads, so only a built-in one's result is ever reused.
        if study.is_built_in and not self.overwrite:
            with storage.locked(self.root):
                saved = self._saved(study, signature)
            if saved:
                # The settings are compared as text, in which the order of the contexts counts.
                same_settings = json.dumps(recorded_settings(saved.meta)) == json.dumps(choice.settings.record())
                if same_settings and made_by.items() <= saved.meta.items():
                    return saved
                warn(
                    f"{study.name} is run again, since interp, a library, the tokenizer, the prompt or the device has "
                    "changed."
                )
            elif self._record(study).exists():
                warn(f"{study.name} is run again, since a file of its saved result has changed or is missing.")
        start, unfinished = time.monotonic(), self.folder / f".{study.name}.partial"
        if self.overwrite:
            shutil.rmtree(unfinished, ignore_errors=True)
        with resuming_in(unfinished):
            result = self.given.labelled(run_study(study, model, choice.settings))
        seconds = round(time.monotonic() - start, 1)
        this_run = {"study_file": self._study_file(study), "command": self._command(study), "seconds": seconds}
        this_run |= choice.meta if result.meta["settings"]["template"] else {}  # a study with no problems has no prompt
        result = replace(result, meta={**result.meta, **made_by, **this_run})
        self._save(study, result, signature)
        shutil.rmtree(unfinished, ignore_errors=True)
        return result

    def _save(self, study: NamedStudy, result: Result, signature: str) -> None:
        """Save a result, checking the folder again. If another run has saved this study meanwhile, both are kept."""
        with storage.locked(self.root):
            try:
                self._saved(study, signature)
                earlier = None if self._is_to_overwrite(study) else keep_if_different(self.folder, result)
                result.save(self.folder)
            except (_OtherRun, storage.ForeignFile, storage.LaterFormat) as error:
                place = result.save(folder_aside(self.folder, study.name)).parent
                raise StorageError(f"{error} This run's result is in {place}.") from error
        if earlier:
            warn(f"the earlier result of {study.name} is kept in {earlier}, since this run's tables differ from it.")

    def _saved(self, study: NamedStudy, signature: str | None = None) -> Result | None:
        """The study's saved result, if one loads. A result that this run must not replace is refused."""
        storage.check_replaceable(path := self._record(study), "result")
        if not path.exists() or self._is_to_overwrite(study):
            return None
        try:
            saved = Result.load(path)
            meta = saved.meta
        except storage.EditedTable as edited:
            saved, meta = None, edited.meta
        except storage.LaterFormat:
            raise
        except StorageError:
            return None
        if difference := self._difference(study, meta, signature):
            cure = "Choose another --out, or add --overwrite."
            raise _OtherRun(f"{self.folder} holds a {study.name} result made with {difference}. {cure}")
        return saved

    def _difference(self, study: NamedStudy, meta: Mapping[str, Any], signature: str | None) -> str | None:
        """How the run that saved `meta` differs from this one. The signature is known only once the model is loaded."""
        model, dtype = self.given.model, self.loading.get("dtype", "float32")
        if isinstance(model, Model):
            dtype = fingerprints.describe(model)["dtype"]
        ours = json.loads(json.dumps(self.settings.record())) | {"dtype": str(dtype).removeprefix("torch.")}
        as_given = recorded_settings if self.settings.has_template else requested_settings
        theirs = {**as_given(meta), "dtype": meta.get("dtype")}
        if differing := [name for name in ours if ours[name] != theirs.get(name)]:
            return f"other settings ({', '.join(differing)})"
        if meta.get("study_file", file := self._study_file(study)) != file:
            return f"another study of that name, from {meta['study_file'] or 'a notebook'}"
        if signature and meta.get("identity") != signature:
            upgraded = "" if meta.get("code_hash") == code_hash() else ", or by another version of interp"
            return f"other weights, edits or hooks, or another tokenizer{upgraded}"
        return None

    def _record(self, study: NamedStudy) -> Path:
        return self.folder / f"{study.name}.json"

    def _is_to_overwrite(self, study: NamedStudy) -> bool:
        path = self._record(study)
        return path.exists() and path.read_bytes() == self.to_overwrite.get(path)

    def _study_file(self, study: NamedStudy) -> str | None:
        """The path of a user's study, relative to the results, so that a project can be moved as a whole."""
        return os.path.relpath(study.file, self.root.resolve()) if study.file else None

    def _command(self, study: NamedStudy) -> str:
        """The command line that would give this study's result again."""
        words = ["interp", "run", study.argument, *self.given.flags]
        for key, value in self.loading.items():
            flag = "--" + key.replace("_", "-")
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words.append(f"{flag}={str(value).removeprefix('torch.')}")
        return shlex.join([*words, *self.settings.flags()])


def _state(model: Model) -> tuple[object, ...]:
    """Everything about a model that a study could leave changed. The first entry is the model's `identity`."""
    parts = (
        fingerprints.identity,
        wiring.wiring,
        fingerprints.code_names,
        fingerprints.part_settings,
        fingerprints.arithmetic,
    )
    edits = [id(edit) for edit in options.active_edits(model)]
    return *(part(model) for part in parts), edits, fingerprints.tokenizer_hash(model)


def _is_in(model: Model, state: tuple[object, ...]) -> bool:
    return _state(model) == state
