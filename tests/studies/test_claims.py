"""Each claim on a model where it is true, and on models where only a duller explanation of the same data is."""

import pytest
from judging import CLAIMS_BY_NAME, FAILS, HOLDS, UNSURE, study_of, verdict
from planted_one_token import ALGORITHMS

NO_MODEL = {"operands' vectors": FAILS, "a vector for each sum": FAILS}
BITS = ("carry", "bit at one layer", "leaky", "three-way", "larger threshold", "decoy")


def only_for(algorithm):
    return {f"one token, {name}": HOLDS if name == algorithm else FAILS for name in ALGORITHMS}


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
        "predictor whose order passes": UNSURE,
        "predictor after our prompt alone": HOLDS,
        "predictor after our prompt alone, with no rise": FAILS,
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
        "carry": HOLDS,  # at the hundreds digit's token
    },
    "periods_are_used": {
        "helix read by two circles": HOLDS,
        "helix read by its line": FAILS,
        "narrow adder": UNSURE,
    },
    "model_can_add": {"four movements": HOLDS, "silent": FAILS},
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
    "swap_works_near_ten": {"carry": HOLDS, "hedged": FAILS},
    "carry_is_computed_before_use": {"early copy": HOLDS, "carry": FAILS, "late": FAILS},
    "digits_are_used": {"narrow adder": HOLDS, "whole numbers": FAILS},
    "carry_direction_is_needed": {"adder": HOLDS, "shortcut": FAILS, "narrow adder": UNSURE},
    "erasure_flips_the_carry": {"busy": HOLDS, "shortcut": FAILS, "one token, size": FAILS, "carry": UNSURE},
    "one_head_brings_the_carry": {"adder": HOLDS, "shared": FAILS},
    "a_small_circuit_passes_the_carry_on": {"narrow adder": HOLDS, "scattered": FAILS},
    "borrow_is_used": {"one direction": HOLDS, "two directions": HOLDS, "borrows by a decoy": FAILS},
    "main_neuron_holds_the_carry_alone": {"bit in one neuron": HOLDS, "narrow adder": FAILS},
    "borrow_has_its_own_direction": {"two directions": HOLDS, "one direction": FAILS, "digits passed on": FAILS},
    "one_direction_serves_both": {"one direction": HOLDS, "two directions": FAILS},
    "direction_holds_the_schoolbook_carry": {"carry": HOLDS, "lookahead": FAILS, "potential": FAILS, "decoy": FAILS},
    "state_tracks_the_column": {"column-sum": HOLDS, "carry": HOLDS, "decoy": FAILS},
    "carry_acts_as_an_amount": {"column-sum": HOLDS, "potential": HOLDS, **dict.fromkeys(BITS, FAILS)},
    "signal_jumps_at_ten": {
        "bit at one layer": HOLDS,
        "column-sum": FAILS,
        "potential": FAILS,
        "decoy": FAILS,
    },
    "ramp_becomes_a_step": {
        "carry": HOLDS,
        "column-sum": FAILS,
        "larger threshold": UNSURE,
        "bit beside a ramp": UNSURE,
    },
    "errors_are_one_carry_off": {"lookahead": HOLDS, "slips": FAILS, "carry": UNSURE},
    "states_predict_errors": {"slips": HOLDS, "lookahead": FAILS, "carry": UNSURE},
    "true_carry_mends_errors": {"noise before": HOLDS, "noise after": HOLDS, "slips": FAILS, "carry": UNSURE},
    "some_errors_are_in_the_projection": {"noise before": HOLDS, "noise after": FAILS, "carry": UNSURE},
    "readout_beats_the_model": {"slips in output": HOLDS, "slips in circles": UNSURE, "operands' vectors": FAILS},
    "true_part_mends_errors": {"slips in circles": HOLDS, "slips in output": FAILS, "operands' vectors": UNSURE},
    "residues_are_held_before_the_answer": {"one token, size": HOLDS, **NO_MODEL},
    "digits_are_written_through_the_code": {
        "one token, size": HOLDS,
        "circles read by the unembedding": HOLDS,
        **NO_MODEL,
    },
    "later_layers_read_the_code": {"one token, size": HOLDS, "circles read by the unembedding": FAILS, **NO_MODEL},
    "neurons_follow_rules": {"neurons with rules": HOLDS, "neurons with no rule": FAILS},
    "rules_mark_the_neurons_that_matter": {"neurons with rules": HOLDS, "rules in idle neurons": FAILS},
    "few_neurons_are_needed": {"neurons with rules": HOLDS, "neurons with no rule": FAILS},
    "last_digit_has_its_own_neurons": {"neurons with rules": HOLDS, "neurons that mix the digits": FAILS},
    "one_token_has_a_schoolbook_carry": only_for("carry"),
    "one_token_has_a_graded_column": only_for("column sum"),
    "one_token_goes_by_size": only_for("size") | {"one token, look-up": UNSURE},
    "one_token_is_looked_up": only_for("look-up"),
}


def test_every_claim_is_tested_where_it_holds_and_where_it_does_not():
    assert set(CASES) == set(CLAIMS_BY_NAME)
    for claim, cases in CASES.items():
        assert {HOLDS, FAILS} <= set(cases.values()), f"{claim} needs a model where it holds, and one where it fails"


@pytest.mark.parametrize(("claim", "name"), [(claim, name) for claim, cases in CASES.items() for name in cases])
def test_the_verdict(result_of, claim, name):
    outcome, numbers = verdict(claim, result_of(study_of(claim), name))
    assert outcome == CASES[claim][name], numbers
