"""When each signal appears: the measured counterpart of Yan's Figure 1."""

import math
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import with_caveat
from interp.studies.common.claims import FAILS, FOUR_MOVEMENTS, HOLDS, UNSURE, Verdict, claim

# A signal's value, the two ends of its interval, and then its controls.
PROBE = ["accuracy", "low", "high", "control", "majority"]
BALANCED = ["balanced", "balanced_low", "balanced_high", "balanced_control", "balanced_majority"]
LENS = ["top1", "low", "high", "control"]
READING = (
    "The onset is the first layer at which a signal is halfway from its control to its peak. "
    "If the paper's order held, the onsets would move to the right from each movement to the next."
)


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Take the curves of five studies, give each its movement in the paper, and find where it sets in and peaks."""
    structure, carry, sums, digits, lens = (
        interp.run_study(name, model, settings).table for name in ("structure", "carry", "sums", "digits", "lens")
    )
    rows = [timing(1, "form of the sum", structure[structure.test == structure.test[0]], BALANCED)]
    for place, curve in carry.groupby("place", sort=False):
        rows.append(timing(2, f"{place} carry", curve, PROBE))
    if len(sums):
        rows.append(timing(2, "exact sum", sums, PROBE))
    for (at, place), curve in digits.groupby(["at", "place"], sort=False):
        rows.append(timing(3, f"{place} digit at the {at}", curve, PROBE))
    rows.append(timing(4, "answer in the lens", lens, LENS))

    table = pd.DataFrame(rows)
    order, reason = _order(table)
    meta = {"order": order, "order_reason": reason, "seeds": list(settings.probing["seeds"])}
    return with_caveat(model, settings, interp.Result("stages", table, meta, {}, charts(), findings(table), READING))


def timing(movement: int, signal: str, rows: pd.DataFrame, columns: list[str]) -> dict[str, Any]:
    curve = rows.groupby("layer")[columns].mean()
    value, low, high, *controls = columns
    found = interp.find_onset(curve[value], curve[low], curve[high], curve[controls].max(axis=1).fillna(0))
    row: dict[str, Any] = {"movement": movement, "signal": signal, "name": f"{signal} ({movement})"}
    row |= {"reached": found is not None, "best": curve[value].max()}
    for name in ("onset", "peak"):
        layers = [float(curve.index[i]) for i in getattr(found, name)] if found else [math.nan] * 3
        row[name], row[f"{name}_low"], row[f"{name}_high"] = layers
    return row


def _order(table: pd.DataFrame) -> Verdict:
    """Each of the paper's signals must set in before every one of a later movement. It has none at a slot."""
    table = table[~table.signal.str.endswith("slot")]
    reached = list(table[table.reached].itertuples())
    steps = [(earlier, later) for earlier in reached for later in reached if earlier.movement < later.movement]
    for earlier, later in steps:
        if later.onset_high < earlier.onset_low:
            first, second = (f"{row.signal} (layer {row.onset:.0f})" for row in (later, earlier))
            return Verdict(FAILS, f"The {first} comes before the {second}.")
    if not table.reached.all():
        return Verdict(UNSURE, f"{(~table.reached).sum()} of its {len(table)} signals never rise above their controls.")
    for earlier, later in steps:
        if earlier.onset_high >= later.onset_low:
            return Verdict(UNSURE, f"The onsets of the {earlier.signal} and the {later.signal} overlap.")
    return Verdict(HOLDS, "Every signal sets in before all those of later movements.")


def findings(table: pd.DataFrame) -> list[str]:
    order, reason = _order(table)
    reached = table[table.reached].sort_values("onset", kind="stable")
    onsets = [f"{row.signal} (layer {row.onset:.0f})" for row in reached.itertuples()]
    sentences = [f"The paper's order of four movements: {order}. {reason}", f"Onsets: {', '.join(onsets) or 'none'}."]
    if not table.reached.all():
        sentences.append(f"Not reached: {', '.join(table.signal[~table.reached])}.")
    return sentences


def charts() -> list[interp.charts.Chart]:
    return [
        interp.charts.Dots(
            x="onset",
            beside=["peak"],
            y="name",
            absent="not reached",
            title="When each signal appears (with its movement)",
            labels={"axis": "layer"},
        )
    ]


@claim(
    FOUR_MOVEMENTS,
    "Structure, computation, digits and output come in that order.",
    rule="Every onset's interval ends before those of later movements begin. It fails if any two are clearly reversed.",
    of_shape=True,
)
def movements_come_in_order(result: interp.Result) -> Verdict:
    return _order(result.table)
