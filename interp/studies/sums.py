"""Reading the exact sum among ten neighbours (Yan, Figure 3)."""

import pandas as pd

import interp
from interp.studies.common.addition import at_prompt, peaks, probe_chart, solved, with_caveat

_FEWEST = 50


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    tables, counts, findings = [], {}, []
    for start in range(500, 1000, 100):
        name = f"{start} to {start + 9}"
        problems = interp.sum_problems(
            range(start, start + 10), max(5, settings.size(400, 4000) // 10), seed=settings.seed
        )
        problems = solved(model, settings, problems) if settings.solved_only else problems
        counts[name] = len(problems)
        if len(problems) < _FEWEST:
            findings.append(f"Sums from {name} are left out: the model solves only {len(problems)}.")
            continue
        probes = interp.fit_probes(at_prompt(model, settings, problems), {name: lambda p: p.answer}, **settings.probing)
        tables.append(probes.table.drop(columns="test").rename(columns={"label": "sums"}))

    table = (
        pd.concat(tables) if tables else pd.DataFrame(columns=["sums", "layer", "accuracy", "low", "high", "control"])
    )
    charts = [probe_chart("Reading the exact sum at the last prompt token", ["sums"])] if tables else []
    findings = [f"The exact sum is read with an accuracy of up to {peaks(table, 'sums')}."] * bool(tables) + findings
    reading = (
        "Each probe picks one of ten sums that differ only in their last digit, so chance is 0.1. "
        "A model that writes one digit at a time need not know that digit yet at this position."
    )
    meta = {"counts": counts, "seeds": list(settings.probing["seeds"])}
    return with_caveat(model, settings, interp.Result("sums", table, meta, {}, charts, findings, reading))
