"""What real edits do to the explained answer: knocking out components, and swapping in another prompt's states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from interp.engine.checks.sites import sublayers
from interp.explanation.feeding import HERE
from interp.explanation.focus import Focus
from interp.explanation.similar import Similar
from interp.patching import metrics
from interp.patching.circuits.components import SITES, Component, heads_and_mlps
from interp.patching.edits.kinds import Ablate, Edit, Replace
from interp.patching.variants import measure_each

Patch = tuple[Sequence[Edit], Sequence[Edit] | None]
"""The edits of one patch, and those of its control if it has one."""


@dataclass(frozen=True)
class Patcher:
    """Runs the explained prompt, with its answer fed in, under edits."""

    focus: Focus
    similar: Similar
    seed: int

    @property
    def ablation(self) -> dict[str, Any]:
        """The keywords by which an activation is removed."""
        references = self.similar.references
        return {"kind": "mean", "reference": references} if references else {"kind": "zero"}

    def logit_differences(self, variants: Sequence[Sequence[Edit]]) -> list[float]:
        focus = self.focus
        scores, _ = measure_each(
            focus.model,
            [focus.encoded],
            variants,
            [[focus.position]],
            lambda logits, _: logits[0, focus.token] - logits[0, focus.rival],
        )
        return [float(score) for (score,) in scores]

    def outcomes(self, variants: Sequence[Sequence[Edit]]) -> list[dict[str, Any]]:
        """The logit difference, the whole answer's probability, and what is written, up to the first new token."""
        focus = self.focus

        def score(logits: Tensor, _: int) -> Tensor:
            numbers = focus.logit_difference(logits), metrics.logprob(logits, focus.answer).exp()
            return torch.cat([torch.stack(numbers).double(), logits.argmax(-1)])

        def writes(chosen: Sequence[float]) -> str:
            start = 0 if focus.follows_the_model else focus.index  # or the model's earlier slip would hide the rest
            tokens = [*focus.answer[:start], *map(int, chosen[start:])]
            k = metrics.first_difference(tokens, focus.answer)
            if k is None:
                return focus.reply(tokens)
            text = focus.reply(tokens[: k + 1])
            may_go_on = k + 1 < len(tokens) or (text.isdigit() and len(text) < len(focus.reply(focus.answer)))
            return text + "\N{HORIZONTAL ELLIPSIS}" * may_go_on

        scores, _ = measure_each(focus.model, [focus.encoded], [[], *variants], [focus.encoded.answer_slots], score)
        unedited, *rows = (
            {"logit_diff": logit_diff, "probability": probability, "writes": writes(chosen)}
            for logit_diff, probability, *chosen in (own.tolist() for (own,) in scores)
        )
        return [row | {"changed": row["writes"] != unedited["writes"]} for row in rows]

    def table(self, patches: Mapping[tuple[str, str], Patch]) -> pd.DataFrame:
        """A row for each patch, by its `kind` and `name`. The columns that start with `matched` are its control's."""
        controls = {key: control for key, (_, control) in patches.items() if control is not None}
        outcomes = self.outcomes([*(edits for edits, _ in patches.values()), *controls.values()])
        matched = dict(zip(controls, outcomes[len(patches) :], strict=True))
        return pd.DataFrame(
            {"kind": key[0], "name": key[1], **own}
            | {f"matched_{column}": matched.get(key, {}).get(column) for column in own}
            for key, own in zip(patches, outcomes, strict=False)
        )

    def with_control(self, edit: Edit) -> Patch:
        return [edit], [edit.matched(self.seed)]

    def knockout(self, part: Component) -> Edit:
        return Ablate(site=SITES[part.kind], layers=part.layer, heads=part.head, at=HERE, **self.ablation)

    def knockouts(self) -> dict[Component, float]:
        """The logit difference without each head and each MLP, at the explained position."""
        parts = heads_and_mlps(self.focus.model)
        return dict(zip(parts, self.logit_differences([[self.knockout(part)] for part in parts]), strict=True))

    def swap(self, site: str, layer: int) -> Edit:
        assert self.similar.source, "a swap needs a source"
        return Replace(site=site, layers=layer, at=HERE, source=self.similar.source[1])

    def swaps_by_layer(self) -> pd.DataFrame:
        """The logit difference when the explained position takes the source's whole state, and under its control."""
        layers = range(self.focus.model.cfg.n_layers + 1)
        edits = [self.swap("resid_post", layer) for layer in layers]
        found = self.logit_differences([[one] for edit in edits for one in (edit, edit.matched(self.seed))])
        return pd.DataFrame({"layer": layers, "logit_diff": found[::2], "matched": found[1::2]})

    def strongest_swaps(self, n: int) -> dict[str, Edit]:
        """The attention layers and MLPs whose output, taken from the source, does most for the rival."""
        edits: dict[str, Edit] = {}
        for site, layers in sublayers(self.focus.model).items():
            edits |= {f"layer {k}, {'attention' if site == 'z' else 'MLP'}": self.swap(site, k) for k in layers}
        found = dict(zip(edits, self.logit_differences([[edit] for edit in edits.values()]), strict=True))
        return {name: edits[name] for name in sorted(edits, key=found.__getitem__)[:n]}
