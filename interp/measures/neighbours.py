"""How often a vector's neighbour in an order is also its nearest on that side, with ties decided exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from torch import Tensor

from interp.core.errors import InputError

_ROWS = 512
_ROUNDING = 1e-12
"""A generous bound on float64 error, relative to the quantities that are combined."""


def share_nearest(x: Float[Tensor, "n d"], metric: str | Callable[..., Any], ties: str) -> float:
    """The orderliness of vectors that are given in their order."""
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
