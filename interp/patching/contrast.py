"""Base against source: the two runs that a sweep moves between, and the metrics that say how far."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.decoding import is_answer
from interp.engine.hooks import Variant
from interp.engine.logits import Readout
from interp.engine.model import Model
from interp.engine.tokens import At, Encoded, Format, encode
from interp.errors import InputError, check_choice
from interp.patching.selection import aligned
from interp.patching.writes import Donors, Positions
from interp.tasks.arithmetic.pairs import Pair
from interp.tasks.arithmetic.problem import Problem

Metric = str | Callable[[Tensor, Problem, Problem], Tensor | float]
METRICS = ("logit-diff", "logprob", "kl", "accuracy")


@dataclass(frozen=True)
class Case:
    """One pair. Both prompts are followed by the source's answer, which is the base's too up to `fork`."""

    index: int
    pair: Pair
    base: Encoded
    source: Encoded
    fork: int
    """The first answer token in which the two differ."""
    tokens: tuple[int, int]
    """The base's and the source's token there."""


def cases(model: Model, pairs: list[Pair], format: Format) -> list[Case]:
    """The pairs whose answers differ in some token. It is an error if the prompts do not align."""
    bases, sources = (encode(model, side, **format) for side in zip(*pairs, strict=True))
    found = []
    for i, (base, source) in enumerate(zip(bases, sources, strict=True)):
        if not aligned(base, source):
            raise InputError(
                f"{base} and {source} do not align token for token. patching.usable_pairs keeps the pairs that do."
            )
        differing = [
            (k, two) for k, two in enumerate(zip(base.answer, source.answer, strict=False)) if two[0] != two[1]
        ]
        if differing:
            continued = replace(source, source=base.source, tokens=base.tokens[: base.n_prompt] + source.answer)
            found.append(Case(i, pairs[i], continued, source, *differing[0]))
    return found


class Contrast:
    """Some cases, less those whose two logit differences are within `min_gap` of each other."""

    def __init__(self, model: Model, batch: Sequence[Case], metric: Metric, noising: bool, min_gap: float) -> None:
        self.model, self.metric = model, metric if callable(metric) else check_choice("metric", metric, METRICS)
        whole = metric not in ("logit-diff", "kl")
        self.cases = list(batch)
        self.reads = [case.source.slots if whole else case.source.slots[case.fork : case.fork + 1] for case in batch]
        self._forks = [case.fork if whole else 0 for case in batch]
        both = [*(case.base for case in batch), *(case.source for case in batch)]
        (logits,) = Readout(model, both, self.reads * 2).scores(lambda own, p: own[0, self._forks[p % len(batch)]])
        gaps = [logits[p][case.tokens[1]] - logits[p][case.tokens[0]] for p, case in enumerate([*batch, *batch])]
        self._start, self._end = gaps[: len(batch)], gaps[len(batch) :]
        self._reference = [row.log_softmax(-1) for row in logits[len(batch) :]] if metric == "kl" else []
        self.kept = [p for p in range(len(batch)) if abs(self._end[p] - self._start[p]) > max(min_gap, 0)]
        # A case that is left out stays in the batch with nothing to read, so that it is not run.
        self.reads = [where if p in self.kept else () for p, where in enumerate(self.reads)]
        self.running, self.giving = both[: len(batch)], both[len(batch) :]
        if noising:
            self.running, self.giving = self.giving, self.running

    @classmethod
    def batches(
        cls, model: Model, found: Sequence[Case], size: int, metric: Metric, noising: bool, min_gap: float
    ) -> Iterator["Contrast"]:
        """A few cases at a time, so that memory does not grow with their number."""
        any_kept = False
        for start in range(0, len(found), size):
            contrast = cls(model, found[start : start + size], metric, noising, min_gap)
            if contrast.kept:
                any_kept = True
                yield contrast
        if not any_kept:
            raise InputError(
                f"no pair is left: in each, the answers are equal or the logit differences are within {min_gap} of "
                "each other. Use problems that the model solves, or lower min_gap."
            )

    def positions(self, at: At) -> Positions:
        """Those of `at` that can bear on the answer. The name `slot` is where the two answers first differ."""
        names = [at] if isinstance(at, str | int) else list(at)
        others = [name for name in names if name != "slot"]
        found = []
        for case, read in zip(self.cases, self.reads, strict=True):
            named = {*(case.source.positions(others) if others else ())}
            named |= {case.source.slots[case.fork]} if "slot" in names else set()
            found.append([i for i in sorted(named) if read and i <= min(read[-1], case.source.slots[-2])])
        return found

    def donors(self, site: str, layers: tuple[int, ...], positions: Positions) -> Donors:
        return Donors.run(self.model, self.giving, site, layers, positions)

    def scores(self, variants: Sequence[Variant], *, grad: bool = False) -> Float[Tensor, "variant kept 2"]:
        """The effect, and the chosen metric, of each variant on each case that is kept."""
        rows = Readout(self.model, self.running, self.reads).scores(self._score, variants, grad=grad)
        return torch.stack([torch.stack([row[p] for p in self.kept]) for row in rows]).cpu()

    def _score(self, layers: Float[Tensor, "1 slot d_vocab"], p: int) -> Float[Tensor, "2"]:
        case, logits = self.cases[p], layers[0]
        at_fork = logits[self._forks[p]]
        effect = (at_fork[case.tokens[1]] - at_fork[case.tokens[0]] - self._start[p]) / (self._end[p] - self._start[p])
        value: Tensor | float = effect
        if callable(self.metric):
            value = self.metric(logits[:-1], *case.pair)
        elif self.metric == "kl":
            value = (self._reference[p].exp() * (self._reference[p] - at_fork.log_softmax(-1))).sum()
        elif self.metric == "logprob":
            value = logits[:-1].log_softmax(-1)[range(len(logits) - 1), list(case.source.answer)].sum()
        elif self.metric == "accuracy":
            value = float(is_answer(self.model, case.source, logits.argmax(-1).tolist()))
        value = torch.as_tensor(value).to(effect)
        if value.numel() != 1 or value.isnan():
            raise InputError(f"a metric must give one number for a pair, not {value}.")
        return torch.stack([effect, value.reshape(())])
