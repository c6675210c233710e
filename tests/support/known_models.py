"""Models whose mechanism is known, by name, each with the settings that studies run on it with.

Tests get these studies' results from the fixture `result_of`.
"""

import functools
import re
from contextlib import nullcontext
from dataclasses import replace

import planted
import planted_columns
import planted_helix
import planted_neurons
import planted_one_token
import pytest
import scripted
from planted_columns import column_adder
from planted_one_token import adder as one_token
from scripted import BLURRED, SHARP

import interp
from interp import Settings

NUMBERS = Settings(items="0..99", contexts=["It costs [%d]", "Page [%d]"], projection="pca")
FEW_NUMBERS = replace(NUMBERS, items="0..49")
SUMS = Settings(n=400, probe_seeds=1)
PLANTED = Settings(problems=planted.EVEN_PROBLEMS, template=planted.TEMPLATE, pairs=60, probe_seeds=1)
COLUMNS = planted_columns.SETTINGS
BOTH_OPERATIONS = replace(COLUMNS, problems=planted_columns.SUMS[:300] + planted_columns.SUBTRACTIONS, pairs=60)
ONE_TOKEN = planted_one_token.SETTINGS
LATE, MIDDLE = [100] * 6 + [0] * 3, [0, 0, 100, 100, 100, 100, 0, 0, 0]


def shared_prefixes(text, position):
    """A number is close to those that share its first digits, and there is no other order."""
    if text.isdigit():
        return sum(0.25**k * scripted.noise(len(text), text[: k + 1]) for k in range(len(text)))


def random_walk(text, position):
    """The numbers are in order, but in too many dimensions for a plane."""
    if text.isdigit():
        return sum(scripted.noise(n) for n in range(int(text) - 3, int(text) + 1))


def constant_guess(text, position):
    states = 0 * scripted.noise()
    states[7:, scripted.SAY] = 68
    return states


def without_a_model(states_of):
    """The states are random vectors, and the right answer appears from nowhere in the last layer."""

    def script(text, position):
        if match := re.fullmatch(r"(\d+)\+(\d+)=(\d*)", text):
            states = states_of(int(match[1]), int(match[2]))
            states[-1, scripted.SAY] = int(match[1]) + int(match[2])
            return scripted.ending() if match[3] else states

    return scripted.scripted(script)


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
    "blurred by words": (lambda: scripted.number_model(after_words=MIDDLE), FEW_NUMBERS),
    "blurred by position": (lambda: scripted.number_model(later=[0.4] * 9), FEW_NUMBERS),
    "wiped out by position": (lambda: scripted.number_model(later=MIDDLE), FEW_NUMBERS),
    "predictor": (lambda: scripted.predictor(LATE), FEW_NUMBERS),
    "predictor after a space": (lambda: scripted.predictor(LATE, space_first=True), FEW_NUMBERS),
    "predictor whose control rises": (lambda: scripted.predictor(LATE, control=LATE), FEW_NUMBERS),
    "predictor whose control is ordered": (lambda: scripted.predictor(LATE, control=SHARP), FEW_NUMBERS),
    "predictor whose order passes": (lambda: scripted.predictor([100] * 6 + [0, 0, 100]), FEW_NUMBERS),
    "predictor with no rise": (lambda: scripted.predictor(SHARP), FEW_NUMBERS),
    "rise but no prediction": (lambda: scripted.predictor(LATE, right=False), FEW_NUMBERS),
    "predictor after our prompt alone": (
        lambda: scripted.predictor(LATE, space_first=True, after="Calculate: "),
        FEW_NUMBERS,
    ),
    "predictor after our prompt alone, with no rise": (
        lambda: scripted.predictor(SHARP, space_first=True, after="Calculate: "),
        FEW_NUMBERS,
    ),
    "four movements": (lambda: scripted.adder(form=1, computation=3, digits=5), replace(SUMS, n=None)),
    # The carry and the exact sum give away a fifth of the ones digit. Telling that from a quarter takes 400 test sums.
    "movements in order": (lambda: scripted.adder(form=1, computation=3, digits=5), replace(SUMS, n=2000)),
    "movements reversed": (lambda: scripted.adder(form=5, computation=3, digits=1), SUMS),
    "early answer alone": (lambda: scripted.adder(answer=2), SUMS),
    "readable but silent": (lambda: scripted.adder(form=1, computation=3, digits=5, answer=9), SUMS),
    "silent": (lambda: scripted.adder(answer=9), replace(SUMS, n=50)),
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
    "busy": (lambda: planted.wide_adder("busy"), PLANTED),
    "shared": (lambda: planted.wide_adder("shared"), PLANTED),
    "scattered": (planted.scattered_adder, replace(PLANTED, pairs=24)),
    "narrow adder": (lambda: planted.Planted("digits").model, replace(PLANTED, pairs=24)),
    "bit in one neuron": (planted.adder_with_a_bit_neuron, replace(PLANTED, pairs=24)),
    "whole numbers": (lambda: planted.Planted("threes").model, replace(PLANTED, pairs=24)),
    **{account: (functools.partial(column_adder, account), COLUMNS) for account in planted_columns.ACCOUNTS},
    "bit at one layer": (lambda: column_adder("carry", erases=True), COLUMNS),
    "bit beside a ramp": (lambda: column_adder("carry", size=6.0), COLUMNS),
    "slips": (lambda: column_adder("carry", slips=True), COLUMNS),
    **{
        twist: (functools.partial(column_adder, "potential", twist=twist), COLUMNS)
        for twist in ("noise before", "noise after")
    },
    **{
        twist: (functools.partial(column_adder, "carry", twist=twist, erases=twist != "early copy"), COLUMNS)
        for twist in ("early copy", "hedged", "leaky")
    },
    "digits passed on": (lambda: column_adder("carry", twist="digits"), BOTH_OPERATIONS),
    "one direction": (lambda: column_adder("carry"), BOTH_OPERATIONS),
    "two directions": (lambda: column_adder("carry", borrow_apart=True, erases=True), BOTH_OPERATIONS),
    **{f"one token, {name}": (functools.partial(one_token, name), ONE_TOKEN) for name in planted_one_token.ALGORITHMS},
    "circles read by the unembedding": (lambda: one_token("look-up", output="unembedding"), ONE_TOKEN),
    **{
        f"slips in {where}": (functools.partial(one_token, "carry", slips=where), ONE_TOKEN)
        for where in ("circles", "output")
    },
    "operands' vectors": (
        lambda: without_a_model(lambda a, b: scripted.noise("a", a) + scripted.noise("b", b)),
        ONE_TOKEN,
    ),
    "a vector for each sum": (lambda: without_a_model(lambda a, b: scripted.noise(a + b)), ONE_TOKEN),
    "neurons with rules": (planted_neurons.adder, planted_neurons.SETTINGS),
    "neurons with no rule": (lambda: planted_neurons.adder("hashed"), planted_neurons.SETTINGS),
    "rules in idle neurons": (lambda: planted_neurons.adder("idle"), planted_neurons.SETTINGS),
    "neurons that mix the digits": (lambda: planted_neurons.adder("mixed"), planted_neurons.SETTINGS),
    "borrows by a decoy": (lambda: column_adder("decoy"), BOTH_OPERATIONS),
}


@functools.cache
def _model(name):
    make, _ = MODELS[name]
    return make()


def run_study(study, name):
    _, settings = MODELS[name]
    takes_only_some = settings is BOTH_OPERATIONS
    with pytest.warns(interp.InterpWarning, match="use only") if takes_only_some else nullcontext():
        return interp.run_study(study, _model(name), settings)
