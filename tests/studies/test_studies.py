"""What every study must do, and the findings of those that have no folder of tests."""

import re
from dataclasses import replace

import pandas as pd
import pytest
from judging import STUDIES, captioned_charts, opening_answers, outcomes
from planted import PROBLEMS, TEMPLATE, Planted

import interp
from interp import Result, Settings
from interp.studies.addition import stages
from interp.studies.catalogue import ON_ITEMS
from interp.studies.common.addition import with_caveat
from interp.studies.common.causal import split_sums

COLUMNS = {
    "orderliness": "model bos pooling metric layer orderliness",
    "geometry": "model layer basis rank r2",
    "geometry-swap": "model layer basis rank recovered",
    "accuracy": "model digits n accuracy",
    "carry": "model place layer accuracy low high control majority operands",
    "digits": "model place at layer accuracy low high control majority operands",
    "lens": "model layer top1 first_top1",
    "patching": "model site layer position effect",
    "carry-swap": "model place layer direction n counterfactual base source kept",
    "borrow-swap": "model place layer direction n counterfactual base source kept",
    "mechanism": "model place layer hypothesis r2",
    "answer-code": "model position layer part r2 low high control",
    "circuit": "model place nodes faithfulness low high random",
    "neurons": "model layer neuron rule r2",
    "errors": "model condition n mended kept",
}
CAUSAL = {
    "neurons": "neurons with rules",
    "geometry-swap": "helix read by its line",
    "patching": "narrow adder",
    "carry-swap": "adder",
    "borrow-swap": "one direction",
    "digit-swap": "narrow adder",
    "ablation": "narrow adder",
    "heads": "narrow adder",
    "circuit": "narrow adder",
    "mechanism": "column-sum",
    "errors": "lookahead",
}
"""The studies that measure nothing on a random model, each with a model on which it does."""
SMALL = Settings(n=64, probe_seeds=1, items="0..30", projection="pca")
OWN = Settings(problems=PROBLEMS, template=TEMPLATE, pairs=24, probe_seeds=2)


@pytest.fixture
def reopened(tmp_path, monkeypatch):
    """Save a result and load it again. Each figure is laid out once, which is enough to find a chart's faults."""

    def lay_out(figure, file, *, format, **options):
        if format == "png":
            figure.draw_without_rendering()

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lay_out)
    return lambda result: Result.load(result.save(tmp_path))


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.slow
def test_every_study_runs_on_a_model_that_cannot_add_and_says_so(load, study, reopened):
    result = reopened(interp.run_study(study, load("llama3"), SMALL))
    assert set(COLUMNS.get(study, "model").split()) <= set(result.table.columns)
    assert {"revision", "dtype", "device", "bos", "template", "seeds", "settings", "versions"} <= set(result.meta)
    assert result.findings, "a built-in study states at least one finding"
    assert ("cannot add" in result.findings[0]) == (study not in ON_ITEMS)
    assert result.table.empty == (study in CAUSAL)
    assert {chart.name or "main" for chart in result.charts} <= captioned_charts(study)
    assert set(outcomes(result).values()) <= ({"cannot tell"} if study in CAUSAL else {"does not hold", "cannot tell"})


@pytest.mark.parametrize(("name", "pairs"), [("adder", 60), ("whole numbers", 24)])
def test_carry_swap_on_the_planted_model(result_of, name, pairs):
    result = result_of("carry-swap", name)
    assert set(result.table.direction) == {"full", "probe", "mean-diff", "das", "random", "pattern", "matched"}
    assert result.tables["screen"].query("layer == 0").counterfactual.max() == 0
    best = result.table[result.table.best].iloc[0]
    assert f"{best.counterfactual:.0%} of {pairs} pairs" in result.findings[0]
    assert set(result.tables["sources"].sources) == {"solved", "unfiltered"}
    sizes = result.tables["sizes"].pivot(index="layer", columns="direction").patch_size
    assert sizes["matched"].tolist() == pytest.approx(sizes["mean-diff"].tolist(), abs=1e-4)
    position = "the tens digit's position" if name == "adder" else "the answer position"
    assert [ax.get_title() for ax in result.plot().axes] == [f"ones carry, at {position}"]


@pytest.mark.parametrize("name", ["narrow adder", "whole numbers"])
@pytest.mark.parametrize(
    ("study", "finding"),
    [
        ("accuracy", "100% of 900"),
        ("lens", "above chance at layer 3"),
        ("patching", "last position at layer 1"),
        ("heads", "layer 1, head 1"),
        ("digit-swap", "b.tens digit"),
        ("ablation", "ones carry"),
    ],
)
def test_findings_on_the_planted_model(result_of, name, study, finding):
    assert finding in result_of(study, name).findings[0]


@pytest.mark.parametrize("study", ["patching", "carry-swap", "digit-swap", "ablation", "heads", "circuit", "digits"])
def test_no_sentence_gives_a_digit_a_position_of_its_own_in_a_one_token_answer(result_of, study):
    result = result_of(study, "whole numbers")
    text = " ".join([*result.findings, *opening_answers(result), *(chart.title for chart in result.charts)])
    assert len(result.table) and not re.search(
        r"slot|digit's position|first digit|(source's|counterfactual|that) digit", text
    )


ON_ONE_TOKEN = [("answer-code", "one token, size"), ("mechanism", "one token, carry"), ("errors", "slips in circles")]


@pytest.mark.parametrize(("study", "name"), [*CAUSAL.items(), *ON_ONE_TOKEN])
def test_a_causal_study_that_has_measured_is_saved_whole_and_drawn(result_of, study, name, reopened):
    result = result_of(study, name)
    assert len(result.table) and {chart.name or "main" for chart in result.charts} <= captioned_charts(study)
    assert reopened(result).findings == list(result.findings)


def test_a_digit_is_read_at_its_slot_for_either_tokenizer(planted):
    table = interp.run_study("digits", planted.model, OWN).table.set_index(["place", "at", "layer"]).sort_index()
    assert table.accuracy["ones", "slot", 3] > 0.6 > table.accuracy["ones", "slot", 0]
    shared_slot = table.accuracy["ones", "slot"].tolist() == table.accuracy["ones", "prompt"].tolist()
    assert shared_slot == (planted.model.cfg.model_name == "threes")


def test_bos_is_run_both_ways_only_where_the_tokenizer_adds_none(load):
    found = [
        interp.run_study("orderliness", load(family), SMALL).table.bos.unique().tolist()
        for family in ("qwen3", "llama3")
    ]
    assert found == [[False, True], [True]]


def test_the_users_own_items_and_contexts(model):
    settings = Settings(items="months", contexts=["Born in [%s]."], bos=False)
    table = interp.run_study("context", model, settings).table
    acts = interp.capture(model, [f"Born in {month}" for month in interp.sequence("months")])
    assert table[table.context == "Born in [%s]."].orderliness.tolist() == interp.orderliness(acts).tolist()


def test_tables_do_not_depend_on_batches_order_or_cache(model, tmp_path):
    settings = Settings(n=24, probe_seeds=1, layers=[3], bos=True)
    plain = {name: interp.run_study(name, model, settings).table for name in ("digits", "lens")}
    with interp.configure(memory=1):
        for name in ("lens", "digits", "lens", "digits"):
            cached = interp.run_study(name, model, replace(settings, cache=tmp_path))
            pd.testing.assert_frame_equal(cached.table, plain[name], atol=1e-4)


@pytest.mark.slow
def test_the_number_lines_picture_owes_not_even_its_rounding_to_batches_or_cache(model, tmp_path):
    """t-SNE would blow a difference in rounding up into another picture."""
    settings = Settings(items="0..11", bos=True, projection="pca")
    plain = interp.run_study("number-line", model, settings)
    with interp.configure(memory=1):
        cached = interp.run_study("number-line", model, replace(settings, cache=tmp_path))
    pd.testing.assert_frame_equal(cached.tables["points"], plain.tables["points"], check_exact=True)


@pytest.mark.parametrize(
    ("onsets", "verdict"),
    [([1, 5, 9], "holds"), ([5, 1, 9], "does not hold"), ([1, 2, 9], "cannot tell"), ([1, None, 9], "cannot tell")],
)
def test_the_order_of_the_movements(onsets, verdict):
    onset = pd.Series(onsets, dtype=float)
    columns = {"onset": onset, "onset_low": onset - 1, "onset_high": onset + 1, "reached": onset.notna()}
    assert stages._order(pd.DataFrame({"movement": [1, 2, 3], "signal": "signal", **columns}))[0] == verdict


def test_an_order_that_depends_on_the_criterion_is_not_a_verdict():
    """The first signal creeps up from the start, and the second jumps in the middle."""
    layers = pd.Series(range(21))
    curves = {"slow": layers / 20, "sudden": (layers >= 13).astype(float)}
    signals = [
        (movement, name, pd.DataFrame({"layer": layers, "top1": y, "low": y, "high": y, "control": 0.0}), stages.LENS)
        for movement, (name, y) in enumerate(curves.items(), start=1)
    ]
    criteria = stages.by_criterion(signals)
    assert criteria.query("signal == 'slow'").onset.tolist() == [5, 10, 15, 18, 20]
    outcome, reason = stages.order_by_every_criterion(criteria)
    assert outcome == "cannot tell" and "holds at 50%, does not hold at 75%" in reason


def test_blank_lines_keep_each_items_tokens_and_position(load):
    model, settings = load("gpt2"), Settings(items="0..30", contexts=["It costs [%d] now"], bos=True)
    table = interp.run_study("context", model, settings).table.dropna(subset="blank")
    acts = interp.capture(model, ["\n" * 8 + f" {n}" for n in range(31)], bos=True)
    assert table.blank.tolist() == interp.orderliness(acts).tolist() != table.orderliness.tolist()


def test_some_layers_are_not_enough_to_refute_a_claim(planted):
    assert outcomes(interp.run_study("carry", planted.model, OWN))["carry_is_readable"] == "holds"
    few = interp.run_study("carry", planted.model, replace(OWN, layers=[0]))
    assert set(outcomes(few).values()) == {"cannot tell"} and "Only layers 0 were run" in few.findings[-1]


def test_other_operations_are_kept_apart_from_sums(planted):
    mixed = replace(OWN, problems=[*interp.product_problems(60), *PROBLEMS[:100]], template="{a}{op}{b}=")
    result = interp.run_study("accuracy", planted.model, mixed)
    assert result.table.groupby("op").accuracy.max().to_dict() == {"+": 1, "x": 0}
    assert "cannot add" not in result.findings[0]
    with pytest.warns(interp.InterpWarning, match="only 100 of your 160"):
        interp.run_study("digits", planted.model, mixed)


def test_a_right_answer_in_other_tokens_is_not_called_inability(planted):
    settings = replace(OWN, template="{a}+{b}?")  # a space is expected after this, and the model writes none
    assert "not in the tokens that are expected" in interp.run_study("patching", planted.model, settings).findings[0]


def test_the_first_few_of_a_sorted_file_are_a_fair_sample():
    in_order = sorted(PROBLEMS, key=lambda problem: problem.a)
    sums = split_sums(Planted("digits").model, replace(OWN, problems=in_order))
    for part in (sums.fit, sums.validation, sums.test):
        assert len({problem.a // 10 for problem in part[:40]}) >= 5  # of 7. The file's first 40 have one


@pytest.mark.parametrize("study", ["ablation", "digits"])
def test_a_sorted_file_gives_the_same_table(study):
    shuffled, model = PROBLEMS[:300], Planted("digits").model
    in_order = sorted(shuffled, key=lambda problem: problem.a)
    settings = replace(OWN, layers=[2])
    one, other = (interp.run_study(study, model, replace(settings, problems=some)) for some in (shuffled, in_order))
    assert len(one.table)
    pd.testing.assert_frame_equal(one.table, other.table)


def test_whether_a_model_can_add_is_not_judged_on_the_start_of_the_file():
    too_long, result = interp.sample_problems(50, digits=3), Result("any", pd.DataFrame())
    model = Planted("digits").model
    assert "cannot add" in with_caveat(model, replace(OWN, problems=too_long), result).meta["caveat"]
    assert "caveat" not in with_caveat(model, replace(OWN, problems=too_long + PROBLEMS), result).meta


def test_our_prompt_does_not_outvote_one_of_the_papers_that_the_model_solves(result_of):
    result = result_of("next-token", "predictor after our prompt alone")
    assert "The prompt marked 'ours' is not the paper's" in result.findings[-2]
    rises = result.tables["rises"].copy()
    rises.loc[rises.prompt == "%d + 1 [=]", ["number_next", "solved"]] = 1.0
    solves_one = replace(result, tables={**result.tables, "rises": rises})
    assert list(outcomes(solves_one).values()) == ["does not hold"]
