"""Saving a long call's partial results, so that a study that is killed can go on from where it stopped.

A partial result is keyed by a hash of the call's arguments and the model's fingerprint. This is safe in a user's study
too, since whatever the study has read reaches the call as an argument. A call with an argument that cannot be hashed,
such as a function, is not saved. Equal calls in one study are numbered, so a study that changes something between them
never gets the first call's result for the second.
"""

import functools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from interp.core.errors import StorageError, warn
from interp.core.progress import restart_pace
from interp.engine import options
from interp.models.fingerprints import fingerprint
from interp.models.model import Model
from interp.results.tensors import load_tensors, save_tensors

SAVE_EVERY = 5.0
"""Seconds between saves. A call that ends within a fifth of this is quick to run again, and is not saved."""

_study: ContextVar[tuple[Path, Counter[bytes]] | None] = ContextVar("study", default=None)
"""The running study's folder, and how often it has made each call."""


@contextmanager
def resuming_in(folder: Path) -> Iterator[None]:
    """Save and restore the partial results of the calls inside the block, in `folder`."""
    token = _study.set((folder, Counter()))
    try:
        yield
    finally:
        _study.reset(token)


class PartialResult:
    """The saved state of one call. Outside `resuming_in` it holds nothing, and is never due."""

    def __init__(self, model: Model, *arguments: object) -> None:
        self._model, self._saved_at, self._has_file = model, time.monotonic(), False
        self._folder: Path | None = None
        if (study := _study.get()) is not None and not options.is_altered(model):
            with suppress(_CannotHash):
                call = _digest(arguments, {})
                self._folder, calls = study
                calls[call] += 1
                self._call = call, calls[call], options.current().fast

    def load(self) -> dict[str, Tensor] | None:
        if not (self._folder and self._folder.exists() and self._path.exists()):
            return None
        try:
            tensors = load_part(self._path)
        except StorageError as error:
            warn(f"{error} That part of the study is run again.")
            self._path.unlink(missing_ok=True)
            return None
        self._has_file = True
        restart_pace()
        return tensors

    def is_due(self, *, at_end: bool = False) -> bool:
        wait = SAVE_EVERY if not at_end else 0 if self._has_file else SAVE_EVERY / 5
        return self._folder is not None and time.monotonic() - self._saved_at >= wait

    def save(self, tensors: dict[str, Tensor]) -> None:
        with suppress(StorageError):  # this only spares time after a crash, so it must not cause one
            save_tensors(self._path, "partial", tensors, {"checksum": _digest(tensors, {}).hex()})
        self._saved_at, self._has_file = time.monotonic(), True

    @functools.cached_property
    def _path(self) -> Path:
        assert self._folder, "only a result that is due can be saved"
        key = repr((self._call, fingerprint(self._model)))
        return self._folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.safetensors"


def load_part(path: Path) -> dict[str, Tensor]:
    """Load the tensors that one call saved. A file whose checksum does not match is refused."""
    tensors, record = load_tensors(path, "partial")
    if record.get("checksum") != _digest(tensors, {}).hex():
        raise StorageError(f"{path} is damaged.")
    return tensors


class _CannotHash(Exception):
    pass


def _digest(value: Any, seen: dict[int, tuple[object, bytes]]) -> bytes:
    """Hash plain data, tensors and this package's dataclasses. `seen` spares hashing a shared part twice."""
    if value is None or isinstance(value, str | int | float | range | np.generic):
        return repr(value).encode() + b","
    if id(value) not in seen:
        if isinstance(value, Tensor):
            data = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            parts = [f"{value.shape} {value.dtype}".encode(), data]
        elif isinstance(value, list | tuple):
            parts = [_digest(item, seen) for item in value]
        elif isinstance(value, set | frozenset):
            parts = sorted(_digest(item, seen) for item in value)
        elif isinstance(value, Mapping):
            parts = sorted(_digest(key, seen) + _digest(item, seen) for key, item in value.items())
        elif is_dataclass(value) and type(value).__module__.startswith("interp."):
            parts = [_digest(vars(value), seen)]
        else:
            raise _CannotHash
        seen[id(value)] = value, xxhash.xxh3_128_digest(b"".join([type(value).__name__.encode(), *parts]))
    return seen[id(value)][1]
