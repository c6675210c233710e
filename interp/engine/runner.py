"""The one runner. Capture, the lens, decoding and patching all read and write activations through it."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformer_lens import HookedTransformer

from interp.engine import options
from interp.engine.fingerprints import describe
from interp.engine.hooks import Read, Variant, evaluating, is_hooked
from interp.engine.model import Model, device_of
from interp.engine.packed import PackedBatch, can_pack, fork_layer
from interp.engine.plain import PlainBatch
from interp.engine.positions import Encoded
from interp.engine.reference import check_own_drift
from interp.engine.sites import BY_KEY
from interp.errors import ModelError
from interp.names import DEFAULT_TEMPLATE
from interp.progress import task

CPU_MEMORY = 256 * 2**20
"""The default budget of a batch on the CPU. Larger batches are no faster there."""


class Runner:
    """Runs prompts under variants of edits, in batches that fit a memory budget.

    With `reuse`, what the fast path knows of the unedited prompts is kept between calls of `run`.
    """

    def __init__(self, model: Model, prompts: Sequence[Encoded], read: Read, *, reuse: bool = False) -> None:
        check_own_drift(model)
        self.model, self.prompts, self.read = model, prompts, read
        self._kept: dict[tuple[object, ...], PackedBatch] | None = {} if reuse else None
        self._active = [write for edit in options.active_edits(model) for write in edit.bind(prompts)]
        device = device_of(model)
        default = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else CPU_MEMORY
        self._memory = options.current().memory or default

    def run(self, variants: Sequence[Variant] = ((),), *, grad: bool = False) -> Iterator[tuple[int, int, Tensor]]:
        """Yield each variant's and prompt's index with what is read, shaped (layer, position, ...).

        They come in any order, and one may come again after running out of memory. The tensors are views:
        copy what is to be kept. With `grad`, gradients flow to the edits and never to the weights.
        """
        read = self.read
        variants = [[*self._active, *variant] for variant in variants]
        written = {write.site for variant in variants for write in variant}
        fast = options.current().fast and can_pack(self.model, read.site, written) and not is_hooked(self.model)
        fork_layers = [fork_layer(variant) if variant else max(read.layers) + 1 for variant in variants]
        order = sorted(range(len(variants)), key=fork_layers.__getitem__)
        tokens = {}
        for i, prompt in enumerate(self.prompts):
            if read.positions[i]:  # nothing after the last position read can matter, but a hook may expect it
                tokens[i] = prompt.tokens[: max(max(read.positions[i]) + 1, 0 if fast else prompt.n_prompt)]
        waiting = sorted(tokens, key=tokens.__getitem__)  # neighbours share prefixes
        cost = _Cost(self.model, read, max(map(len, tokens.values()), default=0), fast, min(fork_layers), grad)

        with task("running the model", len(tokens) * len(variants)) as advance:
            done = 0
            while done < len(waiting):
                chunk = cost.prompts_that_fit(self._memory, waiting, done, tokens)
                try:
                    batch = self._batch({i: tokens[i] for i in chunk}, fast, min(fork_layers), cost.longest)
                    for group in cost.groups(self._memory, order, variants, chunk, tokens):
                        with evaluating(self.model, grad), options.overridden(edits=()):
                            found = batch.run([variants[v] for v in group])
                        for v, values in zip(group, found, strict=True):
                            self._check_finite(values)
                            parts = values.split([len(read.positions[i]) for i in chunk], dim=1)
                            for i, part in zip(chunk, parts, strict=True):
                                yield v, i, part
                                advance()
                    done += len(chunk)
                except torch.OutOfMemoryError as error:
                    if self._memory < cost.node:
                        raise ModelError(
                            "one prompt alone runs out of GPU memory. Use bfloat16 or more GPUs."
                        ) from error
                    self._memory //= 2
                finally:
                    batch = found = None  # type: ignore[assignment]  # free them before the next are made

    def _batch(
        self, tokens: dict[int, tuple[int, ...]], fast: bool, keep_from: int, longest: int
    ) -> PackedBatch | PlainBatch:
        if not fast:
            return PlainBatch(self.model, tokens, self.read, longest)
        kept, key = {} if self._kept is None else self._kept, (keep_from, *tokens)
        if key not in kept:
            with evaluating(self.model):
                kept[key] = PackedBatch(cast(HookedTransformer, self.model), tokens, self.read, keep_from)
        return kept[key]

    def _check_finite(self, values: Tensor) -> None:
        bad = values.isnan() if self.read.site in BY_KEY else ~values.isfinite()  # masked scores are -inf
        if bad.any():
            layer = self.read.layers[int(bad.flatten(1).any(1).int().argmax())]
            raise ModelError(
                f"{self.read.site} holds NaN or infinity at layer {layer}. "
                "Check any edits and hooks, or use float32 if the model is in half precision."
            )


class _Cost:
    """Rough bytes of working memory, from which batch sizes follow."""

    def __init__(self, model: Model, read: Read, longest: int, fast: bool, keep_from: int, grad: bool) -> None:
        cfg, self.read, self.longest, self.fast = model.cfg, read, longest, fast
        d_mlp, d_attn = cfg.d_mlp or 4 * cfg.d_model, cfg.n_heads * cfg.d_head
        d_keys = (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
        self.depth = max(1, max(read.layers) - keep_from) if grad else 1  # a backward pass keeps every layer
        # Bytes for each token: as a block computes it, laid out for attention, kept for forks, and read.
        self.node = 4 * (4 * d_mlp + 6 * cfg.d_model) + (0 if fast else 4 * cfg.d_vocab)
        self.slot = 4 * (5 * d_attn + 3 * cfg.n_heads * longest)
        self.kept = 4 * max(0, max(read.layers) + 1 - keep_from) * (cfg.d_model + 2 * d_keys) if fast else 0
        self.output = 8 * len(read.layers) * (d_mlp if read.site in ("pre", "post") else cfg.d_model)

    def prompts_that_fit(
        self, memory: int, waiting: list[int], start: int, tokens: dict[int, tuple[int, ...]]
    ) -> list[int]:
        chunk: list[int] = []
        for index in range(start, len(waiting)):
            i = waiting[index]
            shared = len(os.path.commonprefix([tokens[chunk[-1]], tokens[i]])) if chunk else 0  # noqa: RUF071
            nodes = len(tokens[i]) - shared if self.fast else self.longest
            memory -= self.depth * (nodes * self.node + self.longest * self.slot)
            memory -= nodes * self.kept + len(self.read.positions[i]) * self.output
            if chunk and memory < 0:
                break
            chunk.append(i)
        return chunk

    def groups(
        self,
        memory: int,
        order: list[int],
        variants: Sequence[Variant],
        chunk: list[int],
        tokens: dict[int, tuple[int, ...]],
    ) -> Iterator[list[int]]:
        """The variants, in groups whose forks fit in memory together."""
        group: list[int] = []
        used = 0
        for v in order:
            needed = 0
            for i in chunk:
                start = min((p for write in variants[v] for p in write.positions[i]), default=len(tokens[i]))
                nodes = max(0, len(tokens[i]) - start)
                if nodes:
                    needed += self.depth * (nodes * self.node + self.longest * self.slot)
                needed += len(self.read.positions[i]) * self.output
            if group and (used + needed > memory or not self.fast):
                yield group
                group, used = [], 0
            group.append(v)
            used += needed
        yield group


def run_record(model: Model, prompts: Sequence[Encoded]) -> dict[str, Any]:
    """What a result must record about the model and about how these prompts were put to it."""
    first = prompts[0]
    return describe(model) | {
        "bos": first.has_bos,
        "template": first.format.get("template", DEFAULT_TEMPLATE),
        "chat": first.format.get("chat", False),
        "edits": [edit.description for edit in options.active_edits(model)],
        "foreign_hooks": is_hooked(model),
    }
