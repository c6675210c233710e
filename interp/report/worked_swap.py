"""One pair of sums from `carry-swap`, worked through, so that a reader can see what a swap is."""

from dataclasses import dataclass

from interp.results.result import Result
from interp.tasks.arithmetic.places import PLACES
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.features import Feature


@dataclass(frozen=True)
class WorkedSwap:
    base: Problem
    source: Problem
    place: str
    """The column that carries or does not."""
    layer: int
    written: str
    is_whole: bool
    """False if only the digit above that column was recorded, as results of earlier releases have it."""
    moved: bool
    """Whether the model wrote the counterfactual."""
    n_alike: int
    """The pairs that ended as this one did."""
    n: int

    @property
    def place_above(self) -> str:
        return PLACES[PLACES.index(self.place) + 1]

    @property
    def counterfactual(self) -> int:
        return Feature.carry(self.place).counterfactual(self.base, self.source)

    def column(self, problem: Problem) -> str:
        """Such as `8 + 5 = 13`."""
        terms = [problem.digit(self.place, "a"), problem.digit(self.place, "b")]
        if self.place != "ones" and problem.carry(PLACES[PLACES.index(self.place) - 1]):
            terms.append(1)
        return f"{' + '.join(map(str, terms))} = {sum(terms)}"


def worked_swap(result: Result | None) -> WorkedSwap | None:
    """The first pair that has the commoner outcome, so that the example is typical and not picked."""
    if result is None or result.table.empty or "settings" not in result.meta:
        return None
    best, is_whole = result.table[result.table.best].iloc[0], "whole-answer-pairs" in result.tables
    pairs = result.tables["whole-answer-pairs" if is_whole else "pairs"]
    for column in ("place", "direction", "layer"):
        pairs = pairs[pairs[column] == best[column]]
    pairs = pairs[pairs.differs]
    moved = bool(pairs.counterfactual.mean() > 0.5)
    alike = pairs[pairs.counterfactual == moved]
    first = alike.iloc[0]
    base, source = _sum(first.base_problem), _sum(first.source_problem)
    return WorkedSwap(base, source, best.place, int(best.layer), first.written, is_whole, moved, len(alike), len(pairs))


def _sum(text: str) -> Problem:
    a, b = text.split("+")
    return Problem(int(a), int(b))
