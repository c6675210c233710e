"""Errors where the answer is one token: which part of the answer's code is wrong, and whether a readout does better."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

import interp
from interp.studies.common.causal import FEWEST, SplitSums, TooFew
from interp.studies.common.code import answer, fit_answer_code
from interp.studies.common.phrases import RANDOM_CHANGE, listed, percent
from interp.studies.common.selection import at_layers, evenly_spaced
from interp.studies.errors.mistakes import Written
from interp.studies.errors.readout import about_its_lead, about_the_readout, decode

READING = (
    "The readout is a linear map from the state to the answer's circles, and then the number that fits them best. It "
    "is fitted on true answers, and needs none at test time. Setting a part of the code does need the true answer, so "
    "that is no way to improve the model. It also strengthens the true answer, so it points to a part only where the "
    "other parts fix fewer. It does not show where in the model the error arose."
)
OWN_PART, OTHER_PARTS, RANDOM = "the part that differs", "the other parts", "random"

Tables = Mapping[str, pd.DataFrame]


def explain_by_the_code(sums: SplitSums, written: Written) -> interp.Result:
    """Fit the code on some sums. On the others decode it, and see which of its parts sides with a wrong answer."""
    (acts,), held = sums.states(sums.answer_positions["ones"]), set(sums.unfiltered)
    if sums.settings.preset == "quick" and sums.settings.layers is None:  # a whole answer can be read only late
        acts = at_layers(acts, sorted({*evenly_spaced(list(acts.layers), 6), *acts.layers[-6:]}))
    fit, test = [p for p in written if p not in held], [p for p in written if p in held]
    right = [problem for problem in fit if written[problem] == problem.answer]
    if len(set(map(answer, right))) < FEWEST:
        raise TooFew(f"The answer's code needs {FEWEST} distinct right answers to be fitted on.")
    code = fit_answer_code(acts, fit)
    readout, best = decode(sums, code, acts, written, fit, test)
    interp.advance_study(0.25)

    # The last layer is left out, since an edit there only overwrites the output.
    earlier = readout[readout.layer.isin(sums.layers_to_choose_from())]
    layer = int(earlier.layer[earlier.readout[::-1].idxmax()])
    # A code that was fitted on wrong answers too would lean towards the truth, so the parts get one of their own.
    code = fit_answer_code(at_layers(acts, [layer]), right)
    studied = ["", *_residues(code)]
    numbers = {p: number for p in test if (number := written[p]) is not None and wrong_part(p, number) in studied}
    states = at_layers(acts, [layer]).select(numbers)
    table, by_part = set_the_parts(sums, code, states, layer, numbers)
    parts = read_the_parts(code, states, layer, numbers).merge(by_part)
    tables = {"readout": readout, "best-readout": best, "parts": parts}
    return interp.Result("errors", table, {}, tables, charts(), findings(tables), READING)


def wrong_part(problem: interp.Problem, number: int) -> str:
    """The finest residue in which a number differs from the answer, or nothing if it is the answer."""
    moduli = (10**k for k in range(1, len(str(max(abs(number), problem.answer))) + 1))
    return next(
        (f"mod {modulus}" for modulus in moduli if (number - problem.answer) % modulus),
        "" if number == problem.answer else "sign",
    )


def _residues(code: interp.NumberCode) -> dict[str, slice]:
    return {part: columns for part, columns in code.parts.items() if part != "size"}


def read_the_parts(
    code: interp.NumberCode, states: interp.Activations, layer: int, numbers: Mapping[interp.Problem, int]
) -> pd.DataFrame:
    """For the errors in each part, where that part of the state lies between the truth (0) and the number written (1).

    `misled` is the share that are past halfway. A part that has only faded lies towards every number, so the `control`
    is the shift towards the opposite error. A ridge regression shrinks what it reads, so right answers set the scale.
    """
    read, true = code.read(states)[0].numpy(), np.array(list(map(answer, numbers)))
    differences = np.array([(number - problem.answer) % 10**9 for problem, number in numbers.items()])  # for residues
    kinds, columns = np.array([wrong_part(*one) for one in numbers.items()]), code.columns(true).numpy()
    right = kinds == ""
    centred, readings = columns - columns[right].mean(0), read - read[right].mean(0)
    scale = (centred * readings)[right].sum(0) / np.square(centred[right]).sum(0).clip(min=1e-9)
    off_the_truth = readings - scale * centred

    def shifts(which: Any, by: Any, part: slice) -> Any:
        if not len(by):
            return np.array([])
        others = code.columns(true[which] + np.resize(by, which.sum())).numpy()
        gap = (scale * (others - columns[which]))[:, part]
        return (off_the_truth[which, part] * gap).sum(1) / np.square(gap).sum(1).clip(min=1e-12)

    rows = []
    for name, part in _residues(code).items():
        wrong = kinds == name
        in_errors, control = (shifts(wrong, by, part) for by in (differences[wrong], 10**9 - differences[wrong]))
        row = {"part": name, "layer": layer, "n": len(in_errors)}
        row |= interp.intervals.mean("shift", in_errors, prefix="shift_", groups=true[wrong])
        row |= interp.intervals.rate("misled", in_errors > 0.5, prefix="misled_", groups=true[wrong])
        rows.append(row | interp.intervals.mean("control", control, prefix="control_", groups=true[wrong]))
    return pd.DataFrame(rows)


def set_the_parts(
    sums: SplitSums,
    code: interp.NumberCode,
    states: interp.Activations,
    layer: int,
    numbers: Mapping[interp.Problem, int],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add what each part lacks of the true answer's. Return the rates by condition, and by the part that was wrong.

    A right answer has no part that differs, so for `kept` the parts take turns.
    """
    problems, parts = list(numbers), _residues(code)
    lacking = code.columns(map(answer, problems)) - code.read(states)[0]
    kinds = pd.Series([wrong_part(*one) for one in numbers.items()])
    is_own, is_residue = torch.zeros_like(lacking), torch.zeros_like(lacking)
    for i, kind in enumerate(kinds):
        is_own[i, parts[kind or list(parts)[i % len(parts)]]] = 1
    for columns in parts.values():
        is_residue[:, columns] = 1

    def setting(chosen: torch.Tensor) -> interp.patching.Replace:
        values = states.layer(layer) + (lacking * chosen) @ code.writer[0]
        return interp.patching.Replace(layers=layer, at=str(states.meta["at"]), values=values)

    own = setting(is_own)
    conditions = {OWN_PART: own, OTHER_PARTS: setting(is_residue - is_own), RANDOM: own.matched(sums.settings.seed)}
    measured = interp.patching.measure(sums.model, problems, conditions, metric="accuracy", **sums.settings.format)
    outcomes = measured.tables["prompts"].assign(part=lambda rows: rows.prompt.map(kinds))

    rows = []
    for condition, some in outcomes.groupby("variant", sort=False):
        wrong, right = some[some.part != ""], some[some.part == ""]
        row = {"condition": condition, "layer": layer, "n": len(some), "n_wrong": len(wrong)}
        row |= interp.intervals.rate("mended", wrong.value, groups=[problems[i] for i in wrong.prompt])
        row |= interp.intervals.rate("kept", right.value, prefix="kept_", groups=[problems[i] for i in right.prompt])
        rows.append(row | {"accuracy": some.value.mean(), "patch_size": wrong.patch_size.mean()})
    by_part = []
    for part in parts:
        row = {"part": part}
        for condition, name in zip(conditions, ("fixed", "fixed_by_others", "fixed_at_random"), strict=True):
            some = outcomes[(outcomes.part == part) & (outcomes.variant == condition)]
            row |= interp.intervals.rate(name, some.value, prefix=f"{name}_", groups=[problems[i] for i in some.prompt])
        by_part.append(row)
    return pd.DataFrame(rows), pd.DataFrame(by_part)


def findings(tables: Tables) -> list[str]:
    best, parts = tables["best-readout"].iloc[0], tables["parts"][tables["parts"].n >= FEWEST]
    sentences = [f"{about_the_readout(best)} {about_its_lead(best)}"]
    for row in parts.itertuples():
        finer = "" if row.part == "mod 10" else f"right {row.part[:-1]} and "
        sentences.append(
            f"Of the held-out answers, {row.n} are {finer}wrong {row.part}. At layer {row.layer}, that part of the "
            f"code lies on average {percent(row.shift)} of the way to the wrong number, and {percent(row.control)} of "
            "the way to the opposite error. Fading alone would make those equal. Setting it to the true answer's fixes "
            f"{percent(row.fixed)}, setting the other parts {percent(row.fixed_by_others)}, and a random change as "
            f"large {percent(row.fixed_at_random)}."
        )
    if rare := [f"{row.part} ({row.n})" for row in tables["parts"].itertuples() if row.n < FEWEST]:
        sentences.append(f"Too few held-out errors lie in these parts to study them: {listed(rare)}.")
    return sentences


def charts() -> list[interp.charts.Chart]:
    labels = {
        "readout": "the readout",
        "own": "control: the model's own answers",
        "calibrated": "control: the model, with its bias corrected",
        "control": "control: the readout, from the operands' embeddings",
        "imitation": "control: the readout, fitted on the model's answers",
        "fixed": "fixed by setting that part",
        "fixed_by_others": "fixed by setting the other parts",
        "fixed_at_random": RANDOM_CHANGE,
        "axis": "share of the wrong answers",
    }
    return [
        interp.charts.Curves(
            name="readout",
            table="readout",
            y="readout",
            references=["own", "calibrated", "imitation", "control"],
            title="The share of held-out sums that are right",
            labels=labels,
        ),
        interp.charts.Dots(
            name="parts",
            table="parts",
            x="fixed",
            beside=["fixed_by_others", "fixed_at_random"],
            y="part",
            absent="no such errors",
            title="Wrong answers, by the finest residue that is wrong",
            labels=labels,
        ),
    ]
