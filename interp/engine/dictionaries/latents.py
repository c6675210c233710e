"""Reads and writes of latents, as reads and writes of the model's own site.

The dictionary is never put into the model. An edit adds `decode(edited) - decode(unedited)` to the activation, which is
the same as adding the reconstruction's error back. So only the tokens that are read or edited are ever encoded, and the
fast path serves as it is.
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.models.dictionary import LATENTS, Dictionary, dictionaries_on
from interp.models.hooks import Read, TokenIndex, Variant, Write
from interp.models.model import Model

_Token = tuple[int, int]
"""A prompt's index, and a position in that prompt."""


class Spliced:
    """A variant whose `writes` are all at the model's own sites. At a site, the dictionary comes after other edits."""

    def __init__(self, model: Model, variant: Variant, *, will_read: bool = False) -> None:
        self.dictionaries, of_latents = dictionaries_on(model), [one for one in variant if one.site == LATENTS]
        self._edits = {
            layer: _LatentEdits(self.dictionaries[layer], [one for one in of_latents if one.layer == layer], will_read)
            for layer in dict.fromkeys(write.layer for write in of_latents)
        }
        writes = [one for one in variant if one.site != LATENTS] + [one.write for one in self._edits.values()]
        self.writes = sorted(writes, key=lambda write: write.through_dictionary)

    def read(
        self, read: Read, prompts: Sequence[int], acts: Float[Tensor, "layer token *shape"]
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Encode a batch's activations a few prompts at a time. Yield those prompts' indices and their latents."""
        most, start = self.dictionaries[read.layers[0]].tokens_at_once, 0
        group: list[int] = []
        tokens: list[_Token] = []
        for prompt in prompts:
            group.append(prompt)
            tokens += [(prompt, position) for position in read.positions[prompt]]
            if len(tokens) >= most or prompt == prompts[-1]:
                by_layer = zip(read.layers, acts[:, start : start + len(tokens)].float(), strict=True)
                yield group, torch.stack([self._latents(layer, own, tokens) for layer, own in by_layer])
                start, group, tokens = start + len(tokens), [], []

    @torch.no_grad()
    def _latents(self, layer: int, acts: Tensor, tokens: list[_Token]) -> Tensor:
        edits = self._edits.get(layer)
        return self.dictionaries[layer].encode(acts) if edits is None else edits.latents(acts, tokens)


class _LatentEdits:
    """The writes to one dictionary's latents. They act in turn on one encoding, and make one `write` at its site."""

    def __init__(self, dictionary: Dictionary, writes: Variant, will_read: bool) -> None:
        self.dictionary, self.writes = dictionary, writes
        self.positions = [sorted(set().union(*own)) for own in zip(*(one.positions for one in writes), strict=True)]
        self.write = Write(dictionary.site, dictionary.layer, self.positions, self._change, through_dictionary=True)
        self._inputs: dict[_Token, Tensor] | None = {} if will_read else None

    def latents(self, acts: Float[Tensor, "token *shape"], tokens: list[_Token]) -> Float[Tensor, "token latent"]:
        """The edited latents of tokens that have been run. Encoding the edited `acts` would give other latents."""
        assert self._inputs is not None, "the inputs are kept only for a run that reads latents"
        inputs = [self._inputs.get(token, row).to(row) for token, row in zip(tokens, acts, strict=True)]
        for token in self._inputs.keys() & tokens:
            del self._inputs[token]
        latents = self.dictionary.encode(torch.stack(inputs))
        for write in self.writes:
            latents = _edited(write, latents, *_rows_written(write, tokens))
        return latents

    def _change(self, acts: Tensor, indices: list[TokenIndex]) -> Tensor:
        tokens, step = [(p, self.positions[p][nth]) for p, nth in indices], self.dictionary.tokens_at_once
        if self._inputs is not None:
            self._inputs.update(zip(tokens, acts.detach().clone(), strict=True))
        return torch.cat([self._changed(acts[i : i + step], tokens[i : i + step]) for i in range(0, len(acts), step)])

    def _changed(self, acts: Tensor, tokens: list[_Token]) -> Tensor:
        latents = self.dictionary.encode(acts)
        unedited = decoded = self.dictionary.decode(latents, acts)
        for write in self.writes:
            rows, indices = _rows_written(write, tokens)
            latents, before = _edited(write, latents, rows, indices), decoded
            self.dictionary.encode(acts)  # which each `decode` needs
            decoded = self.dictionary.decode(latents, acts)
            if write.on_decoded is not None and rows:
                write.on_decoded(before[rows], decoded[rows], indices)
        return acts + (decoded - unedited)


def _rows_written(write: Write, tokens: list[_Token]) -> tuple[list[int], list[TokenIndex]]:
    """The rows of the tokens that a write changes, and the write's own index of each."""
    rows = [row for row, (p, position) in enumerate(tokens) if position in write.positions[p]]
    return rows, [(p, write.positions[p].index(position)) for p, position in map(tokens.__getitem__, rows)]


def _edited(write: Write, latents: Tensor, rows: list[int], indices: list[TokenIndex]) -> Tensor:
    if not rows:
        return latents
    return latents.index_copy(0, torch.tensor(rows, device=latents.device), write.changed(latents[rows], indices))
