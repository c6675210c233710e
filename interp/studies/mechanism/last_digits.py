"""Edits that change only a sum's last digits, only its size, or only its carry, where the answer is one token.

The states are regressed on the last digits, and on the number's size and its circles of period 20 and more. Whatever
the last digits add along the direction of size counts as size. So a model that keeps the ones column apart has all of
it changed by the edit of the last digits, and one that has merged it into the number's size has not.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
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
from interp.studies.common.causal import SplitSums, TooFew
from interp.studies.common.code import last_digits

Pair = tuple[interp.Problem, interp.Problem]

OPERANDS, ANSWER = "the operands", "the answer position"
LAST_DIGITS, SIZE, BOTH, MATCHED, WHOLE_STATE = "last digits", "size", "both", "matched", "whole state"
FLIPS, STAYS, ALL = "the carry flips", "the carry stays", "all"
TRUE_SUM, NEAREST = "the true new sum", "the nearest number that ends so"
NEW_DIGIT, TEN_OFF = "any number that ends so", "ten off, with the old last digit"
_ROUNDS = 10
"""How often more pairs are drawn, in place of those that the model does not solve."""


def last_digit_pairs(sums: SplitSums, n: int) -> list[Pair]:
    """Solved pairs that differ in their last digits alone. The sum moves by 6, 7 or 8, each equally often.

    The nearest number with the new last digit then lies the other way. Neither operand moves by more than 4, so each is
    still the nearest number with its own new digit. In half the pairs the carry flips. An edit that leaves the tens as
    they were gives the nearest number there, and the true sum in the other half, so that is told apart as well.
    """
    rng, seen = random.Random(sums.settings.seed), {problem.group for problem in sums.fit}
    kinds: dict[tuple[int, bool], list[Pair]] = {kind: [] for kind in product((6, 7, 8), (True, False))}
    each = math.ceil(n / len(kinds))
    for _ in range(_ROUNDS):
        drawn = []
        for kind, pairs in kinds.items():
            for pair in _draw(rng.choices(sums.unfiltered, k=each - len(pairs)), *kind, rng):
                if not seen & {problem.group for problem in pair}:
                    seen.add(pair[0].group)
                    drawn.append((kind, pair))
        right = set(solved(sums.model, sums.settings, [problem for _, pair in drawn for problem in pair]))
        for kind, pair in drawn:
            kinds[kind] += [pair] * right.issuperset(pair)
    if min(map(len, kinds.values())) < math.ceil(each / 2):
        raise TooFew("Too few sums are solved both before and after their last digits change.")
    return [pair for turn in zip(*kinds.values(), strict=False) for pair in turn]


def _draw(problems: list[interp.Problem], step: int, flips: bool, rng: random.Random) -> Iterator[Pair]:
    """A pair from each problem, with new last digits. Problems whose answer is about to change length give none."""
    digits = [
        (a, b, new_a, new_b)
        for a, b, new_a, new_b in product(range(10), repeat=4)
        if max(abs(new_a - a), abs(new_b - b)) <= 4
        and abs(new_a + new_b - a - b) == step
        and ((a + b > 9) != (new_a + new_b > 9)) == flips
    ]
    for problem in problems:
        (a, b, new_a, new_b), upper_a, upper_b = rng.choice(digits), problem.a // 10 * 10, problem.b // 10 * 10
        base = interp.Problem(upper_a + a, upper_b + b)
        if len(str(base.answer - 10)) == len(str(base.answer + 10)) == len(str(problem.answer)):
            yield base, interp.Problem(upper_a + new_a, upper_b + new_b)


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
