"""Telling a+b, b+a and a+a apart, trained on two digits and tested on other lengths (Yan, Figure 2)."""

from collections import Counter

import interp
from interp.studies.common.addition import CONTROLS, at_prompt, peaks, with_caveat


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    each = settings.size(400, 5000)
    train = interp.structure_problems(each, digits=2, seed=settings.seed)
    others = {
        f"{digits}-digit": interp.structure_problems(
            min(each, settings.by_preset(80, 1000)), digits=digits, seed=settings.seed
        )
        for digits in (1, 3, 4)
    }
    transfer = {name: at_prompt(model, settings, problems) for name, problems in others.items()}
    probes = interp.fit_probes(
        at_prompt(model, settings, train), interp.structure, transfer=transfer, **settings.probing
    )
    table = probes.table.drop(columns="label").replace({"test": {"held-out": "2-digit, held out"}})

    references = {f"balanced_{name}": label for name, label in CONTROLS.items()}
    chart = interp.charts.Curves(
        y="balanced",
        panels=["test"],
        references=list(references),
        title="Reading a+b, b+a or a+a, with a probe trained on two digits",
        labels={"balanced": "balanced accuracy", **references},
    )
    findings = [f"The form of the sum is read with a balanced accuracy of up to {peaks(table, 'test', 'balanced')}."]
    reading = (
        "Only 90 two-digit problems have the form a+a, so each class is given equal weight and chance is a third. "
        "The panels for other lengths use the two-digit probe unchanged."
    )
    counts = {name: Counter(map(interp.structure, ps)) for name, ps in {"2-digit": train, **others}.items()}
    result = interp.Result("structure", table, {**probes.meta, "counts": counts}, {}, [chart], findings, reading)
    return with_caveat(model, settings, result)
