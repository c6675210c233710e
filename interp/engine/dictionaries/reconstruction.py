"""How well the attached dictionaries reconstruct the activations of some prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from interp.engine.runner import Runner
from interp.models.dictionary import dictionaries_on, first_dictionary
from interp.models.hooks import Read
from interp.models.model import Model, device_of
from interp.tokenization.positions import At, Encoded


class Reconstruction(NamedTuple):
    """What a dictionary makes of one token of each prompt."""

    errors: Float[Tensor, "prompt"]
    """The squared distance from each activation to its reconstruction."""
    deviations: Float[Tensor, "prompt"]
    """The squared distance from each activation to the mean over the prompts."""
    active: Tensor
    """The number of each prompt's latents that are not zero."""
    used: int
    """The number of latents that are active in any prompt."""

    @property
    def varies(self) -> bool:
        return bool(self.deviations.any())

    @property
    def explained(self) -> float | None:
        """The share of the variance between the prompts, or None if there is none."""
        return float(1 - self.errors.sum() / self.deviations.sum()) if self.varies else None


@torch.no_grad()
def reconstructions(model: Model, prompts: Sequence[Encoded], at: At) -> dict[int, Reconstruction]:
    """Reconstruct the last token of a position, at each layer that has a dictionary."""
    dictionaries = dictionaries_on(model)
    read = Read(first_dictionary(model).site, tuple(dictionaries), [prompt.positions(at)[-1:] for prompt in prompts])
    by_prompt = {p: acts[:, 0].clone() for _, p, acts in Runner(model, prompts, read).run(on_cpu=True)}
    by_layer = torch.stack([by_prompt[p] for p in range(len(prompts))], dim=1).float()

    found = {}
    for (layer, dictionary), acts in zip(dictionaries.items(), by_layer.to(device_of(model)), strict=True):
        errors, active, is_used = [], [], torch.zeros(dictionary.width, dtype=torch.bool, device=acts.device)
        for part in acts.split(dictionary.tokens_at_once):
            latents = dictionary.encode(part)
            errors.append(_squared_lengths(part - dictionary.decode(latents, part)))
            active.append(latents.count_nonzero(1).cpu())
            is_used |= latents.any(0)
        deviations = _squared_lengths(acts - acts.mean(0))
        if deviations.sum() < 1e-10 * _squared_lengths(acts).sum():  # the prompts differ only by rounding
            deviations.zero_()
        found[layer] = Reconstruction(torch.cat(errors), deviations, torch.cat(active), int(is_used.sum()))
    return found


def _squared_lengths(values: Float[Tensor, "prompt *shape"]) -> Float[Tensor, "prompt"]:
    return reduce(values.cpu().double().square(), "prompt ... -> prompt", "sum")
