"""`sweep`: patch one place at a time, and see how far the answer moves."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice, check_count
from interp.engine import options
from interp.engine.checks.site_checks import check_layers, check_site
from interp.engine.runner import run_record
from interp.models.model import Model
from interp.models.sites import HEAD_SITES, Layers, Site, site_shape
from interp.patching.edits.kinds import patch_from
from interp.patching.effects import AlignedPair, PairMetric, align_pairs, measure_effects, scaled_batches
from interp.patching.measurement import MetricName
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


@dataclass(frozen=True)
class _Cell:
    """One square of the heatmap."""

    key: dict[str, Any]
    positions: Positions
    """For each pair of a batch. One that lacks the cell's position has none."""
    heads: list[int] | None = None


@checked
def sweep(
    model: Model,
    pairs: Iterable[Pair],
    *,
    site: Site = "resid_post",
    layers: Layers = None,
    at: At = "all",
    metric: PairMetric = "logit-diff",
    noising: bool = False,
    window: int = 1,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Patch each layer and position in turn. At a head site, patch each head, at all the positions together.

    The `effect` is the logit difference between the two answers, at the first token where they differ, scaled to
    be 0 as the base and 1 as the source. If the prompts have no answers, it is the metric, scaled likewise.
    `patch_size` is the mean length of the change that is written.

    A position is labelled by its name. One that has none is labelled by its text if every prompt has that token there,
    and otherwise by its index. So name the parts that move between pairs.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token.
        site: Where in a block to patch.
        layers: One layer, several, or by default all.
        at: The positions. `slot` is the one that predicts the first token in which the answers differ.
        metric: Adds a column of that name, measured against the source: the `logprob` of its whole answer, the
            `accuracy` of that answer, or the `kl` divergence from its distribution. Your own
            `metric(logits, base, source)` gets the logits at the slots of the source's answer, or else at `last`,
            shaped (position, d_vocab). Its column is `value`. The metrics of the whole answer also sweep the
            later slots, where `effect` is empty and `n`, which counts its pairs, is 0.
        noising: By default the base runs and takes the source's activation. With this, the source runs and takes
            the base's, so a cell that matters falls from 1.
        window: Patch this many layers together, centred on each.
        min_gap: Pairs whose two ends of the scale are within this are left out, and counted in `meta`.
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
    unedited, groups = not options.altered(model), numbered_groups(listed)

    rows = []
    for scales in scaled_batches(model, aligned, metric, min_gap, _PAIRS_AT_ONCE):
        batch = [scale.pair for scale in scales]
        running, giving = [pair.base for pair in batch], [pair.source for pair in batch]
        if noising:
            running, giving = giving, running
        if site in HEAD_SITES:
            cells = list(_by_head(batch, at, windows, n_units))
        else:
            cells = list(_by_position(batch, at, windows, labels))
        if not cells:
            continue
        variants = []
        for cell in cells:
            patched = _worth_patching(batch, cell) if unedited else cell.positions
            variants.append([patch_from(giving, patched, site, windows[cell.key["layer"]], cell.heads)])
        for cell, scores in zip(cells, measure_effects(model, scales, running, variants).tolist(), strict=True):
            for pair, positions, (effect, value, size) in zip(batch, cell.positions, scores, strict=True):
                if positions:
                    too_late = positions[0] > pair.slot  # to bear on the logit difference
                    who = {"pair": pair.index, "base": name_of(pair.base.source), "source": name_of(pair.source.source)}
                    found = {"effect": math.nan if too_late else effect, column: value, "patch_size": size}
                    rows.append({"site": site, **cell.key, **who, **found, **groups[pair.index]})
    if not rows:
        raise InputError(f"{at!r} comes after the token at which the answers differ, so it cannot affect it.")

    by_pair = pd.DataFrame(rows).drop(columns="logit-diff", errors="ignore")
    keys = ["site", "layer", "position", "head"] if site in HEAD_SITES else ["site", "layer", "position"]
    table = _means(by_pair, keys, column)
    used = by_pair.pair.nunique()
    meta = run_record(model, [aligned[0].source]) | {"metric": column, "noising": noising, "window": window}
    meta |= {"min_gap": min_gap, "seeds": [seed], "n": used, "left_out": len(listed) - used}
    meta |= {"effect_of": "logit-diff" if aligned[0].tokens else column}
    chart = Heatmap(
        y=keys[-1],
        value=column if column in table and aligned[0].tokens else "effect",
        title=f"{'Noising' if noising else 'Patching'} {site}, mean of {used} pairs",
        labels={"effect": "effect (0 as the base, 1 as the source)"},
    )
    return Result("patching", table, meta, {"pairs": by_pair}, [chart])


def _windows(model: Model, site: str, layers: Layers, window: int) -> dict[int, list[int]]:
    """The layers that are patched for each layer of the sweep."""
    valid = check_layers(model, site, None)
    check_count("window", window, len(valid))
    below, above = (window - 1) // 2, window // 2
    return {k: [j for j in valid if k - below <= j <= k + above] for k in check_layers(model, site, layers)}


def _labels(model: Model, pairs: Sequence[AlignedPair]) -> dict[int, list[str]]:
    """A label for each position of each pair. Pairs are averaged by it, so it must mean the same in all.

    A token's text will do only if every prompt has that token as far after a named one, or after the start.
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


def _by_position(
    batch: Sequence[AlignedPair], at: At, layers: Iterable[int], labels: dict[int, list[str]]
) -> Iterator[_Cell]:
    by_label: dict[str, list[list[int]]] = defaultdict(lambda: [[] for _ in batch])
    for p, pair in enumerate(batch):
        for position in pair.positions(at):
            by_label["slot" if at == "slot" else labels[pair.index][position]][p].append(position)
    for label, positions in by_label.items():
        for layer in layers:
            yield _Cell({"layer": layer, "position": label}, positions)


def _by_head(batch: Sequence[AlignedPair], at: At, layers: Iterable[int], n_heads: int) -> Iterator[_Cell]:
    positions = [pair.positions(at) for pair in batch]
    for layer in layers:
        for head in range(n_heads):
            yield _Cell({"layer": layer, "position": str(at), "head": head}, positions, [head])


def _worth_patching(batch: Sequence[AlignedPair], cell: _Cell) -> Positions:
    """Until two unedited prompts part, their states are the same, and a patch would change nothing."""
    return [[i for i in where if i >= pair.parting] for pair, where in zip(batch, cell.positions, strict=True)]


def _means(by_pair: pd.DataFrame, keys: list[str], column: str) -> pd.DataFrame:
    rows, is_rate = [], column in ("accuracy", "value") and by_pair[column].isin([0, 1]).all()
    for key, cell in by_pair.groupby(keys, sort=False):
        pairs = list(zip(cell.base_group, cell.source_group, strict=True))
        row = dict(zip(keys, key, strict=True)) | {"n": cell.effect.count()}
        row |= intervals.mean("effect", cell.effect, pairs=pairs)
        if column in cell:
            row |= (intervals.rate if is_rate else intervals.mean)(
                column, cell[column], prefix=f"{column}_", pairs=pairs
            )
        rows.append(row | {"patch_size": cell.patch_size.mean()})
    return pd.DataFrame(rows)
