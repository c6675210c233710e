"""`find_circuit`: rank heads and MLPs on some pairs, and measure on others how faithful the best of them are.

The ranking is by integrated gradients (Hanna et al., "Have Faith in Faithfulness"). Faithfulness is measured exactly.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_count, warn
from interp.core.progress import each
from interp.engine.checks.sites import sublayers
from interp.engine.logits import Readout
from interp.engine.runner import run_provenance
from interp.models.hooks import TokenIndex, Write, differentiating
from interp.models.model import Model
from interp.patching.circuits.circuit import EVERYWHERE, Node, ReplaceNodes, check_positions, node_positions
from interp.patching.circuits.components import component_table, heads_and_mlps
from interp.patching.edits.applying import partial_write
from interp.patching.edits.kinds import PerPrompt
from interp.patching.edits.sources import source_values
from interp.patching.pairs import AlignedPair, align_for_effect, effect_gradient, scaled_batches
from interp.patching.variants import variant_writes
from interp.results import intervals
from interp.results.figures.charts import Chart, Curves, Diagram
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import split_key
from interp.tokenization.positions import Encoded, Format

SIZES = (1, 2, 5, 10, 20, 30, 50, 70, 100, 200, 500)

_ROUNDING = 1e-5
"""A score below this share of the largest counts as zero."""

_PAIRS_AT_ONCE, _PAIRS_WITH_GRADIENTS = 16, 8

_NodePatch = tuple[Sequence[Node], bool]
"""Some nodes, and True if they take the base's outputs, or False if all the other heads and MLPs do."""


@checked
def find_circuit(
    model: Model,
    pairs: Iterable[Pair],
    *,
    test: Iterable[Pair],
    sizes: Iterable[int] | None = None,
    target: float = 0.9,
    by_position: bool = True,
    steps: int = 5,
    draws: int = 3,
    metric: Callable[[Tensor, Any, Any], Tensor] | None = None,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Rank heads and MLPs at each position by integrated gradients, and test the highest-ranked circuits exactly.

    The source is the clean prompt, and the base is the corrupted one. The table has a row for each number of `nodes`.
    `faithfulness` is the effect, on `sweep`'s scale, when the source runs and every head and MLP outside the circuit
    takes its output from the base. `lost` is 1 minus the effect when only the circuit takes the base's outputs.
    There are two controls: `random` circuits of the same size, and `other_heads`, which keeps the circuit's MLPs and
    replaces each head by a random one at the same layer and position.

    `tables["ranking"]` has every node's score. `Circuit.from_result` gives a circuit to save or to use as an edit.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token. They rank the nodes, by the
            magnitude of their mean score, and choose the circuit's size.
        test: Held-out pairs, on which every column but `train` is measured. A pair that shares a prompt or a group
            with `pairs` is left out. Only a corrupted base may be shared, or a source that is in every pair.
        sizes: The numbers of nodes to test, by default from 1 to 500. A node whose score is zero is in no circuit,
            so a larger size is cut to the number of nodes that have a score.
        target: The chosen circuit is the smallest whose faithfulness on `pairs` reaches this, or else the largest.
        by_position: If False, a component is one node at all its positions together.
        steps: The number of points between the two prompts' embeddings at which the gradient is taken.
        draws: The number of random circuits of each size. They are drawn from the positions at or after the first
            token in which a pair differs, since an earlier node cannot matter.
        metric: For prompts that have no answers, a differentiable `metric(logits, base, source)` as in `sweep`.
        min_gap: A pair is left out, and counted in `meta`, if its base and source score within this of each other.
        seed: Seeds the random circuits.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    wanted = SIZES if sizes is None else [check_count("each size", size, 10**9) for size in as_list("sizes", sizes)]
    if not target > 0:
        raise InputError(f"target is a faithfulness above 0, such as 0.9, not {target}.")
    check_count("steps", steps, 1000)
    check_count("draws", draws, 1000)
    listed, listed_test = as_pairs(pairs), as_pairs(test)
    ranking_pairs = align_for_effect(model, listed, metric, format)
    test_pairs = _held_out(align_for_effect(model, listed_test, metric, format), ranking_pairs)

    train = [pair for batch in scaled_batches(model, ranking_pairs, min_gap, _PAIRS_AT_ONCE) for pair in batch]
    scores = _node_scores(model, train, by_position, steps)
    ranked = sorted(scores, key=lambda node: -abs(scores[node]))
    n_scored = sum(abs(score) > _ROUNDING * abs(scores[ranked[0]]) for score in scores.values())
    if not n_scored:
        raise InputError("every head and MLP has a score of 0: what tells these pairs apart passes through none.")
    circuits = [ranked[:size] for size in sorted({min(size, n_scored) for size in wanted})]

    in_sample = _patch_nodes(model, train, [(nodes, False) for nodes in circuits])[0].mean(1)
    chosen = next((nodes for nodes, kept in zip(circuits, in_sample, strict=True) if kept >= target), circuits[-1])

    tested = [pair for batch in scaled_batches(model, test_pairs, min_gap, _PAIRS_AT_ONCE) for pair in batch]
    check_positions(chosen, _labels(tested))
    labels = _labels(train)
    can_matter = {own[i] for own, at in zip(labels, _patchable(train), strict=True) for i in at}
    candidates = [node for node in scores if node.position in can_matter or node.position == EVERYWHERE]
    table, by_pair = _faithfulness_curve(model, tested, circuits, candidates, draws, seed)
    table = table.assign(train=in_sample, chosen=table.nodes == len(chosen))

    meta = run_provenance(model, [pair.source for pair in ranking_pairs])
    meta |= {"n_nodes": len(ranked), "n_candidates": len(candidates)}
    meta |= {"n_train": len(train), "n": len(tested), "left_out": len(listed_test) - len(tested), "nodes": len(chosen)}
    meta |= {"target": target, "steps": steps, "draws": draws, "min_gap": min_gap, "seeds": [seed]}
    meta |= {"slots": sorted({own[-1] for own in labels})}
    tables = {"ranking": _ranking(labels, scores, ranked, len(chosen)), "pairs": by_pair}
    return Result("circuit-search", table, meta, tables, _charts(len(chosen)), [_finding(table, meta)])


def _held_out(test: Sequence[AlignedPair], ranking: Sequence[AlignedPair]) -> list[AlignedPair]:
    """The test pairs that share no tokens and no group with a ranking pair. Two bases may be the same."""

    def keys(prompts: Iterable[Encoded]) -> set[Hashable]:
        return {key for p in prompts for key in (("tokens", p.tokens[: p.n_prompt]), ("group", split_key(p.source)))}

    bases, sources = keys(pair.base for pair in ranking), keys(pair.source for pair in ranking)
    if len(keys(pair.source for pair in (*ranking, *test))) == 2:  # one source serves every pair
        fresh = [pair for pair in test if not keys([pair.base]) & bases]
    else:
        fresh = [pair for pair in test if not (keys([pair.base, pair.source]) & sources or keys([pair.source]) & bases)]
    if test and not fresh:
        raise InputError(
            "every test pair shares a prompt with those that rank the nodes. Use interp.split_prompts first."
        )
    if len(fresh) < len(test):
        warn(f"{len(test) - len(fresh)} test pairs share a prompt with those that rank the nodes, and are left out.")
    return fresh


def _labels(pairs: list[AlignedPair]) -> list[list[str]]:
    return [node_positions(pair.source, pair.slot + 1) for pair in pairs]


def _patchable(pairs: list[AlignedPair]) -> list[range]:
    return [range(pair.diverges_at, pair.slot + 1) for pair in pairs]


def _node_scores(model: Model, pairs: list[AlignedPair], by_position: bool, steps: int) -> dict[Node, float]:
    """Each node's change in output from base to source, times the effect's gradient there, averaged over the pairs."""
    labels = _labels(pairs) if by_position else [[EVERYWHERE] * (pair.slot + 1) for pair in pairs]
    names = list(dict.fromkeys(label for own in labels for label in own))
    sums = []
    for first in each("scoring nodes", range(0, len(pairs), _PAIRS_WITH_GRADIENTS)):
        batch = slice(first, first + _PAIRS_WITH_GRADIENTS)
        sums.append(_integrated_gradients(model, pairs[batch], labels[batch], names, steps))
    means = torch.stack(sums).sum(0).flatten(0, 1) / len(pairs)
    return {
        Node(*component, name): score
        for component, row in zip(heads_and_mlps(model), means.tolist(), strict=True)
        for name, score in zip(names, row, strict=True)
    }


def _integrated_gradients(
    model: Model, pairs: list[AlignedPair], labels: list[list[str]], names: list[str], steps: int
) -> Float[Tensor, "layer unit name"]:
    """The scores of one batch, summed over its pairs. A layer's units are its heads, and then its MLP if it has one."""
    sites, n_heads, positions = sublayers(model), model.cfg.n_heads, _patchable(pairs)
    columns = [[names.index(own[i]) for i in at] for own, at in zip(labels, positions, strict=True)]
    bases, sources = [pair.base for pair in pairs], [pair.source for pair in pairs]
    outputs = {
        site: [source_values(model, side, site, layers, positions) for side in (bases, sources)]
        for site, layers in {"resid_post": (0,), **sites}.items()
    }

    def change(site: str, acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
        in_base, in_source = (output(acts, layer, indices) for output in outputs[site])
        return in_source - in_base

    def interpolate(fraction: float, acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
        return acts + fraction * change("resid_post", acts, layer, indices)

    def add_share(site: str, acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
        share = shares[layer - 1, :, [columns[p][nth] for p, nth in indices]].T.to(acts)
        weight = share[:, :n_heads, None] if site == "z" else share[:, n_heads:]
        return acts + weight * change(site, acts, layer, indices)

    with differentiating(model):
        # Each node adds a share of its change. At zero, the gradient in that share is the change times the slope.
        shares = torch.zeros(model.cfg.n_layers, n_heads + ("mlp_out" in sites), len(names), requires_grad=True)
        writes = [partial_write(site, k, positions, partial(add_share, site)) for site in sites for k in sites[site]]
        readout = Readout(model, bases, [pair.reads for pair in pairs], reuse=True)
        gradients = []
        for step in range(steps):
            embedding = partial_write("resid_post", 0, positions, partial(interpolate, (step + 0.5) / steps))
            gradients.append(effect_gradient(readout, pairs, [embedding, *writes], shares))
    return torch.stack(gradients).mean(0)


def _patch_nodes(model: Model, pairs: list[AlignedPair], patches: list[_NodePatch]) -> Float[np.ndarray, "2 patch _"]:
    """For each patch and pair: the effect, and whether the source's token is the most likely (NaN with no answers)."""
    starts = range(0, len(pairs), _PAIRS_AT_ONCE)
    scores = torch.cat([_patch_batch(model, pairs[i : i + _PAIRS_AT_ONCE], patches) for i in starts], dim=1)
    return scores.double().numpy().transpose(2, 0, 1)


def _patch_batch(model: Model, pairs: list[AlignedPair], patches: list[_NodePatch]) -> Float[Tensor, "patch pair 2"]:
    bases, sources = [pair.base for pair in pairs], [pair.source for pair in pairs]
    at, labels = PerPrompt(_patchable(pairs)), _labels(pairs)
    variants = [[ReplaceNodes(nodes=nodes, inside=inside, source=bases, at=at)] for nodes, inside in patches]
    writes = variant_writes(model, sources, variants, edited_sources=True)
    for v, (nodes, inside) in enumerate(patches):
        if not inside:
            writes[v] = [_skipping_mlps(write, nodes, labels) for write in writes[v]]

    def score(logits: Tensor, p: int) -> Tensor:
        effect, tokens = pairs[p].score(logits[0])[0].float(), pairs[p].tokens
        is_top = logits[0, 0].argmax() == tokens[1] if tokens else torch.full_like(effect, torch.nan)
        return torch.stack([effect, is_top.to(effect)])

    rows = Readout(model, sources, [pair.reads for pair in pairs]).scores(score, writes, on_cpu=True)
    return torch.stack([torch.stack(row) for row in rows])


def _skipping_mlps(write: Write, nodes: Sequence[Node], labels: list[list[str]]) -> Write:
    """Tell the runner which MLPs are outside the circuit, so that it need not compute them."""
    if write.site != "mlp_out":
        return write
    inside = {node.position for node in nodes if (node.layer, node.component) == (write.layer, "mlp")}
    outside = [
        [i for i in at if not inside & {own[i], EVERYWHERE}] for at, own in zip(write.positions, labels, strict=True)
    ]
    return replace(write, overwrites=outside)


def _faithfulness_curve(
    model: Model, pairs: list[AlignedPair], circuits: list[list[Node]], candidates: list[Node], draws: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table with a row for each circuit and its controls, and a table with a row for each circuit and pair."""
    rng = random.Random(seed)
    orders = [rng.sample(candidates, len(candidates)) for _ in range(draws)]
    patches: list[_NodePatch] = []
    for nodes in circuits:
        drawn = [order[: len(nodes)] for order in orders]
        others = _with_other_heads(nodes, model.cfg.n_heads, rng)
        patches += [(nodes, False), (nodes, True), (others, False), (drawn[0], True), *((d, False) for d in drawn)]
    effects, is_top = (np.split(values, len(circuits)) for values in _patch_nodes(model, pairs, patches))

    given, indices = [pair.given for pair in pairs], [pair.index for pair in pairs]
    rows, by_pair = [], []
    for i, nodes in enumerate(circuits):
        alone, removed, other_heads, random_removed, *random_alone = effects[i]
        columns = {"random": np.mean(random_alone, axis=0), "other_heads": other_heads, "lost": 1 - removed}
        row = {"nodes": len(nodes), "n": len(pairs)} | intervals.mean("faithfulness", alone, pairs=given)
        for name, values in columns.items():
            row |= intervals.mean(name, values, prefix=f"{name}_", pairs=given)
        row |= {"best_random": np.mean(random_alone, axis=1).max(), "lost_to_random": 1 - random_removed.mean()}
        rows.append(row | {"top_token": is_top[i][0].mean()})
        by_pair.append(pd.DataFrame({"nodes": len(nodes), "pair": indices, "faithfulness": alone} | columns))
    return pd.DataFrame(rows), pd.concat(by_pair, ignore_index=True)


def _with_other_heads(nodes: list[Node], n_heads: int, rng: random.Random) -> list[Node]:
    """A control: the same MLPs, with each head replaced by a random other one at its layer and position, if any."""
    taken = defaultdict(set)
    for node in nodes:
        if node.component == "head":
            taken[node.layer, node.position].add(node.head)
    control = [node for node in nodes if node.component == "mlp"]
    for (layer, position), heads in taken.items():
        rest = [head for head in range(n_heads) if head not in heads]
        control += [Node(layer, "head", head, position) for head in rng.sample(rest, min(len(heads), len(rest)))]
    return control


def _ranking(labels: list[list[str]], scores: Mapping[Node, float], ranked: list[Node], size: int) -> pd.DataFrame:
    """Every node's score and rank. The column `token` is a position's mean index, which puts positions in order."""
    indices = defaultdict(list)
    for own in labels:
        for i, label in enumerate(own):
            indices[label].append(i)
    token = {label: fmean(own) for label, own in indices.items()} | {EVERYWHERE: 0.0}
    rows = []
    for rank, node in enumerate(ranked, start=1):
        where = {"position": node.position, "token": token[node.position]}
        rows.append((node.part, where | {"score": scores[node], "rank": rank, "in_circuit": rank <= size}))
    return component_table(rows)


def _finding(table: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    row = table[table.chosen].iloc[0]
    sentence = (
        f"On {meta['n']} held-out pairs, {row.nodes} of {meta['n_nodes']:,} nodes have a faithfulness of "
        f"{row.faithfulness:.2f} ({row.low:.2f} to {row.high:.2f}), and as many random ones {row.random:.2f}. "
        f"Removing them loses {row.lost:.2f}."
    )
    if row.train < meta["target"]:
        sentence += f" No size that was tried reaches {meta['target']} on the pairs that rank the nodes."
    return sentence


def _charts(size: int) -> list[Chart]:
    labels = {
        "nodes": "nodes in the circuit",
        "faithfulness": "faithfulness (0 as the base, 1 as the source)",
        "random": "random nodes",
        "other_heads": "the same MLPs, with other heads",
        "lost": "lost when the circuit is removed",
    }
    return [
        Curves(
            x="nodes",
            y="faithfulness",
            beside=["lost"],
            references=["random", "other_heads"],
            limits=None,
            log_x=True,
            title="The highest-ranked nodes, on held-out pairs",
            labels=labels,
        ),
        Diagram(
            name="diagram",
            table="ranking",
            where={"in_circuit": [True]},
            value="score",
            title=f"The {size} highest-ranked nodes",
            labels={"score": "integrated-gradients score"},
        ),
    ]
