import pandas as pd
import planted_neurons as planted
import pytest
from planted_columns import SETTINGS, column_adder

import interp
from interp.studies.neurons.knockout import is_one_digit_off_by_one, number_in


def test_the_planted_neurons_and_their_rules_are_found_and_no_others(result_of):
    table = result_of("neurons", "neurons with rules").table
    found = {(row.layer, row.neuron): row.rule for row in table.itertuples()}
    digits = {neuron: rule for (_, neuron), rule in found.items() if neuron in planted.DIGIT_NEURONS}
    assert set(digits.values()) == {"the result mod 10"} and len(digits) >= 8  # each acts in a tenth of 80 sums
    assert {found[planted.LAYER, neuron] for neuron in planted.SIZE_NEURONS} == {"range of the result"}
    assert len(found) == len(digits) + len(planted.SIZE_NEURONS) and table.r2.min() > 0.99


def test_each_planted_group_does_its_own_damage_and_its_controls_none(result_of):
    groups = result_of("neurons", "neurons with rules").tables["knockout"].set_index("group")
    size, digit = groups.loc["the result's size"], groups.loc["the result's last digit"]
    assert size.accuracy < 0.05 and size.within_ten < 0.1 and size.last_digit == 1
    assert digit.accuracy == digit.last_digit < 0.4 and digit.within_ten == 1
    assert (groups[["matched", "next_largest"]] == 1).all(axis=None)


@pytest.mark.parametrize("name", ["neurons with rules", "neurons with no rule", "carry"])
def test_no_neuron_follows_a_rule_in_random_weights(result_of, name):
    controls = result_of("neurons", name).tables["controls"].query("neurons == 'control: random weights'")
    assert len(controls) and set(controls.rule) == {"none"}


def test_neurons_that_matter_and_follow_no_rule_are_counted(result_of):
    result = result_of("neurons", "neurons with no rule")
    assert len(result.table) > 20 and set(result.table.rule) == {"none"}
    assert result.findings[1].startswith("100% of those match none")


def test_the_largest_other_neurons_are_a_control_for_the_rules(result_of):
    result = result_of("neurons", "rules in idle neurons")
    largest = result.tables["controls"].query("neurons == 'control: the largest other neurons there'")
    assert len(largest) == len(result.table) and set(largest.neuron) <= set(planted.FILLERS)
    assert (largest.rule != "none").mean() > 0.8  # a few mix the size with the last digit


def test_a_digit_at_a_time_the_carrys_neurons_are_found_and_their_errors_are_one_off(result_of):
    result = result_of("neurons", "carry")
    at_the_tens = result.table.query("layer == 2 and position == 'answer.tens'")
    assert set(at_the_tens.rule) == {"sum of the ones column"}
    group = result.tables["knockout"].set_index("group").loc["the ones column and its carry, for the tens"]
    assert group.accuracy < 0.7 and group.off_by_one > 0.7  # half a carry derails this adder if the tens make 9


def test_a_plot_is_the_neurons_mean_over_the_folded_operands(result_of):
    plots = result_of("neurons", "neurons with rules").tables["plots"]
    neuron = plots.neuron[plots.neuron < 10].iloc[0]
    plot = plots[plots.neuron == neuron]
    assert set(plot.x_label) == {"a mod 10"} and len(plot) >= 95
    assert (plot.activation == ((plot.x + plot.y) % 10 == neuron)).all()


@pytest.mark.slow
def test_only_the_layers_asked_for_are_searched():
    settings = interp.Settings(problems=SETTINGS.problems[:400], template=SETTINGS.template, layers=[0, 2])
    assert set(interp.run_study("neurons", column_adder("carry"), settings).tables["screen"].layer) == {2}


def test_the_table_has_the_fixed_columns(result_of):
    result = result_of("neurons", "neurons with rules")
    assert {"layer", "neuron", "rule", "r2"} <= set(result.table)
    assert {"group", "size", "accuracy", "last_digit", "matched"} <= set(result.tables["knockout"])
    assert pd.api.types.is_integer_dtype(result.table.neuron)


@pytest.mark.parametrize(
    ("template", "written", "number"),
    [
        ("{a}+{b}=", "437", "437"),
        ("{a}+{b}=", "1037", "1037"),
        ("{a}+{b}=", "4x7", ""),
        ("{a}+{b} =", " 427", "427"),
        ("{a}+{b}={answer:04:reversed}", "7240", "427"),
        ("{a}+{b}={answer:04:reversed}", "72400", ""),
        ("{a}+{b}={answer:+05}", "-0437", ""),
        ("{a}+{b}={answer};", "427;", "427"),
        ("{a}+{b}={answer};", "4377", ""),
    ],
)
def test_what_was_written_is_read_as_the_template_writes_it(template, written, number):
    assert number_in(written, interp.Problem(286, 151), template) == number


def test_off_by_one():
    assert [n for n in (399, 400, 408, 409, 419, 499, 509, 1409, 418) if is_one_digit_off_by_one(n, 409)] == [
        *(400, 408, 419, 499, 509)
    ]
