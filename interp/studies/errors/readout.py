"""Decoding a one-token answer from the state, beside the model's own answer and the duller ways to improve on it."""

from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

import interp
from interp.studies.common.addition import token_at
from interp.studies.common.causal import SplitSums
from interp.studies.common.code import answer, embeddings
from interp.studies.common.phrases import percent
from interp.studies.common.selection import at_best_layer
from interp.studies.errors.mistakes import Written

RIVALS = ("own", "restricted", "calibrated")
"""The model's accuracy: as it is, among the possible answers, and after its bias among those is corrected."""
_PROMPTS_AT_ONCE = 256


def decode(
    sums: SplitSums,
    code: interp.NumberCode,
    acts: interp.Activations,
    written: Written,
    fit: list[interp.Problem],
    test: list[interp.Problem],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The readout's accuracy by layer and at a layer chosen on other sums, beside the model's own and the controls.

    `control` reads the operands' embeddings, and `imitation` is fitted on the model's own answers. The readout chooses
    among possible answers and learns from true ones, so `restricted` and `calibrated` give the model the same help.
    """
    true, embedded = torch.tensor(list(map(answer, test))), embeddings(sums, str(acts.meta["at"]))
    own = {problem: number for problem in fit if (number := written[problem]) is not None and number in code.span}
    of_fit, of_test = _logits_of(sums, fit + test, code.span).split([len(fit), len(test)])
    bias = _bias(of_fit, torch.tensor(list(map(answer, fit))) - code.span.start, code.columns(code.span))
    right = {
        "own": torch.tensor([written[problem] == problem.answer for problem in test]),
        "restricted": code.span.start + of_test.argmax(1) == true,
        "calibrated": code.span.start + (of_test + bias).argmax(1) == true,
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
        for rival in RIVALS:
            lead = f"lead_over_{rival}"
            row |= interp.intervals.rate_change(lead, rows.readout, rows[rival], prefix=f"{lead}_", groups=rows.group)
        return row

    by_layer = pd.DataFrame(rates(rows, layer) for layer, rows in trials.groupby("layer"))
    return by_layer, pd.DataFrame([rates(*at_best_layer(trials, trials.readout, ["group", "problem"]))])


def _logits_of(sums: SplitSums, problems: list[interp.Problem], numbers: range) -> Float[Tensor, "problem number"]:
    model, settings, at = sums.model, sums.settings, sums.answer_positions["ones"]
    tables = (interp.tokens(model, problems[0].prompt(settings.template, answer=n), **settings.format) for n in numbers)
    ids = [int(table.id[token_at(table, at).position + 1]) for table in tables]
    batches = (problems[i : i + _PROMPTS_AT_ONCE] for i in range(0, len(problems), _PROMPTS_AT_ONCE))
    return torch.cat([interp.logits(model, batch, at=at, **settings.format)[:, ids] for batch in batches])


def _bias(
    logits: Float[Tensor, "problem number"], true: Int[Tensor, "problem"], columns: Float[Tensor, "number column"]
) -> Float[Tensor, "number"]:
    """What to add to each number's logit so that the true answers are likeliest. It is linear in the number's code."""
    with torch.inference_mode(False), torch.enable_grad():
        logits, true, columns = logits.clone(), true.clone(), columns.clone()
        weight, scale = torch.zeros(columns.shape[1], requires_grad=True), torch.zeros((), requires_grad=True)
        optimiser = torch.optim.LBFGS([weight, scale], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            penalty = (weight.square().sum() + scale.square()) / len(true)
            value = cross_entropy(scale.exp() * logits + columns @ weight, true) + penalty
            value.backward()
            return value

        optimiser.step(loss)
    return (columns @ weight / scale.exp()).detach()


def about_the_readout(best: Any) -> str:
    return (
        f"A linear readout of the state that is fitted on true sums, mostly at layer {best.layer:.0f}, gets "
        f"{percent(best.readout)} of {best.n:.0f} held-out sums right. The model gets {percent(best.own)}: "
        f"{percent(best.restricted)} among the possible answers, and {percent(best.calibrated)} with its bias among "
        f"those corrected. The readout gets {percent(best.imitation)} if it is fitted on the model's own answers, and "
        f"{percent(best.control)} from the input numbers' embeddings."
    )


def about_its_lead(best: Any) -> str:
    own, _, calibrated = (
        f"{best[lead]:+z.2f} ({best[f'{lead}_low']:+z.2f} to {best[f'{lead}_high']:+z.2f})"
        for lead in (f"lead_over_{rival}" for rival in RIVALS)
    )
    return f"It leads the model by {own}, and the corrected model by {calibrated}."
