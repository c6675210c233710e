"""A picture of the most orderly layer (Liu et al., Figures 3 and 6), and of the metric itself (Figure 1)."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import interp
from interp.studies.common.number_lists import bos_choices, states, with_bos


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    rows, points, findings = [], [], []
    for bos in bos_choices(model, settings):
        for pooling in ("last", "mean"):
            # t-SNE blows rounding up into another picture, so neither the batch size nor the cache may bear on it.
            with interp.configure(memory=2**28):
                acts = states(model, replace(settings, cache=None), "[%d]", bos, pooling)
            layer = acts.layers[interp.find_decline(interp.orderliness(acts)).peak]
            found = interp.project(acts.layer(layer), method=settings.projection, seed=settings.seed)
            key = {"bos": bos, "pooling": pooling, "layer": layer, "method": found.method}
            rows.append(
                key
                | {"perplexity": found.perplexity or np.nan, "orderliness": found.before, "projected": found.after}
                | {"change": found.after - found.before, "faithful": found.faithful}
            )
            method = f"t-SNE at perplexity {found.perplexity}" if found.perplexity else found.method
            flaw = "" if found.faithful else " (not within 0.02, and the closest found)"
            panel = f"Layer {layer}, {pooling} pooling, {with_bos(bos)}"
            scores = f"orderliness {found.before:.2f} becomes {found.after:.2f}{flaw}"
            findings.append(f"{panel}: under {method}, {scores}.")
            points.append(_trail(found.points, settings.item_texts).assign(**key, panel=f"{panel}\n{method}\n{scores}"))

    axes = {"x": "first dimension", "y": "second dimension"}
    trail: dict[str, Any] = {"x": "x", "y": "y", "hue": "group", "text": "label", "panels": ["panel"], "labels": axes}
    charts = [
        interp.charts.Trail(table="points", title="The number line at its most orderly layer", **trail),
        interp.charts.Trail(
            name="metric", table="examples", of_model=False, title="Orderliness, illustrated on made-up points", **trail
        ),
        interp.charts.Curves(
            name="chance",
            table="chance",
            of_model=False,
            x="n",
            y="chance",
            title="Orderliness of random points: exact mean, \N{PLUS-MINUS SIGN} 1 simulated deviation",
            labels={"n": "number of items", "chance": "orderliness"},
        ),
    ]
    tables = {"points": pd.concat(points), "examples": _examples(settings.seed), "chance": _chance(settings.seed)}
    reading = (
        "The dashed line joins consecutive items. Short steps make a number line; clusters of one colour show that "
        "the last digit counts for more than the size. Trust a picture only if it keeps the orderliness."
    )
    return interp.Result("number-line", pd.DataFrame(rows), {}, tables, charts, findings, reading)


def _trail(points: np.ndarray, items: tuple[str, ...]) -> pd.DataFrame:
    """Numbers are grouped by their last digit, and multiples of ten are labelled. A short list is labelled whole."""
    numeric = all(item[-1].isdigit() for item in items)
    round_ones = [i for i, item in enumerate(items) if numeric and item.endswith("0")]
    if len(items) <= 30 or not 2 <= len(round_ones) <= 30:
        round_ones = list(range(0, len(items), -(-len(items) // 30)))
    labels = [item if i in round_ones else "" for i, item in enumerate(items)]
    groups = [f"ends in {item[-1]}" if numeric else "" for item in items]
    return pd.DataFrame({"item": items, "x": points[:, 0], "y": points[:, 1], "group": groups, "label": labels})


def _examples(seed: int) -> pd.DataFrame:
    """21 points on an arc, shaken a little and then a lot."""
    rng, angle = np.random.default_rng(seed), np.linspace(0, 1.5 * np.pi, 21)
    examples = []
    for noise in (0.09, 0.9):
        points = np.stack([np.cos(angle), np.sin(angle)], axis=1) + noise * rng.standard_normal((21, 2))
        panel = f"orderliness {interp.orderliness(points):.2f}"
        examples.append(_trail(points, interp.sequence("0..20")).assign(panel=panel, group=""))
    return pd.concat(examples)


def _chance(seed: int) -> pd.DataFrame:
    sizes = [*range(2, 10), *range(10, 51, 4)]
    levels = [interp.orderliness_chance(n, seed=seed) for n in sizes]
    rows = [(n, c.mean, c.mean - c.std, c.mean + c.std) for n, c in zip(sizes, levels, strict=True)]
    return pd.DataFrame(rows, columns=["n", "chance", "low", "high"])
