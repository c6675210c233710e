"""Faithfulness, measured exactly: the source runs, and what is outside a circuit writes what it does in the base."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine import options
from interp.engine.logits import Readout
from interp.models.hooks import Write
from interp.models.model import Model
from interp.patching.circuits.nodes import EVERYWHERE, Node, ReplaceNodes, node_positions
from interp.patching.edits.kinds import PerPrompt
from interp.patching.effects import AlignedPair, Scale, scaled_batches
from interp.patching.grid import writes_of_each
from interp.results import intervals

_PAIRS_AT_ONCE = 16

Ablation = tuple[Sequence[Node], bool]
"""Some nodes, and whether it is these that take the base's outputs, or all the others."""


class Effects(NamedTuple):
    """Both are shaped (ablation, pair)."""

    effect: np.ndarray
    is_top: np.ndarray
    """Whether the source's token is the most likely one. NaN if the pairs have no answers."""


class ScaledPairs:
    """The pairs that the model tells apart, with each one's tokens up to its slot."""

    def __init__(
        self, model: Model, pairs: Sequence[AlignedPair], metric: Callable[..., Any] | None, min_gap: float
    ) -> None:
        self.model = model
        batches = scaled_batches(model, pairs, metric or "logit-diff", min_gap, _PAIRS_AT_ONCE)
        self.scales = [scale for batch in batches for scale in batch]
        kept, unedited = [scale.pair for scale in self.scales], not options.altered(model)
        self.labels = [node_positions(pair.source, pair.slot + 1) for pair in kept]
        self.positions = [range(pair.parting if unedited else 0, pair.slot + 1) for pair in kept]  # that can differ

    def effects(self, ablations: Sequence[Ablation]) -> Effects:
        starts = range(0, len(self.scales), _PAIRS_AT_ONCE)
        found = torch.cat([self._batch(slice(first, first + _PAIRS_AT_ONCE), ablations) for first in starts], dim=1)
        return Effects(*found.double().numpy().transpose(2, 0, 1))

    def _batch(self, some: slice, ablations: Sequence[Ablation]) -> Float[Tensor, "ablation pair 2"]:
        scales, at = self.scales[some], PerPrompt(self.positions[some])
        bases, sources = [scale.pair.base for scale in scales], [scale.pair.source for scale in scales]
        variants = [[ReplaceNodes(nodes=nodes, inside=inside, source=bases, at=at)] for nodes, inside in ablations]
        writes = writes_of_each(self.model, sources, variants, edited_sources=True)
        writes = [
            own if inside else [_overwriting(write, nodes, self.labels[some]) for write in own]
            for own, (nodes, inside) in zip(writes, ablations, strict=True)
        ]
        readout = Readout(self.model, sources, [scale.pair.reads for scale in scales])
        rows = readout.scores(lambda logits, p: _score(scales[p], logits[0]), writes, on_cpu=True)
        return torch.stack([torch.stack(row) for row in rows])


def _overwriting(write: Write, nodes: Sequence[Node], labels: Sequence[Sequence[str]]) -> Write:
    """Tell the runner which MLPs are outside the circuit, so that it need not compute them."""
    if write.site != "mlp_out":
        return write
    inside = {node.position for node in nodes if (node.layer, node.component) == (write.layer, "mlp")}
    outside = [
        [i for i in at if not inside & {own[i], EVERYWHERE}] for at, own in zip(write.positions, labels, strict=True)
    ]
    return replace(write, overwrites=outside)


def _score(scale: Scale, logits: Float[Tensor, "slot d_vocab"]) -> Float[Tensor, "2"]:
    effect, tokens = scale.score(logits)[0].float(), scale.pair.tokens
    is_top = logits[0].argmax() == tokens[1] if tokens else torch.full_like(effect, torch.nan)
    return torch.stack([effect, is_top.to(effect)])


def faithfulness_curve(
    pairs: ScaledPairs, circuits: Sequence[Sequence[Node]], candidates: Sequence[Node], draws: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each circuit, beside its controls, and a row for each circuit and pair."""
    rng = random.Random(seed)
    orders = [rng.sample(candidates, len(candidates)) for _ in range(draws)]
    ablations: list[Ablation] = []
    for nodes in circuits:
        drawn = [order[: len(nodes)] for order in orders]
        others = _with_other_heads(nodes, pairs.model.cfg.n_heads, rng)
        ablations += [(nodes, False), (nodes, True), (others, False), (drawn[0], True), *((d, False) for d in drawn)]
    effects, is_top = (np.split(values, len(circuits)) for values in pairs.effects(ablations))

    given, rows, by_pair = [scale.pair.given for scale in pairs.scales], [], []
    for nodes, (kept, removed, other_heads, random_removed, *chance), tops in zip(
        circuits, effects, is_top, strict=True
    ):
        each = {"random": np.mean(chance, axis=0), "other_heads": other_heads, "lost": 1 - removed}
        row = {"nodes": len(nodes), "n": len(kept)} | intervals.mean("faithfulness", kept, pairs=given)
        for name, values in each.items():
            row |= intervals.mean(name, values, prefix=f"{name}_", pairs=given)
        row |= {"best_random": np.mean(chance, axis=1).max(), "lost_to_random": 1 - random_removed.mean()}
        rows.append(row | {"top_token": tops[0].mean()})
        indices = [scale.pair.index for scale in pairs.scales]
        by_pair.append(pd.DataFrame({"nodes": len(nodes), "pair": indices, "faithfulness": kept} | each))
    return pd.DataFrame(rows), pd.concat(by_pair, ignore_index=True)


def _with_other_heads(nodes: Sequence[Node], n_heads: int, rng: random.Random) -> list[Node]:
    """The same MLPs, and at each layer and position as many of the other heads, or all of them if they are fewer."""
    taken = defaultdict(set)
    for node in nodes:
        if node.component == "head":
            taken[node.layer, node.position].add(node.head)
    found = [node for node in nodes if node.component == "mlp"]
    for (layer, position), heads in taken.items():
        rest = [head for head in range(n_heads) if head not in heads]
        found += [Node(layer, "head", head, position) for head in rng.sample(rest, min(len(heads), len(rest)))]
    return found
