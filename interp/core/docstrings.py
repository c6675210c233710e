"""The `Args:` section of a docstring, which is the one place where an argument is explained."""

import inspect
import re


def explained_arguments(documented: object) -> dict[str, str]:
    """Map each name under `Args:` to its explanation, joined into one line."""
    section = (inspect.getdoc(documented) or "").partition("Args:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def inherit_arguments(subclass: type, parent: type) -> None:
    """Append the parent's `Args:` entries to the subclass's docstring, so that `help` shows every argument."""
    own = inspect.cleandoc(subclass.__doc__ or "")
    inherited = (inspect.getdoc(parent) or "").partition("Args:\n")[2]
    subclass.__doc__ = f"{own}\n{inherited}" if "Args:" in own else f"{own}\n\nArgs:\n{inherited}"
