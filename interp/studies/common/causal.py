"""What the causal studies share: problems that the model solves, in three separate sets."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import at_slots, inability, pool, solved

FEWEST = 8
"""A rate over fewer pairs or problems than this is not reported."""

Study = Callable[[interp.Model, interp.Settings], interp.Result]


class TooFew(Exception):
    """There is too little that the model solves for a causal test to mean anything."""


def unless_too_few(*columns: str) -> Callable[[Study], Study]:
    """Turn `TooFew` into a result that says so, with an empty table of these columns."""

    def decorate(study: Study) -> Study:
        @functools.wraps(study)
        def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
            try:
                return study(model, settings)
            except TooFew as reason:
                finding = f"Not measured, since the effects would be noise. {reason}"
                return interp.Result(
                    "skipped", pd.DataFrame(columns=list(columns)), {"skipped": str(reason)}, findings=[finding]
                )

        return run

    return decorate


@dataclass(frozen=True)
class Data:
    """Directions are fitted on `fit`, layers are chosen on `validation`, and rates are reported on `test`."""

    model: interp.Model
    settings: interp.Settings
    pool: list[interp.Problem]
    fit: list[interp.Problem]
    validation: list[interp.Problem]
    test: list[interp.Problem]
    """Only those that the model solves."""
    counts: dict[str, int]

    @classmethod
    def of(cls, model: interp.Model, settings: interp.Settings) -> "Data":
        problems = pool(settings, paper=2500)
        rest, held = interp.split_problems(problems, test_share=0.2, seed=settings.seed)
        fit, validation = interp.split_problems(rest, test_share=0.15, seed=settings.seed)
        test = solved(model, settings, held)
        if len(test) < FEWEST:
            few = f"Of the {len(held)} problems held out the model solves {len(test)}, and {FEWEST} are needed."
            raise TooFew(inability(model, settings, held[:50]) or few)
        counts = {"fit": len(fit), "validation": len(validation), "test": len(held), "test_solved": len(test)}
        return cls(model, settings, problems, fit, validation, test, counts)

    @functools.cached_property
    def _slots(self) -> dict[Any, interp.Activations]:
        return at_slots(self.model, self.settings, self.pool)

    def acts(self, feature: interp.Feature) -> interp.Activations:
        """The pool's activations at the feature's position."""
        if feature.at in self._slots:
            return self._slots[feature.at]
        settings, problems = self.settings, [p for p in self.pool if feature.applies_to(p)]
        return interp.capture(
            self.model, problems, at=feature.at, layers=settings.layers, cache=settings.cache, **settings.format
        )

    def direction(self, feature: interp.Feature, kind: str) -> interp.patching.Direction:
        acts = self.acts(feature).select([p for p in self.fit if feature.applies_to(p)])
        return interp.patching.fit_direction(acts, feature.value, kind, seed=self.settings.seed)

    def pairs(self, problems: Sequence[interp.Problem], feature: interp.Feature, n: int) -> list[Any]:
        """`n` pairs whose feature differs, and half as many in which it is the same."""
        seed = self.settings.seed
        differing = interp.feature_pairs(problems, feature, n, seed=seed) if problems else []
        if len(differing) < min(n, FEWEST):
            raise TooFew(f"The problems that the model solves give only {len(differing)} pairs for the {feature.name}.")
        return differing + interp.feature_pairs(problems, feature, max(1, n // 2), same=True, seed=seed)

    def usable(self, pairs: Sequence[Any]) -> interp.patching.Usable:
        settings = self.settings
        found = pairs and interp.patching.usable_pairs(self.model, pairs, cache=settings.cache, **settings.format)
        if not found or len(found.pairs) < min(len(pairs), FEWEST):
            raise TooFew(f"Too few of {len(pairs)} pairs align token for token and are solved by the model.")
        return found


def block_layers(settings: interp.Settings) -> list[int] | None:
    """The layers asked for, less the embedding, which has no attention or MLP."""
    return None if settings.layers is None else [layer for layer in settings.layers if layer]


def stacked(parts: Mapping[str, Mapping[str, pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """From each place's tables to tables that hold every place, in a first column."""
    names = next(iter(parts.values()))
    joined = {name: pd.concat({place: parts[place][name] for place in parts}, names=["place"]) for name in names}
    return {name: table.drop(columns="model", errors="ignore").reset_index(0) for name, table in joined.items()}
