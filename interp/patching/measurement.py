"""`measure`: every prompt under every variant of edits, scored by one metric."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, as_ordered, check_choice
from interp.engine.logits import Readout
from interp.engine.runner import run_provenance
from interp.models.model import Model
from interp.models.sites import short_name
from interp.patching import metrics
from interp.patching.edits.directions import Direction
from interp.patching.edits.kinds import Edit
from interp.patching.metrics import PromptMetricName
from interp.patching.variants import (
    Measured,
    PatchSizes,
    Score,
    greedy_tokens,
    judge_replies,
    measure_each,
    variant_writes,
    what_was_written,
)
from interp.results import intervals
from interp.results.figures.charts import Dots
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt, name_of
from interp.tokenization.encoding import encode, with_answer
from interp.tokenization.positions import At, Encoded, Format, Positions, require_answers

Metric = PromptMetricName | Callable[[Tensor, Any], Tensor | float]
Against = Iterable[Any] | Callable[[Any], Any] | None

_COLUMNS = "model variant n value low high change change_low change_high patch_size prompt text".split()  # noqa: SIM905
_KL_PROMPTS = 256
"""The KL divergence holds each prompt's unedited logits, so it takes this many prompts at a time."""


@checked
def measure(
    model: Model,
    prompts: Iterable[AnyPrompt],
    variants: Mapping[Any, Edit | Iterable[Edit]],
    *,
    metric: Metric = "logprob",
    at: At | None = None,
    against: Against = None,
    columns: Sequence[str] = (),
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Run every prompt under every variant of edits, and score each run.

        measure(model, prompts, {"none": [], "knockout": [Ablate(site="z", layers=10, heads=[9])]})

    The table has each `variant`'s mean `value`, with the interval `low` to `high`. The `change` from the first variant
    is paired by prompt, so judge a difference by its interval. Intervals allow for prompts that repeat or share a
    `group`. `patch_size` is the mean length of what a variant changes, over all its tokens and layers together.
    `tables["prompts"]` has every value and, for accuracy, what was `written`: each token is the likeliest after the
    true tokens before it. Work that the variants share is done once.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        variants: A dict from a name to a list of edits that act together. An empty list is the unedited model.
        metric: The `logprob` of the whole answer, the summed `log-odds` of its tokens, its `accuracy` under greedy
            decoding, the `logit-diff` between the answer and the one in `against`, or the `kl` divergence from the
            run with no variant. Or your own `metric(logits, prompt)`, which gets logits shaped (position, d_vocab)
            and returns a number.
        at: The positions that `kl` or your own metric reads, in order. The default is each answer position, with the
            true tokens before it fed in, or `last` in a prompt that has no answer.
        against: For `logit-diff`, a wrong answer for each prompt, or a function from a prompt to a wrong answer. The
            two answers are compared at the first token where they differ.
        columns: If the variants' names are tuples, a column name for each part, such as `("layer", "head")`.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    edits = _edits_by_name(variants)
    listed, given = list(edits.values()), [prompt.source for prompt in encoded]
    keys = [_name_cells(name, columns) for name in edits]
    name = "metric" if callable(metric) else check_choice("metric", metric, PromptMetricName)
    if at is not None and name not in ("metric", "kl"):
        raise InputError(f"{name} is read at the answer, so it takes no at=. An edit has an at= of its own.")
    wrong = wrong_answers(encoded, metric, against)
    for edit in (edit for variant in listed for edit in variant):
        if isinstance(edit.subspace, Direction):
            edit.subspace.check_unseen(given)

    if name == "kl":
        scores, sizes = _divergences(model, encoded, listed, _read_at(encoded, at))
    else:
        positions, score = scoring(model, encoded, metric, wrong, at)
        recipe = None if callable(metric) else (name, wrong)
        scores, sizes = measure_each(model, encoded, listed, positions, score, recipe=recipe)
    if name == "accuracy":
        values = np.array(judge_replies(model, encoded, listed, scores), dtype=float)
    else:
        values = np.array([torch.stack(row).tolist() for row in scores], dtype=float)

    is_rate = name in ("accuracy", "metric") and np.isin(values, (0, 1)).all()
    rows: list[dict[str, Any]] = []
    by_prompt = []
    for key, row, size, chosen in zip(keys, values, sizes, scores, strict=True):
        mean = (intervals.rate if is_rate else intervals.mean)("value", row, groups=given)
        if is_rate and rows:  # the first variant's change from itself is exactly 0
            change = intervals.rate_change("change", row, values[0], prefix="change_", groups=given)
        else:
            change = intervals.mean("change", row - values[0], prefix="change_", groups=given)
        rows.append(key | {"n": len(row)} | mean | change | {"patch_size": size.mean()})
        for i, (prompt, value) in enumerate(zip(given, row, strict=True)):
            by_prompt.append(key | {"prompt": i, "text": name_of(prompt), "value": value, "patch_size": size[i]})
            if name == "accuracy" and "written" not in key:
                by_prompt[-1]["written"] = what_was_written(model, encoded[i], chosen[i].tolist(), bool(value))
    label = getattr(metric, "__name__", name).strip("<>")
    described = {str(variant): [str(edit) for edit in edits[variant]] for variant in edits}
    sites = {short_name(edit.site) for variant in edits.values() for edit in variant}
    meta = run_provenance(model, encoded, written=sites) | {"metric": label, "at": at, "variants": described}
    meta |= {"n": len(encoded), "seeds": [seed]}
    chart = Dots(x="value", y="variant", title=f"Mean of {len(encoded)} prompts", labels={"value": label})
    return Result("measure", pd.DataFrame(rows), meta, {"prompts": pd.DataFrame(by_prompt)}, [chart])


def wrong_answers(prompts: Sequence[Encoded], metric: Metric, against: Any) -> list[Any]:
    """The answers that `logit-diff` compares with, one for each prompt. Other metrics have none."""
    if (against is None) == (metric == "logit-diff"):
        raise InputError("metric='logit-diff' and against=, a wrong answer for each prompt, go together.")
    if against is None:
        return []
    wrong = [against(prompt.source) for prompt in prompts] if callable(against) else as_ordered("against", against)
    if len(wrong) != len(prompts):
        raise InputError(f"against has {len(wrong)} answers, for {len(prompts)} prompts.")
    return wrong


def _read_at(prompts: Sequence[Encoded], at: At | None) -> Positions:
    return [prompt.answer_slots if at is None else prompt.positions_as_listed(at) for prompt in prompts]


def scoring(
    model: Model, prompts: Sequence[Encoded], metric: Metric, wrong: list[Any], at: At | None = None
) -> tuple[Positions, Score]:
    """The positions that a metric reads, and the function that scores them. The KL divergence has no such function."""
    if callable(metric):
        return _read_at(prompts, at), lambda logits, p: metrics.one_number(metric(logits, prompts[p].source))
    require_answers(prompts, f"the metric {metric}")
    if metric in ("logprob", "log-odds"):
        of_answer = metrics.logprob if metric == "logprob" else metrics.log_odds
        return _read_at(prompts, None), lambda logits, p: of_answer(logits, prompts[p].answer)
    if metric == "accuracy":
        return [prompt.slots for prompt in prompts], greedy_tokens

    slots, right, other = [], [], []
    for prompt, answer in zip(prompts, wrong, strict=True):
        tokens = with_answer(model, prompt, answer).answer
        if (k := metrics.first_difference(prompt.answer, tokens)) is None:
            raise InputError(f"the answer of {prompt} and {answer!r} differ in no token, so they have no logit-diff.")
        slots.append([prompt.slots[k]])
        right.append(prompt.answer[k])
        other.append(tokens[k])
    return slots, lambda logits, p: logits[0, right[p]] - logits[0, other[p]]


def _divergences(
    model: Model, prompts: Sequence[Encoded], variants: Sequence[Sequence[Edit]], positions: Positions
) -> Measured:
    sizes = PatchSizes(variant_writes(model, prompts, variants))

    def of_batch(batch: range) -> list[list[Tensor]]:
        readout = Readout(model, prompts, [where if p in batch else () for p, where in enumerate(positions)])
        (unedited,) = readout.scores(lambda logits, _: logits[0])
        rows = readout.scores(lambda logits, p: metrics.kl_divergence(logits[0], unedited[p]), sizes.variants)
        return [row[batch.start : batch.stop] for row in rows]

    batches = [of_batch(range(start, start + _KL_PROMPTS)) for start in range(0, len(prompts), _KL_PROMPTS)]
    scores = [[score for batch in batches for score in batch[v]] for v in range(len(variants))]
    return scores, sizes.lengths(positions)


def _edits_by_name(variants: Mapping[Any, Edit | Iterable[Edit]]) -> dict[Any, list[Edit]]:
    if not isinstance(variants, Mapping) or not variants:
        raise InputError("variants must be a dict from a name to a list of edits, such as {'none': [], 'cut': [edit]}.")
    edits = {}
    for name, variant in variants.items():
        edits[name] = list(variant) if isinstance(variant, Iterable) else [variant]
        if not all(isinstance(edit, Edit) for edit in edits[name]):
            raise InputError(f"the variant {name!r} must be a list of edits, which is empty for none, not {variant!r}.")
    return edits


def _name_cells(name: Any, columns: Sequence[str]) -> dict[str, Any]:
    """The cells that name a variant in a table. Among tuples, a plain name such as `none` leaves the columns empty."""
    columns = [columns] if isinstance(columns, str) else as_list("columns", columns, str) if len(columns) else []
    if taken := [column for column in columns if column in _COLUMNS]:
        raise InputError(f"the table has a column {taken[0]!r} already. Give yours another name.")
    if not isinstance(name, tuple):
        return {"variant": name} | dict.fromkeys(columns, name if len(columns) == 1 else None)
    if columns and len(name) != len(columns):
        raise InputError(f"the variant {name!r} does not have one part for each of the columns {columns}.")
    return {"variant": ", ".join(map(str, name))} | dict(zip(columns, name, strict=False))
