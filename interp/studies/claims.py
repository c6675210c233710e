"""Claims, each with the rule that judges it from a saved result, and the pieces that such rules are made of.

A threshold is met if the 95% interval lies above it, and missed if it lies below. The thresholds come from
what the papers report, or are a plain majority. A claim must also beat its dullest explanation.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

import interp
from interp.studies.catalogue import MODULES

HOLDS, FAILS, UNSURE, NOT_RUN = "holds", "does not hold", "cannot tell", "not run"
NUMBER_LINE, FOUR_MOVEMENTS, CAUSAL = "Number line (Liu et al.)", "Four movements (Yan)", "Causal questions"
GEOMETRY = "The shape of numbers"

TRIAL_PAIRS = 24
"""With fewer pairs than this, a causal study is a trial, in which the work that comes before a test shrinks too."""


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
    needs: Sequence[str]
    """The tables that hold its controls. A result that an earlier release saved may lack them."""
    of_shape: bool
    """It is about a whole curve, so a run of some layers cannot judge it."""
    by_layer: bool
    """False if it does not depend on which layers were run."""
    if_it_adds: bool
    """It is about how addition is done, so it cannot hold for a model that does not add."""

    @property
    def study(self) -> str:
        """The one in whose file it stands."""
        return next(name for name, module in MODULES.items() if self.judge.__module__ == f"interp.studies.{module}")

    def verdict(self, results: Mapping[str, interp.Result]) -> Verdict:
        result = results.get(self.study)
        if result is None or "settings" not in result.meta:  # a library result may bear a study's name
            return Verdict(NOT_RUN)
        if obstacle := self.obstacle(result):
            return Verdict(UNSURE, obstacle)

        outcome, numbers = self.judge(result)
        if outcome == HOLDS and self.if_it_adds and "caveat" in result.meta:
            outcome, numbers = UNSURE, f"{numbers}; but the model does not write these sums' answers"
        pairs = result.meta["settings"].get("pairs") or TRIAL_PAIRS
        if outcome == FAILS and self.topic == CAUSAL and pairs < TRIAL_PAIRS:
            outcome, numbers = UNSURE, f"{numbers}; but this was a trial, whose directions are fitted on few problems"
        if self.lacks_layers(result):  # what holds at some layer still holds, and a failure needs every layer
            return Verdict(HOLDS if outcome == HOLDS else UNSURE, f"{numbers}; only some layers were run")
        return Verdict(outcome, numbers)

    def obstacle(self, result: interp.Result) -> str | None:
        """Why the rule cannot be applied to a result at all."""
        if result.table.empty:
            return result.meta.get("skipped", "nothing was measured")
        if not set(self.needs) <= set(result.tables):
            return f"this result was saved without the rule's controls: run {self.study} again"
        rests_on_pairs_or_a_best_layer = self.topic in (CAUSAL, GEOMETRY) or {"best", "criteria"} & set(self.needs)
        if rests_on_pairs_or_a_best_layer and "intervals" not in result.meta:
            return f"this result was saved with intervals that were too narrow: run {self.study} again"
        return "only some layers were run" if self.of_shape and self.lacks_layers(result) else None

    def lacks_layers(self, result: interp.Result) -> bool:
        layers = result.meta["settings"]["layers"]
        return bool(self.by_layer and layers and len(layers) <= result.meta["n_layers"])


def claim(
    topic: str,
    text: str,
    *,
    rule: str,
    needs: Sequence[str] = (),
    of_shape: bool = False,
    by_layer: bool = True,
    if_it_adds: bool = False,
) -> Callable[[Judge], Claim]:
    """Make a function of a study's result into a claim. The report finds it in the study's file."""
    return lambda judge: Claim(topic, text, rule, judge, needs, of_shape, by_layer, if_it_adds)


def whether(true: object) -> str:
    return HOLDS if true else FAILS


def above(low: float, high: float, threshold: float) -> str:
    if low >= threshold:
        return HOLDS
    return FAILS if high < threshold else UNSURE


def beats(low: float, high: float, rival_low: float, rival_high: float) -> str:
    """For a claim that one thing does better than another: it is settled where their intervals are apart."""
    if low > rival_high:
        return HOLDS
    return FAILS if high < rival_low else UNSURE


def clears(low: float, control_high: float) -> str:
    """A control that does as well leaves an effect unexplained. It does not refute the claim."""
    return HOLDS if low > control_high else UNSURE


def weakest(outcomes: Iterable[str]) -> str:
    return min(outcomes, key=[FAILS, UNSURE, HOLDS].index)


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    listed = list(verdicts)
    if not listed:
        return Verdict(UNSURE, "nothing was measured")
    return Verdict(weakest(one.outcome for one in listed), "; ".join(one.numbers for one in listed))


def every_probe_reaches(
    threshold: float, best: pd.DataFrame, *, by: str, controls: Sequence[str] = ("majority", "control", "operands")
) -> Verdict:
    """Whether each probe, at a layer chosen on other examples, reaches a threshold and beats these controls."""
    verdicts = []
    for _, row in best.iterrows():
        control = row[list(controls)].astype(float).max()
        outcome = weakest([above(row.low, row.high, threshold), beats(row.low, row.high, control, control)])
        against = f"majority {row.majority:.2f}, operands {row.operands:.2f}"
        verdicts.append(Verdict(outcome, f"{row[by]}: {row.accuracy:.2f}, mostly at layer {row.layer} ({against})"))
    return all_of(verdicts)
