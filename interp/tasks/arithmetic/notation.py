"""How a number is written: plainly, or padded, signed and reversed as adders trained from scratch see it."""

import re
from dataclasses import dataclass

from interp.errors import InputError
from interp.tasks.arithmetic.places import PLACES
from interp.tasks.prompts import Span

# A number that more text could still extend. A comma or a point may turn out to be inside it.
_UNFINISHED = re.compile(r"\s*-?([0-9][0-9,]*(\.[0-9]*)?)?")


@dataclass(frozen=True)
class Notation:
    width: int = 0
    """Zeros pad the number to this many characters. As in Python, the sign is one of them."""
    signed: bool = False
    reversed: bool = False
    """The ones digit comes first, after any sign."""

    @classmethod
    def parse(cls, spec: str) -> "Notation":
        """From what follows the colon in a template's field: `03`, `+08`, `reversed` or `04:reversed`."""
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
        if self == Notation():
            return number_in(text)
        match = re.match(r"([+-]?)([0-9]+)", text.lstrip()[: self.width or None])
        if not match:
            return None
        number = int(match[1] + (match[2][::-1] if self.reversed else match[2]))
        return number if self.write(number) == match[0] else None

    def has_ended(self, text: str) -> bool:
        """Whether no further text could change what `read` gives."""
        if self == Notation():
            return not _UNFINISHED.fullmatch(text)
        return 0 < self.width <= len(text.lstrip()) or not re.fullmatch(r"\s*[+-]?[0-9]*", text)


def number_in(text: str) -> int | None:
    """The whole number that `text` starts with: `1,234` is 1234, and `57.9` is none."""
    match = re.match(r"\s*(-?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+))(\.[0-9]*[1-9])?", text)
    return int(match[1].replace(",", "")) if match and not match[2] else None
