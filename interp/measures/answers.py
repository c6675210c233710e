"""`answers`: the number that a model writes for each problem."""

from collections.abc import Iterable
from typing import Unpack

from interp.arguments import also_called, checked
from interp.engine.decoding import greedy, text_after
from interp.engine.model import Model
from interp.engine.positions import Format
from interp.engine.tokens import encode
from interp.errors import as_list
from interp.names import DEFAULT_TEMPLATE
from interp.tasks.arithmetic.notation import Notation
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.templates import as_template

_SPARE_TOKENS = 4


@also_called("problems", "prompts")
@checked
def answers(model: Model, problems: Iterable[Problem], **format: Unpack[Format]) -> list[int | None]:
    """The whole number that the model writes first for each problem, or None if it writes something else.

    Decoding goes on until the number ends, so neither 578 nor 5790 passes for 579. It is read as the template
    writes answers: padded, signed or reversed. For prompts of another task, use `generate` or `solves`.

    Args:
        model: The model.
        problems: The problems.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_list("problems", problems, Problem)
    notation = answer_notation(format)
    encoded = encode(model, listed, **format)
    budgets = [len(notation.write(problem.answer)) + _SPARE_TOKENS for problem in listed]
    written = greedy(model, encoded, budgets, notation.has_ended)
    return [notation.read(text_after(model, prompt, tokens)) for prompt, tokens in zip(encoded, written, strict=True)]


def answer_notation(format: Format) -> Notation:
    return as_template(format.get("template", DEFAULT_TEMPLATE)).answer
