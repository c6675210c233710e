"""Held-out scores of logistic probes on a matrix of features, beside probes trained on shuffled labels."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from interp.core.errors import InputError, warn
from interp.measures.probes.logistic import solver
from interp.results import bounds
from interp.results.dependence import Dependence, memberships
from interp.results.intervals import best_on_others
from interp.tasks.splits import held_out

MIN_EXAMPLES = 10
_BIN = "If the label is a quantity, bin it or use fit_regression."


def classify(name: str, values: list[Any]) -> tuple[tuple[Any, ...], Int[Tensor, "n"]]:
    """The classes, and each value's index among them."""
    counts = Counter(values)
    if len(counts) < 2:
        raise InputError(f"{name}: every example is {values[0]!r}, and a single class leaves nothing to tell apart.")
    if len(values) < MIN_EXAMPLES or sum(count > 1 for count in counts.values()) < 2:
        raise InputError(
            f"{name}: too few examples ({len(values)} in {len(counts)} classes). "
            f"A probe needs {MIN_EXAMPLES}, and two classes that each occur twice. {_BIN}"
        )
    if 2 * sum(count == 1 for count in counts.values()) > len(values):
        raise InputError(
            f"{name}: most of the {len(values)} examples are alone in their class, so a probe cannot learn them. {_BIN}"
        )
    floats = [value for value in counts if isinstance(value, float)]
    is_continuous = len(floats) > 10 or (len(floats) > 2 and not all(value.is_integer() for value in floats))
    if is_continuous or len(counts) > max(10, len(values) / 3):
        warn(f"{name}: each of {len(counts)} values in {len(values)} examples is a class, however near another. {_BIN}")
    index = {value: i for i, value in enumerate(sorted(counts, key=lambda value: (type(value).__name__, value)))}
    return tuple(index), torch.tensor([index[value] for value in values])


@dataclass(frozen=True)
class Predictions:
    """Each is shaped (seed, example)."""

    real: NDArray[np.int64]
    shuffled: NDArray[np.int64] | None
    """By the probes that were trained on shuffled labels."""
    converged: bool


@dataclass(frozen=True)
class Splits:
    """One label's training and test examples, for each seed. Only the first examples are ever trained on."""

    name: str
    n_classes: int
    truth: NDArray[np.int64]
    """Every example's class."""
    groups: Sequence[Hashable]
    train: NDArray[np.bool_]
    """Shaped (seed, trainable example)."""
    shuffled: NDArray[np.int64]
    """The classes, shuffled within each seed's training examples."""
    tests: dict[str, NDArray[np.bool_]]
    """For each test, the examples that each seed is scored on."""

    @classmethod
    def draw(
        cls,
        name: str,
        labels: list[Any],
        groups: Sequence[Hashable],
        n_trainable: int,
        tests: Mapping[str, NDArray[np.bool_]],
        seeds: Sequence[int],
        test_share: float,
    ) -> "Splits":
        """Each seed scores a test on those of its examples whose group the seed did not train on."""
        classes, _ = classify(name, labels[:n_trainable])
        index = {label: i for i, label in enumerate(dict.fromkeys([*classes, *labels]))}
        truth = np.array([index[label] for label in labels])
        train = ~np.array([held_out(groups[:n_trainable], labels[:n_trainable], test_share, seed) for seed in seeds])
        if train.all():
            raise InputError(f"{name}: too few distinct prompts to hold any out.")
        shuffled, unseen = np.tile(truth[:n_trainable], (len(seeds), 1)), []
        for seed, rows, mixed in zip(seeds, train, shuffled, strict=True):
            mixed[rows] = random.Random(seed).sample(mixed[rows].tolist(), rows.sum())
            seen = {groups[i] for i in np.flatnonzero(rows).tolist()}
            unseen.append([group not in seen for group in groups])
        scored = {test: np.array(unseen) & members for test, members in tests.items()}
        scored = {test: rows for test, rows in scored.items() if rows.any()}
        return cls(name, len(classes), truth, groups, train, shuffled, scored)

    def at_best_layer(self, test: str, by_layer: Sequence[Predictions], *, balanced: bool) -> tuple[Predictions, int]:
        """Each test example's prediction at the layer that does best on that seed's other test examples.

        Also the index of the layer that is chosen most often.
        """
        real = np.stack([fit.real for fit in by_layer])
        chosen = np.zeros(real.shape[1:], dtype=int)
        for seed, rows in enumerate(self.tests[test]):
            if rows.any():
                truth, groups = self.truth[rows], [self.groups[i] for i in np.flatnonzero(rows).tolist()]
                weight = 1 / np.bincount(truth)[truth] if balanced else 1
                chosen[seed, rows] = best_on_others((real[:, seed, rows] == truth) * weight, groups=groups)

        def pick(predictions: list[Any]) -> Any:
            return None if predictions[0] is None else np.take_along_axis(np.stack(predictions), chosen[None], 0)[0]

        picked = Predictions(
            real=pick([fit.real for fit in by_layer]),
            shuffled=pick([fit.shuffled for fit in by_layer]),
            converged=all(by_layer[i].converged for i in np.unique(chosen[self.tests[test]])),
        )
        return picked, int(np.bincount(chosen[self.tests[test]]).argmax())

    @cached_property
    def _dependence(self) -> dict[tuple[str, int], Dependence]:
        """Among the examples that each test scores for each seed."""
        members = memberships(len(self.groups), self.groups, None)
        return {
            (test, seed): Dependence(list(compress(members, rows)))
            for test, by_seed in self.tests.items()
            for seed, rows in enumerate(by_seed)
            if rows.any()
        }

    def _effective_trials(self, test: str, fit: Predictions, *, balanced: bool) -> float:
        """Of one split, on average. The splits overlap, so they do not add up."""
        trials = []
        for seed, rows in enumerate(self.tests[test]):
            if rows.any():
                truth = self.truth[rows]
                weights = 1 / np.bincount(truth)[truth] if balanced else np.ones(len(truth))
                hits = (fit.real[seed, rows] == truth).astype(float)
                trials.append(self._dependence[test, seed].effective_trials(hits, weights))
        return float(np.mean(trials))

    def score(
        self, test: str, fit: Predictions, operands: Predictions | None, among: int = 1
    ) -> tuple[dict[str, Any], dict[int, float]]:
        """A row of the table, and each seed's accuracy. `among` counts the layers that `fit` was chosen from."""
        rows = self.tests[test]
        scored = np.flatnonzero(rows.any(1))
        counts = np.array([np.bincount(self.truth[rows[s]], minlength=self.truth.max() + 1) for s in scored])

        def rates(predicted: NDArray[np.int64] | None) -> tuple[NDArray[np.float64], float]:
            """Each seed's accuracy, and the mean balanced accuracy."""
            if predicted is None:
                return np.array(np.nan), np.nan
            right = (predicted == self.truth) & rows
            hits = np.array([np.bincount(self.truth[right[s]], minlength=counts.shape[1]) for s in scored])
            recalls = (hits / counts.clip(min=1)).sum(1) / (counts > 0).sum(1)
            return hits.sum(1) / counts.sum(1), float(recalls.mean())

        accuracies, balanced = rates(fit.real)
        control, balanced_control = rates(fit.shuffled)
        digits, balanced_digits = rates(operands.real if operands else None)
        n, present = float(counts.sum(1).mean()), counts.mean(0)[counts.any(0)]
        low, high = bounds.binomial(float(accuracies.mean()), self._effective_trials(test, fit, balanced=False), among)
        balanced_low, balanced_high = bounds.binomial(balanced, self._effective_trials(test, fit, balanced=True), among)
        row = {
            "n": round(n),
            "accuracy": accuracies.mean(),
            "low": low,
            "high": high,
            "control": control.mean(),
            "majority": present.max() / present.sum(),
            "operands": digits.mean(),
            "balanced": balanced,
            "balanced_low": balanced_low,
            "balanced_high": balanced_high,
            "balanced_control": balanced_control,
            "balanced_majority": 1 / len(present),
            "balanced_operands": balanced_digits,
            "converged": fit.converged,
        }
        return row, dict(zip(scored.tolist(), accuracies.tolist(), strict=True))


def cross_predict(
    x: Float[Tensor, "n d"], labels: Sequence[Splits], recipe: str, seed: int, *, shuffled: bool
) -> list[Predictions]:
    """Fit a probe for every label and seed, and predict every example. Labels with as many classes fit together."""
    n_seeds, n_trainable = labels[0].train.shape
    fit = solver(x[:n_trainable], recipe, seed)
    by_n_classes = defaultdict(list)
    for i, label in enumerate(labels):
        by_n_classes[label.n_classes].append(i)

    found: dict[int, Predictions] = {}
    for n_classes, members in by_n_classes.items():
        targets, train = [], []
        for label in (labels[i] for i in members):
            targets.append(np.tile(label.truth[:n_trainable], (n_seeds, 1)))
            train.append(label.train)
            if shuffled:
                targets.append(label.shuffled)
                train.append(label.train)
        fits = fit(
            torch.from_numpy(np.vstack(targets)).to(x.device),
            torch.from_numpy(np.vstack(train)).to(x.device),
            n_classes,
        )
        predicted = fits.predict(x).cpu().numpy().reshape(len(members), -1, n_seeds, len(x))
        converged = fits.converged.reshape(len(members), -1).all(1).tolist()
        for i, own, done in zip(members, predicted, converged, strict=True):
            found[i] = Predictions(own[0], own[1] if shuffled else None, done)
    return [found[i] for i in range(len(labels))]
