"""What the number-line studies share."""

from typing import Any

import pandas as pd

import interp

LABELS = {"chance": "chance, \N{PLUS-MINUS SIGN} 1 deviation"}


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


def states(
    model: interp.Model, settings: interp.Settings, pattern: str, bos: bool, pooling: Any = "last"
) -> interp.Activations:
    prompts = [interp.Prompt.marked(pattern, item) for item in settings.item_texts]
    format: Any = settings.format | {"bos": bos}
    return interp.capture(model, prompts, pooling=pooling, layers=settings.layers, cache=settings.cache, **format)


def curve(acts: interp.Activations, **columns: Any) -> pd.DataFrame:
    """Orderliness by layer beside these constant columns, of which `metric` chooses the distance."""
    scores = interp.orderliness(acts, metric=columns.get("metric", "euclidean"))
    return pd.DataFrame({**columns, "layer": acts.layers, "orderliness": scores})


def with_chance(table: pd.DataFrame, settings: interp.Settings) -> pd.DataFrame:
    chance = interp.orderliness_chance(len(settings.item_texts), seed=settings.seed)
    return table.assign(chance=chance.mean, chance_low=chance.mean - chance.std, chance_high=chance.mean + chance.std)


def with_bos(bos: object) -> str:
    return "with BOS" if bos else "without BOS"
