"""Prompts as a prefix tree, and a cache of the keys and values of the nodes that have been run.

A *node* is one token after one prefix. Without edits, a token's states depend on nothing else.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.model import Model

Edge = tuple[int, int]
"""A node's parent, and its token. The parent of a first token is `ROOT`."""

ROOT = -1

KeysAndValues = tuple[Float[Tensor, "_node head d_head"], Float[Tensor, "_node head d_head"]]
"""The keys and values of one layer. The keys are already rotated."""


class Branch(NamedTuple):
    """Consecutive nodes to compute: `path[start:]`, where `path` lists the node at each position of a prompt."""

    path: Sequence[int]
    start: int


@dataclass
class KeyValueCache:
    """The keys and values of nodes that have been run, for later batches or later passes of a decoding.

    It holds layers 1 to `depth` of the first `room` nodes that come, at positions below `before`. A run that stops
    short of `depth` can take from the cache, but cannot add to it.
    """

    depth: int
    room: int = 0
    before: float = math.inf
    nodes: dict[Edge, int] = field(default_factory=dict)
    by_layer: dict[int, KeysAndValues] = field(default_factory=dict)

    def missing_edges(self, tree: "PrefixTree") -> dict[Edge, int]:
        """The edges of a tree that the cache would add, each with its index among the tree's own nodes."""
        new: dict[Edge, int] = {}
        numbers = ChainMap({}, self.nodes)
        renumbered = {ROOT: ROOT, **dict(enumerate(tree.borrowed))}
        for i, ((parent, token), position) in enumerate(zip(tree.edges, tree.positions, strict=True)):
            if len(self.nodes) + len(new) >= self.room:
                break
            if position < self.before:
                edge = renumbered[parent], token
                if edge not in numbers:  # a cached node may be run again, to be read or edited
                    numbers[edge] = len(self.nodes) + len(new)
                    new[edge] = i
                renumbered[tree.first + i] = numbers[edge]
        return new

    def add(self, edges: Iterable[Edge], by_layer: Mapping[int, KeysAndValues]) -> None:
        """Append nodes. Their rows count only once the nodes are listed, so an error halfway does no harm."""
        n = len(self.nodes)
        for layer, new in by_layer.items():
            held = self.by_layer.get(layer, new)
            self.by_layer[layer] = join((held[0][:n], held[1][:n]), new)
        self.nodes |= {edge: number for number, edge in enumerate(edges, n)}


class PrefixTree:
    """The distinct nodes of some prompts. Up to a prompt's `needed_from`, cached nodes are borrowed and not run.

    The borrowed nodes are numbered from 0, and the tree's own from `first`. `borrowed` lists the cache's numbers.
    """

    def __init__(
        self, tokens: Mapping[int, Sequence[int]], cached: Mapping[Edge, int], needed_from: Mapping[int, int]
    ) -> None:
        borrowed: dict[int, int] = {}
        self.paths: dict[int, list[int]] = {prompt: [] for prompt in tokens}
        for prompt, path in self.paths.items():
            node = ROOT
            for token in tokens[prompt][: needed_from[prompt]]:
                if (node, token) not in cached:
                    break
                node = cached[node, token]
                path.append(borrowed.setdefault(node, len(borrowed)))
        self.borrowed, self.first = list(borrowed), len(borrowed)

        self.branches: list[Branch] = []
        self.positions: list[int] = []
        own: dict[Edge, int] = {}
        for prompt, path in self.paths.items():
            for token in tokens[prompt][len(path) :]:
                path.append(own.setdefault((path[-1] if path else ROOT, token), self.first + len(own)))
            if (start := len(path) - (len(own) - len(self.positions))) < len(path):
                self.branches.append(Branch(path, start))
                self.positions += range(start, len(path))
        self.edges = list(own)

    def __len__(self) -> int:
        return len(self.edges)

    def prefixes(self) -> list[tuple[int, ...]]:
        """The tokens up to and including each node. The tree must have borrowed no nodes."""
        found: list[tuple[int, ...]] = []
        for parent, token in self.edges:
            found.append((token,) if parent == ROOT else (*found[parent], token))
        return found


def join(*parts: KeysAndValues) -> KeysAndValues:
    """Concatenate keys and values along the node axis."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([keys for keys, _ in parts]), torch.cat([values for _, values in parts])


def key_width(model: Model) -> int:
    """The length of one token's keys, or of its values, in one layer."""
    return (model.cfg.n_key_value_heads or model.cfg.n_heads) * model.cfg.d_head


def key_value_bytes(model: Model, depth: int) -> int:
    """The size of one node's keys and values, in layers 1 to `depth`."""
    return 4 * 2 * max(1, depth) * key_width(model)
