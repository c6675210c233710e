"""Templates, which write a problem as a `Prompt` with a name for each operand, digit and answer position."""

import functools
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from interp.core.errors import InputError
from interp.core.names import DEFAULT_TEMPLATE
from interp.tasks.arithmetic.notation import Notation
from interp.tasks.arithmetic.wording import OTHER, hints_at_other_than_a_sum, wording
from interp.tasks.prompts import Prompt, Span, parse_fields
from interp.tasks.replies import Number

_OPERATORS = "+", "-", "x", "*"

_used: ContextVar[set[str] | None] = ContextVar("templates used", default=None)


@dataclass(frozen=True)
class _Piece:
    """Literal text, and the field after it if there is one."""

    literal: str
    field: str | None
    notation: Notation = Notation()  # noqa: RUF009 (it is frozen)


class Template:
    """A format string with `{a}` and `{b}`, and optionally `{op}` and, after them, `{answer}`.

    Without `{op}`, a `+` between the operands stands for any operator. Other wording, such as `minus`, fits only the
    operation that it names. If an operand occurs twice, as in a restated question, its position is the later one. The
    prompt ends where `{answer}` begins, and any text after that field ends the answer. `{sum}` in place of `{answer}`
    says that wording which names no known operation asks for the sum.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.answer = Notation()
        # The answer follows a space, unless the template ends like `= ` or `2=`.
        self.gap = "" if re.search(r"(\s|\S=)\Z", text) else " "
        self._after_answer = ""
        self._pieces: list[_Piece] = []

        pieces = self._parse()
        for i, piece in enumerate(pieces):
            if piece.field == "answer":
                if any(later.field for later in pieces[i + 1 :]):
                    raise InputError(f"template {text!r} has a field after {{answer}}, which must be the last.")
                self._pieces.append(_Piece(piece.literal, None))
                self.answer, self.gap = piece.notation, ""
                self._after_answer = "".join(later.literal for later in pieces[i + 1 :])
                break
            between_operands = i > 0 and {pieces[i - 1].field, piece.field} == {"a", "b"}
            if between_operands and piece.literal.count("+") == 1:
                before, after = piece.literal.split("+")
                self._pieces += [_Piece(before, "op"), _Piece(after, piece.field, piece.notation)]
                continue
            self._pieces.append(piece)

        self._notations = {piece.field: piece.notation for piece in self._pieces} | {"answer": self.answer}
        for name in ("a", "b"):
            if name not in self._notations:
                raise InputError(f"template {text!r} has no {{{name}}}. An example: {DEFAULT_TEMPLATE!r}.")
        self._operators, self._is_worded = self._read_wording()
        if any(name == "sum" for _, name, _, _ in parse_fields(text)):
            self._operators, self._is_worded = ["+"] if "+" in self._operators or not self._is_worded else [], True

    def _read_wording(self) -> tuple[list[str], bool]:
        """The operators that fit every statement of the problem in the template, and whether any is named at all."""
        operators, is_worded = list(_OPERATORS), False
        marks = {"a": "\0a\0", "b": "\0b\0", "op": "\1", None: ""}
        parts = "".join(piece.literal + marks[piece.field] for piece in self._pieces).split("\0")
        for i in range(1, len(parts) - 3, 4):
            before, first, between, second, after = parts[i - 1 : i + 4]
            has_field = "\1" in before + between + after
            has_third_term = i + 4 < len(parts) and re.fullmatch(r"[\s()]*[-+*/x\x01][\s()]*", after)
            if has_third_term or ("\1" in between and re.search(r"[-0-9*/=^]|\bx\b", between)):
                return [], True
            asked = wording(before.replace("\1", ""), "+" if has_field else between, after.replace("\1", ""))
            if first == second or asked is None:
                continue
            is_worded = True
            shown = _OPERATORS if has_field and asked.op != OTHER else {"x": "x*", "*": "x*"}.get(asked.op, [asked.op])
            in_order = (first == "a") != asked.swapped
            operators = [op for op in operators if op in shown and (in_order or op != "-")]
        if is_worded:
            return operators, True
        return [] if hints_at_other_than_a_sum("".join(piece.literal for piece in self._pieces)) else ["+"], False

    def _parse(self) -> list[_Piece]:
        pieces = []
        for literal, name, spec, conversion in parse_fields(self.text):
            if name not in (None, "a", "b", "op", "answer", "sum") or conversion or (spec and name == "op"):
                raise InputError(
                    f"template {self.text!r} may hold only the fields {{a}}, {{b}}, {{op}}, and {{answer}} or {{sum}}."
                )
            pieces.append(_Piece(literal, "answer" if name == "sum" else name, Notation.parse(spec or "")))
        return pieces

    def render(self, a: int, op: str, b: int, *, answer: int, group: Hashable) -> Prompt:
        """The prompt that asks for `a op b`, with `answer` as its answer."""
        if op not in self._operators:
            raise InputError(
                f"template {self.text!r} cannot show {a}{op}{b}: it would ask for something else, such as another "
                "operation or b minus a. Write it with {a}{op}{b}."
            )
        if not self._is_worded:
            raise InputError(
                f"template {self.text!r} names no operation that interp knows, so its answer is unknown. If it asks "
                "for the sum, put {sum} where the answer goes, as in '{a} más {b} es {sum}'."
            )
        if (used := _used.get()) is not None:
            used.add(self.text)
        text, spans = self._question(op, {"a": a, "b": b})
        written = self.answer.write(answer)
        if 0 < self.answer.width < len(written):
            raise InputError(f"template {self.text!r} cannot show {a}{op}{b}: its answer {written} is too wide.")
        return Prompt(
            text,
            spans,
            answer=self.gap + written + self._after_answer,
            answer_spans=self.answer.spans(answer, len(self.gap)),
            open_ended=not self.answer.width,
            group=group,
        )

    def expected(self, a: int, b: int, answer: int) -> Number:
        """The rule by which a reply to a problem with these operands is judged."""
        return self.answer.expected(answer, (a, b), self._after_answer)

    def _question(self, op: str, operands: dict[str, int]) -> tuple[str, dict[str, Span]]:
        text = ""
        spans: dict[str, Span] = {}
        for piece in self._pieces:
            text += piece.literal
            start = len(text)
            if piece.field == "op":
                text += op
                spans["op"] = start, len(text)
            elif piece.field:
                operand = operands[piece.field]
                text += piece.notation.write(operand)
                spans[piece.field] = start, len(text)
                spans |= {f"{piece.field}.{part}": span for part, span in piece.notation.spans(operand, start).items()}
        first, second = sorted((spans["a"], spans["b"]))
        if "op" not in spans and (word := re.compile(r"\S(.*\S)?").search(text, first[1], second[0])):
            spans["op"] = word.span()
        if (equals := text.rfind("=", second[1])) >= 0:
            spans["equals"] = equals, equals + 1
        return text, spans

    def digits_written(self, field: str, number: int) -> int:
        """How many digits a number has as `a`, `b` or the `answer`, its padding included."""
        return len(self._notations[field].write(number).lstrip("+-"))

    def matches(self, text: str) -> Iterator[tuple[int, int, int, str]]:
        """Each match of the template in `text`: its start, its two operands and its operator."""
        number = r"(\+?[0-9]{1,21})"
        patterns = {"op": r"([-+x*])", "a": number, "b": number, None: ""}
        fields = [piece for piece in self._pieces if piece.field]
        for match in re.finditer("".join(re.escape(p.literal) + patterns[p.field] for p in self._pieces), text):
            op, operands = next(iter(self._operators), "+"), {}
            for piece, written in zip(fields, match.groups(), strict=True):
                if piece.field == "op":
                    op = written
                else:
                    operands[piece.field] = piece.notation.read(written)
            a, b = operands["a"], operands["b"]
            if a is not None and b is not None:
                yield match.start(), a, b, op


@contextmanager
def templates_used() -> Iterator[set[str]]:
    """Collect the templates that write a problem inside the block."""
    outer, used = _used.get(), set[str]()
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)
        if outer is not None:
            outer |= used


def as_template(text: str) -> Template:
    if not isinstance(text, str):
        raise InputError(f"a template is text, such as {DEFAULT_TEMPLATE!r}, not {text!r}.")
    return _parsed(text)


_parsed = functools.lru_cache(maxsize=64)(Template)
"""Parsing is cached, since a template is looked up for every problem."""
