import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.spatial import distance
from scipy.stats import ortho_group
from unchecked import unchecked

import interp
from interp import InputError, orderliness
from interp.studies.number_line.orderliness import PUBLISHED_LLAMA_3_1

clouds = st.builds(
    lambda seed, n, d: np.random.default_rng(seed).standard_normal((n, d)).cumsum(0),
    st.integers(0, 10**6),
    st.integers(2, 25),
    st.integers(2, 6),
)
grids = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=2, max_size=12).map(np.array)


def by_definition(x, measure, ties):
    hits = 0
    for i in range(len(x)):
        for side in (x[i + 1 :], x[:i][::-1]):
            found = [measure(x[i], other) for other in side]
            hits += bool(found) and found[0] == min(found) and (ties == "hit" or found.count(found[0]) == 1)
    return hits / (2 * (len(x) - 1))


@given(clouds | grids, st.sampled_from(["miss", "hit"]))
def test_it_equals_a_literal_loop(monkeypatch, x, ties):
    monkeypatch.setattr("interp.measures.orderliness._ROWS_AT_ONCE", 4)
    assert orderliness(x, ties=ties) == by_definition(x, distance.sqeuclidean, ties)
    assert orderliness(x, metric=distance.cityblock, ties=ties) == by_definition(x, distance.cityblock, ties)


@given(clouds)
def test_cosine_equals_a_literal_loop(x):
    assert orderliness(x, metric="cosine") == by_definition(x, distance.cosine, "miss")


@given(st.sets(st.integers(0, 40), min_size=2), st.integers(1, 5))
def test_a_line_scores_one_however_unevenly_spaced(powers, d):
    assert orderliness(np.outer(2.0 ** np.array(sorted(powers)), np.arange(1, d + 1))) == 1


@given(clouds, st.floats(1e-6, 1e6), st.floats(-1e3, 1e3))
def test_rotation_shift_and_scale_change_nothing(x, scale, shift):
    assert orderliness(scale * (x @ ortho_group.rvs(x.shape[1], random_state=0) + shift)) == orderliness(x)


@given(clouds, st.randoms())
def test_labels_put_items_in_order(x, rng):
    shuffled = rng.sample(range(len(x)), len(x))
    assert orderliness(x[shuffled], labels=[chr(65 + i) for i in shuffled]) == orderliness(x)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_identical_vectors_are_tied(metric):
    x = torch.randn(960, generator=torch.Generator().manual_seed(0)).expand(201, -1) * 1e3
    assert orderliness(x, metric=metric) == 2 / 400  # the two items that have no rival
    assert orderliness(x, metric=metric, ties="hit") == 1


def test_half_precision_is_measured_in_full():
    line = torch.stack([torch.arange(200.0), torch.full((200,), 6e4)], dim=1)
    assert orderliness(torch.stack([line, line.flip(0)]).half()).tolist() == [1, 1]


@unchecked()
def test_chance():
    chance = interp.orderliness_chance(201)
    assert (round(chance.mean, 3), round(chance.std, 3)) == (0.029, 0.008)
    simulated = orderliness(np.random.default_rng(0).standard_normal((2000, 5, 3))).mean()
    assert interp.orderliness_chance(5).mean == pytest.approx(25 / 48) == pytest.approx(simulated, abs=0.015)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([[0.0], [np.nan]], {}, "item 1 holds NaN"),
        ([[0.0]], {}, "number of items"),
        ([[0.0], [1.0]], {"labels": [3, 3]}, "label 3 is repeated"),
        ([[0.0], [1.0]], {"labels": [3, "a"]}, "cannot be sorted"),
        ([[0.0], [1.0]], {"metric": "cosine"}, "zero vector"),
        ([[0.0], [1.0]], {"metric": "euclid"}, "did you mean 'euclidean'"),
        ([0.0, 1.0], {}, "shape"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with unchecked(), pytest.raises(InputError, match=message):
        orderliness(x, **options)


def test_the_decline_rule_on_the_published_llama_curve():
    found = interp.find_decline(PUBLISHED_LLAMA_3_1)
    assert (found.peak, found.valley, found.rebound) == (1, 11, 15)


@given(st.integers(0, 10**6), st.floats(0.1, 0.7))
def test_noise_on_a_falling_curve_is_no_second_phase_and_no_late_rise(seed, fall):
    curve = 0.9 - np.linspace(0, fall, 33) + np.random.default_rng(seed).normal(0, 0.01, 33)
    assert not interp.find_decline(curve).two_phase and interp.find_late_rise(curve) is None


def test_late_rise_and_onset_by_hand():
    assert interp.find_late_rise([0.2, 0.6, 0.5, 0.3, 0.3, 0.32, 0.5, 0.7, 0.6]) == 6
    assert not interp.find_decline([0.9, 0.5, 0.3, 0.6]).two_phase  # it never falls again
    y = np.array([0.5, 0.5, 0.72, 0.77, 0.97, 1.0, 0.8])
    found = interp.find_onset(y, y - 0.05, y + 0.05, [0.5] * 7)
    assert (found.onset, found.peak) == ((3, 2, 4), (5, 4, 5))
    assert interp.find_onset(y, y - 0.05, y + 0.05, [0.9] * 7) is None


@pytest.mark.parametrize("method", ["tsne", "pca", "svd", "isomap"])
def test_a_projection_reports_what_it_does_to_orderliness(method):
    t = np.linspace(0, 1, 12)
    found = interp.project(np.stack([t, t**2, t**3], axis=1), method=method)
    assert found.faithful and found.before == found.after == orderliness(found.points) == 1


def test_the_closest_perplexity_is_shown_if_none_qualifies():
    x = np.random.default_rng(0).standard_normal((5, 20))
    assert not interp.project(x, tolerance=0.0).faithful


@unchecked()
def test_the_null_that_knows_the_tokens():
    """Among ten siblings in a random order, the next is the nearest of m with chance 1/m."""
    by_digit = interp.orderliness_null([f"{n:03}" for n in range(200)], trials=200)
    assert by_digit.mean == pytest.approx(sum(1 / m for m in range(1, 10)) / 10, abs=0.02) and by_digit.std > 0.04
    whole, chance = interp.orderliness_null([[n] for n in range(50)], trials=200), interp.orderliness_chance(50)
    assert (whole.mean, whole.std) == pytest.approx((chance.mean, chance.std), abs=0.006)
    items = [str(n) for n in range(30)]
    framed = interp.orderliness_null(["a long context " * 9 + item for item in items], trials=20)
    assert framed == interp.orderliness_null(items, trials=20)


def test_words_are_never_sorted_alphabetically():
    line, sizes = np.array([[2.0], [0.0], [3.0], [1.0]]), ["large", "small", "huge", "medium"]
    for labels in (sizes, list("LSXM"), [(1, size) for size in sizes], pd.Categorical(sizes)):
        with pytest.raises(interp.InputError, match="place in the order is unknown"):
            interp.orderliness(line, labels=labels)
    ranked = pd.Categorical(sizes, ["small", "medium", "large", "huge"], ordered=True)
    for labels in (ranked, pd.Series(ranked), list("cadb"), ["10", "8", "11", "9"]):
        assert interp.orderliness(line, labels=labels) == 1
