"""Attention knockout, against plain hooks, against Hugging Face's mask and on the planted adder."""

import functools

import pytest
import tiny
import torch
import zoo
from by_hand import PAIR, TEMPLATE, ByHand
from planted import PROBLEMS, Planted
from transformer_lens import HookedTransformer

import interp
from interp import InputError, Problem
from interp.patching import Knockout, apply, measure

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs as a TransformerBridge")

FAMILIES = ["gpt2", "neox", "gptj", "llama3", "qwen3", "gemma2"]
PLANTED = {"template": "{a}+{b}="}
by_hand = functools.cache(ByHand)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fast", [True, False])
@torch.no_grad()
def test_a_knockout_equals_masking_the_scores(load, family, fast):
    hand, model = by_hand(load(family)), load(family)
    queries, keys = [*hand.positions("b"), -1], hand.positions("op")

    def mask(scores, hook):
        for query in queries:
            scores[:, 1:3, query, keys] = -torch.inf

    expected = model.run_with_hooks(hand.base, fwd_hooks=[(f"blocks.{k}.attn.hook_attn_scores", mask) for k in (0, 2)])
    knockout = Knockout(layers=[1, 3], heads=[1, 2], at=["b", "last"], to="op")
    with interp.configure(fast=fast), apply(model, knockout, template=TEMPLATE):
        found = interp.logits(model, [Problem(5, 6), PAIR[0], Problem(123, 457)], template=TEMPLATE)[1]
        called = model(hand.base)
    torch.testing.assert_close(found, expected[0, -1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(called, expected, atol=1e-4, rtol=1e-4)
    assert (found - model(hand.base)[0, -1]).abs().max() > 1e-2


@torch.no_grad()
def test_a_knockout_on_a_bridge_equals_hugging_faces_mask(tmp_path):
    folder = zoo.save("smollm3", tmp_path)
    model, hf = interp.load_model(folder, device="cpu"), tiny.hugging_face(folder)
    mask = torch.full((5, 5), -torch.inf).triu(1)
    mask[4, 1] = -torch.inf
    expected = hf(torch.tensor([model.tokenizer.encode("12+34")]), attention_mask=mask[None, None]).logits[:, -1]
    with apply(model, Knockout(layers=None, at="last", to=1)):
        torch.testing.assert_close(interp.logits(model, ["12+34"]), expected, atol=1e-4, rtol=1e-4)
    assert not isinstance(model, HookedTransformer) and not torch.allclose(interp.logits(model, ["12+34"]), expected)


def test_a_knockout_holds_while_decoding_with_or_without_the_cache(model):
    with apply(model, Knockout(layers=None, at="all", to=[1, 2, 3])):
        (ours,) = interp.generate(model, ["12+34"], max_tokens=5)
        for cached in (True, False):
            options = {"do_sample": False, "use_past_kv_cache": cached, "verbose": False, "stop_at_eos": False}
            assert model.generate("12+34", max_new_tokens=5, **options) == "12+34" + ours
    assert interp.generate(model, ["12+34"], max_tokens=5) != [ours]


def test_a_knockouts_control_blocks_as_many_other_positions(model):
    knockout = Knockout(layers=2, heads=1, to="a")
    patterns = []
    for edit in (knockout, knockout.matched()):
        with apply(model, edit):
            patterns.append(interp.capture(model, PAIR[:1], site="pattern", layers=2, template=TEMPLATE).values[0, 0])
    real, control = ((pattern == 0).nonzero().tolist() for pattern in patterns)
    assert real == [[1, 2], [1, 3], [1, 4]] and len(control) == 3
    assert all(head == 1 and key not in (2, 3, 4) for head, key in control)
    usual = interp.capture(model, PAIR[:1], site="pattern", layers=2, template=TEMPLATE).values[0, 0]
    size = measure(model, PAIR[:1], {"cut": knockout}, template=TEMPLATE).table.patch_size.item()
    assert size == pytest.approx(float((patterns[0] - usual).norm()), rel=1e-3)


def test_only_the_planted_head_needs_the_ones_digits():
    model, carrying = Planted("digits").model, [p for p in PROBLEMS if p.carry("ones")][:20]
    cut = {head: Knockout(layers=1, heads=head, at="last", to=["a.ones", "b.ones"]) for head in (0, 1)}
    assert measure(model, carrying, cut, metric="accuracy", **PLANTED).table.value.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("knockout", "message"),
    [
        (lambda: Knockout(layers=1, at="a", to="last"), "no head attends to a later position"),
        (lambda: Knockout(layers=1, at="all", to=0), "position 0 of .* nothing to attend to"),
        (lambda: [Knockout(layers=1, heads=0, at=1, to=key) for key in (0, 1)], "nothing to attend to"),
        (lambda: Knockout(layers=1, at=2, to=[0, 1]).matched(), "no matched control"),
        (lambda: Knockout(layers=1, to="a", heads=4), "from 0 to 3"),
        (lambda: Knockout(layers=1, to="a", site="z"), "no other site"),
        (lambda: interp.patching.Ablate(layers=1, site="pattern", kind="zero"), "patching.Knockout"),
    ],
)
def test_a_knockout_that_cannot_be_is_refused(model, knockout, message):
    with pytest.raises(InputError, match=message):
        measure(model, PAIR[:1], {"cut": knockout()})
