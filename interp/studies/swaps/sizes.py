"""How much work each step of the swap protocol does."""

from dataclasses import dataclass, replace

import interp
from interp.studies.common.causal import FEWEST, is_trial, warn_of_trial


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Numbers of pairs, problems, layers and steps. Each set of pairs comes with half as many control pairs."""

    test_pairs: int
    validation_pairs: int
    das_layers: int
    das_problems: int
    das_pairs: int
    das_steps: int
    decoded_pairs: int
    transfer_problems: int
    transfer_pairs: int
    position_pairs: int
    position_layers: int | None
    """About how many layers to try at other positions, where a swap costs ten times as much. None is all."""
    test_layers: int | None = None
    """About how many layers to test, besides those around the chosen ones. If set, layers come from a shortlist."""
    decodes_best_only: bool = False
    """If False, answers are also decoded under the whole-vector swap and under a random patch of the same size."""


QUICK = Sizes(
    test_pairs=80,
    validation_pairs=32,
    das_layers=2,
    das_problems=200,
    das_pairs=128,
    das_steps=30,
    decoded_pairs=40,
    transfer_problems=64,
    transfer_pairs=32,
    position_pairs=32,
    position_layers=8,
)
PAPER = Sizes(
    test_pairs=300,
    validation_pairs=150,
    das_layers=3,
    das_problems=600,
    das_pairs=512,
    das_steps=150,
    decoded_pairs=100,
    transfer_problems=200,
    transfer_pairs=100,
    position_pairs=150,
    position_layers=None,
)
BRIEF = Sizes(
    test_pairs=48,
    validation_pairs=32,
    das_layers=1,
    das_problems=80,
    das_pairs=48,
    das_steps=15,
    decoded_pairs=16,
    transfer_problems=32,
    transfer_pairs=16,
    position_pairs=16,
    position_layers=4,
    test_layers=4,
    decodes_best_only=True,
)
"""Smaller sizes, for a study that has other work to fit into the quick preset's few minutes."""


def sizes_for(settings: interp.Settings, quick: Sizes = QUICK, paper: Sizes = PAPER) -> Sizes:
    """The preset's sizes, with the number of pairs and the layers that the user asked for."""
    sizes = quick if settings.preset == "quick" else paper
    if settings.layers is not None:
        sizes = replace(sizes, position_layers=None, test_layers=None)
    n = settings.pairs or sizes.test_pairs
    if is_trial(settings):
        warn_of_trial(settings)
        few = max(FEWEST, n)
        sizes = replace(
            sizes,
            validation_pairs=few,
            das_layers=1,
            das_problems=2 * few,
            das_pairs=few,
            das_steps=min(few, sizes.das_steps),
            transfer_problems=min(few + 4, sizes.transfer_problems),
            decodes_best_only=True,
        )
    return replace(
        sizes,
        test_pairs=n,
        decoded_pairs=min(n, sizes.decoded_pairs),
        transfer_pairs=min(n, sizes.transfer_pairs),
        position_pairs=min(n, sizes.position_pairs),
    )
