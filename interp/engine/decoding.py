"""Greedy decoding, and scoring answers whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch

from interp.arguments import also_called, checked
from interp.engine import options
from interp.engine.chat import THINKING
from interp.engine.logits import Readout, top_token
from interp.engine.model import Model, origin_of, tokenizer_of
from interp.engine.positions import Encoded, Format, require_answers
from interp.engine.recording import CacheLike, record
from interp.engine.tokens import encode
from interp.engine.tree import KeyValueCache
from interp.errors import check_count, warn
from interp.progress import each
from interp.tasks.prompts import AnyPrompt


@checked
def generate(
    model: Model, prompts: Iterable[AnyPrompt], *, max_tokens: int = 16, **format: Unpack[Format]
) -> list[Any]:
    """Each prompt's greedy continuation: text or, for a prompt of tokens, a list of ids.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        max_tokens: Stop after this many, or else at one of the checkpoint's stop tokens or the context's end.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    check_count("max_tokens", max_tokens, 4096)
    encoded = encode(model, prompts, **format)
    written = greedy(model, encoded, [max_tokens] * len(encoded))
    return [
        tokens if prompt.is_tokens else text_after(model, prompt, tokens)
        for prompt, tokens in zip(encoded, written, strict=True)
    ]


@also_called("problems", "prompts")
@checked
def solves(
    model: Model, problems: Iterable[AnyPrompt], *, cache: CacheLike = None, **format: Unpack[Format]
) -> list[bool]:
    """Whether greedy decoding writes exactly each answer's tokens, and does not run a number on. It takes one pass.

    Args:
        model: The model.
        problems: Problems, or prompts that have answers.
        cache: A `Cache` or a folder to keep the outcome in.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, problems, **format)
    require_answers(encoded, "solves")

    def compute(_: Sequence[str]) -> Iterator[tuple[str, int, torch.Tensor]]:
        (chosen,) = Readout(model, encoded, [prompt.slots for prompt in encoded]).scores(top_token, on_cpu=True)
        _warn_if_thinking(model, encoded, [own[:1].tolist() for own in chosen])
        for i, prompt in enumerate(encoded):
            yield "solved", i, torch.tensor([is_answer(model, prompt, chosen[i].tolist())])

    recipe = "solves", [(prompt.tokens, prompt.n_prompt, prompt.answer) for prompt in encoded]
    return record(model, len(encoded), {"solved": recipe}, compute, cache)["solved"][0].bool().tolist()


def is_answer(model: Model, prompt: Encoded, chosen: Sequence[int]) -> bool:
    """Whether the tokens chosen at a prompt's `slots` are its answer's and, if that is open-ended, then no digit."""
    n = len(prompt.answer)
    following = list(chosen[n : len(prompt.slots)])
    runs_on = bool(following) and tokenizer_of(model).decode(following)[:1].isdigit()
    return tuple(chosen[:n]) == prompt.answer and not runs_on


def text_after(model: Model, prompt: Encoded, tokens: Sequence[int]) -> str:
    """What some tokens spell after a prompt. After a prompt of tokens, that is their ids."""
    if prompt.is_tokens:
        return str(list(tokens))
    # With the prompt's last token, since SentencePiece drops a space at the very start.
    decode, last = tokenizer_of(model).decode, prompt.tokens[prompt.n_prompt - 1]
    return decode([last, *tokens])[len(decode([last])) :]


@options.decoding()
def greedy(
    model: Model,
    prompts: Sequence[Encoded],
    budgets: Sequence[int],
    has_ended: Callable[[str], bool] | None = None,
    *,
    keep_end: bool = False,
) -> list[list[int]]:
    """Feed a guess at the continuation, and keep the model's choices up to the first that departs from it.

    That is exactly greedy decoding. The first guess is the true answer, so a solved prompt takes one pass.
    A pass reuses the unedited keys and values of those before it. What follows an edit is run afresh each time,
    so the edit acts at its own position and nowhere else.
    The stop token is left off, unless `keep_end`.
    """
    stops = origin_of(model).stop_tokens
    budgets = [min(budget, model.cfg.n_ctx - p.n_prompt + 1) for budget, p in zip(budgets, prompts, strict=True)]
    written: list[list[int]] = [[] for _ in prompts]
    guesses = [list(prompt.tokens[prompt.n_prompt :]) for prompt in prompts]
    unfinished, cache = set(range(len(prompts))), KeyValueCache(model.cfg.n_layers)

    def is_complete(i: int) -> bool:
        if len(written[i]) == budgets[i] or written[i][-1] >= model.cfg.d_vocab:  # a token that it cannot read
            return True
        return has_ended is not None and has_ended(text_after(model, prompts[i], written[i]))

    for _ in each("decoding", range(max(1, *budgets))):  # a pass writes a token or more
        fed = [
            replace(p, tokens=p.tokens[: p.n_prompt] + tuple((written[i] + guesses[i])[: budgets[i] - 1]))
            for i, p in enumerate(prompts)
        ]
        slots = [p.slots[len(written[i]) :] if i in unfinished else () for i, p in enumerate(fed)]
        (chosen,) = Readout(model, fed, slots, cache=cache).scores(top_token, on_cpu=True)
        for i in sorted(unfinished):
            choices = chosen[i].tolist()
            for k, token in enumerate(choices):
                if keep_end or token not in stops:
                    written[i].append(token)
                if token in stops or is_complete(i):
                    unfinished.remove(i)
                    break
                if guesses[i][k : k + 1] != [token]:
                    guesses[i] = [min(later, model.cfg.d_vocab - 1) for later in choices[k + 1 :]]
                    break
        if not unfinished:
            break
    _warn_if_thinking(model, prompts, written)
    return written


def _warn_if_thinking(model: Model, prompts: Sequence[Encoded], written: Sequence[Sequence[int]]) -> None:
    if prompts[0].format.get("chat") and any(
        THINKING.match(tokenizer_of(model).decode(own).strip()) for own in written
    ):
        warn("this model opens a think block though asked not to, so what it writes first is not its answer.")
