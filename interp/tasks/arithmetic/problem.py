"""One arithmetic problem, with its digits, carries and borrows."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from interp.core.errors import InputError, check_choice, check_count
from interp.core.names import DEFAULT_TEMPLATE
from interp.tasks.arithmetic.places import MAX_DIGITS, Place, digit_of, n_digits, power
from interp.tasks.arithmetic.templates import as_template
from interp.tasks.prompts import Prompt, Templated
from interp.tasks.replies import Number

Operator = Literal["+", "-", "x", "*"]
Operand = Literal["a", "b"]


@dataclass(frozen=True, order=True)
class Problem(Templated):
    """The problem `a op b`. Any function that takes a `Prompt` takes a problem, and writes it by its `template`.

    Args:
        a: The first operand: a whole number, zero or more.
        b: The second operand: a whole number, zero or more.
        op: The operator. `x` and `*` both multiply, and are shown as given.
    """

    a: int
    b: int
    op: Operator = "+"

    def __post_init__(self) -> None:
        for name in ("a", "b"):
            operand = check_count(f"operand {name}", getattr(self, name), 10**MAX_DIGITS - 1, least=0)
            object.__setattr__(self, name, operand)  # a numpy integer would overflow
        check_choice("operator", self.op, Operator)

    def __str__(self) -> str:
        return f"{self.a}{self.op}{self.b}"

    @property
    def answer(self) -> int:
        """The true answer."""
        return {"+": self.a + self.b, "-": self.a - self.b}.get(self.op, self.a * self.b)

    @property
    def operands(self) -> tuple[int, int]:
        """The unordered operand pair, the smaller first."""
        return min(self.a, self.b), max(self.a, self.b)

    @property
    def group(self) -> tuple[int, int]:
        """The split key, so that neither a repeat nor `b+a` of a training problem is tested."""
        return self.operands

    @property
    def width(self) -> int:
        """The number of digits in the longer operand."""
        return n_digits(max(self.a, self.b))

    @property
    def n_carries(self) -> int:
        """The number of columns of a sum that carry."""
        return sum(self.carry(place) for place in range(self.width))

    @property
    def n_borrows(self) -> int:
        """The number of columns of a subtraction that borrow."""
        return sum(self.borrow(place) for place in range(self.width))

    def digit(self, place: Place, of: Literal["answer", "a", "b"] = "answer") -> int:
        """One digit of the answer or of an operand. It is 0 beyond the number's length.

        Args:
            place: A name in `PLACES`, or a power of ten.
            of: The number that the digit is taken from.
        """
        return digit_of(getattr(self, check_choice("number", of, ("answer", "a", "b"))), place)

    def column(self, place: Place) -> int:
        """The sum of the two operand digits in a column, without the incoming carry.

        Args:
            place: The column's name in `PLACES`, or its power of ten.
        """
        return digit_of(self.a, place) + digit_of(self.b, place)

    def carry(self, place: Place) -> int:
        """1 if a column of a sum carries into the next, incoming carry included, and otherwise 0.

        Args:
            place: The column's name in `PLACES`, or its power of ten.
        """
        if self.op != "+":
            raise InputError(f"{self} has no carries: they are defined for addition only.")
        unit = 10 ** (power(place) + 1)
        return (self.a % unit + self.b % unit) // unit

    def borrow(self, place: Place) -> int:
        """1 if a column of a subtraction borrows from the next, incoming borrow included, and otherwise 0.

        A negative answer is worked as at school, by taking the smaller operand from the larger. So 27-52 has
        the borrows of 52-27, as it has its digits.

        Args:
            place: The column's name in `PLACES`, or its power of ten.
        """
        if self.op != "-":
            raise InputError(f"{self} has no borrows: they are defined for subtraction only.")
        unit = 10 ** (power(place) + 1)
        smaller, larger = self.operands
        return int(larger % unit < smaller % unit)

    def prompt(self, template: str = DEFAULT_TEMPLATE, *, answer: int | None = None) -> Prompt:
        """The `Prompt` that a model is given, with a named position for every operand, digit and answer digit.

        Args:
            template: Text with `{a}` and `{b}`, and optionally `{op}` and `{answer}`. A number may be padded,
                signed or reversed, as in `{a:03}+{b:03}={answer:+05:reversed}`.
            answer: A number to write in place of the true answer.
        """
        if answer is not None:
            answer = check_count("a problem's answer", answer, 10**40, least=-(10**40))
        written = self.answer if answer is None else answer
        return as_template(template).render(self.a, self.op, self.b, answer=written, group=self.group)

    def _expected(self, template: str, answer: int | None) -> Number:
        return as_template(template).expected(self.a, self.b, self.answer if answer is None else answer)


def problem_in(text: str, template: str) -> Problem | None:
    """The problem whose prompt `text` starts with, if there is one."""
    return next((problem for start, problem in _problems_in(text, template) if start == 0), None)


def last_prompt_in(text: str, template: str) -> tuple[Problem | Prompt, bool] | None:
    """The prompt that ends with the last problem in `text`, and whether only a number follows that problem.

    The positions are the last problem's, since in a few-shot prompt the earlier ones are examples. Returns None if the
    question itself does not fit the template.
    """
    if not (found := _problems_in(text, template)):
        return None
    start, problem = found[-1]
    own = problem.prompt(template)
    end = start + len(own.text)
    spans = {name: (start + lo, start + hi) for name, (lo, hi) in own.spans.items()}
    rest, opening = text[end:], own.text[: min(own.spans["a"][0], own.spans["b"][0])]
    if re.search(rf"\n{re.escape(opening)}[0-9]+ ?[-+x*] ?[0-9]+[\s=?]*\Z", rest):
        return None
    if str(own.answer).startswith(rest) or re.fullmatch(r" ?[-+]?[0-9]*", rest):
        return replace(own, text=text[:end], spans=spans) if start else problem, True
    if not re.match(r" ?[-+]?[0-9]", rest):  # as in a chat, where other tokens stand in the answer's place
        own = replace(own, answer=None, answer_spans={})
    return replace(own, text=text[:end], spans=spans), False


def _problems_in(text: str, template: str) -> list[tuple[int, Problem]]:
    found = []
    for start, *fields in as_template(template).matches(text):
        with suppress(InputError):  # its numbers are too long, or the template cannot show it
            problem = Problem(*fields)  # type: ignore[arg-type]
            if text.startswith(problem.prompt(template).text, start):
                found.append((start, problem))
    return found


def carry_or_borrow(problem: Problem, place: Place) -> int:
    return problem.borrow(place) if problem.op == "-" else problem.carry(place)
