"""Feeding a prompt with an answer that need not be its own, such as the one that the model wrote."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from interp.engine import options
from interp.models.hooks import Write
from interp.tasks.prompts import Prompt
from interp.tokenization.positions import Encoded

HERE = "the explained token"
"""The name of the position that predicts it."""


class Fed(Prompt):
    """The tokens of a user's prompt, and an answer."""

    given: Encoded
    """The prompt as the user gave it, with its true answer."""


def as_fed(prompt: Encoded, answer: Sequence[int], index: int) -> Fed:
    """The prompt keeps the named positions that this answer reaches, and `HERE` predicts the answer's token `index`."""
    n_fed = prompt.n_prompt + len(answer) - 1
    positions = {name: where for name, where in prompt.names.items() if name != "answer" and where[-1] < n_fed}
    positions[HERE] = (prompt.n_prompt - 1 + index,)
    fed = Fed("", tokens=prompt.tokens[: prompt.n_prompt], answer=tuple(answer), positions=positions)
    vars(fed)["given"] = prompt
    return fed


def edits_as_given() -> AbstractContextManager[None]:
    """Let any edits in force see each `Fed` prompt as the user gave it, so that their own prompts get its format."""

    def as_given(prompt: Encoded) -> Encoded:
        if not isinstance(prompt.source, Fed):
            return prompt
        given = prompt.source.given
        return replace(prompt, source=given.source, names=given.names, format=given.format)

    def rebound(edit: options.ActiveEdit) -> options.ActiveEdit:
        def bind(prompts: Sequence[Encoded]) -> list[Write]:
            return edit.bind(list(map(as_given, prompts)))

        return replace(edit, bind=bind)

    return options.overridden(edits=tuple(map(rebound, options.current().edits)))
