"""Resuming inside a study, and trial runs."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from paths import DATA
from planted import EVEN_PROBLEMS, TEMPLATE, Planted
from unchecked import unchecked

import interp
from interp import Feature, InterpWarning, Settings, patching
from interp.core import code_hash, progress
from interp.engine.fast import packed
from interp.models.fingerprints import block_checksums
from interp.patching import partial_results, variants
from interp.studies.common import causal

SUMS = interp.sample_problems(60, digits=2, answer_digits=2)
CARRY = Feature.carry("ones")
PAIRS = interp.feature_pairs(SUMS[:20], CARRY, 4)
CALLS = {
    "swap": lambda model: patching.interchange(model, PAIRS, CARRY, train=SUMS[20:], directions=["full", "mean-diff"]),
    "sweep": lambda model: patching.sweep(model, PAIRS, at="last", metric="kl", min_gap=0),
    "measure": lambda model: patching.measure(
        model, SUMS[:4], {k: patching.Ablate(layers=k, site="mlp_out") for k in (1, 2, 3)}
    ),
}


class Killed(BaseException):
    pass


class Forks:
    """Counts the patched runs, and stops the process at the `fatal` one."""

    def __init__(self):
        self.count, self.fatal = 0, None


@pytest.fixture
def forks(monkeypatch):
    """Every patched run is a batch of its own, and is saved as it ends."""
    seen, run = Forks(), packed.PackedBatch.run

    def counting(self, variants):
        seen.count += any(variants)
        if any(variants) and seen.count == seen.fatal:
            raise Killed
        return run(self, variants)

    monkeypatch.setattr(packed.PackedBatch, "run", counting)
    monkeypatch.setattr(partial_results, "SAVE_EVERY", 0)
    monkeypatch.setattr("interp.runs.run.gc", Mock())  # a full collection takes longer than these studies
    monkeypatch.setitem(interp.engine.logits._LOGITS_AT_ONCE, "cpu", 1)
    with unchecked(), interp.configure(memory=1):
        yield seen


def run_until(study, model, out, forks, fatal):
    forks.count, forks.fatal = 0, fatal
    with pytest.raises(Killed):
        interp.run(study, model, out=out)
    forks.count, forks.fatal = 0, None


@pytest.mark.parametrize("call", CALLS)
def test_a_killed_study_computes_only_what_it_had_not_reached(model, forks, tmp_path, call):
    def study(model, settings):
        return replace(CALLS[call](model), charts=[])

    expected, total = study(model, None), forks.count
    run_until(study, model, tmp_path, forks, fatal=total // 2)
    run_until(study, model, tmp_path, forks, fatal=3)
    (resumed,) = interp.run(study, model, out=tmp_path).results
    assert forks.count == total - (total // 2 - 1) - 2
    for ours, theirs in zip(resumed.tables.values(), expected.tables.values(), strict=True):
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)
    assert not list(tmp_path.glob("*/.*.partial"))


@pytest.mark.parametrize(
    "change", ["nothing", "vector", "weights", "tokenizer", "code", "function", "overwrite", "damage"]
)
def test_what_was_saved_is_used_only_for_the_very_same_call(checkpoint, forks, tmp_path, monkeypatch, change):
    model, vector = interp.load_model(checkpoint("qwen3"), device="cpu"), torch.ones(32)

    def study(model, settings):
        edit = patching.Steer(layers=1, vector=vector)
        if change == "function":
            edit = patching.Custom(layers=1, function=lambda acts, layer: acts + vector)
        return replace(patching.measure(model, SUMS[:4], {"steered": edit}), charts=[])

    run_until(study, model, tmp_path, forks, fatal=4)
    if change in ("vector", "function"):
        vector[0] = 9
    if change == "weights":
        model.blocks[2].mlp.W_out.data[0, 0] += 1
    if change == "tokenizer":
        model.tokenizer.backend_tokenizer.decoder = None
    if change == "code":
        monkeypatch.setattr(code_hash, "_hash_of_files", lambda: "edited")
    if change == "damage":
        (path,) = tmp_path.glob("*/.study.partial/*")
        path.write_bytes(path.read_bytes()[:-14] + b"\x7f" * 14)
        with pytest.warns(InterpWarning, match="damaged"):
            (resumed,) = interp.run(study, model, out=tmp_path).results
    else:
        (resumed,) = interp.run(study, model, out=tmp_path, overwrite=change == "overwrite").results
    assert forks.count == (1 if change == "nothing" else 4)
    pd.testing.assert_frame_equal(resumed.tables["prompts"], study(model, None).tables["prompts"], atol=1e-5)


def test_learned_directions_are_not_learned_again(model, forks, tmp_path):
    with partial_results.resuming_in(tmp_path):
        first, _ = patching.fit_das(model, PAIRS, CARRY, layers=1, steps=2)
    forks.count = 0
    with partial_results.resuming_in(tmp_path):
        again, _ = patching.fit_das(model, PAIRS, CARRY, layers=1, steps=2)
        assert forks.count == 0 and torch.equal(first.basis, again.basis)
        assert not torch.equal(first.basis, patching.fit_das(model, PAIRS, CARRY, layers=1, steps=3)[0].basis)


def test_parts_of_format_version_1_open_whole():
    """These files stand for what users have stored. Never write them again: add a folder for a new version."""
    samples = DATA / "partial-1"
    cells = variants._Cells(
        3, 4, partial_results.load_part(samples / "cells.safetensors")
    )  # killed in its sixth cell of twelve
    assert cells.done.sum() == 5 and ((cells.sizes > 0) == cells.done).all()
    assert [[bool(score.numel()) for score in row] for row in cells.scores] == cells.done.tolist()
    assert sum(len(variants) * len(prompts) for variants, prompts in cells.missing().items()) == 7
    vectors = partial_results.load_part(samples / "das.safetensors")["vectors"]
    assert vectors.shape == (2, 1, 1, 32) and vectors.any()


def test_a_part_that_cannot_be_saved_fails_no_study(model, forks, tmp_path):
    (tmp_path / "taken").touch()
    with partial_results.resuming_in(tmp_path / "taken"):
        found = CALLS["measure"](model)
    pd.testing.assert_frame_equal(found.table, CALLS["measure"](model).table)


def test_a_call_that_a_study_repeats_is_run_again(model, forks, tmp_path):
    with partial_results.resuming_in(tmp_path):
        CALLS["measure"](model)
        once = forks.count
        CALLS["measure"](model)
    assert forks.count == 2 * once > 0


def test_restored_work_does_not_count_towards_the_pace(model, monkeypatch, capsys, tmp_path):
    clock = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    with partial_results.resuming_in(tmp_path):
        partial_results.PartialResult(model, "call").save({"cells": torch.ones(2)})
    with interp.progress_bars(), progress.study_task("slow"), partial_results.resuming_in(tmp_path):
        partial_results.PartialResult(model, "call").load()
        for seconds, share in ((1, 0.5), (60, 0.1)):
            clock[0] += seconds
            interp.advance_study(share)
    assert capsys.readouterr().err.splitlines() == ["slow 60% about 4 min left"]


def test_a_swap_study_reports_all_of_its_progress(monkeypatch):
    shares = []
    monkeypatch.setattr(interp, "advance_study", shares.append, raising=False)
    settings = Settings(problems=EVEN_PROBLEMS, template=TEMPLATE, pairs=8, probe_seeds=1)
    with pytest.warns(InterpWarning, match="this is a trial"):
        interp.run_study("carry-swap", Planted("digits").model, settings)
    assert len(shares) > 3 and sum(shares) == pytest.approx(1)


def test_a_trial_takes_a_small_pool_unless_its_size_is_given():
    with pytest.warns(InterpWarning, match="only 10 pairs"):
        assert causal.trial_problems(Settings(pairs=10)) == 200
    for settings in (Settings(), Settings(pairs=24), Settings(pairs=10, n=500), Settings(pairs=10, problems=SUMS)):
        assert causal.trial_problems(settings) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_folding_weights_sees_every_kind_of_change(dtype):
    values = torch.randn(1001, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed = [values.clone() for _ in range(3)]
    changed[0][[1, 3]] *= -1  # two highest bits, which cancel in a sum of 64-bit words
    changed[1][-1] += 1
    changed[2][[0, 2]] = values[[2, 0]]
    assert torch.equal(block_checksums(values), block_checksums(values.clone())) and len(block_checksums(values[1:]))
    assert len({tuple(block_checksums(one).tolist()) for one in (values, *changed)}) == 4
