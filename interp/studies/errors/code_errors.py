"""Errors where the answer is one token: which part of the answer's code is wrong, and whether a readout does better."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

import interp
from interp.studies.common.causal import FEWEST, SplitSums
from interp.studies.common.code import answer, embeddings, fit_answer_code
from interp.studies.common.phrases import listed
from interp.studies.common.selection import at_best_layer, at_layers
from interp.studies.errors.mistakes import Written

READING = (
    "The readout is a linear map from the state to the answer's circles, and then the number that fits them best. It "
    "is fitted on true answers, and needs none at test time. Setting a part of the code does need the true answer, so "
    "that is no way to improve the model. It would fix any state that holds the wrong number in that part, so it shows "
    "where in the code the error lies, and not where in the model it arose."
)
OWN_PART, OTHER_PARTS, RANDOM = "the part that differs", "the other parts", "random"

Tables = Mapping[str, pd.DataFrame]


def explain_by_the_code(sums: SplitSums, written: Written) -> interp.Result:
    """Fit the code on some sums. On the others decode it, and see which of its parts sides with a wrong answer."""
    settings, at, held = sums.settings, sums.answer_positions["ones"], set(sums.unfiltered)
    acts = interp.capture(sums.model, sums.pool, at=at, layers=settings.layers, cache=settings.cache, **settings.format)
    fit, test = [p for p in written if p not in held], [p for p in written if p in held]
    code = fit_answer_code(acts, fit)
    readout, best = decode(sums, code, acts, written, fit, test)
    interp.advance_study(0.25)

    # The last layer is left out, since an edit there only overwrites the output.
    earlier = readout[readout.layer.isin(sums.layers_to_choose_from())]
    layer = int(earlier.layer[earlier.readout[::-1].idxmax()])
    # A code that was fitted on wrong answers too would lean towards the truth, so the parts get one of their own.
    code = fit_answer_code(at_layers(acts, [layer]), [problem for problem in fit if written[problem] == problem.answer])
    numbers = {problem: number for problem in test if (number := written[problem]) is not None and number in code.span}
    states = at_layers(acts, [layer]).select(numbers)
    table, by_part = set_the_parts(sums, code, states, layer, numbers)
    parts = read_the_parts(code, states, layer, numbers).merge(by_part)
    tables = {"readout": readout, "best-readout": best, "parts": parts}
    return interp.Result("errors", table, {}, tables, charts(), findings(tables), READING)


def decode(
    sums: SplitSums,
    code: interp.NumberCode,
    acts: interp.Activations,
    written: Written,
    fit: list[interp.Problem],
    test: list[interp.Problem],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The readout's accuracy by layer and at a layer chosen on other sums, beside the model's own and the controls.

    `control` reads the operands' embeddings. `imitation` is fitted on the model's own answers. The readout chooses only
    among possible answers, so `own_at_most` counts the model as right wherever it writes anything else.
    """
    true, embedded = torch.tensor(list(map(answer, test))), embeddings(sums, str(acts.meta["at"]))
    own = {problem: number for problem in fit if (number := written[problem]) is not None and number in code.span}
    right = {
        "own": torch.tensor([written[problem] == problem.answer for problem in test]),
        "own_at_most": torch.tensor([written[p] == p.answer or written[p] not in code.span for p in test]),
        "readout": code.decode(acts.select(test)) == true,
        "control": interp.fit_code(embedded.select(fit), answer).decode(embedded.select(test))[0] == true,
        "imitation": interp.fit_code(acts.select(own), own.values()).decode(acts.select(test)) == true,
    }
    about = {"group": [str(problem.group) for problem in test], "problem": list(map(str, test))}
    trials = pd.concat(
        pd.DataFrame(about | {name: hits[i] if hits.ndim == 2 else hits for name, hits in right.items()}).assign(
            layer=layer
        )
        for i, layer in enumerate(acts.layers)
    ).reset_index(drop=True)

    def rates(rows: pd.DataFrame, layer: Any, among: int = 1) -> dict[str, Any]:
        row = {"layer": layer, "n": len(rows)} | rows[list(right)].mean().to_dict()
        row |= interp.intervals.rate("readout", rows.readout, groups=rows.group, among=among)
        row |= interp.intervals.rate_change("lead", rows.readout, rows.own, prefix="lead_", groups=rows.group)
        return row | interp.intervals.rate_change(
            "least_lead", rows.readout, rows.own_at_most, prefix="least_lead_", groups=rows.group
        )

    by_layer = pd.DataFrame(rates(rows, layer) for layer, rows in trials.groupby("layer"))
    return by_layer, pd.DataFrame([rates(*at_best_layer(trials, trials.readout, ["group", "problem"]))])


def wrong_part(problem: interp.Problem, number: int) -> str:
    """The finest residue in which a number differs from the answer, or nothing if it is the answer."""
    moduli = (10**k for k in range(1, len(str(max(number, problem.answer))) + 1))
    return next((f"mod {modulus}" for modulus in moduli if (number - problem.answer) % modulus), "")


def _residues(code: interp.NumberCode) -> dict[str, slice]:
    return {part: columns for part, columns in code.parts.items() if part != "size"}


def read_the_parts(
    code: interp.NumberCode, states: interp.Activations, layer: int, numbers: Mapping[interp.Problem, int]
) -> pd.DataFrame:
    """For the errors in each part, how often that part of the state is nearer to the number written than to the truth.

    The control puts the same differences on the sums that the model gets right.
    """
    read, true = code.read(states)[0], np.array(list(map(answer, numbers)))
    differences, kinds = (
        np.array(list(numbers.values())) - true,
        np.array([wrong_part(*one) for one in numbers.items()]),
    )

    def sides_with(other: np.ndarray, which: np.ndarray, columns: slice) -> torch.Tensor:
        gap = code.columns(other % 10**9) - code.columns(true[which])  # a number below 0 has residues too
        return (read[which] * gap)[:, columns].sum(1) > 0

    rows = []
    for part, columns in _residues(code).items():
        wrong, right = kinds == part, kinds == ""
        row = {"part": part, "layer": layer, "n": int(wrong.sum())}
        misled: Any = sides_with((true + differences)[wrong], wrong, columns) if wrong.any() else []
        row |= interp.intervals.rate("misled", misled, groups=true[wrong])
        if wrong.any() and right.any():
            decoys = true[right] + np.resize(differences[wrong], right.sum())
            row["control"] = sides_with(decoys, right, columns).float().mean().item()
        rows.append({"control": np.nan} | row)
    return pd.DataFrame(rows)[["part", "layer", "n", "misled", "low", "high", "control"]]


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
    fixed = outcomes.pivot_table("value", "part", "variant").reindex(index=list(parts), columns=list(conditions))
    by_part = fixed.set_axis(["fixed", "fixed_by_others", "fixed_at_random"], axis=1).reset_index()
    return pd.DataFrame(rows), by_part


def about_the_readout(best: Any) -> str:
    return (
        f"A linear readout of the state, mostly at layer {best.layer:.0f}, gets {best.readout:.0%} of {best.n:.0f} "
        f"held-out sums right, and the model {best.own:.0%}. The same readout gets {best.control:.0%} from the "
        f"operands' embeddings, and {best.imitation:.0%} if it is fitted on the model's own answers."
    )


def findings(tables: Tables) -> list[str]:
    best, parts = tables["best-readout"].iloc[0], tables["parts"][tables["parts"].n >= FEWEST]
    sentences = [
        f"{about_the_readout(best)} It chooses only among possible answers, which would take the model to at most "
        f"{best.own_at_most:.0%}."
    ]
    for row in parts.itertuples():
        finer = "" if row.part == "mod 10" else f"right {row.part[:-1]} and "
        sentences.append(
            f"Of the held-out answers, {row.n} are {finer}wrong {row.part}. At layer {row.layer}, that part of the "
            f"code is nearer to the wrong number in {row.misled:.0%} of them, and to one as far off in "
            f"{row.control:.0%} of right answers. Setting it to the true answer's fixes {row.fixed:.0%}, setting the "
            f"other parts {row.fixed_by_others:.0%}, and a random change as large {row.fixed_at_random:.0%}."
        )
    if rare := [f"{row.part} ({row.n})" for row in tables["parts"].itertuples() if row.n < FEWEST]:
        sentences.append(f"Too few held-out answers are first wrong {listed(rare)} to study those parts.")
    return sentences


def charts() -> list[interp.charts.Chart]:
    labels = {
        "readout": "the readout",
        "own": "the model's own answers",
        "control": "the readout, from the operands' embeddings",
        "imitation": "the readout, fitted on the model's answers",
        "misled": "that part sides with the wrong answer",
        "fixed": "fixed by setting that part",
        "fixed_by_others": "fixed by setting the other parts",
        "fixed_at_random": "fixed by a random change",
        "axis": "share of the wrong answers",
    }
    return [
        interp.charts.Curves(
            name="readout",
            table="readout",
            y="readout",
            references=["own", "imitation", "control"],
            title="The share of held-out sums that are right",
            labels=labels,
        ),
        interp.charts.Dots(
            name="parts",
            table="parts",
            x="misled",
            beside=["fixed", "fixed_by_others", "fixed_at_random"],
            y="part",
            absent="no such errors",
            title="Wrong answers, by the finest residue that is wrong",
            labels=labels,
        ),
    ]
