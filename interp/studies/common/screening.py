"""Choosing a direction's layer without the test pairs: every layer on a few pairs, and the best few on more."""

from dataclasses import dataclass

import pandas as pd

import interp
from interp.studies.common.addition import solved
from interp.studies.common.causal import FEWEST, SplitSums, is_trial

Pairs = list[tuple[interp.Problem, interp.Problem]]


@dataclass(frozen=True)
class LayerChoice:
    direction: interp.patching.Direction
    """The direction at every layer."""
    screen: pd.DataFrame
    """The table of its swap at every layer, on the `screening_pairs`."""
    finalists: pd.DataFrame
    """The same at the shortlisted layers, on the `validation_pairs`. The best row comes last."""

    @property
    def layer(self) -> int:
        return int(self.finalists.layer.iloc[-1])

    @property
    def close_layers(self) -> list[int]:
        """Other layers at which the swap moves most answers, and about as many. Other sums might have chosen one."""
        best, others = self.finalists.iloc[-1], self.finalists.iloc[:-1]
        return sorted(others.layer[(others.counterfactual >= best.low) & (others.counterfactual > 0.5)].tolist())


def validation_pairs(sums: SplitSums, feature: interp.Feature) -> Pairs:
    """Pairs of solved problems that nothing is fitted or tested on."""
    settings = sums.settings
    n = max(FEWEST, settings.pairs or 0) if is_trial(settings) else settings.by_preset(96, 200)
    return sums.pairs(solved(sums.model, settings, sums.validation), feature, n)


def screening_pairs(sums: SplitSums, feature: interp.Feature) -> Pairs:
    return differing(validation_pairs(sums, feature), feature)[: sums.settings.by_preset(16, 48)]


def differing(pairs: Pairs, feature: interp.Feature) -> Pairs:
    return [(base, source) for base, source in pairs if feature.value(base) != feature.value(source)]


def choose_layer(sums: SplitSums, feature: interp.Feature, direction: interp.patching.Direction) -> LayerChoice:
    """Score each finalist as the share moved times the share of control pairs kept. A tie goes to the later layer."""
    screen = sums.interchange(screening_pairs(sums, feature), feature, [direction], direction.layers).table
    candidates = screen[screen.layer.isin(sums.layers_to_choose_from())].sort_values(["counterfactual", "layer"])
    shortlist = sorted(candidates.layer.tail(sums.settings.by_preset(4, 6)).tolist())
    finalists = sums.interchange(validation_pairs(sums, feature), feature, [direction], shortlist).table
    finalists = finalists.assign(score=finalists.counterfactual * finalists.kept.fillna(1))
    return LayerChoice(direction, screen, finalists.sort_values(["score", "layer"]))


def mean_difference(sums: SplitSums, feature: interp.Feature) -> LayerChoice:
    """The feature's mean difference, and its causal layer. The studies of a run find these once between them."""
    key = feature.name, feature.at, tuple(sums.fit), tuple(sums.validation)
    if key not in sums.work.found:
        sums.work.found[key] = choose_layer(sums, feature, sums.direction(feature, "mean-diff"))
    return sums.work.found[key]
