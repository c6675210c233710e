"""Many logistic regressions on the same features, solved together on one device.

Each fit has its own labels and its own training rows, and minimises what scikit-learn's
`StandardScaler` followed by `LogisticRegression(C=1)` does. The fits share their matrix products and a
preconditioner, which amounts to working in a whitened basis. That basis is made from all rows, but it
only shapes the path to each optimum. The optimum depends on the fit's training rows alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.engine.kernels import linear
from interp.errors import check_choice
from interp.names import Recipe

TOLERANCE = 1e-4
"""A fit has converged when no entry of its mean loss's gradient is larger. It is scikit-learn's rule."""

MAX_STEPS = 1000

_CURVATURE = 0.01
"""A typical p(1-p) near an optimum. It affects the speed only."""


@dataclass(frozen=True)
class Fits:
    """Linear classifiers on the raw features."""

    weight: Float[Tensor, "fit k d"]
    bias: Float[Tensor, "fit k"]
    converged: Bool[Tensor, "fit"]

    def predict(self, x: Float[Tensor, "n d"]) -> Int[Tensor, "fit n"]:
        # In float64, since a feature that barely varies gets a large weight that the bias must cancel.
        logits = F.linear(x.to(self.weight), self.weight.flatten(0, 1), self.bias.flatten())
        return rearrange(logits, "n (fit k) -> fit n k", fit=len(self.weight)).argmax(-1)


def solver(
    x: Float[Tensor, "n d"], recipe: str, seed: int
) -> Callable[[Int[Tensor, "fit n"], Bool[Tensor, "fit n"], int], Fits]:
    """A function that fits on `x`, given each fit's labels, its training rows and the number of classes."""
    if check_choice("recipe", recipe, Recipe) == "converged":
        return Features(x).fit
    return lambda labels, train, k: fit_by_adam(x, labels, train, k, seed)


class Features:
    """One layer's activations, standardised and ready for any number of fits."""

    def __init__(self, raw: Float[Tensor, "n d"]) -> None:
        self.mean = raw.mean(0)
        centred = raw - self.mean
        std = centred.square().mean(0).sqrt()
        # Variation at the level of rounding tells of batches, not of prompts, and must not be blown up.
        varies = std > 1e-5 * (self.mean.abs() + self.mean.abs().median())
        self.scale = torch.where(varies, 1 / std, 0)
        self.x = F.pad(centred.mul_(self.scale), (0, 1), value=1.0)  # the last column carries the bias
        self.xt = self.x.T.contiguous()
        hessian = linear(self.xt, self.xt).mul_(_CURVATURE)
        hessian.diagonal().add_(1)
        root = _invert_upper(torch.linalg.cholesky(hessian, upper=True))
        self.inverse = linear(root, root)

    def fit(self, labels: Int[Tensor, "fit n"], train: Bool[Tensor, "fit n"], k: int) -> Fits:
        """Preconditioned conjugate gradients. Each fit takes its own steps, and leaves once it converges."""
        live = _Descent(self, labels, train, k)
        solved, converged = live.weight.clone(), torch.zeros_like(train[:, 0])
        for _ in range(MAX_STEPS):
            done = live.measure() <= TOLERANCE
            if done.any():
                solved[live.index[done]], converged[live.index[done]] = live.weight[done], True
                live.keep(~done)
            if not len(live.index):
                break
            live.step()
        solved[live.index] = live.weight
        weight = solved[..., :-1].double() * self.scale
        return Fits(weight, solved[..., -1] - weight @ self.mean.double(), converged)


class _Descent:
    """The state of the fits that have not converged yet. Every tensor's first axis is the fit."""

    def __init__(self, features: Features, labels: Tensor, train: Tensor, k: int) -> None:
        self.features, self.index = features, torch.arange(len(labels), device=labels.device)
        self.rows = rearrange(train.float(), "fit n -> fit 1 n")
        size, xt = self.rows.sum(-1, keepdim=True), features.xt
        # Scaling by the training rows' deviation is the same as weighting the penalty by their variance.
        variance = _times(self.rows, xt.square()) / size - (_times(self.rows, xt) / size).square()
        variance = torch.where(variance > 1e-6, variance, 1)
        self.unit = size * variance.sqrt()
        # Two softmax rows hold half of a binary logit each, so their penalty counts double.
        self.penalty = F.pad(variance[..., :-1] * (2 if k == 2 else 1), (0, 1))
        self.target = rearrange(F.one_hot(labels, k), "fit n k -> fit k n").float().contiguous()
        self.logits = torch.zeros_like(self.target)
        self.weight = self.direction = self.scaled = xt.new_zeros(len(labels), k, len(xt))
        self.norm, self.loss = torch.ones_like(size), torch.full_like(size, torch.inf)

    def keep(self, fits: Bool[Tensor, "fit"]) -> None:
        vars(self).update({name: part[fits] for name, part in vars(self).items() if isinstance(part, Tensor)})

    def measure(self) -> Float[Tensor, "fit"]:
        """Compute the gradient, and return its largest entry as scikit-learn would see it."""
        self.chances = self.logits.softmax(1)
        self.gradient = _times((self.chances - self.target) * self.rows, self.features.xt)
        self.gradient += self.penalty * self.weight
        return (self.gradient.abs() / self.unit).amax((1, 2))

    def step(self) -> None:
        scaled = _times(self.gradient, self.features.inverse)
        momentum = (_dot(self.gradient, scaled - self.scaled) / self.norm).clamp(min=0)  # Polak and Ribiere
        direction = momentum * self.direction - scaled
        self.direction, self.scaled, self.norm = direction, scaled, _dot(self.gradient, scaled)

        # Newton's step along the direction. Logits are linear in it, so trying one costs no matrix product.
        change = _times(direction, self.features.x)
        moved = self.chances * change
        spread = (moved * change).sum(1, keepdim=True) - moved.sum(1, keepdim=True).square()
        curvature = _dot(spread, self.rows) + _dot(self.penalty * direction, direction)
        length = -_dot(self.gradient, direction) / curvature.clamp(min=1e-12)
        for _ in range(30):
            weight, logits = self.weight + length * direction, self.logits + length * change
            loss = _dot(self.penalty * weight, weight) / 2 - _dot(logits.log_softmax(1) * self.target, self.rows)
            overshot = loss > self.loss * (1 + 1e-5)
            if not overshot.any():
                break
            length = torch.where(overshot, length / 2, length)
        self.weight, self.logits, self.loss = weight, logits, loss


def fit_by_adam(
    x: Float[Tensor, "n d"], labels: Int[Tensor, "fit n"], train: Bool[Tensor, "fit n"], k: int, seed: int
) -> Fits:
    """The addition paper's recipe: unscaled features, and 10 epochs of Adam at 1e-3 in batches of 64."""
    generator = torch.Generator().manual_seed(seed)
    start = (2 * torch.rand(k, x.shape[1] + 1, generator=generator) - 1) / x.shape[1] ** 0.5  # as nn.Linear
    weight = start.to(x).repeat(len(labels), 1, 1)
    x, optimiser = F.pad(x, (0, 1), value=1.0), torch.optim.Adam([weight], lr=1e-3)
    for _ in range(10):
        order = (torch.rand(len(x), generator=generator).to(x) + ~train).argsort(1)  # training rows first
        for batch in order[:, : int(train.sum(1).max())].split(64, dim=1):
            counted = train.gather(1, batch)[..., None]
            error = ((x[batch] @ weight.mT).softmax(-1) - F.one_hot(labels.gather(1, batch), k)) * counted
            weight.grad = error.mT @ x[batch] / counted.sum(1, keepdim=True).clamp(min=1)
            optimiser.step()
    return Fits(weight[..., :-1].double(), weight[..., -1].double(), torch.zeros_like(train[:, 0]))


def _times(rows: Float[Tensor, "fit k d_in"], matrix: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "fit k d_out"]:
    """A softmax's rows sum to zero all the way down the descent, so of two rows one is enough to multiply."""
    if rows.shape[1] > 2:
        return linear(rows, matrix)
    first = linear(matrix, rows[:, 0].contiguous()).T  # this way round, it is the small matrix that is repacked
    return torch.stack([first, -first][: rows.shape[1]], dim=1)


def _invert_upper(upper: Float[Tensor, "d d"]) -> Float[Tensor, "d d"]:
    """By blocks, so that nearly all the work is matrix products."""
    half = len(upper) // 2
    if half < 128:
        return torch.linalg.solve_triangular(upper, torch.eye(len(upper), device=upper.device), upper=True)
    first, last = _invert_upper(upper[:half, :half]), _invert_upper(upper[half:, half:])
    inverse = torch.block_diag(first, last)
    inverse[:half, half:] = -linear(linear(first, upper[:half, half:].T), last.T)
    return inverse


def _dot(a: Tensor, b: Tensor) -> Float[Tensor, "fit 1 1"]:
    return (a * b).sum((1, 2), keepdim=True)
