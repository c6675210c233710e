"""What the addition studies share: one pool of sums, its activations, and ways to sum up a probe."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

import interp

CAN_ADD = 0.2
"""A model that solves a smaller share of the pool is said not to add."""

CONTROLS = {"majority": "majority class", "control": "shuffled labels", "operands": "probe on operand digits"}


def own_sums(settings: interp.Settings) -> list[interp.Problem]:
    """The distinct additions among the user's problems."""
    sums = list(dict.fromkeys(p for p in settings.own_problems if p.op == "+"))
    if settings.own_problems and not sums:
        raise interp.InputError("this study needs additions, and there is none among your problems.")
    return sums[: settings.n]


def pool(settings: interp.Settings, paper: int = 1000) -> list[interp.Problem]:
    """Three-digit sums of three-digit numbers, or the user's sums that have the commonest answer length."""
    if sums := own_sums(settings):
        ((length, _),) = Counter(len(str(p.answer)) for p in sums).most_common(1)
        return [p for p in sums if len(str(p.answer)) == length]
    return interp.sample_problems(settings.size(1000, paper), digits=3, answer_digits=3, seed=settings.seed)


def places(problems: Sequence[interp.Problem]) -> tuple[str, ...]:
    """The places of a pool's answers, from the ones up."""
    return interp.PLACES[: len(str(problems[0].answer))]


def at_slots(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem]
) -> dict[Any, interp.Activations]:
    """Activations at `last` and at each digit's slot. Every study asks for all, so one pass fills the cache."""
    positions = ["last", *(f"answer.{place}" for place in places(problems))]
    return interp.capture_each(
        model, problems, positions, layers=settings.layers, cache=settings.cache, **settings.format
    )


def at_prompt(model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem]) -> interp.Activations:
    return interp.capture(model, problems, at="last", layers=settings.layers, cache=settings.cache, **settings.format)


def solved(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem], **format: Any
) -> list[interp.Problem]:
    right = interp.solves(model, problems, cache=settings.cache, **settings.format | format) if problems else []
    return [problem for problem, ok in zip(problems, right, strict=True) if ok]


def probe_chart(title: str, panels: Sequence[str], **fields: Any) -> interp.charts.Curves:
    labels = {"accuracy": "probe accuracy", **CONTROLS}
    return interp.charts.Curves(
        y="accuracy", panels=panels, references=list(CONTROLS), title=title, labels=labels, **fields
    )


def peak(rows: pd.DataFrame, column: str = "accuracy") -> Any:
    """The first row at which the column is highest."""
    return rows.iloc[rows[column].argmax()]


def peaks(table: pd.DataFrame, by: str, column: str = "accuracy") -> str:
    """`0.94 (ones, layer 8), 0.91 (tens, layer 25)`."""
    best = [(name, peak(rows, column)) for name, rows in table.groupby(by, sort=False)]
    return ", ".join(f"{row[column]:.2f} ({name}, layer {row.layer})" for name, row in best)


def with_caveat(model: interp.Model, settings: interp.Settings, result: interp.Result) -> interp.Result:
    """Say first, where it is so, that the model cannot do the sums that it is being read on."""
    sample = (settings.own_problems or pool(settings))[:50]
    right = len(solved(model, settings, sample))
    caveat = (
        f"This model cannot add: it solves {right} of {len(sample)} problems. "
        "What can be read from its states says nothing about how addition is done."
    )
    findings = [caveat] * (right < CAN_ADD * len(sample)) + list(result.findings)
    return replace(result, findings=findings, meta={**result.meta, "solved_share": right / len(sample)})
