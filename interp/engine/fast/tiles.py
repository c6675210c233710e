"""Attention among the nodes of a prefix tree, without laying them out as prompts again.

Neighbouring nodes have most of their ancestors in common. So the nodes are cut into *tiles*, each of which attends to
the union of its nodes' ancestors, under a mask. A shared prefix is then read once for each tile, whatever the number
of prompts in it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.engine.fast.kernels import to_device
from interp.engine.fast.tree import Branch

KEY_COST, PADDING_COST = 32, 512
"""The costs of copying a key into a tile and of each place in a tile, in units of one attention score."""

_Cut = tuple[list[list[int]], list[dict[int, int]]]
"""For each tile, its nodes, and a map from each node that they attend to, to that node's position."""


def tile_shape(longest: int) -> tuple[int, int]:
    """The most queries and the most keys in a tile, for prompts of up to `longest` tokens."""
    queries = max(32, min(longest // 6, 256))
    return queries, longest + 2 * queries


@dataclass(frozen=True)
class Layout:
    queries: Int[Tensor, "tile query"]
    keys: Int[Tensor, "tile key"]
    places: Int[Tensor, "node"]
    """Each node's index among the queries of all the tiles."""
    positions: Int[Tensor, "node"]
    key_positions: Int[Tensor, "tile key"]
    visible: Bool[Tensor, "tile query key"]
    bias: Float[Tensor, "tile query key"]
    """0 where a key is visible, and minus infinity elsewhere."""


class Tiles:
    """The nodes of some branches, cut into tiles. Those nodes are numbered from `first`, and their ancestors from 0.

    With `even`, every tile but the last is full. That suits a block whose MLP runs on the tiles too, padding included.
    """

    def __init__(self, branches: Sequence[Branch], first: int, *, even: bool = False) -> None:
        self.longest = max(len(branch.path) for branch in branches)
        max_queries, max_keys = tile_shape(self.longest)
        queries, keys = _cut_evenly(branches, max_queries) if even else _cut_into_tiles(branches, max_queries, max_keys)
        self._first_nodes = [min(tile) - first for tile in queries]
        self._queries, self._keys = _padded(queries) - first, _padded([list(tile) for tile in keys])
        self._key_positions = _padded([list(tile.values()) for tile in keys])

        width, n_nodes = self._queries.shape[1], sum(map(len, queries))
        self._places, self._positions, branch_of = np.empty((3, n_nodes), dtype=np.int64)
        for i, tile in enumerate(queries):
            self._places[np.array(tile) - first] = i * width + np.arange(len(tile))
        for i, (path, start) in enumerate(branches):
            own = slice(path[start] - first, path[-1] - first + 1)
            self._positions[own], branch_of[own] = range(start, len(path)), i
        self._paths = _padded([branch.path for branch in branches])
        self._branches, self._n_keys = branch_of[self._queries], np.array([len(tile) for tile in keys])
        self._layouts: dict[tuple[torch.device, int | None], Layout] = {}

    def count(self, n_nodes: int) -> int:
        """The number of tiles that hold the first `n_nodes` nodes."""
        return bisect_left(self._first_nodes, n_nodes)

    def attend(
        self,
        q: Float[Tensor, "node head d_head"],
        k: Float[Tensor, "all_nodes key_head d_head"],
        v: Float[Tensor, "all_nodes key_head d_head"],
        *,
        scale: float,
        soft_cap: float | None,
        window: int | None,
        sinks: Float[Tensor, "head"] | None,
        edit_scores: Callable[[Tensor], Tensor] | None,
    ) -> Float[Tensor, "node head d_head"]:
        """Compute `z` for the first `len(q)` nodes. A head's sink is a score that takes attention and gives nothing."""
        layout, n_tiles = self.layout(q.device, window), self.count(len(q))
        places = layout.places[: len(q)]
        # A tile may also hold nodes that come after these. Nothing is read from them, so any values will do.
        queries, keys = layout.queries[:n_tiles].clamp(max=len(q) - 1), layout.keys[:n_tiles].clamp(max=len(k) - 1)
        k, v = (rearrange(take(x, keys), "tile key kv d -> tile kv key d") for x in (k, v))
        # The heads that share their keys are multiplied together.
        shared = rearrange(take(q, queries), "tile query (kv group) d -> tile kv (group query) d", kv=k.shape[1])
        scores = rearrange(
            shared @ k.mT, "tile kv (group query) key -> tile (kv group) query key", query=queries.shape[1]
        )
        if soft_cap:
            scores, scale = torch.tanh(scores / (scale * soft_cap)), 1 / soft_cap
        scores = torch.add(layout.bias[:n_tiles, None], scores, alpha=1 / scale)
        if edit_scores:
            scores = self.edited(scores, layout, places, edit_scores)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(scores)[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
        pattern = scores.softmax(-1)[..., : keys.shape[1]]
        pattern = rearrange(pattern, "tile (kv group) query key -> tile kv (group query) key", kv=k.shape[1])
        z = rearrange(
            pattern.to(v.dtype) @ v, "tile kv (group query) d -> (tile query) (kv group) d", query=queries.shape[1]
        )
        return z.index_select(0, places)

    def edited(
        self,
        scores: Float[Tensor, "tile head query key"],
        layout: Layout,
        places: Int[Tensor, "node"],
        edit: Callable[[Tensor], Tensor],
    ) -> Float[Tensor, "tile head query key"]:
        """The scores after `edit`, which is given those of the nodes at `places`, shaped (node, head, position)."""
        tile, query = places // scores.shape[2], places % scores.shape[2]
        own = scores[tile, :, query]
        # Hidden keys all go to one extra column, which the edit is not shown.
        column = torch.where(layout.visible[tile, query], layout.key_positions[tile], self.longest)
        column = column[:, None].expand_as(own)
        by_position = own.new_full((*own.shape[:2], self.longest + 1), -torch.inf).scatter(2, column, own)
        changed = torch.cat([edit(by_position[..., :-1]), by_position[..., -1:]], dim=-1)
        scores = scores.clone()
        scores[tile, :, query] = changed.gather(2, column)
        return scores

    def layout(self, device: torch.device, window: int | None = None) -> Layout:
        """The indices and the mask on a device. They are built once, and shared by all the layers."""
        if (device, window) not in self._layouts:
            arrays = self._queries, self._keys, self._places, self._positions, self._key_positions
            queries, keys, places, positions, key_positions = (to_device(torch.from_numpy(a), device) for a in arrays)
            paths, branches, n_keys = (
                to_device(torch.from_numpy(a), device) for a in (self._paths, self._branches, self._n_keys)
            )
            distance = positions[queries][:, :, None] - key_positions[:, None]
            visible = (distance >= 0) & (distance < (window or self.longest))
            visible &= paths[branches[:, :, None], key_positions[:, None]] == keys[:, None]
            visible &= torch.arange(keys.shape[1], device=device) < n_keys[:, None, None]
            bias = torch.where(visible, 0.0, -torch.inf).float()
            self._layouts[device, window] = Layout(queries, keys, places, positions, key_positions, visible, bias)
        return self._layouts[device, window]


def take(acts: Float[Tensor, "node *shape"], index: Int[Tensor, "..."]) -> Float[Tensor, "..."]:
    return acts.index_select(0, index.flatten().to(acts.device)).unflatten(0, index.shape)


def _cut_evenly(branches: Sequence[Branch], size: int) -> _Cut:
    """Cut the nodes into tiles of one size, which is halved for as long as that makes the work cheaper.

    Each tile's keys are listed last first. A layer that masks keys by their index, as a window built into its
    attention does, then goes wrong on any prompt and fails its trial. Otherwise only a large tile would show it.
    """

    def cost(cut: _Cut) -> int:
        queries, keys = cut
        return len(queries) * max(map(len, keys)) * (len(queries[0]) + KEY_COST) + len(queries[0]) * PADDING_COST

    best = _cut_into_tiles(branches, size, math.inf)
    while (size := len(best[0][0]) // 2) and cost(smaller := _cut_into_tiles(branches, size, math.inf)) < cost(best):
        best = smaller
    return best[0], [dict(reversed(tile.items())) for tile in best[1]]


def _cut_into_tiles(branches: Sequence[Branch], max_queries: int, max_keys: float) -> _Cut:
    queries: list[list[int]] = [[]]
    keys: list[dict[int, int]] = [{}]
    for path, start in branches:
        while start < len(path):
            end = min(len(path), start + max_queries - len(queries[-1]))
            known = end  # a tile that has a node has its ancestors too
            while known and path[known - 1] not in keys[-1]:
                known -= 1
            if end == start or len(keys[-1]) + end - known > max_keys:
                queries.append([])
                keys.append({})
                continue
            queries[-1] += path[start:end]
            keys[-1].update(zip(path[known:end], range(known, end), strict=True))
            start = end
    return queries, keys


def _padded(rows: Sequence[Sequence[int]]) -> Int[np.ndarray, "row column"]:
    """The rows as one array, with each short row padded by its own first value."""
    filled = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for out, row in zip(filled, rows, strict=True):
        out[: len(row)], out[len(row) :] = row, row[0]
    return filled
