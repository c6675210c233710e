"""Edits that change only a sum's last digits, only its size, or only its carry, where the answer is one token.

The states are regressed on the last digits, and on the number's size and its circles of period 20 and more. Whatever
the last digits add along the direction of size counts as size. So a model that keeps the ones column apart has all of
it changed by the edit of the last digits, and one that has merged it into the number's size has not.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy import ndarray
from sklearn.linear_model import Ridge
from torch import Tensor

import interp
from interp.studies.common.addition import solved
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.code import last_digits

Pair = tuple[interp.Problem, interp.Problem]

OPERANDS, ANSWER = "the operands", "the answer position"
LAST_DIGITS, SIZE, BOTH, MATCHED, WHOLE_STATE = "last digits", "size", "both", "matched", "whole state"
FLIPS, STAYS, ALL = "the carry flips", "the carry stays", "all"
TRUE_SUM, NEAREST = "the true new sum", "the nearest number that ends so"
NEW_DIGIT, TEN_OFF = "any number that ends so", "ten off, with the old last digit"


def last_digit_pairs(sums: SplitSums, n: int) -> list[Pair]:
    """Solved pairs that differ in their last digits alone, so that the sum moves by 6 to 8. In half, the carry flips.

    The nearest number with the new last digit then lies the other way. Neither operand moves by more than 4, so each is
    still the nearest number with its own new digit. An edit that leaves the tens as they were gives the nearest number
    where the carry flips and the true sum where it stays, so the two halves tell that apart as well.
    """
    rng, seen = random.Random(sums.settings.seed), {problem.group for problem in sums.fit}
    drawn: dict[bool, list[Pair]] = {True: [], False: []}
    for base in sums.test:
        sources = [source for source in _nearby(base) if source.group not in seen]
        for flips in (False, True):  # fewer bases can keep their carry, so that kind chooses first
            fitting = [source for source in sources if (source.carry("ones") != base.carry("ones")) == flips]
            if fitting and len(drawn[flips]) < n:
                drawn[flips].append((base, rng.choice(fitting)))
                break
    right = set(solved(sums.model, sums.settings, [source for pairs in drawn.values() for _, source in pairs]))
    halves = [[pair for pair in pairs if pair[1] in right][: (n + 1) // 2] for pairs in drawn.values()]
    if (fewest := min(map(len, halves))) < min(FEWEST, n // 2) or not fewest:
        raise TooFew("Too few solved sums stay solved when their last digits change, with and without the carry.")
    return [pair for both in zip_longest(*halves) for pair in both if pair]


def _nearby(base: interp.Problem) -> Iterator[interp.Problem]:
    if len(str(base.answer - 10)) != len(str(base.answer + 10)):
        return
    for step_a, step_b in product(range(-4, 5), repeat=2):
        if abs(step_a + step_b) >= 6 and 0 <= base.a % 10 + step_a <= 9 and 0 <= base.b % 10 + step_b <= 9:
            yield interp.Problem(base.a + step_a, base.b + step_b)


@dataclass(frozen=True)
class Split:
    """At one token and layer, the bases' states and the two parts of what would turn them into the sources'."""

    at: str
    layer: int
    states: Float[Tensor, "pair d"]
    last_digits: Float[Tensor, "pair d"]
    size: Float[Tensor, "pair d"]
    carry: Float[Tensor, "d"]
    """What ten more in the ones column adds, apart from size. The sum's last digit stays the same."""

    def adding(self, change: Float[Tensor, "pair d"]) -> interp.patching.Replace:
        return interp.patching.Replace(layers=self.layer, at=self.at, values=self.states + change)


def split_changes(
    sums: SplitSums, pairs: Sequence[Pair], acts: interp.Activations, number: str, layers: Sequence[int]
) -> list[Split]:
    """Regress the states of `a`, `b` or the `answer` at each layer, and split each pair's difference in two."""
    bases, sources = map(list, zip(*pairs, strict=True))
    problems, n_fit = [*sums.fit, *bases, *sources], len(sums.fit)
    digits, size = _digit_columns(problems, number), _size_columns(problems, number)
    design = np.hstack([digits, size])
    difference = design[-len(pairs) :] - design[n_fit : -len(pairs)]
    ten_more = _ten_more(digits[:n_fit], sums.fit)
    fit, tested, splits = acts.select(sums.fit), acts.select(bases), []
    for layer in layers:
        weights = Ridge(alpha=0.01).fit(design[:n_fit], fit.layer(layer).double().numpy()).coef_.T
        of_digits = weights[: digits.shape[1]]
        # The slowest circles are nearly a line, so the direction of size is fitted without them.
        along = (
            Ridge(alpha=0.01).fit(design[:n_fit, : len(of_digits) + 1], fit.layer(layer).double().numpy()).coef_[:, -1]
        )
        of_digits = of_digits - np.outer(of_digits @ along, along) / max(along @ along, 1e-30)
        from_digits = difference[:, : len(of_digits)] @ of_digits
        parts = [from_digits, difference @ weights - from_digits, ten_more @ of_digits]
        at = str(acts.meta["at"])
        splits.append(Split(at, layer, tested.layer(layer), *(torch.from_numpy(part).float() for part in parts)))
    return splits


def _digit_columns(problems: Sequence[interp.Problem], number: str) -> Float[ndarray, "problem column"]:
    """An operand's last digit, one-hot. For the answer: both operands', and their sum, which gives the carry too."""
    if number != "answer":
        return np.eye(10)[[getattr(problem, number) % 10 for problem in problems]]
    return np.hstack([last_digits(problems), np.eye(19)[[problem.column("ones") for problem in problems]]])


def _size_columns(problems: Sequence[interp.Problem], number: str) -> Float[ndarray, "problem column"]:
    """A line in the digits above the ones, before any carry, and then the circles of period 20 and more.

    The answer position holds the operands before it holds their sum, so it gets the circles of all three.
    """
    names = ("a", "b", "answer") if number == "answer" else (number,)
    values = np.array([[getattr(problem, name) for name in names] for problem in problems])
    upper = (values[:, :2] // 10).sum(1)
    periods = [10**k / harmonic for k in range(2, len(str(values.max())) + 1) for harmonic in range(1, 6)]
    circles = [turn(2 * np.pi * values / period) for period in periods for turn in (np.cos, np.sin)]
    return np.column_stack([upper / max(1, upper.std()), *circles])


def _ten_more(digits: Float[ndarray, "problem column"], problems: Sequence[interp.Problem]) -> Float[ndarray, "column"]:
    """The mean difference in the digits' columns, between sums whose ones columns are ten apart."""
    means = pd.DataFrame(digits).groupby(np.array([problem.column("ones") for problem in problems])).mean()
    return (means.rename(index=lambda total: total - 10) - means).mean().fillna(0).to_numpy()


def written_under(
    sums: SplitSums, bases: Sequence[interp.Problem], variants: Mapping[Any, Any]
) -> dict[Any, pd.DataFrame]:
    """For each variant, each base's `patch_size`, and the number `written` by the likeliest token, or else -1."""
    tokenizer: Any = sums.model.tokenizer
    options: dict[str, Any] = {"at": sums.answer_positions["ones"], **sums.settings.format}
    numbered = dict(enumerate(variants.values()))
    top = interp.patching.measure(sums.model, bases, numbered, metric=lambda logits, _: logits[-1].argmax(), **options)
    rows = top.tables["prompts"]
    texts = {token: tokenizer.decode([int(token)]).strip() for token in rows.value.unique()}
    rows = rows.assign(
        written=rows.value.map({token: int(text) if text.isdecimal() else -1 for token, text in texts.items()})
    )
    return {name: rows[rows.variant == i].reset_index(drop=True) for i, name in enumerate(variants)}


def trials_of(sums: SplitSums, pairs: Sequence[Pair], variants: Mapping[tuple[str, int, str], Any]) -> pd.DataFrame:
    """A row for each pair under each variant, whose key is its site, its layer and the edit's name."""
    about = pd.DataFrame(
        {
            "base_problem": str(base),
            "source_problem": str(source),
            "base": base.answer,
            "source": source.answer,
            "pairs": FLIPS if base.carry("ones") != source.carry("ones") else STAYS,
        }
        for base, source in pairs
    )
    found = written_under(sums, [base for base, _ in pairs], variants)
    return pd.concat(
        about.assign(site=site, layer=layer, edit=edit, written=rows.written, patch_size=rows.patch_size)
        for (site, layer, edit), rows in found.items()
    ).reset_index(drop=True)


def edits_of(site: str, splits: Sequence[Split], seed: int) -> dict[tuple[str, int, str], Any]:
    """The variants of one layer. At the operands, both tokens are edited together."""
    parts: dict[str, Callable[[Split], Tensor]] = {
        LAST_DIGITS: lambda split: split.last_digits,
        SIZE: lambda split: split.size,
        BOTH: lambda split: split.last_digits + split.size,
    }
    edits = {name: [split.adding(part(split)) for split in splits] for name, part in parts.items()}
    edits[MATCHED] = [edit.matched(seed) for edit in edits[LAST_DIGITS]]
    return {(site, splits[0].layer, name): variant for name, variant in edits.items()}


def outcome_rates(trials: pd.DataFrame) -> pd.DataFrame:
    """The share of each outcome, for each edit and place: in each half of the pairs, and in all of them."""
    ten = 10 * np.sign(trials.source - trials.base)
    outcomes = {
        TRUE_SUM: trials.written == trials.source,
        NEAREST: trials.written == trials.source - ten,
        NEW_DIGIT: (trials.written >= 0) & (trials.written % 10 == trials.source % 10),
        TEN_OFF: trials.written == trials.base + ten,
    }
    scored, keys = trials.assign(**outcomes), ["site", "layer", "edit", "pairs"]
    return pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | {"outcome": outcome, "n": len(rows)}
        | interp.intervals.rate("rate", rows[outcome], groups=rows.base)
        | {"patch_size": rows.patch_size.mean()}
        for key, rows in pd.concat([scored, scored.assign(pairs=ALL)]).groupby(keys, sort=False)
        for outcome in outcomes
    )
