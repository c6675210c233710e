"""Orderliness of a token whose successor is ordered (Liu et al., Figure 5)."""

import pandas as pd

import interp
from interp.studies.common.claims import NUMBER_LINE, Verdict, claim, whether
from interp.studies.common.number_lists import LABELS, bos_choices, curve, states, with_bos, with_chance, with_own_bos

PROMPTS = {"[%d]": "bare", "%d + 1 [=]": "predicts", "%d + 1 is equal [to]": "predicts", "%d + [1]": "control"}
READING = (
    "After '=' and 'to' the next token is the next number; after the control's '1' it is not. "
    "A late rise in the first two alone would show the last layers arranging states by what they predict."
)


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Score the bracketed token of each prompt at every layer, and look for a rise in the later half."""
    curves, rows = [], []
    for bos in bos_choices(model, settings):
        for pattern, role in PROMPTS.items():
            key = {"bos": bos, "prompt": pattern, "role": role}
            scores = curve(states(model, settings, pattern, bos), **key)
            start = interp.find_late_rise(scores.orderliness)
            curves.append(scores)
            rows.append(key | {"rise": None if start is None else scores.layer[start]})
    table, rises = with_chance(pd.concat(curves), settings), pd.DataFrame(rows).astype({"rise": "Int64"})
    return interp.Result("next-token", table, {}, {"rises": rises}, charts(), findings(rises), READING)


def findings(rises: pd.DataFrame) -> list[str]:
    sentences = []
    for bos, rows in rises.groupby("bos", sort=False):
        starts = [f"at layer {row.rise} for '{row.prompt}'" for row in rows.dropna(subset="rise").itertuples()]
        if starts:
            sentences.append(f"A late rise in orderliness begins {', '.join(starts)} ({with_bos(bos)}).")
        else:
            sentences.append(f"No prompt has a late rise ({with_bos(bos)}).")
    return sentences


def charts() -> list[interp.charts.Chart]:
    return [
        interp.charts.Curves(
            y="orderliness",
            hue=["prompt"],
            panels=["bos"],
            references=["chance"],
            title="Orderliness of the token in brackets",
            labels=LABELS,
            limits=None,
        )
    ]


@claim(
    NUMBER_LINE,
    "Late layers order states by the next token.",
    rule="Both prompts that predict a number have a late rise, and the control has none.",
    of_shape=True,
)
def late_layers_order_by_next_token(result: interp.Result) -> Verdict:
    rows = with_own_bos(result.tables["rises"]).query("role != 'bare'")
    starts = [f"{row.prompt}: {'none' if pd.isna(row.rise) else f'layer {row.rise}'}" for row in rows.itertuples()]
    rises, should_rise = rows.rise.notna(), rows.role == "predicts"
    return Verdict(whether((rises == should_rise).all()), "; ".join(starts))
