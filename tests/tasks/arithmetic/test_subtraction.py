import pytest
from hypothesis import given, strategies as st

import interp
from interp import Feature, InputError, InterpWarning, Problem, patching

DIFFERENCES = interp.sample_problems(400, op="-")


@given(st.integers(0, 10**12), st.integers(0, 10**12))
def test_borrows_and_digits_match_schoolbook_subtraction(a, b):
    problem, borrow, total = Problem(a, b, "-"), 0, 0
    for place, (x, y) in enumerate(zip(f"{max(a, b):014}"[::-1], f"{min(a, b):014}"[::-1], strict=True)):
        difference = int(x) - int(y) - borrow
        borrow = int(difference < 0)
        total += borrow
        assert (problem.borrow(place), problem.digit(place)) == (borrow, difference % 10)
    assert problem.n_borrows == total


def test_borrows_by_hand():
    borrowing, plain = Problem(52, 27, "-"), Problem(68, 21, "-")
    assert (borrowing.borrow("ones"), borrowing.borrow("tens"), plain.borrow("ones")) == (1, 0, 0)
    feature = Feature.borrow("ones")
    assert (feature.at, feature.counterfactual(plain, borrowing), feature.counterfactual(borrowing, plain)) == (
        "answer.tens",
        37,
        35,
    )
    assert feature.counterfactual(Problem(21, 68, "-"), borrowing) == -37
    assert (
        feature.applies_to(plain)
        and not feature.applies_to(Problem(68, 21))
        and not feature.applies_to(Problem(21, 28, "-"))
    )
    with pytest.raises(InputError, match="subtraction only"):
        Problem(1, 2).borrow("ones")


def test_borrow_sets_are_balanced():
    problems = interp.borrow_problems(42)
    assert len(set(problems)) == 40 and min(problem.answer for problem in problems) >= 0
    assert [sum(problem.borrow(place) for problem in problems) for place in range(3)] == [20, 20, 0]


@pytest.mark.parametrize("place", [0, 1])
def test_borrow_pairs_have_three_different_outcomes(place):
    feature = Feature.borrow(place)
    pairs = interp.feature_pairs(DIFFERENCES + interp.sample_problems(100), feature, 300)
    assert len(set(pairs)) == 300 and {base.answer < 0 for base, _ in pairs} == {True, False}
    for base, source in pairs:
        numbers = [str(number) for number in (base.answer, source.answer, feature.counterfactual(base, source))]
        assert (
            len({number[-place - 2] for number in numbers}) == 3 and len({(len(n), n[0] == "-") for n in numbers}) == 1
        )
        assert sum(x != y for x, y in zip(numbers[0], numbers[2], strict=True)) == 1


def test_minimal_pairs_flip_the_borrow():
    def flipped(pairs):
        return {tuple(k for k in range(3) if base.borrow(k) != source.borrow(k)) for base, source in pairs}

    flipping, calm = (interp.digit_pairs(DIFFERENCES, "ones", 40, flip_carry=flip) for flip in (True, False))
    cascading = interp.cascade_pairs(DIFFERENCES, "tens", 20)
    assert [flipped(pairs) for pairs in (flipping, calm, cascading)] == [{(0,)}, {()}, {(0, 1)}]


@pytest.mark.parametrize("op", "+-")
def test_a_pair_can_flip_a_carry_and_keep_the_columns_digit(op):
    problems = interp.sample_problems(200, op=op, answer_digits=3)
    pairs = interp.digit_pairs(problems, "ones", 30, flip_carry=op == "+", keep_digit=True)
    assert len(pairs) == 30 and {abs(base.answer - source.answer) for base, source in pairs} == {10 if op == "+" else 0}


def test_a_feature_of_other_operators_says_why_it_has_no_pairs():
    with pytest.warns(InterpWarning, match="operators"):
        assert interp.feature_pairs(DIFFERENCES, Feature.carry("ones"), 5) == []


def test_the_causal_tests_take_subtractions(model):
    borrow = Feature.borrow("ones")
    for problems in ([p for p in DIFFERENCES if p.answer > 99], [p for p in DIFFERENCES if p.answer < -99]):
        pairs = interp.feature_pairs(problems, borrow, 12)
        result = patching.interchange(model, pairs, borrow, layers=3, directions=["full", "mean-diff"])
        own = interp.logits(model, [source for _, source in pairs], at=borrow.at).argmax(-1)
        written = result.tables["pairs"].query("direction == 'full'").written
        assert [
            interp.tokens(model, interp.Prompt.from_tokens([token])).token.item() for token in own
        ] == written.tolist()
    assert set(patching.ablate(model, problems[:20], layers=1).table.group) == {"borrow", "no borrow"}
