"""What breaks when a carry, a digit or a component is resampled, one layer at a time."""

from functools import partial
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import places
from interp.studies.common.causal import Data, block_layers, unless_too_few


@unless_too_few("removed", "direction", "group", "layer", "n", "accuracy", "errors", "one_carry_off")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    data = Data.of(model, settings)
    problems, columns = data.test[: settings.pairs or settings.by_preset(80, 400)], places(data.pool)
    shared: dict[str, Any] = {
        "reference": data.fit[: settings.by_preset(80, 400)],
        "seed": settings.seed,
        **settings.format,
    }

    edits: dict[str, dict[str, Any]] = {}
    for feature in [*map(interp.Feature.carry, columns[:-1][:2]), interp.Feature.answer_digit(columns[:2][-1])]:
        if len({feature.value(p) for p in data.fit}) > 1:
            edits[feature.name] = {"at": feature.at, "subspace": data.direction(feature, "mean-diff")}
            edits[feature.name] |= {} if feature.is_output else {"group": partial(_by_own_carry, feature)}
    if (layers := block_layers(settings)) != []:
        edits |= {
            name: {"site": site, "at": "answer", "layers": layers}
            for name, site in (("attention", "attn_out"), ("MLP", "mlp_out"))
        }
    table = pd.concat(
        interp.patching.ablate(model, problems, **edit, **shared).table.assign(removed=name)
        for name, edit in edits.items()
    )
    table.insert(1, "removed", table.pop("removed"))

    findings = []
    for name, rows in table.groupby("removed", sort=False):
        totals = (
            rows.assign(off=(rows.one_carry_off * rows.errors).fillna(0))
            .groupby(["direction", "layer"])[["n", "errors", "off"]]
            .sum()
        )
        (_, layer), worst = max(totals.drop("random", errors="ignore").iterrows(), key=lambda item: item[1].errors)
        control = totals.loc["random", layer] if "random" in totals.index else None
        findings.append(
            f"Resampling the {name} hurts most at layer {layer}, where accuracy is {1 - worst.errors / worst.n:.2f}"
            + ("" if control is None else f", against {1 - control.errors / control.n:.2f} for a random subspace")
            + f". Of the {worst.errors:.0f} errors, {worst.off:.0f} are exactly one carry off."
        )
    chart = interp.charts.Curves(
        y="accuracy",
        hue=["direction"],
        panels=["removed", "group"],
        title="Resampling a subspace or a component, on solved problems with and without a carry",
        labels={"accuracy": "whole-answer accuracy"},
    )
    reading = (
        "Resampling gives a problem another's value, so a carry that is used breaks about half of the answers, each "
        "by exactly one carry. With no edit the accuracy is 1."
    )
    return interp.Result("ablation", table, {"counts": data.counts}, {}, [chart], findings, reading)


def _by_own_carry(feature: interp.Feature, problem: interp.Problem) -> str:
    return "carry" if feature.value(problem) else "no carry"
