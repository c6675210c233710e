"""Why does the model get a sum wrong? Sort its mistakes, predict them, and fix them with the true carry."""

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
from interp.studies.errors.forecast import AGAINST_THE_TRUTH, forecast

NO_ERRORS = Verdict(UNSURE, f"fewer than {FEWEST} wrong answers")
CAPTIONS = {
    "main": "Look for the true carry fixing many wrong answers and keeping the right ones, where the wrong carry and "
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
READING = (
    "The edit sets each carry's projection to that of the average sum with the true carry, at the slot of the digit "
    "that receives it. It uses the true carry, so it is no way to improve the model. It shows that the rest of the "
    "model finishes the sum once it is given a clear carry there. It does not show where the error arose: a clearer "
    "signal would also outweigh noise that comes after a perfect one."
)

Tables = Mapping[str, pd.DataFrame]


@interp.study(topic=CAUSAL, captions=CAPTIONS, terms=TERMS)
@unless_too_few("condition", "n", "mended", "kept")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Sort the wrong answers of the whole pool. Predict and fix those of the half that nothing was fitted on."""
    sums = split_sums(model, settings, test_share=0.5)
    coordinates, gaps = find_coordinates(sums)
    interp.advance_study(0.5)
    written = written_answers(sums)
    interp.advance_study(0.25)
    wrong = mistakes.list_mistakes(written, settings.template)
    table, by_problem = set_the_carry(sums, coordinates, [problem for problem in sums.unfiltered if problem in written])
    tables = {
        "mistakes": wrong,
        "kinds": mistakes.by_kind(wrong),
        "column-sums": mistakes.by_column_sum(written, wrong),
        "cascades": mistakes.by_cascade(written),
        "problems": by_problem.merge(wrong[["problem", "kind"]], how="left"),
    }

    # An answer of another length lacks the positions to read.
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
    """The number that the model writes for each sum, less the right answers that come in unexpected tokens."""
    right = {*sums.test, *solved(sums.model, sums.settings, [*sums.fit, *sums.validation])}
    others = [problem for problem in sums.pool if problem not in right]
    numbers = interp.answers(sums.model, others, **sums.settings.format) if others else []
    decoded = dict(zip(others, numbers, strict=True))
    return {p: decoded.get(p, p.answer) for p in sums.pool if decoded.get(p) != p.answer}


def set_the_carry(
    sums: SplitSums, coordinates: Mapping[str, Coordinate], problems: list[interp.Problem]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write the true carry, the wrong one or noise. Return the rates by condition, and each problem's outcome.

    Greedy decoding writes the true answer exactly when the model, fed that answer, prefers each of its tokens and then
    its end. So one pass scores what decoding under the edits would, and the conditions share the layers before them.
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


def findings(rates: pd.DataFrame, tables: Tables, layers: Mapping[str, int]) -> list[str]:
    sentences = [about_the_kinds(tables), about_the_fix(rates, layers)]
    if len(tables["mistakes"]) >= FEWEST:
        sentences.insert(1, about_the_columns(tables))
    return [*sentences, about_the_forecast(tables["forecast"])] if "forecast" in tables else sentences


def about_the_kinds(tables: Tables) -> str:
    wrong, n = tables["mistakes"], tables["cascades"].n.sum()
    if wrong.empty:
        return f"None of {n} answers is wrong."
    kinds = ", ".join(f"{row.kind} {row.n}" for row in tables["kinds"].itertuples())
    return (
        f"Of {n} answers, {len(wrong)} are wrong. By their first wrong digit: {kinds}. The control, a digit that "
        f"is one off in a way that no carry explains, occurs in {wrong.off_by_one.sum()}."
    )


def about_the_columns(tables: Tables) -> str:
    cascades, others = tables["cascades"].itertuples()
    parts = []
    for place, rows in tables["column-sums"].groupby("place", sort=False):
        near = rows.column_sum.between(8, 10)
        wrong = rows.n * rows.digit_wrong
        if near.any() and not near.all():
            rates = [wrong[some].sum() / rows.n[some].sum() for some in (near, ~near)]
            parts.append(
                f"The digit above the {place} is the first wrong one in {rates[0]:.0%} of sums whose {place} column "
                f"makes 8 to 10, and in {rates[1]:.0%} of the rest."
            )
    if cascades.n and others.n:
        parts.append(
            f"Cascades, where a 9 passes a carry on, are {cascades.n_wrong} of the {len(tables['mistakes'])} wrong "
            f"answers: {cascades.wrong:.0%} of {cascades.n} cascades are wrong, and {others.wrong:.0%} of other sums."
        )
    return " ".join(parts) or "The sums are too alike to compare their columns."


def about_the_fix(rates: pd.DataFrame, layers: Mapping[str, int]) -> str:
    true, wrong, random = (rates.set_index("condition").loc[name] for name in ("true-carry", "wrong-carry", "random"))
    where = " and ".join(f"layer {layer} for the {place}" for place, layer in layers.items())
    start, n_right = f"Setting the projection to the true carry's value ({where})", int(true.n - true.n_wrong)
    if true.n_wrong < FEWEST:
        return (
            f"{start} keeps {true.kept:.0%} of {n_right} right held-out answers. With {true.n_wrong:.0f} wrong ones, "
            "there are too few to say what it fixes."
        )
    return (
        f"{start} fixes {true.mended:.0%} of {true.n_wrong:.0f} wrong held-out answers, and keeps {true.kept:.0%} of "
        f"{n_right} right ones. The wrong carry fixes {wrong.mended:.0%} and keeps {wrong.kept:.0%}, and a random "
        f"patch of the same size {random.mended:.0%} and {random.kept:.0%}. This uses the true carry, so it is "
        "no way to improve the model. Nor does it show whether the error arose before this layer or after it."
    )


def about_the_forecast(forecast: pd.DataFrame) -> str:
    rows = forecast.set_index("predictor")
    state, coordinate, with_truth = (
        f"{row.auc:.2f} (a lead of {row.lead_low:+.2f} to {row.lead_high:+.2f})"
        for row in rows.loc[["state", "coordinate", AGAINST_THE_TRUTH]].itertuples()
    )
    return (
        "The better of two baselines that see only the operands tells wrong held-out answers from right ones with an "
        f"AUC of {rows.auc['state'] - rows.lead['state']:.2f}. A linear probe on the states at the carries' slots gets "
        f"{state}, and the projection's nearness to its midpoint {coordinate}. The projection's distance from the "
        f"true carry, which needs the truth, gets {with_truth}."
    )


def charts(tables: Tables) -> list[interp.charts.Chart]:
    labels = {
        "mended": "wrong answers fixed",
        "kept": "right answers kept",
        "share": "share of the wrong answers",
        "column_sum": "the column's sum",
        "digit_wrong": "the digit above is the first wrong one",
        "auc": "held-out AUC (0.5 is chance)",
    } | dict.fromkeys(["condition", "kind", "predictor"], "")
    drawn: list[interp.charts.Chart] = [
        interp.charts.Dots(
            x="mended", beside=["kept"], y="condition", title="Setting the carry", labels=labels | {"axis": "share"}
        ),
        interp.charts.Curves(
            name="column-sums",
            table="column-sums",
            x="column_sum",
            y="digit_wrong",
            hue=["carry_in"],
            panels=["place"],
            title="Errors by the sum of the carrying column",
            labels=labels,
        ),
    ]
    if len(tables["mistakes"]):
        title = "Wrong answers, by their first wrong digit"
        drawn.append(interp.charts.Dots(name="kinds", table="kinds", x="share", y="kind", title=title, labels=labels))
    if "forecast" in tables:
        title = "Telling which answers are wrong"
        drawn.append(
            interp.charts.Dots(name="forecast", table="forecast", x="auc", y="predictor", title=title, labels=labels)
        )
    return drawn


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
    rule="On held-out sums, a linear probe on the states at the carries' slots, or the projection's nearness to its "
    "midpoint, has a higher AUC than both a linear probe and a random forest on the operands' digits, column sums and "
    "carries.",
)
def states_predict_errors(result: interp.Result) -> Verdict:
    if "forecast" not in result.tables:
        return Verdict(UNSURE, "too few wrong answers")
    rows = result.tables["forecast"].set_index("predictor")
    ours, operands = rows.loc[["state", "coordinate"]], rows.auc["state"] - rows.lead["state"]
    numbers = (
        f"AUC {rows.auc['state']:.2f} (probe), {rows.auc['coordinate']:.2f} (projection), {operands:.2f} (operands)"
    )
    return Verdict(beats(ours.lead_low.max(), ours.lead_high.max(), 0, 0), numbers)


@run.claim(
    "Writing the true carry along the carry's direction fixes most wrong answers.",
    rule="On held-out sums it fixes most wrong answers, more than the wrong carry or a random patch of the same size "
    "does, and keeps 0.9 of the right ones.",
)
def true_carry_mends_errors(result: interp.Result) -> Verdict:
    rows = result.table.set_index("condition")
    true, controls = rows.loc["true-carry"], rows.loc[["wrong-carry", "random"]]
    if true.n_wrong < FEWEST:
        return NO_ERRORS
    fixes = weakest([above(true.low, true.high, 0.5), clears(true.low, controls.high.max())])
    outcome = weakest([fixes, above(true.kept_low, true.kept_high, 0.9)])
    numbers = (
        f"fixed {true.mended:.2f} of {true.n_wrong:.0f} (random {rows.mended['random']:.2f}), kept {true.kept:.2f}"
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
