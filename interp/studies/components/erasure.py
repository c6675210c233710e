"""The part of `ablation` that erases each carry from every layer at once, and asks whether the model needs it."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import pool
from interp.studies.common.causal import FEWEST, SplitSums, column_features, split_sums, trial_problems
from interp.studies.common.phrases import PROBE, in_words, layer_span, percent

CAPTION = (
    "A fresh probe is trained and tested on sums that the erasure was not fitted on. If it stays far above 0.5, the "
    "carry was not erased, and an answer that survives shows nothing."
)
STATES = {"none": PROBE, "erased": "after the erasure", "random": "control: after a random erasure as large"}


def erase_carries(model: interp.Model, settings: interp.Settings) -> dict[str, pd.DataFrame]:
    """The tables `erasure`, with a row for each carry, and `erasure-probes`, with a row for each layer too."""
    n = trial_problems(settings)  # an erasure holds on new sums only if it is fitted on thousands
    problems = pool(settings, quick=n or 3500, paper=n or 7000)
    sums = split_sums(model, settings, problems, test_share=1 / 7, needs_solved=False)
    training = sums.fit + sums.validation
    carries = {place: carry for place, carry in column_features(sums).items() if _can_be_probed(carry, sums)}
    if not carries or len(sums.test) < FEWEST:
        return {}
    where = {"layers": sums.layers_to_choose_from(), "cache": settings.cache, **settings.format}
    states = interp.capture_each(model, training, [carry.at for carry in carries.values()], **where)

    rows, curves = [], []
    for place, carry in carries.items():
        erasure = interp.patching.fit_erasure(states.pop(carry.at), carry, model=model)
        edits = {"none": [], "erased": [erasure], "random": [erasure.matched(settings.seed)]}
        row = {"removed": carry.name, "position": carry.at, "n_fit": len(training)} | _answers(sums, place, edits)
        for name, probes in _fresh_probes(sums, carry, edits):
            curve = probes.table[["layer", "n", "balanced", "balanced_low", "balanced_high"]]
            curves.append(curve.assign(removed=carry.name, states=STATES[name], chance=0.5))
            row |= {f"probe_{name}": curve.balanced.mean(), f"probe_{name}_most": curve.balanced.max()}
        rows.append(row | {"n_probed": len(sums.unfiltered)})
        interp.advance_study(0.6 / len(carries))
    return {"erasure": pd.DataFrame(rows), "erasure-probes": pd.concat(curves, ignore_index=True)}


def _can_be_probed(carry: interp.Feature, sums: SplitSums) -> bool:
    values = [carry.value(problem) for problem in sums.unfiltered]
    return min(values.count(0), values.count(1)) >= 5


def _answers(sums: SplitSums, place: str, edits: dict[str, list[Any]]) -> dict[str, Any]:
    """The share of solved sums that stay right under the erasure and under its control, and how the others miss."""
    settings = sums.settings
    problems = sums.test[: settings.pairs or settings.by_preset(200, 800)]
    variants = {name: edits[name] for name in ("erased", "random")}
    result = interp.patching.measure(sums.model, problems, variants, metric="accuracy", **settings.format)
    erased, random = result.table.itertuples()
    wrong = result.tables["prompts"].query("variant == 'erased' and value == 0")
    errors = [problems[i] for i in wrong.prompt]
    flipped = [text in _with_carry_flipped(problem, place) for text, problem in zip(wrong.written, errors, strict=True)]
    row = {"n": len(problems), "accuracy": erased.value, "low": erased.low, "high": erased.high}
    row |= {"random": random.value, "random_low": random.low, "random_high": random.high, "errors": len(errors)}
    row |= interp.intervals.rate("flipped", flipped, prefix="flipped_", groups=errors)
    return row | {"patch_size": erased.patch_size, "random_patch_size": random.patch_size}


def _with_carry_flipped(problem: interp.Problem, place: str) -> set[str]:
    """The answer with this carry dropped if there is one, and added if there is none.

    If the next digit wraps around, the digit above it may stay, since it can have been written before the erasure acts.
    """
    unit, step = 10 ** (interp.PLACES.index(place) + 1), -1 if problem.carry(place) else 1
    digit = problem.answer // unit % 10
    return {str(problem.answer + step * unit), str(problem.answer + ((digit + step) % 10 - digit) * unit)}


def _fresh_probes(
    sums: SplitSums, carry: interp.Feature, edits: dict[str, list[Any]]
) -> Iterator[tuple[str, interp.Result]]:
    """Probes that are trained and tested on the held-out sums, under each edit."""
    model, settings = sums.model, sums.settings
    for name, own in edits.items():
        with interp.patching.apply(model, own):
            acts = interp.capture(
                model, sums.unfiltered, at=carry.at, layers=sums.layers_to_choose_from(), **settings.format
            )
        yield name, interp.fit_probes(acts, carry.value, controls=False, **settings.probing)


def findings(tables: dict[str, pd.DataFrame], one_token: bool) -> list[str]:
    if "erasure" not in tables:
        return ["No carry was erased: the held-out sums have too few with and without one, or too few are solved."]
    sentences, layers = [], layer_span(tables["erasure-probes"].layer)
    for row in tables["erasure"].itertuples():
        errors = f" Of the {row.errors} errors, {percent(row.flipped)} have that carry flipped." if row.errors else ""
        sentences.append(
            f"With the {row.removed} erased from {layers} at {in_words(row.position, one_token)}, "
            f"{percent(row.accuracy)} of {row.n} solved sums stay right, against {percent(row.random)} under a random "
            f"erasure as large.{errors} On {row.n_probed} held-out sums, a fresh probe's balanced accuracy goes from "
            f"{percent(row.probe_none)} to {percent(row.probe_erased)} on average over those layers, and to "
            f"{percent(row.probe_erased_most)} at most. Chance is 50%."
        )
    return sentences


def charts(tables: dict[str, pd.DataFrame]) -> list[interp.charts.Chart]:
    chart = interp.charts.Curves(
        name="erasure",
        table="erasure-probes",
        y="balanced",
        hue=["states"],
        panels=["removed"],
        references=["chance"],
        limits=(0.3, 1),
        title="What a fresh probe reads of each carry, on held-out sums",
        labels={"balanced": "balanced accuracy"},
    )
    return [chart] if "erasure" in tables else []
