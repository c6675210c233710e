"""`Circuit`: some heads and MLPs, each at a position. A circuit can be saved, run alone or removed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, StorageError, as_list, check_choice, check_count, warn
from interp.core.storage import PathLike, check_replaceable, stamp, unstamp, write_files
from interp.engine.checks.sites import sublayers
from interp.engine.fast.kernels import to_device
from interp.models.fingerprints import describe
from interp.models.hooks import TokenIndex
from interp.models.model import Model, architecture_of
from interp.models.sites import Layers
from interp.patching.circuits.components import SITES, Component
from interp.patching.edits.kinds import Edit, EditContext, PerPrompt, Replace
from interp.patching.edits.sources import NewValues, row_by_row
from interp.patching.pairs import are_aligned
from interp.results.result import Result
from interp.results.tensors import check_same_model
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.positions import At, Encoded, Positions, index_label, position_name

FORMAT_VERSION = 1

EVERYWHERE = "all"
"""The position of a node that stands for its component at every token."""

SourcesLike = AnyPrompt | Sequence[Any] | Mapping[Any, AnyPrompt]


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


@checked
@dataclass(frozen=True)
class Circuit:
    """A set of heads and MLPs, each at a position. The embedding is always part of a circuit.

    Args:
        nodes: Tuples of layer, component, head and position, such as `(10, "head", 9, "last")` or
            `(4, "mlp", None, "year")`. A position is named as in `find_circuit`'s tables, or is `all`.
        meta: The provenance of the search that found the circuit.
    """

    nodes: Iterable[Any]
    meta: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(dict.fromkeys(map(_as_node, as_list("nodes", self.nodes)))))

    @classmethod
    @checked
    def from_result(cls, result: Result, *, nodes: int | None = None, place: str | None = None) -> "Circuit":
        """Make a circuit of the highest-ranked nodes of a search.

        Args:
            result: A result of `find_circuit` or of the study `circuit`, fresh or loaded.
            nodes: The number of nodes. The default is the size that the search chose.
            place: For the study's result, the carry whose circuit is wanted: `ones` or `tens`.
        """
        if "in_circuit" not in (ranking := result.tables.get("ranking", result.table)):
            raise InputError(f"the result {result.name!r} ranks no nodes. Pass one from find_circuit.")
        if "place" in ranking:
            ranking = ranking[ranking.place == check_choice("place", place, ranking.place.unique().tolist())]
        elif place is not None:
            raise InputError("only the study circuit has a circuit for each place.")
        size = int(ranking.in_circuit.sum()) if nodes is None else check_count("nodes", nodes, len(ranking))
        top = ranking.nsmallest(size, "rank")
        heads = [int(head) if kind == "head" else None for head, kind in zip(top["head"], top.component, strict=True)]
        return cls(zip(top.layer.tolist(), top.component, heads, top.position, strict=True), result.meta)

    @checked
    def alone(self, source: SourcesLike) -> Edit:
        """An edit that runs the circuit alone: every other head and MLP takes its output from `source`.

        Args:
            source: The corrupted prompt, which must align token for token. As in `Replace`, give one prompt, a
                list or a dict. The source's own answer is ignored: it is followed by whatever follows the prompt.
        """
        return ReplaceNodes(nodes=tuple(self.nodes), inside=False, source=source, found_on=self.meta)

    @checked
    def removed(self, source: SourcesLike) -> Edit:
        """An edit that removes the circuit: its nodes take their outputs from `source`, and the rest is recomputed.

        Args:
            source: The corrupted prompt, as for `alone`.
        """
        return ReplaceNodes(nodes=tuple(self.nodes), inside=True, source=source, found_on=self.meta)

    @checked
    def save(self, path: PathLike) -> Path:
        """Save the circuit as JSON, and return the path.

        Args:
            path: The file.
        """
        path = Path(path).expanduser()
        check_replaceable(path, "circuit")
        record = {"nodes": [node._asdict() for node in self.nodes], "meta": dict(self.meta)}
        write_files(path.parent, {path.name: stamp("circuit", FORMAT_VERSION, record).encode()})
        return path

    @classmethod
    @checked
    def load(cls, path: PathLike) -> "Circuit":
        """Load a circuit that `save` wrote.

        Args:
            path: The file.
        """
        path = Path(path).expanduser()
        try:
            record = unstamp(path.read_bytes(), "circuit", FORMAT_VERSION, path)
            return cls([Node(**node) for node in record["nodes"]], record["meta"])
        except OSError as error:
            raise StorageError(f"cannot read a circuit from {path}: {error.strerror}.") from error
        except (KeyError, TypeError, InputError) as error:
            raise StorageError(f"{path} is damaged: {error!r}.") from error


def _as_node(given: Any) -> Node:
    parts = as_list("a node's parts", given)
    if len(parts) != 4 or not isinstance(parts[3], str):
        raise InputError(f"a node is a layer, a component, a head and a position's name, not {given!r}.")
    layer, component, head, position = parts
    if check_choice("component", component, ("head", "mlp")) == "head":
        head = check_count("a node's head", head, 10_000, least=0)
    elif head is not None:
        raise InputError(f"an MLP's head is None, not {head!r}.")
    return Node(check_count("a node's layer", layer, 10_000), component, head, position)


def node_positions(prompt: Encoded, length: int) -> list[str]:
    """A label for each token: its name, or else its distance from the last named token, as in `subject+1`.

    A token before any name is labelled by its index. The text plays no part, so a circuit carries to other prompts.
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
    """Write the source's outputs, token for token, at a circuit's nodes or at every other head and MLP.

    Args:
        nodes: The circuit's nodes.
        inside: True replaces these nodes, and False replaces all the others.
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
        """Refuse numbered positions if a BOS or a chat template has shifted the tokens since the search."""
        if any(node.position == index_label(i) for node in self.nodes for i in range(prompt.n_prompt)):
            for key, now in (("bos", prompt.has_bos), ("chat", prompt.format.get("chat", False))):
                if (then := self.found_on.get(key, now)) != now:
                    raise InputError(
                        f"the circuit was found with {key}={then}, so its numbered positions are other tokens "
                        f"here. Pass {key}={then}."
                    )

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        format, labels, continued = call.prompts[0].format, [], []
        given = call.sources.of(self._source_of_each(call.prompts), format).prompts
        for prompt, source in zip(call.prompts, given, strict=True):
            if not are_aligned(prompt, source):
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
            replaced = to_device(replaced, acts.device)
            return torch.where(
                replaced[..., None] if call.site == "z" else replaced, from_source(acts, layer, indices), acts
            )

        return positions, new
