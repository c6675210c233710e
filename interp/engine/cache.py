"""The disk cache: arrays that are written piece by piece and read back as memory maps.

An entry is one file, `<key>.<checksum>.npy`, put in place by one rename. So runs can share a cache,
a killed run leaves no half entry, and damage shows when the checksum no longer matches.
"""

import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import platformdirs
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from interp.core.arguments import checked
from interp.core.errors import InputError, warn
from interp.core.storage import PathLike, draft_in, writing_to

_ENTRY = "[0-9a-f]" * 32 + "." + "[0-9a-f]" * 16 + ".npy"
_DRAFT = "." + "[0-9a-f]" * 32 + ".part"


@checked
class Cache:
    """A folder of cached activations.

    Args:
        folder: The folder. The default is `INTERP_CACHE`, or else the user's cache folder.
        max_gb: Past this size, the least recently used entries are removed. The default is `INTERP_CACHE_GB`,
            or else 20.
    """

    def __init__(self, folder: PathLike | None = None, *, max_gb: float | None = None) -> None:
        self.folder = Path(folder or os.environ.get("INTERP_CACHE") or platformdirs.user_cache_dir("interp"))
        self.folder = self.folder.expanduser()
        cap = os.environ.get("INTERP_CACHE_GB", 20) if max_gb is None else max_gb
        try:
            self.max_gb = float(cap)
        except ValueError:
            self.max_gb = math.nan
        if not self.max_gb > 0:
            raise InputError(f"the cache's size cap must be a positive number of gigabytes, not {cap!r}.")

    def entries(self) -> dict[Path, int]:
        """Each entry's size in bytes, least recently used first."""
        stats = {}
        for path in self.folder.glob(_ENTRY):
            with suppress(FileNotFoundError):  # another run may just have removed it
                stats[path] = path.stat()
        return {path: stats[path].st_size for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns)}

    def clear(self) -> None:
        """Remove the entries, and nothing else that is in the folder."""
        with writing_to(self.folder):
            self._trim(0)

    def get(self, key: str) -> NDArray[np.float32] | None:
        """An entry's values, or None if the entry is missing or damaged.

        Args:
            key: A hash of all that decides the values.
        """
        with suppress(OSError):  # the folder cannot be read, or another run has just removed the entry
            for path in self.folder.glob(f"{key}.*.npy"):
                if _checksum(path) == path.name.split(".")[1]:
                    with suppress(OSError):  # a read-only cache still serves
                        os.utime(path)
                    return _mapped(path)
                warn(f"the cache entry {path.name} is damaged, so it is computed again.")
                path.unlink()
        return None

    @contextmanager
    def writing(self, key: str, n_prompts: int) -> Iterator["Draft"]:
        """Write an entry, which appears when the block ends.

        Args:
            key: A hash of all that decides the values.
            n_prompts: The number of prompts that the entry will hold.
        """
        with writing_to(self.folder), draft_in(self.folder) as path:
            with path.open("wb") as file:
                draft = Draft(file, n_prompts)
                yield draft
            entry = self.folder / f"{key}.{_checksum(path)}.npy"
            with FileLock(self.folder / ".lock"):  # so that no other run evicts it before it is mapped
                path.replace(entry)
                draft.values = _mapped(entry)
            self._trim(int(self.max_gb * 1e9))

    def _trim(self, room: int) -> None:
        with FileLock(self.folder / ".lock"):
            entries = self.entries()
            excess = sum(entries.values()) - room
            for path, size in entries.items():
                if excess > 0:
                    with suppress(FileNotFoundError, PermissionError):  # Windows keeps a mapped file
                        path.unlink()
                    excess -= size
            for path in self.folder.glob(_DRAFT):
                with suppress(OSError):
                    if time.time() - path.stat().st_mtime > 86400:  # left by a killed run
                        path.unlink()


class Draft:
    """An unfinished cache entry, shaped (layer, prompt, ...), which is written a prompt at a time.

    It uses plain writes, since writing through a memory map to a full disk would kill the process.
    """

    values: NDArray[np.float32]

    def __init__(self, file: BinaryIO, n_prompts: int) -> None:
        self._file, self._n_prompts, self._start = file, n_prompts, 0

    def put(self, prompt: int, layers: NDArray[np.float32]) -> None:
        if not self._start:
            shape = len(layers), self._n_prompts, *layers.shape[1:]
            np.lib.format.write_array_header_1_0(self._file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            self._start = self._file.tell()
        for layer, row in enumerate(layers):
            self._file.seek(self._start + (layer * self._n_prompts + prompt) * row.nbytes)
            self._file.write(row.tobytes())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _mapped(path: Path) -> NDArray[np.float32]:
    """Map an entry copy-on-write, so that changing the array never changes the file."""
    return np.load(path, mmap_mode="c", allow_pickle=False)
