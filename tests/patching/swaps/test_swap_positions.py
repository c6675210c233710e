"""A position of several tokens is swapped whole."""

from dataclasses import replace

import pytest
import torch
from planted import PROBLEMS, TEMPLATE, Planted

import interp
from interp import Feature, InputError, Problem, patching

B = Feature("b", lambda p: p.b, "b", counterfactual=lambda base, source: base.a + source.b)
TRAIN, TEST = interp.split_problems(PROBLEMS)
PAIRS = [pair for pair in interp.feature_pairs(TEST, B, 40) if B.counterfactual(*pair) < 90]
OPTIONS = {"layers": 0, "template": TEMPLATE}


@pytest.fixture(scope="module")
def adder():
    return Planted("digits").model


@pytest.mark.parametrize("whole_answer", [False, True])
def test_every_token_is_swapped_each_along_its_own_direction(adder, whole_answer):
    options = {"directions": ["full", "mean-diff"], "train": TRAIN, "rank": 1, "whole_answer": whole_answer, **OPTIONS}
    table = patching.interchange(adder, PAIRS, B, positions=["b", "b[-1]"], **options).table
    rates = table.groupby("position").counterfactual
    assert rates.min()["b"] == 1 and rates.max()["b[-1]"] < 0.4


def test_das_learns_with_every_token_swapped(adder):
    teaching = [pair for pair in interp.feature_pairs(TRAIN, B, 64) if B.counterfactual(*pair) < 90]
    whole, each, last = (
        patching.fit_das(adder, teaching, replace(B, at=at), steps=3, **OPTIONS)[0].basis
        for at in ("b", ("b.tens", "b.ones"), "b.ones")
    )
    assert torch.equal(whole, each) and not torch.allclose(whole, last, atol=0.01)
    everything, _ = patching.fit_das(adder, teaching, B, rank=16, steps=1, **OPTIONS)
    assert patching.interchange(adder, PAIRS, B, directions=[everything], **OPTIONS).table.counterfactual.item() == 1


def test_what_cannot_be_swapped_whole_is_refused(adder):
    one_token = patching.fit_direction(interp.capture(adder, TRAIN, at="b", **OPTIONS), lambda p: p.b % 2)
    with pytest.raises(InputError, match="was fitted on one"):
        patching.interchange(adder, PAIRS, B, directions=[one_token], **OPTIONS)
    uneven = [(Problem(23, 45), Problem(51, 7))]
    with pytest.raises(InputError, match="'b' is 2 and 1 tokens long"):
        patching.interchange(adder, uneven, B, directions=["full"], **OPTIONS)
    with pytest.raises(InputError, match="'b' is 2 and 1 tokens long"):
        patching.fit_das(adder, uneven, B, **OPTIONS)
    with pytest.raises(InputError, match="1 to 2 tokens long"):
        patching.interchange(adder, [*PAIRS, (Problem(23, 9), Problem(51, 2))], B, train=TRAIN, **OPTIONS)
