"""The components that write to the residual stream, and the tables and charts that report on them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd

from interp.engine.checks.sites import sublayers
from interp.models.model import Model
from interp.results.figures.charts import Chart, Dots, Heatmap

SITES = {"embedding": "resid_post", "head": "z", "mlp": "mlp_out"}
"""The site of each kind of component's output."""


class Component(NamedTuple):
    layer: int
    kind: str
    """`embedding`, `head`, `mlp`, the `bias` of an attention layer's output, or the model's `output bias`."""
    head: int | None = None

    def precedes(self, other: "Component") -> bool:
        """Whether this component writes before the other. An MLP follows its block's heads, even in parallel blocks."""
        return (self.layer, self.kind == "mlp") < (other.layer, other.kind == "mlp")

    def __str__(self) -> str:
        """The name in brackets is the one that circuit papers use, which count blocks from 0."""
        if self.kind == "head":
            return f"layer {self.layer}, head {self.head} ({self.layer - 1}.{self.head})"
        if self.kind == "mlp":
            return f"layer {self.layer}, MLP (MLP {self.layer - 1})"
        return f"layer {self.layer}, attention's bias" if self.kind == "bias" else self.kind


def heads_and_mlps(model: Model) -> list[Component]:
    """Every head and MLP of a model, in the order in which they write."""
    sites, found = sublayers(model), []
    for layer in sites["z"]:
        found += [Component(layer, "head", head) for head in range(model.cfg.n_heads)]
        if "mlp_out" in sites:
            found.append(Component(layer, "mlp"))
    return found


def component_table(rows: Iterable[tuple[Component, dict[str, Any]]]) -> pd.DataFrame:
    """A table that starts with `layer`, `component`, `head` and `name`. For other components, `head` is empty."""
    named = [
        {"layer": component.layer, "component": component.kind, "head": component.head, "name": str(component), **more}
        for component, more in rows
    ]
    return pd.DataFrame(named).astype({"head": "Int64"})


def effect_charts(table: pd.DataFrame, title: str) -> list[Chart]:
    """A chart of the components with the largest effects, and a heatmap of the heads."""
    labels = {"effect": "effect (0 as the base, 1 as the source)"}
    largest = table.name[table.effect.abs().nlargest(15).index].tolist()
    charts: list[Chart] = [Dots(x="effect", y="name", where={"name": largest}, title=title, labels=labels)]
    if (table.component == "head").any():
        heads = {"component": ["head"]}
        charts.append(Heatmap(name="heads", y="head", value="effect", where=heads, title=title, labels=labels))
    return charts
