import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import interp
from interp import InputError, Problem
from interp.measures.probes import logistic

PROBLEMS = interp.carry_problems(400)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def activations(values, prompts=PROBLEMS):
    return interp.Activations(values, tuple(range(len(values))), tuple(prompts), {})


def carry(problem):
    return problem.carry("tens")


@pytest.mark.parametrize(("k", "n", "d"), [(2, 200, 20), (5, 200, 20), (2, 60, 300), (3, 60, 150)])
def test_each_fit_is_scikit_learns_on_its_training_rows_alone(k, n, d):
    x = noise(n, d) @ noise(d, d)
    labels = torch.stack([(x[:, :k] + 3 * noise(n, k)).argmax(1), torch.arange(n) % k])
    train = torch.stack([torch.arange(n) % 5 > 0, torch.arange(n) < 0.7 * n])
    x = x * torch.logspace(-2, 3, d) + 50
    x[0] *= 3  # an outlier among the first fit's test rows, which must not reach its scaling
    fits = logistic.Features(x).fit(labels, train, k)
    for y, rows, weight, bias in zip(labels, train, fits.weight, fits.bias, strict=True):
        oracle = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9, max_iter=10**4))
        expected = oracle.fit(x[rows].double(), y[rows]).predict_proba(x[1:].double())
        np.testing.assert_allclose((x[1:].double() @ weight.T + bias).softmax(1), expected, atol=0.02)


def test_a_fit_on_wide_sparse_features_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(logistic, "_WIDE", 400)
    x, labels, train = (noise(80, 1000) - 1.8).relu(), torch.arange(80) % 3, torch.arange(80) < 60
    fits = logistic.Features(x).fit(labels[None], train[None], 3, logistic.WEIGHT_TOLERANCE)
    oracle = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9, max_iter=10**4))
    expected = oracle.fit(x[train].double(), labels[train]).predict_proba(x.double())
    np.testing.assert_allclose((x.double() @ fits.weight[0].T + fits.bias[0]).softmax(1), expected, atol=0.002)


def test_rounding_that_leaks_into_dead_features_is_not_read():
    values = torch.cat([noise(400, 5), torch.zeros(400, 20)], dim=1)
    values[:, -1] = 1e-14 * torch.tensor([carry(p) for p in PROBLEMS])  # as an erasure leaves in a sparse site
    assert interp.fit_probes(activations(values[None]), carry).table.low.item() < 0.5


def test_scores_are_held_out_and_come_with_their_controls():
    values = noise(2, 400, 500)  # wide enough to fit any training labels perfectly
    values[1, :, :50] += 2 * torch.tensor([carry(p) for p in PROBLEMS])[:, None]
    result = interp.fit_probes(activations(values), carry)
    blank, informed = result.table.itertuples()
    assert abs(blank.accuracy - 0.5) < 0.08 and blank.low < 0.5 < blank.high
    assert informed.accuracy == 1 and informed.low == pytest.approx(0.025 ** (1 / 80))
    assert abs(informed.control - 0.5) < 0.15 and informed.majority == 0.5 and 0.8 < informed.operands < 1
    bare = interp.fit_probes(activations(values), carry, controls=False).table
    assert bare.accuracy.tolist() == pytest.approx(result.table.accuracy.tolist()) and bare.control.isna().all()
    assert len(result.tables["seeds"]) == 10 and result.meta["seeds"] == [0, 1, 2, 3, 4]


def test_repeats_and_swapped_operands_cannot_be_memorised():
    problems = interp.sample_problems(150)
    values, labels = noise(1, 150, 300).repeat(1, 3, 1), [i % 2 for i in range(150)] * 3
    acts = activations(values, [*problems, *problems, *(Problem(p.b, p.a) for p in problems)])
    assert interp.fit_probes(acts, labels).table.accuracy.item() < 0.65
    assert interp.fit_probes(acts, labels, groups=range(450)).table.accuracy.item() > 0.9  # the leak, let in


def test_unequal_classes_have_a_majority_rate_and_balanced_accuracy():
    row = interp.fit_probes(torch.ones(1, 100, 3), [0] * 90 + [1] * 10).table.iloc[0]
    assert [row.accuracy, row.majority, row.balanced] == pytest.approx([0.9, 0.9, 0.5])


def test_rounding_noise_is_not_read_as_signal():
    labels = torch.arange(100) % 2
    values = (noise(8) + 3) * (1 + 2e-7 * labels[:, None])
    assert interp.fit_probes(values[None], labels).table.accuracy.item() == 0.5


def test_subsets_and_transfer_use_the_same_probes():
    def planted(problems, sign):
        return activations(sign * torch.tensor([[[carry(p) - 0.5] for p in problems]]), problems)

    transfer = {"flipped": planted(interp.carry_problems(80, seed=1), -1), "seen": planted(PROBLEMS, 1)}
    table = interp.fit_probes(planted(PROBLEMS, 1), carry, subsets={"carries": carry}, transfer=transfer).table
    scores = {row.test: (row.n, row.accuracy) for row in table.itertuples()}
    assert scores == {"held-out": (80, 1), "flipped": (80, 0), "seen": (80, 1), "carries": (40, 1)}


@pytest.mark.parametrize("fit", [interp.fit_probes, interp.train_probe])
def test_a_probe_that_does_not_converge_is_refused(monkeypatch, fit):
    monkeypatch.setattr(logistic, "MAX_STEPS", 1)
    with pytest.raises(interp.InterpError, match="has not converged"):
        fit(activations(noise(1, 400, 5)), carry)


def test_a_quantity_is_refused_as_a_label():
    with pytest.raises(InputError, match=r"alone in their class.*fit_regression"):
        interp.fit_probes(noise(1, 400, 5), [0, 0, 1, 1, *range(2, 398)])


def test_the_papers_recipe_is_ten_epochs_of_adam():
    x, y = noise(50, 6), torch.arange(50) % 3  # one batch, so the order of the rows does not matter
    fits = logistic.fit_by_adam(x, y[None], torch.ones(1, 50, dtype=torch.bool), 3, seed=0)
    weight = ((2 * torch.rand(3, 7, generator=torch.Generator().manual_seed(0)) - 1) / 6**0.5).requires_grad_()
    optimiser = torch.optim.Adam([weight], lr=1e-3)
    for _ in range(10):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(x @ weight[:, :6].T + weight[:, 6], y).backward()
        optimiser.step()
    torch.testing.assert_close(fits.weight[0].float(), weight[:, :6])


def test_a_saved_probe_predicts_the_same_and_knows_its_model(model, load, tmp_path):
    def label(problem):
        return "odd" if problem.b % 2 else "even"

    probe = interp.train_probe(interp.capture(model, PROBLEMS[:300], at="b.ones"), label)
    loaded, fresh = interp.Probe.load(probe.save(tmp_path / "p")), interp.capture(model, PROBLEMS[300:], at="b.ones")
    assert (loaded.predict(fresh) == probe.predict(fresh)).all()
    assert loaded.predict(fresh)[0].tolist() == [label(p) for p in PROBLEMS[300:]]
    with pytest.raises(InputError, match="has other weights"):
        loaded.predict(interp.capture(load("neox"), PROBLEMS[:2]))


@pytest.mark.parametrize(
    ("values", "labels", "message"),
    [
        (noise(1, 20, 3), [1] * 20, "single class"),
        (noise(1, 4, 3), [0, 1] * 2, "too few"),
        (noise(1, 20, 3), list(range(20)), "too few"),
        (noise(1, 20, 3), [0, 1], "2 labels for 20"),
        (noise(1, 20, 3).log(), [0, 1] * 10, "NaN"),
    ],
)
def test_bad_input_is_named(values, labels, message):
    with pytest.raises(InputError, match=message):
        interp.fit_probes(values, labels)


@pytest.mark.parametrize("n_classes", [2, 8])
def test_a_trained_probes_weights_are_at_the_optimum_though_the_features_are_correlated(n_classes):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(400, 40))
    x = ((hidden * np.geomspace(1, 0.01, 40)) @ rng.normal(size=(40, 40))).astype("float32")
    y = hidden[:, :n_classes].argmax(1)
    scaler = StandardScaler().fit(x.astype(float))
    exact = LogisticRegression(solver="newton-cg", tol=1e-12).fit(scaler.transform(x.astype(float)), y)
    weight = interp.train_probe(torch.from_numpy(x), y.tolist()).weight[0].numpy() * scaler.scale_
    weight = weight[1:] - weight[:1] if n_classes == 2 else weight
    assert np.linalg.norm(weight - exact.coef_) < 1e-4 * np.linalg.norm(exact.coef_)
