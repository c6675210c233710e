"""Does the model use digits? Swap an operand's digit at its token, and each result digit where it is predicted."""

import interp
from interp.studies.claims import CAUSAL, Verdict
from interp.studies.common.addition import middle_place, places
from interp.studies.common.causal import shared_sums, unless_too_few
from interp.studies.common.decoys import column_sum
from interp.studies.swaps.protocol import Hypothesis, swap_each
from interp.studies.swaps.sizes import sizes_for
from interp.studies.swaps.summary import CAPTIONS, COLUMNS, TERMS, best_swap, swap_result
from interp.studies.swaps.verdicts import USED_RULE, each_is_used

EXPECTED = (
    "Where each digit is a token, much of this is to be expected: an early swap of an operand's digit rewrites the "
    "prompt, and a late swap of the result's rewrites the output. What the curves add is where each starts and stops."
)
IN_ONE_TOKEN = (
    "One token holds the whole answer, so all its digits are swapped at one position, and a swap counts only if the "
    "whole token is right. The study `answer-code` tries the answer's residues in place of its digits."
)


@interp.study(topic=CAUSAL, captions=CAPTIONS, terms=TERMS)
@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Put a digit of `b`, and every digit of the result, through the swap protocol."""
    with shared_sums(model, settings) as sums:
        place = middle_place(sums.pool)
        hypotheses = {f"b.{place}": operand_digit(place)}
        hypotheses |= {f"answer.{place}": answer_digit(place) for place in reversed(places(sums.pool))}
        swaps, gaps = swap_each(sums, hypotheses, sizes_for(settings))
    return swap_result(sums, hypotheses, swaps, [IN_ONE_TOKEN if sums.one_token else EXPECTED, *gaps])


def operand_digit(place: str) -> Hypothesis:
    """A digit of `b`. The model has seen `a` by then, so the decoy is the sum of the column's two digits."""
    return Hypothesis(
        feature=interp.Feature.operand_digit("b", place),
        decoys=[column_sum(place)],
        positions=[(f"answer.{place}",)],
        other_column=interp.Feature.operand_digit("b", neighbour(place)),
    )


def answer_digit(place: str) -> Hypothesis:
    """A digit of the answer. The decoy is that digit before its carry comes in or, for the ones, the digit of `b`."""
    return Hypothesis(
        feature=interp.Feature.answer_digit(place),
        decoys=[interp.Feature.operand_digit("b", place) if place == "ones" else column_sum(place)],
        positions=[("last",)],
        other_column=interp.Feature.answer_digit(neighbour(place)),
    )


def neighbour(place: str) -> str:
    """The column on which a digit's subspace is also tried."""
    return "ones" if place == "tens" else "tens"


@run.claim(
    "Each digit can be swapped alone, along a subspace at the token that holds it or predicts it.",
    rule=f"{USED_RULE} A model that adds with a token for each digit is expected to pass.",
)
def digits_are_used(result: interp.Result) -> Verdict:
    return each_is_used(result, alone=True)


run.headline(best_swap)
