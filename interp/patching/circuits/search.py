"""`find_circuit`: rank the nodes on some pairs, and measure on others how much of the behaviour the best ones keep."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Unpack

import pandas as pd
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_count, warn
from interp.engine.runner import run_record
from interp.models.model import Model
from interp.patching.circuits.components import component_table
from interp.patching.circuits.faithfulness import ScaledPairs, faithfulness_curve
from interp.patching.circuits.integrated_gradients import node_scores
from interp.patching.circuits.nodes import EVERYWHERE, Node, check_positions
from interp.patching.effects import AlignedPair, align_pairs, check_own_metric
from interp.results.figures.charts import Chart, Curves, Diagram
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import split_key
from interp.tokenization.positions import Encoded, Format

SIZES = (1, 2, 5, 10, 20, 30, 50, 70, 100, 200, 500)

_ROUNDING = 1e-5
"""A score below this share of the largest is taken for zero."""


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
    """Rank heads and MLPs, by position, with integrated gradients. Then test the highest-ranked ones exactly.

    The source is the clean prompt, and the base the corrupted one. For each number of `nodes`, `faithfulness` is
    `sweep`'s effect when the source runs and every other head and MLP writes what it does in the base. `lost` is 1 less
    the effect when only the circuit does so. The controls are `random` circuits of the same size, and `other_heads`,
    which keeps the circuit's MLPs and redraws each head within its layer and position.

    `tables["ranking"]` has every node's score, and `Circuit.from_result` gives a circuit to save or to use as an edit.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token. They rank the nodes, by the size
            of their mean score, and choose the circuit's size.
        test: Other pairs, on which all but the column `train` is measured. Any that share a prompt or a group with
            `pairs` are left out. Only a corrupted base may be shared, or a source that is in every pair.
        sizes: The numbers of nodes to test. By default, from 1 to 500. A node whose score is zero is in no
            circuit, so a larger size is cut to the number that have one.
        target: The chosen circuit is the smallest size whose faithfulness on `pairs` reaches this, or else the largest.
        by_position: False makes one node of a component at all its positions.
        steps: At how many points between the two prompts' embeddings the gradient is taken.
        draws: How many random circuits of each size. They are drawn from the positions at or after the first
            token in which a pair differs, since a node before that cannot matter.
        metric: For prompts that have no answers, a `metric(logits, base, source)` as in `sweep`. It must keep
            its gradient.
        min_gap: Pairs whose two ends of the scale are within this are left out, and counted in `meta`.
        seed: Seeds the random circuits.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    wanted = SIZES if sizes is None else [check_count("each size", size, 10**9) for size in as_list("sizes", sizes)]
    if not target > 0:
        raise InputError(f"target is a faithfulness above 0, such as 0.9, not {target}.")
    check_count("steps", steps, 1000)
    check_count("draws", draws, 1000)
    listed = as_pairs(pairs), as_pairs(test)
    ranking_pairs, test_pairs = (align_pairs(model, some, metric or "logit-diff", format) for some in listed)
    check_own_metric(metric, [*ranking_pairs, *test_pairs])
    test_pairs = _not_among(test_pairs, ranking_pairs)

    train = ScaledPairs(model, ranking_pairs, metric, min_gap)
    scores = node_scores(train, by_position, steps)
    ranked = sorted(scores, key=lambda node: -abs(scores[node]))
    n_scored = sum(abs(score) > _ROUNDING * abs(scores[ranked[0]]) for score in scores.values())
    if not n_scored:
        raise InputError("every head and MLP has a score of 0: what tells these pairs apart passes through none.")
    circuits = [ranked[:size] for size in sorted({min(size, n_scored) for size in wanted})]

    in_sample = train.effects([(nodes, False) for nodes in circuits]).effect.mean(1)
    chosen = next((nodes for nodes, kept in zip(circuits, in_sample, strict=True) if kept >= target), circuits[-1])

    held_out = ScaledPairs(model, test_pairs, metric, min_gap)
    check_positions(chosen, held_out.labels)
    can_matter = {EVERYWHERE, *(own[i] for own, at in zip(train.labels, train.positions, strict=True) for i in at)}
    candidates = [node for node in scores if node.position in can_matter]
    table, by_pair = faithfulness_curve(held_out, circuits, candidates, draws, seed)
    table = table.assign(train=in_sample, chosen=table.nodes == len(chosen))

    n = len(held_out.scales)
    meta = run_record(model, [ranking_pairs[0].source]) | {"n_nodes": len(ranked), "n_candidates": len(candidates)}
    meta |= {"n_train": len(train.scales), "n": n, "left_out": len(listed[1]) - n, "nodes": len(chosen)}
    meta |= {"target": target, "steps": steps, "draws": draws, "min_gap": min_gap, "seeds": [seed]}
    meta |= {"slots": sorted({own[-1] for own in train.labels})}
    tables = {"ranking": _ranking(train, scores, ranked, len(chosen)), "pairs": by_pair}
    return Result("circuit-search", table, meta, tables, _charts(len(chosen)), [_finding(table, meta)])


def _not_among(test: Sequence[AlignedPair], ranking: Sequence[AlignedPair]) -> list[AlignedPair]:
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


def _ranking(train: ScaledPairs, scores: Mapping[Node, float], ranked: Sequence[Node], size: int) -> pd.DataFrame:
    """`token` is a position's mean index, which puts the positions in order."""
    indices = defaultdict(list)
    for own in train.labels:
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
