"""The plain path: whole prompts through `model.forward`. It suits any model, and is the tests' oracle."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import Module

from interp.core.errors import InputError, ModelError
from interp.models.hooks import Hook, Read, Variant, Write, attached
from interp.models.model import HookedTransformer, Model, architecture_of, device_of
from interp.models.sites import BY_KEY, hook_point


def _padded(sequences: Sequence[Sequence[int]]) -> Int[Tensor, "batch pos"]:
    """Pad token sequences on the right, where causal attention never looks."""
    longest = max(map(len, sequences))
    return torch.tensor([[*sequence, *[0] * (longest - len(sequence))] for sequence in sequences])


def write_hooks(model: Model, writes: Variant, prompts: Sequence[int], offset: int = 0) -> list[tuple[Module, Hook]]:
    """The hooks that make `writes` in a batch whose rows are `prompts`, and whose first column is position `offset`."""

    def edit(write: Write, acts: Tensor) -> Tensor:
        acts = acts.clone()
        by_position = acts.transpose(1, 2) if write.site in BY_KEY else acts  # a view, so that writes reach acts
        found = [
            (row, position - offset, (prompt, nth))
            for row, prompt in enumerate(prompts)
            for nth, position in enumerate(write.positions[prompt])
            if 0 <= position - offset < by_position.shape[1]
        ]
        if found:
            rows, columns, indices = map(list, zip(*found, strict=True))
            by_position[rows, columns] = write.changed(by_position[rows, columns], indices)
        return acts

    ordered = sorted(writes, key=lambda write: write.layer)  # layer 0 shares its point with resid_pre 1
    return [(hook_point(model, write.site, write.layer), partial(edit, write)) for write in ordered]


class PlainBatch:
    """A batch on the plain path. Attention patterns are padded to `longest` keys, so that all batches match."""

    def __init__(self, model: Model, tokens: Mapping[int, Sequence[int]], read: Read, longest: int) -> None:
        self.model, self.tokens, self.read, self.longest = model, tokens, read, longest

    def run(self, variants: Sequence[Variant]) -> list[Float[Tensor, "layer token *shape"]]:
        return [self._run(variant) for variant in variants]

    def _run(self, writes: Variant) -> Float[Tensor, "layer token *shape"]:
        model, read, prompts = self.model, self.read, list(self.tokens)
        rows = [row for row, prompt in enumerate(prompts) for _ in read.positions[prompt]]
        columns = [position for prompt in prompts for position in read.positions[prompt]]
        device = device_of(model)
        tokens = _padded(list(self.tokens.values())).to(device)
        # Without a mask a HookedTransformer may make its own from the pad token. With one, some Bridges look ahead.
        mask = _padded([[1] * len(sequence) for sequence in self.tokens.values()]).to(device)
        masking = {"attention_mask": mask} if isinstance(model, HookedTransformer) else {}
        kept: dict[int, Tensor] = {}

        def keep(layer: int, acts: Tensor) -> None:
            if read.site in BY_KEY:
                hidden = 0.0 if read.site == "pattern" else -torch.inf
                acts = F.pad(acts.transpose(1, 2), (0, self.longest - acts.shape[-1]), value=hidden)
            elif acts.shape[:2] != tokens.shape:
                raise InputError(f"the site {read.site} has no position axis on this model, so it cannot be read.")
            kept[layer] = acts[rows, columns].to(device)

        # At a shared point, a read sees the writes to its own layer and not those to the next.
        hooks = []
        for layer in sorted({*read.layers, *(write.layer for write in writes)}):
            hooks += write_hooks(model, [write for write in writes if write.layer == layer], prompts)
            if layer in read.layers:
                hooks.append((hook_point(model, read.site, layer), partial(keep, layer)))
        fired: list[Module] = []
        written = {hook_point(model, write.site, write.layer): write for write in writes}
        hooks += [(point, partial(lambda point, _: fired.append(point), point)) for point in dict(hooks)]
        with attached(hooks):
            model(tokens, return_type=None, **masking)
        if len(set(fired)) < len(fired):
            raise ModelError(f"{architecture_of(model)} runs one block as several layers. Give each a copy of it.")
        for point in written.keys() - fired:
            site, layer = written[point].site, written[point].layer
            raise ModelError(
                f"{architecture_of(model)} never runs the site {site} at layer {layer}, so it cannot be edited."
            )
        if len(kept) < len(read.layers):
            raise InputError(f"the site {read.site} is switched off on this model. Turn it on in model.cfg.")
        return torch.stack([kept[layer] for layer in read.layers])
