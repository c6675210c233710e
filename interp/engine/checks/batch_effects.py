"""Keeping a prompt's states independent of the other prompts in its batch, on the plain path.

The fast path needs none of this: it serves only standard blocks, whose rotary angles are fixed.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from weakref import WeakKeyDictionary

import torch

from interp.core.errors import InputError
from interp.engine.checks.reference import Reference
from interp.engine.fast.blocks import is_standard
from interp.models.fingerprints import wiring
from interp.models.hooks import without_foreign_hooks
from interp.models.model import Model
from interp.tokenization.context import longrope_switch
from interp.tokenization.positions import Encoded

_mixes: WeakKeyDictionary[torch.nn.Module, dict[tuple[object, ...], bool]] = WeakKeyDictionary()


def independent_part(
    model: Model, batch: list[int], tokens: Mapping[int, Sequence[int]], prompts: Sequence[Encoded]
) -> list[int]:
    """The first prompts of a batch, as many as can run together without changing one another's states."""
    switch, first = longrope_switch(model), batch[0]
    if prompts[first].n_prompt <= switch < len(tokens[first]):
        raise InputError(
            f"the answer to {str(prompts[first])[:60]} crosses token {switch:,}, where LongRoPE changes the states "
            "of the prompt too. Make the prompt shorter or longer."
        )
    together = list(takewhile(lambda i: len(tokens[i]) <= switch, batch))
    return together if len(together) > 1 and not _mixes_rows(model) else [first]


def _mixes_rows(model: Model) -> bool:
    """Whether other rows or padding change a sequence's states, as where experts have a capacity.

    This is found by trial, once for each arrangement of the model's parts.
    """
    if is_standard(model):
        return False
    with without_foreign_hooks(model):
        key = wiring(model)
    known = _mixes.setdefault(model, {})
    if key not in known:
        length = min(model.cfg.n_ctx, longrope_switch(model), 16)
        tokens = torch.randint(model.cfg.d_vocab, (12, length), generator=torch.Generator().manual_seed(0))
        tokens[6:] = tokens[-1].clone()  # copies of a sequence compete for the same experts
        kept = (length + 1) // 2
        alone = Reference.of_own(model, tokens[-1:, :kept]).logits[0]
        among_others = Reference.of_own(model, tokens).logits[-1, :kept]
        known[key] = not (among_others - alone).norm() <= 1e-4 * alone.norm()
    return known[key]
