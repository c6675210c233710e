"""By which algorithm does the model add? Test rival hypotheses, in the way that suits its tokenizer.

Where each digit is a token, `direction.py` asks what the carry's direction holds. Where one token holds the whole
answer, `algorithms.py` first has to ask whether there is a carry at all.
"""

from collections.abc import Sequence

import pandas as pd

import interp
from interp.studies.claims import ALGORITHM, CAUSAL, FAILS, HOLDS, KNOWS, UNSURE, Answer, Evidence, Verdict, above
from interp.studies.common.causal import is_trial, shared_sums, unless_too_few
from interp.studies.common.coordinate import COORDINATE_TERM
from interp.studies.common.phrases import RANDOM_CHANGE, listed, percent, span
from interp.studies.common.slopes import LEAST_SHARE
from interp.studies.mechanism import rivals
from interp.studies.mechanism.algorithms import intervene
from interp.studies.mechanism.direction import fit_hypotheses
from interp.studies.mechanism.pushes import NEARLY_ALL, TOO_FEW_TO_FIT, judge_pushes
from interp.studies.mechanism.summary import each_place, judge_accounts, reason_for_doubt, step_layer
from interp.studies.swaps.verdicts import for_every_place

CAPTIONS = {
    "main": "Look for a hypothesis above the broken line, which is the most that any 0-or-1 variable could explain.",
    "thresholds": "Look for a slope on each side of 10, which an amount gives, or for two flat levels, which a bit "
    "gives.",
    "accounts": "Look for a hypothesis that leads in both tests.",
    "dose": "Look for a jump at 10, or a carry in that lifts a column of 9. A steady rise is what any sum of digit "
    "vectors gives.",
    "effect": "Look for the column's sum at which the swapped answers start to carry. The schoolbook puts it at 10, "
    "or at 9 with a carry in.",
    "response": "Look for an S-shaped curve through 0.5, whatever the base's own carry was.",
    "ramps": "Look for whether later layers sharpen the ramp into a step.",
    "last-digits": "Look at the earliest layers where the last digit follows. A model that carries writes the true sum "
    "in both columns of panels, and one that goes by size the nearest number. If the two columns differ, the tens "
    "partly stay as they were.",
    "size": "Look for whether size alone moves the tens, with the last digit unchanged. The two edits together should "
    "give the true sum, or else they miss something that the model uses.",
    "carry": "Look for any attempt that moves most answers, while its control does not. The control is a random change "
    "as large or, for DAS, its untrained start. In the paper preset it is the same training on shuffled targets.",
}
TERMS = COORDINATE_TERM | {
    "Rival hypotheses": "what the projection might hold: the true carry; a lookahead, which ignores any carry in; "
    "three-way (never, maybe, always carries); the column's sum; or the potential, which adds the columns below as a "
    "fraction.",
    "Ramp": "a projection that rises steadily with the column's sum. A step is one that jumps at 10.",
}


@interp.study(topic=CAUSAL, captions=CAPTIONS, terms=TERMS)
@unless_too_few("place", "layer", "hypothesis", "r2", "low", "high")
def run(model: interp.Model, settings: interp.Settings, own_accounts: Sequence[interp.Account] = ()) -> interp.Result:
    """The user's own hypotheses are about the carry's direction, so with them that test is made for any tokenizer."""
    with shared_sums(model, settings) as sums:
        if own_accounts or not sums.one_token:
            return fit_hypotheses(sums, [*interp.ACCOUNTS, *own_accounts])
        tables = intervene(sums)
    tables["carry"] = rivals.with_names(tables["carry"])
    is_partial = is_trial(settings) or len(sums.layers_to_choose_from()) < model.cfg.n_layers
    sentences, table = rivals.findings(tables, is_partial), tables.pop("edits")
    return interp.Result("mechanism", table, sums.meta, tables, rivals.charts(), sentences, rivals.READING)


def has_no_direction(result: interp.Result) -> str:
    return "" if "accounts" in result.tables else "the whole answer is one token, so the rival algorithms are tested"


def has_no_rivals(result: interp.Result) -> str:
    return "the carry's direction is tested in its place" if "accounts" in result.tables else ""


WINS_RULE = (
    "At the layer chosen on other sums, a swap along the mean difference moves most answers, and more than a random "
    "change as large. A hypothesis is ruled out by another that is ahead of it in explaining the projection or in "
    "predicting swaps, and behind in neither. A tie goes to fewer parameters. At each place, "
)


@run.claim(
    "The carry's direction holds the schoolbook carry: one bit, with the incoming carry counted in.",
    rule=f"{WINS_RULE}only that hypothesis is left, and it explains most of the projection.",
    whole_curve=True,
    unless=has_no_direction,
)
def direction_holds_the_schoolbook_carry(result: interp.Result) -> Verdict:
    return for_every_place(result, judge_accounts(result.tables, lambda accounts: accounts.same_as == "carry"))


@run.claim(
    "Along the carry's direction, the state tracks the carrying column, if only as two digit vectors added up would.",
    rule="At the layer chosen on other sums, the column's sum or its carry explains most of the projection on held-out "
    "sums. Each explains much of the other, so this does not say which is held, nor whether the model uses it.",
    whole_curve=True,
    unless=has_no_direction,
)
def state_tracks_the_column(result: interp.Result) -> Verdict:
    rows = result.tables["accounts"].query("hypothesis in ('column-sum', 'carry')")
    verdicts = [
        Verdict(above(both.low.max(), both.high.max(), 0.5), f"{place}: R² {both.r2.max():z.2f}")
        for place, both in rows.groupby("place", sort=False)
    ]
    return for_every_place(result, verdicts)


PUSH_RULE = (
    "Held-out sums, solved or not, all get the same pushes along the carry's mean difference, at the layer chosen on "
    "other sums. Those must flip most carries, and more than random pushes as large do. At each place, "
)


@run.claim(
    "At the layer where a swap works best, the carry's signal is still an amount: among sums on the same side of 10, "
    "one that is nearer to 10 flips at a smaller push. Later layers may make a bit of it.",
    rule=f"{PUSH_RULE}leaving out columns of 8 to 11, the push that flips a carry changes with the column's sum by "
    f"at least {LEAST_SHARE} of what a pure amount would give, and so does the projection. Both are among sums with "
    "the same carry, true and as the model writes it. A bit beside an unread ramp fails the first test, and a bit "
    "whose reader also sees the digits fails the second.",
    whole_curve=True,
    unless=has_no_direction,
)
def carry_acts_as_an_amount(result: interp.Result) -> Verdict:
    return for_every_place(result, judge_pushes(result.tables["pushes"], "slope"))


@run.claim(
    "A column's sum matters beyond what its two digits add up to linearly: the push that flips a carry jumps at 10.",
    rule=f"{PUSH_RULE}with a weight fitted for each value of the two digits, the push that flips a carry still differs "
    f"by at least {LEAST_SHARE} of a mean difference between sums that carry and sums that do not. A bit gives 1, and "
    f"any weighted sum of the digits 0. The pushes must flip {NEARLY_ALL} of the carries, or their limit makes a jump.",
    whole_curve=True,
    unless=has_no_direction,
)
def signal_jumps_at_ten(result: interp.Result) -> Verdict:
    return for_every_place(result, judge_pushes(result.tables["pushes"], "jump"))


@run.claim(
    "Along the carry's direction, a ramp in the column's sum becomes a step at a later layer.",
    rule="At some layer a graded hypothesis explains most of the projection, and is ahead of the best bit and of "
    "every hypothesis with classes. At a later layer, one with classes explains most, and is ahead of the graded ones. "
    "It fails if no layer after the last ramp could be a step, and no layer after the chosen one swaps about as well: "
    "a step could be used there, beside a ramp that is left over.",
    whole_curve=True,
    unless=has_no_direction,
)
def ramp_becomes_a_step(result: interp.Result) -> Verdict:
    verdicts = []
    for place, here in each_place(result.tables):
        rows = here["shapes"]
        ramps, step = rows.layer[rows["shape"] == "ramp"], step_layer(rows)
        if step is not None:
            verdicts.append(Verdict(HOLDS, f"{place}: a ramp from layer {ramps.min()}, and a step at {step}"))
        elif ramps.empty:
            verdicts.append(Verdict(UNSURE, f"{place}: shown to be a ramp at no layer"))
        else:
            could_be = (rows["shape"][rows.layer > ramps.max()] == "undecided").any()
            numbers = f"{place}: a ramp as late as layer {ramps.max()}, and no later step"
            close_layers = result.meta["close_layers"][place]
            untested = [layer for layer in close_layers if layer > here["accounts"].layer.iloc[0]]
            if untested:
                numbers += f", but what moves the answer at layer {untested[-1]} was not tested"
            verdicts.append(Verdict(UNSURE if could_be or untested or reason_for_doubt(here) else FAILS, numbers))
    return for_every_place(result, verdicts)


@state_tracks_the_column.answers(
    KNOWS,
    "Does its state track a column where that column's carry is needed?",
    yes="Just before it writes a digit, its state tracks the column that carries into that digit.",
    no="Along the carry's direction, its state does not track every column's sum or carry.",
)
def about_the_column(result: interp.Result) -> Answer:
    accounts, quote = result.tables["accounts"], Evidence()
    of_sum, of_carry = (
        listed(
            f"{quote.share(f'{name}, {row.place}', row.r2, row.low, row.high, n=row.n)} for the {row.place}"
            for row in accounts[accounts.hypothesis == name].itertuples()
        )
        for name in ("column-sum", "carry")
    )
    return quote.answer(
        f"Of the variance along one direction at layer {quote.fact('layer', span(accounts.layer))}, the column's sum "
        f"explains {of_sum}, and its carry {of_carry}. Adding up any vectors for the two digits would do as much."
    )


def quoted_pushes(quote: Evidence, pushes: pd.DataFrame, measure: str) -> str:
    n = "n_slope" if measure == "slope" else "n"
    return listed(
        quote.score(f"{measure}, {row.place}", row[measure], row[f"{measure}_low"], row[f"{measure}_high"], n=row[n])
        + f" for the {row.place}"
        for _, row in pushes.iterrows()
    )


@carry_acts_as_an_amount.answers(
    ALGORITHM,
    "Is the carry's signal an amount, and not just 0 or 1?",
    yes="At the layer where a swap works best, its carry is still an amount: the nearer a column's sum is to 10, the "
    "easier it is to flip.",
    no="In at least one column, the carry's signal does not act as an amount.",
)
def about_the_slope(result: interp.Result) -> Answer | str:
    pushes, quote = result.tables["pushes"], Evidence()
    if pushes.slope.isna().any():
        return TOO_FEW_TO_FIT
    slopes, layer = quoted_pushes(quote, pushes, "slope"), quote.fact("layer", span(pushes.layer))
    ramps = listed(quote.score(f"slope of the signal, {r.place}", r.ramp, n=r.n_ramp) for r in pushes.itertuples())
    flipped, matched = (
        listed(quote.share(f"{name}, {row.place}", row[column], n=row.n) for _, row in pushes.iterrows())
        for column, name in (("flipped", "carries flipped"), ("matched", RANDOM_CHANGE))
    )
    return quote.answer(
        f"At layer {layer}, pushes along its direction flip {flipped} of carries, and random ones {matched}. Among "
        f"sums on the same side of 10, the push that is needed follows the column's sum with a slope of {slopes}, and "
        f"the signal itself with {ramps}. In theory, a pure amount gives {quote.fact('slope of a pure amount', 1)} and "
        f"a bit {quote.fact('slope of a pure bit', 0)}. Later layers may make a bit of it."
    )


@signal_jumps_at_ten.answers(
    ALGORITHM,
    f"Does the signal jump at 10, by {percent(LEAST_SHARE)} or more of what a bit would?",
    yes="At the layer where a swap works best, the carry's signal jumps as a column reaches 10.",
    no="Where a swap works best, at least one carry's signal has only a small jump at 10, or none.",
)
def about_the_jump(result: interp.Result) -> Answer | str:
    pushes, quote = result.tables["pushes"], Evidence()
    if pushes.jump.isna().any():
        return TOO_FEW_TO_FIT
    return quote.answer(
        f"At layer {quote.fact('layer', span(pushes.layer))}, the push that flips a carry jumps by "
        f"{quoted_pushes(quote, pushes, 'jump')}. In theory, a pure bit gives {quote.fact('jump of a pure bit', 1)} "
        f"and a weighted sum of the digits {quote.fact('jump of a weighted sum of the digits', 0)}."
    )


CARRIES_RULE = (
    "Somewhere, new last digits give the true new sum in most pairs whose carry they flip. At the answer position, "
    "moving the ones column by ten flips the carry alone in most sums, and in more than a random change does. At the "
    "last such layer, moving it part of the way flips columns near 10 {} more often than far ones. It also fails if "
    "neither new last digits nor any swap that was tried moves most carries."
)
NO_CARRY_RULE = (
    " Nowhere do new last digits bring their carry in most pairs, and no swap of the carry that was tried moves most "
    "answers: not the mean difference, nor DAS at rank 16 (in the paper preset, also 1 and 4), at the answer position "
    "or at the second operand."
)


def rival_tables(result: interp.Result) -> rivals.Tables:
    return {**result.tables, "edits": result.table}


@run.claim(
    "It passes a schoolbook carry, one bit, from the ones column into a one-token answer.",
    rule=CARRIES_RULE.format(f"less than {rivals.GRADED_LEAD}"),
    whole_curve=True,
    unless=has_no_rivals,
)
def one_token_has_a_schoolbook_carry(result: interp.Result) -> Verdict:
    return rivals.judge(rival_tables(result))[rivals.SCHOOLBOOK]


@run.claim(
    "It passes the ones column's graded sum, apart from the numbers' size, into a one-token answer.",
    rule=CARRIES_RULE.format(f"at least {rivals.GRADED_LEAD}"),
    whole_curve=True,
    unless=has_no_rivals,
)
def one_token_has_a_graded_column(result: interp.Result) -> Verdict:
    return rivals.judge(rival_tables(result))[rivals.GRADED]


@run.claim(
    "It takes a one-token answer's tens from the numbers' size, and not from a carry of their last digits.",
    rule="At the earliest place where new last digits change most answers' last digit, the sum modulo 100 has an R² "
    "under 0.5, and most answers are the nearest number that ends so. Where the carry stays, more are than under a "
    "random change. The change in size alone moves most answers by ten, and more than a random change where the carry "
    f"stays.{NO_CARRY_RULE}",
    whole_curve=True,
    unless=has_no_rivals,
)
def one_token_goes_by_size(result: interp.Result) -> Verdict:
    return rivals.judge(rival_tables(result))[rivals.SIZE_AND_DIGIT]


@run.claim(
    "It behaves like one look-up of the whole sum: no edit changes the last digit alone until the tens are worked out.",
    rule="The whole state gives most answers the source's. While the sum modulo 100 has an R² under 0.5, new last "
    f"digits change fewer than {rivals.RARELY} of the answers' last digits.{NO_CARRY_RULE} A model whose parts no "
    "linear edit reaches would pass too.",
    whole_curve=True,
    unless=has_no_rivals,
)
def one_token_is_looked_up(result: interp.Result) -> Verdict:
    return rivals.judge(rival_tables(result))[rivals.LOOK_UP]


@one_token_has_a_schoolbook_carry.answers(
    ALGORITHM,
    "Do the last digits pass a carry into a one-token answer?",
    yes="It passes a carry on from the last digits, as the schoolbook does.",
    no="What passes from the last digits to the tens is not, in most sums, the schoolbook's one-bit carry.",
)
def about_the_schoolbook(result: interp.Result) -> Answer:
    return rivals.about_carrying(rival_tables(result))


@one_token_goes_by_size.answers(
    ALGORITHM,
    "Do most answers' tens follow the numbers' size?",
    yes="It combines a rough size of the sum with an exact last digit.",
    no="Its tens do not simply follow the numbers' size.",
)
def about_the_size(result: interp.Result) -> Answer | str:
    return rivals.about_following_the_size(rival_tables(result))
