import pytest
import torch

import interp

PROBLEMS = interp.sample_problems(4)


@pytest.mark.parametrize("family", ["gpt2", "qwen2.5", "olmo2"])
@pytest.mark.parametrize("as_bridge", [False, True])
def test_a_twin_shares_no_weight_and_leaves_the_model_as_it_was(load, bridge, family, as_bridge):
    model = (bridge if as_bridge else load)(family)
    before = interp.logits(model, PROBLEMS)
    twin = interp.random_twin(model)
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        if ours.ndim > 1 and theirs.numel() > 1000:
            assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0).abs() < 0.15
            assert float(ours.norm()) == pytest.approx(float(theirs.detach().norm()), rel=0.2)
    logits = interp.logits(twin, PROBLEMS)
    with interp.configure(fast=False):
        torch.testing.assert_close(interp.logits(twin, PROBLEMS), logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(interp.logits(model, PROBLEMS), before) and not torch.allclose(logits, before, atol=0.1)
    assert interp.provenance(twin)["model"].endswith("(random weights)")


def test_the_seed_decides_the_weights_and_the_blocks_differ(model):
    first, again, other = (interp.random_twin(model, seed=seed).W_out for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other) and not torch.equal(first[0], first[1])


def test_the_users_hooks_stay_on_the_model_alone(model):
    calls = []
    with model.hooks([("blocks.0.hook_resid_post", lambda acts, hook: calls.append(1))]):
        twin = interp.random_twin(model)
        interp.logits(twin, PROBLEMS)
        assert not calls and not interp.provenance(twin)["foreign_hooks"]
        interp.logits(model, PROBLEMS)
    assert calls
