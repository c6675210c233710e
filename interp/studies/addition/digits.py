"""Reading each digit of the sum, at the last prompt token (Yan, Figure 5) and where it is predicted."""

from operator import methodcaller

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, Verdict
from interp.studies.common.addition import (
    accuracies,
    capture_answer_positions,
    every_probe_reaches,
    places,
    pool,
    probe_chart,
    with_caveat,
)

READING = (
    "The top row reads every digit before the answer starts, as the paper does. The bottom row reads each at "
    "the position that predicts it, which is the only place where a digit-by-digit model needs it."
)
CAPTIONS = {
    "main": "Look for digits that can be read only at their own slot, in the bottom row: the model works those out as "
    "it writes.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Probe for each digit of the sum twice: before the answer starts, and at the position that predicts it."""
    problems = pool(settings)
    acts = capture_answer_positions(model, settings, problems)
    varying = [place for place in reversed(places(problems)) if len({p.digit(place) for p in problems}) > 1]
    labels = {place: methodcaller("digit", place) for place in varying or places(problems)}

    fits = [("prompt", interp.fit_probes(acts["last"], labels, **settings.probing))]
    for place, label in labels.items():
        fits.append(("slot", interp.fit_probes(acts[f"answer.{place}"], {place: label}, **settings.probing)))

    table = by_place_and_position([fit.table.assign(at=at) for at, fit in fits])
    best = by_place_and_position([fit.tables["best"].assign(at=at) for at, fit in fits])
    meta = {**fits[0][1].meta, "at": list(acts)}
    result = interp.Result("digits", table, meta, {"best": best}, charts(), findings(best), READING)
    return with_caveat(model, settings, result)


def by_place_and_position(tables: list[pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(tables).rename(columns={"label": "place"}).drop(columns="test")
    table.insert(2, "at", table.pop("at"))
    return table


def findings(best: pd.DataFrame) -> list[str]:
    return [
        f"At {where} the sum's digits are read with an accuracy of {accuracies(best[best['at'] == at], 'place')}."
        for at, where in (("prompt", "the last prompt token"), ("slot", "their own slots"))
    ]


def charts() -> list[interp.charts.Chart]:
    return [probe_chart("Reading the digits of the sum", ["at", "place"])]


@run.claim(
    "Every digit of the sum can be read before the answer starts.",
    rule="Accuracy at the last prompt token reaches 0.9 at every place, and beats all three controls.",
    needs_addition=True,
)
def digits_are_readable_at_the_prompt(result: interp.Result) -> Verdict:
    best = result.tables["best"]
    return every_probe_reaches(0.9, best[best["at"] == "prompt"], by="place")
