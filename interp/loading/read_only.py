"""A copy of weights that raises when it is edited, since the edit would never reach the model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from interp.core.errors import InputError


class ReadOnlyCopy(Tensor):
    """A tensor that refuses writes, as do its views and stacks. Other results computed from it are ordinary."""

    @classmethod
    def of(cls, make: Callable[[], Tensor]) -> Tensor:
        """Call `make` for the copy. This leaves inference mode, in which torch would not count the writes to it."""
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            return make().as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            copies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            writes, storages = [copy._version for copy in copies], [copy.untyped_storage() for copy in copies]
            plain = lambda leaf: leaf.as_subclass(Tensor) if isinstance(leaf, cls) else leaf  # noqa: E731
            args, kwargs = tree_map(plain, (args, kwargs or {}))
            if func is torch.stack and "out" not in kwargs:
                return cls.of(lambda: func(*args, **kwargs))
            result = func(*args, **kwargs)
            if func == Tensor.data.__set__ or writes != [copy._version for copy in copies]:  # type: ignore[attr-defined]
                raise InputError(
                    "this tensor is a copy of the model's weights, so an edit to it would do nothing. Edit one block's "
                    "own, such as model.blocks[0].attn.W_Q; where heads share keys and values, a HookedTransformer "
                    "keeps those in _W_K, _W_V, _b_K and _b_V. For a tensor of your own, take .clone()."
                )

            def guarded(leaf: Any) -> Any:
                if isinstance(leaf, np.ndarray):
                    leaf.flags.writeable = False
                elif isinstance(leaf, Tensor) and any(leaf.untyped_storage() is one for one in storages):
                    return leaf.as_subclass(cls)
                return leaf

            holds_tensors = isinstance(result, Tensor | np.ndarray) or type(result) is tuple
            return tree_map(guarded, result) if holds_tensors else result
