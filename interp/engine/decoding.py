"""Greedy decoding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from interp.core.arguments import checked
from interp.core.errors import check_count
from interp.core.progress import each
from interp.engine import options
from interp.engine.fast.tree import KeyValueCache
from interp.engine.logits import Readout, top_token
from interp.models.hooks import Variant
from interp.models.model import Model, context_of, origin_of, tokenizer_of
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import continuation, encode
from interp.tokenization.positions import Encoded, Format


@checked
def generate(
    model: Model, prompts: Iterable[AnyPrompt], *, max_tokens: int = 16, **format: Unpack[Format]
) -> list[Any]:
    """Decode greedily after each prompt. A continuation is text or, for a prompt of token ids, a list of ids.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        max_tokens: The most tokens to write. Decoding also ends at a stop token, or at the end of the context.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    check_count("max_tokens", max_tokens, 4096)
    encoded = encode(model, prompts, **format)
    written = greedy(model, encoded, [max_tokens] * len(encoded))
    return [
        tokens if prompt.is_tokens else text_after(model, prompt, tokens)
        for prompt, tokens in zip(encoded, written, strict=True)
    ]


def text_after(model: Model, prompt: Encoded, tokens: Sequence[int]) -> str:
    """The text of `tokens` when they follow a prompt. After a prompt of token ids, it is the list of their ids."""
    if prompt.is_tokens:
        return str(list(tokens))
    return continuation(tokenizer_of(model), prompt.tokens[prompt.n_prompt - 1], tokens)


@options.decoding()
def greedy(
    model: Model,
    prompts: Sequence[Encoded],
    budgets: Sequence[int],
    is_enough: Callable[[int, list[int]], bool] | None = None,
    *,
    begun: Sequence[Sequence[int]] | None = None,
    variant: Variant = (),
    cache: KeyValueCache | None = None,
    keep_end: bool = False,
) -> list[list[int]]:
    """Decode by feeding a guess at the continuation, and keeping the choices up to the first that departs from it.

    The result is exactly greedy. The first guess is the true answer, so a solved prompt takes one pass.
    A pass reuses the unedited keys and values of those before it. What follows an edit is run afresh each time,
    so the edit acts at its own position and nowhere else.

    Args:
        model: The model.
        prompts: The prompts.
        budgets: The most tokens to write after each prompt. A prompt that has `begun` with as many is not run.
        is_enough: Takes a prompt's index and its tokens so far, and returns True if decoding can stop.
        begun: For each prompt, the first tokens of its greedy continuation, if an earlier pass has found them.
        variant: Writes that act on every pass.
        cache: Keys and values to share with other decodings of the same prompts.
        keep_end: Keep the stop token, which is otherwise left off.
    """
    stops = origin_of(model).stop_tokens
    n_ctx = context_of(model).length
    budgets = [min(budget, n_ctx - p.n_prompt + 1) for budget, p in zip(budgets, prompts, strict=True)]
    written = [list(tokens) for tokens in begun or [()] * len(prompts)]
    guesses = [list(p.tokens[p.n_prompt + len(tokens) :]) for p, tokens in zip(prompts, written, strict=True)]
    unfinished = {i for i, tokens in enumerate(written) if len(tokens) < budgets[i]}
    cache = cache or KeyValueCache(model.cfg.n_layers)

    def is_complete(i: int) -> bool:
        if len(written[i]) == budgets[i] or written[i][-1] >= model.cfg.d_vocab:  # not in the input vocabulary
            return True
        return is_enough is not None and is_enough(i, written[i])

    for _ in each("decoding", range(max(budgets))):  # each pass writes at least one token
        if not unfinished:
            break
        fed = [
            replace(p, tokens=p.tokens[: p.n_prompt] + tuple((written[i] + guesses[i])[: max(0, budgets[i] - 1)]))
            for i, p in enumerate(prompts)
        ]
        slots = [p.slots[len(written[i]) :] if i in unfinished else () for i, p in enumerate(fed)]
        (chosen,) = Readout(model, fed, slots, cache=cache).scores(top_token, [variant], on_cpu=True)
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
    return written
