"""What the report says, against the results that it is made from."""

import html
import re
import shlex
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import judging
import pandas as pd
import pytest
from planted import PROBLEMS, TEMPLATE, Planted
from unchecked import unchecked

import interp
from interp import Settings, claims
from interp.report import figures
from interp.report.glossary import TERMS
from interp.report.sections import ModelSection
from interp.studies.catalogue import STUDIES
from interp.studies.swaps.example import worked_column, worked_example

pytestmark = pytest.mark.usefixtures("blank_figures")

OWN = Settings(problems=PROBLEMS, template=TEMPLATE, pairs=24, probe_seeds=1)
WORDS = {"holds": "Yes", "does not hold": "No", "cannot tell": "Can't tell"}
RUN = ["carry", "lens", "carry-swap", "heads", "errors"]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with unchecked(), patch("matplotlib.figure.Figure.savefig"):  # no test here looks at a picture
        return interp.run(RUN, Planted("digits").model, OWN, out=tmp_path_factory.mktemp("report"))


@pytest.fixture
def results(done):
    return {result.name: result for result in done.results}


def text_of(page):
    return " ".join(
        html.unescape(re.sub(r"<style>.*</style>|<script>.*</script>|<[^>]+>", "", page, flags=re.DOTALL)).split()
    )


def section(results):
    return ModelSection(Path(), Path(), "model", results, "")


def by_claim(results):
    return {answer.claim.name: answer for answer in section(results).answers}


def test_the_opening_gives_each_verdict_with_its_numbers(done, results):
    opening = text_of(done.report.read_text().partition("<nav>")[0])
    verdicts = pd.read_csv(done.report.with_name("verdicts.csv")).set_index("claim").verdict
    found = by_claim(results)
    assert len(found) == 5 and all(heading in opening for heading in (claims.KNOWS, claims.USES, claims.ERRS))
    for answer in found.values():
        assert f"{WORDS[verdicts[answer.claim.text]]} {answer.claim.question} {answer.answer.sentence}" in opening
    best = results["carry-swap"].table.query("best").iloc[0]
    assert f"layer {best.layer} " in found["carry_is_used"].answer.sentence
    assert (
        f"{best.counterfactual:.0%} [{100 * best.low:.0f}, {100 * best.high:.0f}] for the ones"
        in found["carry_is_used"].answer.sentence
    )
    assert "head 1 of layer 1 moves 100%" in found["one_head_brings_the_carry"].answer.sentence
    assert not re.search(
        r"\b(slot|BOS|DAS|counterfactual|mean-diff|operand|orderliness|decoy)", opening.split("more studies")[0]
    )


def test_a_swap_that_does_nothing_is_a_no(results):
    swap = results["carry-swap"]
    idle = swap.tables["sources"].assign(counterfactual=0.0, low=0.0, high=0.14)
    answer = by_claim({"carry-swap": replace(swap, tables={**swap.tables, "sources": idle})})["carry_is_used"]
    assert answer.verdict.outcome == "does not hold" and " 0% [0, 14] for the ones" in answer.answer.sentence


def test_a_model_that_cannot_add_gets_no_yes(load, tmp_path):
    done = interp.run(["carry", "carry-swap"], load("llama3"), Settings(n=64, probe_seeds=1), out=tmp_path)
    page = done.report.read_text()
    assert ">Yes<" not in page and 'id="example"' not in page
    assert text_of(page).index("This model cannot add") < text_of(page).index("What does it know")


def test_failing_on_one_studys_prompts_is_not_said_of_the_rest(results):
    carry = results["carry"]
    meta = {**carry.meta, "settings": {**carry.meta["settings"], "problems": None}, "caveat": "This model cannot add."}
    said = section({**results, "carry": replace(carry, meta=meta)}).ability
    assert "gets 100%" in section(results).ability
    other = f"This model cannot add. The prompt is {TEMPLATE!r}."
    assert said == f"{section(results).ability} (With the other prompts of carry: {other})"


def test_studies_that_were_not_run_are_listed_with_their_command(done):
    page = done.report.read_text()
    (line,) = re.findall(r'class="command">(.*?)</code>', page, re.DOTALL)
    words = shlex.split(text_of(line))
    assert words[2 : words.index("--model")] == [name for name in STUDIES if name not in RUN]
    assert words[words.index("--template") + 1] == TEMPLATE and words[-2:] == ["--out", str(done.report.parent)]
    assert ">not run<" not in page


def test_every_link_leads_somewhere_and_every_figure_has_a_caption_and_a_table(done, results):
    page = done.report.read_text()
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r' id="([^"]+)"', page))
    shown = re.findall(
        r"<figure (.*?)</figure>", re.sub(r'(?s)<section class="behind".*?</section>', "", page), re.DOTALL
    )
    assert len(shown) == 1 + sum(len(result.charts) for result in results.values())
    assert all("Look for" in figure and 'href="data:text/csv' in figure for figure in shown)
    for result in results.values():
        assert {chart.name or "main" for chart in result.charts} <= judging.captioned_charts(result.name)


def test_a_large_table_is_named_and_not_linked(done, monkeypatch):
    monkeypatch.setattr(figures, "_LARGEST_DOWNLOAD", 0)
    page = interp.write_report(done.report.parent).read_text()
    monkeypatch.undo()
    interp.write_report(done.report.parent)
    linked = re.findall(r'class="left-out">The table <code>([^<]+)', page)
    assert len(linked) > 5 and all((done.report.parent / file).is_file() for file in linked)


def test_a_term_is_explained_once_in_the_section_that_first_has_it(done):
    sections = done.report.read_text().split('<section class="study"')[1:]
    patterns = {term: TERMS[term]["found_by"] for term in ("Operands", "Logit lens", "Mean difference")}
    for term, pattern in (patterns | {"Decoy": "decoy", "Projection": "projection"}).items():
        (explained,) = [i for i, section in enumerate(sections) if f"<dt>{term}:" in section]
        has_it = [bool(re.search(pattern, text_of(one.split("<details>")[0]), re.I)) for one in sections]
        assert explained == has_it.index(True)


def test_the_worked_swap_is_a_typical_pair_and_what_the_model_really_writes(done, results):
    swap = results["carry-swap"]
    example = swap.meta["worked_example"]
    base, source, swapped = ([*map(int, re.findall(r"\d+", line))] for _, line, _ in example["steps"])
    change = interp.Problem(*source[:2]).carry("ones") - interp.Problem(*base[:2]).carry("ones")
    assert change and swapped[:2] == base[:2] and f"make {base[2] + 10 * change}." in example["steps"][2][2]
    assert example["works"] == (swapped[2] == base[2] + 10 * change)
    assert example["text"] in text_of(done.report.read_text())

    pairs = swap.tables["whole-answer-pairs"].query("differs").head(3)
    pairs = pairs.assign(direction=swap.table.query("best").direction.item(), written=["1", "2", "3"])
    for outcomes, written in (([False, True, True], "2"), ([True, False, False], "2"), ([True, True, False], "1")):
        example = worked_example(replace(swap, tables={"whole-answer-pairs": pairs.assign(counterfactual=outcomes)}))
        assert example["works"] == outcomes[1] and example["steps"][2][1].endswith(f"= {written}")
        assert "in 2 of the 3 pairs" in example["text"]


def test_a_worked_column_counts_the_carry_that_comes_into_it():
    assert worked_column(interp.Problem(278, 145), "tens")[1] == "The tens make 7 + 4 + 1 = 12, so 1 is carried."
    assert worked_column(interp.Problem(271, 125), "tens")[1] == "The tens make 7 + 2 = 9, so nothing is carried."
