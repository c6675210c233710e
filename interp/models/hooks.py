"""Reads and writes at hook points, and attaching hooks without disturbing the user's own."""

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
"""A prompt's index, and an index into the list of that prompt's positions."""


@dataclass(frozen=True)
class Read:
    """The activations to keep from a run. `positions` has a list for each prompt, and a prompt with none is not run."""

    site: str
    layers: tuple[int, ...]
    positions: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Write:
    """A change to the activations at one site and layer. `positions` has a list for each prompt."""

    site: str
    layer: int
    positions: Sequence[Sequence[int]]
    change: Callable[[Tensor, list[TokenIndex]], Tensor]
    """Takes the activations at some of the positions, a row each, and returns their new values."""
    overwrites: Sequence[Sequence[int]] | None = None
    """For each prompt, the positions at which `change` ignores its input, so that the fast path can skip the MLP."""
    on_decoded: Callable[[Tensor, Tensor, list[TokenIndex]], None] | None = None
    """For a write to latents, this is shown what they decode to before and after the change."""
    through_dictionary: bool = False
    """True if this stands for an edit of latents, or for its control. Those act after the site's other writes."""

    def changed(self, acts: Float[Tensor, "token *shape"], indices: list[TokenIndex]) -> Float[Tensor, "token *shape"]:
        """Apply `change` in float32 at least, whatever the model's precision."""
        return self.change(acts.to(torch.promote_types(acts.dtype, torch.float32)), indices).to(acts)


Variant = Sequence[Write]
"""The writes that act together in one run. Writes at the same site and layer act in the order listed."""

Hook = Callable[[Tensor], Tensor | None]

_OWN_HOOKS = (
    "transformer_lens.model_bridge.generalized_components",
    "transformer_lens.model_bridge.component_setup",
    "transformers.",
    "interp.models.bridges",
)
"""The modules that define the hooks by which a Bridge or Hugging Face works."""

_locks: WeakKeyDictionary[Module, Any] = WeakKeyDictionary()


def lock_of(model: Module) -> Any:
    """The lock by which threads take turns on a model. Only its holder may attach hooks or switch the model's mode."""
    return _locks.setdefault(model, threading.RLock())


@contextmanager
def attached(hooks: Sequence[tuple[Module, Hook]], *, first: bool = False) -> Iterator[None]:
    """Attach each function to its hook point for the block, after the existing hooks or, with `first`, before them.

    A point is a `HookPoint` or a module spliced in for one, such as a sparse autoencoder. Other threads' calls are
    not affected.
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
    """All of a model's modules. On a Bridge, `modules()` misses some of the wrapped model's, and is far slower."""
    parts = [part for part in (model, vars(model).get("original_model")) if part is not None]
    seen = {None, *parts}
    for part in parts:  # the list grows as it is walked
        for child in part._modules.values():
            if child not in seen:
                seen.add(child)
                parts.append(child)
    return parts


def foreign_hooks(part: Module) -> list[int]:
    """The ids of a module's forward hooks, apart from the hooks by which a Bridge or Hugging Face works."""
    if not (part._forward_pre_hooks or part._forward_hooks):
        return []
    hooks: dict[int, Any] = {**part._forward_pre_hooks, **part._forward_hooks}
    for handle in vars(part).get("fwd_hooks", ()):  # a HookPoint wraps each function that it is given
        if handle.hook.id in hooks:
            hooks[handle.hook.id] = getattr(handle, "user_hook", None)
    homes = {key: str(getattr(getattr(hook, "func", hook), "__module__", "")) for key, hook in hooks.items()}
    return [key for key, home in homes.items() if not home.startswith(_OWN_HOOKS)]


def is_hooked(module: Module) -> bool:
    """True if any forward hook, whether TransformerLens's or torch's, would see this module run."""
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    with lock_of(module):
        return any(foreign_hooks(part) for part in parts_of(module))


def has_backward_hooks(model: Module) -> bool:
    return any(part._backward_hooks or part._backward_pre_hooks for part in parts_of(model))


@contextmanager
def without_foreign_hooks(model: Module) -> Iterator[None]:
    """Remove the user's hooks for the block, so that they neither see nor change one of interp's own checks."""

    def restore(hooks: dict[int, Any], before: dict[int, Any]) -> None:
        in_order = before | hooks
        hooks.clear()
        hooks.update(in_order)

    with lock_of(model), ExitStack() as stack:
        for part in parts_of(model):
            if foreign := foreign_hooks(part):
                for hooks in (part._forward_pre_hooks, part._forward_hooks):
                    stack.callback(restore, hooks, dict(hooks))
                    for key in hooks.keys() & foreign:
                        del hooks[key]
        yield


@contextmanager
def evaluating(model: Module, grad: bool = False) -> Iterator[None]:
    """Lock the model and switch dropout off for the block. Each module's mode is restored afterwards."""
    with lock_of(model):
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
    """Switch gradients on for the block, even under the caller's `no_grad` or `inference_mode`."""
    if any(weight.is_inference() for weight in model.parameters()):
        raise ModelError("this model was made under torch.inference_mode, so it has no gradients. Make it outside.")
    with torch.inference_mode(False), torch.enable_grad():
        yield
