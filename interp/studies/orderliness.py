"""Orderliness at every layer (Liu et al., Figures 2 and 7 to 9)."""

import pandas as pd

import interp
from interp.studies.common.number_lists import LABELS, bos_choices, curve, states, with_bos, with_chance


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    curves = [
        curve(acts, bos=bos, pooling=pooling, metric=metric)
        for bos in bos_choices(model, settings)
        for pooling in ("last", "mean")
        for acts in [states(model, settings, "[%d]", bos, pooling)]
        for metric in ("euclidean", "cosine")
    ]
    table = with_chance(pd.concat(curves), settings)
    shapes = pd.DataFrame(map(_shape, curves)).astype({"valley": "Int64", "rebound": "Int64"})

    euclidean = shapes[shapes.metric == "euclidean"]
    own, best = euclidean.iloc[0], euclidean.loc[euclidean.orderliness.idxmax()]
    better = "With mean pooling" if best.pooling == "mean" else "At the last token"
    findings = [
        f"Orderliness peaks at {own.orderliness:.2f} in layer {own.peak} (last token, {with_bos(own.bos)}; chance is "
        f"{table.chance.iloc[0]:.2f})."
        + f" {better}, {with_bos(best.bos)}, it reaches {best.orderliness:.2f} in layer {best.peak}."
        * bool(best.orderliness > own.orderliness),
        f"It then declines in two phases, with a valley at layer {own.valley} and a rebound at layer {own.rebound}."
        if pd.notna(own.valley)
        else "Orderliness has no second phase of decline.",
    ]
    chart = interp.charts.Curves(
        y="orderliness",
        hue=["bos"],
        panels=["pooling", "metric"],
        references=["chance"],
        title=f"Orderliness of {settings.item_texts[0]} to {settings.item_texts[-1]}, by pooling and distance",
        labels=LABELS,
    )
    reading = (
        "A score of 1 means that each item's neighbour in the order is also its nearest on that side. "
        "A number of several tokens is taken at its last token, or as the mean of them all."
    )
    return interp.Result("orderliness", table, {}, {"shapes": shapes}, [chart], findings, reading)


def _shape(rows: pd.DataFrame) -> dict[str, object]:
    found = interp.find_decline(rows.orderliness)
    marks = {name: None if i is None else rows.layer[i] for name, i in vars(found).items()}
    return {**rows.iloc[found.peak].drop("layer"), **marks}
