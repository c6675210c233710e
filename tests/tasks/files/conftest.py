import pytest

import interp


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def read(saved):
    """Save a file, and read its problems, items or contexts as a list of text."""

    def read_as(kind, content, name="file.txt", **options):
        found = getattr(interp, f"read_{kind}")(saved(content, name), **options)
        return list(found.values() if kind == "contexts" else map(str, found))

    return read_as
