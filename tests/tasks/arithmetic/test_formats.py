"""Padded, signed and reversed numbers, as adders trained from scratch see them."""

import pytest
from hypothesis import given, strategies as st
from planted import PROBLEMS, SCRATCH_TEMPLATE, scratch_adder

import interp
from interp import Feature, InputError, Problem, patching
from interp.tasks.arithmetic.notation import Notation
from interp.tasks.arithmetic.problem import problem_in

FORMAT = {"template": SCRATCH_TEMPLATE}
CARRY = Feature.carry("ones")
TRAIN, TEST = interp.split_problems(PROBLEMS)


@pytest.fixture(scope="module")
def adder():
    return scratch_adder()


@pytest.mark.parametrize(
    ("template", "problem", "text", "answer"),
    [
        ("{a:06}+{b:06}={answer:+08}", Problem(133357, 182243), "133357+182243=", "+0315600"),
        ("{a:03d}+{b:03d}={answer:+05d}", Problem(7, 52, "-"), "007-052=", "-0045"),
        ("${a}+{b}={answer:reversed}$", Problem(128, 372), "$128+372=", "005$"),
        ("{a:reversed} - {b:03:reversed} = {answer:reversed}", Problem(12, 45, "-"), "21 - 540 = ", "-33"),
        ("{a:02}+{b:02} is", Problem(1, 2), "01+02 is", " 3"),
    ],
)
def test_formats_by_hand(template, problem, text, answer):
    prompt = problem.prompt(template)
    assert (prompt.text, prompt.answer, prompt.group) == (text, answer, problem.operands)
    assert problem_in(text + answer, template) == problem


@given(st.integers(-(10**6), 10**6), st.sampled_from(["", "+", "09", "+09"]), st.booleans())
def test_a_number_is_written_as_python_does_and_read_back_with_every_digit_named(number, spec, reverse):
    notation = Notation.parse(spec + ":reversed" if reverse else spec)
    written = notation.write(number)
    sign = format(number, spec).rstrip("0123456789")
    assert written == sign + format(number, spec).removeprefix(sign)[:: -1 if reverse else 1]
    assert notation.read(written + "\n1") == number
    for place, (start, end) in notation.spans(number, 0).items():
        assert written[start:end] == (
            sign if place == "sign" else str(abs(number) // 10 ** interp.PLACES.index(place) % 10)
        )


@pytest.mark.parametrize(("spec", "text"), [("+04", "0012"), ("04", "12"), ("reversed", "0120"), ("03", "?")])
def test_a_number_in_another_notation_is_not_read(spec, text):
    assert Notation.parse(spec).read(text) is None


@pytest.mark.parametrize(
    ("template", "problem", "message"),
    [
        ("{a}+{b}={answer:02}", Problem(99, 99), "too wide"),
        ("{a:>3}+{b}=", Problem(1, 2), "cannot be written"),
        ("{answer}={a}+{b}", Problem(1, 2), "must be the last"),
        ("{a}-{b}=", Problem(50, 20), "cannot show"),
        ("{b}+{a}=", Problem(50, 8, "-"), "b minus a"),
    ],
)
def test_a_template_that_would_mislead_is_refused(template, problem, message):
    with pytest.raises(InputError, match=message):
        problem.prompt(template)


def test_every_digit_has_its_position_and_its_slot(adder):
    table = interp.tokens(adder, Problem(23, 5), **FORMAT)
    assert "".join(table.token) == "23+05=+82"
    assert table.label[:8].tolist() == "a.tens a.ones op b.tens b.ones last answer.ones answer.tens".split()  # noqa: SIM905
    for slot, token in (("answer.sign", "+"), ("answer.ones", "8"), ("answer.tens", "2")):
        assert adder.to_string(interp.logits(adder, [Problem(23, 5)], at=slot, **FORMAT).argmax(-1)) == token


def test_answers_are_read_in_the_templates_notation(adder):
    problems = [*TEST, Problem(3, 4), Problem(5, 5)]
    assert interp.answers(adder, problems, **FORMAT) == [problem.answer for problem in problems]
    assert all(interp.solves(adder, problems, **FORMAT))
    forwards = {"template": SCRATCH_TEMPLATE.replace(":reversed", "")}
    assert interp.solves(adder, [Problem(23, 45), Problem(11, 22)], **forwards) == [False, True]


def test_a_fixed_width_answer_is_right_whatever_follows(planted):
    end = planted.model.W_pos[4 if planted.model.cfg.model_name == "threes" else 7]
    with patching.apply(planted.model, patching.Ablate(layers=4, at="all", kind="zero", subspace=end)):
        for template, solved in (("{a}+{b}={answer}", False), ("{a}+{b}={answer:02}", True)):
            assert interp.solves(planted.model, [Problem(23, 45)], template=template) == [solved]


@pytest.mark.parametrize("whole_answer", [False, True])
def test_the_carry_is_swapped_at_its_slot_in_a_reversed_answer(adder, planted, whole_answer):
    directions = [planted.direction("real"), planted.direction("decoy")]
    pairs = interp.feature_pairs(TEST, CARRY, 20)
    table = patching.interchange(adder, pairs, CARRY, directions=directions, whole_answer=whole_answer, **FORMAT).table
    assert table.counterfactual.tolist() == [0, 0, 1, 0, 0] + [0] * 5 and set(table.n) == {20}


def test_errors_are_measured_on_the_number_and_not_on_its_spelling(adder, planted):
    table = patching.ablate(adder, TEST, subspace=planted.real, layers=2, at=CARRY.at, **FORMAT).table
    assert set(table.query("direction == 'subspace'").one_carry_off) == {1}


@pytest.mark.parametrize(
    ("study", "finding"),
    [
        ("accuracy", "100% of 900"),
        ("patching", "reaches its answer position at layer 1"),
        ("lens", "starts with the same token"),
        ("heads", "layer 1, head 1"),
        ("carry-swap", "Swapping the ones carry"),
    ],
)
def test_studies_follow_the_format(adder, study, finding):
    result = interp.run_study(study, adder, interp.Settings(problems=PROBLEMS, pairs=24, probe_seeds=1, **FORMAT))
    assert finding in result.findings[0]
    if study == "heads":  # the ones digit, which is written first, must not be what the pairs differ in
        assert result.tables["blocks"].query("layer == 2 and site == 'mlp_out'").effect.item() == pytest.approx(
            1, abs=0.01
        )


def test_text_outside_a_small_vocabulary_is_refused(adder):
    with pytest.raises(InputError, match="cannot spell 'Calculate"):
        interp.capture(adder, [Problem(1, 2)])
    with pytest.raises(InputError, match="each once"):
        interp.character_tokenizer("0120")


def test_padding_is_a_digit_that_pairs_can_change(adder):
    tens, problems = Feature.operand_digit("b", "tens"), [Problem(23, 5), Problem(41, 36), Problem(12, 14)]
    assert not [pair for pair in interp.feature_pairs(problems, tens, 6) if Problem(23, 5) in pair]
    pairs = interp.feature_pairs(problems, tens, 6, **FORMAT)
    table = patching.interchange(adder, pairs, tens, directions=["full"], layers=0, **FORMAT).table
    assert (
        (Problem(23, 5), Problem(41, 36)) in pairs and table.counterfactual.item() == 1 and table.n.item() == len(pairs)
    )
    assert (
        len(interp.digit_pairs([Problem(5, 46)], "tens", 9, **FORMAT)) == 4
    )  # 15 to 45; past that the sum is too wide
