"""Looking at results, as in a notebook: charts in one's own axes, and what an object shows of itself."""

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import interp
from interp import InputError, Result, charts

TABLE = pd.DataFrame(
    {"place": ["ones", "ones", "tens", "tens"], "layer": [0, 1, 0, 1], "moved": [0.1, 0.2, 0.3, 0.4], "kept": 0.9}
)
CURVES = Result("mine", TABLE, charts=[charts.Curves(y="moved", beside=["kept"], panels=["place"], title="$5 or $6")])
PROBLEMS = interp.sample_problems(40, answer_digits=3)


def drawn(ax):
    return [list(line.get_ydata()) for line in ax.lines]


def test_one_axes_gets_every_panel_of_the_main_measure():
    figure = Figure()
    ax, other = figure.subplots(1, 2)
    assert CURVES.plot(ax=ax) is figure and figure.axes == [ax, other] and not other.lines
    assert drawn(ax) == [[0.1, 0.2], [0.3, 0.4]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["ones", "tens"]
    assert ax.get_title() == "$5 or $6" and not ax.title.get_parse_math()


def test_several_axes_get_a_panel_each():
    grid, pair = Figure().subplots(2, 2), Figure().subplots(2)
    CURVES.plot(ax=grid)
    CURVES.plot(ax=list(pair))
    assert [drawn(ax) for ax in grid.flat] == [[[0.1, 0.2]], [[0.9, 0.9]], [[0.3, 0.4]], [[0.9, 0.9]]]
    assert [(ax.get_title(), drawn(ax)) for ax in pair] == [("ones", [[0.1, 0.2]]), ("tens", [[0.3, 0.4]])]


def test_a_second_result_in_the_same_axes_can_be_told_from_the_first():
    ax = Figure().subplots()
    CURVES.plot(ax=ax)
    CURVES.plot(ax=ax)
    assert len({line.get_color() for line in ax.lines}) == len(ax.get_legend().texts) == 4


def test_a_second_model_is_named_and_earlier_data_stay_in_view():
    ax = Figure().subplots()
    ax.plot([0, 1], [5, 50])
    for model in "AB":
        Result("mine", TABLE.head(2), {"model": model}, charts=[charts.Curves(y="moved")]).plot(ax=ax)
    assert [text.get_text() for text in ax.get_legend().texts] == ["A", "B"]
    assert ax.get_ylim()[0] <= 0.1 and ax.get_ylim()[1] >= 50


def test_axes_that_do_not_fit_are_refused_untouched():
    heatmap = Result("mine", TABLE, charts=[charts.Heatmap(y="kept", value="moved", panels=["place"])])
    axes = Figure().subplots(3)
    with pytest.raises(InputError, match="takes 1 or 2 or 4 axes, and ax has 3"):
        CURVES.plot(ax=axes)
    with pytest.raises(InputError, match="takes 2 axes, and ax has 1"):
        heatmap.plot(ax=axes[0])
    assert not any(ax.has_data() for ax in axes)
    heatmap.plot(ax=axes[:2])
    assert axes[1].collections[0].get_array().tolist() == [[0.3, 0.4]]


def test_panels_of_curves_share_their_x_range():
    result = Result("mine", TABLE.assign(layer=[0, 1, 0, 30]), charts=[charts.Curves(y="moved", panels=["place"])])
    first, second = result.plot().axes
    assert first.get_xlim() == second.get_xlim()


def test_activations_at_a_glance(model):
    acts = interp.capture(model, PROBLEMS, at="a.ones", layers=[1, 3])
    assert len(acts) == 40 and len(acts.select(PROBLEMS[:3])) == 3
    assert (
        repr(acts) == f"Activations(shape=(2, 40, {model.cfg.d_model}), layers=[1, 3], site='resid_post', at='a.ones')"
    )
    deep = interp.Activations(torch.zeros(33, 5, 8), tuple(range(33)), (), {})
    assert (len(deep), repr(deep)) == (5, "Activations(shape=(33, 5, 8), layers=[0, 1, ..., 32])")


def test_a_result_shows_its_findings_and_table():
    shown = Result("mine", TABLE, {"model": "m"}, {"more": TABLE}, findings=["a < b"])._repr_html_()
    assert all(part in shown for part in ("mine, on m", "a &lt; b", "<td>0.400</td>", ".tables[&#x27;more&#x27;]"))
