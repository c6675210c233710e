"""Calls do what they appear to: with templates, with labels, and with the user's problems."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp import InputError, InterpWarning, Problem, Prompt, patching


@pytest.mark.parametrize(
    ("template", "operators"),
    [
        ("{a}+{b}=", "+-x*"),
        ("1+1=2,{a} {op} {b} = ", "+-x*"),
        ("{b}+{a}=", "+x*"),
        ("{op} {b} {a} =", "+x*"),
        ("The sum of {b} and {a} is", "+"),
        ("Add {a} to {b}:", "+"),
        ("{a} plus {b} is {a}+{b}=", "+"),
        ("({a}) \N{MINUS SIGN} ({b}) =", "-"),
        ("{a} Minus {b} is", "-"),
        ("Subtract {b} from {a}:", "-"),
        ("What is {b} less than {a}?", "-"),
        ("The difference between {a} and {b} is", "-"),
        ("{a} \N{MULTIPLICATION SIGN} {b} =", "x*"),
        ("{b} multiplied by {a} is", "x*"),
        ("The product of {a} and {b} is", "x*"),
        ("{b}-{a}=", ""),
        ("Subtract {a} from {b}:", ""),
        ("x={a}; y={b}; x-y=", ""),
        ("{a} {b} -", ""),
        ("How much more is {a} than {b}?", ""),
        ("({a}+{b}) mod 7 =", ""),
        ("{a}+2*{b}=", ""),
        ("{a}+{b}+{a}=", ""),
        ("{a}/{b}=", ""),
        ("{a} divided by {b} is", ""),
        ("{a} mod {b} =", ""),
        ("{a}+{b}+1=", ""),
        ("-{a}+{b}=", ""),
        ("2*{a}+{b}=", ""),
        ("Twice the sum of {a} and {b} is", ""),
        ("{a}+{b} times two =", ""),
        ("{a}+{b}, rounded to the nearest ten, is", ""),
        ("In base 8, {a}+{b}=", ""),
        ("In base 10, {a}+{b}=", "+-x*"),
    ],
)
def test_a_template_shows_only_what_it_asks_for(template, operators):
    for op in "+-x*":
        if op in operators:
            assert int(Problem(50, 8, op).prompt(template).answer) == {"+": 58, "-": 42}.get(op, 400)
        else:
            with pytest.raises(InputError, match="cannot show"):
                Problem(50, 8, op).prompt(template)


def test_a_template_in_unknown_words_must_say_that_it_asks_for_the_sum():
    with pytest.raises(InputError, match="names no operation"):
        Problem(50, 8).prompt("{a} menos {b} es")
    prompt = Problem(50, 8).prompt("{a} más {b} es {sum:03}")
    assert (prompt.text, prompt.answer) == ("50 más 8 es ", "058")
    for problem, template in ((Problem(50, 8, "-"), "{a},{b}={sum}"), (Problem(50, 8), "{a}-{b}={sum}")):
        with pytest.raises(InputError, match="cannot show"):
            problem.prompt(template)


def test_a_percent_sign_is_no_placeholder():
    assert Prompt.marked("A 50%discount on [%d]", 7).text == "A 50%discount on 7"
    assert Prompt.marked("The %dth of [%d]", 7).text == "The 7th of 7"


@pytest.mark.parametrize(
    "labels", [[float(i % 20) for i in range(80)], [i % 4 / 8 for i in range(80)], [i // 2 for i in range(80)]]
)
def test_a_quantity_does_not_become_classes_in_silence(labels):
    x = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
    for fit in (interp.train_probe, interp.patching.fit_direction):
        with pytest.warns(InterpWarning, match="is a class"):
            fit(x, labels)
    assert interp.train_probe(x, [0.0, 1.0] * 40).classes == (0.0, 1.0)


def test_bins_are_classes():
    x = torch.linspace(0, 1, 80)[:, None]
    assert interp.train_probe(x, pd.cut(x[:, 0].numpy(), [-1, 0.5, 1])).classes == ((-1, 0.5), (0.5, 1))


def test_a_dict_a_set_or_a_mask_is_no_list(model):
    for call, message in [
        (lambda: interp.find_decline({0: 0.9, 1: 0.2, 2: 0.1}), "not a dict"),
        (lambda: interp.orderliness(np.arange(3.0)[:, None], labels={0: 2, 1: 0, 2: 1}), "not a dict"),
        (lambda: interp.sequence({"a", "b", "c"}), "a set has no order"),
        (lambda: interp.Settings(items={"a", "b", "c"}), "a set has no order"),
        (lambda: interp.capture(model, ["1"], layers=np.arange(4) >= 2), "not False"),
        (lambda: interp.Activations(torch.zeros(4, 1, 8), (1,), ("1",), {}), "not of 1 layers"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(InputError, match="its keys, such as 'Card Number'"):
        interp.capture(model, interp.CONTEXTS)


def test_a_function_with_other_arguments_is_refused_before_it_is_called(model):
    for call in (
        lambda: interp.sample_problems(5, where=lambda a, b: a > b),
        lambda: patching.Custom(layers=1, function=lambda acts: acts),
        lambda: patching.measure(model, [Problem(1, 2)], metric=lambda logits: 1.0),
        lambda: interp.run_study(lambda model: None, model),
    ):
        with pytest.raises(InputError, match=r"is called with (one|2) arguments?, and yours takes \("):
            call()


def test_a_sweep_takes_an_array_of_positions(model):
    pairs = [(Problem(123, 156), Problem(723, 151))]
    found, expected = (patching.sweep(model, pairs, at=at, min_gap=0).table for at in (np.array([11, 12]), [11, 12]))
    pd.testing.assert_frame_equal(found, expected)


def test_labels_that_are_numerals_sort_as_numbers():
    assert interp.orderliness(np.arange(21.0)[:, None], labels=interp.sequence("0..20")) == 1
    assert interp.orderliness(np.arange(9.0)[:, None], labels=interp.sequence("-1..1:0.25")) == 1


def test_a_study_uses_all_the_problems_or_says_how_many(model):
    sums, quick = interp.sample_problems(250, answer_digits=3), {"layers": [3], "probe_seeds": 1}
    assert interp.run_study("lens", model, interp.Settings(problems=sums, **quick)).table.n.item() == 250
    mixed = [*sums[:60], sums[0], Problem(5, 3, "-")]
    for study, settings, taken in [("lens", {"n": 10}, 10), ("carry", {}, 60), ("structure", {"n": 30}, 0)]:
        with pytest.warns(InterpWarning):
            result = interp.run_study(study, model, interp.Settings(problems=mixed, **quick, **settings))
        assert any(f"only {taken} of your 62 problems" in note for note in result.meta["warnings"])
