"""A text as a user's turn of a chat template, up to where the model's answer begins."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError

from interp.core.errors import ModelError, first_line
from interp.tasks.prompts import Span
from interp.tasks.replies import THINKING, closing_tag

TODAY = date(2024, 7, 26)
"""What a template is told, so that a prompt is the same on any day. It is the date in Llama 3.1's template."""

_NO_THINKING = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
"""The switches of Qwen 3, GLM and SmolLM3; of DeepSeek and Granite; and of Seed."""

_MESSAGE, _REPLY = "\ue000", "\ue001"


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    start: int
    """Where the message stands. A marker in its place shows that, even if the system prompt holds its text too."""
    opening: str
    """What a reply has between the generation prompt and its content, such as a channel's name."""
    gap: str
    """Any spaces after that. They are left for the model to write, since it may join them to the answer."""

    @classmethod
    def of(cls, tokenizer: Any) -> "Chat":
        if not getattr(tokenizer, "chat_template", None):
            raise ModelError("this model's tokenizer has no chat template. Leave chat off.")
        asked = _render(tokenizer, _MESSAGE)
        opening = _reply_opening(tokenizer, asked)
        unclosed = [tag for tag in THINKING.finditer(asked + opening) if tag.end() == len(asked + opening)]
        if unclosed:  # this template always thinks, so it is given an empty thought
            tag, blank = unclosed[0].groups()
            opening += blank + closing_tag(tag) + blank * 2
        kept = opening.rstrip(" ")
        return cls(tokenizer, asked.find(_MESSAGE), kept, opening[len(kept) :])

    def around(self, text: str, spans: dict[str, Span]) -> tuple[str, dict[str, Span]]:
        """The whole prompt, and the spans moved to their places in it."""
        chat, start = _render(self.tokenizer, text), self.start
        kept = text if chat.startswith(text, start) else text.strip()  # many templates trim the message
        if start < 0 or not chat.startswith(kept, start):
            raise ModelError("this chat template rewrites the message, so positions in it cannot be named.")
        shift, end = start - text.index(kept), start + len(kept)
        moved = {name: (max(lo + shift, start), min(hi + shift, end)) for name, (lo, hi) in spans.items()}
        return chat + self.opening, moved


def _reply_opening(tokenizer: Any, asked: str) -> str:
    """It is read off a finished conversation, where that continues the generation prompt."""
    answered = as_user = ""
    with suppress(ModelError):  # many templates refuse two turns of the user's
        answered = _render(tokenizer, _MESSAGE, {"role": "assistant", "content": _REPLY})
        as_user = _render(tokenizer, _MESSAGE, {"role": "user", "content": _REPLY})
    before, found, _ = answered.partition(_REPLY)
    return before[len(asked) :] if found and before.startswith(asked) and answered != as_user else ""


def _undated(template: str) -> str:
    """The template, after a macro that stands in for its clock. A template can be given data, but no function."""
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
            chat_template=_undated(tokenizer.get_chat_template()),
            **_NO_THINKING,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise ModelError(f"this chat template cannot write a user's turn: {first_line(error)}") from error
