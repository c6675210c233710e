"""Each claim on a model where it is true and on one where it is not, which is mostly its dullest explanation."""

import functools
from dataclasses import replace

import planted
import planted_columns
import planted_helix
import pytest
import scripted
from judging import CLAIMS_BY_NAME, FAILS, HOLDS, UNSURE, study_of, verdict
from scripted import BLURRED, SHARP

import interp
from interp import Settings

NUMBERS = Settings(items="0..99", contexts=["It costs [%d]", "Page [%d]"], projection="pca")
SUMS = Settings(n=400, probe_seeds=1)
PLANTED = Settings(problems=planted.EVEN_PROBLEMS, template=planted.TEMPLATE, pairs=60, probe_seeds=1)
LATE, MIDDLE = [100] * 6 + [0] * 3, [0, 0, 100, 100, 100, 100, 0, 0, 0]


def shared_prefixes(text, position):
    """Close to whatever shares its first digits, with no idea of their order."""
    if text.isdigit():
        return sum(0.25**k * scripted.noise(len(text), text[: k + 1]) for k in range(len(text)))


def random_walk(text, position):
    """In order, but in too many dimensions for a plane."""
    if text.isdigit():
        return sum(scripted.noise(n) for n in range(int(text) - 3, int(text) + 1))


def constant_guess(text, position):
    states = 0 * scripted.noise()
    states[7:, scripted.SAY] = 68
    return states


MOSTLY_68 = [*interp.sum_problems([68], 45), *interp.sum_problems(range(30, 35), 1)]
MODELS = {
    "line": (scripted.number_model, NUMBERS),
    "no line": (lambda: scripted.number_model(BLURRED), NUMBERS),
    "late line": (lambda: scripted.number_model(LATE), NUMBERS),
    "line of three items": (scripted.number_model, replace(NUMBERS, items="1..3")),
    "shared prefixes": (lambda: scripted.scripted(shared_prefixes, "digits"), NUMBERS),
    "last digit": (lambda: scripted.scripted(lambda text, _: scripted.noise(text[-1:]), "digits"), NUMBERS),
    "random walk": (lambda: scripted.scripted(random_walk), NUMBERS),
    "two phases": (lambda: scripted.number_model([0, 0, 1, 100, 100, 0.4, 0.4, 100, 100]), NUMBERS),
    "blurred by words": (lambda: scripted.number_model(after_words=MIDDLE), NUMBERS),
    "blurred by position": (lambda: scripted.number_model(later=[0.4] * 9), NUMBERS),
    "wiped out by position": (lambda: scripted.number_model(later=MIDDLE), NUMBERS),
    "predictor": (lambda: scripted.predictor(LATE), NUMBERS),
    "predictor after a space": (lambda: scripted.predictor(LATE, space_first=True), NUMBERS),
    "predictor whose control rises": (lambda: scripted.predictor(LATE, control=LATE), NUMBERS),
    "predictor whose control is ordered": (lambda: scripted.predictor(LATE, control=SHARP), NUMBERS),
    "predictor with no rise": (lambda: scripted.predictor(SHARP), NUMBERS),
    "rise but no prediction": (lambda: scripted.predictor(LATE, right=False), NUMBERS),
    "four movements": (lambda: scripted.adder(form=1, computation=3, digits=5), replace(SUMS, n=None)),
    # The carry and the exact sum give away a fifth of the ones digit. Telling that from a quarter takes 400 test sums.
    "movements in order": (lambda: scripted.adder(form=1, computation=3, digits=5), replace(SUMS, n=2000)),
    "movements reversed": (lambda: scripted.adder(form=5, computation=3, digits=1), SUMS),
    "early answer alone": (lambda: scripted.adder(answer=2), SUMS),
    "readable but silent": (lambda: scripted.adder(form=1, computation=3, digits=5, answer=9), SUMS),
    "constant guess": (lambda: scripted.scripted(constant_guess), replace(SUMS, problems=MOSTLY_68)),
    "helix read by its line": (planted_helix.adder, planted_helix.SETTINGS),
    "helix read by two circles": (lambda: planted_helix.adder((10, 100)), planted_helix.SETTINGS),
    "helix read by a slow circle": (lambda: planted_helix.adder((100,)), planted_helix.SETTINGS),
    "round numbers apart": (
        lambda: planted_helix.adder(embed=planted_helix.round_numbers_apart),
        planted_helix.SETTINGS,
    ),
    "digits on lines": (lambda: planted_helix.adder(embed=planted_helix.digits_on_lines), planted_helix.SETTINGS),
    "smooth curve": (lambda: planted_helix.adder(embed=planted_helix.smooth_curve), planted_helix.SETTINGS),
    "adder": (planted.wide_adder, PLANTED),
    "shortcut": (lambda: planted.wide_adder("shortcut"), PLANTED),
    "late": (lambda: planted.wide_adder("late"), PLANTED),
    "shared": (lambda: planted.wide_adder("shared"), PLANTED),
    "scattered": (planted.scattered_adder, replace(PLANTED, pairs=24)),
    "narrow adder": (lambda: planted.Planted("digits").model, replace(PLANTED, pairs=24)),
    "whole numbers": (lambda: planted.Planted("threes").model, replace(PLANTED, pairs=24)),
}
CASES = {
    "numbers_are_ordered": {"line": HOLDS, "no line": FAILS, "shared prefixes": FAILS, "line of three items": UNSURE},
    "number_line_is_shallow": {"line": HOLDS, "late line": FAILS, "line of three items": UNSURE},
    "decline_has_two_phases": {"two phases": HOLDS, "line": FAILS},
    "order_survives_projection": {"line": HOLDS, "random walk": FAILS, "no line": UNSURE},
    "context_lowers_orderliness": {
        "blurred by words": HOLDS,
        "blurred by position": FAILS,
        "wiped out by position": UNSURE,
        "no line": UNSURE,
    },
    "late_layers_order_by_next_token": {
        "predictor": HOLDS,
        "predictor after a space": HOLDS,
        "predictor whose control rises": FAILS,
        "predictor with no rise": FAILS,
        "predictor whose control is ordered": FAILS,
        "rise but no prediction": UNSURE,
    },
    "states_are_periodic": {"helix read by its line": HOLDS, "round numbers apart": FAILS, "last digit": UNSURE},
    "helix_fits_best": {
        "helix read by its line": HOLDS,
        "smooth curve": FAILS,
        "digits on lines": FAILS,
        "last digit": UNSURE,
    },
    "number_line_is_used": {
        "helix read by its line": HOLDS,
        "helix read by two circles": FAILS,
        "helix read by a slow circle": FAILS,
    },
    "periods_are_used": {
        "helix read by two circles": HOLDS,
        "helix read by its line": FAILS,
        "narrow adder": UNSURE,
    },
    "model_can_add": {"four movements": HOLDS, "readable but silent": FAILS},
    "form_is_readable": {"four movements": HOLDS, "early answer alone": FAILS, "readable but silent": UNSURE},
    "sum_is_readable": {"four movements": HOLDS, "early answer alone": FAILS},
    "carry_is_readable": {"four movements": HOLDS, "early answer alone": FAILS, "readable but silent": UNSURE},
    "carry_beats_the_operands": {"four movements": HOLDS, "early answer alone": FAILS},
    "digits_are_readable_at_the_prompt": {"four movements": HOLDS, "early answer alone": FAILS},
    "probe_transfers": {"four movements": HOLDS, "early answer alone": FAILS},
    "answer_surfaces_late": {"four movements": HOLDS, "early answer alone": FAILS, "constant guess": UNSURE},
    "movements_come_in_order": {"movements in order": HOLDS, "movements reversed": FAILS, "early answer alone": UNSURE},
    "carry_is_used": {"adder": HOLDS, "late": HOLDS, "shortcut": FAILS, "whole numbers": FAILS},
    "probe_pattern_is_used": {"adder": HOLDS, "shortcut": FAILS},
    "carry_is_used_once_readable": {"adder": HOLDS, "late": FAILS},
    "digits_are_used": {"narrow adder": HOLDS, "whole numbers": FAILS},
    "carry_direction_is_needed": {"adder": HOLDS, "shortcut": FAILS, "narrow adder": UNSURE},
    "one_head_brings_the_carry": {"adder": HOLDS, "shared": FAILS},
    "a_small_circuit_passes_the_carry_on": {"narrow adder": HOLDS, "scattered": FAILS},
    "borrow_is_used": {"one direction": HOLDS, "two directions": HOLDS, "borrows by a decoy": FAILS},
    "one_direction_serves_both": {"one direction": HOLDS, "two directions": FAILS},
    "direction_holds_the_schoolbook_carry": {"carry": HOLDS, "lookahead": FAILS, "potential": FAILS, "decoy": FAILS},
    "direction_holds_a_graded_amount": {
        "column-sum": HOLDS,
        "three-way": FAILS,
        "larger threshold": UNSURE,
        "bit beside a ramp": UNSURE,
    },
    "ramp_becomes_a_step": {
        "carry": HOLDS,
        "column-sum": FAILS,
        "larger threshold": UNSURE,
        "bit beside a ramp": UNSURE,
    },
    "errors_are_one_carry_off": {"lookahead": HOLDS, "slips": FAILS, "carry": UNSURE},
    "states_predict_errors": {"slips": HOLDS, "lookahead": FAILS, "carry": UNSURE},
    "true_carry_mends_errors": {"lookahead": HOLDS, "slips": FAILS, "carry": UNSURE},
}


@functools.cache
def model_of(name):
    return MODELS[name][0]()


@functools.cache
def result_of(study, name):
    if name in planted_columns.MODELS:
        return planted_columns.result_of(study, name)
    return interp.run_study(study, model_of(name), MODELS[name][1])


def test_every_claim_is_tested_where_it_holds_and_where_it_does_not():
    assert set(CASES) == set(CLAIMS_BY_NAME)
    assert all({HOLDS, FAILS} <= set(cases.values()) for cases in CASES.values())


@pytest.mark.parametrize(("claim", "name"), [(claim, name) for claim, cases in CASES.items() for name in cases])
@pytest.mark.slow
def test_the_verdict(claim, name):
    outcome, numbers = verdict(claim, result_of(study_of(claim), name))
    assert outcome == CASES[claim][name], numbers
