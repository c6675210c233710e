"""`Prompt`: text or tokens, with named positions, an answer and a split key."""

import re
import string
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Integral
from typing import Any

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_choice

Span = tuple[int, int]
"""The start and the end of a part of some text, in characters. The end is exclusive."""

Answer = str | Sequence[int]
"""Text, or token ids."""

BUILT_IN_POSITIONS = ("last", "prompt", "all")


@dataclass(frozen=True, repr=False)
class Prompt:
    """What a model is fed, with names for its parts and, optionally, the answer that should follow.

        Prompt("When Mary and John left, John gave a book to", answer=" Mary", spans={"io": "Mary"})

    `from_template`, `from_tokens`, `marked` and `Problem.prompt` are other ways to make one.

    Args:
        text: The text, exactly as it is fed. It is empty in a prompt of tokens.
        spans: A name for each part, to use as a position. A part is (start, end) in characters, or text that
            occurs just once. The span `target` is where `capture` reads by default.
        answer: The true continuation, as text with any leading space, or as token ids.
        group: The split key: text, a number, or a tuple or set of those. A group is never divided between
            training and testing. By default it is the text or the tokens, with any `target`.
        answer_spans: Parts of the answer, counted within it. The part `x` gives the position `answer.x`, which
            is that of the tokens that predict the part.
        open_ended: Whether a reply is wrong if it goes on with the answer's last number or word, so that 579 does
            not pass for 57, nor `not` for `no`. Turn it off for an answer of a fixed width, or part of a word: the
            reply must then start with exactly the answer's tokens.
        tokens: Token ids in place of text, as `from_tokens` sets them.
        positions: Names for indices into `tokens`, as `from_tokens` sets them.
    """

    text: str
    spans: Mapping[str, Any] = field(default_factory=dict, hash=False)
    _: KW_ONLY
    answer: Answer | None = None
    group: Any = None
    answer_spans: Mapping[str, Any] = field(default_factory=dict, hash=False)
    open_ended: bool = True
    tokens: tuple[int, ...] = ()
    positions: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"a Prompt holds text, not {self.text!r}. For token ids, use Prompt.from_tokens.")
        for parts in (self.spans, self.answer_spans, self.positions):
            if not (isinstance(parts, Mapping) and all(isinstance(name, str) for name in parts)):
                raise InputError(f"a prompt's parts are a dict by name, not {parts!r}. An answer goes in answer=.")
        tokens = _token_ids("tokens", self.tokens) if not isinstance(self.tokens, Sized) or len(self.tokens) else ()
        if (self.text and tokens) or (self.positions and not tokens):
            raise InputError("a Prompt has text with spans, or tokens with positions, and not a mix of the two.")
        answer = None if self.answer is None else _answer(self.answer, of_tokens=bool(tokens))
        if tokens and isinstance(answer, str):
            raise InputError(f"a prompt of tokens needs its answer as token ids, not as the text {answer!r}.")
        if self.answer_spans and not isinstance(answer, str):
            raise InputError("answer_spans needs an answer that is text.")
        for name in (*self.spans, *self.positions):
            if name == "answer" and answer:
                raise InputError("'answer' cannot name a part of a prompt that has one: it is taken.")
        n_fed = len(tokens) + len(answer[:-1] if answer else ())
        vars(self).update(
            spans={name: _span(name, part, self.text) for name, part in self.spans.items()},
            answer=answer,
            group=None if self.group is None else as_group(self.group),
            answer_spans={name: _span(name, part, str(answer)) for name, part in self.answer_spans.items()},
            tokens=tokens,
            positions={name: _indices(name, where, len(tokens), n_fed) for name, where in self.positions.items()},
        )

    @classmethod
    @checked
    def from_template(
        cls, template: str, values: Mapping[str, object], *, answer: Answer | None = None, group: Any = None
    ) -> "Prompt":
        """Fill in a format string. Each field's name becomes the position of what is written there.

            Prompt.from_template("The capital of {country} is", {"country": "Peru"}, answer=" Lima")

        Args:
            template: Text with named fields in braces. The name of a repeated field is that of its last use.
            values: What to write in each field.
            answer: The true continuation, with any leading space.
            group: The split key.
        """
        text, spans = "", {}
        for literal, name, spec, conversion in parse_fields(template):
            text += literal
            if name is not None:
                value = values[check_choice("field", name, values)]
                written = format(string.Formatter().convert_field(value, conversion), spec or "")
                spans[name] = len(text), len(text) + len(written)
                text += written
        return cls(text, spans, answer=answer, group=group)

    @classmethod
    @checked
    def from_tokens(
        cls,
        tokens: Iterable[int],
        *,
        answer: Iterable[int] | int | None = None,
        positions: Mapping[str, int | Iterable[int]] | None = None,
        group: Any = None,
    ) -> "Prompt":
        """A prompt that needs no tokenizer. It is fed as it is, with no BOS added.

            Prompt.from_tokens([9, 3, 13], answer=[12], positions={"b": 1})

        Args:
            tokens: The token ids, as a list, an array or a tensor.
            answer: The ids that should follow.
            positions: A name for an index, or for several. Negative ones count from the prompt's end. Indices
                past its end are answer positions, which predict the answer's second and later tokens.
            group: The split key.
        """
        ids = None if answer is None else _answer(answer, of_tokens=True)
        return cls("", tokens=_token_ids("tokens", tokens), answer=ids, positions=positions or {}, group=group)

    @classmethod
    @checked
    def marked(cls, pattern: str, item: object = None) -> "Prompt":
        """Read the number-line paper's notation: `Prompt.marked("%d + 1 [=]", 7)` is `7 + 1 =` with the target `=`.

        Args:
            pattern: Text in which brackets mark the target. Write `\\[` and `\\]` for brackets of its own.
            item: What `%d` or `%s` stands for.
        """
        pieces = re.split(r"(?<!\\)([\[\]])", pattern)
        if pieces[1::2] != ["[", "]"] or not pieces[2].strip():
            raise InputError(f"{pattern!r} must mark one target in brackets, as in '1 + [%d]'.")
        parts = [re.sub(r"\\([\[\]])", r"\1", piece) for piece in pieces[::2]]
        if item is not None:
            if not re.search("%[ds]", pattern):
                raise InputError(f"{pattern!r} has no %d to stand for the item, as in '1 + [%d]'.")
            field = r"(?<![0-9])%[ds]|%[ds](?![^\W\d])"  # but not the percent sign of `50%discount`
            field = field if re.search(field, pattern) else "%[ds]"
            parts = [re.sub(field, lambda _: str(item), part) for part in parts]
        before, target, after = parts
        return cls(before + target + after, {"target": (len(before), len(before) + len(target))})

    def part(self, name: str) -> Any:
        """The text of a named span or, in a prompt of tokens, a tuple of the ids at a named position.

        Args:
            name: A key of `spans` or of `positions`.
        """
        check_choice("part", name, [*self.spans, *self.positions])
        if name in self.spans:
            return self.text[slice(*self.spans[name])]
        fed = (*self.tokens, *(self.answer or ()))
        return tuple(fed[i] for i in self.positions[name])

    def __repr__(self) -> str:
        blank = Prompt("")
        shown = [f.name for f in fields(self) if getattr(self, f.name) != getattr(blank, f.name)]
        names = dict.fromkeys(["tokens", *shown] if self.tokens else ["text", "spans", *shown])
        return f"Prompt({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class Templated(ABC):
    """An example that a template turns into a `Prompt`, such as an arithmetic problem."""

    @abstractmethod
    def prompt(self, template: str, *, answer: Any = None) -> Prompt:
        """The prompt that `template` writes, with the true answer or with another."""

    def _expected(self, template: str, answer: Any) -> Any:
        """The rule by which a reply is judged. None stands for the usual rule for the prompt's answer."""
        return None

    @property
    @abstractmethod
    def group(self) -> Hashable:
        """The split key."""


AnyPrompt = Prompt | Templated | str


def as_prompts(what: str, prompts: Iterable[AnyPrompt]) -> list[Any]:
    listed = as_list(what, prompts)
    if isinstance(prompts, Mapping) and isinstance(listed[0], str) and prompts[listed[0]] is not None:
        raise InputError(
            f"the {what} are a dict, so either its keys, such as {listed[0]!r}, or its values could be meant. "
            "Pass list(d) or list(d.values())."
        )
    for prompt in listed:
        if not isinstance(prompt, AnyPrompt):
            hint = " Prompt.from_tokens makes one of token ids." if isinstance(prompt, Iterable) else ""
            raise InputError(f"{what} must each be a Problem or Prompt or str, not {prompt!r}.{hint}")
    return listed


def name_of(prompt: AnyPrompt) -> str:
    """A prompt's name in a table or a message."""
    if isinstance(prompt, Prompt):
        return prompt.text or str(list(prompt.tokens))
    return str(prompt)


def split_key(prompt: AnyPrompt) -> Hashable:
    """The key by which prompts are split: prompts with the same key stay on the same side."""
    if isinstance(prompt, Prompt) and prompt.group is None:
        content = prompt.tokens or prompt.text
        target = prompt.spans.get("target") or prompt.positions.get("target")
        return (content, target) if target else content
    return prompt.group if isinstance(prompt, Prompt | Templated) else prompt


def followed_by(prompt: Prompt, answer: Any) -> Prompt:
    """The same text or tokens with another answer, and without the names that pointed into the old one."""
    return replace(prompt, answer=answer, answer_spans={}, positions={})


def _answer(answer: Any, *, of_tokens: bool) -> Answer:
    """Check an answer. A bare number is a token id after tokens, but is ambiguous after text, and so refused."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if of_tokens and isinstance(answer, int):
        answer = [answer]
    if not isinstance(answer, str):
        if not isinstance(answer, Iterable):
            raise InputError(f"an answer is text such as ' 42', or a list of token ids such as [42], not {answer!r}.")
        return _token_ids("answer tokens", answer)
    if not answer:
        raise InputError("an answer is empty. Leave it out if the prompt has none.")
    return answer


def as_group(group: Any) -> Hashable:
    """A split key in the one form that sorts the same in every process, and that a saved file gives back."""
    group = group.tolist() if hasattr(group, "tolist") else group
    if isinstance(group, set | frozenset):
        return tuple(sorted(map(as_group, group), key=repr))
    if isinstance(group, tuple | list):
        return tuple(map(as_group, group))
    if not isinstance(group, str | int | float) or group != group:
        raise InputError(f"a group must be text, a number, or a tuple or set of those, not {group!r}.")
    return group


def parse_fields(template: str) -> list[tuple[str, str | None, str | None, str | None]]:
    """Each stretch of literal text, with the name, format and conversion of the field after it."""
    try:
        return list(string.Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"template {template!r}: {error}. Write {{{{ and }}}} for literal braces.") from error


def _span(name: str, part: Any, text: str) -> Span:
    if isinstance(part, str):
        start = text.find(part)
        if start < 0 or start != text.rfind(part):
            found = "is not in" if start < 0 else "occurs more than once in"
            raise InputError(f"the span {name}={part!r} {found} {text!r}. Give its (start, end) in characters.")
        return start, start + len(part)
    if not (isinstance(part, Sequence) and len(part) == 2 and all(isinstance(end, Integral) for end in part)):
        raise InputError(f"the span {name!r} must be (start, end) in characters, or a piece of the text, not {part!r}.")
    if min(part) < 0:
        raise InputError(f"the span {name}={part!r} must count its characters from the start of the text.")
    return int(part[0]), int(part[1])


def _token_ids(what: str, tokens: Any) -> tuple[int, ...]:
    ids = as_list(what, tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    ids = [token.tolist() if hasattr(token, "tolist") else token for token in ids]
    for token in ids:
        if not isinstance(token, int) or token < 0:
            raise InputError(f"{what} must be one list of token ids, each 0 or more, and {token!r} is none.")
    return tuple(ids)


def _indices(name: str, where: Any, n_prompt: int, n_fed: int) -> tuple[int, ...]:
    where = where.tolist() if hasattr(where, "tolist") else where
    indices = as_list(f"indices of {name!r}", [where] if isinstance(where, int) else where, Integral)
    for index in indices:
        if not -n_prompt <= index < n_fed:
            raise InputError(f"the position {name}={index} is outside the prompt, which has 0 to {n_fed - 1}.")
    return tuple(sorted({int(index + n_prompt if index < 0 else index) for index in indices}))
