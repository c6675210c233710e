"""What the fast path computes by itself: each kind of block, long shared prefixes, and decoding from a cache."""

import copy
import functools

import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st
from transformer_lens import HookedTransformer, HookedTransformerConfig, components

import interp
from interp import Prompt, patching
from interp.engine.fast import hooked_blocks, packed

SHOTS = "".join(f"{problem} = {problem.answer}\n" for problem in interp.sample_problems(12, seed=1))
SUMS = interp.sample_problems(20, digits=2)
TEMPLATE = SHOTS + "{a} + {b} = "

ROTARY = {"positional_embedding_type": "rotary"}
KINDS = {
    "attention only": {"attn_only": True, "normalization_type": None},
    "folded norms": {"normalization_type": "LNPre", "act_fn": "gelu_new", "scale_attn_by_inverse_layer_idx": True},
    "SoLU": {"act_fn": "solu_ln", "use_attn_scale": False, "post_embedding_ln": True},
    "gated SoLU": {"act_fn": "solu_ln", "gated_mlp": True, "normalization_type": "RMSPre"},
    "adjacent pairs": ROTARY | {"rotary_adjacent_pairs": True, "rotary_dim": 2, "parallel_attn_mlp": True},
    "ungrouped": ROTARY | {"n_key_value_heads": 2, "ungroup_grouped_query_attention": True, "clip_qkv": 0.3},
    "split inputs": {"use_split_qkv_input": True, "use_attn_result": True, "use_hook_mlp_in": True},
    "post-norm": ROTARY | {"original_architecture": "Olmo2ForCausalLM", "normalization_type": "RMS", "gated_mlp": True},
    "experts": {"num_experts": 3, "experts_per_token": 2, "gated_mlp": True},
    "sinks": ROTARY | {"use_attention_sinks": True},
    "float64": ROTARY | {"dtype": torch.float64},
}
TOKENS = [Prompt.from_tokens([1, 2, 3, *tail]) for tail in ([4], [4, 5, 6], [7, 8], [0, 1, 2, 3])]


def toy(**special):
    sizes = {"n_layers": 2, "d_model": 16, "d_head": 4, "n_ctx": 40, "d_vocab": 9, "act_fn": "relu", "device": "cpu"}
    model = HookedTransformer(HookedTransformerConfig(**sizes | special))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        size = 0.5 if "W_" in name else 0.1  # large biases would make it write one token whatever it reads
        weight.data = (size * torch.randn(weight.shape, generator=generator) + name.endswith(".w")).to(weight)
    return model


def own_last_states(model):
    with torch.no_grad():
        return torch.stack([model(torch.tensor([p.tokens]), stop_at_layer=2)[0, -1] for p in TOKENS]).float()


@pytest.fixture
def computed(monkeypatch):
    """The number of nodes in each call of the last block."""
    sizes, block = [], packed.PackedBatch._block

    def counting(self, layer, stream, *rest):
        if layer == self.model.cfg.n_layers:
            sizes.append(len(stream))
        return block(self, layer, stream, *rest)

    monkeypatch.setattr(packed.PackedBatch, "_block", counting)
    return sizes


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_block_computes_what_transformer_lens_does(kind, computed):
    model = toy(**KINDS[kind])
    assert tiny.relative_error(interp.capture(model, TOKENS).layer(2), own_last_states(model)) < 1e-5
    assert computed == [12]


def test_a_table_of_rotary_angles_is_extended(monkeypatch, computed):
    monkeypatch.setattr(components.AbstractAttention, "ROTARY_INITIAL_CACHE_SIZE", 2)
    model = toy(**ROTARY)
    assert tiny.relative_error(interp.capture(model, TOKENS).layer(2), own_last_states(model)) < 1e-5
    assert computed


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model.blocks[0], "mlp", torch.nn.Identity()),
        lambda model, _: setattr(model.blocks[0], "ln2", torch.nn.Tanh()),
        lambda model, _: setattr(model.blocks[1].attn, "hook_z", torch.nn.ReLU()),
        lambda model, _: setattr(model, "hook_embed", torch.nn.ReLU()),
        lambda model, _: setattr(model.blocks[0].mlp, "forward", model.blocks[1].mlp.forward),
        lambda _, patch: patch.setattr(components.MLP, "forward", lambda self, x: x),
        lambda _, patch: patch.setattr(components.AbstractAttention, "apply_causal_mask", lambda _, s, *a: s.tril()),
    ],
)
def test_a_part_or_method_that_is_replaced_is_not_passed_over(change, monkeypatch):
    model = toy()
    before = own_last_states(model)
    change(model, monkeypatch)
    after = own_last_states(model)
    assert not hooked_blocks.is_standard(model) and tiny.relative_error(after, before) > 0.01
    alone = torch.cat([interp.capture(model, [prompt]).layer(2) for prompt in TOKENS])
    assert tiny.relative_error(alone, after) < 1e-5


def test_a_backward_hook_takes_the_plain_path():
    model = toy()
    with model.hooks(bwd_hooks=[("blocks.1.hook_mlp_out", lambda grad, hook: None)]):
        assert not hooked_blocks.is_standard(model)
    assert hooked_blocks.is_standard(model)


@pytest.mark.parametrize("memory", [None, 1_000_000])
def test_a_long_prefix_is_computed_once_however_many_batches_there_are(model, computed, memory):
    with interp.configure(memory=memory):
        ours = interp.capture(model, SUMS, template=TEMPLATE).values
    assert len(SHOTS) < sum(computed) <= len(SHOTS) + len(SUMS) * len("12 + 34 = ")
    assert 1 < len(computed) < len(SUMS) if memory else len(computed) == 1
    with interp.configure(fast=False):
        assert tiny.relative_error(ours, interp.capture(model, SUMS, template=TEMPLATE).values) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_edits_after_a_long_prefix_equal_the_plain_paths(load, family):
    model, pairs = load(family), list(zip(SUMS[:3], SUMS[3:6], strict=True))
    knockouts = {
        "far": patching.Knockout(layers=None, to=[0, 50]),
        "near": patching.Knockout(layers=2, to="b", heads=1),
    }

    def measured():
        options = {
            "template": TEMPLATE[-120:-1],
            "at": ["a.tens", "b", "last"],
            "layers": [0, 2],
            "min_gap": 0,
            "metric": lambda z, *_: z[0, 9],
        }
        return [
            patching.sweep(model, pairs, **options).table[["value"]],
            patching.measure(model, SUMS[:6], knockouts, template=TEMPLATE[-120:-1]).tables["prompts"],
        ]

    with interp.configure(fast=False):
        expected = measured()
    for memory in (None, 100_000):
        with interp.configure(memory=memory):
            for ours, theirs in zip(measured(), expected, strict=True):
                pd.testing.assert_frame_equal(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("memory", "times"), [(None, 1), (1_000_000, 3)])
def test_a_sweep_computes_a_long_prefix_once_for_all_its_cells(model, computed, memory, times):
    """With a small budget, it is computed once each for the scale, the sources and all 12 patched runs."""
    with interp.configure(memory=memory):
        patching.sweep(model, list(zip(SUMS[:4], SUMS[4:8], strict=True)), at="last", min_gap=0, template=TEMPLATE)
    assert sum(size > len(SHOTS) for size in computed) == times
    assert max(computed) <= len(SHOTS) + 8 * len("12 + 34 = 46")


def test_decoding_computes_each_token_once(model, computed):
    texts = [TEMPLATE.format(a=problem.a, b=problem.b) for problem in SUMS]
    interp.generate(model, texts, max_tokens=5)
    assert len(computed) == 5 and max(computed[1:]) <= len(texts)


@settings(max_examples=15)
@given(
    rows=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6),
    guess=st.lists(st.integers(0, 8), min_size=1, max_size=3),
    at=st.sampled_from([None, 0, "last"]),
    memory=st.sampled_from([1, 4000, 10**9]),
)
def test_decoding_from_the_cache_equals_decoding_afresh(rows, guess, at, memory):
    model = toy(**ROTARY)
    prompts = [Prompt.from_tokens(row, answer=guess) for row in rows]
    steer = patching.Steer(layers=1, at=at or 0, vector=torch.arange(16.0) / 8, scale=1.0)
    found = []
    for fast in (True, False):
        with interp.configure(fast=fast, memory=memory if fast else None):
            if at is None:
                found.append(interp.generate(model, prompts, max_tokens=6))
                continue
            with patching.apply(model, steer):
                found.append(interp.generate(model, prompts, max_tokens=6))
    assert found[0] == found[1]


def test_a_weight_that_changes_between_two_decodings_is_seen():
    model = toy(**ROTARY)
    changed = copy.deepcopy(model)
    changed.blocks[0].attn.W_V.data *= -3
    before = interp.generate(model, TOKENS, max_tokens=6)
    assert len({token for row in before for token in row}) > 3
    model.blocks[0].attn.W_V.data *= -3
    assert before != interp.generate(model, TOKENS, max_tokens=6) == interp.generate(changed, TOKENS, max_tokens=6)


def halved(self, x, share=0.5, forward=components.GatedMLP.forward):
    return share * forward(self, x)


@pytest.mark.parametrize(
    ("kind", "forward"),
    [
        (components.GatedMLP, functools.partialmethod(halved, share=0.25)),
        (components.GatedMLP, torch.no_grad()(halved)),
        (components.GatedMLP, functools.wraps(components.GatedMLP.forward)(lambda self, x: halved(self, x))),
        (components.RMSNorm, components.RMSNormPre.forward),
    ],
)
def test_a_method_replaced_for_a_whole_class_is_run_and_never_cached(model, monkeypatch, tmp_path, kind, forward):
    before = interp.capture(model, SUMS, cache=tmp_path).values
    assert hooked_blocks.is_standard(model)
    monkeypatch.setattr(kind, "forward", forward)
    ours = interp.capture(model, SUMS, cache=tmp_path).values
    with interp.configure(fast=False):
        assert tiny.relative_error(ours, interp.capture(model, SUMS).values) < 1e-4 < tiny.relative_error(ours, before)


def test_a_scale_for_each_head_is_followed(model):
    own = copy.deepcopy(model)
    own.blocks[0].attn.attn_scale = torch.arange(1.0, 5.0)[:, None, None]
    ours = interp.logits(own, SUMS[:1])
    torch.testing.assert_close(ours, own(SUMS[0].prompt().text)[:, -1], atol=1e-4, rtol=1e-4)
