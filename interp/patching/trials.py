"""Pairs made ready for swapping a feature: where to write, where to look, and what each outcome would be."""

from collections.abc import Sequence
from dataclasses import dataclass

from interp.engine.logits import Readout
from interp.engine.model import Model
from interp.engine.tokens import Encoded, Format, answer_tokens, encode
from interp.errors import InputError
from interp.patching.writes import Donors, Positions
from interp.tasks.features import Feature
from interp.tasks.pairs import Pair


@dataclass(frozen=True)
class Trial:
    pair: Pair
    base: Encoded
    source: Encoded
    slot: int
    """The base's position that predicts the feature's digit."""
    differs: bool
    """False in a control pair, whose feature is the same on both sides."""
    tokens: dict[str, int]
    """The token there that would mean the `counterfactual`, the `base` or the `source`."""


def trials(model: Model, pairs: list[Pair], feature: Feature, format: Format) -> list[Trial]:
    """The pairs whose outcomes can be told apart at the slot of the feature's digit."""
    bases, sources = (encode(model, side, **format) for side in zip(*pairs, strict=True))
    found = []
    for pair, base, source in zip(pairs, bases, sources, strict=True):
        slot, source_slot = (prompt.positions(f"answer.{feature.place}")[-1] for prompt in (base, source))
        differs = feature.value(pair[0]) != feature.value(pair[1])
        wanted = answer_tokens(model, base, feature.counterfactual(*pair)) if differs else base.answer
        k = slot + 1 - base.n_prompt
        if len(wanted) != len(base.answer) or wanted[:k] != base.answer[:k]:
            continue  # the change ripples into tokens that are already written
        tokens = {"counterfactual": wanted[k], "base": base.answer[k], "source": source.tokens[source_slot + 1]}
        apart = tokens["counterfactual"] != tokens["base"] if feature.is_output else len(set(tokens.values())) == 3
        if apart or not differs:
            found.append(Trial(pair, base, source, slot, differs, tokens))
    if not found:
        raise InputError(
            f"in no pair do the base, the source and the counterfactual answers all differ in the {feature.place} "
            "digit. interp.feature_pairs makes pairs in which they do."
        )
    return found


def stage(
    model: Model, batch: Sequence[Trial], feature: Feature, site: str, layers: tuple[int, ...], *, reuse: bool = False
) -> tuple[Readout, Positions, Donors]:
    """The bases' slots to read, the positions to write, and the sources' activations to write there."""
    positions = [trial.base.positions(feature.at)[-1:] for trial in batch]
    given = [trial.source.positions(feature.at)[-1:] for trial in batch]
    donors = Donors.run(model, [trial.source for trial in batch], site, layers, given)
    return (
        Readout(model, [trial.base for trial in batch], [[trial.slot] for trial in batch], reuse=reuse),
        positions,
        donors,
    )
