"""`mechanism` on adders whose algorithm is known, and the scores that the study is made of."""

from dataclasses import replace

import numpy as np
import pandas as pd
import planted
import pytest
from judging import opening_answers
from planted_columns import SETTINGS, SUMS, column_adder
from sklearn.metrics import r2_score

import interp
from interp import Account, InputError, Problem
from interp.studies.common.addition import carry_in
from interp.studies.common.causal import split_sums
from interp.studies.common.coordinate import find_coordinates
from interp.studies.mechanism import scores
from interp.studies.mechanism.disputed_sources import build_sources
from interp.studies.mechanism.pushes import judge_pushes

BUILT_IN = {account.name: account for account in interp.ACCOUNTS}


def left_standing(result):
    return result.tables["accounts"].query("standing").groupby("place").hypothesis.agg(set).to_dict()


def test_the_accounts_of_a_cascade():
    values = {name: account.value(Problem(148, 253), "tens") for name, account in BUILT_IN.items()}
    expected = [1, False, "depends on the carry in", 9, 1.01, True]
    assert values == dict(zip(BUILT_IN, expected, strict=True))
    assert all(int(BUILT_IN["potential"].value(p, place)) == p.carry(place) for p in SUMS for place in ("ones", "tens"))


@pytest.mark.parametrize("account", BUILT_IN)
def test_a_planted_account_is_identified(result_of, account):
    result = result_of("mechanism", account)
    at_the_ones = next((one for one in ({"carry", "lookahead"}, {"column-sum", "potential"}) if account in one), None)
    assert left_standing(result) == {"ones": at_the_ones or {account}, "tens": {account}}
    assert result.findings[3].startswith(f"For the tens carry, the hypothesis that fits best is {account}")
    assert ("here the same as" in result.findings[0]) == bool(at_the_ones)
    assert result.table.query("hypothesis == @account and layer == 2").r2.min() > 0.99
    assert len(result.table) == 2 * 6 * 6 and result.table.query("layer == 0 and place == 'tens'").r2.isna().all()


def test_a_cascade_tells_the_schoolbook_from_the_lookahead_though_one_cannot_solve_it(result_of):
    for account, effect in {"carry": 1, "lookahead": 0}.items():
        dose = result_of("mechanism", account).tables["dose"].query("place == 'tens' and 8 <= column_sum <= 10")
        assert list(dose.n) == [24] * 6 and list(dose.carries) == [0, 0, 0, effect, 1, 1]
        assert list(dose.solved) == [1, 1, 1, effect, 1, 1]


def test_the_dose_response_of_a_graded_adder_is_a_line_and_then_a_threshold(result_of):
    tables = result_of("mechanism", "column-sum").tables
    dose = tables["dose"].query("place == 'ones'")
    assert np.corrcoef(dose.column_sum, dose.coordinate)[0, 1] > 0.999 and set(dose.column_sum) == set(range(19))
    for _, curve in tables["response"].groupby(["place", "base"]):
        assert curve.carries.is_monotonic_increasing and (curve.carries.iloc[0], curve.carries.iloc[-1]) == (0, 1)
    assert "At no later layer is it shown to be a step" in result_of("mechanism", "column-sum").findings[2]
    assert result_of("mechanism", "carry").findings[2].endswith("is a ramp at layer 1, and becomes a step at layer 2.")


def test_a_bit_that_no_account_describes_does_not_pass_for_a_ramp_and_ones_own_account_wins(result_of):
    model = column_adder("larger threshold")
    without = result_of("mechanism", "larger threshold")
    assert without.tables["accounts"].query("standing and place == 'tens'").graded.all()
    assert "no hypothesis is named, since a bit" in without.findings[3]

    mine = Account("twelve", lambda problem, place: problem.column(place) >= 12)
    result = interp.compare_accounts(model, [mine], replace(SETTINGS, layers=[2]))
    assert left_standing(result) == {"ones": {"twelve"}, "tens": {"twelve"}} and result.name == "mechanism"
    built_in = result.table.query("hypothesis != 'twelve'")
    assert list(built_in.r2) == pytest.approx(list(without.table.query("layer == 2").r2), rel=1e-5, abs=1e-8)


def test_a_ramp_that_is_only_left_over_is_not_named(result_of):
    left_over = interp.run_study("mechanism", column_adder("carry", size=6.0), replace(SETTINGS, layers=[2]))
    for result, slope, jump in [(left_over, 0, 1), (result_of("mechanism", "column-sum"), 1, 0)]:
        row = result.tables["pushes"].query("place == 'tens'").iloc[0]
        assert (row.slope, row.jump) == pytest.approx((slope, jump), abs=0.25)
    assert "no hypothesis is named, since the ramp" in left_over.findings[3]


def test_a_random_push_can_flip_a_carry_too(result_of):
    pushes = result_of("mechanism", "carry").tables["pushes"]
    assert (pushes.matched > 0).all() and (pushes.matched < pushes.flipped).all()


def test_an_amount_whose_far_sums_never_flip_is_not_said_to_jump():
    row = {"place": "ones", "layer": 1, "low": 0.7, "high": 1.0, "matched_high": 0.1}
    row |= {"jump": 0.45, "jump_low": 0.39, "jump_high": 0.52}
    verdicts = judge_pushes(pd.DataFrame([row | {"flipped": share} for share in (0.78, 0.96)]), "jump")
    assert [verdict.outcome for verdict in verdicts] == ["cannot tell", "holds"]


def test_a_layer_that_does_as_well_is_named_since_another_account_may_win_there(result_of):
    """This adder reads the column's sum at layer 1, and the bit that it makes of it at layer 2."""
    result = result_of("mechanism", "bit beside a ramp")
    (chosen,) = set(result.tables["use"].query("place == 'tens'").layer)
    (other,) = {1, 2} - {chosen}
    assert result.meta["close_layers"]["tens"] == [other] and result.findings[-1].endswith(f"`--layers {other}`.")
    assert f"At layer {chosen}," in (answers := " ".join(opening_answers(result))) and "may make a bit" in answers

    at_one_layer = interp.run_study("mechanism", column_adder("carry", size=6.0), replace(SETTINGS, layers=[1]))
    assert at_one_layer.findings[3].startswith("For the tens carry, the hypothesis that fits best is potential")
    assert at_one_layer.meta["close_layers"] == {"ones": [], "tens": []}
    assert not any("about as well" in finding for finding in at_one_layer.findings)


def test_a_layer_whose_states_are_all_alike_is_not_scored():
    result = interp.run_study("mechanism", column_adder("carry"), replace(SETTINGS, problems=SUMS[:400], layers=[0]))
    assert set(result.table.place) == {"ones"} and "they are all alike" in result.findings[-2]


@pytest.mark.slow
def test_accounts_that_the_data_cannot_separate_are_both_named():
    nearly = Account("nearly", lambda problem, place: problem.column(place) + problem.a % 7 / 100, graded=True)
    constant, bit = Account("constant", lambda *_: 1), Account("bit", Problem.carry, graded=True)
    result = interp.compare_accounts(column_adder("column-sum"), [nearly, constant, bit], replace(SETTINGS, layers=[2]))
    own = result.tables["accounts"].query("place == 'tens'").tail(3)
    assert list(own.same_as) == ["nearly", "constant", "carry"] and list(own.graded) == [True, False, False]
    assert result.findings[3].startswith("For the tens carry, the data cannot separate column-sum and nearly.")


@pytest.mark.parametrize("name", ["carry", "best bit"])
def test_an_account_needs_a_name_of_its_own(name):
    with pytest.raises(InputError, match="is taken"):
        interp.compare_accounts(column_adder("carry"), [Account(name, Problem.column)])


def test_an_account_that_gives_no_usable_value_is_refused_by_name():
    with pytest.raises(InputError, match="2 arguments"):
        Account("mine", lambda problem: problem.a)
    for value, graded in [("high", True), (float("nan"), True), (float("nan"), False), ([1], False)]:
        with pytest.raises(InputError, match="the hypothesis 'mine' must give"):
            scores.predictors(Account("mine", lambda *_, value=value: value, graded=graded), "ones", SUMS)


@pytest.mark.parametrize("kind", ["digits", pytest.param("threes", marks=pytest.mark.slow)])
def test_two_digit_sums_have_one_place_whatever_the_tokenizer(kind):
    settings = replace(SETTINGS, problems=planted.EVEN_PROBLEMS)
    own = Account("larger digit", lambda p, place: max(p.digit(place, "a"), p.digit(place, "b")), graded=True)
    result = interp.compare_accounts(planted.Planted(kind).model, [own], settings)
    assert set(result.table.place) == {"ones"}
    use = result.tables["use"].iloc[0]
    if kind == "digits":
        assert use.low > 0.5
    else:  # the mean difference also changes the ones digit, which is in the same token
        assert use.high < 0.5 and "no hypothesis is named" in result.findings[0]
        assert not [
            finding for finding in result.findings if "about as well" in finding or "digit's position" in finding
        ]


def test_sources_are_new_to_the_direction_and_cover_every_column_sum():
    sums = split_sums(column_adder("lookahead"), SETTINGS, test_share=0.5)
    sources = build_sources(sums, "tens")
    assert not {p.group for p in sources} & {p.group for p in sums.fit + sums.validation}
    assert len({(p.column("tens"), carry_in(p, "tens")) for p in sources}) == 19 * 2
    assert all(min(p.operands) >= 100 and p.answer < 1000 for p in sources)


def test_the_coordinate_is_0_and_1_at_the_means_and_an_edit_sets_it():
    sums = split_sums(column_adder("potential"), SETTINGS)
    coordinate = find_coordinates(sums)[0]["tens"]
    values = pd.Series(coordinate.read(sums.training(coordinate.feature), 2))
    assert list(values.groupby([p.carry("tens") for p in sums.fit]).mean()) == pytest.approx([0, 1], abs=1e-4)
    with interp.patching.apply(sums.model, coordinate.set_to([-1.0, 0.3])):
        acts = interp.capture(sums.model, sums.test[:2], at="answer.hundreds", **SETTINGS.format)
    assert list(coordinate.read(acts, coordinate.layer)) == pytest.approx([-1, 0.3], abs=1e-4)


def test_r_squared_is_scikit_learns_and_extra_parameters_earn_nothing_held_out():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    y = x + rng.normal(size=(400, 1))
    padded = np.hstack([x, rng.normal(size=(400, 80))])
    errors = {name: scores.coordinate_errors(one, y, 200)[:, 0] for name, one in {"one": x, "many": padded}.items()}
    table, leads = scores.r_squared(errors, (y[200:, 0] - y[200:].mean()) ** 2)
    line = np.polyval(np.polyfit(x[:200, 0], y[:200, 0], 1), x[200:, 0])
    assert table.r2[0] == pytest.approx(r2_score(y[200:, 0], line)) and table.low[0] < table.r2[0] < table.high[0]
    assert list(leads.ahead) == [True, False]


def test_the_best_bit_equals_a_search_over_every_threshold():
    values = np.random.default_rng(0).gamma(2, size=120)
    fit, held_out = values[:80], values[80:]
    splits = [(fit[fit < cut], fit[fit >= cut]) for cut in np.sort(fit)[1:]]
    low, high = min(splits, key=lambda parts: sum(part.var() * len(part) for part in parts))
    expected = np.minimum((held_out - low.mean()) ** 2, (held_out - high.mean()) ** 2)
    assert scores.best_bit_errors(values, 80) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ahead", "left"),
    [([], "ab"), (["ab"], "a"), (["ab", "ba"], "ab"), (["ca", "cb"], "c"), (["ab", "bc", "ca"], "abc")],
)
def test_which_accounts_stand(ahead, left):
    leads = pd.DataFrame(
        [(*pair, True) for pair in ahead] + [("a", "c", False)], columns=["hypothesis", "rival", "ahead"]
    )
    assert scores.standing(leads, {"a": 2, "b": 2, "c": 3}) == list(left)
