"""Orderliness (Liu et al., section 3.2): how often an item's successor is also the nearest of those after it."""

import string
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.spatial.distance import cdist
from torch import Tensor

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, as_ordered, check_choice, check_count
from interp.engine.activations import Activations, as_tensor

Distance = Literal["euclidean", "cosine"]
TieRule = Literal["miss", "hit"]

_NULL_DIMENSIONS, _NULL_DECAY = 16, 0.25
_ROWS_AT_ONCE = 512
_ROUNDING = 1e-12
"""A generous bound on float64 error, relative to the quantities that are combined."""


@checked
def orderliness(
    vectors: Any,
    *,
    metric: Distance | Callable[[Any, Any], Any] = "euclidean",
    labels: Iterable[Any] | None = None,
    ties: TieRule = "miss",
) -> Any:
    """The share of items whose neighbour in the order is the nearest of all the items on that side.

    Args:
        vectors: A tensor or an array shaped (item, d), which gives a float. `Activations`, or the shape
            (layer, item, d), give an array with a score for each layer.
        metric: The distance: a name, or a function of two numpy vectors.
        labels: A value for each item to sort by: numbers, numerals, consecutive letters, or an ordered
            `pandas.Categorical`. Words have no order of their own, and are refused. By default the items are in order.
        ties: A tie for nearest is a `miss`, as in the authors' code. `hit` is the paper's equation taken
            literally, by which identical vectors score 1.
    """
    check_choice("tie rule", ties, TieRule)
    if not callable(metric):
        check_choice("metric", metric, Distance)
    values = as_tensor("the vectors", vectors.values if isinstance(vectors, Activations) else vectors).detach()
    if values.ndim not in (2, 3) or not values.shape[-1]:
        raise InputError(f"orderliness needs the shape (item, d) or (layer, item, d), not {tuple(values.shape)}.")
    n = check_count("the number of items", values.shape[-2], limits.ITEMS, least=2)
    order = list(range(n)) if labels is None else _order(labels, n)
    layers = values if values.ndim == 3 else [values]
    scores = np.array([_share_nearest(layer[order].cpu().double(), metric, ties) for layer in layers])
    return scores if values.ndim == 3 else float(scores[0])


def _order(labels: Iterable[Any], n: int) -> list[int]:
    if isinstance(kind := getattr(labels, "dtype", None), pd.CategoricalDtype) and kind.ordered:
        labels = [code if code >= 0 else np.nan for code in pd.Categorical(labels).codes.tolist()]
    listed = as_ordered("labels", list(labels) if isinstance(labels, str) else labels)
    if len(listed) != n:
        raise InputError(f"there are {len(listed)} labels for {n} items.")
    is_alphabet = all(isinstance(label, str) and len(label) == 1 for label in listed) and (
        "".join(sorted(set(listed))) in string.ascii_letters
    )
    listed = listed if is_alphabet else list(map(_sort_key, listed))
    if any(label != label for label in listed):
        raise InputError("a label is NaN, so it has no place in the order.")
    try:
        order = sorted(range(n), key=listed.__getitem__)
    except TypeError as error:
        raise InputError(f"the labels cannot be sorted: {error}.") from error
    for i, j in pairwise(order):
        if listed[i] == listed[j]:
            raise InputError(f"the label {listed[i]} is repeated: each item needs its own place in the order.")
    return order


def _sort_key(label: Any) -> Any:
    """A numeral sorts as its number. Any other text would sort alphabetically, which is seldom its order."""
    if isinstance(label, tuple | list):
        return tuple(map(_sort_key, label))
    try:
        return Decimal(label) if isinstance(label, str) else label
    except InvalidOperation:
        raise InputError(
            f"the labels cannot be sorted: {label!r} is text, so its place in the order is unknown. Leave them out to "
            "keep the items in the order given, or give each its rank as a number."
        ) from None


def _share_nearest(x: Float[Tensor, "n d"], metric: str | Callable[..., Any], ties: str) -> float:
    """The orderliness of one layer's vectors, which are given in their order."""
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
    """For each item, whether the next item is the nearest of all the later ones.

    A matrix product settles the clear cases. Its rounding could decide the close ones, so there the
    distances are taken again, from differences.
    """
    centred = x - x.mean(0)
    squares = centred.square().sum(1)
    first_seen: dict[bytes, int] = {}
    same_as = torch.tensor([first_seen.setdefault(row.tobytes(), i) for i, row in enumerate(x.numpy())])
    hits = torch.zeros(len(x) - 1, dtype=torch.bool)
    for start in range(0, len(x) - 1, _ROWS_AT_ONCE):
        rows, later = slice(start, min(start + _ROWS_AT_ONCE, len(x) - 1)), slice(start + 1, None)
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


def _hits_by_function(x: np.ndarray, metric: Callable[..., Any], ties: str) -> list[bool]:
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


@dataclass(frozen=True)
class Chance:
    """The mean and standard deviation of orderliness under a null model."""

    mean: float
    std: float


@checked
def orderliness_chance(n: int, *, dimensions: int = 2, trials: int = 300, seed: int = 0) -> Chance:
    """The orderliness of `n` items in random order: its exact mean, and its spread over Gaussian points.

    With m items to one side, the neighbour is the nearest with probability 1/m. So the mean is
    H(n-1)/(n-1), where H is the harmonic number, whatever the points.

    Args:
        n: The number of items.
        dimensions: The number of dimensions of the Gaussian points.
        trials: How many sets of points to draw. Long lists get fewer.
        seed: The seed of the random points.
    """
    check_count("n", n, limits.ITEMS, least=2)
    check_count("dimensions", dimensions, 100_000)
    rng = np.random.default_rng(abs(seed))
    scores = [orderliness(rng.standard_normal((n, dimensions))) for _ in range(_affordable(trials, n))]
    return Chance(sum(1 / m for m in range(1, n)) / (n - 1), float(np.std(scores, ddof=1)))


@checked
def orderliness_null(tokens: Iterable[Sequence[Hashable]], *, trials: int = 300, seed: int = 0) -> Chance:
    """The orderliness that tokenisation alone can give, measured on random vectors built from each item's tokens.

    With a token for each digit, 120 to 129 share their first two tokens. Vectors that merely keep such items together
    score about 0.28, without encoding the order of the digits. So each item here is a sum of random vectors, one for
    each token and its index, and each a quarter as long as the one before. Items of different lengths either share
    those vectors or do not, whichever scores higher. If every item is one token, this is `orderliness_chance`.

    Args:
        tokens: Each item's tokens, as ids or as text, with the items in order. A string is its characters.
        trials: How many sets of vectors to draw. Long lists get fewer.
        seed: The seed of the random vectors.
    """
    items = [tuple(item.tolist() if hasattr(item, "tolist") else item) for item in as_list("tokens", tokens, Iterable)]
    n = check_count("the number of items", len(items), limits.ITEMS, least=2)
    while all(items) and len({item[0] for item in items}) == 1:  # such as BOS, or a context
        items = [item[1:] for item in items]
    rng, found = np.random.default_rng(abs(seed)), []
    for by_length in (False, True):
        index: dict[Hashable, int] = {}
        rows, columns, weights = [], [], []
        for row, item in enumerate(items):
            keys = [(by_length and len(item), k, token) for k, token in enumerate(item)]
            rows += [row] * len(item)
            columns += [index.setdefault(key, len(index)) for key in keys]
            weights += [_NULL_DECAY**k for k in range(len(item))]
        token_weights = sparse.csr_array((weights, (rows, columns)), shape=(n, len(index)))
        draws = (rng.standard_normal((len(index), _NULL_DIMENSIONS)) for _ in range(_affordable(trials, n)))
        scores = [orderliness(token_weights @ vectors) for vectors in draws]
        found.append(Chance(float(np.mean(scores)), float(np.std(scores, ddof=1))))
    return max(found, key=lambda null: null.mean)


def _affordable(trials: int, n: int) -> int:
    """The number of trials to run. Long lists would take minutes, so they get fewer than were asked for."""
    return min(check_count("trials", trials, 100_000, least=2), max(10, int(3e8) // n**2))
