"""Prompts like the explained one: to average over, to plot neurons on, and to swap states with."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import NamedTuple

from interp.core.names import DEFAULT_TEMPLATE
from interp.engine.logits import logits
from interp.explanation.feeding import HERE, as_fed
from interp.explanation.focus import Focus
from interp.tasks.arithmetic.datasets import numbers
from interp.tasks.arithmetic.places import PLACES, n_digits, with_digit
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.scoring import same_shape
from interp.tasks.prompts import AnyPrompt, Prompt, name_of
from interp.tokenization.encoding import encode

_REFERENCES, _DRAWS, _SOURCES_TRIED, _PLACES_PLOTTED = 48, 5000, 16, 3


class Cell(NamedTuple):
    """The explained problem with both operands' digits at one place changed, to `x` and `y`."""

    place: int
    x: int
    y: int


@dataclass(frozen=True)
class Similar:
    """All are prompts of tokens, followed by their true answers, with the explained position named."""

    references: list[Prompt]
    """What an ablation averages over. With none, it writes zeros."""
    cells: dict[Cell, Prompt]
    source: tuple[str, Prompt] | None
    """A prompt after which the model writes the rival token, with its name."""
    notes: list[str]


def find_similar(focus: Focus, reference: Sequence[AnyPrompt] | None, seed: int) -> Similar:
    problem = focus.prompt.source
    is_problem = isinstance(problem, Problem) and focus.answer[: focus.index] == focus.prompt.answer[: focus.index]
    neighbours: dict[Cell, Problem] = _neighbours(focus, problem) if is_problem else {}  # type: ignore[arg-type]
    others = reference or (_random_problems(focus, problem, seed) if is_problem else [])  # type: ignore[arg-type]
    fed = _with_answers(focus, [*neighbours.values(), *others])

    def distance(other: AnyPrompt) -> int:
        if isinstance(other, Problem) and isinstance(problem, Problem):
            return abs(other.a - problem.a) + abs(other.b - problem.b)
        return 0

    with_rival = (*focus.answer[: focus.index], focus.rival)
    likely = [one for one, own in fed.items() if tuple(own.answer or ())[: len(with_rival)] == with_rival]
    spread = sorted(likely, key=distance)[:: 1 + len(likely) // _SOURCES_TRIED]  # the nearest may all share an error
    tried = [one for one in dict.fromkeys([*spread, *(reference or ())]) if one in fed]
    tried = [one for one in tried if one != problem][:_SOURCES_TRIED]
    source = _clear_source(focus, {one: fed[one] for one in tried})
    short = sum(one not in fed for one in reference or ())
    return Similar(
        [fed[one] for one in others if one in fed and one != problem],
        {cell: fed[one] for cell, one in neighbours.items() if one in fed},
        None if source is None else (name_of(source), fed[source]),
        [f"{short} of the references are left out, since their answers are too short to reach this token."]
        * bool(short),
    )


def _clear_source(focus: Focus, candidates: dict[AnyPrompt, Prompt]) -> AnyPrompt | None:
    """The first after which the model writes the rival, by over half the widest lead. A near tie would swap noise."""
    if not candidates:
        return None
    found = logits(focus.model, candidates.values(), at=HERE)
    leads = (found[:, focus.rival] - found[:, focus.token]) * (found.argmax(-1) == focus.rival)
    return next((one for one, lead in zip(candidates, leads, strict=True) if lead > leads.max() / 2), None)


def _with_answers(focus: Focus, prompts: Sequence[AnyPrompt]) -> dict[AnyPrompt, Prompt]:
    """Each prompt with its own answer or, if it has none, with the explained one. Too short an answer leaves it out."""
    encoded = encode(focus.model, dict.fromkeys(prompts), **focus.prompt.format) if prompts else []
    answers = [prompt.answer or focus.answer for prompt in encoded]
    return {
        prompt.source: as_fed(prompt, answer, focus.index)
        for prompt, answer in zip(encoded, answers, strict=True)
        if focus.index < len(answer)
    }


def _is_alike(focus: Focus, problem: Problem, other: Problem) -> bool:
    return same_shape(problem, other, focus.prompt.format.get("template", DEFAULT_TEMPLATE)) and (
        (n_digits(other.a), n_digits(other.b)) == (n_digits(problem.a), n_digits(problem.b))
    )


def _neighbours(focus: Focus, problem: Problem) -> dict[Cell, Problem]:
    """Every pair of digits at each of up to three places, around the place that the explained token writes."""
    names = focus.prompt.names
    written = next((k for k, place in enumerate(PLACES) if focus.position in names.get(f"answer.{place}", ())), 0)
    first = max(0, min(written - 1, problem.width - _PLACES_PLOTTED))
    found = {}
    for place, x, y in product(range(first, min(first + _PLACES_PLOTTED, problem.width)), range(10), range(10)):
        other = replace(problem, a=with_digit(problem.a, place, x), b=with_digit(problem.b, place, y))
        if _is_alike(focus, problem, other):
            found[Cell(place, x, y)] = other
    return found


def _random_problems(focus: Focus, problem: Problem, seed: int) -> list[Problem]:
    """Problems of the same operation, whose operands and answers are as long."""
    rng, ranges = random.Random(seed), [numbers(n_digits(operand)) for operand in (problem.a, problem.b)]
    drawn = dict.fromkeys(tuple(map(rng.choice, ranges)) for _ in range(_DRAWS))
    problems = (Problem(a, b, problem.op) for a, b in drawn)
    return list(islice((one for one in problems if one != problem and _is_alike(focus, problem, one)), _REFERENCES))
