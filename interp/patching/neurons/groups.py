"""`ablate_neurons`: knock out groups of neurons, each beside random neurons whose output changes as much."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, check_count, warn
from interp.engine.capture import capture_each
from interp.engine.fast.kernels import to_device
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
    variants |= knockout_variants(model, members, others, spared, kind, draws, seed, format)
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
    members: Mapping[str, Sequence[Neuron]],
    reference: Sequence[AnyPrompt],
    spared: Sequence[Neuron],
    kind: str,
    draws: int,
    seed: int,
    format: Format,
) -> dict[tuple[str, str, int], list[Edit]]:
    """The edits of each group and of its controls, by the group's name, the kind of run and the draw.

    A group has no controls if, at one of its layers, no neuron but the spared ones has any output.
    """
    by_place = {name: _by_place(own) for name, own in members.items()}
    sizes = _output_sizes(model, reference, {place for own in by_place.values() for place in own}, kind, format)
    for one in spared:
        for (layer, _), own in sizes.items():
            own[one.neuron] *= layer != one.layer

    ablation: dict[str, Any] = {"site": "post", "kind": kind, "reference": reference, "seed": seed}
    variants: dict[tuple[str, str, int], list[Edit]] = {}
    for name, places in by_place.items():
        edits = [Ablate(layers=layer, at=where, neurons=own, **ablation) for (layer, where), own in places.items()]
        variants[name, "value", 1] = list(edits)
        if not all(sizes[place].any() for place in places):
            continue
        for run, draw in [("next_largest", 1), *(("matched", draw) for draw in range(1, draws + 1))]:
            variants[name, run, draw] = [
                _control(
                    model, edit, sizes[place], f"{seed} {draw} {place} {edit.neurons}" if run == "matched" else None
                )
                for place, edit in zip(places, edits, strict=True)
            ]
    return variants


def _by_place(neurons: Sequence[Neuron]) -> dict[_Place, list[int]]:
    found = defaultdict(list)
    for one in neurons:
        found[one.layer, one.position].append(one.neuron)
    return {place: sorted(own) for place, own in found.items()}


def _output_sizes(
    model: Model, prompts: Sequence[AnyPrompt], places: set[_Place], kind: str, format: Format
) -> dict[_Place, Float[np.ndarray, "neuron"]]:
    """For each neuron, the mean square of what ablating it removes from the MLP's output."""
    layers, positions = sorted({layer for layer, _ in places}), {where for _, where in places}
    acts = capture_each(model, prompts, positions, site="post", layers=layers, **format)
    sizes = {}
    for layer, where in places:
        own = acts[where].layer(layer).double()
        removed = own if kind == "zero" else own - own.mean(0)
        sizes[layer, where] = (removed.square().mean(0) * output_weights(model, layer).square().sum(1)).numpy()
    return sizes


def _control(model: Model, edit: Ablate, sizes: Float[np.ndarray, "neuron"], seed: str | None) -> "_StandIn":
    """The edit on other neurons that have any output: random ones or, with no seed, the largest."""
    group: Any = edit.neurons
    by_size = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist()
    count = min(len(group), len(by_size))
    drawn = sorted(by_size[:count] if seed is None else random.Random(seed).sample(sorted(by_size), count))
    weights = output_weights(model, edit.layers)  # type: ignore[arg-type]
    return _StandIn(**vars(replace(edit, neurons=drawn)), group=group, ours=weights[drawn], theirs=weights[group])


@dataclass(frozen=True, kw_only=True, eq=False)
class _StandIn(Ablate):
    """Ablates `neurons`, rescaled to move the MLP's output as far as ablating `group` would."""

    group: list[int]
    ours: Tensor = field(repr=False)
    theirs: Tensor = field(repr=False)
    """The output weights of `neurons`, and of `group`."""

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        positions, ablated = super()._values(call)

        def rescaled(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
            change = ablated(acts, layer, indices) - acts
            wanted, found = (
                (change[:, units] @ to_device(weights, acts.device).to(acts)).norm(dim=1, keepdim=True)
                for units, weights in ((self.group, self.theirs), (self.neurons, self.ours))
            )
            return acts + torch.where(found > 0, wanted / found, 0) * change

        return positions, rescaled
