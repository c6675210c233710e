"""The probe for a computed carry, on states that have no model behind them."""

import numpy as np
import pytest

import interp
from interp.studies.swaps.computed import BeyondTheDigits

FIT, HELD_OUT = interp.split_problems(interp.sample_problems(1000, answer_digits=3), test_share=0.5)
RNG = np.random.default_rng(0)
DIGITS, PAIRS, NOISE = (
    RNG.normal(size=(2, 10, 200)),
    RNG.normal(size=(10, 10, 200)),
    RNG.normal(size=(len(FIT + HELD_OUT), 200)),
)


def states(of_digits):
    return np.array([of_digits(p.a % 10, p.b % 10) for p in FIT + HELD_OUT]) + 0.1 * NOISE


@pytest.mark.parametrize(
    ("of_digits", "carry", "relabelled"),
    [
        (lambda a, b: DIGITS[0, a] + DIGITS[1, b], 0, 0),
        (lambda a, b: DIGITS[0, a] + DIGITS[1, b] + (a + b > 9) * PAIRS[0, 0], 1, 0),
        (lambda a, b: PAIRS[a, b], 1, 1),
    ],
    ids=["digits added up", "a carry", "any mixing"],
)
def test_only_a_computed_carry_beats_its_control(of_digits, carry, relabelled):
    scores = BeyondTheDigits(FIT, HELD_OUT, "ones", seed=0).scores(states(of_digits))
    assert [row["r2"] for row in scores] == pytest.approx([carry, relabelled], abs=0.1)
