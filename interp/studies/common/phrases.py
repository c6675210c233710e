"""Numbers and positions, as the studies' sentences write them."""

from collections.abc import Iterable


def span(numbers: Iterable[int]) -> str:
    """One number, or the range of several."""
    listed = list(numbers)
    return f"{listed[0]}" if len(set(listed)) == 1 else f"{min(listed)}\N{EN DASH}{max(listed)}"


def percent(rates: Iterable[float]) -> str:
    return span(round(100 * rate) for rate in rates) + "%"


def with_interval(rate: float, low: float, high: float) -> str:
    return f"{rate:z.0%} [{100 * low:z.0f}, {100 * high:z.0f}]"


def layer_span(layers: Iterable[int]) -> str:
    text = span(map(int, layers))
    return f"layer {text}" if text.isdigit() else f"layers {text}"


def in_words(position: str) -> str:
    """`the tens digit's slot` for `answer.tens`."""
    if position.startswith("answer."):
        return f"the {position.removeprefix('answer.')} digit's slot"
    return "the last prompt token" if position == "last" else position.replace(" + ", " and ")
