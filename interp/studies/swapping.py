"""The protocol of `carry-swap` and `digit-swap`, for one feature at a time."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

import interp
from interp.studies.addition import CONTROLS, peak, solved
from interp.studies.causal import Data, TooFew

COLUMNS = ("place", "layer", "direction", "n", "counterfactual", "base", "source", "kept")
_OTHER_TEMPLATES = ("{a} + {b} = ", "Calculate: {a}+{b} = ")


def swap_study(data: Data, features: Mapping[str, interp.Feature], n: int, das_layers: int) -> interp.Result:
    """`features` is keyed by what the `place` column calls each, and `n` is the number of test pairs."""
    parts: dict[str, list[pd.DataFrame]] = {}
    findings, missed, left_out = [], [], {}
    for place, feature in features.items():
        others = [other for other in features.values() if other is not feature and other.is_output == feature.is_output]
        try:
            tables, left_out[place] = _one_feature(data, feature, others, n, das_layers)
        except TooFew as reason:
            missed.append(str(reason))
            continue
        findings.append(_finding(feature, tables))
        for name, table in tables.items():
            parts.setdefault(name, []).append(table.assign(place=place)[["place", *table.columns]])
    if not parts:
        raise TooFew(" ".join(missed) or "The answers are too short to have this feature.")

    tables = {name: pd.concat(some).drop(columns="model", errors="ignore") for name, some in parts.items()}
    labels = {
        "counterfactual": "becomes the counterfactual",
        "source": "copies the source",
        "kept": "same-feature pairs kept",
        "control": "DAS on shuffled targets",
    }
    charts = [
        interp.charts.Curves(
            name="readable-versus-used",
            table="readable-versus-used",
            y="rate",
            hue=["signal"],
            panels=["feature"],
            references=["majority", "operands"],
            title="Readable versus used",
            labels={"rate": "probe accuracy, or share of answers moved", **CONTROLS},
        ),
        interp.charts.Curves(
            y="counterfactual",
            beside=["source", "kept"],
            hue=["direction"],
            panels=["feature"],
            references=["control"],
            title="Swapping along each direction",
            labels=labels,
        ),
        interp.charts.Bars(
            name="transfer",
            table="transfer",
            x="test",
            y="counterfactual",
            hue=["kind"],
            panels=["fitted"],
            title="The best direction and layer, tested elsewhere",
            labels=labels | {"test": ""},
        ),
    ]
    reading = (
        "A probe shows that a feature is there. The swap gives the base problem the source's value along one "
        "subspace: only if the answer then changes as arithmetic says it should is the feature used there."
    )
    meta = {"counts": data.counts, "left_out": left_out, "seeds": list(data.settings.probing["seeds"])}
    return interp.Result("swap", tables.pop(""), meta, tables, charts, findings + missed, reading)


def _one_feature(
    data: Data, feature: interp.Feature, others: list[interp.Feature], n: int, das_layers: int
) -> tuple[dict[str, pd.DataFrame], int]:
    model, settings = data.model, data.settings

    def swap(pairs: Any, directions: Any, layers: Any, tested: interp.Feature = feature, **more: Any) -> interp.Result:
        return interp.patching.interchange(
            model, pairs, tested, directions=directions, layers=layers, **settings.format | more
        )

    test = data.pairs(data.test, feature, n)
    validation = data.pairs(solved(model, settings, data.validation), feature, settings.by_preset(min(n, 40), n // 2))
    training = data.pairs(
        solved(model, settings, data.fit[: settings.by_preset(200, 1000)]), feature, settings.by_preset(128, 1024)
    )
    probe, mean_diff, random = (data.direction(feature, kind) for kind in ("probe", "mean-diff", "random"))

    # Layers and the best direction are chosen on the validation pairs. Ties go to the later, cheaper layer.
    screen = swap(validation, [mean_diff], settings.layers).table
    promising = screen.sort_values(["counterfactual", "layer"]).layer.tail(das_layers).sort_values().tolist()
    schedule: dict[str, Any] = {"steps": settings.by_preset(30, 150), "seed": settings.seed, **settings.format}
    das, shuffled = interp.patching.fit_das(model, training, feature, layers=promising, rank=mean_diff.rank, **schedule)
    screen = pd.concat([screen[screen.layer.isin(promising)], swap(validation, [das], promising).table])
    chosen = peak(screen.assign(score=screen.counterfactual + screen.kept.fillna(0)), "score")
    best, layer = (das if chosen.direction == "das" else mean_diff), int(chosen.layer)

    result = swap(test, ["full", probe, mean_diff, das, shuffled, random], settings.layers)
    rates = result.table
    control = rates[rates.direction == shuffled.name].set_index("layer").counterfactual
    table = rates[rates.direction != shuffled.name].assign(
        control=lambda rows: rows.layer.map(control).where(rows.direction == "das"),
        best=lambda rows: (rows.direction == best.name) & (rows.layer == layer),
        rank=lambda rows: [model.cfg.d_model if name == "full" else best.rank for name in rows.direction],
    )

    compared = ["full", best, random]
    transfer = [table[(table.layer == layer) & table.direction.isin(["full", best.name, "random"])].assign(test="same")]
    for name, tested, problems, more in _elsewhere(data, feature, others):
        with suppress(TooFew):
            pairs = data.pairs(problems, tested, min(n, settings.by_preset(40, 200)))
            transfer.append(swap(pairs, compared, layer, tested, **more).table.assign(test=name))
    kinds = {"full": "whole vector", best.name: "best direction", "random": "random direction"}
    elsewhere = (
        pd.concat(transfer)
        .drop(columns=["control", "best", "rank"])
        .assign(fitted=feature.name, kind=lambda rows: rows.direction.map(kinds))
    )

    probes = interp.fit_probes(data.acts(feature), feature.value, **settings.probing).table
    lines = [probes.assign(signal="readable: probe accuracy", rate=probes.accuracy)]
    for name, signal in (
        ("mean-diff", "used: swap along the mean difference"),
        ("das", "swap along DAS"),
        ("probe", "swap along the probe"),
        ("random", "swap along a random direction"),
    ):
        rows = table[table.direction == name]
        lines.append(rows.assign(signal=signal, rate=rows.counterfactual))
    lead = pd.concat(lines).assign(feature=feature.name)[
        ["feature", "signal", "layer", "rate", "low", "high", "majority", "operands"]
    ]

    whole = swap(test, compared, layer, whole_answer=True).table
    tables = {
        "": table,
        "readable-versus-used": lead,
        "whole-answer": whole,
        "transfer": elsewhere,
        "pairs": result.tables["pairs"],
    }
    return tables, result.meta["left_out"]


def _elsewhere(
    data: Data, feature: interp.Feature, others: list[interp.Feature]
) -> Iterator[tuple[str, interp.Feature, list[interp.Problem], dict[str, Any]]]:
    """Each transfer test: its name, its feature, solved problems for it, and how they are put."""
    model, settings = data.model, data.settings
    for other in others[:1]:
        yield "other column", other, data.test, {}
    n, seen = settings.by_preset(80, 400), {p.operands for p in data.fit}
    for digits in (2, 4):
        fresh = interp.sample_problems(n, digits=digits, answer_digits=digits, seed=settings.seed)
        fresh = [p for p in fresh if p.operands not in seen]
        # A two-digit answer has no hundreds, so there the test falls to a column that it does have.
        if tested := next((f for f in (feature, *others) if fresh and f.applies_to(fresh[0])), None):
            yield f"{digits} digits", tested, solved(model, settings, fresh), {}
    template = next(text for text in _OTHER_TEMPLATES if text != settings.template)
    yield "other template", feature, solved(model, settings, data.test[:n], template=template), {"template": template}


def _finding(feature: interp.Feature, tables: dict[str, pd.DataFrame]) -> str:
    table, whole = tables[""], tables["whole-answer"].iloc[1]
    best = table[table.best].iloc[0]
    there = table[table.layer == best.layer].set_index("direction").counterfactual
    mean_diff = peak(table[table.direction == "mean-diff"], "counterfactual")
    return (
        f"Swapping the {feature.name} at layer {best.layer} along the best direction ({best.direction}, rank "
        f"{best['rank']}) gives the counterfactual digit in {best.counterfactual:.0%} of {best.n} pairs, against "
        f"{there['probe']:.0%} along the probe's and {there['random']:.0%} along a random one. The mean difference "
        f"peaks at {mean_diff.counterfactual:.0%} (layer {mean_diff.layer}). Control pairs keep their digit in "
        f"{best.kept:.0%}, and the answer's other digits survive in {whole.others_kept:.0%}."
    )
