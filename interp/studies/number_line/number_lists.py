"""What the number-line studies share."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

import interp

LABELS = {
    "chance": "chance, \N{PLUS-MINUS SIGN} 1 deviation",
    "token_null": "random vectors that know the tokens, \N{PLUS-MINUS SIGN} 1 deviation",
}
NULLS = list(LABELS)


def bos_choices(model: interp.Model, settings: interp.Settings) -> list[bool]:
    """Whether to put BOS before the items: the checkpoint's own choice, and then with BOS if it adds none.

    Without BOS an item sits at the first position, whose states are unlike those at any other.
    """
    own = interp.provenance(model, **settings.format)["bos"]
    can_add = any(getattr(model.tokenizer, mark, None) for mark in ("bos_token", "eos_token"))
    if own or settings.bos is not None or not can_add:
        return [own]
    return [False, True]


def rows_as_published(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that the papers would have: they fed what each checkpoint's tokenizer gives."""
    return table[table.bos == table.bos.iloc[0]]


def rows_to_judge(table: pd.DataFrame) -> pd.DataFrame:
    """The rows with BOS, if there are any, since only they have no item at the first position."""
    return table[table.bos == table.bos.max()]


def item_prompts(settings: interp.Settings, pattern: str) -> list[interp.Prompt]:
    return [interp.Prompt.marked(pattern, item) for item in settings.item_texts]


def capture_items(
    model: interp.Model, settings: interp.Settings, prompts: Sequence[interp.Prompt], bos: bool, pooling: Any = "last"
) -> interp.Activations:
    format: Any = settings.format | {"bos": bos}
    return interp.capture(model, prompts, pooling=pooling, layers=settings.layers, cache=settings.cache, **format)


def orderliness_curve(acts: interp.Activations, **columns: Any) -> pd.DataFrame:
    """Orderliness by layer beside these constant columns, of which `metric` chooses the distance."""
    scores = interp.orderliness(acts, metric=columns.get("metric", "euclidean"))
    return pd.DataFrame({**columns, "layer": acts.layers, "orderliness": scores})


def has_name(tokens: pd.DataFrame, name: str) -> pd.Series:
    """Which rows of an `interp.tokens` table bear a name."""
    return tokens.names.map(lambda names: name in names.split())


def token_ids(
    model: interp.Model, settings: interp.Settings, prompts: Iterable[interp.Prompt]
) -> tuple[tuple[int, ...], ...]:
    """The token ids of each prompt's `target`."""
    tables = (interp.tokens(model, prompt, **settings.format) for prompt in prompts)
    return tuple(tuple(tokens.id[has_name(tokens, "target")]) for tokens in tables)


def null_levels(model: interp.Model, settings: interp.Settings) -> pd.DataFrame:
    """One row: the orderliness of a random order and that of the items' tokens alone, each with one deviation."""
    tokenised = token_ids(model, settings, item_prompts(settings, "[%d]"))
    row = {"tokens_per_item": sum(map(len, tokenised)) / len(tokenised)}
    for name, null in zip(NULLS, _simulated(tokenised, settings.seed), strict=True):
        row |= {name: null.mean, f"{name}_low": null.mean - null.std, f"{name}_high": null.mean + null.std}
    return pd.DataFrame([row])


@functools.lru_cache(maxsize=4)
def _simulated(spellings: tuple[tuple[int, ...], ...], seed: int) -> Iterable[Any]:
    return interp.orderliness_chance(len(spellings), seed=seed), interp.orderliness_null(spellings, seed=seed)


def with_nulls(table: pd.DataFrame, null: pd.DataFrame) -> pd.DataFrame:
    return table.assign(**null.iloc[0].drop("tokens_per_item"))


def token_ceiling(null: pd.DataFrame, deviations: float) -> float:
    """The most orderliness that tokens alone give. Use 2 deviations for one layer, and 5 for the best of all layers."""
    row = null.iloc[0]
    return row.token_null + deviations * (row.token_null_high - row.token_null)


def least_change(null: pd.DataFrame) -> float:
    """The least rise or fall that counts. It is more than 0.08 in a short list, where a few lucky items give that."""
    row = null.iloc[0]
    return max(0.08, 3 * (row.chance_high - row.chance))


def bos_in_words(bos: object) -> str:
    return "with BOS" if bos else "without BOS"
