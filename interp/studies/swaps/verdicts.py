"""The rules by which the swap protocol's tables show that a feature is used."""

from typing import Any

import pandas as pd

import interp
from interp.studies.claims import HOLDS, UNSURE, Verdict, above, all_of, beats, clears, weakest
from interp.studies.common.causal import FEWEST
from interp.studies.common.selection import pair_groups

MOVES_RULE = (
    "most answers become the counterfactual, with solved and with unfiltered sources, more than under a random change "
    "as large, and most control pairs are kept. Where a decoy disagrees, more answers follow the feature, and the "
    "model solves those sources at least half as often as any"
)
USED_RULE = (
    f"Before the last layer, at the layer and along the direction chosen on other pairs, {MOVES_RULE}. Most answers "
    "keep their other digits. DAS counts only if it beats its twin that learned shuffled targets, at a layer where "
    "the mean difference beats its own control."
)


def rows_of(table: pd.DataFrame, chosen: Any) -> pd.DataFrame:
    """The rows of another table for a chosen row of the main one."""
    return table[(table.place == chosen.place) & (table.direction == chosen.direction)]


def moves_the_answer(result: interp.Result, chosen: Any) -> Verdict:
    """`MOVES_RULE`, for one chosen row of the main table."""
    outcomes, numbers = [], []
    for row in rows_of(result.tables["sources"], chosen).itertuples():
        outcomes.append(above(row.low, row.high, 0.5))
        outcomes.append(clears(row.low, row.matched_high))
        outcomes.append(above(row.kept_low, row.kept_high, 0.5))
        numbers.append(f"{row.counterfactual:.2f} {row.sources} (matched {row.matched:.2f}, kept {row.kept:.2f})")
    for row in rows_of(result.tables["decoys"], chosen).itertuples():
        outcomes.append(beats_the_decoy(row))
        numbers.append(
            f"{row.follows_feature:.2f} against {row.follows_rival:.2f} for [{row.rival}] (solved {row.solved:.2f})"
        )
    if chosen.layer == result.meta["n_layers"]:  # it was the only one that was run
        outcomes.append(UNSURE)
    where = f"{chosen.place}, {chosen.direction} at {chosen.position}, layer {chosen.layer}"
    return Verdict(weakest(outcomes), f"{where}: {', '.join(numbers)}")


def beats_the_decoy(row: Any) -> str:
    if row.n < FEWEST:
        return UNSURE
    follows = beats(row.follows_feature_low, row.follows_feature_high, row.follows_rival_low, row.follows_rival_high)
    return weakest([follows, above(row.solved_low, row.solved_high, row.solved_overall / 2)])


def das_is_borne_out(table: pd.DataFrame, by_pair: pd.DataFrame, best: Any) -> bool:
    """Whether DAS beats its controls. It searches for whatever works, so it can find an unused path."""
    there = table[(table.place == best.place) & (table.layer == best.layer)].set_index("direction")
    twin = by_pair.query("place == @best.place and layer == @best.layer and direction == 'das-shuffled' and differs")
    shuffled = interp.intervals.rate("moved", twin.counterfactual, pairs=pair_groups(twin))
    return best.low > shuffled["high"] and there.low["mean-diff"] > there.high["matched"]


def is_used(result: interp.Result, best: Any, *, alone: bool = False) -> Verdict:
    """`USED_RULE`, for one place's best row. Damage to other digits refutes the claim only if `alone` is set."""
    moves, whole = moves_the_answer(result, best), rows_of(result.tables["whole-answer"], best).iloc[0]
    others_survive = above(whole.others_kept_low, whole.others_kept_high, 0.5)
    outcome = weakest([moves.outcome, others_survive if alone or others_survive == HOLDS else UNSURE])
    numbers = f"{moves.numbers}, other digits kept {whole.others_kept:.2f}"
    if best.direction == "das" and not das_is_borne_out(result.table, result.tables["pairs"], best):
        return Verdict(weakest([outcome, UNSURE]), f"{numbers}, but DAS is not borne out")
    return Verdict(outcome, numbers)


def for_every_place(result: interp.Result, verdicts: list[Verdict]) -> Verdict:
    """Join the places' verdicts. A claim about all places cannot hold while one of them is untested."""
    untested = [Verdict(UNSURE, f"{place}: too few pairs") for place in result.meta["untested_places"]]
    return all_of([*verdicts, *untested])


def each_is_used(result: interp.Result, *, alone: bool = False) -> Verdict:
    best_rows = result.table[result.table.best].itertuples()
    return for_every_place(result, [is_used(result, best, alone=alone) for best in best_rows])
