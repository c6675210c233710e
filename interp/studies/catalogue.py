"""The built-in studies by name. This module imports none of them, so `interp list` is quick."""

import importlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from interp.core.errors import check_choice
from interp.studies.study import Study

CATALOGUE = {
    "orderliness": ("number_line.orderliness", "How well numbers keep their order at each layer"),
    "number-line": ("number_line.picture", "A picture of the numbers at their most orderly layer"),
    "context": ("number_line.context", "What a context does to orderliness"),
    "next-token": ("number_line.next_token", "Whether late layers order tokens by what comes next"),
    "geometry": ("geometry.shapes", "Whether numbers lie on a line, on circles or on a helix"),
    "geometry-swap": ("geometry.swap", "Whether the model reads that line, or those circles, at a number's last token"),
    "accuracy": ("addition.accuracy", "How often the model adds correctly, by length and by carries"),
    "structure": ("addition.structure", "Where a+b, b+a and a+a can be told apart"),
    "sums": ("addition.sums", "Where the exact sum can be read"),
    "carry": ("addition.carry", "Where each carry can be read"),
    "digits": ("addition.digits", "Where each digit of the answer can be read"),
    "transfer": ("addition.transfer", "Whether a digit probe for addition reads other operations"),
    "lens": ("addition.lens", "Where the answer surfaces in the logit lens"),
    "stages": ("addition.stages", "The order in which those signals appear"),
    "patching": ("components.patching", "Which layers and positions decide the answer"),
    "carry-swap": ("swaps.carry", "Whether swapping one direction moves the carry"),
    "borrow-swap": ("swaps.borrow", "The same for the borrow, and whether the carry's direction moves it"),
    "digit-swap": ("swaps.digits", "Whether it uses operand and result digits"),
    "answer-code": ("answer_code.study", "How the answer is held, and whether a new digit can be written into it"),
    "ablation": ("components.ablation", "What breaks when a feature or a component is removed"),
    "heads": ("components.heads", "The heads and MLPs that bring the carry, or its digits, to the answer"),
    "circuit": ("components.circuit", "The route of a carrying column's digits: its main head and its neurons"),
    "neurons": ("neurons.study", "The MLP neurons that the answer needs, and the rules that they follow"),
    "mechanism": ("mechanism.study", "Which rival algorithm, or which kind of carry, fits the interventions"),
    "errors": ("errors.study", "Why answers go wrong, and what fixes them"),
}
"""Each built-in study's name, its module under `interp.studies`, and its title."""

STUDIES = {name: title for name, (_, title) in CATALOGUE.items()}

MINUTES = {
    "orderliness": 0.1,
    "number-line": 0.2,
    "context": 0.8,
    "next-token": 2.9,
    "geometry": 0.3,
    "geometry-swap": 0.9,
    "accuracy": 0.4,
    "structure": 0.5,
    "sums": 1.1,
    "carry": 0.4,
    "digits": 0.6,
    "transfer": 0.5,
    "lens": 0.3,
    "stages": 0.1,
    "patching": 0.6,
    "carry-swap": 2.8,
    "borrow-swap": 2.7,
    "digit-swap": 5.5,
    "answer-code": 0.8,
    "ablation": 13.0,
    "heads": 1.1,
    "circuit": 1.4,
    "neurons": 4.2,
    "mechanism": 1.0,
    "errors": 0.4,
}
"""Measured on the default model and 2 CPU cores, with earlier studies of the run sharing their work."""

BY_DIGIT = ("orderliness", "carry-swap", "mechanism", "errors")
"""The studies that answer the report's four questions for a model that writes an answer in several tokens."""
BY_TOKEN = ("orderliness", "answer-code", "mechanism", "errors")
"""The same for a model that writes an answer as one token."""
MAIN = tuple(name for name in CATALOGUE if name in BY_DIGIT + BY_TOKEN)
"""The studies of a run that names none. One model gets those for its kind, and several get all, to be compared."""
_MAIN_FOR_OTHER_OPERATIONS = ("orderliness", "lens", "patching", "answer-code")

ON_ITEMS = ("orderliness", "number-line", "context", "next-token", "geometry")
"""The studies of a list of items. They set no problems, so neither the operation nor the template matters to them."""

_ON_ANY_OPERATION = ("accuracy", "digits", "lens", "patching", "answer-code")

StudyLike = str | os.PathLike[str] | Callable[..., Any]


def built_in(name: str) -> Study:
    module, title = CATALOGUE[check_choice("study", name, CATALOGUE)]
    return replace(importlib.import_module(f"interp.studies.{module}").run, title=title)


def takes_operation(name: str, op: str) -> bool:
    return op == "+" or name in (*ON_ITEMS, *_ON_ANY_OPERATION) or (name, op) == ("borrow-swap", "-")


def expand(studies: Iterable[StudyLike] | StudyLike, op: str = "+") -> list[StudyLike]:
    """List the studies to run: the default ones if none is given, and every one for `all`. Refuse an unknown name."""
    listed: list[StudyLike] = []
    default = MAIN if op == "+" else _MAIN_FOR_OTHER_OPERATIONS
    for study in [studies] if isinstance(studies, str | os.PathLike) or callable(studies) else list(studies) or default:
        study = os.fspath(study) if isinstance(study, os.PathLike) else study
        if not callable(study) and not re.search(r"\.py(:\w+)?$", str(study)):
            check_choice("study", study, [*STUDIES, "all"])
        listed += STUDIES if study == "all" else [study]
    return list(dict.fromkeys(listed))
