"""`Encoded`: a prompt as the tokens that the model is fed, with names for their positions."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypedDict

from interp.core.errors import InputError, as_list, as_number, check_choice
from interp.tasks.prompts import AnyPrompt, Prompt, name_of
from interp.tasks.replies import Expected

Position = str | int
At = Position | Sequence[Position]
"""A position's name, one token of it such as `a[0]` or `a[-1]`, an index within the prompt, or several of those."""

Positions = Sequence[Sequence[int]]
"""A list of token positions for each prompt."""


class Format(TypedDict, total=False):
    """The keywords that say how prompts are given to the model. Every function that runs a model takes them.

    Args:
        template: How a `Problem` is written; see `Problem.prompt`. The default is `Calculate: {a}+{b} = `.
        chat: Send the text as a user's turn of the tokenizer's chat template. The answer then opens the reply,
            with that template's spacing, thinking off and the date fixed. The default is False.
        bos: Whether BOS comes first. The default, None, follows the checkpoint's tokenizer.
    """

    template: str
    chat: bool
    bos: bool | None


@dataclass(frozen=True)
class Encoded:
    """A tokenised prompt with its answer. `source` is the prompt or problem as the user gave it."""

    source: AnyPrompt
    tokens: tuple[int, ...]
    """The prompt's tokens and then the answer's. The answer's last token is fed only if what follows it matters."""
    n_prompt: int
    answer: tuple[int, ...]
    names: Mapping[str, tuple[int, ...]] = field(hash=False)
    format: Format = field(hash=False)
    has_bos: bool = False
    expected: Expected | None = None
    """The rule by which a reply is judged. Without one, a reply must start with exactly the answer's tokens."""
    space_moved: bool = False
    """True if the space that ends the prompt's text is fed as part of the answer's first token."""

    def __str__(self) -> str:
        return name_of(self.source) if self.is_tokens else repr(name_of(self.source))

    @property
    def is_tokens(self) -> bool:
        """True if the prompt was given as token ids and not as text."""
        return isinstance(self.source, Prompt) and bool(self.source.tokens)

    @property
    def slots(self) -> tuple[int, ...]:
        """The answer positions, which predict each token of the answer and, if it is open-ended, the token after it.

        A prompt with no answer has one answer position: its last.
        """
        return tuple(range(self.n_prompt - 1, len(self.tokens)))

    @property
    def answer_slots(self) -> tuple[int, ...]:
        """The answer positions, without the one that predicts the token after the answer."""
        return self.slots[: len(self.answer) or 1]

    def positions(self, at: At) -> tuple[int, ...]:
        """The sorted token positions of a name, an index within the prompt, or several of either."""
        if isinstance(at, Integral | int):
            if not -self.n_prompt <= at < self.n_prompt:
                raise InputError(f"position {at} is outside {self}, which has positions 0 to {self.n_prompt - 1}.")
            return (int(at) % self.n_prompt,)
        if not isinstance(at, str):
            return tuple(sorted({i for one in as_positions(at) for i in self.positions(one)}))
        ranges = {
            "last": range(self.n_prompt - 1, self.n_prompt),
            "prompt": range(self.n_prompt),
            "all": range(len(self.tokens)),
        }
        if at in ranges:
            return tuple(ranges[at])
        if at not in self.names and (indexed := re.fullmatch(r"(.+)\[(-?[0-9]{1,9})\]", at)):
            part, nth = self.positions(indexed[1]), int(indexed[2])
            if not -len(part) <= nth < len(part):
                raise InputError(f"{at!r} is outside {self}, in which {indexed[1]!r} has {len(part)} token(s).")
            return (part[nth],)
        if at not in self.names:
            check_choice(f"position in {self}:", at, [*self.names, *ranges])
        return self.names[at]

    def positions_as_listed(self, at: At) -> tuple[int, ...]:
        """The token positions in the order of `at`, so that two prompts match name by name wherever their parts are."""
        return tuple(dict.fromkeys(i for one in as_positions(at) for i in self.positions(one)))


def as_positions(at: At) -> list[Position]:
    at = as_number(at)
    return [at] if isinstance(at, str | int) else as_list("positions", at, (str, int, list, tuple))


def is_in_answer(name: str) -> bool:
    return name.partition(".")[0] == "answer"


def require_answers(prompts: Sequence[Encoded], purpose: str) -> None:
    for prompt in prompts:
        if not prompt.answer:
            raise InputError(f"{purpose} needs answers, and {prompt} has none. Use interp.Prompt(text, answer=...).")


def token_text(tokenizer: Any, token: int) -> str:
    """A token's text with blanks and control characters made visible, or its id if there is no tokenizer."""
    if tokenizer is None:
        return str(token)
    text = tokenizer.decode([token]) or " "  # SentencePiece decodes its lone space to nothing
    return repr(text)[1:-1].replace(" ", "\N{OPEN BOX}")


def position_name(prompt: Encoded, position: int) -> str | None:
    """The most specific name of a position: `b.tens` rather than `b`, unless the one token holds all of `b`."""
    if position == prompt.n_prompt - 1:
        return "last"
    names = [name for name, where in prompt.names.items() if position in where and name not in ("target", "answer")]
    parts = [name for name in names if "." in name]
    if not parts:
        return min(names, key=lambda name: len(prompt.names[name]), default=None)
    whole = parts[0].partition(".")[0]
    if len(parts) > 1 and whole in names and len(prompt.names[whole]) == 1:
        return whole
    return parts[-1]


def position_labels(tokenizer: Any, prompt: Encoded) -> list[str]:
    """A distinct label for each position: its name if it has one, else its token's text, or its index among ids."""
    seen: Counter[str] = Counter()
    labels = []
    for i, token in enumerate(prompt.tokens[: prompt.n_prompt] + prompt.answer):
        label = position_name(prompt, i) or (index_label(i) if prompt.is_tokens else token_text(tokenizer, token))
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return labels


def index_label(position: int) -> str:
    return f"position {position}"
