"""`ablate_neurons`: knock out groups of neurons, each beside random neurons whose output changes as much."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import pandas as pd
import torch
from einops import einsum
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, check_count, warn
from interp.engine.capture import capture_each
from interp.engine.neurons import Neuron, Neurons, as_neurons, output_weights
from interp.models.hooks import TokenIndex
from interp.models.model import Model
from interp.patching.edits.kinds import Ablate, AblationKind, Edit, EditContext
from interp.patching.edits.sources import NewValues
from interp.patching.measurement import Against, Metric, measure
from interp.results import intervals
from interp.results.figures.charts import Dots
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt, as_prompts
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Format, Position, Positions

_LABELS = {
    "value": "the group",
    "matched": "control: random neurons, as large",
    "next_largest": "control: the largest other neurons, as large",
}
_SIZED_ON = 256
"""The most reference prompts on which the other neurons' outputs are measured."""
_Place = tuple[int, Position]
"""A layer and a position."""


@checked
def ablate_neurons(
    model: Model,
    prompts: Iterable[AnyPrompt],
    groups: Mapping[str, Neurons],
    *,
    at: Position | None = None,
    metric: Metric = "accuracy",
    against: Against = None,
    kind: AblationKind = "resample",
    reference: Sequence[AnyPrompt] | None = None,
    spare: Neurons | None = None,
    draws: int = 3,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Knock out each group of MLP neurons in turn, and score the prompts beside a control of the same size.

    The table has each `group`'s `size`, the metric's `value` without it, the `baseline` with no edit, and two
    controls. Each ablates as many other neurons at each of the group's layers and positions, and rescales their change,
    token by token, to move the MLP's output exactly as far as the group's does. `matched` draws them at random.
    `next_largest` takes those with the largest outputs, which is the harder test, since they often belong to the same
    circuit. Only a drop below the controls is particular to the group. In `tables["prompts"]`, the column `run` is
    `value`, `matched` or `next_largest`. Choose the neurons on other prompts than these.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        groups: A dict from a name to some neurons: tuples (layer, neuron) or (layer, neuron, position), or a table
            with columns of those names.
        at: The position of a neuron that names none. The default is all the answer's positions, or `last` for prompts
            with no answer.
        metric: Any metric of `measure`.
        against: For `logit-diff`, a wrong answer for each prompt, or a function from a prompt to one.
        kind: Write another prompt's activations (`resample`), their `mean`, or `zero`.
        reference: The prompts to draw from or average over. The default is `prompts`.
        spare: Further neurons that the controls leave alone, such as others that are known to matter. The neurons of
            every group are spared in any case.
        draws: How many times to draw each group's random neurons. `matched` is their mean, and its interval is over
            the prompts alone.
        seed: Chooses the other prompts and the controls.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    given = [prompt.source for prompt in encoded]
    others = given if reference is None else as_prompts("reference", reference)
    at = ("answer" if all(prompt.answer for prompt in encoded) else "last") if at is None else at
    if not groups or not all(isinstance(name, str) for name in groups):
        raise InputError("groups must be a dict from a name to some neurons, such as {'mine': [(25, 218)]}.")
    check_count("draws", draws, 100)
    members = {name: list(dict.fromkeys(as_neurons(model, own, at))) for name, own in groups.items()}
    spared = [one for own in members.values() for one in own] + ([] if spare is None else as_neurons(model, spare, at))
    variants: dict[Any, list[Edit]] = {"none": []}
    ablation = {"kind": kind, "reference": others, "seed": seed}
    variants |= knockout_variants(model, given, members, spared, ablation, draws=draws, **format)
    for name in (name for name in members if (name, "matched", 1) not in variants):
        warn(f"the group {name!r} has no control, since at one of its layers no other neuron has any output.")
    columns = ["group", "run", "draw"]
    measured = measure(model, given, variants, metric=metric, against=against, columns=columns, **format)

    by_prompt = measured.tables["prompts"].drop(columns=["variant", "patch_size"]).astype({"draw": "Int64"})
    baseline, by_prompt = by_prompt[by_prompt.draw.isna()], by_prompt.dropna(subset="draw").reset_index(drop=True)
    interval = intervals.rate if metric == "accuracy" else intervals.mean
    rows = []
    for name, own in by_prompt.groupby("group", sort=False):
        row = {"group": name, "size": len(members[name]), "n": len(given), "baseline": baseline.value.mean()}
        for run in _LABELS:
            values = own[own.run == run].groupby("prompt").value.mean().reindex(range(len(given)))
            row |= interval(run, values, prefix="" if run == "value" else f"{run}_", groups=given)
        rows.append(row)
    meta = {key: value for key, value in measured.meta.items() if key != "variants"}
    meta |= {"at": at, "kind": kind, "draws": draws, "seeds": [seed]}
    meta["groups"] = {name: [list(one) for one in own] for name, own in members.items()}
    labels, title = _LABELS | {"axis": meta["metric"]}, "Knocking out groups of neurons"
    chart = Dots(x="value", beside=["matched", "next_largest"], y="group", title=title, labels=labels)
    return Result("neuron-ablation", pd.DataFrame(rows), meta, {"prompts": by_prompt}, [chart])


def knockout_variants(
    model: Model,
    prompts: Sequence[AnyPrompt],
    members: Mapping[str, Sequence[Neuron]],
    spared: Sequence[Neuron],
    ablation: Mapping[str, Any],
    *,
    draws: int,
    **format: Unpack[Format],
) -> dict[tuple[str, str, int], list[Edit]]:
    """The edits of each group and of its controls, by the group's name, the kind of run and the draw.

    `ablation` has the keywords of `Ablate`. A group has no controls if, at one of its layers, no neuron but the spared
    ones has any output.
    """
    by_place = {name: _by_place(own) for name, own in members.items()}
    layers = sorted({one.layer for own in members.values() for one in own})
    positions = {one.position for own in members.values() for one in own}
    sample = [*ablation.get("reference", ())[:_SIZED_ON], *prompts[: _SIZED_ON // 4]]
    acts = capture_each(model, sample, positions, site="post", layers=layers, **format)
    weights = {layer: output_weights(model, layer) for layer in layers}

    def by_size(layer: int, where: Position) -> list[int]:
        """The neurons that a control may use, in order of how far ablating each moves the MLP's output."""
        own = acts[where].layer(layer).double()
        removed = own if ablation["kind"] == "zero" else own - own.mean(0)
        sizes = removed.norm(dim=0) * weights[layer].norm(dim=1)
        sizes[[one.neuron for one in spared if one.layer == layer]] = 0
        return sizes.argsort(descending=True, stable=True)[: int(sizes.count_nonzero())].tolist()

    def control(place: _Place, group: list[int], order: list[int]) -> Edit:
        layer, where = place
        return _StandIn(site="post", layers=layer, at=where, **ablation, group=group, order=order, W_out=weights[layer])

    variants: dict[tuple[str, str, int], list[Edit]] = {}
    for name, places in by_place.items():
        variants[name, "value", 1] = [
            Ablate(site="post", layers=layer, at=where, neurons=own, **ablation)
            for (layer, where), own in places.items()
        ]
        others = {place: by_size(*place) for place in places}
        if all(others.values()):
            variants[name, "next_largest", 1] = [control(place, own, others[place]) for place, own in places.items()]
            for draw in range(1, draws + 1):
                variants[name, "matched", draw] = [
                    control(place, own, _shuffled(others[place], f"{ablation['seed']} {draw} {place} {own}"))
                    for place, own in places.items()
                ]
    return variants


def _by_place(neurons: Sequence[Neuron]) -> dict[_Place, list[int]]:
    found = defaultdict(list)
    for one in neurons:
        found[one.layer, one.position].append(one.neuron)
    return {place: sorted(own) for place, own in found.items()}


def _shuffled(neurons: list[int], seed: str) -> list[int]:
    return random.Random(seed).sample(sorted(neurons), len(neurons))


@dataclass(frozen=True, kw_only=True, eq=False)
class _StandIn(Ablate):
    """Ablates as many neurons as `group` has, rescaled to move the MLP's output as far as ablating `group` would.

    At each token they are the first in `order` that the ablation changes, since a silent ReLU cannot be rescaled.
    """

    group: list[int]
    order: list[int] = field(repr=False)
    W_out: Tensor = field(repr=False)

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        positions, ablated = super()._values(call)
        order = torch.tensor(self.order)

        def rescaled(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
            change = (ablated(acts, layer, indices) - acts).to(self.W_out)
            drawn = order[(change[:, order] == 0).argsort(dim=1, stable=True)[:, : len(self.group)]]
            ours = change.gather(1, drawn)
            output = einsum(ours, self.W_out[drawn], "token k, token k d_model -> token d_model")
            wanted = (change[:, self.group] @ self.W_out[self.group]).norm(dim=1, keepdim=True)
            found = output.norm(dim=1, keepdim=True)
            ours = torch.where(found > 0, wanted / found, 0) * ours
            return acts + torch.zeros_like(change).scatter(1, drawn, ours).to(acts)

        return positions, rescaled
