"""Reading each carry at the last prompt token (Yan, Figure 4)."""

from functools import partial
from operator import methodcaller

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, HOLDS, KNOWS, Answer, Evidence, Verdict
from interp.studies.common.addition import (
    accuracies,
    capture_last_token,
    every_probe_reaches,
    own_sums,
    probe_chart,
    with_caveat,
)
from interp.studies.common.phrases import ON_DIGITS, PROBE, listed

READING = (
    "A carry is nearly linear in the operands' digits, so a probe can work it out even if the model has not. "
    "Accuracy above the probe on operand digits shows that the model has combined them, if only into column sums."
)
CAPTIONS = {
    "main": "Look for the solid line above every broken one. A probe that does no better than the one on the "
    "operands' digits may be doing the arithmetic itself.",
    "hard": "Look for a lead over the probe on the operands' digits. These sums are the ones that a single column "
    "does not settle. They are few, so the bands are wide.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """On sums balanced for every carry, probe the last prompt token for each. Score the hard cases apart too."""
    problems = own_sums(settings) or interp.carry_problems(settings.size(1000, 1000), seed=settings.seed)
    columns = interp.PLACES[: max(problem.width for problem in problems)]
    probed = [place for place in columns if carry_varies(place, problems)] or columns

    probes = interp.fit_probes(
        capture_last_token(model, settings, problems),
        {place: methodcaller("carry", place) for place in probed},
        subsets={place: partial(sums_to_nine, place) for place in columns[1:]},
        **settings.probing,
    )

    table, hard = all_and_hard(probes.table)
    best, best_hard = all_and_hard(probes.tables["best"])
    tables = {"hard": hard, "best": best, "best-hard": best_hard}
    result = interp.Result("carry", table, probes.meta, tables, charts(hard), findings(best, best_hard), READING)
    return with_caveat(model, settings, result)


def all_and_hard(scores: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each place's scores on all held-out sums, and on those whose column at that place sums to 9."""
    scores = scores.rename(columns={"label": "place"})
    is_all, is_hard = scores.test == "held-out", scores.test == scores.place
    return scores[is_all].drop(columns="test"), scores[is_hard].drop(columns="test")


def carry_varies(place: str, problems: list[interp.Problem]) -> bool:
    """Whether at least two sums carry there, and two do not."""
    n_carrying = sum(problem.carry(place) for problem in problems)
    return min(n_carrying, len(problems) - n_carrying) >= 2


def sums_to_nine(place: str, problem: interp.Problem) -> bool:
    return problem.column(place) == 9


def findings(best: pd.DataFrame, hard: pd.DataFrame) -> list[str]:
    overall = f"At the last prompt token, carries are read with an accuracy of {accuracies(best, 'place')}."
    if every_probe_reaches(0, best, by="place").outcome != HOLDS:
        overall += " So this does not show that the model has worked them all out there."
    if hard.empty:
        return [overall]
    cases = f"Where the column sums to 9 (at least {hard.n.min()} test cases in each split)"
    return [overall, f"{cases}, the accuracy is {accuracies(hard, 'place')}."]


def charts(hard: pd.DataFrame) -> list[interp.charts.Chart]:
    overall = probe_chart("Reading the carry at the last prompt token", ["place"])
    if hard.empty:
        return [overall]
    title = "The hard cases, where the column sums to 9 and the carry depends on the column before"
    return [overall, probe_chart(title, ["place"], name="hard", table="hard")]


@run.claim(
    "Every carry can be read, if only from the operands' digits.",
    rule="At the last prompt token, accuracy reaches 0.9 at every place, and beats the majority and shuffled labels.",
    needs_addition=True,
)
def carry_is_readable(result: interp.Result) -> Verdict:
    return every_probe_reaches(0.9, result.tables["best"], by="place", controls=["majority", "control"])


@run.claim(
    "Carries read better from the model than from the operands' digits.",
    rule="Accuracy beats that of the probe on operand digits at every place. Where that is near 1, it takes more "
    "problems than the presets have.",
    needs_addition=True,
)
def carry_beats_the_operands(result: interp.Result) -> Verdict:
    return every_probe_reaches(0, result.tables["best"], by="place")


@carry_is_readable.answers(
    KNOWS,
    "Can each carry be read before the answer starts?",
    yes="Before it starts to answer, a probe can read every carry from its states, if only from the digits there.",
    no="Before it starts to answer, a probe cannot read every carry from its states.",
)
def about_the_probes(result: interp.Result) -> Answer:
    quote, rows = Evidence(), list(result.tables["best"].itertuples())
    read = [quote.share(f"{PROBE}, {r.place}", r.accuracy, r.low, r.high) + f" for the {r.place}" for r in rows]
    from_digits = [quote.share(f"{ON_DIGITS}, {row.place}", row.operands) for row in rows]
    is_ahead = carry_beats_the_operands.judge(result).outcome == HOLDS
    return quote.answer(
        f"At a layer chosen on other sums, a probe gets {listed(read)}. From the input digits alone it gets "
        f"{listed(from_digits)}" + ("." if is_ahead else ", so this does not show that the model has worked them out.")
    )
