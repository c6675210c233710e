"""A sparse dictionary at one site and layer of a model, and the dictionaries that are attached at present."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError
from interp.core.memory import return_freed_memory
from interp.models.model import Model

LATENTS = "latents"
"""The site that a dictionary adds."""

_LATENTS_AT_ONCE = 2**23

_attached: ContextVar[tuple[tuple[Model, "Dictionary"], ...]] = ContextVar("dictionaries", default=())


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A user's object with `encode` and `decode`. A torch module is given activations like its weights."""

    sae: Any
    site: str
    layer: int
    input_shape: tuple[int, ...]
    """The shape in which it takes one token's activation."""
    width: int
    """The number of latents."""
    centred: bool = False
    """Whether it was trained on a residual stream from which each token's mean was subtracted."""

    @property
    def tokens_at_once(self) -> int:
        """Latents are dense while they are computed, so only this many tokens are encoded together."""
        return max(1, _LATENTS_AT_ONCE // self.width)

    def encode(self, acts: Float[Tensor, "token *shape"]) -> Float[Tensor, "token latent"]:
        if 2 * len(acts) > self.tokens_at_once:
            return_freed_memory()
        given = (acts - acts.mean(-1, keepdim=True) if self.centred else acts).reshape(-1, *self.input_shape)
        latents = self.sae.encode(self._as_its_own(given))
        if not isinstance(latents, Tensor) or latents.ndim != 2 or len(latents) != len(acts):
            got = f"a tensor shaped {tuple(latents.shape)}" if isinstance(latents, Tensor) else type(latents).__name__
            raise InputError(f"a dictionary's encode must return a tensor shaped (token, latent), not {got}.")
        return latents.to_dense().to(acts.device, torch.promote_types(acts.dtype, torch.float32))

    def decode(
        self, latents: Float[Tensor, "token latent"], acts: Float[Tensor, "token *shape"]
    ) -> Float[Tensor, "token *shape"]:
        """Decode the latents of `acts`, edited or not. Call `encode(acts)` just before.

        A dictionary that normalises its input keeps the scale from its latest `encode`, and uses it up here.
        """
        decoded = self.sae.decode(self._as_its_own(latents))
        if not isinstance(decoded, Tensor) or decoded.numel() != acts.numel():
            got = tuple(decoded.shape[1:]) if isinstance(decoded, Tensor) else type(decoded).__name__
            raise InputError(f"this dictionary decodes to {got}, and {self.site} is shaped {tuple(acts.shape[1:])}.")
        decoded = decoded.reshape(acts.shape).to(acts)
        return decoded + acts.mean(-1, keepdim=True) if self.centred else decoded

    def reconstruct(self, acts: Float[Tensor, "token *shape"]) -> Float[Tensor, "token *shape"]:
        return torch.cat([self.decode(self.encode(part), part) for part in acts.split(self.tokens_at_once)])

    def _as_its_own(self, values: Tensor) -> Tensor:
        weight = next(self.sae.parameters(), None) if isinstance(self.sae, torch.nn.Module) else None
        return values.to(torch.float32 if weight is None else weight, copy=True)  # it may change its input in place


@contextmanager
def attaching(model: Model, dictionary: Dictionary) -> Iterator[None]:
    """List a dictionary as attached for the block. The model itself is not touched."""
    token = _attached.set((*_attached.get(), (model, dictionary)))
    try:
        yield
    finally:
        _attached.reset(token)


def dictionaries_on(model: Model) -> dict[int, Dictionary]:
    """The attached dictionaries, by layer. They all have the same site and width."""
    return dict(sorted((one.layer, one) for owner, one in _attached.get() if owner is model))


def first_dictionary(model: Model) -> Dictionary:
    for dictionary in dictionaries_on(model).values():
        return dictionary
    raise InputError("this model has no latents here. They exist inside `with interp.with_dictionary(model, sae):`.")


def model_site(model: Model, site: str) -> str:
    """The model's own site that is read or written for `site`: for `latents`, the one that the dictionary encodes."""
    return first_dictionary(model).site if site == LATENTS else site
