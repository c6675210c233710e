"""Why does the model get a sum wrong? Sort its mistakes, and then look for them in its states.

Where each digit is a token, `carry_errors.py` looks in the carry. Where one token holds the whole answer,
`code_errors.py` looks in the answer's size and residues.
"""

from dataclasses import replace

import interp
from interp.studies.claims import CAUSAL, ERRS, HOLDS, UNSURE, Answer, Evidence, Verdict, above, beats, clears, weakest
from interp.studies.common.addition import (
    answer_positions,
    in_one_token,
    in_several_tokens,
    is_one_token,
    numbers_written,
    solved,
    with_caveat,
)
from interp.studies.common.causal import (
    FEWEST,
    SplitSums,
    TooFew,
    not_measured,
    pool_for_pairs,
    shared_sums,
    unless_too_few,
)
from interp.studies.common.code import CODE_TERM
from interp.studies.common.coordinate import COORDINATE_TERM
from interp.studies.common.phrases import span
from interp.studies.errors import mistakes
from interp.studies.errors.carry_errors import explain_by_the_carry
from interp.studies.errors.code_errors import OTHER_PARTS, OWN_PART, RANDOM, explain_by_the_code
from interp.studies.errors.readout import RIVALS
from interp.studies.tested import TESTED_SUMS, Tested, tested_sums

COLUMNS = ("condition", "n", "mended", "kept")
NO_ERRORS = Verdict(UNSURE, f"fewer than {FEWEST} wrong answers")
CAPTIONS = {
    "main": "Look for the true carry fixing many wrong answers and keeping the right ones, where the wrong carry and "
    "a random change do not.",
    "column-sums": "Look for a peak around 9 and 10, where the carry is a close call.",
    "kinds": "Look for the share of missed and spurious carries beside the other kinds.",
    "forecast": "Look for a predictor from the model's states ahead of those that see only the operands. The one that "
    "is given the true carry is no fair rival.",
    "sizes": "Look for errors of exactly 10 or 100, which leave the last digit right.",
    "readout": "Look for a layer where the readout passes the model's own answers. If the readout that is fitted on "
    "those answers does too, the gain needs no true labels.",
    "parts": "Look for errors that are fixed by their own part of the code, and not by the others.",
}
TERMS = (
    COORDINATE_TERM
    | CODE_TERM
    | {
        "Cascade": "a column that makes 9, and so carries only if a carry comes into it.",
        "AUC": "the chance that a wrong answer scores as more suspect than a right one. 0.5 is guessing.",
    }
)


@interp.study(topic=CAUSAL, captions=CAPTIONS, terms=TERMS)
@unless_too_few(*COLUMNS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Sort the wrong answers of the whole pool, and explain those that are held out."""
    problems = pool_for_pairs(settings)
    one_token = is_one_token(answer_positions(model, settings, problems))
    test_share = 0.3 if one_token else 0.5  # a readout needs more to fit on
    with shared_sums(model, settings, problems, test_share) as sums:
        written = written_answers(sums)
        interp.advance_study(0.25)
        try:
            found = explain_by_the_code(sums, written) if one_token else explain_by_the_carry(sums, written)
        except TooFew as reason:  # the mistakes can still be sorted
            found = not_measured(reason, COLUMNS)

    tables = mistakes.sort_mistakes(written, settings.template, one_token) | dict(found.tables)
    tables[TESTED_SUMS] = tested_sums(settings, (Tested(problem, number) for problem, number in written.items()))
    if "problems" in tables:
        tables["problems"] = tables["problems"].merge(tables["mistakes"][["problem", "kind"]], how="left")
    sentences = [*mistakes.findings(tables, one_token), *found.findings]
    if left_out := len(sums.pool) - len(written):
        sentences.append(f"{left_out} sums are left out, since their true answer is written in unexpected tokens.")
    charts = [*found.charts, *mistakes.charts(tables, one_token)]
    result = replace(found, meta={**sums.meta, **found.meta}, tables=tables, charts=charts, findings=sentences)
    return with_caveat(model, settings, result)


def written_answers(sums: SplitSums) -> dict[interp.Problem, int | None]:
    """The number that the model writes for each sum, less the right answers that come in unexpected tokens."""
    right = {*sums.test, *solved(sums.model, sums.settings, [*sums.fit, *sums.validation])}
    decoded = numbers_written(sums.model, sums.settings, [problem for problem in sums.pool if problem not in right])
    return {p: decoded.get(p, p.answer) for p in sums.pool if decoded.get(p) != p.answer}


@run.claim(
    "Most wrong answers are one carry off.",
    rule="In most wrong answers the first wrong token is what the other carry would give. That is commoner than a "
    "digit which is one off in a way that no carry explains. This sorts the answers, and does not show that the model "
    "has a carry: an estimate of size that gives the lower columns too little weight errs in the same way.",
    by_layer=False,
)
def errors_are_one_carry_off(result: interp.Result) -> Verdict:
    wrong = result.tables["mistakes"]
    if len(wrong) < FEWEST:
        return NO_ERRORS
    share, low, high = mistakes.share_of(wrong, wrong.kind.isin([mistakes.MISSED, mistakes.SPURIOUS])).values()
    control, _, control_high = mistakes.share_of(wrong, wrong.off_by_one).values()
    outcome = weakest([above(low, high, 0.5), clears(low, control_high)])
    return Verdict(outcome, f"{share:.2f} of {len(wrong)} (otherwise one off: {control:.2f})")


@run.claim(
    "The model's states tell which answers are wrong better than the operands do.",
    rule="On held-out sums, a linear probe on the states where the carries are used, or the projection's nearness to "
    "its midpoint, has a higher AUC than both a linear probe and a random forest on the operands' digits, column sums "
    "and carries.",
    unless=in_one_token,
)
def states_predict_errors(result: interp.Result) -> Verdict:
    if "forecast" not in result.tables:
        return Verdict(UNSURE, "too few wrong answers")
    rows = result.tables["forecast"].set_index("predictor")
    ours, operands = rows.loc[["state", "coordinate"]], rows.auc["state"] - rows.lead["state"]
    numbers = (
        f"AUC {rows.auc['state']:.2f} (probe), {rows.auc['coordinate']:.2f} (projection), {operands:.2f} (operands)"
    )
    return Verdict(beats(ours.lead_low.max(), ours.lead_high.max(), 0, 0), numbers)


@run.claim(
    "Writing the true carry along the carry's direction fixes most wrong answers.",
    rule="On held-out sums it fixes most wrong answers, more than the wrong carry or a random change as large "
    "does, and keeps 0.9 of the right ones.",
    unless=in_one_token,
)
def true_carry_mends_errors(result: interp.Result) -> Verdict:
    rows = result.table.set_index("condition")
    true, controls = rows.loc["true-carry"], rows.loc[["wrong-carry", "random"]]
    if true.n_wrong < FEWEST:
        return NO_ERRORS
    fixes = weakest([above(true.low, true.high, 0.5), clears(true.low, controls.high.max())])
    outcome = weakest([fixes, above(true.kept_low, true.kept_high, 0.9)])
    numbers = (
        f"fixed {true.mended:.2f} of {true.n_wrong:.0f} (random {rows.mended['random']:.2f}), kept {true.kept:.2f}"
    )
    if result.meta["untested_places"] and outcome != HOLDS:
        return Verdict(UNSURE, f"{numbers}, but not every carry could be set")
    return Verdict(outcome, numbers)


@run.claim(
    "Some carry errors are already in the carry's projection, at the layer where the swap works.",
    rule="A held-out sum with a missed or spurious carry gives its projection to other sums with the same column sum "
    "and carry in. The share of those that get the carry wrong is higher by 0.1 or more than with the projection of "
    "such a sum that is solved. If later layers add noise too, that rise is less than the share of errors that are in "
    "the projection.",
    unless=in_one_token,
)
def some_errors_are_in_the_projection(result: interp.Result) -> Verdict:
    if "origin" not in result.tables:
        return Verdict(UNSURE, f"fewer than {FEWEST} held-out carry errors have a solved sum to compare with")
    row = result.tables["origin"].iloc[0]
    numbers = f"{row.from_erring:.2f} against {row.from_solved:.2f}, from {row.n_errors:.0f} errors"
    return Verdict(above(row.low, row.high, 0.1), numbers)


@run.claim(
    "A linear readout of the state, fitted on true sums, gets more sums right than the model does.",
    rule="On held-out sums, at a layer chosen on others, it beats the model: also when the model is restricted to the "
    "possible answers, and when its bias among them is corrected on the same true sums. It beats the same readout from "
    "the operands' embeddings too.",
    needs_addition=True,
    unless=in_several_tokens,
)
def readout_beats_the_model(result: interp.Result) -> Verdict:
    best = result.tables["best-readout"].iloc[0]
    outcomes = [
        *(
            beats(best[f"{lead}_low"], best[f"{lead}_high"], 0, 0)
            for lead in (f"lead_over_{rival}" for rival in RIVALS)
        ),
        clears(best.low, best.control),
    ]
    numbers = (
        f"{best.readout:.2f} against {best.own:.2f} "
        f"(calibrated {best.calibrated:.2f}, embeddings {best.control:.2f}, own answers {best.imitation:.2f})"
    )
    return Verdict(weakest(outcomes), numbers)


@run.claim(
    "Most wrong answers are fixed by setting one part of the answer's code: the finest residue that is wrong.",
    rule="Before the last layer, on held-out sums, that fixes most wrong answers, and more than setting the other "
    "parts or a random change as large does.",
    unless=in_several_tokens,
)
def true_part_mends_errors(result: interp.Result) -> Verdict:
    rows = result.table.set_index("condition")
    own, controls = rows.loc[OWN_PART], rows.loc[[OTHER_PARTS, RANDOM]]
    if own.n_wrong < FEWEST:
        return NO_ERRORS
    outcomes = [above(own.low, own.high, 0.5), clears(own.low, controls.high.max())]
    outcomes += [UNSURE] * int(own.layer == result.meta["n_layers"])  # it was the only one that was run
    others, random = controls.mended
    numbers = f"fixed {own.mended:.2f} of {own.n_wrong:.0f} at layer {own.layer:.0f}"
    return Verdict(weakest(outcomes), f"{numbers} (other parts {others:.2f}, random {random:.2f})")


@errors_are_one_carry_off.answers(
    ERRS,
    "Are most errors one carry off?",
    yes="Most of its wrong answers are what a missed or an extra carry would give.",
    no="Most of its wrong answers are not what a missed or an extra carry would give.",
)
def about_carry_errors(result: interp.Result) -> Answer:
    wrong, quote = result.tables["mistakes"], Evidence()
    n_wrong = quote.fact("wrong answers", len(wrong))
    if len(wrong) < FEWEST:
        return quote.answer(f"There are only {n_wrong} wrong answers to study.")
    share = mistakes.share_of(wrong, wrong.kind.isin([mistakes.MISSED, mistakes.SPURIOUS])).values()
    control = mistakes.share_of(wrong, wrong.off_by_one).values()
    return quote.answer(
        f"Of {quote.fact('problems', result.tables['cascades'].n.sum())} answers, {n_wrong} are wrong. A missed or "
        f"extra carry would explain the first wrong token in {quote.share('one carry off', *share, n=len(wrong))} of "
        f"those, and {quote.share('control: one off the other way', *control, n=len(wrong))} are one off the other way."
    )


@some_errors_are_in_the_projection.answers(
    ERRS,
    "Are some carry errors already in the carry's signal?",
    yes="Some carry errors are already in the signal that later layers read.",
    no="Few of its carry errors come along with the carry's signal.",
)
def about_the_errors_origin(result: interp.Result) -> Answer | str:
    if "origin" not in result.tables:
        return "There are too few such errors to trace."
    row, quote = result.tables["origin"].iloc[0], Evidence()
    erring = quote.share("with an erring sum's signal", row.from_erring, n=row.n)
    solved = quote.share("control: with a solved sum's signal", row.from_solved, n=row.n)
    return quote.answer(
        f"Given the signal of an erring sum, at layer {quote.fact('layer', span(result.tables['copies'].layer))}, a "
        f"like sum gets its carry wrong in {erring}, and given that of a solved one in {solved}. The difference is "
        f"{quote.share('the difference', row.brought, row.low, row.high, n=row.n)}."
    )


@readout_beats_the_model.answers(
    ERRS,
    "Does a readout that is fitted on true sums do better than it does?",
    yes="Its states hold more right answers than it writes.",
    no="No better answer was found in its states than the one that it writes.",
)
def about_the_readouts_lead(result: interp.Result) -> Answer:
    best, quote = result.tables["best-readout"].iloc[0], Evidence()
    readout = quote.share("the readout, at a layer chosen on other sums", best.readout, best.low, best.high, n=best.n)
    own = quote.share("control: the model's own answers", best.own, n=best.n)
    calibrated = quote.share("control: the model, with its bias corrected", best.calibrated, n=best.n)
    return quote.answer(
        f"A linear readout of the state gets {readout} of held-out sums right. The model gets {own}, and {calibrated} "
        "with its bias among the possible answers corrected."
    )
