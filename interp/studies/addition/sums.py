"""Reading the exact sum among ten neighbours (Yan, Figure 3)."""

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, Verdict
from interp.studies.common.addition import (
    accuracies,
    capture_last_token,
    every_probe_reaches,
    probe_chart,
    solved,
    warn_of_unused,
    with_caveat,
)

FEWEST = 50
READING = (
    "Each probe picks one of ten sums that differ only in their last digit, so chance is 0.1. "
    "A model that writes one digit at a time need not know that digit yet at this position."
)
CAPTIONS = {
    "main": "Look for any layer well above 0.1, which is chance among ten sums.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """For 500 to 509, 600 to 609 and so on, probe the last prompt token for which of the ten the sum is."""
    warn_of_unused(settings, 0, "`sums` makes its own")
    each = max(5, settings.size(400, 4000) // 10)
    fits, counts = [], {}
    for start in range(500, 1000, 100):
        name = f"{start} to {start + 9}"
        problems = interp.sum_problems(range(start, start + 10), each, seed=settings.seed)
        if settings.solved_only:
            problems = solved(model, settings, problems, exact_tokens=False)
        counts[name] = len(problems)
        if len(problems) >= FEWEST:
            acts = capture_last_token(model, settings, problems)
            fits.append(interp.fit_probes(acts, {name: lambda problem: problem.answer}, **settings.probing))
        interp.advance_study(1 / 5)

    table, best = by_range([fit.table for fit in fits]), by_range([fit.tables["best"] for fit in fits])
    meta = {"counts": counts, "seeds": list(settings.probing["seeds"])}
    result = interp.Result("sums", table, meta, {"best": best}, charts(table), findings(best, counts), READING)
    return with_caveat(model, settings, result)


def by_range(tables: list[pd.DataFrame]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=["sums", "layer", "accuracy", "low", "high", "control"])
    return pd.concat(tables).drop(columns="test").rename(columns={"label": "sums"})


def findings(best: pd.DataFrame, counts: dict[str, int]) -> list[str]:
    sentences = []
    if len(best):
        scores = accuracies(best, "sums")
        sentences.append(
            f"At the last prompt token, a sum is told from its nine neighbours with an accuracy of {scores}."
        )
    for name, count in counts.items():
        if count < FEWEST:
            sentences.append(f"Sums from {name} are left out: the model solves only {count}.")
    return sentences


def charts(table: pd.DataFrame) -> list[interp.charts.Chart]:
    return [probe_chart("Reading the exact sum at the last prompt token", ["sums"])] if len(table) else []


@run.claim(
    "The exact sum can be read before the answer starts.",
    rule="Among ten neighbours, accuracy reaches 0.9 in every range, and beats all three controls.",
    needs_addition=True,
)
def sum_is_readable(result: interp.Result) -> Verdict:
    return every_probe_reaches(0.9, result.tables["best"], by="sums")
