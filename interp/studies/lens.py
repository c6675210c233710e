"""Where the true answer first becomes the top token (Yan, Figure 7)."""

from dataclasses import replace
from typing import Any

import interp
from interp.studies.common.addition import peak, pool, with_caveat


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    problems = (settings.own_problems or pool(settings))[: settings.size(200, 1000)]
    options: dict[str, Any] = {"layers": settings.layers, "norm": not settings.raw_lens, **settings.format}
    lens = interp.logit_lens(model, problems, **options)
    example = interp.top_tokens(model, problems[0], **options)

    table, last = lens.table, lens.table.iloc[-1]
    above = table[table.low > table.control + 0.02]
    never = lens.tables["first"].first_top1.iloc[-1]
    finding = (
        f"In the lens the answer's first token rises above chance at layer {above.layer.min()}, and is top-1 for "
        f"{last.top1:.0%} of problems at layer {last.layer}. It most often gets there first at layer "
        f"{peak(table, 'first_top1').layer}, and never does for {never:.0%}."
        if len(above)
        else f"In the lens the answer's first token is never clearly above chance: {last.top1:.0%} at the end."
    )
    result = replace(
        lens,
        tables={**lens.tables, "example": example.table},
        charts=[*lens.charts, replace(example.charts[0], name="example", table="example")],
        findings=[finding],
        reading="Each layer's state is put through the model's output layer, as if the model stopped there. "
        "Later tokens of the answer are predicted from the true ones before them.",
    )
    return with_caveat(model, settings, result)
