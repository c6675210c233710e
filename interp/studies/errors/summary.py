"""The tables of `errors` as sentences and charts."""

from collections.abc import Mapping

import pandas as pd

import interp
from interp.studies.common.causal import FEWEST
from interp.studies.errors.forecast import AGAINST_THE_TRUTH

READING = (
    "The mend sets each carry's coordinate to that of the average sum with the true carry, at the slot of the digit "
    "that receives it. It uses the true carry, so it is no way to improve the model. It shows that the rest of the "
    "model finishes the sum once it is given a clear carry there. It does not show where the error arose: a clearer "
    "signal would also outweigh noise that comes after a perfect one."
)

Tables = Mapping[str, pd.DataFrame]


def findings(mended: pd.DataFrame, tables: Tables, layers: Mapping[str, int]) -> list[str]:
    sentences = [about_the_kinds(tables), about_the_mend(mended, layers)]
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


def about_the_mend(mended: pd.DataFrame, layers: Mapping[str, int]) -> str:
    true, wrong, random = (mended.set_index("condition").loc[name] for name in ("true-carry", "wrong-carry", "random"))
    where = " and ".join(f"layer {layer} for the {place}" for place, layer in layers.items())
    start, n_right = f"Setting the coordinate to the true carry's value ({where})", int(true.n - true.n_wrong)
    if true.n_wrong < FEWEST:
        return (
            f"{start} keeps {true.kept:.0%} of {n_right} right held-out answers. With {true.n_wrong:.0f} wrong ones, "
            "there are too few to say what it mends."
        )
    return (
        f"{start} mends {true.mended:.0%} of {true.n_wrong:.0f} wrong held-out answers, and keeps {true.kept:.0%} of "
        f"{n_right} right ones. The wrong carry mends {wrong.mended:.0%} and keeps {wrong.kept:.0%}, and a random "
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
        f"{state}, and the coordinate's nearness to its midpoint {coordinate}. The coordinate's distance from the "
        f"true carry, which needs the truth, gets {with_truth}."
    )


def charts(tables: Tables) -> list[interp.charts.Chart]:
    labels = {
        "mended": "wrong answers mended",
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
