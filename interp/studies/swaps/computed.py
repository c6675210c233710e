"""Is a carry computed before it is used? Probe for the part of it that no weighted sum of the digits gives."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray
from scipy.linalg import null_space
from sklearn.linear_model import RidgeCV

import interp
from interp.studies.common.addition import carry_in, places
from interp.studies.common.causal import FEWEST, SplitSums

CARRY, CASCADE, RELABELLED = "the carry", "cascades", "control: the carry of relabelled digits"
_PENALTIES = np.logspace(-1, 6, 15)


class BeyondTheDigits:
    """A ridge regression in which both the states and the targets first lose all that the digits' weights explain.

    States that only add up vectors for the digits then predict nothing. States that mix two digits in an arbitrary way
    predict `RELABELLED` as well as the carry: it is the carry that the problem would have with other digits.
    """

    def __init__(
        self, fit: Sequence[interp.Problem], held_out: Sequence[interp.Problem], place: str, seed: int
    ) -> None:
        problems, self.held_out, self.n_fit = [*fit, *held_out], held_out, len(fit)
        digits = np.array(
            [[[p.digit(column, operand) for column in places(fit)] for operand in ("a", "b")] for p in problems]
        )
        self.targets = _targets(problems, digits, place, seed)
        one_hot = np.eye(10)[digits].reshape(len(problems), -1)
        self.from_digits = one_hot[self.n_fit :] @ np.linalg.pinv(one_hot[: self.n_fit])
        # Plain residuals depend on one another, which would mislead the leave-one-out choice of a penalty.
        self.contrasts = null_space(one_hot[: self.n_fit].T).T

    def scores(self, states: Float[ndarray, "problem d"], among: int = 1) -> list[dict[str, Any]]:
        """Each target's held-out R². The states are those of the problems to fit, and then of those held out."""
        (x_fit, x_held), (y_fit, y_held) = self._what_is_left(states), self._what_is_left(self.targets.to_numpy())
        scale = np.sqrt(np.square(x_fit).mean(0)) + 1e-4 * np.abs(states).max() + 1e-30  # so that rounding stays small
        ridge = RidgeCV(_PENALTIES, fit_intercept=False, alpha_per_target=True).fit(x_fit / scale, y_fit)
        errors, baseline, rows = (ridge.predict(x_held / scale) - y_held) ** 2, y_held.round(9) ** 2, []
        for i, target in enumerate(self.targets):
            r2 = interp.intervals.r_squared("r2", errors[:, i], baseline[:, i], groups=self.held_out, among=among)
            rows.append({"target": target, "n": len(errors)} | r2)
        return rows

    def _what_is_left(self, values: Float[ndarray, "problem k"]) -> tuple[ndarray, ndarray]:
        fit, held_out = np.split(values, [self.n_fit])
        return self.contrasts @ fit, held_out - self.from_digits @ fit


def _targets(problems: Sequence[interp.Problem], digits: ndarray, place: str, seed: int) -> pd.DataFrame:
    rng, n_columns = random.Random(seed), interp.PLACES.index(place) + 1
    relabelled = sum(np.array(rng.sample(range(10), 10))[digits[:, operand, :n_columns]] for operand in range(2))
    targets = {
        CARRY: [problem.carry(place) for problem in problems],
        RELABELLED: relabelled @ 10 ** np.arange(n_columns) >= 10**n_columns,
    }
    if n_columns > 1:
        targets[CASCADE] = [problem.column(place) == 9 and carry_in(problem, place) for problem in problems]
    return pd.DataFrame(targets).astype(float)


def probe_beyond_the_digits(sums: SplitSums, place: str, positions: Sequence[str], used_from: int) -> pd.DataFrame:
    """The scores by position and layer.

    The intervals hold at once for all positions and all layers before `used_from`, where the claim is made.
    """
    fit, rows = [*sums.fit, *sums.validation], []
    probe = BeyondTheDigits(fit, sums.unfiltered, place, sums.settings.seed)
    if len(probe.contrasts) < FEWEST:  # the digits' weights take up nearly all of so few sums
        return pd.DataFrame()
    for at in positions:
        acts = sums.acts(interp.Feature.carry(place), at).select([*fit, *sums.unfiltered])
        earlier = [layer for layer in acts.layers if layer < used_from] or [acts.layers[0]]
        about = {"position": at, "panel": f"{place} carry, at {sums.in_words(at)}", "used_from": used_from}
        for layer in acts.layers:
            scores = probe.scores(acts.layer(layer).double().numpy(), among=len(positions) * len(earlier))
            rows += [{"layer": layer} | row | about for row in scores]
    return pd.DataFrame(rows).dropna(subset="r2")


def best_before_use(computed: pd.DataFrame) -> pd.DataFrame:
    """For each place, the carry's best row before the layer of use, with its `control`.

    `later` is the best R² from that layer on, which shows whether the probe finds a carry where one is used.
    """
    before = computed[computed.layer < computed.used_from]
    control = before[before.target == RELABELLED][["place", "position", "layer", "r2", "high"]]
    rows = before[before.target == CARRY].merge(control.rename(columns={"r2": "control", "high": "control_high"}))
    later = computed.query("layer >= used_from and target == @CARRY").groupby("place")[["r2", "low"]].max()
    of_place = rows.groupby("place", sort=False)
    rows = rows.assign(
        highest=of_place.high.transform("max"), later=rows.place.map(later.r2), later_low=rows.place.map(later.low)
    )
    return rows.loc[of_place.r2.idxmax()]


def findings(computed: pd.DataFrame) -> Iterator[str]:
    for (panel, used_from), rows in computed.groupby(["panel", "used_from"], sort=False):
        is_earlier = rows.layer < used_from
        if is_earlier.any() and CARRY in (before := rows[is_earlier].groupby("target").r2.max()):
            later = rows[~is_earlier & (rows.target == CARRY)].r2.max()
            cascade = f", and that of a cascade with {before[CASCADE]:z.2f}" if CASCADE in before else ""
            yield (
                f"For the {panel}: before layer {used_from}, where a swap first moves most answers, the part that no "
                f"weighted sum of the digits gives is read with a held-out R² of at most {before[CARRY]:z.2f}"
                f"{cascade}. From that layer on, the carry's reaches {later:z.2f}. Before it, a carry of relabelled "
                f"digits gets {before.get(RELABELLED, np.nan):z.2f}."
            )
