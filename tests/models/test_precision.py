"""Half precision keeps attention scores in float32, and says how far the states drift."""

import re
import warnings

import pytest
import tiny
import torch
import zoo
from transformer_lens import HookedTransformer

import interp
from interp import ModelError

PROBLEMS = interp.sample_problems(6)


def save_with_large_keys(folder, name):
    """As in Qwen 2, every key has a large offset in the slowest rotary dimensions. The softmax cancels it."""
    wide = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "rope_theta": 1e9}
    hf = tiny.hugging_face(zoo.save(name, folder, **wide)).requires_grad_(False)
    slow = [62, 63, 126, 127]
    for weight in hf.parameters():
        weight.mul_(0.4 if weight.ndim == 2 else 1)
    for block in hf.model.layers:
        block.self_attn.k_proj.bias[slow], block.self_attn.q_proj.bias[slow] = 170, 10
        block.self_attn.k_proj.weight[slow], block.self_attn.q_proj.weight[slow] = 0, 0
    hf.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:.*runs as a TransformerBridge")
@pytest.mark.parametrize("name", ["qwen2", "llama (biases)"])
@torch.no_grad()
def test_large_keys_do_not_drown_the_queries(tmp_path, name):
    save_with_large_keys(tmp_path, name)
    full, half = (interp.load_model(tmp_path, dtype=dtype, device="cpu") for dtype in ("float32", "bfloat16"))
    expected, tokens = interp.capture(full, PROBLEMS).values, full.to_tokens("Calculate: 123+456 = ")
    for fast in (True, False):
        with interp.configure(fast=fast):
            assert tiny.relative_error(interp.capture(half, PROBLEMS).values, expected) < 0.03
    assert tiny.relative_error(tiny.hugging_face(tmp_path).bfloat16()(tokens).logits, full(tokens)) > 0.2  # the control
    if isinstance(half, HookedTransformer):
        assert tiny.relative_error(half(tokens), full(tokens)) < 0.03
        own = HookedTransformer(half.cfg)
        own.load_state_dict(half.state_dict(), strict=False, assign=True)
        own.tokenizer = half.tokenizer
        assert tiny.relative_error(interp.capture(own, PROBLEMS).values, expected) < 0.03


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_large_drift_is_refused_with_its_figure(tmp_path, monkeypatch, stored):
    hf = tiny.hugging_face(zoo.save("gpt2", tmp_path)).requires_grad_(False)
    hf.transformer.wpe.weight.add_(200)  # the norms remove it, but it leaves bfloat16 little room for the rest
    hf.transformer.h[1].mlp.c_proj.bias.sub_(200)
    hf.to(stored).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"as bfloat16, the states .* at layer 2 .* or float16") as refusal:
        interp.load_model(tmp_path, dtype="bfloat16")
    cast = interp.load_model(tmp_path).to(torch.bfloat16)
    for _ in range(2):  # a second try is refused too
        with pytest.raises(ModelError, match="as bfloat16, the states"):
            interp.capture(cast, ["1"])

    monkeypatch.setattr("interp.engine.checks.reference.MOST_DRIFT", 10)
    half = interp.load_model(tmp_path, dtype="bfloat16")
    prompt = "Calculate: 278+145 = 423, and 96+7 = 103."
    ours, theirs = (
        torch.cat([acts.values[0] for acts in interp.capture_each(m, [prompt], range(len(prompt)), layers=2).values()])
        for m in (half, interp.load_model(tmp_path))
    )
    said = int(re.search(r"(\d+)% away", str(refusal.value))[1])
    assert said == pytest.approx(100 * float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).mean()), rel=0.1)


def test_a_small_fault_in_a_conversion_is_caught_in_half_precision_too(tmp_path):
    hf = tiny.hugging_face(zoo.save("llama (biases)", tmp_path)).requires_grad_(False)
    for name, weight in hf.named_parameters():
        weight.mul_(0.04 if name.endswith("bias") else 1)
    hf.save_pretrained(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        interp.load_model(tmp_path, dtype="bfloat16")
    (error,) = (float(figure) for one in caught for figure in re.findall(r"([\d.]+)% away from Hug", str(one.message)))
    assert error < 10
