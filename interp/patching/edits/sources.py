"""The activations of source prompts. Edits first say which they need, so that one pass can serve them all."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from interp.engine import options
from interp.engine.fast.kernels import to_device
from interp.engine.runner import Runner
from interp.models.dictionary import LATENTS
from interp.models.hooks import Read, TokenIndex
from interp.models.model import Model
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded, Format, Positions

NewValues = Callable[[Tensor, int, list[TokenIndex]], Tensor]
"""Takes some tokens' activations (a row each), their layer and their indices. Returns the tokens' new values."""

Lookup = Callable[[int, int, int], Tensor]
"""Takes a layer, a prompt's index and an index into that prompt's positions. Returns one token's activation."""


class Sources:
    """The activations of one list of source prompts. Call `request`, then `run`, and then use the lookups."""

    def __init__(self, model: Model, prompts: Sequence[Encoded]) -> None:
        self.model, self.prompts = model, prompts
        self._layers: dict[str, set[int]] = defaultdict(set)
        self._positions: dict[str, list[set[int]]] = defaultdict(lambda: [set() for _ in prompts])
        self._reads: dict[str, Read] = {}
        self._values: dict[tuple[str, int], Any] = {}

    def request(self, site: str, layers: Iterable[int], positions: Positions) -> Lookup:
        self._layers[site].update(layers)
        for requested, more in zip(self._positions[site], positions, strict=True):
            requested.update(more)
        return lambda layer, prompt, nth: self._get(site, layer, prompt, positions[prompt][nth])

    def run(self) -> None:
        """Run the prompts once for each site at which something new has been requested."""
        for site, layers in self._layers.items():
            read = Read(site, tuple(sorted(layers)), [sorted(where) for where in self._positions[site]])
            if read != self._reads.get(site):
                for _, prompt, values in Runner(self.model, self.prompts, read).run(on_cpu=True):
                    self._values[site, prompt] = _compact(values) if site == LATENTS else values.clone()
                self._reads[site] = read

    def _get(self, site: str, layer: int, prompt: int, position: int) -> Tensor:
        read = self._reads[site]
        return self._values[site, prompt][read.layers.index(layer)][read.positions[prompt].index(position)].to_dense()


def _compact(latents: Tensor) -> list[list[Tensor]]:
    """Each token's latents, by layer and position, as a sparse tensor wherever that is smaller."""
    return [[row.to_sparse() if 3 * row.count_nonzero() < len(row) else row.clone() for row in own] for own in latents]


class SourceCache:
    """The `Sources` of some edits. They run unedited or, with `edited`, under whatever edits are in force."""

    def __init__(self, model: Model, *, edited: bool = False) -> None:
        self.model, self.edited = model, edited
        self._earlier: dict[object, Sources] = {}
        self._current: dict[object, Sources] = {}
        self._decoding: object = None

    def forget_earlier_calls(self) -> None:
        """Drop the sources of earlier calls, since the user may have added a hook or changed a weight since."""
        now = options.current().decoding
        if now is None or now is not self._decoding:
            self._earlier, self._decoding = {}, now

    def of(self, prompts: Sequence[AnyPrompt] | Sequence[Encoded], format: Format) -> Sources:
        key = tuple(prompts), tuple(format.items())
        if key not in self._current:
            self._current[key] = self._earlier.get(key) or Sources(self.model, self._encoded(prompts, format))
        return self._current[key]

    def run(self) -> None:
        """Run the requested sources. They are kept for one more round, since decoding asks again on every pass."""
        with nullcontext() if self.edited else options.overridden(edits=()):
            for sources in self._current.values():
                sources.run()
        self._earlier, self._current = self._current, {}

    def _encoded(self, prompts: Sequence[Any], format: Format) -> Sequence[Encoded]:
        return prompts if isinstance(prompts[0], Encoded) else encode(self.model, prompts, **format)


def row_by_row(value: Lookup) -> NewValues:
    def new(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
        return to_device(torch.stack([value(layer, p, nth) for p, nth in indices]), acts.device).to(acts)

    return new


def source_values(
    model: Model, prompts: Sequence[Encoded], site: str, layers: Iterable[int], positions: Positions
) -> NewValues:
    """Run some source prompts at once, for a method that builds its own writes instead of using edits."""
    sources = Sources(model, prompts)
    lookup = sources.request(site, layers, positions)
    sources.run()
    return row_by_row(lookup)
