"""What the addition studies share: one pool of sums, its activations, and ways to report a probe."""

import random
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

import interp
from interp.studies import sharing
from interp.studies.claims import Verdict, above, all_of, beats, weakest
from interp.studies.common.phrases import ON_DIGITS, OPERATIONS, PROBE

CAN_ADD = 0.2
"""A model that solves a smaller share of the pool is said not to add."""

_CURE = "Use a template after which it writes the number at once, with chat off. `interp tokens` shows what is fed."

CARRY_IN, NO_CARRY_IN = "with a carry in", "no carry in"
"""The labels of the rows in a table by column sum."""

CONTROLS = {"operands": ON_DIGITS, "majority": "control: the commonest class", "control": "control: shuffled labels"}


def warn_of_unused(settings: interp.Settings, n: int, which: str) -> None:
    """Warn if only `n` of the user's problems are used. The result records the warning."""
    if n < len(settings.own_problems):
        note = f"some studies use only {n} of your {len(settings.own_problems)} problems: {which}."
        warnings.warn(note, interp.InterpWarning, stacklevel=3)


def own_problems(settings: interp.Settings) -> list[interp.Problem]:
    """The user's problems: of every operation, unless `op` names another than addition."""
    is_any = settings.op == "+"
    problems = settings.sample(settings.own_problems if is_any else _of_the_operation(settings))
    which = "a random sample, as n asks" if is_any else f"{_plural(settings)}{_up_to_n(settings)}"
    warn_of_unused(settings, len(problems), which)
    return problems


def own_sums(settings: interp.Settings) -> list[interp.Problem]:
    """The distinct additions among the user's problems."""
    sums = settings.sample(dict.fromkeys(_of_the_operation(settings)))
    warn_of_unused(settings, len(sums), f"distinct sums{_up_to_n(settings)}")
    return sums


def _of_the_operation(settings: interp.Settings) -> list[interp.Problem]:
    problems = [problem for problem in settings.own_problems if problem.op in settings.operators]
    if settings.own_problems and not problems:
        kind = "additions" if settings.op == "+" else _plural(settings)
        raise interp.InputError(f"this study needs {kind}, and there is none among your problems.")
    return problems


def _plural(settings: interp.Settings) -> str:
    return OPERATIONS[settings.op].plural


def _up_to_n(settings: interp.Settings) -> str:
    return f", from a sample of {settings.n}" if settings.n and settings.n < len(settings.own_problems) else ""


def pool(settings: interp.Settings, paper: int = 1000, quick: int = 1000) -> list[interp.Problem]:
    """Sampled problems of the settings' operation, or the user's that have the commonest answer length and no sign."""
    if not settings.own_problems:
        return sampled_problems(settings, settings.size(quick, paper))
    own = dict.fromkeys(problem for problem in _of_the_operation(settings) if problem.answer >= 0)
    if not own:
        raise interp.InputError("this study needs answers of 0 or more, and all your subtractions have negative ones.")
    kind = "subtractions, not negative," if settings.op == "-" else _plural(settings)
    return _of_the_commonest_length(settings, settings.sample(own), kind)


def sampled_problems(settings: interp.Settings, n: int) -> list[interp.Problem]:
    """Problems with three-digit answers: of three-digit operands or, as in the addition paper, of factors up to 99."""
    if settings.op in ("+", "-"):
        return interp.sample_problems(n, digits=3, op=settings.op, answer_digits=3, seed=settings.seed)
    return [replace(problem, op=settings.op) for problem in interp.product_problems(n, seed=settings.seed)]


def _of_the_commonest_length(
    settings: interp.Settings, problems: Sequence[interp.Problem], kind: str
) -> list[interp.Problem]:
    problems = _shuffled(problems, settings.seed)
    ((length, _),) = Counter(len(str(p.answer)) for p in problems).most_common(1)
    kept = [p for p in problems if len(str(p.answer)) == length]
    warn_of_unused(settings, len(kept), f"distinct {kind} with answers of {length} digits{_up_to_n(settings)}")
    return kept


def _shuffled(problems: Sequence[interp.Problem], seed: int) -> list[interp.Problem]:
    """Shuffle, whatever the given order. Many steps take the first few problems, which in a sorted file are alike."""
    return sorted(problems, key=lambda problem: random.Random(f"{seed} {problem}").random())


def places(problems: Sequence[interp.Problem]) -> tuple[str, ...]:
    """The places of a pool's answers, from the ones up."""
    return interp.PLACES[: len(str(problems[0].answer))]


def carrying_places(problems: Sequence[interp.Problem]) -> list[str]:
    """The ones and the tens, where the answers have a digit above them to carry into."""
    below_the_top = places(problems)[:-1]
    return [place for place in ("ones", "tens") if place in below_the_top]


def carry_in(problem: interp.Problem, place: str) -> int:
    """The carry that comes into this place from the column below."""
    k = interp.PLACES.index(place)
    return problem.carry(k - 1) if k else 0


def middle_place(problems: Sequence[interp.Problem]) -> str:
    """The tens, or the ones if the answers have a single digit."""
    return "tens" if "tens" in places(problems) else "ones"


def first_written_place(settings: interp.Settings, problems: Sequence[interp.Problem]) -> str:
    """The place of the answer's first digit: the highest, unless the template reverses the answer."""
    spans = problems[0].prompt(settings.template).answer_spans
    return min(places(problems), key=spans.__getitem__)


def answer_positions(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem]
) -> dict[str, str]:
    """For each place, in the order written, a name of the position that predicts it. Places in one token share theirs.

    A position that is the prompt's last token is called `last`. The first 50 problems must agree on what is shared.
    """
    tables = [interp.tokens(model, problem, **settings.format) for problem in problems[:50]]
    spans = problems[0].prompt(settings.template).answer_spans
    names = {"last": "last"} | {place: f"answer.{place}" for place in sorted(places(problems), key=spans.__getitem__)}
    tokens = {name: [token_at(table, name).position for table in tables] for name in names.values()}
    return {
        place: next(first for first in tokens if tokens[first] == tokens[name])
        for place, name in names.items()
        if place != "last"
    }


def is_one_token(positions: Mapping[str, str]) -> bool:
    """Whether the `answer_positions` are of answers that have several digits, all in one token."""
    return len(positions) > 1 and len(set(positions.values())) == 1


def token_at(tokens: pd.DataFrame, name: str) -> Any:
    """The row of an `interp.tokens` table at a named position: the last, if it has several."""
    return tokens[[name in names.split() for names in tokens.names]].iloc[-1]


def capture_answer_positions(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem]
) -> dict[Any, interp.Activations]:
    """Activations at `last` and where each answer digit is predicted. Studies ask for all, so they share one pass."""
    positions = ["last", *(f"answer.{place}" for place in places(problems))]
    return interp.capture_each(
        model, problems, positions, layers=settings.layers, cache=settings.cache, **settings.format
    )


def capture_last_token(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem]
) -> interp.Activations:
    return interp.capture(model, problems, at="last", layers=settings.layers, cache=settings.cache, **settings.format)


def solved(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem], **format: Any
) -> list[interp.Problem]:
    """The problems whose right answer the model writes at the answer's positions, where a causal test reads it.

    For a share that is reported, pass `exact_tokens=False`, so that it agrees with the study `accuracy`.
    """
    options = {"exact_tokens": True, **settings.format, **format}
    known = sharing.for_this_study(model, settings).solved.setdefault(tuple(options.items()), {})
    if new := [problem for problem in dict.fromkeys(problems) if problem not in known]:
        known |= zip(new, interp.solves(model, new, cache=settings.cache, **options), strict=True)
    return [problem for problem in problems if known[problem]]


def numbers_written(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem]
) -> dict[interp.Problem, int | None]:
    """What `interp.answers` gives for each problem. A run decodes each only once."""
    known = sharing.for_this_study(model, settings).written.setdefault(tuple(settings.format.items()), {})
    if new := [problem for problem in dict.fromkeys(problems) if problem not in known]:
        known |= zip(new, interp.answers(model, new, **settings.format), strict=True)
    return {problem: known[problem] for problem in problems}


def probe_chart(title: str, panels: Sequence[str], **fields: Any) -> interp.charts.Curves:
    labels = {"accuracy": PROBE, **CONTROLS}
    return interp.charts.Curves(
        y="accuracy", panels=panels, references=list(CONTROLS), title=title, labels=labels, **fields
    )


def peak(rows: pd.DataFrame, column: str = "accuracy") -> Any:
    """The first row at which the column is highest."""
    return rows.iloc[rows[column].argmax()]


def accuracies(best: pd.DataFrame, by: str) -> str:
    """In words: each probe's accuracy at its best layer, and then the two controls that matter most."""
    each = [f"{row.accuracy:.2f} ({row[by]}, mostly layer {row.layer})" for _, row in best.iterrows()]
    operands, majority = (", ".join(f"{value:.2f}" for value in best[name]) for name in ("operands", "majority"))
    return f"{', '.join(each)}. A probe on the operands' digits gets {operands}, and the commonest class {majority}"


def inability(model: interp.Model, settings: interp.Settings, sums: Sequence[interp.Problem]) -> str | None:
    """Why the model seldom writes the true answer at the answer's positions, or None if it often does."""
    enough = CAN_ADD * len(sums)
    if len(solved(model, settings, sums)) >= enough:
        return None
    written = interp.answers(model, sums, **settings.format)
    right = [problem for problem, number in zip(sums, written, strict=True) if number == problem.answer]
    if len(right) >= enough:
        (reply,) = interp.generate(model, right[:1], **settings.format)
        return (
            f"This model solves {len(right)} of {len(sums)} problems, but not in the tokens that are expected after "
            f"this template: to {right[0]} it replies {reply!r}. {_CURE}"
        )
    unread = [problem for problem, number in zip(sums, written, strict=True) if number is None]
    if len(right) + len(unread) >= enough and (reply := _prose_with_the_answer(model, settings, unread)):
        return f"This model answers in prose, from which no number is read, such as {reply!r}. {_CURE}"
    verb = OPERATIONS[sums[0].op].verb
    return f"This model cannot {verb} with this prompt: it solves {len(right)} of {len(sums)} problems."


def _prose_with_the_answer(
    model: interp.Model, settings: interp.Settings, problems: Sequence[interp.Problem]
) -> str | None:
    """A reply that has the true answer inside a sentence, if enough of the first few problems get such a reply."""
    tried = [problem for problem in problems if problem.answer not in problem.operands][:10]
    openings = interp.generate(model, tried, max_tokens=4, **settings.format) if tried else []
    if not any(re.match(r"\W*[A-Z][a-z' ]{2}", opening) for opening in openings):  # no sentence, so no long wait
        return None
    replies = interp.generate(model, tried, max_tokens=48, **settings.format)
    found = [
        reply
        for problem, reply in zip(tried, replies, strict=True)
        if re.search(rf"(?<![0-9])({problem.answer}|{problem.answer:,})(?![0-9])", reply)
    ]
    return found[0] if found and len(found) >= CAN_ADD * len(tried) else None


def with_caveat(model: interp.Model, settings: interp.Settings, result: interp.Result) -> interp.Result:
    """If the model cannot do the settings' operation, say so in the result's first finding and in its `meta`."""
    problems = _shuffled(settings.own_problems, settings.seed) or pool(settings)
    if caveat := inability(model, settings, [p for p in problems if p.op in settings.operators][:50]):
        operation = OPERATIONS[settings.op].name
        caveat += f" As it is, what can be read from its states says nothing about how {operation} is done."
        return replace(result, meta={**result.meta, "caveat": caveat}, findings=[caveat, *result.findings])
    return result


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


def not_addition(result: interp.Result) -> str:
    """For a claim's `unless=`."""
    op = result.meta["settings"].get("op", "+")
    return "" if op == "+" else f"it is about addition, and this run is of {OPERATIONS[op].name}"


def in_one_token(result: interp.Result) -> str:
    """For the `unless=` of a claim about models that write a digit at a time."""
    return "this model writes the whole answer as one token" if result.meta.get("one_token") else ""


def in_several_tokens(result: interp.Result) -> str:
    """For the `unless=` of a claim about models that write the answer as one token."""
    return "" if result.meta.get("one_token") else "this model does not write the whole answer as one token"
