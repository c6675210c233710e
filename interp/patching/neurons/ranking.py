"""`top_neurons`: estimate every neuron's knockout with a backward pass, then knock out the best of them for real."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Unpack

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_choice, check_count
from interp.core.progress import each
from interp.engine.checks.sites import check_layers
from interp.engine.logits import Readout
from interp.engine.neurons import Neuron, output_weights
from interp.models.hooks import TokenIndex, Write, differentiating
from interp.models.model import Model
from interp.models.sites import Layers, site_shape
from interp.patching.edits.kinds import Ablate, AblationKind
from interp.patching.measurement import Against, Metric, measure, scoring, wrong_answers
from interp.patching.variants import Score, variant_writes
from interp.results import intervals
from interp.results.figures.charts import Dots
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt, as_prompts, name_of, split_key
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded, Format, Position, Positions, as_positions

_PROMPTS_AT_ONCE = 16
_MOST_DRAWN = 20


@checked
def top_neurons(
    model: Model,
    prompts: Iterable[AnyPrompt],
    *,
    test: Iterable[AnyPrompt] | None = None,
    at: Position | Iterable[Position] | None = None,
    layers: Layers = None,
    top: int = 30,
    metric: Metric = "log-odds",
    against: Against = None,
    kind: AblationKind = "resample",
    reference: Sequence[AnyPrompt] | None = None,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Find the MLP neurons that a metric depends on most: by attribution, confirmed by knocking each one out.

    A neuron's `effect` is how far the metric falls when it alone is ablated, and its `estimate` is the first-order
    approximation of that. Three quarters of the neurons to ablate are those whose estimates have the largest mean
    `magnitude` over the prompts. The mean estimate itself would miss a neuron that sets an amount: too much and too
    little both do harm, and their estimates cancel. The rest are those with the largest outputs, since a gradient
    misses an effect that saturates. The table is in order of effect, and a neuron is `confirmed` if its effect's 95%
    interval lies above 0. A neuron that others can stand in for is not found. For pairs of prompts, use `attribute`.

    Args:
        model: The model.
        prompts: The prompts, problems or texts on which every neuron is estimated.
        test: Other prompts, on which the best neurons are ablated. By default `prompts` serve again, and the intervals
            are widened to hold for every neuron that was estimated.
        at: A position, or a list of positions at each of which a neuron is ranked separately. The default is all the
            answer's positions together, or `last` for prompts with no answer.
        layers: One layer, several, or by default all.
        top: How many neurons to ablate.
        metric: `log-odds`, `logprob`, `logit-diff` or a differentiable function of your own, as in `measure`.
        against: For `logit-diff`, a wrong answer for each prompt, or a function from a prompt to one. With `test`, it
            must be a function.
        kind: Ablate with another prompt's activation (`resample`), the `mean`, or `zero`.
        reference: The prompts to draw from or average over. The default is `prompts`.
        seed: Chooses the other prompts.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    given = [prompt.source for prompt in encoded]
    tested = given if test is None else _other_than(given, as_prompts("test prompts", test))
    if not callable(metric):
        check_choice("metric", metric, ("log-odds", "logprob", "logit-diff"))
    if test is not None and not (against is None or callable(against)):
        raise InputError("with test=, against must be a function, since two lists of prompts need wrong answers.")
    wrong = wrong_answers(encoded, metric, against)
    default = "answer" if all(prompt.answer for prompt in encoded) else "last"
    names = list(dict.fromkeys(as_list("positions", as_positions(default if at is None else at), (str, int))))  # type: ignore[arg-type]
    chosen = check_layers(model, "post", layers, editing=True)
    check_count("top", top, 10_000)
    others = given if reference is None else reference
    ablation = Ablate(site="post", layers=chosen, kind=kind, reference=others, seed=seed)

    edits = [replace(ablation, at=name) for name in names]
    estimates, magnitudes, changes = _estimates(model, encoded, edits, *scoring(model, encoded, metric, wrong))
    sizes = changes * torch.stack([output_weights(model, layer).norm(dim=1) for layer in chosen])
    indices = _candidates(magnitudes.flatten(), sizes.flatten(), top)
    places = torch.stack(torch.unravel_index(indices, estimates.shape), dim=1).tolist()
    best = [Neuron(chosen[k], neuron, names[i]) for i, k, neuron in places]

    variants = {i: replace(ablation, layers=k, neurons=neuron, at=name) for i, (k, neuron, name) in enumerate(best)}
    wrong_again = (wrong or None) if test is None else against
    measured = measure(model, tested, {-1: [], **variants}, metric=metric, against=wrong_again, seed=seed, **format)
    values = measured.tables["prompts"].pivot(index="prompt", columns="variant", values="value")
    among, rows, by_prompt = estimates.numel() if test is None and top < estimates.numel() else 1, [], []
    for i, one in enumerate(best):
        effects, name = values[-1] - values[i], f"{one}, at {one.position}" if len(names) > 1 else str(one)
        row = one._asdict() | {"name": name, "n": len(tested)}
        row |= {
            "estimate": float(estimates.flatten()[indices[i]]),
            "magnitude": float(magnitudes.flatten()[indices[i]]),
        }
        rows.append(row | intervals.mean("effect", effects, groups=tested, among=among))
        by_prompt.append(pd.DataFrame({"prompt": range(len(tested)), **one._asdict(), "effect": effects}))
    table = pd.DataFrame(rows).sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    table["confirmed"] = table.low > 0

    meta = {key: value for key, value in measured.meta.items() if key != "variants"}
    meta |= {"at": names, "kind": kind, "n_estimated": estimates.numel(), "baseline": float(values[-1].mean())}
    labels = {"effect": "knocked out", "magnitude": "attribution's mean magnitude", "axis": f"fall in {meta['metric']}"}
    drawn = {"name": table.name.head(_MOST_DRAWN).tolist()}
    chart = Dots(x="effect", beside=["magnitude"], y="name", where=drawn, title="The top neurons", labels=labels)
    return Result("top-neurons", table, meta, {"prompts": pd.concat(by_prompt, ignore_index=True)}, [chart])


def _candidates(magnitudes: Float[Tensor, "n"], sizes: Float[Tensor, "n"], top: int) -> Int[Tensor, "top"]:
    """The neurons with the largest estimates and then, for a quarter of the places, those with the largest outputs."""
    by_estimate = magnitudes.topk(min(top - top // 4, int(magnitudes.count_nonzero()))).indices
    by_size = sizes.index_fill(0, by_estimate, -1).topk(min(top, len(sizes)) - len(by_estimate)).indices
    return torch.cat([by_estimate, by_size])


def _other_than(prompts: list[AnyPrompt], test: list[AnyPrompt]) -> list[AnyPrompt]:
    seen = set(map(split_key, prompts))
    if repeated := [prompt for prompt in test if split_key(prompt) in seen]:
        raise InputError(
            f"the group of {name_of(repeated[0])!r} is in both prompts and test. interp.split_prompts separates them."
        )
    return test


def _estimates(
    model: Model, prompts: Sequence[Encoded], edits: Sequence[Ablate], reads: Positions, score: Score
) -> Float[Tensor, "3 edit layer neuron"]:
    """The mean over prompts of each neuron's estimate, of its absolute value, and of how far ablation moves it.

    A prompt's estimate is minus the gradient of its score in the share of the neuron that is ablated, at a share of 0.
    """
    writes = [write for own in variant_writes(model, prompts, [[edit] for edit in edits]) for write in own]
    width = site_shape(model, "post")[0]

    def in_part(write: Write, shares: Float[Tensor, "prompt neuron"], moved: Float[Tensor, "neuron"]) -> Write:
        def change(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
            difference = write.change(acts.detach(), indices) - acts.detach()
            moved.add_(difference.abs().sum(0).to(moved))
            return acts + shares[[p % _PROMPTS_AT_ONCE for p, _ in indices]].to(acts) * difference

        return replace(write, change=change)

    with differentiating(model):
        shares = [torch.zeros(_PROMPTS_AT_ONCE, width, requires_grad=True) for _ in writes]
        totals = torch.zeros(3, len(writes), width)
        variant = list(map(in_part, writes, shares, totals[2]))
        for start in each("estimating neurons", range(0, len(prompts), _PROMPTS_AT_ONCE)):
            stop = start + _PROMPTS_AT_ONCE
            readout = Readout(model, prompts, [at if start <= p < stop else () for p, at in enumerate(reads)])
            (scores,) = readout.scores(lambda logits, p: score(logits[0], p), [variant], grad=True)
            if not (summed := torch.stack(scores[start:stop]).sum()).requires_grad:
                raise InputError(
                    "the metric has no gradient in these neurons. It must be a tensor computed from the logits, at a "
                    "position no earlier than theirs."
                )
            estimates = -torch.stack(torch.autograd.grad(summed, shares, materialize_grads=True))
            totals[:2] += torch.stack([estimates.sum(1), estimates.abs().sum(1)])
    return totals.reshape(3, len(edits), -1, width) / len(prompts)
