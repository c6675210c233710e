from unittest.mock import patch

import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st

import interp
from interp import ModelError, Problem, patching
from interp.engine.checks.paths import why_plain
from interp.engine.fast import kernels, packed, tiles
from interp.engine.runner import Runner
from interp.models.hooks import Read, Write, is_hooked
from interp.tokenization.encoding import encode

PROBLEMS = interp.sample_problems(12, digits=2)
SITES = ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "q", "k", "v", "z", "pre", "post"]
_write = st.tuples(st.sampled_from(SITES), st.integers(0, 3), st.sets(st.integers(0, 8), max_size=3))


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "mistral-window", "gemma2", "olmo2"])
@pytest.mark.parametrize("as_bridge", [False, True])
@settings(max_examples=20)
@given(
    texts=st.lists(st.text("12+", min_size=1, max_size=9), min_size=1, max_size=5),
    variants=st.lists(st.lists(_write, max_size=3), min_size=1, max_size=4),
    site=st.sampled_from(SITES),
    tile=st.sampled_from([1, 3, 32]),
    layers=st.sets(st.integers(0, 3), min_size=1),
    memory=st.sampled_from([1, 10**5, 10**9]),
)
def test_fast_equals_plain_for_any_reads_and_writes(
    load, bridge, family, as_bridge, texts, variants, site, tile, layers, memory
):
    model = bridge(family) if as_bridge else load(family)
    prompts = encode(model, texts)
    assert why_plain(model, 9, site, SITES) is None

    def valid(site, layer):
        return max(layer, int(site != "resid_post"))

    def change(acts, spots):
        return acts.flip(-1) + torch.tensor([p - n / 2 for p, n in spots]).view(-1, *[1] * (acts.ndim - 1))

    read = Read(
        site, tuple({valid(site, k) for k in layers}), [range(len(p.tokens))[::-2][: 1 + tile] for p in prompts]
    )
    writes = [
        [Write(s, valid(s, k), [[i for i in at if i < len(p.tokens)] for p in prompts], change) for s, k, at in variant]
        for variant in variants
    ]
    found = []
    for fast in (True, False):
        small_tiles = patch.object(tiles, "tile_shape", lambda longest: (tile, longest + tile))
        with interp.configure(fast=fast, memory=memory if fast else None), small_tiles:
            found.append({(v, p): values for v, p, values in Runner(model, prompts, read).run(writes)})
    assert len(found[0]) == len(texts) * len(variants)
    assert max(tiny.relative_error(found[0][key], found[1][key]) for key in found[1]) < 1e-4


@pytest.mark.parametrize("fast", [True, False])
def test_mixed_lengths_give_the_same_states_together_as_alone(model, fast):
    texts = ["1+2=", "123456+654321="]
    with interp.configure(fast=fast):
        alone = torch.cat([interp.capture(model, [text]).values for text in texts], dim=1)
        assert tiny.relative_error(interp.capture(model, texts).values, alone) < 1e-5


def test_any_site_equals_run_with_cache(model):
    _, cache = model.run_with_cache("12+34")
    for site in [*SITES, "rot_k", "ln2.hook_normalized", "hook_mlp_out"]:
        name = f"blocks.1.{site}" if "hook" in site else (site, 1)
        torch.testing.assert_close(interp.capture(model, ["1", "12+34"], site=site).layer(2)[1], cache[name][0, -1])
    pattern = interp.capture(model, ["12", "12+34"], site="pattern").layer(2)
    torch.testing.assert_close(pattern[0], cache["pattern", 1][0, :, 1])


def test_only_distinct_prefixes_and_the_layers_asked_for_are_computed(model, monkeypatch):
    sizes, block = [], packed.PackedBatch._block
    monkeypatch.setattr(
        packed.PackedBatch, "_block", lambda s, k, x, *a: sizes.append((k, len(x))) or block(s, k, x, *a)
    )
    interp.capture(model, ["abc1", "abc2", "abc", "abd"], layers=[2])
    assert sizes == [(1, 6), (2, 6)]
    sizes.clear()
    with patching.apply(model, patching.Steer(layers=2, at=2, vector=torch.ones(32))):
        interp.capture(model, ["abc1"])
    assert sizes == [(1, 4), (2, 4), (3, 4), (3, 2)]


def test_the_output_holds_no_more_memory_than_its_size(model):
    values = interp.capture(model, PROBLEMS, layers=[1]).values
    assert values.untyped_storage().nbytes() == 12 * 32 * 4 and not values.requires_grad


def test_running_out_of_memory_halves_the_batch(model, monkeypatch):
    expected, sizes, start = interp.capture(model, PROBLEMS).values, [], packed.PackedBatch.__init__

    def limited(self, model, tokens, *rest):
        sizes.append(len(tokens))
        if len(tokens) > limit:
            raise torch.OutOfMemoryError
        start(self, model, tokens, *rest)

    monkeypatch.setattr(packed.PackedBatch, "__init__", limited)
    limit = 3
    assert tiny.relative_error(interp.capture(model, PROBLEMS).values, expected) < 1e-5
    assert sizes[0] == 12 and sizes[-1] <= 3
    limit = 0
    with pytest.raises(ModelError, match="runs out of"):
        interp.capture(model, PROBLEMS)


@pytest.mark.parametrize("name", ["blocks.0.hook_resid_post", "ln_final.hook_normalized"])
def test_a_users_hook_sees_whole_sequences_and_has_its_effect(model, name):
    lengths = []

    def hook(acts, hook):
        lengths.append(acts.shape[1])
        return acts * torch.arange(acts.shape[1])[:, None]

    with model.hooks([(name, hook)]):
        top = interp.top_tokens(model, "12+34=", layers=3, k=1)
        expected = model("12+34=")[0, -1].softmax(-1).max().item()
    assert set(lengths) == {6} and top.meta["foreign_hooks"]
    assert top.table.probability.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("users_hook", [True, False])
def test_after_an_error_the_users_hooks_remain_and_none_of_ours(model, users_hook):
    with model.hooks([("blocks.1.hook_resid_post", lambda acts, hook: None)] * users_hook):
        edit = patching.Custom(layers=2, site="mlp_out", function=lambda acts, layer: 1 / 0)
        with pytest.raises(ZeroDivisionError), patching.apply(model, edit):
            interp.capture(model, PROBLEMS)
        assert sum(len(point._forward_hooks) + len(point.fwd_hooks) for point in model.hook_points()) == 2 * users_hook
    assert not is_hooked(model) and "forward" not in vars(model) and torch.is_grad_enabled()


def test_nan_is_never_returned(model):
    edit = patching.Steer(layers=2, vector=torch.full((32,), torch.nan))
    with pytest.raises(ModelError, match="NaN or infinity at layer 2"), patching.apply(model, edit):
        interp.capture(model, [Problem(1, 2)])


def test_the_onednn_product_equals_torchs_forwards_and_backwards(monkeypatch):
    monkeypatch.setattr(kernels, "SMALLEST_WEIGHT", 0)
    generator = torch.Generator().manual_seed(0)
    x, wide, bias = (torch.randn(shape, generator=generator) for shape in ((2, 5, 14), (14, 14), (7,)))
    x = x[..., ::2].requires_grad_()
    for weight in (wide[:7, :7].contiguous(), wide[:7, :7].contiguous().T, wide[::2, 7:]):
        ours, theirs = kernels.linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, theirs)))
        torch.testing.assert_close(kernels.multiplier(weight)(x.detach()), x.detach() @ weight.T)


@pytest.mark.parametrize("has_avx512", [True, False])
def test_a_product_of_many_rows_is_the_same_on_either_kind_of_cpu(monkeypatch, has_avx512):
    monkeypatch.setattr(kernels, "_has_avx512", lambda: has_avx512)
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(256, 32, generator=generator), torch.randn(32, 1024, generator=generator).T
    torch.testing.assert_close(kernels.linear(x, weight), x @ weight.T)


@pytest.mark.parametrize(("site", "path"), [("z", "fast"), ("result", "plain")])
def test_a_result_records_the_path_that_its_edits_take(checkpoint, site, path):
    model, edit = (
        interp.load_model(checkpoint("qwen3"), device="cpu"),
        patching.Ablate(site=site, layers=1, kind="zero"),
    )
    model.set_use_attn_result(True)
    pairs = [(Problem(123, 456), Problem(723, 156))]
    with patching.apply(model, edit):
        results = [interp.capture(model, PROBLEMS)]
    results.append(patching.measure(model, PROBLEMS, {"ablated": [edit]}))
    results.append(patching.sweep(model, pairs, site=site, layers=1, at="last", min_gap=0))
    results.append(patching.attribute(model, pairs, site=site, layers=1, min_gap=0))
    assert [result.meta["path"] for result in results] == [path] * 4
