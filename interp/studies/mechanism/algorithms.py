"""The method of `mechanism` where the answer is one token: interventions on which the rival algorithms disagree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy import ndarray

import interp
from interp.studies.common.addition import peak, solved
from interp.studies.common.causal import FEWEST, SplitSums, TooFew, is_trial
from interp.studies.common.code import answer, last_digits
from interp.studies.common.selection import at_layers, evenly_spaced
from interp.studies.mechanism.last_digits import (
    ALL,
    ANSWER,
    LAST_DIGITS,
    NEW_DIGIT,
    OPERANDS,
    WHOLE_STATE,
    Pair,
    Split,
    edits_of,
    last_digit_pairs,
    outcome_rates,
    split_changes,
    trials_of,
    written_under,
)

RANKS = (1, 4, 16)
TEN_MORE = "ten more in the column"
CARRY = "ones carry"
_METHODS = {TEN_MORE: 1, "three times that": 3}
"""The larger change is there in case the smaller is merely too small."""
_DOSES = (0.25, 0.5, 0.75)
_SCORED = 200
"""How many held-out sums show whether the tens are worked out."""


def intervene(sums: SplitSums) -> dict[str, pd.DataFrame]:
    """Change only the last digits, or only the size. Then try to move the carry alone, in every way that we have."""
    settings, at = sums.settings, sums.answer_positions["ones"]
    if not last_digits(sums.fit).any(0).all():
        raise TooFew("To fit the edits, each operand must end in each of the ten digits in some problem.")
    pairs = last_digit_pairs(sums, settings.pairs or settings.by_preset(132, 402))
    problems = [*sums.fit, *sums.unfiltered[:_SCORED], *(base for base, _ in pairs)]
    positions = {"a": "a.ones", "b": "b.ones", "answer": at}
    options: dict[str, Any] = {"layers": settings.layers, "cache": settings.cache, **settings.format}
    captured = interp.capture_each(sums.model, problems, positions.values(), **options)
    acts = {number: captured[position] for number, position in positions.items()}
    interp.advance_study(0.15)

    # The operands' tokens matter until the answer position has taken over from them.
    layers, handover = sums.layers_to_choose_from(), _handover(sums, pairs[:16])
    early = [layer for layer in layers if layer < handover] or layers[:1]
    late = [layer for layer in layers if layer >= early[-1]]
    if settings.layers is None:
        early, late = sorted({*evenly_spaced(early, 3), early[-1]}), sorted({*late[:3], *evenly_spaced(late, 4)})

    of_a, of_b = (split_changes(sums, pairs, acts[operand], operand, early) for operand in "ab")
    at_answer, sources = split_changes(sums, pairs, acts["answer"], "answer", late), [source for _, source in pairs]
    variants: dict[tuple[str, int, str], Any] = {}
    for both in zip(of_a, of_b, strict=True):
        variants |= edits_of(OPERANDS, both, settings.seed)
    for split in at_answer:
        variants |= edits_of(ANSWER, [split], settings.seed)
        variants[ANSWER, split.layer, WHOLE_STATE] = interp.patching.Replace(layers=split.layer, at=at, source=sources)
    trials = trials_of(sums, pairs, variants) if settings.preset == "paper" else _screened_trials(sums, pairs, variants)
    edits = outcome_rates(trials).merge(_tens_worked_out(sums, acts, sorted({*early, *late})))
    interp.advance_study(0.3)

    added, doses = add_ten(sums, [base for base, _ in pairs], at_answer)
    searched = {at: sorted({handover, late[-1]}), positions["b"]: early[-1:]}
    swaps = swap_the_carry(sums, {positions[number]: acts[number] for number in ("answer", "b")}, searched)
    return {"edits": edits, "trials": trials, "carry": pd.concat([added, swaps]), "doses": doses}


def _screened_trials(
    sums: SplitSums, pairs: Sequence[Pair], variants: Mapping[tuple[str, int, str], Any]
) -> pd.DataFrame:
    """Try new last digits everywhere. At the operands, where edits cost most, try the others at one layer.

    That is the first at which most answers take the new last digit, or else the one at which most often they do.
    """
    first = {key: edits for key, edits in variants.items() if key[0] == ANSWER or key[2] == LAST_DIGITS}
    trials = trials_of(sums, pairs, first)
    rates = outcome_rates(trials[trials.site == OPERANDS])
    rates = rates[(rates.outcome == NEW_DIGIT) & (rates.pairs == ALL)]
    layer = next(iter(rates.layer[rates.low >= 0.5]), peak(rates, "rate").layer)
    rest = {key: edits for key, edits in variants.items() if key[1] == layer and key not in first}
    return pd.concat([trials, trials_of(sums, pairs, rest)], ignore_index=True)


def _handover(sums: SplitSums, pairs: Sequence[Pair]) -> int:
    """The first layer at which the answer position's whole state gives most of these pairs the source's answer."""
    layers, at, sources = sums.layers_to_choose_from(), sums.answer_positions["ones"], [source for _, source in pairs]
    variants = {layer: interp.patching.Replace(layers=layer, at=at, source=sources) for layer in layers}
    found = written_under(sums, [base for base, _ in pairs], variants)
    moved = (layer for layer, rows in found.items() if (rows.written == list(map(answer, sources))).mean() > 0.5)
    return next(moved, layers[-1])


def _tens_worked_out(sums: SplitSums, acts: dict[str, interp.Activations], layers: list[int]) -> pd.DataFrame:
    """At each layer, the highest held-out R² of the sum modulo 100, at the answer position or at an operand."""
    scores = []
    for own in acts.values():
        some = at_layers(own, layers)
        scores.append(
            interp.fit_code(some.select(sums.fit), answer).score(some.select(sums.unfiltered[:_SCORED]), answer)
        )
    return pd.concat(scores).query("part == 'mod 100'").groupby("layer").r2.max().rename("tens_r2").reset_index()


def add_ten(sums: SplitSums, bases: list[interp.Problem], splits: Sequence[Split]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Move the ones column by ten, to flip its carry and nothing else. Where that works, move it part of the way."""
    sign = torch.tensor([1 - 2 * base.carry("ones") for base in bases])
    flipped = np.array(list(map(answer, bases))) + 10 * sign.numpy()

    def adding(split: Split, dose: float) -> interp.patching.Replace:
        return split.adding(dose * sign[:, None] * split.carry)

    rows, doses = [], []
    variants: dict[Any, Any] = {}
    for split, (method, dose) in product(splits, _METHODS.items()):
        variants[split.layer, method] = adding(split, dose)
        variants[split.layer, method, "matched"] = adding(split, dose).matched(sums.settings.seed)
    found = written_under(sums, bases, variants)
    for split, method in product(splits, _METHODS):
        real, matched = found[split.layer, method], found[split.layer, method, "matched"]
        row = {"feature": CARRY, "method": method, "position": split.at, "layer": split.layer, "rank": 1}
        row |= {"n": len(bases)} | interp.intervals.rate("counterfactual", real.written == flipped, groups=bases)
        row |= interp.intervals.rate("control", matched.written == flipped, prefix="control_", groups=bases)
        rows.append(row | {"patch_size": real.patch_size.mean()})
        if method == TEN_MORE and (real.written == flipped).mean() > 0.5:
            partly = written_under(sums, bases, {dose: adding(split, dose) for dose in _DOSES})
            shares = np.mean([one.written == flipped for one in partly.values()], axis=0)
            doses.append({"layer": split.layer} | _near_against_far(bases, shares))
    interp.advance_study(0.1)
    return pd.DataFrame(rows), pd.DataFrame(doses, columns=["layer", "near", "far", "lead", "low", "high"])


def _near_against_far(bases: list[interp.Problem], shares: Float[ndarray, "base"]) -> dict[str, float]:
    """How often a part of a carry flips columns of 7 to 12, how often those under 5 or over 14, and the `lead`.

    It flips a graded sum only if that was near 10 already. It flips a bit whatever the column's sum was, or not at all.
    """
    distance = np.array([abs(base.column("ones") - 9.5) for base in bases])
    if min((distance < 3).sum(), (distance > 5).sum()) < FEWEST:
        return {}
    (near, near_low, near_high), (far, far_low, far_high) = (
        interp.intervals.mean("share", shares[some]).values() for some in (distance < 3, distance > 5)
    )
    lead, down, up = near - far, np.hypot(near - near_low, far_high - far), np.hypot(near_high - near, far - far_low)
    return {"near": near, "far": far, "lead": lead, "low": lead - down, "high": lead + up}


def swap_the_carry(sums: SplitSums, acts: dict[str, interp.Activations], layers: dict[str, list[int]]) -> pd.DataFrame:
    """At each position, swap the ones carry along its mean difference, and along subspaces that DAS learns.

    In the paper preset, DAS is also given the last digit to learn. If it fails at that too, its failure at the carry
    says little.
    """
    model, settings = sums.model, sums.settings
    is_small = is_trial(settings)
    teachable = solved(model, settings, sums.fit[: 40 if is_small else settings.by_preset(200, 600)])
    n_training, n_test = 16 if is_small else settings.by_preset(128, 512), settings.pairs or settings.by_preset(64, 300)
    schedule: dict[str, Any] = {"steps": 8 if is_small else settings.by_preset(36, 160), "seed": settings.seed}
    ranks = [rank for rank in RANKS if rank < model.cfg.d_model]
    if settings.preset == "quick":  # the highest rank has the best chance, and only a swap that works needs a twin
        ranks, schedule["train_control"] = ranks[-1:], False

    def tested(feature: interp.Feature, method: str, direction: Any, control: Any) -> pd.DataFrame:
        pairs = sums.pairs(sums.test, feature, n_test)
        table = sums.interchange(pairs, feature, [direction, control], layers[feature.at]).table
        controls = table[table.direction == control.name][["layer", "counterfactual", "low", "high"]]
        controls = controls.set_axis(["layer", "control", "control_low", "control_high"], axis=1)
        columns = ["feature", "position", "layer", "n", "counterfactual", "low", "high", "kept", "patch_size"]
        return (
            table[table.direction == direction.name][columns].merge(controls).assign(method=method, rank=direction.rank)
        )

    def learned(feature: interp.Feature, rank: int, at_layers: list[int]) -> pd.DataFrame:
        training = sums.pairs(teachable, feature, n_training)
        options = {"layers": at_layers, "rank": rank, **schedule, **settings.format}
        table = tested(feature, "DAS", *interp.patching.fit_das(model, training, feature, **options))
        interp.advance_study(0.45 / (len(acts) * len(ranks) + (settings.preset == "paper")))
        return table

    tables = []
    for at, own in acts.items():
        carry = replace(interp.Feature.carry("ones"), at=at)
        mean_diff = interp.patching.fit_direction(own.select(sums.fit), carry.value, "mean-diff")
        tables.append(tested(carry, "mean difference", mean_diff, mean_diff.matched(settings.seed)))
        tables += [learned(carry, rank, layers[at]) for rank in ranks]
    if settings.preset == "paper":
        last_digit = replace(interp.Feature.answer_digit("ones"), at=sums.answer_positions["ones"])
        tables.append(learned(last_digit, ranks[-1], layers[last_digit.at]))
    return pd.concat(tables)
