"""The heads, MLPs and neurons that bring each carry to the position that predicts the digit above."""

from collections import defaultdict
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import ALGORITHM, CAUSAL, Answer, Evidence, Verdict, above, all_of, clears, weakest
from interp.studies.common.addition import carrying_places, first_written_place, peak, token_at
from interp.studies.common.causal import SplitSums, TooFew, block_layers, by_place, split_sums, unless_too_few
from interp.studies.common.phrases import RANDOM_CHANGE, listed, percent
from interp.studies.common.selection import at_best_layer, pair_groups

N_EXACT, N_PATTERNS = 12, 4
READING = (
    "The source differs from the base in one column of the operands, which flips the carry. A component with a large "
    "effect passes that change on, whether as the carry itself or as the digits that it is made from."
)
IN_ONE_TOKEN = (
    "One token holds each operand, and one the whole answer. So these heads pass on a change in the operand, and "
    "nothing here is particular to the carry."
)
CAPTIONS = {
    "main": "Look for one head far ahead of the others, by the exact patch and not only by the estimate.",
    "screen": "Look for a few dark cells among many pale ones. These are estimates, which choose the heads to patch "
    "exactly.",
    "blocks": "Look for the first layer whose attention matters, and the MLPs that follow it.",
    "patterns": "Look for attention on the tokens that hold the carrying column's digits.",
    "neurons": "Look for whether a few neurons have most of the effect.",
}


@interp.study(topic=CAUSAL, captions=CAPTIONS)
@unless_too_few("place", "layer", "head", "estimate", "effect")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Flip a carry by the least change, screen every head and neuron where it is used, and patch the best.

    Confirm the top head on other sums. Patch each layer's attention and MLP whole as well, and record where the top
    heads attend.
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

    def flips(problems: list[interp.Problem], place: str) -> interp.patching.Usable:
        pairs = interp.digit_pairs(problems, place, 2 * n, flip_carry=True, keep_digit=is_reversed, seed=settings.seed)
        return sums.usable(pairs)

    found: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    meta = {}
    for place in carrying_places(sums.pool):
        usable = flips(sums.test, place)
        pairs = usable.pairs[:n]
        heads = interp.patching.attribute(model, pairs, site="z", top=N_EXACT, **options)
        neurons = interp.patching.attribute(model, pairs, site="post", top=N_EXACT, **options)
        attn, mlp = (interp.patching.sweep(model, pairs, site=site, **options) for site in ("attn_out", "mlp_out"))
        bases, slot = [base for base, _ in pairs], interp.Feature.carry(place).at

        found["heads"][place], found["screen"][place] = heads.table, heads.tables["screen"]
        found["neurons"][place], found["blocks"][place] = neurons.table, pd.concat([attn.table, mlp.table])
        found["confirmed"][place] = confirm(sums, flips(sums.fit, place).pairs[:n], slot, peak(heads.table, "effect"))
        found["best-mlp"][place] = best_mlp(mlp.tables["pairs"])
        found["patterns"][place] = attention(model, settings, bases, slot, heads.table.head(N_PATTERNS))
        meta[place] = {
            "n": heads.meta["n"],
            "misaligned": usable.misaligned,
            "unsolved": usable.unsolved,
            "agreement": {"heads": heads.meta["agreement"], "neurons": neurons.meta["agreement"]},
        }
        interp.advance_study(1 / len(carrying_places(sums.pool)))

    tables = {name: by_place(each).assign(carry=lambda rows: rows.place + " carry") for name, each in found.items()}
    table = tables.pop("heads")
    sentences = findings(table, tables, sums.one_token)
    return interp.Result("heads", table, {**sums.meta, "places": meta}, tables, charts(), sentences, READING)


def confirm(sums: SplitSums, pairs: list[Any], slot: str, head: Any) -> pd.DataFrame:
    """How often patching one head makes the model write the source's token.

    An `effect` of 0.5 would not show that: a patch that wrecks both answers gets as far.
    """
    model, settings = sums.model, sums.settings
    sources = [source for _, source in pairs]
    bases = [base.prompt(settings.template, answer=source.answer) for base, source in pairs]

    def writes_the_sources(logits: Any, base: interp.Prompt) -> bool:
        tokens = interp.tokens(model, base, **settings.format)
        return bool(logits[-1].argmax() == tokens.id[token_at(tokens, slot).position + 1])

    patch = interp.patching.Replace(
        site="z", layers=int(head.layer), heads=[int(head["head"])], at=slot, source=sources
    )
    variants = {"head": patch, "matched": patch.matched(settings.seed)}
    scores = interp.patching.measure(model, bases, variants, metric=writes_the_sources, at=slot, **settings.format)
    moved = scores.tables["prompts"].groupby("variant").value
    row = {"layer": head.layer, "head": head["head"], "name": head["name"], "n": len(pairs)}
    row |= interp.intervals.rate("moved", moved.get_group("head"), pairs=pairs)
    row |= interp.intervals.rate("matched", moved.get_group("matched"), prefix="matched_", pairs=pairs)
    return pd.DataFrame([row | {"patch_size": scores.table.patch_size[0]}])


def best_mlp(by_pair: pd.DataFrame) -> pd.DataFrame:
    rows, layer, among = at_best_layer(by_pair, by_pair.effect, ["base_group", "pair"])
    effect = interp.intervals.mean("effect", rows.effect, pairs=pair_groups(rows), among=among)
    return pd.DataFrame([{"layer": layer, "n": len(rows)} | effect])


def attention(
    model: interp.Model, settings: interp.Settings, problems: list[interp.Problem], at: str, heads: pd.DataFrame
) -> pd.DataFrame:
    """These heads' mean attention from the position `at` to each position before it."""
    acts = interp.capture(model, problems, site="pattern", at=at, layers=heads.layer.tolist(), **settings.format)
    rows = []
    for i, problem in enumerate(problems):
        tokens = interp.tokens(model, problem, **settings.format)
        visible = tokens.label[: token_at(tokens, at).position + 1]
        for layer, head, name in heads[["layer", "head", "name"]].itertuples(index=False):
            weights = acts.layer(layer)[i, head].tolist()
            rows += [(name, layer, head, label, weight) for label, weight in zip(visible, weights, strict=False)]
    table = pd.DataFrame(rows, columns=["name", "layer", "head", "position", "attention"])
    totals = table.groupby(["name", "layer", "head", "position"], sort=False).sum()
    return (totals / len(problems)).reset_index()


def findings(table: pd.DataFrame, tables: dict[str, pd.DataFrame], one_token: bool) -> list[str]:
    sentences, patterns = [], tables["patterns"]
    for top, mlp in zip(tables["confirmed"].itertuples(), tables["best-mlp"].itertuples(), strict=True):
        heads = table[table.place == top.place]
        pattern = patterns[(patterns.place == top.place) & (patterns["name"] == top.name)]
        sentence = (
            f"Where one operand digit flips the {top.place} carry, the strongest head at the answer position is "
            f"{top.name} ({top.layer - 1}.{top.head} with blocks counted from 0), attending most to "
            f"{' and '.join(pattern.nlargest(2, 'attention').position)}. On {top.n} other pairs, patching it alone "
            f"gives the source's {'whole answer' if one_token else 'digit'} in {percent(top.moved)}, and a random "
            f"change as large in {percent(top.matched)}. The strongest MLP is in layer {mlp.layer} (effect "
            f"{mlp.effect:.2f})."
        )
        if heads.estimate.nunique() > 1 and heads.effect.nunique() > 1:
            correlation = heads.estimate.corr(heads.effect)
            sentence += f" On the top heads, the screen correlates {correlation:.2f} with exact patching."
        sentences.append(sentence)
    return [*sentences, IN_ONE_TOKEN] if one_token else sentences


def charts() -> list[interp.charts.Chart]:
    effect = "effect (0 as the base, 1 as the source)"
    labels = {"effect": "patched exactly", "estimate": "attribution estimate", "axis": effect}
    dots: dict[str, Any] = {"x": "effect", "beside": ["estimate"], "y": "name", "panels": ["carry"], "labels": labels}
    return [
        interp.charts.Dots(title="The heads with the largest estimates, at the answer position", **dots),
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
            title="Patching a layer's attention or MLP at the answer position",
            labels={"effect": effect},
        ),
        interp.charts.Heatmap(
            name="patterns",
            table="patterns",
            x="position",
            y="name",
            value="attention",
            panels=["carry"],
            title="Where the top heads attend from the answer position",
            labels={"name": ""},
        ),
        interp.charts.Dots(
            name="neurons",
            table="neurons",
            title="The neurons with the largest estimates, at the answer position",
            **dots,
        ),
    ]


@run.claim(
    "One head brings each carry to the answer position, or the digits that it is made from.",
    rule="Chosen on some pairs and patched alone on others, it gives most answers the source's token, more than a "
    "random change as large does.",
)
def one_head_brings_the_carry(result: interp.Result) -> Verdict:
    verdicts = []
    for row in result.tables["confirmed"].itertuples():
        outcome = weakest([above(row.low, row.high, 0.5), clears(row.low, row.matched_high)])
        verdicts.append(Verdict(outcome, f"{row.place}: {row.moved:.2f} for {row.name} (matched {row.matched:.2f})"))
    return all_of(verdicts)


@one_head_brings_the_carry.answers(
    ALGORITHM,
    "Does one attention head bring the carry, or its digits?",
    yes="One attention head brings each carry, or its digits, to the digit that takes it.",
    no="Not every carry was found to come through a single attention head.",
)
def about_the_head(result: interp.Result) -> Answer:
    quote, rows = Evidence(), list(result.tables["confirmed"].itertuples())
    each = [
        f"{quote.fact(f'head, {row.place}', f'head {row.head} of layer {row.layer}')} moves "
        f"{quote.share(f'swap of that head, {row.place}', row.moved, row.low, row.high, n=row.n)} ({row.place})"
        for row in rows
    ]
    controls = [quote.share(f"{RANDOM_CHANGE}, {row.place}", row.matched, n=row.n) for row in rows]
    return quote.answer(f"Swapping {', and '.join(each)}. A random change as large moves {listed(controls)}.")
