"""Orderliness at every layer (Liu et al., Figures 2 and 7 to 9)."""

import pandas as pd

import interp
from interp.studies.common.claims import FAILS, HOLDS, NUMBER_LINE, UNSURE, Verdict, claim, whether
from interp.studies.common.number_lists import LABELS, bos_choices, curve, states, with_bos, with_chance

READING = (
    "A score of 1 means that each item's neighbour in the order is also its nearest on that side. "
    "A number of several tokens is taken at its last token, or as the mean of them all."
)


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Feed each item alone, and score every layer under both poolings and both distances."""
    curves = []
    for bos in bos_choices(model, settings):
        for pooling in ("last", "mean"):
            acts = states(model, settings, "[%d]", bos, pooling)
            curves += [curve(acts, bos=bos, pooling=pooling, metric=metric) for metric in ("euclidean", "cosine")]
    table = with_chance(pd.concat(curves), settings)
    shapes = pd.DataFrame(map(shape_of, curves)).astype({"valley": "Int64", "rebound": "Int64"})
    figures = charts(settings.item_texts)
    return interp.Result("orderliness", table, {}, {"shapes": shapes}, figures, findings(table, shapes), READING)


def shape_of(rows: pd.DataFrame) -> dict[str, object]:
    """A curve's row at its peak, with the layers of its peak, valley and rebound."""
    decline = interp.find_decline(rows.orderliness)
    layers = {name: None if index is None else rows.layer[index] for name, index in vars(decline).items()}
    return {**rows.iloc[decline.peak].drop("layer"), **layers}


def findings(table: pd.DataFrame, shapes: pd.DataFrame) -> list[str]:
    euclidean = shapes[shapes.metric == "euclidean"]
    own, best = euclidean.iloc[0], euclidean.loc[euclidean.orderliness.idxmax()]
    peak = (
        f"Orderliness peaks at {own.orderliness:.2f} in layer {own.peak} (last token, {with_bos(own.bos)}; chance is "
        f"{table.chance.iloc[0]:.2f})."
    )
    if best.orderliness > own.orderliness:
        how = "With mean pooling" if best.pooling == "mean" else "At the last token"
        peak += f" {how}, {with_bos(best.bos)}, it reaches {best.orderliness:.2f} in layer {best.peak}."
    if pd.isna(own.valley):
        return [peak, "Orderliness has no second phase of decline."]
    return [
        peak,
        f"It then declines in two phases, with a valley at layer {own.valley} and a rebound at layer {own.rebound}.",
    ]


def charts(items: tuple[str, ...]) -> list[interp.charts.Chart]:
    return [
        interp.charts.Curves(
            y="orderliness",
            hue=["bos"],
            panels=["pooling", "metric"],
            references=["chance"],
            title=f"Orderliness of {items[0]} to {items[-1]}, by pooling and distance",
            labels=LABELS,
        )
    ]


@claim(
    NUMBER_LINE,
    "Numbers are ordered well beyond chance.",
    rule="The peak (last token, Euclidean) is 5 deviations above chance.",
)
def numbers_are_ordered(result: interp.Result) -> Verdict:
    top, row = result.tables["shapes"].orderliness.iloc[0], result.table.iloc[0]
    bar = row.chance + 5 * (row.chance_high - row.chance)  # out of reach for a very short list
    return Verdict(whether(top > bar) if bar < 1 else UNSURE, f"{top:.2f} against {row.chance:.2f}")


@claim(
    NUMBER_LINE,
    "A shallow layer holds a clear number line.",
    rule="The peak is 0.69 or more, the paper's lowest, and in the first quarter of the layers.",
    of_shape=True,
)
def number_line_is_shallow(result: interp.Result) -> Verdict:
    shape, depth = result.tables["shapes"].iloc[0], result.meta["n_layers"]
    holds = shape.orderliness >= 0.69 and shape.peak <= depth / 4
    return Verdict(whether(holds), f"{shape.orderliness:.2f} at layer {shape.peak} of {depth}")


@claim(
    NUMBER_LINE,
    "Orderliness declines in two phases.",
    rule="After the peak it rises by 0.08 or more, then falls by as much.",
    of_shape=True,
)
def decline_has_two_phases(result: interp.Result) -> Verdict:
    shape = result.tables["shapes"].iloc[0]
    if pd.isna(shape.valley):
        return Verdict(FAILS, "no rebound")
    return Verdict(HOLDS, f"valley at layer {shape.valley}, rebound at {shape.rebound}")
