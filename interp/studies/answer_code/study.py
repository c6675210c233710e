"""How is the answer held? Read its size and residues at each layer, and write a new digit through that code."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies.answer_code.writing import Digit, write_digits
from interp.studies.claims import (
    CAUSAL,
    KNOWS,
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
from interp.studies.common.addition import peak, with_caveat
from interp.studies.common.causal import FEWEST, SplitSums, TooFew, shared_sums, unless_too_few
from interp.studies.common.code import CODE_TERM, answer, embeddings, fit_answer_code
from interp.studies.common.phrases import RANDOM_CHANGE, listed, percent, span

READING = (
    "Each fit is scored on answers that it has not seen, so remembering each answer's state earns nothing. The size of "
    "a sum or a difference is linear in the operands, so reading it shows nothing that the embeddings do not. A "
    "residue is scored by its slowest circle, so mod 100 says roughly where the answer lies in its hundred. A model "
    "that writes one token must have every digit by its last layer, so for it the news is when each arrives. The "
    "code's circles can express any function of a digit, so neither reading nor writing shows that states lie on "
    "circles."
)
CAPTIONS = {
    "main": "Look for the layer at which each residue leaves its broken line. Later digits' panels have the earlier "
    "digits fed in, which their controls know too.",
    "swaps": "Look for layers where the edit works and no broken line does. There the later layers read the code, "
    "and the edit does more than push on the output.",
    "lead": "Look for the layer at which each residue rises, if it does: that much of the answer can be read before it "
    "starts. The size of a sum or a difference needs no arithmetic to read. Intervals are 95%.",
}
LABELS = {
    "r2": "held-out R²",
    "control": "control: the embeddings alone",
    "counterfactual": "writes the new answer",
    "matched": RANDOM_CHANGE,
    "direct": "control: the change, added after the last layer",
}

Tables = Mapping[str, pd.DataFrame]


@interp.study(topic=CAUSAL, captions=CAPTIONS, terms=CODE_TERM)
@unless_too_few("position", "layer", "part", "r2", "low", "high", "control")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """At each position that predicts digits, fit the code and score it on other answers. Then write each digit."""
    with shared_sums(model, settings, test_share=0.2, by_answer=True, needs_solved=False) as sums:
        return with_caveat(model, settings, read_and_write(sums))


def read_and_write(sums: SplitSums) -> interp.Result:
    model, settings = sums.model, sums.settings
    if min(len({problem.answer for problem in part}) for part in (sums.fit, sums.unfiltered)) < FEWEST:
        raise TooFew(f"The code needs {FEWEST} distinct answers to fit on, and {FEWEST} others to test on.")

    # The control for the unembedding needs the last layer, whichever layers are asked for.
    layers = settings.layers and sorted({*settings.layers, model.cfg.n_layers})
    positions = list(dict.fromkeys(sums.answer_positions.values()))
    if layers:
        acts = interp.capture_each(model, sums.pool, positions, layers=layers, cache=settings.cache, **settings.format)
    else:
        acts = dict(zip(positions, sums.states(*positions), strict=True))
    interp.advance_study(0.2)

    codes, scores, peaks = {}, [], []
    for at in positions:
        codes[at] = fit_answer_code(acts[at], sums.fit)
        by_layer, best = read(sums, codes[at], acts[at], at)
        scores.append(by_layer)
        peaks.append(best)
        interp.advance_study(0.2 / len(positions))
    table, tables, notes = pd.concat(scores), {"peaks": pd.concat(peaks)}, []

    digits = [
        Digit(place, at, acts[at], codes[at], values)
        for place, at in sums.answer_positions.items()
        if len(values := sorted({problem.digit(place) for problem in sums.fit})) > 1
    ]
    written = [digit.place for digit in digits]
    if constant := [place for place in sums.answer_positions if place not in written]:
        notes.append(f"These digits of the answers never vary, and so are not written: {listed(constant)}.")
    try:
        tables |= write_digits(sums, digits)
    except TooFew as reason:
        notes.append(str(reason))
    meta = {**sums.meta, "digits": written}
    sentences = [*findings(tables, sums.layers_to_choose_from() == [model.cfg.n_layers]), *notes]
    return interp.Result("answer-code", table, meta, tables, charts(tables), sentences, READING)


def read(
    sums: SplitSums, code: interp.NumberCode, acts: interp.Activations, at: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each part's R² by layer, and at its peak before the last layer, with an interval that holds at all layers."""
    held, layers = acts.select(sums.unfiltered), sums.layers_to_choose_from()
    embedded = embeddings(sums, at)
    control = interp.fit_code(embedded.select(sums.fit), answer).score(embedded.select(sums.unfiltered), answer)
    control = control.rename(columns={"r2": "control", "low": "control_low", "high": "control_high"})
    control = control.drop(columns=["layer", "n"]).assign(position=at, where=f"at {sums.in_words(at)}")
    if len(code.parts) > 3:  # the slowest circle of three digits or more is little but the size again
        control = control[control.part != list(code.parts)[-1]]

    by_layer = code.score(held, answer).dropna(subset="r2")  # a residue that never varies has none
    at_once = code.score(held, answer, among=len(layers)).dropna(subset="r2").query("layer in @layers")
    peaks = [
        {**peak(rows, "r2"), "onset": rows.layer[rows.low >= 0.5].min()}
        for _, rows in at_once.groupby("part", sort=False)
    ]
    asked = by_layer[by_layer.layer.isin(sums.settings.layers or code.layers)]
    return asked.merge(control), pd.DataFrame(peaks).astype({"onset": "Int64"}).merge(control)


def before_the_answer(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the position that predicts the answer's first digit."""
    return table[table.position == table.position.iloc[0]]


def findings(tables: Tables, is_last: bool) -> list[str]:
    sentences = [about_a_position(rows, is_last) for _, rows in tables["peaks"].groupby("position", sort=False)]
    return (
        [*sentences, about_the_writing(tables["best"]), about_the_output(tables["best"])]
        if "best" in tables
        else sentences
    )


def about_a_position(peaks: pd.DataFrame, is_last: bool) -> str:
    def score(row: Any) -> str:
        return f"{row.r2:z.2f} for {row.part}" + ("" if pd.isna(row.onset) else f" (over 0.5 from layer {row.onset})")

    return (
        f"{'At' if is_last else 'Before'} the last layer, the answer's held-out R² {peaks['where'].iloc[0]} peaks at "
        f"{listed(map(score, peaks.itertuples()))}. The embeddings of the numbers fed so far give "
        f"{listed(f'{r2:z.2f}' for r2 in peaks.control)}."
    )


def about_the_writing(best: pd.DataFrame) -> str:
    each = [
        f"{percent(row.counterfactual)} for the {row.digit} (mostly layer {row.layer})" for row in best.itertuples()
    ]
    return (
        f"With one digit rewritten through that code, the model's whole answer is the new number in {listed(each)}, of "
        f"{span(best.n)} solved problems with held-out answers. A random change as large gives {percent(best.matched)}."
    )


def about_the_output(best: pd.DataFrame) -> str:
    each = [f"{percent(row.indirect)} (layer {row.indirect_layer})" for row in best.itertuples()]
    return (
        "Added after the last layer, where only the unembedding reads them, those changes give the new number in "
        f"{listed(f'{percent(rate)}' for rate in best.direct)}. At the layers where the two differ most, the edit "
        f"works and that control does not in {listed(each)}."
    )


def charts(tables: Tables) -> list[interp.charts.Chart]:
    reading = interp.charts.Curves(
        y="r2",
        hue=["part"],
        panels=["where"],
        references=["control"],
        limits=(-0.1, 1),
        title="Reading the answer's size and residues",
        labels=LABELS,
    )
    writing = interp.charts.Curves(
        name="swaps",
        table="swaps",
        y="counterfactual",
        panels=["digit"],
        references=["matched", "direct"],
        title="Writing a new digit through the code",
        labels=LABELS,
    )
    if "screen" in tables:
        title = f"{writing.title}: the screen, on {span(tables['screen'].n)} sums"
        labels = LABELS | {"counterfactual": "writes the new token"}
        writing = replace(writing, table="screen", references=["direct"], title=title, labels=labels)
    return [reading, writing] if "swaps" in tables else [reading]


@run.lead
def held_before_the_answer(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    """The study's first panel, with the control of the last two digits alone."""
    rows = before_the_answer(result.table)
    rows = rows.assign(control=rows.control.where(rows.part == "mod 100"))
    labels = LABELS | {"control": "control: mod 100, from the inputs' embeddings"}
    title = "What the state holds of the answer, just before the answer starts"
    chart = replace(charts({})[0], panels=(), title=title, labels=labels)
    return rows[["model", "part", "layer", "r2", "low", "high", "control"]], chart  # type: ignore[return-value]


@run.headline
def peaks_before_the_answer(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    title = "Reading the answer's size and residues before it starts, at the best layer"
    chart = interp.charts.Curves(
        y="r2", hue=["part"], references=["control"], limits=(-0.1, 1), title=title, labels=LABELS
    )
    return before_the_answer(result.tables["peaks"]), chart


def last_two_digits(result: interp.Result) -> pd.DataFrame:
    return before_the_answer(result.tables["peaks"]).query("part in ('mod 100', 'mod 10')")


@run.claim(
    "The answer's last two digits can be read, as residues, before the answer starts.",
    rule="At the position that predicts the first digit, at some layer before the last, R² reaches 0.5 on held-out "
    "answers both modulo 100 and modulo 10, and beats that of the operands' embeddings.",
    needs_addition=True,
)
def residues_are_held_before_the_answer(result: interp.Result) -> Verdict:
    rows = last_two_digits(result)
    verdicts = [Verdict(UNSURE, "the answers lack two last digits that vary")] * (len(rows) < 2)
    for row in rows.itertuples():
        outcomes = [above(row.low, row.high, 0.5), beats(row.low, row.high, row.control_low, row.control_high)]
        outcomes += [UNSURE] * (row.layer == result.meta["n_layers"])  # it was the only one that was run
        numbers = f"{row.part}: {row.r2:z.2f} at layer {row.layer} (embeddings {row.control:z.2f})"
        verdicts.append(Verdict(weakest(outcomes), numbers))
    return all_of(verdicts)


def for_every_digit(result: interp.Result, verdicts: list[Verdict]) -> Verdict:
    """A claim about every digit cannot hold while one is untested, nor on the last layer alone."""
    untested = [place for place in result.meta["digits"] if place not in set(result.tables["best"].digit)]
    gaps = [Verdict(UNSURE, f"{place}: too few problems") for place in untested]
    if (result.tables["best"].layer == result.meta["n_layers"]).any():
        gaps.append(Verdict(UNSURE, "only the last layer was edited"))
    return all_of([*verdicts, *gaps])


NOT_WRITTEN = Verdict(UNSURE, "the model solves too few problems to write a digit in")


@run.claim(
    "Each digit that varies among the answers can be rewritten through its size and residues.",
    rule="Before the last layer, at a layer chosen on other sums, the whole answer becomes the new number in most "
    "solved sums with held-out answers, and in more than under a random change as large.",
)
def digits_are_written_through_the_code(result: interp.Result) -> Verdict:
    if "best" not in result.tables:
        return NOT_WRITTEN
    verdicts = [
        Verdict(
            weakest([above(row.low, row.high, 0.5), clears(row.low, row.matched_high)]),
            f"{row.digit}: {row.counterfactual:.2f}, mostly at layer {row.layer} (matched {row.matched:.2f})",
        )
        for row in result.tables["best"].itertuples()
    ]
    return for_every_digit(result, verdicts)


@run.claim(
    "Those edits act through later layers, and do more than write what the unembedding reads.",
    rule="For each digit, at a layer chosen on other sums, in most sums the edit gives the new answer and the same "
    "change added after the last layer does not. That change is enlarged to the size of the last layer's own edit. A "
    "later layer that only turned the change would pass too.",
)
def later_layers_read_the_code(result: interp.Result) -> Verdict:
    if "best" not in result.tables:
        return NOT_WRITTEN
    verdicts = [
        Verdict(
            weakest([above(row.indirect_low, row.indirect_high, 0.5), clears(row.indirect_low, row.matched_high)]),
            f"{row.digit}: {row.indirect:.2f}, mostly at layer {row.indirect_layer}",
        )
        for row in result.tables["best"].itertuples()
    ]
    return for_every_digit(result, verdicts)


@residues_are_held_before_the_answer.answers(
    KNOWS,
    "Does it hold the answer's last digits before it starts to write?",
    yes="Before it starts to write, the answer's last two digits can be read from its states.",
    no="The answer's last two digits cannot both be read from its states before it starts to write.",
)
def about_the_residues(result: interp.Result) -> Answer | str:
    if not (rows := list(last_two_digits(result).itertuples())):
        return "The answers' last digits do not vary."
    quote = Evidence()
    each = [
        f"{quote.score(row.part, row.r2, row.low, row.high, n=row.n)} for the answer {row.part} (layer "
        f"{quote.fact(f'layer, {row.part}', row.layer)})"
        for row in rows
    ]
    controls = [quote.score(f"{LABELS['control']}, {row.part}", row.control, n=row.n) for row in rows]
    return quote.answer(
        f"Before the last layer, a linear readout has a held-out R² of at most {listed(each)}. From the input numbers' "
        f"embeddings it has {listed(controls)}."
        + " A one-token answer needs them by the last layer in any case."
        * result.meta["one_token"]
    )


@digits_are_written_through_the_code.answers(
    USES,
    "Can each digit be rewritten through the answer's size and residues?",
    yes="Its answer follows the size and the residues that its late states hold: editing those changes most answers.",
    no="Not every digit follows an edit of the answer's size and residues.",
)
def about_rewriting(result: interp.Result) -> Answer | str:
    if (best := result.tables.get("best")) is None:
        return "The model solves too few problems to try."
    quote, rows = Evidence(), list(best.itertuples())
    each = [
        f"{quote.share(f'the edit, {row.digit}', row.counterfactual, row.low, row.high, n=row.n)} for the {row.digit}"
        for row in rows
    ]
    controls = [quote.share(f"{RANDOM_CHANGE}, {row.digit}", row.matched, n=row.n) for row in rows]
    return quote.answer(
        f"An edit at layer {quote.fact('layer that is chosen most often, on other sums', span(best.layer))} gives the "
        f"whole new answer in {listed(each)}. A random change as large does so in {listed(controls)}."
    )


@later_layers_read_the_code.answers(
    USES,
    "Does rewriting a digit do more than push on the output?",
    yes="Later layers read those edits.",
    no="For at least one digit, those edits do little but write what the output layer reads.",
)
def about_the_later_layers(result: interp.Result) -> Answer | str:
    if (best := result.tables.get("best")) is None:
        return "The model solves too few problems to try."
    quote = Evidence()
    each = [
        quote.share(f"the edit alone, {row.digit}", row.indirect, row.indirect_low, row.indirect_high, n=row.n)
        + f" for the {row.digit}"
        for row in best.itertuples()
    ]
    return quote.answer(
        f"At layer {quote.fact('layer that is chosen most often, on other sums', span(best.indirect_layer))}, the edit "
        f"works, and the same change added after the last layer does not, in {listed(each)}."
    )
