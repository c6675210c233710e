"""Where the true answer first becomes the top token (Yan, Figure 7).

The tables and the charts are those of `logit_lens` and `top_tokens`, in `measures/lens.py`.
"""

from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, UNSURE, Verdict, above, all_of, clears, weakest
from interp.studies.common.addition import own_problems, peak, pool, with_caveat
from interp.studies.common.phrases import percent

READING = (
    "Each layer's state is put through the model's output layer, as if the model stopped there. "
    "Later tokens of the answer are predicted from the true ones before them. "
    "An earlier layer may hold the answer in directions that the output layer does not read."
)
CAPTIONS = {
    "main": "Look for the layer at which the curves leave the broken line: the answer is in the output's own terms "
    "from there. Earlier layers may hold it in another form.",
    "first": "Look for how closely the problems agree on the layer, and the share that never gets there.",
    "rank": "Look for whether the true token nears rank 1, the top, steadily or all at once.",
    "example": "Look for the layer at which the left column becomes a number, in this one problem.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Look for the true answer in every layer's logits, and keep the top tokens of one problem as an example."""
    problems = own_problems(settings) or pool(settings)[: settings.size(200, 1000)]
    options: dict[str, Any] = {"layers": settings.layers, "norm": not settings.raw_lens, **settings.format}
    lens = interp.logit_lens(model, problems, **options)
    example = interp.top_tokens(model, problems[0], **options)

    tables = {**lens.tables, "example": example.table}
    charts = [*lens.charts, replace(example.charts[0], name="example", table="example")]
    result = interp.Result(
        "lens", lens.table, lens.meta, tables, charts, findings(lens.table, tables["first"]), READING
    )
    return with_caveat(model, settings, result)


def first_token_is_constant(table: pd.DataFrame) -> bool:
    """True if all answers start alike, as with a sign or padding. The control then scores as well as the answer."""
    return table.control.max() == 1


def at_every_layer(table: pd.DataFrame) -> pd.DataFrame:
    """Intervals that hold at all these layers at once, so that the first or the best may be picked."""
    trials = table.n_effective.round().astype(int)
    rows = [
        interp.intervals.rate("top1", [top1], n=n, among=len(table)) for top1, n in zip(table.top1, trials, strict=True)
    ]
    return pd.DataFrame(rows, columns=["low", "high"], index=table.index)


def findings(table: pd.DataFrame, first: pd.DataFrame) -> list[str]:
    last, above_chance = table.iloc[-1], table[at_every_layer(table).low > table.control]
    if first_token_is_constant(table):
        return ["Every answer starts with the same token, so the lens on it shows nothing. See the later tokens."]
    if above_chance.empty:
        return [
            "In the lens the answer's first token is not clearly above chance at any layer that was run. "
            f"It is top-1 for {percent(last.top1)} of problems at layer {table.layer.iloc[-1]}."
        ]
    never = first.set_index("first_layer").first_top1["never"]
    return [
        f"In the lens the answer's first token rises above chance at layer {above_chance.layer.min()}, and is top-1 "
        f"for {percent(last.top1)} of problems at layer {last.layer}, where another problem's would be for "
        f"{percent(last.control)}. It most often gets there first at layer {peak(table, 'first_top1').layer}, and "
        f"never does for {percent(never)}."
    ]


@run.claim(
    "In the lens, the answer's first token surfaces only in the last layers.",
    rule="It is top-1 for most problems at the last layer, more often than another problem's, and for "
    "most at no layer before the paper's depth of 23/32.",
    whole_curve=True,
    needs_addition=True,
)
def answer_surfaces_late(result: interp.Result) -> Verdict:
    table, last = result.table, result.table.iloc[-1]
    if first_token_is_constant(table):
        return Verdict(UNSURE, "every answer starts with the same token")
    surfaces = weakest([above(last.low, last.high, 0.5), clears(last.low, last.control)])
    early = table[table.layer < result.meta["n_layers"] * 23 / 32]
    bounds = at_every_layer(early)
    not_early = above(1 - bounds.high.max(), 1 - bounds.low.max(), 0.5)
    return all_of(
        [
            Verdict(surfaces, f"{last.top1:.2f} at the end (another problem's {last.control:.2f})"),
            Verdict(not_early, f"earlier at most {early.top1.max():.2f}"),
        ]
    )


@run.headline
def last_layer(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    labels = {"top1": "share in which it is the top token", "control": "another problem's answer"}
    title = f"The answer's first token in the lens, at layer {result.table.layer.iloc[-1]}"
    return result.table.tail(1), interp.charts.Curves(y="top1", references=["control"], title=title, labels=labels)
