"""The findings and the charts of an explanation."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from interp.results.figures.charts import Chart, Curves, Dots, Grid

LARGEST_SHOWN = 8
READ, TESTED = "Read: ", "Tested: "

Tables = Mapping[str, pd.DataFrame]


def quoted(text: object) -> str:
    return f"\N{LEFT DOUBLE QUOTATION MARK}{text}\N{RIGHT DOUBLE QUOTATION MARK}"


def percent(share: float) -> str:
    """A probability, which is never rounded to certainty."""
    return ">99%" if share > 0.99 else "<1%" if share < 0.01 else f"{share:.0%}"


def number(value: float, signed: bool = False) -> str:
    return format(value, "+z.2f" if signed else "z.2f").replace("-", "\N{MINUS SIGN}")


def largest(table: pd.DataFrame) -> pd.DataFrame:
    """The parts with the largest direct effects, in the order in which they write."""
    return table.loc[sorted(table.effect.abs().nlargest(LARGEST_SHOWN).index)]


def findings(table: pd.DataFrame, tables: Tables, meta: Mapping[str, Any]) -> list[str]:
    token, rival = quoted(meta["token"]), quoted(meta["rival"])
    verdict = {None: ".", True: ", which is right.", False: f", and the true answer is {quoted(meta['true_answer'])}."}
    confidence, direct = percent(tables["tokens"].probability.prod()), table.loc[table.effect.idxmax()]
    sentences = [
        f"The model writes {quoted(meta['written'])}, with probability {confidence}{verdict[meta['is_right']]}",
        f"Token {meta['token_number']} of the {'' if meta['explains_written'] else 'true '}answer, {token}, is "
        f"explained against {meta['rival_is']}, {rival}. Their logit difference is {number(meta['logit_diff'])}."
        + " The true tokens before it are fed in, though the model writes others."
        * (not meta["follows_the_model"]),
        READ + _about_the_lens(tables["lens"], meta),
        f"{READ}The largest direct effect for {token} is {number(direct.effect, signed=True)}, from {direct['name']}.",
        TESTED + _about_the_knockouts(table, tables["patches"], meta),
    ]
    return sentences + ([TESTED + _about_the_swaps(tables["swaps"], meta)] if "swaps" in tables else [])


def _about_the_lens(lens: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    token, rival, layer = quoted(meta["token"]), quoted(meta["rival"]), meta["leads_from"]
    if layer is None:
        if meta["logit_diff"] > 0:
            return f"The lens has neither {token} nor {rival} on top at any layer."
        return f"The lens ends with {token} no higher than {rival}."
    own = lens[lens.token == meta["token_number"]]
    if meta["departs_at"] is None:
        was_ahead = (own.logit_diff[own.layer == layer - 1] > 0).any()
        earlier = " Before that, neither is its top token." * bool(was_ahead)
        return f"In the lens, {token} is ahead of {rival} from layer {layer} on.{earlier}"
    on_top = own.layer[own.top_id == meta["rival_id"]]
    departs = f"The lens departs from the true answer at layer {layer}, and prefers {token} from there on."
    if len(on_top):
        return f"{departs} It last has {rival} on top at layer {on_top.max()}."
    return (
        f"{departs} It never has {rival} on top, so the error may have been made earlier, where the lens cannot read."
    )


def _about_the_knockouts(table: pd.DataFrame, patches: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    single = patches[patches.kind.isin(["head", "mlp", "neuron"])]
    row = single.loc[single.logit_diff.idxmin()]
    if row.logit_diff >= meta["logit_diff"]:
        return f"None of the {len(single)} strongest knockouts lowers the logit difference."
    control = "" if pd.isna(row.matched_logit_diff) else f" Its control gives {number(row.matched_logit_diff)}."
    return (
        f"Without {row['name']}, the logit difference is {number(row.logit_diff)}, and the model "
        f"{'writes' if row.changed else 'still writes'} {quoted(row.writes)}.{control}"
    )


def _about_the_swaps(swaps: pd.DataFrame, meta: Mapping[str, Any]) -> str:
    """The layer is that of half the change. Where the sign flips says little, since any noise flips a near tie."""
    start, end = meta["logit_diff"], swaps.logit_diff.iloc[-1]
    sentence = f"Swapping in the state of {quoted(meta['source'])} takes the logit difference to {number(end)}."
    stays_past_half = (swaps.logit_diff < (start + end) / 2)[::-1].cummin()[::-1]
    if end >= start:
        return sentence
    first = swaps[stays_past_half].iloc[0]
    return (
        f"{sentence} Over half of that change is there from layer {first.layer:.0f} on, where the swap gives "
        f"{number(first.logit_diff)} and its control {number(first.matched)}."
    )


def charts(table: pd.DataFrame, tables: Tables, meta: Mapping[str, Any]) -> list[Chart]:
    token, rival, prompt = quoted(meta["token"]), quoted(meta["rival"]), quoted(meta["prompt"][-40:])
    difference = f"logit of {token} less that of {rival}"
    labels = {"effect": "direct effect (read)", "knockout": "fall when knocked out (tested)", "axis": difference}
    rows = {"name": largest(table)["name"].tolist()}
    found: list[Chart] = [
        Dots(
            x="effect",
            beside=["knockout"],
            y="name",
            where=rows,
            title=f"What writes the answer to {prompt}",
            labels=labels,
        ),
        Curves(
            name="lens",
            table="lens",
            y="rank",
            hue=["name"],
            references=["rival_rank"],
            log=True,
            title=f"The lens on {prompt}",
            labels={"rival_rank": f"the rival: {meta['rival']}", "rank": "rank in the lens"},
        ),
    ]
    if "swaps" in tables:
        labels = {"logit_diff": "logit difference", "matched": "control: a random change as large"}
        title = f"Swapping in the state of {quoted(meta['source'][-40:])}"
        found.append(
            Curves(
                name="swaps",
                table="swaps",
                y="logit_diff",
                references=["matched"],
                limits=None,
                title=title,
                labels=labels,
            )
        )
    if "plots" in tables:
        labels, title = {"x": "a's digit", "y": "b's digit"}, f"Operand plots around {prompt}"
        found.append(
            Grid(
                name="plots",
                table="plots",
                x="x",
                y="y",
                value="activation",
                panels=["name", "place"],
                title=title,
                labels=labels,
            )
        )
    return found
