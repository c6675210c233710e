"""`fit_regression` against scikit-learn, on planted shapes, and as a direction."""

import numpy as np
import pandas as pd
import planted_helix
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import interp
from interp import InputError, Prompt, patching
from interp.measures.geometry.folds import Folds

NUMBERS = np.arange(200)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


HELIX = planted_helix.helix(NUMBERS) @ noise(9, 64, seed=1) + 3 * noise(200, 64)


@pytest.mark.parametrize("width", [7, 90])
def test_it_equals_scikit_learn_at_the_same_penalty(width):
    x = noise(2, 60, width) + 5
    y = (x[1, :, :3].sum(1) + noise(60, seed=1)).double().numpy()
    fit = interp.fit_regression(x, y, penalty=3.0)
    splits = Folds.deal("values", y.tolist(), list(map(str, range(60))), 0).splits()
    splits = [(np.flatnonzero(train), np.flatnonzero(test)) for train, test in splits]
    for layer, features in enumerate(x.double().numpy()):
        ridge = Ridge(alpha=3.0).fit(features, y)
        held_out = cross_val_predict(ridge, features, y, cv=splits)
        assert fit.weight["target"][layer, 0].numpy() == pytest.approx(ridge.coef_, abs=1e-6)
        assert fit.bias["target"][layer].item() == pytest.approx(ridge.intercept_, abs=1e-5)
        assert fit.held_out["target"][layer, :, 0].numpy() == pytest.approx(held_out, abs=1e-5)
        assert fit.table.r2[layer] == pytest.approx(r2_score(y, held_out), abs=1e-9)


@pytest.mark.parametrize("width", [6, 40])
def test_each_fold_chooses_its_penalty_by_refitting_without_each_of_its_own_values(width):
    values = np.array([*range(14), *range(8), 0, 1, 2], dtype=float)  # one to three prompts a value
    x = (torch.tensor(values)[:, None] * 0.2 * noise(width, seed=1) + noise(25, width)).float().double().numpy()
    penalties, expected, chosen = [0.1, 2, 5, 8, 12, 20, 300], np.zeros(25), set()
    for train, test in Folds.deal("values", values.tolist(), list(map(str, range(25))), 0).splits():
        own = {"X": x[train], "y": values[train]}
        inner = [cross_val_predict(Ridge(p), **own, groups=own["y"], cv=LeaveOneGroupOut()) for p in penalties]
        best = penalties[np.square(inner - own["y"]).sum(1).argmin()]
        expected[test] = Ridge(best).fit(**own).predict(x[test])
        chosen.add(best)
    found = interp.fit_regression(x, values, penalty=penalties).held_out["target"][0, :, 0]
    assert found.numpy() == pytest.approx(expected, abs=1e-4) and len(chosen) > 1


def test_a_planted_helix_is_recovered_and_noise_or_a_wrong_period_is_not():
    periods = {"line": None} | {str(period): period for period in (2, 5, 10, 100, 7, 13)}
    table = interp.fit_regression(torch.stack([HELIX, noise(200, 64)]), dict.fromkeys(periods, NUMBERS), periods).table
    is_planted = (table.layer == 0) & ~table.period.isin([7, 13])
    assert is_planted.sum() == 5 and table.low[is_planted].min() > 0.95
    assert table.r2[~is_planted].max() < 0.1 and table.control.max() < 0.1
    assert ((table.low < table.r2) & (table.r2 < table.high)).all()


def test_remembering_each_value_scores_only_if_prompts_are_held_out_and_then_the_control_shows_it():
    values = np.repeat(np.arange(30), 8)
    x = noise(30, 64)[values] + 0.1 * noise(240, 64, seed=1)
    by_value, by_prompt = (interp.fit_regression(x, values, groups=groups).table for groups in (None, range(240)))
    assert by_value.r2[0] < 0.1 and by_value.n[0] == 30
    assert by_prompt.r2[0] > 0.95 and by_prompt.control[0] > 0.95


def test_a_prompts_group_is_never_on_both_sides():
    problems = [interp.Problem(a, b) for a in range(15) for b in range(15)]
    for train, test in Folds.deal("values", [p.a for p in problems], problems, 0).splits(problems):
        trained, tested = ([p for p, inside in zip(problems, side, strict=True) if inside] for side in (train, test))
        assert len(trained) == 144 and not {p.group for p in trained} & {p.group for p in tested}
    prompts = [Prompt(str(n), group="one template") for n in NUMBERS]
    acts = interp.Activations(HELIX[None], (0,), tuple(prompts), {})
    with pytest.raises(InputError, match="groups="):
        interp.fit_regression(acts, NUMBERS)
    assert interp.fit_regression(acts, NUMBERS, groups=NUMBERS).table.r2[0] > 0.95


def test_neither_order_nor_units_nor_other_targets_change_a_score():
    acts = interp.Activations(HELIX[None], (3,), tuple(Prompt(str(n)) for n in NUMBERS), {})
    alone = interp.fit_regression(acts, NUMBERS).table.r2[0]
    backwards = interp.fit_regression(acts.select(acts.prompts[::-1]), lambda prompt: int(prompt.text))
    table = pd.DataFrame({"tens": NUMBERS // 10, "scaled": 1e6 - 1e3 * NUMBERS})
    among, columns = (interp.fit_regression(1e4 * HELIX, targets).table for targets in (table, table.to_numpy()))
    assert backwards.table.r2[0] == pytest.approx(alone, abs=1e-9)
    assert among.r2[1] == pytest.approx(interp.fit_regression(HELIX, NUMBERS).table.r2[0], abs=1e-6)
    assert among.r2.tolist() == columns.r2.tolist() and among.target.tolist() == ["tens", "scaled"]
    assert interp.fit_regression(HELIX, table.to_numpy(), {0: 10}).table.period.notna().tolist() == [True, False]


def test_a_layer_that_varies_only_by_rounding_explains_nothing():
    constant = noise(64).expand(200, 64)
    by_batch = constant * (1 + 2e-7 * torch.tensor(NUMBERS // 20)[:, None])
    assert interp.fit_regression(torch.stack([constant, by_batch, 0 * constant]), NUMBERS).table.r2.max() < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": NUMBERS % 2, "period": 2}, "not its residue"),
        ({"period": 1}, "same point"),
        ({"period": -10}, "above 0"),
        ({"period": {"ones": 10}}, "unknown target 'ones'"),
        ({"targets": NUMBERS[1:]}, "199 values for 200 prompts"),
        ({"targets": [*NUMBERS[1:], float("nan")]}, "finite"),
        ({"targets": list(map(str, NUMBERS))}, "not '0'"),
        ({"penalty": 0}, "above 0"),
        ({"groups": NUMBERS % 3}, "only 3 groups"),
        ({"targets": {str(n): n for n in NUMBERS}}, "a list for each target's name"),
    ],
)
def test_a_refusal_names_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        interp.fit_regression(**{"acts": HELIX, "targets": NUMBERS} | arguments)


def test_a_fits_direction_moves_its_own_quantity_in_the_model_and_no_other(tmp_path):
    model, form = planted_helix.adder("line"), planted_helix.SETTINGS.format
    acts = interp.capture(model, [interp.Problem(a, 11) for a in range(100)], at="a", layers=1, **form)
    fit = interp.fit_regression(acts, dict.fromkeys(["line", "ones"], range(100)), {"ones": 10})
    bases, sources = [interp.Problem(a, 30) for a in (12, 55, 87)], [interp.Problem(a, 30) for a in (64, 21, 40)]

    def answers(targets):
        direction = patching.Direction.load(
            patching.Direction.from_regression(fit, targets=targets).save(tmp_path / "d")
        )
        with patching.apply(model, patching.Replace(layers=1, at="a", source=sources, subspace=direction)):
            after = interp.capture(model, bases, at="a", layers=1, **form).layer(1)
            return direction.rank, (after @ fit.weight["line"][0, 0] + fit.bias["line"][0]).round().tolist()

    assert answers("line") == (1, [64, 21, 40]) and answers(None) == (3, [64, 21, 40])
    direction = patching.Direction.from_regression(fit, targets="line")
    with patching.apply(model, patching.Replace(layers=1, at="a", source=sources, subspace=direction)):
        assert interp.answers(model, bases, **form) == [94, 51, 70]
    assert answers("ones")[1] == pytest.approx([12, 55, 87], abs=6)
    with pytest.raises(InputError, match="was fitted on"):
        direction.check_unseen(acts.prompts)
    loaded = interp.Regression.load(fit.save(tmp_path))
    pd.testing.assert_frame_equal(loaded.table, fit.table)
    with pytest.raises(InputError, match="no weights"):
        patching.Direction.from_regression(loaded)


def test_a_ratio_is_of_sums_and_its_interval_covers_the_truth():
    assert interp.intervals.ratio("a", [1, 1, 4], [1e-9, 4, 8])["a"] == pytest.approx(0.5)
    assert np.isnan(list(interp.intervals.ratio("a", [1, 2], [0, 0]).values())).all()
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        wholes = rng.uniform(0, 2, 60)
        parts = 0.4 * wholes + rng.normal(0, 0.3, 60)
        rows = [interp.intervals.ratio("a", parts, wholes, among=among) for among in (1, 5)]
        assert rows[0]["a"] == pytest.approx(rows[1]["a"])
        covered.append([row["low"] < 0.4 < row["high"] for row in rows])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.99], abs=0.03)
