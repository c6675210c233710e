"""What the user asks to have explained. This needs no model, so that the command can refuse a slip at once."""

import re
from typing import Any

from interp.core.errors import InputError
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.files.problems import read_question
from interp.tasks.prompts import AnyPrompt, Prompt

_NUMBER = r"\s*(?:[0-9]+|[0-9]{1,3}(?:,[0-9]{3})+)\s*"
_BARE_PROBLEM = re.compile(rf"{_NUMBER}[-+x*\N{{MULTIPLICATION SIGN}}\N{{MINUS SIGN}}]{_NUMBER}=?\s*")


def as_question(prompt: AnyPrompt, against: Any) -> tuple[AnyPrompt, Any]:
    """Read bare text such as `286+151` as a problem, and a problem's other answer as a number.

    Other text is fed as it is, but only with `against`, so that a mistyped sum is not explained as a text.
    """
    if isinstance(prompt, str):
        if _BARE_PROBLEM.fullmatch(prompt):
            prompt = read_question(prompt)
        elif against is None:
            raise InputError(
                f"cannot read {prompt[:60]!r} as a sum. Write two whole numbers with +, - or x, as in 286+151. For "
                "other text, give its answer or another to set it against."
            )
        else:
            prompt = Prompt(prompt)
    if isinstance(prompt, Problem) and isinstance(against, str):
        if not re.fullmatch(r"\s*-?[0-9]{1,40}\s*", against):
            raise InputError(f"a problem's answer is set against a whole number, not {against!r}.")
        against = int(against)
    return prompt, against
