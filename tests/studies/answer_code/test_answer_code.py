"""`answer-code` on adders whose code is known, and the page that sets the two kinds of model side by side."""

from dataclasses import replace

import judging
import pandas as pd
import planted_columns
import pytest
from paths import ROOT
from planted_one_token import SETTINGS, adder

import interp
from interp.studies.common.causal import split_sums
from interp.studies.common.code import embeddings


def test_each_part_is_read_from_the_layer_that_writes_it(result_of):
    result = result_of("answer-code", "one token, carry")
    onsets = result.tables["peaks"].set_index("part").onset
    assert onsets[["size", "mod 10", "mod 2", "mod 100"]].tolist() == [1, 2, 2, 3]
    control = result.table.groupby("part").control.first()
    assert control["size"] > 0.99 and control[["mod 100", "mod 10", "mod 2"]].max() < 0.05


def test_the_edits_are_what_plain_decoding_gives_and_the_control_is_as_large(result_of):
    model, result = adder("carry"), result_of("answer-code", "one token, carry")
    rows = result.tables["problems"].query("layer == 2 and digit == 'tens'")
    problems = [interp.Problem(*map(int, text.split("+"))) for text in rows.problem]
    assert (
        (rows.new != rows.answer) & (rows.new % 10 == rows.answer % 10) & (rows.new // 100 == rows.answer // 100)
    ).all()

    fit = split_sums(model, SETTINGS, by_answer=True).fit
    assert not {problem.answer for problem in fit} & set(rows.answer)
    acts = interp.capture(model, fit + problems, at="last", layers=2, **SETTINGS.format)
    last_digits = pd.get_dummies(pd.DataFrame([(p.a % 10, p.b % 10) for p in fit], dtype=str), dtype=float)
    code = interp.fit_code(acts.select(fit), lambda problem: problem.answer, covariates=last_digits.to_numpy())
    edit = interp.patching.Replace(layers=2, values=code.write(acts.select(problems), rows.answer, rows.new))
    with interp.patching.apply(model, edit):
        written = interp.answers(model, problems, **SETTINGS.format)
    assert (rows.new == written).tolist() == rows.counterfactual.tolist() and rows.counterfactual.any()


def test_a_digit_a_token_model_is_read_and_written_at_each_digits_position(result_of):
    result = result_of("answer-code", "carry")
    assert result.table.position.unique().tolist() == ["last", "answer.tens", "answer.ones"]
    assert result.tables["swaps"].digit.unique().tolist() == ["hundreds", "tens", "ones"]
    assert "one digit per token" in result.meta["ability_note"] and "the tens digit's position" in result.findings[1]
    controls = result.table.query("part == 'mod 100'").groupby("position").control.first()
    assert controls["last"] < 0.1 < 0.2 < controls["answer.ones"]  # the tens digit has been fed by then


def test_the_control_has_each_token_once():
    sums = split_sums(adder("carry"), replace(SETTINGS, n=60))
    assert embeddings(sums, "last").values.shape == (1, 60, 3 * sums.model.cfg.d_model)  # a, b and the equals sign


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
@pytest.mark.slow
def test_random_weights_hold_no_residues(load, family):
    result = interp.run_study("answer-code", load(family), interp.Settings(n=300))
    assert list(judging.outcomes(result).values()) == ["does not hold", "cannot tell", "cannot tell"]
    assert "cannot add" in result.findings[0] and "swaps" not in result.tables


def test_only_the_layers_asked_for_are_reported():
    result = interp.run_study("answer-code", adder("size"), replace(SETTINGS, n=300, pairs=24, layers=[3]))
    assert set(result.table.layer) == set(result.tables["swaps"].layer) == {3}
    assert judging.outcomes(result)["later_layers_read_the_code"] == "holds"


def test_the_script_agrees():
    script = f"{ROOT}/experiments/answer_code.py:rewrite_the_tens"
    table = interp.run_study(script, adder("look-up"), replace(SETTINGS, n=400, pairs=24, layers=[2, 3])).table
    assert table.value.round().tolist() == [0, 0, 1, 0]


@pytest.mark.usefixtures("blank_figures")
def test_one_page_says_how_the_two_kinds_differ(result_of, tmp_path):
    for label, name in {"by digits": "carry", "by token": "one token, size"}.items():
        for study in ("answer-code", "mechanism"):
            result = result_of(study, name)
            settings = planted_columns.SETTINGS.record()
            tables = {part: table.assign(model=label) for part, table in result.all_tables.items()}
            meta = {**result.meta, "model": label, "settings": settings}
            replace(result, table=tables.pop(""), tables=tables, meta=meta).save(tmp_path / label)
    page = " ".join(interp.write_report(tmp_path).read_text().split())
    assert "before it starts to write?</b> Yes for by token. No for by digits." in page
    assert 'download="answer-code.lead.csv"' in page and not (tmp_path / "mechanism-compared.json").exists()
    verdicts = pd.read_csv(tmp_path / "verdicts.csv").query("study == 'mechanism'")
    assert (verdicts.verdict == "does not apply").groupby(verdicts.model).sum().to_dict() == {
        "by digits": 4,
        "by token": 5,
    }


def test_a_digit_that_never_varies_is_neither_read_nor_written():
    round_sums = [interp.Problem(a, b) for a in range(100, 500, 10) for b in range(100, 500, 40)]
    model, settings = adder("carry"), replace(SETTINGS, problems=round_sums, pairs=24)
    result = interp.run_study("answer-code", model, settings)
    assert set(result.tables["swaps"].digit) == {"hundreds", "tens"} and "not written: ones" in result.findings[-1]
    assert judging.outcomes(result)["residues_are_held_before_the_answer"] == "cannot tell"
    assert "each of the ten digits" in interp.run_study("mechanism", model, settings).findings[0]
