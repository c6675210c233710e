"""The findings and charts of `geometry-swap`, from its finished tables."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

import interp
from interp.studies.geometry.recovery import SOME, Recovery

READING = (
    "A share of 0 is the behaviour with the mean state written at the number, and 1 is that with its real state. A "
    "shape is enough if it returns a high share alone, and needed if removing it costs more than a random change as "
    "large. Orderliness is of the same states. No share is drawn where the mean state does nearly as well."
)


def curves(table: pd.DataFrame, removed: pd.DataFrame, orderliness: pd.Series) -> pd.DataFrame:
    """The lines of the first chart, in one table."""
    lines = {
        "orderliness": pd.DataFrame({"layer": orderliness.index, "value": orderliness.to_numpy()}),
        "recovered by the line": table.query("basis == 'line'").assign(value=lambda rows: rows.recovered),
        "recovered by the helix": table.query("basis == 'helix'").assign(value=lambda rows: rows.recovered),
        "recovered by the last token": table.query("basis == 'last-token'").assign(value=lambda rows: rows.recovered),
        "lost without the line": removed.query("basis == 'line'").assign(value=lambda rows: rows.lost),
    }
    return pd.concat(lines, names=["measure"]).reset_index("measure")[["measure", "layer", "value", "low", "high"]]


def findings(table: pd.DataFrame, tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[str]:
    layer, gaps = meta["main_layer"], tables["layers"].set_index("layer")
    fits, removed = table[table.layer == layer], tables["removed"].query("layer == @layer")
    sentences = [f"{meta['cannot_add']} So it is tested on greater-than."] if "cannot_add" in meta else []
    sentences.append(
        f"On {meta['task']}, over {meta['n']} of {meta['n_numbers']} numbers, {meta['behaviour']} is "
        f"{gaps.real[layer]:.2f}. With the mean state at {meta['number']} in layer {layer}, the most orderly of those "
        f"tested, it is {gaps['mean'][layer]:z.2f}."
    )
    if meta["tokens_per_number"] > 1:
        sentences.append(
            "A number is several tokens, and only the last is overwritten, where all of it can be known from layer 1 "
            "on. The model can still read the others, so these shares are of what the last token adds. A line is "
            "nearly the leading digit, whose token is untouched, so they cannot show that size goes unused."
        )
    if "last-token" in set(fits.basis):
        sentences.append(
            "A helix spans most of any ten digits' vectors, so it shows a shape only by beating `shuffled-helix` and "
            "`last-token`."
        )
    shown = fits[~fits.basis.isin(["mean", "real"])].sort_values("recovered", ascending=False)
    each = [f"{row.basis} (rank {row.rank}) {row.recovered:z.2f}" for row in shown.itertuples()]
    sentences.append(f"Written there, the fits recover these shares of that gap: {', '.join(each)}.")
    each = [f"{row.basis} {row.lost:z.2f} ({row.random:z.2f})" for row in removed.itertuples()]
    sentences.append(f"Removing a part costs, with a random change as large in brackets: {', '.join(each)}.")
    if fragile := removed.basis[removed.random >= 0.5].tolist():
        sentences.append(
            f"For {' and '.join(fragile)}, the random change also costs most of the behaviour, so removal cannot show "
            "what is needed."
        )

    lines, lost = table.query("basis == 'line'"), tables["removed"].query("basis == 'line'").lost
    if len(lines) > 1:
        sentences.append(
            f"Over layers {', '.join(map(str, lines.layer))}, the line recovers {lines.recovered.min():z.2f} to "
            f"{lines.recovered.max():z.2f}, and removing it costs {lost.min():z.2f} to {lost.max():z.2f}."
        )
    by_layer = Recovery.by_layer(tables["prompts"], widened=True)
    some = lines.layer[lines.recovered >= SOME]
    if beyond := [str(layer) for layer in some if by_layer[layer].line_beats_its_controls()]:
        sentences.append(
            f"The line plays a part at layers {', '.join(beyond)}: it recovers {SOME} or more, and more than a line of "
            "shuffled values, and removing it costs more than a random change."
        )
    if closed := gaps.index[~gaps.tested & (gaps.index > 0)].tolist():
        sentences.append(f"The mean state changes too little to give a share at layer {' or '.join(map(str, closed))}.")
    return sentences


def charts(tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[interp.charts.Chart]:
    layer, task = meta["main_layer"], meta["task"]
    drawn = tables["curves"][["value", "low", "high"]].stack().dropna()
    return [
        interp.charts.Curves(
            table="curves",
            y="value",
            hue=["measure"],
            limits=(min(0, float(drawn.min())), max(1, float(drawn.max()))),
            title=f"How orderly the numbers are, and how much of {task} their shape returns",
            labels={"value": "orderliness, or share of the behaviour"},
        ),
        interp.charts.Dots(
            name="bases",
            x="recovered",
            y="fit",
            where={"layer": [layer]},
            title=f"Each fit in place of the state, at layer {layer}",
            labels={"recovered": "share recovered (0 as the mean state, 1 as the real one)"},
        ),
        interp.charts.Dots(
            name="removed",
            table="removed",
            x="lost",
            y="basis",
            beside=["random"],
            where={"layer": [layer]},
            title=f"Each part removed from the real state, at layer {layer}",
            labels={"axis": "share lost", "lost": "the part removed", "random": "a random change as large"},
        ),
    ]
