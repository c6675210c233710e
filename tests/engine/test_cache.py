import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import interp
from interp import InterpWarning, Problem, patching
from interp.core import code_hash
from interp.engine import cache as cache_module
from interp.engine.runner import Runner

PROBLEMS = [Problem(12, 34), Problem(56, 78)]


@pytest.fixture
def runs(monkeypatch):
    calls, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    return calls


def test_a_hit_does_not_run_the_model_and_cannot_be_spoilt(model, tmp_path, runs):
    expected = interp.capture(model, PROBLEMS).values
    assert not interp.Cache().folder.exists()
    interp.capture(model, PROBLEMS, cache=tmp_path).values.zero_()
    assert torch.equal(interp.capture(model, PROBLEMS, cache=tmp_path).values, expected)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"prompts": PROBLEMS[::-1]},
        {"at": "a"},
        {"site": "mlp_out"},
        {"layers": [2, 1]},
        {"pooling": "mean"},
        {"template": "{a}+{b}="},
        {"chat": True},
        {"bos": True},
    ],
)
def test_the_key_covers_each_argument(model, tmp_path, change):
    usual = {"prompts": PROBLEMS, "layers": [1, 2]}
    before = interp.capture(model, **usual, cache=tmp_path).values
    after = interp.capture(model, **usual | change, cache=tmp_path).values
    assert torch.equal(after, interp.capture(model, **usual | change).values) and not torch.equal(after, before)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks[0].mlp.W_in.data[3, 5].add_(1),
        lambda model: model.blocks[1].attn.rotary_sin.mul_(0.5),
        lambda model: setattr(model.cfg, "attn_scores_soft_cap", 1.0),
        lambda model: setattr(model.blocks[0].attn, "attn_scale", 1.0),
        lambda model: model.to(torch.bfloat16, print_details=False),
        lambda model: model.tokenizer.add_tokens(["Calculate"]) and model.tokenizer.add_tokens([]),
        lambda model: model.add_hook("hook_embed", lambda acts, hook: acts * 2),
        lambda model: setattr(model.blocks[0].mlp, "forward", lambda x: x),
    ],
    ids=["one weight", "buffer", "config", "module setting", "dtype", "tokenizer", "hook", "replaced module"],
)
def test_the_key_covers_the_model(checkpoint, tmp_path, change):
    model = interp.load_model(checkpoint("qwen3"), device="cpu")
    model.cfg.d_vocab += 1
    model.embed.W_E.data = torch.cat([model.W_E, model.W_E[:1]])
    before = interp.capture(model, PROBLEMS, cache=tmp_path).values
    change(model)
    after = interp.capture(model, PROBLEMS, cache=tmp_path).values
    assert torch.equal(after, interp.capture(model, PROBLEMS).values) and not torch.equal(after, before)


def test_the_key_covers_package_versions(model, tmp_path, runs, monkeypatch):
    interp.capture(model, PROBLEMS, cache=tmp_path)
    monkeypatch.setattr("interp.models.fingerprints.versions", lambda: {"torch": "0"})
    interp.capture(model, PROBLEMS, cache=tmp_path)
    assert len(runs) == 2


def test_the_key_covers_interps_code_and_how_tokens_are_decoded(checkpoint, tmp_path, runs, monkeypatch):
    model = interp.load_model(checkpoint("qwen3"), device="cpu")

    def is_computed():
        runs.clear()
        interp.capture(model, PROBLEMS, cache=tmp_path)
        return bool(runs)

    assert is_computed()
    model.tokenizer(["1", "1+2"], padding=True, truncation=True, max_length=2)  # the tokenizer remembers these
    assert not is_computed()
    model.tokenizer.backend_tokenizer.decoder = None
    assert is_computed() and not is_computed()
    monkeypatch.setattr(code_hash, "_hash_of_files", lambda: "edited")
    assert is_computed()


def test_edits_bypass_the_cache(model, tmp_path):
    interp.capture(model, PROBLEMS, cache=tmp_path)
    with patching.apply(model, patching.Ablate(layers=3, kind="zero")):
        assert not interp.capture(model, PROBLEMS, cache=tmp_path).layer(3).any()
    assert interp.capture(model, PROBLEMS, cache=tmp_path).layer(3).all()


@pytest.mark.parametrize("damage", [lambda data: data[:200], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_entry_is_recomputed_with_a_notice(model, tmp_path, damage):
    expected = interp.capture(model, PROBLEMS, cache=tmp_path).values.clone()
    (entry,) = interp.Cache(tmp_path).entries()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(InterpWarning, match="damaged"):
        assert torch.equal(interp.capture(model, PROBLEMS, cache=tmp_path).values, expected)


def test_the_cap_evicts_the_least_recently_used_and_clear_spares_other_files(model, tmp_path, runs):
    cache = interp.Cache(tmp_path, max_gb=1400e-9)  # two entries of 640 bytes
    (tmp_path / "mine.npy").write_text("kept")
    for text in "abac":
        for age, entry in enumerate(cache.entries()):
            os.utime(entry, (age, age))
        interp.capture(model, [text], cache=cache)
    interp.capture(model, ["a"], cache=cache)
    assert len(runs) == 3 and len(cache.entries()) == 2
    cache.clear()
    assert [path.name for path in tmp_path.glob("*.npy")] == ["mine.npy"]


def test_a_disk_that_fills_up_changes_no_result_and_leaves_no_half_entry(model, tmp_path, monkeypatch):
    put = cache_module.Draft.put

    def fill_up(draft, prompt, layers):
        if prompt:
            raise OSError(28, "No space left on device")
        put(draft, prompt, layers)

    held = interp.capture(model, PROBLEMS, at="a", cache=tmp_path).values
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(cache_module.Draft, "put", fill_up)
    with pytest.warns(InterpWarning, match="cache is not used.*No space left"):
        found = interp.capture_each(model, PROBLEMS, ["a", "b"], cache=tmp_path)
    assert torch.equal(found["a"].values, held) and set(tmp_path.iterdir()) == before
    assert torch.equal(found["b"].values, interp.capture(model, PROBLEMS, at="b").values)


@pytest.mark.parametrize("obstacle", ["a file in its place", "read-only", "unreadable"])
def test_a_cache_that_cannot_be_written_fails_no_study(model, tmp_path, monkeypatch, obstacle):
    folder = tmp_path / "shared"

    def forbid(method):  # permissions would not stop root
        allowed = getattr(Path, method)

        def refusing(path, *args, **kwargs):
            if path.is_relative_to(folder):
                raise PermissionError(13, "Permission denied")
            return allowed(path, *args, **kwargs)

        monkeypatch.setattr(Path, method, refusing)

    if obstacle == "a file in its place":
        folder.write_text("mine")
    else:
        folder.mkdir()
        forbid("open" if obstacle == "read-only" else "stat")
    with pytest.warns(InterpWarning, match="cache is not used"):
        found = interp.run_study("lens", model, interp.Settings(n=8, layers=[3], cache=folder))
    assert found.table.equals(interp.run_study("lens", model, interp.Settings(n=8, layers=[3])).table)


def test_two_processes_share_a_cache(tmp_path):
    script = f"""
import numpy as np, warnings
from interp import Cache
warnings.simplefilter("error")
cache = Cache({str(tmp_path)!r}, max_gb=2e-5)
for i in range(300):
    key = f"{{i % 7:032}}"
    if (values := cache.get(key)) is None:
        with cache.writing(key, 1) as draft:
            draft.put(0, np.full((2, 500), i % 7, np.float32))
        values = draft.values
    assert (values == i % 7).all()
"""
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
