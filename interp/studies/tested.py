"""The table `tested-sums`, in which the report lets a reader look up any sum that a study tested."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

import interp

TESTED_SUMS = "tested-sums"
COLUMNS = ("problem", "prompt", "own_answer", "edit", "predicted", "written", "as_predicted")


class Tested(NamedTuple):
    problem: interp.Problem
    own_answer: int | None
    """What the unedited model writes, or None if it writes no number."""
    edit: str = ""
    predicted: int | None = None
    """What the edit should make it write."""
    written: int | str | None = None


def tested_sums(settings: interp.Settings, trials: Iterable[Tested]) -> pd.DataFrame:
    """Without an edit, `as_predicted` is whether the model's own answer is right."""
    rows = []
    for one in trials:
        predicted, written = (one.predicted, one.written) if one.edit else (one.problem.answer, one.own_answer)
        row = {"problem": str(one.problem), "prompt": one.problem.prompt(settings.template).text}
        row |= {"own_answer": _text(one.own_answer), "edit": one.edit or "none", "predicted": _text(predicted)}
        rows.append(row | {"written": _text(written), "as_predicted": _text(written) == _text(predicted)})
    return pd.DataFrame(rows)


def _text(number: int | str | None) -> str:
    return "no number" if number in (None, "") else str(number)
