"""Orderliness of a token whose successor is ordered (Liu et al., Figure 5), and whether it has such a successor."""

import re
from collections import Counter
from decimal import Decimal
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import FAILS, HOLDS, NUMBER_LINE, UNSURE, Verdict
from interp.studies.common.phrases import listed, percent
from interp.studies.number_line.number_lists import (
    LABELS,
    NULLS,
    bos_choices,
    bos_in_words,
    capture_items,
    item_prompts,
    least_change,
    null_levels,
    orderliness_curve,
    rows_to_judge,
    token_ceiling,
    with_nulls,
)

PROMPTS = {"[%d]": "bare", "%d + 1 [=]": "predicts", "%d + 1 is equal [to]": "predicts", "%d + [1]": "control"}
SPACED, OURS, OUR_CONTROL = "predicts after a space", "ours", "our control"
OWN_PROMPTS = ("Calculate: %d + 1 = ", "Calculate: 7 + 1 = 8\nCalculate: %d + 1 = ")
"""For a model that fails at the paper's prompts. The first of these that it solves is read at its last token."""
READING = (
    "The paper takes the next token after '=' and 'to' to be the next number, which it is not after the control's "
    "'1'. A late rise in the first two alone would then show the last layers arranging states by what they predict. "
    "Where a model writes a space first, the state at that space is read as well. If it does not write the next number "
    "after one of the paper's prompts, a prompt of ours that it solves is judged in its place, against its own '1'."
)
CAPTIONS = {
    "main": "Look for a rise in the last layers where the next token is the next number, and none in the control.",
}


@interp.study(topic=NUMBER_LINE, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Score the bracketed token of each prompt at every layer, look for a late rise, and see what comes next."""
    null = null_levels(model, settings)
    curves, rows = [], []

    def read(prompts: list[interp.Prompt], **key: Any) -> dict[str, Any]:
        scores = orderliness_curve(capture_items(model, settings, prompts, key["bos"]), **key)
        start = interp.find_late_rise(scores.orderliness, min_change=least_change(null))
        rise = None if start is None else scores.layer[start]
        top = scores.orderliness[len(scores) // 2 if start is None else start :].max()  # of the rise, or the later half
        curves.append(scores)
        return key | {"rise": rise, "top": top} | what_follows(model, settings, prompts, key["bos"])

    for bos in bos_choices(model, settings):
        for pattern, role in PROMPTS.items():
            prompts = item_prompts(settings, pattern)
            rows.append(read(prompts, bos=bos, prompt=pattern, role=role))
            if role == "predicts" and rows[-1]["next_token"] == " ":
                spaced = [interp.Prompt(prompt.text + " ") for prompt in prompts]
                name = re.sub(r"[\[\]]", "", pattern) + "[\N{OPEN BOX}]"
                rows.append(read(spaced, bos=bos, prompt=name, role=SPACED))
    if not is_solved(where_a_number_is_due(rows_to_judge(pd.DataFrame(rows)))).all():
        for pattern in OWN_PROMPTS:
            prompts = [interp.Prompt(pattern.replace("%d", item)) for item in settings.item_texts]
            if not is_solved(pd.DataFrame([what_follows(model, settings, prompts, bos)])).item():
                continue
            stem, shown = pattern.removesuffix("1 = "), pattern.replace("\n", "\\n").removesuffix("1 = ")
            rows.append(read(prompts, bos=bos, prompt=f"ours: {shown}1 =[\N{OPEN BOX}]", role=OURS))
            control = item_prompts(settings, f"{stem}[1]")
            rows.append(read(control, bos=bos, prompt=f"ours: {shown}[1]", role=OUR_CONTROL))
            break
    table, rises = with_nulls(pd.concat(curves), null), pd.DataFrame(rows).astype({"rise": "Int64"})
    tables = {"rises": rises, "null": null}
    return interp.Result("next-token", table, {}, tables, charts(), findings(table, rises, null), READING)


def what_follows(
    model: interp.Model, settings: interp.Settings, prompts: list[interp.Prompt], bos: bool
) -> dict[str, Any]:
    """The paper's premise: the commonest next token, how often a number starts there, and how often it is right."""
    format: Any = settings.format | {"bos": bos}
    items = settings.item_texts
    top = interp.patching.measure(
        model, prompts, {"none": []}, metric=lambda logits, _: logits[-1].argmax(), at="target", **format
    )
    tokenizer: Any = model.tokenizer  # SentencePiece decodes its lone space to nothing
    written = [tokenizer.decode([int(token)]) or " " for token in top.tables["prompts"].value]
    ((commonest, count),) = Counter(written).most_common(1)

    def starts_a_number(text: str) -> bool:
        return bool(text) and (text[0].isdigit() or any(item.startswith(text) for item in items))

    sums = []
    for prompt, item, following in zip(prompts, items, [*items[1:], None], strict=True):
        answer = str(Decimal(item) + 1) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", item) else following
        if answer:
            sums.append(interp.Prompt(prompt.text, answer=answer if prompt.text.endswith(" ") else f" {answer}"))
    # A reply that restates the sum may end right, but the state that was read does not predict its answer.
    is_next = interp.solves(model, sums, exact_tokens=True, cache=settings.cache, **format)
    return {
        "next_token": commonest,
        "next_token_share": count / len(written),
        "number_next": sum(starts_a_number(text.strip()) for text in written) / len(written),
        "solved": sum(is_next) / len(sums),
    }


def where_a_number_is_due(rises: pd.DataFrame) -> pd.DataFrame:
    """The rows of the paper's two prompts. Where the model writes a space first, the row of that space instead."""
    is_replaced = rises.role.shift(-1) == SPACED
    return rises[rises.role.isin(["predicts", SPACED]) & ~is_replaced]


def is_solved(rows: pd.DataFrame) -> pd.Series:
    """Whether the right number comes next in most cases, after each of these prompts."""
    return (rows.number_next > 0.5) & (rows.solved > 0.5)


def rise_of(row: Any) -> str:
    if pd.isna(row.rise):
        return f"no late rise, and at most {row.top:.2f} in the later half"
    return f"a late rise from layer {row.rise}, to {row.top:.2f}"


def findings(table: pd.DataFrame, rises: pd.DataFrame, null: pd.DataFrame) -> list[str]:
    rows, sentences = rows_to_judge(rises), []
    last = rows_to_judge(table).groupby("prompt").orderliness.last()
    for row in rows[rows.role != "bare"].itertuples():
        sentence = f"'{row.prompt}' has {rise_of(row)}, and ends at {last[row.prompt]:.2f}."
        if row.role in ("control", OUR_CONTROL):
            sentences.append(
                f"The control {sentence} A number goes on after it in {percent(row.number_next)} of prompts."
            )
        elif row.next_token == " ":
            sentences.append(f"{sentence} But the next token is a space in {percent(row.next_token_share)} of prompts.")
        else:
            sentences.append(
                f"{sentence} A number comes next in {percent(row.number_next)} of prompts, and the right one in "
                f"{percent(row.solved)}."
            )
    if (rows.role == OURS).any():
        failed = listed(f"'{prompt}'" for prompt in where_a_number_is_due(rows).loc[lambda due: ~is_solved(due)].prompt)
        sentences.append(
            f"The prompt marked 'ours' is not the paper's. It stands in for {failed}, where the model fails."
        )
    tokens = null.token_null.item()
    return [*sentences, f"All this is {bos_in_words(rows.bos.iloc[0])}. The items' tokens alone can give {tokens:.2f}."]


def charts() -> list[interp.charts.Chart]:
    return [
        interp.charts.Curves(
            y="orderliness",
            hue=["prompt"],
            panels=["bos"],
            references=NULLS,
            title="Orderliness of the token in brackets",
            labels=LABELS,
            limits=None,
        )
    ]


@run.claim(
    "Late layers order states by the next token.",
    rule="With BOS, where the right number comes next in most prompts, both prompts have a late rise to beyond the "
    "tokens' order, and 0.08 above their control's late peak. A prompt of ours that the model solves stands in for any "
    "that it fails at. Where the next token is only a number's first part, the lack of that refutes nothing. "
    "The lead must last to the last layer, since a passing peak may only be the arrival of the prompt's own number.",
    whole_curve=True,
)
def late_layers_order_by_next_token(result: interp.Result) -> Verdict:
    rows, null = rows_to_judge(result.tables["rises"]), result.tables["null"]
    due = where_a_number_is_due(rows)
    if (rows.role == OURS).any():
        due = pd.concat([due[is_solved(due)], rows[rows.role == OURS]])
    controls = rows.set_index("role").loc[[OUR_CONTROL if role == OURS else "control" for role in due.role]]
    texts = [f"{row.prompt}: {rise_of(row)} (right number next {row.solved:.2f})" for row in due.itertuples()]
    texts += [f"control {row.prompt}: {rise_of(row)}" for row in controls.drop_duplicates("prompt").itertuples()]
    numbers = f"{'; '.join(texts)}; tokens {null.token_null.item():.2f}"
    last = rows_to_judge(result.table).groupby("prompt").orderliness.last()
    lead = last[due.prompt].to_numpy() - last[controls.prompt].to_numpy()
    numbers += f"; lead at the last layer {lead.min():.2f}"
    if not is_solved(due).all():
        return Verdict(UNSURE, f"the right number does not come next; {numbers}")
    if due.rise.notna().all() and (due.top >= controls.top.to_numpy() + least_change(null)).all():
        is_shown = (due.top > token_ceiling(null, 5)).all() and lead.min() >= least_change(null)
        return Verdict(HOLDS if is_shown else UNSURE, numbers)
    return Verdict(FAILS if null.tokens_per_item.item() < 1.5 else UNSURE, numbers)
