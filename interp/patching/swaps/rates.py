"""From each pair's outcome under a swap to the rates in `interchange`'s tables."""

from collections.abc import Sequence

import pandas as pd

from interp.patching.swaps.outcomes import rival_key
from interp.results import intervals
from interp.tasks.features import Feature

_SWAP = ["position", "direction", "layer"]


def rates(by_pair: pd.DataFrame, feature: Feature) -> pd.DataFrame:
    rows = []
    for (position, direction, layer), pairs in by_pair.groupby(_SWAP, sort=False):
        differing, same = pairs[pairs.differs], pairs[~pairs.differs]
        row = {"feature": feature.name, "layer": layer, "direction": direction, "n": len(differing)}
        row |= intervals.rate("counterfactual", differing.counterfactual, pairs=_groups(differing))
        for name in ("base", "source", "others_kept", "whole"):
            if name in pairs:
                row |= intervals.rate(name, differing[name], prefix=f"{name}_", pairs=_groups(differing))
        row |= {"n_kept": len(same)} | intervals.rate("kept", same.base, prefix="kept_", pairs=_groups(same))
        rows.append(row | {"position": position, "patch_size": differing.patch_size.mean()})
    return pd.DataFrame(rows)


def rival_rates(by_pair: pd.DataFrame, feature: Feature, rivals: Sequence[Feature]) -> pd.DataFrame:
    """On the pairs where the feature and a rival predict different answers, the share that follows each."""
    rows = []
    for (position, direction, layer), pairs in by_pair.groupby(_SWAP, sort=False):
        for rival in rivals:
            disputed = pairs.dropna(subset=rival_key(rival))
            row = {"feature": feature.name, "rival": rival.name, "position": position, "layer": layer}
            row |= {"direction": direction, "n": len(disputed), "n_differs": int(disputed.differs.sum())}
            row |= _evenly_weighted("follows_feature", disputed, "counterfactual")
            rows.append(row | _evenly_weighted("follows_rival", disputed, rival_key(rival)))
    return pd.DataFrame(rows)


def _evenly_weighted(name: str, pairs: pd.DataFrame, column: str) -> dict[str, float]:
    """Pairs whose feature differs count as much in all as those in which it is the same.

    Otherwise a swap that does nothing would follow whichever side predicts no change more often.
    """
    weights = 1 / pairs.groupby("differs").differs.transform("size")
    return intervals.rate(name, pairs[column], prefix=f"{name}_", pairs=_groups(pairs), weights=weights)


def _groups(pairs: pd.DataFrame) -> list[tuple[int, int]]:
    return list(zip(pairs.base_group, pairs.source_group, strict=True))
