"""Time `fit_regression` against scikit-learn's `RidgeCV` on GPT-2's states of numbers, and check that they agree.

python benchmarks/regression.py
"""

import os

import numpy as np
from sklearn.linear_model import RidgeCV
from threadpoolctl import threadpool_limits
from timing import HEADER, row, timed

import interp
from interp.measures.geometry.folds import Folds

PENALTIES = np.logspace(-3, 8, 23)
REPEATS = 5  # one fit of a second or so varies by more than the two sides differ


def with_ridge_cv(values, y, splits):
    """The same folds and penalties, and then a fit on all numbers. It fits no control and finds no interval."""
    ridge, scores = RidgeCV(PENALTIES, alpha_per_target=True), []
    for x in values.double().numpy():
        held_out = np.empty_like(y)
        for train, test in splits:
            held_out[test] = ridge.fit(x[train], y[train]).predict(x[test]).reshape(-1, y.shape[1])
        ridge.fit(x, y)
        scores.append(1 - np.square(held_out - y).mean(0) / y.var(0))
    return np.transpose(scores).ravel()


def compare(acts, n_targets):
    n = np.arange(len(acts.prompts))
    y = np.stack([np.power(n, 1 / (1 + i)) for i in range(n_targets)], axis=1)
    splits = [[side.numpy() for side in split] for split in Folds.deal("values", n.tolist(), acts.prompts, 0).splits()]

    def theirs(threads, values):
        with threadpool_limits(threads):
            return timed(lambda: with_ridge_cv(values, y, splits), REPEATS)

    best = min((1, os.cpu_count()), key=lambda threads: theirs(threads, acts.values[:1])[1])
    row(
        f"{len(n):,} numbers, {len(acts.layers)} layers, {n_targets} target{'s' if n_targets > 1 else ''}",
        "`RidgeCV`",
        1,
        lambda: interp.fit_regression(acts, y, penalty=PENALTIES).table.r2.to_numpy(),
        theirs(best, acts.values),
        lambda ours, expected: np.abs(ours - expected).max(),
        REPEATS,
    )


def main():
    model = interp.load_model("openai-community/gpt2")
    few = interp.capture(model, [f" {n}" for n in range(360)], bos=True)
    many = interp.capture(model, [f" {n}" for n in range(2000)], layers=[3, 6, 9], bos=True)
    interp.fit_regression(few.values[0], range(360))  # warm up
    print(HEADER)
    for acts, n_targets in ((few, 1), (few, 8), (many, 1)):
        compare(acts, n_targets)


if __name__ == "__main__":
    main()
