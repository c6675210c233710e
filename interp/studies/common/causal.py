"""What the causal studies share: problems that the model solves, in three separate sets."""

import functools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

import interp
from interp.studies import sharing
from interp.studies.claims import TRIAL_PAIRS
from interp.studies.common.addition import (
    answer_positions,
    carrying_places,
    inability,
    is_one_token,
    numbers_written,
    pool,
    solved,
)
from interp.studies.common.phrases import OPERATIONS, in_words, percent

FEWEST = 8
"""A rate over fewer pairs or problems than this is not reported."""

Study = Callable[..., interp.Result]


class TooFew(Exception):
    """The model solves too few problems for a causal test to mean anything."""


def not_measured(reason: TooFew, columns: Sequence[str]) -> interp.Result:
    finding = f"Not measured, since the effects would be noise. {reason}"
    return interp.Result("skipped", pd.DataFrame(columns=list(columns)), {"skipped": str(reason)}, findings=[finding])


def unless_too_few(*columns: str) -> Callable[[Study], Study]:
    """Turn `TooFew` into a result that says so, with an empty table of these columns."""

    def decorate(study: Study) -> Study:
        @functools.wraps(study)
        def run(model: interp.Model, settings: interp.Settings, **more: Any) -> interp.Result:
            try:
                return study(model, settings, **more)
            except TooFew as reason:
                return not_measured(reason, columns)

        return run

    return decorate


@dataclass(frozen=True)
class SplitSums:
    """Directions are fitted on `fit`, layers are chosen on `validation`, and rates are reported on `test`."""

    model: interp.Model
    settings: interp.Settings
    pool: list[interp.Problem]
    fit: list[interp.Problem]
    validation: list[interp.Problem]
    test: list[interp.Problem]
    """The held-out problems that the model solves."""
    unfiltered: list[interp.Problem]
    """All held-out problems, solved or not."""
    counts: dict[str, int]

    @property
    def op(self) -> Any:
        """The operator of the pool's problems."""
        return self.pool[0].op

    @functools.cached_property
    def answer_positions(self) -> dict[str, str]:
        """The position that predicts each place's digit."""
        return answer_positions(self.model, self.settings, self.pool)

    @property
    def one_token(self) -> bool:
        """Whether one token holds all of an answer's digits."""
        return is_one_token(self.answer_positions)

    def in_words(self, position: str) -> str:
        return in_words(position, self.one_token)

    @property
    def meta(self) -> dict[str, Any]:
        """For a result: the counts, and the sentence on the model's accuracy with which the report opens."""
        meta = {"counts": self.counts, "one_token": self.one_token}
        if self.op not in self.settings.operators:
            return meta
        n, plural = self.counts["test"], OPERATIONS[self.op].plural
        kind = f"of your own {plural}" if self.settings.own_problems else f"three-digit {plural}"
        note = f"The model gets {percent(self.counts['test_solved'] / n)} of {n} {kind} right"
        if self.one_token:
            note += ", and writes each as one token"
        elif len(set(self.answer_positions.values())) == len(self.answer_positions) > 1:
            note += ", and writes one digit per token"
        return meta | {"ability_note": f"{note}."}

    @functools.cached_property
    def work(self) -> sharing.PoolWork:
        return sharing.for_this_study(self.model, self.settings).on(self.pool)

    def states(self, *positions: str) -> list[interp.Activations]:
        """The pool's activations at positions that every problem has. A run captures each position once.

        The first pass takes the answer positions too, since they then cost little.
        """
        settings, known = self.settings, self.work.states
        if any(at not in known for at in positions):
            missing = [at for at in dict.fromkeys([*positions, *self._answer_names]) if at not in known]
            options: dict[str, Any] = {"layers": settings.layers, "cache": settings.cache, **settings.format}
            known |= interp.capture_each(self.model, self.pool, missing, **options)
        return [known[at] for at in positions]

    @property
    def _answer_names(self) -> list[str]:
        return list(dict.fromkeys(self.answer_positions.values()))

    def acts(self, feature: interp.Feature, at: str | None = None) -> interp.Activations:
        """The activations of the pool's problems that have a feature, at its own position or at another."""
        at = at or feature.at
        if all(map(feature.applies_to, self.pool)):
            (acts,) = self.states(self.answer_positions.get(at.removeprefix("answer."), at))
            return replace(acts, meta={**acts.meta, "at": at})
        settings, problems = self.settings, [p for p in self.pool if feature.applies_to(p)]
        return interp.capture(
            self.model, problems, at=at, layers=settings.layers, cache=settings.cache, **settings.format
        )

    def training(self, feature: interp.Feature, at: str | None = None) -> interp.Activations:
        """The activations to fit a feature's direction on, at its own position or at another."""
        return self.acts(feature, at).select([p for p in self.fit if feature.applies_to(p)])

    def direction(self, feature: interp.Feature, kind: Any) -> interp.patching.Direction:
        return interp.patching.fit_direction(self.training(feature), feature.value, kind, seed=self.settings.seed)

    def layers_to_choose_from(self) -> list[int]:
        """The layers asked for, less the last: a swap that works there has only overwritten the answer."""
        last = self.model.cfg.n_layers
        layers = list(self.settings.layers or range(last + 1))
        return [layer for layer in layers if layer < last] or layers

    def interchange(
        self, pairs: Sequence[Any], feature: interp.Feature, directions: list[Any], layers: Any = None, **more: Any
    ) -> interp.Result:
        options = self.settings.format | more
        return interp.patching.interchange(self.model, pairs, feature, directions=directions, layers=layers, **options)

    def pairs(self, problems: Sequence[interp.Problem], feature: interp.Feature, n: int) -> list[Any]:
        """`n` pairs whose feature differs, and half as many in which it is the same."""
        seed = self.settings.seed
        differing = interp.feature_pairs(problems, feature, n, seed=seed) if problems else []
        if len(differing) < min(n, FEWEST):
            raise TooFew(f"The problems that the model solves give only {len(differing)} pairs for the {feature.name}.")
        return differing + interp.feature_pairs(problems, feature, max(1, n // 2), same=True, seed=seed)

    def unfiltered_pairs(self, feature: interp.Feature, n: int) -> list[Any]:
        """Solved bases with any held-out source: `n` pairs whose feature differs, and `n` in which it is the same."""
        draw = functools.partial(interp.feature_pairs, sources=self.unfiltered, seed=self.settings.seed)
        return draw(self.test, feature, n) + draw(self.test, feature, n, same=True)

    def usable(self, pairs: Sequence[Any]) -> interp.patching.Usable:
        if pairs:
            found = interp.patching.usable_pairs(self.model, pairs, cache=self.settings.cache, **self.settings.format)
            if len(found.pairs) >= min(len(pairs), FEWEST):
                return found
        raise TooFew(f"Too few of {len(pairs)} pairs align token for token and are solved by the model.")


def split_sums(
    model: interp.Model,
    settings: interp.Settings,
    problems: Sequence[interp.Problem] = (),
    test_share: float = 0.2,
    *,
    by_answer: bool = False,
    needs_solved: bool = True,
) -> SplitSums:
    """Hold out `test_share` of the problems, by default the pool. Fit on 85% of the rest, and choose on 15%.

    With `by_answer`, no answer is in two of the sets, so that a fit cannot pass by remembering each answer's state.
    Unless `needs_solved` is off, a model that solves too few of the held-out problems raises `TooFew`.
    """
    problems = list(problems) or pool_for_pairs(settings)
    split = _split_by_answer if by_answer else interp.split_problems
    rest, held = split(problems, test_share=test_share, seed=settings.seed)
    fit, validation = split(rest, test_share=0.15, seed=settings.seed)
    test = solved(model, settings, held)
    if needs_solved and len(test) < FEWEST:
        few = f"Of the {len(held)} problems held out the model solves {len(test)}, and {FEWEST} are needed."
        raise TooFew(inability(model, settings, held[:50]) or few)
    # A right answer in other tokens is of no use to a causal test, but it counts towards the model's accuracy.
    others = numbers_written(model, settings, sorted(set(held) - set(test)))
    right = len(test) + sum(number == problem.answer for problem, number in others.items())
    counts = {"fit": len(fit), "validation": len(validation), "test": len(held)}
    counts |= {"test_solved": right, "test_usable": len(test)}
    return SplitSums(model, settings, problems, fit, validation, test, held, counts)


@contextmanager
def shared_sums(
    model: interp.Model,
    settings: interp.Settings,
    problems: Sequence[interp.Problem] = (),
    test_share: float = 0.5,
    **options: bool,
) -> Iterator[SplitSums]:
    """`split_sums`, for studies that edit the same problems many times. The problems' keys and values are kept.

    Studies that leave `test_share` as it is get the same split, and so share their directions and layers too.
    """
    problems = list(problems) or pool_for_pairs(settings)
    with sharing.for_this_study(model, settings).on(problems).prefixes.in_use():
        yield split_sums(model, settings, problems, test_share, **options)


def _split_by_answer(
    problems: Sequence[interp.Problem], *, test_share: float, seed: int
) -> tuple[list[interp.Problem], list[interp.Problem]]:
    answers = sorted({problem.answer for problem in problems})
    held = set(random.Random(seed).sample(answers, round(test_share * len(answers))))
    return [p for p in problems if p.answer not in held], [p for p in problems if p.answer in held]


def pool_for_pairs(settings: interp.Settings) -> list[interp.Problem]:
    n = trial_problems(settings)
    return pool(settings, quick=n or 1000, paper=n or 2500)


def is_trial(settings: interp.Settings) -> bool:
    """Whether so few pairs are asked for that the study is only being tried out."""
    return settings.pairs is not None and settings.pairs < TRIAL_PAIRS


def trial_problems(settings: interp.Settings) -> int | None:
    """The size of the pool in a trial, unless the user has chosen it."""
    if not is_trial(settings) or settings.n or settings.own_problems:
        return None
    warn_of_trial(settings)
    return 20 * max(FEWEST, settings.pairs or 0)


def warn_of_trial(settings: interp.Settings) -> None:
    note = (
        f"with only {settings.pairs} pairs this is a trial, in which fitting and choosing get fewer problems too. "
        f"A claim is judged not to hold only with {TRIAL_PAIRS} or more."
    )
    warnings.warn(note, interp.InterpWarning, stacklevel=2)


def column_features(sums: SplitSums) -> dict[str, interp.Feature]:
    """The carry, or in subtractions the borrow, of each place that has one."""
    feature_of = interp.Feature.borrow if sums.op == "-" else interp.Feature.carry
    return {place: feature_of(place) for place in carrying_places(sums.pool)}


def block_layers(settings: interp.Settings) -> list[int] | None:
    """The layers asked for, less the embedding, which has no attention or MLP."""
    return None if settings.layers is None else [layer for layer in settings.layers if layer]


def by_place(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Each place's table, one below the other, with the place in a first column."""
    return pd.concat(tables, names=["place"]).drop(columns="model", errors="ignore").reset_index("place")
