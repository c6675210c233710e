"""The runs of path patching, for one batch of pairs. Each run has a variant for each sender."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.progress import each
from interp.engine import options
from interp.engine.fast.blocks import is_standard
from interp.engine.logits import Readout
from interp.engine.runner import Runner
from interp.models.hooks import Read, Variant, Write
from interp.models.model import Model
from interp.models.sites import site_shape
from interp.patching.circuits.components import SITES, Component
from interp.patching.circuits.path_ends import Receiver
from interp.patching.edits.applying import partial_write
from interp.patching.edits.sources import NewValues, row_by_row, source_values
from interp.patching.effects import Scale
from interp.tokenization.positions import At, Positions

_NUMBERS_HELD = 2**24
"""About how much of what the receivers get is kept at once. Senders are taken in groups that fit."""


class PathRuns:
    def __init__(
        self, model: Model, batch: Sequence[Scale], at: At, receivers: Sequence[Receiver], freeze_mlps: bool
    ) -> None:
        self.model, self.batch, self.receivers = model, batch, receivers
        self.held_kinds = ["head", "mlp"] if freeze_mlps and not model.cfg.attn_only else ["head"]
        self.pairs = [scale.pair for scale in batch]
        self.bases = [pair.base for pair in self.pairs]
        self.positions, self.onwards = [], []  # where the senders are patched, and all that this can change
        unedited = not options.altered(model)
        for pair in self.pairs:
            where = [i for i in pair.positions(at) if receivers or i == pair.slot]
            where = [i for i in where if i >= pair.parting] if unedited else where
            self.positions.append(where)
            self.onwards.append(range(where[0], pair.slot + 1) if where else range(0))

    def effects(self, senders: Sequence[Component]) -> Float[Tensor, "sender pair"]:
        if not any(self.positions):
            return torch.zeros(len(senders), len(self.pairs))
        sent = self._sent(senders)
        readout = Readout(self.model, self.bases, [pair.reads for pair in self.pairs])
        rows, size = [], self._senders_at_once() if self.receivers else len(sent)
        for first in each("patching paths", range(0, len(sent), size)):
            variants = self._received(sent[first : first + size]) if self.receivers else sent
            rows += readout.scores(lambda logits, p: self.batch[p].score(logits[0])[0], variants)
        return torch.stack([torch.stack(row) for row in rows]).cpu().float()

    def _sent(self, senders: Sequence[Component]) -> list[list[Write]]:
        """The sender takes the source's output, and what is held after it keeps the base's."""
        model, positions, sources = self.model, self.positions, [pair.source for pair in self.pairs]
        from_source = {}
        for kind in {sender.kind for sender in senders}:
            sending = {sender.layer for sender in senders if sender.kind == kind}
            from_source[kind] = source_values(model, sources, SITES[kind], sending, positions)

        deepest = max((receiver.component.layer for receiver in self.receivers), default=model.cfg.n_layers)
        layers = range(1, deepest + 1)
        held: dict[Component, Write] = {}
        for part in self.held_kinds:
            from_base = source_values(model, self.bases, SITES[part], layers, positions)
            held |= {Component(k, part): partial_write(SITES[part], k, positions, from_base) for k in layers}

        variants = []
        for sender in senders:
            heads = None if sender.head is None else [sender.head]
            patch = partial_write(SITES[sender.kind], sender.layer, positions, from_source[sender.kind], units=heads)
            variants.append([patch, *(write for other, write in held.items() if sender.precedes(other))])
        return variants

    def _received(self, sent: Sequence[Variant]) -> list[list[Write]]:
        """Writes that give the receivers what they get in the runs `sent`, and change nothing else."""
        inputs = {}
        for site in {receiver.site for receiver in self.receivers}:
            layers = {receiver.component.layer for receiver in self.receivers if receiver.site == site}
            inputs[site] = self._recorded(site, layers, self.positions, sent)

        variants: list[list[Write]] = [[] for _ in sent]
        for (layer, sites), heads in self._by_layer_and_inputs():
            is_shared = any(self._reaches_other_heads(site, layer) for site in sites)
            units = None if is_shared else heads or None
            writes = [
                [partial_write(site, layer, self.positions, inputs[site][v], units=units) for site in sites]
                for v in range(len(sent))
            ]
            if is_shared:
                # A further run gives every head the new input, and only the receivers' outputs are taken from it.
                below = [[write for write in variant if write.layer < layer] for variant in variants]
                trials = [earlier + own for earlier, own in zip(below, writes, strict=True)]
                outputs = self._recorded("z", [layer], self.onwards, trials)
                writes = [[partial_write("z", layer, self.onwards, z, units=heads)] for z in outputs]
            variants = [earlier + own for earlier, own in zip(variants, writes, strict=True)]
        return variants

    def _by_layer_and_inputs(self) -> list[tuple[tuple[int, tuple[str, ...]], list[int]]]:
        """The heads of a layer that receive at the same sites, from the first layer on. An MLP has no heads."""
        sites_of = defaultdict(list)
        heads_of: dict[tuple[int, tuple[str, ...]], list[int]] = defaultdict(list)
        for receiver in self.receivers:
            sites_of[receiver.component].append(receiver.site)
        for component, sites in sites_of.items():
            heads_of[component.layer, tuple(sorted(sites))] += [] if component.head is None else [component.head]
        return sorted(heads_of.items())

    def _reaches_other_heads(self, site: str, layer: int) -> bool:
        """Whether a write to one head's input can change another head: by shared keys, or a norm over all heads."""
        model = self.model
        if site == "post":
            return False
        if not is_standard(model):  # its attention may do anything with the heads
            return True
        norm_spans_heads = model.blocks[layer - 1].attn.q_norm is not None and not model.cfg.use_qk_norm
        return site_shape(model, site)[0] < model.cfg.n_heads or (norm_spans_heads and site != "v")

    def _recorded(
        self, site: str, layers: Iterable[int], positions: Positions, variants: Sequence[Variant]
    ) -> list[NewValues]:
        """The base's activations under each variant, to be written into another run."""
        read = Read(site, tuple(sorted(layers)), positions)
        runs = Runner(self.model, self.bases, read).run(variants, on_cpu=True)
        kept = {(v, p): values.clone() for v, p, values in runs}

        def value(v: int, layer: int, prompt: int, nth: int) -> Tensor:
            return kept[v, prompt][read.layers.index(layer), nth]

        return [row_by_row(partial(value, v)) for v in range(len(variants))]

    def _senders_at_once(self) -> int:
        points = {(receiver.site, receiver.component.layer) for receiver in self.receivers}
        width = sum(torch.Size(site_shape(self.model, site)).numel() for site, _ in points)
        return max(1, _NUMBERS_HELD // (width * sum(map(len, self.onwards))))
