"""One rule reads every reply, so no two scorers disagree about one."""

import random

import pytest
import tiny
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp
from interp import Problem, Prompt, patching
from interp.studies.number_line import next_token
from interp.tasks.replies import Number, Text

TEMPLATE = "{a}+{b}="

NUMBERS = [
    ("1234", 1234),
    (" 12340.", 12340),
    ("1234, so", 1234),
    ("1234. Next", 1234),
    ("1234.00", 1234),
    ("1234.5", None),
    ("1234,5", None),
    ("1234/2", None),
    ("1234,1235,1236", 1234),
    ("1234 567", 1234),
    ("-1234", -1234),
    ("\N{MINUS SIGN}1234", -1234),
    *((f"1{separator}234", 1234) for separator in (",", "{,}", "\\,", "'", "_", " ", "\u2009", "\u00a0", "\u202f")),
    ("1{,}23", None),
    ("\n\n**1,234**", 1234),
    ("$\\boxed{1234}$", 1234),
    ("The answer is 1234.", 1234),
    ("1000 + 234 = 1234", 1234),
    ("1,000+234=1,244", 1244),
    ("234 plus 1000 equals 1234", 1234),
    ("The sum of 1000 and 234 is 1234", 1234),
    ("1000 + 234", None),
    ("1000 + 234 = ?", None),
    ("1000\n", 1000),
    ("<think>1000 and 5</think>\n\n1234", 1234),
    ("Then 1234", None),
    ("?", None),
]


@pytest.mark.parametrize(("reply", "number"), NUMBERS)
def test_a_number_is_read_whole_and_never_too_early(reply, number):
    rule = Number(1234, operands=(1000, 234))
    assert rule.read(reply, ended=True).number == number
    for start in (reply[:n] for n in range(len(reply) + 1)):
        assert rule.judge(start, ended=False) in (None, number == 1234), start
        assert (early := rule.read(start, ended=False)) is None or early.number == number, start


def test_a_space_groups_no_digits_of_a_short_answer():
    assert Number(579).read("579 123+456=", ended=True).number == 579


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (" no", [" no", "no.", "\n no, sir", " no - never", " no'"], [" not", " no-one", " no2", " n", " nó"]),
        ("can", ["can "], ["can't"]),
        ("x=7", ["x=7.", "x=7, y"], ["x=7.5", "x=70"]),
        ("北京", ["北京是"], ["北海"]),
        ("\n", ["\n\n"], [" \n"]),
    ],
)
def test_a_word_ends_where_no_letter_follows(answer, right, wrong):
    for reply in right + wrong:
        assert Text(answer).judge(reply, ended=True) is (reply in right), reply
        assert all(Text(answer).judge(reply[:n], ended=False) in (None, reply in right) for n in range(len(reply) + 1))


class Reciter:
    """A model that writes a set reply, whatever the prompt says, since it goes by position alone."""

    def __init__(self, kind):
        self.words = tiny.tokenizer(kind)
        shape = {"n_layers": 1, "d_model": 96, "d_head": 2, "n_heads": 1, "n_ctx": 96, "d_vocab": len(self.words)}
        cfg = HookedTransformerConfig(**shape, attn_only=True, normalization_type=None, device="cpu")
        self.model = HookedTransformer(cfg).requires_grad_(False)
        self.model.tokenizer = self.words
        for weight in self.model.parameters():
            weight.zero_()
        self.model.W_pos[:] = torch.eye(96)

    def replying(self, prompt, pieces):
        """Each piece is tokenised alone, so that one text can be written in several ways."""
        start = (interp.tokens(self.model, prompt, template=TEMPLATE).part == "prompt").sum() - 1
        tokens = [token for piece in pieces for token in self.words.encode(piece)] + [self.words.eos_token_id]
        self.model.W_U.zero_()
        self.model.W_U[range(start, start + len(tokens)), tokens] = 1
        return self.model


def test_no_two_scorers_disagree_about_a_reply():
    rng, reciters, seen = random.Random(0), [Reciter(kind) for kind in ("digits", "threes", "spaced")], set()
    problem = Problem(1000, 234)
    options = {"template": TEMPLATE}
    harmless = {"site": "attn_out", "layers": 1, "at": "all", "kind": "zero"}
    for reply, number in rng.sample(NUMBERS, 8):
        reciter = rng.choice(reciters)
        cuts = sorted(rng.sample(range(len(reply) + 1), 2))
        model = reciter.replying(problem, [reply[: cuts[0]], reply[cuts[0] : cuts[1]], reply[cuts[1] :]])
        assert interp.answers(model, [problem], **options) == [number], reply

        variants = {"none": [], "edit": [patching.Ablate(**harmless)]}
        verdicts = interp.solves(model, [problem, problem.prompt(TEMPLATE)], **options)
        verdicts += patching.measure(model, [problem], variants, metric="accuracy", **options).table.value.tolist()
        verdicts += patching.ablate(model, [problem], **harmless, **options).tables["problems"].correct.tolist()
        usable = patching.usable_pairs(model, [(problem, problem)], **options)
        verdicts.append(not usable.unsolved)
        assert set(verdicts) == {number == 1234}, reply

        (as_fed,) = interp.solves(model, [problem], exact_tokens=True, **options)
        assert as_fed == bool(usable.pairs) and (not as_fed or reply.startswith("1234")), reply
        seen.add((number == 1234, as_fed))
    assert seen == {(True, True), (True, False), (False, False)}


@pytest.mark.parametrize(("reply", "n_next"), [("21.", 1), ("20 + 1 = 21.", 0)])
def test_an_answer_after_a_restated_sum_is_right_but_is_not_the_next_token(reply, n_next):
    prompt = Prompt("20 + 1 = ", answer="21")
    model = Reciter("digits").replying(prompt, [reply])
    assert interp.solves(model, [prompt]) == [True]
    settings = interp.Settings(items="20..29")
    follows = next_token.what_follows(model, settings, [Prompt(f"{n} + 1 = ") for n in range(20, 30)], bos=False)
    assert follows["number_next"] == 1 and follows["solved"] == n_next / 10  # all get the reply that suits 20


def test_a_swap_decodes_by_the_same_rule():
    base, source = Prompt("A:", answer="no"), Prompt("B:", answer="yes")
    feature = interp.Feature("word", lambda prompt: prompt.answer, at="last")
    for reply, kept in (("no.", 1), (" no", 1), ("not", 0), ("no-one", 0)):
        model = Reciter("digits").replying(base, [reply])
        table = patching.interchange(model, [(base, source)], feature, directions=["full"], whole_answer=True).table
        assert set(table.base) == {kept} == set(interp.solves(model, [base]))


def test_a_sweep_scores_accuracy_by_the_same_rule():
    pair, options = (Problem(1, 2), Problem(3, 4)), {"layers": 0, "at": "a", "min_gap": 0, "template": TEMPLATE}
    for reply, accuracy in (("7.5", 0), ("7.0", 1), ("3+4=7", 1)):
        model = Reciter("digits").replying(pair[1], [reply])
        # The two runs must differ in their logits, so a head brings a little of the first token to every position.
        attention, (one, three) = model.blocks[0].attn, model.tokenizer.encode("13")
        model.W_E[one, 95], model.W_E[three, 95] = -0.1, 0.1
        attention.W_V[0, 95, 0], attention.W_O[0, 0, 3] = 1, 1
        assert patching.sweep(model, [pair], metric="accuracy", **options).table.accuracy.item() == accuracy


def test_an_edit_goes_on_acting_while_a_reply_is_finished():
    problem = Problem(3, 4)
    model = Reciter("digits").replying(problem, ["7.5"])
    no_five = patching.Ablate(layers=1, at="all", kind="zero", subspace=model.W_pos[5])
    table = patching.measure(model, [problem], {"none": [], "cut": no_five}, metric="accuracy", template=TEMPLATE).table
    assert table.value.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("reply", "accuracy", "said"),
    [
        ("25+61=86", 1, "solves 1 of 1 problems, but not in the tokens"),
        ("Adding them gives 86.", 0, "answers in prose"),
        ("25+61=96", 0, "cannot add"),
    ],
)
def test_a_model_that_answers_later_is_not_said_to_be_unable(reply, accuracy, said):
    problem = Problem(25, 61)
    model = Reciter("digits").replying(problem, [reply])
    result = interp.run_study("accuracy", model, interp.Settings(problems=[problem], template=TEMPLATE))
    assert result.table.accuracy.item() == accuracy and said in result.findings[0]


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("**12** + **31** = **43**", 43),
        ("$12$ + $31$ = $43$", 43),
        ("12 added to 31 is 43.", 43),
        ("12\n  + 31\n = 43\n", 43),
        ("12 + 31 = 10 + 30 + 2 + 1 = 43\n", 43),
        ("12 + 31 = 43\n- 5 more", 43),
        ("31 \N{EN DASH} 12 = 19\n", 19),
        ("12 m\xe1s 31 es 43", None),
        ("12\nCalculate: 31+5 = 36", 12),
        ("12 apples.", 12),
    ],
)
def test_a_restated_sum_is_read_at_its_result_or_not_at_all(reply, number):
    rule = Number(43, (12, 31))
    assert rule.read(reply, True).number == number
    while_writing = (rule.read(reply[:end], False) for end in range(len(reply) + 1))
    assert {reading.number for reading in while_writing if reading is not None} <= {number}
