"""Does the model use digits? Swap an operand's digit at its token, and each digit of the result at its slot."""

import interp
from interp.studies.common.addition import middle_place, places
from interp.studies.common.causal import split_sums, unless_too_few
from interp.studies.common.claims import CAUSAL, Verdict, claim
from interp.studies.common.swap_protocol import swap_each
from interp.studies.common.swap_summary import COLUMNS, USED_RULE, each_is_used, swap_result


@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Put a digit of `b`, and every digit of the result, through the swap protocol."""
    sums = split_sums(model, settings)
    place = middle_place(sums.pool)
    digits = {f"b.{place}": interp.Feature.operand_digit("b", place)}
    other_column = {f"b.{place}": interp.Feature.operand_digit("b", neighbour(place))}
    for place in reversed(places(sums.pool)):
        digits[f"answer.{place}"] = interp.Feature.answer_digit(place)
        other_column[f"answer.{place}"] = interp.Feature.answer_digit(neighbour(place))
    n_pairs = settings.pairs or settings.by_preset(40, 200)
    swaps, gaps = swap_each(sums, digits, other_column, n_pairs=n_pairs, n_das_layers=settings.by_preset(1, 3))
    return swap_result(sums, swaps, gaps)


def neighbour(place: str) -> str:
    """The column on which a digit's subspace is also tried."""
    return "ones" if place == "tens" else "tens"


@claim(CAUSAL, "It uses a subspace for each digit.", rule=USED_RULE)
def digits_are_used(result: interp.Result) -> Verdict:
    return each_is_used(result.table)
