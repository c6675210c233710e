"""The settings that every study takes. The command line makes its flags from these fields and their docstring."""

import os
import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_origin

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, as_ordered, check_choice, check_count
from interp.core.names import DEFAULT_TEMPLATE, ProjectionMethod, Recipe
from interp.core.storage import PathLike
from interp.tasks.arithmetic.problem import Operator, Problem
from interp.tasks.arithmetic.templates import Template
from interp.tasks.files.lists import read_contexts, read_items
from interp.tasks.files.problems import read_problems
from interp.tasks.prompts import Prompt
from interp.tasks.sequences import CONTEXTS, sequence

DEFAULT_ITEMS = "0..200"
_DEEPEST_LAYER = 10_000
_COLUMN_OF = {"problem_columns": "problems", "item_column": "items", "context_column": "contexts"}

CHOICE = "prompt_choice"
"""The key in a result's `meta` under which a run records how it chose the prompt."""

Preset = Literal["quick", "paper"]


class _Unspecified(str):
    """The default template. It reads as the paper's, and unlike a flag it survives `dataclasses.replace`."""


@checked
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a study. Every value is checked, and every file is read, when the settings are made.

    Every setting but `cache` is a flag of `interp run`. In Python, a list may be given in place of a file.

    Args:
        preset: `quick` fits a laptop. `paper` has the papers' sizes, and more pairs in the causal studies.
        seed: Seeds the data, and is the first of the probes' seeds.
        probe_seeds: How many splits each probe is fitted on.
        n: The number of problems in each data set, in place of the preset's. From your own problems, it takes a
            seeded random sample.
        pairs: The number of test pairs in each causal test, in place of the preset's. Fewer than 24 makes a quick
            trial, which also fits on fewer problems.
        layers: The layers to study, such as 0,4,20-26. By default, all of them.
        op: The operation, for the studies that take any: `accuracy`, `digits`, `lens`, `patching` and `answer-code`.
            The studies about addition are skipped for another. `x` and `*` both multiply, and are shown as given.
        template: How a problem is written, with {a} and {b}. A format such as {a:03}+{b:03}={answer:04:reversed}
            pads and reverses numbers. By default it is the addition paper's, which `run` replaces if the model does
            clearly better with another.
        chat: Send prompts through the tokenizer's chat template.
        bos: Whether prompts start with the BOS token. By default, the checkpoint's tokenizer decides.
        problems: A file of your own problems, in place of the sampled sums: CSV, TSV, JSON or lines like 12 + 34.
            The studies `structure` and `sums` make their own problems, and ignore it.
        problem_columns: The column of questions in the file of problems, or the two columns of operands and
            optionally the operator's, such as left,right. By default, they are found by their usual names.
        items: The ordered list for `geometry` and the number-line studies: a file, or a list such as -1..1:0.1,
            words:0..99 or months.
        item_column: The column to read in the file of items. By default, `item` or the only column of text.
        contexts: A file of contexts such as `It costs [%d]`, in place of the number-line paper's eight.
        context_column: The column to read in the file of contexts. By default, `context` or the only column with
            brackets.
        projection: How `number-line` draws the items on a plane.
        recipe: How probes are trained: until they have `converged`, or by the `paper`'s 10 epochs of Adam.
        solved_only: In `sums`, keep only the problems that the model solves, as the paper's code does.
        raw_lens: In `lens`, leave out the final norm, as the paper's formula does.
        cache: An `interp.Cache` or a folder. It changes no result.
    """

    preset: Preset = "quick"
    seed: int = 42
    probe_seeds: int = 5
    n: int | None = None
    pairs: int | None = None
    layers: Iterable[int] | None = None
    op: Operator = "+"
    template: str = _Unspecified(DEFAULT_TEMPLATE)
    chat: bool = False
    bos: bool | None = None
    problems: PathLike | Iterable[Problem] | None = None
    problem_columns: str | None = None
    items: PathLike | Iterable[object] = DEFAULT_ITEMS
    item_column: str | None = None
    contexts: PathLike | Mapping[str, str] | Iterable[str] | None = None
    context_column: str | None = None
    projection: ProjectionMethod = "tsne"
    recipe: Recipe = "converged"
    solved_only: bool = False
    raw_lens: bool = False
    cache: Any = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for setting in fields(self):
            if get_origin(setting.type) is Literal:
                check_choice(setting.name, getattr(self, setting.name), setting.type)
        check_count("seed", self.seed, limits.SEED - limits.PROBE_SEEDS, least=0)
        check_count("probe_seeds", self.probe_seeds, limits.PROBE_SEEDS)
        for name in ("n", "pairs"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), limits.PROMPTS)
        Template(self.template)
        if self.bos not in (None, True, False):
            raise InputError(f"bos must be True, False or None, not {self.bos!r}.")
        if self.layers is not None:
            given = _parse_layers(self.layers) if isinstance(self.layers, str) else as_list("layers", self.layers)
            layers = {check_count("a layer", layer, _DEEPEST_LAYER, least=0) for layer in given}
            object.__setattr__(self, "layers", tuple(sorted(layers)))
        for name in ("problems", "items", "contexts"):  # an iterator could be read only once
            if not isinstance(value := getattr(self, name), str | os.PathLike | Mapping | None):
                object.__setattr__(self, name, tuple((as_ordered if name == "items" else as_list)(name, value)))
        for column, source in _COLUMN_OF.items():
            if getattr(self, column) is not None and getattr(self, source) in (None, DEFAULT_ITEMS):
                raise InputError(f"{column} names a column of a file, so give that file as {source}.")
        vars(self).update(_problems=self._read_problems(), _items=self._read_items(), _contexts=self._read_contexts())

    @property
    def format(self) -> dict[str, Any]:
        """The keywords that say how prompts are written: `interp.capture(model, problems, **settings.format)`."""
        return {"template": str(self.template), "chat": self.chat, "bos": self.bos}

    @property
    def has_template(self) -> bool:
        """True if a template was given, so that `run` does not choose one."""
        return not isinstance(self.template, _Unspecified)

    @property
    def operators(self) -> tuple[str, ...]:
        """The signs of `op`, of which multiplication has two."""
        return ("x", "*") if self.op in ("x", "*") else (self.op,)

    @property
    def probing(self) -> dict[str, Any]:
        """The keywords for `interp.fit_probes`."""
        return {"seeds": range(self.seed, self.seed + self.probe_seeds), "recipe": self.recipe}

    @property
    def own_problems(self) -> list[Problem]:
        """The user's problems. The list is empty unless `problems` was given."""
        return list(vars(self)["_problems"])

    @property
    def item_texts(self) -> tuple[str, ...]:
        """The ordered list of items, as text."""
        return vars(self)["_items"]

    @property
    def context_patterns(self) -> dict[str, str]:
        """The contexts, by name."""
        return dict(vars(self)["_contexts"])

    @checked
    def sample(self, problems: Iterable[Problem]) -> list[Problem]:
        """All the problems or, if there are more than `n`, a seeded random sample of `n`, in the order given.

        The draw does not depend on that order, so a sorted file gives the same sample as a shuffled one.

        Args:
            problems: Some problems, such as `own_problems`.
        """
        listed = list(problems)
        if listed:
            as_list("problems", listed, Problem)
        if self.n is None or len(listed) <= self.n:
            return listed
        by_value = sorted(range(len(listed)), key=listed.__getitem__)
        return [listed[i] for i in sorted(random.Random(self.seed).sample(by_value, self.n))]

    def size(self, quick: int, paper: int) -> int:
        """How many problems to use: `n`, or else the preset's number.

        Args:
            quick: The number for the `quick` preset.
            paper: The number for the `paper` preset.
        """
        return self.n or self.by_preset(quick, paper)

    def by_preset(self, quick: int, paper: int) -> int:
        """The preset's number, whatever `n` is.

        Args:
            quick: The number for the `quick` preset.
            paper: The number for the `paper` preset.
        """
        return quick if self.preset == "quick" else paper

    def record(self) -> dict[str, Any]:
        """Everything that bears on a result, as JSON values. A file is recorded by what was read from it."""
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.compare and f.name not in _COLUMN_OF}
        return plain | {
            "template": str(self.template),
            "layers": self.layers and list(self.layers),
            "problems": [str(problem) for problem in self.own_problems] or None,
            "items": DEFAULT_ITEMS if self.item_texts == sequence(DEFAULT_ITEMS) else list(self.item_texts),
            "contexts": None if self.contexts is None else self.context_patterns,
        }

    def flags(self) -> list[str]:
        """The flags of `interp run` that give these settings. A list that was given in Python is shown as FILE."""
        words = []
        for f in fields(self):
            value, flag = getattr(self, f.name), "--" + f.name.replace("_", "-")
            if not f.compare or (value == f.default and not (f.name == "template" and self.has_template)):
                continue
            if isinstance(value, bool):
                words.append(flag if value else f"--no-{f.name}")
            elif f.name == "layers":
                words += [flag, ",".join(map(str, value))]
            else:
                words += [flag, "FILE" if isinstance(value, tuple | Mapping) else str(value)]
        return words

    def _read_problems(self) -> list[Problem]:
        if isinstance(self.problems, str | os.PathLike):
            return read_problems(self.problems, columns=self.problem_columns)
        return [] if self.problems is None else as_list("problems", self.problems, Problem)

    def _read_items(self) -> tuple[str, ...]:
        items = self.items
        if isinstance(items, os.PathLike) or (isinstance(items, str) and os.path.isfile(items)):  # noqa: PTH113
            return read_items(items, column=self.item_column)
        return sequence(items)

    def _read_contexts(self) -> dict[str, str]:
        if isinstance(self.contexts, str | os.PathLike):
            return read_contexts(self.contexts, column=self.context_column)
        given = CONTEXTS if self.contexts is None else self.contexts
        patterns = dict(given) if isinstance(given, Mapping) else {one: one for one in as_list("contexts", given, str)}
        for pattern in as_list("contexts", patterns.values(), str):
            Prompt.marked(pattern, 0)
        return patterns


def recorded_settings(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The `Settings.record` that a result was made with. One on no sums has no template, and 0.1.0's have no `op`."""
    saved = dict(meta.get("settings", {}))
    return saved | {"template": saved.get("template") or DEFAULT_TEMPLATE, "op": saved.get("op", "+")} if saved else {}


def requested_settings(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The `recorded_settings` as the user gave them, before the run chose a prompt."""
    return recorded_settings(meta) | meta.get(CHOICE, {}).get("asked", {})


def _parse_layers(text: str) -> list[int]:
    layers: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)):
            raise InputError(f"cannot read the layers {text!r}. Write them like 0,4,20-26.")
        first = int(match[1])
        last = check_count("a range's last layer", int(match[2] or first), _DEEPEST_LAYER, least=first)
        layers += range(first, last + 1)
    return layers
