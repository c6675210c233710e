"""Ordered lists for the number-line studies, and the contexts that they are shown in."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, as_ordered, check_count

CONTEXTS = {
    "Card Number": "The digit of this card number starts with [%d]",
    "Share Money": "How much money does each person get on average if three people share [%d]",
    "Total Donation": (
        "Calculate the total amount of funds raised. A total of N individuals participated in the "
        "donation, with each person contributing an average of [%d]"
    ),
    "Left Apple": "How many apples are left if 3 apples are stolen, assuming we originally had [%d]",
    "1 plus": "1 + [%d]",
    "Focus Difference": (
        "Ignore all properties of numbers; focus only on how they differ from each other. Begin counting: [%d]"
    ),
    "Forget Difference": "Imagine numbers as equal entities, no size difference, only pure existence: [%d]",
    "Meditation": "Close your eyes, clear your mind, breathe deeply, immerse yourself in stillness, and count: [%d]",
}
"""The experimental prompts of Liu et al., "Do Large Language Models Perceive Orderly Number Concepts
as Humans?", Appendix A.1."""

_NAMED = {
    "months": "January February March April May June July August September October November December",
    "weekdays": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "letters": "a b c d e f g h i j k l m n o p q r s t u v w x y z",
}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve"
_TEENS = "thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER = r"\s*(-?[0-9]{1,18}(?:\.[0-9]{1,9})?)\s*"


@checked
def sequence(spec: str | Iterable[object]) -> tuple[str, ...]:
    """An ordered list of distinct items, as text.

    Args:
        spec: A list, or one of: `0..200`, `-1..1:0.25` (both ends included, with a step), `words:0..100`,
            `months`, `weekdays`, `letters`, `low,middle,high`.
    """
    spec = list(spec) if isinstance(spec, Mapping) else spec  # a dict's keys do have an order
    items = _parse(spec) if isinstance(spec, str) else [str(item) for item in as_ordered("items", spec)]
    check_count("the number of items", len(items), limits.ITEMS, least=2)
    if not all(item.strip() for item in items):
        raise InputError("an item of the ordered list is blank.")
    item, count = Counter(items).most_common(1)[0]
    if count > 1:
        raise InputError(f"the ordered list repeats {item!r}: each item needs one place in the order.")
    return tuple(items)


def number_words(n: int) -> str:
    """`n` in American English: `one hundred twenty-three`."""
    if n < 0:
        return "minus " + number_words(-n)
    check_count("a number in words", n, 10**12 - 1, least=0)
    if n < 20:
        return f"{_SMALL} {_TEENS}".split()[n]
    if n < 100:
        return _TENS.split()[n // 10 - 2] + (f"-{number_words(n % 10)}" if n % 10 else "")
    units = (10**9, "billion"), (10**6, "million"), (1000, "thousand"), (100, "hundred")
    size, name = next(unit for unit in units if n >= unit[0])
    return f"{number_words(n // size)} {name}" + (f" {number_words(n % size)}" if n % size else "")


def _parse(spec: str) -> list[str]:
    if spec in _NAMED:
        return _NAMED[spec].split()
    match = re.fullmatch(rf"(words:)?{_NUMBER}\.\.{_NUMBER}(?::{_NUMBER})?", spec)
    if not match:
        if "," in spec and ".." not in spec:
            return [item.strip() for item in spec.split(",")]
        raise InputError(
            f"{spec!r} is no list of items. Give a file, a range such as 0..200, -1..1:0.25 or words:0..100, "
            f"items with commas between them, or one of {', '.join(_NAMED)}."
        )
    start, stop, step = (Decimal(part or 1) for part in match.groups()[1:])
    if step <= 0 or stop <= start:
        raise InputError(f"the range {spec!r} must rise, by a positive step.")
    count = check_count("the number of items", int((stop - start) / step) + 1, limits.ITEMS, least=2)
    values = [start + i * step for i in range(count)]
    if not match[1]:
        return [f"{value:f}" for value in values]
    if any(value != int(value) for value in values):
        raise InputError(f"{spec!r}: only whole numbers can be written in words.")
    return [number_words(int(value)) for value in values]
