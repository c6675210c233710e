"""`logit_attribution`: what each component adds directly to the logit difference."""

from collections.abc import Iterable
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import ModelError
from interp.engine.direct_effects import DirectEffects, direct_effects
from interp.engine.runner import run_provenance
from interp.models.model import Model, architecture_of
from interp.models.precision import is_half
from interp.patching.circuits.components import Component, component_table, effect_charts
from interp.patching.pairs import AlignedPair, align_pairs, scaled_batches
from interp.results import intervals
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tokenization.positions import Format

_PAIRS_AT_ONCE = 32


@checked
def logit_attribution(
    model: Model, pairs: Iterable[Pair], *, min_gap: float = 0.1, seed: int = 0, **format: Unpack[Format]
) -> Result:
    """Measure the direct effect of the embedding, each head and each MLP on a pair's logit difference.

    The logit difference is the logit of the source's answer minus that of the base's. The columns `base` and `source`
    give what a component adds to it in each run, with the final norm's scale held at its value in that run. The
    `effect` is their difference as a share of the whole gap between the runs, so the effects sum to 1. An attention
    layer's bias has a row if it is not zero. The final norm's and the unembedding's biases have none, since they are
    the same in both runs.

    What a component does through later components is not counted: `sweep` gives the total effect. The norm's scale
    differs between the runs, so even a component that writes the same in both has a small effect.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems, or of prompts with answers, that align token for token. The logits
            are read at the first token in which the answers differ.
        min_gap: A pair is left out, and counted in `meta`, if its base and source score within this of each other.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    aligned = align_pairs(model, listed, "logit-diff", format)
    batches = list(scaled_batches(model, aligned, min_gap, _PAIRS_AT_ONCE))
    used = [pair for batch in batches for pair in batch]
    by_batch = [_added_in_both_runs(model, batch) for batch in batches]
    added = {component: torch.cat([batch[component] for batch in by_batch], dim=1) for component in by_batch[0]}
    gaps = torch.tensor([pair.end - pair.start for pair in used])
    check_sum(model, torch.cat([torch.stack([-base, source]) for base, source in added.values()]), gaps)

    given, rows, by_pair = [pair.given for pair in used], [], []
    for component, (base, source) in added.items():
        if component.kind == "bias" and not base.any():
            continue
        effects = ((source - base) / gaps).tolist()
        means = {"base": float(base.mean()), "source": float(source.mean())}
        rows.append((component, {"n": len(used)} | intervals.mean("effect", effects, pairs=given) | means))
        by_pair += [(component, {"pair": p.index, "effect": e}) for p, e in zip(used, effects, strict=True)]
    table = component_table(rows)
    meta = run_provenance(model, [pair.source for pair in aligned])
    meta |= {"n": len(used), "left_out": len(listed) - len(used), "min_gap": min_gap, "seeds": [seed]}
    charts = effect_charts(table, f"Direct effects on the logit difference, mean of {len(used)} pairs")
    return Result("logit-attribution", table, meta, {"pairs": component_table(by_pair)}, charts)


def _added_in_both_runs(model: Model, pairs: list[AlignedPair]) -> dict[Component, Float[Tensor, "2 pair"]]:
    both = [pair.base for pair in pairs] + [pair.source for pair in pairs]
    tokens = torch.tensor([pair.tokens for pair in pairs] * 2)
    added = by_component(direct_effects(model, both, [pair.slot for pair in pairs] * 2, tokens))
    return {component: values.reshape(2, -1) for component, values in added.items()}


def by_component(effects: DirectEffects) -> dict[Component, Float[Tensor, "prompt"]]:
    """The effects of the embedding and of the blocks' parts, in the order in which they write."""
    added = {Component(0, "embedding"): effects.embedding}
    for layer, heads in enumerate(effects.heads, start=1):
        added |= {Component(layer, "head", head): values for head, values in enumerate(heads)}
        added[Component(layer, "bias")] = effects.biases[layer - 1]
        if len(effects.mlps):
            added[Component(layer, "mlp")] = effects.mlps[layer - 1]
    return added


def check_sum(model: Model, terms: Float[Tensor, "term prompt"], totals: Float[Tensor, "prompt"]) -> None:
    """Refuse a decomposition that does not add up to the totals, which are measured on the logits themselves."""
    rounding = (1e-2 if is_half(model) else 1e-4) * terms.abs().sum(0)
    if not ((terms.sum(0) - totals).abs() <= rounding).all():
        raise ModelError(
            f"the embedding, heads and MLPs of {architecture_of(model)} do not add up to its logit difference. An "
            "edit or a hook on the residual stream, on attn_out or on the logits belongs to none of them. With no such "
            "edit, the architecture is the cause: use patching.path_patch, with freeze_mlps=True."
        )
