"""What the number-line studies share."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

import interp

LABELS = {
    "chance": "chance, \N{PLUS-MINUS SIGN} 1 deviation",
    "token_null": "random vectors that know the tokens, \N{PLUS-MINUS SIGN} 1 deviation",
}
NULLS = list(LABELS)


def bos_choices(model: interp.Model, settings: interp.Settings) -> list[bool]:
    """The checkpoint's own choice first. With no BOS a number sits at the first position, whose states are
    unlike any other's, so such a model is run both ways."""
    own = interp.provenance(model, **settings.format)["bos"]
    can_add = any(getattr(model.tokenizer, mark, None) for mark in ("bos_token", "eos_token"))
    if own or settings.bos is not None or not can_add:
        return [own]
    return [False, True]


def with_own_bos(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that the papers would have: they fed what each checkpoint's tokenizer gives."""
    return table[table.bos == table.bos.iloc[0]]


def to_judge(table: pd.DataFrame) -> pd.DataFrame:
    """The rows with BOS, if there are any. Only there is no item at the first position."""
    return table[table.bos == table.bos.max()]


def marked(settings: interp.Settings, pattern: str) -> list[interp.Prompt]:
    return [interp.Prompt.marked(pattern, item) for item in settings.item_texts]


def states(
    model: interp.Model, settings: interp.Settings, prompts: Sequence[interp.Prompt], bos: bool, pooling: Any = "last"
) -> interp.Activations:
    format: Any = settings.format | {"bos": bos}
    return interp.capture(model, prompts, pooling=pooling, layers=settings.layers, cache=settings.cache, **format)


def at_layers(acts: interp.Activations, layers: Sequence[int]) -> interp.Activations:
    return replace(acts, values=acts.values[[acts.layers.index(layer) for layer in layers]], layers=tuple(layers))


def curve(acts: interp.Activations, **columns: Any) -> pd.DataFrame:
    """Orderliness by layer beside these constant columns, of which `metric` chooses the distance."""
    scores = interp.orderliness(acts, metric=columns.get("metric", "euclidean"))
    return pd.DataFrame({**columns, "layer": acts.layers, "orderliness": scores})


def named(tokens: pd.DataFrame, name: str) -> pd.Series:
    """Which rows of an `interp.tokens` table bear a name."""
    return tokens.names.map(lambda names: name in names.split())


def spellings(
    model: interp.Model, settings: interp.Settings, prompts: Iterable[interp.Prompt]
) -> tuple[tuple[int, ...], ...]:
    """The token ids of each prompt's `target`."""
    tables = (interp.tokens(model, prompt, **settings.format) for prompt in prompts)
    return tuple(tuple(tokens.id[named(tokens, "target")]) for tokens in tables)


def nulls(model: interp.Model, settings: interp.Settings) -> pd.DataFrame:
    """One row: the orderliness of a random order and that of the items' tokens alone, each with one deviation."""
    spelt = spellings(model, settings, marked(settings, "[%d]"))
    row = {"tokens_per_item": sum(map(len, spelt)) / len(spelt)}
    for name, null in zip(NULLS, _simulated(spelt, settings.seed), strict=True):
        row |= {name: null.mean, f"{name}_low": null.mean - null.std, f"{name}_high": null.mean + null.std}
    return pd.DataFrame([row])


@functools.lru_cache(maxsize=4)
def _simulated(spellings: tuple[tuple[int, ...], ...], seed: int) -> Iterable[Any]:
    return interp.orderliness_chance(len(spellings), seed=seed), interp.orderliness_null(spellings, seed=seed)


def beside(table: pd.DataFrame, null: pd.DataFrame) -> pd.DataFrame:
    return table.assign(**null.iloc[0].drop("tokens_per_item"))


def token_bar(null: pd.DataFrame, deviations: float) -> float:
    """Two deviations bound what tokens give at one layer. Five allow for the choice of the best layer."""
    row = null.iloc[0]
    return row.token_null + deviations * (row.token_null_high - row.token_null)


def least_change(null: pd.DataFrame) -> float:
    """The least rise or fall that counts. In a short list, a few lucky items make up 0.08."""
    row = null.iloc[0]
    return max(0.08, 3 * (row.chance_high - row.chance))


def with_bos(bos: object) -> str:
    return "with BOS" if bos else "without BOS"
