"""`logit_attribution`: what each component writes straight to the logit difference."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import ModelError
from interp.engine.direct_effects import direct_effects
from interp.engine.runner import run_record
from interp.models.model import Model, architecture_of
from interp.models.precision import is_half
from interp.patching.circuits.components import Component, component_table, effect_charts
from interp.patching.effects import Scale, align_pairs, scaled_batches
from interp.results import intervals
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tokenization.positions import Format

_PAIRS_AT_ONCE = 32


@checked
def logit_attribution(
    model: Model, pairs: Iterable[Pair], *, min_gap: float = 0.1, seed: int = 0, **format: Unpack[Format]
) -> Result:
    """The direct effect of the embedding, each head and each MLP on the logit difference between a pair's answers.

    The columns `base` and `source` have what a component adds, in each run, to the source's answer's logit less the
    base's, with the final norm's scale held at its value in that run. The `effect` is their difference, as a share of
    the whole way from base to source, so the effects sum to 1. An attention layer's bias has a row if it is not zero.
    The final norm's and the unembedding's have none: they are the same in both runs.

    What a component does through later ones is not counted, however much it matters: `sweep` has the total. The two
    runs' scales differ, so even a component that writes the same in both has a small effect.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems, or of prompts with answers, that align token for token. The logits
            are read at the first token in which the answers differ.
        min_gap: Pairs whose two logit differences are within this are left out, and counted in `meta`.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    aligned = align_pairs(model, listed, "logit-diff", format)
    batches = list(scaled_batches(model, aligned, "logit-diff", min_gap, _PAIRS_AT_ONCE))
    scales = [scale for batch in batches for scale in batch]
    found = [_in_both_runs(model, batch) for batch in batches]
    added = {component: torch.cat([batch[component] for batch in found], dim=1) for component in found[0]}
    gaps = torch.tensor([scale.end - scale.start for scale in scales])
    _check_sum(model, torch.stack(list(added.values())), gaps)

    given, rows, by_pair = [scale.pair.given for scale in scales], [], []
    for component, (base, source) in added.items():
        if component.kind == "bias" and not base.any():
            continue
        effects = ((source - base) / gaps).tolist()
        means = {"base": float(base.mean()), "source": float(source.mean())}
        rows.append((component, {"n": len(effects)} | intervals.mean("effect", effects, pairs=given) | means))
        by_pair += [(component, {"pair": s.pair.index, "effect": e}) for s, e in zip(scales, effects, strict=True)]
    table = component_table(rows)
    meta = run_record(model, [aligned[0].source]) | {"n": len(scales), "left_out": len(listed) - len(scales)}
    meta |= {"min_gap": min_gap, "seeds": [seed]}
    charts = effect_charts(table, f"Direct effects on the logit difference, mean of {len(scales)} pairs")
    return Result("logit-attribution", table, meta, {"pairs": component_table(by_pair)}, charts)


def _in_both_runs(model: Model, batch: Sequence[Scale]) -> dict[Component, Float[Tensor, "2 pair"]]:
    pairs = [scale.pair for scale in batch]
    both = [pair.base for pair in pairs] + [pair.source for pair in pairs]
    tokens = torch.tensor([pair.tokens for pair in pairs] * 2)
    effects = direct_effects(model, both, [pair.slot for pair in pairs] * 2, tokens)
    added = {Component(0, "embedding"): effects.embedding}
    for layer, heads in enumerate(effects.heads, start=1):
        added |= {Component(layer, "head", head): values for head, values in enumerate(heads)}
        added[Component(layer, "bias")] = effects.biases[layer - 1]
        if len(effects.mlps):
            added[Component(layer, "mlp")] = effects.mlps[layer - 1]
    return {component: values.reshape(2, -1) for component, values in added.items()}


def _check_sum(model: Model, added: Float[Tensor, "component 2 pair"], gaps: Float[Tensor, "pair"]) -> None:
    """The gaps are measured on the logits themselves, so this shows whatever the components leave out."""
    base, source = added.sum(0)
    rounding = (1e-2 if is_half(model) else 1e-4) * added.abs().sum((0, 1))
    if not ((source - base - gaps).abs() <= rounding).all():
        raise ModelError(
            f"the embedding, heads and MLPs of {architecture_of(model)} do not add up to its logit difference. An "
            "edit or a hook on the residual stream, on attn_out or on the logits belongs to none of them. With no such "
            "edit, the architecture is the cause: use patching.path_patch, with freeze_mlps=True."
        )
