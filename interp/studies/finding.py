"""Finding a study from what the user gives: its name, its file or its function."""

import importlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from interp.core.arguments import check_takes
from interp.core.code_hash import PACKAGE
from interp.core.errors import InputError, first_line
from interp.studies.catalogue import STUDIES, StudyLike, built_in
from interp.studies.study import Study


@dataclass(frozen=True)
class NamedStudy:
    """A study that has been found, with the name under which its result is saved."""

    name: str
    function: Callable[..., Any]
    argument: str
    """The argument of `interp run` that names this study."""
    file: Path | None = None
    """The file that defines a user's study, where that is known. It tells apart two studies of one name."""
    imports: Callable[[], AbstractContextManager[None]] = nullcontext
    """Opens a block in which the study can import the modules beside its file."""

    @property
    def is_built_in(self) -> bool:
        return self.argument in STUDIES


def find(study: StudyLike) -> NamedStudy:
    """A study by its name, from `file.py` (its `run`) or `file.py:function`, or from a function."""
    if callable(study):
        name = getattr(study, "__name__", "study").strip("<>")
        file = getattr(inspect.unwrap(study), "__globals__", {}).get("__file__")
        return _checked_own(NamedStudy(name, study, f"FILE.py:{name}", file and Path(file).resolve()))
    study = str(study)
    if match := re.fullmatch(r"(.*\.py)(?::(\w+))?", study):
        path = Path(match[1]).expanduser()
        neighbours = _Neighbours(path.resolve().parent)
        try:
            with neighbours.importable():
                function = runpy.run_path(str(path)).get(match[2] or "run")
        except Exception as error:
            raise InputError(f"cannot load the study in {path}: {users_error(error)}") from error
        if not callable(function):
            raise InputError(f"{path} must define {match[2] or 'run'}(model, settings), which returns a Result.")
        name = match[2] or re.sub(r"[^\w-]", "-", path.stem)
        return _checked_own(NamedStudy(name, function, study, path.resolve(), neighbours.importable))
    return NamedStudy(study, built_in(study), study)


def users_error(error: Exception) -> str:
    """An error in one line, with the place in the user's own code where it arose, if it did."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [one for one in frames if PACKAGE not in Path(one.filename).parents and not one.filename.startswith("<")]
    place = f" ({Path(own[0].filename).name}, line {own[0].lineno})" if own else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"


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


def _checked_own(study: NamedStudy) -> NamedStudy:
    function = study.function.function if isinstance(study.function, Study) else study.function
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
