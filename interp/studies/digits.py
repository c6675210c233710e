"""Reading each digit of the sum, at the last prompt token (Yan, Figure 5) and at its own slot."""

from operator import methodcaller

import pandas as pd

import interp
from interp.studies.common.addition import at_slots, peaks, places, pool, probe_chart, with_caveat
from interp.studies.common.claims import FOUR_MOVEMENTS, Verdict, claim, every_peak_reaches

READING = (
    "The top row reads every digit before the answer starts, as the paper does. The bottom row reads each at "
    "the position that predicts it, which is the only place where a digit-by-digit model needs it."
)


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Probe for each digit of the sum twice: before the answer starts, and at the slot that predicts it."""
    problems = pool(settings)
    acts = at_slots(model, settings, problems)
    varying = [place for place in reversed(places(problems)) if len({p.digit(place) for p in problems}) > 1]
    labels = {place: methodcaller("digit", place) for place in varying or places(problems)}

    at_prompt = interp.fit_probes(acts["last"], labels, **settings.probing)
    tables = [at_prompt.table.assign(at="prompt")]
    for place, label in labels.items():
        at_slot = interp.fit_probes(acts[f"answer.{place}"], {place: label}, **settings.probing)
        tables.append(at_slot.table.assign(at="slot"))

    table = pd.concat(tables).rename(columns={"label": "place"}).drop(columns="test")
    table.insert(2, "at", table.pop("at"))
    meta = {**at_prompt.meta, "at": list(acts)}
    return with_caveat(model, settings, interp.Result("digits", table, meta, {}, charts(), findings(table), READING))


def findings(table: pd.DataFrame) -> list[str]:
    return [
        f"At {where} the sum's digits are read with an accuracy of up to {peaks(table[table['at'] == at], 'place')}."
        for at, where in (("prompt", "the last prompt token"), ("slot", "their own slots"))
    ]


def charts() -> list[interp.charts.Chart]:
    return [probe_chart("Reading the digits of the sum", ["at", "place"])]


@claim(
    FOUR_MOVEMENTS,
    "Every digit of the sum can be read before the answer starts.",
    rule="Accuracy at the last prompt token reaches 0.9 at every place.",
)
def digits_are_readable_at_the_prompt(result: interp.Result) -> Verdict:
    return every_peak_reaches(0.9, result.table[result.table["at"] == "prompt"], by="place")
