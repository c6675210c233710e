"""The one rule by which a model's reply is read: where its answer starts, how a number is written, and where it ends.

A reply is read while it is being written, so the rule also says when it needs more text. It uses the `regex` library's
partial matches, which find text that could still grow into a match.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import regex

THINKING = regex.compile(
    r"(<(?:\w{1,12}:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|<\|START_THINKING\|>)(\s*)",
)

# What may come before a number. Each repeat is bounded, so that a model that writes only blanks is soon judged.
_MOST_BLANKS = 8
_MINUS = r"[-\N{MINUS SIGN}]"
_MARKUP = rf"(?:[\s*$`:=()]|\\[()\[\]]|\\boxed\{{){{0,{_MOST_BLANKS}}}"
_LEAD = rf"{_MARKUP}(?:(?i:the|answer|result|sum|total|difference|product|of|is|equals|equal|to)\b{_MARKUP}){{0,5}}"
_OPERATOR = _MINUS + r"|[+*x\N{MULTIPLICATION SIGN}\N{EN DASH}\N{MIDDLE DOT}]|\\times|\\cdot|plus|minus|times|and"
_OPENING = regex.compile(_LEAD)

# What may follow the first operand of a restated question: the rest of it, and any working, as in `= 40 + 3`.
_TERM = r"[0-9]{1,21}(?:,[0-9]{3}){0,6}"
_GAP = r"[\s*$`]{0,8}"
_WORKING = rf"(?:{_TERM}(?: ?(?:{_OPERATOR}) ?{_TERM}){{1,8}}(?![0-9]){_LEAD}){{0,4}}"


@functools.lru_cache(maxsize=256)
def _rest_of_question(operands: tuple[int, ...]) -> regex.Pattern[str]:
    """Matches an operator and any number, or a few words such as `added to` and one of the question's numbers."""
    own = "|".join(form for n in operands for form in (f"{n:,}", str(n)))
    second = rf"{_GAP}(?:{_OPERATOR}){_GAP}{_TERM}|[*$`]{{0,2}}(?: \p{{L}}{{1,12}}){{1,3}} [*$`]{{0,2}}(?:{own})"
    return regex.compile(rf"(?:{second})(?![0-9]){_LEAD}{_WORKING}")


# What may group a number's digits: a comma, an apostrophe, an underscore, a thin or fixed space, or their LaTeX forms.
_SEPARATOR = r"[,_'\u2019\u00a0\u2007\u2009\u200a\u202f]|\{,\}|,\\!|\\[,; ]"
_MORE_DIGITS = regex.compile(rf"(?:{_SEPARATOR}|[./])?[0-9]")
_MORE_LETTERS = regex.compile(r"[-_'\u2019]?[\p{L}\p{M}\p{N}]")
_UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_LIST = regex.compile(r",[0-9]+,[0-9]")
_SPARE_DIGITS = 6
"""A numeral that has run on this far beyond the true answer's length is cut there."""


class _Numerals:
    """The patterns for a number whose digits may be grouped by `separator`."""

    def __init__(self, separator: str) -> None:
        digits = rf"[0-9]{{1,3}}(?:(?:{separator})[0-9]{{3}})+(?![0-9])|[0-9]+"
        self.whole = regex.compile(rf"(?:({_MINUS})|\+)?({digits})(?:\.0+(?![0-9]))?")
        self.growing = regex.compile(rf"(?:{_MINUS}|\+)?(?:{digits})(?:(?:{_SEPARATOR}|[./])[0-9]+)*")


_NUMERALS, _SPACED_NUMERALS = _Numerals(_SEPARATOR), _Numerals(_SEPARATOR + "| ")


class Reading(NamedTuple):
    number: int | None
    """None if the reply gives no whole number."""
    rest: str = ""
    """The text after that number."""


class Expected(ABC):
    """What a reply must be to count as right."""

    @abstractmethod
    def judge(self, reply: str, ended: bool) -> bool | None:
        """True if the reply is right, and False if it is wrong. None if that depends on what is written next.

        Args:
            reply: All that the model has written so far.
            ended: True if nothing more will be written. The result is then never None.
        """

    @property
    @abstractmethod
    def can_run_on(self) -> bool:
        """True if more text could turn the right answer into a wrong one, as 5790 or `not` do to 579 or `no`."""


@dataclass(frozen=True)
class Number(Expected):
    """A whole number. It may follow a think block, blanks, markup, `The answer is` or the question restated."""

    value: int
    operands: tuple[int, ...] = ()
    """The question's numbers. One of them, followed by an operator and another number, restates the question."""
    suffix: str = ""
    """Text that must follow the number."""

    @property
    def can_run_on(self) -> bool:
        return not self.suffix

    def read(self, reply: str, ended: bool) -> Reading | None:
        """The number that a reply gives as its answer. None if that depends on what is written next."""
        start = self._from_the_number(reply, ended)
        reading = None if start is None else self._read_numeral(start, ended)
        if reading is None or reading.number is None or reading.rest.startswith(self.suffix):
            return reading
        return None if self.suffix.startswith(reading.rest) and not ended else Reading(None)

    def judge(self, reply: str, ended: bool) -> bool | None:
        if (reading := self.read(reply, ended)) is not None:
            return reading.number == self.value
        start = self._from_the_number(reply, ended)
        return None if start is None or self._may_become_right(start) else False

    def _from_the_number(self, reply: str, ended: bool) -> str | None:
        """The reply from its answer on, or None while the text before the answer may be unfinished."""
        text = _after_any_thought(reply, ended)
        if text is None or (not ended and _OPENING.fullmatch(text, partial=True)):
            return None
        text = _OPENING.sub("", text, count=1)
        for operand in (form for n in self.operands for form in (str(n), f"{n:,}")):
            if operand.startswith(text) and not ended:
                return None
            if text.startswith(operand):
                rest = _rest_of_question(self.operands)
                if not ended and rest.fullmatch(text, len(operand), partial=True):
                    return None
                if restated := rest.match(text, len(operand)):
                    return text[restated.end() :]
        return text

    def _read_numeral(self, text: str, ended: bool) -> Reading | None:
        """The number that starts `text`. A plain space groups digits only if the answer is 1,000 or more."""
        numerals = _SPACED_NUMERALS if abs(self.value) >= 1000 else _NUMERALS
        is_too_long = sum(map(str.isdigit, text)) > len(str(self.value)) + _SPARE_DIGITS
        if not (ended or is_too_long) and numerals.growing.fullmatch(text, partial=True):
            return None
        if not (match := numerals.whole.match(text)):
            return Reading(None)
        rest = text[match.end() :]
        if _MORE_DIGITS.match(rest) and not _LIST.match(rest):  # as in 7.5, 7,5 and 7/2, but not in 7,8,9
            return Reading(None)
        return Reading(int(regex.sub("[^0-9]", "", match[2])) * (-1 if match[1] else 1), rest)

    def _may_become_right(self, text: str) -> bool:
        """False once the reply has a wrong digit, which saves decoding the rest of it."""
        match = regex.match(rf"(?:({_MINUS})|\+)?0*([0-9]*)", text)
        if not match[2]:
            return True
        return bool(match[1]) == (self.value < 0) and str(abs(self.value)).startswith(match[2])


@dataclass(frozen=True)
class Text(Expected):
    """An answer that is no number. It may follow a think block or blanks, and its last word must not go on."""

    text: str

    @property
    def can_run_on(self) -> bool:
        return self.text[-1:].isalnum() and not _UNSPACED_SCRIPT.match(self.text[-1])

    def judge(self, reply: str, ended: bool) -> bool | None:
        if (verdict := self._judge_start(reply, ended)) is not False:  # the answer itself may be a think tag
            return verdict
        text = _after_any_thought(reply, ended)
        return None if text is None else self._judge_start(text, ended)

    def _judge_start(self, reply: str, ended: bool) -> bool | None:
        answer = self.text
        if answer.strip() and len(reply) - len(reply.lstrip()) <= len(answer) + _MOST_BLANKS:
            answer, reply = answer.lstrip(), reply.lstrip()
        if not reply.startswith(answer):
            return None if answer.startswith(reply) and not ended else False
        if not self.can_run_on:
            return True
        more = (_MORE_DIGITS if answer[-1].isdigit() else _MORE_LETTERS).match(reply, len(answer), partial=not ended)
        return True if more is None else None if more.partial else False


def expected_text(question: str, answer: str) -> Expected:
    """The rule for a prompt's answer. A whole number is judged just as a sum's answer is."""
    if regex.fullmatch(r"\s*(?:0|-?[1-9][0-9]{0,40}|-?[1-9][0-9]{0,2}(?:,[0-9]{3})+)", answer):
        operands = regex.findall("[0-9]{1,40}", question)[-2:]
        return Number(int(answer.replace(",", "")), tuple(map(int, operands)))
    return Text(answer)


def closing_tag(opening: str) -> str:
    """The tag that ends the think block which `opening` starts."""
    return opening.replace("START", "END") if "START" in opening else f"{opening[0]}/{opening[1:]}"


def is_thinking(reply: str) -> bool:
    """True if the reply opens a think block, and has not closed it."""
    opened = THINKING.match(reply.lstrip())
    return opened is not None and closing_tag(opened[1]) not in reply


def _after_any_thought(reply: str, ended: bool) -> str | None:
    """The reply without any think block at its start, or None while such a block may still be open."""
    text = reply.lstrip()
    opened = THINKING.match(text, partial=not ended) if text else None
    if opened is None:
        return reply
    if opened.partial or (is_thinking(text) and not ended):
        return None
    return text.partition(closing_tag(opened[1]))[2]
