"""When each signal appears: the measured counterpart of Yan's Figure 1."""

from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import with_caveat


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    structure, carry, sums, digits, lens = (
        interp.run_study(name, model, settings).table for name in ("structure", "carry", "sums", "digits", "lens")
    )
    structure = structure[structure.test == structure.test[0]]
    balanced = ["balanced", "balanced_low", "balanced_high", "balanced_control", "balanced_majority"]
    usual = ["accuracy", "low", "high", "control", "majority"]
    # Each signal's movement in the paper, and its value, interval and controls by layer.
    signals = [
        (1, "form of the sum", structure, balanced),
        *((2, f"{place} carry", rows, usual) for place, rows in carry.groupby("place", sort=False)),
        *([(2, "exact sum", sums, usual)] if len(sums) else []),
        *(
            (3, f"{place} digit at the {at}", rows, usual)
            for (at, place), rows in digits.groupby(["at", "place"], sort=False)
        ),
        (4, "answer in the lens", lens, ["top1", "low", "high", "control"]),
    ]
    table = pd.DataFrame(
        {"movement": movement, "signal": name, "name": f"{name} ({movement})"}
        | _timing(rows.groupby("layer")[columns].mean())
        for movement, name, rows, columns in signals
    )

    order, reason = _order(table[~table.signal.str.endswith("slot")])
    reached = table[table.reached].sort_values("onset", kind="stable")
    findings = [
        f"The paper's order of four movements: {order}. {reason}",
        "Onsets: "
        + (", ".join(f"{row.signal} (layer {row.onset:.0f})" for row in reached.itertuples()) or "none")
        + ".",
        *[f"Not reached: {', '.join(table.signal[~table.reached])}."] * (not table.reached.all()),
    ]
    chart = interp.charts.Dots(
        x="onset",
        beside=["peak"],
        y="name",
        absent="not reached",
        title="When each signal appears (with its movement)",
        labels={"axis": "layer"},
    )
    reading = (
        "The onset is the first layer at which a signal is halfway from its control to its peak. "
        "If the paper's order held, the onsets would move to the right from each movement to the next."
    )
    meta = {"order": order, "order_reason": reason, "seeds": list(settings.probing["seeds"])}
    return with_caveat(model, settings, interp.Result("stages", table, meta, {}, [chart], findings, reading))


def _timing(curve: pd.DataFrame) -> dict[str, Any]:
    value, low, high, *_ = (curve[column] for column in curve)
    found = interp.find_onset(value, low, high, curve.iloc[:, 3:].max(axis=1).fillna(0))
    row: dict[str, Any] = {"reached": found is not None, "best": value.max()}
    for name in ("onset", "peak"):
        layers = [float(curve.index[i]) for i in getattr(found, name)] if found else [float("nan")] * 3
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), layers, strict=True))
    return row


def _order(table: pd.DataFrame) -> tuple[str, str]:
    """The paper's signals only, so none at a slot. Each must set in before every one of a later movement."""
    reached = list(table[table.reached].itertuples())
    steps = [(a, b) for a in reached for b in reached if a.movement < b.movement]
    for a, b in steps:
        if b.onset_high < a.onset_low:
            return (
                "does not hold",
                f"The {b.signal} (layer {b.onset:.0f}) comes before the {a.signal} (layer {a.onset:.0f}).",
            )
    if not table.reached.all():
        return "cannot tell", f"{(~table.reached).sum()} of its {len(table)} signals never rise above their controls."
    for a, b in steps:
        if a.onset_high >= b.onset_low:
            return "cannot tell", f"The onsets of the {a.signal} and the {b.signal} overlap."
    return "holds", "Every signal sets in before all those of later movements."
