"""When each signal appears: the measured counterpart of Yan's Figure 1."""

import math
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import FAILS, FOUR_MOVEMENTS, HOLDS, UNSURE, Verdict
from interp.studies.common.addition import with_caveat
from interp.studies.common.phrases import layer_span, listed

Signal = tuple[int, str, pd.DataFrame, list[str]]
"""A signal's movement in the paper, its name, its scores by layer, and the columns to read from those scores."""

# A signal's value, the two ends of its interval, and then its controls.
PROBE = ["accuracy", "low", "high", "control", "majority"]
BALANCED = ["balanced", "balanced_low", "balanced_high", "balanced_control", "balanced_majority"]
LENS = ["top1", "low", "high", "control"]
CRITERIA = {"25%": 0.25, "50%": 0.5, "75%": 0.75, "90%": 0.9}
"""How much of the way from its control to its peak a signal must be to have set in."""
PAPERS = "peak"
PUBLISHED = {
    "the form": "about 14",
    "the carries and the sum": "14 to 19",
    "the digits": "after 25",
    "the output": "23 to 31",
}
"""The layers at which the paper's analysis puts each movement."""
IN_THE_ANSWER = "at its own position"
READING = (
    "The onset is the first layer at which a signal is halfway from its control to its peak. "
    "If the paper's order held, the onsets would move to the right from each movement to the next. "
    "A curve that climbs slowly changes its place with the criterion, so the second figure tries others."
)
CAPTIONS = {
    "main": "Look for dots that move right from each movement to the next, with intervals that do not overlap.",
    "criteria": "Look for rows whose number changes from column to column. Their place in the order depends on the "
    "criterion.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Take the curves of five studies, give each its movement in the paper, and find where it sets in and peaks."""
    results = {
        name: interp.run_study(name, model, settings) for name in ("structure", "carry", "sums", "digits", "lens")
    }
    structure, carry, sums, digits, lens = (result.table for result in results.values())
    signals = [(1, "form of the sum", structure[structure.test == structure.test[0]], BALANCED)]
    for place, curve in carry.groupby("place", sort=False):
        signals.append((2, f"{place} carry", curve, PROBE))
    if len(sums):
        signals.append((2, "exact sum", sums, PROBE))
    for (at, place), curve in digits.groupby(["at", "place"], sort=False):
        if at == "prompt":
            signals.append((3, f"{place} digit at the prompt", curve, PROBE))
        elif results["digits"].meta["positions"][place] != "last":
            signals.append((3, f"{place} digit {IN_THE_ANSWER}", curve, PROBE))
    signals.append((4, "answer in the lens", lens, LENS))

    table, criteria = timings(signals, 0.5), by_criterion(signals)
    order, reason = order_by_every_criterion(criteria)
    meta = {"order": order, "order_reason": reason, "seeds": list(settings.probing["seeds"])}
    result = interp.Result("stages", table, meta, {"criteria": criteria}, charts(), findings(table, criteria), READING)
    return with_caveat(model, settings, result)


def timings(signals: list[Signal], share: float) -> pd.DataFrame:
    rows = []
    for movement, signal, scores, columns in signals:
        curve = scores.groupby("layer")[columns].mean()
        value, low, high, *controls = columns
        floor = curve[controls].max(axis=1).fillna(0)
        found = interp.find_onset(curve[value], curve[low], curve[high], floor, share=share)
        row: dict[str, Any] = {"movement": movement, "signal": signal, "name": f"{signal} ({movement})"}
        row |= {"reached": found is not None, "best": curve[value].max()}
        for name in ("onset", "peak"):
            layers = [float(curve.index[i]) for i in getattr(found, name)] if found else [math.nan] * 3
            row[name], row[f"{name}_low"], row[f"{name}_high"] = layers
        rows.append(row)
    return pd.DataFrame(rows)


def by_criterion(signals: list[Signal]) -> pd.DataFrame:
    """The onsets under each criterion, and under the paper's, which goes by where the curves peak."""
    tables = {name: timings(signals, share) for name, share in CRITERIA.items()}
    half = tables["50%"]
    tables[PAPERS] = half.assign(onset=half.peak, onset_low=half.peak_low, onset_high=half.peak_high)
    columns = ["criterion", "movement", "signal", "name", "reached", "onset", "onset_low", "onset_high", "order"]
    stacked = pd.concat(table.assign(criterion=name, order=_order(table).outcome) for name, table in tables.items())
    return stacked[columns].assign(label=["" if math.isnan(layer) else f"{layer:.0f}" for layer in stacked.onset])


def order_by_every_criterion(criteria: pd.DataFrame) -> Verdict:
    verdicts = {name: _order(rows) for name, rows in criteria.groupby("criterion", sort=False)}
    agreed = {verdicts[name].outcome for name in CRITERIA}
    each = ", ".join(f"{verdict.outcome} at {name}" for name, verdict in verdicts.items() if name != PAPERS)
    if len(agreed) > 1:
        reason = f"It depends on how much of the way counts as an onset: {each}."
    else:
        reason = "That is so whether an onset is 25% or 90% of the way from the control to the peak. "
        reason += verdicts["50%"].numbers
    outcome = agreed.pop() if len(agreed) == 1 else UNSURE
    return Verdict(outcome, f"{reason} By the peaks, as in the paper: {verdicts[PAPERS].outcome}.")


def _order(table: pd.DataFrame) -> Verdict:
    """Whether each signal sets in before all those of later movements. The paper reads none inside the answer."""
    table = table[~table.signal.str.endswith(IN_THE_ANSWER)]
    reached = list(table[table.reached].itertuples())
    steps = [(earlier, later) for earlier in reached for later in reached if earlier.movement < later.movement]
    for earlier, later in steps:
        if later.onset_high < earlier.onset_low:
            first, second = (f"{row.signal} (layer {row.onset:.0f})" for row in (later, earlier))
            return Verdict(FAILS, f"The {first} comes before the {second}.")
    if not table.reached.all():
        weak = f"{(~table.reached).sum()} of its {len(table)} signals"
        return Verdict(UNSURE, f"The intervals of {weak} never clear their controls by 0.08.")
    for earlier, later in steps:
        if earlier.onset_high >= later.onset_low:
            return Verdict(UNSURE, f"The onsets of the {earlier.signal} and the {later.signal} overlap.")
    return Verdict(HOLDS, "Every signal sets in before all those of later movements.")


def findings(table: pd.DataFrame, criteria: pd.DataFrame) -> list[str]:
    order, reason = order_by_every_criterion(criteria)
    ranges = criteria[criteria.criterion != PAPERS].groupby("signal").onset.agg(["min", "max"])
    onsets = [
        f"{row.signal} {row.onset:.0f} ({ranges['min'][row.signal]:.0f} to {ranges['max'][row.signal]:.0f})"
        for row in table[table.reached].sort_values("onset", kind="stable").itertuples()
    ]
    sentences = [
        f"The paper's order of four movements: {order}. {reason}",
        "The first layer at which each signal is halfway from its control to its peak, with the range from 25% to "
        f"90% of the way: {', '.join(onsets) or 'none'}.",
        beside_the_paper(table),
        "The control is the majority or shuffled labels, so an onset may only mark where the operands' digits arrive.",
    ]
    if not table.reached.all():
        sentences.append(
            f"Never 0.08 clear of the control, and so given no onset: {', '.join(table.signal[~table.reached])}."
        )
    return sentences


def beside_the_paper(table: pd.DataFrame) -> str:
    peaks = table[table.reached & ~table.signal.str.endswith(IN_THE_ANSWER)].groupby("movement").peak
    each = [
        f"{name} at {layer_span(peaks.get_group(movement))}" if movement in peaks.groups else f"{name} nowhere"
        for movement, name in enumerate(PUBLISHED, start=1)
    ]
    published = f"Of Llama 3 8B's 32 layers, the paper puts those at: {'; '.join(PUBLISHED.values())}."
    return f"The curves peak for {listed(each)}. {published}"


def charts() -> list[interp.charts.Chart]:
    return [
        interp.charts.Dots(
            x="onset",
            beside=["peak"],
            y="name",
            absent="not reached",
            title="When each signal appears (with its movement)",
            labels={"axis": "layer"},
        ),
        interp.charts.Heatmap(
            name="criteria",
            table="criteria",
            x="criterion",
            y="name",
            value="onset",
            text="label",
            title="The onset by each criterion (grey: not reached)",
            labels={"criterion": "share of the way from the control to the peak", "name": "", "onset": "layer"},
        ),
    ]


@run.claim(
    "Structure, computation, digits and output become readable in that order.",
    rule="Every onset's interval ends before those of later movements begin. It fails if any two are clearly "
    "reversed. Either must be so for onsets at 25%, 50%, 75% and 90% of the way from the control to the peak.",
    whole_curve=True,
    needs_addition=True,
)
def movements_come_in_order(result: interp.Result) -> Verdict:
    return order_by_every_criterion(result.tables["criteria"])
