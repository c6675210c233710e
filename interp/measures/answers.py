"""`answers`: the number that a model writes for each problem."""

from collections.abc import Iterable, Sequence
from typing import Unpack, cast

from interp.core.arguments import checked
from interp.core.errors import as_list
from interp.core.names import DEFAULT_TEMPLATE
from interp.engine.decoding import greedy
from interp.engine.scoring import longest_reply, reply_text
from interp.models.model import Model
from interp.tasks.arithmetic.notation import Notation
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.templates import as_template
from interp.tasks.replies import Number, Reading
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded, Format


@checked
def answers(model: Model, problems: Iterable[Problem], **format: Unpack[Format]) -> list[int | None]:
    """The whole number that the model gives as its answer to each problem, or None if it gives none.

    Decoding goes on until the number ends, so neither 578 nor 5790 passes for 579. A reply that restates the
    problem, as in `12 + 31 = 43`, is read at its result. The number is read as the template writes answers: padded,
    signed or reversed. For prompts of another task, use `generate` or `solves`.

    Args:
        model: The model.
        problems: The arithmetic problems to ask.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, as_list("problems", problems, Problem), **format)

    def read(i: int, reply: Sequence[int]) -> Reading | None:
        return number_rule(encoded[i]).read(*reply_text(model, encoded[i], reply))

    budgets = [longest_reply(model, prompt) for prompt in encoded]
    replies = greedy(model, encoded, budgets, lambda i, reply: read(i, reply) is not None, keep_end=True)
    return [cast(Reading, read(i, reply)).number for i, reply in enumerate(replies)]


def number_rule(problem: Encoded) -> Number:
    """The rule that reads a number from the reply to a `Problem`."""
    return cast(Number, problem.expected)


def answer_notation(format: Format) -> Notation:
    return as_template(format.get("template", DEFAULT_TEMPLATE)).answer
