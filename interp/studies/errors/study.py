"""Why does the model get a sum wrong? Sort its mistakes, predict them, and mend them with the true carry."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

import interp
from interp.studies.claims import CAUSAL, ERRS, HOLDS, UNSURE, Verdict, above, beats, clears, weakest
from interp.studies.common.addition import solved
from interp.studies.common.causal import FEWEST, SplitSums, TooFew, split_sums, unless_too_few
from interp.studies.common.coordinate import COORDINATE_TERM, Coordinate, find_coordinates
from interp.studies.common.phrases import with_interval
from interp.studies.errors import mistakes
from interp.studies.errors.forecast import forecast
from interp.studies.errors.summary import READING, charts, findings

NO_ERRORS = Verdict(UNSURE, f"fewer than {FEWEST} wrong answers")
CAPTIONS = {
    "main": "Look for the true carry mending many wrong answers and keeping the right ones, where the wrong carry and "
    "a random change do not.",
    "column-sums": "Look for a peak around 9 and 10, where the carry is a close call.",
    "kinds": "Look for the share of missed and spurious carries beside the other kinds.",
    "forecast": "Look for a predictor from the model's states ahead of those that see only the operands. The one that "
    "is given the true carry is no fair rival.",
}
TERMS = COORDINATE_TERM | {
    "Cascade": "a column that makes 9, and so carries only if a carry comes into it.",
    "AUC": "the chance that a wrong answer scores as more suspect than a right one. 0.5 is guessing.",
}


@interp.study(topic=CAUSAL, captions=CAPTIONS, terms=TERMS)
@unless_too_few("condition", "n", "mended", "kept")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Sort the wrong answers of the whole pool. Predict and mend those of the half that nothing was fitted on."""
    sums = split_sums(model, settings, test_share=0.5)
    coordinates, gaps = find_coordinates(sums)
    interp.advance_study(0.5)
    written = written_answers(sums)
    interp.advance_study(0.25)
    wrong = mistakes.list_mistakes(written, settings.template)
    table, by_problem = mend(sums, coordinates, [problem for problem in sums.unfiltered if problem in written])
    tables = {
        "mistakes": wrong,
        "kinds": mistakes.by_kind(wrong),
        "column-sums": mistakes.by_column_sum(written, wrong),
        "cascades": mistakes.by_cascade(written),
        "problems": by_problem.merge(wrong[["problem", "kind"]], how="left"),
    }

    # An answer of another length lacks the slots to read.
    numbers = {problem: number for problem, number in written.items() if number is not None and number >= 0}
    readable = {p: number for p, number in numbers.items() if mistakes.is_as_long(p, number, settings.template)}
    notes = list(gaps.values())
    try:
        tables["forecast"] = forecast(sums, coordinates, readable)
    except TooFew as reason:
        notes.append(str(reason))
    if left_out := len(sums.pool) - len(written):
        notes.append(f"{left_out} sums are left out, since their true answer is written in unexpected tokens.")

    layers = {place: coordinate.layer for place, coordinate in coordinates.items()}
    meta = {**sums.meta, "carry_layers": layers, "untested_places": list(gaps)}
    sentences = [*findings(table, tables, layers), *notes]
    return interp.Result("errors", table, meta, tables, charts(tables), sentences, READING)


def written_answers(sums: SplitSums) -> dict[interp.Problem, int | None]:
    """Only the sums that are not solved need decoding."""
    right = {*sums.test, *solved(sums.model, sums.settings, [*sums.fit, *sums.validation])}
    others = [problem for problem in sums.pool if problem not in right]
    numbers = interp.answers(sums.model, others, **sums.settings.format) if others else []
    decoded = dict(zip(others, numbers, strict=True))
    return {p: decoded.get(p, p.answer) for p in sums.pool if decoded.get(p) != p.answer}


def mend(
    sums: SplitSums, coordinates: Mapping[str, Coordinate], problems: list[interp.Problem]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each condition, and one for each condition and problem.

    Greedy decoding writes the true answer just if, fed that answer, the model prefers its every token and then its
    end. So one pass scores what decoding under the edits would, and the conditions share the layers before them.
    """
    seed = sums.settings.seed

    def set_coordinates(from_carry: Callable[[int], float]) -> list[interp.patching.Replace]:
        return [one.set_to([from_carry(p.carry(place)) for p in problems]) for place, one in coordinates.items()]

    true_carry = set_coordinates(float)
    conditions = {
        "none": [],
        "true-carry": true_carry,
        "wrong-carry": set_coordinates(lambda carry: 1.0 - carry),
        "random": [edit.matched(seed) for edit in true_carry],
    }
    measured = interp.patching.measure(sums.model, problems, conditions, metric="accuracy", **sums.settings.format)
    outcomes = measured.tables["prompts"].rename(columns={"variant": "condition", "text": "problem"})
    outcomes["right"] = outcomes.value == 1
    outcomes["was_right"] = outcomes.problem.isin(outcomes.query("condition == 'none' and right").problem)

    rows = []
    for condition, some in outcomes.groupby("condition", sort=False):
        row = {"condition": condition, "n": len(some), "n_wrong": int((~some.was_right).sum())}
        wrong, right = some[~some.was_right], some[some.was_right]
        row |= interp.intervals.rate("mended", wrong.right, groups=[problems[i] for i in wrong.prompt])
        row |= interp.intervals.rate("kept", right.right, prefix="kept_", groups=[problems[i] for i in right.prompt])
        rows.append(row | {"accuracy": some.right.mean(), "patch_size": some.patch_size.mean()})
    return pd.DataFrame(rows), outcomes[["condition", "problem", "was_right", "right", "patch_size"]]


@run.claim(
    "Most wrong answers are one carry off.",
    rule="In most wrong answers the first wrong digit is what the other carry would give. That is commoner than a "
    "digit which is one off in a way that no carry explains.",
    by_layer=False,
)
def errors_are_one_carry_off(result: interp.Result) -> Verdict:
    wrong = result.tables["mistakes"]
    if len(wrong) < FEWEST:
        return NO_ERRORS
    share, low, high = mistakes.share_of(wrong, wrong.kind.isin([mistakes.MISSED, mistakes.SPURIOUS])).values()
    control, _, control_high = mistakes.share_of(wrong, wrong.off_by_one).values()
    outcome = weakest([above(low, high, 0.5), clears(low, control_high)])
    return Verdict(outcome, f"{share:.2f} of {len(wrong)} (otherwise one off: {control:.2f})")


@run.claim(
    "The model's states tell which answers are wrong better than the operands do.",
    rule="On held-out sums, a linear probe on the states at the carries' slots, or the coordinate's nearness to its "
    "midpoint, has a higher AUC than both a linear probe and a random forest on the operands' digits, column sums and "
    "carries.",
)
def states_predict_errors(result: interp.Result) -> Verdict:
    if "forecast" not in result.tables:
        return Verdict(UNSURE, "too few wrong answers")
    rows = result.tables["forecast"].set_index("predictor")
    ours, operands = rows.loc[["state", "coordinate"]], rows.auc["state"] - rows.lead["state"]
    numbers = (
        f"AUC {rows.auc['state']:.2f} (probe), {rows.auc['coordinate']:.2f} (coordinate), {operands:.2f} (operands)"
    )
    return Verdict(beats(ours.lead_low.max(), ours.lead_high.max(), 0, 0), numbers)


@run.claim(
    "Writing the true carry along the carry's direction mends most wrong answers.",
    rule="On held-out sums it mends most wrong answers, more than the wrong carry or a random patch of the same size "
    "does, and keeps 0.9 of the right ones.",
)
def true_carry_mends_errors(result: interp.Result) -> Verdict:
    rows = result.table.set_index("condition")
    true, controls = rows.loc["true-carry"], rows.loc[["wrong-carry", "random"]]
    if true.n_wrong < FEWEST:
        return NO_ERRORS
    mends = weakest([above(true.low, true.high, 0.5), clears(true.low, controls.high.max())])
    outcome = weakest([mends, above(true.kept_low, true.kept_high, 0.9)])
    numbers = (
        f"mended {true.mended:.2f} of {true.n_wrong:.0f} (random {rows.mended['random']:.2f}), kept {true.kept:.2f}"
    )
    if result.meta["untested_places"] and outcome != HOLDS:
        return Verdict(UNSURE, f"{numbers}, but not every carry could be set")
    return Verdict(outcome, numbers)


@errors_are_one_carry_off.answers(ERRS, "Are most errors carry errors?")
def about_carry_errors(result: interp.Result) -> str:
    wrong, columns = result.tables["mistakes"], result.tables["column-sums"]
    if len(wrong) < FEWEST:
        return f"There are only {len(wrong)} wrong answers to study."
    share = mistakes.share_of(wrong, wrong.kind.isin([mistakes.MISSED, mistakes.SPURIOUS]))
    sentence = (
        f"A missed or extra carry explains the first wrong digit in {with_interval(*share.values())} of "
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


@true_carry_mends_errors.answers(ERRS, "Does setting the signal by the true carry fix them?")
def about_fixing_errors(result: interp.Result) -> str:
    true, random = (result.table.set_index("condition").loc[name] for name in ("true-carry", "random"))
    if true.n_wrong < FEWEST:
        return f"There are only {true.n_wrong:.0f} wrong answers to try it on."
    return (
        f"It fixes {with_interval(true.mended, true.low, true.high)} of {true.n_wrong:.0f} held-out errors, and a "
        f"random change as large {random.mended:.0%}. This needs the true carry, and does not show where the error "
        "arose."
    )
