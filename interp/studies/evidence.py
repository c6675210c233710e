"""An answer in the report's opening, with the table of exactly the numbers that it quotes."""

import math
from typing import Any, NamedTuple

COLUMNS = ("measure", "quoted", "n", "value", "low", "high")
"""`quoted` is the text in the sentence. A row that has no `value`, such as a layer, is not drawn."""


class Answer(NamedTuple):
    """What `Evidence.answer` returns.

    Args:
        sentence: The measurement and its control, in words.
        rows: A dict for each number that the sentence quotes.
    """

    sentence: str
    rows: tuple[dict[str, Any], ...] = ()


def whole_percent(share: float) -> str:
    """A share's digits as a percentage, rounded as its two decimals are: 0.025 is both 0.03 and 3%."""
    return f"{100 * round(float(share), 2):z.0f}"


class Evidence:
    """Writes the numbers of a sentence, and keeps each one for the table and the figure behind that sentence.

        quote = claims.Evidence()
        moved = quote.share("the swap", row.rate, row.low, row.high, n=row.n)
        return quote.answer(f"The swap moves {moved}, and noise {quote.share('control: noise', row.matched)}.")

    A measure whose name starts with `control` is drawn in grey.
    """

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []

    def share(
        self, measure: str, value: float, low: float = math.nan, high: float = math.nan, *, n: int | None = None
    ) -> str:
        """A share as a percentage, such as `90% [79, 96]`.

        Args:
            measure: What the number is, as the table should name it.
            value: The share.
            low: The lower end of its 95% interval, if that is to be quoted too.
            high: The upper end.
            n: The number of examples.
        """
        interval = "" if math.isnan(low) else f" [{whole_percent(low)}, {whole_percent(high)}]"
        return self._keep(measure, f"{whole_percent(value)}%{interval}", n, value, low, high)

    def score(
        self, measure: str, value: float, low: float = math.nan, high: float = math.nan, *, n: int | None = None
    ) -> str:
        """A number with two decimals, such as `0.85 [0.81, 0.88]`.

        Args:
            measure: What the number is, as the table should name it.
            value: The number.
            low: The lower end of its 95% interval, if that is to be quoted too.
            high: The upper end.
            n: The number of examples.
        """
        interval = "" if math.isnan(low) else f" [{low:z.2f}, {high:z.2f}]"
        return self._keep(measure, f"{value:z.2f}{interval}", n, value, low, high)

    def fact(self, measure: str, value: object) -> str:
        """A layer, a count or the like, which goes in the table and not in the figure.

        Args:
            measure: What it is, as the table should name it.
            value: A whole number, or text such as a range.
        """
        return self._keep(measure, str(value), None, math.nan, math.nan, math.nan)

    def answer(self, sentence: str) -> Answer:
        """The sentence with its numbers, for the function that `Claim.answers` decorates to return.

        Args:
            sentence: Text in which the numbers were written by this object's other methods.
        """
        return Answer(sentence, tuple(self._rows))

    def _keep(self, measure: str, quoted: str, n: int | None, *numbers: float) -> str:
        known = [None if math.isnan(number) else float(number) for number in numbers]
        self._rows.append(dict(zip(COLUMNS, (measure, quoted, None if n is None else int(n), *known), strict=True)))
        return quoted
