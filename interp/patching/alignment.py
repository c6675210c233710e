"""Which pairs a causal test can use: those that align token for token, and that the model solves."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack

from interp.core.arguments import checked
from interp.engine.recording import CacheLike
from interp.engine.scoring import solves
from interp.models.model import Model
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.pairs import Pair, as_pairs
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded, Format, is_in_answer


@dataclass(frozen=True)
class Usable:
    """What `usable_pairs` returns.

    Args:
        pairs: Those that can be used, in the order given.
        misaligned: How many were left out because their prompts do not align, or because the model writes a right
            answer in other tokens or at other positions than those that a causal test reads.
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
    as_fed = solves(model, prompts, exact_tokens=True, cache=cache, **format)
    others = [prompt for prompt, is_right in zip(prompts, as_fed, strict=True) if not is_right]
    solved = dict(zip(others, solves(model, others, cache=cache, **format), strict=True)) if others else {}
    lined_up = [pair for pair in listed if aligned(*map(encoded.__getitem__, pair))]
    unsolved = [pair for pair in lined_up if not all(solved.get(prompt, True) for prompt in pair)]
    kept = [pair for pair in lined_up if not any(prompt in solved for prompt in pair)]
    return Usable(kept, len(listed) - len(kept) - len(unsolved), len(unsolved))


def aligned(base: Encoded, source: Encoded) -> bool:
    ours, theirs = whole_parts(base), whole_parts(source)
    return base.n_prompt == source.n_prompt and all(len(ours[n]) == len(theirs[n]) for n in ours.keys() & theirs.keys())


def whole_parts(prompt: Encoded) -> dict[str, tuple[int, ...]]:
    """The named parts of a prompt, less its answer. In a problem they are the operands, and not their digits."""
    is_problem = isinstance(prompt.source, Problem)
    return {
        name: where for name, where in prompt.names.items() if not (is_in_answer(name) or (is_problem and "." in name))
    }
