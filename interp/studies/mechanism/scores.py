"""Scoring rival hypotheses on held-out data, and saying which of them the scores leave standing."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

import interp

NEGLIGIBLE = 0.01
"""A smaller lead in R² counts for nothing, however certain it is."""
BEST_BIT = "best bit"
"""The control for a graded hypothesis. A line also fits a bit that is noisy, or that has another threshold."""


def predictors(account: interp.Account, place: str, problems: Sequence[interp.Problem]) -> Float[ndarray, "n k"]:
    """The design matrix: one standardised column for a graded variable, or else one for each class but the first."""
    values = [account.value(problem, place) for problem in problems]
    for problem, value in zip(problems, values, strict=True):
        is_number = isinstance(value, Real | np.bool_)
        if not (math.isfinite(value) if is_number else isinstance(value, Hashable) and not account.graded):
            kind = "a finite number" if account.graded else "a class, such as a whole number or a word"
            raise interp.InputError(
                f"the hypothesis {account.name!r} must give {kind}, and gives {value!r} for {problem}."
            )
    classes = list(dict.fromkeys(values))
    if len(classes) == 1:
        return np.zeros((len(values), 1))
    if account.graded:
        amounts = np.array(values, dtype=float)[:, None]
        return (amounts - amounts.mean()) / amounts.std()
    return np.array([[value == one for one in classes[1:]] for value in values], dtype=float)


def are_the_same(first: Float[ndarray, "n k"], second: Float[ndarray, "n j"]) -> bool:
    """Whether two hypotheses are one variable under two names, as the carry and the lookahead are at the ones."""
    ones, sides = np.ones(len(first)), ([first], [second], [first, second])
    return len({np.linalg.matrix_rank(np.column_stack([ones, *side]), tol=1e-6) for side in sides}) == 1


def coordinate_errors(
    x: Float[ndarray, "n k"], coordinates: Float[ndarray, "n layer"], n_fit: int
) -> Float[ndarray, "held_out layer"]:
    """Fit on the first `n_fit` problems, and give the squared errors on the rest."""
    line = LinearRegression().fit(x[:n_fit], coordinates[:n_fit])
    return (line.predict(x[n_fit:]) - coordinates[n_fit:]) ** 2


def best_bit_errors(coordinates: Float[ndarray, "n"], n_fit: int) -> Float[ndarray, "held_out"]:
    """The squared errors of the best two levels, when each problem is given the one nearer to its own projection.

    No bit explains more, whatever it depends on.
    """
    fit, held_out = np.sort(coordinates[:n_fit]), coordinates[n_fit:]
    below = np.arange(1, n_fit)
    explained = (fit - fit.mean()).cumsum()[:-1] ** 2 / (below * (n_fit - below))
    levels = [part.mean() for part in np.split(fit, [below[explained.argmax()]])]
    return ((held_out[:, None] - levels) ** 2).min(1)


def outcome_errors(
    x: Float[ndarray, "trial k"], outcomes: Bool[ndarray, "trial"], sources: Int[ndarray, "trial"]
) -> Float[ndarray, "trial"]:
    """The squared error of a logistic curve that was fitted on other sources."""
    curve = LogisticRegression(C=1e4, max_iter=2000)
    predicted = cross_val_predict(curve, x, outcomes, groups=sources, cv=GroupKFold(5), method="predict_proba")
    return (predicted[:, 1] - outcomes) ** 2


def r_squared(
    errors: Mapping[str, Float[ndarray, "n"]],
    baseline: Float[ndarray, "n"],
    *,
    cross_validated: bool = False,
    **options: Any,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The share of the baseline's squared error that each hypothesis removes, and its lead over each of the others.

    A lead is paired by example. `options` are the intervals' `groups=`, `pairs=` and `among=`.
    """
    if baseline.sum() < 1e-12:  # nothing varies, so there is nothing to explain
        baseline = np.zeros_like(baseline)
    scores = [
        {"hypothesis": name}
        | interp.intervals.r_squared("r2", error, baseline, cross_validated=cross_validated, **options)
        for name, error in errors.items()
    ]
    leads = [
        {"hypothesis": name, "rival": rival}
        | interp.intervals.ratio("lead", errors[rival] - errors[name], baseline, **options)
        for name, rival in itertools.permutations(errors, 2)
    ]
    return pd.DataFrame(scores), pd.DataFrame(leads).assign(ahead=lambda t: (t.low > 0) & (t.lead >= NEGLIGIBLE))


def standing(leads: pd.DataFrame, parameters: Mapping[str, int]) -> list[str]:
    """The hypotheses that no other rules out.

    A rules out B if B is ahead of A in no test, and A either is ahead in some test or has fewer parameters.
    """
    ahead = set(leads.loc[leads.ahead, ["hypothesis", "rival"]].itertuples(index=False, name=None))

    def rules_out(one: str, other: str) -> bool:
        return (other, one) not in ahead and ((one, other) in ahead or parameters[one] < parameters[other])

    left = [name for name in parameters if not any(rules_out(other, name) for other in parameters)]
    return left or list(parameters)  # hypotheses that rule each other out in a circle settle nothing


def shape(scores: pd.DataFrame, leads: pd.DataFrame, graded: Sequence[str]) -> str:
    """Whether the projection is a `ramp` or a `step`, is `undecided` between them, or is `neither`.

    A ramp is explained mostly by a graded variable that is ahead of the best bit and of every variable with classes.
    A step is explained mostly by a variable with classes that is ahead of every graded one.
    """
    for name in scores.hypothesis[scores.low >= 0.5]:
        over_other_kind = leads[(leads.hypothesis == name) & (leads.rival.isin(graded) != (name in graded))]
        if over_other_kind.ahead.all():
            return "ramp" if name in graded else "step"
    return "undecided" if (scores.high >= 0.5).any() else "neither"
