"""Work that the fast path skips: runs that it has kept, and MLPs whose output is overwritten."""

import copy
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from by_hand import OPTIONS, PAIR

import interp
from interp import Problem, patching
from interp.engine.fast import packed

PAIRS = [PAIR, (Problem(311, 208), Problem(140, 602)), (Problem(25, 13), Problem(61, 30))]
BASES = [base for base, _ in PAIRS]


@pytest.fixture
def trees(monkeypatch):
    """An entry for each unedited run that is computed."""
    runs, run_tree = [], packed.PackedBatch._run_tree
    monkeypatch.setattr(packed.PackedBatch, "_run_tree", lambda *args: runs.append(1) or run_tree(*args))
    return runs


def measured(model):
    steer = patching.Steer(layers=1, vector=torch.ones(32))
    tables = [
        patching.sweep(model, PAIRS, at=["a.ones", "b", "last"], **OPTIONS).table,
        patching.path_patch(model, PAIRS[::-2], to=[("v", 2, 1), ("mlp", 3)], at="all", **OPTIONS).table,
        patching.logit_attribution(model, PAIRS, **OPTIONS).table,
        patching.find_circuit(model, PAIRS[:1], test=PAIRS[1:], sizes=[20], **OPTIONS).table,
    ]
    with patching.apply(model, steer):
        return [*tables, patching.sweep(model, PAIRS, site="z", **OPTIONS).table]


@cache
def measured_plainly(model):
    with interp.configure(fast=False):
        return measured(model)


@pytest.mark.parametrize(("family", "memory"), [("qwen3", 1), ("qwen3", 50_000), ("qwen3", 10**9), ("gpt2", 10**9)])
def test_reused_runs_give_the_plain_paths_results(load, family, memory):
    expected = measured_plainly(load(family))
    with interp.reusing_runs(load(family), memory=memory):
        for ours, theirs in zip(measured(load(family)), expected, strict=True):
            pd.testing.assert_frame_equal(ours, theirs, atol=1e-3, rtol=1e-3)


def test_what_is_remembered_is_not_run_again(model, load, trees):
    expected = interp.capture(model, BASES[:2], site="z", at="b").values
    with interp.reusing_runs(model):
        for base in BASES:
            interp.logits(model, [base])
        trees.clear()
        torch.testing.assert_close(interp.capture(model, BASES[:2], site="z", at="b").values, expected)
        assert not trees
        interp.logits(load("qwen2.5"), BASES)  # another model, with the same tokens
        interp.capture(model, BASES, site="post")
        assert len(trees) == 2
    interp.logits(model, BASES)
    assert len(trees) == 3


def test_the_run_used_longest_ago_is_dropped(model, trees):
    one_run = 4 * 4 * 4 * (2 * 32 + 64 + 2 * 32)  # tokens, layers, bytes, and a token's numbers
    with interp.reusing_runs(model, memory=2 * one_run):
        computed = []
        for text in ("1111", "2222", "1111", "3333", "1111", "2222"):
            interp.logits(model, [text])
            computed.append(len(trees))
    assert computed == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: interp.logits(model, BASES),
        lambda model: interp.capture(model, BASES).values,
        lambda model: torch.tensor(patching.sweep(model, PAIRS, at=["b", "last"], **OPTIONS).table.effect.tolist()),
        lambda model: torch.tensor(patching.measure(model, BASES, {"none": []}).table.value.tolist()),
    ],
)
@pytest.mark.parametrize("reusing", [interp.reusing_runs, interp.reusing_prefixes])
def test_a_weight_that_is_changed_and_put_back_is_seen(model, call, reusing):
    own, ablated = copy.deepcopy(model), copy.deepcopy(model)
    ablated.blocks[0].attn.W_O.data[1] = 0
    with reusing(own):
        before = call(own)
        own.blocks[0].attn.W_O.data[1] = 0
        during = call(own)
        own.blocks[0].attn.W_O.data[1] = model.blocks[0].attn.W_O.data[1]
        after = call(own)
    assert (during - before).abs().max() > 0.01
    torch.testing.assert_close((during, after), (call(ablated), before), atol=1e-4, rtol=1e-4)


def test_no_mlp_outside_a_circuit_is_computed(model, monkeypatch):
    counts, run = [], packed.HookedBlocks.run
    monkeypatch.setattr(packed.HookedBlocks, "run", lambda *args: counts.append(args[-1]) or run(*args))
    patching.find_circuit(model, PAIRS[:1], test=PAIRS[1:2], sizes=[1], **OPTIONS)
    computed = [len(nodes) for nodes in counts if nodes is not None]
    assert len(computed) >= 3 and max(computed[:3]) <= 1  # of the eight tokens that differ


@pytest.mark.parametrize("memory", [1, 12_000, 10**9])
def test_reused_prefixes_give_the_plain_paths_results(model, memory):
    with interp.configure(fast=False):
        expected, written = measured_plainly(model), interp.generate(model, BASES, max_tokens=4)
    with interp.reusing_prefixes(model, memory=memory):
        assert interp.generate(model, BASES, max_tokens=4) == written
        for ours, theirs in zip(measured(model), expected, strict=True):
            pd.testing.assert_frame_equal(ours, theirs, atol=1e-3, rtol=1e-3)


def test_a_later_call_starts_at_the_first_position_that_it_reads(model, monkeypatch):
    sizes, block = [], packed.PackedBatch._block
    monkeypatch.setattr(packed.PackedBatch, "_block", lambda s, k, x, *a: sizes.append(len(x)) or block(s, k, x, *a))
    with interp.reusing_prefixes(model):
        interp.capture(model, ["abcde"], layers=1)  # it stops short of the last layer, so nothing is kept
        interp.logits(model, ["abcde"])
        interp.capture(model, ["abcde", "abxy"], layers=1)
        interp.capture(model, ["abcde"], at=1, layers=1)
    assert sizes == [5, 5, 5, 5, 3, 1]


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor, "partial"])
def test_a_setting_that_is_swept_is_seen_whatever_its_type(model, kind):
    own, found = copy.deepcopy(model), []
    with interp.reusing_prefixes(own):
        for value in (0.5, 8.0):
            if kind == "partial":
                own.blocks[0].mlp.act_fn = partial(torch.nn.functional.leaky_relu, negative_slope=value)
            else:
                own.blocks[0].ln1.eps = kind(value)
            found.append(interp.logits(own, BASES))
    with interp.configure(fast=False):
        torch.testing.assert_close(found[1], interp.logits(own, BASES), atol=1e-4, rtol=1e-4)
    assert (found[0] - found[1]).abs().max() > 0.01
