"""The fast path, on which each distinct state is computed once.

The unedited prompts form a prefix tree, which is run first. Only attention mixes tokens, so a block is given the
tree's nodes as one matrix. An edit at layer l and position p changes nothing below l or before p, so an edited
prompt is a *fork*: it gets nodes of its own from p on, which start at layer l as copies of the tree's, and attends to
the tree's keys and values for the rest.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.fast.bridge_blocks import BridgeBlocks
from interp.engine.fast.hooked_blocks import HookedBlocks
from interp.engine.fast.kernels import to_device
from interp.engine.fast.reuse import KeptRuns, Visit
from interp.engine.fast.tiles import take
from interp.engine.fast.tree import Branch, KeysAndValues, KeyValueCache, PrefixTree
from interp.models.hooks import Read, TokenIndex, Variant, Write
from interp.models.model import HookedTransformer, Model, device_of
from interp.models.sites import NEURON_SITES, STREAM_SITES, Point

SITES = {*STREAM_SITES, *NEURON_SITES, "q", "k", "v", "z"}
"""The sites that the fast path can read and write. It can also write `attn_scores`."""

_Blocks = HookedBlocks | BridgeBlocks


def blocks_of(model: Model, branches: Sequence[Branch], first: int) -> _Blocks:
    if isinstance(model, HookedTransformer):
        return HookedBlocks(model, branches, first)
    return BridgeBlocks(model, branches, first)


def fork_layer(writes: Variant) -> int:
    """The first layer of the residual stream from which these writes need nodes of their own."""
    return min(write.layer - (write.site != "resid_post") for write in writes)


class PackedBatch:
    """A batch on the fast path. It runs the prefix tree, and keeps what forks from layer `keep_from` on will need.

    Nothing is read or written in a prompt before its `needed_from`. Up to there, nodes may come from the `cache`.
    The whole tree may come from the kept `runs`.
    """

    def __init__(
        self,
        model: Model,
        tokens: Mapping[int, Sequence[int]],
        read: Read,
        keep_from: int,
        cache: KeyValueCache,
        needed_from: Mapping[int, int],
        runs: KeptRuns | None = None,
    ) -> None:
        self.model, self.read, self.device = model, read, device_of(model)
        self.tree = tree = PrefixTree(tokens, cache.nodes, needed_from)
        self.cache, self.borrowed = cache, self._index(tree.borrowed)
        deepest = max(read.layers)
        for_forks = {("resid_post", layer) for layer in range(keep_from, deepest + 1)}
        for_forks |= {(part, layer) for part in ("keys", "values") for layer in range(keep_from + 1, deepest + 1)}
        to_read = {(read.site, layer) for layer in read.layers}
        wanted = self._index([path[i] - tree.first for p, path in tree.paths.items() for i in read.positions[p]])
        new_edges = cache.missing_edges(tree) if deepest == cache.depth else {}
        to_cache = self._index(list(new_edges.values()))
        self.kept: dict[Point, Tensor] = {}
        for_cache: dict[int, list[Tensor]] = defaultdict(list)
        found = {}

        def visit(site: str, layer: int, acts: Tensor) -> Tensor:
            if (site, layer) in to_read:
                found[layer] = take(acts, wanted).to(self.device)
            if (site, layer) in for_forks:
                self.kept[site, layer] = acts
            if site in ("keys", "values") and new_edges:
                for_cache[layer].append(take(acts, to_cache))
            return acts

        if runs is not None:
            runs.replay(tree.prefixes(), for_forks | to_read, self._run_tree, visit)
        else:
            self._run_tree(visit)
        self.unedited = torch.stack([found[layer] for layer in read.layers])
        if for_cache:
            cache.add(new_edges, {layer: (keys, values) for layer, (keys, values) in for_cache.items()})

    def _run_tree(self, visit: Visit) -> None:
        """Run the tree to the deepest layer read, calling `visit` at the sites and on the `keys` and `values`."""
        tree = self.tree
        blocks = blocks_of(self.model, tree.branches, tree.first)
        stream = blocks.embed(self._index([token for _, token in tree.edges]), self._index(tree.positions))
        visit("resid_post", 0, stream)
        for layer in range(1, max(self.read.layers) + 1):
            stream = visit("resid_post", layer, self._block(layer, stream, blocks, visit))

    def run(self, variants: Sequence[Variant]) -> list[Float[Tensor, "layer token *shape"]]:
        """The activations read under each variant. The variants must be sorted by `fork_layer`."""
        read, deepest = self.read, max(self.read.layers)
        forks = _Forks(self.tree, read, variants)
        if not forks.copied:
            return [self.unedited] * len(variants)
        blocks, copied = blocks_of(self.model, forks.branches(), forks.first), self._index(forks.copied)
        found = self.unedited.repeat(1, len(variants), *[1] * (self.unedited.ndim - 2))

        def at_site(site: str, layer: int, acts: Tensor) -> Tensor:
            if writes := forks.writes.get((site, layer)):
                acts = acts.clone()
                for write, nodes, indices in writes:
                    rows = self._index(nodes).to(acts.device)
                    acts[rows] = write.changed(acts[rows], indices)
            if site == read.site and layer in read.layers:
                rows, read_nodes = self._index([one for one in forks.reads if one[1] < len(acts)]).view(-1, 2).T
                found[read.layers.index(layer), rows] = take(acts, read_nodes).to(self.device)
            return acts

        first = min(forks.count_from_layer)
        stream = self.kept["resid_post", first][:0]
        for layer in range(first, deepest + 1):
            if len(stream):
                stream = self._block(layer, stream, blocks, at_site, forks)
            if count := forks.count_from_layer.get(layer):
                stream = torch.cat([stream, take(self.kept["resid_post", layer], copied[len(stream) : count])])
            stream = at_site("resid_post", layer, stream)
        return list(found.chunk(len(variants), dim=1))

    def _block(
        self,
        layer: int,
        stream: Float[Tensor, "node d_model"],
        blocks: _Blocks,
        visit: Visit,
        forks: "_Forks | None" = None,
    ) -> Float[Tensor, "node d_model"]:
        earlier: list[KeysAndValues] = []
        if len(self.borrowed):
            keys, values = self.cache.by_layer[layer]
            earlier.append((take(keys, self.borrowed), take(values, self.borrowed)))
        sites, mlp_nodes = {self.read.site} if layer in self.read.layers else set(), None
        if forks is not None:
            earlier.append((self.kept["keys", layer], self.kept["values", layer]))
            sites |= {site for site, at in forks.writes if at == layer}
            # Most of a block's work is its MLP, whose output is overwritten at the nodes outside a circuit.
            if (skipped := forks.overwritten.get(layer)) and not sites & set(NEURON_SITES):
                mlp_nodes = [node for node in range(len(stream)) if node not in skipped]
        return blocks.run(layer, stream, earlier, lambda site, acts: visit(site, layer, acts), sites, mlp_nodes)

    def _index(self, values: Sequence[object]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.long), self.device)


class _Forks:
    """The nodes that some variants need, and which of those nodes each variant writes and reads.

    Fork nodes are indexed from 0, earliest fork first. Within a path, they are numbered on from the tree's nodes.
    """

    def __init__(self, tree: PrefixTree, read: Read, variants: Sequence[Variant]) -> None:
        self.first = tree.first + len(tree)
        self.copied: list[int] = []  # for each fork node, the tree's node that it starts as a copy of
        self.count_from_layer: dict[int, int] = {}  # the number of fork nodes that exist from each layer on
        self.writes: dict[tuple[str, int], list[tuple[Write, list[int], list[TokenIndex]]]] = defaultdict(list)
        self.reads: list[tuple[int, int]] = []  # a row of the output, and the node that fills it
        self.overwritten: dict[int, set[int]] = defaultdict(set)  # by layer, the nodes whose MLP's output is not used
        self._branches: dict[tuple[int, int], list[Branch]] = defaultdict(list)  # by layer, and the prompt's place
        output_row = 0
        for variant in variants:
            writes = [write for write in variant if write.layer <= max(read.layers)]
            layer = fork_layer(writes) if writes else 0
            node_at: dict[tuple[int, int], int] = {}
            for place, (prompt, path) in enumerate(tree.paths.items()):
                start = min((i for write in writes for i in write.positions[prompt]), default=len(path))
                if start < len(path):
                    own = range(len(self.copied), len(self.copied) + len(path) - start)
                    node_at |= {(prompt, start + i): node for i, node in enumerate(own)}
                    self._branches[layer, place].append(Branch(path[:start] + [self.first + i for i in own], start))
                    self.copied += [node - tree.first for node in path[start:]]
                    self.count_from_layer[layer] = len(self.copied)
                for position in read.positions[prompt]:
                    if position >= start:
                        self.reads.append((output_row, node_at[prompt, position]))
                    output_row += 1
            for write in writes:
                indices = [
                    (p, nth) for p in tree.paths for nth, i in enumerate(write.positions[p]) if (p, i) in node_at
                ]
                if indices:
                    nodes = [node_at[p, write.positions[p][nth]] for p, nth in indices]
                    self.writes[write.site, write.layer].append((write, nodes, indices))
                if write.site == "mlp_out" and write.overwrites:
                    tokens = ((p, i) for p in tree.paths for i in write.overwrites[p])
                    self.overwritten[write.layer].update(node_at[token] for token in tokens if token in node_at)

    def branches(self) -> list[Branch]:
        """The forks by layer. Within a layer, one prompt's forks are adjacent, since they attend to the same keys."""
        return [branch for key in sorted(self._branches) for branch in self._branches[key]]
