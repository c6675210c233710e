"""Orderliness of a token whose successor is ordered (Liu et al., Figure 5)."""

import pandas as pd

import interp
from interp.studies.common.number_lists import LABELS, bos_choices, curve, states, with_bos, with_chance

PROMPTS = {"[%d]": "bare", "%d + 1 [=]": "predicts", "%d + 1 is equal [to]": "predicts", "%d + [1]": "control"}


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    curves, rises, findings = [], [], []
    for bos in bos_choices(model, settings):
        told = []
        for pattern, role in PROMPTS.items():
            curves.append(rows := curve(states(model, settings, pattern, bos), bos=bos, prompt=pattern, role=role))
            start = interp.find_late_rise(rows.orderliness)
            rises.append(
                {"bos": bos, "prompt": pattern, "role": role, "rise": None if start is None else rows.layer[start]}
            )
            told += [] if start is None else [f"at layer {rows.layer[start]} for '{pattern}'"]
        found = f"A late rise in orderliness begins {', '.join(told)}" if told else "No prompt has a late rise"
        findings.append(f"{found} ({with_bos(bos)}).")
    chart = interp.charts.Curves(
        y="orderliness",
        hue=["prompt"],
        panels=["bos"],
        references=["chance"],
        title="Orderliness of the token in brackets",
        labels=LABELS,
        limits=None,
    )
    reading = (
        "After '=' and 'to' the next token is the next number; after the control's '1' it is not. "
        "A late rise in the first two alone would show the last layers arranging states by what they predict."
    )
    tables = {"rises": pd.DataFrame(rises).astype({"rise": "Int64"})}
    return interp.Result("next-token", with_chance(pd.concat(curves), settings), {}, tables, [chart], findings, reading)
