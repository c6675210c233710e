"""Which MLP neurons does the answer need, what does each respond to, and what breaks without them?"""

from collections.abc import Callable
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import (
    ALGORITHM,
    CAUSAL,
    FAILS,
    FROM_WORST_TO_BEST,
    UNSURE,
    USES,
    Answer,
    Evidence,
    Verdict,
    above,
    all_of,
    beats,
    clears,
    weakest,
)
from interp.studies.common.addition import in_several_tokens, pool, solved
from interp.studies.common.causal import (
    FEWEST,
    SplitSums,
    TooFew,
    block_layers,
    shared_sums,
    trial_problems,
    unless_too_few,
)
from interp.studies.common.phrases import listed, percent
from interp.studies.neurons.knockout import CONTROLS, LARGEST_GROUP, digits_at, in_groups, knock_out
from interp.studies.neurons.rules import (
    LARGEST_OTHERS,
    NO_RULE,
    RANDOM_NEURONS,
    RANDOM_WEIGHTS,
    THEY_MATTER,
    find_rules,
    shares_with_a_rule,
)
from interp.studies.neurons.summary import LABELS, charts, counted, findings, rule_and_score

READING = (
    "A neuron matters if setting it alone to its mean lowers the answer's log-odds, on other sums than those that "
    "picked it. Its rule says what its activation depends on, and not how the model uses it. Where earlier digits of "
    "the answer are fed in, a rule must explain what those digits leave. A group is the neurons of one family of "
    "rules at one position. Its controls change the same MLPs' outputs as much, through neurons that were not "
    "shown to matter. Any group of those that matter may lower accuracy, so what is particular to a rule is the part "
    "of the answer that survives. Each digit is scored with the true digits before it fed in."
)
CAPTIONS = {
    "main": "Look for groups whose accuracy falls far below their controls', and for what each leaves standing: the "
    "last digit, or an answer within ten of the true one.",
    "plots": "Look for diagonal stripes, which mean a function of the result; bars, which mean one operand; and "
    "spots, which mean a function of both. The axes are folded and sorted as each neuron's rule takes the operands.",
    "all-plots": "Look for panels with a pattern and no rule: those show what the list of rules lacks.",
    "shares": "Look for whether the neurons that matter follow rules more often than the controls do.",
}
TERMS = {
    "Neuron": "one coordinate of an MLP's hidden layer, after its activation function.",
    "Knock out": "to set some neurons to their mean over many sums, so that they say nothing about this one.",
}
MOSTLY = 0.7


@interp.study(topic=CAUSAL, captions=CAPTIONS, terms=TERMS)
@unless_too_few("layer", "neuron", "rule", "r2")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Rank the neurons on some sums and confirm them on others. Fit their rules, and knock out each rule's neurons."""
    n = trial_problems(settings)
    with shared_sums(model, settings, pool(settings, quick=n or 1800, paper=n or 6000), test_share=0.15) as sums:
        reference = sums.fit[: settings.by_preset(200, 600)]
        screened = rank(sums, reference)
        neurons = screened[screened.confirmed].reset_index(drop=True)
        if neurons.empty:
            raise TooFew(f"None of the {len(screened)} best neurons has an effect that is clear of sampling error.")
        interp.advance_study(0.4)
        fits = find_rules(sums, neurons)
        found = fits["best"]

        own = found[found.neurons == THEY_MATTER][["rule", "family", "best", "r2", "low", "high"]]
        table = neurons.rename(columns={"low": "effect_low", "high": "effect_high"}).drop(columns="confirmed").join(own)
        table["group"] = in_groups(sums, table)
        tables = knock_out(sums, table, reference)

    places = [""] * len(table) if sums.one_token else [f" ({digits_at(sums, at)})" for at in table.position]
    table["name"] = [
        f"layer {k}, neuron {i}{place}" for k, i, place in zip(table.layer, table.neuron, places, strict=True)
    ]
    notes = table[["layer", "neuron", "position", "name"]].assign(note=list(map(rule_and_score, table.itertuples())))
    tables |= {"shares": shares_with_a_rule(found), "plots": notes.merge(fits["plots"]), "screen": screened}
    tables |= {"rules": fits["rules"], "controls": found[found.neurons != THEY_MATTER]}
    meta = {**sums.meta, "n_rules": fits["rules"].rule.nunique(), "n_cells": len(sums.fit) + len(sums.validation)}
    return interp.Result(
        "neurons", table, meta, tables, charts(table, sums.one_token), findings(table, tables, meta), READING
    )


def rank(sums: SplitSums, reference: list[interp.Problem]) -> pd.DataFrame:
    model, settings = sums.model, sums.settings
    if block_layers(settings) == []:
        raise interp.InputError("layer 0 is the embedding, which has no neurons. Add a later layer.")
    choosing = solved(model, settings, reference)
    confirming = solved(model, settings, sums.validation[: settings.by_preset(80, 400)])
    if min(len(choosing), len(confirming)) < FEWEST:
        raise TooFew(
            f"The model solves only {len(choosing)} sums to rank neurons on, and {len(confirming)} to confirm."
        )
    return interp.patching.top_neurons(
        model,
        choosing,
        test=confirming,
        at=list(dict.fromkeys(sums.answer_positions.values())),
        layers=block_layers(settings),
        top=settings.by_preset(160, 400),
        kind="mean",
        reference=reference,
        **settings.format,
    ).table.drop(columns="model")


def with_rules(result: interp.Result) -> list[Any]:
    """The groups whose neurons follow rules, the most damaging first. Their intervals hold for all of them at once."""
    groups = result.tables["knockout"]
    groups = groups[groups.family != NO_RULE].copy()
    for column, prefix in (("accuracy", ""), ("last_digit", "last_digit_"), ("within_ten", "within_ten_")):
        ends = [
            interp.intervals.wilson(rate, n, among=len(groups))
            for rate, n in zip(groups[column], groups.n, strict=True)
        ]
        groups[f"{prefix}low"], groups[f"{prefix}high"] = [low for low, _ in ends], [high for _, high in ends]
    return list(groups.itertuples())


def is_needed(group: Any) -> str:
    """Whether most answers go wrong without a group, and more than under either control."""
    below_controls = [clears(low, group.high) for low in (group.matched_low, group.next_largest_low)]
    return weakest([above(1 - group.high, 1 - group.low, 0.5), *below_controls])


def for_some_group(result: interp.Result, outcome: Callable[[Any], str]) -> tuple[str, Any]:
    """The best outcome that any group gets, and that group."""
    judged = [(outcome(group), group) for group in with_rules(result)]
    return max(judged, key=lambda one: FROM_WORST_TO_BEST.index(one[0]), default=(FAILS, None))


def numbers(group: Any) -> str:
    if group is None:
        return "no neuron that matters follows a rule"
    return (
        f"{counted(group.size)} for {group.group}: accuracy {group.accuracy:.2f}, last digit {group.last_digit:.2f} "
        f"(accuracy under the controls {group.matched:.2f} and {group.next_largest:.2f})"
    )


def shares(result: interp.Result, *controls: str) -> tuple[Any, list[Any], str]:
    """The rows of the neurons that matter and of those controls which have any neurons, and their shares in words."""
    ours, *rows = result.tables["shares"].itertuples()
    rows = [row for row in rows if row.neurons in controls]
    beside = ", ".join(f"{row.neurons.removeprefix('control: ')} {row.share:.2f}" for row in rows)
    return ours, rows, f"{ours.share:.2f} of {ours.n} ({beside or 'no other neurons to compare'})"


@run.claim(
    "Most of the MLP neurons that matter follow a simple rule of the operands or the result.",
    rule="Over half of them have a rule whose held-out R² is over 0.5, and more do than with random weights.",
    whole_curve=True,
)
def neurons_follow_rules(result: interp.Result) -> Verdict:
    ours, (twin,), in_words = shares(result, RANDOM_WEIGHTS)
    return Verdict(weakest([above(ours.low, ours.high, 0.5), clears(ours.low, twin.high)]), in_words)


@run.claim(
    "Neurons that matter follow such rules more often than other neurons do, even large ones.",
    rule="Their share is higher than that of random neurons of the same layers, and of the largest other ones.",
    whole_curve=True,
)
def rules_mark_the_neurons_that_matter(result: interp.Result) -> Verdict:
    ours, others, in_words = shares(result, RANDOM_NEURONS, LARGEST_OTHERS)
    return Verdict(weakest([beats(ours.low, ours.high, row.low, row.high) for row in others] or [UNSURE]), in_words)


@run.claim(
    f"Most answers need some group of at most {LARGEST_GROUP} neurons that follow one family of rules.",
    rule="Without some group, most held-out sums go wrong, and more do than under either control. The intervals hold "
    "for all the groups at once.",
)
def few_neurons_are_needed(result: interp.Result) -> Verdict:
    outcome, group = for_some_group(result, is_needed)
    return Verdict(outcome, numbers(group))


def spares_the_last_digit(group: Any) -> str:
    return weakest([is_needed(group), above(group.last_digit_low, group.last_digit_high, MOSTLY)])


def spares_all_but_the_last_digit(group: Any) -> str:
    return weakest([is_needed(group), above(group.within_ten_low, group.within_ten_high, MOSTLY)])


@run.claim(
    "Some neurons are needed for the last digit alone, and others for the rest of the answer alone.",
    rule=f"Two groups are each needed by most answers. Without one, the last digit stays right in {percent(MOSTLY)}. "
    "Without the other, as many answers stay within ten of the truth.",
    unless=in_several_tokens,
)
def last_digit_has_its_own_neurons(result: interp.Result) -> Verdict:
    found = [for_some_group(result, test) for test in (spares_the_last_digit, spares_all_but_the_last_digit)]
    return all_of(Verdict(outcome, numbers(group)) for outcome, group in found)


@few_neurons_are_needed.answers(
    USES,
    "Do most answers need a few neurons?",
    yes=f"Most of its answers go wrong without one group of at most {LARGEST_GROUP} neurons.",
    no=f"No group of at most {LARGEST_GROUP} neurons that follow a rule was found that most answers need.",
)
def about_the_group(result: interp.Result) -> Answer | str:
    if (group := for_some_group(result, is_needed)[1]) is None:
        return "No neuron that matters follows a rule."
    quote = Evidence()
    left = quote.share("without the group", group.accuracy, group.low, group.high, n=group.n)
    sentence = f"Without {quote.fact('neurons', group.size)} of them, {left} of the answers stay right."
    if pd.notna(group.matched):
        random, largest = (quote.share(LABELS[name], getattr(group, name), n=group.n) for name in CONTROLS)
        sentence += f" A change as large leaves {random} through random neurons, and {largest} through the largest."
    return quote.answer(sentence)


@neurons_follow_rules.answers(
    ALGORITHM,
    "Do the neurons that matter follow simple rules?",
    yes="Most of the neurons that matter respond to one simple thing, such as a range, a residue or a pair of digits.",
    no="Most of the neurons that matter follow none of the simple rules that were tried.",
)
def about_the_rules(result: interp.Result) -> Answer:
    quote, (ours, *controls) = Evidence(), result.tables["shares"].itertuples()
    share = quote.share(THEY_MATTER, ours.share, ours.low, ours.high, n=ours.n)
    beside = [
        f"{quote.share(row.neurons, row.share, n=row.n)} with {row.neurons.removeprefix('control: ')}"
        for row in controls
    ]
    return quote.answer(f"A rule explains most of the activation in {share} of them, and in {listed(beside)}.")
