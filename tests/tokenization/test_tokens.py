import contextlib

import planted
import pytest
import tiny
import torch
from hypothesis import given, strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import interp
from interp import InputError, Problem, Prompt
from interp.models.model import Context
from interp.tokenization.encoding import Encoder, encode


def tokens_at(model, prompt, at, shift=0, **format):
    (encoded,) = encode(model, [prompt], **format)
    return [model.tokenizer.decode([encoded.tokens[i + shift]]) for i in encoded.positions(at)]


@pytest.mark.parametrize(
    ("family", "a", "a_tens", "answer", "answer_tens"),
    [
        ("qwen3", list("1278"), "7", list("1423"), "2"),
        ("llama2", list("1278"), "7", list("1423"), "2"),
        ("llama3", ["127", "8"], "127", ["142", "3"], "142"),
    ],
)
def test_positions_and_gold_tokens(load, family, a, a_tens, answer, answer_tens):
    model, problem = load(family), Problem(1278, 145)
    assert [tokens_at(model, problem, at) for at in ("a", "a.tens", "op", "equals")] == [a, [a_tens], ["+"], ["="]]
    assert tokens_at(model, problem, "answer", shift=1) == answer
    assert tokens_at(model, problem, "answer.tens", shift=1) == [answer_tens]
    (encoded,) = encode(model, [problem])
    assert encoded.positions("answer.thousands") == encoded.positions("last") == encoded.positions(-1)
    assert list(encoded.tokens) == model.tokenizer.encode("Calculate: 1278+145 = 1423")


def test_a_tokenizer_that_merges_the_trailing_space(load):
    model, problem = load("gpt2"), Problem(278, 145)
    for options in ({}, {"template": "{a} + {b} ="}, {"template": "{a} + {b} = {answer}"}):
        assert tokens_at(model, problem, "last", **options) == ["="]
        assert tokens_at(model, problem, "answer.tens", shift=1, **options) == [" 423"]
    prompt = Prompt("Then 12 and ", {"end": "and "}, answer="34", answer_spans={"last": "4"})
    assert tokens_at(model, prompt, "end") == list("and") and tokens_at(model, prompt, "answer.last", shift=1) == [
        " 34"
    ]
    assert interp.tokens(model, prompt).id.tolist() == model.tokenizer.encode("Then 12 and 34")
    assert tokens_at(model, "Then 12 and ", "last") == [" "]  # with no answer, a text is fed as it is


def test_a_space_that_joins_only_a_minus_sign_is_left_to_negative_answers():
    words = tiny.tokenizer("digits")
    words.add_tokens([" -"])
    problems = [Problem(5, 3, "-"), Problem(5, 8, "-")]
    encoded = list(map(Encoder(words, (), Context(64), len(words), len(words), {}).encode, problems))
    assert [words.decode(one.answer) for one in encoded] == ["2", " -3"]
    assert [list(one.tokens) for one in encoded] == [words.encode(f"Calculate: {p} = {p.answer}") for p in problems]


def test_a_captured_state_does_not_give_away_the_sign(checkpoint):
    model = interp.load_model(checkpoint("qwen3"), device="cpu")
    model.tokenizer = tiny.tokenizer("digits")
    model.tokenizer.add_tokens([" -"])
    model.cfg.d_vocab = model.cfg.d_vocab_out = len(model.tokenizer)
    model.embed.W_E.data = torch.cat([model.W_E, model.W_E[:1] + 1])
    problems = [Problem(5, 3, "-"), Problem(5, 8, "-")]
    acts = interp.capture_each(model, problems, ["last", "answer.ones"], layers=0)
    assert torch.equal(*acts["last"].values[0]) and not torch.equal(*acts["answer.ones"].values[0])


def test_one_token_of_a_part_has_a_name(model):
    assert [tokens_at(model, Problem(278, 145), at) for at in ("a[0]", "b[-1]", "b[1]")] == [["2"], ["5"], ["4"]]
    with pytest.raises(InputError, match="'a' has 3 token"):
        tokens_at(model, Problem(278, 145), "a[3]")


def test_text_that_the_tokenizer_cannot_spell_is_refused():
    core = Tokenizer(models.WordLevel({"?": 0, "one": 1}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=core, unk_token="?"), (), Context(8), 2, 2, {})
    assert encoder.encode("one ?").tokens == (1, 0)
    with pytest.raises(InputError, match="cannot spell 'one two'"):
        encoder.encode("one two")


def test_sentencepieces_leading_space_is_not_part_of_the_number(load):
    assert len(interp.tokens(load("llama2"), "42")) == 4
    assert tokens_at(load("llama2"), "42", "target") == ["4", "2"]


def test_a_repeated_number_is_found_by_offset(model):
    assert encode(model, [Prompt.marked("1 + [1] + 1")])[0].positions("target") == (4,)
    assert [encode(model, [Problem(1, 1)], template="1 {a}+{b}=")[0].positions(n) for n in "ab"] == [(2,), (4,)]


@pytest.mark.parametrize(("family", "own"), [("qwen3", 0), ("llama3", 1)])
def test_bos_follows_the_checkpoint_and_is_never_doubled(load, family, own):
    model = load(family)
    assert interp.tokens(model, "42").id.tolist() == model.to_tokens("42")[0].tolist()
    for chat, default in ((False, own), (True, 1)):
        for bos, count in ((None, default), (True, 1), (False, 0)):
            assert interp.tokens(model, Problem(1, 1), bos=bos, chat=chat).id.tolist().count(0) == count
            assert interp.capture(model, ["42"], bos=bos, chat=chat).meta["bos"] == bool(count)
    assert interp.tokens(model, "<s>42", bos=True).id.tolist().count(0) == 1


def test_chat_positions_are_in_the_users_turn(model):
    (encoded,) = encode(model, [Problem(1, 1)], chat=True, template="{a}+{b} = ")
    assert model.tokenizer.decode(encoded.tokens) == "<s>Solve 1+1 = 2.\nuser: 1+1 =\nassistant:\n2"
    assert model.tokenizer.decode(encoded.tokens[: encoded.positions("a")[0]]).endswith("user: ")


def test_pooling_covers_the_targets_tokens(model):
    each = interp.capture_each(model, ["is 12"], [3, 4])
    mean = interp.capture(model, [Prompt.marked("is [12]!")], pooling="mean").values
    torch.testing.assert_close(mean, (each[3].values + each[4].values) / 2)
    torch.testing.assert_close(interp.capture(model, [Prompt.marked("is [12]!")]).values, each[4].values)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([Problem(12, 3)], {"at": "a.ten"}, "did you mean 'a.tens'"),
        ([Problem(12, 3)], {"at": "b.tens"}, "unknown position"),
        (["1"], {"at": 5}, "positions 0 to 0"),
        (["1"], {"site": "resid_pos"}, "did you mean 'resid_post'"),
        (["1"], {"site": "result"}, "switched off"),
        (["1"], {"layers": [9]}, "nearest is 3"),
        (["1"], {"site": "mlp_out", "layers": 0}, "layers 1 to 3"),
        (["1"], {"templat": "x"}, "did you mean 'template'"),
        (["1" * 300], {}, "context holds 256"),
        ([], {}, "empty"),
        ([""], {}, "empty"),
        ("12", {}, "must be a list"),
    ],
)
def test_bad_input_is_named(model, prompts, options, message):
    with pytest.raises(InputError, match=message):
        interp.capture(model, prompts, **options)


@given(st.text(max_size=30), st.text(max_size=12) | st.integers() | st.sampled_from(["a", "op", "target", "answer"]))
def test_any_text_and_position_resolve_or_are_refused(model, text, at):
    for prompt in (text, Problem(12, 345)):
        with contextlib.suppress(interp.InterpError):
            (encoded,) = encode(model, [prompt], template=text + "{a}" + text + "{b}{sum}")
            assert set() < set(encoded.positions(at)) <= set(range(len(encoded.tokens)))


@pytest.mark.real
@pytest.mark.slow
def test_an_answer_that_lacks_its_leading_space_is_refused(pretrained):
    model = pretrained("openai-community/gpt2")
    with pytest.raises(InputError, match="Start it with a space"):
        interp.tokens(model, interp.Prompt("Tom left because", answer="he"))
    for meant in ({"answer": " he"}, {"answer": "he", "open_ended": False}):
        interp.tokens(model, interp.Prompt("Tom left because", **meant))


@pytest.mark.parametrize("characters", ["abc", "abc "])
def test_a_model_of_characters_takes_an_answer_with_no_space(characters):
    model = planted.scratch_adder()
    model.tokenizer = interp.character_tokenizer(characters)
    (encoded,) = encode(model, [Prompt("abc", answer="cba")])
    assert list(encoded.answer) == [2, 1, 0]
