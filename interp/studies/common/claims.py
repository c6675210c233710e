"""Claims, each with the rule that judges it from a saved result, and the pieces that such rules are made of.

A threshold is met if the 95% interval lies above it, and missed if it lies below. The thresholds come from
what the papers report, or are a plain majority.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

import interp

HOLDS, FAILS, UNSURE = "holds", "does not hold", "cannot tell"
NUMBER_LINE, FOUR_MOVEMENTS, CAUSAL = "Number line (Liu et al.)", "Four movements (Yan)", "Causal questions"


class Verdict(NamedTuple):
    outcome: str
    numbers: str = ""


Judge = Callable[[interp.Result], Verdict]


@dataclass(frozen=True)
class Claim:
    topic: str
    text: str
    rule: str
    judge: Judge
    of_shape: bool
    """It is about a whole curve, so a run of some layers cannot judge it."""
    by_layer: bool
    """False if it does not depend on which layers were run."""

    @property
    def study(self) -> str:
        """The one in whose file it stands."""
        return self.judge.__module__.rpartition(".")[2].replace("_", "-")

    def verdict(self, results: Mapping[str, interp.Result]) -> Verdict:
        result = results.get(self.study)
        if result is None or "settings" not in result.meta:  # a library result may bear a study's name
            return Verdict(UNSURE, f"{self.study} was not run")
        if result.table.empty:
            return Verdict(UNSURE, result.meta.get("skipped", "nothing was measured"))
        layers = result.meta["settings"]["layers"]
        if not self.by_layer or not layers or len(layers) > result.meta["n_layers"]:
            return self.judge(result)
        if self.of_shape:
            return Verdict(UNSURE, "only some layers were run")
        # What holds at some layer still holds. A failure needs every layer.
        outcome, numbers = self.judge(result)
        return Verdict(HOLDS if outcome == HOLDS else UNSURE, f"{numbers}; only some layers were run")


def claim(
    topic: str, text: str, *, rule: str, of_shape: bool = False, by_layer: bool = True
) -> Callable[[Judge], Claim]:
    """Make a function of a study's result into a claim. The report finds it in the study's file."""
    return lambda judge: Claim(topic, text, rule, judge, of_shape, by_layer)


def whether(true: object) -> str:
    return HOLDS if true else FAILS


def above(low: float, high: float, threshold: float) -> str:
    if low >= threshold:
        return HOLDS
    return FAILS if high < threshold else UNSURE


def weakest(outcomes: Iterable[str]) -> str:
    return min(outcomes, key=[FAILS, UNSURE, HOLDS].index)


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    listed = list(verdicts)
    if not listed:
        return Verdict(UNSURE, "nothing was measured")
    return Verdict(weakest(one.outcome for one in listed), "; ".join(one.numbers for one in listed))


def every_peak_reaches(
    threshold: float | str, table: pd.DataFrame, *, by: str, column: str = "accuracy", prefix: str = ""
) -> Verdict:
    """Whether each curve's best layer reaches a threshold, which may be another column."""
    verdicts = []
    for name, rows in table.groupby(by, sort=False):
        row = rows.iloc[rows[column].argmax()]
        bar = row[threshold] if isinstance(threshold, str) else threshold
        against = f" against {bar:.2f}" if isinstance(threshold, str) else ""
        numbers = f"{name}: {row[column]:.2f}{against} at layer {row.layer}"
        verdicts.append(Verdict(above(row[f"{prefix}low"], row[f"{prefix}high"], bar), numbers))
    return all_of(verdicts)
