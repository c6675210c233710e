"""The page as a reader uses it: from an answer to its evidence, taking figures, looking up sums, and on a phone."""

import base64
import html
import io
import json
import re
import shutil
from collections import defaultdict
from dataclasses import replace

import judging
import pandas as pd
import pytest
from browser import run_in_page
from known_models import MODELS
from matplotlib.colors import to_hex
from paths import ROOT
from planted_columns import column_adder

import interp
from interp import claims
from interp.results.figures import looks
from interp.studies.common import phrases

RUNS = {
    "by digit": {
        "orderliness": "line",
        "carry-swap": "noise before",
        "mechanism": "potential",
        "errors": "noise before",
    },
    "by token": {"answer-code": "one token, size", "mechanism": "one token, size", "errors": "slips in circles"},
    "others": {"carry": "four movements", "heads": "adder", "geometry-swap": "narrow adder"},
}
NOT_MEASURED = r"8 to 11|\b(at|of|mod) 100?\b|R²"
"""Numbers that are part of a name."""


def saved(result_of, run, folder):
    for study, name in RUNS[run].items():
        result = result_of(study, name)
        replace(result, meta={**result.meta, "model": run}).save(folder / "model")
    return interp.write_report(folder)


@pytest.fixture(scope="module")
def real_page(result_of, tmp_path_factory):
    """A page with its pictures, copied away from its folder."""
    folder = tmp_path_factory.mktemp("page")
    result_of("carry-swap", "hedged").save(folder / "results/model")
    return shutil.copy(interp.write_report(folder / "results"), folder / "alone.html")


def plain(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def numbers_in(text):
    return re.findall(r"-?\d+(?:\.\d+)?%?", re.sub(NOT_MEASURED, "", text))


def download(markup, name):
    (data,) = set(re.findall(rf'download="{re.escape(name)}" href="data:[^,]*,([^"]*)"', markup))
    return base64.b64decode(html.unescape(data))


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.usefixtures("blank_figures")
def test_each_answer_leads_to_exactly_its_numbers_and_back(result_of, run, tmp_path):
    page = saved(result_of, run, tmp_path).read_text()
    answers = re.findall(r'<p class="answer" id="([^"]+)">.*?</b>(.*?)<a href="#([^"]+)">Evidence', page, re.DOTALL)
    assert len(answers) >= 3
    for anchor, sentence, target in answers:
        (evidence,) = re.findall(rf'<section class="behind" id="{target}">(.*?)</section>', page, re.DOTALL)
        rows = [[plain(cell) for cell in row] for row in re.findall(r"<tr><td>(.*?)</td><td>(.*?)</td>", evidence)]
        assert sorted(numbers_in(plain(sentence))) == sorted(numbers_in(" ".join(quoted for _, quoted in rows)))
        assert len({measure for measure, _ in rows}) == len(rows), "two numbers share a label"
        assert f'<a href="#{anchor}">Back' in evidence

        drawn = pd.read_csv(
            io.BytesIO(download(evidence, re.search(r'download="([^"]+\.csv)"', evidence)[1])), dtype={"quoted": str}
        )
        for row in drawn.dropna(subset="value").itertuples():
            shown = [float(number.rstrip("%")) / (100 if "%" in row.quoted else 1) for number in numbers_in(row.quoted)]
            assert shown == pytest.approx([row.value, row.low, row.high][: len(shown)], abs=0.00501)


def test_the_quoted_swap_and_its_control_are_the_studys_own(result_of):
    result = result_of("carry-swap", "noise before")
    quoted = [row["value"] for row in judging.CLAIMS_BY_NAME["carry_is_used"].answer(result).rows if row["n"]]
    best = result.table[result.table.best][["place", "direction"]].merge(
        result.tables["sources"].query("sources == 'solved'")
    )
    assert quoted == [*best.counterfactual, *best.matched]


def test_a_percentage_is_rounded_as_its_two_decimals_are():
    for share in (k / n for n in (40, 80, 160, 200) for k in range(n + 1)):
        assert (
            phrases.percent(share) == claims.Evidence().share("", share) == f"{int(f'{share:.2f}'.replace('.', ''))}%"
        )
    assert not [path for path in (ROOT / "interp/studies").rglob("*.py") if ".0%}" in path.read_text()]


@pytest.mark.usefixtures("blank_figures")
def test_each_question_opens_with_what_was_found_and_an_unrun_study_has_its_cost(result_of, tmp_path):
    page = saved(result_of, "by digit", tmp_path / "whole").read_text()
    sections = re.findall(r'<section class="question">(.*?)</section>', page, re.DOTALL)
    assert len(sections) == 4
    for section in sections:
        verdicts = re.findall(r'class="verdict ([\w-]+)"', section)
        assert re.search(r'</h2>\s*<p class="found">[A-Z]', section)
        assert verdicts == sorted(verdicts, key=["holds", "does-not-hold", "cannot-tell"].index)
    assert "<tr><th>versions: torch</th><td>" in page

    result_of("orderliness", "line").save(tmp_path / "part/model")
    said = plain(interp.write_report(tmp_path / "part").read_text())
    assert re.search(r"errors was not run. It asks: why answers go wrong.*? It takes about [\d.]+ min", said)


def test_one_thing_has_one_name_and_one_colour(result_of):
    colours = defaultdict(set)
    for result in (result_of(*one) for run in ("by digit", "by token") for one in RUNS[run].items()):
        for legend in (legend for chart in result.charts for legend in result.plot(chart.name).legends):
            for text, handle in zip(legend.texts, legend.legend_handles, strict=True):
                colours[" ".join(text.get_text().split())].add(
                    to_hex(handle.get_color()).upper() if hasattr(handle, "get_marker") else None
                )
    assert len(colours) > 30 and not {name: found for name, found in colours.items() if len(found - {None}) > 1}
    assert all(found <= {looks.GREY, None} for name, found in colours.items() if name.startswith("control"))
    for name in (phrases.PROBE, *(phrases.SWAPS[one] for one in ("mean-diff", "das", "pattern"))):
        assert {other.partition(",")[0] for other, found in colours.items() if looks.own_colour(name) in found} == {
            name
        }
    assert phrases.SWAPS.items() <= looks.DIRECTIONS.items()
    assert {name for name in colours if re.search("random (change|swap|patch)|matched", name)} == {
        phrases.RANDOM_CHANGE
    }


def test_every_figure_can_be_taken_from_a_page_that_travels_alone(real_page):
    page = real_page.read_text()
    figures = re.findall(r"<figure.*?</figure>", page, re.DOTALL)
    names = [re.findall(r'download="([^"]+)\.(?:png|pdf)"', figure) for figure in figures]
    assert ["carry-swap.lead"] * 2 in names and len({png for png, _ in names}) == len(figures) > 6
    for figure, (name, _) in zip(figures, names, strict=True):
        assert download(figure, f"{name}.png").startswith(b"\x89PNG") and download(figure, f"{name}.pdf").startswith(
            b"%PDF"
        )
    assert not re.findall(r'(?:href|src|srcset)="(?!#|data:)', page)


def test_the_tested_sums_are_what_plain_decoding_gives(result_of):
    result, (_, settings) = result_of("carry-swap", "hedged"), MODELS["hedged"]
    rows = result.tables["tested-sums"]
    problems = [interp.Problem(*map(int, text.split("+"))) for text in rows.problem]
    assert rows.own_answer.tolist() == list(
        map(str, interp.answers(column_adder("carry", twist="hedged"), problems, **settings.format))
    )
    assert (rows.prompt == rows.problem + "=").all() and set(rows.as_predicted) == {True, False}
    assert rows.as_predicted.tolist() == result.tables["whole-answer-pairs"].counterfactual.tolist()
    assert set((rows.predicted.astype(int) - rows.own_answer.astype(int)).abs()) == {10, 100}


def test_in_a_browser_a_sum_is_found_and_labels_can_be_read_on_a_phone(real_page, result_of):
    rows = result_of("carry-swap", "hedged").tables["tested-sums"]
    problem = rows.problem.iloc[3]
    script = f"""
        const form = page.querySelector(".lookup form");
        const search = (text, failed) => {{
            form.sum.value = text; form.failed.checked = failed; form.dispatchEvent(new Event("input"));
            return [...page.querySelectorAll(".lookup tbody tr")].filter(row => row.offsetHeight).length;
        }};
        return {{
            found: [search({json.dumps(problem.replace("+", " + "))}, false), search("", true), search("1+1+1", false)],
            scales: [...page.images].map(image => image.clientWidth / image.naturalWidth),
            fits: page.documentElement.scrollWidth <= page.documentElement.clientWidth,
        }};"""
    for seen in run_in_page(real_page, script, widths=(1280, 390)):
        assert seen["found"] == [(rows.problem == problem).sum(), (~rows.as_predicted).sum(), 0] and seen["fits"]
        assert min(seen["scales"]) * 9 * 150 / 72 >= 9.5, "labels of 9 points, drawn at 150 dpi, in CSS pixels"
