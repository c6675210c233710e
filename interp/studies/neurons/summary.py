"""The findings and the charts of the study `neurons`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.common.phrases import layer_span, listed, percent, with_interval
from interp.studies.neurons.rules import NO_RULE

LABELS = {
    "accuracy": "whole answer right",
    "last_digit": "last digit right",
    "within_ten": "within ten of the answer",
    "matched": "control: random neurons, as large",
    "next_largest": "control: the largest other neurons, as large",
    "axis": "share of solved held-out sums",
}
_GROUPS_IN_WORDS, _RULES_IN_WORDS, _EXAMPLES = 5, 4, 12


def findings(table: pd.DataFrame, tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[str]:
    ours, *controls = tables["shares"].itertuples()
    beside = listed(f"{percent(1 - row.share)} with {row.neurons.removeprefix('control: ')}" for row in controls)
    counts = table.rule[table.rule != NO_RULE].value_counts().head(_RULES_IN_WORDS)
    commonest = [f"“{rule}” ({n}, at {layer_span(table.layer[table.rule == rule])})" for rule, n in counts.items()]
    strongest, distinct = table.iloc[0], len(table.drop_duplicates(["layer", "neuron"]))
    repeats = f" A neuron counts once at each position, and {distinct} are distinct." * (distinct < len(table))
    return [
        f"Of the {len(tables['screen'])} neurons picked by attribution or size, {len(table)} lower the answer's "
        f"log-odds when knocked out alone, on {strongest.n} other sums.{repeats} The strongest is "
        f"{strongest['name']}, which lowers them by {strongest.effect:.2f}. Its rule: {rule_and_score(strongest)}.",
        f"{percent(1 - ours.share)} of those match none of {meta['n_rules']} rules, beside {beside}. A match needs a "
        "held-out R² over 0.5." + (f" The commonest rules are {listed(commonest)}." if commonest else ""),
        *(about_a_group(row, meta["one_token"]) for row in tables["knockout"].head(_GROUPS_IN_WORDS).itertuples()),
    ]


def rule_and_score(neuron: Any) -> str:
    if neuron.rule != NO_RULE:
        return f"{neuron.rule} (R²\N{NO-BREAK SPACE}{neuron.r2:.2f})"
    return "no rule" if pd.isna(neuron.r2) else f"no rule (best R²\N{NO-BREAK SPACE}{neuron.r2:z.2f})"


def about_a_group(row: Any, one_token: bool) -> str:
    sentences = [
        f"Without the {counted(row.size)} for “{row.group}” ({layer_span(row.layers.split())}), "
        f"{with_interval(row.accuracy, row.low, row.high)} of {row.n} held-out sums stay right."
    ]
    if one_token:
        sentences.append(
            f"The last digit is right in {percent(row.last_digit)}, and the answer is within ten in "
            f"{percent(row.within_ten)}."
        )
    elif row.errors:
        sentences.append(f"In {percent(row.off_by_one)} of the {row.errors} errors, one digit is off by one.")
    if pd.isna(row.matched):
        sentences.append("There is no control, since no other neuron there has any output.")
    else:
        sentences.append(
            f"The controls leave {percent(row.matched)} (random neurons) and {percent(row.next_largest)} (the largest "
            "others)."
        )
    return " ".join(sentences)


def counted(n: int) -> str:
    return "one neuron" if n == 1 else f"{n} neurons"


def charts(table: pd.DataFrame, one_token: bool) -> list[interp.charts.Chart]:
    knockout = interp.charts.Dots(
        table="knockout",
        x="accuracy",
        beside=[*["last_digit", "within_ten"] * one_token, "matched", "next_largest"],
        y="group",
        title="Knocking out the neurons of one family of rules",
        labels=LABELS,
    )
    every_plot = interp.charts.Grid(
        name="all-plots",
        table="plots",
        x="x",
        y="y",
        value="activation",
        panels=["name"],
        note="note",
        title="Every neuron that matters, over the two operands",
    )
    examples = table[table.rule != NO_RULE].drop_duplicates("rule")["name"].head(_EXAMPLES).tolist()
    title = "The strongest neuron of each rule, over the two operands"
    strongest = replace(every_plot, name="plots", where={"name": examples}, title=title)
    shares = interp.charts.Dots(
        name="shares", table="shares", x="share", y="neurons", title="The share of neurons that follow a rule"
    )
    return [knockout, *[strongest] * bool(examples), shares, every_plot]
