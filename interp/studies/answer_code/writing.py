"""Writing a new digit through the answer's code, beside a random change and one that only the output layer sees."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import solved, token_at
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.code import answer
from interp.studies.common.selection import at_best_layer
from interp.studies.tested import TESTED_SUMS, Tested, tested_sums

_SCREENED = 16
"""How many sums are tried at every layer."""
_CLOSE = 0.25
"""On so few sums, a layer that is behind by this much may really be the better."""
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
    """Screen every layer on a few sums. Then write each digit, at its best layers, in held-out sums that are solved."""
    settings = sums.settings
    tested = sums.test[: settings.pairs or settings.by_preset(96, 400)]
    new = {digit.place: digit.new_answers(tested, settings.seed) for digit in digits}
    if not (digits := [digit for digit in digits if len(new[digit.place]) >= FEWEST]):
        raise TooFew(f"No digit is written: that needs {FEWEST} held-out problems that the model solves.")

    screens, trials, best, decoded = [], [], [], []
    for digit in digits:
        layers = list(settings.layers or digit.acts.layers)
        if settings.layers is None and settings.preset == "quick" and len(found := screen(sums, digit)):
            screens.append(found)
            layers = _shortlist(found)
        trials.append(write(sums, digit, new[digit.place], layers))
        best.append(_at_the_best_layers(sums, trials[-1]))
        decoded += _decoded(sums, digit, new[digit.place], trials[-1], best[-1]["layer"])
        interp.advance_study(0.6 / len(digits))
    by_problem = pd.concat(trials, ignore_index=True)
    swaps = [
        {"layer": layer, "digit": place} | _rates(rows)
        for (place, layer), rows in by_problem.groupby(["digit", "layer"], sort=False)
    ]
    tables = {"swaps": pd.DataFrame(swaps), "best": pd.DataFrame(best), "problems": by_problem}
    return tables | {TESTED_SUMS: tested_sums(settings, decoded)} | ({"screen": pd.concat(screens)} if screens else {})


def edits_of(
    sums: SplitSums, digit: Digit, new: Mapping[interp.Problem, int], layers: Iterable[int]
) -> dict[tuple[int, str], interp.patching.Edit]:
    """At each layer, the edit that writes the new answers and its two controls, by the names in `_OUTCOMES`.

    `direct` adds the same change after the last layer, so that only the final norm and the unembedding see it. Later
    layers might merely amplify a change, so a small one is enlarged to the size of the last layer's own edit.
    """
    last, before = sums.model.cfg.n_layers, digit.acts.select(new)
    after = digit.code.write(before, answer, new.values())
    full_size = (after.layer(last) - before.layer(last)).norm(dim=1, keepdim=True)

    variants: dict[tuple[int, str], interp.patching.Edit] = {}
    for layer in layers:
        change = after.layer(layer) - before.layer(layer)
        enlarged = change * (full_size / change.norm(dim=1, keepdim=True).clamp(min=1e-20)).clamp(min=1)
        edit = interp.patching.Replace(layers=layer, at=digit.at, values=after.layer(layer))
        direct = interp.patching.Replace(layers=last, at=digit.at, values=before.layer(last) + enlarged)
        edits = {"counterfactual": edit, "matched": edit.matched(sums.settings.seed), "direct": direct}
        variants |= {(layer, name): edits[name] for name in _OUTCOMES}
    return variants


def write(sums: SplitSums, digit: Digit, new: Mapping[interp.Problem, int], layers: Sequence[int]) -> pd.DataFrame:
    """For each layer and problem, whether the edit gives the whole new answer, and each control the new digit's token.

    That asks less of the controls, and spares decoding under them.
    """
    edits, prompts = edits_of(sums, digit, new, layers), _with_new_answers(sums, new)
    real = {key: edit for key, edit in edits.items() if key[1] == "counterfactual"}
    options: dict[str, Any] = {"metric": "accuracy", "columns": ("layer", "outcome"), **sums.settings.format}
    whole = interp.patching.measure(sums.model, prompts, real, **options)
    controls = _gives_the_token(sums, digit, new, {key: edit for key, edit in edits.items() if key not in real})
    cells = pd.concat([whole.tables["prompts"], controls.tables["prompts"]]).pivot(
        index=["layer", "prompt"], columns="outcome"
    )
    table = cells["value"][list(_OUTCOMES)].astype(bool).assign(patch_size=cells["patch_size"].counterfactual)
    about = [
        {"prompt": i, "digit": digit.place, "problem": str(problem), "answer": problem.answer, "new": new[problem]}
        for i, problem in enumerate(new)
    ]
    return pd.DataFrame(about).merge(table.reset_index()).drop(columns="prompt").sort_values("layer", kind="stable")


def _with_new_answers(sums: SplitSums, new: Mapping[interp.Problem, int]) -> list[interp.Prompt]:
    return [problem.prompt(sums.settings.template, answer=number) for problem, number in new.items()]


def _gives_the_token(
    sums: SplitSums, digit: Digit, new: Mapping[interp.Problem, int], edits: Mapping[tuple[int, str], Any]
) -> interp.Result:
    """Measure whether the likeliest token at the digit's position is that of the new answer."""
    model, format, wanted = sums.model, sums.settings.format, {}
    for prompt in _with_new_answers(sums, new):
        tokens = interp.tokens(model, prompt, **format)
        wanted[prompt] = tokens.id[token_at(tokens, digit.at).position + 1]
    options: dict[str, Any] = {"at": digit.at, "columns": ("layer", "outcome"), **format}
    return interp.patching.measure(
        model, wanted, edits, metric=lambda logits, p: logits[-1].argmax() == wanted[p], **options
    )


def screen(sums: SplitSums, digit: Digit) -> pd.DataFrame:
    """By layer, how often the edit and `direct` give the new digit's token, in a few sums that are not tested on."""
    few = solved(sums.model, sums.settings, sums.validation[: 2 * _SCREENED])[:_SCREENED]
    if not (new := digit.new_answers(few, sums.settings.seed)):
        return pd.DataFrame()
    edits = edits_of(sums, digit, new, sums.layers_to_choose_from())

    def hits(outcome: str, layers: Iterable[int]) -> pd.DataFrame:
        chosen = {(layer, outcome): edits[layer, outcome] for layer in layers}
        return _gives_the_token(sums, digit, new, chosen).table.rename(columns={"value": outcome})

    table = hits("counterfactual", sums.layers_to_choose_from())[["layer", "n", "counterfactual", "low", "high"]]
    working = table.layer[table.counterfactual > 0].tolist() or table.layer.tail(1).tolist()
    return table.merge(hits("direct", working)[["layer", "direct"]], how="left").assign(digit=digit.place)


def _shortlist(screened: pd.DataFrame) -> list[int]:
    """The layer where the edit works best, any close second, and the one where it most leads `direct`.

    A tie goes to the later layer.
    """
    ranked = screened.assign(lead=(screened.counterfactual - screened.direct).fillna(-1))
    best, indirect = (ranked.sort_values([score, "layer"]) for score in ("counterfactual", "lead"))
    close = best[best.counterfactual >= best.counterfactual.max() - _CLOSE]
    return sorted({*close.layer.tail(2).tolist(), *indirect.layer.tail(1).tolist()})


def _decoded(
    sums: SplitSums, digit: Digit, new: Mapping[interp.Problem, int], trials: pd.DataFrame, layer: int
) -> list[Tested]:
    """What the model writes under the edit at one layer. Only where that is not the new answer must it be decoded."""
    missed = set(trials.problem[(trials.layer == layer) & ~trials.counterfactual])
    written: dict[interp.Problem, int | None] = dict(new)
    if failed := {problem: number for problem, number in new.items() if str(problem) in missed}:
        with interp.patching.apply(sums.model, edits_of(sums, digit, failed, [layer])[layer, "counterfactual"]):
            written |= zip(failed, interp.answers(sums.model, failed, **sums.settings.format), strict=True)
    return [Tested(p, p.answer, f"new {digit.place} digit, layer {layer}", new[p], written[p]) for p in new]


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
