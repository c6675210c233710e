"""Test where the model uses the carry, along which direction, and through which heads.

    python experiments/causal_carry.py --preset paper

`swap_the_carry` is the central test from start to finish: copy this file and change it. After it, the built-in
studies add decoys, DAS, ablation and heads. The script takes every flag of `interp run`.
"""

import statistics
import sys

import pandas as pd

import interp
from interp import patching
from interp.cli import main

STUDIES = ["patching", "carry-swap", "ablation", "heads"]


def swap_the_carry(model, settings):
    # The hypothesis: at the position that predicts the tens digit, the model holds the ones carry, and adds it.
    carry = interp.Feature.carry("ones")

    # The direction is fitted on some operand pairs, and tested on others whose answer the model writes at once.
    problems = settings.sample(settings.own_problems)
    problems = problems or interp.sample_problems(settings.size(400, 2000), answer_digits=3, seed=settings.seed)
    train, test = interp.split_problems(problems, seed=settings.seed)
    is_solved = interp.solves(model, test, exact_tokens=True, cache=settings.cache, **settings.format)
    solved = [problem for problem, right in zip(test, is_solved, strict=True) if right]

    # The base 23+45=68 with the carry of the source 17+19=36 should give 78, which is neither one's answer.
    n = settings.pairs or settings.by_preset(quick=32, paper=200)
    pairs = interp.feature_pairs(solved, carry, n, seed=settings.seed) if solved else []
    if len(pairs) < min(n, 8):
        finding = f"Not measured: the model solves {len(solved)} of {len(test)} problems, which give too few pairs."
        return interp.Result("swap_the_carry", pd.DataFrame(), findings=[finding])

    # A source with the same carry should change nothing.
    controls = interp.feature_pairs(solved, carry, max(1, n // 2), same=True, seed=settings.seed)

    # The direction is the mean state of the sums that carry, minus the mean state of the sums that do not.
    train = [problem for problem in train if carry.applies_to(problem)]
    acts = interp.capture(model, train, at=carry.at, layers=settings.layers, cache=settings.cache, **settings.format)
    direction = patching.fit_direction(acts, carry.value, "mean-diff")

    # At each layer, give the base the source's component along it, or a random change of the same size.
    directions = [direction, direction.matched(settings.seed)]
    swaps = patching.interchange(
        model, pairs + controls, carry, directions=directions, layers=settings.layers, **settings.format
    )

    # The best of many layers is biased upwards, so score each pair at the layer that is best for the other pairs.
    outcomes = swaps.tables["pairs"].query("differs")
    grid = outcomes.pivot(index=["direction", "layer"], columns=["base_problem", "source_problem"]).counterfactual
    real, matched = grid.loc["mean-diff"], grid.loc["matched"]
    best = interp.intervals.best_on_others(real, groups=real.columns.get_level_values("base_problem"))
    moved, at_random = (one.to_numpy(float)[best, range(len(best))].mean() for one in (real, matched))
    finding = (
        f"Swapped along the mean difference at the tens digit's slot, {moved:.0%} of {len(best)} answers take the "
        f"source's ones carry at layer {statistics.mode(real.index[best])}. A random patch of that size moves "
        f"{at_random:.0%}. A variable that goes with the carry could do the same: carry-swap tests that."
    )
    return interp.Result("swap_the_carry", swaps.table, swaps.meta, swaps.tables, swaps.charts, [finding])


if __name__ == "__main__":
    main(["run", f"{__file__}:swap_the_carry", *STUDIES, *sys.argv[1:]])
