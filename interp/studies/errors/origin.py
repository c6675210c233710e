"""Where does a carry error arise? Copy the erring sum's projection into another sum, and see if the error comes too.

Writing the true carry cannot tell, since a clearer signal also outweighs noise that comes after a perfect one. A copy
is no clearer than its original. It brings the error only if the error is already in the projection.
"""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

import interp
from interp.studies.common.addition import carry_in
from interp.studies.common.causal import FEWEST, SplitSums
from interp.studies.common.coordinate import Coordinate
from interp.studies.common.phrases import percent, with_interval
from interp.studies.common.preference import prefers_a_carry, whose_carry_moves_one_digit
from interp.studies.errors.mistakes import MISSED, SPURIOUS, Written, mistake

_RECIPIENTS = 4
"""How many other sums each error is copied into."""


def trace_errors(sums: SplitSums, coordinates: Mapping[str, Coordinate], written: Written) -> dict[str, pd.DataFrame]:
    """The tables `origin` and `copies`, or none if there are too few carry errors among the held-out sums."""
    trials = [copy_errors(sums, place, coordinate, written) for place, coordinate in coordinates.items()]
    copies = pd.concat(trials, ignore_index=True)
    if copies.empty or copies.erring.nunique() < FEWEST:
        return {}
    pairs = list(zip(copies.recipient, copies.erring, strict=True))
    row: dict[str, Any] = {"n_errors": copies.erring.nunique(), "n": len(copies)}
    row |= interp.intervals.rate_change("brought", copies.from_erring, copies.from_solved, pairs=pairs)
    row |= interp.intervals.rate("from_erring", copies.from_erring, prefix="from_erring_", pairs=pairs)
    of_controls = list(zip(copies.recipient, copies.solved, strict=True))
    row |= interp.intervals.rate("from_solved", copies.from_solved, prefix="from_solved_", pairs=of_controls)
    return {"origin": pd.DataFrame([row]), "copies": copies}


def copy_errors(sums: SplitSums, place: str, coordinate: Coordinate, written: Written) -> pd.DataFrame:
    """A row for each copy: whether the recipient errs with an erring sum's projection, and with a solved sum's.

    All three sums have the same column sum and carry in, so neither projection is the stronger for that reason.
    Recipients need not be solved, since solved ones would be those that later noise has spared.
    """
    rng, held_out = random.Random(sums.settings.seed), [problem for problem in sums.unfiltered if problem in written]
    alike: dict[tuple[int, int], list[interp.Problem]] = {}
    for problem in whose_carry_moves_one_digit(held_out, place):
        alike.setdefault((problem.column(place), carry_in(problem, place)), []).append(problem)

    def has_the_wrong_carry(problem: interp.Problem) -> bool:
        if written[problem] == problem.answer:
            return False
        found = mistake(problem, written[problem], sums.settings.template)
        return found["kind"] in (MISSED, SPURIOUS) and found["digit"] == coordinate.feature.place

    trials = []
    for erring in filter(has_the_wrong_carry, held_out):
        others = [p for p in alike.get((erring.column(place), carry_in(erring, place)), []) if p.group != erring.group]
        for recipient in rng.sample(others, min(len(others), _RECIPIENTS)):
            if solved := [p for p in others if written[p] == p.answer and p.group != recipient.group]:
                trials.append((recipient, erring, rng.choice(solved)))
    if not trials:
        return pd.DataFrame()

    recipients, *donors = map(list, zip(*trials, strict=True))
    acts = sums.acts(coordinate.feature)
    projection = dict(zip(acts.prompts, coordinate.read(acts, coordinate.layer).tolist(), strict=True))
    edits = [coordinate.set_to([projection[problem] for problem in some]) for some in donors]
    carries = prefers_a_carry(sums, place, recipients, dict(zip(("from_erring", "from_solved"), edits, strict=True)))
    errs = carries.ne(np.array([bool(problem.carry(place)) for problem in recipients]), axis=0)
    names = pd.DataFrame(trials, columns=["recipient", "erring", "solved"]).map(str)
    return names.assign(place=place, layer=coordinate.layer).join(errs)


def about_the_origin(row: Any) -> str:
    return (
        f"The projections of {row.n_errors:.0f} held-out sums with a wrong carry were copied into other sums with the "
        f"same column sum and carry in. Those then get the carry wrong in {percent(row.from_erring)} of {row.n:.0f} "
        f"copies, and in {percent(row.from_solved)} with a solved sum's projection. The difference is "
        f"{with_interval(row.brought, row.low, row.high)}. Noise that comes only after the projection would give 0%."
    )
