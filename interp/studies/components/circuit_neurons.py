"""The neurons that matter most in a circuit's MLPs at the slot, and what they respond to."""

from typing import Any

import pandas as pd

import interp
from interp.studies.common.causal import SplitSums

N_NEURONS = 5
TOGETHER, MATCHED = "these together", "random, as large as their whole MLPs"


def strongest(sums: SplitSums, choosing: list[Any], test: list[Any], place: str, ranking: pd.DataFrame) -> pd.DataFrame:
    """Chosen by attribution on some pairs, and patched on others, alone and together. Effects are as in `sweep`.

    If the circuit has no MLP at the slot, they are from the highest-ranked one there.
    """
    model, settings, slot = sums.model, sums.settings, interp.Feature.carry(place).at
    mlps = ranking[ranking.at_slot & (ranking.component == "mlp")]
    layers = mlps.layer.head(max(1, mlps.in_circuit.sum())).tolist()
    options: dict[str, Any] = {"site": "post", "layers": layers, "at": "slot", "top": 2 * N_NEURONS, **settings.format}
    top = interp.patching.attribute(model, choosing, **options).table.nlargest(N_NEURONS, "effect")

    bases, sources = map(list, zip(*test, strict=True))
    patches = {
        row.name: [interp.patching.Replace(site="post", layers=row.layer, neurons=row.neuron, at=slot, source=sources)]
        for row in top.itertuples()
    }
    together = [
        interp.patching.Replace(site="post", layers=layer, neurons=own.neuron.tolist(), at=slot, source=sources)
        for layer, own in top.groupby("layer")
    ]
    # Among so few neurons a random direction is mostly the strongest one's, so the control has their whole layers.
    whole = interp.patching.Replace(site="post", layers=sorted(set(top.layer)), at=slot, source=sources)
    patches |= {TOGETHER: together, MATCHED: [whole.matched(settings.seed)]}
    ends = {"base": [], "source": [interp.patching.Replace(layers=model.cfg.n_layers, at=slot, source=sources)]}
    against = [source.answer for source in sources]
    measured = interp.patching.measure(
        model, bases, ends | patches, metric="logit-diff", against=against, **settings.format
    )
    gaps = measured.tables["prompts"].pivot(index="prompt", columns="variant", values="value")

    rows = []
    for name in patches:
        effects = (gaps[name] - gaps.base) / (gaps.source - gaps.base)
        rows.append({"name": name, "n": len(test)} | interp.intervals.mean("effect", effects, pairs=test))
    table = pd.DataFrame(rows).merge(top[["name", "layer", "neuron"]], how="left")
    return table.astype({"layer": "Int64", "neuron": "Int64"})


def with_responses(sums: SplitSums, neurons: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each neuron's activation at the slot, by the column's sum, and how much of its variance that sum explains.

    The carry is nearly a function of that sum, and the digit to be written depends on it. So they are scored too.
    """
    settings, named = sums.settings, neurons.dropna(subset="neuron")
    problems = sums.fit[: settings.by_preset(200, 1500)]
    slots = {place: interp.Feature.carry(place).at for place in named.place.unique()}
    options: dict[str, Any] = {"site": "post", "layers": sorted(set(named.layer)), "cache": settings.cache}
    acts = interp.capture_each(sums.model, problems, slots.values(), **options, **settings.format)

    fits, rows = [], []
    for place, name, layer, neuron in named[["place", "name", "layer", "neuron"]].itertuples(index=False):
        key, above = {"place": place, "name": name}, interp.PLACES[interp.PLACES.index(place) + 1]
        activation = pd.Series(acts[slots[place]].layer(layer)[:, neuron].tolist())
        variables = {
            "column_sum": [problem.column(place) for problem in problems],
            "carry": [problem.carry(place) for problem in problems],
            "digit": [problem.digit(above) for problem in problems],
        }
        fits.append(key | {f"r2_{variable}": held_out_r2(activation, values) for variable, values in variables.items()})
        standard = (activation - activation.mean()) / (activation.std() or 1)
        for total, own in standard.groupby(variables["column_sum"]):
            row = key | {"column_sum": total, "n": len(own), "activation": activation[own.index].mean()}
            rows.append(row | interp.intervals.mean("response", own, groups=[problems[i] for i in own.index]))
    return neurons.merge(pd.DataFrame(fits), how="left"), pd.DataFrame(rows)


def held_out_r2(values: pd.Series, classes: list[int]) -> float:
    """Each value is predicted by the mean of the others in its class or, if it is alone there, by the overall mean."""
    if values.nunique() == 1:
        return 0.0
    groups = values.groupby(classes)
    others = (groups.transform("sum") - values) / (groups.transform("size") - 1)
    errors = values - others.where(groups.transform("size") > 1, values.mean())
    return float(1 - (errors**2).sum() / ((values - values.mean()) ** 2).sum())
