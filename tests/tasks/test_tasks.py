import contextlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies as st

import interp
from interp import Feature, InputError, Problem, Prompt
from interp.tasks.arithmetic.templates import Template
from interp.tasks.splits import held_out

operands = st.integers(0, 10**12)
seeds = st.integers(0, 2**32 - 1)
SUMS = interp.sample_problems(300, answer_digits=3)


@given(operands, operands)
def test_carries_and_digits_match_schoolbook_addition(a, b):
    problem, carry, total = Problem(a, b), 0, 0
    for place, (x, y) in enumerate(zip(f"{a:014}"[::-1], f"{b:014}"[::-1], strict=True)):
        carry, digit = divmod(int(x) + int(y) + carry, 10)
        total += carry
        assert (problem.carry(place), problem.digit(interp.PLACES[place])) == (carry, digit)
    assert problem.n_carries == total


def test_a_problem_by_hand():
    p = Problem(278, 145)
    assert (p.answer, p.carry("ones"), p.carry("hundreds"), p.digit("tens"), p.digit("tens", "b")) == (423, 1, 0, 2, 4)
    assert Problem(np.int64(10**17), np.int64(10**17), "x").answer == 10**34


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Problem(-1, 2), "operand a"),
        (lambda: Problem(1, 2, "/"), "operator"),
        (lambda: Problem(1, 2).carry("ten"), "did you mean 'tens'"),
        (lambda: Problem(3, 2, "-").carry("ones"), "addition only"),
        (lambda: interp.sample_problems(10**9), "1,000,000"),
        (lambda: interp.sample_problems(5, digits=1, where=lambda p: False), "no problem"),
        (lambda: interp.split_problems([]), "empty"),
        (lambda: Template("{a} + 1"), "has no {b}"),
        (lambda: Template("{a}+{b}{c}"), "only the fields"),
        (lambda: Problem(2, 1, "-").prompt("{a} plus {b}"), "cannot show"),
        (lambda: Prompt.marked("no target %d", 1), "brackets"),
        (lambda: interp.sequence("0..100000000"), "50,000"),
        (lambda: interp.sequence("a,b,a"), "repeats 'a'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_samples_are_seeded_distinct_and_no_larger_than_the_space():
    assert interp.sample_problems(50, seed=1) == interp.sample_problems(80, seed=1)[:50] != interp.sample_problems(50)
    assert sorted(interp.sample_problems(4000, digits=1)) == [Problem(a, b) for a in range(10) for b in range(10)]
    assert Counter(map(interp.structure, interp.structure_problems(5000))) == {"a+b": 4005, "b+a": 4005, "a+a": 90}
    assert Counter(p.answer for p in set(interp.sum_problems([5, 500], 40))) == {5: 4, 500: 40}
    assert all(p.op == "x" and 100 <= p.a * p.b <= 999 for p in interp.product_problems(100))


@given(seeds, st.integers(1, 12))
def test_carry_sets_are_balanced_at_every_place(seed, each):
    problems = interp.carry_problems(8 * each, seed=seed)
    assert len(set(problems)) == 8 * each
    assert [sum(p.carry(place) for p in problems) for place in range(3)] == [4 * each] * 3


@given(st.lists(st.builds(Problem, st.integers(0, 9), st.integers(0, 9)), min_size=1), seeds)
def test_no_operand_pair_is_on_both_sides_of_a_split(problems, seed):
    train, test = interp.split_problems(problems, seed=seed)
    assert sorted(train + test) == sorted(problems)
    assert not {frozenset((p.a, p.b)) for p in train} & {frozenset((p.a, p.b)) for p in test}


def test_splits_are_stratified():
    labels = [0] * 90 + [1] * 10
    assert Counter(np.array(labels)[held_out(range(100), labels, 0.2, 3)]) == {0: 18, 1: 2}


def test_counterfactuals_by_hand():
    base, source = Problem(23, 45), Problem(17, 19)
    assert Feature.carry("ones").counterfactual(base, source) == 78
    assert Feature.operand_digit("b", "tens").counterfactual(base, source) == 38
    assert Feature.answer_digit("ones").counterfactual(base, source) == 66


@pytest.mark.parametrize("place", [0, 1])
def test_carry_pairs_have_three_different_outcomes(place):
    feature = Feature.carry(place)
    pairs = interp.feature_pairs(SUMS, feature, 400)
    assert len(set(pairs)) == 400
    for base, source in pairs:
        numbers = base.answer, source.answer, feature.counterfactual(base, source)
        assert len({n // 10 ** (place + 1) % 10 for n in numbers}) == 3
        assert sum(x != y for x, y in zip(str(numbers[0]), str(numbers[2]), strict=True)) == 1
    assert {b.carry(place) == s.carry(place) for b, s in interp.feature_pairs(SUMS, feature, 50, same=True)} == {True}


def test_minimal_pairs_change_one_digit():
    def changed(pairs, value):
        return {tuple(k for k in range(3) if value(b, k) != value(s, k)) for b, s in pairs}

    flipping, calm = (interp.digit_pairs(SUMS, "ones", 40, flip_carry=flip) for flip in (True, False))
    cascading = interp.cascade_pairs(SUMS, "tens", 20)
    assert changed(flipping + calm + cascading, lambda p, k: (p.digit(k, "a"), p.digit(k, "b"))) == {(0,)}
    assert [changed(pairs, Problem.carry) for pairs in (flipping, calm, cascading)] == [{(0,)}, {()}, {(0, 1)}]


def test_templates_name_their_spans():
    prompt = Problem(12, 112, "-").prompt("{{x}} 12: {a} + {b} = ")
    assert prompt.text == "{x} 12: 12 - 112 = "
    assert [prompt.spans[name] for name in ("a", "op", "b.tens", "equals")] == [(8, 10), (11, 12), (14, 15), (17, 18)]
    assert [Template(t).gap for t in ("{a}+{b}=", "{a}+{b} = ", "{a} + {b} =", "{a}+{b} is")] == ["", "", " ", " "]


def test_a_target_is_found_by_its_brackets_not_its_text():
    assert Prompt.marked(r"3 of \[3\] had [%d]", 3) == Prompt("3 of [3] had 3", {"target": (13, 14)})


@pytest.mark.parametrize(
    ("spec", "items"),
    [
        ("-2..2:2", ["-2", "0", "2"]),
        ("0..0.3:0.1", ["0.0", "0.1", "0.2", "0.3"]),
        ("words:19..21", ["nineteen", "twenty", "twenty-one"]),
        ("words:-1..1115:1116", ["minus one", "one thousand one hundred fifteen"]),
        ("low, high", ["low", "high"]),
    ],
)
def test_sequences(spec, items):
    assert list(interp.sequence(spec)) == items


@given(st.lists(st.sampled_from(["{a}", "{b}", "{op}", "{", "}", "+", "=", " "]) | st.text(max_size=3)).map("".join))
def test_any_template_renders_its_operands_or_is_refused(text):
    with contextlib.suppress(InputError):
        prompt = Problem(12, 345).prompt(text)
        assert [prompt.text[slice(*prompt.spans[name])] for name in "ab"] == ["12", "345"]


@given(st.text() | st.text("0123456789.:-,words[]%d\\ "))
def test_any_list_or_pattern_parses_or_is_refused(text):
    with contextlib.suppress(InputError):
        assert len(set(interp.sequence(text))) >= 2
    with contextlib.suppress(InputError):
        prompt = Prompt.marked(text, 7)
        assert prompt.text[slice(*prompt.spans["target"])].strip()


def test_n_takes_a_fair_sample_whatever_the_order():
    problems = [interp.Problem(a, 7) for a in range(1000)]
    settings = interp.Settings(n=100)
    sample = settings.sample(problems)
    assert len(set(sample)) == 100 and sample == settings.sample(problems[::-1])[::-1]
    assert {problem.a // 100 for problem in sample} == set(range(10))
    assert sample != interp.Settings(n=100, seed=1).sample(problems) and interp.Settings().sample(problems) == problems
