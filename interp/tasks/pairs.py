"""(base, source) pairs: the base prompt runs, and activations come from the source."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from interp.core import limits
from interp.core.errors import InputError, as_list, check_count
from interp.tasks.prompts import AnyPrompt

Pair = tuple[Any, Any]
"""A base and a source: each a `Prompt`, a `Problem` or text."""

Candidates = Callable[[Any, random.Random], Iterator[Any]]
"""Sources to try for a base, in order."""


def as_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    listed = as_list("pairs", pairs)
    for pair in listed:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(p, AnyPrompt) for p in pair)):
            raise InputError(f"a pair must be (base, source), two Problems or two Prompts, not {pair!r}.")
    return [(base, source) for base, source in listed]


def draw_pairs(
    bases: list[Any], n: int, seed: int, candidates: Candidates, fits: Callable[[Any, Any], bool]
) -> list[Pair]:
    """At most `n` distinct pairs that fit. Every base is used once before any is used twice."""
    check_count("n", n, limits.PROMPTS)
    rng = random.Random(seed)
    found: dict[Pair, None] = {}
    bases = rng.sample(bases, len(bases))
    while bases:
        fruitful = []
        for base in bases:
            for source in candidates(base, rng):
                if source != base and (base, source) not in found and fits(base, source):
                    found[base, source] = None
                    fruitful.append(base)
                    break
            if len(found) == n:
                return list(found)
        bases = fruitful
    return list(found)
