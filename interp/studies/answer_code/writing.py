"""Writing a new digit through the answer's code, beside a random change and one that only the output layer sees."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import solved
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.code import answer
from interp.studies.common.selection import at_best_layer, evenly_spaced

_SCREENED, _ABOUT_LAYERS = 16, 5
"""How many sums are tried at every layer, and about how many layers are then tested."""
_OUTCOMES = ("counterfactual", "matched", "direct")


@dataclass(frozen=True)
class Digit:
    """One digit of the answer, with the position that predicts it and the code there."""

    place: str
    at: str
    acts: interp.Activations
    code: interp.NumberCode
    values: Sequence[int]
    """The values that the digit has among the answers that were fitted."""

    def new_answers(self, problems: Iterable[interp.Problem], seed: int) -> dict[interp.Problem, int]:
        """Each answer with this digit changed at random, if some change stays within the numbers that were fitted."""
        unit, found = 10 ** interp.PLACES.index(self.place), {}
        for problem in problems:
            numbers = [problem.answer + (digit - problem.digit(self.place)) * unit for digit in self.values]
            if others := [number for number in numbers if number != problem.answer and number in self.code.span]:
                found[problem] = random.Random(f"{seed} {self.place} {problem}").choice(others)
        return found


def write_digits(sums: SplitSums, digits: Sequence[Digit]) -> dict[str, pd.DataFrame]:
    """Write each digit in held-out sums that the model solves. Return the tables `swaps`, `best` and `problems`."""
    settings = sums.settings
    tested = sums.test[: settings.pairs or settings.by_preset(96, 400)]
    new = {digit.place: digit.new_answers(tested, settings.seed) for digit in digits}
    if not (digits := [digit for digit in digits if len(new[digit.place]) >= FEWEST]):
        raise TooFew(f"No digit is written: that needs {FEWEST} held-out problems that the model solves.")

    layers, trials = settings.layers or _layers_to_test(sums, digits), []
    for digit in digits:
        trials.append(write(sums, digit, new[digit.place], layers))
        interp.advance_study(0.4 / len(digits))
    by_problem = pd.concat(trials, ignore_index=True)
    swaps = [
        {"layer": layer, "digit": place} | _rates(rows)
        for (place, layer), rows in by_problem.groupby(["digit", "layer"], sort=False)
    ]
    best = [_at_the_best_layers(sums, rows) for _, rows in by_problem.groupby("digit", sort=False)]
    return {"swaps": pd.DataFrame(swaps), "best": pd.DataFrame(best), "problems": by_problem}


def write(
    sums: SplitSums,
    digit: Digit,
    new: Mapping[interp.Problem, int],
    layers: Iterable[int],
    outcomes: Sequence[str] = _OUTCOMES,
) -> pd.DataFrame:
    """For each layer and problem, whether the model's whole answer is the new one: under the edit, and its controls.

    `direct` adds the same change after the last layer, so that only the final norm and the unembedding see it. Later
    layers might merely amplify a change, so a small one is enlarged to the size of the last layer's own edit.
    """
    settings, last, problems = sums.settings, sums.model.cfg.n_layers, list(new)
    before = digit.acts.select(problems)
    after = digit.code.write(before, answer, new.values())
    full_size = (after.layer(last) - before.layer(last)).norm(dim=1, keepdim=True)

    variants: dict[tuple[int, str], Any] = {}
    for layer in layers:
        change = after.layer(layer) - before.layer(layer)
        enlarged = change * (full_size / change.norm(dim=1, keepdim=True).clamp(min=1e-20)).clamp(min=1)
        edit = interp.patching.Replace(layers=layer, at=digit.at, values=after.layer(layer))
        direct = interp.patching.Replace(layers=last, at=digit.at, values=before.layer(last) + enlarged)
        edits = {"counterfactual": edit, "matched": edit.matched(settings.seed), "direct": direct}
        variants |= {(layer, name): edits[name] for name in outcomes}

    prompts = [problem.prompt(settings.template, answer=number) for problem, number in new.items()]
    options: dict[str, Any] = {"metric": "accuracy", "columns": ("layer", "outcome"), **settings.format}
    measured = interp.patching.measure(sums.model, prompts, variants, **options).tables["prompts"]
    cells = measured.pivot(index=["layer", "prompt"], columns="outcome")
    table = cells["value"][list(outcomes)].astype(bool).assign(patch_size=cells["patch_size"].counterfactual)
    about = [
        {"prompt": i, "digit": digit.place, "problem": str(problem), "answer": problem.answer, "new": new[problem]}
        for i, problem in enumerate(problems)
    ]
    return pd.DataFrame(about).merge(table.reset_index()).drop(columns="prompt").sort_values("layer", kind="stable")


def _layers_to_test(sums: SplitSums, digits: Sequence[Digit]) -> list[int]:
    """Try every layer on a few other sums. Keep each digit's best, and some from where an edit first works."""
    layers, last = sums.layers_to_choose_from(), sums.model.cfg.n_layers
    few = solved(sums.model, sums.settings, sums.validation[: 3 * _SCREENED])[:_SCREENED]
    first, best = layers[-1], set()
    for digit in digits:
        if new := digit.new_answers(few, sums.settings.seed):
            rates = write(sums, digit, new, layers, ["counterfactual"]).groupby("layer").counterfactual.mean()
            first = min([first, *rates.index[rates >= 1 / 8]])
            best.add(int(rates[::-1].idxmax()))  # a tie goes to the later layer
        interp.advance_study(0.2 / len(digits))
    return sorted({*evenly_spaced(layers[max(0, first - 1) :], _ABOUT_LAYERS), *best, last})


def _rates(rows: pd.DataFrame, among: int = 1) -> dict[str, Any]:
    """Problems with one answer have alike states, so the intervals take them as a group."""
    row: dict[str, Any] = {"n": len(rows)}
    for name in _OUTCOMES:
        prefix = "" if name == "counterfactual" else f"{name}_"
        row |= interp.intervals.rate(name, rows[name], prefix=prefix, groups=rows.answer, among=among)
    return row | {"patch_size": rows.patch_size.mean()}


def _at_the_best_layers(sums: SplitSums, rows: pd.DataFrame) -> dict[str, Any]:
    """One digit's rates where the edit works best, and `indirect` where it most often works while `direct` does not."""
    rows = rows[rows.layer.isin(sums.layers_to_choose_from())].assign(indirect=lambda t: t.counterfactual & ~t.direct)
    best, layer, among = at_best_layer(rows, rows.counterfactual, ["answer", "problem"])
    apart, indirect_layer, _ = at_best_layer(rows, rows.indirect, ["answer", "problem"])
    row = {"digit": rows.digit.iloc[0], "layer": layer} | _rates(best, among) | {"indirect_layer": indirect_layer}
    return row | interp.intervals.rate("indirect", apart.indirect, prefix="indirect_", groups=apart.answer, among=among)
