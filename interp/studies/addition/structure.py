"""Telling a+b, b+a and a+a apart, trained on two digits and tested on other lengths (Yan, Figure 2)."""

from collections import Counter

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, Verdict
from interp.studies.common.addition import (
    CONTROLS,
    accuracies,
    capture_last_token,
    every_probe_reaches,
    warn_of_unused,
    with_caveat,
)

READING = (
    "Only 90 two-digit problems have the form a+a, so each class is given equal weight and chance is a third. "
    "The panels for other lengths use the two-digit probe unchanged."
)
CAPTIONS = {
    "main": "Look for the solid line above the broken ones, also at the lengths that the probe was not trained on.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Probe two-digit sums for their form at the last prompt token, and test those probes on other lengths."""
    warn_of_unused(settings, 0, "`structure` makes its own")
    n_train = settings.size(400, 5000)
    n_test = min(n_train, settings.by_preset(80, 1000))
    train = interp.structure_problems(n_train, digits=2, seed=settings.seed)
    others = {f"{n}-digit": interp.structure_problems(n_test, digits=n, seed=settings.seed) for n in (1, 3, 4)}

    transfer = {name: capture_last_token(model, settings, problems) for name, problems in others.items()}
    probes = interp.fit_probes(
        capture_last_token(model, settings, train), interp.structure, transfer=transfer, **settings.probing
    )

    table, best = (
        scores.drop(columns="label").replace({"test": {"held-out": "2-digit, held out"}})
        for scores in (probes.table, probes.tables["best"])
    )
    counts = {name: Counter(map(interp.structure, some)) for name, some in {"2-digit": train, **others}.items()}
    result = interp.Result(
        "structure", table, {**probes.meta, "counts": counts}, {"best": best}, charts(), findings(best), READING
    )
    return with_caveat(model, settings, result)


def balanced(best: pd.DataFrame) -> pd.DataFrame:
    """The balanced scores, under the plain scores' names."""
    scores = best.filter(like="balanced_").rename(columns=lambda name: name.removeprefix("balanced_"))
    return scores.assign(test=best.test, accuracy=best.balanced)


def findings(best: pd.DataFrame) -> list[str]:
    scores = accuracies(balanced(best), "test")
    return [f"At the last prompt token, the form of the sum is read with a balanced accuracy of {scores}."]


def charts() -> list[interp.charts.Chart]:
    references = {f"balanced_{name}": label for name, label in CONTROLS.items()}
    return [
        interp.charts.Curves(
            y="balanced",
            panels=["test"],
            references=list(references),
            title="Reading a+b, b+a or a+a, with a probe trained on two digits",
            labels={"balanced": "balanced accuracy", **references},
        )
    ]


@run.claim(
    "The form of a sum can be read, on one to four digits.",
    rule="Balanced accuracy reaches 0.8 on every test set, and beats all three controls.",
    needs_addition=True,
)
def form_is_readable(result: interp.Result) -> Verdict:
    return every_probe_reaches(0.8, balanced(result.tables["best"]), by="test")
