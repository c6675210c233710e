"""`fit_code` on states whose code is known, against scikit-learn's ridge regression."""

import numpy as np
import pytest
import torch
from planted_one_token import circles
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import interp
from interp import InputError

GENERATOR = torch.Generator().manual_seed(0)
NUMBERS = torch.cat([torch.tensor([100, 999]), 101 + torch.randperm(898, generator=GENERATOR)])
FIT, TEST = NUMBERS[:500], NUMBERS[500:600]
MIX = torch.linalg.qr(torch.randn(64, 30, generator=GENERATOR)).Q.T


def states(numbers, noise=0.0):
    """Layer 0 holds the last digit's circles alone, and layer 1 all of them."""
    held = circles(numbers)
    both = torch.stack([held[:, :10] @ MIX[:10], held @ MIX])
    return both + noise * torch.randn(both.shape, generator=torch.Generator().manual_seed(len(numbers)))


@pytest.fixture(scope="module")
def code():
    return interp.fit_code(states(FIT, 0.1), FIT)


def test_only_the_parts_that_are_there_are_read(code):
    r2 = code.score(states(TEST, 0.1), TEST).set_index(["layer", "part"]).r2
    assert list(r2[0].index) == ["size", "mod 1000", "mod 100", "mod 10", "mod 2"]
    assert r2[0][["mod 10", "mod 2"]].min() > 0.9 and r2[0][["size", "mod 1000", "mod 100"]].max() < 0.05
    assert r2[1].drop("size").min() > 0.9


def test_the_score_is_scikit_learns(code):
    angle = 2 * np.pi * TEST.numpy() / 100
    read = code.read(states(TEST, 0.5))[1, :, code.parts["mod 100"]][:, :2]
    expected = r2_score(np.column_stack([np.cos(angle), np.sin(angle)]), read, multioutput="variance_weighted")
    assert code.score(states(TEST, 0.5), TEST).query("layer == 1 and part == 'mod 100'").r2.item() == pytest.approx(
        expected, abs=1e-5
    )


def test_decoding_needs_every_residue(code):
    last_digit_alone, whole = code.decode(states(TEST, 0.1))
    assert torch.equal(whole, TEST) and torch.equal(last_digit_alone % 10, TEST % 10)
    assert (last_digit_alone == TEST).float().mean() < 0.1


def test_writing_gives_the_new_numbers_state(code):
    new = TEST.flip(0)
    written = code.write(states(TEST), TEST, new)
    assert (written.values - states(new)).norm() < 0.1 * (states(TEST) - states(new)).norm()
    assert torch.equal(code.decode(written)[1], new)


def test_covariates_are_regressed_out_as_scikit_learn_would():
    other = (FIT % 10 >= 5).float()[:, None] + torch.randn(500, 1, generator=torch.Generator().manual_seed(1))
    x = states(FIT)[1] + other * torch.eye(64)[0]
    plain, adjusted = interp.fit_code(x, FIT), interp.fit_code(x, FIT, covariates=other)
    expected = Ridge(alpha=0.5).fit(torch.cat([adjusted.columns(FIT), other], dim=1), x).coef_.T[:-1]
    assert adjusted.writer[0].numpy() == pytest.approx(expected, abs=1e-3)
    leaks = [
        (one.write(states(TEST)[1], [120] * 100, [125] * 100).values - states(TEST)[1])[0, 0, 0]
        for one in (plain, adjusted)
    ]
    true = (states(torch.tensor([125])) - states(torch.tensor([120])))[1, 0, 0]
    assert abs(leaks[0] - true) > 0.5 and abs(leaks[1] - true) < 0.05


def test_it_is_not_tested_on_what_it_was_fitted_on_nor_on_another_model(model, load):
    fit, test = interp.split_problems(interp.sample_problems(30, answer_digits=3))
    acts = interp.capture(model, fit + test, layers=[1, 2])
    code = interp.fit_code(acts.select(fit), lambda problem: problem.answer)
    assert code.decode(interp.capture(model, test, layers=2)).tolist() == code.decode(acts.select(test))[1:].tolist()
    with pytest.raises(InputError, match="was fitted on the group"):
        code.decode(acts)
    with pytest.raises(InputError, match="other weights"):
        code.decode(interp.capture(load("llama3"), test, layers=1))
    with pytest.raises(InputError, match=r"has the layers \[1, 2\], not 0"):
        code.decode(interp.capture(model, test))


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [([-1, 1, 2, 3, 4], "a number"), ([0.5, 1, 2, 3, 4], "a number"), ([1, 1, 2, 3, 4], "5 distinct")],
)
def test_numbers_that_have_no_code_are_refused(numbers, cause):
    with pytest.raises(InputError, match=cause):
        interp.fit_code(torch.eye(5), numbers)
