"""The best of many noisy layers is no better than any of them, and must not be reported as if it were."""

import numpy as np
import pytest
import torch

import interp
from interp import InputError, intervals


def test_a_choice_on_other_examples_is_not_flattered_and_still_finds_the_best():
    rng = np.random.default_rng(0)
    naive, fair = [], []
    for hits in rng.random((200, 30, 60)) < 0.5:
        naive.append(hits.mean(1).max())
        fair.append(hits[intervals.best_on_others(hits), range(60)].mean())
    assert np.mean(naive) > 0.6 and np.mean(fair) == pytest.approx(0.5, abs=0.02)
    hits = rng.random((30, 60)) < np.where(np.arange(30) == 7, 0.95, 0.5)[:, None]
    assert set(intervals.best_on_others(hits)) == {7}


def test_a_copy_of_an_example_has_no_say_in_its_choice():
    scores = np.repeat(np.eye(5), 2, axis=1)  # each candidate suits one example, which is there twice
    assert scores[intervals.best_on_others(scores, groups=np.arange(10) // 2), range(10)].sum() == 0
    with pytest.raises(InputError, match="3 groups for 10"):
        intervals.best_on_others(scores, groups="abc")


def test_widened_intervals_hold_for_the_best_of_many():
    samples = np.random.default_rng(0).standard_normal((200, 30, 40))
    best = [sample[sample.mean(1).argmax()] for sample in samples]
    rates = (samples > 0).mean(2).max(1)
    for among, (least, most) in {1: (0.4, 1), 30: (0, 0.05)}.items():
        assert least <= np.mean([intervals.mean("x", one, among=among)["low"] > 0 for one in best]) <= most
        assert least <= np.mean([intervals.wilson(rate, 40, among=among)[0] > 0.5 for rate in rates]) <= most


def test_a_probes_best_layer_is_chosen_on_other_examples():
    generator = torch.Generator().manual_seed(0)
    x, labels = torch.randn(60, 200, 4, generator=generator), torch.arange(200) % 2
    results = [interp.fit_probes(x[:, torch.randperm(200, generator=generator)], labels, seeds=[0]) for _ in range(8)]
    assert np.mean([result.table.accuracy.max() for result in results]) > 0.63
    assert np.mean([result.tables["best"].accuracy.item() for result in results]) < 0.57

    x[17, :, 0] += 10 * labels
    result = interp.fit_probes(x, labels)
    best = result.tables["best"]
    assert (best.layer.item(), best.balanced_layer.item(), best.accuracy.item(), best.n.item()) == (17, 17, 1, 40)
    assert best.control.item() == result.table.control[17]
