"""The heads, MLPs and neurons that bring each carry to the slot of the digit that receives it."""

from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import peak, places
from interp.studies.common.causal import Data, TooFew, block_layers, stacked, unless_too_few

_PATTERNS = 4


@unless_too_few("place", "layer", "head", "estimate", "effect")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    if block_layers(settings) == []:
        raise interp.InputError("heads needs a layer above 0, since the embedding has no heads.")
    data = Data.of(model, settings)
    n = settings.pairs or settings.by_preset(24, 200)
    options: dict[str, Any] = {"at": "slot", "layers": block_layers(settings), "seed": settings.seed, **settings.format}
    parts, findings, meta = {}, [], {}
    for place in places(data.pool)[:-1][:2]:
        # One operand digit changes so as to flip this carry, and the answers first differ in the digit it goes to.
        usable = data.usable(interp.digit_pairs(data.test, place, 2 * n, flip_carry=True, seed=settings.seed))
        pairs = usable.pairs[:n]
        heads, neurons = (
            interp.patching.attribute(model, pairs, site=site, top=12, **options) for site in ("z", "post")
        )
        blocks = pd.concat(
            interp.patching.sweep(model, pairs, site=site, **options).table for site in ("attn_out", "mlp_out")
        )
        patterns = _patterns(model, settings, [base for base, _ in pairs], interp.Feature.carry(place).at, heads.table)
        tables = {
            "": heads.table,
            "screen": heads.tables["screen"],
            "neurons": neurons.table,
            "blocks": blocks,
            "patterns": patterns,
        }
        parts[place] = {name: table.assign(carry=f"{place} carry") for name, table in tables.items()}

        agreement = {"heads": heads.meta["agreement"], "neurons": neurons.meta["agreement"]}
        meta[place] = {
            "n": heads.meta["n"],
            "misaligned": usable.misaligned,
            "unsolved": usable.unsolved,
            "agreement": agreement,
        }
        top, mlp = peak(heads.table, "effect"), peak(blocks[blocks.site == "mlp_out"], "effect")
        looks = patterns[patterns["name"] == top["name"]].nlargest(2, "attention").position
        correlation = agreement["heads"]["correlation"]
        findings.append(
            f"For the {place} carry the strongest head is {top['name']} (effect {top.effect:.2f}), attending most to "
            f"{' and '.join(looks)}. The strongest MLP is in layer {mlp.layer} ({mlp.effect:.2f})."
            + (
                ""
                if correlation is None
                else f" On the top heads, the screen correlates {correlation:.2f} with exact patching."
            )
        )
    if not parts:
        raise TooFew("One-digit answers receive no carry.")

    tables = stacked(parts)
    effect = "effect (0 as the base, 1 as the source)"
    labels = {"effect": "patched exactly", "estimate": "attribution estimate", "axis": effect}
    dots: dict[str, Any] = {"x": "effect", "beside": ["estimate"], "y": "name", "panels": ["carry"], "labels": labels}
    charts = [
        interp.charts.Dots(title="The heads with the largest estimates, at the slot", **dots),
        interp.charts.Heatmap(
            name="screen",
            table="screen",
            y="head",
            value="estimate",
            panels=["carry"],
            title="Every head's estimate",
            labels=labels,
        ),
        interp.charts.Curves(
            name="blocks",
            table="blocks",
            y="effect",
            hue=["site"],
            panels=["carry"],
            limits=None,
            title="Patching a layer's attention or MLP at the slot",
            labels={"effect": effect},
        ),
        interp.charts.Heatmap(
            name="patterns",
            table="patterns",
            x="position",
            y="name",
            value="attention",
            panels=["carry"],
            title="Where the top heads attend from the slot",
            labels={"name": ""},
        ),
        interp.charts.Dots(
            name="neurons", table="neurons", title="The neurons with the largest estimates, at the slot", **dots
        ),
    ]
    reading = (
        "The source differs from the base in one operand digit, which flips the carry. A component with a large "
        "effect passes that change on, whether as the carry itself or as the digits that it is made from."
    )
    return interp.Result(
        "heads", tables.pop(""), {"counts": data.counts, "places": meta}, tables, charts, findings, reading
    )


def _patterns(
    model: interp.Model, settings: interp.Settings, problems: list[interp.Problem], at: str, heads: pd.DataFrame
) -> pd.DataFrame:
    """The top heads' attention from the slot to each position, as the mean over the problems."""
    top = heads.head(_PATTERNS)
    acts = interp.capture(model, problems, site="pattern", at=at, layers=top.layer.tolist(), **settings.format)
    rows = []
    for i, problem in enumerate(problems):
        tokens = interp.tokens(model, problem, **settings.format)
        seen = tokens.label[: tokens.position[[at in names.split() for names in tokens.names]].max() + 1]
        for layer, head, name in top[["layer", "head", "name"]].itertuples(index=False):
            weights = acts.layer(layer)[i, head].tolist()
            rows += [(name, layer, head, label, weight) for label, weight in zip(seen, weights, strict=False)]
    table = pd.DataFrame(rows, columns=["name", "layer", "head", "position", "attention"])
    totals = table.groupby(["name", "layer", "head", "position"], sort=False).sum()
    return (totals / len(problems)).reset_index()
