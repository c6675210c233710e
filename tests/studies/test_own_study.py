"""A user's study declares claims, captions and terms as a built-in one does, and they outlive its file."""

import html
import re
import shutil
from dataclasses import replace

import cloudpickle
import pandas as pd
import pytest
from paths import DATA

import interp
from interp import InputError, InterpWarning, Result, Settings, charts, claims

FILE = """
import pandas as pd

import interp
from interp import claims


@interp.study("Is <b> rising?", captions={"main": "Look for a <wobble>."}, terms={"Wobble": "a <small> dip."})
def run(model, settings):
    table = pd.DataFrame({"layer": [0, 1], "score": [0.2, 0.9], "low": [0.1, 0.8], "high": [0.3, 1.0]})
    return interp.Result("any", table, charts=[interp.charts.Curves(y="score")])


@run.claim("The last <score> is high.", rule="Its interval is above 0.5.")
def is_high(result):
    import thresholds

    last = result.table.iloc[-1]
    return claims.Verdict(claims.above(last.low, last.high, thresholds.HIGH), f"{last.score} at the end")


@run.claim("The first score is high.", rule="Its interval is above 0.5.")
def starts_high(result):
    return claims.Verdict(claims.above(result.table.low[0], result.table.high[0], 0.5))


@starts_high.answers("Where does it start?", "Is it high at once?")
def about_the_start(result):
    return f"It starts at {result.table.score[0]}."


@run.headline
@run.lead
def first_layer(result):
    return result.table.head(1), interp.charts.Curves(y="score", title="The start")
"""


pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "thresholds.py").write_text("HIGH = 0.5")
    (path := tmp_path / "rising.py").write_text(FILE)
    return path


def own_verdicts(folder):
    return pd.read_csv(folder / "verdicts.csv").query("study == 'rising'").set_index("claim").verdict.to_dict()


def scores(model, settings):
    return Result("any", pd.DataFrame({"layer": [0, 1], "score": [0.2, 0.9]}), charts=[charts.Curves(y="score")])


def test_all_that_a_file_declares_is_in_the_report_after_the_file_is_gone(file, model, tmp_path):
    assert not interp.run(file, model, out=tmp_path / "out").failures
    file.unlink()
    page = interp.write_report(tmp_path / "out").read_text()
    assert own_verdicts(tmp_path / "out") == {
        "The last <score> is high.": "holds",
        "The first score is high.": "does not hold",
    }
    opening, _, evidence = page.partition("<nav>")
    for text in ("Is <b> rising?", "The last <score> is high.", "0.9 at the end", "Is it high at once?", "at 0.2."):
        assert html.escape(text) in opening
    assert 'alt="The start"' in opening and claims.KNOWS not in opening
    for text in ("Look for a <wobble>.", "a <small> dip.", "Its interval is above 0.5."):
        assert html.escape(text) in evidence


def test_a_saved_study_of_ones_own_keeps_its_verdicts(tmp_path):
    """These files stand for what users have stored. Never write them again."""
    shutil.copytree(DATA / "own-study-1", tmp_path / "model")
    assert "Look for a &lt;wobble&gt;." in interp.write_report(tmp_path).read_text()
    assert list(own_verdicts(tmp_path).values()) == ["holds", "does not hold"]


def test_the_declared_headline_is_drawn_across_training(file, load, tmp_path):
    interp.run(file, {1: load("qwen3"), 2: load("llama3")}, out=tmp_path / "out")
    table = Result.load(tmp_path / "out/rising-compared.json").table
    assert table[["step", "score"]].to_numpy().tolist() == [[1, 0.2], [2, 0.2]]


def test_some_layers_do_not_refute_a_claim_of_ones_own(file, model, tmp_path):
    interp.run(file, model, Settings(layers=[0, 1]), out=tmp_path / "out")
    assert list(own_verdicts(tmp_path / "out").values()) == ["holds", "cannot tell"]


@pytest.mark.parametrize(
    ("judge", "cause"),
    [
        (lambda result: result.tables["absent"], r"KeyError.*test_own_study.py, line \d"),
        (lambda result: True, "claims.whether"),
        (lambda result: claims.Verdict("yes"), "must return claims.Verdict"),
    ],
)
def test_a_mistaken_rule_is_named_and_does_not_cost_the_result(judge, cause, model, tmp_path):
    study = interp.study()(scores)
    study.claim("It rises.", rule="None.")(judge)
    with pytest.warns(InterpWarning, match=cause):
        done = interp.run(study, model, out=tmp_path)
    assert done.results[0].table.score.tolist() == [0.2, 0.9]
    row = pd.read_csv(tmp_path / "verdicts.csv").query("study == 'scores'").iloc[0]
    assert row.verdict == "cannot tell" and re.search(cause, row.numbers)
    assert "Note: in the study scores, the claim" in done.report.read_text()


def test_a_mistaken_answer_leaves_the_verdict_alone(model, tmp_path):
    study = interp.study()(scores)
    claim = study.claim("It rises.", rule="None.")(lambda result: claims.Verdict(claims.HOLDS))
    claim.answers("Heading", "Does it?")(lambda result: None)
    with pytest.warns(InterpWarning, match="must return a sentence"):
        assert ">Yes<" in interp.run(study, model, out=tmp_path).report.read_text()


def test_a_summary_or_a_caption_that_fits_no_chart_is_named(model, tmp_path):
    study = interp.study(captions={"mian": "Look."})(scores)
    study.lead(lambda result: (result.table, charts.Curves(y="absent")))
    study.headline(lambda result: (result.table, charts.Bars(y="score")))
    with pytest.warns(InterpWarning) as warned:
        assert interp.run(study, model, out=tmp_path).report.is_file()
    for cause in ("'mian' is for no chart", "the lead", "not a Bars"):
        assert any(cause in str(warning.message) for warning in warned)


def test_a_study_that_builds_on_another_does_not_inherit_its_claims(file, model, tmp_path):
    def outer(model, settings):
        return interp.run_study(file, model, settings)

    interp.run(outer, model, out=tmp_path / "out")
    assert "outer" not in set(pd.read_csv(tmp_path / "out/verdicts.csv").study)


def test_other_tables_under_a_results_meta_do_not_inherit_its_verdicts(file, model, tmp_path):
    result = interp.run_study(file, model)
    replace(result, table=result.table.assign(score=0.1)).save(tmp_path / "out")
    interp.write_report(tmp_path / "out")
    assert not own_verdicts(tmp_path / "out")


def test_a_verdict_stays_under_the_rule_that_gave_it(file, load, tmp_path):
    interp.run(file, {"first": load("qwen3")}, out=tmp_path / "out")
    file.write_text(FILE.replace("Is it high at once?", "Is it over 0.05?").replace("[0], 0.5)", "[0], 0.05)"))
    page = interp.run(file, {"second": load("llama3")}, out=tmp_path / "out").report.read_text()
    answers = re.findall(r">(Yes|No)</a>\s*<span><b>(Is it[^<]*)", page)
    assert answers == [("No", "Is it high at once?"), ("Yes", "Is it over 0.05?")]
    assert "beyond sampling error" not in page  # that is not known of a user's rule


def test_a_headline_needs_no_layer_and_is_filtered_as_its_chart_is(load, tmp_path):
    study, rows = interp.study()(scores), pd.DataFrame({"split": ["train", "test"], "score": [0.9, 0.5]})
    study.headline(lambda result: (rows, charts.Curves(y="score", where={"split": ["test"]})))
    interp.run(study, {1: load("qwen3"), 2: load("llama3")}, out=tmp_path)
    assert Result.load(tmp_path / "scores-compared.json").table.score.tolist() == [0.5, 0.5]


def test_a_users_meta_cannot_stop_the_report(model, tmp_path):
    @interp.study()
    def odd(model, settings):
        return Result("any", pd.DataFrame({"score": []}), {"worked_example": "23+45=68", "skipped": 12})

    odd.claim("It rises.", rule="None.")(len).answers("Heading", "Does it?")(str)
    assert "Does it?</b> 12." in interp.run(odd, model, out=tmp_path).report.read_text()


def test_a_decorated_study_can_be_called_and_sent_to_a_cluster():
    study = interp.study("Scores")(scores)
    study.claim("It rises.", rule="None.")(lambda result: claims.Verdict(claims.HOLDS))
    sent = cloudpickle.loads(cloudpickle.dumps(study))
    assert sent(None, None).table.equals(scores(None, None).table) and sent.claims[0].text == "It rises."


def test_a_mistaken_declaration_is_refused(model):
    with pytest.raises(InputError, match="needs brackets"):
        interp.study(scores)
    twice = interp.study()(scores)
    twice.claim("It rises.", rule="One.")(len)
    with pytest.raises(InputError, match="two claims that say"):
        twice.claim("It rises.", rule="Another.")
    with pytest.raises(InputError, match="map a name to some text"):
        interp.study(terms={"carry": 1})
    with pytest.raises(InputError, match="2 arguments"):
        interp.run_study(interp.study()(lambda model: None), model)
