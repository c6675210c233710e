"""Text is split as the checkpoint's tokenizer.json splits it, whichever class transformers picks."""

import json
import shutil

import pytest
import tiny
import zoo
from tokenizers import Tokenizer, pre_tokenizers
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

import interp
from interp import InterpWarning, ModelError

TEXT = "So 31415 + 926=\n\n53"


def save(folder, named, kind="threes", bos=False, **settings):
    """A checkpoint whose tokenizer config names a class, as transformers 4 wrote it."""
    zoo.save("llama", folder, tiny.tokenizer(kind, bos))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named, **settings}))
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


def toy(tokenizer):
    cfg = HookedTransformerConfig(n_layers=1, d_model=16, d_head=8, n_ctx=64, act_fn="gelu", device="cpu")
    return HookedTransformer(cfg, tokenizer)


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("named", ["GPT2TokenizerFast", "Qwen2Tokenizer", "GPTNeoXTokenizer", "CohereTokenizer"])
def test_the_file_decides_and_not_the_class(tmp_path, named, bos):
    expected = save(tmp_path, named, bos=bos, bos_token="<s>", eos_token="</s>")
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) != expected
    model = interp.load_model(tmp_path, device="cpu")
    assert interp.tokens(model, TEXT).id.tolist() == model.to_tokens(TEXT)[0].tolist() == expected
    assert len(model.tokenizer) == model.cfg.d_vocab  # the class's own special tokens have no embedding
    assert interp.tokens(model, "1", chat=True).token.tolist()[:2] == ["<s>", "S"]


def test_special_tokens_that_the_config_leaves_to_the_class_are_kept(tmp_path):
    save(tmp_path, "LlamaTokenizer", "pieces")
    tokenizer = interp.load_model(tmp_path, device="cpu").tokenizer
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token) == (0, 1, None)


def test_a_checkpoint_without_the_file_is_read_by_its_class(tmp_path):
    save(tmp_path, "GPT2Tokenizer", "digits", bos_token="<s>", eos_token="</s>", unk_token="</s>")
    Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert interp.tokens(interp.load_model(tmp_path, device="cpu"), "12+3").token.tolist() == list("12+3")


@pytest.mark.parametrize("kind", ["hooked", "bridge"])
def test_a_users_model_follows_the_file_too(tmp_path, kind):
    expected = save(tmp_path, "GPT2Tokenizer", bos_token="<s>", eos_token="</s>", unk_token="</s>")
    if kind == "hooked":
        model = toy(AutoTokenizer.from_pretrained(tmp_path))
    else:
        model = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    with pytest.warns(InterpWarning, match="follows that file"):
        assert interp.tokens(model, TEXT).id.tolist() == expected
    assert model.to_tokens(TEXT, prepend_bos=False)[0].tolist() == expected


def test_a_rule_that_the_user_set_is_kept(tmp_path):
    save(tmp_path, "GPT2Tokenizer", bos_token="<s>", eos_token="</s>", unk_token="</s>")
    model = toy(AutoTokenizer.from_pretrained(tmp_path))
    model.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Digits(individual_digits=True)
    assert interp.tokens(model, "314").token.tolist() == list("314")


def test_bos_is_not_guessed_when_the_files_are_gone(tmp_path):
    tiny.tokenizer("digits").save_pretrained(tmp_path / "gone")
    own = AutoTokenizer.from_pretrained(tmp_path / "gone")
    model = toy(own)
    shutil.rmtree(tmp_path / "gone")
    with pytest.raises(ModelError, match=r"add BOS.*cannot be read"):
        interp.tokens(model, "42")
    model.tokenizer = own
    assert interp.tokens(model, "42").token.tolist() == ["4", "2"]
