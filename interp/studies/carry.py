"""Reading each carry at the last prompt token (Yan, Figure 4)."""

from functools import partial
from operator import methodcaller

import pandas as pd

import interp
from interp.studies.common.addition import at_prompt, own_sums, peak, peaks, probe_chart, with_caveat
from interp.studies.common.claims import FOUR_MOVEMENTS, Verdict, claim, every_peak_reaches

READING = (
    "A carry is nearly linear in the operands' digits, so a probe can work it out even if the model has not. "
    "Only accuracy above the probe on operand digits suggests that the model computed it."
)


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """On sums balanced for every carry, probe the last prompt token for each. Score the hard cases apart too."""
    problems = own_sums(settings) or interp.carry_problems(settings.size(1000, 1000), seed=settings.seed)
    columns = interp.PLACES[: max(problem.width for problem in problems)]
    probed = [place for place in columns if carry_varies(place, problems)] or columns

    probes = interp.fit_probes(
        at_prompt(model, settings, problems),
        {place: methodcaller("carry", place) for place in probed},
        subsets={place: partial(sums_to_nine, place) for place in columns[1:]},
        **settings.probing,
    )

    scores = probes.table.rename(columns={"label": "place"})
    table = scores[scores.test == "held-out"].drop(columns="test")
    hard = scores[scores.test == scores.place].drop(columns="test")
    result = interp.Result("carry", table, probes.meta, {"hard": hard}, charts(hard), findings(table, hard), READING)
    return with_caveat(model, settings, result)


def carry_varies(place: str, problems: list[interp.Problem]) -> bool:
    """Whether at least two sums carry there, and two do not."""
    n_carrying = sum(problem.carry(place) for problem in problems)
    return min(n_carrying, len(problems) - n_carrying) >= 2


def sums_to_nine(place: str, problem: interp.Problem) -> bool:
    return problem.column(place) == 9


def findings(table: pd.DataFrame, hard: pd.DataFrame) -> list[str]:
    first_block = table.layer[table.layer > 0].min()
    early = table.accuracy[table.layer == first_block].min()
    overall = f"Carries are read with an accuracy of up to {peaks(table, 'place')}."
    if early > 0.75:
        overall += f" At layer {first_block} it is already {early:.2f} or more."
    overall += f" The operands' digits alone give {table.operands.min():.2f} to {table.operands.max():.2f}."
    if hard.empty:
        return [overall]
    return [
        overall,
        f"Where a column sums to 9, carries reach {peaks(hard, 'place')}, on {peak(hard).n} or so cases a split.",
    ]


def charts(hard: pd.DataFrame) -> list[interp.charts.Chart]:
    overall = probe_chart("Reading the carry at the last prompt token", ["place"])
    if hard.empty:
        return [overall]
    title = "The hard cases, where the column sums to 9 and the carry depends on the column before"
    return [overall, probe_chart(title, ["place"], name="hard", table="hard")]


@claim(FOUR_MOVEMENTS, "Every carry can be read.", rule="Accuracy reaches 0.9 at every place.")
def carry_is_readable(result: interp.Result) -> Verdict:
    return every_peak_reaches(0.9, result.table, by="place")


@claim(
    FOUR_MOVEMENTS,
    "Carries read better from the model than from the operands' digits.",
    rule="Accuracy passes that of the probe on operand digits at every place.",
)
def carry_beats_the_operands(result: interp.Result) -> Verdict:
    return every_peak_reaches("operands", result.table, by="place")
