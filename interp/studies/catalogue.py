"""The studies by name, users' own studies, and running one."""

import copy
import importlib
import inspect
import os
import re
import runpy
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import interp
from interp.core.arguments import check_takes, checked
from interp.core.errors import InputError, InterpWarning, as_list, check_choice, first_line
from interp.core.names import DEFAULT_TEMPLATE
from interp.core.notes import collected_warnings
from interp.core.progress import study_task
from interp.studies.settings import Settings
from interp.tasks.arithmetic.accounts import ACCOUNTS, Account
from interp.tasks.arithmetic.templates import templates_used

CATALOGUE = {
    "orderliness": ("number_line.orderliness", "How well numbers keep their order at each layer"),
    "number-line": ("number_line.picture", "A picture of the numbers at their most orderly layer"),
    "context": ("number_line.context", "What a context does to orderliness"),
    "next-token": ("number_line.next_token", "Whether late layers order tokens by what comes next"),
    "geometry": ("geometry.shapes", "Whether numbers lie on a line, on circles or on a helix"),
    "geometry-swap": ("geometry.swap", "Whether the model reads that line, or those circles, at a number's last token"),
    "accuracy": ("addition.accuracy", "How often the model adds correctly, by length and by carries"),
    "structure": ("addition.structure", "Where a+b, b+a and a+a can be told apart"),
    "sums": ("addition.sums", "Where the exact sum can be read"),
    "carry": ("addition.carry", "Where each carry can be read"),
    "digits": ("addition.digits", "Where each digit of the sum can be read"),
    "transfer": ("addition.transfer", "Whether a digit probe for addition reads other operations"),
    "lens": ("addition.lens", "Where the answer surfaces in the logit lens"),
    "stages": ("addition.stages", "The order in which those signals appear"),
    "patching": ("components.patching", "Which layers and positions decide the answer"),
    "carry-swap": ("swaps.carry", "Whether swapping one direction moves the carry"),
    "borrow-swap": ("swaps.borrow", "The same for the borrow, and whether the carry's direction moves it"),
    "digit-swap": ("swaps.digits", "Whether it uses operand and result digits"),
    "ablation": ("components.ablation", "What breaks when a feature or a component is removed"),
    "heads": ("components.heads", "The heads and MLPs that bring the carry, or its digits, to its slot"),
    "circuit": ("components.circuit", "The route of a carrying column's digits: its main head and its neurons"),
    "mechanism": ("mechanism.study", "What fits the carry's direction best: a bit, a lookahead or a graded sum"),
    "errors": ("errors.study", "Why answers go wrong, and whether the true carry mends them"),
}
"""Each built-in study's name, its module under `interp.studies`, and its title."""

STUDIES = {name: title for name, (_, title) in CATALOGUE.items()}

INTERVALS_VERSION = 2
"""Of the methods behind `low` and `high`. A result that records none has intervals that ignore shared prompts."""

HEADLINE = ("orderliness", "carry", "lens", "patching", "carry-swap")

StudyLike = str | os.PathLike[str] | Callable[..., Any]

_finished: ContextVar["Finished | None"] = ContextVar("finished", default=None)


@dataclass(frozen=True)
class Study:
    name: str
    function: Callable[..., Any]
    argument: str
    """What to give `interp run` for it."""
    file: Path | None = None
    """The file that defines a user's study, where that is known. It tells apart two studies of one name."""
    imports: Callable[[], AbstractContextManager[None]] = nullcontext
    """Opens a block in which the study can import the modules beside its file."""

    @property
    def is_built_in(self) -> bool:
        return self.argument in STUDIES


def expand(studies: Iterable[StudyLike] | StudyLike) -> list[StudyLike]:
    """No study means the headline set, and `all` means every one. Unknown names are refused."""
    listed: list[StudyLike] = []
    for study in (
        [studies] if isinstance(studies, str | os.PathLike) or callable(studies) else list(studies) or HEADLINE
    ):
        study = os.fspath(study) if isinstance(study, os.PathLike) else study
        if not callable(study) and not re.search(r"\.py(:\w+)?$", str(study)):
            check_choice("study", study, [*STUDIES, "all"])
        listed += STUDIES if study == "all" else [study]
    return list(dict.fromkeys(listed))


def find(study: StudyLike) -> Study:
    """A study by its name, from `file.py` (its `run`) or `file.py:function`, or from a function."""
    if callable(study):
        name = getattr(study, "__name__", "study").strip("<>")
        file = getattr(inspect.unwrap(study), "__globals__", {}).get("__file__")
        return _own(Study(name, study, f"FILE.py:{name}", file and Path(file).resolve()))
    study = str(study)
    if match := re.fullmatch(r"(.*\.py)(?::(\w+))?", study):
        path = Path(match[1]).expanduser()
        neighbours = _Neighbours(path.resolve().parent)
        try:
            with neighbours.importable():
                function = runpy.run_path(str(path)).get(match[2] or "run")
        except Exception as error:
            raise InputError(f"cannot load the study in {path}: {type(error).__name__}: {first_line(error)}") from error
        if not callable(function):
            raise InputError(f"{path} must define {match[2] or 'run'}(model, settings), which returns a Result.")
        name = match[2] or re.sub(r"[^\w-]", "-", path.stem)
        return _own(Study(name, function, study, path.resolve(), neighbours.importable))
    return Study(study, built_in(study), study)


@dataclass(frozen=True)
class _Neighbours:
    """The modules beside a study's file, which it can import as a script would.

    They are kept out of `sys.modules` except while the study loads or runs. So a later run reads them afresh, and a
    study in another folder is never handed this one's `utils.py`.
    """

    folder: Path
    modules: dict[str, ModuleType] = field(default_factory=dict)

    @contextmanager
    def importable(self) -> Iterator[None]:
        before, no_bytecode = set(sys.modules), sys.dont_write_bytecode
        sys.modules.update({name: module for name, module in self.modules.items() if name not in before})
        sys.path.insert(0, str(self.folder))
        sys.dont_write_bytecode = True  # Python's check of a .pyc misses an edit of the same length in the same second
        importlib.invalidate_caches()
        try:
            yield
        finally:
            new = set(sys.modules) - before
            own = {name for name in new if "." not in name and self._holds(sys.modules[name])}
            self.modules.update({name: sys.modules.pop(name) for name in new if name.partition(".")[0] in own})
            sys.path.remove(str(self.folder))
            sys.dont_write_bytecode = no_bytecode

    def _holds(self, module: ModuleType) -> bool:
        spec = getattr(module, "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin]) if spec else []
        return any(place and Path(place).parent == self.folder for place in places)


def built_in(name: str) -> "interp.Study":
    module, title = CATALOGUE[check_choice("study", name, CATALOGUE)]
    return replace(importlib.import_module(f"interp.studies.{module}").run, title=title)


def _own(study: Study) -> Study:
    function = study.function.function if isinstance(study.function, interp.Study) else study.function
    if inspect.isfunction(function):
        check_takes(f"the study {study.name!r}, as run(model, settings),", function, 2)
    if study.name.lower() in STUDIES:  # some file systems take Lens.json for lens.json
        raise InputError(f"your study would overwrite the built-in {study.name.lower()!r}. Give it another name.")
    with suppress(ValueError):  # some callables have no signature to look at
        try:
            inspect.signature(study.function).bind(None, None)
        except TypeError as error:
            raise InputError(f"the study {study.name!r} must take (model, settings).") from error
    return study


@dataclass(frozen=True)
class Finished:
    """A run's results so far, which hold only for this model in this state, with these settings."""

    model: Any
    is_unchanged: Callable[[], bool]
    """Whether the model has the weights, hooks and edits that it had."""
    settings: Settings
    results: dict[str, Any] = field(default_factory=dict)


@contextmanager
def reusing(finished: Finished) -> Iterator[None]:
    """Within one run, a study that builds on others is handed those that are done."""
    token = _finished.set(finished)
    try:
        yield
    finally:
        _finished.reset(token)


def _done_already(study: Study, model: Any, settings: Settings) -> Any:
    """A copy, which is the caller's to change."""
    done = _finished.get()
    if not (done and done.model is model and done.settings is settings):
        return None
    if study.name not in STUDIES or study.name not in done.results:  # two of the user's functions may share a name
        return None
    return copy.deepcopy(done.results[study.name]) if done.is_unchanged() else None


@checked
def run_study(study: StudyLike | Study, model: Any, settings: Settings | None = None) -> "interp.Result":
    """Run one study, and record in its result the settings and any warnings. Nothing is saved.

    Args:
        study: A name from `interp list`, a `FILE.py` or `FILE.py:function`, or a function of (model, settings).
        model: The model.
        settings: The default is `Settings()`.
    """
    settings = settings or Settings()
    found = study if isinstance(study, Study) else find(study)
    if (done := _done_already(found, model, settings)) is not None:
        return done
    from interp.results.tables import keys_in_columns  # not at the top, where `interp list` would wait for pandas
    from interp.studies import records

    tables = keys_in_columns() if found.is_built_in else nullcontext()
    with collected_warnings() as caught, study_task(found.name), templates_used() as used, tables, found.imports():
        result = found.function(model, settings)
    raised = {str(warning): warning for warning in caught}
    for warning in raised.values():
        warnings.warn(warning, stacklevel=2)
    if not isinstance(result, interp.Result):
        raise InputError(f"the study {found.name!r} must return an interp.Result, not {type(result).__name__}.")
    notes = [text for text, warning in raised.items() if isinstance(warning, InterpWarning)]
    # A template that the user chose is recorded in any case, since a study may read it in a way of its own.
    no_sums = {"template": None} if settings.template == DEFAULT_TEMPLATE and DEFAULT_TEMPLATE not in used else {}
    meta: dict[str, Any] = interp.provenance(model, **settings.format) | {"seeds": [settings.seed], **result.meta}
    if meta["template"] in (None, settings.template):
        meta["template"] = settings.template if settings.template in used else None
    meta |= {"settings": settings.record() | no_sums, "warnings": notes, "intervals": INTERVALS_VERSION}
    findings, layers = list(result.findings), list(settings.layers or ())
    if layers and len(layers) <= meta["n_layers"] and "layer" in result.table and len(result.table):
        findings.append(f"Only layers {', '.join(map(str, layers))} were run, and the findings are about those alone.")
    meta.pop(records.KEY, None)  # it would be that of another study, which this one builds on
    result = replace(result, name=found.name, meta=meta, findings=findings)
    if found.is_built_in or not isinstance(found.function, interp.Study):
        return result
    with found.imports():
        return replace(result, meta=meta | {records.KEY: records.record(found.function, result)})


@checked
def compare_accounts(model: Any, accounts: Iterable[Account], settings: Settings | None = None) -> "interp.Result":
    """Run the study `mechanism` with accounts of your own beside those in `ACCOUNTS`. Nothing is saved.

    Args:
        model: The model.
        accounts: Your own.
        settings: The default is `Settings()`.
    """
    from interp.studies.mechanism.scores import BEST_BIT

    own = as_list("accounts", accounts, Account)
    names = [account.name for account in (*ACCOUNTS, *own)] + [BEST_BIT]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"the name {repeated[0]!r} is taken. Give your account another.")
    with_own = partial(built_in("mechanism"), own_accounts=own)
    return replace(run_study(Study("accounts", with_own, "mechanism"), model, settings), name="mechanism")
