"""How much work each step of the swap protocol does."""

from dataclasses import dataclass, replace

import interp
from interp.studies.common.causal import FEWEST, is_trial, warn_of_trial


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Numbers of pairs, problems, layers and steps. Each set of pairs comes with half as many control pairs."""

    test_pairs: int
    das_layers: int
    das_problems: int
    das_pairs: int
    das_steps: int
    is_exhaustive: bool
    """Whether to test at every layer, at other positions and on other kinds of sum. No claim rests on those."""


QUICK = Sizes(test_pairs=80, das_layers=1, das_problems=200, das_pairs=128, das_steps=30, is_exhaustive=False)
PAPER = Sizes(test_pairs=300, das_layers=3, das_problems=600, das_pairs=512, das_steps=150, is_exhaustive=True)


def sizes_for(settings: interp.Settings) -> Sizes:
    """The preset's sizes, with the number of pairs that the user asked for."""
    sizes = QUICK if settings.preset == "quick" else PAPER
    sizes = replace(sizes, test_pairs=settings.pairs or sizes.test_pairs)
    if not is_trial(settings):
        return sizes
    warn_of_trial(settings)
    few = max(FEWEST, sizes.test_pairs)
    return replace(sizes, das_layers=1, das_problems=2 * few, das_pairs=few, das_steps=few)
