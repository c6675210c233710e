"""`fit_probes`: how well a label can be read at each layer, on held-out prompts and beside its controls."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_count
from interp.core.names import Recipe
from interp.core.progress import task
from interp.engine.activations import Activations, ActivationsLike
from interp.measures.inputs import Labels, as_activations, fitting_device, label_values, layer_features
from interp.measures.probes.cross_validation import Predictions, Splits, cross_predict
from interp.results.figures.charts import Curves
from interp.results.result import Result
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.scoring import one_hot_operands
from interp.tasks.prompts import split_key

HELD_OUT = "held-out"
CONTROLS = {"majority": "majority class", "control": "shuffled labels", "operands": "probe on operand digits"}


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

    Beside its `accuracy` stand the `majority` rate, a probe trained on shuffled labels (`control`) and, for
    problems, a probe on the `operands`' digits. `low` and `high` are a rate's interval for one split's worth of
    examples, and allow for those that share a group. The splits overlap, so more seeds steady the estimate without
    narrowing the interval.

    The table's highest accuracy is flattered by being the highest. Quote `tables["best"]`, where each example is
    scored at the layer that does best on other held-out examples. Its `layer` is the one chosen most often, and its
    interval allows for the choice.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d).
        labels: A class for each prompt, a function from a prompt to its class, or a dict of either.
        seeds: Each makes one stratified split, which keeps a group of prompts on one side.
        test_share: The share of the groups that a split holds out.
        subsets: Conditions on a prompt. The held-out prompts that meet each are also scored apart, under its name
            in the column `test`.
        transfer: Other activations to score the same probes on, likewise. Groups seen in training are skipped.
        groups: A split key for each prompt, in place of its own `group`.
        recipe: Train until they have `converged`, or by the addition `paper`'s 10 epochs of Adam.
        controls: False saves half the time, and leaves the columns `control` and `operands` empty.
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
        splits.append(Splits.draw(name, values, keys, len(acts.prompts), tests, seeds, test_share))

    device = fitting_device(acts)
    from_operands: list[Any] = [None] * len(splits)
    if controls and all(isinstance(prompt, Problem) for prompt in prompts):
        digits = torch.tensor(one_hot_operands(prompts), dtype=torch.float32, device=device)
        from_operands = cross_predict(digits, splits, "converged", seeds[0], shuffled=False)

    rows, by_seed, by_layer = [], [], []
    with task("fitting probes", len(acts.layers)) as advance:
        for layer in acts.layers:
            parts = [layer_features(one, layer, device) for one in sets.values()]
            if len({part.shape[1] for part in parts}) > 1:
                raise InputError("the activations in transfer have another width than those to fit on.")
            x = torch.cat(parts) if transfer else parts[0]
            predictions = cross_predict(x, splits, recipe, seeds[0], shuffled=controls)
            by_layer.append(predictions)
            for label, predicted, baseline in zip(splits, predictions, from_operands, strict=True):
                for test in label.tests:
                    key = {"label": label.name, "test": test, "layer": layer}
                    row, accuracies = label.score(test, predicted, baseline)
                    rows.append(key | row)
                    by_seed += [key | {"seed": seeds[i], "accuracy": value} for i, value in accuracies.items()]
            advance(1)

    table = pd.DataFrame(rows)
    best = pd.DataFrame(
        _best_row(label, test, [predictions[i] for predictions in by_layer], from_operands[i], acts.layers)
        for i, label in enumerate(splits)
        for test in label.tests
    )
    chart = Curves(
        y="accuracy",
        panels=[name for name in ("test", "label") if table[name].nunique() > 1],
        references=list(CONTROLS),
        labels={"accuracy": "probe accuracy", **CONTROLS},
    )
    settings = {"seeds": seeds, "test_share": test_share, "recipe": recipe, "n": len(acts.prompts)}
    return Result("probes", table, {**acts.meta, **settings}, {"seeds": pd.DataFrame(by_seed), "best": best}, [chart])


def _best_row(
    label: Splits, test: str, by_layer: Sequence[Predictions], operands: Predictions | None, layers: Sequence[int]
) -> dict[str, Any]:
    """The balanced columns have a choice of their own, by balanced accuracy."""
    predicted, i = label.at_best_layer(test, by_layer, balanced=False)
    row = {"label": label.name, "test": test, "layer": layers[i]} | label.score(test, predicted, operands, len(layers))[
        0
    ]
    predicted, i = label.at_best_layer(test, by_layer, balanced=True)
    balanced = label.score(test, predicted, operands, len(layers))[0]
    return row | {name: balanced[name] for name in row if name.startswith("balanced")} | {"balanced_layer": layers[i]}


def _tests(
    sets: Mapping[str, Activations], subsets: Mapping[str, Callable[[Any], object]]
) -> dict[str, NDArray[np.bool_]]:
    """Which examples belong to each test."""
    set_of = np.repeat(list(sets), [len(one.prompts) for one in sets.values()])
    tests = {name: set_of == name for name in sets}
    for name, condition in subsets.items():
        if not callable(condition):
            raise InputError(f"the subset {name!r} must be a function of the prompt, not {condition!r}.")
        members = np.zeros(len(set_of), dtype=bool)
        members[set_of == HELD_OUT] = [bool(condition(prompt)) for prompt in sets[HELD_OUT].prompts]
        tests[name] = members
    return tests
