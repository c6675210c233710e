"""What breaks when a carry, a digit or a component is resampled, one layer at a time."""

from functools import partial
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import carrying_places, middle_place
from interp.studies.common.causal import block_layers, split_sums, unless_too_few
from interp.studies.common.claims import CAUSAL, FAILS, HOLDS, UNSURE, Verdict, all_of, claim

READING = (
    "Resampling gives a problem another's value, so a carry that is used breaks about half of the answers, each "
    "by exactly one carry. With no edit the accuracy is 1."
)


@unless_too_few("removed", "direction", "group", "layer", "n", "accuracy", "errors", "one_carry_off")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """On solved sums, resample each carry's and one digit's mean-difference subspace, then attention and the MLP."""
    sums = split_sums(model, settings)
    problems = sums.test[: settings.pairs or settings.by_preset(80, 400)]
    reference = sums.fit[: settings.by_preset(80, 400)]

    def ablate(removed: str, **where: Any) -> pd.DataFrame:
        table = interp.patching.ablate(
            model, problems, reference=reference, seed=settings.seed, **where, **settings.format
        ).table
        table.insert(1, "removed", removed)
        return table

    def varies(feature: interp.Feature) -> bool:
        return len(set(map(feature.value, sums.fit))) > 1

    tables = []
    for carry in filter(varies, map(interp.Feature.carry, carrying_places(sums.pool))):
        direction = sums.direction(carry, "mean-diff")
        tables.append(ablate(carry.name, at=carry.at, subspace=direction, group=partial(by_this_carry, carry)))
    digit = interp.Feature.answer_digit(middle_place(sums.pool))
    if varies(digit):
        tables.append(ablate(digit.name, at=digit.at, subspace=sums.direction(digit, "mean-diff")))
    if block_layers(settings) != []:
        tables.append(ablate("attention", site="attn_out", at="answer", layers=block_layers(settings)))
        tables.append(ablate("MLP", site="mlp_out", at="answer", layers=block_layers(settings)))

    table = pd.concat(tables)
    return interp.Result("ablation", table, {"counts": sums.counts}, {}, charts(), findings(table), READING)


def by_this_carry(carry: interp.Feature, problem: interp.Problem) -> str:
    return "carry" if carry.value(problem) else "no carry"


def findings(table: pd.DataFrame) -> list[str]:
    table = table.assign(n_carry_off=(table.one_carry_off * table.errors).fillna(0))
    sentences = []
    for removed, rows in table.groupby("removed", sort=False):
        totals = rows.groupby(["direction", "layer"], as_index=False)[["n", "errors", "n_carry_off"]].sum()
        totals["accuracy"] = 1 - totals.errors / totals.n
        worst = totals[totals.direction != "random"].nlargest(1, "errors").iloc[0]
        sentence = f"Resampling the {removed} hurts most at layer {worst.layer}, where accuracy is {worst.accuracy:.2f}"
        random = totals[(totals.direction == "random") & (totals.layer == worst.layer)]
        if len(random):
            sentence += f", against {random.accuracy.item():.2f} for a random subspace"
        sentences.append(
            f"{sentence}. Of the {worst.errors} errors, {worst.n_carry_off:.0f} are exactly one carry off."
        )
    return sentences


def charts() -> list[interp.charts.Chart]:
    return [
        interp.charts.Curves(
            y="accuracy",
            hue=["direction"],
            panels=["removed", "group"],
            title="Resampling a subspace or a component, on solved problems with and without a carry",
            labels={"accuracy": "whole-answer accuracy"},
        )
    ]


@claim(
    CAUSAL,
    "It needs the carry direction.",
    rule="At its worst layer, accuracy on carry problems is below that for a random direction.",
)
def carry_direction_is_needed(result: interp.Result) -> Verdict:
    table = result.table[result.table.removed.str.endswith("carry") & (result.table.group == "carry")]
    verdicts = []
    for name, rows in table.groupby("removed", sort=False):
        worst = rows[rows.direction != "random"].nsmallest(1, "accuracy").iloc[0]
        random = rows[(rows.direction == "random") & (rows.layer == worst.layer)].iloc[0]
        if worst.high < random.low:
            outcome = HOLDS
        elif worst.accuracy >= random.accuracy:
            outcome = FAILS
        else:
            outcome = UNSURE
        verdicts.append(
            Verdict(outcome, f"{name}: {worst.accuracy:.2f} against {random.accuracy:.2f} at layer {worst.layer}")
        )
    return all_of(verdicts)
