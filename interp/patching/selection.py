"""Which pairs a causal test can use: those that align token for token, and that the model solves."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack

from interp.engine.decoding import solves
from interp.engine.model import Model
from interp.engine.recording import CacheLike
from interp.engine.tokens import Encoded, Format, encode
from interp.tasks.arithmetic.pairs import Pair, as_pairs


@dataclass(frozen=True)
class Usable:
    pairs: list[Pair]
    misaligned: int
    unsolved: int


def usable_pairs(model: Model, pairs: Iterable[Pair], *, cache: CacheLike = None, **format: Unpack[Format]) -> Usable:
    """The pairs that align and whose problems the model both solves, with a count of those left out."""
    listed = as_pairs(pairs)
    problems = sorted({problem for pair in listed for problem in pair})
    encoded = dict(zip(problems, encode(model, problems, **format), strict=True))
    solved = dict(zip(problems, solves(model, problems, cache=cache, **format), strict=True))
    lined_up = [(base, source) for base, source in listed if aligned(encoded[base], encoded[source])]
    kept = [(base, source) for base, source in lined_up if solved[base] and solved[source]]
    return Usable(kept, len(listed) - len(lined_up), len(lined_up) - len(kept))


def aligned(base: Encoded, source: Encoded) -> bool:
    """Whether each token of one prompt plays the same part as that of the other."""
    return base.n_prompt == source.n_prompt and all(base.names[n] == source.names[n] for n in ("a", "b"))
