"""Many logistic regressions on the same features, solved together on one device.

Each fit has its own labels and its own training rows, and minimises what scikit-learn's
`StandardScaler` followed by `LogisticRegression(C=1)` does. The fits share their matrix products and a
preconditioner, which amounts to working in a whitened basis. That basis is made from all rows, but it
only shapes the path to each optimum. The optimum depends on the fit's training rows alone.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.core.errors import InterpError, check_choice
from interp.core.names import Recipe
from interp.engine.fast.kernels import linear, multiplier

TOLERANCE = 1e-4
"""A fit has converged when no entry of its mean loss's gradient is larger. It is scikit-learn's rule."""

WEIGHT_TOLERANCE = 1e-7
"""The tolerance to aim for if the weights will be used, and not just the predictions. At `TOLERANCE` they are so far
from the optimum that rounding in the states can change a patch along them by a tenth."""

MAX_STEPS = 1000

_BAND = 256

_WIDE = 4096
"""With more features than this, and fewer examples, a fit works with the examples' Gram matrix."""

_CURVATURE = 0.003
"""A typical p(1-p) near an optimum. It affects the speed only."""


@dataclass(frozen=True)
class Fits:
    """Linear classifiers on the raw features."""

    weight: Float[Tensor, "fit k d"]
    bias: Float[Tensor, "fit k"]

    def predict(self, x: Float[Tensor, "n d"]) -> Int[Tensor, "fit n"]:
        # In float64, since a feature that barely varies gets a large weight that the bias must cancel.
        logits = F.linear(x.to(self.weight), self.weight.flatten(0, 1), self.bias.flatten())
        return rearrange(logits, "n (fit k) -> fit n k", fit=len(self.weight)).argmax(-1)


def solver(
    x: Float[Tensor, "n d"], recipe: str, seed: int, tolerance: float = TOLERANCE
) -> Callable[[Int[Tensor, "fit n"], Bool[Tensor, "fit n"], int], Fits]:
    """A function that fits on `x`, given each fit's labels, its training rows and the number of classes."""
    if check_choice("recipe", recipe, Recipe) == "converged":
        return functools.partial(Features(x).fit, tolerance=tolerance)
    return lambda labels, train, k: fit_by_adam(x, labels, train, k, seed)


class Features:
    """One layer's activations, standardised and ready for any number of fits."""

    def __init__(self, raw: Float[Tensor, "n d"]) -> None:
        self.mean = raw.mean(0)
        centred = raw - self.mean
        std = centred.square().mean(0).sqrt()
        # Variation at the level of rounding reflects the batches, not the prompts, and must not be amplified.
        varies = std > 1e-5 * (self.mean.abs() + self.mean.abs().median()) + 1e-8 * std.max()
        self.scale = torch.where(varies, 1 / std, 0)
        x = F.pad(centred.mul_(self.scale), (0, 1), value=1.0)  # the last column carries the bias
        self.xt = x.T.contiguous()
        self.logits_of, self.gradient_of = multiplier(x), multiplier(self.xt)
        is_wide = len(self.xt) > max(len(x), _WIDE)
        self.preconditioned = self._through_examples(x) if is_wide else self._through_features()

    def _through_features(self) -> Callable[[Tensor], Tensor]:
        """Multiplication by the inverse of a typical Hessian, `I + curvature * x.T @ x`."""
        hessian = _gram(self.xt).mul_(_CURVATURE)
        hessian.diagonal().add_(1)
        return multiplier(_gram(_invert_upper(torch.linalg.cholesky(hessian, upper=True)), is_upper=True))

    def _through_examples(self, x: Float[Tensor, "n d"]) -> Callable[[Tensor], Tensor]:
        """The same by Woodbury's identity, which needs no matrix of d by d. For 32,000 latents, one would be 4 GB."""
        gram = x.new_zeros(len(x), len(x), dtype=torch.float64)
        for band in map(Tensor.double, x.split(_WIDE, dim=1)):
            gram.addmm_(band, band.T)
        gram.diagonal().add_(1 / _CURVATURE)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        return lambda gradient: gradient - self.gradient_of((self.logits_of(gradient).double() @ inverse).float())

    def fit(
        self, labels: Int[Tensor, "fit n"], train: Bool[Tensor, "fit n"], k: int, tolerance: float = TOLERANCE
    ) -> Fits:
        """Fit by preconditioned conjugate gradients. Each fit takes its own steps, and stops at `tolerance`."""
        live = _Descent(self, labels, train, k)
        solved, converged = live.weight.clone(), torch.zeros_like(train[:, 0])
        for _ in range(MAX_STEPS):
            gradient = live.measure()
            converged[live.index], done = gradient <= TOLERANCE, gradient <= tolerance
            if done.any():
                solved[live.index[done]] = live.weight[done]
                live.keep(~done)
            if not len(live.index):
                break
            live.step()
        if not converged.all():
            raise InterpError(
                f"a probe has not converged after {MAX_STEPS:,} steps, so it would understate what can be read. "
                "Nearly collinear features cause this: probe their leading principal components instead."
            )
        solved[live.index] = live.weight
        if k == 2:
            solved = torch.cat([-solved, solved], dim=1) / 2
        weight = solved[..., :-1].double() * self.scale
        return Fits(weight, solved[..., -1] - weight @ self.mean.double())


class _Descent:
    """The state of the fits that have not converged yet. Every tensor's first axis is the fit.

    A fit of two classes has one row of weights, for the difference of their logits. Otherwise each class has a row.
    """

    def __init__(self, features: Features, labels: Tensor, train: Tensor, k: int) -> None:
        self.features, self.index = features, torch.arange(len(labels), device=labels.device)
        self.is_binary, self.rows = k == 2, rearrange(train.float(), "fit n -> fit 1 n")
        size, xt = self.rows.sum(-1, keepdim=True), features.xt
        # Scaling by the training rows' deviation is the same as weighting the penalty by their variance.
        variance = linear(self.rows, xt.square()) / size - (features.gradient_of(self.rows) / size).square()
        variance = torch.where(variance > 1e-6, variance, 1)
        self.unit, self.penalty = size * variance.sqrt(), F.pad(variance[..., :-1], (0, 1))
        one_hot = rearrange(F.one_hot(labels, k), "fit n k -> fit k n")
        self.target = one_hot[:, int(self.is_binary) :].float().contiguous()
        self.logits = torch.zeros_like(self.target)
        self.weight = self.direction = self.scaled = xt.new_zeros(*self.target.shape[:2], len(xt))
        self.norm, self.loss = torch.ones_like(size), torch.full_like(size, torch.inf)

    def keep(self, fits: Bool[Tensor, "fit"]) -> None:
        kept = fits.nonzero()[:, 0]
        parts = vars(self).items()
        vars(self).update({name: part.index_select(0, kept) for name, part in parts if isinstance(part, Tensor)})

    def measure(self) -> Float[Tensor, "fit"]:
        """Compute the gradient, and return its largest entry as scikit-learn would see it."""
        self.probabilities = self.logits.sigmoid() if self.is_binary else self.logits.softmax(1)
        self.gradient = self.features.gradient_of((self.probabilities - self.target) * self.rows)
        self.gradient.addcmul_(self.penalty, self.weight)
        return (self.gradient.abs() / self.unit).amax((1, 2))

    def step(self) -> None:
        scaled = self.features.preconditioned(self.gradient)
        momentum = (_dot(self.gradient, scaled - self.scaled) / self.norm).clamp(min=0)  # Polak and Ribiere
        direction = momentum * self.direction - scaled
        self.direction, self.scaled, self.norm = direction, scaled, _dot(self.gradient, scaled)

        # Newton's step along the direction. Logits are linear in it, so trying one costs no matrix product.
        change = self.features.logits_of(direction)
        moved = self.probabilities * change
        spread = (moved * change).sum(1, keepdim=True) - moved.sum(1, keepdim=True).square()
        curvature = _dot(spread, self.rows) + _dot(self.penalty * direction, direction)
        length = -_dot(self.gradient, direction) / curvature.clamp(min=1e-12)
        for _ in range(30):
            weight, logits = self.weight.addcmul(length, direction), self.logits.addcmul(length, change)
            loss = _dot(self.penalty * weight, weight) / 2 - _dot(self._log_likelihood(logits), self.rows)
            overshot = loss > self.loss * (1 + 1e-5)
            if not overshot.any():
                break
            length = torch.where(overshot, length / 2, length)
        self.weight, self.logits, self.loss = weight, logits, loss

    def _log_likelihood(self, logits: Tensor) -> Tensor:
        if self.is_binary:
            return F.logsigmoid(logits * (2 * self.target - 1))
        return logits.log_softmax(1) * self.target


def fit_by_adam(
    x: Float[Tensor, "n d"], labels: Int[Tensor, "fit n"], train: Bool[Tensor, "fit n"], k: int, seed: int
) -> Fits:
    """Fit by the addition paper's recipe: unscaled features, and 10 epochs of Adam at 1e-3 in batches of 64."""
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
    return Fits(weight[..., :-1].double(), weight[..., -1].double())


def _gram(rows: Float[Tensor, "d n"], *, is_upper: bool = False) -> Float[Tensor, "d d"]:
    """`rows @ rows.T` in bands, skipping the symmetric half and the zeros of an upper triangular matrix."""
    gram = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), _BAND):
        end, used = start + _BAND, rows[:, start:] if is_upper else rows
        band = linear(used[:end], used[start:end])
        gram[:end, start:end], gram[start:end, :end] = band, band.T
    return gram


def _invert_upper(upper: Float[Tensor, "d d"]) -> Float[Tensor, "d d"]:
    """Invert an upper triangular matrix by blocks, so that nearly all the work is matrix products."""
    half = len(upper) // 2
    if half < 128:
        return torch.linalg.solve_triangular(upper, torch.eye(len(upper), device=upper.device), upper=True)
    first, last = _invert_upper(upper[:half, :half]), _invert_upper(upper[half:, half:])
    inverse = torch.block_diag(first, last)
    inverse[:half, half:] = -linear(linear(first, upper[:half, half:].T), last.T)
    return inverse


def _dot(a: Tensor, b: Tensor) -> Float[Tensor, "fit 1 1"]:
    return (a * b).sum((1, 2), keepdim=True)
