"""Claims about a study's result, and the pieces that their rules are made of.

A rule gives one of three outcomes: `HOLDS`, `FAILS` or `UNSURE`. A threshold is met if the 95% interval lies above
it, and missed if the interval lies below it. A claim should also beat its dullest explanation.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import interp
from interp.studies.evidence import Answer as Answer, Evidence as Evidence

HOLDS = "holds"
FAILS = "does not hold"
UNSURE = "cannot tell"
FROM_WORST_TO_BEST = (FAILS, UNSURE, HOLDS)

# The four headings of the report's opening.
KNOWS = "What does it know about numbers?"
USES = "What does it use?"
ALGORITHM = "By which algorithm?"
ERRS = "Why does it err?"

# The topics of the built-in claims.
NUMBER_LINE, GEOMETRY = "Number line (Liu et al.)", "The shape of numbers"
FOUR_MOVEMENTS, CAUSAL = "Four movements (Yan)", "Causal questions"

TRIAL_PAIRS = 24
"""With fewer pairs than this, a causal study is a trial, which also fits and chooses on fewer problems."""


class Verdict(NamedTuple):
    """What a claim's rule finds.

    Args:
        outcome: `HOLDS`, `FAILS` or `UNSURE`.
        numbers: The measurements that decided it, as the report should show them.
    """

    outcome: str
    numbers: str = ""


Judge = Callable[["interp.Result"], Verdict]
Sentence = Callable[["interp.Result"], str | Answer]


@dataclass(eq=False)
class Claim:
    """A statement about a study's result, with the rule that judges it. `Study.claim` makes one and explains it."""

    name: str
    text: str
    rule: str
    judge: Judge
    topic: str = ""
    by_layer: bool = False
    whole_curve: bool = False
    needs_addition: bool = False
    unless: Callable[["interp.Result"], str] | None = None
    heading: str = ""
    question: str = ""
    sentence: Sentence | None = None
    yes: str = ""
    no: str = ""

    @property
    def wording(self) -> tuple[str, str, str]:
        """What tells two claims of one study apart. A user may have changed a rule between two models' runs."""
        return self.text, self.rule, self.question

    def answers(self, heading: str, question: str, *, yes: str = "", no: str = "") -> Callable[[Sentence], Sentence]:
        """Put this claim in the report's opening, as a question that its verdict answers with yes or no.

        The decorated function turns the result into the sentence that follows. That sentence should give the
        measurement and its control, in words that are true whatever the verdict is. If it is written with an
        `Evidence`, its numbers get a table and a figure of their own.

        Args:
            heading: The heading to stand under: `KNOWS`, `USES`, `ALGORITHM`, `ERRS`, or text of your own.
            question: A question whose answer is yes if the claim holds.
            yes: What was found if the claim holds, in a plain sentence that may open the heading.
            no: The same, if it does not hold.
        """

        def decorate(sentence: Sentence) -> Sentence:
            self.heading, self.question, self.sentence, self.yes, self.no = heading, question, sentence, yes, no
            return sentence

        return decorate

    def why_inapplicable(self, result: "interp.Result") -> str:
        """The reason why the claim has no meaning for this result's model, or nothing if it has one.

        Args:
            result: What `run_study` returned for this claim's study.
        """
        if result.meta.get("inapplicable"):
            return str(result.meta["skipped"])
        return str(self.unless(result) or "") if self.unless and not result.table.empty else ""

    def verdict(self, result: "interp.Result") -> Verdict:
        """Apply the rule, and allow for a run that was too small to settle the claim.

        Args:
            result: What `run_study` returned for this claim's study.
        """
        if obstacle := self._obstacle(result):
            return Verdict(UNSURE, obstacle)
        verdict = self.judge(result)
        if not isinstance(verdict, Verdict) or verdict.outcome not in FROM_WORST_TO_BEST:
            raise interp.InputError(
                f"a rule must return claims.Verdict(outcome, numbers), not {verdict!r}. The outcome comes from a "
                "helper such as claims.above, or from claims.whether for a condition."
            )

        outcome, numbers = verdict
        if outcome == HOLDS and self.needs_addition and "caveat" in result.meta:
            outcome, numbers = UNSURE, f"{numbers}; but the model does not write these sums' answers"
        pairs = result.meta["settings"].get("pairs") or TRIAL_PAIRS
        if outcome == FAILS and self.topic == CAUSAL and pairs < TRIAL_PAIRS:
            outcome, numbers = UNSURE, f"{numbers}; but this was a trial, whose directions are fitted on few problems"
        if self._lacks_layers(result):  # what holds at some layer still holds, but a failure needs every layer
            return Verdict(HOLDS if outcome == HOLDS else UNSURE, f"{numbers}; only some layers were run")
        return Verdict(outcome, numbers)

    def answer(self, result: "interp.Result") -> Answer:
        """The sentence for the report's opening, with its numbers. It is empty if this claim answers no question there.

        Args:
            result: What `run_study` returned for this claim's study.
        """
        if self.sentence is None:
            return Answer("")
        if obstacle := self._obstacle(result):
            return Answer(f"{obstacle[0].upper()}{obstacle[1:].rstrip('.')}.")
        if not isinstance(said := self.sentence(result), str | Answer):
            raise interp.InputError(f"it must return a sentence, not {said!r}.")
        sentence, rows = said if isinstance(said, Answer) else Answer(said)
        return Answer(sentence + (" Only some layers were run." if self._lacks_layers(result) else ""), rows)

    def _obstacle(self, result: "interp.Result") -> str:
        """The reason why the rule cannot be applied at all, if there is one."""
        if result.table.empty:
            return str(result.meta.get("skipped", "nothing was measured"))
        if reason := self.why_inapplicable(result):
            return reason
        return "only some layers were run" if self.whole_curve and self._lacks_layers(result) else ""

    def _lacks_layers(self, result: "interp.Result") -> bool:
        layers = result.meta["settings"]["layers"]
        return bool(self.by_layer and layers and len(layers) <= result.meta["n_layers"])


def whether(true: object) -> str:
    """The outcome of a condition that has no sampling error.

    Args:
        true: The condition.
    """
    return HOLDS if true else FAILS


def above(low: float, high: float, threshold: float) -> str:
    """The outcome of the claim that a value reaches a threshold.

    Args:
        low: The lower end of the value's interval.
        high: The upper end.
        threshold: The least value that counts.
    """
    if low >= threshold:
        return HOLDS
    return FAILS if high < threshold else UNSURE


def beats(low: float, high: float, rival_low: float, rival_high: float) -> str:
    """The outcome of the claim that a value exceeds a rival's. It is settled where their intervals are apart.

    Args:
        low: The lower end of the value's interval.
        high: The upper end.
        rival_low: The lower end of the rival's interval.
        rival_high: The upper end.
    """
    if low > rival_high:
        return HOLDS
    return FAILS if high < rival_low else UNSURE


def clears(low: float, control_high: float) -> str:
    """The outcome of a comparison with a control. A control that does as well refutes nothing, so it gives `UNSURE`.

    Args:
        low: The lower end of the effect's interval.
        control_high: The upper end of the control's interval.
    """
    return HOLDS if low > control_high else UNSURE


def weakest(outcomes: Iterable[str]) -> str:
    """The outcome of a claim that needs several conditions.

    Args:
        outcomes: The outcome of each condition.
    """
    return min(outcomes, key=FROM_WORST_TO_BEST.index)


def all_of(verdicts: Iterable[Verdict]) -> Verdict:
    """One verdict from several that must all hold, with their numbers joined.

    Args:
        verdicts: One for each part of the claim, such as each carry.
    """
    listed = list(verdicts)
    if not listed:
        return Verdict(UNSURE, "nothing was measured")
    return Verdict(weakest(one.outcome for one in listed), "; ".join(one.numbers for one in listed))
