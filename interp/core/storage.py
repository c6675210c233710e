"""Writing files so that no crash, full disk or clash of names loses what was there before."""

import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from interp.core.errors import StorageError, warn

PathLike = str | os.PathLike[str]


class LaterFormat(StorageError):
    """The file is sound, but a later release wrote it."""


class EditedTable(StorageError):
    """A saved result's table has changed since it was saved. The error carries the result's `meta`."""

    meta: Mapping[str, Any]


class ForeignFile(StorageError):
    """A file that interp did not write has the name of one that it is about to write."""

    @classmethod
    def at(cls, path: Path) -> "ForeignFile":
        return cls(f"{path} is in the way, and interp has no record of writing it. Move it, or save elsewhere.")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Make `folder`, and turn the system's refusals inside the block into a `StorageError`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"cannot write to {folder}: {cause}. Free space or choose another folder.") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make other runs wait, so that what is read from a results folder inside the block is still true at its end."""
    with writing_to(folder), FileLock(folder / ".interp.lock"):
        yield


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary path to write and then rename. A file that is still there at the end is removed."""
    draft = folder / f".{uuid.uuid4().hex}.part"
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write every file in full under a temporary name, and only then rename them all, in order."""
    with writing_to(folder), ExitStack() as stack:
        drafts = {name: stack.enter_context(draft_in(folder)) for name in files}
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(files[name])
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data.replace(b"\r\n", b"\n"))  # git may change the line endings


def check_replaceable(path: Path, kind: str) -> None:
    """Refuse to go on if `path` holds anything but a saved `kind`, or the first few bytes of one."""
    try:
        with path.open("rb") as file:
            start = file.read(2**20)
    except OSError:  # nothing is there, or writing will fail too and say why
        return
    is_stamped = re.search(rb'"format\\?": ?\\?"interp\.' + kind.encode(), start)  # safetensors escapes the quotes
    if not is_stamped and not stamp(kind, 1, {}).encode().startswith(start):
        raise ForeignFile.at(path)


def keep_if_edited(path: Path, *checksums: str | None) -> None:
    """Copy a file aside before it is replaced, unless it still has one of these checksums."""
    if not path.is_file():
        return
    with writing_to(path.parent):
        if checksum(data := path.read_bytes()) in checksums:
            return
        copies = (path.with_name(f"{path.stem} (edited{f' {n}' * (n > 1)}){path.suffix}") for n in itertools.count(1))
        copy = next(copy for copy in copies if not copy.exists() or copy.read_bytes() == data)
    write_files(path.parent, {copy.name: data})
    warn(f"{path} may have been edited since interp wrote it, so it is kept as {copy.name!r}.")


def check_writable(folder: Path) -> None:
    with writing_to(folder), draft_in(folder) as draft:
        draft.write_bytes(b"\0")


def stamp(kind: str, version: int, content: Mapping[str, Any]) -> str:
    """Serialise `content` as JSON, with the name and version of its format."""
    record = {"format": f"interp.{kind}", "format_version": version, **content}
    return json.dumps(record, indent=1, default=_plain, skipkeys=True)


def unstamp(text: str | bytes, kind: str, version: int, path: Path) -> dict[str, Any]:
    """Read what `stamp` wrote, refusing another format or a later version of this one."""
    try:
        record = json.loads(text)
        found, saved = record["format"], int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is damaged, or is not a saved {kind}.") from error
    if found != f"interp.{kind}":
        raise StorageError(f"{path} holds {found}, not a saved {kind}.")
    if saved > version:
        raise LaterFormat(f"{path} has format version {saved}; this interp reads up to {version}. Upgrade it.")
    return record


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
