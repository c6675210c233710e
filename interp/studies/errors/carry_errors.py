"""Errors where each digit is a token: predict them from the carry's projection, and fix them with the true carry."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

import interp
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.coordinate import Coordinate, find_coordinates
from interp.studies.common.phrases import ON_DIGITS, RANDOM_CHANGE, percent
from interp.studies.errors.forecast import AGAINST_THE_TRUTH, forecast
from interp.studies.errors.mistakes import Written, is_as_long
from interp.studies.errors.origin import about_the_origin, trace_errors

READING = (
    "The edit sets each carry's projection to that of the average sum with the true carry, where the digit that "
    "receives it is predicted. It uses the true carry, so it is no way to improve the model. It shows that the rest of "
    "the model finishes the sum once it is given a clear carry there. It does not show where the error arose, since a "
    "clearer signal would also outweigh noise that comes after a perfect one. Copying an erring sum's projection does."
)
_KEPT_PROBLEMS = 160
"""On how many right answers the quick preset checks that they are kept. Every wrong answer is tried."""


def explain_by_the_carry(sums: SplitSums, written: Written) -> interp.Result:
    """Predict and fix the wrong answers of the half that nothing was fitted on."""
    coordinates, gaps = find_coordinates(sums)
    interp.advance_study(0.5)
    table, by_problem = set_the_carry(sums, coordinates, written)
    layers = {place: coordinate.layer for place, coordinate in coordinates.items()}
    tables, sentences = {"problems": by_problem}, [about_the_fix(table, layers)]
    tables |= trace_errors(sums, coordinates, written)
    if "origin" in tables:
        sentences.append(about_the_origin(tables["origin"].iloc[0]))

    # An answer of another length lacks the positions to read.
    numbers = {problem: number for problem, number in written.items() if number is not None and number >= 0}
    readable = {p: number for p, number in numbers.items() if is_as_long(p, number, sums.settings.template)}
    try:
        tables["forecast"] = forecast(sums, coordinates, readable)
        sentences.append(about_the_forecast(tables["forecast"]))
    except TooFew as reason:
        sentences.append(str(reason))
    meta = {"carry_layers": layers, "untested_places": list(gaps)}
    return interp.Result(
        "errors", table, meta, tables, charts("forecast" in tables), [*sentences, *gaps.values()], READING
    )


def set_the_carry(
    sums: SplitSums, coordinates: Mapping[str, Coordinate], written: Written
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write the true carry, the wrong one or noise. Return the rates by condition, and each problem's outcome.

    Greedy decoding writes the true answer exactly when the model, fed that answer, prefers each of its tokens and then
    its end. So one pass scores what decoding under the edits would, and the conditions share the layers before them.
    """
    seed, held_out = sums.settings.seed, [problem for problem in sums.unfiltered if problem in written]
    solved = [problem for problem in held_out if written[problem] == problem.answer]
    spared = set(solved[sums.settings.by_preset(_KEPT_PROBLEMS, len(solved)) :])
    problems, own_accuracy = [problem for problem in held_out if problem not in spared], len(solved) / len(held_out)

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
        row: dict[str, Any] = {"condition": condition, "n": len(some), "n_wrong": int((~some.was_right).sum())}
        wrong, right = some[~some.was_right], some[some.was_right]
        row |= interp.intervals.rate("mended", wrong.right, groups=[problems[i] for i in wrong.prompt])
        row |= interp.intervals.rate("kept", right.right, prefix="kept_", groups=[problems[i] for i in right.prompt])
        accuracy = np.nansum([own_accuracy * row["kept"], (1 - own_accuracy) * row["mended"]])
        rows.append(row | {"accuracy": accuracy, "patch_size": some.patch_size.mean()})
    return pd.DataFrame(rows), outcomes[["condition", "problem", "was_right", "right", "patch_size"]]


def about_the_fix(rates: pd.DataFrame, layers: Mapping[str, int]) -> str:
    true, wrong, random = (rates.set_index("condition").loc[name] for name in ("true-carry", "wrong-carry", "random"))
    where = " and ".join(f"layer {layer} for the {place}" for place, layer in layers.items())
    start, n_right = f"Setting the projection to the true carry's value ({where})", int(true.n - true.n_wrong)
    if true.n_wrong < FEWEST:
        return (
            f"{start} keeps {percent(true.kept)} of {n_right} right held-out answers. With {true.n_wrong:.0f} wrong "
            "ones, there are too few to say what it fixes."
        )
    return (
        f"{start} fixes {percent(true.mended)} of {true.n_wrong:.0f} wrong held-out answers, and keeps "
        f"{percent(true.kept)} of {n_right} right ones. The wrong carry fixes {percent(wrong.mended)} and keeps "
        f"{percent(wrong.kept)}, and a random change as large {percent(random.mended)} and "
        f"{percent(random.kept)}. This uses the true carry, so it is no way to improve the model."
    )


def about_the_forecast(forecast: pd.DataFrame) -> str:
    rows = forecast.set_index("predictor")
    state, coordinate, with_truth = (
        f"{row.auc:.2f} (a lead of {row.lead_low:+.2f} to {row.lead_high:+.2f})"
        for row in rows.loc[["state", "coordinate", AGAINST_THE_TRUTH]].itertuples()
    )
    return (
        "The better of two baselines that see only the operands tells wrong held-out answers from right ones with an "
        f"AUC of {rows.auc['state'] - rows.lead['state']:.2f}. A linear probe on the states at the answer positions "
        f"gets {state}, and the projection's nearness to its midpoint {coordinate}. The projection's distance from the "
        f"true carry, which needs the truth, gets {with_truth}."
    )


def charts(has_forecast: bool) -> list[interp.charts.Chart]:
    labels = {"mended": "wrong answers fixed", "kept": "right answers kept", "auc": "held-out AUC (0.5 is chance)"}
    labels |= {
        "condition: none": "control: no edit",
        "condition: true-carry": "the true carry",
        "condition: wrong-carry": "control: the wrong carry",
        "condition: random": RANDOM_CHANGE,
        "predictor: state": "a probe on the states",
        "predictor: coordinate": "the projection",
        "predictor: operands": ON_DIGITS,
        "predictor: operands, forest": "control: a forest on the input digits",
        "predictor: shuffled labels": "control: shuffled labels",
        f"predictor: {AGAINST_THE_TRUTH}": "the projection, against the true carry",
    }
    fixing = interp.charts.Dots(
        x="mended", beside=["kept"], y="condition", title="Setting the carry", labels=labels | {"axis": "share"}
    )
    title = "Telling which answers are wrong"
    telling = interp.charts.Dots(name="forecast", table="forecast", x="auc", y="predictor", title=title, labels=labels)
    return [fixing, telling] if has_forecast else [fixing]
