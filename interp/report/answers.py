"""The report's opening: four questions, answered in plain sentences from the results.

A yes or a no is always a claim's verdict. The sentence beside it gives the measurement and its control, in words that
are true whatever the verdict is.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from interp.results.result import Result
from interp.studies import carry, carry_swap, errors, geometry_swap, heads, mechanism, orderliness
from interp.studies.common import mistakes
from interp.studies.common.causal import FEWEST
from interp.studies.common.claims import FAILS, HOLDS, NOT_RUN, UNSURE, Claim
from interp.studies.common.number_lists import to_judge, token_bar

WORDS = {HOLDS: "Yes", FAILS: "No", UNSURE: "Can't tell"}


class Answer(NamedTuple):
    question: str
    claim: Claim
    outcome: str
    sentence: str


@dataclass(frozen=True)
class Question:
    text: str
    claim: Claim
    sentence: Callable[[Result], str]

    def answer(self, results: Mapping[str, Result]) -> Answer | None:
        """None if its study was not run."""
        outcome = self.claim.verdict(results).outcome
        if outcome == NOT_RUN:
            return None
        result = results[self.claim.study]
        if obstacle := self.claim.obstacle(result):
            return Answer(self.text, self.claim, outcome, f"{obstacle[0].upper()}{obstacle[1:].rstrip('.')}.")
        some_layers = " Only some layers were run." if self.claim.lacks_layers(result) else ""
        return Answer(self.text, self.claim, outcome, self.sentence(result) + some_layers)


def ability(results: Mapping[str, Result]) -> str:
    """How well the model adds, from whichever study has counted."""
    studies = [result for result in results.values() if "settings" in result.meta]
    for result in studies:
        if "caveat" in result.meta:
            return str(result.meta["caveat"])
    for result in studies:
        counts = result.meta.get("counts", {})
        if result.name in ("patching", "carry-swap", "mechanism", "errors") and "test_solved" in counts:
            return f"It gets {counts['test_solved'] / counts['test']:.0%} of {counts['test']} test sums right."
    return ""


def _percent(rates: Iterable[float]) -> str:
    """One percentage, or the range of several carries'."""
    return _span(round(100 * rate) for rate in rates) + "%"


def _span(numbers: Iterable[int]) -> str:
    least, *_, most = sorted([*numbers] * 2)
    return f"{least}" if least == most else f"{least}\N{EN DASH}{most}"


def _layers(layers: Iterable[int]) -> str:
    text = _span(map(int, layers))
    return f"layer {text}" if text.isdigit() else f"layers {text}"


def _by_place(rows: pd.DataFrame, column: str) -> str:
    return " and ".join(f"{rate:.0%} ({place})" for rate, place in zip(rows[column], rows.place, strict=True))


def _order(result: Result) -> str:
    shapes, null = result.tables["shapes"].query("metric == 'euclidean'"), result.tables["null"]
    last = to_judge(shapes).query("pooling == 'last'").iloc[0].orderliness
    mean = shapes.query("pooling == 'mean'").orderliness.max()
    sentence = (
        f"Their states' order peaks at {last:.2f}, where 1 is a perfect line and shared tokens alone give up to "
        f"{min(1, token_bar(null, 2)):.2f}."
    )
    if orderliness.beyond_tokens(mean, null) == HOLDS != orderliness.beyond_tokens(last, null):
        sentence += f" The average of a number's tokens does show an order, of up to {mean:.2f}."
    return sentence


def _reading(result: Result) -> str:
    best = result.tables["best"]
    return (
        f"Before the answer starts, a probe reads the carries in {_percent(best.accuracy)} of sums. Given only the "
        f"input digits, it gets {_percent(best.operands)}."
    )


def _use(result: Result) -> str:
    best = result.table[result.table.best]
    rows = best[["place", "direction"]].merge(result.tables["sources"].query("sources == 'solved'"))
    return (
        f"At the token that predicts the next digit up, a swap at {_layers(rows.layer)} gives that digit the other "
        f"sum's carry in {_by_place(rows, 'counterfactual')} of {_span(rows.n)} pairs; a random change as large, "
        f"in {_percent(rows.matched)}."
    )


def _timing(result: Result) -> str:
    found = [carry_swap.swaps_when_first_readable(result, place) for place in result.table.place.unique()]
    there = pd.concat(found).query("direction == 'mean-diff'")
    if there.empty:
        return "No probe reads it well there."
    sentence = (
        f"A probe first reads it there at {_layers(there.layer)}, where a swap moves "
        f"{_percent(there.counterfactual)} of answers."
    )
    elsewhere = result.tables["positions"]
    at_operands = elsewhere[elsewhere.position.str.contains(" + ", regex=False) & (elsewhere.low > 0.5)]
    if at_operands.layer.min() < result.table.layer[result.table.best].min():
        sentence += " An early swap does work at the input digits, but may just rewrite them."
    return sentence


def _line(result: Result) -> str:
    lines, where = result.table.query("basis == 'line'"), f"On {result.meta['task']}"
    best = lines.iloc[lines.recovered.argmax()]
    return (
        f"{where}, a straight line written in place of a number's last token restores at most "
        f"{max(0, best.recovered):.0%} of what that token adds, at the {len(lines)} layers tried."
    )


def _graded(result: Result) -> str:
    accounts = result.tables["accounts"]
    explained = accounts.r2.clip(lower=0)
    graded, bit = explained[accounts.graded].groupby(accounts.place).max(), explained[accounts.hypothesis == "carry"]
    return (
        f"An amount such as the column's sum explains {_percent(graded)} of the variance along the swapped direction, "
        f"and the schoolbook 0-or-1 carry {_percent(bit)}."
    )


def _head(result: Result) -> str:
    top = result.tables["confirmed"]
    which = " and ".join(dict.fromkeys(f"head {row.head} of layer {row.layer}" for row in top.itertuples()))
    return (
        f"Swapping the output of {which} moves {_percent(top.moved)} of {_span(top.n)} answers; a random change as "
        f"large, {_percent(top.matched)}."
    )


def _kinds_of_error(result: Result) -> str:
    wrong = result.tables["mistakes"]
    if len(wrong) < FEWEST:
        return f"There are only {len(wrong)} wrong answers to study."
    share = wrong.kind.isin([mistakes.MISSED, mistakes.SPURIOUS]).mean()
    return (
        f"In {share:.0%} of {len(wrong)} wrong answers, the first wrong digit is what a missed or an extra "
        "carry would give."
    )


def _mending(result: Result) -> str:
    rows = result.table.set_index("condition")
    if (n := int(rows.n_wrong["true-carry"])) < FEWEST:
        return f"There are only {n} wrong answers to try it on."
    return (
        f"It mends {rows.mended['true-carry']:.0%} of {n} wrong answers; a random change as large, "
        f"{rows.mended['random']:.0%}."
    )


QUESTIONS = {
    "What does it know about numbers?": [
        Question(
            "At their last token, are numbers in order beyond their spelling?", orderliness.numbers_are_ordered, _order
        ),
        Question(
            "Do its states give the carry away better than the input does?", carry.carry_beats_the_operands, _reading
        ),
    ],
    "What does it use?": [
        Question("Does it use the carry, or the column's sum behind it?", carry_swap.carry_is_used, _use),
        Question(
            "At that token, is it used as soon as it can be read?", carry_swap.carry_is_used_once_readable, _timing
        ),
        Question("Does it use a number line?", geometry_swap.number_line_is_used, _line),
    ],
    "By which algorithm?": [
        Question("Does it pass on an amount, rather than a bit?", mechanism.direction_holds_a_graded_amount, _graded),
        Question("Does one attention head bring it?", heads.one_head_brings_the_carry, _head),
    ],
    "Why does it err?": [
        Question("Are most errors one carry off?", errors.errors_are_one_carry_off, _kinds_of_error),
        Question("Does writing in the true carry mend them?", errors.true_carry_mends_errors, _mending),
    ],
}


def answers(results: Mapping[str, Result]) -> dict[str, list[Answer]]:
    """Under each of the four headings, the questions whose studies were run."""
    return {
        heading: [answer for question in questions if (answer := question.answer(results))]
        for heading, questions in QUESTIONS.items()
    }
