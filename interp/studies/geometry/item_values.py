"""The number that each item of a list stands for, and vectors that know only how it is spelt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import torch

import interp

PERIODS = (2, 5, 10, 100)
_SHORT_LIST, _NULL_WIDTH = 30, 512


@dataclass(frozen=True)
class ItemValues:
    texts: Sequence[str]
    values: list[int]
    periods: tuple[int, ...]
    are_numbers: bool
    described: str
    """A sentence on what the values and periods count, unless that is plain."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "ItemValues":
        """Numbers count in their last decimal place. Other items count by their place, and may close a circle."""
        numerals = dict(zip(interp.sequence("words:-999..999"), interp.sequence("-999..999"), strict=True))
        plain = [numerals.get(text.strip().lower(), text.strip().replace("\N{MINUS SIGN}", "-")) for text in texts]
        if odd := [text for text in plain if not re.fullmatch(r"[-+]?(?=\.?[0-9])[0-9]{0,11}(\.[0-9]{1,4})?", text)]:
            periods = (len(texts),) if len(texts) < _SHORT_LIST else tuple(dict.fromkeys((*PERIODS, len(texts))))
            described = (
                f"Not every item is a plain number ({odd[0]!r}), so each stands for its place in the list, from 0."
            )
            return cls(texts, list(range(len(texts))), periods, False, described)
        decimals = max(len(text.partition(".")[2]) for text in plain)
        described = f"Values and periods count in units of {10**-decimals:.{decimals}f}." if decimals else ""
        return cls(texts, [int(Decimal(text).scaleb(decimals)) for text in plain], PERIODS, True, described)

    @property
    def step(self) -> int | None:
        """From each value to the next, if they are evenly spaced."""
        steps = np.unique(np.diff(np.unique(self.values)))
        return int(steps[0]) if len(steps) == 1 else None


def token_vectors(spellings: Sequence[Sequence[int]], seed: int) -> torch.Tensor:
    """Shaped (place, item, d): for each place in an item, a random vector for each token that stands there.

    Places are counted from the start and from the end. In a mix of them, a basis explains about a weighted mean of
    what it explains at each, so the highest is what tokens alone can give.
    """
    longest, rng = max(map(len, spellings)), np.random.default_rng(seed)
    by_place = dict.fromkeys(
        tuple(item[place] if -len(item) <= place < len(item) else -1 for item in spellings)
        for place in range(-longest, longest)
    )
    vectors = []
    for tokens in by_place:
        distinct, index = np.unique(tokens, return_inverse=True)
        vectors.append(rng.standard_normal((len(distinct), _NULL_WIDTH))[index])
    return torch.tensor(np.stack(vectors), dtype=torch.float32)
