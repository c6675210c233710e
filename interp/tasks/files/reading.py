"""One problem from a user's text: a number in a cell, `123 + 456`, or `How much is 61 plus 27?`."""

import re
from dataclasses import dataclass
from typing import Any

from interp.core.errors import InputError
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.wording import OTHER, PLAIN_WORDS, plain, wording

_NUMBER = r"[0-9]{1,3}(?:[ '][0-9]{3})+(?![0-9])|[0-9]+(?:[.,][0-9]+)*(?:e\+?[0-9]+)?"
_NUMBERING = r"\A(\(?[0-9]+[.)] +(?=\S+ ?[-+x*a-z])|(q|question|problem) ?[0-9]+[:.)] )"
_ANSWER = re.compile(r"(?:=>?|->|\?|:|\bis|\bequals)[\s?$]*(?:(?:a|answer) ?:\s*)?(-?[0-9][0-9.,' ]*?)[\s.$]*\Z")


@dataclass(frozen=True)
class Question:
    problem: Problem
    stated: str = ""
    """Any answer that the text gives."""


def whole_number(name: str, cell: str) -> int:
    text = plain(cell).strip().lstrip("'")
    if not text:
        raise InputError(f"there is no value for {name}.")
    if re.fullmatch(r"[0-9]{1,3}([.,][0-9]{3})+", text):
        raise InputError(f"{name} = {text!r} could be thousands or a decimal. Write it without the separator.")
    if re.fullmatch(r"[0-9]{1,3}([ '][0-9]{3})+", text):
        text = re.sub("[ ']", "", text)
    if re.fullmatch(r"[1-9]e\+0[0-9]", text):  # as R writes 100000
        return int(float(text))
    # A spreadsheet's 1.23E+02 is exact only if it shows every digit.
    if (parts := re.fullmatch(r"([0-9])[.,]([0-9]+)e\+?([0-9]{1,2})", text)) and int(parts[3]) <= len(parts[2]):
        text = f"{parts[1]}{parts[2][: int(parts[3])]}.{parts[2][int(parts[3]) :]}"
    if not (whole := re.fullmatch(r"\+?([0-9]{1,40})([.,]0*)?", text)):
        raise InputError(f"{name} = {text!r} is not a whole number of zero or more, written out in digits.")
    return int(whole[1])


def _unwrapped(cell: str) -> str:
    """On one line, out of the `b'...'` in which some data sets keep their text, and without BIG-bench's choices."""
    text = re.sub(r"\Ab(['\"])(.*)\1\Z", r"\2", cell.strip())
    text = re.sub(r"\n +choice: .*", "", text)
    return plain(text).replace("\\n", " ").replace("\n", " ").strip()


def stated_number(cell: str) -> int | None:
    """An answer as data sets write it: ` 88`, `-27`, `1,234`, `The answer is 88.`, or after working and `####`."""
    text = re.split(r"####|=|:|\bis\b", _unwrapped(cell))[-1].strip(" '$").removesuffix(".")
    if re.fullmatch(r"-?[0-9]{1,3}(,[0-9]{3})+", text):
        text = text.replace(",", "")
    try:
        return (-1 if text.startswith("-") else 1) * whole_number("the answer", text.removeprefix("-"))
    except InputError:
        return None


def question_in(cell: str) -> Question | None:
    """None if the text is anything but one operation on two numbers, in signs or in plain words."""
    text = re.sub(_NUMBERING, "", _unwrapped(cell))
    stated = ""
    if (answer := _ANSWER.search(text)) and len(re.findall(_NUMBER, text[: answer.start()])) == 2:
        text, stated = text[: answer.start()], answer[1]
    parts = re.split(f"({_NUMBER})", text)
    if len(parts) != 5:
        return None
    before, first, between, second, after = parts
    asked = wording(before, between, after)
    if asked and asked.op == OTHER:
        raise InputError(f"{cell!r} is not a sum, a difference or a product of two whole numbers of zero or more.")
    rest = f"{before} {between} {after}"
    if not asked or not set(re.findall(r"[^\W\d_]+", rest)) <= PLAIN_WORDS:
        return None
    around = re.sub("[-=]>", "", f"{before}\0{after}")
    if re.search(r"[^\w\s\0:?=.,!$()'\"]|(?<!\w)\.\0|\b(plus|minus|times|less)\b", around) or re.search(
        r"\S *-\Z", between
    ):
        raise InputError(f"{cell!r} asks for more than one operation on two whole numbers of zero or more.")
    a, b = whole_number("a", first), whole_number("b", second)
    op: Any = asked.op
    if op == "-" and "difference" in rest and a < b:
        raise InputError(f"{cell!r} could ask for {a - b} or for {b - a}. Write it as a subtraction.")
    return Question(Problem(b, a, op) if asked.swapped else Problem(a, b, op), stated)


def check_stated(problem: Problem, stated: str) -> None:
    """A stated answer is not used, but a wrong one shows that the line was misread."""
    number = stated_number(stated)
    if stated and (number is None or abs(number) != abs(problem.answer)):
        raise InputError(f"{problem} is {problem.answer}, not {stated}.")
