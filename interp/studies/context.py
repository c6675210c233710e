"""Orderliness after a context, against none (Liu et al., Figure 4)."""

import pandas as pd

import interp
from interp.studies.common.number_lists import LABELS, bos_choices, curve, states, with_bos, with_chance


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    curves, summaries, findings = [], [], []
    for bos in bos_choices(model, settings):
        bare = curve(states(model, settings, "[%d]", bos), bos=bos, context="no context")
        framed = [
            curve(states(model, settings, pattern, bos), bos=bos, context=name)
            for name, pattern in settings.context_patterns.items()
        ]
        scores = pd.concat([one.orderliness for one in framed], axis=1)
        mean, deviation = scores.mean(axis=1), scores.std(axis=1)
        spread = {"orderliness": mean, "deviation": deviation, "low": mean - deviation, "high": mean + deviation}
        curves += [bare, *framed]
        summaries += [bare, bare.assign(context="mean of the contexts, \N{PLUS-MINUS SIGN} 1 deviation", **spread)]
        findings.append(
            f"Averaged over the layers, orderliness is {mean.mean():.2f} after a context and "
            f"{bare.orderliness.mean():.2f} with none ({with_bos(bos)})."
        )
    charts = [
        interp.charts.Curves(
            name=name,
            table=table,
            y="orderliness",
            hue=["context"],
            panels=["bos"],
            references=["chance"],
            title="Orderliness in context (last token, Euclidean)",
            labels=LABELS,
            limits=None,
        )
        for name, table in (("", "summary"), ("each", ""))
    ]
    reading = (
        "Each context is the same text before every item. "
        "The paper finds that contexts lower orderliness in the middle layers, and there only."
    )
    table, summary = with_chance(pd.concat(curves), settings), with_chance(pd.concat(summaries), settings)
    return interp.Result("context", table, {}, {"summary": summary}, charts, findings, reading)
