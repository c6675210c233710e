"""The protocol of `carry-swap` and `digit-swap`, for one feature."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

import interp
from interp.studies.common.addition import CONTROLS, peak, solved
from interp.studies.common.causal import Data, TooFew

_TEMPLATES = ("What is {a}+{b}? The answer is ", "Calculate: {a}+{b} = ")
_SIGNALS = {
    "mean-diff": "used: swap along the mean difference",
    "das": "swap along DAS",
    "probe": "swap along the probe",
    "random": "swap along a random direction",
}


class Swap:
    """Fits the directions, and chooses the best one and its layer without a look at the test pairs."""

    def __init__(self, data: Data, feature: interp.Feature, n: int, das_layers: int) -> None:
        self.data, self.feature, self.n = data, feature, n
        model, settings = data.model, data.settings
        self.test = data.pairs(data.test, feature, n)
        checking = solved(model, settings, data.validation)
        teaching = solved(model, settings, data.fit[: settings.by_preset(200, 600)])
        validation = data.pairs(checking, feature, settings.by_preset(32, 150))
        training = data.pairs(teaching, feature, settings.by_preset(128, 512))
        mean_diff, probe, self.random = (data.direction(feature, kind) for kind in ("mean-diff", "probe", "random"))

        screen = self._swap(validation, [mean_diff], settings.layers).table
        screen = screen.sort_values(["counterfactual", "layer"]).tail(das_layers)  # a tie goes to the later layer
        promising = sorted(screen.layer.tolist())
        schedule: dict[str, Any] = {"rank": mean_diff.rank, "steps": settings.by_preset(30, 150), "seed": settings.seed}
        das, shuffled = interp.patching.fit_das(
            model, training, feature, layers=promising, **settings.format | schedule
        )
        screen = pd.concat([screen, self._swap(validation, [das], promising).table])
        chosen = peak(screen.assign(score=screen.counterfactual + screen.kept.fillna(0)), "score")
        self.best, self.layer = (das if chosen.direction == "das" else mean_diff), int(chosen.layer)
        self.result = self._swap(self.test, ["full", mean_diff, das, shuffled, probe, self.random], settings.layers)

    def rates(self) -> pd.DataFrame:
        """Every layer and direction on the test pairs. DAS's `control` is its twin trained on shuffled targets."""
        table = self.result.table
        shuffled = table.direction == "das-shuffled"
        return table[~shuffled].assign(
            control=table.layer.map(table[shuffled].set_index("layer").counterfactual).where(table.direction == "das"),
            best=(table.direction == self.best.name) & (table.layer == self.layer),
            rank=table.direction.map(lambda name: self.data.model.cfg.d_model if name == "full" else self.best.rank),
        )

    def readable_versus_used(self) -> pd.DataFrame:
        """The swaps beside a probe at the same position."""
        probes = interp.fit_probes(self.data.acts(self.feature), self.feature.value, **self.data.settings.probing).table
        lines = [probes.assign(signal="readable: probe accuracy", rate=probes.accuracy)]
        for name, signal in _SIGNALS.items():
            rows = self.result.table[self.result.table.direction == name]
            lines.append(rows.assign(signal=signal, rate=rows.counterfactual))
        columns = ["feature", "signal", "layer", "rate", "low", "high", *CONTROLS]
        return pd.concat(lines).assign(feature=self.feature.name)[columns]

    def whole_answer(self) -> pd.DataFrame:
        pairs = self.data.pairs(self.data.test, self.feature, min(self.n, self.data.settings.by_preset(40, 100)))
        return self._swap(pairs, ["full", self.best, self.random], self.layer, whole_answer=True).table

    def transfer(self, other: interp.Feature | None) -> tuple[pd.DataFrame, list[str]]:
        """The best direction used unchanged elsewhere, and the tests for which too few problems are solved."""
        kinds = {"full": "whole vector", self.best.name: "best direction", "random": "random direction"}
        table, n = self.result.table, min(self.n, self.data.settings.by_preset(32, 100))
        tables, untested = [table[(table.layer == self.layer) & table.direction.isin(kinds)].assign(test="same")], []
        for name, feature, problems, format in self._elsewhere(other):
            try:
                pairs = self.data.pairs(problems, feature, n)
            except TooFew:
                untested.append(name)
                continue
            found = self._swap(pairs, ["full", self.best, self.random], self.layer, feature, **format)
            tables.append(found.table.assign(test=name))
        table = pd.concat(tables, ignore_index=True)
        return table.assign(fitted=self.feature.name, kind=table.direction.map(kinds)), untested

    def _elsewhere(
        self, other: interp.Feature | None
    ) -> Iterator[tuple[str, interp.Feature, list[interp.Problem], dict[str, Any]]]:
        """Each transfer test: its name, its feature, solved problems for it, and how they are put."""
        model, settings = self.data.model, self.data.settings
        if other:
            yield "other column", other, self.data.test, {}
        n, seen = settings.by_preset(64, 200), {p.operands for p in self.data.fit}
        for digits in (2, 4):
            fresh = interp.sample_problems(n, digits=digits, answer_digits=digits, seed=settings.seed)
            # A two-digit answer has no hundreds, so there the test falls to the other column.
            feature = self.feature if self.feature.applies_to(fresh[0]) else other or self.feature
            name = f"{digits} digits" + ", other column" * (feature is not self.feature)
            yield name, feature, solved(model, settings, [p for p in fresh if p.operands not in seen]), {}
        format = {"template": next(text for text in _TEMPLATES if text != settings.template)}
        yield "other template", self.feature, solved(model, settings, self.data.test[:n], **format), format

    def _swap(
        self, pairs: Any, directions: Any, layers: Any, feature: interp.Feature | None = None, **more: Any
    ) -> interp.Result:
        options = {"directions": directions, "layers": layers, **self.data.settings.format, **more}
        return interp.patching.interchange(self.data.model, pairs, feature or self.feature, **options)
