"""The report's list of tested sums, in which a reader can look up what the model wrote."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd

from interp.results.result import Result
from interp.studies.tested import COLUMNS, TESTED_SUMS

MOST_ROWS, _LONGEST_PROMPT = 5_000, 60


class Lookup(NamedTuple):
    rows: list[dict[str, Any]]
    n_left_out: int


def lookup(results: Iterable[Result]) -> Lookup:
    """Every study's table of tested sums, with the edited ones first. A long prompt is cut down to its end."""
    found = [
        result.tables[TESTED_SUMS] for result in results if set(COLUMNS) <= set(result.tables.get(TESTED_SUMS, ()))
    ]
    if not found:
        return Lookup([], 0)
    table = pd.concat(found)[list(COLUMNS)].sort_values("edit", key=lambda edit: edit == "none", kind="stable")
    rows = [{str(name): value for name, value in row.items()} for row in table.head(MOST_ROWS).to_dict("records")]
    for row in rows:
        if len(prompt := str(row["prompt"])) > _LONGEST_PROMPT:
            row["prompt"] = f"\N{HORIZONTAL ELLIPSIS}{prompt[-_LONGEST_PROMPT:]}"
    return Lookup(rows, len(table) - len(rows))
