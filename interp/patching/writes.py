"""The pieces that every kind of patch is made from: source values, and a write confined to a part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.hooks import Read, TokenIndex, Write
from interp.engine.model import Model
from interp.engine.runner import Runner
from interp.engine.tokens import Encoded
from interp.errors import InputError

Positions = Sequence[Sequence[int]]
NewValues = Callable[[Tensor, list[TokenIndex]], Tensor]


@dataclass(frozen=True)
class Donors:
    """Activations to be written into other runs: for each prompt, a tensor shaped (layer, position, ...)."""

    layers: tuple[int, ...]
    values: Mapping[int, Tensor]

    @classmethod
    def run(
        cls, model: Model, prompts: Sequence[Encoded], site: str, layers: tuple[int, ...], positions: Positions
    ) -> "Donors":
        rows = Runner(model, prompts, Read(site, layers, positions)).run()
        return cls(layers, {p: values.to("cpu", copy=True) for _, p, values in rows})

    def at(self, layer: int) -> NewValues:
        i = self.layers.index(layer)
        return lambda acts, indices: torch.stack([self.values[p][i, nth] for p, nth in indices]).to(acts)

    def select(self, nths: Positions) -> "Donors":
        """Only these of each prompt's positions, which must be consecutive."""
        return Donors(self.layers, {p: self.values[p][:, at[0] : at[-1] + 1] for p, at in enumerate(nths) if at})


def confined(
    site: str,
    layer: int,
    positions: Positions,
    new: NewValues,
    *,
    units: Sequence[int] | None = None,
    basis: Float[Tensor, "rank d"] | None = None,
) -> Write:
    """A write of `new` that changes only some heads or neurons, and only within a subspace."""

    def change(acts: Tensor, indices: list[TokenIndex]) -> Tensor:
        values = new(acts, indices)
        if not isinstance(values, Tensor) or values.shape != acts.shape:
            got = tuple(values.shape) if isinstance(values, Tensor) else values
            raise InputError(f"an edit at {site} must give a tensor shaped {tuple(acts.shape)}, not {got}.")
        if basis is not None:
            rows = basis.to(acts)
            values = acts + (values - acts) @ rows.T @ rows
        if units is None:
            return values
        index = torch.tensor(units, device=acts.device)
        return acts.index_copy(1, index, values.to(acts).index_select(1, index))

    return Write(site, layer, positions, change)
