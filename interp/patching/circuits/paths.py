"""`path_patch`: the effect of a component along chosen paths only (Wang et al., "Interpretability in the Wild")."""

from collections.abc import Callable, Iterable
from typing import Any, Unpack

import torch
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.engine.runner import run_record
from interp.models.model import Model
from interp.models.sites import Layers
from interp.patching.circuits.components import component_table, effect_charts
from interp.patching.circuits.path_ends import Selection, choose_receivers, choose_senders
from interp.patching.circuits.path_runs import PathRuns
from interp.patching.effects import align_pairs, check_own_metric, scaled_batches
from interp.results import intervals
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tokenization.positions import At, Format, as_positions

_PAIRS_AT_ONCE = 16


@checked
def path_patch(
    model: Model,
    pairs: Iterable[Pair],
    *,
    to: Selection = "logits",
    at: At = "slot",
    senders: Selection = "head",
    layers: Layers = None,
    freeze_mlps: bool = False,
    metric: Callable[[Tensor, Any, Any], Tensor | float] | None = None,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Patch each sender in turn, and let only the receivers see it.

        path_patch(model, pairs, to=[("q", 10, 9), ("q", 11, 0)], at="last")

    The base runs with the sender's output from the source, while every other head keeps the base's output. What then
    reaches the receivers is written into a plain run of the base, in which everything after them recomputes. The
    `effect` is on `sweep`'s scale. `change` is the same before scaling, and `meta` has the scale's mean ends, as `base`
    and `source`.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token.
        to: `logits`, or one or more receivers, which are patched together: `("q", layer, head)`, the same with `k` or
            `v`, or `("mlp", layer)`. With no head, every head of the layer receives. A head is always a query head:
            the others that share its keys and values do not see the patch.
        at: The positions at which the sender is patched. Since heads are held, a path reaches its receiver at the
            same position. `slot` is as in `sweep`.
        senders: `head`, `mlp`, `embedding`, or particular ones, such as `("head", 8, 3)` or `("mlp", 4)`, or a list of
            any of these. Those that come after every receiver are left out.
        layers: Only the senders in these layers.
        freeze_mlps: Hold the MLPs at the base's output too, which leaves only the residual stream as a path.
        metric: For prompts that have no answers, a `metric(logits, base, source)` as in `sweep`.
        min_gap: Pairs whose two ends of the scale are within this are left out, and counted in `meta`.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    at = at if isinstance(at, str | int) else as_positions(at)
    aligned = align_pairs(model, listed, metric or "logit-diff", format)
    check_own_metric(metric, aligned)
    receivers = choose_receivers(model, to)
    sending = choose_senders(model, senders, layers, receivers)
    if not any(pair.positions(at) for pair in aligned):
        raise InputError(f"{at!r} comes after the token at which the answers differ, so it cannot affect it.")
    if not receivers and not any(pair.slot in pair.positions(at) for pair in aligned):
        raise InputError(f"with heads held, no path leads from {at!r} to the logits that are read. Use at='slot'.")

    scales, found = [], []
    for batch in scaled_batches(model, aligned, metric or "logit-diff", min_gap, _PAIRS_AT_ONCE):
        scales += batch
        found.append(PathRuns(model, batch, at, receivers, freeze_mlps).effects(sending))
    gaps = torch.tensor([scale.end - scale.start for scale in scales])

    given, rows, by_pair = [scale.pair.given for scale in scales], [], []
    for sender, effects in zip(sending, torch.cat(found, dim=1), strict=True):
        row = {"position": str(at), "n": len(scales)} | intervals.mean("effect", effects, pairs=given)
        rows.append((sender, row | intervals.mean("change", effects * gaps, prefix="change_", pairs=given)))
        by_pair += [(sender, {"pair": s.pair.index, "effect": float(e)}) for s, e in zip(scales, effects, strict=True)]
    table, target = component_table(rows), "; ".join(map(str, receivers)) or "the logits"
    meta = run_record(model, [aligned[0].source]) | {"to": target, "at": at, "freeze_mlps": freeze_mlps}
    meta |= {"n": len(scales), "left_out": len(listed) - len(scales), "min_gap": min_gap, "seeds": [seed]}
    meta |= {"base": sum(s.start for s in scales) / len(scales), "source": sum(s.end for s in scales) / len(scales)}
    charts = effect_charts(table, f"Paths to {target}, mean of {len(scales)} pairs")
    return Result("path-patching", table, meta, {"pairs": component_table(by_pair)}, charts)
