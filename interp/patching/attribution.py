"""`attribute`: screen every head or neuron with one backward pass, then patch the best of them exactly."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice, check_count
from interp.engine.checks.site_checks import check_layers, check_site
from interp.engine.logits import Readout
from interp.engine.runner import run_record
from interp.models.hooks import TokenIndex, differentiating
from interp.models.model import Model
from interp.models.sites import HEAD_SITES, NEURON_SITES, Layers, Site, site_shape
from interp.patching.edits.applying import partial_write
from interp.patching.edits.kinds import patch_from
from interp.patching.edits.sources import source_values
from interp.patching.effects import Scale, align_pairs, check_own_metric, measure_effects, scaled_batches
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
    """Attribution patching, for heads or neurons.

    The `estimate` is the first-order approximation of `sweep`'s effect. It misses effects that saturate, so the
    units with the largest are also patched exactly. The table holds those, `tables["screen"]` holds every
    estimate, and `meta["agreement"]` compares the two. The units are chosen on the pairs that score them, so
    their intervals are widened to hold for every screened unit at once. A patch on other pairs gives a narrower one.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token.
        site: A site of heads, such as `z`, or of neurons, such as `post`.
        layers: One layer, several, or by default all.
        at: The positions, which are patched together. `slot` is as in `sweep`.
        top: How many units to patch exactly.
        metric: For prompts that have no answers, a `metric(logits, base, source)` as in `sweep`. It must keep
            its gradient.
        min_gap: Pairs whose two ends of the scale are within this are left out, and counted in `meta`.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    aligned = align_pairs(model, listed, metric or "logit-diff", format)
    check_own_metric(metric, aligned)
    site = check_choice("site", check_site(model, site), (*HEAD_SITES, *NEURON_SITES))
    unit = "head" if site in HEAD_SITES else "neuron"
    n_units = site_shape(model, site)[0]
    chosen = check_layers(model, site, layers, editing=True)
    check_count("top", top, 10_000)

    batches = list(scaled_batches(model, aligned, metric or "logit-diff", min_gap, _PAIRS_AT_ONCE))
    used = [scale.pair.index for batch in batches for scale in batch]
    with differentiating(model):
        estimates = torch.stack([_slopes(model, batch, site, chosen, at) for batch in batches]).sum(0) / len(used)
    screen = pd.DataFrame(
        {
            "layer": np.repeat(chosen, n_units),
            unit: np.tile(range(n_units), len(chosen)),
            "estimate": estimates.flatten().double(),
        }
    )
    best = screen.loc[screen.estimate.abs().nlargest(top).index]
    units = list(zip(best.layer.tolist(), best[unit].tolist(), strict=True))
    exact = torch.cat([_exact_effects(model, batch, site, units, at) for batch in batches], dim=1)
    effects, _, sizes = exact.unbind(-1)

    given, among = [listed[i] for i in used], len(screen) if top < len(screen) else 1
    rows, by_pair = [], []
    for (layer, i), estimate, each, size in zip(units, best.estimate, effects.tolist(), sizes, strict=True):
        key = {"layer": layer, unit: i}
        row = {"site": site, **key, "name": f"layer {layer}, {unit} {i}", "n": len(used), "estimate": estimate}
        row |= intervals.mean("effect", each, pairs=given, among=among)
        rows.append(row | {"patch_size": float(size.mean())})
        by_pair += [key | {"pair": index, "effect": effect} for index, effect in zip(used, each, strict=True)]
    table = pd.DataFrame(rows).sort_values("effect", ascending=False, key=abs, ignore_index=True)
    meta = run_record(model, [aligned[0].source]) | {"n": len(used), "left_out": len(listed) - len(used), "at": at}
    meta |= {"min_gap": min_gap, "seeds": [seed], "agreement": _agreement(table)}
    return Result("attribution", table, meta, {"screen": screen, "pairs": pd.DataFrame(by_pair)}, _charts(unit))


def _slopes(
    model: Model, batch: Sequence[Scale], site: str, layers: tuple[int, ...], at: At
) -> Float[Tensor, "layer unit"]:
    """The slope of the summed effect in how much of each unit is patched, where none is."""
    pairs = [scale.pair for scale in batch]
    positions = [pair.positions(at) for pair in pairs]
    if not any(positions):
        raise InputError(f"{at!r} comes after the token at which the answers differ, so it cannot affect it.")
    from_source = source_values(model, [pair.source for pair in pairs], site, layers, positions)
    shares = torch.zeros(len(layers), site_shape(model, site)[0], requires_grad=True)

    def blend(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
        share = shares[layers.index(layer)].to(acts)
        weight = share[:, None] if site in HEAD_SITES else share
        return acts + weight * (from_source(acts, layer, indices) - acts.detach())

    writes = [partial_write(site, layer, positions, blend) for layer in layers]
    readout = Readout(model, [pair.base for pair in pairs], [pair.reads for pair in pairs])
    (effects,) = readout.scores(lambda logits, p: batch[p].score(logits[0])[0], [writes], grad=True)
    total = torch.stack(effects).sum()
    if not total.requires_grad:
        raise InputError("this metric has no gradient. Return a tensor that is computed from the logits.")
    return torch.autograd.grad(total, shares)[0]


def _exact_effects(
    model: Model, batch: Sequence[Scale], site: str, units: Sequence[tuple[int, int]], at: At
) -> Float[Tensor, "unit pair 3"]:
    pairs = [scale.pair for scale in batch]
    sources, positions = [pair.source for pair in pairs], [pair.positions(at) for pair in pairs]
    variants = [[patch_from(sources, positions, site, layer, [unit])] for layer, unit in units]
    return measure_effects(model, batch, [pair.base for pair in pairs], variants)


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
