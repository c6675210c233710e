"""Orderliness (Liu et al., section 3.2): how often an item's successor is also the nearest of those after it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from torch import Tensor

from interp import limits
from interp.engine.activations import Activations
from interp.errors import InputError, check_choice, check_count

Metric = str | Callable[[Any, Any], Any]

_ROWS = 512
_ROUNDING = 1e-12
"""A generous bound on float64 error, relative to the quantities that are combined."""


def orderliness(
    vectors: Any, *, metric: Metric = "euclidean", labels: Iterable[Any] | None = None, ties: str = "miss"
) -> Any:
    """The share of items whose neighbour in the order is the nearest of all the items on that side.

    `vectors` is shaped (item, d), which gives a float, or (layer, item, d), which gives an array.
    Items are in order, or are sorted by `labels`. `metric` is `euclidean`, `cosine`, or a distance between
    two numpy vectors. A tie for nearest is a `miss`, as in the authors' code. `ties="hit"` is the paper's
    equation taken literally, by which identical vectors score 1.
    """
    check_choice("tie rule", ties, ("miss", "hit"))
    if not callable(metric):
        check_choice("metric", metric, ("euclidean", "cosine"))
    values = _as_tensor(vectors.values if isinstance(vectors, Activations) else vectors)
    n = check_count("the number of items", values.shape[-2], limits.ITEMS, least=2)
    order = list(range(n)) if labels is None else _order(labels, n)
    scores = np.array(
        [_score(layer[order].cpu().double(), metric, ties) for layer in values.reshape(-1, *values.shape[-2:])]
    )
    return scores if values.ndim == 3 else float(scores[0])


@dataclass(frozen=True)
class Chance:
    mean: float
    std: float


def orderliness_chance(n: int, *, dimensions: int = 2, trials: int = 300, seed: int = 0) -> Chance:
    """The orderliness of `n` items in random order: its exact mean, and its spread over Gaussian points.

    With m items to one side, the neighbour is the nearest with probability 1/m. So the mean is
    H(n-1)/(n-1), where H is the harmonic number, whatever the points.
    """
    check_count("n", n, limits.ITEMS, least=2)
    check_count("trials", trials, 100_000, least=2)
    check_count("dimensions", dimensions, 100_000)
    trials = min(trials, max(10, int(3e8) // n**2))  # long lists would take minutes, for a spread near 0
    rng = np.random.default_rng(seed)
    scores = [orderliness(rng.standard_normal((n, dimensions))) for _ in range(trials)]
    return Chance(sum(1 / m for m in range(1, n)) / (n - 1), float(np.std(scores, ddof=1)))


def _as_tensor(vectors: Any) -> Tensor:
    try:
        if isinstance(vectors, list | tuple) and vectors and isinstance(vectors[0], Tensor):
            vectors = torch.stack(list(vectors))
        values = vectors.detach() if isinstance(vectors, Tensor) else torch.from_numpy(np.array(vectors, float))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError("orderliness needs an array of numbers, with every vector of one length.") from error
    if values.ndim not in (2, 3) or not values.shape[-1]:
        raise InputError(f"orderliness needs the shape (item, d) or (layer, item, d), not {tuple(values.shape)}.")
    return values


def _order(labels: Iterable[Any], n: int) -> list[int]:
    listed = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(listed) != n:
        raise InputError(f"there are {len(listed)} labels for {n} items.")
    if any(label != label for label in listed):
        raise InputError("a label is NaN, so it has no place in the order.")
    try:
        order = sorted(range(n), key=listed.__getitem__)
    except TypeError as error:
        raise InputError(f"the labels cannot be sorted: {error}.") from error
    for i, j in pairwise(order):
        if listed[i] == listed[j]:
            raise InputError(f"the label {listed[i]!r} is repeated: each item needs its own place in the order.")
    return order


def _score(x: Float[Tensor, "n d"], metric: Metric, ties: str) -> float:
    if not x.isfinite().all():
        raise InputError(f"item {int((~x.isfinite()).any(1).int().argmax())} holds NaN or infinity.")
    if metric == "cosine":  # on the unit sphere, Euclidean distance ranks pairs as cosine distance does
        if not (lengths := x.norm(dim=1, keepdim=True)).all():
            raise InputError(f"item {int(lengths.argmin())} is the zero vector, which has no cosine distance.")
        x = x / lengths
    if callable(metric):
        sides = [_hits_by_function(side.numpy(), metric, ties) for side in (x, x.flip(0))]
    else:
        sides = [_hits(side, ties, _ROUNDING if metric == "cosine" else 0.0).tolist() for side in (x, x.flip(0))]
    return float(np.concatenate(sides).mean())


def _hits(x: Float[Tensor, "n d"], ties: str, floor: float) -> Bool[Tensor, "n-1"]:
    """For each item, whether the next one is the nearest of those after it.

    A matrix product settles the clear cases. Its rounding could decide the close ones, so there the
    distances are taken again, from differences.
    """
    centred = x - x.mean(0)
    squares = centred.square().sum(1)
    first_seen: dict[bytes, int] = {}
    same_as = torch.tensor([first_seen.setdefault(row.tobytes(), i) for i, row in enumerate(x.numpy())])
    hits = torch.zeros(len(x) - 1, dtype=torch.bool)
    for start in range(0, len(x) - 1, _ROWS):
        rows, later = slice(start, min(start + _ROWS, len(x) - 1)), slice(start + 1, None)
        scale = squares[rows, None] + squares[later]
        distance = scale - 2 * centred[rows] @ centred[later].T  # the diagonal holds each item's successor
        lead = distance - distance.diagonal()[:, None]
        lead.masked_fill_(torch.ones_like(lead, dtype=torch.bool).tril(), torch.inf)
        doubt = _ROUNDING * (scale + scale.diagonal()[:, None]) + floor**2
        hits[rows] = (lead > doubt).all(1)
        for row in (~hits[rows] & (lead >= -doubt).all(1)).nonzero().flatten().tolist():
            i, rivals = start + row, same_as[later][lead[row] <= doubt[row]].unique()
            exact = (x[[i + 1, *rivals.tolist()]] - x[i]).norm(dim=1)
            hits[i] = _wins(float(exact[0]), float(exact[1:].min()), ties, floor)
    return hits


def _hits_by_function(x: NDArray[Any], metric: Callable[..., Any], ties: str) -> list[bool]:
    hits = []
    for i in range(len(x) - 1):
        distance = cdist(x[i : i + 1], x[i + 1 :], metric)[0]
        if np.isnan(distance).any():
            raise InputError("the distance function returned NaN.")
        hits.append(_wins(float(distance[0]), float(distance[1:].min(initial=np.inf)), ties, 0.0))
    return hits


def _wins(own: float, rival: float, ties: str, floor: float) -> bool:
    tied = abs(own - rival) <= _ROUNDING * abs(own) + floor
    return ties == "hit" if tied else own < rival
