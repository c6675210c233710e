"""The report's opening: four questions, answered in plain sentences from the results.

A yes or a no is always a claim's verdict. The sentence beside it gives the measurement and its control, in words that
are true whatever the verdict is.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from interp.results.result import Result
from interp.studies.addition import carry
from interp.studies.claims import FAILS, HOLDS, NOT_RUN, UNSURE, Claim
from interp.studies.common.causal import FEWEST
from interp.studies.components import heads
from interp.studies.errors import mistakes, study as errors
from interp.studies.geometry import swap as geometry_swap
from interp.studies.geometry.recovery import REAL, Recovery, without
from interp.studies.mechanism import study as mechanism
from interp.studies.number_line import orderliness
from interp.studies.number_line.number_lists import to_judge, token_bar
from interp.studies.settings import recorded_settings
from interp.studies.swaps import carry as carry_swap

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
    """The task that most studies set, and how well the model does it. Studies that set another are named."""
    by_task: dict[str, list[Result]] = {}
    for result in results.values():
        if settings := recorded_settings(result.meta):
            task = [settings.get(name) for name in ("template", "chat", "bos", "problems")]
            by_task.setdefault(repr(task), []).append(result)
    sentences = []
    for i, studies in enumerate(sorted(by_task.values(), key=len, reverse=True)):
        if sentence := _ability_in(studies):
            names = ", ".join(result.name for result in studies)
            sentences.append(f"(With the other prompts of {names}: {sentence})" if i else sentence)
    return " ".join(sentences)


def _ability_in(studies: list[Result]) -> str:
    """From whichever of them has counted."""
    for result in studies:
        if "caveat" in result.meta:
            return str(result.meta["caveat"])
    for result in studies:
        counts = result.meta.get("counts", {})
        if result.name in ("patching", "carry-swap", "mechanism", "errors") and "test_solved" in counts:
            settings = result.meta["settings"]
            kind = "of your own sums" if settings["problems"] else "three-digit sums"
            prompt = settings["template"] if len(settings["template"]) < 60 else f"...{settings['template'][-40:]}"
            share = counts["test_solved"] / counts["test"]
            return f'Prompted with "{prompt}", the model gets {share:.0%} of {counts["test"]} {kind} right.'
    return ""


def _span(numbers: Iterable[int]) -> str:
    listed = list(numbers)
    return f"{listed[0]}" if len(set(listed)) == 1 else f"{min(listed)}\N{EN DASH}{max(listed)}"


def _percent(rates: Iterable[float]) -> str:
    """One percentage, or the range of several carries'."""
    return _span(round(100 * rate) for rate in rates) + "%"


def _with_interval(rate: float, low: float, high: float) -> str:
    return f"{rate:z.0%} [{100 * low:z.0f}, {100 * high:z.0f}]"


def _layers(layers: Iterable[int]) -> str:
    text = _span(map(int, layers))
    return f"layer {text}" if text.isdigit() else f"layers {text}"


def _order(result: Result) -> str:
    shapes, null = result.tables["shapes"].query("metric == 'euclidean'"), result.tables["null"]
    last = to_judge(shapes).query("pooling == 'last'").iloc[0].orderliness
    mean = shapes.query("pooling == 'mean'").orderliness.max()
    sentence = (
        f"The best order score there is {last:.2f} (a perfect line: 1; random states for the same tokens: up to "
        f"{min(1, token_bar(null, 2)):.2f})."
    )
    if orderliness.beyond_tokens(mean, null) == HOLDS != orderliness.beyond_tokens(last, null):
        sentence += f" Averaged over a number's tokens, the model's states do beat that: {mean:.2f}."
    return sentence


def _reading(result: Result) -> str:
    best = result.tables["best"]
    start = f"At the prompt's end a probe reads the carry in {_percent(best.accuracy)} of problems"
    if carry.carry_beats_the_operands.judge(result).outcome == HOLDS:
        return f"{start}, and from the raw digits in only {_percent(best.operands)}."
    return f"{start}, but gets {_percent(best.operands)} with no model. So it does not show that the model computes it."


def _use(result: Result) -> str:
    best = result.table[result.table.best]
    rows = best[["place", "direction"]].merge(result.tables["sources"].query("sources == 'solved'"))
    is_tuned = rows.direction == "das"
    tuned = " along a direction trained on other problems" if is_tuned.all() else ""
    each = [
        f"{_with_interval(one.counterfactual, one.low, one.high)} for the {one.place}"
        + (" (along a trained direction)" if one.direction == "das" and not tuned else "")
        for one in rows.itertuples()
    ]
    return (
        f"Just before the digit that takes the carry, a swap at {_layers(rows.layer)}{tuned} gives that digit the "
        f"other problem's carry: {' and '.join(each)}, of {_span(rows.n)} swaps each. A random change as large does "
        f"so in {_percent(rows.matched)}. This averages over column sums, and ones near 10 may be harder."
    )


def _timing(result: Result) -> str:
    found = [carry_swap.swaps_when_first_readable(result, place) for place in result.table.place.unique()]
    there = pd.concat(found).query("direction == 'mean-diff'")
    if there.empty:
        return "No probe reads it well there."
    from_digits = result.tables["readable-versus-used"].operands.dropna()
    sentence = (
        f"A probe first predicts it there at {_layers(there.layer)}, where a swap moves "
        f"{_percent(there.counterfactual)} of answers. It may be reading only the digits, which alone give "
        f"{_percent(from_digits)}."
    )
    elsewhere = result.tables["best-positions"]
    at_operands = elsewhere[elsewhere.position.str.contains(" + ", regex=False) & (elsewhere.low > 0.5)]
    if at_operands.layer.min() < result.table.layer[result.table.best].min():
        sentence += " At the input digits' tokens early swaps do work, perhaps by changing those digits."
    return sentence


def _line(result: Result) -> str:
    lines = result.table.query("basis == 'line'")
    by_layer = Recovery.by_layer(result.tables["prompts"], widened=True).values()
    worst = max((one.lead(REAL, without("line")) for one in by_layer), key=lambda lost: lost["high"])
    other_tokens = " Its other tokens were not tested." if result.meta["tokens_per_number"] > 1 else ""
    return (
        f"On {result.meta['task']}, the line alone restores at best {max(0, lines.recovered.max()):.0%} of what a "
        f"number's last token adds. Removing it costs up to {_with_interval(*worst.values())}."
        f"{other_tokens}"
    )


def _graded(result: Result) -> str:
    rows = result.tables["accounts"].query("hypothesis == 'column-sum'")
    sentence = (
        f"At {_layers(rows.layer)}, the sum of the column's two digits explains {_percent(rows.r2.clip(lower=0))} of "
        f"the variance along the swapped direction. No 0/1 variable could explain more than {_percent(rows.best_bit)}."
        " Any sum of digit vectors would fit so too: this does not show that the model uses the amount."
    )
    if any(result.meta.get("close_layers", {}).values()):
        sentence += " Swaps score about the same at other layers, which this does not cover."
    return sentence


def _head(result: Result) -> str:
    top = result.tables["confirmed"]
    each = [f"head {one.head} of layer {one.layer} moves {one.moved:.0%} ({one.place})" for one in top.itertuples()]
    return f"Of {_span(top.n)} answers, swapping {', and '.join(each)}. A random change moves {_percent(top.matched)}."


def _kinds_of_error(result: Result) -> str:
    wrong, columns = result.tables["mistakes"], result.tables["column-sums"]
    if len(wrong) < FEWEST:
        return f"There are only {len(wrong)} wrong answers to study."
    share = mistakes.share_of(wrong, wrong.kind.isin([mistakes.MISSED, mistakes.SPURIOUS]))
    sentence = (
        f"A missed or extra carry explains the first wrong digit in {_with_interval(*share.values())} of "
        f"{len(wrong)} errors, from {result.tables['cascades'].n.sum()} problems."
    )
    is_close = columns.column_sum.between(8, 10)
    if is_close.any() and not is_close.all():
        close, clear = (np.average(columns.digit_wrong, weights=columns.n * some) for some in (is_close, ~is_close))
        sentence += (
            f" Columns near the threshold (sums of 8 to 10) lead to the first error {close:.0%} of the time, and "
            f"others {clear:.0%}."
        )
    return sentence


def _mending(result: Result) -> str:
    true, random = (result.table.set_index("condition").loc[name] for name in ("true-carry", "random"))
    if true.n_wrong < FEWEST:
        return f"There are only {true.n_wrong:.0f} wrong answers to try it on."
    return (
        f"It fixes {_with_interval(true.mended, true.low, true.high)} of {true.n_wrong:.0f} held-out errors, and a "
        f"random change as large {random.mended:.0%}. This needs the true carry, and does not show where the error "
        "arose."
    )


QUESTIONS = {
    "What does it know about numbers?": [
        Question("Do numbers line up by size at their last token?", orderliness.numbers_are_ordered, _order),
        Question("Does each carry's probe beat one on raw digits?", carry.carry_beats_the_operands, _reading),
    ],
    "What does it use?": [
        Question("Does a carry signal decide most answers?", carry_swap.carry_is_used, _use),
        Question("Does that swap work as early as a probe does?", carry_swap.carry_is_used_once_readable, _timing),
        Question("Does it read a number line at a number's last token?", geometry_swap.number_line_is_used, _line),
    ],
    "By which algorithm?": [
        Question(
            "Does the column's sum fit the signal better than 0/1?", mechanism.direction_holds_a_graded_amount, _graded
        ),
        Question("Does one attention head bring it, or its digits?", heads.one_head_brings_the_carry, _head),
    ],
    "Why does it err?": [
        Question("Are most errors carry errors?", errors.errors_are_one_carry_off, _kinds_of_error),
        Question("Does setting the signal by the true carry fix them?", errors.true_carry_mends_errors, _mending),
    ],
}


def answers(results: Mapping[str, Result]) -> dict[str, list[Answer]]:
    """Under each of the four headings, the questions whose studies were run."""
    return {
        heading: [answer for question in questions if (answer := question.answer(results))]
        for heading, questions in QUESTIONS.items()
    }
