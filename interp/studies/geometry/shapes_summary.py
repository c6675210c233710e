"""The findings and charts of `geometry`, from its finished tables."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

import interp

RIVALS = ("polynomial", "other-periods")
READING = (
    "R² is the share of the states' variance that a shape predicts for items that it was not fitted on. PCA sees each "
    "state, so it is a ceiling for its rank and no rival. A broken line is the same fit to random vectors that know "
    "only the tokens. The circles are what probes read from held-out items: any clusters by residue would look alike, "
    "so they show what can be read, and the spectrum shows how much of the state that is."
)


def findings(tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[str]:
    best, sentences = tables["best"], [meta["values"]] if meta["values"] else []
    if meta["n_split"]:
        sentences.append(
            f"Of {meta['n']} items, {meta['n_split']} are split into several tokens. Each is read at its last, where "
            "all of it can be known from layer 1 on. A fit there may only tell tokens apart, so only what it explains "
            "beyond random vectors that know the tokens shows a shape."
        )
    simple = best[best.basis.str.fullmatch(r"line|log|circle-.*|digit-lines")]
    each = [f"{row.basis} {row.peak:z.2f} at {row.peak_layer} ({row.token_null:z.2f})" for row in simple.itertuples()]
    sentences.append(
        "These are each shape's held-out share of the variance, at the layer where it fits other items best, with that "
        f"of random vectors that know the tokens in brackets: {', '.join(each)}."
    )
    for name, rivals in (("helix", RIVALS), ("digit-circles", ("polynomial", "base-7", "base-9", "base-11"))):
        for row in best.query("basis == @name and rank > 1").itertuples():
            same_rank = best["rank"] == row.rank
            others = best[best.basis.isin([*rivals, "pca"]) & (same_rank | best.basis.str.startswith("base"))]
            listed = ", ".join(f"{other.basis} {other.r2:z.2f}" for other in others.itertuples())
            sentences.append(
                f"At the helix's best layer, mostly {row.layer}, {name} (rank {row.rank}) explains {row.r2:z.2f} "
                f"({row.low:z.2f} to {row.high:z.2f}), and {row.token_null:z.2f} of random vectors that know the "
                f"tokens. Its controls there: {listed}."
            )

    first = tables["spectrum"].query(f"layer == {meta['first_layer']} and period < 20").nlargest(4, "power")
    if len(first):
        strongest = ", ".join(f"{row.period:.3g} ({row.power:.3f})" for row in first.itertuples())
        sentences.append(f"At layer {first.layer.iloc[0]}, the strongest periods under 20 are {strongest}.")
    if meta["step"] is None:
        sentences.append("The items are not evenly spaced, so they have no spectrum.")
    elif meta["step"] > 1:
        sentences.append(f"The items are {meta['step']} apart, so a period under {2 * meta['step']} shows as another.")
    for numbers, probes in tables["residues"].groupby("numbers", sort=False):
        each = [f"{row.r2:z.2f} for period {row.period} (tokens {row.token_null:z.2f})" for row in probes.itertuples()]
        among = "all items" if numbers == "all" else "those that are no multiple of 5"
        sentences.append(f"Among {among}, probes read the circles with R² of {', '.join(each)}.")
    return sentences


def charts(table: pd.DataFrame, tables: Mapping[str, pd.DataFrame]) -> list[interp.charts.Chart]:
    ranks, layer = dict(zip(table.basis, table["rank"], strict=True)), tables["best"].layer[0]
    labels = {"r2": "held-out R²", "token_null": "random vectors that know the tokens"}
    fits: dict[str, Any] = {"y": "r2", "hue": ["basis"], "references": ["token_null"], "labels": labels, "limits": None}
    simple = [name for name in ranks if name in ("line", "log") or name.startswith("circle")]
    found: list[interp.charts.Chart] = []
    if "helix" in ranks:
        where: dict[str, Any] = {"basis": ["helix", *RIVALS, "pca"], "rank": [int(ranks["helix"])]}
        found.append(interp.charts.Curves(title="The helix, and controls of its rank", where=where, **fits))
    found.append(interp.charts.Curves(name="parts", title="Each shape alone", where={"basis": simple}, **fits))
    if "digit-circles" in ranks:
        where = {"basis": [name for name in ranks if name.startswith(("digit-circles", "base"))]}
        found.append(interp.charts.Curves(name="digits", title="Digits on circles, by base", where=where, **fits))

    layers = sorted(table.layer.unique().tolist())
    spectrum = interp.charts.Curves(
        name="spectrum",
        table="spectrum",
        title="The spectrum along the number",
        x="period",
        y="power",
        panels=["layer"],
        where={"layer": [layers[i * (len(layers) - 1) // 3] for i in range(4)]},
        limits=(1e-5, 1),
        log=True,
        log_x=True,
        labels={"power": "share of the variance"},
    )
    circles = interp.charts.Trail(
        name="circles",
        table="circles",
        title=f"Held-out items, as probes read them at layer {layer}",
        x="x",
        y="y",
        hue="group",
        text="label",
        panels=["panel"],
        labels={"x": "", "y": ""},
    )
    return [*found, circles] if tables["spectrum"].empty else [*found, spectrum, circles]
