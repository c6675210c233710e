"""Where the true answer first becomes the top token (Yan, Figure 7)."""

from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import peak, pool, with_caveat
from interp.studies.common.claims import FOUR_MOVEMENTS, UNSURE, Verdict, above, all_of, claim

READING = (
    "Each layer's state is put through the model's output layer, as if the model stopped there. "
    "Later tokens of the answer are predicted from the true ones before them."
)


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Look for the true answer in every layer's logits, and keep the top tokens of one problem as an example."""
    problems = (settings.own_problems or pool(settings))[: settings.size(200, 1000)]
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
    """As a sign or padding is. Any other problem's answer is then as right as a problem's own."""
    return table.control.max() == 1


def findings(table: pd.DataFrame, first: pd.DataFrame) -> list[str]:
    last, above_chance = table.iloc[-1], table[table.low > table.control + 0.02]
    if first_token_is_constant(table):
        return ["Every answer starts with the same token, so the lens on it shows nothing. See the later tokens."]
    if above_chance.empty:
        return [f"In the lens the answer's first token is never clearly above chance: {last.top1:.0%} at the end."]
    never = first.set_index("first_layer").first_top1["never"]
    return [
        f"In the lens the answer's first token rises above chance at layer {above_chance.layer.min()}, and is top-1 "
        f"for {last.top1:.0%} of problems at layer {last.layer}. It most often gets there first at layer "
        f"{peak(table, 'first_top1').layer}, and never does for {never:.0%}."
    ]


@claim(
    FOUR_MOVEMENTS,
    "The answer surfaces only in the last layers.",
    rule="It is top-1 for most problems at some layer, and for most at none before the paper's depth of 23/32.",
    of_shape=True,
)
def answer_surfaces_late(result: interp.Result) -> Verdict:
    table = result.table
    if first_token_is_constant(table):
        return Verdict(UNSURE, "every answer starts with the same token")
    early = table[table.layer < result.meta["n_layers"] * 23 / 32]
    surfaces = Verdict(above(table.low.max(), table.high.max(), 0.5), f"best {table.top1.max():.2f}")
    not_early = Verdict(
        above(1 - early.high.max(), 1 - early.low.max(), 0.5), f"earlier at most {early.top1.max():.2f}"
    )
    return all_of([surfaces, not_early])
