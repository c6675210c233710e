"""`attribute`: screen every head or neuron with one backward pass, then patch the best of them exactly."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.hooks import TokenIndex, Write
from interp.engine.model import Model
from interp.engine.runner import run_record
from interp.engine.sites import HEAD_SITES, NEURON_SITES, Layers, check_layers, check_site, site_shape
from interp.engine.tokens import At, Format
from interp.errors import InputError, check_choice, check_count
from interp.patching.contrast import Contrast, cases
from interp.patching.writes import Donors, Positions, confined
from interp.results import intervals
from interp.results.charts import Dots, Heatmap
from interp.results.result import Result
from interp.tasks.arithmetic.pairs import Pair, as_pairs


def attribute(
    model: Model,
    pairs: Iterable[Pair],
    *,
    site: str = "z",
    layers: Layers = None,
    at: At = "all",
    top: int = 16,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Attribution patching, for heads (`site="z"`) or neurons (`site="post"`).

    The `estimate` is the first-order approximation of `sweep`'s effect. It misses effects that saturate, so
    the `top` units by its size are also patched exactly. The table holds those, `tables["screen"]` holds every
    estimate, and `meta["agreement"]` compares the two.
    """
    listed = as_pairs(pairs)
    found = cases(model, listed, format)
    site = check_choice("site", check_site(model, site), (*HEAD_SITES, *NEURON_SITES))
    unit, n_units = "head" if site in HEAD_SITES else "neuron", site_shape(model, site)[0]
    chosen = check_layers(model, site, layers)
    top = min(check_count("top", top, 10_000), n_units * len(chosen))

    contrasts = list(Contrast.batches(model, found, 8, "logit-diff", False, min_gap))
    used = sum(len(contrast.kept) for contrast in contrasts)
    estimates = torch.stack([_estimates(c, site, chosen, at, n_units) for c in contrasts]).sum(0) / used
    screen = pd.DataFrame(
        {
            "layer": np.repeat(chosen, n_units),
            unit: np.tile(range(n_units), len(chosen)),
            "estimate": estimates.flatten().double(),
        }
    )
    best = screen.loc[screen.estimate.abs().nlargest(top).index]
    units = list(zip(best.layer.tolist(), best[unit].tolist(), strict=True))

    exact = []
    for contrast in contrasts:
        positions = contrast.positions(at)
        donors = contrast.donors(site, tuple(sorted({layer for layer, _ in units})), positions)
        variants = [[confined(site, layer, positions, donors.at(layer), units=[i])] for layer, i in units]
        exact.append(contrast.scores(variants)[..., 0])
    effects = torch.cat(exact, dim=1).numpy()
    table = pd.DataFrame(
        {"site": site, "layer": layer, unit: i, "name": f"layer {layer}, {unit} {i}", "n": used, "estimate": estimate}
        | intervals.mean("effect", row, seed=seed)
        for (layer, i), estimate, row in zip(units, best.estimate, effects, strict=True)
    ).sort_values("effect", ascending=False, key=abs)
    indices = [contrast.cases[p].index for contrast in contrasts for p in contrast.kept]
    by_pair = pd.DataFrame(
        {"layer": layer, unit: i, "pair": index, "effect": effect}
        for (layer, i), row in zip(units, effects.tolist(), strict=True)
        for index, effect in zip(indices, row, strict=True)
    )
    varied = table.estimate.nunique() > 1 and table.effect.nunique() > 1
    agreement = {
        "correlation": float(table.estimate.corr(table.effect)) if varied else None,
        "largest_error": float((table.estimate - table.effect).abs().max()),
    }
    counts = {"n": used, "left_out": len(listed) - used, "at": at, "min_gap": min_gap, "seeds": [seed]}
    labels = {"effect": "patched exactly", "estimate": "attribution estimate", "axis": "effect (1 as the source)"}
    charts = [
        Dots(x="effect", beside=["estimate"], y="name", title=f"The {unit}s with the largest estimates", labels=labels),
        *([Heatmap(name="screen", table="screen", y=unit, value="estimate", labels=labels)] * (unit == "head")),
    ]
    meta = run_record(model, [found[0].source]) | counts | {"agreement": agreement}
    return Result("attribution", table, meta, {"screen": screen, "pairs": by_pair}, charts)


def _estimates(
    contrast: Contrast, site: str, layers: tuple[int, ...], at: At, n_units: int
) -> Float[Tensor, "layer unit"]:
    """The slope of the summed effect in how much of each unit is patched, where none is."""
    positions = contrast.positions(at)
    if not any(positions):
        raise InputError(f"{at!r} comes after the token at which the answers differ, so it cannot affect it.")
    donors = contrast.donors(site, layers, positions)
    with torch.enable_grad():
        shares = torch.zeros(len(layers), n_units, requires_grad=True)
        writes = [_blend(site, layer, positions, donors, shares[i]) for i, layer in enumerate(layers)]
        return torch.autograd.grad(contrast.scores([writes], grad=True)[..., 0].sum(), shares)[0]


def _blend(site: str, layer: int, positions: Positions, donors: Donors, share: Float[Tensor, "unit"]) -> Write:
    def new(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
        weight = share.to(acts)[:, None] if site in HEAD_SITES else share.to(acts)
        return acts + weight * (donors.at(layer)(acts, indices) - acts.detach())

    return confined(site, layer, positions, new)
