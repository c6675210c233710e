"""The terms of the report, each explained once, beside the first text that has it."""

import re
import tomllib
from collections.abc import Iterable
from importlib.resources import files

from interp.studies.study import Study

TERMS = tomllib.loads(files("interp.report").joinpath("terms.toml").read_text(encoding="utf-8"))


class Glossary:
    """The toolkit's terms and the studies' own. It remembers which of them the page has explained so far."""

    def __init__(self, studies: Iterable[Study]) -> None:
        self._waiting = dict(TERMS)
        for study in studies:
            for term, meaning in study.terms.items():
                self._waiting[term] = {"found_by": rf"(?<!\w){re.escape(term)}", "means": meaning}

    def new_in(self, *texts: str) -> dict[str, str]:
        """The terms in these texts that have not been explained yet, with their meanings."""
        text = " ".join(texts)
        found = [term for term, entry in self._waiting.items() if re.search(entry["found_by"], text, re.IGNORECASE)]
        return {term: self._waiting.pop(term)["means"] for term in found}
