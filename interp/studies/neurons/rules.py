"""The rule of each neuron that matters, the same search on three controls, and the neurons' operand plots."""

import random
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

import interp
from interp.studies.common.causal import SplitSums

NO_RULE = "none"
THEY_MATTER = "neurons that matter"
RANDOM_NEURONS, RANDOM_WEIGHTS = "control: random neurons of those layers", "control: random weights"
LARGEST_OTHERS = "control: the largest other neurons there"
_SIZED_ON = 48
_BINS, _STEPS = 20, [unit * 10**power for power in range(18) for unit in (1, 2, 5)]

Rules = Mapping[str, interp.ArithmeticRule]


def find_rules(sums: SplitSums, neurons: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The `best` rule of the neurons and of their controls, and the neurons' `rules` and `plots`."""
    model, settings, cells = sums.model, sums.settings, [*sums.fit, *sums.validation]
    keys, rules = neurons[["layer", "neuron", "position"]], interp.arithmetic_rules(cells)
    others = random_neurons(keys, model.cfg.d_mlp or 0, settings.seed)
    largest = largest_others(sums, keys)
    in_model = interp.capture_neurons(model, cells, pd.concat([keys, others, largest]), **settings.format)
    interp.advance_study(0.15)
    in_twin = interp.capture_neurons(interp.random_twin(model, seed=settings.seed), cells, keys, **settings.format)
    interp.advance_study(0.15)

    values = torch.cat([in_model, in_twin], dim=1)
    kinds = {THEY_MATTER: keys, RANDOM_NEURONS: others, LARGEST_OTHERS: largest, RANDOM_WEIGHTS: keys}
    units = pd.concat([own.assign(neurons=kind) for kind, own in kinds.items()], ignore_index=True)
    fits, every = [], []
    for position, own in units.groupby("position", sort=False):
        beyond = [partial(interp.Problem.digit, place=place) for place in places_fed(sums, position)]
        fitted = interp.fit_rules(values[:, own.index.tolist()], cells, rules, beyond=beyond, seed=settings.seed)
        fits.append(fitted.table.set_index(own.index)[["rule", "best", "r2", "low", "high", "n"]])
        ours = own.reset_index(drop=True).query("neurons == @THEY_MATTER").drop(columns="neurons")
        every.append(ours.merge(fitted.tables["rules"], left_index=True, right_on="unit").drop(columns="unit"))
    found = units.join(pd.concat(fits))
    found["family"] = [rules[name].family if name in rules else NO_RULE for name in found.rule]

    plots = [
        operand_plot(cells, values[:, i].numpy(), rules.get(row.best)).assign(**keys.iloc[i])
        for i, row in enumerate(found[: len(keys)].itertuples())
    ]
    return {"best": found, "rules": pd.concat(every, ignore_index=True), "plots": pd.concat(plots, ignore_index=True)}


def random_neurons(neurons: pd.DataFrame, width: int, seed: int) -> pd.DataFrame:
    """As many other neurons at each layer and position or, in a narrow MLP, all the others."""
    rows = []
    for (layer, position), own in neurons.groupby(["layer", "position"]):
        free = sorted(set(range(width)) - set(neurons.neuron[neurons.layer == layer]))
        drawn = random.Random(f"{seed} {layer} {position}").sample(free, min(len(own), len(free)))
        rows += [(layer, neuron, position) for neuron in drawn]
    return pd.DataFrame(rows, columns=neurons.columns).astype(neurons.dtypes)


def largest_others(sums: SplitSums, neurons: pd.DataFrame) -> pd.DataFrame:
    """As many other neurons at each layer and position, with the largest outputs. Random ones are far smaller."""
    where = {"at": neurons.position.unique().tolist(), "layers": sorted(neurons.layer.unique().tolist())}
    sizes = interp.neuron_sizes(sums.model, sums.fit[:_SIZED_ON], **where, **sums.settings.format)
    chosen = []
    for (layer, position), own in neurons.groupby(["layer", "position"]):
        there = sizes[(sizes.layer == layer) & (sizes.position == position)]
        chosen.append(there[~there.neuron.isin(neurons.neuron[neurons.layer == layer])].head(len(own)))
    return pd.concat(chosen, ignore_index=True)[neurons.columns]


def places_fed(sums: SplitSums, position: str) -> list[str]:
    """The places of the answer's digits that are input tokens by this position. Any network can repeat those."""
    written = list(sums.answer_positions)
    return written[: list(sums.answer_positions.values()).index(position)]


def operand_plot(
    cells: Sequence[interp.Problem], values: Float[np.ndarray, "cell"], rule: interp.ArithmeticRule | None
) -> pd.DataFrame:
    """A neuron's mean activation over a grid of the operands, folded and sorted as its best rule takes them."""
    is_sorted = bool(rule and rule.is_sorted)
    period = 10 ** len(str(rule.period - 1)) if rule and rule.period else None  # so that a shorter period repeats
    operands = np.array([problem.operands if is_sorted else (problem.a, problem.b) for problem in cells])
    period = period if period and period <= operands.max() else None
    operands = operands % period if period else operands
    step = next(step for step in _STEPS if step * _BINS > np.ptp(operands))
    x, y = (operands // step * step).T
    plot = pd.DataFrame({"x": x, "y": y, "activation": values.astype(float)}).groupby(["x", "y"], as_index=False).mean()
    names = ("smaller", "larger") if is_sorted else ("a", "b")
    x_label, y_label = (f"{name} mod {period}" if period else name for name in names)
    return plot.assign(x_label=x_label, y_label=y_label, activation=plot.activation.round(4))


def shares_with_a_rule(found: pd.DataFrame) -> pd.DataFrame:
    """A neuron counts once at each position, and the intervals allow for those repeats."""
    rows = [
        {"neurons": kind, "n": len(own), "median_r2": own.r2.median()}
        | interp.intervals.rate("share", own.rule != NO_RULE, groups=zip(own.layer, own.neuron, strict=True))
        for kind, own in found.groupby("neurons", sort=False)
    ]
    return pd.DataFrame(rows)
