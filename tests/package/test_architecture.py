import ast
import functools
import graphlib
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from paths import ROOT

from interp.studies.catalogue import CATALOGUE, STUDIES

ORDER = [
    "core",
    "tasks",
    "models",
    "tokenization",
    "engine",
    "loading",
    "results",
    "measures",
    "patching",
    "studies",
    "explanation report",
    "runs",
    "cli __main__",
]
LEVEL = {part: level for level, parts in enumerate(ORDER) for part in parts.split()}
HOMES = {
    alias.name: node.module or alias.name
    for node in ast.parse((ROOT / "interp/__init__.pyi").read_text()).body
    for alias in node.names
}


@functools.cache
def imports():
    return list(find_imports())


def find_imports():
    """The part of the package, the file and the module, for each import outside the top `__init__.py`."""
    for path in set((ROOT / "interp").rglob("*.py")) - {ROOT / "interp/__init__.py"}:
        part = path.relative_to(ROOT / "interp").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module == "interp":
                yield from ((part, path.name, f"interp.{HOMES.get(one.name, one.name)}") for one in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((part, path.name, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "interp" and node.attr in HOMES:
                yield part, path.name, f"interp.{HOMES[node.attr]}"


def test_imports_go_one_way():
    inner = [(part, file, name) for part, file, name in imports() if name.startswith("interp.")]
    upwards = [(part, file, name) for part, file, name in inner if LEVEL[name.split(".")[1]] > LEVEL[part]]
    assert len(inner) > 200 and not upwards


def test_libraries_stay_in_their_place():
    assert {part for part, _, name in imports() if name.startswith(("transformer_lens", "transformers"))} <= {
        "models",
        "tokenization",
        "engine",
        "loading",
    }
    assert not [name for part, _, name in imports() if part == "tasks" and name.startswith("torch")]
    assert not [name for _, _, name in imports() if name.startswith("pickle")]


def test_the_engine_knows_no_arithmetic():
    from_tasks = {
        name.split(".")[2] for part, _, name in imports() if part == "engine" and name.startswith("interp.tasks")
    }
    assert from_tasks == {"prompts", "replies"}
    assert not [name for name in from_tasks if "interp.tasks" in (ROOT / f"interp/tasks/{name}.py").read_text()]


def test_no_module_imports_itself_through_others():
    graph = {}
    for path in (ROOT / "interp").rglob("[!_]*.py"):
        found = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        graph[module] = {
            name for node in found for one in node.names for name in (node.module, f"{node.module}.{one.name}")
        }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100  # it raises on a cycle


def test_the_catalogue_lists_every_study():
    folder = ROOT / "interp/studies"
    files = [path for path in folder.glob("*/*.py") if "\n@interp.study(" in path.read_text()]
    assert {f"{path.parent.name}.{path.stem}" for path in files} == {module for module, _ in CATALOGUE.values()}


def test_the_report_knows_no_study_by_name():
    for path in (ROOT / "interp/report").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        assert not {node.value for node in nodes if isinstance(node, ast.Constant)} & set(STUDIES), path
    from_studies = {name.split(".")[2] for part, _, name in imports() if part == "report" and ".studies." in name}
    assert from_studies <= {path.stem for path in (ROOT / "interp/studies").glob("*.py")}


def test_studies_use_public_names_only():
    for path in (ROOT / "interp/studies").glob("*/*.py"):
        sources = {node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)}
        assert not [name for name in sources if name.startswith("interp.") and not name.startswith("interp.studies")]


def test_everything_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = " ".join(project["dependencies"] + project["optional-dependencies"]["cluster"])
    present = {"interp", "IPython", *sys.stdlib_module_names}  # IPython is imported only inside a notebook
    distributions = packages_distributions()
    for module in {name.split(".")[0] for _, _, name in imports()} - present:
        assert distributions[module][0].lower().replace("_", "-") + ">" in declared


@pytest.mark.slow
def test_importing_changes_no_global_state():
    script = """
import logging, warnings, matplotlib, pandas, scipy.stats, sklearn.manifold, torch, transformer_lens.model_bridge
def state():
    return dict(matplotlib.rcParams), torch.is_grad_enabled(), list(warnings.filters), list(logging.root.handlers)
before = state()
from interp import *
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
