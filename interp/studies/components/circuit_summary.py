"""The findings and charts of the study `circuit`, from its finished tables."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

import interp
from interp.studies.components.circuit_neurons import MATCHED, TOGETHER
from interp.studies.components.circuit_paths import BOTH_DIGITS

READING = (
    "A node is one head or MLP at one position. Faithfulness is the share of the logit difference between two answers "
    "that is left when only the circuit sees the real sum, and every other node writes what it does for a sum with the "
    "opposite carry. So the circuit is what passes the difference on. Whatever both sums need, such as finding the "
    "column, is not in it. In the diagram each line is a position's residual stream, and the heads move things "
    "between lines. The pairs change both digits of the column, so this is a route for those digits, and is not shown "
    "to be the carry's alone."
)
_WEAKEST_ARROW = 0.05
_VARIABLES = {"r2_column_sum": "the column's sum", "r2_carry": "the carry", "r2_digit": "the digit to be written"}


def diagram(ranking: pd.DataFrame, paths: pd.DataFrame, place: str) -> pd.DataFrame:
    """The circuit's nodes, and as arrows the strongest path into the main head from each position, and those out."""
    is_drawn = paths.to_layer.notna() & (paths.effect.abs() >= _WEAKEST_ARROW) & (paths.position != BOTH_DIGITS)
    arrows = paths[is_drawn].sort_values("effect", key=abs).groupby(["position", "end"]).tail(1)
    which = ["layer", "component", "head", "name", "position"]
    is_main_head = ranking.index == ranking.index[ranking.at_slot & (ranking.component == "head")][0]
    nodes = ranking[ranking.in_circuit | is_main_head]
    embeddings = arrows[arrows.component == "embedding"][which]
    arrows = arrows[[*which, "to_layer", "to_position", "to_head"]].assign(score=arrows.effect)
    table = pd.concat([nodes[[*which, "score"]], embeddings, arrows], ignore_index=True)
    table["token"] = table.position.map(ranking.groupby("position").token.first())
    slot = f"slot of the {interp.PLACES[interp.PLACES.index(place) + 1]} digit"
    return table.replace(dict.fromkeys(ranking.position[ranking.at_slot], slot))


def findings(table: pd.DataFrame, tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[str]:
    sentences = []
    for row in table[table.chosen].itertuples():
        own = {name: rows[rows.place == row.place] for name, rows in tables.items()}
        sentences += [_circuit(row, own["ranking"], meta[row.place]), _head(own["paths"], own["knockout"])]
        sentences.append(_neurons(own["neurons"]))
    return sentences


def _circuit(row: Any, ranking: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    n_mlps = (ranking[ranking.in_circuit].component == "mlp").sum()
    sentence = (
        f"Where the {row.place} column's digits change its sum by ten, and so flip its carry, {row.nodes} of "
        f"{meta['n_nodes']:,} nodes, {n_mlps} of them MLPs, have a faithfulness of {row.faithfulness:.2f} "
        f"({row.low:.2f} to {row.high:.2f}) on {row.n} held-out pairs, and give the right digit in "
        f"{row.top_token:.0%}. Random nodes have {row.random:z.2f}, and the same MLPs with other heads "
        f"{row.other_heads:z.2f}. Removing the circuit loses {row.lost:.2f}, and removing one random set "
        f"{row.lost_to_random:z.2f}."
    )
    if row.train < meta["target"]:
        sentence += f" No size that was tried reaches {meta['target']} on the pairs that rank the nodes."
    return sentence


def _head(paths: pd.DataFrame, knockout: pd.DataFrame) -> str:
    name, (blocked, control) = knockout["name"].iloc[0], knockout.accuracy
    values, keys = paths[paths.position == BOTH_DIGITS].effect
    out = paths[(paths["name"] == name) & paths.to_head.isna()]
    onward = "; ".join(f"to {row.end}, {row.effect:z.2f}" for row in out.itertuples())
    return (
        f"The main head, which is the highest-ranked at the slot, is {name}. On {paths.n.iloc[0]} pairs, "
        f"the column's two digits have an effect of {values:z.2f} through its values, and {keys:z.2f} through its "
        f"keys. The paths out of it have these effects: {onward}. With its attention to those digits blocked, "
        f"{blocked:.0%} of {knockout.n.iloc[0]} solved sums stay right, and with other positions blocked {control:.0%}."
    )


def _neurons(neurons: pd.DataFrame) -> str:
    first, effect = neurons.iloc[0], neurons.set_index("name").effect
    explained = ", ".join(f"{first[column]:z.2f} for {variable}" for column, variable in _VARIABLES.items())
    return (
        f"The strongest neuron found at the slot is {first['name']}, with an effect of {first.effect:z.2f} on "
        f"held-out pairs. Its activation's held-out R² is {explained}. The top {neurons.neuron.count()} together have "
        f"an effect of {effect[TOGETHER]:z.2f}, and a random change as large as patching their whole MLPs "
        f"{effect[MATCHED]:z.2f}."
    )


def charts() -> list[interp.charts.Chart]:
    effect = {"effect": "effect (0 base, 1 source)"}
    return [
        interp.charts.Curves(
            x="nodes",
            y="faithfulness",
            references=["random", "other_heads"],
            panels=["carry"],
            limits=None,
            log_x=True,
            title="What the highest-ranked nodes keep of the logit difference, on held-out pairs",
            labels={"random": "random nodes", "other_heads": "the same MLPs, with other heads"},
        ),
        interp.charts.Diagram(
            name="diagram",
            table="diagram",
            value="score",
            panels=["carry"],
            title="The route of each carrying column's digits",
            labels={"score": "integrated-gradients score", "arrow": "path into or out of the main head, by its effect"},
        ),
        interp.charts.Dots(
            name="paths",
            table="paths",
            x="effect",
            y="path",
            panels=["carry"],
            title="Paths into the main head, out of it, and to the logits",
            labels=effect,
        ),
        interp.charts.Dots(
            name="neurons",
            table="neurons",
            x="effect",
            y="name",
            panels=["carry"],
            title="The strongest neurons at the slot, patched on held-out pairs",
            labels=effect,
        ),
        interp.charts.Curves(
            name="responses",
            table="responses",
            x="column_sum",
            y="response",
            hue=["name"],
            panels=["carry"],
            limits=None,
            title="Those neurons' activations, by the sum of the column's two digits",
            labels={"response": "activation (standard deviations)"},
        ),
    ]
