"""`attribute`: screen every head, neuron or latent with one backward pass, then patch the best of them exactly."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import check_choice, check_count
from interp.engine.checks.sites import check_layers, check_site
from interp.engine.logits import Readout
from interp.engine.runner import run_provenance
from interp.models.dictionary import LATENTS
from interp.models.hooks import TokenIndex, differentiating
from interp.models.model import Model
from interp.models.sites import HEAD_SITES, NEURON_SITES, Layers, Site, site_shape
from interp.patching.edits.applying import partial_write
from interp.patching.edits.kinds import patch_from
from interp.patching.edits.sources import source_values
from interp.patching.pairs import (
    AlignedPair,
    align_for_effect,
    effect_gradient,
    measure_effects,
    scaled_batches,
    too_late,
)
from interp.results import intervals
from interp.results.figures.charts import Chart, Dots, Heatmap
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tokenization.positions import At, Format

_PAIRS_AT_ONCE = 8


@checked
def attribute(
    model: Model,
    pairs: Iterable[Pair],
    *,
    site: Site = "z",
    layers: Layers = None,
    at: At = "all",
    top: int = 16,
    metric: Callable[[Tensor, Any, Any], Tensor] | None = None,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Estimate the effect of every head, neuron or latent by attribution patching, and patch the largest exactly.

    The `estimate` is the first-order approximation of `sweep`'s effect, and misses effects that saturate. The table
    holds the units that were also patched exactly, `tables["screen"]` holds every estimate, and `meta["agreement"]`
    compares the two. The units are chosen on the pairs that score them, so their intervals are widened to hold for
    every screened unit at once. Patching them on other pairs gives narrower intervals.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token.
        site: A site of heads, such as `z`, or of neurons, such as `post`. A dictionary's `latents` are numbered in
            the column `neuron`.
        layers: One layer, several, or by default all.
        at: The positions, which are patched together. `slot` is the answer position, as in `sweep`.
        top: The number of units to patch exactly.
        metric: For prompts that have no answers, a differentiable `metric(logits, base, source)` as in `sweep`.
        min_gap: A pair is left out, and counted in `meta`, if its base and source score within this of each other.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    aligned = align_for_effect(model, listed, metric, format)
    site = check_choice("site", check_site(model, site), (*HEAD_SITES, *NEURON_SITES, LATENTS))
    unit = "head" if site in HEAD_SITES else "neuron"
    noun, n_units = "latent" if site == LATENTS else unit, site_shape(model, site)[0]
    chosen = check_layers(model, site, layers, editing=True)
    check_count("top", top, 10_000)

    batches = list(scaled_batches(model, aligned, min_gap, _PAIRS_AT_ONCE))
    used = [pair.index for batch in batches for pair in batch]
    with differentiating(model):
        estimates = torch.stack([_estimates(model, batch, site, chosen, at) for batch in batches]).sum(0) / len(used)
    screen = pd.DataFrame(product(chosen, range(n_units)), columns=["layer", unit])
    screen["estimate"] = estimates.flatten().double().numpy()
    best = screen.loc[screen.estimate.abs().nlargest(top).index]
    units = list(zip(best.layer.tolist(), best[unit].tolist(), strict=True))
    exact = torch.cat([_exact_effects(model, batch, site, units, at) for batch in batches], dim=1)
    effects, _, sizes = exact.unbind(-1)

    given, among = [listed[i] for i in used], len(screen) if top < len(screen) else 1
    rows, by_pair = [], []
    for (layer, i), estimate, each, size in zip(units, best.estimate, effects.tolist(), sizes, strict=True):
        key = {"layer": layer, unit: i}
        row = {"site": site, **key, "name": f"layer {layer}, {noun} {i}", "n": len(used), "estimate": estimate}
        row |= intervals.mean("effect", each, pairs=given, among=among)
        rows.append(row | {"patch_size": float(size.mean())})
        by_pair += [key | {"pair": index, "effect": effect} for index, effect in zip(used, each, strict=True)]
    table = pd.DataFrame(rows).sort_values("effect", ascending=False, key=abs, ignore_index=True)
    meta = run_provenance(model, [pair.source for pair in aligned], written=[site])
    meta |= {"n": len(used), "left_out": len(listed) - len(used), "at": at}
    meta |= {"min_gap": min_gap, "seeds": [seed], "agreement": _agreement(table)}
    return Result("attribution", table, meta, {"screen": screen, "pairs": pd.DataFrame(by_pair)}, _charts(noun))


def _estimates(
    model: Model, pairs: list[AlignedPair], site: str, layers: tuple[int, ...], at: At
) -> Float[Tensor, "layer unit"]:
    """The gradient of the summed effect in the share of each unit that is patched, at a share of zero."""
    positions = [pair.positions(at) for pair in pairs]
    if not any(positions):
        raise too_late(at)
    from_source = source_values(model, [pair.source for pair in pairs], site, layers, positions)
    shares = torch.zeros(len(layers), site_shape(model, site)[0], requires_grad=True)

    def blend(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
        share = shares[layers.index(layer)].to(acts)
        weight = share[:, None] if site in HEAD_SITES else share
        return acts + weight * (from_source(acts, layer, indices) - acts.detach())

    writes = [partial_write(site, layer, positions, blend) for layer in layers]
    readout = Readout(model, [pair.base for pair in pairs], [pair.reads for pair in pairs])
    return effect_gradient(readout, pairs, writes, shares)


def _exact_effects(
    model: Model, pairs: list[AlignedPair], site: str, units: list[tuple[int, int]], at: At
) -> Float[Tensor, "unit pair 3"]:
    sources, positions = [pair.source for pair in pairs], [pair.positions(at) for pair in pairs]
    variants = [[patch_from(sources, positions, site, layer, [unit])] for layer, unit in units]
    return measure_effects(model, pairs, [pair.base for pair in pairs], variants)


def _agreement(table: pd.DataFrame) -> dict[str, float | None]:
    varied = table.estimate.nunique() > 1 and table.effect.nunique() > 1
    return {
        "correlation": float(table.estimate.corr(table.effect)) if varied else None,
        "largest_error": float((table.estimate - table.effect).abs().max()),
    }


def _charts(unit: str) -> list[Chart]:
    labels = {"effect": "patched exactly", "estimate": "attribution estimate", "axis": "effect (1 as the source)"}
    charts: list[Chart] = [
        Dots(x="effect", beside=["estimate"], y="name", title=f"The {unit}s with the largest estimates", labels=labels)
    ]
    if unit == "head":
        charts.append(Heatmap(name="screen", table="screen", y=unit, value="estimate", labels=labels))
    return charts
