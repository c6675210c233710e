"""Does the model use the carry? Swap it between problems, where the digit that receives it is predicted and before."""

from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import CAUSAL, HOLDS, UNSURE, USES, Verdict, above, clears, weakest
from interp.studies.common.addition import carry_in
from interp.studies.common.causal import split_sums, unless_too_few
from interp.studies.common.phrases import layer_span, percent, span, with_interval
from interp.studies.swaps.protocol import column_hypotheses, swap_each
from interp.studies.swaps.sizes import sizes_for
from interp.studies.swaps.summary import CAPTIONS, COLUMNS, TERMS, best_swap, swap_result
from interp.studies.swaps.verdicts import (
    MOVES_RULE,
    USED_RULE,
    each_is_used,
    for_every_place,
    is_used,
    moves_the_answer,
    rows_of,
)

LEAD_CAPTION = (
    "Look for where orange is high: there the model uses this direction. Blue shows a carry of the model's own only "
    "above the probe on raw digits. All is measured just before the digit that takes the carry. Orange can be low "
    "because the signal is still at other tokens, or because the digit is already decided. Intervals are 95%."
)
LEAD_LINES = {
    "readable: probe accuracy": "a probe predicts the carry",
    "used: swap along the mean difference": "a swap of the mean carry direction works",
    "random swap of the same size": "control: a random change as large",
}


@interp.study(topic=CAUSAL, captions=CAPTIONS | {"lead": LEAD_CAPTION}, terms=TERMS)
@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Put the ones and the tens carry through the swap protocol, and try each one's direction on the other."""
    sums = split_sums(model, settings)
    hypotheses = column_hypotheses(sums)
    swaps, gaps = swap_each(sums, hypotheses, sizes_for(settings))
    result = swap_result(sums, hypotheses, swaps, gaps)
    return replace(result, meta={**result.meta, "worked_example": worked_example(result)})


def worked_example(result: interp.Result) -> dict[str, Any]:
    """One swap, step by step. It is the first pair with the commoner outcome, so it is typical and not picked."""
    best = result.table[result.table.best].iloc[0]
    pairs = rows_of(result.tables["whole-answer-pairs"], best).query("differs")
    works = bool(pairs.counterfactual.mean() > 0.5)
    alike = pairs[pairs.counterfactual == works]
    pair, carry = alike.iloc[0], interp.Feature.carry(best.place)
    base, source = (
        interp.Problem(int(a), int(b)) for a, b in (pair.base_problem.split("+"), pair.source_problem.split("+"))
    )
    expected = carry.counterfactual(base, source)
    steps = [
        ["The base is the sum being worked on", *worked_column(base, best.place)],
        ["The source is another sum", *worked_column(source, best.place)],
        [
            "After the swap, the model wrote",
            f"{base.a} + {base.b} = {pair.written or '(no number)'}",
            f"The base's digits with the source's carry make {expected}.",
        ],
    ]
    predicted = "whole answer" if result.meta["one_token"] else f"{carry.place} digit"
    text = (
        f"The model reads the base. At layer {best.layer}, at the token that predicts the {predicted}, one "
        "direction of its state is overwritten with the value that it has in the source. Nothing else is touched. If "
        f"that direction holds the carry and the model uses it, the answer becomes {expected}, the counterfactual. "
        f"That is neither sum's own answer, so copying cannot give it. The answer "
        f"{'became' if works else 'did not become'} the counterfactual in {len(alike)} of the {len(pairs)} pairs that "
        "were written out, and this is the first of them."
    )
    return {"title": "What a swap is", "steps": steps, "text": text, "works": works}


def worked_column(problem: interp.Problem, place: str) -> tuple[str, str]:
    """The sum, and a sentence on whether its column at this place carries."""
    terms = [problem.digit(place, "a"), problem.digit(place, "b")] + [1] * carry_in(problem, place)
    outcome = "1 is carried" if problem.carry(place) else "nothing is carried"
    column = f"The {place} make {' + '.join(map(str, terms))} = {sum(terms)}, so {outcome}."
    return f"{problem.a} + {problem.b} = {problem.answer}", column


@run.lead
def readable_versus_used(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves] | None:
    """The study's first chart, cut down to the probe, the swap and their controls. A one-token answer gets none."""
    if result.meta.get("one_token"):
        return None
    curves = result.tables["readable-versus-used"]
    lines = [curves[curves.signal == signal].assign(signal=name) for signal, name in LEAD_LINES.items()]
    learned = result.table[result.table.best & (result.table.direction == "das")]  # the opening quotes these points
    lines.append(learned.assign(signal="a swap of a direction trained for it", rate=learned.counterfactual))
    chart = interp.charts.Curves(
        y="rate",
        hue=["signal"],
        panels=["feature"],
        references=["operands"],
        title="Where a probe predicts the carry, and where a swap moves it",
        labels={"rate": "share of problems", "operands": "control: a probe on the raw digits"},
    )
    return pd.concat(lines)[["model", "feature", "signal", "layer", "rate", "low", "high", "operands"]], chart


@run.claim(
    "Swapping one direction, where the receiving digit is predicted, gives most answers the source's carry. The "
    "direction may hold the column's sum, and not a carry.",
    rule=USED_RULE,
)
def carry_is_used(result: interp.Result) -> Verdict:
    return each_is_used(result)


@run.claim(
    "What the carry's probe reads moves the answer, written along the probe's pattern.",
    rule=f"At the layer chosen on other pairs, {MOVES_RULE}.",
)
def probe_pattern_is_used(result: interp.Result) -> Verdict:
    patterns = result.table[result.table.chosen & (result.table.direction == "pattern")]
    return for_every_place(result, [moves_the_answer(result, row) for row in patterns.itertuples()])


def swaps_when_first_readable(result: interp.Result, place: str) -> pd.DataFrame:
    """The rows of the first layer at which the probe is halfway from the majority rate to 1."""
    table, curves = result.table, result.tables["readable-versus-used"].query("place == @place")
    first = curves.layer[curves.rate >= (1 + curves.majority) / 2].min()  # only the probe's rows have a majority
    return table[(table.place == place) & (table.layer == first)]


@run.claim(
    "At that position, a swap already works at the first layer where a probe predicts the carry.",
    rule="The claim of use holds. At the first layer where the probe is halfway from the majority rate to 1, a swap "
    "along the mean difference moves most answers, and more than a random one of the same size. A probe can predict "
    "the carry from the operands' digits alone, so a failure does not show that the model holds a carry which it "
    "does not yet use.",
    whole_curve=True,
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


@carry_is_used.answers(USES, "Does a carry signal decide most answers?")
def about_the_swap(result: interp.Result) -> str:
    best = result.table[result.table.best]
    rows = best[["place", "direction"]].merge(result.tables["sources"].query("sources == 'solved'"))
    is_tuned = rows.direction == "das"
    tuned = " along a direction trained on other problems" if is_tuned.all() else ""
    each = [
        f"{with_interval(one.counterfactual, one.low, one.high)} for the {one.place}"
        + (" (along a trained direction)" if one.direction == "das" and not tuned else "")
        for one in rows.itertuples()
    ]
    where, what = (
        ("the answer", "it") if result.meta.get("one_token") else ("the digit that takes the carry", "that digit")
    )
    return (
        f"Just before {where}, a swap at {layer_span(rows.layer)}{tuned} gives {what} the "
        f"other problem's carry: {' and '.join(each)}, of {span(rows.n)} swaps each. A random change as large does "
        f"so in {percent(rows.matched)}."
        + " This averages over column sums, and ones near 10 may be harder."
        * bool((rows.low > rows.matched_high).any())
    )


@carry_is_used_once_readable.answers(USES, "Does that swap work as early as a probe does?")
def about_the_timing(result: interp.Result) -> str:
    found = [swaps_when_first_readable(result, place) for place in result.table.place.unique()]
    there = pd.concat(found).query("direction == 'mean-diff'")
    if there.empty:
        return "No probe reads it well there."
    from_digits = result.tables["readable-versus-used"].operands.dropna()
    sentence = (
        f"A probe first predicts it there at {layer_span(there.layer)}, where a swap moves "
        f"{percent(there.counterfactual)} of answers. It may be reading only the digits, which alone give "
        f"{percent(from_digits)}."
    )
    elsewhere = result.tables["best-positions"]
    at_operands = elsewhere[elsewhere.position.str.contains(" + ", regex=False) & (elsewhere.low > 0.5)]
    if at_operands.layer.min() < result.table.layer[result.table.best].min():
        sentence += " At the input numbers' tokens early swaps do work, perhaps by changing their digits."
    return sentence


run.headline(best_swap)
