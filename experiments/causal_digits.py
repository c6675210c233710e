"""Test where the digits of the operands and of the sum can be read, and where the model uses them.

    python experiments/causal_digits.py --layers 16-32

`swap_a_digit` builds a causal test from edits and a metric: copy this file and change it. After it, the built-in
studies probe, swap and ablate the digits. The script takes every flag of `interp run`; see --help.
"""

import sys

import pandas as pd

import interp
from interp import patching
from interp.cli import main

STUDIES = ["digits", "digit-swap", "ablation"]


def swap_a_digit(model, settings):
    problems = settings.sample(problem for problem in settings.own_problems if problem.op == "+")
    problems = problems or interp.sample_problems(settings.size(400, 2000), answer_digits=3, seed=settings.seed)

    # In each pair only the ones digit of b differs. Keep the pairs that align, and that the model solves.
    n = settings.pairs or settings.by_preset(quick=24, paper=200)
    candidates = interp.digit_pairs(problems, "ones", 2 * n, operand="b", seed=settings.seed)
    pairs = patching.usable_pairs(model, candidates, cache=settings.cache, **settings.format).pairs[:n]
    if len(pairs) < min(n, 8):
        finding = f"Not measured: only {len(pairs)} of {len(candidates)} pairs align and are solved."
        return interp.Result("swap_a_digit", pd.DataFrame(), findings=[finding])

    # The base's prompt runs, but it is scored on the source's answer, which it gives only if the digit is moved.
    bases = [base.prompt(settings.template, answer=source.answer) for base, source in pairs]
    sources = [source for _, source in pairs]

    # Each variant takes the state at one layer and position from the source. The operator is the control: it comes
    # before the digit, so its state is the same in both prompts.
    layers = settings.layers or range(model.cfg.n_layers + 1)
    variants = {
        (position, layer): patching.Replace(layers=layer, at=position, source=sources)
        for position in ("b.ones", "answer.ones", "op")
        for layer in layers
    }
    result = patching.measure(
        model, bases, variants, metric="accuracy", columns=("position", "layer"), **settings.format
    )

    moved = result.table.query("position == 'b.ones' and value > 0.5")
    if moved.empty:
        finding = "In none of these layers does the state at the ones digit of b move most answers."
    else:
        finding = (
            f"The state at the ones digit of b moves most of {len(pairs)} answers as late as layer {moved.layer.max()}."
        )
    labels = {"value": "writes the source's whole answer"}
    chart = interp.charts.Curves(y="value", hue=["position"], title="Taking one state from the source", labels=labels)
    return interp.Result("swap_a_digit", result.table, result.meta, result.tables, [chart], [finding])


if __name__ == "__main__":
    main(["run", f"{__file__}:swap_a_digit", *STUDIES, *sys.argv[1:]])
