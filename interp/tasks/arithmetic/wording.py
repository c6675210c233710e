"""Which operation the words and signs around two operands ask for, in a template or in a user's question."""

import re
import unicodedata
from dataclasses import dataclass

OTHER = "other"
"""Stands for division, a power, a comparison, or arithmetic on more than the two operands."""

_SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": "x", "\N{DIVISION SIGN}": "/"}
    | {"\N{MIDDLE DOT}": "x", "\N{DOT OPERATOR}": "x"}
)

# What stands between the operands, the operator, and whether the second operand is the one to start from.
_BETWEEN = [
    (r"\+|plus|add|added to|increased by|more than", "+", False),
    (r"-|minus|less|take away|subtract|decreased by|reduced by", "-", False),
    (r"(subtracted|taken|taken away) from|(less|fewer) than", "-", True),
    (r"\*", "*", False),
    (r"x|times|multiplied (by|with)|\\times|\\cdot", "x", False),
    (r"//?|\^|\*\*|%|[<>]=?|mod(ulo)?|over|xor|\\div", OTHER, False),
    (r".*\b(divided|power|percent|greater|larger|bigger|smaller)\b.*", OTHER, False),
]

# A word elsewhere in the question, what may stand between the operands with it, and the same two facts.
_AROUND = [
    (r"divide|division|quotient|remainder|ratio|average|mean|maximum|minimum|gcd|lcm", r".*", OTHER, False),
    (r"subtract|take|deduct", r"(away )?from", "-", True),
    (r"difference|subtract|subtraction", r"and|,|", "-", False),
    (r"multiply|multiplication|product", r"and|by|with|,|", "x", False),
    (r"add|addition|sum|total|altogether|together|combined", r"and|to|with|,|", "+", False),
]

# More arithmetic next to the operands, as in `2*a+b`, `-a+b`, `twice the sum of a and b` and `a+b+1`.
_MORE_BEFORE = r"(?<![a-z0-9])[0-9]+ *[-+*/x^] *\(?|(?<![-\w])-|[1-9]|\b(twice|double|half)( of| the \w+ of)? \(?"
_MORE_AFTER = r"\)? *([-+*/x^]|plus|minus|times) *[0-9]|\.?[0-9]"

_NAMES = {
    "+": "+ plus add addition sum",
    "-": "- minus sub subtract subtraction diff difference",
    "x": "x times mul mult multiply multiplication prod product",
    "*": "*",
    OTHER: "/ // % ^ ** div divide division mod pow",
}

PLAIN_WORDS = frozenset(
    """a add added addition and answer are away between by calculate can compute decreased deduct determine difference
    do does equal equals evaluate fewer find following from get give how i if increased is it less me minus more much
    multiplication multiplied multiply number numbers of out please plus problem product q question reduced result s
    solve subtract subtracted subtraction sum take taken tell than the these this times to together total two up value
    we what when with work x you""".split()  # noqa: SIM905
)
"""A question in these words alone asks for its operation and nothing more."""


@dataclass(frozen=True)
class Wording:
    op: str
    """`+`, `-`, `x`, `*` or `OTHER`."""
    swapped: bool = False
    """As in `subtract 3 from 8`."""


def plain(text: str) -> str:
    """In lower case, with one form of each sign and of white space."""
    return re.sub(r"[^\S\n]", " ", unicodedata.normalize("NFKC", text).lower().translate(_SIGNS))


def operator_named(text: str) -> str | None:
    """From a cell such as `-` or `Subtraction`."""
    return next((op for op, names in _NAMES.items() if plain(text).strip(" '") in names.split()), None)


def wording(before: str, between: str, after: str) -> Wording | None:
    """None if the text does not say. Only the operands' own lines count, since earlier ones may be examples."""
    before, after = plain(before).rpartition("\n")[2], plain(after).partition("\n")[0]
    between = " ".join(re.sub(r"[()\[\]$`]", " ", plain(between)).split())
    if re.search(rf"({_MORE_BEFORE})\Z", before) or re.match(_MORE_AFTER, after):
        return Wording(OTHER)
    for pattern, op, swapped in _BETWEEN:
        if re.fullmatch(pattern, between):
            return Wording(op, swapped)
    for words, joint, op, swapped in _AROUND:
        if re.search(rf"\b({words})\b", f"{before} {between} {after}") and re.fullmatch(joint, between):
            return Wording(op, swapped)
    return None
