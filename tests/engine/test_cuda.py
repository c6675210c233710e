import copy

import pandas as pd
import pytest
import tiny
import torch
from dictionaries import TopK

import interp
from interp import Feature, Problem, patching
from interp.models.fingerprints import identity

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROBLEMS = interp.sample_problems(200, answer_digits=3)
PAIRS = [(Problem(123, 456), Problem(723, 156))]


@pytest.fixture(params=[1, 2])
def on_gpus(request, checkpoint):
    if torch.cuda.device_count() < request.param:
        pytest.skip("needs two GPUs")
    model = interp.load_model(checkpoint("qwen3"), n_devices=request.param)
    assert {weight.device for weight in model.parameters()} == {torch.device("cuda", i) for i in range(request.param)}
    return model


@pytest.mark.parametrize("fast", [True, False])
def test_everything_agrees_with_the_cpu(model, on_gpus, fast, tmp_path):
    def measured(model):
        carry, (train, test) = Feature.carry("ones"), interp.split_problems(PROBLEMS)
        pairs = interp.feature_pairs(test, carry, 20)
        return [
            interp.fit_probes(interp.capture(model, PROBLEMS, cache=tmp_path), carry.value).table[["accuracy"]],
            interp.logit_lens(model, PROBLEMS).table[["probability"]],
            patching.sweep(model, PAIRS, min_gap=0, metric="kl").table[["effect", "kl"]],
            patching.attribute(model, PAIRS, min_gap=0).tables["screen"][["estimate"]],
            patching.interchange(model, pairs, carry, train=train, directions=["mean-diff", "das"]).table.head(4)[
                ["base"]
            ],
            patching.logit_attribution(model, PAIRS, min_gap=0).table[["effect"]],
            patching.path_patch(model, PAIRS, to=[("v", 2, 1), ("mlp", 3)], at="all", min_gap=0).table[["effect"]],
            patching.find_circuit(model, PAIRS, test=pairs, sizes=[30], min_gap=0).table[["faithfulness"]],
            patching.measure(model, test, {"cut": patching.Knockout(layers=None, to="a")}).table[["value"]],
            patching.ablate(model, test, site="z", heads=[1]).table[["accuracy"]],
        ]

    with interp.configure(fast=fast):
        ours, expected = (interp.capture(m, PROBLEMS).values for m in (on_gpus, model))
        assert ours.is_cpu and tiny.relative_error(ours, expected) < 1e-4
        assert interp.answers(on_gpus, PROBLEMS[:5]) == interp.answers(model, PROBLEMS[:5])
        for table, expected in zip(measured(on_gpus), measured(model), strict=True):
            pd.testing.assert_frame_equal(table, expected, atol=0.02)


def test_it_counts_as_the_same_model_as_on_the_cpu(model, on_gpus):
    assert identity(on_gpus) == identity(model)


@pytest.mark.parametrize("sae_device", ["cpu", "cuda"])
def test_latents_agree_with_the_cpu(model, on_gpus, sae_device):
    def measured(model, sae):
        where = {"site": "latents", "layers": 2}
        zero = patching.Ablate(**where, kind="zero", neurons=range(40))
        push = patching.Steer(**where, vector=torch.linspace(-1, 1, 96))
        with interp.with_dictionary(model, sae, layer=2):
            return [
                pd.DataFrame(interp.capture(model, PROBLEMS, **where).layer(2)),
                interp.score_dictionary(model, PROBLEMS).table[["explained", "kl"]],
                patching.measure(model, PROBLEMS, {"zero": zero, "control": zero.matched(), "push": push}).table,
                patching.sweep(model, PAIRS, site="latents", min_gap=0).table[["effect"]],
                patching.attribute(model, PAIRS, site="latents", top=3, min_gap=0).table[["estimate", "effect"]],
            ]

    for table, expected in zip(measured(on_gpus, TopK(32).to(sae_device)), measured(model, TopK(32)), strict=True):
        pd.testing.assert_frame_equal(table, expected, atol=1e-3)


@pytest.mark.parametrize("fast", [True, False])
def test_an_erasure_agrees_with_the_cpu(model, on_gpus, fast):
    train, test = interp.split_problems(PROBLEMS)

    def measured(model):
        acts = interp.capture(model, train, layers=[1, 2, 3])
        erasure = patching.fit_erasure(acts, Feature.carry("ones"), model=model)
        return patching.measure(model, test, {"erased": erasure, "control": erasure.matched()}).table

    with interp.configure(fast=fast):
        pd.testing.assert_frame_equal(measured(on_gpus), measured(model), atol=1e-2)


def test_an_erasure_is_fitted_when_the_prompts_streams_do_not_fit_together(on_gpus, monkeypatch):
    acts, carry = interp.capture(on_gpus, interp.sample_problems(4000), layers=[1, 2]), Feature.carry("ones")
    expected = patching.fit_erasure(acts, carry, model=on_gpus)
    monkeypatch.setattr("interp.engine.fast.stepping.memory_budget", lambda model: 2**20)  # 4 MB are free
    monkeypatch.setattr("interp.engine.fast.stepping.SteppedRun.advance_to", lambda *args: pytest.fail("over half"))
    assert torch.allclose(patching.fit_erasure(acts, carry, model=on_gpus).sizes, expected.sizes, rtol=1e-2)


def test_two_models_may_be_on_different_devices(model, on_gpus):
    tuned = copy.deepcopy(model, {id(model.tokenizer): model.tokenizer}).requires_grad_(False)
    tuned.blocks[1].mlp.W_out.neg_()
    for on_gpu, on_cpu in [((on_gpus, tuned), (model, tuned)), ((tuned, on_gpus), (tuned, model))]:
        ours, expected = (patching.compare_models(*two, PROBLEMS[:20], metric="kl").table for two in (on_gpu, on_cpu))
        pd.testing.assert_frame_equal(ours, expected, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_bridge_takes_the_fast_path(model, checkpoint, dtype):
    bridge = tiny.as_bridge(checkpoint("qwen3"), device="cuda", dtype=dtype)
    ours, expected = (patching.sweep(one, PAIRS, min_gap=0, metric="kl") for one in (bridge, model))
    assert ours.meta["path"] == "fast"
    assert ours.table.kl.tolist() == pytest.approx(expected.table.kl.tolist(), abs=1e-3 if dtype == "float32" else 0.1)


def test_a_real_out_of_memory_error_is_survived(on_gpus):
    problems = interp.sample_problems(20_000)
    expected = interp.capture(on_gpus, problems, layers=3).values
    torch.cuda.empty_cache()
    total, failures = torch.cuda.mem_get_info(0)[1], torch.cuda.memory_stats(0)["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(0) + 2**26) / total, 0)
    try:
        assert tiny.relative_error(interp.capture(on_gpus, problems, layers=3).values, expected) < 1e-4
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
    assert torch.cuda.memory_stats(0)["num_ooms"] > failures
