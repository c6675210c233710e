"""Reads and writes at hook points, and attaching them without disturbing anybody else's hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint

TokenIndex = tuple[int, int]
"""A prompt's index, and which of its positions is meant: 0 for the first, and so on."""


@dataclass(frozen=True)
class Read:
    """The activations to keep from a run."""

    site: str
    layers: tuple[int, ...]
    positions: Sequence[Sequence[int]]
    """For each prompt. One with no position is not run."""


@dataclass(frozen=True)
class Write:
    """A change to the activations at one site and layer."""

    site: str
    layer: int
    positions: Sequence[Sequence[int]]
    """For each prompt."""
    change: Callable[[Tensor, list[TokenIndex]], Tensor]
    """From the activations at some of those positions, a row each, to their new values."""

    def changed(self, acts: Float[Tensor, "token *shape"], indices: list[TokenIndex]) -> Float[Tensor, "token *shape"]:
        """Edits are computed in float32 at least, whatever the model's precision."""
        return self.change(acts.to(torch.promote_types(acts.dtype, torch.float32)), indices).to(acts)


Variant = Sequence[Write]
"""Writes that act together in one run. Those at the same point act in order."""

Hook = Callable[[Tensor], Tensor | None]


@contextmanager
def attached(hooks: Sequence[tuple[HookPoint, Hook]], *, first: bool = False) -> Iterator[None]:
    """Attach each function to its point, after the hooks there or `first`. Then remove these and no others."""
    ours = []
    try:
        for point, function in reversed(hooks) if first else hooks:
            point.add_hook(lambda acts, hook, function=function: function(acts), prepend=first)
            ours.append((point, point.fwd_hooks[0 if first else -1]))
        yield
    finally:
        for point, handle in ours:
            handle.hook.remove()
            point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether anybody's forward hook, of TransformerLens's kind or torch's, would see this module run."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


@contextmanager
def evaluating(model: torch.nn.Module, grad: bool = False) -> Iterator[None]:
    """Run without dropout, and leave each module in the mode that it was found in."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.set_grad_enabled(grad):
            yield
    finally:
        for module in training:
            module.training = True
