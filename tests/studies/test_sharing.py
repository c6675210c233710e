"""What the studies of a run share, and what screening chooses, against running each alone and at every layer."""

from collections import Counter
from dataclasses import replace

import pandas as pd
import planted_columns
import planted_one_token
import pytest
import torch
from planted import EVEN_PROBLEMS, TEMPLATE, Planted

import interp
from interp.studies.catalogue import BY_DIGIT, BY_TOKEN, MAIN, expand
from interp.studies.common import screening
from interp.studies.default_run import studies_for

pytestmark = [pytest.mark.usefixtures("blank_figures"), pytest.mark.slow]
SETTINGS = interp.Settings(problems=EVEN_PROBLEMS[:400], template=TEMPLATE, pairs=24, probe_seeds=1, items="0..30")


def test_a_run_does_shared_work_once_and_gives_what_each_study_gives_alone(monkeypatch, tmp_path):
    model, solved, captured, screened = Planted("digits").model, Counter(), Counter(), []
    solves, capture_each, choose_layer = interp.solves, interp.capture_each, screening.choose_layer

    def counting_solves(model, problems, **options):
        solved.update((problem, options["exact_tokens"]) for problem in problems)
        return solves(model, problems, **options)

    def counting_captures(model, problems, positions, **options):
        captured.update(positions if len(problems) == 400 else ())
        return capture_each(model, problems, positions, **options)

    monkeypatch.setattr(interp, "solves", counting_solves, raising=False)
    monkeypatch.setattr(interp, "capture_each", counting_captures, raising=False)
    monkeypatch.setattr(screening, "choose_layer", lambda *given: screened.append(1) or choose_layer(*given))
    done = interp.run(models=model, settings=SETTINGS, out=tmp_path)
    assert [result.name for result in done.results] == list(BY_DIGIT) and not done.failures
    assert set(solved.values()) == set(captured.values()) == {1} and len(screened) == 1

    for shared in done.results[2:]:
        alone = interp.run_study(shared.name, model, SETTINGS)
        assert alone.findings == shared.findings
        for name, table in alone.all_tables.items():
            pd.testing.assert_frame_equal(table, shared.all_tables[name], atol=1e-4)


def test_nothing_is_shared_with_a_model_that_a_study_has_changed(tmp_path):
    def lesioned(model, settings):
        weight = model.blocks[0].attn.W_O
        before = weight.clone()
        weight.zero_()
        try:
            return interp.run_study("errors", model, settings)
        finally:
            weight.copy_(before)

    done = interp.run(["mechanism", lesioned, "errors"], Planted("digits").model, SETTINGS, out=tmp_path)
    assert done.results[1].table.empty and done.results[2].findings[0].startswith("None of 400 answers is wrong")


def test_nothing_is_shared_with_a_study_that_ran_at_another_precision(tmp_path):
    def in_half_precision(model, settings):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return interp.run_study("errors", model, settings)

    model = planted_columns.column_adder("carry")
    settings = replace(planted_columns.SETTINGS, problems=planted_columns.SUMS[:200])
    rounded, exact = interp.run([in_half_precision, "errors"], model, settings, out=tmp_path).results
    assert exact.findings[0].startswith("None of 200 answers is wrong") and rounded.findings != exact.findings


def test_the_default_studies_suit_the_model():
    assert studies_for(planted_one_token.adder("carry"), planted_one_token.SETTINGS) == BY_TOKEN
    assert studies_for(Planted("digits").model, SETTINGS) == BY_DIGIT
    assert set(expand(())) == set(MAIN) == {*BY_DIGIT, *BY_TOKEN} and "mechanism" not in expand((), "x")


def test_the_screened_swap_is_the_exhaustive_ones_best_on_the_same_pairs():
    model = Planted("digits").model
    quick, paper = (
        interp.run_study("carry-swap", model, replace(SETTINGS, preset=name)) for name in ("quick", "paper")
    )
    (row,) = quick.table.query("chosen and direction == 'mean-diff'").itertuples()
    everywhere = paper.table.query("direction == 'mean-diff'").set_index("layer").counterfactual
    assert row.counterfactual == everywhere[row.layer] == everywhere.max() and len(everywhere) == 5
    assert set(quick.tables["screen"].layer) == set(everywhere.index) > set(quick.table.layer)
    assert set(paper.tables) - set(quick.tables) == {"transfer", "positions", "best-positions"}
    assert set(paper.tables["transfer"].test) == {"same", "2 digits"}  # it knows no other length or template
    assert "a.ones + b.ones" in set(paper.tables["positions"].position)
    assert all(paper.plot(chart.name).axes for chart in paper.charts)
