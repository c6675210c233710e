"""`sweep`: patch one place at a time, and see how far the answer moves."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import pandas as pd
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import check_choice, check_count
from interp.engine.checks.sites import check_layers, check_site
from interp.engine.fast.reuse import sharing_runs
from interp.engine.runner import run_provenance
from interp.models.model import Model
from interp.models.sites import HEAD_SITES, Layers, Site, site_shape
from interp.patching.edits.kinds import patch_from
from interp.patching.metrics import MetricName
from interp.patching.pairs import AlignedPair, align_pairs, measure_effects, scaled_batches, too_late
from interp.results import intervals
from interp.results.dependence import numbered_groups
from interp.results.figures.charts import Heatmap
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import name_of
from interp.tokenization.positions import (
    At,
    Format,
    Positions,
    as_positions,
    index_label,
    position_labels,
    position_name,
)

_PAIRS_AT_ONCE = 32


class _Cell(NamedTuple):
    """One square of the heatmap."""

    key: dict[str, Any]
    """The layer, the position's label and any head."""
    positions: Positions
    """The positions to patch in each pair of a batch. They are empty for a pair that lacks the cell's position."""


@checked
def sweep(
    model: Model,
    pairs: Iterable[Pair],
    *,
    site: Site = "resid_post",
    layers: Layers = None,
    at: At = "all",
    metric: MetricName | Callable[[Tensor, Any, Any], Tensor | float] = "logit-diff",
    noising: bool = False,
    window: int = 1,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Patch each layer and position in turn. At a head site, patch each head, at all the positions together.

    The `effect` is the logit difference between the two answers, at the first token where they differ, scaled to be
    0 in the base's run and 1 in the source's. If the prompts have no answers, the effect is the metric, scaled
    likewise. `patch_size` is the mean length of the change that is written.

    A position is labelled by its name. An unnamed position is labelled by its text if every prompt has that token
    there, and otherwise by its index. So name the parts that move between pairs.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token.
        site: Where in a block to patch.
        layers: One layer, several, or by default all.
        at: The positions. `slot` is the position that predicts the first token in which the answers differ.
        metric: Adds a column of that name, measured against the source: the `logprob` or the `accuracy` of its whole
            answer, or the `kl` divergence from its distribution. Your own `metric(logits, base, source)` gets the
            logits that predict the source's answer, or else those at `last`, shaped (position, d_vocab), and fills
            the column `value`. A metric of the whole answer also sweeps the later answer positions, where `effect` is
            empty and `n`, which counts the pairs that have an effect, is 0.
        noising: By default the base runs and takes the source's activation. If True, the source runs and takes the
            base's, so the effect falls from 1 in a cell that matters.
        window: Patch this many layers together, centred on each layer.
        min_gap: A pair is left out, and counted in `meta`, if its base and source score within this of each other.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    if not isinstance(at, str | int | list | tuple):  # an array, or an iterator that could be read only once
        at = as_positions(at)
    column = "value" if callable(metric) else check_choice("metric", metric, MetricName)
    aligned = align_pairs(model, listed, metric, format)
    site = check_site(model, site)
    n_units = site_shape(model, site)[0]
    windows = _windows(model, site, layers, window)
    labels = _labels(model, aligned)
    groups = numbered_groups(listed)

    rows = []
    first_batch = [prompt.tokens for pair in aligned[:_PAIRS_AT_ONCE] for prompt in (pair.base, pair.source)]
    # The runs that scale the effect also serve as sources and bases. Accuracy decodes, and has a cache of its own.
    with nullcontext() if metric == "accuracy" else sharing_runs(model, first_batch, site):
        for batch in scaled_batches(model, aligned, min_gap, _PAIRS_AT_ONCE):
            cells = _cells(batch, at, windows, labels, n_units if site in HEAD_SITES else None)
            for cell, scores in zip(cells, _scores(model, batch, cells, site, windows, noising), strict=True):
                for pair, positions, (effect, value, size) in zip(batch, cell.positions, scores, strict=True):
                    if positions:
                        is_late = positions[0] > pair.slot  # so it cannot affect the logit difference
                        who = {"base": name_of(pair.base.source), "source": name_of(pair.source.source)}
                        found = {"effect": math.nan if is_late else effect, column: value, "patch_size": size}
                        rows.append({"site": site, **cell.key, "pair": pair.index} | who | found | groups[pair.index])
    if not rows:
        raise too_late(at)

    by_pair = pd.DataFrame(rows).drop(columns="logit-diff", errors="ignore")
    keys = ["site", "layer", "position", "head"] if site in HEAD_SITES else ["site", "layer", "position"]
    table = _means(by_pair, keys, column)
    used = by_pair.pair.nunique()
    meta = run_provenance(model, [pair.source for pair in aligned], written=[site])
    meta |= {"metric": column, "noising": noising, "window": window}
    meta |= {"min_gap": min_gap, "seeds": [seed], "n": used, "left_out": len(listed) - used}
    meta |= {"effect_of": "logit-diff" if aligned[0].tokens else column}
    chart = Heatmap(
        y=keys[-1],
        value=column if column in table and aligned[0].tokens else "effect",
        title=f"{'Noising' if noising else 'Patching'} {site}, mean of {used} pairs",
        labels={"effect": "effect (0 as the base, 1 as the source)"},
    )
    return Result("patching", table, meta, {"pairs": by_pair}, [chart])


def _scores(
    model: Model, batch: list[AlignedPair], cells: list[_Cell], site: str, windows: dict[int, list[int]], noising: bool
) -> list[list[list[float]]]:
    """The effect, the metric and the patch's size, for each cell and pair."""
    running, giving = [pair.base for pair in batch], [pair.source for pair in batch]
    if noising:
        running, giving = giving, running
    variants = []
    for key, where in cells:
        patched = [[i for i in own if i >= pair.diverges_at] for pair, own in zip(batch, where, strict=True)]
        heads = [key["head"]] if "head" in key else None
        variants.append([patch_from(giving, patched, site, windows[key["layer"]], heads)])
    return measure_effects(model, batch, running, variants).tolist() if cells else []


def _windows(model: Model, site: str, layers: Layers, window: int) -> dict[int, list[int]]:
    """The layers that are patched for each layer of the sweep."""
    valid = check_layers(model, site, None)
    check_count("window", window, len(valid))
    below, above = (window - 1) // 2, window // 2
    return {k: [j for j in valid if k - below <= j <= k + above] for k in check_layers(model, site, layers)}


def _labels(model: Model, pairs: Sequence[AlignedPair]) -> dict[int, list[str]]:
    """A label for each position of each pair. Pairs are averaged by label, so it must mean the same in all.

    A token's text is used only if every prompt has that token at the same distance from a name, or from the start.
    """
    labels, unnamed = {}, defaultdict(list)
    for pair in pairs:
        prompt = replace(pair.source, names=pair.shared_names)
        labels[pair.index] = position_labels(model.tokenizer, prompt)
        last_named = -1
        for i, (in_base, in_source) in enumerate(zip(pair.base.tokens, pair.source.tokens, strict=True)):
            if position_name(prompt, i):
                last_named = i
            elif in_base != in_source:
                labels[pair.index][i] = index_label(i)
            else:
                unnamed[labels[pair.index][i], i - last_named].append((pair.index, i))
    for occurrences in unnamed.values():
        if len(occurrences) < len(pairs):
            for index, i in occurrences:
                labels[index][i] = index_label(i)
    return labels


def _cells(
    batch: list[AlignedPair], at: At, layers: Iterable[int], labels: dict[int, list[str]], n_heads: int | None
) -> list[_Cell]:
    """A cell for each layer and head or, at a site without heads, for each layer and position."""
    positions = [pair.positions(at) for pair in batch]
    if n_heads:
        return [_Cell({"layer": k, "position": str(at), "head": h}, positions) for k in layers for h in range(n_heads)]
    by_label: dict[str, list[list[int]]] = defaultdict(lambda: [[] for _ in batch])
    for p, pair in enumerate(batch):
        for position in positions[p]:
            by_label["slot" if at == "slot" else labels[pair.index][position]][p].append(position)
    return [_Cell({"layer": k, "position": label}, own) for label, own in by_label.items() for k in layers]


def _means(by_pair: pd.DataFrame, keys: list[str], column: str) -> pd.DataFrame:
    is_rate = column in ("accuracy", "value") and by_pair[column].isin([0, 1]).all()
    interval = intervals.rate if is_rate else intervals.mean
    rows = []
    for key, cell in by_pair.groupby(keys, sort=False):
        pairs = list(zip(cell.base_group, cell.source_group, strict=True))
        row = dict(zip(keys, key, strict=True)) | {"n": cell.effect.count()}
        row |= intervals.mean("effect", cell.effect, pairs=pairs)
        if column in cell:
            row |= interval(column, cell[column], prefix=f"{column}_", pairs=pairs)
        rows.append(row | {"patch_size": cell.patch_size.mean()})
    return pd.DataFrame(rows)
