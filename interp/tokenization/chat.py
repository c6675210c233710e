"""Writing a text as the user's turn of a chat, up to where the model's answer begins."""

from contextlib import suppress
from datetime import date
from typing import Any

from jinja2 import TemplateError

from interp.core.errors import ModelError, first_line
from interp.tasks.prompts import Span
from interp.tasks.replies import THINKING, closing_tag

TODAY = date(2024, 7, 26)
"""The date that templates are given, so that a prompt is the same on any day. It is Llama 3.1's default."""

_NO_THINKING = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
"""The switches that turn thinking off in Qwen 3, GLM and SmolLM3; in DeepSeek and Granite; and in Seed."""

_MESSAGE, _REPLY = "\ue000", "\ue001"
"""Markers that show where a template puts a message and a reply. No system prompt contains them."""


class Chat:
    """A tokenizer's chat template, with the places of the user's message and of the reply's content."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ModelError("this model's tokenizer has no chat template. Leave chat off.")
        asked = _render(tokenizer, _MESSAGE)
        opening = _reply_opening(tokenizer, asked)
        unclosed = [tag for tag in THINKING.finditer(asked + opening) if tag.end() == len(asked + opening)]
        if unclosed:  # this template always thinks, so it is given an empty thought
            tag, blank = unclosed[0].groups()
            opening += blank + closing_tag(tag) + blank * 2
        self.tokenizer, self.message_start = tokenizer, asked.find(_MESSAGE)
        # Spaces that end the opening are left for the model to write, since they may be part of the answer's token.
        self.opening = opening.rstrip(" ")
        self.gap = opening[len(self.opening) :]

    def around(self, text: str, spans: dict[str, Span]) -> tuple[str, dict[str, Span]]:
        """The chat that has `text` as its message, and the text's spans moved to their places in that chat."""
        chat, start = _render(self.tokenizer, text), self.message_start
        kept = text if chat.startswith(text, start) else text.strip()  # many templates trim the message
        if start < 0 or not chat.startswith(kept, start):
            raise ModelError("this chat template rewrites the message, so positions in it cannot be named.")
        shift, end = start - text.index(kept), start + len(kept)
        moved = {name: (max(lo + shift, start), min(hi + shift, end)) for name, (lo, hi) in spans.items()}
        return chat + self.opening, moved


def _reply_opening(tokenizer: Any, asked: str) -> str:
    """What a finished chat has between the generation prompt and the reply's content, such as a channel's name."""
    answered = as_user = ""
    with suppress(ModelError):  # many templates refuse two user turns in a row
        answered = _render(tokenizer, _MESSAGE, {"role": "assistant", "content": _REPLY})
        as_user = _render(tokenizer, _MESSAGE, {"role": "user", "content": _REPLY})
    before, found, _ = answered.partition(_REPLY)
    return before[len(asked) :] if found and before.startswith(asked) and answered != as_user else ""


def _with_fixed_date(template: str) -> str:
    """The template with a macro in front that fixes its date. Templates can be passed data, but not functions."""
    if "strftime_now" not in template:
        return template
    codes = {f"%{letter}": TODAY.strftime(f"%{letter}") for letter in "aAbBdHIjmMpSyY"}
    codes |= {"%-d": str(TODAY.day), "%e": str(TODAY.day), "%-m": str(TODAY.month), "%F": TODAY.isoformat()}
    written = "format" + "".join(f".replace({code!r}, {text!r})" for code, text in codes.items())
    return "{% macro strftime_now(format) %}{{ " + written + " }}{% endmacro +%}" + template


def _render(tokenizer: Any, text: str, *later: dict[str, str]) -> str:
    try:
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": text}, *later],
            tokenize=False,
            add_generation_prompt=not later,
            chat_template=_with_fixed_date(tokenizer.get_chat_template()),
            **_NO_THINKING,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise ModelError(f"this chat template cannot write a user's turn: {first_line(error)}") from error
