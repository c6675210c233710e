"""Greedy decoding, and scoring answers whole."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Unpack

import torch

from interp.engine.logits import Readout, top_token
from interp.engine.model import Model, tokenizer_of
from interp.engine.recording import CacheLike, record
from interp.engine.tokens import AnyPrompt, Encoded, Format, encode
from interp.errors import as_list, check_count
from interp.tasks.arithmetic.problem import Problem


def generate(
    model: Model, prompts: Iterable[AnyPrompt], *, max_tokens: int = 16, **format: Unpack[Format]
) -> list[str]:
    """Each prompt's greedy continuation, up to `max_tokens`, the end-of-text token or the context's end."""
    check_count("max_tokens", max_tokens, 4096)
    encoded = encode(model, prompts, **format)
    return _greedy(model, encoded, [max_tokens] * len(encoded), lambda text: False)


def answers(model: Model, problems: Iterable[Problem], **format: Unpack[Format]) -> list[int | None]:
    """The whole number that the model writes first for each problem, or None if it writes something else.

    Decoding goes on until the number ends, so neither 578 nor 5790 passes for 579.
    """
    listed = as_list("problems", problems, Problem)
    budgets = [len(str(problem.answer)) + 4 for problem in listed]
    texts = _greedy(model, encode(model, listed, **format), budgets, lambda text: not _OPEN.fullmatch(text))
    return [number_in(text) for text in texts]


def solves(
    model: Model, problems: Iterable[Problem], *, cache: CacheLike = None, **format: Unpack[Format]
) -> list[bool]:
    """Whether the model writes exactly the answer's tokens and then no digit. This takes a single pass."""
    encoded = encode(model, as_list("problems", problems, Problem), **format)

    def compute(_: Sequence[str]) -> Iterator[tuple[str, int, torch.Tensor]]:
        (chosen,) = Readout(model, encoded, [prompt.slots for prompt in encoded]).scores(top_token)
        for i, prompt in enumerate(encoded):
            yield "solved", i, torch.tensor([is_answer(model, prompt, chosen[i].tolist())])

    recipe = "solves", [(prompt.tokens, prompt.n_prompt) for prompt in encoded]
    return record(model, len(encoded), {"solved": recipe}, compute, cache)["solved"][0].bool().tolist()


def is_answer(model: Model, prompt: Encoded, chosen: Sequence[int]) -> bool:
    """Whether the tokens chosen at a prompt's `slots` are its answer's, followed by no further digit."""
    return tuple(chosen[:-1]) == prompt.answer and not tokenizer_of(model).decode(chosen[-1:])[:1].isdigit()


# A number that more tokens could still extend. A comma or a point may turn out to be inside it.
_OPEN = re.compile(r"\s*-?([0-9][0-9,]*(\.[0-9]*)?)?")


def number_in(text: str) -> int | None:
    """The whole number that `text` starts with: `1,234` is 1234, and `57.9` is none."""
    match = re.match(r"\s*(-?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+))(\.[0-9]*[1-9])?", text)
    return int(match[1].replace(",", "")) if match and not match[2] else None


def _greedy(model: Model, prompts: list[Encoded], budgets: list[int], ended: Callable[[str], bool]) -> list[str]:
    """Feed a guess at the continuation, and keep the model's choices up to the first that departs from it.

    That is exactly greedy decoding. The first guess is the true answer, so a solved problem takes one pass.
    Every pass runs from the prompt's start, so an edit acts at its own position and nowhere else.
    """
    tokenizer = tokenizer_of(model)
    budgets = [min(budget, model.cfg.n_ctx - p.n_prompt + 1) for budget, p in zip(budgets, prompts, strict=True)]
    written: list[list[int]] = [[] for _ in prompts]
    guesses = [list(prompt.answer) for prompt in prompts]
    texts = [""] * len(prompts)
    unfinished = set(range(len(prompts)))
    while unfinished:
        fed = [
            replace(p, tokens=p.tokens[: p.n_prompt] + tuple((written[i] + guesses[i])[: budgets[i] - 1]))
            for i, p in enumerate(prompts)
        ]
        slots = [p.slots[len(written[i]) :] if i in unfinished else () for i, p in enumerate(fed)]
        (chosen,) = Readout(model, fed, slots).scores(top_token)
        for i in sorted(unfinished):
            choices, last = chosen[i].tolist(), prompts[i].tokens[prompts[i].n_prompt - 1]
            for k, token in enumerate(choices):
                if token != tokenizer.eos_token_id:
                    written[i].append(token)
                    # After the prompt's last token, since SentencePiece drops a space at the very start.
                    texts[i] = tokenizer.decode([last, *written[i]])[len(tokenizer.decode([last])) :]
                if token == tokenizer.eos_token_id or len(written[i]) == budgets[i] or ended(texts[i]):
                    unfinished.remove(i)
                    break
                if guesses[i][k : k + 1] != [token]:
                    guesses[i] = choices[k + 1 :]
                    break
    return texts
