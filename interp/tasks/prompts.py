"""Text with named character spans, and the templates that turn a problem into it."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field

from interp.errors import InputError
from interp.tasks.arithmetic.problem import MAX_DIGITS, OPERATORS, PLACES, Problem

DEFAULT_TEMPLATE = "Calculate: {a}+{b} = "

Span = tuple[int, int]


@dataclass(frozen=True)
class Prompt:
    """Text whose parts have names. The `target` is the whole text unless a span says otherwise."""

    text: str
    spans: Mapping[str, Span] = field(default_factory=dict, hash=False)

    @classmethod
    def marked(cls, pattern: str, item: object = None) -> "Prompt":
        """Read the paper's notation: brackets mark the target, and `%d` or `%s` stands for `item`.

        `Prompt.marked("%d + 1 [=]", 7)` is the text `7 + 1 =` with the target `=`.
        Write `\\[` and `\\]` for brackets that belong to the text.
        """
        pieces = re.split(r"(?<!\\)([\[\]])", pattern)
        if pieces[1::2] != ["[", "]"] or not pieces[2].strip():
            raise InputError(f"{pattern!r} must mark one target in brackets, as in '1 + [%d]'.")
        parts = [re.sub(r"\\([\[\]])", r"\1", piece) for piece in pieces[::2]]
        if item is not None:
            if not re.search("%[ds]", pattern):
                raise InputError(f"{pattern!r} has no %d to stand for the item, as in '1 + [%d]'.")
            parts = [re.sub("%[ds]", lambda _: str(item), part) for part in parts]
        before, target, after = parts
        return cls(before + target + after, {"target": (len(before), len(before) + len(target))})


def digit_spans(name: str, number: int, end: int) -> dict[str, Span]:
    """The spans of a number that ends at character `end`, and of each of its digits."""
    places = PLACES[: len(str(abs(number)))]
    digits = {f"{name}.{place}": (end - i - 1, end - i) for i, place in enumerate(places)}
    return {name: (end - len(str(number)), end), **digits}


class Template:
    """A format string with `{a}` and `{b}`, and optionally `{op}`.

    Without `{op}`, a `+` between the operands stands for the operator. If an operand occurs twice,
    as in a question that is then restated, its name refers to the later one.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"template {text!r}: {error}. Write {{{{ and }}}} for literal braces.") from error
        self._parts: list[tuple[str, str | None]] = []  # literal text, then the field after it
        for literal, name, spec, conversion in parsed:
            if name not in (None, "a", "b", "op") or spec or conversion:
                raise InputError(f"template {text!r} may hold only the fields {{a}}, {{b}} and {{op}}.")
            between = self._parts and {self._parts[-1][1], name} == {"a", "b"}
            if between and literal.count("+") == 1:
                before, literal = literal.split("+")
                self._parts.append((before, "op"))
            self._parts.append((literal, name))
        self._fields = {name for _, name in self._parts}
        for name in ("a", "b"):
            if name not in self._fields:
                raise InputError(f"template {text!r} has no {{{name}}}. An example: {DEFAULT_TEMPLATE!r}.")

    @property
    def gap(self) -> str:
        """What stands between the prompt and its answer: a space, unless it ends like `= ` or `2=`."""
        return "" if re.search(r"(\s|\S=)\Z", self.text) else " "

    def render(self, problem: Problem) -> Prompt:
        if problem.op != "+" and "op" not in self._fields:
            raise InputError(f"template {self.text!r} cannot show {problem}: put {{op}} in it.")
        text = ""
        spans: dict[str, Span] = {}
        for literal, name in self._parts:
            text += literal + (str(getattr(problem, name)) if name else "")
            if name == "op":
                spans["op"] = (len(text) - 1, len(text))
            elif name:
                spans |= digit_spans(name, getattr(problem, name), len(text))
        first, second = sorted((spans["a"], spans["b"]))
        if "op" not in spans and (word := re.compile(r"\S(.*\S)?").search(text, first[1], second[0])):
            spans["op"] = word.span()
        if (equals := text.rfind("=", second[1])) >= 0:
            spans["equals"] = (equals, equals + 1)
        return Prompt(text, spans)

    def parse(self, text: str) -> Problem | None:
        """The problem whose prompt `text` starts with, if there is one."""
        operators = re.escape("".join(OPERATORS))
        groups = {"op": f"([{operators}])", None: ""}
        number = f"([0-9]{{1,{MAX_DIGITS}}})"
        match = re.match("".join(re.escape(lit) + groups.get(name, number) for lit, name in self._parts), text)
        if not match:
            return None
        found = dict(zip((name for _, name in self._parts if name), match.groups(), strict=True))
        problem = Problem(int(found["a"]), int(found["b"]), found.get("op", "+"))
        return problem if text.startswith(self.render(problem).text) else None
