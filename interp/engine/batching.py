"""How many prompts and variants fit in one batch."""

import os
from collections.abc import Iterator, Mapping, Sequence

import torch

from interp.engine import options
from interp.engine.fast.tiles import tile_shape
from interp.engine.fast.tree import key_width
from interp.models.hooks import Read, Variant
from interp.models.model import HookedTransformer, Model, device_of

CPU_MEMORY = 256 * 2**20
"""The default memory budget of a batch on the CPU. Larger batches are no faster there."""

Tokens = Mapping[int, tuple[int, ...]]


class MemoryCost:
    """A rough estimate of a run's working memory in bytes, from which the batch sizes follow."""

    def __init__(self, model: Model, read: Read, longest: int, fast: bool, keep_from: int, grad: bool) -> None:
        cfg, self.read, self.longest, self.fast = model.cfg, read, longest, fast
        d_mlp, d_attn = cfg.d_mlp or 4 * cfg.d_model, cfg.n_heads * cfg.d_head
        d_keys, deepest = key_width(model), max(read.layers)
        mlp = 4 * d_mlp + 6 * cfg.d_model
        if fast:  # attention's tensors are freed before the MLP runs, unless a backward pass needs them
            copies = 2 if isinstance(model, HookedTransformer) else 4  # of the scores
            attention = 8 * d_attn + copies * cfg.n_heads * tile_shape(longest)[1]
            numbers = mlp + attention if grad else max(mlp, attention)
        else:
            numbers = mlp + 5 * d_attn + 3 * cfg.n_heads * longest + cfg.d_vocab
        # The bytes that one token takes: while the blocks compute it, while it is kept for forks, and once it is read.
        self.node = 4 * numbers * (max(1, deepest - keep_from) if grad else 1)
        self.kept = 4 * max(0, deepest + 1 - keep_from) * (cfg.d_model + 2 * d_keys) if fast else 0
        self.output = 8 * len(read.layers) * (d_mlp if read.site in ("pre", "post") else cfg.d_model)

    def prompts_that_fit(self, memory: int, waiting: list[int], start: int, tokens: Tokens) -> list[int]:
        """The next batch. On the fast path its first prompt counts for at most half, so a long prefix is shared."""
        chunk: list[int] = []
        for index in range(start, len(waiting)):
            i = waiting[index]
            shared = shared_length([tokens[chunk[-1]], tokens[i]]) if chunk else 0
            nodes = len(tokens[i]) - shared if self.fast else self.longest
            needed = nodes * (self.node + self.kept) + len(self.read.positions[i]) * self.output
            memory -= min(needed, memory // 2) if self.fast and not chunk else needed
            if chunk and memory < 0:
                break
            chunk.append(i)
        return chunk

    def groups(
        self, memory: int, order: list[int], variants: Sequence[Variant], chunk: list[int], tokens: Tokens
    ) -> Iterator[list[int]]:
        """Split the variants into groups whose forks fit in memory together."""
        group: list[int] = []
        used, output = 0, self.output * sum(len(self.read.positions[i]) for i in chunk)
        for v in order:
            needed = output
            for i in chunk:
                start = min((p for write in variants[v] for p in write.positions[i]), default=len(tokens[i]))
                needed += max(0, len(tokens[i]) - start) * self.node
            if group and (used + needed > memory or not self.fast):
                yield group
                group, used = [], 0
            group.append(v)
            used += needed
        yield group


def memory_budget(model: Model) -> int:
    """The budget of a batch. On a GPU the default is a quarter of the free memory, with torch's unused reserve."""
    device, chosen = device_of(model), options.current().memory
    if chosen or device.type != "cuda":
        return chosen or CPU_MEMORY
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + unused) // 4


def shared_length(sequences: Sequence[tuple[int, ...]]) -> int:
    """The length of the longest common prefix."""
    return len(os.path.commonprefix(sequences))  # noqa: RUF071
