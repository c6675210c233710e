"""`fit_probes`: how well a label can be read at each layer, on held-out problems and beside its controls."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from interp import limits
from interp.engine.activations import Activations
from interp.errors import InputError, as_list, check_count, warn
from interp.measures.probes import Labels, classify, fitting_device, label_values, layer_features, solver
from interp.progress import task
from interp.results.charts import Curves
from interp.results.intervals import wilson
from interp.results.result import Result
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.splits import held_out

HELD_OUT = "held-out"
CONTROLS = {"majority": "majority class", "control": "shuffled labels", "operands": "probe on operand digits"}


def fit_probes(
    acts: Activations | Tensor,
    labels: Labels | Mapping[str, Labels],
    *,
    seeds: Iterable[int] = range(5),
    test_share: float = 0.2,
    subsets: Mapping[str, Callable[[Any], object]] | None = None,
    transfer: Mapping[str, Activations] | None = None,
    groups: Iterable[Hashable] | None = None,
    recipe: str = "converged",
    controls: bool = True,
) -> Result:
    """Fit a logistic probe for each label, layer and seed, and score it on examples that it has not seen.

    `labels` is a class per prompt, a function of the prompt, or a dict of either. Each seed makes a
    stratified split by unordered operand pair (by text for other prompts, or by `groups`). The same probes
    are also scored on named `subsets` of the held-out prompts, and on the activations in `transfer`.
    The table's `test` column says which. `recipe="paper"` trains by Adam for 10 epochs.
    `controls=False` saves half the time, and leaves the columns `control` and `operands` empty.

    `low` and `high` are Wilson's interval for one split's worth of examples. The splits overlap, so more
    seeds steady the estimate without narrowing the interval.
    """
    if isinstance(acts, Tensor):
        if acts.ndim != 3:
            raise InputError(f"activations must be shaped (layer, prompt, d), not {tuple(acts.shape)}.")
        acts = Activations(acts, tuple(range(len(acts))), tuple(map(str, range(acts.shape[1]))), {})
    seeds = [check_count("a seed", seed, limits.SEED, least=0) for seed in as_list("seeds", seeds)]
    check_count("the number of seeds", len(seeds), limits.PROBE_SEEDS)
    sets = {HELD_OUT: acts, **(transfer or {})}
    named = labels if isinstance(labels, Mapping) else {"label": labels}
    tasks = [
        _Task.of(name, named[name], sets, subsets or {}, groups, seeds, test_share) for name in as_list("labels", named)
    ]
    device = fitting_device(acts)

    baseline: list[Any] = [None] * len(tasks)
    if controls and all(isinstance(prompt, Problem) for other in sets.values() for prompt in other.prompts):
        baseline = _predict(tasks, _operand_digits(list(sets.values())).to(device), "converged", seeds[0], False)
    rows, by_seed = [], []
    with task("fitting probes", len(acts.layers)) as advance:
        for layer in acts.layers:
            parts = [layer_features(other, layer, device) for other in sets.values()]
            if len({part.shape[1] for part in parts}) > 1:
                raise InputError("the activations in transfer have another width than those to fit on.")
            outcomes = _predict(tasks, torch.cat(parts) if transfer else parts[0], recipe, seeds[0], controls)
            for job, outcome, operands in zip(tasks, outcomes, baseline, strict=True):
                for test in job.tests:
                    key = {"label": job.name, "test": test, "layer": layer}
                    row, accuracies = job.score(test, outcome, operands)
                    rows.append(key | row)
                    by_seed += [key | {"seed": seeds[i], "accuracy": value} for i, value in accuracies.items()]
            advance()

    table = pd.DataFrame(rows)
    if recipe == "converged" and not table.converged.all():
        warn(f"some probes did not converge, at layers {sorted(set(table.layer[~table.converged]))}.")
    chart = Curves(
        y="accuracy",
        panels=[name for name in ("test", "label") if table[name].nunique() > 1],
        references=list(CONTROLS),
        labels={"accuracy": "probe accuracy", **CONTROLS},
    )
    settings = {"seeds": seeds, "test_share": test_share, "recipe": recipe, "n": len(acts.prompts)}
    return Result("probes", table, {**acts.meta, **settings}, {"seeds": pd.DataFrame(by_seed)}, [chart])


@dataclass(frozen=True)
class _Outcome:
    predicted: NDArray[np.int64]
    """Shaped (true or shuffled labels, seed, example)."""
    converged: bool


@dataclass(frozen=True)
class _Task:
    """One label. Its examples are those to fit on, followed by those of each transfer set."""

    name: str
    k: int
    truth: NDArray[np.int64]
    train: NDArray[np.bool_]
    shuffled: NDArray[np.int64]
    tests: dict[str, NDArray[np.bool_]]
    """For each test, the examples that each seed is scored on."""

    @classmethod
    def of(
        cls,
        name: str,
        labels: Labels,
        sets: Mapping[str, Activations],
        subsets: Mapping[str, Callable[[Any], object]],
        groups: Iterable[Hashable] | None,
        seeds: Sequence[int],
        share: float,
    ) -> "_Task":
        acts = sets[HELD_OUT]
        n = len(acts.prompts)
        if len(sets) > 1 and (groups is not None or not callable(labels)):
            raise InputError("with transfer, each label must be a function of the prompt, and groups cannot be set.")
        values = [value for other in sets.values() for value in label_values(other, labels)]
        classes, _ = classify(name, values[:n])
        index = {value: i for i, value in enumerate(dict.fromkeys([*classes, *values]))}
        truth = np.array([index[value] for value in values])
        prompts = [prompt for other in sets.values() for prompt in other.prompts]
        keys = [p.operands if isinstance(p, Problem) else p for p in prompts]
        keys = keys if groups is None else label_values(acts, groups)

        train = ~np.array([held_out(keys[:n], values[:n], share, seed) for seed in seeds])
        if train.all():
            raise InputError(f"{name}: too few distinct prompts to hold any out.")
        shuffled, unseen = np.tile(truth[:n], (len(seeds), 1)), []
        for seed, rows, mixed in zip(seeds, train, shuffled, strict=True):
            mixed[rows] = random.Random(seed).sample(mixed[rows].tolist(), rows.sum())
            seen = {keys[i] for i in np.flatnonzero(rows)}
            unseen.append([key not in seen for key in keys])
        owner = np.repeat(list(sets), [len(other.prompts) for other in sets.values()])
        tests = {test: np.array(unseen) & (owner == test) for test in sets}
        for test, holds in subsets.items():
            tests[test] = tests[HELD_OUT] & np.array([i < n and bool(holds(p)) for i, p in enumerate(prompts)])
        return cls(name, len(classes), truth, train, shuffled, {t: rows for t, rows in tests.items() if rows.any()})

    def score(self, test: str, fit: _Outcome, operands: _Outcome | None) -> tuple[dict[str, Any], dict[int, float]]:
        """A row of the table, and each seed's accuracy."""
        rows = self.tests[test]
        scored = np.flatnonzero(rows.any(1))
        counts = np.array([np.bincount(self.truth[rows[s]], minlength=self.truth.max() + 1) for s in scored])

        def rates(predicted: NDArray[np.int64]) -> tuple[NDArray[np.float64], float]:
            right = (predicted == self.truth) & rows
            hits = np.array([np.bincount(self.truth[right[s]], minlength=counts.shape[1]) for s in scored])
            recalls = (hits / counts.clip(min=1)).sum(1) / (counts > 0).sum(1)
            return hits.sum(1) / counts.sum(1), float(recalls.mean())

        accuracies, balanced = rates(fit.predicted[0])
        control, balanced_control = rates(fit.predicted[1]) if len(fit.predicted) > 1 else (np.array(np.nan), np.nan)
        digits, balanced_digits = rates(operands.predicted[0]) if operands else (np.array(np.nan), np.nan)
        n, present = float(counts.sum(1).mean()), counts.mean(0)[counts.any(0)]
        low, high = wilson(float(accuracies.mean()), n)
        # A mean of recalls is as noisy as one rate over this many examples.
        balanced_low, balanced_high = wilson(balanced, float(len(present) ** 2 / (1 / present).sum()))
        return {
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
        }, dict(zip(scored.tolist(), accuracies.tolist(), strict=True))


def _predict(tasks: Sequence[_Task], x: Float[Tensor, "n d"], recipe: str, seed: int, shuffled: bool) -> list[_Outcome]:
    """Fit every seed and control of every label on these features, those with as many classes together."""
    n = tasks[0].train.shape[1]
    fit = solver(x[:n], recipe, seed)
    by_k = defaultdict(list)
    for i, job in enumerate(tasks):
        by_k[job.k].append(i)
    outcomes: dict[int, _Outcome] = {}
    for k, members in by_k.items():
        labels = np.array(
            [[np.broadcast_to(tasks[i].truth[:n], tasks[i].train.shape), tasks[i].shuffled] for i in members]
        )
        train = np.array([[tasks[i].train] * 2 for i in members])
        labels, train = labels[:, : 1 + shuffled], train[:, : 1 + shuffled]
        flat = [torch.from_numpy(part.reshape(-1, n)).to(x.device) for part in (labels, train)]
        fits = fit(flat[0], flat[1], k)
        predicted = fits.predict(x).cpu().numpy().reshape(*labels.shape[:3], -1)
        converged = fits.converged.reshape(len(members), -1).all(1).tolist()
        outcomes |= {i: _Outcome(predicted[j], converged[j]) for j, i in enumerate(members)}
    return [outcomes[i] for i in range(len(tasks))]


def _operand_digits(sets: Sequence[Activations]) -> Float[Tensor, "n d"]:
    """One-hot operand digits: what a probe could read from the prompt with no model at all."""
    problems = [p for acts in sets for p in acts.prompts if isinstance(p, Problem)]
    places = range(max(p.width for p in problems))
    digits = torch.tensor([[p.digit(place, of) for of in "ab" for place in places] for p in problems])
    return F.one_hot(digits, 10).flatten(1).float()
