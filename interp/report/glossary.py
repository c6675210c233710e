"""The terms of the report, each explained once, beside the first text that has it."""

import re
import tomllib
from importlib.resources import files

TERMS = tomllib.loads(files("interp.report").joinpath("terms.toml").read_text(encoding="utf-8"))


class Glossary:
    """Remembers what the page has explained so far."""

    def __init__(self) -> None:
        self._waiting = dict(TERMS)

    def new_in(self, *texts: str) -> dict[str, str]:
        """The terms in these texts that have not been explained yet, with their meanings."""
        text = " ".join(texts)
        found = [term for term, entry in self._waiting.items() if re.search(entry["found_by"], text, re.IGNORECASE)]
        return {term: self._waiting.pop(term)["means"] for term in found}
