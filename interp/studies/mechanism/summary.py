"""The tables of `mechanism` as sentences, verdicts and charts."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import FAILS, HOLDS, UNSURE, Verdict
from interp.studies.common.addition import CARRY_IN
from interp.studies.common.phrases import RANDOM_CHANGE, in_words, percent
from interp.studies.mechanism.disputed_sources import DISPUTED
from interp.studies.mechanism.pushes import judge_pushes
from interp.studies.mechanism.scores import BEST_BIT

READING = (
    "The projection is where a state lies along the carry's mean difference: 0 for the average sum without a carry, "
    "and 1 for the average sum with one. Each of the rival hypotheses is scored twice on held-out sums: for how much "
    "of the projection it explains, and for how well it predicts what a swap of the projection does. The winner is the "
    "best of those tried, along this one direction. The model may hold other variables in other directions. Any states "
    "that add up vectors for the two digits give a ramp, so only the pushes show whether the model uses the "
    "amount."
)

Tables = Mapping[str, pd.DataFrame]


def each_place(tables: Tables) -> Iterator[tuple[str, dict[str, pd.DataFrame]]]:
    for place in tables["accounts"].place.unique():
        yield place, {name: table[table.place == place] for name, table in tables.items()}


def reason_for_doubt(tables: Tables) -> str:
    """The reason why no hypothesis can be named the winner at one place, or nothing if one can."""
    real, matched = tables["use"].itertuples()
    if not (real.low >= 0.5 and real.low > matched.high):
        return "the swap is not shown to move most answers"
    left, leads = tables["accounts"].query("standing"), tables["leads"]
    if not (left.low >= 0.5).any():
        return "none is shown to explain most of the projection"
    if left.graded.all() and not leads.ahead[leads.hypothesis.isin(left.hypothesis) & (leads.rival == BEST_BIT)].any():
        return "a bit that none of them describes could explain as much"
    if left.graded.all() and judge_pushes(tables["pushes"], "slope")[0].outcome != HOLDS:
        return "the ramp that the projection shows is not shown to be what moves the answer"
    return ""


def step_layer(shapes: pd.DataFrame) -> int | None:
    """The first layer with a step that comes after a ramp."""
    steps = shapes.layer[(shapes["shape"] == "step") & (shapes["shape"] == "ramp").cummax()]
    return None if steps.empty else int(steps.min())


def judge_accounts(tables: Tables, is_claimed: Callable[[pd.DataFrame], pd.Series]) -> list[Verdict]:
    """At each place, the claim holds if all hypotheses left standing are claimed ones, and fails if none is."""
    verdicts = []
    for place, here in each_place(tables):
        left = here["accounts"].query("standing")
        scores = ", ".join(f"{row.hypothesis} (R² {row.r2:.2f}, swaps {row.swap_r2:.2f})" for row in left.itertuples())
        numbers = f"{place}, left at layer {left.layer.iloc[0]}: {scores}"
        if reason := reason_for_doubt(here):
            verdicts.append(Verdict(UNSURE, f"{numbers}, but {reason}"))
        else:
            claimed = is_claimed(left)
            verdicts.append(Verdict(HOLDS if claimed.all() else UNSURE if claimed.any() else FAILS, numbers))
    return verdicts


def findings(tables: Tables, one_token: bool) -> list[str]:
    sentences = (partial(about_the_winner, one_token=one_token), about_the_dose, about_the_shape)
    return [sentence(place, here) for place, here in each_place(tables) for sentence in sentences]


def about_the_winner(place: str, tables: Tables, one_token: bool) -> str:
    accounts = tables["accounts"].sort_values("r2", ascending=False)
    real, matched = tables["use"].itertuples()
    names = tables["accounts"].groupby("same_as").hypothesis.agg(_with_its_other_names)
    distinct = accounts[accounts.hypothesis == accounts.same_as]
    left = list(names[distinct.hypothesis[distinct.standing]])
    if reason := reason_for_doubt(tables):
        outcome = f"no hypothesis is named, since {reason}"
    elif len(left) == 1:
        outcome = f"the hypothesis that fits best is {left[0]}"
        winner = distinct[distinct.standing].iloc[0]
        next_best = distinct[~distinct.standing].iloc[0]
        if winner.r2 - next_best.r2 < 0.05:
            outcome += f", though {next_best.hypothesis} explains nearly as much of the projection"
    else:
        outcome = f"the data cannot separate {', '.join(left[:-1])} and {left[-1]}"
    scores = ", ".join(f"{row.hypothesis} {row.r2:.2f} and {row.swap_r2:.2f}" for row in distinct.itertuples())
    return (
        f"For the {place} carry, {outcome}. At {in_words(real.position, one_token)} and layer {real.layer}, a swap of "
        f"the projection moves {percent(real.counterfactual)} of {real.n} pairs, and a random change as large "
        f"{percent(matched.counterfactual)}. The "
        f"held-out R², for the projection and for what swaps do, is: {scores}. The best possible bit explains "
        f"{accounts.best_bit.iloc[0]:.2f} of the projection."
    )


def about_close_layers(close_layers: Mapping[str, list[int]]) -> list[str]:
    return [
        f"On the pairs that chose its layer, a swap of the {place} carry worked about as well at "
        f"layer{'s' if len(layers) > 1 else ''} {', '.join(map(str, layers))}. Another hypothesis may win there: "
        f"try `--layers {layers[-1]}`."
        for place, layers in close_layers.items()
        if layers
    ]


def _with_its_other_names(names: pd.Series) -> str:
    first, *others = names
    return f"{first} (here the same as {' and '.join(others)})" if others else first


def about_the_dose(place: str, tables: Tables) -> str:
    dose, trials = tables["dose"], tables["trials"]
    cells = []
    for row in dose[dose.column_sum.isin(DISPUTED)].itertuples():
        cell = f"{percent(row.carries)} for {row.column_sum}"
        cells.append(f"{cell} {CARRY_IN}" if row.carry_in == CARRY_IN else cell)
    far = {"5 or less": trials[trials.column_sum <= 5], "13 or more": trials[trials.column_sum >= 13]}
    cells += [f"{percent(some.carries.mean())} for {name}" for name, some in far.items() if len(some)]
    return (
        f"Given the projection of a source, whether the model solves that source or not, the share of bases that "
        f"write a carry is, by the sum of its {place} column: {', '.join(cells)}."
    )


def about_the_shape(place: str, tables: Tables) -> str:
    shapes, start = tables["shapes"], f"The {place} carry's projection"
    ramps, steps = (shapes.layer[shapes["shape"] == shape] for shape in ("ramp", "step"))
    if ramps.empty:
        return f"{start} is shown to be a ramp at no layer, and a step at {_some_layers(steps)}."
    if (step := step_layer(shapes)) is None:
        sentence = f"{start} is a ramp at {_some_layers(ramps)}. At no later layer is it shown to be a step."
        later = shapes[(shapes.layer > ramps.max()) & (shapes["shape"] == "undecided")]
        if len(later) and (later.graded_lead > 0).all():
            sentence += (
                f" At {_some_layers(later.layer)}, a graded hypothesis still leads those with classes, by "
                f"{later.graded_lead.min():.2f} or more, but a bit is not ruled out."
            )
        return sentence
    return f"{start} is a ramp at {_some_layers(ramps)}, and becomes a step at layer {step}."


def _some_layers(layers: pd.Series) -> str:
    if len(layers) < 2:
        return f"layer {layers.iloc[0]}" if len(layers) else "no layer"
    return f"{len(layers)} layers, from {layers.min()} to {layers.max()}"


def charts(tables: Tables) -> list[interp.charts.Chart]:
    labels = {
        "r2": "held-out R² of the projection",
        "swap_r2": "held-out R² of what swaps do",
        "column_sum": "the column's sum",
        "coordinate": "projection",
        "carries": "share that write a carry",
        "matched": RANDOM_CHANGE,
        "threshold": "push at which it starts to carry",
        "best_bit": "the most that any bit could explain",
        "hypothesis": "",
        "axis": "held-out R²",
    }
    common: dict[str, Any] = {"panels": ["place"], "labels": labels}
    dose: dict[str, Any] = {"table": "dose", "x": "column_sum", "hue": ["carry_in"], **common}
    causal, last = tables["accounts"].layer, int(tables["ramps"].layer.max())
    shown = sorted({*map(int, causal), int(causal.max() + last + 1) // 2, last})
    return [
        interp.charts.Curves(
            y="r2", hue=["hypothesis"], references=["best_bit"], title="What the carry's direction holds", **common
        ),
        interp.charts.Curves(
            name="thresholds",
            table="thresholds",
            x="column_sum",
            y="threshold",
            limits=None,
            title="How far a state must be pushed, in mean differences, for its digit to take a carry",
            **common,
        ),
        interp.charts.Dots(
            name="accounts",
            table="accounts",
            x="r2",
            beside=["swap_r2"],
            y="hypothesis",
            title="Both tests, at the layer where the swap works best",
            **common,
        ),
        interp.charts.Curves(name="dose", y="coordinate", limits=None, title="The sources' projection", **dose),
        interp.charts.Curves(
            name="effect", y="carries", references=["matched"], title="What a swap does, by the source's column", **dose
        ),
        interp.charts.Curves(
            name="response",
            table="response",
            x="coordinate",
            y="carries",
            hue=["base"],
            references=["matched"],
            title="The swap's effect against the projection that it writes",
            **common,
        ),
        interp.charts.Curves(
            name="ramps",
            table="ramps",
            x="column_sum",
            y="coordinate",
            where={"layer": shown},
            hue=["layer"],
            limits=None,
            title="Ramp or step, from the causal layer on",
            **common,
        ),
    ]
