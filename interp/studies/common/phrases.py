"""Numbers and positions, as the studies' sentences write them."""

from collections.abc import Iterable
from typing import NamedTuple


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


def percent(rates: Iterable[float]) -> str:
    return span(round(100 * rate) for rate in rates) + "%"


def with_interval(rate: float, low: float, high: float) -> str:
    return f"{rate:z.0%} [{100 * low:z.0f}, {100 * high:z.0f}]"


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
