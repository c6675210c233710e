"""Whether the model's greedy reply is right under each variant of edits, just as `solves` would judge it."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from interp.engine.fast.tree import KeyValueCache
from interp.engine.scoring import finish, judge, longest_reply, start_of_reply
from interp.models.model import Model
from interp.patching.edits.kinds import Edit
from interp.patching.grid import writes_of_each
from interp.tokenization.positions import Encoded


def right_under_each(
    model: Model,
    prompts: Sequence[Encoded],
    variants: Sequence[Sequence[Edit]],
    chosen: Sequence[Sequence[Tensor]],
    *,
    edited_sources: bool = False,
) -> list[list[bool]]:
    """For each variant and prompt, whether the reply is right.

    `chosen` holds each one's greedy tokens at the prompt's `slots`. Where those do not settle it, decoding goes on
    under the same edits.
    """
    replies = [[start_of_reply(model, p, own.tolist()) for p, own in zip(prompts, row, strict=True)] for row in chosen]
    verdicts = [[judge(model, p, own) for p, own in zip(prompts, row, strict=True)] for row in replies]
    if pending := [v for v, row in enumerate(verdicts) if None in row]:
        # An edit at `all` takes in generated tokens, so its positions are worked out for the longest reply.
        padded = [replace(p, tokens=p.tokens[: p.n_prompt] + (0,) * (longest_reply(model, p) - 1)) for p in prompts]
        cache = KeyValueCache(model.cfg.n_layers)
        writes = writes_of_each(model, padded, [variants[v] for v in pending], edited_sources)
        for v, variant in zip(pending, writes, strict=True):
            undecided = [verdict is None for verdict in verdicts[v]]
            whole = finish(model, prompts, replies[v], undecided, variant=variant, cache=cache)
            verdicts[v] = [judge(model, p, own) for p, own in zip(prompts, whole, strict=True)]
    return [list(map(bool, row)) for row in verdicts]
