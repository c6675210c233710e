"""Judging a model's greedy reply, by the rule in `tasks/replies.py`.

One pass with the true answer fed in shows the reply up to the first token that departs from it. That settles most
replies. The few others, such as `579.` or the start of a restated sum, are decoded further.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Unpack

import torch

from interp.core.arguments import checked
from interp.core.errors import ModelError
from interp.engine.collecting import CacheLike, collect
from interp.engine.decoding import greedy, text_after
from interp.engine.fast.tree import KeyValueCache
from interp.engine.logits import Readout, top_token
from interp.models.hooks import Variant
from interp.models.model import Model, context_of, origin_of
from interp.tasks.prompts import AnyPrompt
from interp.tasks.replies import THINKING, is_thinking
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded, Format, require_answers

_SPARE_TOKENS, _THINKING_TOKENS = 96, 1024
"""How many more tokens than the answer's a reply may take: without a think block, and with one."""


@checked
def solves(
    model: Model,
    prompts: Iterable[AnyPrompt],
    *,
    exact_tokens: bool = False,
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> list[bool]:
    """True for each prompt to which the model's greedy reply is the right answer.

    Answers are compared whole: `7.5` is not `7`. A problem is solved exactly when `answers` gives its true answer.

    Args:
        model: The model.
        prompts: Problems, or prompts that have answers.
        exact_tokens: Also require that the reply starts with exactly the tokens that `interp.tokens` shows. Only then
            are `answer` and its parts the positions at which the model writes its answer, so use this to choose
            the prompts of a causal test.
        cache: A `Cache` or a folder to keep the outcome in.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    require_answers(encoded, "solves")

    def compute(_: Sequence[str]) -> Iterator[tuple[str, int, torch.Tensor]]:
        keys_and_values = KeyValueCache(model.cfg.n_layers)
        readout = Readout(model, encoded, [prompt.slots for prompt in encoded], cache=keys_and_values)
        (chosen,) = readout.scores(top_token, on_cpu=True)
        begun = [start_of_reply(model, prompt, own.tolist()) for prompt, own in zip(encoded, chosen, strict=True)]
        eligible = [
            not exact_tokens or tuple(own[: len(p.answer)]) == p.answer for p, own in zip(encoded, begun, strict=True)
        ]
        undecided = [ok and judge(model, p, own) is None for p, own, ok in zip(encoded, begun, eligible, strict=True)]
        replies = finish_replies(model, encoded, begun, undecided, cache=keys_and_values)
        for i, prompt in enumerate(encoded):
            yield "solved", i, torch.tensor([eligible[i] and bool(judge(model, prompt, replies[i]))])

    asked = [(prompt.tokens, prompt.n_prompt, prompt.answer, prompt.expected) for prompt in encoded]
    recipe = "solves", exact_tokens, sorted(origin_of(model).stop_tokens), asked
    return collect(model, len(encoded), {"solved": recipe}, compute, cache)["solved"][0].bool().tolist()


def start_of_reply(model: Model, prompt: Encoded, chosen: Sequence[int]) -> list[int]:
    """The start of the greedy reply: the choices at the answer positions, up to and including the first wrong one."""
    stops = origin_of(model).stop_tokens if prompt.expected else ()
    for k, token in enumerate(chosen):
        if prompt.answer[k : k + 1] != (token,) or token in stops:
            return list(chosen[: k + 1])
    return list(chosen)


def judge(model: Model, prompt: Encoded, reply: Sequence[int]) -> bool | None:
    """True if a reply that starts with these tokens is right, False if it is wrong, and None if more are needed."""
    n = len(prompt.answer)
    is_on_course = tuple(reply[:n]) == prompt.answer[: len(reply)]
    if prompt.expected is None:
        return is_on_course and (len(reply) >= n or None)
    text, ended = reply_text(model, prompt, reply)
    return None if is_on_course and len(reply) < n and not ended else prompt.expected.judge(text, ended)


def reply_text(model: Model, prompt: Encoded, reply: Sequence[int]) -> tuple[str, bool]:
    """The text of a reply so far, and True if no more of the reply will be read."""
    text = text_after(model, prompt, reply)
    if reply and (reply[-1] in origin_of(model).stop_tokens or reply[-1] >= model.cfg.d_vocab):
        return text, True
    spare = _THINKING_TOKENS if THINKING.match(text.lstrip()) else _SPARE_TOKENS
    if len(reply) >= min(len(prompt.answer) + spare, context_of(model).length - prompt.n_prompt + 1):
        if is_thinking(text):
            raise ModelError(
                f"this model opens a think block after {prompt}, and has not closed it {len(reply):,} tokens later, "
                "so it gives no answer to score. Turn chat off, or use a model that answers at once."
            )
        return text, True
    # The last tokens may be only the first bytes of a character, such as a thin space.
    whole_characters = text.rstrip("\N{REPLACEMENT CHARACTER}")
    return whole_characters if len(text) - len(whole_characters) < 4 else text, False


def longest_reply(model: Model, prompt: Encoded) -> int:
    """The most tokens that are ever read of a reply."""
    return min(len(prompt.answer) + _THINKING_TOKENS, context_of(model).length - prompt.n_prompt + 1)


def finish_replies(
    model: Model,
    prompts: Sequence[Encoded],
    begun: Sequence[Sequence[int]],
    undecided: Sequence[bool],
    *,
    variant: Variant = (),
    cache: KeyValueCache | None = None,
) -> list[list[int]]:
    """Decode each undecided reply until it can be judged. The others are returned as they are."""
    budgets = [longest_reply(model, p) if is_open else 0 for p, is_open in zip(prompts, undecided, strict=True)]

    def can_be_judged(i: int, reply: list[int]) -> bool:
        return judge(model, prompts[i], reply) is not None

    return greedy(model, prompts, budgets, can_be_judged, begun=begun, variant=variant, cache=cache, keep_end=True)
