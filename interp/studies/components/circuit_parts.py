"""A closer look at a circuit: the paths into and out of its main head, and its strongest neurons."""

from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import token_at
from interp.studies.common.causal import SplitSums
from interp.studies.common.slopes import slope_within_sides

N_SENDERS, N_READERS = 4, 2
BOTH_DIGITS = "both digits"
N_NEURONS = 5
TOGETHER, MATCHED = "these together", "random, as large as their whole MLPs"


def trace(sums: SplitSums, pairs: list[Any], place: str, head: Any, nodes: pd.DataFrame) -> pd.DataFrame:
    """Path-patch into the head, through MLPs too, and out of it, directly but for one path to the logits.

    `head` is a row of the ranking, and `nodes` are the circuit's rows, from the highest-ranked down.
    """
    tokens = interp.tokens(sums.model, pairs[0][1], **sums.settings.format)
    own, digits = (head.layer, head.head), [f"a.{place}", f"b.{place}"]
    earlier = nodes[nodes.layer < head.layer]
    later_mlps = nodes[nodes.at_slot & (nodes.component == "mlp") & (nodes.layer >= head.layer)]

    def paths(end: str, position: str, **options: Any) -> pd.DataFrame:
        table = interp.patching.path_patch(
            sums.model, pairs, seed=sums.settings.seed, **options, **sums.settings.format
        ).table
        where = "the answer" if position == head.position else position
        return table.assign(position=position, end=end, path=table["name"] + f" at {where} \N{RIGHTWARDS ARROW} {end}")

    into = []
    for digit in digits:
        label = token_at(tokens, digit).label
        senders = ["embedding", *_senders(earlier[earlier.position == label].head(N_SENDERS))]
        into.append(paths("its values", label, to=("v", *own), at=digit, senders=senders))
    for end, site in (("its values", "v"), ("its keys", "k")):
        into.append(paths(end, BOTH_DIGITS, to=(site, *own), at=digits, senders="embedding"))
    if senders := _senders(earlier[earlier.at_slot].head(N_SENDERS)):
        into.append(paths("its queries", head.position, to=("q", *own), senders=senders))

    itself = ("head", *own)
    out = [
        paths(f"the MLP of layer {layer}", head.position, to=("mlp", layer), senders=itself, freeze_mlps=True).assign(
            to_layer=layer
        )
        for layer in sorted(later_mlps.layer.head(N_READERS))
    ]
    out.append(paths("the logits through MLPs", head.position, senders=itself))
    out.append(paths("the logits directly", head.position, senders=[itself, *_senders(later_mlps)], freeze_mlps=True))
    table = pd.concat([pd.concat(into).assign(to_layer=head.layer, to_head=head.head), *out], ignore_index=True)
    return table.assign(to_position=head.position).astype({"to_layer": "Int64", "to_head": "Int64"})


def _senders(nodes: pd.DataFrame) -> list[Any]:
    return [("mlp", n.layer) if n.component == "mlp" else ("head", n.layer, n.head) for n in nodes.itertuples()]


def knock_out(sums: SplitSums, pairs: list[Any], place: str, head: Any) -> pd.DataFrame:
    """Accuracy on solved sums when the head may not attend to the column's digits or, as a control, to two others."""
    settings, problems = sums.settings, list(dict.fromkeys(base for base, _ in pairs))
    digits, slot = [f"a.{place}", f"b.{place}"], interp.Feature.carry(place).at
    knockout = interp.patching.Knockout(layers=head.layer, heads=head.head, at=slot, to=digits)
    variants = {"the column's digits": knockout, "other positions": knockout.matched(settings.seed)}
    table = interp.patching.measure(sums.model, problems, variants, metric="accuracy", **settings.format).table
    return table.assign(name=head.name).rename(columns={"value": "accuracy"})[
        ["name", "variant", "n", "accuracy", "low", "high", "patch_size"]
    ]


def strongest_neurons(
    sums: SplitSums, choosing: list[Any], test: list[Any], place: str, ranking: pd.DataFrame
) -> pd.DataFrame:
    """Choose neurons by attribution on some pairs, and patch them on others, alone and together, as `sweep` would.

    They come from the circuit's MLPs at the answer position or, if it has none, from the highest-ranked MLP there.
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
    """Each neuron's activation by the column's sum, and how much of its variance that sum explains.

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
        fits[-1] |= slopes(activation, problems, place)
        standard = (activation - activation.mean()) / (activation.std() or 1)
        for total, own in standard.groupby(variables["column_sum"]):
            row = key | {"column_sum": total, "n": len(own), "activation": activation[own.index].mean()}
            rows.append(row | interp.intervals.mean("response", own, groups=[problems[i] for i in own.index]))
    return neurons.merge(pd.DataFrame(fits), how="left"), pd.DataFrame(rows)


def slopes(activation: pd.Series, problems: list[interp.Problem], place: str) -> dict[str, float]:
    """How a neuron follows the column's sum `below` 10 and `above`: 0 if it holds the carry alone, and 1 for a line.

    Each side has its own slope, since a neuron may be silent on one.
    """
    means = activation.groupby([problem.carry(place) for problem in problems]).mean()
    if means.nunique() < 2:
        return {}
    scaled = activation.to_numpy() / (means[1] - means[0])
    below, above = (slope_within_sides(name, problems, place, scaled, [k]) for k, name in enumerate(("below", "above")))
    return below | above


def held_out_r2(values: pd.Series, classes: list[int]) -> float:
    """Leave-one-out R² of the class means. A value that is alone in its class is predicted by the overall mean."""
    if values.nunique() == 1:
        return 0.0
    groups = values.groupby(classes)
    others = (groups.transform("sum") - values) / (groups.transform("size") - 1)
    errors = values - others.where(groups.transform("size") > 1, values.mean())
    return float(1 - (errors**2).sum() / ((values - values.mean()) ** 2).sum())
