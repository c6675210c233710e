"""A percentile bootstrap of ratios of sums."""

import numpy as np
from jaxtyping import Float

_BATCHES, _DRAWS_IN_BATCH = 10, 100


def ratio_bounds(
    parts: Float[np.ndarray, "ratio n"], wholes: Float[np.ndarray, "n"], seed: int
) -> Float[np.ndarray, "ratio 2"]:
    """The 95% interval of `sum(row) / sum(wholes)` for each row of `parts`, all on the same draws."""
    rng, n = np.random.default_rng(abs(seed)), len(wholes)
    by_example, batches = np.vstack([wholes, parts]).T, []
    for _ in range(_BATCHES):
        draws = rng.integers(n, size=(_DRAWS_IN_BATCH, n))
        times_drawn = np.stack([np.bincount(draw, minlength=n) for draw in draws])
        batches.append(times_drawn @ by_example)
    sums = np.vstack(batches)
    sums = sums[sums[:, 0] != 0]
    return np.quantile(sums[:, 1:] / sums[:, :1], [0.025, 0.975], axis=0).T
