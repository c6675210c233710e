"""`fit_probes`: how well a label can be read at each layer, on held-out prompts and beside its controls."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_count, warn
from interp.core.names import Recipe
from interp.core.progress import each
from interp.engine.activations import Activations, ActivationsLike
from interp.measures.inputs import Labels, as_activations, fitting_device, label_values, layer_features
from interp.measures.probes.logistic import solver
from interp.results.dependence import Dependence, binomial_interval, memberships
from interp.results.figures.charts import Curves
from interp.results.intervals import best_on_others
from interp.results.result import Result
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.scoring import one_hot_operands
from interp.tasks.prompts import split_key
from interp.tasks.splits import held_out

HELD_OUT = "held-out"
CONTROLS = {"majority": "majority class", "control": "shuffled labels", "operands": "probe on operand digits"}
MIN_EXAMPLES = 10
_BIN = "If the label is a quantity, bin it or use fit_regression."

Predictions = Int[np.ndarray, "kind seed example"]
"""The predicted classes of one label: by the real probes and then, if there are controls, by the shuffled ones."""


@checked
def fit_probes(
    acts: ActivationsLike,
    labels: Labels | Mapping[str, Labels],
    *,
    seeds: Iterable[int] = range(5),
    test_share: float = 0.2,
    subsets: Mapping[str, Callable[[Any], object]] | None = None,
    transfer: Mapping[str, Activations] | None = None,
    groups: Iterable[Hashable] | None = None,
    recipe: Recipe = "converged",
    controls: bool = True,
) -> Result:
    """Fit a logistic probe for each label, layer and seed, and score it on examples that it has not seen.

    The table has the probe's `accuracy`, the `majority` rate, the accuracy of a probe trained on shuffled labels
    (`control`) and, for problems, of a probe on the `operands`' digits. `low` and `high` are the interval for one
    split's examples, and allow for examples that share a group. The splits overlap, so more seeds steady the estimate
    without narrowing the interval.

    The table's highest accuracy is biased upwards by the choice. Quote `tables["best"]`, where each example is
    scored at the layer that does best on other held-out examples. Its `layer` is the one chosen most often, and its
    interval allows for the choice.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d).
        labels: A class for each prompt, a function from a prompt to its class, or a dict of either by name.
        seeds: The seed of each stratified split. A split keeps a group of prompts on one side.
        test_share: The share of the groups that a split holds out.
        subsets: Named conditions on a prompt. The held-out prompts that meet a condition are also scored apart,
            under its name in the column `test`.
        transfer: Other named activations to score the same probes on. Groups seen in training are skipped.
        groups: A split key for each prompt, in place of its own `group`.
        recipe: `converged` trains to the optimum. `paper` is the addition paper's 10 epochs of Adam.
        controls: Whether to fit the controls. False halves the time, and leaves `control` and `operands` empty.
    """
    acts = as_activations(acts)
    seeds = [check_count("a seed", seed, limits.SEED, least=0) for seed in as_list("seeds", seeds)]
    check_count("the number of seeds", len(seeds), limits.PROBE_SEEDS)
    named = labels if isinstance(labels, Mapping) else {"label": labels}
    if transfer and (groups is not None or not all(map(callable, named.values()))):
        raise InputError("with transfer, each label must be a function of the prompt, and groups cannot be set.")

    # The examples are the prompts to fit on, followed by those of each transfer set.
    sets = {HELD_OUT: acts, **(transfer or {})}
    as_list("the sets in transfer", sets.values(), Activations)
    prompts: list[Any] = [prompt for one in sets.values() for prompt in one.prompts]
    keys = list(map(split_key, prompts)) if groups is None else label_values(acts, groups)
    tests = _tests(sets, subsets or {})
    splits = []
    for name in as_list("labels", named):
        values = [value for one in sets.values() for value in label_values(one, named[name])]
        splits.append(_Splits(name, values, keys, len(acts.prompts), tests, seeds, test_share))

    device = fitting_device(acts)
    if controls and all(isinstance(prompt, Problem) for prompt in prompts):
        digits = torch.tensor(one_hot_operands(prompts), dtype=torch.float32, device=device)
        for label, predicted in zip(splits, _cross_predict(digits, splits, "converged", seeds[0], False), strict=True):
            label.from_operands = predicted[0]

    rows, by_seed, by_layer, converged = [], [], [], recipe == "converged"
    for layer in each("fitting probes", acts.layers):
        parts = [layer_features(one, layer, device) for one in sets.values()]
        if len({part.shape[1] for part in parts}) > 1:
            raise InputError("the activations in transfer have another width than those to fit on.")
        by_layer.append(_cross_predict(torch.cat(parts) if transfer else parts[0], splits, recipe, seeds[0], controls))
        for label, predicted in zip(splits, by_layer[-1], strict=True):
            for test in label.tests:
                key = {"label": label.name, "test": test, "layer": layer}
                row, accuracies = label.score(test, predicted)
                rows.append(key | row | {"converged": converged})
                by_seed += [key | {"seed": seeds[i], "accuracy": value} for i, value in accuracies.items()]

    best = []
    for label, own in zip(splits, zip(*by_layer, strict=True), strict=True):
        for test in label.tests:
            layer, row = label.score_at_best_layer(test, own, balanced=False)
            balanced_layer, balanced = label.score_at_best_layer(test, own, balanced=True)
            row |= {name: value for name, value in balanced.items() if name.startswith("balanced")}
            key = {"label": label.name, "test": test, "layer": acts.layers[layer]}
            best.append(key | row | {"converged": converged, "balanced_layer": acts.layers[balanced_layer]})

    table = pd.DataFrame(rows)
    panels = [name for name in ("test", "label") if table[name].nunique() > 1]
    captions = {"accuracy": "probe accuracy", **CONTROLS}
    chart = Curves(y="accuracy", panels=panels, references=list(CONTROLS), labels=captions)
    meta = {**acts.meta, "seeds": seeds, "test_share": test_share, "recipe": recipe, "n": len(acts.prompts)}
    return Result("probes", table, meta, {"seeds": pd.DataFrame(by_seed), "best": pd.DataFrame(best)}, [chart])


def _tests(sets: Mapping[str, Activations], subsets: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A mask of the examples in each test: the held-out prompts, each transfer set, and each subset."""
    set_of = np.repeat(list(sets), [len(one.prompts) for one in sets.values()])
    tests = {name: set_of == name for name in sets}
    for name, condition in subsets.items():
        if not callable(condition):
            raise InputError(f"the subset {name!r} must be a function of the prompt, not {condition!r}.")
        members = np.zeros(len(set_of), dtype=bool)
        members[set_of == HELD_OUT] = [bool(condition(prompt)) for prompt in sets[HELD_OUT].prompts]
        tests[name] = members
    return tests


def classify(name: str, values: list[Any]) -> tuple[tuple[Any, ...], Int[Tensor, "n"]]:
    """The sorted classes, and each value's index among them. Labels that no probe could learn are refused."""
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


class _Splits:
    """One label's training and test examples for each seed. Only the first `n_trainable` are ever trained on."""

    def __init__(
        self,
        name: str,
        labels: list[Any],
        groups: Sequence[Hashable],
        n_trainable: int,
        tests: Mapping[str, Bool[np.ndarray, "example"]],
        seeds: Sequence[int],
        test_share: float,
    ) -> None:
        classes, _ = classify(name, labels[:n_trainable])
        index = {label: i for i, label in enumerate(dict.fromkeys([*classes, *labels]))}
        self.name, self.groups, self.n_classes = name, groups, len(classes)
        self.truth = np.array([index[label] for label in labels])
        self.from_operands: Int[np.ndarray, "seed example"] | None = None

        held = [held_out(groups[:n_trainable], labels[:n_trainable], test_share, seed) for seed in seeds]
        self.train = ~np.array(held)
        if self.train.all():
            raise InputError(f"{name}: too few distinct prompts to hold any out.")
        self.real = np.tile(self.truth[:n_trainable], (len(seeds), 1))
        self.shuffled, unseen = self.real.copy(), []
        for seed, rows, shuffled in zip(seeds, self.train, self.shuffled, strict=True):
            shuffled[rows] = random.Random(seed).sample(shuffled[rows].tolist(), rows.sum())
            seen = set(compress(groups, rows))
            unseen.append([group not in seen for group in groups])

        # For each test and seed, the test's examples whose group the seed did not train on, where there are any.
        self.tests: dict[str, dict[int, tuple[np.ndarray, Dependence]]] = {}
        members = memberships(len(groups), groups, None)
        for test, in_test in tests.items():
            for i, rows in enumerate(np.array(unseen) & in_test):
                if rows.any():
                    self.tests.setdefault(test, {})[i] = rows, Dependence(list(compress(members, rows)))

    def score(self, test: str, predicted: Predictions, among: int = 1) -> tuple[dict[str, Any], dict[int, float]]:
        """A row of the table, and each seed's accuracy. `among` counts the layers that were chosen from."""
        counts = self._class_counts(test)
        accuracies, balanced = self._accuracies(test, predicted[0])
        control, balanced_control = self._accuracies(test, predicted[1] if len(predicted) > 1 else None)
        operands, balanced_operands = self._accuracies(test, self.from_operands)
        present = counts.mean(0)[counts.any(0)]
        trials, balanced_trials = (self._effective_trials(test, predicted[0], balanced=b) for b in (False, True))
        low, high = binomial_interval(float(accuracies.mean()), trials, among)
        balanced_low, balanced_high = binomial_interval(balanced, balanced_trials, among)
        row = {
            "n": round(float(counts.sum(1).mean())),
            "accuracy": accuracies.mean(),
            "low": low,
            "high": high,
            "control": control.mean(),
            "majority": present.max() / present.sum(),
            "operands": operands.mean(),
            "balanced": balanced,
            "balanced_low": balanced_low,
            "balanced_high": balanced_high,
            "balanced_control": balanced_control,
            "balanced_majority": 1 / len(present),
            "balanced_operands": balanced_operands,
        }
        return row, dict(zip(self.tests[test], accuracies.tolist(), strict=True))

    def score_at_best_layer(
        self, test: str, by_layer: Sequence[Predictions], *, balanced: bool
    ) -> tuple[int, dict[str, Any]]:
        """Score each example at the layer that does best on its seed's other test examples.

        Returns the index of the layer that is chosen most often, and a row of the table.
        """
        stacked, picked, choices = np.stack(by_layer), by_layer[0].copy(), []
        for seed, (rows, _) in self.tests[test].items():
            hits = stacked[:, 0, seed, rows] == self.truth[rows]
            chosen = best_on_others(hits * self._weights(rows, balanced), groups=compress(self.groups, rows))
            picked[:, seed, rows] = stacked[chosen, :, seed, rows].T
            choices += chosen.tolist()
        return int(np.bincount(choices).argmax()), self.score(test, picked, len(by_layer))[0]

    def _class_counts(self, test: str, predicted: np.ndarray | None = None) -> Int[np.ndarray, "scored_seed k"]:
        """The test examples in each class. With `predicted`, only those that are predicted correctly count."""
        counts = []
        for seed, (rows, _) in self.tests[test].items():
            counted = rows if predicted is None else rows & (predicted[seed] == self.truth)
            counts.append(np.bincount(self.truth[counted], minlength=self.truth.max() + 1))
        return np.array(counts)

    def _accuracies(self, test: str, predicted: np.ndarray | None) -> tuple[np.ndarray, float]:
        """Each seed's accuracy, and the mean balanced accuracy. Both are NaN for a control that was not fitted."""
        if predicted is None:
            return np.array(np.nan), np.nan
        counts, hits = self._class_counts(test), self._class_counts(test, predicted)
        recalls = (hits / counts.clip(min=1)).sum(1) / (counts > 0).sum(1)
        return hits.sum(1) / counts.sum(1), float(recalls.mean())

    def _effective_trials(self, test: str, predicted: np.ndarray, *, balanced: bool) -> float:
        """The mean effective number of trials in one split. The splits overlap, so their trials do not add up."""
        trials = []
        for seed, (rows, dependence) in self.tests[test].items():
            hits = (predicted[seed, rows] == self.truth[rows]).astype(float)
            trials.append(dependence.effective_trials(hits, self._weights(rows, balanced)))
        return float(np.mean(trials))

    def _weights(self, rows: np.ndarray, balanced: bool) -> np.ndarray:
        truth = self.truth[rows]
        return 1 / np.bincount(truth)[truth] if balanced else np.ones(len(truth))


def _cross_predict(
    x: Float[Tensor, "n d"], labels: Sequence[_Splits], recipe: str, seed: int, shuffled: bool
) -> list[Predictions]:
    """Fit a probe for every label and seed, and predict every example. Labels with as many classes fit together."""
    n_seeds, n_trainable = labels[0].train.shape
    fit, n_kinds = solver(x[:n_trainable], recipe, seed), 2 if shuffled else 1
    by_n_classes = defaultdict(list)
    for label in labels:
        by_n_classes[label.n_classes].append(label)

    found: dict[_Splits, Predictions] = {}
    for n_classes, some in by_n_classes.items():
        targets = np.vstack([kind for label in some for kind in (label.real, label.shuffled)[:n_kinds]])
        train = np.vstack([np.tile(label.train, (n_kinds, 1)) for label in some])
        fits = fit(torch.from_numpy(targets).to(x.device), torch.from_numpy(train).to(x.device), n_classes)
        predicted = fits.predict(x).cpu().numpy().reshape(len(some), n_kinds, n_seeds, len(x))
        found.update(zip(some, predicted, strict=True))
    return [found[label] for label in labels]
