"""A picture of the most orderly layer (Liu et al., Figures 3 and 6), and of the metric itself (Figure 1)."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import interp
from interp.studies.claims import NUMBER_LINE, UNSURE, Verdict, whether
from interp.studies.number_line.number_lists import (
    bos_choices,
    bos_in_words,
    capture_items,
    item_prompts,
    null_levels,
    rows_to_judge,
    token_ceiling,
)

MOST_LABELS = 30
READING = (
    "The dashed line joins consecutive items. Short steps make a number line; clusters of one colour show that "
    "the last digit counts for more than the size. Trust a picture only if it keeps the orderliness."
)
CAPTIONS = {
    "main": "Look for short steps along the dashed path, which make a number line. Clusters of one colour show that "
    "the last digit counts for more than the size.",
    "metric": "Look for how the score falls as the made-up points leave their order. No model is involved.",
    "chance": "Look for the level at the length of your list. A short list scores well by luck.",
}


@interp.study(topic=NUMBER_LINE, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Project the items at their most orderly layer onto a plane, and score the picture as well."""
    rows, points = [], []
    for bos in bos_choices(model, settings):
        for pooling in ("last", "mean"):
            # t-SNE blows rounding up into another picture, so neither the batch size nor the cache may bear on it.
            with interp.configure(memory=2**28):
                acts = capture_items(model, replace(settings, cache=None), item_prompts(settings, "[%d]"), bos, pooling)
            layer = acts.layers[interp.find_decline(interp.orderliness(acts)).peak]
            picture = interp.project(acts.layer(layer), method=settings.projection, seed=settings.seed)
            key = {"bos": bos, "pooling": pooling, "layer": layer, "method": picture.method}
            row = key | {
                "perplexity": picture.perplexity or np.nan,
                "orderliness": picture.before,
                "projected": picture.after,
                "change": picture.after - picture.before,
                "faithful": picture.faithful,
            }
            rows.append(row)
            points.append(trail(picture.points, settings.item_texts).assign(**key, panel="\n".join(caption(row))))
    table, null = pd.DataFrame(rows), null_levels(model, settings)
    tables = {"points": pd.concat(points), "examples": examples(settings.seed), "chance": chance(settings.seed).copy()}
    return interp.Result("number-line", table, {}, tables | {"null": null}, charts(), findings(table, null), READING)


def trail(points: np.ndarray, items: tuple[str, ...]) -> pd.DataFrame:
    """The points to draw, grouped by last digit. Multiples of ten are labelled or, in a short list, every item."""
    numeric = all(item[-1].isdigit() for item in items)
    labelled = [item for item in items if numeric and item.endswith("0")]
    if len(items) <= MOST_LABELS or not 2 <= len(labelled) <= MOST_LABELS:
        labelled = list(items[:: math.ceil(len(items) / MOST_LABELS)])
    labels = [item if item in labelled else "" for item in items]
    groups = [f"ends in {item[-1]}" if numeric else "" for item in items]
    return pd.DataFrame({"item": items, "x": points[:, 0], "y": points[:, 1], "group": groups, "label": labels})


def examples(seed: int) -> pd.DataFrame:
    """21 points on an arc, shaken a little and then a lot."""
    rng, angle = np.random.default_rng(seed), np.linspace(0, 1.5 * np.pi, 21)
    trails = []
    for noise in (0.09, 0.9):
        points = np.stack([np.cos(angle), np.sin(angle)], axis=1) + noise * rng.standard_normal((21, 2))
        panel = f"orderliness {interp.orderliness(points):.2f}"
        trails.append(trail(points, interp.sequence("0..20")).assign(panel=panel, group=""))
    return pd.concat(trails)


@functools.lru_cache(maxsize=4)
def chance(seed: int) -> pd.DataFrame:
    rows = []
    for n in [*range(2, 10), *range(10, 51, 4)]:
        level = interp.orderliness_chance(n, seed=seed)
        rows.append({"n": n, "chance": level.mean, "low": level.mean - level.std, "high": level.mean + level.std})
    return pd.DataFrame(rows)


def caption(row: dict[str, Any]) -> tuple[str, str, str]:
    """What is drawn, by which method, and what that does to its orderliness."""
    states_drawn = f"Layer {row['layer']}, {row['pooling']} pooling, {bos_in_words(row['bos'])}"
    method = f"t-SNE at perplexity {row['perplexity']:g}" if row["method"] == "tsne" else row["method"]
    scores = f"orderliness {row['orderliness']:.2f} becomes {row['projected']:.2f}"
    if not row["faithful"]:
        scores += " (not within 0.02, and the closest found)"
    return states_drawn, method, scores


def findings(table: pd.DataFrame, null: pd.DataFrame) -> list[str]:
    each = [f"{drawn}: under {method}, {scores}." for drawn, method, scores in map(caption, table.to_dict("records"))]
    return [*each, f"The items' tokens alone can give an orderliness of {null.token_null.item():.2f}."]


def charts() -> list[interp.charts.Chart]:
    axes = {"x": "first dimension", "y": "second dimension"}
    shared: dict[str, Any] = {"x": "x", "y": "y", "hue": "group", "text": "label", "panels": ["panel"], "labels": axes}
    return [
        interp.charts.Trail(table="points", title="The number line at its most orderly layer", **shared),
        interp.charts.Trail(
            name="metric",
            table="examples",
            of_model=False,
            title="Orderliness, illustrated on made-up points",
            **shared,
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


@run.claim(
    "A picture in the plane can keep the order.",
    rule="At the last token, with BOS, some picture changes orderliness by less than 0.02. There must be an order "
    "beyond the tokens' to keep.",
)
def order_survives_projection(result: interp.Result) -> Verdict:
    row, null = rows_to_judge(result.table).iloc[0], result.tables["null"]
    numbers = f"{row.orderliness:.2f} becomes {row.projected:.2f} under {row.method}"
    numbers += f"; tokens {null.token_null.item():.2f}"
    return Verdict(whether(row.faithful) if row.orderliness > token_ceiling(null, 5) else UNSURE, numbers)
