"""Read the answer's size and residues from the states, and write a new tens digit through them.

    python experiments/answer_code.py --model ibm-granite/granite-4.0-350m --layers 23-27

`rewrite_the_tens` is the central test of `answer-code` from start to finish: copy this file and change it. After it,
the built-in study does the same for every digit, with more controls. The script takes every flag of `interp run`.
"""

import random
import sys

import pandas as pd

import interp
from interp import patching
from interp.cli import main

STUDIES = ["answer-code"]
AT = "answer.tens"  # the token that predicts the tens digit, and with it the others if they share its token


def rewrite_the_tens(model, settings):
    problems = settings.sample(problem for problem in settings.own_problems if problem.op == "+")
    problems = problems or interp.sample_problems(settings.size(1000, 2500), answer_digits=3, seed=settings.seed)

    # Hold out whole answers, or a fit could pass by remembering each answer's state.
    rng, answers = random.Random(settings.seed), sorted({problem.answer for problem in problems})
    held_out = set(rng.sample(answers, len(answers) // 5))
    fit = [problem for problem in problems if problem.answer not in held_out]
    test = [problem for problem in problems if problem.answer in held_out]

    # Fit the code at each layer, and see how much of it can be read.
    acts = interp.capture(model, problems, at=AT, layers=settings.layers, cache=settings.cache, **settings.format)
    code = interp.fit_code(acts.select(fit), lambda problem: problem.answer)
    scores = code.score(acts.select(test), lambda problem: problem.answer)

    # Give each sum that the model solves another tens digit.
    is_solved = interp.solves(model, test, exact_tokens=True, cache=settings.cache, **settings.format)
    bases = [problem for problem, right in zip(test, is_solved, strict=True) if right][: settings.pairs or 48]
    if len(bases) < 8:
        finding = f"Nothing is written: the model solves only {len(bases)} of {len(test)} held-out sums."
        return interp.Result("rewrite_the_tens", pd.DataFrame(), tables={"scores": scores}, findings=[finding])
    old = [base.answer for base in bases]
    new = [n + 10 * (rng.choice([d for d in range(10) if d != n // 10 % 10]) - n // 10 % 10) for n in old]

    # Write it at one layer at a time, beside a random change as large. The whole answer must be the new one.
    rewritten, variants = code.write(acts.select(bases), old, new), {}
    for layer in acts.layers:
        variants["through the code", layer] = edit = patching.Replace(layers=layer, at=AT, values=rewritten)
        variants["random, as large", layer] = edit.matched(settings.seed)
    prompts = [base.prompt(settings.template, answer=number) for base, number in zip(bases, new, strict=True)]
    result = patching.measure(model, prompts, variants, metric="accuracy", columns=("edit", "layer"), **settings.format)

    most = result.table.query("edit == 'through the code' and low > 0.5")
    finding = f"At none of these layers does the edit clearly give most of {len(bases)} answers the new tens digit."
    if len(most):
        finding = f"The edit first gives most of {len(bases)} answers the new tens digit at layer {most.layer.min()}."
    charts = [
        interp.charts.Curves(y="value", hue=["edit"], labels={"value": "writes the new answer"}),
        interp.charts.Curves(name="scores", table="scores", y="r2", hue=["part"], labels={"r2": "held-out R²"}),
    ]
    return interp.Result("rewrite_the_tens", result.table, result.meta, {"scores": scores}, charts, [finding])


if __name__ == "__main__":
    main(["run", f"{__file__}:rewrite_the_tens", *STUDIES, *sys.argv[1:]])
