"""A circuit's nodes, and the edit that patches all of them, or all but them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError, warn
from interp.engine.checks.site_checks import sublayers
from interp.engine.fast.kernels import sent
from interp.models.fingerprints import describe
from interp.models.hooks import TokenIndex
from interp.models.model import Model, architecture_of
from interp.models.sites import Layers
from interp.patching.alignment import aligned
from interp.patching.circuits.components import SITES, Component
from interp.patching.edits.kinds import Call, Edit, PerPrompt, Replace
from interp.patching.edits.sources import NewValues, row_by_row
from interp.results.tensors import check_same_model
from interp.tokenization.positions import At, Encoded, Positions, index_label, position_name

EVERYWHERE = "all"
"""The position of a node that stands for its component at every token."""


class Node(NamedTuple):
    layer: int
    component: str
    head: int | None
    position: str

    @property
    def part(self) -> Component:
        return Component(self.layer, self.component, self.head)

    def __str__(self) -> str:
        return f"{self.part} at {self.position}"


def node_positions(prompt: Encoded, length: int) -> list[str]:
    """What a circuit calls each token: its name, or else its distance from the last named one, as in `subject+1`.

    Before any name it is the index. The words themselves play no part, so a circuit serves other prompts.
    """
    labels: list[str] = []
    last_named = None
    for i in range(length):
        if name := position_name(prompt, i):
            last_named = i
        labels.append(name or (index_label(i) if last_named is None else f"{labels[last_named]}+{i - last_named}"))
    return labels


def check_positions(nodes: Iterable[Node], labels: Iterable[Sequence[str]]) -> None:
    """Refuse a circuit whose named parts these prompts lack. A shorter prompt may lack `a.hundreds` or `subject+3`."""

    def part(label: str) -> str:
        return re.split(r"[.+]", label)[0]

    present = list(dict.fromkeys(label for own in labels for label in own))
    if absent := sorted({node.position for node in nodes} - {EVERYWHERE, *present}):
        message = f"the circuit has nodes at {', '.join(absent)}, and these prompts have only {', '.join(present)}."
        if not set(map(part, absent)) <= set(map(part, present)):
            raise InputError(f"{message} Name their parts as in the prompts that the circuit was found on.")
        warn(f"{message} It runs without those nodes.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ReplaceNodes(Replace):
    """Write the source's outputs, token for token, at some nodes or at every other head and MLP.

    Args:
        nodes: The circuit's.
        inside: Whether these are replaced, or all the others.
        found_on: The circuit's `meta`.
    """

    nodes: Sequence[Node] = field(repr=False)
    inside: bool
    found_on: Mapping[str, Any] = field(default_factory=dict, repr=False)
    layers: Layers = None
    at: At | PerPrompt = "all"

    def __str__(self) -> str:
        control = "" if self.matched_seed is None else f".matched({self.matched_seed})"
        return f"Circuit({len(self.nodes)} nodes).{'removed' if self.inside else 'alone'}(){control}"

    def _by_site(self, model: Model) -> list[Edit]:
        sites = sublayers(model)
        for node in self.nodes:
            if node.layer not in sites.get(SITES[node.component], ()) or (node.head or 0) >= model.cfg.n_heads:
                raise InputError(f"the circuit has {node.part}, and {architecture_of(model)} has no such part.")
        if self.found_on:
            check_same_model("circuit", self.found_on, describe(model))
        return [replace(self, site=site) for site in sites]

    def _check_not_shifted(self, prompt: Encoded) -> None:
        """An index counts from the first token, so it is another token once something else comes first."""
        if any(node.position == index_label(i) for node in self.nodes for i in range(prompt.n_prompt)):
            for key, now in (("bos", prompt.has_bos), ("chat", prompt.format.get("chat", False))):
                if (then := self.found_on.get(key, now)) != now:
                    raise InputError(
                        f"the circuit was found with {key}={then}, so its numbered positions are other tokens "
                        f"here. Pass {key}={then}."
                    )

    def _values(self, call: Call) -> tuple[Positions, NewValues]:
        format, labels, continued = call.prompts[0].format, [], []
        given = call.sources.of(self._source_of_each(call.prompts), format).prompts
        for prompt, source in zip(call.prompts, given, strict=True):
            if not aligned(prompt, source):
                raise InputError(f"{prompt} and its source {source} do not align token for token, as a circuit needs.")
            labels.append(node_positions(prompt, max(len(prompt.tokens), len(source.tokens))))
            # The source is followed by whatever follows the prompt, so that the edit holds at every token.
            tokens = source.tokens[: source.n_prompt] + prompt.tokens[prompt.n_prompt :]
            continued.append(replace(source, tokens=tokens))
        positions: Positions = [range(len(prompt.tokens)) for prompt in call.prompts]
        if isinstance(self.at, PerPrompt):
            positions = self.at.positions
        else:
            check_positions(self.nodes, labels)
            self._check_not_shifted(call.prompts[0])
        from_source = row_by_row(call.sources.of(continued, format).request(call.site, call.layers, positions))

        units = defaultdict(list)  # an MLP is one unit
        for node in self.nodes:
            if SITES[node.component] == call.site:
                units[node.layer, node.position].append(node.head or 0)

        def new(acts: Float[Tensor, "token *shape"], layer: int, indices: list[TokenIndex]) -> Tensor:
            in_circuit = torch.zeros(len(acts), call.shape[0] if call.site == "z" else 1, dtype=torch.bool)
            for row, (p, nth) in enumerate(indices):
                if own := units[layer, labels[p][positions[p][nth]]] + units[layer, EVERYWHERE]:
                    in_circuit[row, own] = True
            if not (replaced := in_circuit == self.inside).any():
                return acts
            replaced = sent(replaced, acts.device)
            return torch.where(
                replaced[..., None] if call.site == "z" else replaced, from_source(acts, layer, indices), acts
            )

        return positions, new
