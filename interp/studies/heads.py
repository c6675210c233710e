"""The heads, MLPs and neurons that bring each carry to the slot of the digit that receives it."""

from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import carrying_places, first_written_place, peak
from interp.studies.common.causal import TooFew, block_layers, by_place, slot_of, split_sums, unless_too_few
from interp.studies.common.claims import CAUSAL, Verdict, claim, every_peak_reaches

N_EXACT, N_PATTERNS = 12, 4
READING = (
    "The source differs from the base in one column of the operands, which flips the carry. A component with a large "
    "effect passes that change on, whether as the carry itself or as the digits that it is made from."
)


@unless_too_few("place", "layer", "head", "estimate", "effect")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Flip a carry by the least change, screen every head and neuron at its slot, and patch the best exactly.

    Patch each layer's attention and MLP whole as well, and record where the top heads attend.
    """
    if block_layers(settings) == []:
        raise interp.InputError("heads needs a layer above 0, since the embedding has no heads.")
    sums = split_sums(model, settings)
    if not carrying_places(sums.pool):
        raise TooFew("One-digit answers receive no carry.")
    n = settings.pairs or settings.by_preset(24, 200)
    # The answers must first differ in the digit that receives the carry, so one written before it has to stay.
    is_reversed = first_written_place(settings, sums.pool) == "ones"
    options: dict[str, Any] = {"at": "slot", "layers": block_layers(settings), "seed": settings.seed, **settings.format}

    found: dict[str, dict[str, pd.DataFrame]] = {
        name: {} for name in ("heads", "screen", "neurons", "blocks", "patterns")
    }
    meta = {}
    for place in carrying_places(sums.pool):
        flips = interp.digit_pairs(sums.test, place, 2 * n, flip_carry=True, keep_digit=is_reversed, seed=settings.seed)
        usable = sums.usable(flips)
        pairs = usable.pairs[:n]
        heads = interp.patching.attribute(model, pairs, site="z", top=N_EXACT, **options)
        neurons = interp.patching.attribute(model, pairs, site="post", top=N_EXACT, **options)
        blocks = [interp.patching.sweep(model, pairs, site=site, **options).table for site in ("attn_out", "mlp_out")]
        bases, slot = [base for base, _ in pairs], interp.Feature.carry(place).at

        found["heads"][place], found["screen"][place] = heads.table, heads.tables["screen"]
        found["neurons"][place], found["blocks"][place] = neurons.table, pd.concat(blocks)
        found["patterns"][place] = attention(model, settings, bases, slot, heads.table.head(N_PATTERNS))
        meta[place] = {
            "n": heads.meta["n"],
            "misaligned": usable.misaligned,
            "unsolved": usable.unsolved,
            "agreement": {"heads": heads.meta["agreement"], "neurons": neurons.meta["agreement"]},
        }

    tables = {name: by_place(each).assign(carry=lambda rows: rows.place + " carry") for name, each in found.items()}
    table = tables.pop("heads")
    sentences = findings(table, tables["blocks"], tables["patterns"])
    return interp.Result("heads", table, {"counts": sums.counts, "places": meta}, tables, charts(), sentences, READING)


def attention(
    model: interp.Model, settings: interp.Settings, problems: list[interp.Problem], at: str, heads: pd.DataFrame
) -> pd.DataFrame:
    """These heads' attention from the slot to each position, as the mean over the problems."""
    acts = interp.capture(model, problems, site="pattern", at=at, layers=heads.layer.tolist(), **settings.format)
    rows = []
    for i, problem in enumerate(problems):
        tokens = interp.tokens(model, problem, **settings.format)
        visible = tokens.label[: slot_of(tokens, at).position + 1]
        for layer, head, name in heads[["layer", "head", "name"]].itertuples(index=False):
            weights = acts.layer(layer)[i, head].tolist()
            rows += [(name, layer, head, label, weight) for label, weight in zip(visible, weights, strict=False)]
    table = pd.DataFrame(rows, columns=["name", "layer", "head", "position", "attention"])
    totals = table.groupby(["name", "layer", "head", "position"], sort=False).sum()
    return (totals / len(problems)).reset_index()


def findings(table: pd.DataFrame, blocks: pd.DataFrame, patterns: pd.DataFrame) -> list[str]:
    sentences = []
    for place, heads in table.groupby("place", sort=False):
        top = peak(heads, "effect")
        mlp = peak(blocks[(blocks.place == place) & (blocks.site == "mlp_out")], "effect")
        pattern = patterns[(patterns.place == place) & (patterns["name"] == top["name"])]
        sentence = (
            f"For the {place} carry the strongest head is {top['name']} ({top.layer - 1}.{top['head']} with blocks "
            f"counted from 0; effect {top.effect:.2f}), attending most to "
            f"{' and '.join(pattern.nlargest(2, 'attention').position)}. "
            f"The strongest MLP is in layer {mlp.layer} ({mlp.effect:.2f})."
        )
        if heads.estimate.nunique() > 1 and heads.effect.nunique() > 1:
            correlation = heads.estimate.corr(heads.effect)
            sentence += f" On the top heads, the screen correlates {correlation:.2f} with exact patching."
        sentences.append(sentence)
    return sentences


def charts() -> list[interp.charts.Chart]:
    effect = "effect (0 as the base, 1 as the source)"
    labels = {"effect": "patched exactly", "estimate": "attribution estimate", "axis": effect}
    dots: dict[str, Any] = {"x": "effect", "beside": ["estimate"], "y": "name", "panels": ["carry"], "labels": labels}
    return [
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


@claim(CAUSAL, "One head brings most of each carry.", rule="Patching it alone has an effect above 0.5.")
def one_head_brings_the_carry(result: interp.Result) -> Verdict:
    return every_peak_reaches(0.5, result.table, by="place", column="effect")
