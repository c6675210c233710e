"""`path_patch`: the effect of a component along chosen paths only (Wang et al., "Interpretability in the Wild")."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_choice, check_count
from interp.core.progress import each
from interp.engine.checks.sites import check_layers
from interp.engine.fast.hooked_blocks import is_standard
from interp.engine.logits import Readout
from interp.engine.runner import Runner, run_provenance
from interp.models.hooks import Read, Variant, Write
from interp.models.model import Model, architecture_of
from interp.models.sites import Layers, site_shape
from interp.patching.circuits.components import SITES, Component, component_table, effect_charts, heads_and_mlps
from interp.patching.edits.applying import partial_write
from interp.patching.edits.sources import NewValues, row_by_row, source_values
from interp.patching.pairs import AlignedPair, align_for_effect, scaled_batches, too_late
from interp.results import intervals
from interp.results.result import Result
from interp.tasks.pairs import Pair, as_pairs
from interp.tokenization.positions import At, Format, Positions, as_positions

Selection = str | Iterable[Any]
"""A word, a tuple of a word with a layer and perhaps a head, or a list of words and tuples."""

_INPUTS = {"q": "queries", "k": "keys", "v": "values", "mlp": "input"}
_PAIRS_AT_ONCE = 16
_NUMBERS_HELD = 2**24
"""Roughly how many numbers of the receivers' inputs are held at once. Senders are run in groups that fit."""


@checked
def path_patch(
    model: Model,
    pairs: Iterable[Pair],
    *,
    to: Selection = "logits",
    at: At = "slot",
    senders: Selection = "head",
    layers: Layers = None,
    freeze_mlps: bool = False,
    metric: Callable[[Tensor, Any, Any], Tensor | float] | None = None,
    min_gap: float = 0.1,
    seed: int = 0,
    **format: Unpack[Format],
) -> Result:
    """Patch each sender in turn, and let only the receivers see the patch.

        path_patch(model, pairs, to=[("q", 10, 9), ("q", 11, 0)], at="last")

    First the base runs with the sender's output taken from the source, and every other head frozen at its output in
    the base. The receivers' inputs in that run are then written into a plain run of the base, in which everything
    after them is recomputed. The `effect` is on `sweep`'s scale, and `change` is the same before scaling. In `meta`,
    `base` and `source` are the mean ends of the scale.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems or prompts that align token for token.
        to: `logits`, or one or more receivers, which are patched together: `("q", layer, head)`, the same with `k` or
            `v`, or `("mlp", layer)`. With no head, every head of the layer receives. The head is always a query head:
            other heads that share its keys and values do not see the patch.
        at: The positions at which the sender is patched. Since heads are frozen, a path reaches its receiver at the
            same position. `slot` is the position that predicts the first token in which the answers differ.
        senders: `head`, `mlp`, `embedding`, a particular component such as `("head", 8, 3)` or `("mlp", 4)`, or a
            list of any of these. Senders that come after every receiver are left out.
        layers: Use only the senders in these layers.
        freeze_mlps: Freeze the MLPs too, which leaves the residual stream as the only path.
        metric: For prompts that have no answers, a `metric(logits, base, source)` as in `sweep`.
        min_gap: A pair is left out, and counted in `meta`, if its base and source score within this of each other.
        seed: Recorded in `meta`. Nothing here is random.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    at = at if isinstance(at, str | int) else as_positions(at)
    aligned = align_for_effect(model, listed, metric, format)
    receivers = _choose_receivers(model, to)
    sending = _choose_senders(model, senders, layers, receivers)
    if not any(pair.positions(at) for pair in aligned):
        raise too_late(at)
    if not receivers and not any(pair.slot in pair.positions(at) for pair in aligned):
        raise InputError(f"with heads held, no path leads from {at!r} to the logits that are read. Use at='slot'.")

    used, by_batch = [], []
    for batch in scaled_batches(model, aligned, min_gap, _PAIRS_AT_ONCE):
        used += batch
        by_batch.append(_PathRuns(model, batch, at, receivers, freeze_mlps).effects(sending))

    gaps, given = torch.tensor([pair.end - pair.start for pair in used]), [pair.given for pair in used]
    rows, by_pair = [], []
    for sender, effects in zip(sending, torch.cat(by_batch, dim=1), strict=True):
        row = {"position": str(at), "n": len(used)} | intervals.mean("effect", effects, pairs=given)
        rows.append((sender, row | intervals.mean("change", effects * gaps, prefix="change_", pairs=given)))
        by_pair += [(sender, {"pair": p.index, "effect": float(e)}) for p, e in zip(used, effects, strict=True)]
    table, target = component_table(rows), "; ".join(map(str, receivers)) or "the logits"
    meta = run_provenance(model, [pair.source for pair in aligned])
    meta |= {"to": target, "at": at, "freeze_mlps": freeze_mlps}
    meta |= {"n": len(used), "left_out": len(listed) - len(used), "min_gap": min_gap, "seeds": [seed]}
    meta |= {"base": sum(p.start for p in used) / len(used), "source": sum(p.end for p in used) / len(used)}
    charts = effect_charts(table, f"Paths to {target}, mean of {len(used)} pairs")
    return Result("path-patching", table, meta, {"pairs": component_table(by_pair)}, charts)


class _Receiver(NamedTuple):
    component: Component
    input: str

    @property
    def site(self) -> str:
        """An MLP's neurons depend on its input alone, so patching all of them patches the input."""
        return "post" if self.input == "mlp" else self.input

    def __str__(self) -> str:
        return f"the {_INPUTS[self.input]} of {self.component}"


def _choose_receivers(model: Model, to: Selection) -> list[_Receiver]:
    """The receivers that `to` names. An empty list stands for the logits."""
    named, receivers = _parse_selection(model, "to", to, ["logits", *_INPUTS]), []
    if named == [("logits",)]:
        return []
    for word, *numbers in named:
        if word == "logits" or not numbers:
            raise InputError("to is 'logits' alone, or receivers that each have a layer, such as ('q', 10, 9).")
        layer, *heads = numbers
        if layer == 0:
            raise InputError("no receiver is at layer 0, which is the embedding. The first block is layer 1.")
        if word == "mlp":
            receivers.append(_Receiver(Component(layer, "mlp"), word))
        else:
            receivers += [_Receiver(Component(layer, "head", h), word) for h in heads or range(model.cfg.n_heads)]
        check_layers(model, receivers[-1].site, layer, editing=True)
    return list(dict.fromkeys(receivers))


def _choose_senders(model: Model, senders: Selection, layers: Layers, receivers: list[_Receiver]) -> list[Component]:
    everything, named = [Component(0, "embedding"), *heads_and_mlps(model)], set()
    for name in _parse_selection(model, "senders", senders, list(SITES)):
        if not (matching := [one for one in everything if (one.kind, one.layer, one.head)[: len(name)] == name]):
            raise InputError(f"{architecture_of(model)} has no sender {name}. The first block is layer 1.")
        named.update(matching)
    in_layers = check_layers(model, "resid_post", layers)
    chosen = [one for one in everything if one in named and one.layer in in_layers]
    if not chosen:
        raise InputError(f"none of these senders is in the layers {list(in_layers)}.")
    if receivers:
        chosen = [one for one in chosen if any(one.precedes(receiver.component) for receiver in receivers)]
    if not chosen:
        raise InputError("none of these senders comes before a receiver, so there is no path between them.")
    return chosen


def _parse_selection(model: Model, what: str, selection: Selection, words: Sequence[str]) -> list[tuple[Any, ...]]:
    """A `Selection` as a list of checked tuples, each a word that may be followed by a layer and a head."""
    listed = [selection] if isinstance(selection, str) else as_list(what, selection)
    is_one_tuple = isinstance(listed[0], str) and any(isinstance(part, int) for part in listed)
    parsed = []
    for name in [listed] if is_one_tuple else listed:
        word, *numbers = [name] if isinstance(name, str) or not isinstance(name, Iterable) else as_list(what, name)
        if not isinstance(word, str):
            raise InputError(
                f"each of {what} starts with one of {', '.join(words)}, then a layer and a head: {name!r}."
            )
        check_choice(f"word in {what}:", word, words)
        limits = {"a layer": model.cfg.n_layers}
        if word in ("head", "q", "k", "v"):
            limits["a head"] = model.cfg.n_heads - 1
        if len(numbers) > len(limits):
            raise InputError(f"{name!r} is too long: in {what}, {word!r} takes {' and '.join(limits)}.")
        numbers = [check_count(one, n, most, least=0) for n, (one, most) in zip(numbers, limits.items(), strict=False)]
        parsed.append((word, *numbers))
    return parsed


class _PathRuns:
    """The runs of path patching for one batch of pairs. Each run has a variant for each sender."""

    def __init__(
        self, model: Model, pairs: list[AlignedPair], at: At, receivers: list[_Receiver], freeze_mlps: bool
    ) -> None:
        self.model, self.pairs, self.receivers = model, pairs, receivers
        self.frozen_kinds = ["head", "mlp"] if freeze_mlps and not model.cfg.attn_only else ["head"]
        self.bases = [pair.base for pair in pairs]
        self.positions, self.onwards = [], []  # where the senders are patched, and every position that this can change
        for pair in pairs:
            where = [i for i in pair.positions(at) if i >= pair.diverges_at and (receivers or i == pair.slot)]
            self.positions.append(where)
            self.onwards.append(range(where[0], pair.slot + 1) if where else range(0))

    def effects(self, senders: list[Component]) -> Float[Tensor, "sender pair"]:
        if not any(self.positions):
            return torch.zeros(len(senders), len(self.pairs))
        sent = self._sender_writes(senders)
        readout = Readout(self.model, self.bases, [pair.reads for pair in self.pairs])
        rows, size = [], self._senders_at_once() if self.receivers else len(sent)
        for first in each("patching paths", range(0, len(sent), size)):
            variants = self._receiver_writes(sent[first : first + size]) if self.receivers else sent
            rows += readout.scores(lambda logits, p: self.pairs[p].score(logits[0])[0], variants)
        return torch.stack([torch.stack(row) for row in rows]).cpu().float()

    def _sender_writes(self, senders: list[Component]) -> list[list[Write]]:
        """For each sender, writes that give it the source's output and freeze the components after it."""
        model, positions, sources = self.model, self.positions, [pair.source for pair in self.pairs]
        from_source = {}
        for kind in {sender.kind for sender in senders}:
            sending = {sender.layer for sender in senders if sender.kind == kind}
            from_source[kind] = source_values(model, sources, SITES[kind], sending, positions)

        deepest = max((receiver.component.layer for receiver in self.receivers), default=model.cfg.n_layers)
        layers = range(1, deepest + 1)
        frozen: dict[Component, Write] = {}
        for kind in self.frozen_kinds:
            from_base = source_values(model, self.bases, SITES[kind], layers, positions)
            frozen |= {Component(k, kind): partial_write(SITES[kind], k, positions, from_base) for k in layers}

        variants = []
        for sender in senders:
            heads = None if sender.head is None else [sender.head]
            patch = partial_write(SITES[sender.kind], sender.layer, positions, from_source[sender.kind], units=heads)
            variants.append([patch, *(write for other, write in frozen.items() if sender.precedes(other))])
        return variants

    def _receiver_writes(self, sent: Sequence[Variant]) -> list[list[Write]]:
        """For each of the runs `sent`, writes that give the receivers their inputs in that run, and do nothing else."""
        inputs = {}
        for site in {receiver.site for receiver in self.receivers}:
            layers = {receiver.component.layer for receiver in self.receivers if receiver.site == site}
            inputs[site] = self._record(site, layers, self.positions, sent)

        variants: list[list[Write]] = [[] for _ in sent]
        for (layer, sites), heads in self._receiving_heads():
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
                outputs = self._record("z", [layer], self.onwards, trials)
                writes = [[partial_write("z", layer, self.onwards, z, units=heads)] for z in outputs]
            variants = [earlier + own for earlier, own in zip(variants, writes, strict=True)]
        return variants

    def _receiving_heads(self) -> list[tuple[tuple[int, tuple[str, ...]], list[int]]]:
        """The receivers' heads, grouped by layer and input sites, earliest layer first. An MLP's group is empty."""
        sites_of = defaultdict(list)
        heads_of: dict[tuple[int, tuple[str, ...]], list[int]] = defaultdict(list)
        for receiver in self.receivers:
            sites_of[receiver.component].append(receiver.site)
        for component, sites in sites_of.items():
            heads_of[component.layer, tuple(sorted(sites))] += [] if component.head is None else [component.head]
        return sorted(heads_of.items())

    def _reaches_other_heads(self, site: str, layer: int) -> bool:
        """Whether a write to one head's input can change another head, through shared keys or a norm over all heads."""
        model = self.model
        if site == "post":
            return False
        if not is_standard(model):  # unknown attention code may mix the heads
            return True
        norm_spans_heads = model.blocks[layer - 1].attn.q_norm is not None and not model.cfg.use_qk_norm
        return site_shape(model, site)[0] < model.cfg.n_heads or (norm_spans_heads and site != "v")

    def _record(self, site: str, layers: Iterable[int], at: Positions, variants: Sequence[Variant]) -> list[NewValues]:
        """The bases' activations under each variant, ready to be written into another run."""
        read = Read(site, tuple(sorted(layers)), at)
        runs = Runner(self.model, self.bases, read).run(variants, on_cpu=True)
        kept = {(v, p): values.clone() for v, p, values in runs}

        def value(v: int, layer: int, prompt: int, nth: int) -> Tensor:
            return kept[v, prompt][read.layers.index(layer), nth]

        return [row_by_row(partial(value, v)) for v in range(len(variants))]

    def _senders_at_once(self) -> int:
        points = {(receiver.site, receiver.component.layer) for receiver in self.receivers}
        width = sum(torch.Size(site_shape(self.model, site)).numel() for site, _ in points)
        return max(1, _NUMBERS_HELD // (width * sum(map(len, self.onwards))))
