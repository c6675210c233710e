"""Ridge regression in which one eigendecomposition serves every target and every penalty."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor


class Ridge:
    """The singular value decomposition `x - mean = u * sqrt(variances) @ v.T`, the largest part first.

    The decomposition comes from the smaller of the two Gram matrices, which is several times as fast but needs float64.
    """

    def __init__(self, x: Float[Tensor, "n d"]) -> None:
        self.mean = x.mean(0)
        self.centred = x - self.mean
        is_wide = x.shape[0] <= x.shape[1]
        rows = self.centred if is_wide else self.centred.T
        variances, left = torch.linalg.eigh(rows @ rows.T)
        is_real = variances > 1e-13 * variances[-1].abs()
        self.variances, left = variances[is_real].flip(0), left[:, is_real].flip(1)
        self.u = left if is_wide else self.centred @ left / self.variances.sqrt()

    def components(self, rank: int) -> Float[Tensor, "d rank"]:
        """The leading principal components, which are the first columns of `v`."""
        return self.centred.T @ self.u[:, :rank] / self.variances[:rank].sqrt()

    def fit(
        self, y: Float[Tensor, "n k"], penalties: Float[Tensor, "k"]
    ) -> tuple[Float[Tensor, "k d"], Float[Tensor, "k"]]:
        """Each column's weights and bias, at its own penalty. The bias is not penalised."""
        dual = self.u @ (self.u.T @ (y - y.mean(0)) / (self.variances[:, None] + penalties))
        weight = dual.T @ self.centred
        return weight, y.mean(0) - weight @ self.mean

    def left_out_errors(
        self, y: Float[Tensor, "n k"], groups: Sequence[int], penalties: Float[Tensor, "penalty"]
    ) -> Float[Tensor, "penalty k"]:
        """The sum of squared errors when each group is predicted by a fit on all the others.

        No refit is needed: a group's errors are `inverse(I - H) @ residuals`, with H its block of the hat matrix.
        """
        y, n = y - y.mean(0), len(y)
        shrinkage = self.variances / (self.variances + penalties[:, None])
        shrunk = einsum(shrinkage, self.u.T @ y, "penalty rank, rank k -> rank penalty k")
        residuals = y - rearrange(self.u @ shrunk.flatten(1), "n (penalty k) -> penalty n k", k=y.shape[1])

        total = y.new_zeros(len(penalties), y.shape[1])
        for size, members in _by_size(groups).items():
            u, own = self.u[members], residuals[:, members]
            if size == 1:
                leverage = 1 / n + shrinkage @ u[:, 0].square().T
                errors = own / (1 - leverage[:, :, None, None])
            else:
                identity = torch.eye(size, dtype=y.dtype, device=y.device)
                blocks = (identity - 1 / n - (u * factors) @ u.mT for factors in shrinkage)
                errors = torch.stack(list(map(torch.linalg.solve, blocks, own)))
            total += errors.square().sum((1, 2))
        return total


def default_penalties(x: Float[Tensor, "n d"]) -> Float[Tensor, "penalty"]:
    """Penalties from negligible to overwhelming. The smallest still hides float32's rounding, which varies by batch."""
    return x.square().sum().clamp(min=1e-30) * torch.logspace(-10, 1, 23, dtype=x.dtype, device=x.device)


def _by_size(groups: Sequence[int]) -> dict[int, Tensor]:
    """The rows of all groups of each size, shaped (group, size)."""
    rows, by_size = defaultdict(list), defaultdict(list)
    for row, group in enumerate(groups):
        rows[group].append(row)
    for members in rows.values():
        by_size[len(members)].append(members)
    return {size: torch.tensor(members) for size, members in by_size.items()}
