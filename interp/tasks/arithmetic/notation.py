"""How a number is written: plainly, or padded, signed and reversed as adders trained from scratch see it."""

import re
from dataclasses import dataclass

from interp.core.errors import InputError
from interp.tasks.arithmetic.places import PLACES
from interp.tasks.prompts import Span
from interp.tasks.replies import Number, Reading


@dataclass(frozen=True)
class Notation:
    width: int = 0
    """Zeros pad the number to this many characters. As in Python, the sign is one of them."""
    signed: bool = False
    reversed: bool = False
    """The ones digit comes first, after any sign."""

    @classmethod
    def parse(cls, spec: str) -> "Notation":
        """Parse what follows the colon in a template's field: `03`, `+08`, `reversed` or `04:reversed`."""
        match = re.fullmatch(r"(\+)?(?:0([1-9][0-9]?))?d?(:?reversed)?", spec)
        if not match or int(match[2] or 0) > len(PLACES):
            raise InputError(
                f"a number cannot be written as {spec!r}. Use a width of up to {len(PLACES)} such as 03, a sign "
                "as in +08, reversed, or several as in +08:reversed."
            )
        return cls(int(match[2] or 0), bool(match[1]), bool(match[3]))

    def write(self, number: int) -> str:
        sign = "-" if number < 0 else "+" if self.signed else ""
        digits = str(abs(number)).zfill(self.width - len(sign))
        return sign + (digits[::-1] if self.reversed else digits)

    def spans(self, number: int, start: int) -> dict[str, Span]:
        """Where each place's digit and the `sign` are, if the number is written from character `start` on."""
        written = self.write(number)
        characters = [start + i for i, character in enumerate(written) if character.isdigit()]
        from_the_ones = characters if self.reversed else characters[::-1]
        sign = {} if written[0].isdigit() else {"sign": (start, start + 1)}
        return sign | {place: (i, i + 1) for place, i in zip(PLACES, from_the_ones, strict=False)}

    def read(self, text: str) -> int | None:
        """The number that `text` starts with, or None if it starts with no number in this notation."""
        match = re.match(r"([+-]?)([0-9]+)", text.lstrip()[: self.width or None])
        if not match:
            return None
        number = int(match[1] + (match[2][::-1] if self.reversed else match[2]))
        return number if self.write(number) == match[0] else None

    def expected(self, number: int, operands: tuple[int, ...], suffix: str) -> Number:
        """The rule by which a reply is judged, if it should be `number` in this notation and then `suffix`."""
        return Number(number, operands, suffix) if self == Notation() else _Formatted(number, (), suffix, self)


@dataclass(frozen=True)
class _Formatted(Number):
    """A padded, signed or reversed number counts only in exactly that form. A padded one ends at its width."""

    notation: Notation = Notation()

    @property
    def can_run_on(self) -> bool:
        return not (self.suffix or self.notation.width)

    def _read_numeral(self, text: str, ended: bool) -> Reading | None:
        width = self.notation.width
        if not (ended or 0 < width <= len(text)) and re.fullmatch(r"[+-]?[0-9]{0,42}", text):
            return None
        if (number := self.notation.read(text)) is None:
            return Reading(None)
        rest = text[len(self.notation.write(number)) :]
        if self.can_run_on and rest == "." and not ended:
            return None
        return Reading(None) if self.can_run_on and re.match(r"\.[0-9]", rest) else Reading(number, rest)

    def _may_become_right(self, text: str) -> bool:
        right = self.notation.write(self.value)
        return right.startswith(text[: len(right)])
