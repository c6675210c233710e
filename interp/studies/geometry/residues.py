"""The number that each item stands for, and reading its residues back from the states as points on circles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import torch

import interp

DECIMAL = (2, 5, 10)
FEWEST_VALUES, NEIGHBOURS = 6, 6
_COLUMNS = ["numbers", "period", "layer", "r2", "low", "high", "control", "token_null", "power", "around", "is_peak"]
PERIODS = (2, 5, 10, 100)
_SHORT_LIST, _NULL_WIDTH = 30, 512


@dataclass(frozen=True)
class ItemValues:
    texts: Sequence[str]
    values: list[int]
    periods: tuple[int, ...]
    are_numbers: bool
    described: str
    """A sentence on what the values and periods count, unless that is plain."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "ItemValues":
        """Numbers count in units of their last decimal place. Other items stand for their index in the list."""
        numerals = dict(zip(interp.sequence("words:-999..999"), interp.sequence("-999..999"), strict=True))
        plain = [numerals.get(text.strip().lower(), text.strip().replace("\N{MINUS SIGN}", "-")) for text in texts]
        if odd := [text for text in plain if not re.fullmatch(r"[-+]?(?=\.?[0-9])[0-9]{0,11}(\.[0-9]{1,4})?", text)]:
            periods = (len(texts),) if len(texts) < _SHORT_LIST else tuple(dict.fromkeys((*PERIODS, len(texts))))
            described = (
                f"Not every item is a plain number ({odd[0]!r}), so each stands for its place in the list, from 0."
            )
            return cls(texts, list(range(len(texts))), periods, False, described)
        decimals = max(len(text.partition(".")[2]) for text in plain)
        described = f"Values and periods count in units of {10**-decimals:.{decimals}f}." if decimals else ""
        return cls(texts, [int(Decimal(text).scaleb(decimals)) for text in plain], PERIODS, True, described)

    @property
    def step(self) -> int | None:
        """The distance between neighbouring values, or None if they are not evenly spaced."""
        steps = np.unique(np.diff(np.unique(self.values)))
        return int(steps[0]) if len(steps) == 1 else None


def token_vectors(spellings: Sequence[Sequence[int]], seed: int) -> torch.Tensor:
    """Shaped (place, item, d): for each place in an item, a random vector for each token that stands there.

    Places are counted from the start and from the end. In a mix of them, a basis explains about a weighted mean of
    what it explains at each, so the highest is what tokens alone can give.
    """
    longest, rng = max(map(len, spellings)), np.random.default_rng(seed)
    by_place = dict.fromkeys(
        tuple(item[place] if -len(item) <= place < len(item) else -1 for item in spellings)
        for place in range(-longest, longest)
    )
    vectors = []
    for tokens in by_place:
        distinct, index = np.unique(tokens, return_inverse=True)
        vectors.append(rng.standard_normal((len(distinct), _NULL_WIDTH))[index])
    return torch.tensor(np.stack(vectors), dtype=torch.float32)


def probe(
    acts: interp.Activations, null: interp.Activations, items: ItemValues, spectrum: pd.DataFrame, seed: int
) -> pd.DataFrame:
    """A row for each period, among all numbers and among those that are no multiple of 5.

    Round numbers are commoner in text. If that alone set them apart, it would put peaks at 2, 2.5, 5 and 10, and the
    other numbers' residues could not be read. Each item is scored at the layer that reads other items best.
    """
    values, rows = np.array(items.values), []
    subsets = {"all": (np.full(len(values), True), items.periods)}
    if items.are_numbers:
        subsets["not round"] = (values % 5 != 0, DECIMAL)
    for numbers, (kept, wanted) in subsets.items():
        periods = _on_circles(values[kept], [period for period in wanted if period in items.periods])
        if not periods:
            continue
        prompts = [prompt for prompt, is_kept in zip(acts.prompts, kept, strict=True) if is_kept]
        fit, of_tokens = (_read(one.select(prompts), values[kept], periods, seed) for one in (acts, null))
        for name, period in periods.items():
            r2, layer = _at_best_layer(fit, name, values[kept], period, acts.layers)
            controls = {
                "control": fit.table.set_index(["target", "layer"]).control[name, layer],
                "token_null": of_tokens.table.set_index("target").r2[name],
            }
            key = {"numbers": numbers, "period": period, "layer": layer}
            rows.append(key | r2 | controls | _peak(spectrum[spectrum.layer == layer], period, items.step))
    return pd.DataFrame(rows, columns=_COLUMNS)


def picture(acts: interp.Activations, null: interp.Activations, items: ItemValues, seed: int) -> pd.DataFrame:
    """Where one layer's probes put each item, which they have not seen.

    Period 2 has one axis, so the line is its other. Tokens alone can draw a perfect circle, so their R² is shown too.
    """
    values = np.array(items.values)
    periods = _on_circles(values, list(items.periods))
    fit, of_tokens = (_read(one, values, {"line": None, **periods}, seed) for one in (acts, null))
    read = {name: points[0].numpy().T for name, points in fit.held_out.items()}
    scores = zip(fit.table.target, fit.table.r2, of_tokens.table.r2, strict=True)
    captions = {name: f"{name} (R² {r2:z.2f}; tokens alone {null_r2:z.2f})" for name, r2, null_r2 in scores}
    groups = [f"ends in {abs(value) % 10}" if items.are_numbers else "" for value in values]

    def panel(title: str, x: np.ndarray, y: np.ndarray, spots: np.ndarray) -> pd.DataFrame:
        """Of the items that belong at one spot, the most central is labelled."""
        points = pd.DataFrame({"x": x, "y": y})
        exact = points.astype(float)  # two items tie, and rounding must not choose between them
        distance = (exact - exact.groupby(spots).transform("median")).pow(2).sum(axis=1).round(9)
        labels = np.where(points.index.isin(distance.groupby(spots).idxmin()), items.texts, "")
        return points.assign(layer=acts.layers[0], panel=title, item=items.texts, group=groups, label=labels)

    tenths = np.arange(len(values)) * 10 // len(values)
    if "period 2" in periods:
        title = f"Across, the {captions['line']}\nUp, {captions['period 2']}"
        by_parity = np.argsort(values % 2, kind="stable")
        panels = [panel(title, read["line"][0], read["period 2"][0], tenths).iloc[by_parity]]
    else:
        panels = [panel(f"Across, the value\nUp, the {captions['line']}", values, read["line"][0], tenths)]
    for name, period in periods.items():
        if period != 2:
            spots = values % period if period <= 12 else values % period * 10 // period
            panels.append(panel(captions[name], read[name][0], read[name][1], spots))
    return pd.concat(panels)


def _on_circles(values: np.ndarray, periods: list[int]) -> dict[str, Any]:
    """The periods, by name, for which these values are spread around the circle."""
    if len(set(values)) < FEWEST_VALUES or not periods:
        return {}
    bases = interp.number_bases(values, periods=periods)
    return {f"period {period}": period for period in periods if f"circle-{period:g}" in bases}


def _read(acts: interp.Activations, values: np.ndarray, periods: dict[str, Any], seed: int) -> interp.Regression:
    return interp.fit_regression(acts, dict.fromkeys(periods, values), periods, seed=seed)


def _at_best_layer(
    fit: interp.Regression, name: str, values: np.ndarray, period: int, layers: tuple[int, ...]
) -> tuple[dict[str, float], int]:
    angle = 2 * np.pi * (values % period) / period
    points = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    spread = np.square(points - points.mean(0)).sum(1)
    errors = np.square(fit.held_out[name].numpy() - points).sum(2)
    chosen = interp.intervals.best_on_others(-errors, groups=values)
    r2 = interp.intervals.r_squared(
        "r2", errors[chosen, range(len(chosen))], spread, groups=values, among=len(layers), cross_validated=True
    )
    return r2, layers[np.bincount(chosen).argmax()]


def _peak(spectrum: pd.DataFrame, period: int, step: int | None) -> dict[str, Any]:
    """The power at the frequency nearest to this period's, and the most at the next few."""
    if step is None or period < 2 * step:  # it would show as a longer period
        return {"power": np.nan, "around": np.nan, "is_peak": False}
    nearest = spectrum.power.to_numpy()[np.argsort(np.abs(1 / spectrum.period.to_numpy() - 1 / period), kind="stable")]
    around = nearest[1 : 1 + NEIGHBOURS].max(initial=0)
    return {"power": nearest[0], "around": around, "is_peak": bool(nearest[0] > around)}
