"""The method of `mechanism` where each digit is a token: which hypothesis fits the carry's direction?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

import interp
from interp.studies.common.addition import carry_in, solved
from interp.studies.common.causal import SplitSums, TooFew, by_place
from interp.studies.common.coordinate import Coordinate, find_coordinates
from interp.studies.common.selection import pair_groups
from interp.studies.mechanism.disputed_sources import build_sources, dose, mean_by_layer, response, swap_from
from interp.studies.mechanism.pushes import about_the_pushes, push
from interp.studies.mechanism.scores import (
    BEST_BIT,
    are_the_same,
    best_bit_errors,
    coordinate_errors,
    outcome_errors,
    predictors,
    r_squared,
    shape,
    standing,
)
from interp.studies.mechanism.summary import READING, about_close_layers, charts, findings

Tables = dict[str, pd.DataFrame]


def fit_hypotheses(sums: SplitSums, accounts: Sequence[interp.Account]) -> interp.Result:
    """Find each carry's direction. Score each hypothesis (an `Account`) on the projections, and on what swaps do."""
    coordinates, gaps = find_coordinates(sums)
    interp.advance_study(0.45)
    found = {}
    for place, coordinate in coordinates.items():
        try:
            found[place] = compare(sums, place, coordinate, accounts)
        except TooFew as reason:
            gaps[place] = str(reason)
        interp.advance_study(0.55 / len(coordinates))
    if not found:
        raise TooFew(" ".join(gaps.values()))

    tables = {name: by_place({place: found[place][name] for place in found}) for name in next(iter(found.values()))}
    close_layers = {place: list(coordinates[place].close_layers) for place in found}
    table, meta = tables.pop("r2"), {**sums.meta, "untested_places": list(gaps), "close_layers": close_layers}
    sentences = [
        *findings(tables, sums.one_token),
        *map(about_the_pushes, tables["pushes"].itertuples()),
        *gaps.values(),
        *about_close_layers(close_layers),
    ]
    return interp.Result("mechanism", table, meta, tables, charts(tables), sentences, READING)


def compare(sums: SplitSums, place: str, coordinate: Coordinate, accounts: Sequence[interp.Account]) -> Tables:
    settings, carry = sums.settings, coordinate.feature

    # First test: how much of the projection does each hypothesis explain, on sums that it was not fitted on?
    tables = explain_the_coordinate(sums, place, coordinate, accounts)
    explained = tables["r2"][tables["r2"].layer == coordinate.layer]
    if explained.r2.isna().any():
        raise TooFew(f"At layer {coordinate.layer}, the states hold nothing of the {carry.name}: they are all alike.")

    # The direction is used only if a swap along it moves answers, and its ramp only if pushes show that.
    direction = coordinate.direction.select([coordinate.layer])
    pairs = sums.pairs(sums.test, carry, settings.pairs or settings.by_preset(80, 300))
    use = sums.interchange(pairs, carry, [direction, direction.matched(settings.seed)]).table
    tables |= push(sums, place, coordinate)

    # Second test: how well does each predict what a swap does, from sources on which they disagree?
    sources = build_sources(sums, place)
    trials = swap_from(sums, place, coordinate, sources).merge(describe(sums, place, coordinate, sources))
    predicted, swap_leads = predict_the_swaps(trials, place, sources, accounts)

    leads = pd.concat([tables["leads"].assign(test="coordinate"), swap_leads.assign(test="swap")])
    left = standing(leads, dict(zip(explained.hypothesis, explained.parameters, strict=True)))
    swap_columns = {"r2": "swap_r2", "low": "swap_r2_low", "high": "swap_r2_high"}
    scores = explained.merge(predicted.rename(columns=swap_columns)).assign(
        standing=lambda rows: rows.hypothesis.isin(left), same_as=first_names(accounts, place, [*sums.pool, *sources])
    )
    doses = {"dose": dose(trials), "response": response(trials)}
    return tables | {"accounts": scores, "leads": leads, "use": use, "trials": trials} | doses


def explain_the_coordinate(
    sums: SplitSums, place: str, coordinate: Coordinate, accounts: Sequence[interp.Account]
) -> Tables:
    """By layer, each hypothesis's R² for the projection, and its shape. At the chosen layer, their leads as well."""
    problems, n_fit = [*sums.fit, *sums.unfiltered], len(sums.fit)
    acts = sums.acts(coordinate.feature).select(problems)
    values = np.column_stack([coordinate.read(acts, layer) for layer in acts.layers])
    x = {account.name: predictors(account, place, problems) for account in accounts}
    errors = {name: coordinate_errors(x[name], values, n_fit) for name in x}
    baseline = (values[n_fit:] - values[:n_fit].mean(0)) ** 2

    graded = [one.name for one in accounts if one.graded and len(np.unique(x[one.name])) > 2]  # or it is a bit
    groups, rows, shapes, leads = [problem.group for problem in sums.unfiltered], [], [], {}
    for i, layer in enumerate(acts.layers):
        here = {name: errors[name][:, i] for name in x} | {BEST_BIT: best_bit_errors(values[:, i], n_fit)}
        at_once, leads_at_once = r_squared(here, baseline[:, i], groups=groups, among=len(acts.layers))
        scores, leads[layer] = r_squared(here, baseline[:, i], groups=groups)
        scores = scores[scores.hypothesis != BEST_BIT].assign(best_bit=scores.r2.iloc[-1])
        scores.insert(0, "layer", layer)
        parameters = [1 + x[name].shape[1] for name in x]
        rows.append(scores.assign(n=len(baseline), parameters=parameters, graded=scores.hypothesis.isin(graded)))
        lead = rows[-1].query("graded").r2.max() - rows[-1].query("not graded").r2.max()
        # A step at any layer counts, so these intervals hold at all layers at once.
        kind = shape(at_once[at_once.hypothesis != BEST_BIT], leads_at_once, graded)
        shapes.append({"layer": layer, "shape": kind, "graded_lead": lead})

    held_out = {layer: pd.Series(values[n_fit:, i]) for i, layer in enumerate(acts.layers)}
    ramps = mean_by_layer(held_out, sums.unfiltered, place)
    return {"r2": pd.concat(rows), "shapes": pd.DataFrame(shapes), "leads": leads[coordinate.layer], "ramps": ramps}


def describe(sums: SplitSums, place: str, coordinate: Coordinate, sources: list[interp.Problem]) -> pd.DataFrame:
    settings, right = sums.settings, set(solved(sums.model, sums.settings, sources, exact_tokens=False))
    where = {"at": coordinate.feature.at, "layers": coordinate.layer}
    acts = interp.capture(sums.model, sources, **where, cache=settings.cache, **settings.format)
    columns = {
        "source_problem": map(str, sources),
        "column_sum": [source.column(place) for source in sources],
        "carry_in": [carry_in(source, place) for source in sources],
        "coordinate": coordinate.read(acts, coordinate.layer),
        "solved": [source in right for source in sources],
    }
    return pd.DataFrame(columns)


def predict_the_swaps(
    trials: pd.DataFrame, place: str, sources: list[interp.Problem], accounts: Sequence[interp.Account]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """How well each hypothesis predicts a swap's outcome from the source, given whether the base carries."""
    outcomes, base = trials.carries.to_numpy(bool), trials[["base_carries"]].to_numpy(float)
    groups = pd.factorize(trials.source_problem)[0]
    if min(len(set(groups[outcomes])), len(set(groups[~outcomes]))) < 8:
        raise TooFew(f"The swaps of the {place} carry nearly all end alike, so there is nothing to predict.")
    of_each = list(trials.source_problem.map({str(source): source for source in sources}))
    errors = {
        account.name: outcome_errors(np.hstack([base, predictors(account, place, of_each)]), outcomes, groups)
        for account in accounts
    }
    return r_squared(errors, outcome_errors(base, outcomes, groups), cross_validated=True, pairs=pair_groups(trials))


def first_names(accounts: Sequence[interp.Account], place: str, problems: list[interp.Problem]) -> list[str]:
    """For each hypothesis, the name of the first one that is the same variable on these problems."""
    x = {account.name: predictors(account, place, problems) for account in accounts}
    return [next((other for other in x if are_the_same(x[name], x[other])), name) for name in x]
