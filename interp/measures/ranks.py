"""Where the true token stands among the logits of each layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.results import bounds, intervals
from interp.results.dependence import Dependence, memberships


def rank_true_tokens(logits: Float[Tensor, "layer slot d_vocab"], true: Sequence[int]) -> Float[Tensor, "3 layer slot"]:
    """The top token, the true token's rank, and its probability."""
    own = torch.stack([logits[:, slot, token] for slot, token in enumerate(true)], dim=1)
    top = logits.max(-1).indices
    rank = 1 + torch.count_nonzero(logits > own[..., None], dim=-1)
    return torch.stack([top, rank, (own - logits.logsumexp(-1)).exp()]).float()


def summarise(
    ranked: Float[Tensor, "3 layer prompt"], true: Int[np.ndarray, "prompt"], groups: Sequence[Any]
) -> tuple[list[dict[str, float]], dict[str, float]]:
    """A row for each layer, and the columns for the prompts whose true token is never top-1."""
    top, rank, probability = ranked.cpu().numpy()
    top1 = top == true
    first_top1 = np.where(top1.any(0), top1.argmax(0), -1)
    frequency = pd.Series(true).value_counts()
    dependence, rows = Dependence(memberships(len(true), groups, None)), []
    for i in range(len(top)):
        # For how many of the other prompts each top token would be right.
        others = frequency.reindex(top[i].astype(int), fill_value=0).to_numpy() - top1[i]
        median, first, third = np.quantile(rank[i].astype(float), [0.5, 0.25, 0.75])
        trials = dependence.effective_trials((rank[i] <= median).astype(float), np.ones(len(true)))
        below, above = bounds.binomial(0.5, trials)  # the quantiles that the true median could be (Woodruff)
        low, high = np.quantile(rank[i], below, method="lower"), np.quantile(rank[i], above, method="higher")
        rows.append(
            {"n": len(true), "n_effective": dependence.effective_trials(top1[i].astype(float), np.ones(len(true)))}
            | intervals.rate("top1", top1[i], groups=groups)
            | {"control": others.mean() / (len(true) - 1) if len(true) > 1 else np.nan}
            | intervals.rate("first_top1", first_top1 == i, prefix="first_top1_", groups=groups)
            | {"rank": median, "rank_low": float(low), "rank_high": float(high), "rank_q1": first, "rank_q3": third}
            | intervals.rate("probability", probability[i].clip(0, 1), prefix="probability_", groups=groups)
        )
    return rows, intervals.rate("first_top1", first_top1 == -1, prefix="first_top1_", groups=groups)
