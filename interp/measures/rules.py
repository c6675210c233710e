"""`fit_rules`: which of some candidate rules a neuron follows, chosen on some prompts and scored on others."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, as_number
from interp.engine.activations import TensorLike, as_tensor
from interp.results import intervals
from interp.results.figures.charts import Bars
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt, as_prompts, split_key
from interp.tasks.splits import held_out

NO_RULE = "none"
_COSTS_OF_DOUBLING = 0.001, 0.03
"""The least and the most R² that twice the parameters must buy. Rules contain one another, so the simpler is wanted."""
_MOST_PARAMETERS = 2000

Rule = Callable[[Any], Any]


@checked
def fit_rules(
    values: TensorLike,
    prompts: Iterable[AnyPrompt],
    rules: Mapping[str, Rule],
    *,
    beyond: Iterable[Rule] = (),
    threshold: float = 0.5,
    test_share: float = 0.25,
    seed: int = 0,
) -> Result:
    """For each unit, such as a neuron, find the rule that explains its activation, or find that none does.

    A rule is a function of the prompt. If it returns a class, the unit is predicted by its mean in that class. If it
    returns an array of features, the unit is predicted by a linear fit. The `best` rule has the highest leave-one-out
    R² on the training prompts, less a cost for each doubling of its parameters: a third of what the highest R² leaves
    unexplained, and at most 0.03. Only that rule's `r2` counts, and it is measured on held-out groups of prompts, so
    trying more rules cannot raise it. The unit's `rule` is the best if the interval lies above `threshold`, and
    otherwise `none`. `tables["rules"]` has the held-out R² of every rule for every unit.

    Args:
        values: The activations, shaped (prompt, unit), as `capture_neurons` gives them.
        prompts: The prompts, in the same order.
        rules: A dict from a name to a rule. For problems, `arithmetic_rules` makes one.
        beyond: Rules that earn no credit, such as the token that is fed at the unit's position. They are part of
            every fit, and R² is the share of what they leave unexplained.
        threshold: The R² that a match must exceed.
        test_share: The share of the prompts' groups to score on.
        seed: Chooses those groups.
    """
    listed, y = as_prompts("prompts", prompts), as_tensor("values", values).detach().cpu().double().numpy()
    if y.ndim != 2 or len(y) != len(listed) or not y.size or not np.isfinite(y).all():
        raise InputError(f"values must be finite and shaped ({len(listed)} prompts, unit), not {y.shape}.")
    as_list("rules' names", rules, str)
    if NO_RULE in rules:
        raise InputError(f"{NO_RULE!r} stands for no rule in the table. Give your rule another name.")
    is_test = np.array(held_out([split_key(prompt) for prompt in listed], [0] * len(listed), test_share, seed))
    tested = [prompt for prompt, is_held in zip(listed, is_test, strict=True) if is_held]
    if len(tested) < 2:
        raise InputError(f"{len(listed)} prompts leave {len(tested)} to score the rules on. Give more prompts.")

    free = np.hstack([np.ones((len(y), 1)), *(_design("beyond", rule, listed) for rule in beyond)])
    baseline, n_free = _squared_errors(free, y, is_test)
    is_constant = baseline.mean(0) <= 1e-12 * np.square(y).mean(0)  # all that is left is rounding
    baseline[:, is_constant] = 0
    trained, doublings, held_errors = [], [], []
    for name, rule in rules.items():
        errors, n_parameters = _squared_errors(np.hstack([free, _design(name, rule, listed)]), y, is_test)
        trained.append(np.nan_to_num(_r2(errors[~is_test], baseline[~is_test])))
        doublings.append(np.log2(1 + n_parameters - n_free))
        held_errors.append(errors[is_test])

    names, rows = list(rules), []
    cost = np.clip((1 - np.max(trained, axis=0)) / 3, *_COSTS_OF_DOUBLING)
    for unit, best in enumerate((trained - np.outer(doublings, cost)).argmax(0)):
        score = intervals.r_squared("r2", held_errors[best][:, unit], baseline[is_test, unit], groups=tested)
        match = names[best] if score["low"] > threshold else NO_RULE
        explains = doublings[best] > 0 and not is_constant[unit]  # a rule with no parameter of its own is the baseline
        rows.append({"unit": unit, "rule": match, "best": names[best] if explains else None, **score})
    table = pd.DataFrame(rows).assign(n=len(tested))
    every = pd.DataFrame([_r2(errors, baseline[is_test]) for errors in held_errors], pd.Index(names, name="rule"))
    tables = {
        "rules": every.reset_index().melt("rule", var_name="unit", value_name="r2"),
        "counts": table.rule.value_counts().rename("units").reset_index(),
    }
    meta = {"n_rules": len(rules), "threshold": threshold, "n": len(listed), "seeds": [seed]}
    chart = Bars(table="counts", x="rule", y="units", title=f"The best of {len(rules)} rules")
    return Result("rules", table, meta, tables, [chart])


def _design(name: str, rule: Rule, prompts: list[Any]) -> Float[np.ndarray, "prompt feature"]:
    """A rule's features, or an indicator for each of its classes."""
    if not callable(rule):
        raise InputError(f"the rule {name!r} must be a function of the prompt, not {rule!r}.")
    found = [as_number(rule(prompt)) for prompt in prompts]
    if all(isinstance(one, Hashable) and not hasattr(one, "shape") for one in found):
        codes, classes = pd.factorize(pd.Series(found, dtype=object), use_na_sentinel=False)
        if len(classes) > min(_MOST_PARAMETERS, len(prompts) - 1):
            raise InputError(
                f"the rule {name!r} puts {len(prompts):,} prompts in {len(classes):,} classes, which is too many to "
                "fit. If it gives an amount and not a class, return that in a list."
            )
        return np.eye(len(classes))[codes]
    features = as_tensor(f"what the rule {name!r} gives", found).double().numpy().reshape(len(prompts), -1)
    if not np.isfinite(features).all() or features.shape[1] > _MOST_PARAMETERS:
        raise InputError(f"the rule {name!r} must give at most {_MOST_PARAMETERS:,} features, all finite.")
    return features / np.abs(features).max(0).clip(min=1e-300)


def _squared_errors(
    x: Float[np.ndarray, "prompt feature"], y: Float[np.ndarray, "prompt unit"], is_test: Bool[np.ndarray, "prompt"]
) -> tuple[Float[np.ndarray, "prompt unit"], int]:
    """Each prompt's squared error under a fit to the other training prompts, and the number of parameters.

    A slight ridge gives a class that training has not seen the overall mean.
    """
    centre, mean = x[~is_test].mean(0), y[~is_test].mean(0)
    x, y = x - centre, y - mean
    spread, axes = np.linalg.eigh(x[~is_test].T @ x[~is_test])
    is_spanned = spread > 1e-9 * max(spread[-1], 1)
    whitened = x @ axes[:, is_spanned] / np.sqrt(spread[is_spanned] + 1e-6 * spread[-1].clip(max=1e3))
    residuals = y - whitened @ (whitened[~is_test].T @ y[~is_test])
    leverage = np.where(is_test, 0, np.square(whitened).sum(1) + 1 / (~is_test).sum())
    # A prompt that is alone in its class is fitted exactly, and the others can only predict the mean for it.
    errors = np.where(leverage[:, None] > 0.99, y, residuals / (1 - leverage.clip(max=0.99))[:, None])
    return np.square(errors), int(is_spanned.sum())


def _r2(errors: Float[np.ndarray, "prompt unit"], baseline: Float[np.ndarray, "prompt unit"]) -> np.ndarray:
    total = baseline.sum(0)
    return 1 - errors.sum(0) / np.where(total > 0, total, np.nan)
