"""Reproduce Yan, "Addition in Four Movements".

    python experiments/four_movements.py --preset paper

`read_the_sum` is the paper's method from start to finish: copy this file and change it. After it, the
built-in studies make every figure and table of the paper. The script takes every flag of `interp run`; see --help.
"""

import random
import sys

import pandas as pd

import interp
from interp.cli import main

STUDIES = ["accuracy", "structure", "sums", "carry", "digits", "transfer", "lens", "stages"]


def read_the_sum(model, settings):
    # Use the sums in --problems, or else sample three-digit ones.
    sums = settings.sample(problem for problem in settings.own_problems if problem.op == "+")
    sums = sums or interp.sample_problems(settings.size(quick=400, paper=1000), answer_digits=3, seed=settings.seed)

    # Probes say nothing about addition unless the model can add, so check that first.
    solved = interp.solves(model, sums, cache=settings.cache, **settings.format)

    # The residual stream at the last prompt token, before any of the answer is written.
    acts = interp.capture(model, sums, at="last", layers=settings.layers, cache=settings.cache, **settings.format)

    # A label is a function of the problem. Each gets a probe at every layer, scored on held-out operand pairs.
    labels = {
        "larger operand first": lambda problem: problem.a > problem.b,
        "ones carry": lambda problem: problem.carry("ones"),
        "leading digit": lambda problem: str(problem.answer)[0],
    }
    varying = {name: label for name, label in labels.items() if len(set(map(label, sums))) > 1}
    probes = interp.fit_probes(acts, varying, **settings.probing).table

    # The logit lens needs no training: it puts each layer's state through the model's own output layer.
    some = random.Random(settings.seed).sample(sums, min(100, len(sums)))
    lens = interp.logit_lens(model, some, layers=settings.layers, norm=not settings.raw_lens, **settings.format)
    lens_rows = lens.table.assign(label="first token, in the lens", accuracy=lens.table.top1)

    # Draw each curve with its controls. A probe that does not beat `operands` may only be reading the prompt.
    table = pd.concat([probes, lens_rows], ignore_index=True)
    table = table[["label", "layer", "accuracy", "low", "high", "control", "operands"]]
    chart = interp.charts.Curves(
        y="accuracy",
        panels=["label"],
        references=["control", "operands"],
        title="What can be read at the last prompt token",
        labels={"control": "shuffled labels or answers", "operands": "probe on operand digits"},
    )
    finding = f"The model solves {sum(solved)} of these {len(sums)} sums."
    return interp.Result("read_the_sum", table, charts=[chart], findings=[finding])


if __name__ == "__main__":
    main(["run", f"{__file__}:read_the_sum", *STUDIES, *sys.argv[1:]])
