import pandas as pd
import pytest
import tiny
import torch

import interp
from interp import Feature, Problem, patching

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
