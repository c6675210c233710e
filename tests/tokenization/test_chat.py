"""Chat templates, stop tokens, and tokenizers that are unlike the usual ones."""

import datetime
from itertools import pairwise
from unittest import mock

import pytest
import tiny
import torch
import zoo
from tokenizers import processors
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformers import PreTrainedTokenizerFast

import interp
from interp import Problem, Prompt, patching

PROBLEM = Problem(3, 4)
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def reciting(folder, words, chain, stops=None):
    """A model that follows each token of `chain` with the next."""
    hf = tiny.hugging_face(zoo.save("llama", folder, words)).requires_grad_(False)
    for weight in hf.parameters():
        weight.mul_(1e-3 if weight.ndim == 2 else 1)
    for i, (now, then) in enumerate(pairwise(words.encode(text)[0] for text in chain)):
        hf.model.embed_tokens.weight[now, i], hf.lm_head.weight[then, i] = 1, 2
    hf.generation_config.eos_token_id = stops or 1
    hf.save_pretrained(folder)
    return interp.load_model(folder, device="cpu")


def chatting(template):
    words = tiny.tokenizer("digits")
    words.add_tokens(["<think>", "</think>", "<end>"])
    words.chat_template = template
    return words


def fed(model, prompt=PROBLEM):
    table = interp.tokens(model, prompt, chat=True)
    return tuple(model.tokenizer.decode(table.id[table.part == part].tolist()) for part in ("prompt", "answer"))


def test_decoding_stops_at_the_checkpoints_own_tokens(tmp_path):
    words = chatting(TURNS)
    stops = [1, words.convert_tokens_to_ids("<end>"), words.convert_tokens_to_ids("7")]  # no digit ever ends a text
    model = reciting(tmp_path, words, ["=", "7", "<end>", "8", "9"], stops)
    assert interp.generate(model, ["3+4="]) == ["7"] and interp.answers(model, [PROBLEM], template="{a}+{b}=") == [7]


def test_a_dated_template_is_the_same_on_any_day(tmp_path):
    model = reciting(tmp_path, chatting("{{ strftime_now('%d %b %Y') }}" + TURNS), [])
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2031, 5, 3)
        assert fed(model)[0].startswith("26 Jul 2024<user>")
    model.tokenizer.chat_template = "{% set year = '%Y' %}{{ strftime_now(year) }}" + TURNS
    assert fed(model)[0].startswith("2024<user>")


@pytest.mark.parametrize(
    ("generation_prompt", "reply", "ending", "answer"),
    [
        ("<bot>", "<bot>", "<bot>", "7"),
        ("", " ", "", " 7"),  # Mistral and Llama 2
        ("<bot>", "<bot><final>", "<bot><final>", "7"),  # gpt-oss
        ("<bot>{{ '<think></think>' if enable_thinking is false }}", "<bot>", "<bot><think></think>", "7"),  # Qwen 3
        ("<bot>{{ '<think>\n' }}", "<bot>", "<bot><think>\n\n</think>\n\n", "7"),  # DeepSeek R1
        ("<bot>[THINK]", "<bot>", "<bot>[THINK][/THINK]", "7"),
    ],
)
def test_the_answer_comes_where_a_replys_content_does(model, monkeypatch, generation_prompt, reply, ending, answer):
    turns = "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else '" + reply + "' + m.content }}"
    template = turns + "{% endfor %}{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    assert fed(model) == ("[Calculate: 3+4 = ]" + ending, answer)


def test_a_reply_that_opens_with_a_space_is_solved(tmp_path):
    template = "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
    model = reciting(tmp_path, chatting(template), ["]", " ", "7", "</s>"])
    assert interp.solves(model, [PROBLEM], chat=True) == [True] and interp.answers(model, [PROBLEM], chat=True) == [7]
    assert interp.logit_lens(model, [PROBLEM], layers=2, chat=True).table.top1.item() == 1


def test_a_model_that_thinks_unasked_is_read_after_its_thought(tmp_path):
    model = reciting(tmp_path, chatting(TURNS + "<assistant>"), [">", "<think>", "3", "</think>", "7", "</s>"])
    assert interp.answers(model, [PROBLEM], chat=True) == [7] and interp.solves(model, [PROBLEM], chat=True) == [True]
    assert interp.solves(model, [PROBLEM], chat=True, exact_tokens=True) == [False]


def test_a_thought_that_never_ends_is_refused(tmp_path):
    model = reciting(tmp_path, chatting(TURNS + "<assistant>"), [">", "<think>", "h", "h"])
    model.cfg.n_ctx = 48
    for function in (interp.answers, interp.solves):
        with pytest.raises(interp.ModelError, match="has not closed it"):
            function(model, [PROBLEM], chat=True)


@pytest.mark.parametrize("kind", ["digits", "spaced"])
def test_trimmed_offsets_name_the_same_tokens(tmp_path, kind):
    plain, trimming = tiny.tokenizer(kind), tiny.tokenizer(kind)
    trimming.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    models = [reciting(tmp_path / str(i), words, []) for i, words in enumerate((plain, trimming))]
    assert models[1].tokenizer("1 ", return_offsets_mapping=True).offset_mapping[-1] == (2, 2)
    for prompt in ("12 + 3 = ", "  1  ", Prompt.marked("1 +[ 2]  3"), Prompt.marked("[1 = ]2")):
        assert interp.tokens(models[0], prompt).equals(interp.tokens(models[1], prompt))


@pytest.mark.parametrize("kind", ["bytes", "characters"])
@torch.no_grad()
def test_a_tokenizer_with_no_special_tokens_works_in_direct_calls(tmp_path, kind):
    words = PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer("digits").backend_tokenizer)
    words = words if kind == "bytes" else interp.character_tokenizer("0123456789+=")
    hf = tiny.hugging_face(zoo.save("llama", tmp_path, words))
    model, texts = interp.load_model(tmp_path, device="cpu"), ["10+2=", "1+2="]
    expected = [hf(torch.tensor([words.encode(text)])).logits[0] for text in texts]
    torch.testing.assert_close(model(texts[0])[0], expected[0])
    if kind == "bytes":  # a vocabulary of characters has no token to spare for padding
        torch.testing.assert_close(model(texts)[1, :4], expected[1])
    torch.testing.assert_close(interp.logits(model, texts), torch.stack([one[-1] for one in expected]))
    with patching.apply(model, patching.Steer(layers=1, vector=torch.ones(32))):
        torch.testing.assert_close(model(texts[0])[:, -1], interp.logits(model, texts[:1]))


def test_a_model_that_is_given_a_character_tokenizer_takes_text():
    cfg = HookedTransformerConfig(n_layers=1, d_model=16, d_head=8, n_ctx=8, act_fn="relu", device="cpu")
    toy = HookedTransformer(cfg, interp.character_tokenizer("0123456789+="))
    assert toy.to_tokens(["1+2=", "3+0="]).tolist() == [[1, 10, 2, 11], [3, 10, 0, 11]] and toy.cfg.d_vocab == 12
    torch.testing.assert_close(toy("1+2=")[:, -1], interp.logits(toy, ["1+2="]))
    with pytest.raises(interp.InputError, match="no token to pad with"):
        toy(["1+2=", "11+2="])


def test_whatever_a_tokenizer_puts_first_is_fed(tmp_path):
    words = tiny.tokenizer("digits")
    marks = [("<s>", 0), ("</s>", 1)]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(single="</s> <s> $A", special_tokens=marks)
    model = reciting(tmp_path, words, [])
    assert interp.tokens(model, "12").id.tolist() == words.encode("12") == [1, 0, *words.encode("12")[2:]]
    assert interp.tokens(model, "12", bos=False).token.tolist() == ["1", "2"]


def test_a_chat_does_not_start_with_a_bos_that_the_checkpoint_lacks(tmp_path):
    words = chatting("{{ bos_token }}" + TURNS)
    words.bos_token = None
    model = interp.load_model(zoo.save("llama", tmp_path, words), device="cpu")
    assert interp.tokens(model, "3+4", chat=True).id.tolist() == words.encode("<user>3+4<assistant>")


@pytest.mark.parametrize("leading", ["</s>", "<s> </s>"])
@torch.no_grad()
def test_a_direct_call_has_its_names_whatever_tokens_come_first(tmp_path, leading):
    words = tiny.tokenizer("digits")
    marks = [("<s>", 0), ("</s>", 1)]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{leading} $A", special_tokens=marks)
    model = interp.load_model(zoo.save("llama", tmp_path, words), device="cpu")
    with patching.apply(model, patching.Steer(layers=1, at="a", vector=torch.arange(32.0))):
        assert tiny.relative_error(model("Calculate: 3+4 = ")[:, -1], interp.logits(model, [PROBLEM])) < 1e-4
