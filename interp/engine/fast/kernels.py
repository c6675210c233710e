"""Faster matrix products on the CPU, and copies to and from a GPU that wait for it less.

Float32 products on x86 CPUs go through the oneDNN library that ships inside torch. The default, MKL, does not use
AVX-512 on AMD processors. oneDNN does, at the same precision.
"""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from interp.engine.options import current

SMALLEST_WEIGHT = 2**15
"""For a weight with fewer numbers than this, setting oneDNN up takes longer than the product."""

MANY_ROWS = 256
"""From about this many rows on, MKL is faster on a CPU without AVX-512. Measured on a Zen 3 EPYC."""


def linear(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None = None
) -> Float[Tensor, "*batch d_out"]:
    """`F.linear` with constant weights: a gradient flows to `x` alone."""
    weight, bias = weight.detach(), None if bias is None else bias.detach()
    if not (x.dtype == weight.dtype and x.numel() > 0 and _suits_onednn(weight)):
        return F.linear(x, weight, bias)
    has_many_rows = x.numel() >= MANY_ROWS * x.shape[-1]
    if has_many_rows and not _has_avx512():
        return F.linear(x, weight, bias)
    if x.requires_grad and torch.is_grad_enabled():
        return _OneDnnLinear.apply(x, weight, bias)
    # A transposed weight whose stride is a multiple of 4 kB, as in GPT-2's MLPs, can run at half speed.
    if weight.stride(1) % 1024 == 0 and has_many_rows:
        weight = weight.contiguous()
    return _onednn(x, weight, bias)


def multiplier(weight: Float[Tensor, "d_out d_in"]) -> Callable[[Tensor], Tensor]:
    """A function that multiplies by `weight`, for many calls on few rows. It lays the weight out for oneDNN once."""
    if not _suits_onednn(weight):
        return lambda x: F.linear(x, weight)
    arranged = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, arranged, None, "none", [], "")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device. Unlike a plain `to`, this does not wait for a GPU to finish its queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Move tensors of one dtype to the CPU, in a single copy from each GPU, since every copy waits for the GPU."""
    parts = {}
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        there = [tensor.flatten() for tensor in tensors if tensor.device == device]
        parts[device] = iter(torch.cat(there).cpu().split([len(tensor) for tensor in there]))
    return [tensor if tensor.is_cpu else next(parts[tensor.device]).view(tensor.shape) for tensor in tensors]


class FastKernels(TorchFunctionMode):
    """A context in which `F.linear` is replaced by `linear`, in a model's own modules too."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and args[1].ndim == 2:
            return linear(*args)
        return func(*args, **(kwargs or {}))


def _suits_onednn(weight: Tensor) -> bool:
    is_large = weight.numel() >= SMALLEST_WEIGHT
    return weight.is_cpu and weight.dtype == torch.float32 and is_large and current().onednn and _has_onednn()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):  # other layouts get a slow reference kernel
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _onednn(grad, ctx.saved_tensors[0].T, None), None, None


@functools.cache
def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def _has_onednn() -> bool:
    """True if torch's oneDNN operators exist and get a small product right. They are not a public API."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    x = torch.arange(12.0, dtype=torch.float32, device="cpu").reshape(3, 4)
    try:
        arranged = torch.ops.mkldnn._reorder_linear_weight(x, 16)
        products = _onednn(x, x, x[:, 0]), torch.ops.mkldnn._linear_pointwise(x, arranged, x[:, 0] + 0, "none", [], "")
        return all(torch.equal(product, F.linear(x, x, x[:, 0])) for product in products)
    except (AttributeError, RuntimeError):
        return False
