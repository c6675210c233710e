"""Reading each digit of the sum, at the last prompt token (Yan, Figure 5) and where it is predicted."""

from collections.abc import Mapping
from operator import methodcaller

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, Verdict
from interp.studies.common.addition import (
    accuracies,
    answer_positions,
    capture_answer_positions,
    every_probe_reaches,
    places,
    pool,
    probe_chart,
    with_caveat,
)

READING = (
    "The row `prompt` reads every digit before the answer starts, as the paper does. If the answer has several tokens, "
    "the row `slot` reads each digit at the position that predicts it, which is the only place where it is needed."
)
ONE_POSITION = "That token predicts the whole answer, so no digit has a later position of its own."
CAPTIONS = {
    "main": "Look for the layer at which each digit leaves its controls. If one can be read only at its own position, "
    "in a second row, the model works it out as it writes.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Probe for each digit of the sum twice: before the answer starts, and at the position that predicts it."""
    problems = pool(settings)
    acts = capture_answer_positions(model, settings, problems)
    varying = [place for place in reversed(places(problems)) if len({p.digit(place) for p in problems}) > 1]
    labels = {place: methodcaller("digit", place) for place in varying or places(problems)}

    fits = [("prompt", interp.fit_probes(acts["last"], labels, **settings.probing))]
    positions = answer_positions(model, settings, problems)
    is_one_position = set(positions.values()) == {"last"}
    if is_one_position:  # the same states would be probed again
        fits.append(("slot", fits[0][1]))
    else:
        for place, label in labels.items():
            fits.append(("slot", interp.fit_probes(acts[f"answer.{place}"], {place: label}, **settings.probing)))

    table = by_place_and_position([fit.table.assign(at=at) for at, fit in fits])
    best = by_place_and_position([fit.tables["best"].assign(at=at) for at, fit in fits])
    meta = {**fits[0][1].meta, "at": list(acts), "positions": positions}
    shown = {"prompt": "the last prompt token"} | (
        {} if is_one_position else {"slot": "the positions that predict them"}
    )
    sentences = findings(best, shown) + [ONE_POSITION] * (is_one_position and len(positions) > 1)
    result = interp.Result("digits", table, meta, {"best": best}, charts(shown), sentences, READING)
    return with_caveat(model, settings, result)


def by_place_and_position(tables: list[pd.DataFrame]) -> pd.DataFrame:
    table = pd.concat(tables).rename(columns={"label": "place"}).drop(columns="test")
    table.insert(2, "at", table.pop("at"))
    return table


def findings(best: pd.DataFrame, shown: Mapping[str, str]) -> list[str]:
    return [
        f"At {where} the answer's digits are read with an accuracy of {accuracies(best[best['at'] == at], 'place')}."
        for at, where in shown.items()
    ]


def charts(shown: Mapping[str, str]) -> list[interp.charts.Chart]:
    return [probe_chart("Reading the digits of the answer", ["at", "place"], where={"at": list(shown)})]


@run.claim(
    "Every digit of the answer can be read before the answer starts.",
    rule="Accuracy at the last prompt token reaches 0.9 at every place, and beats all three controls.",
    needs_addition=True,
)
def digits_are_readable_at_the_prompt(result: interp.Result) -> Verdict:
    best = result.tables["best"]
    return every_probe_reaches(0.9, best[best["at"] == "prompt"], by="place")
