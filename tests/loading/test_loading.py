import copy
import json
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
import zoo
from safetensors.torch import load_file, save_file
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, Gemma3Config, T5Config

import interp
from interp import InputError, InterpWarning, ModelError, Problem, patching
from interp.loading import conversion

PAIR = Problem(123, 456), Problem(723, 156)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen3"), tmp_path / "copy")


@pytest.mark.parametrize(("family", "copied"), [("llama3", []), ("qwen2.5", ["unembed.W_U"])])
def test_there_is_one_copy_of_the_weights_and_a_second_of_a_tied_embedding(checkpoint, family, copied):
    hf = tiny.hugging_face(checkpoint(family))
    theirs = {weight.untyped_storage().data_ptr() for weight in hf.parameters()}
    matrices = {name: weight for name, weight in conversion.convert(hf).named_parameters() if "W_" in name}
    assert [name for name, weight in matrices.items() if weight.untyped_storage().data_ptr() not in theirs] == copied


def test_an_unfaithful_conversion_falls_back_to_a_bridge(checkpoint):
    with pytest.warns(InterpWarning, match="away from Hugging Face"):
        bridge = interp.load_model(checkpoint("biased-llama"))
    assert isinstance(bridge, TransformerBridge)
    ids = AutoTokenizer.from_pretrained(checkpoint("biased-llama")).encode("12+34")
    expected = tiny.hidden_states(tiny.hugging_face(checkpoint("biased-llama")), ids)[:, -1:]
    assert tiny.relative_error(interp.capture(bridge, ["12+34"]).values, expected) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_would_catch_ignored_longrope(checkpoint, monkeypatch, dtype):
    def unscaled(hf, n_ctx):
        angles = torch.arange(n_ctx)[:, None] * 10000 ** -(torch.arange(8) % 4 / 4)
        return angles.cos().to(hf.dtype), angles.sin().to(hf.dtype)

    monkeypatch.setattr(conversion, "_rotary_tables", unscaled)
    with pytest.warns(InterpWarning, match="away from Hugging Face"):
        interp.load_model(checkpoint("phi3.5"), dtype=dtype)


def test_longrope_is_not_run_past_its_short_context(load):
    with pytest.raises(InputError, match="the context holds 200"):
        interp.capture(load("phi3.5"), ["1" * 201])


@pytest.mark.parametrize("family", ["llama3", "gemma2", "qwen3"])
def test_a_users_bridge_gives_the_same_results_and_keeps_its_mode(checkpoint, load, family):
    bridge = TransformerBridge.boot_transformers(str(checkpoint(family)), device="cpu").train()
    for site in ("resid_post", "attn_out", "mlp_out", "z", "post"):
        ours, theirs = (interp.capture(m, PAIR, site=site).values for m in (bridge, load(family)))
        assert tiny.relative_error(ours, theirs) < 1e-4
        ours, theirs = (
            patching.sweep(m, [PAIR], site=site, at="last", min_gap=0).table for m in (bridge, load(family))
        )
        assert ours.effect.tolist() == pytest.approx(theirs.effect.tolist(), abs=1e-3)
    ours, theirs = (interp.logit_lens(m, PAIR).table.probability.tolist() for m in (bridge, load(family)))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert interp.generate(bridge, PAIR, max_tokens=3) == interp.generate(load(family), PAIR, max_tokens=3)
    assert bridge.training


def test_a_model_from_scratch_works_and_is_left_as_it_was(checkpoint):
    cfg = HookedTransformerConfig(n_layers=2, d_model=16, d_head=8, n_ctx=64, act_fn="gelu", device="cpu")
    model = HookedTransformer(cfg, AutoTokenizer.from_pretrained(checkpoint("neox")))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    assert model.tokenizer.encode("42")[0] == 0  # TransformerLens has rebuilt the tokenizer to add BOS
    assert interp.tokens(model, "42").token.tolist() == ["4", "2"]
    patching.attribute(model, [PAIR], min_gap=0, top=2)
    assert model.training and all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


def test_processed_weights_get_a_warning(checkpoint):
    cfg = HookedTransformerConfig(n_layers=1, d_model=16, d_head=8, n_ctx=64, act_fn="gelu", device="cpu")
    model = HookedTransformer(cfg, AutoTokenizer.from_pretrained(checkpoint("neox")))
    model.process_weights_()
    with pytest.warns(InterpWarning, match="distances"):
        interp.capture(model, ["1"])


def test_mps_is_not_chosen_unasked(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert interp.provenance(interp.load_model(checkpoint("qwen3")))["device"] == "cpu"


def test_remote_code_does_not_run_unasked(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert type(interp.load_model(folder)) is HookedTransformer
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(ModelError, match="trust_remote_code"):
        interp.load_model(folder)
    assert not (tmp_path / "ran").exists()


class MakesAFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_bin_weights_load_and_their_pickled_code_never_runs(folder, model, tmp_path):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    loaded = interp.load_model(folder, device="cpu")
    torch.save({name: 2 * weight for name, weight in weights.items()}, folder / "pytorch_model.bin")  # a later step
    assert torch.equal(interp.logits(loaded, PAIR), interp.logits(model, PAIR))

    torch.save(weights | {"extra": MakesAFile(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="pickled code"):
        interp.load_model(folder)
    assert not (tmp_path / "ran").exists()


def test_an_adapter_is_refused(folder):
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "base"}))
    with pytest.raises(ModelError, match=r"adapter.*merge_and_unload"):
        interp.load_model(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match="adapter"):
        interp.load_model(folder)


def test_an_adapter_among_the_weights_is_refused(folder):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(2, 32)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match="adapter's weights"):
        interp.load_model(folder)


def test_a_granite_whose_conversion_fails_is_read_again(checkpoint, monkeypatch):
    monkeypatch.setattr("interp.loading.conversion._make_editable", lambda model: 1 / 0)  # after the multipliers
    with pytest.warns(InterpWarning, match="division by zero.*TransformerBridge"):
        bridge = interp.load_model(checkpoint("granite4"), device="cpu")
    expected = tiny.hugging_face(checkpoint("granite4")).model.layers[0].self_attn.o_proj.weight
    assert torch.equal(bridge.blocks[0].attn.o.original_component.weight, expected)


@pytest.mark.parametrize("family", [*(name for name in tiny.FAMILIES if name != "olmo2"), "gptj"])
@torch.no_grad()
def test_weights_can_be_edited_and_processed(checkpoint, family):
    model = interp.load_model(checkpoint(family), device="cpu")
    weights = list(model.parameters())
    originals = [weight.clone() for weight in weights]
    for weight in weights:
        weight.mul_(2)
    assert all(torch.equal(weight, 2 * original) for weight, original in zip(weights, originals, strict=True))

    for weight in weights:
        weight.div_(2)
    before = model("12+34=46").log_softmax(-1)
    model.process_weights_()
    torch.testing.assert_close(model("12+34=46").log_softmax(-1), before, atol=1e-3, rtol=0)
    with pytest.warns(InterpWarning, match="processed"):
        after = interp.logits(model, ["12+34=46"]).log_softmax(-1)
    torch.testing.assert_close(after, before[:, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["olmo2", "olmo3", "gpt_oss"])
@torch.no_grad()
def test_processing_leaves_out_what_would_change_predictions(name, tmp_path):
    model = interp.load_model(zoo.save(name, tmp_path), device="cpu")
    before = model("12+34=46").log_softmax(-1)
    model.process_weights_(True, True, True)
    torch.testing.assert_close(model("12+34=46").log_softmax(-1), before, atol=1e-3, rtol=0)


def test_processing_that_changes_predictions_even_so_raises(model):
    own = copy.deepcopy(model)
    own.ln_final.eps = 100.0  # the norm that takes its place has the config's
    with pytest.raises(ModelError, match="processing has moved the log-probabilities"):
        own.process_weights_()


@torch.no_grad()
def test_a_heads_keys_and_values_can_be_edited_where_heads_are_not_grouped(checkpoint):
    model, hf = interp.load_model(checkpoint("llama2"), device="cpu"), tiny.hugging_face(checkpoint("llama2"))
    model.blocks[0].attn.W_V[1], model.blocks[0].attn.W_K[2] = 0, 0
    hf.model.layers[0].self_attn.v_proj.weight[8:16], hf.model.layers[0].self_attn.k_proj.weight[16:24] = 0, 0
    assert tiny.relative_error(interp.logits(model, ["12+34="]), hf(model.to_tokens("12+34=")).logits[:, -1]) < 1e-4


def test_loading_is_the_same_under_autocast(tmp_path):
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(InterpWarning, match="TransformerBridge"):
        assert interp.load_model(zoo.save("qwen3_moe", tmp_path), device="cpu").W_E.dtype == torch.float32


def test_a_model_with_a_vision_tower_starts_no_installer(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(subprocess, "check_call", started.append)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    words, sizes = tiny.tokenizer("digits"), {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    text = sizes | {"num_hidden_layers": 2, "head_dim": 8, "num_key_value_heads": 2, "vocab_size": len(words) + 3}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    with pytest.warns(InterpWarning, match="TransformerBridge"):
        model = interp.load_model(tmp_path, device="cpu")
    expected = tiny.hugging_face(tmp_path)(torch.tensor([words.encode("12+34")])).logits[:, -1]
    torch.testing.assert_close(interp.logits(model, ["12+34"]), expected, atol=1e-4, rtol=0)
    assert not started


def test_missing_weights_are_not_made_up(folder):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items() if k != "model.norm.weight"}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match="lacks weights"):
        interp.load_model(folder)


def test_a_missing_tokenizer_is_named(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        interp.load_model(folder)


@pytest.mark.parametrize("config", [BertConfig(), BertConfig(architectures=["BertForMaskedLM"]), T5Config()])
def test_a_model_that_is_not_causal_is_refused(tmp_path, config):
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="not a causal language model"):
        interp.load_model(tmp_path)


def test_a_model_too_large_is_refused_before_its_weights_are_read(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 2**16, "intermediate_size": 2**24}))
    with pytest.raises(ModelError, match=r"needs \d+\.\d GB"):
        interp.load_model(folder)


def test_other_mistakes(tmp_path):
    with pytest.raises(ModelError, match="not cached, and HF_HUB_OFFLINE is set"):
        interp.load_model("some/model")
    with pytest.raises(ModelError, match=r"no config\.json"):
        interp.load_model(tmp_path)
    with pytest.raises(InputError, match="did you mean 'bfloat16'"):
        interp.load_model(dtype="bf16")
    with pytest.raises(InputError, match="not available"):
        interp.load_model(device="cuda:99")
    with pytest.raises(InputError, match="GPUs"):
        interp.load_model(device="cpu", n_devices=2)
