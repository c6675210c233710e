"""Which operation the words and signs around two operands ask for, in a template or in a user's question."""

import functools
import re
import unicodedata
from dataclasses import dataclass

OTHER = "other"
"""Stands for division, a power, a comparison, or arithmetic on more than the two operands."""

_SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": "x", "\N{DIVISION SIGN}": "/"}
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{MIDDLE DOT}": "x", "\N{DOT OPERATOR}": "x"}
)

# What stands between the operands, the operator, and whether the second operand is the one to start from.
_BETWEEN = [
    (r"\+|([a-z, ]* )?plus|add|added to|increased by|more than", "+", False),
    (r"-|([a-z, ]* )?(minus|take away|subtract)|less|decreased by|reduced by", "-", False),
    (r"(subtracted|taken|taken away) from|(less|fewer) than", "-", True),
    (r"\*", "*", False),
    (r"x|times|multiplied (by|with)|\\times|\\cdot", "x", False),
    (r"//?|\^|\*\*|%|[<>]=?|mod(ulo)?|over|xor|\\div", OTHER, False),
    (r".*\b(divided|power|percent|greater|larger|bigger|smaller)\b.*", OTHER, False),
]

# A word elsewhere in the question, what may stand between the operands with it, the operator, and whether it swaps.
_AROUND = [
    (r"divide|division|quotient|remainder|ratio|average|mean|maximum|minimum|gcd|lcm", r".*", OTHER, False),
    (r"subtract|take|deduct", r"(away )?from", "-", True),
    (r"difference|sub|subtract|subtraction", r"and|,|", "-", False),
    (r"decrease|reduce", r"by", "-", False),
    (r"mul|multiply|multiplication|product", r"and|by|with|,|", "x", False),
    (r"add|addition|sum|total|altogether|together|combined", r"and|to|with|,|", "+", False),
]

# Further arithmetic beside the operands, as in `2*a+b`, `-a+b`, `the last digit of a+b`, `a+b+1` and `(a+b) mod 7`.
_MORE_BEFORE = (
    r"(?<![a-z0-9])[0-9]+( *[+*/x^] *|-)\(?|(?<![-\w])-|[1-9]|\b0\.|\b(minus|negative) "
    r"|\b(twice|double|half|(digit|square|root|parity) of)( of| the \w+ of)? \(?"
    r"|\bin (base[ -](?!10|ten)|binary|octal|hex).*"
)
_MORE_AFTER = (
    r"\)? *[-+*/x^%] *[0-9]|\.?[0-9]|\)? *(plus|minus|times)(?![a-z])"
    r"|\)?,? *(mod|modulo|multiplied|divided|doubled|halved|squared|rounded|even|odd|ends in|in (base|binary))\b"
)

_NAMES = {
    "+": "+ plus add addition sum",
    "-": "- minus sub subtract subtraction diff difference",
    "x": "x times mul mult multiply multiplication prod product",
    "*": "*",
    OTHER: "/ // % ^ ** div divide division mod pow",
}

_PLAIN_WORDS = frozenset(
    """a add added addition and answer are away between by calculate can cdot compute decreased deduct determine
    difference do does equal equals evaluate fewer find following from get give how i if increased is it just
    less make makes me minus more much multiplication multiplied multiply number numbers of only out please plus
    problem product put q question reduced result s simplify solve step subtract subtracted subtraction sum take
    taken tell than the these this times to together total up value we what when with work x you""".split()  # noqa: SIM905
)
"""A question in these words alone asks for its operation and nothing more."""


@dataclass(frozen=True)
class Wording:
    op: str
    """`+`, `-`, `x`, `*` or `OTHER`."""
    swapped: bool = False
    """True if the second operand is the one to start from, as in `subtract 3 from 8`."""


def plain(text: str) -> str:
    """Text in lower case, with one form of each digit, sign and space. A superscript is marked as a power."""
    text = unicodedata.normalize("NFKC", re.sub("[\u00b2\u00b3\u00b9\u2070-\u2079]+", r"^\g<0>", text))
    return re.sub(r"[^\S\n]", " ", text.lower().translate(_SIGNS))


def operator_named(text: str) -> str | None:
    """The operator that a cell names, such as `-`, `Subtraction`, `2d_addition` or `2-digit addition`."""
    text = re.sub(r"\A\w+[- ]digits? ", "", plain(text).strip(" '"))
    words = set(text.split("_") if re.fullmatch(r"\w+", text) else [text])
    named = [op for op, names in _NAMES.items() if words & set(names.split())]
    return named[0] if len(named) == 1 else None


@functools.lru_cache(maxsize=256)
def wording(before: str, between: str, after: str) -> Wording | None:
    """The operation that the text around two operands asks for, or None if it does not say.

    Only the operands' own lines count, since earlier ones may be examples.
    """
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


@functools.lru_cache(maxsize=256)
def plain_wording(before: str, between: str, after: str) -> Wording | None:
    """As `wording`, but None if the lower-case text holds anything that could ask for more than that operation."""
    words = set(re.findall(r"[^\W\d_]+", f"{before} {between} {after}".replace("two numbers", "")))
    has_more = re.search(r"[^\w :?=.,!$()'\"]|\b(plus|minus|times|less)\b", re.sub("[-=]>", "", f"{before} {after}"))
    return wording(before, between, after) if words <= _PLAIN_WORDS and not (has_more or before.endswith(".")) else None


def hints_at_other_than_a_sum(text: str) -> bool:
    """True if text that `wording` does not understand, such as `x=5; y=3; x-y=`, may ask for another operation."""
    words = (
        r"minus|subtract\w*|differen\w*|times|multipl\w*|product|divi\w*|left|remain\w*|(much|many) (more|less|fewer)"
    )
    return bool(re.search(rf"\b({words})\b|\b[a-z] ?[-*/] ?[a-z]\b|(\A| )[-*/] *=?\s*\Z|\A[-*/] ", plain(text)))
