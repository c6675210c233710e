"""Half precision: keeping attention scores in float32, and running a whole model in float32 for comparison."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

HALF = (torch.bfloat16, torch.float16)


def is_half(model: torch.nn.Module) -> bool:
    return next(model.parameters()).dtype in HALF


def keep_scores_in_float32(attention: Any) -> None:
    """Make a TransformerLens attention module compute its scores in float32 from now on, in the user's calls too."""
    attention.calculate_attention_scores = partial(_scores_in_float32, attention)


def _scores_in_float32(attention: Any, q: Tensor, k: Tensor) -> Tensor:
    return type(attention).calculate_attention_scores(attention, _widened(q), _widened(k))


def float32_scores(model: torch.nn.Module) -> AbstractContextManager[Any]:
    """A context in which any model computes its attention scores in float32.

    Keys can share a large offset, as Qwen 2's do. Bfloat16 rounds a score of 1,000 to the nearest 4, which
    leaves nothing of the differences that the softmax reads.
    """
    return _Float32Scores() if is_half(model) else nullcontext()


def in_float32(model: torch.nn.Module) -> AbstractContextManager[Any]:
    """A context in which a half-precision model computes in float32, widening one weight at a time."""
    return _InFloat32() if is_half(model) else nullcontext()


class _Float32Scores(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "baddbmm" and not any(map(_is_weight, tree_leaves((args, kwargs)))):  # with ALiBi's biases
            args, kwargs = tree_map(_widened, (args, kwargs))
        elif name in ("matmul", "__matmul__", "bmm") and len(args) == 2 and args[1].dtype in HALF:
            first, second = args
            # Keys come transposed, which tells them from values.
            are_keys = second.ndim > 2 and second.stride(-2) == 1 and not _is_weight(second)
            args = (first.float(), second.float()) if are_keys else (first.to(second.dtype), second)
        return func(*args, **kwargs)


class _InFloat32(TorchFunctionMode):
    """Widens embeddings to float32, and then every tensor that meets a float32 tensor."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.embedding, Tensor.__getitem__):
            return _widened(func(*args, **kwargs))
        if func is F.linear and not kwargs and args[1].dtype in HALF:  # an unembedding is too large to widen whole
            x, weight, *rest = args
            bias = rest[0] if rest else None
            product = torch.cat([F.linear(x.float(), rows.float()) for rows in weight.split(4096)], dim=-1)
            return product if bias is None else product + bias
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, torch.dtype) or getattr(leaf, "dtype", None) is torch.float32 for leaf in leaves):
            args, kwargs = tree_map(_widened, (args, kwargs))
        return func(*args, **kwargs)


def _is_weight(value: Any) -> bool:
    return any(isinstance(one, torch.nn.Parameter) for one in (value, getattr(value, "_base", None)))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF else value
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value
