"""`errors` on adders whose mistakes are known."""

from dataclasses import replace

import numpy as np
import planted
import planted_one_token
import pytest
import torch
from judging import verdict
from paths import ROOT
from planted_columns import SETTINGS, SUMS, TEMPLATE, column_adder
from sklearn.metrics import roc_auc_score

import interp
from interp import Problem
from interp.studies.common.causal import split_sums
from interp.studies.common.coordinate import find_coordinates
from interp.studies.errors import carry_errors, forecast, study as errors
from interp.studies.errors.mistakes import by_size, list_mistakes, mistake, one_token_mistake

CONDITIONS = ["none", "true-carry", "wrong-carry", "random"]


@pytest.mark.parametrize(
    ("template", "written", "kind", "digit", "off_by_one"),
    [
        (TEMPLATE, 501, "spurious carry", "hundreds", False),
        (TEMPLATE, 591, "spurious carry", "hundreds", False),
        (TEMPLATE, 481, "missed carry", "tens", False),
        (TEMPLATE, 391, "other wrong digit", "hundreds", True),
        (TEMPLATE, 401, "other wrong digit", "tens", True),
        (TEMPLATE, 492, "other wrong digit", "ones", True),
        (TEMPLATE, 451, "other wrong digit", "tens", False),
        (TEMPLATE, 4910, "wrong length", None, False),
        (TEMPLATE, -49, "wrong length", None, False),
        (TEMPLATE, None, "wrong length", None, False),
        ("{a}+{b}={answer:reversed}", 581, "missed carry", "tens", False),
        ("{a}+{b}={answer:04}", 1491, "spurious carry", "thousands", False),
    ],
)
def test_the_kind_of_a_wrong_answer_to_238_plus_253(template, written, kind, digit, off_by_one):
    assert mistake(Problem(238, 253), written, template) == {"kind": kind, "digit": digit, "off_by_one": off_by_one}


def test_a_missed_carry_can_turn_a_0_into_a_9():
    assert mistake(Problem(148, 253), 491, TEMPLATE) == {"kind": "missed carry", "digit": "tens", "off_by_one": False}


def test_a_carry_can_change_the_answers_length():
    assert mistake(Problem(100, 898), 1098, TEMPLATE)["kind"] == "spurious carry"
    assert mistake(Problem(503, 500), 903, TEMPLATE)["kind"] == "missed carry"
    assert mistake(Problem(190, 718), 1008, TEMPLATE) == {"kind": "wrong length", "digit": None, "off_by_one": True}


def test_the_lookahead_adders_mistakes_are_the_cascades(result_of):
    result = result_of("errors", "lookahead")
    cascades = {str(p) for p in SUMS if p.column("tens") == 9 and p.column("ones") > 9}
    wrong, n = result.tables["mistakes"], len(cascades)
    assert set(wrong.problem) == cascades and set(wrong.kind) == {"missed carry"} and wrong.cascade.all()
    assert list(result.tables["kinds"].n) == [n, 0, 0, 0] and list(result.tables["cascades"].wrong) == [1, 0]
    failing = result.tables["column-sums"].query("digit_wrong > 0")
    assert failing[["place", "column_sum", "carry_in", "n"]].values.tolist() == [["tens", 9, "with a carry in", n]]
    assert f"are {n} of the {n} wrong answers" in result.findings[2]


def test_the_true_carry_mends_them_and_the_controls_do_not(result_of):
    result = result_of("errors", "lookahead")
    table = result.table.set_index("condition")
    assert list(table.index) == CONDITIONS and set(table.n - table.n_wrong) == {160}
    assert list(table.mended[:3]) == [0, 1, 0] and list(table.kept[:3]) == [1, 1, 0] and table.mended["random"] < 0.25
    assert "no way to improve the model" in result.findings[3]


def test_the_random_patch_is_as_large_as_the_true_one(result_of):
    sizes = result_of("errors", "column-sum").tables["problems"].groupby("condition").patch_size.agg(list)
    assert sizes["random"] == pytest.approx(sizes["true-carry"], rel=1e-3, abs=1e-3) and max(sizes["random"]) > 10


def test_one_pass_scores_what_decoding_under_the_edits_does():
    sums = split_sums(column_adder("decoy"), SETTINGS)
    coordinates, problems = find_coordinates(sums)[0], sums.unfiltered
    _, outcomes = carry_errors.set_the_carry(sums, coordinates, dict.fromkeys(problems))
    edits = [one.set_to([float(p.carry(place)) for p in problems]) for place, one in coordinates.items()]
    for condition, some in {
        "none": [],
        "true-carry": edits,
        "random": [e.matched(SETTINGS.seed) for e in edits],
    }.items():
        with interp.patching.apply(sums.model, some or interp.patching.Steer(layers=0, vector=np.zeros(48))):
            decoded = interp.answers(sums.model, problems, **SETTINGS.format)
        right = [number == problem.answer for problem, number in zip(problems, decoded, strict=True)]
        assert list(outcomes[outcomes.condition == condition].right) == right
    assert (
        0
        < outcomes.query("condition == 'none'").right.mean()
        < outcomes.query("condition == 'true-carry'").right.mean()
    )


def test_the_forecast_reads_the_models_own_digits_and_not_the_true_ones():
    sums = split_sums(column_adder("lookahead"), SETTINGS)
    ones, written = find_coordinates(sums)[0]["ones"], errors.written_answers(sums)
    states, _ = forecast.own_states(sums, [replace(ones, layer=0)], written)
    fed = states @ sums.model.W_E[sums.model.tokenizer.convert_tokens_to_ids("1")].double().numpy()
    assert list(fed) == [number // 100 for number in written.values()] != [p.answer // 100 for p in written]


def test_the_auc_is_scikit_learns():
    rng = np.random.default_rng(0)
    wrong = rng.random(200) < 0.2
    scores = {name: (wrong + rng.normal(size=200)).round() for name in ("state", "operands", "operands, forest")}
    table = forecast._auc_table(scores, wrong, interp.sample_problems(200))
    assert list(table.auc) == pytest.approx([roc_auc_score(wrong, one) for one in scores.values()])
    assert table.lead[0] == pytest.approx(table.auc[0] - table.auc[1:].max()) and (table.low < table.auc).all()


@pytest.mark.parametrize("kind", ["digits", "threes"])
@pytest.mark.usefixtures("blank_figures")
def test_a_model_without_mistakes_has_nothing_to_mend(kind, tmp_path):
    result = interp.run_study("errors", planted.Planted(kind).model, replace(SETTINGS, problems=planted.EVEN_PROBLEMS))
    assert result.findings[0] == "None of 900 answers is wrong." and result.table.mended.isna().all()
    assert list(interp.Result.load(result.save(tmp_path)).table.kept) == list(result.table.kept)


def test_the_script_decodes_and_agrees():
    script = ROOT / "experiments" / "mend_errors.py"
    table = interp.run_study(f"{script}:mend_the_carry", column_adder("lookahead"), SETTINGS).table
    assert list(table.condition) == CONDITIONS and list(table.mended[:3]) == [0, 1, 0] and table.kept[1] == 1


@pytest.mark.parametrize(
    ("written", "kind", "digit", "off_by_one"),
    [
        (481, "missed carry", "tens", False),
        (591, "spurious carry", "hundreds", False),
        (501, "other wrong digit", "tens", True),
        (391, "other wrong digit", "hundreds", True),
        (583, "other wrong digit", "ones", False),
        (1491, "wrong length", None, False),
        (None, "wrong length", None, False),
    ],
)
def test_in_one_token_a_carry_must_explain_the_whole_error_in_238_plus_253(written, kind, digit, off_by_one):
    assert one_token_mistake(Problem(238, 253), written, TEMPLATE) == {
        "kind": kind,
        "digit": digit,
        "off_by_one": off_by_one,
    }


def test_a_size_is_the_number_written_less_the_true_one():
    written = {Problem(100, b): number for b, number in enumerate([90, 91, 202, 103, None, 10**30])}
    assert by_size(written).to_numpy().tolist() == [[-10, 2], [100, 1]]


@pytest.mark.parametrize(("where", "misled"), [("circles", 1), ("output", 0)])
def test_the_wrong_part_of_a_one_token_answer_is_found_where_it_was_planted(result_of, where, misled):
    result = result_of("errors", f"slips in {where}")
    assert result.tables["sizes"].difference[0] == 10 and "forecast" not in result.tables
    tens = result.tables["parts"].set_index("part").loc["mod 100"]
    assert (tens.misled, tens["shift"], tens.fixed) == pytest.approx([misled] * 3, abs=0.1)
    assert (tens["shift"] > tens.control + 0.2) == misled and tens.fixed_by_others < 0.1
    readout = result.tables["readout"].set_index("layer")
    assert readout.own.nunique() == 1 and 0.6 < readout.own[0] < 0.75 and readout.control.max() < 0.05
    assert readout.restricted[0] == pytest.approx(readout.own[0], abs=0.02)
    assert readout.readout[3] == pytest.approx(readout.own[0] if misled else 1, abs=0.05)


def test_mistakes_are_sorted_even_if_the_answers_are_too_few_for_a_code():
    settings = replace(planted_one_token.SETTINGS, problems=interp.sum_problems([500, 600, 700], 60))
    result = interp.run_study("errors", planted_one_token.adder("carry", slips="output"), settings)
    assert result.tables["sizes"].difference[0] == 10 and "distinct right answers" in result.findings[-1]


def test_a_readout_that_only_undoes_a_bias_does_not_beat_the_model():
    model = planted_one_token.adder("carry", output="unembedding")
    ids = model.tokenizer.convert_tokens_to_ids(list(map(str, range(1000))))
    model.b_U[ids] += 4 * torch.cos(torch.pi * torch.arange(1000) / 5)  # it favours round numbers
    model.b_U[ids] += torch.arange(1000) / 12  # and large ones
    result = interp.run_study("errors", model, planted_one_token.SETTINGS)
    best = result.tables["best-readout"].iloc[0]
    assert best.lead_over_own_low > 0.2 and best.calibrated > 0.95
    assert verdict("readout_beats_the_model", result).outcome == "cannot tell"


def test_a_missing_answer_leaves_the_others_whole_numbers():
    assert list_mistakes({Problem(1, 2): 4, Problem(1, 3): None}, "{a}+{b}=").written.fillna("").tolist() == ["4", ""]
