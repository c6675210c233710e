"""Two-dimensional pictures of ordered vectors, with what the picture does to their orderliness."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.sparse import SparseEfficiencyWarning
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.manifold import TSNE, Isomap

from interp.core.arguments import checked
from interp.core.errors import InputError, check_choice
from interp.core.names import ProjectionMethod
from interp.core.progress import each
from interp.engine.activations import as_tensor
from interp.measures.orderliness import orderliness

_PERPLEXITIES = (30, 20, 40, 10, 50, 60, 15, 80, 100, 120, 5, 25, 35, 70, 90, 110, 3, 2)


@dataclass(frozen=True, eq=False)
class Projection:
    """The projected `points`, and their orderliness `before` and `after` the projection."""

    points: Float[np.ndarray, "item 2"]
    method: str
    before: float
    after: float
    faithful: bool
    """Whether orderliness changed by less than the tolerance."""
    perplexity: float | None = None


@checked
def project(vectors: Any, *, method: ProjectionMethod = "tsne", tolerance: float = 0.02, seed: int = 0) -> Projection:
    """Project ordered vectors onto a plane, and measure what that does to their orderliness.

    Args:
        vectors: A tensor or an array shaped (item, d), with the items in order.
        method: `tsne`, `pca`, `svd` or `isomap`. t-SNE tries perplexities until one is faithful, or keeps the closest.
        tolerance: The picture is `faithful` if orderliness changes by less than this.
        seed: The seed of the method's random draws.
    """
    check_choice("projection", method, ProjectionMethod)
    x = as_tensor("the vectors", vectors).detach().cpu().double().numpy()
    if x.ndim != 2 or min(x.shape) < 3 or not np.ptp(x, axis=0).any():
        raise InputError("a projection needs at least three vectors, of three dimensions or more, that differ.")
    before = orderliness(x)

    def attempt(reducer: Any, perplexity: float | None = None) -> Projection:
        with warnings.catch_warnings():  # Isomap joins up a graph that falls apart, and is loud about it
            warnings.filterwarnings("ignore", "The number of connected components")
            warnings.simplefilter("ignore", SparseEfficiencyWarning)
            points = reducer.fit_transform(x)
        after = orderliness(points)
        return Projection(points, method, before, after, abs(after - before) < tolerance, perplexity)

    if method == "isomap":
        return attempt(Isomap(n_neighbors=min(10, len(x) - 1), eigen_solver="dense"))
    if method != "tsne":
        return attempt((PCA if method == "pca" else TruncatedSVD)(2, random_state=seed % 2**32))
    attempts = []
    for perplexity in each("projecting", [p for p in _PERPLEXITIES if p < len(x)]):
        attempts.append(attempt(TSNE(perplexity=perplexity, random_state=seed % 2**32), perplexity))
        if attempts[-1].faithful:
            break
    return min(attempts, key=lambda found: abs(found.after - before))
