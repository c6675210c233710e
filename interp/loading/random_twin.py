"""`random_twin`: the same architecture and tokenizer with nothing learned, as a control."""

import copy
import random
import re
from collections import defaultdict
from dataclasses import replace

import torch
from torch.nn import Parameter

from interp.core.arguments import checked
from interp.models.hooks import without_foreign_hooks
from interp.models.model import Model, origin_of, origins

_SHIFT = 64 * 1031
"""How much further along the shared numbers each block's matrix starts: no whole number of rows, and well aligned."""


@checked
def random_twin(model: Model, *, seed: int = 0) -> Model:
    """A copy of a model in which every weight matrix is Gaussian noise of the same scale. Norms keep their gains.

    What a method finds in the twin comes from the architecture and the tokens, and not from training. To need only the
    memory of one block and the embeddings, the blocks' matrices are overlapping slices of one array. So do not train
    the twin, or edit its weights in place.

    Args:
        model: The model, which is left as it is. The twin has none of your hooks.
        seed: Chooses the weights.
    """
    origin, alike = origin_of(model), defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            alike[re.sub(r"\d+", "", name), weight.shape, weight.device].append(weight)

    # The user's own model may have been initialised from this very seed.
    generator = torch.Generator().manual_seed(random.Random(f"twin {seed}").getrandbits(63))
    in_place_of: dict[int, object] = {id(model.tokenizer): model.tokenizer}
    for weights in alike.values():
        first = weights[0]
        scale = torch.stack([weight.detach().norm(dtype=torch.float32) for weight in weights]).mean()
        noise = torch.randn(first.numel() + _SHIFT * (len(weights) - 1), generator=generator)
        noise = noise.mul_(float(scale) / first.numel() ** 0.5).to(first)
        strides = torch.empty_like(first, device="meta").stride()
        for k, weight in enumerate(weights):
            in_place_of[id(weight)] = Parameter(noise.as_strided(first.shape, strides, k * _SHIFT), requires_grad=False)
    with without_foreign_hooks(model):
        twin = copy.deepcopy(model, in_place_of)
    origins[twin] = replace(origin, name=f"{origin.name} (random weights)")
    return twin
