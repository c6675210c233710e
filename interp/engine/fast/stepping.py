"""All prompts through the model together, a layer at a time, for a fit that each later layer depends on.

The runner takes a batch through every layer before it starts the next. Fitting at each layer in turn would then cost
one run for each layer. Here only the residual stream is kept between layers, and it costs one run in all.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine import options
from interp.engine.batching import MemoryCost, memory_budget
from interp.engine.checks.paths import why_plain
from interp.engine.fast.packed import blocks_of
from interp.engine.fast.tree import PrefixTree
from interp.models.hooks import Read, evaluating
from interp.models.model import Model, device_of
from interp.tokenization.positions import Encoded, Positions

_BUDGETS = {"cpu": 8, "cuda": 2}
"""The streams of all the prompts may take this many times one batch's budget, which is a quarter of a GPU's room."""


class SteppedRun:
    """A run whose residual stream can be read and changed at `positions`, after each layer."""

    def __init__(self, model: Model, prompts: Sequence[Encoded], positions: Positions) -> None:
        self.model, self.prompts, self.layer = model, prompts, -1
        tokens = {i: prompt.tokens[: max(positions[i]) + 1] for i, prompt in enumerate(prompts)}
        waiting, memory = sorted(tokens, key=tokens.__getitem__), memory_budget(model)
        longest = max(map(len, tokens.values()))
        cost = MemoryCost(model, Read("resid_post", (1,), positions), longest, fast=True, keep_from=2, grad=False)
        self._batches, done = [], 0
        while done < len(waiting):
            chunk = cost.prompts_that_fit(memory, waiting, done, tokens)
            self._batches.append(_Batch({i: tokens[i] for i in chunk}, positions))
            done += len(chunk)

    @property
    def is_possible(self) -> bool:
        """False if the fast path would not give the plain path's numbers here, or the streams would not fit."""
        size = 4 * self.model.cfg.d_model * sum(len(batch.tree) for batch in self._batches)
        longest = max(len(prompt.tokens) for prompt in self.prompts)
        room = _BUDGETS["cuda" if device_of(self.model).type == "cuda" else "cpu"] * memory_budget(self.model)
        return (
            not (options.active_edits(self.model) or why_plain(self.model, longest))
            and size <= room
            and all(batch.changes_nodes_alike for batch in self._batches)
        )

    def advance_to(self, layer: int) -> Float[Tensor, "prompt d_model"]:
        """Run on to a later layer, and return each prompt's mean state over its positions, on the CPU."""
        states = torch.empty(len(self.prompts), self.model.cfg.d_model, dtype=torch.float32)
        with evaluating(self.model):
            for batch in self._batches:
                for k in range(self.layer + 1, layer + 1):
                    batch.run(self.model, k)
                states[list(batch.nodes)] = batch.mean_states().cpu()
        self.layer = layer
        return states

    def change(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace the states at the positions. `function` takes and returns them in float32, a row for each token."""
        for batch in self._batches:
            rows = sorted(batch.changed)
            batch.stream[rows] = function(batch.stream[rows].float()).to(batch.stream)


class _Batch:
    stream: Float[Tensor, "node d_model"]

    def __init__(self, tokens: Mapping[int, Sequence[int]], positions: Positions) -> None:
        self.tree = PrefixTree(tokens, {}, dict.fromkeys(tokens, 0))
        self.nodes = {i: [path[position] for position in positions[i]] for i, path in self.tree.paths.items()}
        self.changed = {node for own in self.nodes.values() for node in own}

    @property
    def changes_nodes_alike(self) -> bool:
        """False if a node that two prompts share is at the positions of only one."""
        return all(self.changed.intersection(path) == set(self.nodes[i]) for i, path in self.tree.paths.items())

    def run(self, model: Model, layer: int) -> None:
        if layer == 0:
            self.blocks = blocks_of(model, self.tree.branches, 0)
            tokens_and_positions = [token for _, token in self.tree.edges], self.tree.positions
            self.stream = self.blocks.embed(*torch.tensor(tokens_and_positions, device=device_of(model)))
        else:
            self.stream = self.blocks.run(layer, self.stream, [], lambda site, acts: acts, (), None)

    def mean_states(self) -> Float[Tensor, "prompt d_model"]:
        return torch.stack([self.stream[own].float().mean(0) for own in self.nodes.values()])
