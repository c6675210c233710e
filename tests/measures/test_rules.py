import numpy as np
import pytest

import interp
from interp import InputError

PROBLEMS = interp.sample_problems(1200, answer_digits=3)
RULES = interp.arithmetic_rules(PROBLEMS)
A, B = np.array([(problem.a, problem.b) for problem in PROBLEMS]).T
NOISE = np.random.default_rng(0).normal(size=(1200, 200))


def wave(numbers, period=100):
    return np.cos(2 * np.pi * numbers / period + 1)


PLANTED = {
    "range of a": np.exp(-(((A - 300) / 80) ** 2)),
    "range of the result": np.exp(-(((A + B - 700) / 60) ** 2)),
    "b mod 5": B % 5 == 2,
    "the result mod 10": (A + B) % 10 == 7,
    "the result mod 2": (A + B) % 2,
    "the result mod 25": wave(A + B, 25),
    "tens digit of b": B // 10 % 10 == 4,
    "last two digits of a": np.sin((A % 100) ** 2),
    "a and b mod 10": (A % 10 < 4) & (B % 10 > 6),
    "a and b mod 100": wave(A) * wave(B + 20),
    "the smaller and larger operand mod 100": wave(np.minimum(A, B)) * wave(np.maximum(A, B), 50),
    "which operand is larger": A > B,
    "carry of the ones": A % 10 + B % 10 > 9,
    "carry of the tens": A % 100 + B % 100 > 99,
    "sum of the ones column": A % 10 + B % 10,
}


def test_each_kind_of_planted_rule_is_found_through_noise():
    values = np.stack([own / np.std(own) for own in PLANTED.values()], axis=1) + 0.3 * NOISE[:, : len(PLANTED)]
    table = interp.fit_rules(values, PROBLEMS, RULES).table
    assert table.rule.tolist() == list(PLANTED)
    assert table.r2.tolist() == pytest.approx([1 / 1.09] * len(PLANTED), abs=0.05)


def test_trying_many_rules_on_noise_earns_nothing():
    result = interp.fit_rules(NOISE, PROBLEMS, RULES, threshold=0.0)
    assert (result.table.rule != "none").mean() <= 0.025 and result.table.r2.mean() <= 0
    assert result.tables["rules"].groupby("unit").r2.max().mean() > 0, (
        "choosing on the test sums would have earned some"
    )


def test_a_rule_that_is_the_same_for_every_prompt_is_never_named_the_best():
    rules = {"always": lambda problem: True, "last digits": RULES["a and b mod 10"]}
    table = interp.fit_rules(NOISE[:, :5], PROBLEMS, rules).table
    assert table.best.isna().all() and (table.r2 == 0).all()


def test_the_score_is_that_of_class_means_from_other_prompts():
    values, classes = NOISE[:, 0] + A % 10 / 4, A % 10
    is_test = np.isin(PROBLEMS, interp.split_problems(PROBLEMS, test_share=0.25)[1])
    means = np.array([values[~is_test & (classes == k)].mean() for k in range(10)])
    errors, spread = ((values - fit)[is_test] for fit in (means[classes], values[~is_test].mean()))
    table = interp.fit_rules(values[:, None], PROBLEMS, {"own": lambda problem: problem.a % 10}).table
    assert table.r2[0] == pytest.approx(1 - (errors**2).sum() / (spread**2).sum(), abs=1e-4) and table.rule[0] == "none"


def test_a_digit_that_is_fed_in_earns_no_rule():
    echo = (A + B) // 100 + 0.1 * NOISE[:, 0]
    values = np.stack([echo, echo + (A % 10 + B % 10 > 9), 0 * echo + 3], axis=1)
    assert interp.fit_rules(values, PROBLEMS, RULES).table.rule[0] == "hundreds digit of the result"
    table = interp.fit_rules(values, PROBLEMS, RULES, beyond=[lambda problem: problem.digit("hundreds")]).table
    assert table.rule.tolist() == ["none", "carry of the ones", "none"] and np.isnan(table.r2[2])


def test_rules_of_any_task_may_give_classes_or_features():
    words = [f"{'a' * (i % 9)}{'xy'[i % 2]}{i}" for i in range(200)]
    rules = {"letter": lambda word: "x" in word, "length": lambda word: [word.count("a")]}
    values = [(word.count("a"), "y" in word) for word in words]
    assert interp.fit_rules(values, words, rules).table.rule.tolist() == ["length", "letter"]
    with pytest.raises(InputError, match="return that in a list"):
        interp.fit_rules(values, words, {"amount": lambda word: hash(word) / 7})


def test_subtractions_have_borrows_and_each_rule_repeats_with_its_period():
    problems = interp.sample_problems(50, op="-", answer_digits=3)
    rules = interp.arithmetic_rules(problems)
    assert "borrow of the tens" in rules and not any("carry" in name for name in rules)
    problem = interp.Problem(734, 167)
    for rule in RULES.values():
        if rule.period and rule.period < 1000:
            np.testing.assert_allclose(rule(problem), rule(interp.Problem(734 + rule.period, 167)), atol=1e-9)
