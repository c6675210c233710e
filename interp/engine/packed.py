"""The fast path: the model's own blocks, run on each distinct state once.

A *node* is one token after one prefix. All but attention treats tokens alone, so a block is given the
nodes as a single long row. Only within attention are they laid out as prompts again: queries by a hook
on `hook_q`, keys and values by an object that stands in for the key-value cache, and back at `hook_z`.
Rotary angles, masks, windows and soft caps are thus TransformerLens's own.

The unedited prompts form a prefix tree, which is run first. An edit at layer l and position p changes
nothing below l or before p, so an edited prompt is a *fork*: it gets nodes of its own from p on, which start
at layer l as copies of the tree's, and attends to the tree's keys and values for the rest.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import HookedTransformer

from interp.engine import options
from interp.engine.fingerprints import is_stock
from interp.engine.hooks import Hook, Read, TokenIndex, Variant, Write, attached, only_for_rows
from interp.engine.kernels import FastKernels
from interp.engine.memo import Point, Visit
from interp.engine.model import Model, device_of
from interp.engine.plain import padded
from interp.engine.sites import BY_KEY, NEURON_SITES, STREAM_SITES, hook_point

_SITES = {*STREAM_SITES, *NEURON_SITES, "q", "k", "v", "z"}


def can_pack(model: Model, read_site: str, written_sites: set[str]) -> bool:
    """A subclass or a replaced module may mix positions in ways of its own, so those take the plain path."""
    return (
        type(model) is HookedTransformer
        and read_site in _SITES
        and written_sites <= {*_SITES, "attn_scores"}
        and model.cfg.positional_embedding_type in ("standard", "rotary")
        and not (model.cfg.use_dynamic_ntk_rope or model.cfg.num_experts)
        and is_stock(model)
        and not any(type(part).__module__.startswith("transformers.models") for part in model.modules())
    )


def fork_layer(writes: Variant) -> int:
    """The first layer of the residual stream from which these writes need nodes of their own."""
    return min(write.layer - (write.site != "resid_post") for write in writes)


@dataclass
class _Nodes:
    """The nodes that one pass computes, earliest fork first, and the prompts that they are laid out as."""

    rows: list[list[int]] = field(default_factory=list)
    """Each row's node at each position. A fork counts its own nodes on from the tree's."""
    row_of: list[int] = field(default_factory=list)
    position_of: list[int] = field(default_factory=list)


class _Layout:
    """Index tensors that take the first `count` nodes to (row, position) and back."""

    def __init__(self, nodes: _Nodes, count: int, before: int) -> None:
        n_rows = nodes.row_of[count - 1] + 1
        self.offset = min(nodes.position_of[:count])
        self.keys = padded(nodes.rows[:n_rows])
        # Queries at padding or at the tree's nodes are never read back, so any node will do there.
        self.queries = (self.keys[:, self.offset :] - before).clamp(min=0)
        self.row = torch.tensor(nodes.row_of[:count])
        self.column = torch.tensor(nodes.position_of[:count]) - self.offset


class _KeyValues:
    """Answers attention's two calls on a cache entry: the queries' offset, and all the keys and values."""

    def __init__(self, layout: _Layout, tree: tuple[Tensor, Tensor] | None) -> None:
        self.past_keys = torch.empty(0, layout.offset)
        self.index, self.tree = layout.keys, tree

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.new = keys, values = keys[0], values[0]
        if self.tree:
            keys, values = torch.cat([self.tree[0], keys]), torch.cat([self.tree[1], values])
        return _take(keys, self.index), _take(values, self.index)


class PackedBatch:
    """The prefix tree of some prompts. It keeps what forks at layer `keep_from` or later will need."""

    def __init__(
        self, model: HookedTransformer, tokens: Mapping[int, Sequence[int]], read: Read, keep_from: int
    ) -> None:
        self.model, self.read, self.device = model, read, device_of(model)
        self.paths, tree, spelt = _prefix_tree(tokens)
        self.size = len(tree.row_of)
        deepest = max(read.layers)
        for_forks = {("resid_post", layer) for layer in range(keep_from, deepest + 1)}
        for_forks |= {(part, layer) for part in ("keys", "values") for layer in range(keep_from + 1, deepest + 1)}
        to_read = {(read.site, layer) for layer in read.layers}
        wanted = torch.tensor([path[i] for prompt, path in self.paths.items() for i in read.positions[prompt]])
        self.kept: dict[Point, Tensor] = {}
        found = {}

        def visit(site: str, layer: int, acts: Tensor) -> Tensor:
            if (site, layer) in to_read:
                found[layer] = _take(acts, wanted).to(self.device)
            if (site, layer) in for_forks:
                self.kept[site, layer] = acts
            return acts

        run_tree = partial(self._run_tree, tree, spelt)
        if (memo := options.memo_of(model)) is None:
            run_tree({read.site}, visit)
        else:
            prefixes = [tuple(spelt[row][: i + 1]) for row, i in zip(tree.row_of, tree.position_of, strict=True)]
            memo.replay(prefixes, for_forks | to_read, run_tree, visit)
        self.unedited = torch.stack([found[layer] for layer in read.layers])

    def _run_tree(self, tree: _Nodes, spelt: list[Sequence[int]], sites: set[str], visit: Visit) -> None:
        """`visit` sees these sites, the stream, and attention's `keys` and `values`, up to the deepest layer read."""
        ids = padded(spelt).to(self.device)
        stream = self.model.input_to_embed(ids, attention_mask=torch.ones_like(ids))[0][tree.row_of, tree.position_of]
        layout = _Layout(tree, self.size, before=0)
        visit("resid_post", 0, stream)
        for layer in range(1, max(self.read.layers) + 1):
            entry = _KeyValues(layout, None)
            stream = visit("resid_post", layer, self._block(layer, stream, layout, entry, sites, visit))
            visit("keys", layer, entry.new[0])
            visit("values", layer, entry.new[1])

    def run(self, variants: Sequence[Variant]) -> list[Float[Tensor, "layer token *shape"]]:
        """What is read under each variant. They must come in order of `fork_layer`."""
        read, deepest = self.read, max(self.read.layers)
        forks = _Forks(self.paths, self.size, read, variants)
        if not forks.copied:
            return [self.unedited] * len(variants)
        found = self.unedited.repeat(1, len(variants), *[1] * (self.unedited.ndim - 2))
        output_rows, read_nodes = torch.tensor(forks.reads).reshape(-1, 2).T
        copied = torch.tensor(forks.copied)

        def at_site(site: str, layer: int, acts: Tensor) -> Tensor:
            if writes := forks.writes.get((site, layer)):
                acts = acts.clone()
                for write, nodes, indices in writes:
                    acts[nodes] = write.changed(acts[nodes], indices)
            if site == read.site and layer in read.layers:
                alive = read_nodes < len(acts)
                found[read.layers.index(layer), output_rows[alive]] = _take(acts, read_nodes[alive]).to(self.device)
            return acts

        first = min(forks.count_from_layer)
        stream, layout = self.kept["resid_post", first][:0], None
        for layer in range(first, deepest + 1):
            if layout:
                sites = {read.site, *(site for site, at in forks.writes if at == layer)}
                entry = _KeyValues(layout, (self.kept["keys", layer], self.kept["values", layer]))
                with self._skipping_mlp(layer, forks.overwritten[layer], len(stream), sites):
                    stream = self._block(layer, stream, layout, entry, sites, at_site)
            if count := forks.count_from_layer.get(layer):
                stream = torch.cat([stream, _take(self.kept["resid_post", layer], copied[len(stream) : count])])
                layout = _Layout(forks.nodes, count, before=self.size)
            stream = at_site("resid_post", layer, stream)
        return list(found.chunk(len(variants), dim=1))

    def _skipping_mlp(self, layer: int, skipped: set[int], count: int, sites: set[str]) -> AbstractContextManager[None]:
        """Most of a block's work is its MLP, and outside a circuit that is thrown away."""
        if not skipped or sites & set(NEURON_SITES):
            return nullcontext()
        needed = [node for node in range(count) if node not in skipped]
        return only_for_rows(self.model.blocks[layer - 1].mlp, needed or [0])

    def _block(
        self,
        layer: int,
        stream: Float[Tensor, "node d_model"],
        layout: _Layout,
        entry: Any,
        sites: set[str],
        at_site: Visit,
    ) -> Float[Tensor, "node d_model"]:
        def on_nodes(site: str, acts: Tensor) -> Tensor:
            return at_site(site, layer, acts[0])[None]

        def on_rows(site: str, scores: Float[Tensor, "row head query key"]) -> Tensor:
            scores = scores.clone()
            scores[layout.row, :, layout.column] = at_site(site, layer, scores[layout.row, :, layout.column])
            return scores

        block = self.model.blocks[layer - 1]
        hooks: list[tuple[Any, Hook]] = [
            (block.attn.hook_z, lambda z: z[layout.row, layout.column][None]),
            *(
                (hook_point(self.model, site, layer), partial(on_rows if site in BY_KEY else on_nodes, site))
                for site in sites - {"resid_post"}
            ),
            (block.attn.hook_q, lambda q: _take(q[0], layout.queries)),
        ]
        with attached(hooks), FastKernels():
            return block(stream[None].to(device_of(block)), past_kv_cache_entry=entry)[0]


class _Forks:
    """The bookkeeping for some variants: which nodes they need, and which of those they write and read."""

    def __init__(self, paths: dict[int, list[int]], before: int, read: Read, variants: Sequence[Variant]) -> None:
        self.nodes = _Nodes()
        self.copied: list[int] = []  # the tree's node that each starts as
        self.count_from_layer: dict[int, int] = {}  # how many exist from each layer on
        self.writes: dict[tuple[str, int], list[tuple[Write, list[int], list[TokenIndex]]]] = defaultdict(list)
        self.reads: list[tuple[int, int]] = []  # a row of the output, and the node that fills it
        self.overwritten: dict[int, set[int]] = defaultdict(set)  # by layer, the nodes whose MLP's output is not used
        output_row = 0
        for variant in variants:
            writes = [write for write in variant if write.layer <= max(read.layers)]
            node_at: dict[tuple[int, int], int] = {}
            for prompt, path in paths.items():
                start = min((i for write in writes for i in write.positions[prompt]), default=len(path))
                if start < len(path):
                    own = range(len(self.copied), len(self.copied) + len(path) - start)
                    node_at |= {(prompt, start + i): node for i, node in enumerate(own)}
                    self.nodes.row_of += [len(self.nodes.rows)] * len(own)
                    self.nodes.position_of += range(start, len(path))
                    self.nodes.rows.append(path[:start] + [before + node for node in own])
                    self.copied += path[start:]
                    self.count_from_layer[fork_layer(writes)] = len(self.copied)
                for position in read.positions[prompt]:
                    if position >= start:
                        self.reads.append((output_row, node_at[prompt, position]))
                    output_row += 1
            for write in writes:
                indices = [(p, nth) for p in paths for nth, i in enumerate(write.positions[p]) if (p, i) in node_at]
                if indices:
                    nodes = [node_at[p, write.positions[p][nth]] for p, nth in indices]
                    self.writes[write.site, write.layer].append((write, nodes, indices))
                if write.site == "mlp_out" and write.overwrites:
                    tokens = ((p, i) for p in paths for i in write.overwrites[p])
                    self.overwritten[write.layer].update(node_at[token] for token in tokens if token in node_at)


def _prefix_tree(tokens: Mapping[int, Sequence[int]]) -> tuple[dict[int, list[int]], _Nodes, list[Sequence[int]]]:
    """Each prompt's nodes, the tree's layout, and the tokens of that layout's rows."""
    children: dict[tuple[int, int], int] = {}
    paths: dict[int, list[int]] = {prompt: [] for prompt in tokens}
    tree, spelt = _Nodes(), []
    for prompt in sorted(tokens, key=lambda prompt: -len(tokens[prompt])):  # a prefix of another needs no row
        path, known = paths[prompt], len(children)
        for position, token in enumerate(tokens[prompt]):
            path.append(children.setdefault((path[-1] if path else -1, token), len(children)))
            if path[-1] >= known:
                tree.row_of.append(len(tree.rows))
                tree.position_of.append(position)
        if len(children) > known:
            tree.rows.append(path)
            spelt.append(tokens[prompt])
    return paths, tree, spelt


def _take(acts: Float[Tensor, "node *shape"], index: Int[Tensor, "..."]) -> Float[Tensor, "..."]:
    return acts.index_select(0, index.flatten().to(acts.device)).unflatten(0, index.shape)
