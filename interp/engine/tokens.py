"""Tokenising prompts and their answers, and finding their named parts by character offsets."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Unpack

from interp.engine.model import Model, check_model, origin_of
from interp.engine.positions import Encoded, Format
from interp.errors import InputError, ModelError, check_choice, first_line, warn
from interp.names import DEFAULT_TEMPLATE
from interp.tasks.prompts import (
    BUILT_IN_POSITIONS,
    AnyPrompt,
    Prompt,
    Span,
    Templated,
    as_prompts,
    followed_by,
    name_of,
)

_Names = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Tokenising:
    """All that encoding needs to know of a model, so that it can be done without the weights."""

    tokenizer: Any
    adds_bos: bool
    n_ctx: int
    d_vocab: int
    d_vocab_out: int

    @classmethod
    def of(cls, model: Model) -> "Tokenising":
        cfg = check_model(model).cfg
        return cls(model.tokenizer, origin_of(model).adds_bos, cfg.n_ctx, cfg.d_vocab, n_logits(model))

    def encode(self, prompts: Iterable[AnyPrompt], format: Format) -> list[Encoded]:
        for key in format:
            check_choice("argument", key, Format.__annotations__)
        encoder = _Encoder(self, format)
        return [encoder.encode(prompt) for prompt in as_prompts("prompts", prompts)]


def encode(model: Model, prompts: Iterable[AnyPrompt], **format: Unpack[Format]) -> list[Encoded]:
    return Tokenising.of(model).encode(prompts, format)


def with_answer(model: Model, prompt: Encoded, answer: Any) -> Encoded:
    """The same prompt, followed by another answer than its own."""
    return _Encoder(Tokenising.of(model), prompt.format).encode(prompt.source, answer)


def n_logits(model: Model) -> int:
    """A toy model may predict from another vocabulary than it reads."""
    d_vocab_out = getattr(model.cfg, "d_vocab_out", -1)
    return d_vocab_out if d_vocab_out > 0 else model.cfg.d_vocab


class _Encoder:
    def __init__(self, model: Tokenising, format: Format) -> None:
        self.model, self.tokenizer, self.format = model, model.tokenizer, format
        self.chat, self.bos = format.get("chat", False), format.get("bos")
        if self.bos not in (None, True, False):
            raise InputError(f"bos must be True, False or None, not {self.bos!r}.")
        if model.adds_bos and self.bos is None and not self.chat:
            self.bos = True
        marks = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if self.tokenizer is not None else ()
        self.bos_id = next((mark for mark in marks if mark is not None), None)
        if self.bos and self.bos_id is None:
            raise ModelError("this model has neither a BOS nor an EOS token to put first. Use bos=False.")
        if self.chat and not getattr(self.tokenizer, "chat_template", None):
            raise ModelError("this model's tokenizer has no chat template. Leave chat off.")

    def encode(self, source: AnyPrompt, answer: Any = None) -> Encoded:
        """With `answer`, that follows the prompt in place of its own."""
        if isinstance(source, Templated):
            prompt = source.prompt(self.format.get("template", DEFAULT_TEMPLATE), answer=answer)
        else:
            prompt = Prompt(source) if isinstance(source, str) else source
            if answer is not None:
                prompt = followed_by(prompt, answer)
        ids, names, text = self._given_tokens(prompt) if prompt.tokens else self._text(prompt)
        names = {name: where for name, where in names.items() if name not in BUILT_IN_POSITIONS}

        if isinstance(prompt.answer, str):
            answer_ids, parts = self._answer(text, prompt, prompt.answer)
            open_ended = prompt.open_ended and prompt.answer[-1].isdigit()
        else:
            answer_ids, open_ended = list(prompt.answer or ()), False
            parts = {"answer": tuple(range(len(answer_ids)))} if answer_ids else {}
        names |= {name: tuple(len(ids) - 1 + i for i in where) for name, where in parts.items()}
        # The answer's last token is fed only to see what follows it, and nothing can follow in a full context.
        fed = ids + answer_ids
        if answer_ids and not (open_ended and len(fed) <= self.model.n_ctx):
            fed.pop()
        encoded = Encoded(source, tuple(fed), len(ids), tuple(answer_ids), names, self.format, ids[0] == self.bos_id)
        self._check_fits(encoded)
        return encoded

    def _check_fits(self, prompt: Encoded) -> None:
        model = self.model
        if len(prompt.tokens) > model.n_ctx:
            raise InputError(
                f"{str(prompt)[:60]} takes {len(prompt.tokens):,} tokens; the context holds {model.n_ctx:,}."
            )
        error = InputError if prompt.is_tokens else ModelError
        for tokens, size in ((prompt.tokens, model.d_vocab), (prompt.answer, model.d_vocab_out)):
            if max(tokens, default=0) >= size:
                raise error(
                    f"the token {max(tokens)}, in {prompt} or its answer, is beyond the vocabulary of {size:,}."
                )

    def _given_tokens(self, prompt: Prompt) -> tuple[list[int], _Names, str]:
        has_bos = prompt.tokens[0] == self.bos_id
        if self.chat or self.format.get("bos") not in (None, has_bos):
            raise InputError(f"the tokens {name_of(prompt)} are fed as they are, so chat and bos cannot change them.")
        start = int(has_bos and len(prompt.tokens) > 1)
        return list(prompt.tokens), {"target": tuple(range(start, len(prompt.tokens))), **prompt.positions}, ""

    def _text(self, prompt: Prompt) -> tuple[list[int], _Names, str]:
        """The ids, the named positions, and the text that the ids spell."""
        text, spans = prompt.text, {"target": (0, len(prompt.text)), **prompt.spans}
        if not text:
            raise InputError("a prompt is empty.")
        if self.tokenizer is None:
            raise ModelError(
                "this model has no tokenizer. Use interp.Prompt.from_tokens, or set model.tokenizer to a "
                "Hugging Face one or to interp.character_tokenizer(...)."
            )
        if self.chat:
            text, spans = self._as_chat(text, spans)
        ids, offsets = self._tokenize(text)
        if ids[:1] == [self.bos_id] and self.bos is not None:
            ids, offsets = ids[1:], offsets[1:]
        if self.bos:
            ids, offsets = [self.bos_id, *ids], [(0, 0), *offsets]
        names = {name: self._covering(span, text, ids, offsets) for name, span in spans.items()}
        if prompt.answer and "target" not in prompt.spans:  # in a chat too, it ends where the answer is predicted
            names["target"] = tuple(range(names["target"][0], len(ids)))
        return ids, names, text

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

    def _answer(self, text: str, prompt: Prompt, answer: str) -> tuple[list[int], _Names]:
        """The tokens that continue `text` with the answer, and which of them hold each of its parts."""
        written = (answer.removeprefix(" ") or answer) if self.chat else answer
        for context in (text, "\n"):
            before, (ids, offsets) = self._tokenize(context)[0], self._tokenize(context + written)
            if ids[: len(before)] == before and len(ids) > len(before):
                break
            if text.endswith(" "):
                warn(
                    "this tokenizer joins a space to what comes after it, so a prompt that ends in a space "
                    "is unnatural to the model and may understate its skill. Leaving the space out avoids that."
                )
        else:
            raise ModelError(f"this tokenizer merges the answer {answer!r} with whatever comes before it.")
        ids, offsets = ids[len(before) :], offsets[len(before) :]

        leading_blanks = len(answer) - len(answer.lstrip() or answer)
        spans = {"answer": (leading_blanks, len(answer))}
        spans |= {f"answer.{name}": span for name, span in prompt.answer_spans.items()}
        whole = context + written
        start = len(whole) - len(answer)
        return ids, {
            name: self._covering((start + lo, start + hi), whole, ids, offsets) for name, (lo, hi) in spans.items()
        }

    def _tokenize(self, text: str) -> tuple[list[Any], list[Span]]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{text!r} is not valid Unicode text.") from error
        fast = self.tokenizer.is_fast
        try:
            found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=fast, verbose=False)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise InputError(f"this tokenizer cannot spell {text!r}: {first_line(error)}") from error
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
            raise InputError(f"no token holds {text[span[0] : span[1]]!r}, the characters {span} of {text!r}.")
        return tuple(found)
