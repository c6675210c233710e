"""`reusing_runs` and `reusing_prefixes`, which keep the fast path's unedited states for later calls."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import check_count
from interp.engine import options
from interp.engine.fast.tree import KeyValueCache, PrefixTree, key_value_bytes, key_width
from interp.models.dictionary import model_site
from interp.models.fingerprints import computation
from interp.models.model import Model, check_model, device_of, latest_call
from interp.models.sites import Point, site_shape

Prefix = tuple[int, ...]
"""A token with all the tokens before it."""


Visit = Callable[[str, int, Tensor], Tensor]
"""Takes a site, a layer and the activations there, a row for each node, and returns the activations to go on with."""

RUNS_MEMORY = 256 * 2**20

_in_use: ContextVar[tuple["KeptWork", ...]] = ContextVar("kept work", default=())


@checked
@contextmanager
def reusing_runs(model: Model, *, memory: int = RUNS_MEMORY) -> Iterator[None]:
    """Keep the model's latest unedited runs, so that many calls on the same few prompts compute only what they change.

    Results change only by float rounding. Each call first hashes the weights, and the runs are dropped if a weight has
    changed. On a GPU that would cost more than it saves, so there the block does nothing.

    Args:
        model: The model.
        memory: The most bytes to keep.
    """
    with KeptRuns(model, memory).in_use():
        yield


@checked
@contextmanager
def reusing_prefixes(model: Model, *, memory: int = 512 * 2**20) -> Iterator[None]:
    """Keep the keys and values of unedited prompts, so that later calls start at the first position they read or edit.

    Use it for many calls on one few-shot context, or on the last tokens of the same prompts. Results change only by
    float rounding. Each call first hashes the weights, and everything is dropped if a weight has changed.

    Args:
        model: The model.
        memory: The most bytes to keep. The first prompts to be run through the last layer are the ones kept.
    """
    with KeptPrefixes(model, memory).in_use():
        yield


def sharing_runs(model: Model, tokens: Sequence[Sequence[int]], site: str) -> AbstractContextManager[None]:
    """Let the steps of one call share their unedited runs, with the activations at `site`.

    The model cannot change within a call, so its weights are not hashed. The block does nothing if runs of `tokens`
    would not all fit, if the user is keeping work already, or if the user has set a smaller budget for memory.
    """
    if kept_for(model) is not None or (options.current().memory or RUNS_MEMORY) < RUNS_MEMORY:
        return nullcontext()
    runs = _RunsOfOneCall(model, RUNS_MEMORY, [model_site(model, site)])
    n_nodes = len(PrefixTree(dict(enumerate(tokens)), {}, dict.fromkeys(range(len(tokens)), 0)))
    return runs.in_use() if runs.size_of(n_nodes) <= runs.memory else nullcontext()


def kept_for(model: Model) -> "KeptWork | None":
    """What the innermost block keeps for this model. Under autocast the model computes other numbers, so None."""
    device = device_of(model).type
    kept = next((one for one in _in_use.get() if one.model is model), None)
    if torch.is_autocast_enabled(device) or (device != "cpu" and isinstance(kept, KeptRuns)):
        return None
    return kept


class KeptWork:
    """At most `memory` bytes of a model's unedited states, which are dropped when the model changes."""

    def __init__(self, model: Model, memory: int) -> None:
        self.model, self.memory = check_model(model), check_count("memory", memory, 2**50)
        self._computation: object = None
        self._checked_in_call = object()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set((self, *_in_use.get()))
        try:
            yield
        finally:
            _in_use.reset(token)

    def _is_stale(self) -> bool:
        """True on first use, and after the model has changed. The weights are hashed once in each call."""
        if (call := latest_call.get(self.model)) is self._checked_in_call:
            return False
        before, self._computation = self._computation, computation(self.model)
        self._checked_in_call = call
        return self._computation != before


class KeptPrefixes(KeptWork):
    """The keys and values of the prompts that came first."""

    def cache(self) -> KeyValueCache:
        if self._is_stale():
            depth = self.model.cfg.n_layers
            self._cache = KeyValueCache(depth, room=self.memory // key_value_bytes(self.model, depth))
        return self._cache


class _Pass(NamedTuple):
    row_of: Mapping[Prefix, int]
    acts: Mapping[Point, Tensor]
    size: int


class KeptRuns(KeptWork):
    """Whole passes through the model. When memory runs short, the least recently used pass is dropped.

    A pass holds the residual stream, the keys and values, and any of `sites` that its blocks visited.
    """

    def __init__(self, model: Model, memory: int, sites: Iterable[str] = ("z", "mlp_out")) -> None:
        super().__init__(model, memory)
        self._sites = {"resid_post", *sites}
        self._passes: list[_Pass] = []

    def size_of(self, n_nodes: int) -> int:
        """The bytes that a pass takes."""
        width = sum(math.prod(site_shape(self.model, site)) for site in self._sites) + 2 * key_width(self.model)
        return n_nodes * (self.model.cfg.n_layers + 1) * width * self.model.cfg.dtype.itemsize

    def replay(
        self, prefixes: Sequence[Prefix], points: set[Point], run: Callable[[Visit], None], visit: Visit
    ) -> None:
        """Call `visit` at each point, from kept passes or else by `run`. A run through all the layers is kept."""
        if self._is_stale():
            self._passes = []
        if (known := self._recall(prefixes, points)) is not None:
            for point, acts in known.items():
                visit(*point, acts)
            return
        size = self.size_of(len(prefixes))
        if max(layer for _, layer in points) < self.model.cfg.n_layers or size > self.memory:
            run(visit)
            return
        while size + sum(one.size for one in self._passes) > self.memory:
            del self._passes[0]
        kept = {}

        def keep(site: str, layer: int, acts: Tensor) -> Tensor:
            if site in (*self._sites, "keys", "values"):
                kept[site, layer] = acts
            return visit(site, layer, acts)

        run(keep)
        self._passes.append(_Pass({prefix: row for row, prefix in enumerate(prefixes)}, kept, size))

    def _recall(self, prefixes: Sequence[Prefix], points: Iterable[Point]) -> dict[Point, Tensor] | None:
        """The activations of the prefixes at each point, or None unless all of them are kept."""
        wanted, missing = list(points), dict.fromkeys(prefixes)
        used: list[tuple[_Pass, list[Prefix]]] = []
        for one in reversed(self._passes):
            if all(point in one.acts for point in wanted) and (held := [p for p in missing if p in one.row_of]):
                used.append((one, held))
                missing = {prefix: None for prefix in missing if prefix not in one.row_of}
        if missing:
            return None
        self._passes.sort(key=lambda one: any(one is other for other, _ in used))  # the passes just used go last
        place = {prefix: i for i, prefix in enumerate(prefix for _, held in used for prefix in held)}
        order = [place[prefix] for prefix in prefixes]
        rows = [(one.acts, [one.row_of[prefix] for prefix in held]) for one, held in used]
        return {point: torch.cat([acts[point][own] for acts, own in rows])[order] for point in wanted}


class _RunsOfOneCall(KeptRuns):
    def _is_stale(self) -> bool:
        return False
