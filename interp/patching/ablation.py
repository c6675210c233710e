"""`ablate`: remove a subspace or a component, one layer at a time, and score the answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import pandas as pd
import torch
from torch import Tensor

from interp.engine.decoding import is_answer, number_in
from interp.engine.hooks import Variant
from interp.engine.logits import Readout, top_token
from interp.engine.model import Model, tokenizer_of
from interp.engine.runner import run_record
from interp.engine.sites import Layers
from interp.engine.tokens import AnyPrompt, At, Format, encode
from interp.errors import as_list
from interp.patching.directions import Direction
from interp.patching.edits import Ablate, Binding
from interp.results import intervals
from interp.results.charts import Curves
from interp.results.result import Result
from interp.tasks.arithmetic.problem import Problem


def by_carry(problem: Problem) -> str:
    return "carry" if problem.op == "+" and problem.n_carries else "no carry"


def ablate(
    model: Model,
    problems: Iterable[Problem],
    *,
    site: str = "resid_post",
    layers: Layers = None,
    at: At = "last",
    subspace: Direction | Tensor | None = None,
    heads: Sequence[int] | None = None,
    neurons: Sequence[int] | None = None,
    kind: str = "resample",
    reference: Sequence[AnyPrompt] | None = None,
    group: Callable[[Problem], object] = by_carry,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Whole-answer accuracy under an `Ablate` edit at each layer in turn, for each `group` of problems.

    A subspace is set beside a random one of the same rank, and `baseline` is the accuracy with no edit.
    `one_carry_off` is the share of the errors that miss by exactly 10, 100 or a higher power of ten.
    Each token is predicted from the true tokens before it, so that one slip is not counted on down the answer.
    """
    listed = as_list("problems", problems, Problem)
    encoded = encode(model, listed, **format)
    edit = Ablate(
        site=site,
        layers=layers,
        at=at,
        subspace=subspace,
        heads=heads,
        neurons=neurons,
        kind=kind,
        reference=reference,
        seed=seed,
    )
    binding = Binding(model, edit)
    name = "all" if subspace is None else getattr(subspace, "name", None) or "subspace"
    keys = [(name, layer) for layer in binding.layers]
    variants: list[Variant] = [[write] for write in binding.writes(encoded)]
    if isinstance(subspace, Direction):
        subspace.check_unseen(listed)
    if subspace is not None and name != "random":
        ours = Direction(name, torch.stack([b for b in binding.bases.values() if b is not None]), binding.layers)
        keys += [("random", layer) for layer in binding.layers]
        variants += [
            [write]
            for write in Binding(model, replace(edit, layers=binding.layers, subspace=ours.random(seed))).writes(
                encoded
            )
        ]

    unedited, *edited = Readout(model, encoded, [prompt.slots for prompt in encoded]).scores(top_token, [(), *variants])
    baseline = [is_answer(model, prompt, tokens.tolist()) for prompt, tokens in zip(encoded, unedited, strict=True)]
    rows: list[dict[str, Any]] = []
    for (direction, layer), row in zip(keys, edited, strict=True):
        for problem, prompt, tokens, before in zip(listed, encoded, row, baseline, strict=True):
            written = number_in(tokenizer_of(model).decode(tokens.tolist()))
            miss = str(abs(written - problem.answer)) if written is not None else ""
            rows.append(
                {"direction": direction, "layer": layer, "group": str(group(problem)), "problem": str(problem)}
                | {"written": "" if written is None else str(written), "baseline": before}
                | {
                    "correct": is_answer(model, prompt, tokens.tolist()),
                    "one_carry_off": len(miss) > 1 and miss.rstrip("0") == "1",
                }
            )
    by_problem = pd.DataFrame(rows)
    table = pd.DataFrame(
        {"site": binding.site, "direction": direction, "group": label, "layer": layer, "n": len(part)}
        | intervals.rate("accuracy", part.correct)
        | {"baseline": part.baseline.mean(), "errors": int((~part.correct).sum())}
        | intervals.rate("one_carry_off", part.one_carry_off[~part.correct], prefix="one_carry_off_")
        for (direction, label, layer), part in by_problem.sort_values("group", kind="stable").groupby(
            ["direction", "group", "layer"], sort=False
        )
    )
    chart = Curves(
        y="accuracy",
        hue=["direction"],
        panels=["group"],
        references=["baseline"],
        title=f"Ablating {binding.site} at {at} ({kind})",
        labels={"baseline": "no ablation"},
    )
    meta = run_record(model, encoded) | {"edit": str(edit), "seeds": [seed], "n": len(listed)}
    return Result("ablation", table, meta, {"problems": by_problem}, [chart])
