import functools
import gc
import os
import pickle
from contextlib import nullcontext
from pathlib import Path

import jaxtyping
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings
from unchecked import unchecked

ROOT = Path(__file__).parent.parent


def jaxtyped(*, typechecker, original=jaxtyping.jaxtyped):
    """Skip nested functions that have no shapes. Each would be wrapped anew whenever its parent runs, which is slow."""

    def decorate(function):
        is_skipped = "<locals>" in function.__qualname__ and "jaxtyping" not in str(function.__annotations__)
        return function if is_skipped else original(function, typechecker=typechecker)

    return decorate


# Annotations are checked at run time in every module that has tensor shapes. The checks slow a whole study by half,
# so `make test-slow` turns them off with JAXTYPING_DISABLE.
if not jaxtyping.config.jaxtyping_disable:
    jaxtyping.jaxtyped = jaxtyped
    shaped = [path.relative_to(ROOT) for path in ROOT.glob("interp/**/*.py") if "jaxtyping" in path.read_text()]
    jaxtyping.install_import_hook([".".join(path.with_suffix("").parts) for path in shaped], "typechecker.check")

settings.register_profile(
    "quick", derandomize=True, database=None, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

LONGEST_FILES = ["test_claims.py", "test_real_models.py", "test_docs.py", "test_experiments.py", "test_sites.py"]
LONGEST_FILES += ["test_verdicts.py", "test_studies.py"]
"""These start first, so that no worker begins a long file while the others finish."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "result_of" in item.fixturenames:  # all in one suite, so that no study is run in both
            item.add_marker("slow")
    rank = {name: i for i, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: rank.get(item.path.name, len(rank)))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that torch and transformers have imported


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    if not request.node.get_closest_marker("real"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setitem(os.environ, "HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def whole_studies_unchecked(request):
    """These folders run whole studies, whose parts have their shapes checked in the other folders' tests."""
    is_whole = request.path.relative_to(ROOT / "tests").parts[0] in ("studies", "report", "runs")
    with unchecked() if is_whole else nullcontext():
        yield


@pytest.fixture
def blank_figures(monkeypatch):
    """Figures are built but saved empty. Rendering takes most of the time of a small run that saves its results."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny random checkpoint. Its name suggests another family, to catch guesses from it."""
    import tiny

    @functools.cache
    def folder(family):
        misleading = "gemma-2-9b-run" if "llama" in family else "my-llama-run"
        return tiny.save(family, tmp_path_factory.mktemp("checkpoint") / misleading)

    return folder


@pytest.fixture(scope="session")
def load(checkpoint):
    """Load a family's tiny model. Tests share it, so they must leave it as they find it."""
    import interp

    return functools.cache(lambda family: interp.load_model(checkpoint(family), device="cpu"))


@pytest.fixture(scope="session")
def bridge(checkpoint):
    """Load a family's tiny model as a Bridge. Tests share it, so they must leave it as they find it."""
    import tiny

    return functools.cache(lambda family: tiny.as_bridge(checkpoint(family)))


@pytest.fixture(scope="session")
def pretrained():
    """Load a pretrained model, for a test marked `real`. Tests share it, so they must leave it as they find it."""
    import interp

    return functools.cache(interp.load_model)


@pytest.fixture
def model(load):
    """A tiny Qwen 3: rotary, with 4 query heads and 2 key-value heads, a token for each digit, and no BOS."""
    return load("qwen3")


@pytest.fixture(scope="session", params=["digits", "threes"])
def planted(request):
    from planted import Planted

    return Planted(request.param)


@pytest.fixture(scope="session")
def result_of(tmp_path_factory):
    """`result_of(study, name)` is the study's result on a model of `known_models`, computed once for all workers."""
    import known_models

    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent

    def shared(study, name):
        path = folder / f"{study} on {name}.pickle"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_bytes(pickle.dumps(known_models.run_study(study, name)))
            return pickle.loads(path.read_bytes())

    return shared
