"""`Circuit`: some heads and MLPs, each at a position. It can be saved, and run alone or removed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from interp.core.arguments import checked
from interp.core.errors import InputError, StorageError, as_list, check_choice, check_count
from interp.core.storage import PathLike, check_replaceable, stamp, unstamp, write_files
from interp.patching.circuits.nodes import Node, ReplaceNodes
from interp.patching.edits.kinds import Edit
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt

FORMAT_VERSION = 1

SourcesLike = AnyPrompt | Sequence[Any] | Mapping[Any, AnyPrompt]


@checked
@dataclass(frozen=True)
class Circuit:
    """Some heads and MLPs, each at a position. The embedding is always part of it.

    Args:
        nodes: Tuples of layer, component, head and position, such as `(10, "head", 9, "last")` or
            `(4, "mlp", None, "year")`. A position is named as in `find_circuit`'s tables, or is `all`.
        meta: Where it came from.
    """

    nodes: Iterable[Any]
    meta: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(dict.fromkeys(map(_as_node, as_list("nodes", self.nodes)))))

    @classmethod
    @checked
    def from_result(cls, result: Result, *, nodes: int | None = None, place: str | None = None) -> "Circuit":
        """The highest-ranked nodes of a search.

        Args:
            result: Of `find_circuit` or of the study `circuit`, fresh or loaded.
            nodes: How many. The default is the size that the search chose.
            place: For the study, which carry's circuit: `ones` or `tens`.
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
        """An edit by which only the circuit sees the prompt: every other head and MLP writes what it does in `source`.

        Args:
            source: The corrupted prompt, which must align token for token. As in `Replace`, it is one for all, a
                list, or a dict. Its own answer is not used: it is followed by the tokens that follow the prompt.
        """
        return ReplaceNodes(nodes=tuple(self.nodes), inside=False, source=source, found_on=self.meta)

    @checked
    def removed(self, source: SourcesLike) -> Edit:
        """An edit by which the circuit's nodes write what they do in `source`, and all else recomputes.

        Args:
            source: As for `alone`.
        """
        return ReplaceNodes(nodes=tuple(self.nodes), inside=True, source=source, found_on=self.meta)

    @checked
    def save(self, path: PathLike) -> Path:
        """Write it as JSON, and return the path.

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
        """Read what `save` wrote.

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
