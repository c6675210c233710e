"""`measure`: every prompt under every variant of edits, scored by one metric."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, as_ordered, check_choice
from interp.engine.logits import Readout
from interp.engine.runner import run_record
from interp.models.model import Model
from interp.patching import metrics
from interp.patching.accuracy import right_under_each
from interp.patching.edits.directions import Direction
from interp.patching.edits.kinds import Edit
from interp.patching.edits.sizes import PatchSizes
from interp.patching.grid import Measured, Score, greedy_tokens, measure_each, writes_of_each
from interp.results import intervals
from interp.results.figures.charts import Dots
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt, name_of
from interp.tokenization.encoding import encode, with_answer
from interp.tokenization.positions import At, Encoded, Format, Positions, require_answers

MetricName = Literal["logit-diff", "logprob", "kl", "accuracy"]

_COLUMNS = "model variant n value low high change change_low change_high patch_size prompt text".split()  # noqa: SIM905
_KL_PROMPTS = 256
"""The divergence holds each prompt's unedited logits, so it takes this many at a time."""


@checked
def measure(
    model: Model,
    prompts: Iterable[AnyPrompt],
    variants: Mapping[Any, Edit | Iterable[Edit]],
    *,
    metric: MetricName | Callable[[Tensor, Any], Tensor | float] = "logprob",
    at: At | None = None,
    against: Iterable[Any] | Callable[[Any], Any] | None = None,
    columns: Sequence[str] = (),
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Run every prompt under every variant, and score it.

        measure(model, prompts, {"none": [], "knockout": [Ablate(site="z", layers=10, heads=[9])]})

    The table has each `variant`'s mean `value`, with `low` and `high`. Its `change` from the first variant is
    paired by prompt, so that interval is the one to judge a difference by. Intervals allow for prompts that
    repeat or share a `group`. `patch_size` is the mean length of what a variant changes, over all its tokens and
    layers together. `tables["prompts"]` has every value. What the variants share is computed once.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        variants: A name for each list of edits that act together. An empty list is the model as it is.
        metric: The `logprob` of the whole answer, its `accuracy` under greedy decoding, the `logit-diff` between
            the answer and the one in `against`, or the `kl` divergence from the run with no variant. Or your own
            `metric(logits, prompt)`, which gets logits shaped (position, d_vocab) and returns a number.
        at: The positions that `kl` or your own metric reads, in that order. The default is each slot of the answer,
            with the true tokens before it fed in, or `last` in a prompt that has no answer.
        against: For `logit-diff`, a wrong answer for each prompt, or a function from a prompt to one. The two are
            compared at the first token where they differ.
        columns: A column for each part of the variants' names, which are then tuples, such as `("layer", "head")`.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    edits = _edits_by_name(variants)
    keys = [_key(name, columns) for name in edits]
    name = "metric" if callable(metric) else check_choice("metric", metric, MetricName)
    if at is not None and name not in ("metric", "kl"):
        raise InputError(f"{name} is read at the answer's slots, so it takes no at=. An edit has an at= of its own.")
    if (against is None) == (name == "logit-diff"):
        raise InputError("metric='logit-diff' and against=, a wrong answer for each prompt, go together.")
    for edit in (edit for variant in edits.values() for edit in variant):
        if isinstance(edit.subspace, Direction):
            edit.subspace.check_unseen(prompt.source for prompt in encoded)

    positions: Positions = [prompt.answer_slots if at is None else prompt.positions_as_listed(at) for prompt in encoded]
    if name == "kl":
        scores, sizes = _divergences(model, encoded, list(edits.values()), positions)
    else:
        if callable(metric):
            score, recipe = _own_score(metric, encoded), None
        else:
            require_answers(encoded, f"the metric {name}")
            wrong = _wrong_answers(encoded, against)
            (positions, score), recipe = _answer_score(model, encoded, name, wrong), (name, wrong)
        scores, sizes = measure_each(model, encoded, list(edits.values()), positions, score, recipe=recipe)
        if name == "accuracy":
            right = right_under_each(model, encoded, list(edits.values()), scores)
            scores = [list(row) for row in torch.tensor(right)]
    values = np.array([torch.stack(row).tolist() for row in scores], dtype=float)

    groups, is_rate = (
        [prompt.source for prompt in encoded],
        name in ("accuracy", "metric") and np.isin(values, (0, 1)).all(),
    )
    rows: list[dict[str, Any]] = []
    by_prompt = []
    for key, row, size in zip(keys, values, sizes, strict=True):
        mean = (intervals.rate if is_rate else intervals.mean)("value", row, groups=groups)
        if is_rate and rows:  # the first variant's change from itself is exactly 0
            change = intervals.rate_change("change", row, values[0], prefix="change_", groups=groups)
        else:
            change = intervals.mean("change", row - values[0], prefix="change_", groups=groups)
        rows.append(key | {"n": len(row)} | mean | change | {"patch_size": size.mean()})
        for i, (prompt, value) in enumerate(zip(encoded, row, strict=True)):
            by_prompt.append(key | {"prompt": i, "text": name_of(prompt.source), "value": value, "patch_size": size[i]})
    label = getattr(metric, "__name__", name).strip("<>")
    described = {str(variant): [str(edit) for edit in edits[variant]] for variant in edits}
    meta = run_record(model, encoded) | {"metric": label, "at": at, "variants": described}
    meta |= {"n": len(encoded), "seeds": [seed]}
    chart = Dots(x="value", y="variant", title=f"Mean of {len(encoded)} prompts", labels={"value": label})
    return Result("measure", pd.DataFrame(rows), meta, {"prompts": pd.DataFrame(by_prompt)}, [chart])


def _own_score(metric: Callable[[Tensor, Any], Any], prompts: Sequence[Encoded]) -> Score:
    return lambda logits, p: metrics.one_number(metric(logits, prompts[p].source))


def _wrong_answers(prompts: Sequence[Encoded], against: Any) -> list[Any]:
    if against is None:
        return []
    wrong = [against(prompt.source) for prompt in prompts] if callable(against) else as_ordered("against", against)
    if len(wrong) != len(prompts):
        raise InputError(f"against has {len(wrong)} answers, for {len(prompts)} prompts.")
    return wrong


def _answer_score(model: Model, prompts: Sequence[Encoded], metric: str, wrong: list[Any]) -> tuple[Positions, Score]:
    """Where a metric of the answer reads, and how it scores."""
    if metric == "logprob":
        return [prompt.answer_slots for prompt in prompts], lambda logits, p: metrics.logprob(logits, prompts[p].answer)
    if metric == "accuracy":
        return [prompt.slots for prompt in prompts], greedy_tokens

    slots, tokens = [], []
    for prompt, answer in zip(prompts, wrong, strict=True):
        other = with_answer(model, prompt, answer).answer
        if (k := metrics.first_difference(prompt.answer, other)) is None:
            raise InputError(f"the answer of {prompt} and {answer!r} differ in no token, so they have no logit-diff.")
        slots.append([prompt.slots[k]])
        tokens.append((prompt.answer[k], other[k]))
    return slots, lambda logits, p: metrics.logit_difference(logits[0], *tokens[p])


def _divergences(
    model: Model, prompts: Sequence[Encoded], variants: Sequence[Sequence[Edit]], positions: Positions
) -> Measured:
    sizes = PatchSizes(writes_of_each(model, prompts, variants))

    def of_batch(batch: range) -> list[list[Tensor]]:
        readout = Readout(model, prompts, [where if p in batch else () for p, where in enumerate(positions)])
        (unedited,) = readout.scores(lambda logits, _: logits[0])
        rows = readout.scores(lambda logits, p: metrics.kl_divergence(logits[0], unedited[p]), sizes.variants)
        return [row[batch.start : batch.stop] for row in rows]

    batches = [of_batch(range(start, start + _KL_PROMPTS)) for start in range(0, len(prompts), _KL_PROMPTS)]
    scores = [[score for batch in batches for score in batch[v]] for v in range(len(variants))]
    return Measured(scores, sizes.lengths(positions))


def _edits_by_name(variants: Mapping[Any, Edit | Iterable[Edit]]) -> dict[Any, list[Edit]]:
    if not isinstance(variants, Mapping) or not variants:
        raise InputError("variants must be a dict from a name to a list of edits, such as {'none': [], 'cut': [edit]}.")
    edits = {}
    for name, variant in variants.items():
        edits[name] = list(variant) if isinstance(variant, Iterable) else [variant]
        if not all(isinstance(edit, Edit) for edit in edits[name]):
            raise InputError(f"the variant {name!r} must be a list of edits, which is empty for none, not {variant!r}.")
    return edits


def _key(name: Any, columns: Sequence[str]) -> dict[str, Any]:
    """A variant's cells in a table. Among tuples, a plain name such as `none` leaves the columns empty."""
    columns = [columns] if isinstance(columns, str) else as_list("columns", columns, str) if len(columns) else []
    if taken := [column for column in columns if column in _COLUMNS]:
        raise InputError(f"the table has a column {taken[0]!r} already. Give yours another name.")
    if not isinstance(name, tuple):
        return {"variant": name} | dict.fromkeys(columns, name if len(columns) == 1 else None)
    if columns and len(name) != len(columns):
        raise InputError(f"the variant {name!r} does not have one part for each of the columns {columns}.")
    return {"variant": ", ".join(map(str, name))} | dict(zip(columns, name, strict=False))
