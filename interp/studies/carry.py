"""Reading each carry at the last prompt token (Yan, Figure 4)."""

from functools import partial
from operator import methodcaller

import interp
from interp.studies.common.addition import at_prompt, own_sums, peak, peaks, probe_chart, with_caveat


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    problems = own_sums(settings) or interp.carry_problems(settings.size(1000, 1000), seed=settings.seed)
    columns = interp.PLACES[: max(p.width for p in problems)]
    varying = [place for place in columns if 1 < sum(p.carry(place) for p in problems) < len(problems) - 1]
    probes = interp.fit_probes(
        at_prompt(model, settings, problems),
        {place: methodcaller("carry", place) for place in varying or columns},
        subsets={place: partial(_is_hard, place) for place in columns[1:]},
        **settings.probing,
    )
    scores = probes.table.rename(columns={"label": "place"})
    table, hard = (
        scores[test].drop(columns="test") for test in (scores.test == "held-out", scores.test == scores.place)
    )

    early = table[table.layer == table.layer[table.layer > 0].min()]
    findings = [
        f"Carries are read with an accuracy of up to {peaks(table, 'place')}."
        + f" At layer {early.layer.min()} it is already {early.accuracy.min():.2f} or more."
        * bool(early.accuracy.min() > 0.75)
        + f" The operands' digits alone give {table.operands.min():.2f} to {table.operands.max():.2f}."
    ]
    charts = [probe_chart("Reading the carry at the last prompt token", ["place"])]
    if len(hard):
        title = "The hard cases, where the column sums to 9 and the carry depends on the column before"
        charts.append(probe_chart(title, ["place"], name="hard", table="hard"))
        findings.append(
            f"Where a column sums to 9, carries reach {peaks(hard, 'place')}, on {peak(hard).n} or so cases a split."
        )
    reading = (
        "A carry is nearly linear in the operands' digits, so a probe can work it out even if the model has not. "
        "Only accuracy above the probe on operand digits suggests that the model computed it."
    )
    result = interp.Result("carry", table, probes.meta, {"hard": hard}, charts, findings, reading)
    return with_caveat(model, settings, result)


def _is_hard(place: str, problem: interp.Problem) -> bool:
    return problem.column(place) == 9
