"""Test why the model gets sums wrong, and whether writing the true carry fixes them.

    python experiments/mend_errors.py

`mend_the_carry` is the central test of `errors` from start to finish: copy this file and change it. After it, the
built-in studies ask what the carry's direction holds, sort and predict the errors, and turn to subtraction. The script
takes every flag of `interp run`.
"""

import sys

import pandas as pd
import torch

import interp
from interp import patching
from interp.cli import main

STUDIES = ["mechanism", "errors", "borrow-swap"]


def mend_the_carry(model, settings):
    # Directions are fitted on some sums, layers are chosen on others, and answers are fixed in a third set.
    problems = settings.sample(problem for problem in settings.own_problems if problem.op == "+")
    problems = problems or interp.sample_problems(settings.size(800, 2500), answer_digits=3, seed=settings.seed)
    rest, test = interp.split_problems(problems, test_share=0.3, seed=settings.seed)
    fit, validation = interp.split_problems(rest, test_share=0.2, seed=settings.seed)
    is_solved = interp.solves(model, validation, exact_tokens=True, cache=settings.cache, **settings.format)
    solved = [problem for problem, right in zip(validation, is_solved, strict=True) if right]

    true_carry, wrong_carry = [], []
    for carry in (interp.Feature.carry("ones"), interp.Feature.carry("tens")):
        pairs = interp.feature_pairs(solved, carry, settings.pairs or 48, seed=settings.seed) if solved else []
        if len(pairs) < 8 or not all(map(carry.applies_to, problems)):
            continue

        # The direction is the mean difference at the position that predicts the digit which takes the carry.
        acts = interp.capture(model, fit, at=carry.at, layers=settings.layers, cache=settings.cache, **settings.format)
        direction = patching.fit_direction(acts, carry.value, "mean-diff")

        # Choose the layer where a swap moves most answers. Skip the last, where a swap just overwrites the output.
        layers = [layer for layer in acts.layers if layer < model.cfg.n_layers] or acts.layers
        swaps = patching.interchange(model, pairs, carry, directions=[direction], layers=layers, **settings.format)
        layer = int(swaps.table.sort_values(["counterfactual", "layer"]).layer.iloc[-1])

        # Along the direction, give each sum the mean state for its true carry or, as a control, for the wrong one.
        carries = torch.tensor([carry.value(problem) for problem in fit])
        means = torch.stack([acts.layer(layer)[carries == value].mean(0) for value in (0, 1)])
        truth = torch.tensor([carry.value(problem) for problem in test])
        where = {"layers": layer, "at": carry.at, "subspace": direction}
        true_carry.append(patching.Replace(values=means[truth], **where))
        wrong_carry.append(patching.Replace(values=means[1 - truth], **where))

    if not true_carry:
        finding = f"Not measured: the model solves {len(solved)} of {len(validation)} sums, which give too few pairs."
        return interp.Result("mend_the_carry", pd.DataFrame(), findings=[finding])

    # Decode every answer whole. Any nudge fixes some near misses, so the control is a random patch of the same size.
    def is_right():
        written = interp.answers(model, test, **settings.format)
        return pd.Series([number == problem.answer for problem, number in zip(test, written, strict=True)])

    right = {"none": is_right()}
    random = [edit.matched(settings.seed) for edit in true_carry]
    for condition, edits in {"true-carry": true_carry, "wrong-carry": wrong_carry, "random": random}.items():
        with patching.apply(model, edits):
            right[condition] = is_right()

    was_right, problems = right["none"], pd.Series(test)
    table = pd.DataFrame(
        {"condition": condition, "n": len(test)}
        | interp.intervals.rate("mended", now[~was_right], groups=problems[~was_right])
        | interp.intervals.rate("kept", now[was_right], prefix="kept_", groups=problems[was_right])
        for condition, now in right.items()
    )
    mended = {condition: (now & ~was_right).sum() for condition, now in right.items()}
    finding = (
        f"Of {(~was_right).sum()} wrong answers, the true carry fixes {mended['true-carry']} and a random patch "
        f"{mended['random']}. That needs the true carry, and does not show where the errors arose."
    )
    chart = interp.charts.Dots(x="mended", beside=["kept"], y="condition", title="Setting the carry")
    return interp.Result("mend_the_carry", table, charts=[chart], findings=[finding])


if __name__ == "__main__":
    main(["run", f"{__file__}:mend_the_carry", *STUDIES, *sys.argv[1:]])
