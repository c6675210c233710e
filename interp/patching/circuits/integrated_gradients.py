"""Scoring heads and MLPs, by position, with integrated gradients (Hanna et al., "Have Faith in Faithfulness")."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError
from interp.core.progress import each
from interp.engine.checks.site_checks import sublayers
from interp.engine.logits import Readout
from interp.models.hooks import TokenIndex, Write, differentiating
from interp.models.model import Model
from interp.patching.circuits.components import heads_and_mlps
from interp.patching.circuits.faithfulness import ScaledPairs
from interp.patching.circuits.nodes import EVERYWHERE, Node
from interp.patching.edits.applying import partial_write
from interp.patching.edits.sources import NewValues, source_values
from interp.patching.effects import Scale
from interp.tokenization.positions import Positions

_PAIRS_AT_ONCE = 8


def node_scores(pairs: ScaledPairs, by_position: bool, steps: int) -> dict[Node, float]:
    """Each node's change in output from base to source, times the effect's gradient there, as a mean over the pairs.

    The gradient is the mean over `steps` points on the line between the two prompts' embeddings.
    """
    labels = pairs.labels if by_position else [[EVERYWHERE] * len(own) for own in pairs.labels]
    names = list(dict.fromkeys(label for own in labels for label in own))
    columns = [[names.index(own[i]) for i in at] for own, at in zip(labels, pairs.positions, strict=True)]
    sums = []
    for first in each("scoring nodes", range(0, len(labels), _PAIRS_AT_ONCE)):
        some = slice(first, first + _PAIRS_AT_ONCE)
        sums.append(_summed(pairs.model, pairs.scales[some], pairs.positions[some], columns[some], len(names), steps))
    means = torch.stack(sums).sum(0).flatten(0, 1) / len(labels)
    return {
        Node(*component, name): score
        for component, row in zip(heads_and_mlps(pairs.model), means.tolist(), strict=True)
        for name, score in zip(names, row, strict=True)
    }


def _summed(
    model: Model, batch: Sequence[Scale], positions: Positions, columns: Positions, n_columns: int, steps: int
) -> Float[Tensor, "layer unit column"]:
    """A layer's units are its heads and then any MLP. `columns` says which each of the `positions` counts towards."""
    sites, pairs = sublayers(model), [scale.pair for scale in batch]
    bases, sources = [pair.base for pair in pairs], [pair.source for pair in pairs]
    ends: Mapping[str, list[NewValues]] = {
        site: [source_values(model, side, site, layers, positions) for side in (bases, sources)]
        for site, layers in {"resid_post": (0,), **sites}.items()
    }

    def change(site: str, acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
        in_base, in_source = (end(acts, layer, indices) for end in ends[site])
        return in_source - in_base

    with differentiating(model):
        # Each node adds this share of its change. At a share of zero, the slope in it is the product that is wanted.
        n_heads = model.cfg.n_heads
        shares = torch.zeros(model.cfg.n_layers, n_heads + ("mlp_out" in sites), n_columns, requires_grad=True)

        def with_share(site: str, acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
            share = shares[layer - 1, :, [columns[p][nth] for p, nth in indices]].T.to(acts)
            weight = share[:, :n_heads, None] if site == "z" else share[:, n_heads:]
            return acts + weight * change(site, acts, layer, indices)

        def embedding_at(fraction: float) -> Write:
            def blend(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
                return acts + fraction * change("resid_post", acts, layer, indices)

            return partial_write("resid_post", 0, positions, blend)

        probes = [partial_write(site, k, positions, partial(with_share, site)) for site in sites for k in sites[site]]
        readout = Readout(model, bases, [pair.reads for pair in pairs], reuse=True)
        slopes = []
        for step in range(steps):
            variant = [embedding_at((step + 0.5) / steps), *probes]
            (effects,) = readout.scores(lambda logits, p: batch[p].score(logits[0])[0], [variant], grad=True)
            total = torch.stack(effects).sum()
            if not total.requires_grad:
                raise InputError("this metric has no gradient. Return a tensor that is computed from the logits.")
            slopes.append(torch.autograd.grad(total, shares)[0])
    return torch.stack(slopes).mean(0)
