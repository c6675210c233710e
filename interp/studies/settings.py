"""The settings that every study takes. Each is also a flag of `interp run`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from interp import limits
from interp.errors import InputError, as_list, check_choice, check_count
from interp.names import PROJECTIONS, RECIPES
from interp.storage import PathLike
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.files import read_contexts, read_items, read_problems
from interp.tasks.prompts import DEFAULT_TEMPLATE, Prompt, Template
from interp.tasks.sequences import CONTEXTS, sequence

DEFAULT_ITEMS = "0..200"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All is checked, and all files are read, when the settings are made."""

    preset: str = "quick"
    """`quick` fits a laptop. `paper` has the papers' sizes, and more pairs in the causal studies."""
    seed: int = 42
    """Seeds the data. Probes use the `probe_seeds` seeds that start here, so the default is the paper's 42 to 46."""
    probe_seeds: int = 5
    n: int | None = None
    """Problems in each data set, in place of the preset's number."""
    pairs: int | None = None
    """Test pairs in each causal test, in place of the preset's number."""
    layers: Iterable[int] | None = None
    template: str = DEFAULT_TEMPLATE
    chat: bool = False
    bos: bool | None = None
    problems: PathLike | Iterable[Problem] | None = None
    """A file or a list, in place of the sampled sums. `structure` and `sums` need their own, and ignore it."""
    items: PathLike | Iterable[object] = DEFAULT_ITEMS
    """The ordered list of the number-line studies: a file, or whatever `interp.sequence` takes."""
    contexts: PathLike | Mapping[str, str] | Iterable[str] | None = None
    """A file, or patterns such as `It costs [%d]`, in place of the paper's eight."""
    projection: str = "tsne"
    recipe: str = "converged"
    """How probes are trained: until they converge, or by the `paper`'s 10 epochs of Adam."""
    solved_only: bool = False
    """In `sums`, keep only the problems that the model solves, as the paper's code does."""
    raw_lens: bool = False
    """In `lens`, leave out the final norm, as the paper's formula does."""
    cache: Any = field(default=None, compare=False)
    """An `interp.Cache` or a folder. It changes no result."""

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, ("quick", "paper"))
        check_choice("projection", self.projection, PROJECTIONS)
        check_choice("recipe", self.recipe, RECIPES)
        check_count("seed", self.seed, limits.SEED - limits.PROBE_SEEDS, least=0)
        check_count("probe_seeds", self.probe_seeds, limits.PROBE_SEEDS)
        for name in ("n", "pairs"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), limits.PROMPTS)
        Template(self.template)
        if self.bos not in (None, True, False):
            raise InputError(f"bos must be True, False or None, not {self.bos!r}.")
        if self.layers is not None:
            layers = {check_count("a layer", layer, 10_000, least=0) for layer in as_list("layers", self.layers)}
            object.__setattr__(self, "layers", tuple(sorted(layers)))
        for name in ("problems", "items", "contexts"):  # an iterator could be read only once
            if not isinstance(value := getattr(self, name), str | os.PathLike | Mapping | None):
                object.__setattr__(self, name, tuple(as_list(name, value)))
        vars(self)["_read"] = self._read_problems(), self._read_items(), self._read_contexts()

    @property
    def format(self) -> dict[str, Any]:
        """The keywords that say how prompts are put: `interp.capture(model, problems, **settings.format)`."""
        return {"template": self.template, "chat": self.chat, "bos": self.bos}

    @property
    def probing(self) -> dict[str, Any]:
        """The keywords for `interp.fit_probes`."""
        return {"seeds": range(self.seed, self.seed + self.probe_seeds), "recipe": self.recipe}

    @property
    def own_problems(self) -> list[Problem]:
        """The user's problems, which is none unless `problems` was given."""
        return list(vars(self)["_read"][0])

    @property
    def item_texts(self) -> tuple[str, ...]:
        return vars(self)["_read"][1]

    @property
    def context_patterns(self) -> dict[str, str]:
        return dict(vars(self)["_read"][2])

    def size(self, quick: int, paper: int) -> int:
        """How many problems to use: `n`, or else the preset's number."""
        return self.n or self.by_preset(quick, paper)

    def by_preset(self, quick: int, paper: int) -> int:
        return quick if self.preset == "quick" else paper

    def record(self) -> dict[str, Any]:
        """Everything that bears on a result, as JSON values. A file is recorded by its content."""
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        return plain | {
            "layers": self.layers and list(self.layers),
            "problems": [str(problem) for problem in self.own_problems] or None,
            "items": DEFAULT_ITEMS if self.item_texts == sequence(DEFAULT_ITEMS) else list(self.item_texts),
            "contexts": None if self.contexts is None else self.context_patterns,
        }

    def flags(self) -> list[str]:
        """The flags of `interp run` that give these settings. A list from Python stands as FILE."""
        words = []
        for f in fields(self):
            value, flag = getattr(self, f.name), "--" + f.name.replace("_", "-")
            if not f.compare or value == f.default:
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
            return read_problems(self.problems)
        return [] if self.problems is None else as_list("problems", self.problems, Problem)

    def _read_items(self) -> tuple[str, ...]:
        items = self.items
        if isinstance(items, os.PathLike) or (isinstance(items, str) and os.path.isfile(items)):  # noqa: PTH113
            return read_items(items)
        return sequence(items)

    def _read_contexts(self) -> dict[str, str]:
        if isinstance(self.contexts, str | os.PathLike):
            return read_contexts(self.contexts)
        given = CONTEXTS if self.contexts is None else self.contexts
        patterns = dict(given) if isinstance(given, Mapping) else {pattern: pattern for pattern in given}
        for pattern in as_list("contexts", patterns.values(), str):
            Prompt.marked(pattern, 0)
        return patterns
