"""Prompts as a prefix tree, and the keys and values of the part of it that has been run.

A *node* is one token after one prefix, which is all that its unedited states depend on.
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
"""Of one layer. The keys are already rotated."""


class Branch(NamedTuple):
    """Some nodes to compute, one after another in a prompt."""

    path: Sequence[int]
    """The node at each position of the prompt."""
    start: int
    """The branch's own nodes are those from this position on. They attend to all of the path before them."""


@dataclass
class KeyValueCache:
    """What later batches, or later passes of a decoding, need of the nodes that have been run."""

    depth: int
    """It holds layers 1 to this. A run that stops earlier can take from it, but not add to it."""
    room: int = 0
    """The most nodes to hold. The first to come are kept."""
    before: float = math.inf
    """Only nodes before this position are kept."""
    nodes: dict[Edge, int] = field(default_factory=dict)
    by_layer: dict[int, KeysAndValues] = field(default_factory=dict)

    def lacks(self, tree: "PrefixTree") -> dict[Edge, int]:
        """The edges that it would add from a tree, each with its place among the tree's own nodes."""
        new: dict[Edge, int] = {}
        numbers = ChainMap({}, self.nodes)
        renumbered = {ROOT: ROOT, **dict(enumerate(tree.borrowed))}
        for i, ((parent, token), position) in enumerate(zip(tree.edges, tree.positions, strict=True)):
            if len(self.nodes) + len(new) >= self.room:
                break
            if position < self.before:
                edge = renumbered[parent], token
                if edge not in numbers:  # a node that is held may be run again, to be read or edited
                    numbers[edge] = len(self.nodes) + len(new)
                    new[edge] = i
                renumbered[tree.first + i] = numbers[edge]
        return new

    def add(self, edges: Iterable[Edge], by_layer: Mapping[int, KeysAndValues]) -> None:
        """Rows count only once their nodes are listed, so an error halfway does no harm."""
        n = len(self.nodes)
        for layer, new in by_layer.items():
            held = self.by_layer.get(layer, new)
            self.by_layer[layer] = join((held[0][:n], held[1][:n]), new)
        self.nodes |= {edge: number for number, edge in enumerate(edges, n)}


def key_value_bytes(model: Model, depth: int) -> int:
    """Of one node, up to that layer."""
    return 4 * 2 * max(1, depth) * (model.cfg.n_key_value_heads or model.cfg.n_heads) * model.cfg.d_head


class PrefixTree:
    """The distinct nodes of some prompts. Those in the cache are left out, up to each prompt's `needed_from`."""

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
        """The tree numbers those nodes from 0, and its own from `first`. `borrowed` has the cache's numbers."""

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
        """The tokens up to each node, in a tree that takes none from a cache."""
        found: list[tuple[int, ...]] = []
        for parent, token in self.edges:
            found.append((token,) if parent == ROOT else (*found[parent], token))
        return found


def join(*parts: KeysAndValues) -> KeysAndValues:
    """One part's nodes after another's."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([keys for keys, _ in parts]), torch.cat([values for _, values in parts])
