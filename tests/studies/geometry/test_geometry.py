"""Bases, their fits and the spectrum, and the two studies on models whose geometry is planted."""

import re
from dataclasses import replace

import numpy as np
import planted
import planted_helix
import pytest
import scripted
import torch
from judging import outcomes
from planted_helix import SETTINGS, helix
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_predict

import interp
from interp import InputError, Settings
from interp.measures.geometry.folds import Folds
from interp.studies.geometry import swap
from interp.studies.geometry.residues import ItemValues

BY_LINE = "helix read by its line"
BY_SLOW_CIRCLE = "helix read by a slow circle"
BY_TWO_CIRCLES = "helix read by two circles"
NUMBERS = np.arange(100)
NOISE = torch.randn(100, 20, generator=torch.Generator().manual_seed(0))


def ranks(values, **options):
    return {name: basis.shape[1] for name, basis in interp.number_bases(values, **options).items()}


def verdicts(result):
    return list(outcomes(result).values())


def test_a_basis_has_its_true_rank_and_its_controls_have_the_same():
    circles = {"circle-2": 1, "circle-5": 2, "circle-10": 2, "circle-100": 2}
    of_helix, of_digits = ["helix", "other-periods", "polynomial"], ["digit-circles", "base-7", "base-9", "base-11"]
    expected = {"line": 1, "log": 1, "digit-lines": 2} | dict.fromkeys(of_helix, 8) | dict.fromkeys(of_digits, 4)
    assert ranks(NUMBERS) == expected | circles
    fives = ranks(range(-50, 51, 5))
    assert not {"log", "circle-5"} & set(fives) and (fives["circle-10"], fives["helix"]) == (1, 4)
    assert "circle-100" not in ranks(range(30)) and ranks(range(12), periods=[12])["helix"] == 3
    assert interp.number_bases([0, 25, 50, 75])["circle-100"].tolist() == [[1, 0], [0, 1], [-1, 0], [0, -1]]


def test_fits_equal_scikit_learns_on_the_same_folds():
    values, x = NUMBERS // 2, NOISE.double().numpy()
    basis = interp.number_bases(values)["helix"]
    splits = Folds.deal("values", values.tolist(), list(map(str, NUMBERS)), 0).splits()
    splits = [(np.flatnonzero(train), np.flatnonzero(test)) for train, test in splits]
    assert not any(set(values[train]) & set(values[test]) for train, test in splits)
    expected = cross_val_predict(LinearRegression(), basis, x, cv=splits)
    assert interp.fit_basis(NOISE, values, basis).layer(0).numpy() == pytest.approx(expected, abs=1e-5)
    projected, means = (interp.fit_basis(NOISE, values, rank).layer(0).numpy() for rank in (3, 0))
    for train, test in splits:
        pca = PCA(3).fit(x[train])
        assert projected[test] == pytest.approx(pca.inverse_transform(pca.transform(x[test])), abs=1e-5)
        assert means[test[0]] == pytest.approx(x[train].mean(0), abs=1e-6)


def test_removing_a_part_leaves_the_others_even_where_they_go_together():
    states, bases = helix(NUMBERS), interp.number_bases(NUMBERS)
    parts = {name: bases[name] for name in ("line", "circle-2", "circle-5", "circle-10", "circle-100")}
    left = interp.fit_basis(states, NUMBERS, parts, remove="line").layer(0)
    assert left[:, 0].std() < 3 < states[:, 0].std() and torch.allclose(left[:, 1:], states[:, 1:], atol=1e-3)
    with pytest.raises(InputError, match="unknown part 'lines'"):
        interp.fit_basis(states, NUMBERS, parts, remove="lines")
    with pytest.raises(InputError, match="other parts of the basis contain some of 'line'"):
        interp.fit_basis(states, NUMBERS, bases, remove="line")


def test_a_small_column_counts_beside_a_huge_one():
    n = np.arange(360)
    states, basis = helix(n)[:, 5:7], np.hstack([np.vander(n * 1.0, 7), interp.number_bases(n)["circle-10"]])
    assert torch.allclose(interp.fit_basis(states, n, basis).layer(0), states, atol=1e-3)


@pytest.mark.parametrize(("values", "scale"), [(NUMBERS, 1), (NUMBERS[::-1] * 3 - 70, 3)])
def test_the_spectrum_is_each_circles_share_of_the_variance(values, scale):
    states = helix(NUMBERS)[:, 1:] * torch.tensor([1, 1, 1, 1, 2, 2, 0, 0])
    power = interp.fourier_spectrum(states, values).table.set_index("period").power
    assert power[[2 * scale, 5 * scale, 10 * scale]].tolist() == pytest.approx([1 / 6, 1 / 6, 4 / 6])
    assert interp.fourier_spectrum(NOISE, values).table.power.sum() == pytest.approx(1)


@pytest.mark.parametrize("values", [range(7), range(34), range(104), [0, 0, 0, 2, 4, 4, 6]], ids=str)
def test_a_lines_powers_add_up_to_one_at_any_length(values):
    line = torch.tensor(values, dtype=torch.float32)[:, None]
    assert interp.fourier_spectrum(line, values).table.power.sum() == pytest.approx(1)


def test_uneven_values_have_no_spectrum():
    with pytest.raises(InputError, match="evenly spaced values, and these are 1 to 197 apart"):
        interp.fourier_spectrum(NOISE, NUMBERS**2)
    result = interp.run_study("geometry", planted_helix.adder(), replace(SETTINGS, items=[*range(40), 99], layers=[0]))
    assert result.tables["spectrum"].empty and "no spectrum" in " ".join(result.findings)
    assert not result.tables["residues"].is_peak.any()


def test_a_period_under_two_steps_is_not_given_anothers_peak():
    result = interp.run_study("geometry", planted_helix.adder(), replace(SETTINGS, items="0..199:3", layers=[0]))
    peaks = result.tables["residues"].query("numbers == 'all'").set_index("period").is_peak
    assert peaks[[2, 5, 10]].tolist() == [False, False, True] and "under 6 shows as" in " ".join(result.findings)


def test_the_default_list_has_the_decimal_periods_although_it_has_201_items():
    power = interp.fourier_spectrum(helix(range(201))[:, 1:], range(201)).table.set_index("period").power
    assert power[[2, 5, 10, 100]].tolist() == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.parametrize(
    ("items", "values", "periods"),
    [
        ("-2..2", [-2, -1, 0, 1, 2], (2, 5, 10, 100)),
        ("0..1:0.25", [0, 25, 50, 75, 100], (2, 5, 10, 100)),
        ("007,.5,+1.25,\N{MINUS SIGN}3", [700, 50, 125, -300], (2, 5, 10, 100)),
        ("words:19..21", [19, 20, 21], (2, 5, 10, 100)),
        ("weekdays", list(range(7)), (7,)),
        ("1,2,many", [0, 1, 2], (3,)),
    ],
)
def test_what_an_item_stands_for(items, values, periods):
    found = ItemValues.of(interp.sequence(items))
    assert (found.values, found.periods) == (values, periods)


@pytest.mark.parametrize("items", ["months", "weekdays", "-50..50:5", "0..1:0.05", "1,10,100,1000,5000,20000", "1..4"])
def test_geometry_takes_any_list(model, items):
    result = interp.run_study("geometry", model, Settings(items=items, layers=[0, 2]))
    assert result.table.empty == (items == "1..4") and "holds" not in verdicts(result)
    assert ("circle-12" in set(result.table.basis)) == (items == "months")
    assert "nan" not in " ".join(result.findings)


def test_a_number_of_several_tokens_is_not_judged_at_its_embedding(model):
    result = interp.run_study("geometry", model, Settings(items="10..49", layers=[0, 1]))
    assert set(result.table.layer) == {0, 1}
    assert {layer for name in ("best", "residues", "circles") for layer in result.tables[name].layer} == {1}


def test_geometry_finds_a_planted_helix():
    result = interp.run_study("geometry", planted_helix.adder(), replace(SETTINGS, layers=[0]))
    r2 = result.table.set_index(["basis", "rank"]).r2
    assert r2["helix", 8] > 0.99 > 0.85 > max(r2["polynomial", 8], r2["other-periods", 8])
    assert result.table.token_null.max() < 0.1
    assert set(result.tables["spectrum"].query("period < 20").nlargest(3, "power").period) == {2, 5, 10}
    ones = result.tables["circles"].query("panel.str.startswith('period 10 ')")
    assert np.abs(ones.x + 1j * ones.y - np.exp(2j * np.pi * NUMBERS / 10)).max(skipna=False) < 0.05


def test_a_shape_is_reported_at_its_own_best_layer():
    def script(text, _):
        states = 0.02 * scripted.noise(text)
        if text.isdigit():
            states[:2, 3], states[2:, 3:9] = int(text) / 100, helix([int(text)], (2, 5, 10))[0, 1:]
        return states

    result = interp.run_study("geometry", scripted.scripted(script), SETTINGS)
    line = result.tables["best"].set_index("basis").loc["line"]
    assert line.peak_layer < 2 <= line.layer and line.r2 < 0.1 and line.peak > 0.7
    assert f"line {line.peak:.2f} at {line.peak_layer}" in result.findings[0]


def test_ten_digits_vectors_fit_a_helix_and_the_null_says_so(model):
    result = interp.run_study("geometry", model, Settings(items="100..299", layers=[0]))
    row = result.table.set_index("basis").loc["helix"]
    assert 0.4 < row.r2 < row.token_null and "may only tell tokens apart" in result.findings[0]
    assert result.tables["residues"].query("period <= 10").token_null.min() > 0.95


@pytest.mark.parametrize(
    ("name", "enough", "needed"),
    [
        (BY_LINE, ["line"], ["line"]),
        (BY_SLOW_CIRCLE, ["circle-100"], ["circle-100"]),
        (BY_TWO_CIRCLES, [], ["circle-10", "circle-100"]),
    ],
)
def test_the_swap_tells_which_part_of_one_helix_a_model_reads(result_of, name, enough, needed):
    result = result_of("geometry-swap", name)
    main = f"layer == {result.meta['main_layer']}"
    recovered = result.table.query(main).set_index("basis").recovered
    lost = result.tables["removed"].query(main).set_index("basis").lost.drop("helix")
    assert (recovered["mean"], recovered["real"]) == (0, 1) and recovered["helix"] == pytest.approx(1, abs=0.02)
    assert recovered[lost.index].tolist() == pytest.approx([float(part in enough) for part in lost.index], abs=0.1)
    assert lost.tolist() == pytest.approx([float(part in needed) for part in lost.index], abs=0.1)
    assert recovered["shuffled-helix"] < 0.1


def test_the_swap_says_where_a_random_change_does_as_much_harm(result_of):
    findings = result_of("geometry-swap", BY_SLOW_CIRCLE).findings
    assert any(re.match("For .*circle-100.*removal cannot show", text) for text in findings)


def test_the_swap_finds_enough_solved_sums_in_a_model_that_solves_a_third():
    model = planted_helix.adder()
    model.b_U[model.tokenizer.convert_tokens_to_ids([str(n) for n in range(200) if n % 3])] = -1e7
    assert interp.run_study("geometry-swap", model, replace(SETTINGS, layers=[1], pairs=12)).meta["n"] == 12


def test_a_circle_that_repeats_another_is_not_removed_twice():
    settings = replace(SETTINGS, layers=[1], problems=[interp.Problem(a, 3) for a in range(0, 200, 5)])
    removed = interp.run_study("geometry-swap", planted_helix.adder(), settings).tables["removed"]
    assert removed.basis.tolist() == ["line", "circle-2", "circle-100", "helix"]


def test_the_swap_scores_each_number_once_and_draws_orderliness_beside_the_shares(result_of):
    result = result_of("geometry-swap", BY_LINE)
    scores = result.tables["prompts"].query("layer == 1 and state == 'real'")
    assert scores.number.is_unique
    assert scores.value.tolist() == pytest.approx([1 / (1 + 2 * np.exp(-5))] * 32, abs=2e-3)  # as it was planted
    assert {"orderliness", "recovered by the line"} <= {text.get_text() for text in result.plot().legends[0].texts}


def test_a_comparison_names_each_models_own_task(result_of):
    adder = result_of("geometry-swap", BY_LINE)
    meta = {**adder.meta, "model": "other", "task": "greater-than"}
    other = replace(adder, meta=meta, charts=swap.charts(adder.tables, meta))
    first, second = interp.compare([adder, other]).charts[0].title.splitlines()
    assert first.startswith(f"{adder.meta['model']}: ") and "of addition" in first
    assert second.startswith("other: ") and "of greater-than" in second
    alike = interp.compare([adder, replace(adder, meta={**adder.meta, "model": "other"})])
    assert alike.charts[0].title == adder.charts[0].title and set(alike.table.task) == {"addition"}


@pytest.mark.parametrize(
    ("name", "state", "as_good_as"),
    [
        (BY_LINE, "shuffled-line", "line"),
        (BY_LINE, "random like line", "without line"),
        (BY_TWO_CIRCLES, "polynomial", "helix"),
        (BY_TWO_CIRCLES, "digit-lines", "helix"),
        (BY_TWO_CIRCLES, "shuffled-helix", "helix"),
    ],
)
def test_a_control_that_does_as_well_leaves_the_use_unexplained(result_of, name, state, as_good_as):
    result = result_of("geometry-swap", name)
    prompts = result.tables["prompts"].copy()
    for layer in prompts.layer[prompts.state == state].unique():
        own, other = ((prompts.layer == layer) & (prompts.state == name) for name in (state, as_good_as))
        prompts.loc[own, "value"] = prompts.value[other].to_numpy()
    assert sorted(verdicts(result)) == ["does not hold", "holds"]
    assert sorted(verdicts(replace(result, tables={"prompts": prompts}))) == ["cannot tell", "does not hold"]


def test_with_a_token_for_each_digit_the_last_token_alone_does_as_well_as_any_shape():
    settings = Settings(problems=planted.PROBLEMS, template=planted.TEMPLATE)
    result = interp.run_study("geometry-swap", planted.Planted("digits").model, settings)
    recovered = result.table.set_index("basis").recovered
    assert recovered[["last-token", "digit-lines"]].tolist() == pytest.approx([1, 1], abs=0.01)
    assert result.tables["layers"].tested.tolist() == [True, False, False, False]  # layer 1 has read the number
    assert "only the last is overwritten" in result.findings[1] and "holds" not in verdicts(result)


def test_the_swap_says_why_it_measures_nothing(load):
    def reason(model, **settings):
        return interp.run_study("geometry-swap", model, replace(SETTINGS, **settings)).meta["skipped"]

    assert "last two digits as a token" in reason(load("qwen3"))
    assert "the context holds 8" in reason(planted_helix.adder(embed=planted_helix.digits_on_lines))
    assert "at no layer tried" in reason(planted_helix.adder(), layers=[2])
    assert "there are 12" in reason(planted_helix.adder(), problems=[interp.Problem(a, 20) for a in range(12)])
    with pytest.raises(InputError, match="layers 0 to 2, not 7"):
        reason(planted_helix.adder(), layers=[7])


@pytest.mark.real
@pytest.mark.slow
def test_gpt2_has_the_decimal_periods_and_uses_its_helix_more_than_its_line(pretrained):
    gpt2 = pretrained("openai-community/gpt2")
    acts = interp.capture(gpt2, [f" {n}" for n in range(360)], layers=0, bos=True)
    spectrum = interp.fourier_spectrum(acts, range(360)).table
    assert set(spectrum.query("period < 20").nlargest(4, "power").period) == {2, 2.5, 5, 10}

    result = interp.run_study("geometry-swap", gpt2, Settings(template="{a}+{b} =", layers=[4], pairs=24))
    value = result.table.set_index("basis").value
    assert result.meta["task"] == "greater-than" and "cannot add" in result.findings[0]
    assert value["real"] > value["helix"] > value["line"] > value["circle-10"] == pytest.approx(value["mean"], abs=0.05)
