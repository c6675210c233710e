"""The fast path on a Bridge: what it serves, the trial that admits a model to it, and the disk cache."""

import sys
from unittest.mock import Mock

import pandas as pd
import pytest
import tiny
import torch
import zoo
from transformer_lens.model_bridge import TransformerBridge
from transformers.models.llama import modeling_llama

import interp
from interp import Feature, InterpWarning, Problem, Prompt, patching
from interp.engine.checks import paths
from interp.engine.fast.bridge_blocks import BridgeBlocks
from interp.engine.runner import Runner
from interp.models.fingerprints import fingerprint
from interp.models.hooks import parts_of

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs as a TransformerBridge")

SUMS = interp.sample_problems(120, answer_digits=3)
PAIRS = [(Problem(123, 456), Problem(723, 156)), (Problem(311, 208), Problem(140, 602))]
FORMAT = {"template": "{a}+{b}="}


def tokens(length, first=2):
    return [first, *((7 * i) % 200 + 2 for i in range(1, length))]


@torch.no_grad()
def path_and_error(model, folder, *lengths):
    """The path that prompts of these lengths take together, and how far their logits are from Hugging Face's."""
    prompts, hf = [Prompt.from_tokens(tokens(length)) for length in lengths], tiny.hugging_face(folder)
    expected = torch.stack([hf(torch.tensor([prompt.tokens])).logits[0, -1] for prompt in prompts])
    return interp.capture(model, prompts).meta["path"], tiny.relative_error(interp.logits(model, prompts), expected)


@pytest.fixture
def computed(monkeypatch):
    """The number of nodes in each call of the last block."""
    sizes, run = [], BridgeBlocks.run

    def counting(self, layer, stream, *rest):
        sizes.extend([len(stream)] * (layer == self.model.cfg.n_layers))
        return run(self, layer, stream, *rest)

    monkeypatch.setattr(BridgeBlocks, "run", counting)
    return sizes


def carry_swaps(model):
    carry, (train, test) = Feature.carry("ones"), interp.split_problems(SUMS)
    options = {"train": train, "directions": ["full", "mean-diff"], "layers": 2}
    return patching.interchange(model, interp.feature_pairs(test, carry, 6), carry, **options, **FORMAT).tables["pairs"]


def knockouts(model):
    cuts = {"cut": patching.Knockout(layers=None, to="a"), "one head": patching.Knockout(layers=2, to="b", heads=1)}
    return patching.measure(model, SUMS[:5], cuts, **FORMAT).tables["prompts"]


def steered_decoding(model):
    with patching.apply(model, patching.Steer(layers=1, at="b", vector=torch.arange(32.0) / 8, scale=1.0)):
        return pd.DataFrame(interp.generate(model, SUMS[:5], max_tokens=5, **FORMAT))


def reused(keep):
    def twice(model):
        with keep(model):
            return pd.concat(
                patching.sweep(model, PAIRS, site=site, at="last", min_gap=0, **FORMAT).table
                for site in ("z", "mlp_out", "z")
            )

    return twice


WORK = {
    "lens": lambda model: interp.logit_lens(model, SUMS[:5], **FORMAT).table,
    "decoding": steered_decoding,
    "sweep": lambda model: patching.sweep(model, PAIRS, min_gap=0, **FORMAT).table,
    "gradients": lambda model: patching.attribute(model, PAIRS, min_gap=0, **FORMAT).tables["screen"],
    "paths": lambda model: patching.path_patch(model, PAIRS, to=[("k", 2, 1)], at="all", min_gap=0, **FORMAT).table,
    "swaps": carry_swaps,
    "knockouts": knockouts,
    "kept runs": reused(interp.reusing_runs),
    "kept prefixes": reused(interp.reusing_prefixes),
}


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")  # of a model that cannot add
@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_fast_path_serves_every_method(bridge, family, work, computed):
    with interp.configure(fast=False):
        expected = WORK[work](bridge(family))
    computed.clear()
    pd.testing.assert_frame_equal(WORK[work](bridge(family)), expected, atol=2e-3, rtol=2e-3)
    assert computed


def test_a_shared_prefix_and_each_decoded_token_are_computed_once(bridge, computed):
    model, prompts = bridge("qwen3"), [Prompt.from_tokens([*tokens(100), last]) for last in range(2, 22)]
    interp.generate(model, prompts, max_tokens=4)  # this runs the trial
    computed.clear()
    interp.generate(model, prompts, max_tokens=4)
    assert computed[0] == 120 and len(computed) == 4 and max(computed[1:]) <= 20


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lfm2", "keeps only keys and values"),
        ("bloom", "a mask or bias of their own kind"),
        ("gpt_neo", "is off by"),
    ],
)
def test_a_model_that_fails_its_trial_takes_the_plain_path_and_says_so(tmp_path, name, cause):
    changes = {"window_size": 64} if name == "gpt_neo" else {}  # a window inside attention, beyond the first trial
    with pytest.warns(InterpWarning, match=f"slower plain path.*{cause}"):
        model = interp.load_model(zoo.save(name, tmp_path, **changes), device="cpu")
    path, error = path_and_error(model, tmp_path, 90, 7)
    assert path == "plain" and error < 1e-4 and cause in interp.provenance(model)["why_plain"]


def test_the_trial_catches_layers_that_are_given_the_tokens_again(tmp_path, monkeypatch):
    """Gemma 4 gives each layer an embedding of its own. The width of its heads varies by layer, too."""
    special = {"global_head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    special |= {"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 8}
    monkeypatch.setitem(zoo.CONFIGS, "gemma4_text", zoo.HEADS | special)
    with pytest.warns(InterpWarning, match="slower plain path.*is off by"):
        model = interp.load_model(zoo.save("gemma4_text", tmp_path), device="cpu")
    path, error = path_and_error(model, tmp_path, 20, 7)
    assert path == "plain" and error < 1e-4


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 0.01 * x.roll(1, 1) * (torch.arange(x.shape[1]) > 0)[:, None],
        lambda x: x * (1 + torch.arange(x.shape[1])[:, None] / 100),
    ],
    ids=["mixes positions outside attention", "takes a token's index for its position"],
)
def test_the_trial_catches_a_layer_that_gives_no_sign_of_its_fault(checkpoint, monkeypatch, change):
    model, forward = tiny.as_bridge(checkpoint("llama3")), modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, change(x)))
    assert "is off by" in paths._trial(model, "mlp_out", 32)


def test_the_trial_catches_attention_that_ignores_the_cache(checkpoint, monkeypatch):
    model = tiny.as_bridge(checkpoint("llama3"))
    monkeypatch.setattr(type(model.blocks[0].attn), "_update_kv_cache", lambda self, k, v, **_: (k, v))
    assert "cannot run on a prefix tree" in paths._trial(model, "mlp_out", 32)


@pytest.mark.parametrize("lengths", [(9, 30), (9, 41, 90)])
def test_a_window_that_is_only_in_the_mask_is_followed(tmp_path, lengths):
    folder = zoo.save("qwen2_moe", tmp_path / "windowed")
    path, error = path_and_error(interp.load_model(folder, device="cpu"), folder, *lengths)
    assert path == "fast" and error < 1e-4
    unwindowed = zoo.save("qwen2_moe", tmp_path / "not", sliding_window=200)
    assert (path_and_error(interp.load_model(folder, device="cpu"), unwindowed, *lengths)[1] > 0.01) == (90 in lengths)


def test_long_prompts_get_a_trial_of_their_own_which_longrope_fails(tmp_path):
    rope = tiny.LONG_ROPE | {"original_max_position_embeddings": 64}
    model = tiny.as_bridge(zoo.save("llama", tmp_path, rope_parameters=rope))
    for lengths, expected in (((5, 64), "fast"), ((5, 65), "plain"), ((5, 20), "fast")):
        path, error = path_and_error(model, tmp_path, *lengths)
        assert path == expected and error < 1e-4
    assert "prefix tree of 96 tokens" in paths.why_plain(model, 65)


def test_longrope_follows_the_whole_prompt_where_only_its_start_is_read(bridge, checkpoint, tmp_path):
    for length in (30, 230):
        prompt = Prompt.from_tokens([i % 90 for i in range(length)])
        expected = tiny.hidden_states(tiny.hugging_face(checkpoint("phi3.5")), prompt.tokens)[:, 20:21]
        acts = interp.capture(bridge("phi3.5"), [prompt], at=20, cache=tmp_path)
        assert tiny.relative_error(acts.values, expected) < 1e-4


@pytest.mark.parametrize("longest", [1, 32, 33, 256, 257, 2100, 4096, 4097])
def test_a_trial_covers_its_prompts_and_little_more(longest):
    assert longest <= paths._trial_length(longest) <= max(longest + 31, 1.25 * longest)


def test_a_trial_that_runs_out_of_memory_is_tried_again(checkpoint, monkeypatch):
    model = tiny.as_bridge(checkpoint("qwen3"))
    with monkeypatch.context() as patch:
        patch.setattr(BridgeBlocks, "run", Mock(side_effect=torch.OutOfMemoryError))
        assert "out of GPU memory" in paths.why_plain(model, 40)
    assert paths.why_plain(model, 40) is None


def test_the_trial_catches_dynamic_scaling(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = tiny.as_bridge(zoo.save("llama", tmp_path, rope_parameters=rope, max_position_embeddings=64))
    assert paths._trial(model, "resid_post", 63) is None and "is off by" in paths._trial(model, "resid_post", 128)


def test_a_users_hook_sees_whole_prompts(bridge):
    model, shapes = bridge("qwen3"), []
    with model.hooks([("blocks.1.hook_resid_post", lambda acts, hook: shapes.append(tuple(acts.shape)))]):
        meta = interp.capture(model, ["12+34=", "12+35="]).meta
    assert shapes == [(2, 6, 32)] and meta["path"] == "plain" and "hooks" in meta["why_plain"]
    paths_taken = [interp.capture(model, ["12+34="], site=site).meta["path"] for site in ("z", "pattern")]
    assert paths_taken == ["fast", "plain"]


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize("compatible", [False, True])
def test_a_users_own_bridge_is_served_as_it_stands_and_left_as_it_was(checkpoint, family, compatible):
    model = TransformerBridge.boot_transformers(str(checkpoint(family)), device="cpu")
    if compatible:
        model.enable_compatibility_mode(no_processing=True, disable_warnings=True)
    model(torch.tensor([tokens(5)]))  # a Bridge attaches hooks of its own on its first call

    def hooks():
        return [(*part._forward_hooks, *part._forward_pre_hooks) for part in parts_of(model)]

    before, hooks_before = interp.capture(model, SUMS[:5]).values, hooks()
    model.blocks[0].attn.v.original_component.weight.data *= -2  # in GPT-2, a Bridge's copy of part of a fused weight
    after = interp.capture(model, SUMS[:5])
    with interp.configure(fast=False):
        expected = interp.capture(model, SUMS[:5]).values
    assert tiny.relative_error(after.values, expected) < 1e-4 < 0.1 < tiny.relative_error(after.values, before)
    assert after.meta["path"] == "fast" and hooks() == hooks_before


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_half_precision_takes_the_fast_path(checkpoint, load, family):
    half = interp.capture(tiny.as_bridge(checkpoint(family), dtype="bfloat16"), SUMS[:9])
    assert half.meta["path"] == "fast"
    assert 1e-4 < tiny.relative_error(half.values, interp.capture(load(family), SUMS[:9]).values) < 0.1


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_bridges_own_generate_uses_its_cache(bridge, checkpoint, family):
    prompt, options = torch.tensor([tokens(4)]), {"max_new_tokens": 8, "do_sample": False}
    expected = tiny.hugging_face(checkpoint(family)).generate(prompt, pad_token_id=1, **options)
    assert bridge(family).generate(prompt, verbose=False, **options).tolist() == expected.tolist()


def test_the_disk_cache_serves_a_bridge_that_is_loaded_again(checkpoint, tmp_path, monkeypatch):
    first = tiny.as_bridge(checkpoint("qwen3"))
    patching.sweep(first, PAIRS, site="z", min_gap=0)
    expected = interp.capture(first, SUMS[:3], cache=tmp_path).values
    monkeypatch.delattr(Runner, "run")
    assert torch.equal(interp.capture(tiny.as_bridge(checkpoint("qwen3")), SUMS[:3], cache=tmp_path).values, expected)


def attention(model):
    return model.blocks[0].attn.original_component


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.blocks[0].mlp.W_in.data[3, 5].add_(1),
        lambda model, _: model.original_model.model.rotary_emb.inv_freq.mul_(0.5),
        lambda model, _: setattr(attention(model), "scaling", 1.0),
        lambda model, _: setattr(model.original_model.config, "sliding_window", 2),
        lambda model, _: setattr(model.blocks[0].mlp.original_component, "act_fn", torch.nn.Tanh()),
        lambda model, patch: patch.setattr(type(model.blocks[0].mlp.original_component), "forward", lambda _, x: x),
        lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
        lambda model, patch: patch.setattr(
            sys.modules[type(attention(model)).__module__], "create_sliding_window_causal_mask", lambda **_: None
        ),
    ],
    ids=["weight", "buffer", "setting", "config", "module", "method", "borrowed function", "function"],
)
def test_the_caches_key_covers_a_bridge(checkpoint, tmp_path, monkeypatch, change):
    model = tiny.as_bridge(checkpoint("mistral-window"))
    before = interp.capture(model, SUMS[:3], cache=tmp_path).values
    change(model, monkeypatch)
    after = interp.capture(model, SUMS[:3], cache=tmp_path).values
    with interp.configure(fast=False):
        assert tiny.relative_error(after, interp.capture(model, SUMS[:3]).values) < 1e-4
    assert not torch.equal(after, before)


def test_the_caches_key_covers_a_parts_own_config_and_tensors(checkpoint, tmp_path):
    model = tiny.as_bridge(checkpoint("gpt2"))
    before = interp.capture(model, SUMS[:2], cache=tmp_path).values
    model.blocks[0].ln1.config.eps = 1.0
    after = interp.capture(model, SUMS[:2], cache=tmp_path).values
    assert torch.equal(after, interp.capture(model, SUMS[:2]).values) and not torch.equal(after, before)

    attention(model).scaling = torch.ones(4, 1, 1)
    key = fingerprint(model)
    attention(model).scaling[2] = 0
    assert fingerprint(model) != key


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "jamba"])
def test_every_tensor_of_a_bridge_is_in_its_fingerprint(tmp_path, name):
    model = tiny.as_bridge(zoo.save(name, tmp_path))
    owned = (tensor for part in parts_of(model) for tensor in (*part.parameters(False), *part.buffers(False)))
    seen = [fingerprint(model)]
    for tensor in dict.fromkeys(owned):
        tensor.data += 1
        seen.append(fingerprint(model))
    assert len(set(seen)) == len(seen) > 20
