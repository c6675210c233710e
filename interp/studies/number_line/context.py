"""Orderliness after a context (Liu et al., Figure 4), against none and against blank lines in its place."""

import math
import os
from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import FAILS, HOLDS, NUMBER_LINE, UNSURE, Verdict
from interp.studies.number_line.number_lists import (
    LABELS,
    NULLS,
    bos_choices,
    bos_in_words,
    capture_items,
    has_name,
    item_prompts,
    least_change,
    null_levels,
    orderliness_curve,
    rows_as_published,
    rows_to_judge,
    token_ceiling,
    with_nulls,
)

NONE, MEAN = "no context", "mean of the contexts"
READING = (
    "Each context is the same text before every item. The paper finds that contexts lower orderliness in the middle "
    "layers. But a context also moves the item from the start, and can change its tokens. Blank lines in the "
    "context's place do both as well, so only the gap to those is due to what the context says."
)
CAPTIONS = {
    "main": "Look for the contexts' curve below that of blank lines. Only that gap is due to what a context says.",
    "each": "Look for whether the contexts agree, or one of them makes the average.",
}


@interp.study(topic=NUMBER_LINE, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Score the items alone, after each context, and after as many blank lines. Average the contexts at each layer."""
    curves, summaries = [], []
    for bos in bos_choices(model, settings):
        bare = orderliness_curve(
            capture_items(model, settings, item_prompts(settings, "[%d]"), bos), bos=bos, context=NONE
        )
        framed = []
        for name, pattern in settings.context_patterns.items():
            scores = orderliness_curve(
                capture_items(model, settings, item_prompts(settings, pattern), bos), bos=bos, context=name
            )
            framed.append(scores.assign(blank=after_blank_lines(model, settings, pattern, bos)))
        curves += [bare, *framed]
        summaries += [bare, mean_of(framed)]
    null = null_levels(model, settings)
    table, tables = (
        with_nulls(pd.concat(curves), null),
        {"summary": with_nulls(pd.concat(summaries), null), "null": null},
    )
    return interp.Result("context", table, {}, tables, charts(), findings(tables["summary"], null), READING)


def after_blank_lines(model: interp.Model, settings: interp.Settings, pattern: str, bos: bool) -> Any:
    """Orderliness with a newline for each token of the context, so that each item keeps its tokens and positions."""
    try:
        newline = int(interp.tokens(model, "\n", bos=False).id.iloc[-1])
    except interp.InputError:  # a small vocabulary may have none
        return math.nan
    before_the_item = os.path.commonprefix([interp.Prompt.marked(pattern, item).text for item in "12"])  # noqa: RUF071
    spans = {"context": (0, len(before_the_item.rstrip()))} if before_the_item.strip() else {}
    format: Any = settings.format | {"bos": bos}
    prompts = []
    for prompt in item_prompts(settings, pattern):
        tokens = interp.tokens(model, replace(prompt, spans={**prompt.spans, **spans}), **format)
        is_target = has_name(tokens, "target")
        ids = tokens.id.mask(has_name(tokens, "context") & ~is_target, newline)
        prompts.append(
            interp.Prompt.from_tokens(ids.tolist(), positions={"target": tokens.position[is_target].tolist()})
        )
    return interp.orderliness(interp.capture(model, prompts, layers=settings.layers, cache=settings.cache))


def mean_of(curves: list[pd.DataFrame]) -> pd.DataFrame:
    scores = pd.concat([one.orderliness for one in curves], axis=1)
    means = pd.DataFrame(interp.intervals.mean("orderliness", by_context) for by_context in scores.to_numpy())
    blank = pd.concat([one.blank for one in curves], axis=1).mean(axis=1)
    # `blank` goes after the new `low` and `high`, so that a table for a paper takes them as the orderliness's.
    return curves[0].drop(columns="blank").assign(context=MEAN, **means, blank=blank, deviation=scores.std(axis=1))


def findings(summary: pd.DataFrame, null: pd.DataFrame) -> list[str]:
    sentences = []
    for bos, rows in summary.groupby("bos", sort=False):
        means = rows.groupby("context").orderliness.mean()
        sentence = f"Averaged over the layers, {bos_in_words(bos)}, orderliness is {means[MEAN]:.2f} after a context"
        if rows.blank.notna().any():
            sentence += f", {rows.blank.mean():.2f} at the same positions after blank lines,"
        start = "" if bos else ", where the item is at the first position"
        sentences.append(f"{sentence} and {means[NONE]:.2f} with nothing before it{start}.")
    return [*sentences, f"The items' tokens alone can give {null.token_null.item():.2f}."]


def charts() -> list[interp.charts.Chart]:
    shared: dict[str, Any] = {
        "y": "orderliness",
        "hue": ["context"],
        "panels": ["bos"],
        "title": "Orderliness in context (last token, Euclidean)",
        "labels": LABELS | {"blank": "blank lines in the contexts' place"},
        "limits": None,
    }
    return [
        interp.charts.Curves(table="summary", references=[*NULLS, "blank"], **shared),
        interp.charts.Curves(name="each", references=NULLS, **shared),
    ]


@run.claim(
    "Context lowers orderliness in the middle layers.",
    rule="Over the paper's depths, 5/32 to 20/32, with BOS, every context is below both none and blank lines at the "
    "same positions, by 0.08 on average. It fails if they are no lower on average. There must be an order beyond the "
    "tokens' to lower.",
    whole_curve=True,
)
def context_lowers_orderliness(result: interp.Result) -> Verdict:
    depth, null = result.meta["n_layers"], result.tables["null"]
    middle = result.table[result.table.layer.between(depth * 5 / 32, depth * 20 / 32)]
    if middle.empty or middle.blank.isna().all():
        return Verdict(UNSURE, "there is no middle layer, or the vocabulary has no newline")

    def means(rows: pd.DataFrame) -> tuple[float, pd.DataFrame]:
        by_context = rows.groupby("context", sort=False)[["orderliness", "blank"]].mean()
        return by_context.orderliness.iloc[0], by_context.iloc[1:]

    bare, framed = means(rows_to_judge(middle))
    without = framed.blank.clip(upper=bare)
    drops = without - framed.orderliness
    papers_bare, papers_framed = means(rows_as_published(middle))
    numbers = (
        f"{framed.orderliness.mean():.2f}, against {framed.blank.mean():.2f} after blank lines and {bare:.2f} with "
        f"none; {(drops > 0).sum()} of {len(drops)} lower than both; tokens {null.token_null.item():.2f}; as the paper "
        f"compares them, {papers_framed.orderliness.mean():.2f} against {papers_bare:.2f}"
    )
    if without.mean() <= token_ceiling(null, 2):
        return Verdict(UNSURE, f"without the context's words, there is no order beyond the tokens' to lower: {numbers}")
    if drops.mean() <= 0:
        return Verdict(FAILS, numbers)
    return Verdict(HOLDS if drops.min() > 0 and drops.mean() >= least_change(null) else UNSURE, numbers)
