"""Pairs made ready for swapping a feature: where to write, where to look, and what each outcome would be."""

from collections.abc import Sequence
from dataclasses import dataclass

from interp.engine.logits import Readout
from interp.engine.model import Model, tokenizer_of
from interp.engine.tokens import Encoded, Format, answer_tokens, encode
from interp.errors import InputError
from interp.patching.writes import Donors, Positions
from interp.tasks.arithmetic.features import Feature
from interp.tasks.arithmetic.pairs import Pair
from interp.tasks.arithmetic.problem import digit_of, power


@dataclass(frozen=True)
class Trial:
    pair: Pair
    base: Encoded
    source: Encoded
    slot: int
    """The base's position that predicts the feature's digit."""
    differs: bool
    """False in a control pair, whose feature is the same on both sides."""
    target: int
    """The token there that spells the counterfactual."""
    digits: dict[str, int]
    """The digit that would mean the `counterfactual`, the `base` or the `source`."""
    within: tuple[int, int]
    """Where the digit is in the slot's token, and how many digits that token has."""

    def outcome(self, text: str) -> dict[str, bool]:
        """Only the feature's digit is scored, so that a rate means the same for every tokenizer."""
        (index, length), text = self.within, text.strip()
        return {name: len(text) == length and text[index] == str(digit) for name, digit in self.digits.items()}


def trials(model: Model, pairs: list[Pair], feature: Feature, format: Format) -> list[Trial]:
    """The pairs whose outcomes can be told apart at the slot of the feature's digit."""
    bases, sources = (encode(model, side, **format) for side in zip(*pairs, strict=True))
    decode, found = tokenizer_of(model).decode, []
    for pair, base, source in zip(pairs, bases, sources, strict=True):
        slot = base.positions(f"answer.{feature.place}")[-1]
        differs = feature.value(pair[0]) != feature.value(pair[1])
        numbers = {"counterfactual": feature.counterfactual(*pair) if differs else pair[0].answer}
        numbers |= {"base": pair[0].answer, "source": pair[1].answer}
        wanted, k = answer_tokens(model, base, numbers["counterfactual"]), slot + 1 - base.n_prompt
        longer = len(str(numbers["counterfactual"])) != len(str(numbers["base"]))
        if longer or len(wanted) <= k or wanted[:k] != base.answer[:k]:
            continue  # the change ripples into tokens that are already written
        digits = {name: digit_of(number, feature.place) for name, number in numbers.items()}
        apart = digits["counterfactual"] != digits["base"] if feature.is_output else len(set(digits.values())) == 3
        index = len(str(numbers["base"])) - 1 - power(feature.place) - len(decode(base.answer[:k]).strip())
        if apart or not differs:
            within = index, len(decode(base.answer[k : k + 1]).strip())
            found.append(Trial(pair, base, source, slot, differs, wanted[k], digits, within))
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
