"""Attention knockout: stop heads from attending from one position to another."""

import random
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.models.hooks import TokenIndex
from interp.models.model import Model
from interp.models.sites import Site, short_name
from interp.patching.edits.kinds import Edit, EditContext
from interp.patching.edits.sources import NewValues
from interp.tokenization.positions import At, Encoded, Positions, as_positions

_MASKED = -1e4
"""A score this low belongs to a key that the model itself hides, as a sliding window does."""


@checked
@dataclass(frozen=True, kw_only=True, eq=False)
class Knockout(Edit):
    """Stop some heads, or all, from attending from the positions `at` to the positions `to`.

    The blocked scores become minus infinity, so the softmax shares their attention among the other positions. The
    `matched()` control blocks as many other positions, drawn for each prompt. A knockout's `patch_size` is the change
    in the attention pattern.

    Args:
        to: The positions that may not be attended to.
    """

    to: At
    site: Site = "attn_scores"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.to, str | int):  # an iterator could be read only once
            object.__setattr__(self, "to", as_positions(self.to))
        if short_name(self.site) != "attn_scores" or self.subspace is not None:
            raise InputError("a Knockout acts on attention scores, so it takes no other site and no subspace.")

    def _shape(self, model: Model, site: str) -> tuple[int, ...]:
        return (model.cfg.n_heads,)

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        queries, keys = self._positions(call.prompts), [prompt.positions(self.to) for prompt in call.prompts]
        for prompt, ours, theirs in zip(call.prompts, queries, keys, strict=True):
            if min(theirs) > max(ours):
                raise InputError(
                    f"in {prompt}, {self.to!r} comes after {self.at!r}, and no head attends to a later position. "
                    "at= is where attention comes from."
                )
        blocked = [
            [self._blocked_keys(prompt, query, to) for query in at]
            for prompt, at, to in zip(call.prompts, queries, keys, strict=True)
        ]

        def block(scores: Float[Tensor, "token head key"], layer: int, indices: list[TokenIndex]) -> Tensor:
            mask = torch.zeros(len(scores), 1, scores.shape[-1], dtype=torch.bool)
            for row, (p, nth) in enumerate(indices):
                mask[row, 0, blocked[p][nth]] = True
            scores = scores.masked_fill(mask.to(scores.device), -torch.inf)
            own = scores if self.heads is None else scores[:, torch.tensor(self.heads).reshape(-1)]
            if (blind := (own <= _MASKED).all(2).any(1)).any():
                p, nth = indices[int(blind.int().argmax())]
                raise InputError(
                    f"this Knockout leaves position {queries[p][nth]} of {call.prompts[p]} nothing to attend to at "
                    f"layer {layer}. Leave that position out of at=, or use Ablate to remove a head's whole output."
                )
            return scores

        return queries, block

    def _blocked_keys(self, prompt: Encoded, query: int, to: tuple[int, ...]) -> list[int]:
        """The keys of `to` that a query can see or, for the matched control, as many random other keys."""
        keys = [key for key in to if key <= query]
        if self.matched_seed is None:
            return keys
        rest = [key for key in range(query + 1) if key not in keys]
        if len(rest) < len(keys):
            raise InputError(
                f"this Knockout has no matched control: position {query} of {prompt} sees {len(keys)} tokens "
                f"of {self.to!r}, and only {len(rest)} others."
            )
        return random.Random(f"{self.matched_seed} {prompt} {query}").sample(rest, len(keys))
