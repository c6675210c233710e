import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from jaxtyping import install_import_hook

# In every module that has tensor shapes, the annotations are checked while the tests run.
ROOT = Path(__file__).parent.parent
shaped = [path.relative_to(ROOT) for path in ROOT.glob("interp/**/*.py") if "jaxtyping" in path.read_text()]
install_import_hook([".".join(path.with_suffix("").parts) for path in shaped], "typechecker.check")

settings.register_profile(
    "quick", derandomize=True, database=None, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    if not request.node.get_closest_marker("real"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setitem(os.environ, "HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny random checkpoint, named for another family than its own."""
    import tiny

    @functools.cache
    def folder(family):
        misleading = "gemma-2-9b-run" if "llama" in family else "my-llama-run"
        return tiny.save(family, tmp_path_factory.mktemp("checkpoint") / misleading)

    return folder


@pytest.fixture(scope="session")
def load(checkpoint):
    """Shared between tests, so they must leave the model as they find it."""
    import interp

    return functools.cache(lambda family: interp.load_model(checkpoint(family), device="cpu"))


@pytest.fixture
def model(load):
    """Rotary, with 4 query heads and 2 key-value heads, a token for each digit, and no BOS."""
    return load("qwen3")


@pytest.fixture(scope="session", params=["digits", "threes"])
def planted(request):
    from planted import Planted

    return Planted(request.param)
