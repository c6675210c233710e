"""A study to copy: does the model use whether the first operand is odd, when it writes the ones digit?

    python experiments/custom_ablation.py

It takes every flag of `interp run`, and its result goes into the same report.
"""

import sys

import pandas as pd

import interp
from interp import patching
from interp.cli import main


def is_odd(problem):
    return problem.a % 2


def flatten(direction, means):
    """Make an edit function that moves every state to the mean along `direction`."""

    def hook(acts, layer):
        unit = direction.at(layer)[0].to(acts)
        return acts - ((acts - means[layer].to(acts)) @ unit)[:, None] * unit

    return hook


def run(model, settings):
    problems = settings.own_problems or interp.sample_problems(settings.size(300, 1000), seed=settings.seed)
    train, test = interp.split_problems(problems, seed=settings.seed)
    acts = interp.capture(model, train, at="a.ones", layers=settings.layers, cache=settings.cache, **settings.format)
    parity = patching.fit_direction(acts, is_odd)
    means = {layer: acts.layer(layer).mean(0) for layer in acts.layers}

    rows = []
    for layer in acts.layers[::4]:
        edit = patching.Custom(layers=layer, at="a.ones", function=flatten(parity, means))
        for name, variant in {"mean-diff": edit, "matched": edit.matched(settings.seed)}.items():
            with patching.apply(model, variant):
                solved = interp.solves(model, test, **settings.format)
            rows.append({"direction": name, "layer": layer, **interp.intervals.rate("accuracy", solved, groups=test)})

    table = pd.DataFrame(rows)
    real, matched = table.groupby("direction", sort=False).accuracy.mean()
    return interp.Result(
        "parity",
        table,
        charts=[interp.charts.Curves(y="accuracy", hue=["direction"], title="Removing the parity of a")],
        findings=[f"Averaged over these layers, accuracy is {real:.2f}, and {matched:.2f} under the matched control."],
    )


if __name__ == "__main__":
    main(["run", __file__, *sys.argv[1:]])
