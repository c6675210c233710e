"""Reads and writes at hook points, and attaching them without disturbing anybody else's hooks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import Module
from transformer_lens.hook_points import HookPoint

from interp.core.errors import ModelError
from interp.models.precision import float32_scores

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
    overwrites: Sequence[Sequence[int]] | None = None
    """For each prompt, positions at which `change` ignores what was there. The fast path computes no MLP for those."""

    def changed(self, acts: Float[Tensor, "token *shape"], indices: list[TokenIndex]) -> Float[Tensor, "token *shape"]:
        """Edits are computed in float32 at least, whatever the model's precision."""
        return self.change(acts.to(torch.promote_types(acts.dtype, torch.float32)), indices).to(acts)


Variant = Sequence[Write]
"""Writes that act together in one run. Those at the same point act in order."""

Hook = Callable[[Tensor], Tensor | None]

_locks: WeakKeyDictionary[Module, Any] = WeakKeyDictionary()


def turn_on(model: Module) -> Any:
    """The lock by which threads take turns on a model. Its hooks and its mode belong to whoever holds it."""
    return _locks.setdefault(model, threading.RLock())


@contextmanager
def attached(hooks: Sequence[tuple[Module, Hook]], *, first: bool = False) -> Iterator[None]:
    """Attach each function to its point, after the hooks there or `first`. Then remove these and no others.

    A point is a `HookPoint`, or whatever has been spliced in for one, such as a sparse autoencoder. The functions
    do not act on the calls of other threads.
    """
    owner = threading.get_ident()

    def call(function: Hook, acts: Tensor) -> Tensor | None:
        return function(acts) if threading.get_ident() == owner else None

    with ExitStack() as stack:
        for point, function in reversed(hooks) if first else hooks:
            if isinstance(point, HookPoint):
                point.add_hook(lambda acts, hook, function=function: call(function, acts), prepend=first)
                stack.callback(_detach, point, point.fwd_hooks[0 if first else -1])
            else:
                on_output = lambda _, __, acts, function=function: call(function, acts)  # noqa: E731
                stack.enter_context(point.register_forward_hook(on_output, prepend=first))
        yield


def _detach(point: HookPoint, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]


def parts_of(model: Module) -> list[Module]:
    """Its modules. A Bridge does not count among them all those of the model that it wraps."""
    wrapped = vars(model).get("original_model")
    return list(dict.fromkeys([*model.modules(), *(wrapped.modules() if wrapped is not None else ())]))


def foreign_hooks(part: Module) -> list[int]:
    """The ids of one module's forward hooks, less those by which a Bridge or Hugging Face does its own work."""
    own = ("transformer_lens.model_bridge.generalized_components", "transformers.")
    hooks = (*part._forward_pre_hooks.items(), *part._forward_hooks.items())
    return [key for key, hook in hooks if not str(getattr(hook, "__module__", "")).startswith(own)]


def is_hooked(module: Module) -> bool:
    """Whether anybody's forward hook, of TransformerLens's kind or torch's, would see this module run."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    with turn_on(module):
        return any(foreign_hooks(part) for part in parts_of(module) if part._forward_hooks or part._forward_pre_hooks)


@contextmanager
def without_foreign_hooks(model: Module) -> Iterator[None]:
    """For a run of our own, which a user's hooks must neither see nor change."""

    def restore(hooks: dict[int, Any], before: dict[int, Any]) -> None:
        in_order = before | hooks
        hooks.clear()
        hooks.update(in_order)

    with turn_on(model), ExitStack() as stack:
        for part in parts_of(model):
            if foreign := foreign_hooks(part):
                for hooks in (part._forward_pre_hooks, part._forward_hooks):
                    stack.callback(restore, hooks, dict(hooks))
                    for key in hooks.keys() & foreign:
                        del hooks[key]
        yield


@contextmanager
def evaluating(model: Module, grad: bool = False) -> Iterator[None]:
    """Take a turn on the model, without dropout. Each module is left in the mode that it was found in."""
    with turn_on(model):
        training = [part for part in parts_of(model) if part.training]
        try:
            for part in training:
                part.training = False
            with torch.set_grad_enabled(grad), float32_scores(model):
                yield
        finally:
            for part in training:
                part.training = True


@contextmanager
def differentiating(model: Module) -> Iterator[None]:
    """Gradients on, even where the caller has switched them off by `no_grad` or `inference_mode`."""
    if any(weight.is_inference() for weight in model.parameters()):
        raise ModelError("this model was made under torch.inference_mode, so it has no gradients. Make it outside.")
    with torch.inference_mode(False), torch.enable_grad():
        yield
