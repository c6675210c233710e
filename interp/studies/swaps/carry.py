"""Does the model use the carry? Swap it between problems, where the digit that receives it is predicted."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

import interp
from interp.studies.claims import (
    CAUSAL,
    FAILS,
    HOLDS,
    KNOWS,
    UNSURE,
    USES,
    Answer,
    Evidence,
    Verdict,
    above,
    clears,
    weakest,
)
from interp.studies.common.causal import FEWEST, SplitSums, by_place, shared_sums, unless_too_few
from interp.studies.common.phrases import NEAR_TEN, ON_DIGITS, RANDOM_CHANGE, SWAPS, listed, percent, span
from interp.studies.swaps import computed
from interp.studies.swaps.example import worked_example
from interp.studies.swaps.protocol import beside_matched, column_hypotheses, swap_each
from interp.studies.swaps.sizes import sizes_for
from interp.studies.swaps.summary import CAPTIONS, COLUMNS, TERMS, best_swap, on_few_pairs, swap_result
from interp.studies.swaps.verdicts import MOVES_RULE, USED_RULE, each_is_used, for_every_place, moves_the_answer

OWN_CAPTIONS = {
    "lead": "Look for where a swap is high: there the model uses this direction. The probe shows a carry of the "
    "model's own only above the probe on the input digits. All is measured just before the digit that takes the "
    "carry. A swap can be low because the signal is still at other tokens, or because the digit is already decided.",
    "computed": "Look for the layer at which the carry leaves its control, beside the layer at which the swap starts "
    "to work. States that only hold the digits score 0 here.",
}


@interp.study(topic=CAUSAL, captions=CAPTIONS | OWN_CAPTIONS, terms=TERMS)
@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Put the ones and the tens carry through the swap protocol.

    Then try the swap where the carry is a close call, and look for a carry in the layers before the swap works.
    """
    with shared_sums(model, settings) as sums:
        hypotheses, sizes = column_hypotheses(sums), sizes_for(settings)
        at_operand = {place: [f"b.{place}"] for place, one in hypotheses.items() if len(one.positions) > 1}
        if not sums.one_token:
            sums.states(*(at for own in at_operand.values() for at in own))  # in the same pass as the answer's
        swaps, gaps = swap_each(sums, hypotheses, sizes, share=0.85)
        near = {place: near_ten(sums, place, swap.best, sizes.test_pairs) for place, swap in swaps.items()}
        early = {
            place: computed.probe_beyond_the_digits(
                sums, place, [*at_operand.get(place, []), hypotheses[place].feature.at], layer
            )
            for place, swap in swaps.items()
            if (layer := first_working_layer(swap.tables["screen"], swap.rates)) is not None
        }
        interp.advance_study(0.15)

    result = swap_result(sums, hypotheses, swaps, gaps)
    own = {
        name: by_place(each)
        for name, each in {"near-ten": near, "computed": early}.items()
        if any(map(len, each.values()))
    }
    return replace(
        result,
        meta={**result.meta, "worked_example": worked_example(result)},
        tables={**result.tables, **own},
        charts=[*result.charts, *[COMPUTED_CHART] * ("computed" in own)],
        findings=[*result.findings, *findings(own)],
    )


def near_ten(sums: SplitSums, place: str, best: interp.patching.Direction, n: int) -> pd.DataFrame:
    """The best swap, from sources whose column makes 8 to 11: solved ones, and then any. Too few pairs give no row."""
    feature, seed, tables = interp.Feature.carry(place), sums.settings.seed, []
    for name, problems in {"solved": sums.test, "unfiltered": sums.unfiltered}.items():
        sources = [problem for problem in problems if problem.column(place) in NEAR_TEN]
        pairs = interp.feature_pairs(sums.test, feature, n, sources=sources, seed=seed) if sources else []
        if len(pairs) < min(n, FEWEST):
            return pd.DataFrame()
        directions = [best, replace(best.matched(seed), name=f"{best.name}-matched")]
        tables.append(beside_matched(sums.interchange(pairs, feature, directions, best.layers).table, name))
    return pd.concat(tables)


def first_working_layer(screen: pd.DataFrame, tested: pd.DataFrame) -> int | None:
    """The first layer at which a swap moves most answers, in the screen or on the test pairs."""
    rows = pd.concat([screen, tested]).query("direction in ('mean-diff', 'das') and counterfactual > 0.5")
    return None if rows.empty else int(rows.layer.min())


def findings(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    sentences = []
    for place, rows in tables["near-ten"].groupby("place", sort=False) if "near-ten" in tables else ():
        solved, unfiltered = rows.itertuples()
        sentences.append(
            f"Where the source's {place} column makes 8 to 11, the {SWAPS[solved.direction]} moves "
            f"{percent(solved.counterfactual)} of {solved.n} pairs of solved problems, and "
            f"{percent(unfiltered.counterfactual)} of {unfiltered.n} with unfiltered sources. A random change as large "
            f"moves {percent(solved.matched)} of the first."
        )
    return [*sentences, *(computed.findings(tables["computed"]) if "computed" in tables else ())]


COMPUTED_CHART = interp.charts.Curves(
    name="computed",
    table="computed",
    y="r2",
    hue=["target"],
    panels=["panel"],
    limits=(-0.1, 1),
    title="Reading what no weighted sum of the digits gives",
    labels={"r2": "held-out R²"},
)


@run.lead
def readable_versus_used(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves] | None:
    """The study's first chart, cut down to the probe, the swap and their controls. A one-token answer gets none."""
    if result.meta.get("one_token"):
        return None
    curves = result.tables["readable-versus-used"]
    chart = interp.charts.Curves(
        y="rate",
        hue=["signal"],
        panels=["feature"],
        references=["operands"],
        title="Where a probe predicts the carry, and where a swap moves it" + on_few_pairs(curves),
        labels={"rate": "share of problems", "operands": ON_DIGITS},
    )
    columns = ["model", "feature", "signal", "layer", "n", "rate", "low", "high", "operands"]
    return curves[curves.signal != SWAPS["pattern"]][columns], chart


run.headline(best_swap)


@run.claim(
    "Swapping one direction, where the receiving digit is predicted, gives most answers the source's carry. The "
    "direction may hold the column's sum, and not a carry.",
    rule=USED_RULE,
)
def carry_is_used(result: interp.Result) -> Verdict:
    return each_is_used(result)


@run.claim(
    "What the carry's probe reads moves the answer, written along the probe's pattern.",
    rule=f"At the layer chosen on other pairs, {MOVES_RULE}.",
)
def probe_pattern_is_used(result: interp.Result) -> Verdict:
    patterns = result.table[result.table.chosen & (result.table.direction == "pattern")]
    return for_every_place(result, [moves_the_answer(result, row) for row in patterns.itertuples()])


def no_swap_works(result: interp.Result) -> str:
    is_moved = first_working_layer(result.tables["screen"], result.table) is not None
    return "" if is_moved else "no swap that was tried moves most carries"


def for_places_in(rows: pd.DataFrame, result: interp.Result, verdicts: list[Verdict]) -> Verdict:
    """Join the verdicts of a table that may lack a place."""
    lacking = sorted(set(result.table.place) - set(rows.place))
    return for_every_place(result, verdicts + [Verdict(UNSURE, f"{place}: not measured") for place in lacking])


@run.claim(
    "That swap moves most answers even where the source's column makes 8 to 11.",
    rule="Along the direction and at the layer chosen on all column sums, most answers become the counterfactual, "
    "with solved and with unfiltered sources, and more than under a random change as large.",
    unless=no_swap_works,
)
def swap_works_near_ten(result: interp.Result) -> Verdict:
    if (near := result.tables.get("near-ten")) is None:
        return Verdict(UNSURE, "too few such sources")
    verdicts = [
        Verdict(
            weakest([above(row.low, row.high, 0.5), clears(row.low, row.matched_high)]),
            f"{row.place}: {row.counterfactual:.2f} {row.sources} (matched {row.matched:.2f})",
        )
        for row in near.itertuples()
    ]
    return for_places_in(near, result, verdicts)


@run.claim(
    "A carry, beyond any weighted sum of the digits, can be read before the layer at which a swap starts to move it.",
    rule="Weights for the operands' digits are fitted to the carry and to the states, and taken out of both. At the "
    "second operand's digit or at the answer position, at some earlier layer, a ridge regression then reads most of "
    "what is left of the carry on held-out sums, and more than for a carry of relabelled digits. It fails if no such "
    "layer could give most, while a later one does. It holds only at a layer where the swap is shown not to move most "
    "answers. A carry that is held at another token, or that no linear readout finds, would be missed.",
    whole_curve=True,
    unless=no_swap_works,
)
def carry_is_computed_before_use(result: interp.Result) -> Verdict:
    if "computed" not in result.tables:
        return Verdict(UNSURE, "there are too few sums to fit on")
    best, verdicts = computed.best_before_use(result.tables["computed"]), []
    swaps = result.tables["screen"].query("direction == 'mean-diff'").set_index(["place", "layer"])
    for row in best.itertuples():
        is_unused = HOLDS if swaps.high[row.place, row.layer] < 0.5 else UNSURE
        outcome = weakest([above(row.low, row.highest, 0.5), clears(row.low, row.control_high), is_unused])
        controls = f"relabelled {row.control:z.2f}, later {row.later:z.2f}"
        numbers = f"{row.place}: R² {row.r2:z.2f} at {row.position}, layer {row.layer} ({controls})"
        verdicts.append(Verdict(UNSURE if outcome == FAILS and not row.later_low > 0.5 else outcome, numbers))
    return for_places_in(best, result, verdicts)


def quoted_swaps(quote: Evidence, rows: pd.DataFrame, sources: str = "") -> tuple[str, str]:
    """In words: the swap's rate at each place, and its control's."""
    real = [
        quote.share(f"{SWAPS[row.direction]}, {row.place}{sources}", row.counterfactual, row.low, row.high, n=row.n)
        + f" for the {row.place}"
        for row in rows.itertuples()
    ]
    controls = [
        quote.share(f"{RANDOM_CHANGE}, {row.place}{sources}", row.matched, n=row.n) for row in rows.itertuples()
    ]
    return listed(real), listed(controls)


@carry_is_used.answers(
    USES,
    "Does a carry signal decide most answers?",
    yes="In most sums, one direction of its state decides whether a digit takes a carry.",
    no="No direction that was tried passes every test for holding each carry.",
)
def about_the_swap(result: interp.Result) -> Answer:
    best, quote = result.table[result.table.best], Evidence()
    rows = best[["place", "direction"]].merge(result.tables["sources"].query("sources == 'solved'"))
    real, controls = quoted_swaps(quote, rows)
    trained = rows.place[rows.direction == "das"].tolist()
    which = (
        "The directions were" if len(trained) == len(rows) > 1 else f"The direction for the {' and '.join(trained)} was"
    )
    where, what = (
        ("the answer", "it") if result.meta.get("one_token") else ("the digit that takes the carry", "that digit")
    )
    return quote.answer(
        f"Just before {where}, a swap at layer {quote.fact('layer', span(rows.layer))} gives {what} another problem's "
        f"carry in {real}. A random change as large does so in {controls}."
        + f" {which} trained on other problems." * bool(trained)
        + " The rule also needs it to beat rival variables and to spare the other digits, which is not shown."
        * bool(rows.low.min() > 0.5 and each_is_used(result).outcome != HOLDS)
    )


@swap_works_near_ten.answers(
    USES,
    "Does the swap work where the other problem's column makes 8 to 11?",
    yes="A swap moves the carry even where the column's sum is close to 10.",
    no="In at least one column, a swap does not move most carries where the sum is close to 10.",
)
def about_close_calls(result: interp.Result) -> Answer | str:
    if (near := result.tables.get("near-ten")) is None:
        return "There are too few such problems."
    quote = Evidence()
    solved, controls = quoted_swaps(quote, near[near.sources == "solved"])
    any_source = [
        quote.share(f"{SWAPS[row.direction]}, {row.place}, any source", row.counterfactual, row.low, row.high, n=row.n)
        for row in near[near.sources == "unfiltered"].itertuples()
    ]
    return quote.answer(
        f"There it moves {solved}, and a random change {controls}. If the model need not get the other problem right, "
        f"it moves {listed(any_source)}."
    )


@carry_is_computed_before_use.answers(
    KNOWS,
    "Is a carry worked out before the layer that uses it?",
    yes="It holds a carry, and not only the digits, in layers before the one that uses it.",
    no="Before the layer that uses it, at least one carry cannot be read well, beyond what the digits give.",
)
def about_the_timing(result: interp.Result) -> Answer | str:
    if "computed" not in result.tables or (best := computed.best_before_use(result.tables["computed"])).empty:
        return "There are too few sums, or no earlier layer, to look in."
    quote, rows = Evidence(), list(best.itertuples())
    real = [
        quote.score(f"{computed.CARRY}, {r.place}", r.r2, r.low, r.high, n=r.n) + f" for the {r.place}" for r in rows
    ]
    controls = [quote.score(f"{computed.RELABELLED}, {row.place}", row.control, n=row.n) for row in rows]
    later = [quote.score(f"{computed.CARRY}, from that layer on, {row.place}", row.later, n=row.n) for row in rows]
    return quote.answer(
        f"Before layer {quote.fact('first layer at which a swap works', span(best.used_from))}, the part of a carry "
        f"that no weighted sum of the digits gives is read with an R² of at most {listed(real)}. With the digits "
        f"relabelled it is {listed(controls)}. From that layer on, the carry's reaches {listed(later)}."
    )
