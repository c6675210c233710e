"""Is the carry's signal graded? Push every sum's state alike, and see how hard it must be pushed for its carry to flip.

If the model reads a bit, all sums on one side of 10 flip at the same push. If it reads an amount, those nearer to 10
flip sooner. Neither a fit to the states nor a swap can tell these apart, since a ramp may be left over beside a bit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray

import interp
from interp.studies.claims import HOLDS, UNSURE, Verdict, above, clears, weakest
from interp.studies.common.causal import FEWEST, SplitSums, TooFew, is_trial
from interp.studies.common.coordinate import Coordinate
from interp.studies.common.phrases import percent
from interp.studies.common.preference import prefers_a_carry, whose_carry_moves_one_digit
from interp.studies.common.slopes import LEAST_SHARE, coefficient, slope_within_sides

STEP = 0.25
PUSHES = STEP * (np.arange(12) - 5.5)
"""In mean differences, from -1.375 to 1.375."""
NEARLY_ALL = 0.9
"""A sum that never flips is recorded at the largest push. Many such would bend a line into a step."""
TOO_FEW_TO_FIT = "There are too few sums to fit a slope and a jump."


def push(sums: SplitSums, place: str, coordinate: Coordinate) -> dict[str, pd.DataFrame]:
    """Each held-out sum's `threshold`, which is the push at which it starts to carry, and what the thresholds show.

    The sums need not be solved. Solved ones alone would have a jump at 10 by selection.
    """
    settings = sums.settings
    n = 8 * max(FEWEST, settings.pairs or 0) if is_trial(settings) else settings.by_preset(240, 1000)
    problems = whose_carry_moves_one_digit(sums.unfiltered, place)[:n]
    has_carry = np.array([bool(problem.carry(place)) for problem in problems])
    if min(has_carry.sum(), (~has_carry).sum()) < FEWEST:
        raise TooFew(f"Too few held-out sums can have their {place} carry flipped without changing another digit.")

    randoms = {f"random {k}": coordinate.push(PUSHES[-1]).matched(settings.seed + k) for k in range(2)}
    pushes = {dose: coordinate.push(dose) for dose in PUSHES}
    carries = prefers_a_carry(sums, place, problems, {**pushes, **randoms, "none": []})
    flipped_at_random = carries[list(randoms)].ne(carries["none"], axis=0).any(axis=1)
    projection = coordinate.read(sums.acts(coordinate.feature).select(problems), coordinate.layer)
    threshold = STEP * (len(PUSHES) / 2 - carries[PUSHES].sum(axis=1).to_numpy())
    column = np.array([problem.column(place) for problem in problems])

    row: dict[str, float] = {"layer": coordinate.layer, "n": len(problems)}
    row |= interp.intervals.rate("flipped", carries[PUSHES[-1]] & ~carries[PUSHES[0]], groups=problems)
    row |= interp.intervals.rate("matched", flipped_at_random, prefix="matched_", groups=problems)
    for name, values in {"slope": -threshold, "ramp": projection}.items():
        row |= slope_within_sides(name, problems, place, values, own_carry=carries["none"])
    row |= _jump(problems, place, has_carry, threshold)
    by_column = [
        {"column_sum": total, "n": len(some)} | interp.intervals.mean("threshold", some)
        for total, some in pd.Series(threshold).groupby(column)
    ]
    return {"pushes": pd.DataFrame([row]), "thresholds": pd.DataFrame(by_column)}


def _jump(problems: Sequence[interp.Problem], place: str, has_carry: ndarray, threshold: ndarray) -> dict[str, float]:
    """How far the threshold falls at 10, beyond any weights for the two digits: 1 for a bit, and 0 for an amount."""
    unit = 10 ** interp.PLACES.index(place)
    digits = np.eye(10)[[[p.digit(place, "a"), p.digit(place, "b")] for p in problems]].reshape(-1, 20)
    lower_columns = [p.a % unit + p.b % unit for p in problems]
    return coefficient("jump", problems, has_carry, -threshold, np.column_stack([digits, lower_columns]))


def judge_pushes(pushes: pd.DataFrame, measure: str) -> list[Verdict]:
    """At each place, whether the `slope` or the `jump` reaches `LEAST_SHARE`, if the pushes work at all."""
    verdicts = []
    for _, row in pushes.iterrows():
        low, high = row[f"{measure}_low"], row[f"{measure}_high"]
        numbers = f"{row.place}: {row[measure]:z.2f} ({low:z.2f} to {high:z.2f}) at layer {row.layer}"
        if np.isnan(row[measure]):
            verdicts.append(Verdict(UNSURE, f"{row.place}: too few sums"))
        elif {above(row.low, row.high, 0.5), clears(row.low, row.matched_high)} != {HOLDS}:
            verdicts.append(Verdict(UNSURE, f"{numbers}, but the pushes are not shown to flip most carries"))
        elif measure == "jump" and row.flipped < NEARLY_ALL:
            verdicts.append(Verdict(UNSURE, f"{numbers}, but only {percent(row.flipped)} of the carries flip"))
        elif measure == "slope":  # a bit whose reader also sees the digits has a slope too, but no ramp
            outcome = weakest([above(low, high, LEAST_SHARE), above(row.ramp_low, row.ramp_high, LEAST_SHARE)])
            verdicts.append(Verdict(outcome, f"{numbers}, and {row.ramp:z.2f} for the projection"))
        else:
            verdicts.append(Verdict(above(low, high, LEAST_SHARE), numbers))
    return verdicts


def about_the_pushes(row: Any) -> str:
    flips = (
        f"At layer {row.layer}, pushes along the {row.place} carry's mean difference flip which of the two digits is "
        f"likelier in {percent(row.flipped)} of {row.n} held-out sums, and random ones as large in "
        f"{percent(row.matched)}."
    )
    if np.isnan(row.slope + row.jump):
        return f"{flips} {TOO_FEW_TO_FIT}"
    return (
        f"{flips} Among sums on the same side of 10, the push that it takes changes with the column's sum by "
        f"{row.slope:z.2f} of what a pure amount would give ({row.slope_low:z.2f} to {row.slope_high:z.2f}), and the "
        f"projection itself by {row.ramp:z.2f}. Beyond weights for the two digits, the push jumps at 10 by "
        f"{row.jump:z.2f} of what a pure bit would give ({row.jump_low:z.2f} to {row.jump_high:z.2f})."
    )
