"""Users' files of problems, ordered lists and contexts, as editors, spreadsheets and pandas really save them.

What can be read in only one way is read. What cannot is refused with its line number.
"""

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list
from interp.core.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.files.layouts import problems_in
from interp.tasks.files.lists import read_column
from interp.tasks.files.tabular import at
from interp.tasks.prompts import Prompt
from interp.tasks.sequences import sequence


@checked
def read_problems(path: PathLike) -> list[Problem]:
    """Read a table or JSON with two operands or a question in each row, or lines like `123 + 456`.

    Args:
        path: The file.
    """
    return as_list(f"problems in {path}", problems_in(path))


@checked
def read_items(path: PathLike) -> tuple[str, ...]:
    """Read an ordered list: one item a line, a table's column `item`, or a JSON list.

    Args:
        path: The file.
    """
    items = [row.cells[0] for row in read_column(path, "item")]
    with at(path):
        return sequence(items)


@checked
def read_contexts(path: PathLike) -> dict[str, str]:
    """Read contexts such as `It costs [%d]`: one a line, a table's column `context`, or a JSON list.

    Args:
        path: The file. The contexts are keyed by a column `name` if it has one, and otherwise by their text.
    """
    contexts: dict[str, str] = {}
    for row in as_list(f"contexts in {path}", read_column(path, "context")):
        text, name = row.cells[0], row.cells[-1]
        with at(path, row):
            Prompt.marked(text, 0)
            if contexts.setdefault(name, text) != text:
                raise InputError(f"two contexts are named {name!r}.")
    return contexts
