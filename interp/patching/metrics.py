"""The built-in metrics, as functions of one prompt's logits."""

from collections.abc import Sequence
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.errors import InputError

MetricName = Literal["logit-diff", "logprob", "kl", "accuracy"]
PromptMetricName = Literal[MetricName, "log-odds"]
"""The metrics of single prompts, as opposed to pairs."""


def logprob(logits: Float[Tensor, "slot d_vocab"], answer: Sequence[int]) -> Float[Tensor, ""]:
    """The log-probability of a whole answer, whose tokens the first rows of the logits predict."""
    by_slot = logits[: len(answer)].log_softmax(-1)
    return torch.stack([by_slot[k, token] for k, token in enumerate(answer)]).sum()  # indexing by a list syncs a GPU


def log_odds(logits: Float[Tensor, "slot d_vocab"], answer: Sequence[int]) -> Float[Tensor, ""]:
    """log(p / (1 - p)) of each of the answer's tokens, summed. It still moves where the log-probability is near 0."""
    vocabulary = torch.arange(logits.shape[-1], device=logits.device)
    others = [logits[k].masked_fill(vocabulary == token, -torch.inf).logsumexp(0) for k, token in enumerate(answer)]
    return torch.stack([logits[k, token] - others[k] for k, token in enumerate(answer)]).sum()


def kl_divergence(
    logits: Float[Tensor, "*slot d_vocab"], reference: Float[Tensor, "*slot d_vocab"]
) -> Float[Tensor, ""]:
    """KL(reference || logits), in nats, summed over the positions."""
    expected = reference.log_softmax(-1)
    return (expected.exp() * (expected - logits.log_softmax(-1))).sum()


def first_difference(answer: Sequence[int], other: Sequence[int]) -> int | None:
    """The index of the first token in which two answers differ. None if one is the start of the other."""
    return next((k for k, (ours, theirs) in enumerate(zip(answer, other, strict=False)) if ours != theirs), None)


def one_number(value: object) -> Float[Tensor, ""]:
    """Check that a user's metric returned one number, and give it as a tensor."""
    try:
        number = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        number = torch.empty(0)
    if number.numel() != 1 or number.isnan():
        shown = f"a tensor shaped {tuple(number.shape)}" if number.numel() > 1 else repr(value)
        raise InputError(f"a metric must give one number, not {shown}.")
    return number.reshape(())
