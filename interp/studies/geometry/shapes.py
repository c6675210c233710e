"""The shape of numbers: a spectrum (Zhou et al.), a helix (Kantamneni and Tegmark), digit circles (Levy and Geva)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

import interp
from interp.studies.claims import FAILS, GEOMETRY, UNSURE, Verdict, above, all_of, clears, weakest
from interp.studies.common.causal import TooFew, unless_too_few
from interp.studies.common.selection import at_layers
from interp.studies.geometry import residues
from interp.studies.geometry.residues import ItemValues, token_vectors
from interp.studies.number_line.number_lists import bos_choices, capture_items, item_prompts, token_ids

FEWEST_ITEMS, BEYOND_TOKENS = 6, 0.1
CAPTIONS = {
    "main": "Look for the helix above the polynomial, the other periods and the broken lines. PCA is a ceiling, and "
    "no rival.",
    "parts": "Look for a shape that lies above the broken line of its own colour. Below it, tokens alone explain as "
    "much.",
    "digits": "Look for base 10 above the other bases, and above its own broken line.",
    "spectrum": "Look for peaks at periods 2, 5 and 10, and how small a share of the variance they hold.",
    "circles": "Look for clusters in the order of their remainders. The probes were trained to put them there, so "
    "this shows what can be read, and not how much of the state it is.",
}
TERMS = {
    "Helix": "a line in the number together with circles that repeat every 2, 5, 10 and 100.",
    "PCA": "principal components: the directions of most variance, which bound what any shape of that rank explains.",
}
RIVALS = ("polynomial", "other-periods")
READING = (
    "R² is the share of the states' variance that a shape predicts for items that it was not fitted on. PCA sees each "
    "state, so it is a ceiling for its rank and no rival. A broken line is the same fit to random vectors that know "
    "only the tokens. The circles are what probes read from held-out items: any clusters by residue would look alike, "
    "so they show what can be read, and the spectrum shows how much of the state that is."
)


@interp.study(topic=GEOMETRY, captions=CAPTIONS, terms=TERMS)
@unless_too_few("layer", "basis", "rank", "r2", "low", "high", "token_null")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Feed each item alone, after BOS, and read its last token: the first at which the whole number is known.

    Fit the states with each basis, and with controls of the same rank, on other items. Fit random vectors that know
    only the items' tokens likewise. Take the spectrum along the number, and read each period back with a probe.
    """
    items = ItemValues.of(settings.item_texts)
    if len(set(items.values)) < FEWEST_ITEMS:
        raise TooFew(f"Holding values out takes {FEWEST_ITEMS} distinct ones, and there are {len(set(items.values))}.")
    bos, prompts, seed = bos_choices(model, settings)[-1], item_prompts(settings, "[%d]"), settings.seed
    acts, tokenised = capture_items(model, settings, prompts, bos), token_ids(model, settings, prompts)
    n_split = sum(len(spelling) > 1 for spelling in tokenised)
    candidates = layers_to_choose_from(acts, n_split)
    vectors = token_vectors(tokenised, seed)
    null = replace(acts, values=vectors, layers=tuple(range(len(vectors))))

    rows, scores, nulls = [], {}, {}
    for (name, rank), basis in bases_and_controls(items).items():
        scores[name, rank], spread = explained(acts, items.values, basis, seed)
        nulls[name, rank] = explained(null, items.values, basis, seed)[0].mean(axis=1).max()
        for layer in acts.layers:
            errors = (spread.loc[layer] - scores[name, rank].loc[layer]).clip(lower=0)
            r2 = interp.intervals.r_squared("r2", errors, spread.loc[layer], groups=items.values, cross_validated=True)
            rows.append({"layer": layer, "basis": name, "rank": rank, **r2, "token_null": nulls[name, rank]})
    table = pd.DataFrame(rows)
    best = at_the_helixs_best_layer(scores, spread, candidates, items.values).assign(token_null=list(nulls.values()))

    spectrum = pd.DataFrame(columns=["layer", "period", "power"], dtype=float)
    if items.step:
        spectrum = interp.fourier_spectrum(acts, items.values).table
    all_tokens = replace(acts, values=vectors.sum(0, keepdim=True), layers=(0,))
    probes = residues.probe(at_layers(acts, candidates), all_tokens, items, spectrum, seed)
    circles = residues.picture(at_layers(acts, [best.layer[0]]), all_tokens, items, seed)
    tables = {"spectrum": spectrum, "best": best, "residues": probes, "circles": circles}
    meta = {"bos": bos, "values": items.described, "step": items.step, "first_layer": candidates[0]}
    meta |= {"n": len(tokenised), "n_split": n_split}
    return interp.Result("geometry", table, meta, tables, charts(table, tables), findings(tables, meta), READING)


def layers_to_choose_from(acts: interp.Activations, n_split: int) -> list[int]:
    """The layers at which the items' states differ. If items have several tokens, the embedding is left out."""
    layers = [layer for layer in acts.layers if varies(acts.layer(layer))]
    if not layers:
        raise TooFew("At these layers, every item has the same state at its last token.")
    return [layer for layer in layers if layer > 0 or not n_split] or layers


def varies(x: torch.Tensor) -> bool:
    """True if the rows differ by more than rounding."""
    return bool((x - x.mean(0)).norm() > 1e-5 * x.norm())


def bases_and_controls(items: ItemValues) -> dict[tuple[str, int], Any]:
    """The bases to fit, by name and rank. Each needs three items for each column, or it would fit mostly noise."""
    bases = interp.number_bases(items.values, periods=items.periods)
    if not items.are_numbers:
        bases = {name: basis for name, basis in bases.items() if not name.startswith(("digit", "base"))}
    found: dict[tuple[str, int], Any] = {(name, basis.shape[1]): basis for name, basis in bases.items()}
    for rank in sorted({rank for _, rank in found}):
        found["pca", rank] = rank
        if 1 < rank <= bases["polynomial"].shape[1]:
            found["polynomial", rank] = bases["polynomial"][:, :rank]
    return {key: basis for key, basis in found.items() if 3 * key[1] <= len(set(items.values))}


def explained(acts: interp.Activations, values: list[int], basis: Any, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """What a fit explains of each state's squared distance from the mean, and that distance, by layer and item.

    Both are in units of the layer's variance, so the mean of the first is R². They are 0 where nothing varies.
    """
    parts, wholes = [], []
    for x, fitted in zip(acts.values, interp.fit_basis(acts, values, basis, seed=seed).values, strict=True):
        spread, errors = ((x.double() - other).square().sum(1).numpy() for other in (x.double().mean(0), fitted))
        variance = spread.mean() if varies(x) else np.inf
        parts.append((spread - errors) / variance)
        wholes.append(spread / variance)
    return pd.DataFrame(parts, acts.layers), pd.DataFrame(wholes, acts.layers)


def at_the_helixs_best_layer(
    scores: dict[tuple[str, int], pd.DataFrame], spread: pd.DataFrame, layers: list[int], values: list[int]
) -> pd.DataFrame:
    """Score each item at the layer where the helix fits other items best. `lead` is the helix's R² less a row's.

    `peak` is a row's R² at its own best layer. In a list too short for a helix, the line stands in for it.
    """

    def share(name: str, parts: pd.DataFrame, best_for: pd.DataFrame, prefix: str = "") -> dict[str, float]:
        chosen = interp.intervals.best_on_others(best_for.loc[layers], groups=values)
        top, bottom = (one.loc[layers].to_numpy()[chosen, range(len(chosen))] for one in (parts, spread))
        layer = {f"{prefix}layer": layers[np.bincount(chosen).argmax()]}
        options: dict[str, Any] = {"prefix": prefix, "groups": values, "among": len(layers)}
        if name == "lead":
            return layer | interp.intervals.ratio(name, top, bottom, **options)
        return layer | interp.intervals.r_squared(
            name, (bottom - top).clip(min=0), bottom, cross_validated=True, **options
        )

    by_name = {name: score for (name, _), score in scores.items()}
    helix, rows = by_name.get("helix", by_name["line"]), []
    for (name, rank), score in scores.items():
        beside_helix = share("r2", score, helix) | share("lead", helix - score, helix, "lead_")
        rows.append({"basis": name, "rank": rank} | beside_helix | share("peak", score, score, "peak_"))
    return pd.DataFrame(rows).drop(columns="lead_layer")


def findings(tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[str]:
    best, sentences = tables["best"], [meta["values"]] if meta["values"] else []
    if meta["n_split"]:
        sentences.append(
            f"Of {meta['n']} items, {meta['n_split']} are split into several tokens. Each is read at its last, where "
            "all of it can be known from layer 1 on. A fit there may only tell tokens apart, so only what it explains "
            "beyond random vectors that know the tokens shows a shape."
        )
    simple = best[best.basis.str.fullmatch(r"line|log|circle-.*|digit-lines")]
    each = [f"{row.basis} {row.peak:z.2f} at {row.peak_layer} ({row.token_null:z.2f})" for row in simple.itertuples()]
    sentences.append(
        "These are each shape's held-out share of the variance, at the layer where it fits other items best, with that "
        f"of random vectors that know the tokens in brackets: {', '.join(each)}."
    )
    for name, rivals in (("helix", RIVALS), ("digit-circles", ("polynomial", "base-7", "base-9", "base-11"))):
        for row in best.query("basis == @name and rank > 1").itertuples():
            same_rank = best["rank"] == row.rank
            others = best[best.basis.isin([*rivals, "pca"]) & (same_rank | best.basis.str.startswith("base"))]
            listed = ", ".join(f"{other.basis} {other.r2:z.2f}" for other in others.itertuples())
            sentences.append(
                f"At the helix's best layer, mostly {row.layer}, {name} (rank {row.rank}) explains {row.r2:z.2f} "
                f"({row.low:z.2f} to {row.high:z.2f}), and {row.token_null:z.2f} of random vectors that know the "
                f"tokens. Its controls there: {listed}."
            )

    first = tables["spectrum"].query(f"layer == {meta['first_layer']} and period < 20").nlargest(4, "power")
    if len(first):
        strongest = ", ".join(f"{row.period:.3g} ({row.power:.3f})" for row in first.itertuples())
        sentences.append(f"At layer {first.layer.iloc[0]}, the strongest periods under 20 are {strongest}.")
    if meta["step"] is None:
        sentences.append("The items are not evenly spaced, so they have no spectrum.")
    elif meta["step"] > 1:
        sentences.append(f"The items are {meta['step']} apart, so a period under {2 * meta['step']} shows as another.")
    for numbers, probes in tables["residues"].groupby("numbers", sort=False):
        each = [f"{row.r2:z.2f} for period {row.period} (tokens {row.token_null:z.2f})" for row in probes.itertuples()]
        among = "all items" if numbers == "all" else "those that are no multiple of 5"
        sentences.append(f"Among {among}, probes read the circles with R² of {', '.join(each)}.")
    return sentences


def charts(table: pd.DataFrame, tables: Mapping[str, pd.DataFrame]) -> list[interp.charts.Chart]:
    ranks, layer = dict(zip(table.basis, table["rank"], strict=True)), tables["best"].layer[0]
    labels = {"r2": "held-out R²", "token_null": "random vectors that know the tokens"}
    fits: dict[str, Any] = {"y": "r2", "hue": ["basis"], "references": ["token_null"], "labels": labels, "limits": None}
    simple = [name for name in ranks if name in ("line", "log") or name.startswith("circle")]
    found: list[interp.charts.Chart] = []
    if "helix" in ranks:
        where: dict[str, Any] = {"basis": ["helix", *RIVALS, "pca"], "rank": [int(ranks["helix"])]}
        found.append(interp.charts.Curves(title="The helix, and controls of its rank", where=where, **fits))
    found.append(interp.charts.Curves(name="parts", title="Each shape alone", where={"basis": simple}, **fits))
    if "digit-circles" in ranks:
        where = {"basis": [name for name in ranks if name.startswith(("digit-circles", "base"))]}
        found.append(interp.charts.Curves(name="digits", title="Digits on circles, by base", where=where, **fits))

    layers = sorted(table.layer.unique().tolist())
    spectrum = interp.charts.Curves(
        name="spectrum",
        table="spectrum",
        title="The spectrum along the number",
        x="period",
        y="power",
        panels=["layer"],
        where={"layer": [layers[i * (len(layers) - 1) // 3] for i in range(4)]},
        limits=(1e-5, 1),
        log=True,
        log_x=True,
        labels={"power": "share of the variance"},
    )
    circles = interp.charts.Trail(
        name="circles",
        table="circles",
        title=f"Held-out items, as probes read them at layer {layer}",
        x="x",
        y="y",
        hue="group",
        text="label",
        panels=["panel"],
        labels={"x": "", "y": ""},
    )
    return [*found, circles] if tables["spectrum"].empty else [*found, spectrum, circles]


@run.claim(
    "Numbers' states repeat with periods 2, 5 and 10.",
    rule="Each is a peak of the spectrum, and its circle is read with R² of 0.5 or more among numbers that are no "
    f"multiple of 5. That is {BEYOND_TOKENS} more than random vectors that know the tokens give.",
)
def states_are_periodic(result: interp.Result) -> Verdict:
    probes = result.tables["residues"].query("numbers == 'not round'")
    if set(probes.period) != set(residues.DECIMAL):
        return Verdict(UNSURE, "these items do not show all three periods")
    verdicts = []
    for row in probes.itertuples():
        outcomes = [above(row.low, row.high, 0.5), clears(row.low, row.token_null + BEYOND_TOKENS)]
        numbers = f"period {row.period:g}: {row.r2:z.2f} at layer {row.layer} (tokens {row.token_null:z.2f})"
        verdicts.append(
            Verdict(weakest(outcomes), numbers)
            if row.is_peak
            else Verdict(weakest([*outcomes, UNSURE]), f"{numbers}, with no peak shown")
        )
    return all_of(verdicts)


@run.claim(
    "A helix fits numbers' states better than a smooth curve, other periods, or a line for each digit.",
    rule="On held-out numbers, at a layer chosen on others, it explains more than each of those, of which the first "
    f"two have its rank. It explains {BEYOND_TOKENS} more than it does of random vectors that know the tokens. "
    "Any code for the last digit has the helix's periods, so this does not show that digits lie on circles.",
)
def helix_fits_best(result: interp.Result) -> Verdict:
    best = result.tables["best"]
    helix = next(best.query("basis == 'helix' and rank > 1").itertuples(), None)
    if helix is None:
        return Verdict(UNSURE, "these items are too few for a helix")
    is_rival = (best.basis.isin(RIVALS) & (best["rank"] == helix.rank)) | (best.basis == "digit-lines")
    rivals = list(best[is_rival].itertuples())
    outcomes = [FAILS if rival.lead_high < 0 else clears(rival.lead_low, 0) for rival in rivals]
    outcomes.append(clears(helix.low, max(0, helix.token_null) + BEYOND_TOKENS))
    others = ", ".join(f"{rival.basis} {rival.r2:z.2f}" for rival in rivals)
    numbers = f"{helix.r2:z.2f}, mostly at layer {helix.layer} ({others}, tokens {helix.token_null:z.2f})"
    return Verdict(weakest(outcomes), numbers)
