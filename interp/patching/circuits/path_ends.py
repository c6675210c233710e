"""The two ends of a path, as users name them: `("head", 8, 3)` sends, and `("q", 10, 9)` receives."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from interp.core.errors import InputError, as_list, check_choice, check_count
from interp.engine.checks.site_checks import check_layers
from interp.models.model import Model, architecture_of
from interp.models.sites import Layers
from interp.patching.circuits.components import SITES, Component, heads_and_mlps

Selection = str | Iterable[Any]
"""A word, a tuple of a word with a layer and perhaps a head, or a list of those."""

_INPUTS = {"q": "queries", "k": "keys", "v": "values", "mlp": "input"}


class Receiver(NamedTuple):
    component: Component
    input: str

    @property
    def site(self) -> str:
        """An MLP's neurons depend on its input alone, so to patch all of them is to patch that."""
        return "post" if self.input == "mlp" else self.input

    def __str__(self) -> str:
        return f"the {_INPUTS[self.input]} of {self.component}"


def choose_receivers(model: Model, to: Selection) -> list[Receiver]:
    """None, for the logits."""
    named, found = _parsed(model, "to", to, ["logits", *_INPUTS]), []
    if named == [("logits",)]:
        return []
    for word, *numbers in named:
        if word == "logits" or not numbers:
            raise InputError("to is 'logits' alone, or receivers that each have a layer, such as ('q', 10, 9).")
        layer, *heads = numbers
        if layer == 0:
            raise InputError("no receiver is at layer 0, which is the embedding. The first block is layer 1.")
        if word == "mlp":
            found.append(Receiver(Component(layer, "mlp"), word))
        else:
            found += [Receiver(Component(layer, "head", head), word) for head in heads or range(model.cfg.n_heads)]
        check_layers(model, found[-1].site, layer, editing=True)
    return list(dict.fromkeys(found))


def choose_senders(model: Model, senders: Selection, layers: Layers, receivers: Sequence[Receiver]) -> list[Component]:
    everything, chosen = [Component(0, "embedding"), *heads_and_mlps(model)], set()
    for name in _parsed(model, "senders", senders, list(SITES)):
        if not (matching := [one for one in everything if (one.kind, one.layer, one.head)[: len(name)] == name]):
            raise InputError(f"{architecture_of(model)} has no sender {name}. The first block is layer 1.")
        chosen.update(matching)
    in_layers = check_layers(model, "resid_post", layers)
    found = [one for one in everything if one in chosen and one.layer in in_layers]
    if not found:
        raise InputError(f"none of these senders is in the layers {list(in_layers)}.")
    if receivers:
        found = [one for one in found if any(one.precedes(receiver.component) for receiver in receivers)]
    if not found:
        raise InputError("none of these senders comes before a receiver, so there is no path between them.")
    return found


def _parsed(model: Model, what: str, selection: Selection, words: Sequence[str]) -> list[tuple[Any, ...]]:
    listed = [selection] if isinstance(selection, str) else as_list(what, selection)
    is_one_tuple = isinstance(listed[0], str) and any(isinstance(part, int) for part in listed)
    found = []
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
        checked = [check_count(one, n, most, least=0) for n, (one, most) in zip(numbers, limits.items(), strict=False)]
        found.append((word, *checked))
    return found
