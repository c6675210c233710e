"""`ablate`: remove a subspace or a component, one layer at a time, and score the answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import pandas as pd
import torch

from interp.core.arguments import checked
from interp.engine.activations import TensorLike
from interp.engine.runner import run_provenance
from interp.models.model import Model
from interp.models.sites import Layers, Site
from interp.patching.edits.applying import CheckedEdit
from interp.patching.edits.directions import Direction, orthonormal, without_provenance
from interp.patching.edits.kinds import Ablate, AblationKind, Edit
from interp.patching.variants import greedy_tokens, judge_replies, measure_each, what_was_written
from interp.results import intervals
from interp.results.figures.charts import Curves
from interp.results.result import Result
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.scoring import by_carry, is_one_carry_off
from interp.tasks.prompts import AnyPrompt, name_of
from interp.tokenization.encoding import encode
from interp.tokenization.positions import At, Encoded, Format, require_answers


def _default_group(prompt: AnyPrompt) -> str:
    return by_carry(prompt) if isinstance(prompt, Problem) else "all"


@checked
def ablate(
    model: Model,
    prompts: Iterable[AnyPrompt],
    *,
    site: Site = "resid_post",
    layers: Layers = None,
    at: At = "last",
    subspace: Direction | TensorLike | None = None,
    heads: Sequence[int] | int | None = None,
    neurons: Sequence[int] | int | None = None,
    kind: AblationKind = "resample",
    reference: Sequence[AnyPrompt] | None = None,
    group: Callable[[Any], object] = _default_group,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Measure whole-answer accuracy under an `Ablate` edit at each layer in turn. For another metric, use `measure`.

    `baseline` is the accuracy with no edit, and `matched` is the accuracy under a change of the same `patch_size` in a
    random direction. Only a drop below `matched` is specific to what was removed. Each token is predicted from the
    true tokens before it, so one slip does not spoil the rest of the answer. For problems, `one_carry_off` is the share
    of the errors that miss by exactly 10, 100 or a higher power of ten.

    Args:
        model: The model.
        prompts: Problems, or prompts that have answers.
        site: Where in a block to ablate.
        layers: One layer, several, or by default every layer of the site, or of the subspace.
        at: The positions to ablate.
        subspace: Ablate only the component within this subspace. A random subspace of the same rank is its control.
        heads: Ablate only these heads.
        neurons: Ablate only these neurons.
        kind: Write another prompt's activations (`resample`), their `mean`, or `zero`.
        reference: The prompts to draw from or average over. The default is `prompts`.
        group: A function of the prompt, whose values divide the table's rows. By default problems are divided by
            whether they carry or borrow, and other prompts are not divided. This is unrelated to `Prompt.group`.
        seed: Chooses the other prompts and the controls.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    require_answers(encoded, "ablate")
    where: dict[str, Any] = {"site": site, "layers": layers, "at": at, "heads": heads, "neurons": neurons}
    edit = Ablate(**where, subspace=subspace, kind=kind, reference=reference, seed=seed)
    valid = CheckedEdit(model, edit)
    if isinstance(subspace, Direction):
        subspace.check_unseen(prompt.source for prompt in encoded)

    edits = _edits_by_direction_and_layer(edit, valid.layers, seed)
    controls = {key: one.matched(seed) for key, one in edits.items() if key[0] not in ("random", "matched")}
    variants = [[], *([one] for one in (*edits.values(), *controls.values()))]
    written, sizes = measure_each(model, encoded, variants, [prompt.slots for prompt in encoded], greedy_tokens)
    correct = judge_replies(model, encoded, variants, written)
    matched = dict(zip(controls, correct[1 + len(edits) :], strict=True))
    rows = []
    for v, (direction, layer) in enumerate(edits, start=1):
        for p, prompt in enumerate(encoded):
            row = {"direction": direction, "layer": layer, "group": str(group(prompt.source))}
            row["problem"] = name_of(prompt.source)
            row |= _outcome(model, prompt, written[v][p].tolist(), correct[0][p], correct[v][p])
            control = matched[direction, layer][p] if (direction, layer) in matched else None
            rows.append(row | {"matched": control, "patch_size": sizes[v, p]})
    by_problem = pd.DataFrame(rows).astype({"matched": "boolean"})

    table = _rates(by_problem.assign(prompt=[prompt.source for prompt in encoded] * len(edits)), valid.site)
    chart = Curves(
        y="accuracy",
        hue=["direction"],
        panels=["group"],
        references=["baseline", "matched"],
        title=f"Ablating {valid.site} at {at} ({kind})",
        labels={"baseline": "no ablation", "matched": "control: a random change as large"},
    )
    meta = run_provenance(model, encoded, written=[valid.site])
    meta |= {"edit": str(edit), "at": at, "seeds": [seed], "n": len(encoded)}
    return Result("ablation", table, meta, {"problems": by_problem}, [chart])


def _edits_by_direction_and_layer(edit: Edit, layers: tuple[int, ...], seed: int) -> dict[tuple[str, int], Edit]:
    """The edit at each layer alone and, for a subspace, its random control."""
    if edit.subspace is None:
        return {("all", layer): replace(edit, layers=layer) for layer in layers}
    if isinstance(edit.subspace, Direction):
        given = edit.subspace.select(layers)
    else:
        given = Direction("subspace", orthonormal(torch.atleast_2d(edit.subspace)).expand(len(layers), -1, -1), layers)
    directions = [given] if given.name == "random" else [given, given.random(seed)]
    return {
        (direction.name, layer): replace(edit, layers=layer, subspace=without_provenance(direction))
        for direction in directions
        for layer in layers
    }


def _outcome(model: Model, prompt: Encoded, tokens: list[int], baseline: bool, correct: bool) -> dict[str, Any]:
    written = what_was_written(model, prompt, tokens, correct)
    outcome = {"written": written, "baseline": baseline, "correct": correct}
    if isinstance(prompt.source, Problem):
        outcome["one_carry_off"] = is_one_carry_off(int(written) if written else None, prompt.source.answer)
    return outcome


def _rates(by_problem: pd.DataFrame, site: str) -> pd.DataFrame:
    rows = []
    in_order = by_problem.sort_values("group", kind="stable")
    for (direction, group, layer), part in in_order.groupby(["direction", "group", "layer"], sort=False):
        errors = part[~part.correct]
        row = {"site": site, "direction": direction, "group": group, "layer": layer, "n": len(part)}
        row |= intervals.rate("accuracy", part.correct, groups=part.prompt)
        row |= {"baseline": part.baseline.mean(), "errors": len(errors)}
        if "one_carry_off" in part:
            row |= intervals.rate("one_carry_off", errors.one_carry_off, prefix="one_carry_off_", groups=errors.prompt)
        row |= intervals.rate("matched", part.matched.astype(float), prefix="matched_", groups=part.prompt)
        rows.append(row | {"patch_size": part.patch_size.mean()})
    return pd.DataFrame(rows)
