"""The code that a model runs: whether it is what its libraries shipped, and whether it has changed since a trial."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from interp.models.hooks import foreign_hooks, parts_of, without_foreign_hooks
from interp.models.model import Model

T = TypeVar("T")

_LIBRARIES = ("torch.", "transformer_lens.", "transformers.", "interp.")
_HOOKED_TRANSFORMER_MODULES = (
    "transformer_lens.components.",
    "transformer_lens.HookedTransformer",
    "transformer_lens.hook_points",
)
_BRIDGE_MODULES = "transformers.models.", "transformers.activations", "transformer_lens.model_bridge."
_BRIDGE_PACKAGES = {
    *("torch", "transformer_lens", "transformers"),
    *("accelerate", "einops", "huggingface_hub", "jaxtyping", "kernels", "typing_extensions"),
    *sys.stdlib_module_names,
}
"""The packages whose functions those modules define or import."""


def wiring(model: Model) -> tuple[object, ...]:
    """The ids of the model's current modules, replaced methods and hooks. They are valid only within one process."""
    return tuple((id(part), *map(id, replaced_methods(part)), *foreign_hooks(part)) for part in parts_of(model))


def once_per_wiring(trial: Callable[..., T]) -> Callable[..., T]:
    """Decorate a trial of a model, so that it is run again only after a module or method has been replaced."""
    outcomes: WeakKeyDictionary[Model, tuple[object, dict[object, T]]] = WeakKeyDictionary()

    @functools.wraps(trial)
    def remembered(model: Model, *args: object) -> T:
        with without_foreign_hooks(model):
            now = wiring(model)
            if model not in outcomes or outcomes[model][0] != now:
                outcomes[model] = now, {}
            _, known = outcomes[model]
            if args not in known:
                known[args] = trial(model, *args)
            return known[args]

    return remembered


def is_stock(module: torch.nn.Module) -> bool:
    """True if the module and all its submodules run the code that their library shipped."""
    return next(foreign_code(module), None) is None


def foreign_code(module: torch.nn.Module) -> Iterator[str]:
    """The names of the classes and functions that a module runs, and that its libraries did not ship."""
    parts = parts_of(module)
    kinds = dict.fromkeys(map(type, parts))
    yield from (kind.__qualname__ for kind in kinds if not kind.__module__.startswith(_LIBRARIES))
    yield from (f"a method of {type(part).__name__}" for part in parts if any(replaced_methods(part)))
    yield from (name for name in bridge_code(parts) if name.partition(".")[0] not in _BRIDGE_PACKAGES)
    for kind in _classes_from(_HOOKED_TRANSFORMER_MODULES, kinds):
        for name, method in vars(kind).items():
            is_method = callable(method) or isinstance(method, functools.partialmethod)
            if is_method and not _is_shipped(method, f"{kind.__qualname__}.{name}"):
                yield f"{kind.__qualname__}.{name}"


def bridge_code(parts: Iterable[torch.nn.Module]) -> list[str]:
    """The full names of the functions that a Bridge's parts may call: their methods, and those in the same files.

    A researcher may replace any of them, as in `modeling_llama.apply_rotary_pos_emb = ...`, with no trace on the model.
    """
    example = {type(part): part for part in parts}
    classes = _classes_from(_BRIDGE_MODULES, example)
    files = {sys.modules[kind.__module__] for kind in classes}
    files |= {modeling_llama} if classes else set()  # a Bridge's attention borrows from it, whatever the architecture
    found = [value for home in (*classes, *files) for value in vars(home).values()]
    configs = (vars(part).get("config") for part in example.values())
    found += [ALL_ATTENTION_FUNCTIONS.get(getattr(config, "_attn_implementation", "")) for config in configs]
    return sorted(name for value in found for name in _function_names(value))


def _classes_from(modules: tuple[str, ...], kinds: Iterable[type]) -> list[type]:
    """Those of these classes and their bases that the given modules define."""
    return list(dict.fromkeys(base for kind in kinds for base in kind.__mro__ if base.__module__.startswith(modules)))


def _function_names(value: Any) -> Iterator[str]:
    """The full name of a function, and of each that it wraps. A partial has none, since its arguments count too."""
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    if isinstance(value, functools.partial | functools.partialmethod):
        yield "a partial function"
    while isinstance(value, FunctionType):
        yield f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
        value = getattr(value, "__wrapped__", None)


def _is_shipped(method: Any, qualified_name: str) -> bool:
    """True unless the method was replaced for its whole class. A decorator's wrapper is followed to what it wraps."""
    function = getattr(method, "__func__", method)
    if not isinstance(function, FunctionType):
        return False
    if not function.__globals__.get("__name__", "").startswith((*_LIBRARIES, "contextlib")):
        return False
    if hasattr(function, "__wrapped__"):
        return _is_shipped(function.__wrapped__, qualified_name)
    return function.__code__.co_qualname == qualified_name


def replaced_methods(part: torch.nn.Module) -> Iterator[Any]:
    """The functions that a user has set on a module in place of its own, as in `mlp.forward = ...`."""
    kind: type = type(part)
    for name in _method_names(kind) & vars(part).keys():
        method = vars(part)[name]
        while shadowed := getattr(getattr(method, "__self__", None), "shadowed", None):  # see through patching.apply
            method = shadowed[name]
        home = f"{getattr(getattr(method, 'func', method), '__module__', '')}."
        is_usual = home.startswith(_LIBRARIES) and (name == "act_fn" or not home.startswith("torch."))
        if callable(method) and not is_usual:
            yield method


@functools.cache
def _method_names(kind: type) -> frozenset[str]:
    return frozenset({"act_fn", *(name for name in dir(kind) if isinstance(getattr(kind, name, None), FunctionType))})
