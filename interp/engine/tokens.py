"""Prompts as the model is fed them, with names for their token positions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Integral
from typing import Any, TypedDict, Unpack

from interp.engine.model import Model, origin_of, tokenizer_of
from interp.errors import InputError, ModelError, as_list, check_choice, warn
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.prompts import DEFAULT_TEMPLATE, Prompt, Span, Template, digit_spans

AnyPrompt = Problem | Prompt | str
Position = str | int
At = Position | Sequence[Position]


class Format(TypedDict, total=False):
    """How prompts are put to the model. Every function that runs one takes these keywords."""

    template: str
    """How a `Problem` is written. The default is `Calculate: {a}+{b} = `."""
    chat: bool
    """Send the text as a user's turn of the tokenizer's chat template. The default is False."""
    bos: bool | None
    """Whether BOS comes first. The default, None, does what the checkpoint's tokenizer does."""


@dataclass(frozen=True)
class Encoded:
    """A prompt's tokens and, for a problem, those of its true answer after them."""

    source: AnyPrompt
    tokens: tuple[int, ...]
    n_prompt: int
    names: Mapping[str, tuple[int, ...]] = field(hash=False)
    format: Format = field(hash=False)
    has_bos: bool = False

    def __str__(self) -> str:
        return repr(self.source.text if isinstance(self.source, Prompt) else str(self.source))

    @property
    def answer(self) -> tuple[int, ...]:
        return self.tokens[self.n_prompt :]

    @property
    def slots(self) -> tuple[int, ...]:
        """The positions that predict each token of the answer, and then whatever follows it."""
        return tuple(range(self.n_prompt - 1, len(self.tokens)))

    def positions(self, at: At) -> tuple[int, ...]:
        """The token positions of one name or index, or of several. An index counts within the prompt."""
        if isinstance(at, Integral | int):
            if not -self.n_prompt <= at < self.n_prompt:
                raise InputError(f"position {at} is outside {self}, which has positions 0 to {self.n_prompt - 1}.")
            return (int(at) % self.n_prompt,)
        if not isinstance(at, str):
            return tuple(sorted({i for one in as_list("positions", at) for i in self.positions(one)}))
        ranges = {
            "last": range(self.n_prompt - 1, self.n_prompt),
            "prompt": range(self.n_prompt),
            "all": range(len(self.tokens)),
        }
        if at in ranges:
            return tuple(ranges[at])
        if at not in self.names:
            check_choice(f"position in {self}:", at, [*self.names, *ranges])
        return self.names[at]


@dataclass(frozen=True)
class Tokenising:
    """All that encoding needs to know of a model, so that it can be done without the weights."""

    tokenizer: Any
    adds_bos: bool
    n_ctx: int
    d_vocab: int

    @classmethod
    def of(cls, model: Model) -> "Tokenising":
        return cls(tokenizer_of(model), origin_of(model).adds_bos, model.cfg.n_ctx, model.cfg.d_vocab)

    def encode(self, prompts: Iterable[AnyPrompt], format: Format) -> list[Encoded]:
        for key in format:
            check_choice("argument", key, Format.__annotations__)
        encoder = _Encoder(self, format)
        return [encoder.encode(prompt) for prompt in as_list("prompts", prompts, (Problem, Prompt, str))]


def encode(model: Model, prompts: Iterable[AnyPrompt], **format: Unpack[Format]) -> list[Encoded]:
    """Tokenise with the model's tokenizer, and find the named positions from character offsets."""
    return Tokenising.of(model).encode(prompts, format)


def answer_tokens(model: Model, prompt: Encoded, answer: int) -> tuple[int, ...]:
    """The tokens that would spell another answer after a problem's prompt."""
    return _Encoder(Tokenising.of(model), prompt.format).encode(prompt.source, answer).answer


def token_text(tokenizer: Any, token: int) -> str:
    """A token's text, with blanks and control characters made visible."""
    text = tokenizer.decode([token]) or " "  # SentencePiece decodes its lone space to nothing
    return repr(text)[1:-1].replace(" ", "\N{OPEN BOX}")


def position_labels(tokenizer: Any, prompt: Encoded) -> list[str]:
    """A distinct label for each position: its most exact name, or else its token's text."""
    seen: Counter[str] = Counter()
    labels = []
    for i, token in enumerate(prompt.tokens):
        names = [name for name, where in prompt.names.items() if i in where and name not in ("target", "answer")]
        digits = [name for name in names if "." in name]
        if i == prompt.n_prompt - 1:
            label = "last"
        elif len(digits) > 1 and (whole := digits[0].partition(".")[0]) in names and len(prompt.names[whole]) == 1:
            label = whole
        else:
            label = (digits[::-1] or names or [token_text(tokenizer, token)])[0]
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return labels


class _Encoder:
    def __init__(self, model: Tokenising, format: Format) -> None:
        self.model, self.tokenizer, self.format = model, model.tokenizer, format
        self.template = Template(format.get("template", DEFAULT_TEMPLATE))
        self.chat, self.bos = format.get("chat", False), format.get("bos")
        if self.bos not in (None, True, False):
            raise InputError(f"bos must be True, False or None, not {self.bos!r}.")
        if model.adds_bos and self.bos is None and not self.chat:
            self.bos = True
        marks = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self.bos_id = next((mark for mark in marks if mark is not None), None)
        if self.bos and self.bos_id is None:
            raise ModelError("this tokenizer has neither a BOS nor an EOS token to put first. Use bos=False.")
        if self.chat and not self.tokenizer.chat_template:
            raise ModelError("this tokenizer has no chat template. Leave chat off.")

    def encode(self, source: AnyPrompt, answer: int | None = None) -> Encoded:
        if isinstance(source, Problem):
            prompt = self.template.render(source)
        else:
            prompt = Prompt(source) if isinstance(source, str) else source
        text, spans = prompt.text, {"target": (0, len(prompt.text)), **prompt.spans}
        if not text:
            raise InputError("a prompt is empty.")
        if self.chat:
            text, spans = self._as_chat(text, spans)
        ids, offsets = self._tokenize(text)
        if ids[:1] == [self.bos_id] and self.bos is not None:
            ids, offsets = ids[1:], offsets[1:]
        if self.bos:
            ids, offsets = [self.bos_id, *ids], [(0, 0), *offsets]
        names = {name: self._covering(span, text, ids, offsets) for name, span in spans.items()}
        n_prompt = len(ids)
        if isinstance(source, Problem):
            names["target"] = tuple(range(names["target"][0], n_prompt))
            more, slots = self._answer(text, source.answer if answer is None else answer)
            names |= {name: tuple(n_prompt - 1 + i for i in where) for name, where in slots.items()}
            ids = ids + more
        encoded = Encoded(source, tuple(ids), n_prompt, names, self.format, ids[0] == self.bos_id)
        if len(ids) > (n_ctx := self.model.n_ctx):
            raise InputError(f"{str(encoded)[:60]} takes {len(ids):,} tokens; the context holds {n_ctx:,}.")
        if max(ids) >= self.model.d_vocab:
            raise ModelError(f"the tokenizer gives {encoded} a token that is beyond the model's vocabulary.")
        return encoded

    def _as_chat(self, text: str, spans: dict[str, Span]) -> tuple[str, dict[str, Span]]:
        turn = [{"role": "user", "content": text}]
        chat = self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        # Rendering a marker in the text's place shows where it goes, even if the system prompt holds it too.
        marker = [{"role": "user", "content": "\ue000"}]
        start = self.tokenizer.apply_chat_template(marker, tokenize=False, add_generation_prompt=True).find("\ue000")
        kept = text if chat.startswith(text, start) else text.strip()  # many templates trim the message
        if start < 0 or not chat.startswith(kept, start):
            raise ModelError("this chat template rewrites the message, so positions in it cannot be named.")
        shift, end = start - text.index(kept), start + len(kept)
        return chat, {name: (max(lo + shift, start), min(hi + shift, end)) for name, (lo, hi) in spans.items()}

    def _answer(self, text: str, answer: int) -> tuple[list[int], dict[str, tuple[int, ...]]]:
        """The tokens that continue `text` with the answer, and which of them holds each digit."""
        written = ("" if self.chat else self.template.gap) + str(answer)
        for context in (text, "\n"):
            before, (ids, offsets) = self._tokenize(context)[0], self._tokenize(context + written)
            if ids[: len(before)] == before:
                break
            if text.endswith(" "):
                warn(
                    "this tokenizer joins a space to the number after it, so a prompt that ends in a space "
                    "is unnatural to the model and may understate its skill. A template without it avoids that."
                )
        else:
            raise ModelError(f"this tokenizer merges the answer {answer} with whatever comes before it.")
        ids, offsets = ids[len(before) :], offsets[len(before) :]
        spans = digit_spans("answer", answer, len(context + written))
        return ids, {name: self._covering(span, context + written, ids, offsets) for name, span in spans.items()}

    def _tokenize(self, text: str) -> tuple[list[Any], list[Span]]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{text!r} is not valid Unicode text.") from error
        fast = self.tokenizer.is_fast
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=fast, verbose=False)
        ids = list(found["input_ids"])
        if fast:
            return ids, [tuple(span) for span in found["offset_mapping"]]
        ends = [len(self.tokenizer.decode(ids[:i])) for i in range(len(ids) + 1)]
        if self.tokenizer.decode(ids) != text:
            raise ModelError(f"this tokenizer gives no offsets and does not decode {text!r} back. Use a fast one.")
        return ids, list(pairwise(ends))

    def _covering(self, span: Span, text: str, ids: list[int], offsets: list[Span]) -> tuple[int, ...]:
        found = [i for i, (lo, hi) in enumerate(offsets) if lo < span[1] and hi > span[0]]
        # SentencePiece's leading-space token claims the first character, which it does not hold.
        if len(found) > 1 and offsets[found[0]][0] == offsets[found[1]][0]:
            found = found if self.tokenizer.decode([ids[found[0]]]).strip() else found[1:]
        if not found and not text[span[0] : span[1]].strip():  # some tokenizers give blanks no width
            found = [i for i, (lo, hi) in enumerate(offsets) if span[0] < lo == hi <= span[1]]
        if not found:
            raise InputError(f"no token holds {text[span[0] : span[1]]!r} in {text!r}.")
        return tuple(found)
