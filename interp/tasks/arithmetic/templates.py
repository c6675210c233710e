"""Templates, which write a problem as a `Prompt` with a name for each operand, digit and slot."""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from interp.errors import InputError
from interp.names import DEFAULT_TEMPLATE
from interp.tasks.arithmetic.notation import Notation
from interp.tasks.prompts import Prompt, Span, parse_fields

if TYPE_CHECKING:
    from interp.tasks.arithmetic.problem import Problem

_OTHER_OPERATORS = {"-": ("-",), "minus": ("-",), "x": ("x", "*"), "*": ("x", "*"), "times": ("x", "*")}
"""What a template can show, by what stands between its operands. With anything else there, it shows sums."""


@dataclass(frozen=True)
class _Piece:
    """Literal text, and the field after it if there is one."""

    literal: str
    field: str | None
    notation: Notation = Notation()  # noqa: RUF009 (it is frozen)


class Template:
    """A format string with `{a}` and `{b}`, and optionally `{op}` and, after them, `{answer}`.

    Without `{op}`, a `+` between the operands stands for any operator. If an operand occurs twice, as in a
    question that is then restated, its name refers to the later one. The prompt ends where `{answer}` begins,
    and any text after that field ends the answer.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.answer = Notation()
        # The answer follows a space, unless the template ends like `= ` or `2=`.
        self.gap = "" if re.search(r"(\s|\S=)\Z", text) else " "
        self._after_answer = ""
        self._operators: tuple[str, ...] = ("+",)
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
            if between_operands:
                self._operators = _OTHER_OPERATORS.get(piece.literal.strip(), self._operators)
            self._pieces.append(piece)

        self._notations = {piece.field: piece.notation for piece in self._pieces} | {"answer": self.answer}
        for name in ("a", "b"):
            if name not in self._notations:
                raise InputError(f"template {text!r} has no {{{name}}}. An example: {DEFAULT_TEMPLATE!r}.")

    def _parse(self) -> list[_Piece]:
        pieces = []
        for literal, name, spec, conversion in parse_fields(self.text):
            if name not in (None, "a", "b", "op", "answer") or conversion or (spec and name == "op"):
                raise InputError(
                    f"template {self.text!r} may hold only the fields {{a}}, {{b}}, {{op}} and {{answer}}."
                )
            pieces.append(_Piece(literal, name, Notation.parse(spec or "")))
        return pieces

    def render(self, problem: "Problem", answer: int | None = None) -> Prompt:
        """The problem's prompt, with its true answer or with another."""
        if "op" not in self._notations and problem.op not in self._operators:
            raise InputError(f"template {self.text!r} cannot show {problem}: put {{op}} in it.")
        text, spans = self._question(problem)
        if problem.op == "-" and spans["b"] < spans["a"] and "op" in spans and spans["b"] < spans["op"] < spans["a"]:
            raise InputError(f"template {self.text!r} cannot show {problem}: it would read as b minus a.")
        answer = problem.answer if answer is None else answer
        written = self.answer.write(answer)
        if 0 < self.answer.width < len(written):
            raise InputError(f"template {self.text!r} cannot show {problem}: its answer {written} is too wide.")
        return Prompt(
            text,
            spans,
            answer=self.gap + written + self._after_answer,
            answer_spans=self.answer.spans(answer, len(self.gap)),
            open_ended=not self.answer.width,
            group=problem.group,
        )

    def _question(self, problem: "Problem") -> tuple[str, dict[str, Span]]:
        text = ""
        spans: dict[str, Span] = {}
        for piece in self._pieces:
            text += piece.literal
            start = len(text)
            if piece.field == "op":
                text += problem.op
                spans["op"] = start, len(text)
            elif piece.field:
                operand = getattr(problem, piece.field)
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

    def match(self, text: str) -> tuple[int, int, str] | None:
        """The operands and the operator that stand in the fields' places at the start of `text`."""
        patterns = {"op": r"([-+x*])", "a": r"(\+?[0-9]{1,21})", "b": r"(\+?[0-9]{1,21})", None: ""}
        match = re.match("".join(re.escape(piece.literal) + patterns[piece.field] for piece in self._pieces), text)
        if not match:
            return None
        op, operands = self._operators[0], {}
        for piece, written in zip((piece for piece in self._pieces if piece.field), match.groups(), strict=True):
            if piece.field == "op":
                op = written
            else:
                operands[piece.field] = piece.notation.read(written)
        a, b = operands["a"], operands["b"]
        return None if a is None or b is None else (a, b, op)


as_template = functools.lru_cache(maxsize=64)(Template)
"""A template is asked for once for every problem."""
