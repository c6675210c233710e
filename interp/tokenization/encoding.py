"""Tokenising prompts and their answers, and finding their named parts by character offsets."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Unpack

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError, ModelError, check_choice, check_switch, first_line
from interp.core.names import DEFAULT_TEMPLATE
from interp.models.model import Context, Model, check_model, context_of, latest_call, origin_of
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
from interp.tasks.replies import Expected, Text, expected_text
from interp.tokenization.chat import Chat
from interp.tokenization.positions import Encoded, Format, position_labels, token_text

_Names = dict[str, tuple[int, ...]]


def encode(model: Model, prompts: Iterable[AnyPrompt], **format: Unpack[Format]) -> list[Encoded]:
    """Tokenise prompts with their answers. Every call that runs a model starts here."""
    latest_call[check_model(model)] = object()
    encoder = Encoder.of(model, format)
    return [encoder.encode(prompt) for prompt in as_prompts("prompts", prompts)]


@checked
def tokens(model: Model, prompt: AnyPrompt, **format: Unpack[Format]) -> pd.DataFrame:
    """Show what a model is fed: a row for each token of a prompt and its answer, with its names and its sweep label.

    Args:
        model: The model.
        prompt: A prompt, a problem or text.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    return Encoder.of(model, format).table(prompt)


def blind_to_sign(model: Model, prompts: Sequence[Encoded]) -> list[Encoded]:
    """Encode the prompts again, each ending as it would before an answer with no sign.

    A tokenizer may join the last space to a minus sign and not to a digit. The last token then gives the sign away.
    """
    encoder = Encoder.of(model, prompts[0].format)
    return [encoder.encode(prompt.source, blind_to_sign=True) if prompt.space_moved else prompt for prompt in prompts]


def with_answer(model: Model, prompt: Encoded, answer: Any) -> Encoded:
    """Encode a prompt again, followed by `answer` in place of its own."""
    return Encoder.of(model, prompt.format).encode(prompt.source, answer)


def n_logits(model: Model) -> int:
    """The size of the output vocabulary, which in a toy model may differ from that of the input."""
    d_vocab_out = getattr(model.cfg, "d_vocab_out", -1)
    return d_vocab_out if d_vocab_out > 0 else model.cfg.d_vocab


def continuation(tokenizer: Any, last: int, tokens: Sequence[int]) -> str:
    """The text of `tokens` after the token `last`. Decoded alone, they would lose SentencePiece's first space."""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    before, whole = decode([last]), decode([last, *tokens])
    return whole[len(before) :]


class Encoder:
    """Tokenises prompts in one format. It needs a tokenizer and the model's sizes, but not its weights."""

    def __init__(
        self, tokenizer: Any, leading: Sequence[int], context: Context, d_vocab: int, d_vocab_out: int, format: Format
    ) -> None:
        for key in format:
            check_choice("argument", key, Format.__annotations__)
        self.tokenizer, self.format = tokenizer, format
        self.context, self.d_vocab, self.d_vocab_out = context, d_vocab, d_vocab_out
        self.chat = Chat(tokenizer) if check_switch("chat", format.get("chat")) else None
        self.bos = check_switch("bos", format.get("bos"))
        if leading and self.bos is None and not self.chat:
            self.bos = True
        marks = (tokenizer.bos_token_id, tokenizer.eos_token_id) if tokenizer is not None else ()
        self.bos_ids = list(leading) or [mark for mark in marks if mark is not None][:1]
        self.unknown_id = getattr(tokenizer, "unk_token_id", None)
        self._tokenize = functools.lru_cache(maxsize=4)(self._tokenize_afresh)  # each prompt is needed several times
        if self.bos and not self.bos_ids:
            raise ModelError("this model has neither a BOS nor an EOS token to put first. Use bos=False.")

    @classmethod
    def of(cls, model: Model, format: Format) -> "Encoder":
        leading = origin_of(model).leading_tokens
        return cls(model.tokenizer, leading, context_of(model), model.cfg.d_vocab, n_logits(model), format)

    def encode(self, source: AnyPrompt, answer: Any = None, *, blind_to_sign: bool = False) -> Encoded:
        """Tokenise one prompt, followed by its own answer or else by `answer`."""
        expected: Expected | None = None
        if isinstance(source, Templated):
            template = self.format.get("template", DEFAULT_TEMPLATE)
            own = source.prompt(template)
            prompt = own if answer is None else source.prompt(template, answer=answer)
            expected = source._expected(template, answer)
        else:
            own = Prompt(source) if isinstance(source, str) else source
            prompt = own if answer is None else followed_by(own, answer)
        if space_moved := self._joins_last_space(own, blind_to_sign):
            prompt = _with_space_in_answer(prompt)
        ids, names, text = self._encode_ids(prompt) if prompt.tokens else self._encode_text(prompt)

        if isinstance(prompt.answer, str):
            answer_ids, parts = self._encode_answer(text, prompt, prompt.answer)
            if expected is None and prompt.open_ended:
                expected = expected_text(prompt.text, prompt.answer)
            if isinstance(expected, Text):  # a reply is decoded text, which a tokenizer may have normalised
                expected = replace(expected, text=continuation(self.tokenizer, ids[-1], answer_ids))
        else:
            answer_ids = list(prompt.answer or ())
            parts = {"answer": tuple(range(len(answer_ids)))} if answer_ids else {}
        for name in names.keys() & {*BUILT_IN_POSITIONS, *parts}:
            raise InputError(
                f"{name_of(source)!r} has a part named {name!r}, which is also a built-in position, so at={name!r} "
                f"would have two meanings. Rename the part, for example to {'my_' + name!r}."
            )
        names |= {name: tuple(len(ids) - 1 + i for i in where) for name, where in parts.items()}
        # The answer's last token is fed only to see what follows it, and nothing can follow in a full context.
        fed = ids + answer_ids
        if answer_ids and not (expected and expected.can_run_on and len(fed) <= self.context.length):
            fed.pop()
        has_bos = self._n_leading(ids) > 0
        encoded = Encoded(
            source, tuple(fed), len(ids), tuple(answer_ids), names, self.format, has_bos, expected, space_moved
        )
        self._check_fits(encoded)
        return encoded

    def table(self, prompt: AnyPrompt) -> pd.DataFrame:
        """The table that `tokens` returns."""
        encoded = self.encode(*as_prompts("prompts", [prompt]))
        named = {**encoded.names, "last": encoded.positions("last")}
        labels = position_labels(self.tokenizer, encoded)
        return pd.DataFrame(
            {
                "position": i,
                "id": token,
                "token": token_text(self.tokenizer, token),
                "part": "prompt" if i < encoded.n_prompt else "answer",
                "label": labels[i],
                "names": " ".join(name for name, where in named.items() if i in where),
            }
            for i, token in enumerate(encoded.tokens[: encoded.n_prompt] + encoded.answer)
        )

    def _n_leading(self, ids: Sequence[int]) -> int:
        """The number of leading tokens, such as BOS, with which `ids` start."""
        return len(self.bos_ids) if list(ids[: len(self.bos_ids)]) == self.bos_ids else 0

    def _joins_last_space(self, prompt: Prompt, blind_to_sign: bool) -> bool:
        """True if the prompt ends in a space that this tokenizer makes part of the answer's first token.

        A model has hardly seen such a space on its own, so it is left for the model to write.
        """
        text, answer = prompt.text, prompt.answer
        if self.chat or self.tokenizer is None or not (isinstance(answer, str) and text[1:].endswith(" ")):
            return False
        alone, answer = self._tokenize(text)[0], answer.lstrip("+-") if blind_to_sign else answer
        return self._tokenize(text + answer)[0][: len(alone)] != alone

    def _check_fits(self, prompt: Encoded) -> None:
        if (length := len(prompt.tokens)) > self.context.length:
            message = f"{str(prompt)[:60]} takes {length:,} tokens; the context holds {self.context.length:,}."
            raise InputError(f"{message} {self.context.cause}".rstrip())
        error = InputError if prompt.is_tokens else ModelError
        for ids, size in ((prompt.tokens, self.d_vocab), (prompt.answer, self.d_vocab_out)):
            if max(ids, default=0) >= size:
                raise error(f"the token {max(ids)}, in {prompt} or its answer, is beyond the vocabulary of {size:,}.")

    def _encode_ids(self, prompt: Prompt) -> tuple[list[int], _Names, str]:
        leading = self._n_leading(prompt.tokens)
        if self.chat or self.format.get("bos") not in (None, leading > 0):
            raise InputError(f"the tokens {name_of(prompt)} are fed as they are, so chat and bos cannot change them.")
        start = min(leading, len(prompt.tokens) - 1)
        return list(prompt.tokens), {"target": tuple(range(start, len(prompt.tokens))), **prompt.positions}, ""

    def _encode_text(self, prompt: Prompt) -> tuple[list[int], _Names, str]:
        """The token ids of a text, its named positions, and the text as it is fed."""
        text, spans = prompt.text, {"target": (0, len(prompt.text)), **prompt.spans}
        if not text:
            raise InputError("a prompt is empty.")
        if self.tokenizer is None:
            raise ModelError(
                "this model has no tokenizer. Use interp.Prompt.from_tokens, or set model.tokenizer to a "
                "Hugging Face one or to interp.character_tokenizer(...)."
            )
        if self.chat:
            text, spans = self.chat.around(text, spans)
        ids, offsets = self._tokenize(text)
        if self.bos is not None and (leading := self._n_leading(ids)):
            ids, offsets = ids[leading:], offsets[leading:]
        if self.bos:
            ids, offsets = self.bos_ids + ids, [(0, 0)] * len(self.bos_ids) + offsets
        names = {name: self._tokens_in(span, text, ids, offsets) for name, span in spans.items()}
        if (
            prompt.answer and "target" not in prompt.spans
        ):  # in a chat too, the target ends where the answer is predicted
            names["target"] = tuple(range(names["target"][0], len(ids)))
        return ids, names, text

    def _encode_answer(self, text: str, prompt: Prompt, answer: str) -> tuple[list[int], _Names]:
        """The tokens that continue `text` with the answer, and the indices of each of the answer's parts."""
        written = self.chat.gap + (answer.removeprefix(" ") or answer) if self.chat else answer
        for context in (text, "\n"):
            before, (ids, offsets) = self._tokenize(context)[0], self._tokenize(context + written)
            if ids[: len(before)] == before and len(ids) > len(before):
                break
        else:
            raise ModelError(f"this tokenizer merges the answer {answer!r} with whatever comes before it.")
        ids, offsets = ids[len(before) :], offsets[len(before) :]
        if prompt.open_ended and self._lacks_its_space(text, written, ids):
            raise InputError(
                f"the answer {answer!r} comes straight after its prompt's last word, so it would be scored as the rest "
                "of that word. Start it with a space, or pass open_ended=False if that is meant."
            )

        leading_blanks = len(answer) - len(answer.lstrip() or answer)
        spans = {"answer": (leading_blanks, len(answer))}
        spans |= {f"answer.{name}": span for name, span in prompt.answer_spans.items()}
        whole = context + written
        start = len(whole) - len(answer)
        return ids, {
            name: self._tokens_in((start + lo, start + hi), whole, ids, offsets) for name, (lo, hi) in spans.items()
        }

    def _lacks_its_space(self, text: str, answer: str, ids: list[int]) -> bool:
        """True if the answer runs into the last word, and the tokenizer has it as a word with a space before it."""
        if not re.fullmatch("[A-Za-z]{2}", text[-1:] + answer[:1]):
            return False
        try:
            spaced = self._tokenize(f"{text} {answer}")[0][len(self._tokenize(text)[0]) :]
        except InputError:  # this tokenizer has no space
            return False
        return spaced != ids and len(spaced) <= len(ids)

    def _tokenize_afresh(self, text: str) -> tuple[list[Any], list[Span]]:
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
        if self.unknown_id in ids and self.tokenizer.unk_token not in text:
            raise InputError(
                f"this tokenizer cannot spell {text!r}: the model would see {self.tokenizer.decode(ids)!r}. "
                f"Reword it, or write {self.tokenizer.unk_token} yourself where you mean it."
            )
        if fast:
            return ids, self._untrimmed_offsets(text, ids, found["offset_mapping"])
        ends = [len(self.tokenizer.decode(ids[:i])) for i in range(len(ids) + 1)]
        if self.tokenizer.decode(ids) != text:
            raise ModelError(f"this tokenizer gives no offsets and does not decode {text!r} back. Use a fast one.")
        return ids, list(pairwise(ends))

    def _untrimmed_offsets(self, text: str, ids: list[int], offsets: Sequence[Span]) -> list[Span]:
        """Offsets that include each token's blanks. Some tokenizers trim them, so that a lone space has no width."""
        spans: list[Span] = []
        for i, (lo, hi) in enumerate(offsets):
            start = spans[-1][1] if spans else 0
            end = offsets[i + 1][0] if i + 1 < len(offsets) else len(text)
            if start < lo or hi < end:
                piece = self.tokenizer.decode(ids[i : i + 1], clean_up_tokenization_spaces=False)
                if piece.strip():
                    lo = min(lo, max(start, lo - (len(piece) - len(piece.lstrip()))))
                    hi = max(hi, min(end, hi + len(piece) - len(piece.rstrip())))
                elif lo == hi:
                    lo, hi = start, max(hi, start + len(piece) * text.startswith(piece, start))
            spans.append((lo, hi))
        return spans

    def _tokens_in(self, span: Span, text: str, ids: list[int], offsets: list[Span]) -> tuple[int, ...]:
        """The positions of the tokens that overlap a span of characters."""
        found = [i for i, (lo, hi) in enumerate(offsets) if lo < span[1] and hi > span[0]]
        # SentencePiece's leading-space token claims the first character, which it does not hold.
        if len(found) > 1 and offsets[found[0]][0] == offsets[found[1]][0]:
            found = found if self.tokenizer.decode([ids[found[0]]]).strip() else found[1:]
        if not found and not text[span[0] : span[1]].strip():  # some tokenizers give blanks no width
            found = [i for i, (lo, hi) in enumerate(offsets) if span[0] < lo == hi <= span[1]]
        if not found:
            raise InputError(f"no token holds {text[span[0] : span[1]]!r}, the characters {span} of {text!r}.")
        return tuple(found)


def _with_space_in_answer(prompt: Prompt) -> Prompt:
    """Move the space at the end of a prompt's text to the start of its answer."""
    text = prompt.text[:-1]
    spans = {name: (lo, min(hi, len(text))) for name, (lo, hi) in prompt.spans.items()}
    if not isinstance(prompt.answer, str):
        return replace(prompt, text=text, spans=spans)
    answer_spans = {name: (lo + 1, hi + 1) for name, (lo, hi) in prompt.answer_spans.items()}
    return replace(prompt, text=text, spans=spans, answer=" " + prompt.answer, answer_spans=answer_spans)
