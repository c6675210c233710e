"""A hash of interp's own source, so that nothing is reused after the code that computed it has changed."""

import uuid
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parents[1]

THIS_PROCESS = uuid.uuid4().hex
"""A stand-in for whatever cannot be hashed. No other process reuses work whose key includes this value."""


def _hash_of_files() -> str:
    digest = xxhash.xxh3_64()
    for path in sorted(PACKAGE.rglob("[!.]*.py")):  # an editor's lock files start with a dot
        digest.update(path.relative_to(PACKAGE).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


_AT_IMPORT = _hash_of_files()


def code_hash() -> str:
    """The hash of every Python file in the package.

    Modules are imported on first use, so a process whose files have changed since it started may run a mix of both
    versions. Such a process gets a hash of its own.
    """
    now = _hash_of_files()
    return now if now == _AT_IMPORT else f"{now}-{THIS_PROCESS}"
