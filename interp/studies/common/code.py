"""The answer's code at a position, and the control for whatever is read from it: the tokens' embeddings."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray

import interp
from interp.studies.common.causal import SplitSums

CODE_TERM = {
    "Code": "a linear fit between the states and the answer's size and residues. A residue, such as the answer modulo "
    "100, is fitted as a point on a circle."
}


def answer(problem: interp.Problem) -> int:
    return problem.answer


def last_digits(problems: Sequence[interp.Problem]) -> Float[ndarray, "problem 20"]:
    """Each operand's last digit, one-hot."""
    return np.eye(10)[[[problem.a % 10, problem.b % 10] for problem in problems]].reshape(-1, 20)


def fit_answer_code(acts: interp.Activations, problems: Sequence[interp.Problem]) -> interp.NumberCode:
    """The operands' last digits go with the answer's, so they are regressed out of what the code writes."""
    return interp.fit_code(acts.select(problems), answer, covariates=last_digits(problems))


def embeddings(sums: SplitSums, at: str) -> interp.Activations:
    """Side by side, the embeddings of the operands' tokens and of any answer tokens that are fed up to a position.

    A digit that an operand lacks gets zeros. Digits that share a token in every problem count once.
    """
    if ("embeddings", at) not in sums.work.found:
        sums.work.found["embeddings", at] = _embeddings(sums, at)
    return sums.work.found["embeddings", at]


def _embeddings(sums: SplitSums, at: str) -> interp.Activations:
    settings, in_answer = sums.settings, list(dict.fromkeys(sums.answer_positions.values()))
    spans = [problem.prompt(settings.template).spans for problem in sums.pool]
    digits = sorted({name for own in spans for name in own if name.startswith(("a.", "b."))})
    parts: list[torch.Tensor] = []
    for name in (*digits, *in_answer[: in_answer.index(at) + 1]):
        rows = [i for i, own in enumerate(spans) if name in own or name in in_answer]
        found = interp.capture(sums.model, [sums.pool[i] for i in rows], at=name, layers=0, **settings.format).layer(0)
        part = found.new_zeros(len(spans), found.shape[1]).index_copy(0, torch.tensor(rows), found)
        if not any(torch.equal(part, other) for other in parts):
            parts.append(part)
    return interp.Activations(torch.cat(parts, dim=1)[None], (0,), tuple(sums.pool), {})
