"""Orderliness at every layer (Liu et al., Figures 2 and 7 to 9)."""

import pandas as pd

import interp
from interp.studies.claims import FAILS, HOLDS, KNOWS, NUMBER_LINE, UNSURE, Answer, Evidence, Verdict, weakest, whether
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

# Published by Liu et al. with "Do Large Language Models Perceive Orderly Number Concepts as Humans?":
# layers 0 to 32 of Llama 3.1 8B Instruct, for 0 to 200, last token, Euclidean.
PUBLISHED_LLAMA_3_1 = (
    *(0.85, 0.9125, 0.9125, 0.805, 0.81, 0.7575, 0.69, 0.6575, 0.645, 0.65, 0.6525, 0.61, 0.68, 0.73, 0.79, 0.83),
    *(0.83, 0.81, 0.8125, 0.775, 0.73, 0.73, 0.7275, 0.7075, 0.68, 0.6625, 0.6525, 0.6325, 0.6325, 0.6175),
    *(0.5925, 0.5625, 0.45),
)
READING = (
    "A score of 1 means that each item's neighbour in the order is also its nearest on that side. "
    "A number of several tokens is taken at its last token, or as the mean of them all. Numbers that share their "
    "first tokens lie together in any model, so only a score above the tokens' line shows a learned order."
)
CAPTIONS = {
    "main": "Look for a curve that clears the bar for a yes, which is the highest broken line. Numbers that share "
    "their first tokens lie together in any model, and the best of many layers may pass that by luck. The verdict is "
    "on the last token and Euclidean distance, with BOS.",
}
TERMS = {
    "Pooling": "how a number of several tokens gets one state: that of its last token, or the mean of them all.",
}


@interp.study(topic=NUMBER_LINE, captions=CAPTIONS, terms=TERMS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Feed each item alone, and score every layer under both poolings and both distances."""
    curves = []
    for bos in bos_choices(model, settings):
        for pooling in ("last", "mean"):
            acts = capture_items(model, settings, item_prompts(settings, "[%d]"), bos, pooling)
            curves += [
                orderliness_curve(acts, bos=bos, pooling=pooling, metric=metric) for metric in ("euclidean", "cosine")
            ]
    null = null_levels(model, settings)
    shapes = pd.DataFrame(shape_of(rows, least_change(null)) for rows in curves)
    tables = {"shapes": shapes.astype({"valley": "Int64", "rebound": "Int64"}), "null": null}
    table = with_nulls(pd.concat(curves), null).assign(bar=min(1, token_ceiling(null, 5)))
    figures = charts(settings.item_texts)
    meta = {"published_rows": published_rows()} if settings.items == "0..200" else {}
    return interp.Result("orderliness", table, meta, tables, figures, findings(tables["shapes"], null), READING)


def published_rows() -> dict[str, object]:
    """The paper's curve, which `compare` draws beside the models that were run."""
    curve = {"layer": [*range(33)], "depth": [i / 32 for i in range(33)], "orderliness": [*PUBLISHED_LLAMA_3_1]}
    where = {"bos": True, "pooling": "last", "metric": "euclidean"}
    return {"model": "Llama 3.1 8B (published, not run here)", **where, **curve}


def shape_of(rows: pd.DataFrame, min_change: float) -> dict[str, object]:
    """A curve's row at its peak, with the layers of its peak, valley and rebound."""
    decline = interp.find_decline(rows.orderliness, min_change=min_change)
    layers = {name: None if index is None else rows.layer[index] for name, index in vars(decline).items()}
    at_rebound = float("nan") if decline.rebound is None else rows.orderliness[decline.rebound]
    return {**rows.iloc[decline.peak].drop("layer"), **layers, "at_rebound": at_rebound}


def beyond_tokens(peak: float, null: pd.DataFrame) -> str:
    if peak > token_ceiling(null, 5):
        return HOLDS
    in_reach = token_ceiling(null, 5) < 1  # it is not for a very short list
    return FAILS if peak <= token_ceiling(null, 2) and in_reach else UNSURE


def findings(shapes: pd.DataFrame, null: pd.DataFrame) -> list[str]:
    judgement = {
        HOLDS: "which its tokens do not explain",
        UNSURE: "which is not clearly more than its tokens give",
        FAILS: "which its tokens alone can give",
    }
    sentences = [
        f"In a random order these items score {null.chance.item():.2f}, and random vectors that know only their "
        f"tokens score {null.token_null.item():.2f} (up to {min(1, token_ceiling(null, 2)):.2f})."
    ]
    for pooling, rows in shapes[shapes.metric == "euclidean"].groupby("pooling", sort=False):
        if pooling == "mean" and null.tokens_per_item.item() == 1:
            continue
        peaks = [
            f"{row.orderliness:.2f} in layer {row.peak} {bos_in_words(row.bos)}, "
            f"{judgement[beyond_tokens(row.orderliness, null)]}"
            for row in rows.itertuples()
        ]
        how = "At an item's last token" if pooling == "last" else "As the mean of an item's tokens"
        sentences.append(f"{how}, orderliness peaks at {'; and at '.join(peaks)}.")
    shape = rows_to_judge(shapes).iloc[0]
    if two_phases(shape, null) == HOLDS:
        sentences.append(
            f"At the last token, {bos_in_words(shape.bos)}, it declines in two phases, with a valley at layer "
            f"{shape.valley} and a rebound at layer {shape.rebound}."
        )
    return sentences


def charts(items: tuple[str, ...]) -> list[interp.charts.Chart]:
    return [
        interp.charts.Curves(
            y="orderliness",
            hue=["bos"],
            panels=["pooling", "metric"],
            references=[*NULLS, "bar"],
            title=f"Orderliness of {items[0]} to {items[-1]}, by pooling and distance",
            labels=LABELS | {"bar": "the bar for a yes"},
        )
    ]


def peaks(shapes: pd.DataFrame) -> str:
    """In words: the peak that is judged, and then the peak without BOS, if that is how the paper feeds this model."""
    rows = shapes.query("pooling == 'last' and metric == 'euclidean'").sort_values("bos", ascending=False)
    texts = [f"{row.orderliness:.2f} at layer {row.peak} {bos_in_words(row.bos)}" for row in rows.itertuples()]
    return "; as the paper feeds it, ".join(texts)


@run.claim(
    "At their last token, numbers are more orderly than their tokens alone could make them.",
    rule="The peak (Euclidean, with BOS) is 5 deviations above random vectors that know the tokens. It fails within 2.",
)
def numbers_are_ordered(result: interp.Result) -> Verdict:
    shapes, null = result.tables["shapes"], result.tables["null"]
    numbers = f"{peaks(shapes)}; tokens {null.token_null.item():.2f}, chance {null.chance.item():.2f}"
    return Verdict(beyond_tokens(rows_to_judge(shapes).orderliness.iloc[0], null), numbers)


@run.claim(
    "A shallow layer holds a clear number line.",
    rule="That peak is beyond the tokens', is 0.69 or more (the paper's lowest), and lies in the first quarter of "
    "the layers.",
    whole_curve=True,
)
def number_line_is_shallow(result: interp.Result) -> Verdict:
    shapes, depth = result.tables["shapes"], result.meta["n_layers"]
    shape = rows_to_judge(shapes).iloc[0]
    clear_and_shallow = whether(shape.orderliness >= 0.69 and shape.peak <= depth / 4)
    return Verdict(weakest([clear_and_shallow, beyond_tokens(shape.orderliness, result.tables["null"])]), peaks(shapes))


def two_phases(shape: pd.Series, null: pd.DataFrame) -> str:
    if pd.isna(shape.valley):
        return FAILS if token_ceiling(null, 5) < 1 else UNSURE
    is_learned = beyond_tokens(shape.orderliness, null) == HOLDS and shape.at_rebound > token_ceiling(null, 2)
    return HOLDS if is_learned else UNSURE


@run.claim(
    "Orderliness declines in two phases.",
    rule="After that peak it rises by 0.08 or more, then falls by as much. Peak and rebound are beyond the tokens'.",
    whole_curve=True,
)
def decline_has_two_phases(result: interp.Result) -> Verdict:
    shape, null = rows_to_judge(result.tables["shapes"]).iloc[0], result.tables["null"]
    if pd.isna(shape.valley):
        return Verdict(two_phases(shape, null), f"no rebound {bos_in_words(shape.bos)}")
    numbers = f"valley at layer {shape.valley}, rebound to {shape.at_rebound:.2f} at layer {shape.rebound}"
    return Verdict(two_phases(shape, null), f"{numbers}; tokens {null.token_null.item():.2f}")


@numbers_are_ordered.answers(
    KNOWS,
    "Do numbers line up by size at their last token?",
    yes="Its states put numbers in order of size.",
    no="At a number's last token, no order by size was found beyond what its tokens give.",
)
def about_the_order(result: interp.Result) -> Answer:
    shapes, null = rows_to_judge(result.tables["shapes"].query("metric == 'euclidean'")), result.tables["null"]
    quote, (last, mean) = Evidence(), shapes.orderliness
    sentence = (
        f"The best layer's order score there is {quote.score('at the last token', last)}, where a perfect line scores "
        f"one. Random states for the same tokens give up to "
        f"{quote.score('control: the most that the tokens give', min(1, token_ceiling(null, 2)))}, and a yes takes "
        f"{quote.score('control: the bar for a yes', min(1, token_ceiling(null, 5)))}."
    )
    if null.tokens_per_item.item() > 1:
        sentence += f" Averaged over a number's tokens, the score is {quote.score('as the mean of the tokens', mean)}."
    return quote.answer(sentence)


@run.headline
def peak_orderliness(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    rows = result.tables["shapes"].query("metric == 'euclidean'")
    chart = interp.charts.Curves(
        y="orderliness",
        hue=["bos"],
        panels=["pooling"],
        references=["token_null"],
        title="Orderliness at its highest layer, by pooling",
        labels={"token_null": "random vectors that know the tokens (one layer)"},
    )
    return rows.assign(token_null=result.tables["null"].token_null.item()), chart
