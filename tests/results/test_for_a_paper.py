"""LaTeX tables, and figures at the size of a journal's column."""

import math
import re
import shutil
import subprocess

import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from interp import InputError, Result, charts

SCORES = pd.DataFrame(
    {"layer": [1, 2], "head": [3, None], "n": 80, "moved": [0.912, -0.001], "low": [0.82, -0.25], "high": [0.97, 0.2]}
).assign(best=[True, False], matched=[0.04, math.nan], matched_low=[0.01, math.nan], matched_high=[0.11, math.nan])
RESULT = Result("mine", SCORES, {"model": "a_model"}, {"more": SCORES.head(1)})
TEXTS = [
    r"50% of $5 & #1_{x}",
    r"\input{secret} \\ ~^",
    "[1cm] a<b>c|d",
    "* -- --- ``q'' \"q\" !` ?`",
    "\N{MINUS SIGN}1 \N{MULTIPLICATION SIGN} R\N{SUPERSCRIPT TWO}",
]


def test_a_table_has_its_intervals_beside_its_estimates():
    assert RESULT.to_latex().splitlines() == [
        r"\begin{tabular}{rrrrrr}",
        r"\toprule",
        r"layer & head & n & moved & best & matched \\",
        r"\midrule",
        r"1 & 3 & 80 & 0.91 [0.82, 0.97] & yes & 0.04 [0.01, 0.11] \\",
        r"2 & -- & 80 & 0.00 [$-$0.25, 0.20] & no & -- \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_columns_and_rows_are_chosen_and_renamed():
    text = RESULT.to_latex(columns={"moved": "Moved (%)", "model": "Model"}, where={"layer": 1}, digits=1)
    assert text.splitlines()[2:6] == [
        r"Moved (\%) & Model \\",
        r"\midrule",
        r"0.9 [0.8, 1.0] & a\_model \\",
        r"\bottomrule",
    ]
    assert RESULT.to_latex("more") == RESULT.to_latex(where={"layer": [1, 7]})
    assert "\\caption{A \\& B}\n\\label{tab:a_b}\n" in RESULT.to_latex(caption="A & B", label="tab:a_b")


def test_a_table_can_be_made_narrow_or_wide_and_take_latex_of_ones_own():
    assert "[" not in RESULT.to_latex(intervals=False) and "low" not in RESULT.to_latex(intervals=False)
    text = RESULT.to_latex(columns={"model": r"$\Delta$"}, caption="$x$", wide=True, escape_headers=False)
    assert all(part in text for part in (r"\begin{table*}", r"\caption{$x$}", r"$\Delta$ \\", r"a\_model"))


@pytest.mark.parametrize("before", ["layer", "other"])
def test_an_interval_is_never_given_to_a_column_that_it_may_not_belong_to(before):
    table = SCORES.assign(other=0.5)[[before, "low", "high", "moved"]]
    assert rf"{before} & low & high & moved \\" in Result("mine", table).to_latex()


def test_an_interval_goes_to_the_plotted_column_whichever_rows_are_shown():
    table = SCORES.assign(control=[0.9, 0.1], empty=math.nan)
    plotted = Result("mine", table[["layer", "moved", "control", "low", "high"]], charts=[charts.Curves(y="moved")])
    assert "0.91 [0.82, 0.97] & 0.90" in plotted.to_latex()
    for before in ("empty", "fixed"):
        own = table.assign(fixed=0.9)[["layer", before, "low", "high"]]
        assert "low & high" in Result("mine", own).to_latex(where={"layer": 1})


def test_text_that_latex_would_lose_is_made_visible():
    result = Result("mine", pd.DataFrame({"token": [" 5", "a\n", "\u4e2d", "e\u0301"]}))
    cells = [line.removesuffix(r" \\") for line in result.to_latex().splitlines()[4:8]]
    assert cells == [r"\textvisiblespace{}5", r"a\textbackslash{}n", r"\textbackslash{}u4e2d", "\xe9"]
    assert "\u4e2d" in result.to_latex(unicode=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": ["move"]}, "did you mean 'moved'"),
        ({"where": {"layer": 9}}, "no rows where {'layer': 9}"),
        ({"table": "less"}, "unknown table 'less'"),
        ({"label": "tab:a"}, "needs a caption"),
        ({"label": "a}", "caption": "A"}, "a label may hold"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        RESULT.to_latex(**options)


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_a_table_compiles_and_prints_its_text_as_it_is(tmp_path):
    odd = ["".join(map(chr, range(start, start + 8))) for start in range(0, 400, 8)] + ["\u4e2d\U0001f600\u03b1"]
    odd.append("".join(map(chr, range(0x2010, 0x2028))) + "\u20ac\u2264\u2265\u2192\u2423")
    texts, others = (Result("mine", pd.DataFrame({"my_text": some})) for some in (TEXTS, odd))
    body = texts.to_latex() + "\n" + RESULT.to_latex(caption=TEXTS[0], label="tab:a_b") + others.to_latex()
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout[-1000:]
    printed = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path, text=True)
    for text in ("50% of $5 & #1", r"\input{secret} \\", "[1cm] a<b>c|d", "* -- ---", "0.91 [0.82, 0.97]"):
        assert text in printed


TABLE = pd.DataFrame(
    {"place": place, "name": f"a long name for the hypothesis {n}", "layer": layer, "value": (layer + n) / 40 - 0.2}
    for place in ("ones", "tens")
    for n in range(3)
    for layer in range(33)
)
CHARTS = [
    charts.Curves(y="value", hue=["name"], panels=["place"], title="A title that is much wider than one column is"),
    charts.Heatmap(y="name", value="value", where={"place": ["ones"]}),
    charts.Dots(x="value", y="name", where={"place": ["ones"], "layer": [3]}),
    charts.Bars(y="value", hue=["place"], where={"name": ["a long name for the hypothesis 0"]}),
]


def visible_text(figure):
    figure.draw_without_rendering()
    ticks = [tick for ax in figure.axes for axis in (ax.xaxis, ax.yaxis) for tick in axis._update_ticks()]
    every_tick = {text for ax in figure.axes for axis in (ax.xaxis, ax.yaxis) for text in axis.findobj(Text)}
    labels = [axis.label for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)] + [tick.label1 for tick in ticks]
    texts = [*labels, *(text for text in figure.findobj(Text) if text not in every_tick)]
    return [text for text in texts if text.get_visible() and text.get_text()]


@pytest.mark.parametrize("chart", CHARTS, ids=lambda chart: type(chart).__name__)
def test_a_figure_is_a_legible_vector_file_at_one_columns_width(chart, tmp_path):
    figure = Result("mine", TABLE, charts=[chart]).plot(size=3.25, font_size=8)
    for text in visible_text(figure):
        box = text.get_window_extent()
        assert 8 <= text.get_fontsize() < 10 and figure.bbox.padded(1).contains(*box.p0), text
        assert figure.bbox.padded(1).contains(*box.p1), text
    assert figure.axes[0].get_position().width * 3.25 > 1
    figure.savefig(tmp_path / "figure.pdf")
    pdf = (tmp_path / "figure.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 234 ", pdf) and b"/Subtype /Type3" not in pdf and b"/Subtype /Image" not in pdf


def test_a_figure_takes_a_size_and_a_title_or_none():
    result = Result("mine", TABLE, {"model": "a model"}, charts=CHARTS[:1])
    assert result.plot(size=(5, 2), font_size=7).get_size_inches().tolist() == [5, 2]
    assert result.plot().get_suptitle().endswith("\na model") and result.plot(title="$5").get_suptitle() == "$5"
    assert [ax.get_title() for ax in result.plot(where={"place": "tens"}).axes] == ["tens"]
    assert result.plot(labels={"value": "mine"}).axes[0].get_ylabel() == "mine"
    assert not any(result.plot(title=none).get_suptitle() for none in (None, False, ""))
    assert not result.plot(ax=Figure().subplots(), title=None).axes[0].get_title()
    for options in ({"size": 85}, {"size": (1, 2, 3)}, {"font_size": 0.5}, {"size": 3, "ax": Figure().subplots()}):
        with pytest.raises(InputError, match="size"):
            result.plot(**options)
