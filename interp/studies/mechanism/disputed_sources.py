"""Source sums on which the hypotheses disagree, what a swap from each does, and those effects by dose."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

import interp
from interp.studies.common.addition import CARRY_IN, NO_CARRY_IN, carry_in
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.coordinate import Coordinate
from interp.studies.common.preference import whose_carry_moves_one_digit, with_other_carry
from interp.studies.common.selection import pair_groups

DISPUTED = (8, 9, 10)
"""The column sums around the threshold. A 9 with a carry in is a cascade."""
_BINS = 10


def build_sources(sums: SplitSums, place: str) -> list[interp.Problem]:
    """Held-out sums with this column and those below it rewritten: every column sum, with and without a carry in.

    The disputed sums get six times as many. Sources need not be solved.
    """
    rng, seen = random.Random(sums.settings.seed), {p.group for p in (*sums.fit, *sums.validation)}
    carries = (0,) if place == "ones" else (0, 1)
    each = sums.settings.by_preset(8, 24) // len(carries)
    sources: dict[tuple[int, int], interp.Problem] = {}
    for column, incoming in itertools.product(range(19), carries):
        wanted = len(sources) + each * (6 if column in DISPUTED else 1)
        for source in itertools.islice(_rewritten(sums.unfiltered, place, column, rng), 2000):
            if source and carry_in(source, place) == incoming and source.group not in seen:
                sources.setdefault(source.group, source)
            if len(sources) == wanted:
                break
    return list(sources.values())


def _rewritten(
    problems: Sequence[interp.Problem], place: str, column: int, rng: random.Random
) -> Iterator[interp.Problem | None]:
    """Endless draws with this column sum. None stands for one in which a number would change its length."""
    unit = 10 ** interp.PLACES.index(place)
    while True:
        old, digit = rng.choice(problems), rng.randint(max(0, column - 9), min(9, column))
        a = old.a - old.a % (10 * unit) + digit * unit + rng.randrange(unit)
        b = old.b - old.b % (10 * unit) + (column - digit) * unit + rng.randrange(unit)
        new = interp.Problem(a, b)
        yield new if _lengths(new) == _lengths(old) else None


def _lengths(problem: interp.Problem) -> list[int]:
    return [len(str(number)) for number in (problem.a, problem.b, problem.answer)]


def swap_from(sums: SplitSums, place: str, coordinate: Coordinate, sources: Sequence[interp.Problem]) -> pd.DataFrame:
    """Swap from each source into one solved base that carries and one that does not. Return a row for each trial.

    `carries` is whether the base's digit is then written with a carry, and `matched` the same under a random patch.
    """
    carry, above = coordinate.feature, str(coordinate.feature.place)

    def digits(base: interp.Problem) -> tuple[int, int]:
        without = base.digit(above) - base.carry(place)
        return without, without + 1

    rng, pairs = random.Random(sums.settings.seed), []
    bases = whose_carry_moves_one_digit(sums.test, place)
    for source, carries in itertools.product(sources, (0, 1)):
        # A swap that copies the source's digit must not pass for either outcome.
        if fitting := [b for b in bases if b.carry(place) == carries and source.digit(above) not in digits(b)]:
            pairs.append((rng.choice(fitting), source))
    if min(sum(base.carry(place) == carries for base, _ in pairs) for carries in (0, 1)) < FEWEST:
        raise TooFew(f"Too few sources and solved bases can be made to test hypotheses about the {carry.name}.")

    # Every pair counts as differing, so that each is scored both for the base's own carry and for the other.
    either_way = replace(carry, value=str, counterfactual=lambda base, _: with_other_carry(base, place))
    direction = coordinate.direction.select([coordinate.layer])
    swaps = sums.interchange(pairs, either_way, [direction, direction.matched(sums.settings.seed)]).tables["pairs"]
    swaps["base_carries"] = swaps.base_problem.map({str(base): bool(base.carry(place)) for base in bases})
    swaps["carries"] = swaps.base.where(swaps.base_carries, swaps.counterfactual)
    real, matched = swaps[swaps.direction == "mean-diff"], swaps[swaps.direction == "matched"]
    trials = real[
        [
            "base_problem",
            "source_problem",
            "base_carries",
            "written",
            "carries",
            "patch_size",
            "base_group",
            "source_group",
        ]
    ]
    return trials.assign(matched=matched.carries.to_numpy()).reset_index(drop=True)


def dose(trials: pd.DataFrame) -> pd.DataFrame:
    """The sources' projection and their swaps' effect, by column sum and carry in."""
    rows = []
    for (column, incoming), cell in trials.groupby(["column_sum", "carry_in"]):
        sources = cell.drop_duplicates("source_problem")
        row = {"column_sum": column, "carry_in": CARRY_IN if incoming else NO_CARRY_IN, "n": len(sources)}
        row |= interp.intervals.mean(
            "coordinate", sources.coordinate, prefix="coordinate_", groups=sources.source_group
        )
        row |= interp.intervals.rate("carries", cell.carries, prefix="carries_", pairs=pair_groups(cell))
        rows.append(row | {"matched": cell.matched.mean(), "solved": sources.solved.mean()})
    return pd.DataFrame(rows)


def response(trials: pd.DataFrame) -> pd.DataFrame:
    """The swaps' effect by decile of the sources' projection, for bases with and without a carry."""
    rows = []
    for base_carries, some in trials.groupby("base_carries"):
        for _, cell in some.groupby((some.coordinate.rank() - 1) * _BINS // len(some)):
            base = "the base carries" if base_carries else "the base does not"
            row = {"base": base, "n": len(cell), "coordinate": cell.coordinate.mean()}
            row |= interp.intervals.rate("carries", cell.carries, pairs=pair_groups(cell))
            rows.append(row | {"matched": cell.matched.mean()})
    return pd.DataFrame(rows)


def mean_by_layer(coordinates: Mapping[int, pd.Series], problems: Sequence[interp.Problem], place: str) -> pd.DataFrame:
    """The mean projection for each layer and column sum."""
    return pd.DataFrame(
        {"layer": layer, "column_sum": column, "n": len(cell)}
        | interp.intervals.mean("coordinate", cell, groups=[problems[i] for i in cell.index])
        for layer, values in coordinates.items()
        for column, cell in values.groupby(np.array([problem.column(place) for problem in problems]))
    )
