"""Does the model use the carry? Swap it between problems, at the slot of the digit that receives it and before."""

import pandas as pd

import interp
from interp.studies.claims import CAUSAL, HOLDS, UNSURE, Verdict, above, claim, clears, weakest
from interp.studies.common.causal import split_sums, unless_too_few
from interp.studies.swaps.protocol import column_hypotheses, swap_each
from interp.studies.swaps.sizes import sizes_for
from interp.studies.swaps.summary import COLUMNS, swap_result
from interp.studies.swaps.verdicts import (
    MOVES_RULE,
    NEEDS,
    USED_RULE,
    each_is_used,
    for_every_place,
    is_used,
    moves_the_answer,
)


@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Put the ones and the tens carry through the swap protocol, and try each one's direction on the other."""
    sums = split_sums(model, settings)
    hypotheses = column_hypotheses(sums)
    swaps, gaps = swap_each(sums, hypotheses, sizes_for(settings))
    return swap_result(sums, hypotheses, swaps, gaps)


@claim(
    CAUSAL,
    "Swapping one direction at the receiving digit's slot gives most answers the source's carry. The direction may "
    "hold the column's sum, and not a carry.",
    rule=USED_RULE,
    needs=NEEDS,
)
def carry_is_used(result: interp.Result) -> Verdict:
    return each_is_used(result)


@claim(
    CAUSAL,
    "What the carry's probe reads moves the answer, written along the probe's pattern.",
    rule=f"At the layer chosen on other pairs, {MOVES_RULE}.",
    needs=NEEDS,
)
def probe_pattern_is_used(result: interp.Result) -> Verdict:
    patterns = result.table[result.table.chosen & (result.table.direction == "pattern")]
    return for_every_place(result, [moves_the_answer(result, row) for row in patterns.itertuples()])


def swaps_when_first_readable(result: interp.Result, place: str) -> pd.DataFrame:
    """The rows of the first layer at which the probe is halfway from the majority rate to 1."""
    table, curves = result.table, result.tables["readable-versus-used"].query("place == @place")
    first = curves.layer[curves.rate >= (1 + curves.majority) / 2].min()  # only the probe's rows have a majority
    return table[(table.place == place) & (table.layer == first)]


@claim(
    CAUSAL,
    "At that slot, a swap already works at the first layer where a probe predicts the carry.",
    rule="The claim of use holds. At the first layer where the probe is halfway from the majority rate to 1, a swap "
    "along the mean difference moves most answers, and more than a random one of the same size. A probe can predict "
    "the carry from the operands' digits alone, so a failure does not show that the model holds a carry which it "
    "does not yet use.",
    needs=NEEDS,
    of_shape=True,
)
def carry_is_used_once_readable(result: interp.Result) -> Verdict:
    verdicts = []
    for best in result.table[result.table.best].itertuples():
        there = swaps_when_first_readable(result, best.place).set_index("direction")
        if there.empty:
            verdicts.append(Verdict(UNSURE, f"{best.place}: never readable"))
            continue
        real, matched = there.loc["mean-diff"], there.loc["matched"]
        outcomes = [above(real.low, real.high, 0.5), clears(real.low, matched.high)]
        numbers = (
            f"{best.place}: {real.counterfactual:.2f} at layer {real.layer} (matched {matched.counterfactual:.2f})"
        )
        if (used := is_used(result, best).outcome) != HOLDS:
            numbers += f", and use at the best layer: {used}"
        verdicts.append(Verdict(weakest([*outcomes, used]), numbers))
    return for_every_place(result, verdicts)
