"""Collecting a run's values for each prompt, either in memory or through the disk cache."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

import psutil
import torch
import xxhash
from torch import Tensor

from interp.core.errors import InputError, StorageError, warn
from interp.core.storage import PathLike
from interp.engine import options
from interp.engine.cache import Cache
from interp.models.fingerprints import fingerprint
from interp.models.model import Model

CacheLike = Cache | PathLike | bool | None
"""A cache or its folder. True stands for the user's default cache, and False or None for no cache."""


def collect(
    model: Model,
    n_prompts: int,
    recipes: Mapping[str, object],
    compute: Callable[[Sequence[str]], Iterable[tuple[str, int, Tensor]]],
    cache: CacheLike,
) -> dict[str, Tensor]:
    """Collect a float32 tensor shaped (layer, prompt, ...) for each name in `recipes`.

    A recipe holds everything that decides those values, apart from the model. `compute` is given the names that are
    not cached, and yields a name, a prompt's index and its values on the CPU. The cache is bypassed if it cannot be
    written, and under edits, hooks, dictionaries or replaced modules, which cannot be hashed.
    """
    if cache is None or cache is False or options.is_altered(model):
        return _in_memory(n_prompts, compute(list(recipes)))
    store = cache if isinstance(cache, Cache) else Cache(None if cache is True else cache)
    shared = fingerprint(model)
    keys = {name: xxhash.xxh3_128_hexdigest(repr((shared, recipe)).encode()) for name, recipe in recipes.items()}
    found = {name: values for name, key in keys.items() if (values := store.get(key)) is not None}
    if missing := [name for name in recipes if name not in found]:
        try:
            with ExitStack() as stack:
                drafts = {name: stack.enter_context(store.writing(keys[name], n_prompts)) for name in missing}
                for name, prompt, row in compute(missing):
                    drafts[name].put(prompt, row.float().numpy())
            found |= {name: draft.values for name, draft in drafts.items()}
        except StorageError as error:
            warn(f"the cache is not used, which changes no result: {error}")
            found |= {name: values.numpy() for name, values in _in_memory(n_prompts, compute(missing)).items()}
    return {name: torch.from_numpy(found[name]) for name in recipes}


def _in_memory(n_prompts: int, rows: Iterable[tuple[str, int, Tensor]]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, prompt, row in rows:
        if name not in found:
            if (size := 4 * n_prompts * row.numel()) > psutil.virtual_memory().available:
                raise InputError(
                    f"these activations take {size / 1e9:.0f} GB. To stream them to disk, pass as cache= a folder "
                    "that can be written and has room for them."
                )
            found[name] = torch.empty(len(row), n_prompts, *row.shape[1:], dtype=torch.float32)
        found[name][:, prompt] = row
    return found
