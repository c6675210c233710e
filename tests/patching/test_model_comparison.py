"""`compare_models`, against plain hooks and on two planted adders that differ in one layer."""

import copy

import pandas as pd
import planted as adder
import pytest
import tiny
import torch
from planted import Planted

import interp
from interp import InputError, patching

TEXTS = ["one two", "12+34=5", "the end", "a", "b c"]


def changed_copy(model, change):
    other = copy.deepcopy(model, {id(model.tokenizer): model.tokenizer})
    with torch.no_grad():
        change(other)
    return other


@pytest.fixture(scope="module")
def tuned(load):
    def retrain(model):
        draw = torch.Generator().manual_seed(0)
        for block in model.blocks:
            for weight in (block.mlp.W_out, block.attn.W_O):
                weight += 0.2 * torch.randn(weight.shape, generator=draw)

    return changed_copy(load("qwen3"), retrain)


@pytest.mark.parametrize("metric", ["logit-diff", "kl"])
@pytest.mark.parametrize(
    ("site", "hook", "head"),
    [("resid_post", "hook_resid_post", slice(None)), ("mlp_out", "hook_mlp_out", slice(None)), ("z", "attn.hook_z", 3)],
)
@torch.no_grad()
def test_the_effect_equals_plain_hooks(model, tuned, site, hook, head, metric):
    changes, gaps, name = [], [], f"blocks.1.{hook}"
    for text in TEXTS:
        ours, (theirs, cache) = model(text, prepend_bos=False), tuned.run_with_cache(text, prepend_bos=False)

        def patch(acts, hook, cache=cache):
            acts[:, :, head] = cache[name][:, :, head]

        patched = model.run_with_hooks(text, prepend_bos=False, fwd_hooks=[(name, patch)])
        ours, theirs, patched = (logits[0, -1].log_softmax(-1) for logits in (ours, theirs, patched))
        one_hot = torch.eye(len(ours))
        weights = theirs.exp() if metric == "kl" else one_hot[theirs.argmax()] - one_hot[ours.argmax()]
        changes.append(weights @ (patched - ours))
        gaps.append(weights @ (theirs - ours))
    result = patching.compare_models(model, tuned, TEXTS, site=site, layers=2, metric=metric)
    assert result.table.effect.iloc[-1] == pytest.approx(float(sum(changes) / sum(gaps)), abs=1e-3)
    assert result.meta["n"] == sum(gap != 0 for gap in gaps) == len(TEXTS) - result.meta["left_out"]
    assert len(set(result.meta["all_weights"])) == 2


@pytest.mark.parametrize("metric", ["logit-diff", "logprob", lambda logits, p: logits[:, 20].sum()])
def test_the_ends_are_the_two_models(model, tuned, metric):
    table = patching.compare_models(model, tuned, [interp.Problem(123, 456)], metric=metric).table
    assert table.effect.tolist()[::3] == pytest.approx([0, 1], abs=1e-4) and table.other_prompt.isna().all()


def test_the_carry_is_found_in_the_layer_where_it_was_planted(planted, tmp_path):
    def forget_the_carry(model):
        model.blocks[1].mlp.W_out[:2] += torch.stack([-planted.real, planted.real])

    base, problems = changed_copy(planted.model, forget_the_carry), adder.PROBLEMS[:80]
    result = patching.compare_models(base, planted.model, problems, template=adder.TEMPLATE)
    by_part = patching.compare_models(base, planted.model, problems, site="mlp_out", template=adder.TEMPLATE).table
    assert result.table.effect.tolist() == pytest.approx([0, 0, 1, 1, 1], abs=1e-2)
    assert result.table.switched.tolist() == [0, 0, 1, 1, 1]
    assert result.table.other_prompt_high.iloc[-1] < 0.9  # the sums with no carry give their difference too
    assert by_part.effect.tolist() == pytest.approx([0, 1, 1, 0], abs=1e-2)
    assert result.meta["n"] == sum(problem.carry("ones") for problem in problems)
    assert interp.Result.load(result.save(tmp_path)).table.equals(result.table)


def test_the_controls_tell_an_offset_from_a_difference_that_depends_on_the_prompt(model, tuned):
    shifted = changed_copy(model, lambda other: other.blocks[1].mlp.b_out.add_(torch.linspace(-9, 9, 32)))
    texts = [f"{n:03}" for n in range(0, 1000, 37)]
    offset, learned = (patching.compare_models(model, other, texts, layers=3).table for other in (shifted, tuned))
    at_its_layer = patching.compare_models(model, shifted, texts, layers=2).table
    assert at_its_layer.other_prompt.item() == pytest.approx(1, abs=1e-3) == offset.effect.item()
    assert max(learned.other_prompt_high.item(), learned.matched_high.item()) < learned.low.item()


def test_the_batches_change_no_number(model, tuned):
    whole = patching.compare_models(model, tuned, TEXTS, metric="kl").table
    with interp.configure(memory=2**14):
        pd.testing.assert_frame_equal(patching.compare_models(model, tuned, TEXTS, metric="kl").table, whole, atol=1e-3)


def test_models_that_cannot_be_compared_are_refused_with_the_cause(model, tuned, load):
    renamed, with_bos = changed_copy(model, lambda _: None), changed_copy(model, lambda _: None)
    renamed.tokenizer, with_bos.tokenizer = tiny.tokenizer("digits"), tiny.tokenizer("digits", bos=True)
    renamed.tokenizer.add_tokens(["<think>"])
    causes = {
        "differ in shape: n_layers is 3 in the first and 4 in the second": Planted("digits").model,
        "differ in shape: d_head is 16": load("qwen2.5"),
        "the token '<think>' has the id None in the first and 258": renamed,
        "tokenizers give different tokens for 'one two'": with_bos,
        "choose the same tokens on every prompt": model,
    }
    for cause, other in causes.items():
        with pytest.raises(InputError, match=cause):
            patching.compare_models(model, other, TEXTS)
    with pytest.raises(InputError, match="a share of that would be noise"):
        patching.compare_models(model, tuned, TEXTS, metric=lambda logits, p: logits[0, 9] * (-1) ** len(p) * 1e-9)
