"""Which pairs a causal test can use: those that align token for token, and that the model solves."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack

from interp.arguments import checked
from interp.engine.decoding import solves
from interp.engine.model import Model
from interp.engine.positions import Encoded, Format, is_in_answer
from interp.engine.recording import CacheLike
from interp.engine.tokens import encode
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.pairs import Pair, as_pairs


@dataclass(frozen=True)
class Usable:
    """What `usable_pairs` returns.

    Args:
        pairs: Those that can be used, in the order given.
        misaligned: How many were left out because their prompts do not align.
        unsolved: How many of the rest were left out because the model gets one of the two wrong.
    """

    pairs: list[Pair]
    misaligned: int
    unsolved: int


@checked
def usable_pairs(model: Model, pairs: Iterable[Pair], *, cache: CacheLike = None, **format: Unpack[Format]) -> Usable:
    """The pairs that align and that the model solves on both sides, with a count of those left out.

    Two prompts align if they have as many tokens, and so has each part that both name.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems, or of prompts that have answers.
        cache: A `Cache` or a folder to keep what is solved in.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    prompts = sorted({prompt for pair in listed for prompt in pair}, key=repr)
    encoded = dict(zip(prompts, encode(model, prompts, **format), strict=True))
    solved = dict(zip(prompts, solves(model, prompts, cache=cache, **format), strict=True))
    lined_up = [(base, source) for base, source in listed if aligned(encoded[base], encoded[source])]
    kept = [(base, source) for base, source in lined_up if solved[base] and solved[source]]
    return Usable(kept, len(listed) - len(lined_up), len(lined_up) - len(kept))


def aligned(base: Encoded, source: Encoded) -> bool:
    ours, theirs = whole_parts(base), whole_parts(source)
    return base.n_prompt == source.n_prompt and all(len(ours[n]) == len(theirs[n]) for n in ours.keys() & theirs.keys())


def whole_parts(prompt: Encoded) -> dict[str, tuple[int, ...]]:
    """The named parts of a prompt, less its answer. In a problem they are the operands, and not their digits."""
    is_problem = isinstance(prompt.source, Problem)
    return {
        name: where for name, where in prompt.names.items() if not (is_in_answer(name) or (is_problem and "." in name))
    }
