"""Telling which answers are wrong without the true answer: from the model's states, or from the operands alone."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy import ndarray
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import interp
from interp.studies.common.addition import places
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.coordinate import Coordinate

AGAINST_THE_TRUTH = "coordinate, against the true carry"
"""This predictor needs the true carry, so it only checks that answers go wrong where the projection does."""


def forecast(
    sums: SplitSums, coordinates: Mapping[str, Coordinate], written: Mapping[interp.Problem, int]
) -> pd.DataFrame:
    """Each predictor's held-out AUC, and its `lead` over the better of the two that see only the operands."""
    problems, seed, held_out = list(written), sums.settings.seed, set(sums.unfiltered)
    wrong, test = np.array([written[p] != p.answer for p in problems]), np.array([p in held_out for p in problems])
    if min(part.sum() for side in (test, ~test) for part in (wrong & side, ~wrong & side)) < FEWEST:
        raise TooFew(f"Errors are not predicted: that needs {FEWEST} right and {FEWEST} wrong answers in each half.")

    state, values = own_states(sums, list(coordinates.values()), written)
    operands = operand_features(problems)
    forest = RandomForestClassifier(300, min_samples_leaf=3, random_state=seed).fit(operands[~test], wrong[~test])

    def linear_probe(x: Float[ndarray, "n d"], labels: Bool[ndarray, "n"]) -> Float[ndarray, "test"]:
        probe = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 5, 11)))
        return probe.fit(x[~test], labels[~test]).decision_function(x[test])

    from_midpoint = values[:, test] - 0.5
    truth = np.array([[2 * p.carry(place) - 1 for p in problems] for place in coordinates])[:, test]
    scores = {
        "state": linear_probe(state, wrong),
        "coordinate": -np.abs(from_midpoint).min(0),  # how near a carry is to being undecided
        "operands": linear_probe(operands, wrong),
        "operands, forest": forest.predict_proba(operands[test])[:, 1],
        "shuffled labels": linear_probe(state, np.random.default_rng(seed).permutation(wrong)),
        AGAINST_THE_TRUTH: -(from_midpoint * truth).min(0),
    }
    return _auc_table(scores, wrong[test], [p for p in problems if p in held_out])


def own_states(
    sums: SplitSums, coordinates: Sequence[Coordinate], written: Mapping[interp.Problem, int]
) -> tuple[Float[ndarray, "n d"], Float[ndarray, "place n"]]:
    """The states and their projections where each carry is used, with the model's own digits fed in."""
    settings, problems = sums.settings, list(written)
    wrong = [i for i, problem in enumerate(problems) if written[problem] != problem.answer]
    as_written = [problems[i].prompt(settings.template, answer=written[problems[i]]) for i in wrong]
    slots, layers = [one.feature.at for one in coordinates], sorted({one.layer for one in coordinates})
    own = interp.capture_each(sums.model, as_written, slots, layers=layers, cache=settings.cache, **settings.format)

    states, values = [], []
    for one in coordinates:
        with_true_digits, with_own = sums.acts(one.feature).select(problems), own[one.feature.at]
        state, value = with_true_digits.layer(one.layer).double().numpy().copy(), one.read(with_true_digits, one.layer)
        state[wrong], value[wrong] = with_own.layer(one.layer).double().numpy(), one.read(with_own, one.layer)
        states.append(state)
        values.append(value)
    return np.hstack(states), np.stack(values)


def operand_features(problems: Sequence[interp.Problem]) -> Float[ndarray, "n d"]:
    """Each column's digits and their sum, as numbers and one-hot, and its carry: all that makes a sum hard on paper."""
    columns = []
    for place in places(problems):
        numbers = np.array(
            [[p.digit(place, "a"), p.digit(place, "b"), p.column(place), p.carry(place)] for p in problems]
        )
        columns += [numbers, np.eye(19)[numbers[:, :3]].reshape(len(problems), -1)]
    return np.hstack(columns)


def _auc_table(
    scores: Mapping[str, Float[ndarray, "n"]], wrong: Bool[ndarray, "n"], problems: Sequence[interp.Problem]
) -> pd.DataFrame:
    """Each predictor's AUC and its lead over the better baseline, which is the smaller of its leads over the two."""
    rows = []
    for name, values in scores.items():
        row = {"predictor": name, "n": len(wrong), "n_wrong": int(wrong.sum())}
        leads = pd.DataFrame(
            interp.intervals.auc("lead", values, wrong, prefix="lead_", against=scores[one], groups=problems, among=2)
            for one in ("operands", "operands, forest")
        )
        rows.append(row | interp.intervals.auc("auc", values, wrong, groups=problems) | leads.min().to_dict())
    return pd.DataFrame(rows)
