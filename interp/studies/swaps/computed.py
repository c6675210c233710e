"""Is a carry computed before it is used? Probe for the part of it that no weighted sum of the digits gives."""

import random
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

import interp
from interp.studies.common.addition import carry_in
from interp.studies.common.causal import SplitSums

CARRY, CASCADE, SCRAMBLED = "the carry", "cascades", "control: the carry of relabelled digits"
_PENALTIES = np.logspace(-1, 5, 13)


def probe_beyond_the_digits(sums: SplitSums, place: str, positions: Sequence[str], used_from: int) -> pd.DataFrame:
    """By position and layer, the held-out R² of a ridge regression for each of the `targets_beyond_the_digits`.

    The intervals hold at once for all positions and all layers before `used_from`, where the claim is made.
    """
    fit, held_out = [*sums.fit, *sums.validation], sums.unfiltered
    targets = targets_beyond_the_digits(fit, held_out, place, sums.settings.seed)
    y_fit, y_held = np.split(targets.to_numpy(), [len(fit)])
    baseline, rows = (y_held - y_fit.mean(0)) ** 2, []
    for at in positions:
        acts = sums.acts(interp.Feature.carry(place), at).select([*fit, *held_out])
        among = len(positions) * max(1, sum(layer < used_from for layer in acts.layers))
        for layer in acts.layers:
            errors = (_predicted(acts.layer(layer).double().numpy(), y_fit) - y_held) ** 2
            for i, target in enumerate(targets):
                row = {"position": at, "layer": layer, "target": target, "n": len(held_out), "used_from": used_from}
                r2 = interp.intervals.r_squared("r2", errors[:, i], baseline[:, i], groups=held_out, among=among)
                rows.append(row | r2 | {"panel": f"{place} carry, at {sums.in_words(at)}"})
    return pd.DataFrame(rows).dropna(subset="r2")


def targets_beyond_the_digits(
    fit: Sequence[interp.Problem], held_out: Sequence[interp.Problem], place: str, seed: int
) -> pd.DataFrame:
    """What is left of the carry, of cascades and of a control, once a weight for each digit has been fitted.

    States that only add up vectors for the digits predict none of these. States that mix the two digits in an arbitrary
    way predict the control as well as the carry: it is the carry that the problem would have with other digits.
    """
    problems, rng = [*fit, *held_out], random.Random(seed)
    columns = interp.PLACES[: interp.PLACES.index(place) + 1]
    digits = np.array([[[p.digit(column, operand) for column in columns] for operand in ("a", "b")] for p in problems])
    relabelled = np.array([np.array(rng.sample(range(10), 10))[digits[:, i]] for i in range(2)]).sum(0)
    targets = {
        CARRY: [p.carry(place) for p in problems],
        SCRAMBLED: relabelled @ 10 ** np.arange(len(columns)) >= 10 ** len(columns),
    }
    if len(columns) > 1:
        targets[CASCADE] = [p.column(place) == 9 and carry_in(p, place) for p in problems]
    table, one_hot = pd.DataFrame(targets).astype(float), np.eye(10)[digits].reshape(len(problems), -1)
    left = table - LinearRegression().fit(one_hot[: len(fit)], table[: len(fit)]).predict(one_hot)
    return left.round(9)  # so that a target which the digits give exactly leaves nothing


def _predicted(states: Float[ndarray, "n d"], y_fit: Float[ndarray, "fit target"]) -> Float[ndarray, "held target"]:
    """Fit on the first rows, and predict the rest."""
    fit, held_out = np.split(StandardScaler().fit(states[: len(y_fit)]).transform(states), [len(y_fit)])
    return RidgeCV(_PENALTIES, alpha_per_target=True).fit(fit, y_fit).predict(held_out)


def best_before_use(computed: pd.DataFrame) -> pd.DataFrame:
    """For each place, the carry's row that is best before the layer of use, with the control's score there."""
    before = computed[computed.layer < computed.used_from]
    control = before[before.target == SCRAMBLED][["place", "position", "layer", "r2", "high"]]
    rows = before[before.target == CARRY].merge(control.rename(columns={"r2": "control", "high": "control_high"}))
    rows = rows.assign(highest=rows.groupby("place").high.transform("max"))
    return rows.loc[rows.groupby("place", sort=False).r2.idxmax()]
