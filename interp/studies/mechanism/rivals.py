"""What the tables of `algorithms.py` say of each rival algorithm: verdicts, sentences and charts."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import (
    FAILS,
    FROM_WORST_TO_BEST,
    HOLDS,
    UNSURE,
    Answer,
    Evidence,
    Verdict,
    above,
    clears,
    weakest,
)
from interp.studies.common.addition import peak
from interp.studies.common.phrases import RANDOM_CHANGE, listed, percent, span
from interp.studies.mechanism.algorithms import CARRY, TEN_MORE
from interp.studies.mechanism.last_digits import (
    ALL,
    ANSWER,
    BOTH,
    FLIPS,
    LAST_DIGITS,
    MATCHED,
    NEAREST,
    NEW_DIGIT,
    OPERANDS,
    SIZE,
    STAYS,
    TEN_OFF,
    TRUE_SUM,
    WHOLE_STATE,
)

SCHOOLBOOK, GRADED = "the schoolbook carry", "a graded column sum"
SIZE_AND_DIGIT, LOOK_UP = "a rough size with an exact last digit", "one look-up of the whole sum"
_PLAINLY = {OPERANDS: "the input numbers", ANSWER: "the token before the answer"}
GRADED_LEAD, RARELY = 0.25, 0.2
READING = (
    "The operands' last digits are changed so that the sum moves by 6 to 8, and all that goes with the numbers' size "
    "is held still. A model that carries from the ones column then writes the true new sum. One that combines a rough "
    "size with an exact last digit writes the nearest number that ends so. One that looks the sum up whole has no last "
    "digit to change. Once the tens are worked out, any model writes a near number, so only earlier layers count. All "
    "edits are linear, and are of the ones column: a carry held in another form, or at a place not tried, would be "
    "missed."
)

Tables = Mapping[str, pd.DataFrame]


def rates(tables: Tables, edit: str, outcome: str, pairs: str = ALL) -> pd.DataFrame:
    """One outcome of one edit, at each place that was tried. The earliest layer comes first."""
    edits = tables["edits"]
    rows = edits[(edits.edit == edit) & (edits.outcome == outcome) & (edits.pairs == pairs)]
    return rows.sort_values("layer", kind="stable")


def rate_at(tables: Tables, place: Any, edit: str, outcome: str, pairs: str = ALL) -> Any:
    rows = rates(tables, edit, outcome, pairs)
    return rows[(rows.site == place.site) & (rows.layer == place.layer)].iloc[0]


def before_the_tens(rows: pd.DataFrame) -> pd.DataFrame:
    """The places at whose layer the sum's tens are not yet worked out."""
    return rows[rows.tens_r2 < 0.5]


def earliest_place(tables: Tables) -> Any:
    """The first place before the tens where the edit of the last digits changes most answers' last digit, or None."""
    rows = before_the_tens(rates(tables, LAST_DIGITS, NEW_DIGIT))
    return next(rows[rows.low >= 0.5].itertuples(), None)


def somewhere(rows: pd.DataFrame, column: str, threshold: float = 0.5) -> str:
    """Whether a rate reaches the threshold in some row. To count, it must do so allowing for the number of rows."""
    outcomes = [UNSURE] if rows.empty else []
    for rate, n, high in rows[[column, "n", "high"]].itertuples(index=False):
        outcomes.append(above(interp.intervals.rate("rate", [rate], n=n, among=len(rows))["low"], high, threshold))
    return max(outcomes, key=FROM_WORST_TO_BEST.index)


def negated(outcome: str) -> str:
    return {HOLDS: FAILS, FAILS: HOLDS}.get(outcome, UNSURE)


def carry_swaps(tables: Tables) -> pd.DataFrame:
    return tables["carry"][tables["carry"].feature == CARRY]


def judge(tables: Tables) -> dict[str, Verdict]:
    """The verdict on each rival."""
    true_sums, swaps = rates(tables, LAST_DIGITS, TRUE_SUM, FLIPS), carry_swaps(tables)
    carries, is_swapped = somewhere(true_sums, "rate"), somewhere(swaps, "counterfactual")
    numbers = (
        f"new last digits bring their carry in at most {true_sums.rate.max():.2f}, and a swap of the carry moves at "
        f"most {swaps.counterfactual.max():.2f}"
    )
    # DAS can find a path that the model never takes, so a swap that works casts doubt and refutes nothing.
    no_carry = weakest([negated(carries), HOLDS if is_swapped == FAILS else UNSURE])
    verdicts = {name: Verdict(FAILS if no_carry == HOLDS else UNSURE) for name in (SCHOOLBOOK, GRADED)}
    if carries == HOLDS:
        verdicts |= _bit_or_amount(tables)
    for name, own in {SIZE_AND_DIGIT: _follows_the_size(tables), LOOK_UP: _has_no_parts(tables)}.items():
        verdicts[name] = Verdict(weakest([no_carry, own.outcome]), own.numbers)
    return {
        name: Verdict(one.outcome, "; ".join(filter(None, [one.numbers, numbers]))) for name, one in verdicts.items()
    }


def _bit_or_amount(tables: Tables) -> dict[str, Verdict]:
    """A bit is made from the column's sum, so the last layer at which the carry can be moved decides."""
    added = tables["carry"][tables["carry"].method == TEN_MORE].query("low >= 0.5 and low > control_high")
    if added.empty:
        return {}
    dose = tables["doses"].set_index("layer").loc[added.layer.max()]
    is_graded = above(dose.low, dose.high, GRADED_LEAD)
    numbers = f"at layer {dose.name}, a partial carry flips {dose.near:.2f} of near columns and {dose.far:.2f} of far"
    return {SCHOOLBOOK: Verdict(negated(is_graded), numbers), GRADED: Verdict(is_graded, numbers)}


def _follows_the_size(tables: Tables) -> Verdict:
    if (place := earliest_place(tables)) is None:
        return Verdict(UNSURE, "before the tens are worked out, no edit is shown to change most last digits")
    nearest, size = rate_at(tables, place, LAST_DIGITS, NEAREST), rate_at(tables, place, SIZE, TEN_OFF)
    stays, matched = (rate_at(tables, place, edit, NEAREST, STAYS) for edit in (LAST_DIGITS, MATCHED))
    outcomes = [above(row.low, row.high, 0.5) for row in (nearest, size)] + [clears(stays.low, matched.high)]
    # A carry that is read from the numbers' size would move the tens only where it flips.
    size_stays, size_matched = (rate_at(tables, place, edit, TEN_OFF, STAYS) for edit in (SIZE, MATCHED))
    outcomes.append(clears(size_stays.low, size_matched.high))
    numbers = (
        f"at {place.site}, layer {place.layer}: nearest {nearest.rate:.2f} ({stays.rate:.2f} where the carry stays, "
        f"matched {matched.rate:.2f}), and size alone moves the tens in {size.rate:.2f}"
    )
    return Verdict(weakest(outcomes), numbers)


def _has_no_parts(tables: Tables) -> Verdict:
    parts, whole = before_the_tens(rates(tables, LAST_DIGITS, NEW_DIGIT)), rates(tables, WHOLE_STATE, TRUE_SUM)
    outcome = weakest(
        [negated(somewhere(parts, "rate", RARELY)), HOLDS if somewhere(whole, "rate") == HOLDS else UNSURE]
    )
    numbers = (
        f"before the tens are worked out, the last digit is changed alone in up to {max(parts.rate, default=0):.2f}"
    )
    return Verdict(outcome, f"{numbers} (the whole state moves {whole.rate.max():.2f})")


def about_the_rivals(tables: Tables, is_partial: bool) -> str:
    if is_partial:
        return "No algorithm is named or ruled out, since that takes every layer, and more pairs than a trial has."
    names = {
        outcome: [name for name, one in judge(tables).items() if one.outcome == outcome] for outcome in (HOLDS, UNSURE)
    }
    if names[HOLDS]:
        return f"Of four rival algorithms, the edits of the ones column fit {listed(names[HOLDS])}."
    if names[UNSURE]:
        return (
            f"None of four rival algorithms is named. The edits neither bear out nor rule out {listed(names[UNSURE])}."
        )
    return "The edits fit none of four rival algorithms."


def about_a_place(tables: Tables, place: Any) -> str:
    def share(edit: str, outcome: str, pairs: str = ALL) -> str:
        return f"{percent(rate_at(tables, place, edit, outcome, pairs).rate)}"

    return (
        f"At {place.site} and layer {place.layer}, where the sum modulo 100 has an R² of {place.tens_r2:z.2f}, new "
        f"last digits give {percent(place.rate)} of {place.n} answers the new last digit, and a random change as large "
        f"{share(MATCHED, NEW_DIGIT)}. Where they flip the carry, {share(LAST_DIGITS, TRUE_SUM, FLIPS)} of answers are "
        f"the true new sum and {share(LAST_DIGITS, NEAREST, FLIPS)} the nearest number that ends so. Where they do "
        f"not, those shares are {share(LAST_DIGITS, TRUE_SUM, STAYS)} and {share(LAST_DIGITS, NEAREST, STAYS)}. The "
        f"change in size alone moves {share(SIZE, TEN_OFF)} of answers by ten ({share(SIZE, TEN_OFF, STAYS)} where the "
        f"carry stays), and both together give the true sum in {share(BOTH, TRUE_SUM)}."
    )


def about_carrying(tables: Tables) -> Answer:
    quote, most = Evidence(), peak(rates(tables, LAST_DIGITS, TRUE_SUM, FLIPS), "rate")
    swap = peak(carry_swaps(tables), "counterfactual")
    true_sum = quote.share("new last digits: the true new sum", most.rate, most.low, most.high, n=most.n)
    moved = quote.share("the best swap of the carry", swap.counterfactual, swap.low, swap.high, n=swap.n)
    return quote.answer(
        f"New last digits that should flip the carry give the true new sum in at most {true_sum} of pairs (at "
        f"{_PLAINLY[most.site]}, layer {quote.fact('layer', most.layer)}). The best swap of the carry that was tried "
        f"moves {moved}."
    )


def about_following_the_size(tables: Tables) -> Answer | str:
    if (place := earliest_place(tables)) is None:
        return "Before the tens are worked out, no edit is shown to change most last digits."
    quote = Evidence()

    def share(measure: str, edit: str, outcome: str) -> str:
        row = rate_at(tables, place, edit, outcome)
        return quote.share(measure, row.rate, row.low, row.high, n=row.n)

    return quote.answer(
        f"With new last digits at {_PLAINLY[place.site]} (layer {quote.fact('layer', place.layer)}), "
        f"{share(f'{NEAREST}, with new last digits', LAST_DIGITS, NEAREST)} of answers are the nearest number that "
        f"ends so, and {share(f'{TRUE_SUM}, with new last digits', LAST_DIGITS, TRUE_SUM)} the true new sum. The "
        f"change in size alone moves the tens in {share(f'{TEN_OFF}, with a new size', SIZE, TEN_OFF)}, and a random "
        f"change in {share(RANDOM_CHANGE, MATCHED, TEN_OFF)}."
    )


def about_the_steps(tables: Tables, place: Any) -> str:
    """A carry does not depend on how far the sum moves. A rough size does: at 6, the two answers are nearly as near."""
    rows = tables["trials"].query("site == @place.site and layer == @place.layer")
    rows = rows[rows.edit == LAST_DIGITS]
    is_true, is_close = rows.written == rows.source, (rows.source - rows.base).abs() == 6
    if is_close.all() or not is_close.any():
        return ""
    return (
        f" The last digits alone give the true sum in {percent(is_true[is_close].mean())} of the {is_close.sum()} "
        f"pairs whose sum moves by 6, and in {percent(is_true[~is_close].mean())} of the {(~is_close).sum()} where it "
        "moves by 7 or 8."
    )


def about_the_places(tables: Tables) -> list[str]:
    """At each site, the first layer where the edit changes more last digits than its control does."""
    real, matched = (rates(tables, edit, NEW_DIGIT) for edit in (LAST_DIGITS, MATCHED))
    real = real.merge(matched[["site", "layer", "high"]].rename(columns={"high": "matched_high"}))
    working, sentences = real[real.low > real.matched_high], []
    for site in (OPERANDS, ANSWER):
        if (place := next(working[working.site == site].itertuples(), None)) is None:
            most = peak(real[real.site == site], "rate")
            sentences.append(
                f"At {site}, new last digits are not shown to do more than a random change. At the best of the layers "
                f"tried ({most.layer}), {percent(most.rate)} of {most.n} answers take the new last digit, against "
                f"{percent(rate_at(tables, most, MATCHED, NEW_DIGIT).rate)}."
            )
        else:
            late = " The tens are worked out by then, so this tells no rivals apart." * (place.tens_r2 >= 0.5)
            sentences.append(about_a_place(tables, place) + about_the_steps(tables, place) + late)
    return sentences


def about_the_training(control: pd.DataFrame) -> str:
    if control.empty:
        return "DAS may fail for lack of training, which the paper preset checks."
    each = listed(f"{percent(row.counterfactual)} at layer {row.layer}" for row in control.itertuples())
    return (
        f"With the same training, DAS moves the answer's last digit alone in {each}. Where that is low, and at the "
        "operand, its failure at the carry says little."
    )


def about_the_carry(tables: Tables) -> str:
    swaps, control = carry_swaps(tables), tables["carry"][tables["carry"].feature != CARRY]
    das = swaps[swaps.method == "DAS"]
    where = [
        f"{'the second operand' if position == 'b.ones' else ANSWER} (layer{'s' * (rows.layer.nunique() > 1)} "
        f"{listed(map(str, rows.layer.unique()))})"
        for position, rows in das.groupby("position", sort=False)
    ]
    best = swaps.groupby("method", sort=False).counterfactual.max()
    return (
        f"Moving the ones column by ten at {ANSWER} flips the carry alone in at most {percent(best.iloc[0])} of "
        f"answers, and in {percent(best.iloc[1])} if the change is tripled. The carry was also swapped at "
        f"{listed(where)}, in {span(das.n)} pairs. Its mean difference moves at most "
        f"{percent(best['mean difference'])}, and DAS at rank {listed(map(str, das['rank'].unique()))} at most "
        f"{percent(best['DAS'])} (its control: {percent(das.control.max())}). {about_the_training(control)}"
    )


def findings(tables: Tables, is_partial: bool) -> list[str]:
    sentences = [about_the_rivals(tables, is_partial), *about_the_places(tables), about_the_carry(tables)]
    for dose in tables["doses"].dropna().tail(1).itertuples():
        sentences.append(
            f"At layer {dose.layer}, moving the column part of the way flips the carry in {percent(dose.near)} of sums "
            f"whose column is near 10, and in {percent(dose.far)} of those where it is far. A bit would give equal "
            "shares."
        )
    return sentences


def charts() -> list[interp.charts.Chart]:
    labels = {
        "rate": "share of answers",
        "counterfactual": "moved",
        "control": "control",
        "axis": "share of answers",
    }
    return [
        interp.charts.Curves(
            name="last-digits",
            y="rate",
            where={"edit": [LAST_DIGITS], "pairs": [FLIPS, STAYS], "outcome": [TRUE_SUM, NEAREST, NEW_DIGIT]},
            hue=["outcome"],
            panels=["site", "pairs"],
            title="What the model writes when only the last digits are changed",
            labels=labels,
        ),
        interp.charts.Curves(
            name="size",
            y="rate",
            where={"edit": [SIZE, BOTH], "pairs": [ALL], "outcome": [TRUE_SUM, TEN_OFF]},
            hue=["outcome"],
            panels=["site", "edit"],
            title="What it writes when the size is changed, alone or with the last digits",
            labels=labels,
        ),
        interp.charts.Dots(
            name="carry",
            table="carry",
            x="counterfactual",
            beside=["control"],
            y="attempt",
            title="Every attempt to move the ones carry alone",
            labels=labels,
        ),
    ]


def with_names(carry: pd.DataFrame) -> pd.DataFrame:
    """The table of attempts, with a label for each row of its chart."""

    def name(row: Any) -> str:
        method = f"DAS, rank {row.rank}" if row.method == "DAS" else row.method
        what = "" if row.feature == CARRY else "for comparison, the last digit: "
        return f"{what}{method}, at {'b' if row.position == 'b.ones' else 'the answer'}, layer {row.layer}"

    return carry.assign(attempt=list(map(name, carry.itertuples())))
