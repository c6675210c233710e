"""`sweep`: patch one place at a time, and see how far the answer moves."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import pandas as pd

from interp.engine import options
from interp.engine.hooks import Variant
from interp.engine.model import Model
from interp.engine.runner import run_record
from interp.engine.sites import HEAD_SITES, Layers, check_layers, check_site, site_shape
from interp.engine.tokens import At, Format, position_labels
from interp.errors import InputError, check_count
from interp.patching.contrast import Contrast, Metric, cases
from interp.patching.writes import confined
from interp.results import intervals
from interp.results.charts import Heatmap
from interp.results.result import Result
from interp.tasks.arithmetic.pairs import Pair, as_pairs

_Cell = tuple[dict[str, Any], Variant, dict[int, int]]
"""A row's key, its writes, and the first position written in each case that has its position."""


def sweep(
    model: Model,
    pairs: Iterable[Pair],
    *,
    site: str = "resid_post",
    layers: Layers = None,
    at: At = "all",
    metric: Metric = "logit-diff",
    noising: bool = False,
    window: int = 1,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Patch each layer and position of `at` in turn. At a head site, patch each head, at all of `at` together.

    The base runs and takes the source's activation; with `noising`, the source runs and takes the base's.
    Either way `effect` is the logit difference between the two answers, at the first token where they
    differ, scaled to be 0 as the base and 1 as the source. Pairs whose two differences are within `min_gap`
    are left out, and counted in `meta`. `window` patches that many layers together, centred on each.

    `metric` adds a column of that name, measured against the source: the `logprob` of its whole answer, the
    `accuracy` of that answer, or the `kl` divergence from its distribution. A function is called with the
    logits at the slots of the source's answer, the base and the source; its column is `value`. The metrics of
    the whole answer also sweep the later slots, where `effect` is empty and `n`, which counts its pairs, is 0.
    """
    listed = as_pairs(pairs)
    found = cases(model, listed, format)
    site = check_site(model, site)
    site_shape(model, site)
    valid, chosen = check_layers(model, site, None), check_layers(model, site, layers)
    check_count("window", window, len(valid))
    spans = {k: [j for j in valid if k - (window - 1) // 2 <= j <= k + window // 2] for k in chosen}
    column = "value" if callable(metric) else metric

    rows = []
    for contrast in Contrast.batches(model, found, 32, metric, noising, min_gap):
        cells = list((_by_head if site in HEAD_SITES else _by_position)(contrast, site, spans, at))
        scores = contrast.scores([writes for _, writes, _ in cells]).tolist() if cells else []
        for (key, _, present), row in zip(cells, scores, strict=True):
            for p, (effect, value) in zip(contrast.kept, row, strict=True):
                if p in present:
                    case = contrast.cases[p]
                    who = {"pair": case.index, "base": str(case.pair[0]), "source": str(case.pair[1])}
                    if present[p] > case.source.slots[case.fork]:  # too late to bear on the logit difference
                        effect = math.nan
                    rows.append({"site": site, **key, **who, "effect": effect, column: value})
    if not rows:
        raise InputError(f"{at!r} comes after the token at which the answers differ, so it cannot affect it.")
    by_pair = pd.DataFrame(rows).drop(columns="logit-diff", errors="ignore")

    keys = ["site", "layer", "position", *(["head"] if site in HEAD_SITES else [])]
    table = pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | {"n": group.effect.count()}
        | intervals.mean("effect", group.effect, seed=seed)
        | (intervals.mean(column, group[column], prefix=f"{column}_", seed=seed) if column in group else {})
        for key, group in by_pair.groupby(keys, sort=False)
    )
    used = by_pair.pair.nunique()
    settings = {"metric": column, "noising": noising, "window": window, "min_gap": min_gap, "seeds": [seed]}
    meta = run_record(model, [found[0].source]) | settings | {"n": used, "left_out": len(listed) - used}
    chart = Heatmap(
        y=keys[-1],
        value=column if column in table else "effect",
        title=f"{'Noising' if noising else 'Patching'} {site}, mean of {used} pairs",
        labels={"effect": "effect (0 as the base, 1 as the source)"},
    )
    return Result("patching", table, meta, {"pairs": by_pair}, [chart])


def _by_position(contrast: Contrast, site: str, spans: dict[int, list[int]], at: At) -> Iterator[_Cell]:
    model, positions = contrast.model, contrast.positions(at)
    donors = contrast.donors(site, _all_of(spans), positions)
    # Until the two prompts part, their states are the same, unless something else is editing them.
    untouched = not options.altered(model)
    nths: dict[str, list[list[int]]] = {}
    present: dict[str, dict[int, int]] = {}
    for p, (case, where) in enumerate(zip(contrast.cases, positions, strict=True)):
        labels = position_labels(model.tokenizer, case.source)
        for nth, i in enumerate(where):
            label = "slot" if at == "slot" else labels[i]
            present.setdefault(label, {})[p] = i
            same = untouched and case.base.tokens[: i + 1] == case.source.tokens[: i + 1]
            nths.setdefault(label, [[] for _ in positions])[p] = [] if same else [nth]
    for label, picked in nths.items():
        written = [[where[nth] for nth in some] for where, some in zip(positions, picked, strict=True)]
        values = donors.select(picked)
        for layer, span in spans.items():
            writes = [confined(site, k, written, values.at(k)) for k in span]
            yield {"layer": layer, "position": label}, writes, present[label]


def _by_head(contrast: Contrast, site: str, spans: dict[int, list[int]], at: At) -> Iterator[_Cell]:
    positions = contrast.positions(at)
    donors = contrast.donors(site, _all_of(spans), positions)
    present = {p: where[0] for p, where in enumerate(positions) if where}
    for layer, span in spans.items():
        for head in range(site_shape(contrast.model, site)[0]):
            writes = [confined(site, k, positions, donors.at(k), units=[head]) for k in span]
            yield {"layer": layer, "position": str(at), "head": head}, writes, present


def _all_of(spans: dict[int, list[int]]) -> tuple[int, ...]:
    return tuple(sorted({layer for span in spans.values() for layer in span}))
