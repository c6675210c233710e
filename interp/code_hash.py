"""A hash of the code that a result depends on. Docstrings, comments, layout and the report are no part of it."""

import ast
import functools
from collections.abc import Iterable
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parent

_AT_IMPORT = {path: path.read_bytes() for path in PACKAGE.rglob("*.py")}
"""If a file changes under a running process, there is no telling which of the two it runs. Both are then hashed."""

_ONLY_SHOWS = (
    *("report", "cli.py", "flags.py", "cluster.py", "progress.py", "notebook.py"),
    *("results/drawing.py", "results/panels.py", "results/diagram.py"),
)
"""The parts that decide how a result is asked for or shown, and nothing that is in it."""


def library_hash() -> str:
    """Of all that the studies are built on."""
    left_out = [PACKAGE / part for part in (*_ONLY_SHOWS, "studies")]
    files = [path for path in PACKAGE.rglob("*.py") if not any(map(path.is_relative_to, left_out))]
    return _hash([*files, PACKAGE / "studies/settings.py", PACKAGE / "studies/catalogue.py"])


def study_hash(files: Iterable[Path]) -> str:
    """Of the library, a study's own files, and the built-in studies that these import or may run."""
    own, waiting, verbatim = set(), sorted(files), b""
    if not all(path.is_relative_to(PACKAGE / "studies") for path in waiting):  # a user's may call on anything
        sources = b"".join(path.read_bytes() for path in waiting)
        verbatim = sources if b"__doc__" in sources or b"getdoc" in sources else b""
        waiting += (PACKAGE / "studies").rglob("*.py")
        if b"compare" in sources:
            waiting += [PACKAGE / "report" / name for name in ("comparison.py", "training.py", "headlines.py")]
    while waiting:
        if (path := waiting.pop()) not in own:
            own.add(path)
            waiting += _studies_used_by(path.read_bytes(), PACKAGE)
    return xxhash.xxh3_64_hexdigest(f"{library_hash()} {_hash(own)}".encode() + verbatim)


def _hash(files: Iterable[Path]) -> str:
    meanings: list[bytes] = []
    for path in sorted(files):
        now = path.read_bytes()
        meanings += dict.fromkeys(map(_meaning, (_AT_IMPORT.get(path, now), now)))
    return xxhash.xxh3_64_hexdigest(b"".join(meanings))


@functools.cache
def _meaning(source: bytes) -> bytes:
    """A digest of the syntax tree, less docstrings and the words of each `@claim`, which only the report reads."""
    if (tree := _parsed(source)) is None:
        return xxhash.xxh3_128_digest(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
        if isinstance(node, ast.FunctionDef) and b"interp.studies.common.claims" in source:
            node.decorator_list = [one for one in node.decorator_list if not ast.unparse(one).startswith("claim(")]
    return xxhash.xxh3_128_digest(ast.dump(tree).encode())


@functools.cache
def _studies_used_by(source: bytes, package: Path) -> list[Path]:
    modules = set()
    for node in ast.walk(_parsed(source) or ast.Pass()):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules |= {str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)}
    if b"run_study" in source:
        return list((package / "studies").rglob("*.py"))
    files = (package.parent / f"{name.replace('.', '/')}.py" for name in modules if name.startswith("interp.studies."))
    return [path for path in files if path.is_file()]


def _parsed(source: bytes) -> ast.Module | None:
    """None for a file that is not valid Python, as one beside a user's study need not be."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
