"""What the fast path has computed of the unedited prompts, kept for later calls on the same ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from interp.engine.fast.tree import KeyValueCache, key_value_bytes
from interp.models.fingerprints import computation
from interp.models.model import Model

Prefix = tuple[int, ...]
"""A token with all those before it, which is all that its states depend on."""

Point = tuple[str, int]
"""A site, or the `keys` or `values` that attention caches, and a layer."""

Visit = Callable[[str, int, Tensor], Tensor]
"""It is shown a site, a layer and the activations there, a row for each token, and returns those to go on with."""

_KEPT = ("resid_post", "z", "mlp_out", "keys", "values")


class _Pass(NamedTuple):
    row_of: Mapping[Prefix, int]
    acts: Mapping[Point, Tensor]
    size: int


class Memo(ABC):
    """It holds at most `memory` bytes, and only for as long as the model stays the same."""

    def __init__(self, model: Model, memory: int) -> None:
        self.model, self.memory = model, memory
        self._made_by: object = None
        self.is_checked = False
        """Whether the model is known to be the one that made what is kept. Between two calls a user may change it."""

    def _check(self) -> None:
        if not self.is_checked:
            if (now := computation(self.model)) != self._made_by:
                self._start_afresh()
            self._made_by, self.is_checked = now, True

    @abstractmethod
    def _start_afresh(self) -> None: ...


class PrefixMemo(Memo):
    """The keys and values of the prompts that came first."""

    def cache(self) -> KeyValueCache:
        self._check()
        return self._cache

    def _start_afresh(self) -> None:
        depth = self.model.cfg.n_layers
        self._cache = KeyValueCache(depth, room=self.memory // key_value_bytes(self.model, depth))


class RunMemo(Memo):
    """Whole passes through the model. Those used longest ago are dropped."""

    def _start_afresh(self) -> None:
        self._passes: list[_Pass] = []

    def replay(
        self, prefixes: Sequence[Prefix], points: set[Point], run: Callable[[Visit], None], visit: Visit
    ) -> None:
        """Show `visit` these points, from memory or else by `run`, which is kept if it goes through the whole model."""
        self._check()
        if (known := self._recall(prefixes, points)) is not None:
            for point, acts in known.items():
                visit(*point, acts)
            return
        cfg = self.model.cfg
        d_keys = (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        numbers = len(prefixes) * (cfg.n_layers + 1) * (2 * cfg.d_model + cfg.n_heads * cfg.d_head + 2 * d_keys)
        size = numbers * cfg.dtype.itemsize
        if max(layer for _, layer in points) < cfg.n_layers or size > self.memory:
            run(visit)
            return
        while size + sum(one.size for one in self._passes) > self.memory:
            del self._passes[0]
        kept = {}

        def keep(site: str, layer: int, acts: Tensor) -> Tensor:
            if site in _KEPT:
                kept[site, layer] = acts
            return visit(site, layer, acts)

        run(keep)
        self._passes.append(_Pass({prefix: row for row, prefix in enumerate(prefixes)}, kept, size))

    def _recall(self, prefixes: Sequence[Prefix], points: Iterable[Point]) -> dict[Point, Tensor] | None:
        """A row for each prefix at each point, or None unless all of them are known."""
        wanted, missing = list(points), dict.fromkeys(prefixes)
        used: list[tuple[_Pass, list[Prefix]]] = []
        for one in reversed(self._passes):
            if all(point in one.acts for point in wanted) and (held := [p for p in missing if p in one.row_of]):
                used.append((one, held))
                missing = {prefix: None for prefix in missing if prefix not in one.row_of}
        if missing:
            return None
        self._passes.sort(key=lambda one: any(one is other for other, _ in used))
        place = {prefix: i for i, prefix in enumerate(prefix for _, held in used for prefix in held)}
        order = [place[prefix] for prefix in prefixes]
        rows = [(one.acts, [one.row_of[prefix] for prefix in held]) for one, held in used]
        return {point: torch.cat([acts[point][own] for acts, own in rows])[order] for point in wanted}
