"""Numbers and positions, as the studies' sentences write them."""

from collections.abc import Iterable
from typing import NamedTuple

from interp.studies.evidence import whole_percent

NEAR_TEN = (8, 9, 10, 11)
"""The column sums at which a carry is a close call."""

# One thing has one name, by which `results/figures/looks.py` gives it one colour.
PROBE, ON_DIGITS = "probe accuracy", "control: a probe on the input digits"
RANDOM_CHANGE = "control: a random change as large"
SWAPS = {
    "mean-diff": "swap along the mean difference",
    "das": "swap along a trained direction",
    "pattern": "swap along the probe's pattern",
    "matched": RANDOM_CHANGE,
}


class Operation(NamedTuple):
    name: str
    verb: str
    plural: str


OPERATIONS = {"+": Operation("addition", "add", "sums"), "-": Operation("subtraction", "subtract", "subtractions")}
OPERATIONS |= dict.fromkeys(["x", "*"], Operation("multiplication", "multiply", "products"))


def span(numbers: Iterable[int]) -> str:
    """One number, or the range of several."""
    values = list(numbers)
    return f"{values[0]}" if len(set(values)) == 1 else f"{min(values)}\N{EN DASH}{max(values)}"


def percent(shares: float | Iterable[float]) -> str:
    """One share, or the range of several."""
    if not isinstance(shares, Iterable):
        return f"{whole_percent(shares)}%"
    return span(int(whole_percent(share)) for share in shares) + "%"


def with_interval(rate: float, low: float, high: float) -> str:
    return f"{percent(rate)} [{whole_percent(low)}, {whole_percent(high)}]"


def layer_span(layers: Iterable[int]) -> str:
    text = span(map(int, layers))
    return f"layer {text}" if text.isdigit() else f"layers {text}"


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def in_words(position: str, one_token: bool = False) -> str:
    """`the tens digit's position` for `answer.tens`, unless `one_token` holds the whole answer."""
    if position.startswith("answer."):
        return "the answer position" if one_token else f"the {position.removeprefix('answer.')} digit's position"
    if one_token and position.startswith("a.") and " + b." in position:
        return "the operands' tokens"
    return "the last prompt token" if position == "last" else position.replace(" + ", " and ")
