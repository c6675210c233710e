"""The protocol of `carry-swap` and `digit-swap`: fit directions, select one, and only then test."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS, peak, solved
from interp.studies.common.causal import SplitSums, TooFew

Direction = interp.patching.Direction

_TEMPLATES = ("What is {a}+{b}? The answer is ", "Calculate: {a}+{b} = ")
_SIGNALS = {
    "mean-diff": "used: swap along the mean difference",
    "das": "swap along DAS",
    "probe": "swap along the probe",
    "random": "swap along a random direction",
}


@dataclass(frozen=True)
class Swap:
    """What the protocol found for one feature."""

    rates: pd.DataFrame
    """Every layer and direction, on the test pairs."""
    tables: dict[str, pd.DataFrame]
    left_out: int
    untested: list[str]
    """The transfer tests for which too few problems are solved."""


def swap_each(
    sums: SplitSums,
    features: Mapping[str, interp.Feature],
    other_column: Mapping[str, interp.Feature | None],
    *,
    n_pairs: int,
    n_das_layers: int,
) -> tuple[dict[str, Swap], list[str]]:
    """Each feature's `Swap` under its key, and a sentence for whatever could not be tested."""
    swaps, gaps = {}, []
    for key, feature in features.items():
        try:
            swaps[key] = swap(sums, feature, other_column[key], n_pairs, n_das_layers)
        except TooFew as reason:
            gaps.append(str(reason))
            continue
        if untested := swaps[key].untested:
            gaps.append(f"Too few problems are solved to test the {feature.name} on: {', '.join(untested)}.")
    if not swaps:
        raise TooFew(" ".join(gaps) or "The answers are too short to have this feature.")
    return swaps, gaps


def swap(
    sums: SplitSums, feature: interp.Feature, other: interp.Feature | None, n_pairs: int, n_das_layers: int
) -> Swap:
    model, settings = sums.model, sums.settings
    test = sums.pairs(sums.test, feature, n_pairs)
    validation = sums.pairs(solved(model, settings, sums.validation), feature, settings.by_preset(32, 150))
    teachable = solved(model, settings, sums.fit[: settings.by_preset(200, 600)])
    training = sums.pairs(teachable, feature, settings.by_preset(128, 512))

    # Fit. DAS is slow, so it gets only the layers at which the mean difference does best on the validation pairs.
    mean_diff, probe, random = (sums.direction(feature, kind) for kind in ("mean-diff", "probe", "random"))
    screen = _interchange(sums, validation, feature, [mean_diff], settings.layers).table
    promising = screen.sort_values(["counterfactual", "layer"]).tail(n_das_layers)  # a tie goes to the later layer
    das_layers = sorted(promising.layer.tolist())
    schedule: dict[str, Any] = {"rank": mean_diff.rank, "steps": settings.by_preset(30, 150), "seed": settings.seed}
    das, das_shuffled = interp.patching.fit_das(
        model, training, feature, layers=das_layers, **schedule, **settings.format
    )

    # Select, still on the validation pairs, by how many answers move and how many controls stay.
    candidates = pd.concat([promising, _interchange(sums, validation, feature, [das], das_layers).table])
    chosen = peak(candidates.assign(score=candidates.counterfactual + candidates.kept.fillna(0)), "score")
    best, layer = (das if chosen.direction == "das" else mean_diff), int(chosen.layer)

    # Test every direction at every layer. Then decode the best one's answers whole, and try it elsewhere.
    tested = _interchange(sums, test, feature, ["full", mean_diff, das, das_shuffled, probe, random], settings.layers)
    fewer = sums.pairs(sums.test, feature, min(n_pairs, settings.by_preset(40, 100)))
    whole = _interchange(sums, fewer, feature, ["full", best, random], layer, whole_answer=True)
    transfer, untested = _transfer(sums, feature, other, tested.table, best, random, layer, n_pairs)

    tables = {
        "readable-versus-used": _readable_versus_used(sums, feature, tested.table),
        "whole-answer": whole.table,
        "transfer": transfer,
        "pairs": tested.tables["pairs"],
    }
    return Swap(_rates(tested.table, best, layer, model.cfg.d_model), tables, tested.meta["left_out"], untested)


def _interchange(
    sums: SplitSums, pairs: Sequence[Any], feature: interp.Feature, directions: list[Any], layers: Any, **more: Any
) -> interp.Result:
    options = sums.settings.format | more
    return interp.patching.interchange(sums.model, pairs, feature, directions=directions, layers=layers, **options)


def _rates(tested: pd.DataFrame, best: Direction, layer: int, d_model: int) -> pd.DataFrame:
    """DAS's twin, which was trained on shuffled targets, becomes its `control` column."""
    shuffled = tested[tested.direction == "das-shuffled"].set_index("layer").counterfactual
    table = tested[tested.direction != "das-shuffled"]
    return table.assign(
        control=table.layer.map(shuffled).where(table.direction == "das"),
        best=(table.direction == best.name) & (table.layer == layer),
        rank=[d_model if direction == "full" else best.rank for direction in table.direction],
    )


def _readable_versus_used(sums: SplitSums, feature: interp.Feature, tested: pd.DataFrame) -> pd.DataFrame:
    """The swaps beside a probe at the same position."""
    probes = interp.fit_probes(sums.acts(feature), feature.value, **sums.settings.probing).table
    lines = [probes.assign(signal="readable: probe accuracy", rate=probes.accuracy)]
    for name, signal in _SIGNALS.items():
        rows = tested[tested.direction == name]
        lines.append(rows.assign(signal=signal, rate=rows.counterfactual))
    columns = ["feature", "signal", "layer", "rate", "low", "high", *CONTROLS]
    return pd.concat(lines).assign(feature=feature.name)[columns]


def _transfer(
    sums: SplitSums,
    feature: interp.Feature,
    other: interp.Feature | None,
    tested: pd.DataFrame,
    best: Direction,
    random: Direction,
    layer: int,
    n_pairs: int,
) -> tuple[pd.DataFrame, list[str]]:
    """The best direction used unchanged elsewhere, and the tests for which too few problems are solved."""
    kinds = {"full": "whole vector", best.name: "best direction", "random": "random direction"}
    tables = [tested[(tested.layer == layer) & tested.direction.isin(kinds)].assign(test="same")]
    untested = []
    for name, swapped, problems, format in _elsewhere(sums, feature, other):
        try:
            pairs = sums.pairs(problems, swapped, min(n_pairs, sums.settings.by_preset(32, 100)))
        except TooFew:
            untested.append(name)
            continue
        tables.append(
            _interchange(sums, pairs, swapped, ["full", best, random], layer, **format).table.assign(test=name)
        )
    table = pd.concat(tables, ignore_index=True)
    return table.assign(fitted=feature.name, kind=table.direction.map(kinds)), untested


def _elsewhere(
    sums: SplitSums, feature: interp.Feature, other: interp.Feature | None
) -> Iterator[tuple[str, interp.Feature, list[interp.Problem], dict[str, Any]]]:
    """Each transfer test: its name, its feature, solved problems for it, and how they are put."""
    settings = sums.settings
    if other:
        yield "other column", other, sums.test, {}
    n, seen = settings.by_preset(64, 200), {problem.operands for problem in sums.fit}
    for digits in (2, 4):
        sample = interp.sample_problems(n, digits=digits, answer_digits=digits, seed=settings.seed)
        problems = _solved_if_readable(sums, [problem for problem in sample if problem.operands not in seen])
        if other and not feature.applies_to(sample[0]):  # a two-digit answer has no hundreds
            yield f"{digits} digits, other column", other, problems, {}
        else:
            yield f"{digits} digits", feature, problems, {}
    template = next(text for text in _TEMPLATES if text != settings.template)
    yield "other template", feature, _solved_if_readable(sums, sums.test[:n], template=template), {"template": template}


def _solved_if_readable(sums: SplitSums, problems: list[interp.Problem], **format: Any) -> list[interp.Problem]:
    """An adder trained from scratch solves nothing that its vocabulary, context or template has no room for."""
    try:
        return solved(sums.model, sums.settings, problems, **format)
    except interp.InputError:
        return []
