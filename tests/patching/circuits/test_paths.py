"""Logit attribution and path patching, against plain hooks and on the planted adder."""

import functools

import pandas as pd
import pytest
import tiny
import torch
import zoo
from by_hand import OPTIONS, PAIR, ByHand
from planted import PROBLEMS, Planted
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp
from interp import InputError, ModelError, Problem
from interp.patching import Steer, apply, logit_attribution, path_patch
from interp.patching.circuits import paths

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs as a TransformerBridge")

FAMILIES = ["gpt2", "neox", "gptj", "llama3", "qwen3", "gemma2", "granite4"]  # neox and gptj have parallel blocks
EVERY = ["embedding", "head", "mlp"]
FLIPS = interp.digit_pairs(PROBLEMS, "ones", 12, flip_carry=True)
PLANTED = {"template": "{a}+{b}="}
by_hand = functools.cache(ByHand)


def parts(table):
    return [(row.component, row.layer - 1, None if pd.isna(row.head) else row.head) for row in table.itertuples()]


def effects(result):
    """Those that are not zero, by name."""
    table = result.table[result.table.effect.abs() > 1e-3]
    return dict(zip(table.name, table.effect.round(3), strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_direct_effects_equal_outputs_through_the_held_norm(load, family):
    hand = by_hand(load(family))
    model = hand.model

    @torch.no_grad()
    def through(norm, vector, scale):
        centred = vector - vector.mean() if "Layer" in type(norm).__name__ else vector
        return centred / scale[0, -1] * norm.w

    @torch.no_grad()
    def added(cache, kind, block, head):
        if kind in ("head", "bias"):
            vector = cache["result", block][0, -1, head] if kind == "head" else model.b_O[block]
            if family == "gemma2":
                vector = through(model.blocks[block].ln1_post, vector, cache[f"blocks.{block}.ln1_post.hook_scale"])
        else:
            vector = cache["resid_pre", 0][0, -1] if kind == "embedding" else cache["mlp_out", block][0, -1]
        logits = through(model.ln_final, vector, cache["ln_final.hook_scale"]) @ model.W_U
        if family == "gemma2":
            uncapped = model.unembed(model.ln_final(cache["resid_post", -1]))[0, -1]
            logits *= 3 * torch.tanh(uncapped / 3) / uncapped
        return float(hand.gap(logits[None, None]))

    table = logit_attribution(load(family), [PAIR], **OPTIONS).table
    base, source = (
        torch.tensor([added(run, *part) for part in parts(table)]) for run in (hand.in_base, hand.in_source)
    )
    assert table.base.tolist() == pytest.approx(base.tolist(), abs=1e-4)
    assert table.effect.tolist() == pytest.approx(((source - base) / (hand.end - hand.start)).tolist(), abs=1e-3)
    assert table.effect.sum() == pytest.approx(1, abs=1e-3)
    assert ("bias" in set(table.component)) == (family in ("gpt2", "neox"))


@pytest.mark.parametrize("name", ["smollm3", "gemma3_text", "olmo2", "phi", "stablelm", "mixtral"])
def test_other_architectures_add_up_too(name, tmp_path):
    """Among them are Bridges, norms after attention, and experts."""
    model = interp.load_model(zoo.save(name, tmp_path), device="cpu")
    assert logit_attribution(model, [PAIR], **OPTIONS).table.effect.sum() == pytest.approx(1, abs=1e-3)
    every_input = [(site, 2) for site in "qkv"]
    last_mlp = path_patch(model, [PAIR], senders=("mlp", 2), **OPTIONS).table.effect.item()
    total = interp.patching.sweep(model, [PAIR], site="mlp_out", layers=2, at="last", **OPTIONS).table.effect.item()
    assert last_mlp == pytest.approx(total, abs=1e-4)
    assert path_patch(model, [PAIR], to=every_input, at="all", **OPTIONS).table.effect.abs().max() > 1e-3


def test_direct_effects_in_half_precision_and_without_gradients(checkpoint, model):
    half = interp.load_model(checkpoint("qwen3"), dtype="bfloat16", device="cpu")
    with torch.inference_mode():
        rough, exact = (logit_attribution(one, [PAIR], **OPTIONS).table for one in (half, model))
    assert rough.source.tolist() == pytest.approx(exact.source.tolist(), abs=0.05)


def test_an_edit_that_belongs_to_no_component_is_refused(model):
    with apply(model, Steer(layers=2, vector=torch.ones(32), scale=20)), pytest.raises(ModelError, match="add up"):
        logit_attribution(model, [PAIR], **OPTIONS)
    with apply(model, Steer(layers=2, site="mlp_out", vector=torch.ones(32))):
        assert logit_attribution(model, [PAIR], **OPTIONS).table.effect.sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("to", "at", "freeze_mlps"),
    [
        ("logits", "last", False),
        ("logits", "all", True),
        ([("q", 2, 1), ("q", 3, 0), ("q", 3, 3)], "last", False),
        ([("k", 2, 1), ("k", 3, 2)], "b", False),
        ([("v", 2, 0), ("q", 2, 1), ("k", 2, 1), ("mlp", 2), ("v", 3, 1)], "all", False),
        ([("mlp", 2), ("mlp", 3)], "last", True),
    ],
)
def test_paths_equal_three_plain_runs(load, family, to, at, freeze_mlps):
    hand = by_hand(load(family))
    receivers = [] if to == "logits" else [(site, layer - 1, *(head or [None])) for site, layer, *head in to]
    positions = hand.positions(at) if at != "last" else [-1]
    table = path_patch(load(family), [PAIR], to=to, at=at, senders=EVERY, freeze_mlps=freeze_mlps, **OPTIONS).table
    expected = [hand.path(sender, receivers, positions, freeze_mlps) for sender in parts(table)]
    assert table.effect.tolist() == pytest.approx(expected, abs=1e-3) and max(map(abs, expected)) > 5e-3
    assert table.change.tolist() == pytest.approx([one * (hand.end - hand.start) for one in expected], abs=1e-4)


def test_paths_do_not_depend_on_batches_or_on_the_fast_path(model, monkeypatch):
    pairs = [PAIR, (Problem(25, 13), Problem(25, 14)), (Problem(311, 208), Problem(140, 602))]
    senders = ["embedding", ("head", 1, 0), ("mlp", 1), ("head", 2, 3)]
    options = {"to": [("v", 2, 1), ("k", 3)], "at": "b", "senders": senders, **OPTIONS}
    together = path_patch(model, pairs, **options).tables["pairs"]
    monkeypatch.setattr(paths, "_NUMBERS_HELD", 1)
    with interp.configure(fast=False):
        for i, pair in enumerate(pairs):
            alone = path_patch(model, [pair], **options).table.effect
            assert together[together.pair == i].effect.tolist() == pytest.approx(alone.tolist(), abs=1e-3)


def test_in_a_parallel_block_no_path_leads_from_a_head_to_its_own_mlp(load):
    sizes = [
        path_patch(load(family), [PAIR], to=("mlp", 2), layers=2, **OPTIONS).table.effect.abs().max()
        for family in ("neox", "gpt2")
    ]
    assert sizes[0] < 1e-4 < 1e-2 < sizes[1]


def test_the_planted_paths_and_no_others():
    model, head = Planted("digits").model, "layer 1, head 1 (0.1)"
    carry, say = "layer 2, MLP (MLP 1)", "layer 3, MLP (MLP 2)"

    def paths(**options):
        return effects(path_patch(model, FLIPS, senders=EVERY, **options, **PLANTED))

    assert effects(logit_attribution(model, FLIPS, **PLANTED)) == paths(freeze_mlps=True) == {say: 1}
    assert paths() == {head: 1, carry: 1, say: 1}
    assert paths(to=("mlp", 3), freeze_mlps=True) == {carry: 1} and paths(to=("mlp", 2)) == {head: 1}
    assert paths(to=("v", 1, 1), at="a.ones") == {"embedding": 1}
    assert paths(to=[("k", 1), ("q", 1), ("v", 1, 0)], at="all") == paths(to=("v", 1), at="b.ones") == {}


def test_an_attention_only_model_has_heads_alone():
    torch.manual_seed(0)
    sizes = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_head": 8, "d_vocab": 9, "n_ctx": 8}
    model = HookedTransformer(HookedTransformerConfig(**sizes, attn_only=True, initializer_range=0.5, device="cpu"))
    pairs = [tuple(interp.Prompt.from_tokens([a, 3, 4], answer=[a]) for a in pair) for pair in ((1, 2), (5, 6))]
    direct = logit_attribution(model, pairs, min_gap=0).table
    assert set(direct.component) == {"embedding", "head"} and direct.effect.sum() == pytest.approx(1, abs=1e-3)
    assert len(path_patch(model, pairs, freeze_mlps=True, min_gap=0).table) == 4
    result = interp.patching.find_circuit(model, pairs[:1], test=pairs[1:], sizes=[12], min_gap=0)
    assert result.meta["n_nodes"] == 12 and result.table.faithfulness.item() == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="attention-only HookedTransformer has no sender"):
        path_patch(model, pairs, senders="mlp")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "q"}, "each have a layer"),
        ({"to": ["logits", ("mlp", 2)]}, "'logits' alone"),
        ({"to": [(2, 1)]}, "starts with one of"),
        ({"to": ("query", 2, 1)}, "unknown word in to"),
        ({"to": ("mlp", 0)}, "no receiver is at layer 0"),
        ({"to": ("k", 2, 4)}, "a head must be a whole number from 0 to 3"),
        ({"to": ("mlp", 2, 1)}, "too long"),
        ({"to": ("q", 1, 0)}, "comes before a receiver"),
        ({"senders": ("head", 0, 1)}, "The first block is layer 1"),
        ({"senders": ("mlp", 1), "layers": 2}, "is in the layers"),
        ({"at": "a"}, "no path leads from 'a'"),
        ({"at": "answer.ones", "to": ("q", 2)}, "comes after"),
        ({"metric": lambda logits, base, source: 0}, "prompts with no answers"),
    ],
)
def test_a_path_that_cannot_be_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        path_patch(model, [PAIR], **OPTIONS | options)


def test_a_block_with_no_attention_is_refused(tmp_path):
    model = interp.load_model(zoo.save("lfm2", tmp_path), device="cpu")
    for method in (path_patch, logit_attribution):
        with pytest.raises(InputError, match="no site z at layer 1"):
            method(model, [PAIR], **OPTIONS)


@pytest.mark.parametrize(("name", "kv_heads"), [("olmoe", 4), ("olmo3", 2), ("olmo2", 2)])
@torch.no_grad()
def test_a_norm_over_all_heads_does_not_spread_a_path(tmp_path, name, kv_heads):
    pair = Problem(215, 342), Problem(631, 247)
    hf = tiny.hugging_face(zoo.save(name, tmp_path, num_key_value_heads=kv_heads))
    model, attention = interp.load_model(tmp_path, device="cpu"), hf.model.layers[1].self_attn
    base, source = (model.to_tokens(f"{p.a}+{p.b}=") for p in pair)
    old, new = (model.to_single_token(str(p.answer)[0]) for p in pair)

    def run(tokens, changed=None, change=None, watched=attention.o_proj):
        """The logit difference, and the input of `watched`, after a change to the input of `changed`."""
        seen = []
        with (
            (changed or hf.lm_head).register_forward_pre_hook(lambda _, args: change and change(args[0])),
            watched.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        ):
            logits = hf(tokens).logits[0, -1]
        return float(logits[new] - logits[old]), seen[0]

    # The sender is head 3 of the first block, and the receivers are heads 0 and 2 of the second.
    def heads(donor, *chosen):
        return lambda z: torch.where(torch.isin(torch.arange(32) // 8, torch.tensor(chosen)), donor, z)

    first = hf.model.layers[0].self_attn.o_proj
    for site, projection in (("q", attention.q_proj), ("k", attention.k_proj)):
        stream = run(base, first, heads(run(source, watched=first)[1], 3), watched=projection)[1]
        received = run(base, projection, lambda _, stream=stream: stream)[1]
        patched = run(base, attention.o_proj, heads(received, 0, 2))[0]
        expected = (patched - run(base)[0]) / (run(source)[0] - run(base)[0])

        to = [(site, 2, 0), (site, 2, 2)]
        table = path_patch(model, [pair], senders=("head", 1, 3), to=to, at="all", min_gap=0, **PLANTED).table
        assert table.effect.item() == pytest.approx(expected, rel=2e-3, abs=2e-5)
