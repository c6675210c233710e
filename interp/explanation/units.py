"""Neurons and saved directions: what knocking each out does to the answer, and each one's operand plots."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError
from interp.core.storage import PathLike
from interp.engine.capture import capture
from interp.engine.checks.sites import check_layers
from interp.engine.neurons import as_neurons, capture_neurons
from interp.engine.runner import run_provenance
from interp.explanation.feeding import HERE, Fed
from interp.explanation.patches import Patch, Patcher
from interp.models.model import Model
from interp.patching.edits.applying import CheckedEdit
from interp.patching.edits.directions import Direction
from interp.patching.edits.kinds import Ablate
from interp.patching.neurons.groups import knockout_variants
from interp.patching.neurons.ranking import top_neurons
from interp.results.result import Result
from interp.results.tensors import check_same_model
from interp.tasks.arithmetic.places import PLACES, digit_of
from interp.tasks.prompts import split_key
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded

_CANDIDATES, _SHOWN = 24, 4
NEURON, GROUP, DIRECTION = "neuron", "saved group", "saved direction"


@dataclass
class Units:
    """What the neurons and the directions add to an explanation."""

    patches: dict[tuple[str, str], Patch] = field(default_factory=dict)
    plots: list[pd.DataFrame] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def saved_neurons(model: Model, prompt: Encoded, given: Result | PathLike | None) -> pd.DataFrame | None:
    """The table of a saved result, which must be of this model and, for a problem, of this way of asking."""
    if given is None:
        return None
    result = given if isinstance(given, Result) else Result.load(given)
    if result.table.empty or not {"layer", "neuron", "position"} <= set(result.table):
        raise InputError(
            f"the result {result.name!r} has no neurons. Give one of the study neurons, or of top_neurons."
        )
    _check_alike("list of neurons", result.meta, run_provenance(model, [prompt]))
    as_neurons(model, result.table, HERE)
    return result.table


def saved_directions(
    model: Model, prompt: Encoded, given: Iterable[Direction | PathLike] | Direction | PathLike
) -> dict[str, Direction]:
    """The directions by name, which for a file is the file's."""
    found: dict[str, Direction] = {}
    for one in [given] if isinstance(given, Direction | str | os.PathLike) else given:
        name, direction = (one.name, one) if isinstance(one, Direction) else (Path(str(one)).stem, Direction.load(one))
        _check_alike("direction", direction.meta, run_provenance(model, [prompt]))
        CheckedEdit(model, Ablate(site=_site(direction), layers=None, subspace=direction))
        found[f"{name} ({len(found) + 1})" if name in found else name] = direction
    return found


def _check_alike(what: str, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    check_same_model(what, saved, now)
    for key in ("template", "chat") if saved.get("template") and now["template"] else ():
        if saved[key] != now[key]:
            raise InputError(f"this {what} was found with {key}={saved[key]!r}. Explain the problem with that {key}.")


def _site(direction: Direction) -> str:
    return str(direction.meta.get("site", "resid_post"))


def _lacking(patcher: Patcher, at: Any) -> str:
    """Which prompt lacks a saved position, in words. It is empty if none does."""
    for fed in encode(patcher.focus.model, [patcher.focus.subject, *patcher.similar.references]):
        try:
            fed.positions(at)
        except InputError:
            return f"{cast(Fed, fed.source).given}, with the answer that is fed in, has no position {at!r}"
    return ""


def add_neurons(units: Units, patcher: Patcher, saved: pd.DataFrame | None) -> pd.DataFrame:
    """Add the neurons that move the logit difference most, and any saved groups. Return all that were knocked out."""
    focus, model = patcher.focus, patcher.focus.model
    options: dict[str, Any] = {"at": HERE, "top": _CANDIDATES, "metric": focus.logit_difference, **patcher.ablation}
    table = top_neurons(model, [focus.subject], **options).table[["layer", "neuron", "name", "estimate", "effect"]]
    table = table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
    shown = table[table.effect != 0].head(_SHOWN)
    strongest = as_neurons(model, shown, HERE) if len(shown) else []
    members = {(NEURON, str(one)): [one] for one in strongest}

    notes = [""] * len(strongest)
    if saved is not None:
        lacking = {at: _lacking(patcher, at) for at in saved.position.unique().tolist()}
        here = [at for at in lacking if not lacking[at] and focus.position in focus.encoded.positions(at)]
        known = saved[saved.position.isin(here)]
        notes = [_about(known[(known.layer == one.layer) & (known.neuron == one.neuron)]) for one in strongest]
        for name, own in saved.groupby("group", sort=False) if "group" in saved else ():
            if reason := max(own.position.map(lacking)):
                units.notes.append(f"The saved group {name} is left out: {reason}.")
            else:
                members[GROUP, f"{name} ({len(own)})"] = as_neurons(model, own, HERE)
    if not members:
        return table

    by_name, spared = {name: own for (_, name), own in members.items()}, as_neurons(model, table, HERE)
    spared += [] if saved is None else as_neurons(model, saved, HERE)
    ablation = patcher.ablation | {"seed": patcher.seed}
    edits = knockout_variants(model, [focus.subject], by_name, spared, ablation, draws=1)
    units.patches |= {key: (edits[key[1], "value", 1], edits.get((key[1], "matched", 1))) for key in members}
    if strongest and patcher.similar.cells:
        values = capture_neurons(model, patcher.similar.cells.values(), strongest)
        units.plots += [_plots(patcher, str(one), notes[i], values[:, i]) for i, one in enumerate(strongest)]
    return table


def _about(saved: pd.DataFrame) -> str:
    """What a saved result says of one neuron."""
    if saved.empty:
        return "Not among the saved neurons at this position."
    if "rule" not in (row := saved.iloc[0]):
        return "Among the saved neurons."
    return "It matched no rule." if row.rule == "none" else f"Its rule: {row.rule} (held-out R² {row.r2:.2f})."


def add_direction(units: Units, patcher: Patcher, name: str, direction: Direction) -> None:
    """Add a direction at its own position, and at the layer where removing it does the answer most harm."""
    focus, model, site = patcher.focus, patcher.focus.model, _site(direction)
    position = direction.meta.get("at", "last")
    if reason := _lacking(patcher, position):
        units.notes.append(f"The direction {name} is left out: {reason}.")
        return
    inner = [layer for layer in direction.layers if layer < model.cfg.n_layers or site != "resid_post"]
    layers = check_layers(model, site, inner or direction.layers)
    edits = [Ablate(site=site, layers=k, at=position, subspace=direction, **patcher.ablation) for k in layers]
    probabilities = [outcome["probability"] for outcome in patcher.outcomes([[edit] for edit in edits])]
    best = probabilities.index(min(probabilities))
    layer, label = layers[best], f"{name}, at {position} and layer {layers[best]}"
    units.patches[DIRECTION, label] = patcher.with_control(edits[best])
    if len(layers) > 1:
        units.notes.append(f"For the direction {name}, layer {layer} is the most harmful of {len(layers)} tried.")
    if split_key(focus.prompt.source) in direction.fitted_on:
        units.notes.append(
            f"The direction {name} was fitted on this prompt's group, so this is no held-out test of it."
        )

    if (cells := patcher.similar.cells) and patcher.similar.references:
        prompts = [*cells.values(), *patcher.similar.references]
        reader = (direction.basis if direction.reader is None else direction.reader)[direction.layers.index(layer), 0]
        values = capture(model, prompts, at=position, site=site, layers=layer).layer(layer) @ reader.float()
        note = "The projection" + " on its first vector" * (direction.rank > 1) + ", less its mean over other problems."
        units.plots.append(_plots(patcher, label, note, values[: len(cells)] - values[len(cells) :].mean()))


def _plots(patcher: Patcher, name: str, note: str, values: Float[Tensor, "cell"]) -> pd.DataFrame:
    problem: Any = patcher.focus.prompt.source
    return pd.DataFrame(
        {"name": name, "note": note, "place": PLACES[place], "x": x, "y": y, "activation": value}
        | {"is_explained": (x, y) == (digit_of(problem.a, place), digit_of(problem.b, place))}
        for (place, x, y), value in zip(patcher.similar.cells, values.tolist(), strict=True)
    )
