"""Does the model use the borrow? The carry's protocol on subtraction, and each one's direction on the other."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import CAUSAL, HOLDS, UNSURE, Verdict, above, clears, weakest
from interp.studies.common.addition import inability, pool
from interp.studies.common.causal import (
    SplitSums,
    TooFew,
    by_place,
    column_features,
    shared_sums,
    split_sums,
    trial_problems,
    unless_too_few,
)
from interp.studies.common.coordinate import Coordinate, fit_coordinate
from interp.studies.common.phrases import percent
from interp.studies.common.screening import differing, mean_difference
from interp.studies.swaps.protocol import column_hypotheses, swap_each
from interp.studies.swaps.sizes import sizes_for
from interp.studies.swaps.summary import CAPTIONS, COLUMNS, TERMS, best_swap, swap_result
from interp.studies.swaps.verdicts import USED_RULE, each_is_used, for_every_place

OF_DIGITS = "the same digits in sums, full size"
OWN_CAPTIONS = {
    "exchange": "Look for bars as high along the other operation's direction as along the feature's own. Low ones are "
    "expected of any states that hold the two digits, and then the direction of the same digits in sums works.",
}
OWN_TERMS = {
    "Borrow": "subtraction's carry: the 1 that a column takes from the next one up.",
}


@interp.study(topic=CAUSAL, captions=CAPTIONS | OWN_CAPTIONS, terms=TERMS | OWN_TERMS)
@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Put the ones and the tens borrow through the swap protocol, and then exchange directions with the carry."""
    with solved_subtractions(model, settings) as differences:
        hypotheses, sizes = column_hypotheses(differences), sizes_for(settings)
        swaps, gaps = swap_each(differences, hypotheses, sizes, share=0.8)
        result = swap_result(differences, hypotheses, swaps, gaps)
        features = {place: hypotheses[place].feature for place in swaps}
        borrows = {
            place: fit_coordinate(differences, feature, mean_difference(differences, feature).layer)
            for place, feature in features.items()
        }
        try:
            table = with_the_carry(differences, borrows, sizes.test_pairs)
        except TooFew as reason:
            return replace(result, findings=[*result.findings, f"The borrow is not compared with the carry. {reason}"])
    sentences = [about_the_exchange(rows) for _, rows in table.groupby("feature", sort=False)]
    tables = {**result.tables, "exchange": table}
    return replace(result, tables=tables, charts=[*result.charts, CHART], findings=[*result.findings, *sentences])


@contextmanager
def solved_subtractions(model: interp.Model, settings: interp.Settings) -> Iterator[SplitSums]:
    few = trial_problems(settings)
    if settings.own_problems and not any(p.op == "-" and p.answer >= 0 for p in settings.own_problems):
        raise TooFew("None of your problems is a subtraction with an answer of 0 or more.")
    problems = pool(replace(settings, op="-"), quick=few or 1000, paper=few or 2500)
    if not fits_the_template(problems[0], settings):
        raise TooFew("The template cannot write subtractions. One with {a}{op}{b} can.")
    with ExitStack() as stack:
        try:
            differences = stack.enter_context(shared_sums(model, settings, problems))
        except TooFew as reason:  # say whether the trouble is with subtraction alone
            as_sums = [replace(problem, op="+") for problem in problems[:50]]
            if fits_the_template(as_sums[0], settings) and (also := inability(model, settings, as_sums)):
                raise TooFew(f"{reason} {also}") from reason
            raise
        yield differences


def fits_the_template(problem: interp.Problem, settings: interp.Settings) -> bool:
    try:
        problem.prompt(settings.template)
    except interp.InputError:
        return False
    return True


def with_the_carry(differences: SplitSums, borrows: Mapping[str, Coordinate], n_pairs: int) -> pd.DataFrame:
    """At each place, the borrow swapped along the carry's direction, and the reverse, at the borrow's layer."""
    settings = differences.settings
    if settings.own_problems and all(problem.op != "+" for problem in settings.own_problems):
        raise TooFew("None of your problems is a sum.")
    if not fits_the_template(replace(differences.pool[0], op="+"), settings):
        raise TooFew("The template cannot write sums.")
    tested = {problem.group for problem in differences.test}
    few = trial_problems(settings)
    additions = pool(replace(settings, op="+"), quick=few or 600, paper=few or 2500)
    if not (others := [problem for problem in additions if problem.group not in tested]):
        raise TooFew("Every sum has the operands of a subtraction that is tested.")
    sums = split_sums(differences.model, settings, others)
    tables = {}
    for place, feature in column_features(sums).items():
        if (borrow := borrows.get(place)) and len(set(map(feature.value, sums.fit))) > 1:
            carry = fit_coordinate(sums, feature, borrow.layer)
            # The dull explanation of a borrow's direction is that it is made of the digits' vectors, as sums have them.
            as_if = replace(feature, value=partial(would_borrow, place=place))
            of_digits = fit_coordinate(sums, as_if, borrow.layer) if len(set(map(as_if.value, sums.fit))) > 1 else None
            both_ways = [
                exchange(differences, borrow, carry, n_pairs, of_digits),
                exchange(sums, carry, borrow, n_pairs),
            ]
            tables[place] = pd.concat(both_ways)
    if not tables:
        raise TooFew("At no place do both vary.")
    return by_place(tables)


def would_borrow(problem: interp.Problem, place: str) -> int:
    """Whether this place would borrow if the problem's second operand were subtracted from its first."""
    unit = 10 ** (interp.PLACES.index(place) + 1)
    return int(problem.a % unit < problem.b % unit)


def exchange(
    problems: SplitSums, own: Coordinate, other: Coordinate, n_pairs: int, of_digits: Coordinate | None = None
) -> pd.DataFrame:
    """Swap a feature along the other operation's direction, beside its own.

    A swap along a direction in which the states hardly differ is tiny, and its having no effect says little. So the
    difference is also read along the feature's own direction and written along the other's, with either sign.
    """
    ours, theirs = own.direction.select([own.layer]), other.direction.select([own.layer])
    directions = [
        replace(ours, name="own"),
        replace(theirs, name="other"),
        replace(theirs, name="other, full size", reader=ours.basis),
        replace(theirs, name="other, full size, reversed", reader=-ours.basis),
        ours.matched(problems.settings.seed),
    ]
    if of_digits:
        directions.append(replace(of_digits.direction.select([own.layer]), name=OF_DIGITS, reader=ours.basis))
    unseen = [problem for problem in problems.test if problem.group not in theirs.fitted_on]
    pairs = problems.pairs(unseen, own.feature, n_pairs)
    table = problems.interchange(differing(pairs, own.feature), own.feature, directions).table
    return table.assign(other=other.feature.name, cosine=float((ours.basis * theirs.basis).sum()))


def about_the_exchange(rows: pd.DataFrame) -> str:
    by_name = rows.set_index("direction")
    moved, other = by_name.counterfactual, by_name.loc["other"]
    return (
        f"At layer {other.layer}, a swap along the {other['other']}'s direction moves the {other.feature} in "
        f"{percent(moved['other'])} of {other.n} pairs, and one along its own in {percent(moved['own'])} (cosine "
        f"{other.cosine:.2f}). Written along the other's at the size of its own, it moves "
        f"{percent(moved['other, full size'])} with a carry standing for a borrow, and "
        f"{percent(moved['other, full size, reversed'])} with a carry standing for none. A random change as large "
        f"moves {percent(moved['matched'])}."
    ) + (
        f" Along the direction that the same digits have in sums, at that size, it moves {percent(moved[OF_DIGITS])}."
        if OF_DIGITS in moved
        else ""
    )


CHART = interp.charts.Bars(
    name="exchange",
    table="exchange",
    x="feature",
    y="counterfactual",
    hue=["direction"],
    title="The carry along the borrow's direction, and the reverse",
    labels={"counterfactual": "becomes the counterfactual", "feature": ""},
)


@run.claim(
    "Swapping one direction, where the lending digit is predicted, gives most answers the source's borrow. The "
    "direction may hold the column's difference, and not a borrow.",
    rule=USED_RULE,
)
def borrow_is_used(result: interp.Result) -> Verdict:
    return each_is_used(result)


@run.claim(
    "The carry's mean difference also moves the borrow, and the reverse.",
    rule="At each place and both ways round, a swap along the other's mean difference moves most answers, and more "
    "than a random patch. It is judged at the layer chosen for the borrow, if a swap along the feature's own moves "
    "most answers there. A sum and a difference of any digit vectors point different ways, so a failure alone does "
    "not show that the borrow has a direction of its own.",
)
def one_direction_serves_both(result: interp.Result) -> Verdict:
    if "exchange" not in result.tables:
        return Verdict(UNSURE, "the carry could not be measured")
    table = result.tables["exchange"]
    verdicts = [_other_direction_serves(name, rows) for name, rows in table.groupby("feature", sort=False)]
    uncompared = sorted(set(result.table.place) - set(table.place))
    return for_every_place(result, verdicts + [Verdict(UNSURE, f"{place}: too few pairs") for place in uncompared])


def _other_direction_serves(feature: Any, rows: pd.DataFrame) -> Verdict:
    own, other, matched = (rows[rows.direction == name].iloc[0] for name in ("own", "other", "matched"))
    outcome = weakest([above(other.low, other.high, 0.5), clears(other.low, matched.high)])
    numbers = f"{feature}: {other.counterfactual:.2f} (own {own.counterfactual:.2f}, cosine {other.cosine:.2f})"
    return Verdict(outcome if above(own.low, own.high, 0.5) == HOLDS else UNSURE, numbers)


@run.claim(
    "The borrow has a direction of its own, which is neither the carry's nor that of the same digits in sums. It may "
    "hold the column's difference, and not a borrow.",
    rule="At each place, at the borrow's layer, swaps of the borrow and of the carry each move most answers along "
    "their own mean difference. Written at that size along the carry's, with either sign, the borrow's does not. Nor "
    "does it along the mean difference between sums whose digits would borrow and sums whose digits would not, which "
    "is the borrow's direction if states only hold the digits.",
)
def borrow_has_its_own_direction(result: interp.Result) -> Verdict:
    if "exchange" not in result.tables:
        return Verdict(UNSURE, "the carry could not be measured")
    verdicts = []
    for place in result.table.place.unique():
        both_ways = result.tables["exchange"].query("place == @place").set_index("direction")
        rows = both_ways[both_ways.feature.str.endswith("borrow")]
        if OF_DIGITS not in rows.index:
            verdicts.append(Verdict(UNSURE, f"{place}: too few pairs"))
            continue
        own, rivals = rows.loc["own"], rows[rows.index.str.contains("full size")]
        outcome = above(1 - rivals.high.max(), 1 - rivals.low.max(), 0.5)
        each = ", ".join(f"{name} {rate:.2f}" for name, rate in rivals.counterfactual.items())
        numbers = f"{place}: own {own.counterfactual:.2f}, {each}"
        verdicts.append(Verdict(outcome if (both_ways.low["own"] > 0.5).all() else UNSURE, numbers))
    return for_every_place(result, verdicts)


run.headline(best_swap)
