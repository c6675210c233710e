"""The built-in metrics, as functions of one prompt's logits."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError


def logprob(logits: Float[Tensor, "slot d_vocab"], answer: Sequence[int]) -> Float[Tensor, ""]:
    """Of the whole answer, whose tokens the first slots predict."""
    by_slot = logits[: len(answer)].log_softmax(-1)
    return torch.stack([by_slot[k, token] for k, token in enumerate(answer)]).sum()  # a list as index waits for a GPU


def logit_difference(logits: Float[Tensor, "d_vocab"], token: int, other: int) -> Float[Tensor, ""]:
    return logits[token] - logits[other]


def kl_divergence(
    logits: Float[Tensor, "*slot d_vocab"], reference: Float[Tensor, "*slot d_vocab"]
) -> Float[Tensor, ""]:
    """KL(reference || logits), in nats, summed over the slots."""
    expected = reference.log_softmax(-1)
    return (expected.exp() * (expected - logits.log_softmax(-1))).sum()


def first_difference(answer: Sequence[int], other: Sequence[int]) -> int | None:
    """The index of the first token in which two answers differ. None if one is the start of the other."""
    return next((k for k, (ours, theirs) in enumerate(zip(answer, other, strict=False)) if ours != theirs), None)


def one_number(value: object) -> Float[Tensor, ""]:
    """What a user's metric returned, checked."""
    try:
        number = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        number = torch.empty(0)
    if number.numel() != 1 or number.isnan():
        shown = f"a tensor shaped {tuple(number.shape)}" if number.numel() > 1 else repr(value)
        raise InputError(f"a metric must give one number, not {shown}.")
    return number.reshape(())
