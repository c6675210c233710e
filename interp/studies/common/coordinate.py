"""A state's projection on the direction whose swap moves a carry or a borrow. The tables call it the coordinate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

import interp
from interp.studies.common.causal import SplitSums, TooFew, column_features
from interp.studies.common.screening import mean_difference

COORDINATE_TERM = {
    "Projection": "where a state lies along the mean difference: 0 for the mean without a carry, and 1 with one. "
    "The tables call it the coordinate."
}


@dataclass(frozen=True)
class Coordinate:
    """A projection on the mean difference, scaled to 0 for the mean state without the carry and 1 with it."""

    feature: interp.Feature
    direction: interp.patching.Direction
    """The mean difference at every layer. It points towards the carry."""
    origin: Float[Tensor, "layer d"]
    difference: Float[Tensor, "layer d"]
    layer: int
    """The layer at which a swap along the direction works best, on the validation problems."""
    close_layers: tuple[int, ...] = ()
    """Other layers at which the swap moves most answers, and about as many. Other problems might have chosen one."""

    def read(self, acts: interp.Activations, layer: int) -> Float[ndarray, "problem"]:
        i = self.direction.layers.index(layer)
        along = (acts.layer(layer).cpu().float() - self.origin[i]) @ self.difference[i]
        return (along / self.difference[i].square().sum().clamp_min(1e-30)).double().numpy()

    def set_to(self, values: Sequence[float]) -> interp.patching.Replace:
        """An edit that sets each problem's projection to its entry in `values`, and changes no other direction."""
        i = self.direction.layers.index(self.layer)
        states = self.origin[i] + torch.tensor(values)[:, None] * self.difference[i]
        return interp.patching.Replace(layers=self.layer, at=self.feature.at, subspace=self.direction, values=states)

    def push(self, dose: float) -> interp.patching.Steer:
        """An edit that adds this many mean differences to every problem's state."""
        vector = self.difference[self.direction.layers.index(self.layer)]
        return interp.patching.Steer(layers=self.layer, at=self.feature.at, vector=vector, scale=dose)


def fit_coordinate(sums: SplitSums, feature: interp.Feature, layer: int) -> Coordinate:
    acts, direction = sums.training(feature), sums.direction(feature, "mean-diff")
    has_it = torch.tensor([bool(feature.value(problem)) for problem in acts.prompts])
    states = [acts.layer(one).cpu().float() for one in direction.layers]
    origin = torch.stack([x[~has_it].mean(0) for x in states])
    difference = torch.stack([x[has_it].mean(0) for x in states]) - origin
    oriented = direction.basis * (direction.basis @ difference[..., None]).sign()
    return Coordinate(feature, replace(direction, basis=oriented), origin, difference, layer)


def find_coordinates(sums: SplitSums) -> tuple[dict[str, Coordinate], dict[str, str]]:
    """Each place's projection, and the reason for each place that has none."""
    found, gaps = {}, {}
    for place, feature in column_features(sums).items():
        try:
            choice = mean_difference(sums, feature)
        except TooFew as reason:
            gaps[place] = str(reason)
            continue
        found[place] = replace(fit_coordinate(sums, feature, choice.layer), close_layers=tuple(choice.close_layers))
    if not found:
        raise TooFew(" ".join(gaps.values()) or "The answers are too short to have a carry.")
    return found, gaps
