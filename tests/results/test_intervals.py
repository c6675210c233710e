"""A 95% interval holds the truth. Each kind is simulated with a fixed seed, at the quick preset's sizes."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from unchecked import unchecked

import interp
from interp import InputError, Problem, Prompt, intervals, patching

LEAST = 0.92


@unchecked()
def coverage(draw, truth, times=600):
    """`draw(rng)` gives an estimate and the two ends of its interval."""
    rng = np.random.default_rng(0)
    _, low, high = np.array([list(draw(rng).values()) for _ in range(times)], dtype=float).T
    return np.mean((low <= truth) & (truth <= high))


def ends(row):
    return row["low"], row["high"]


@pytest.mark.parametrize(("hits", "n"), [(0, 10), (7, 10), (200, 200)])
def test_independent_rates_have_scipys_intervals(hits, n):
    test = stats.binomtest(hits, n)
    assert ends(intervals.rate("x", np.arange(n) < hits)) == pytest.approx(tuple(test.proportion_ci(method="exact")))
    assert intervals.wilson(hits / n, n) == pytest.approx(tuple(test.proportion_ci(method="wilson")))


def test_symmetric_values_have_scipys_t_interval():
    values = np.array([1.0, 2, 4, 6, 7])
    assert ends(intervals.mean("x", values)) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_an_area_is_scikit_learns():
    rng = np.random.default_rng(0)
    first, second, labels = rng.integers(5, size=50), rng.normal(size=50), rng.random(50) < 0.3
    assert intervals.auc("x", first, labels)["x"] == pytest.approx(roc_auc_score(labels, first))
    lead = roc_auc_score(labels, first) - roc_auc_score(labels, second)
    assert intervals.auc("x", first, labels, against=second)["x"] == pytest.approx(lead)


def test_repeats_add_nothing():
    values, problems = np.random.default_rng(0).exponential(size=200), interp.sample_problems(200)
    turned = [Problem(p.b, p.a) for p in problems]
    for interval, x in ((intervals.mean, values), (intervals.rate, values > 1), (intervals.rate, values > 0)):
        thrice = interval("x", np.tile(x, 3), groups=[*problems, *turned, *problems])
        assert ends(thrice) == pytest.approx(ends(interval("x", x)), abs=2e-3)


def test_one_group_has_no_interval_and_a_fixed_source_links_nothing():
    values = [1.0, 2, 4, 8]
    assert np.isnan(ends(intervals.mean("x", values, groups="aaaa"))).all()
    assert intervals.mean("x", values, pairs=[(base, "fixed") for base in "abcd"]) == intervals.mean("x", values)


def test_successes_get_a_rates_interval_from_mean_too():
    assert intervals.mean("x", [True] * 9) == intervals.mean("x", [1] * 9) == intervals.rate("x", [1] * 9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": "ab"}, "2 groups for 3 values"),
        ({"pairs": [1, 2, 3]}, "two keys for each"),
        ({"groups": "abc", "pairs": ["ab"] * 3}, "not both"),
        ({"weights": [1, 0, 1]}, "above 0"),
    ],
)
def test_groups_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        intervals.rate("x", [0, 1, 1], **options)


@pytest.mark.parametrize("n", [8, 16, 24, 80])
def test_a_rate_is_covered_wherever_it_lies(n):
    """Exactly, and not by simulation."""
    low, high = np.array([ends(intervals.rate("x", np.arange(n) < hits)) for hits in range(n + 1)]).T
    for truth in np.linspace(0.005, 0.995, 100):
        assert stats.binom.pmf(range(n + 1), n, truth)[(low <= truth) & (truth <= high)].sum() >= 0.95


@pytest.mark.parametrize("n", [8, 12, 24])
@pytest.mark.parametrize("values", [stats.norm(), stats.expon(), stats.beta(3, 0.5), stats.t(3)])
def test_a_mean_of_few_values(values, n):
    assert coverage(lambda rng: intervals.mean("x", values.rvs(n, random_state=rng)), values.mean()) >= LEAST


def shared_sums(rng, n_sums, n_pairs, of_base, of_source):
    """Standard normal values for pairs, which depend on their two sums."""
    bases = np.arange(n_pairs) % n_sums
    sources, by_sum = (bases + rng.integers(1, n_sums, n_pairs)) % n_sums, rng.normal(size=n_sums)
    values = of_base * by_sum[bases] + of_source * by_sum[sources] + 0.3 * rng.normal(size=n_pairs)
    return values / np.sqrt(of_base**2 + of_source**2 + 0.09), list(zip(bases, sources, strict=True))


@pytest.mark.parametrize("size", [(8, 24), (12, 100), (160, 80)])
@pytest.mark.parametrize("weights", [(1, 0), (0, 1), (1, 1)])
@pytest.mark.slow
def test_pairs_that_share_sums(size, weights):
    def mean(rng):
        values, pairs = shared_sums(rng, *size, *weights)
        return intervals.mean("x", values, pairs=pairs)

    def rate(rng):
        values, pairs = shared_sums(rng, *size, *weights)
        return intervals.rate("x", values < stats.norm.ppf(0.85), pairs=pairs)

    assert coverage(mean, 0) >= LEAST and coverage(rate, 0.85) >= LEAST


def test_the_simulation_fails_an_interval_that_ignores_shared_sums():
    assert coverage(lambda rng: intervals.mean("x", shared_sums(rng, 12, 100, 1, 1)[0]), 0) < 0.6


def test_groups_cost_little_where_they_do_not_matter():
    values, pairs = shared_sums(np.random.default_rng(0), 160, 80, 0, 0)
    for interval, x in ((intervals.mean, values), (intervals.rate, values > 0)):
        assert np.ptp(ends(interval("x", x, pairs=pairs))) < 1.2 * np.ptp(ends(interval("x", x)))


def test_a_balanced_rate_with_one_rare_class():
    classes = np.repeat([0, 1, 2], [80, 80, 8])
    recalls, weights = np.array([1, 0.95, 0.5]), 1 / np.bincount(classes)[classes]

    def draw(rng):
        return intervals.rate("x", rng.random(len(classes)) < recalls[classes], weights=weights)

    assert coverage(draw, recalls.mean()) >= LEAST


def test_a_change_of_probabilities_is_refused():
    with pytest.raises(InputError, match="True or False"):
        intervals.rate_change("x", [0.9, 0.9], [0.8, 0.8])


@pytest.mark.parametrize(("gained", "lost"), [(0, 0.04), (0.05, 0.1), (0.3, 0.4)])
def test_a_change_in_a_rate(gained, lost):
    def draw(rng):
        kind = rng.choice(3, 24, p=[gained, lost, 1 - gained - lost])
        return intervals.rate_change("x", kind != 1, kind != 0)

    assert coverage(draw, gained - lost) >= LEAST


@pytest.mark.parametrize("n", [8, 32])
def test_a_ratio(n):
    def draw(rng):
        wholes = rng.beta(4, 1, n)
        return intervals.ratio("x", 0.6 * wholes + rng.normal(0, 0.2, n), wholes)

    assert coverage(draw, 0.6) >= LEAST


@pytest.mark.parametrize("n", [12, 200])
@pytest.mark.parametrize("noise", [0.2, 2])
def test_r_squared(n, noise):
    def draw(rng):
        errors = rng.normal(0, noise, n)
        return intervals.r_squared("x", errors**2, (rng.normal(size=n) + errors) ** 2)

    assert coverage(draw, 1 / (1 + noise**2)) >= LEAST


@pytest.mark.parametrize(("n_positive", "separation"), [(8, 0), (8, 2.5), (90, 1)])
@pytest.mark.slow
def test_an_area_and_its_lead(n_positive, separation):
    labels = np.arange(300) < n_positive
    area, rivals = stats.norm.cdf(np.array([separation, 1]) / np.sqrt(2))

    def draw(rng, against=None):
        return intervals.auc("x", rng.normal(size=300) + separation * labels, labels, against=against)

    assert coverage(draw, area, 400) >= LEAST
    assert coverage(lambda rng: draw(rng, rng.normal(size=300) + labels), area - rivals, 400) >= LEAST


@pytest.mark.parametrize("n_layers", [2, 6, 33])
@pytest.mark.parametrize("spread", [0, 0.3])
def test_the_best_of_several_layers(n_layers, spread):
    truths = np.linspace(-spread, 0, n_layers)

    def draw(rng, binary):
        scores = rng.normal(size=(n_layers, 32)) + truths[:, None]
        scores = scores > 0 if binary else scores
        return intervals.mean("x", scores[intervals.best_on_others(scores), range(32)], among=n_layers)

    assert coverage(lambda rng: draw(rng, False), 0) >= LEAST and coverage(lambda rng: draw(rng, True), 0.5) >= LEAST


def test_an_onset_and_a_peak():
    truth = 0.5 + 0.45 * np.minimum(np.arange(33) / 20, 1) - 0.001 * np.abs(np.arange(33) - 26)
    expected = interp.find_onset(truth, truth, truth, [0.5])
    by_hits = np.array([ends(intervals.rate("x", np.arange(200) < hits)) for hits in range(201)])

    def draw(rng, name):
        hits = rng.binomial(200, truth)
        return dict(enumerate(getattr(interp.find_onset(hits / 200, *by_hits[hits].T, [0.5]), name)))

    for name in ("onset", "peak"):
        assert coverage(lambda rng, name=name: draw(rng, name), getattr(expected, name)[0], 300) >= LEAST


def test_a_probe_on_groups_of_like_examples():
    """Each of 60 states is there six times. Its label follows its sign with probability 0.8."""

    def draw(rng, column):
        labels = np.arange(60) % 2
        x = (2.0 * (labels ^ (rng.random(60) < 0.2)) - 1)[:, None]
        groups = np.tile(np.arange(60), 6)
        result = interp.fit_probes(x[groups], labels[groups], groups=groups, seeds=[0], controls=False)
        prefix = "balanced_" if column == "balanced" else ""
        return result.table.iloc[0][[column, f"{prefix}low", f"{prefix}high"]].to_dict()

    for column in ("accuracy", "balanced"):
        assert coverage(lambda rng, column=column: draw(rng, column), 0.8, 60) >= LEAST


def test_a_probes_best_layer_among_equals():
    def draw(rng):
        result = interp.fit_probes(rng.normal(size=(6, 200, 2)), np.arange(200) % 2, seeds=[0], controls=False)
        return result.tables["best"].iloc[0][["accuracy", "low", "high"]].to_dict()

    assert coverage(draw, 0.5, 80) >= LEAST


@pytest.mark.parametrize("signal", [0, 0.3, 3])
@unchecked()
@pytest.mark.slow
def test_a_regression(signal):
    """The truth is what such a fit scores on average, on as many values."""
    rng, tables = np.random.default_rng(0), []
    for _ in range(150):
        y = rng.normal(size=200)
        tables.append(interp.fit_regression(rng.normal(size=(200, 8)) + signal * y[:, None] * np.eye(8)[0], y).table)
    r2, low, high = np.array([table[["r2", "low", "high"]].iloc[0] for table in tables]).T
    assert np.mean((low <= r2.mean()) & (r2.mean() <= high)) >= LEAST


SUMS = interp.sample_problems(12, digits=2, answer_digits=2)
DIGIT = interp.Feature.answer_digit("tens")
PAIRS = interp.feature_pairs(SUMS, DIGIT, 8)
ZERO = patching.Ablate(kind="zero", layers=1, at="last")
CALLS = {
    "sweep": lambda model, k: patching.sweep(model, PAIRS * k, layers=1, at="last", min_gap=0),
    "attribute": lambda model, k: patching.attribute(model, PAIRS * k, layers=1, top=2, min_gap=0),
    "path_patch": lambda model, k: patching.path_patch(model, PAIRS * k, layers=1, min_gap=0),
    "logit_attribution": lambda model, k: patching.logit_attribution(model, PAIRS * k, min_gap=0),
    "interchange": lambda model, k: patching.interchange(model, PAIRS * k, DIGIT, directions=["full"], layers=1),
    "measure": lambda model, k: patching.measure(model, SUMS * k, {"none": [], "zero": ZERO}),
    "accuracy": lambda model, k: patching.measure(model, SUMS * k, {"none": [], "zero": ZERO}, metric="accuracy"),
    "ablate": lambda model, k: patching.ablate(model, SUMS * k, kind="zero", layers=1),
    "lens": lambda model, k: interp.logit_lens(model, SUMS * k, layers=1),
}


@pytest.mark.parametrize("call", CALLS)
def test_no_table_is_surer_for_having_its_prompts_ten_times(model, call):
    def widths(table):
        return table.filter(regex="high$").to_numpy(float) - table.filter(regex="low$").to_numpy(float)

    once, repeated = (widths(CALLS[call](model, k).table) for k in (1, 10))
    assert np.nansum(once) > 0 and np.nansum(repeated) > 0.8 * np.nansum(once)


def test_prompts_of_one_group_count_as_one(model):
    def interval(group_of):
        prompts = [Prompt(f"{i}+{j}=", group=group_of(i, j)) for i in range(4) for j in range(10)]
        table = patching.measure(model, prompts, {"none": []}, metric=lambda _, p: torch.tensor(float(p.text[0]))).table
        return ends(table.iloc[0])

    assert interval(lambda i, j: i) == pytest.approx(ends(intervals.mean("x", [0.0, 1, 2, 3])))
    assert np.ptp(interval(lambda i, j: (i, j))) < 1
