"""The one runner. Capture, the lens, decoding and patching all read and write activations through it."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from interp.core.errors import ModelError
from interp.core.names import DEFAULT_TEMPLATE
from interp.core.progress import task
from interp.engine import options
from interp.engine.checks.batch_effects import independent_part
from interp.engine.checks.reference import check_own_drift
from interp.engine.fast.batch_sizes import Cost, default_memory, shared_length
from interp.engine.fast.memo import PrefixMemo, RunMemo
from interp.engine.fast.packed import PackedBatch, can_pack, fork_layer
from interp.engine.fast.tree import KeyValueCache, key_value_bytes
from interp.engine.plain import PlainBatch
from interp.models.fingerprints import describe
from interp.models.hooked_transformer import HookedTransformer
from interp.models.hooks import Read, Variant, evaluating, is_hooked, turn_on
from interp.models.model import Model, device_of
from interp.models.sites import BY_KEY
from interp.tasks.prompts import Templated
from interp.tokenization.positions import Encoded


class Runner:
    """Runs prompts under variants of edits, in batches that fit a memory budget.

    With `reuse`, what the fast path knows of the unedited prompts is kept between calls of `run`. A `cache` keeps
    their keys and values for other runners, which must read the same layers of the same, unchanged model.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Encoded],
        read: Read,
        *,
        reuse: bool = False,
        cache: KeyValueCache | None = None,
    ) -> None:
        check_own_drift(model)
        self.model, self.prompts, self.read, self._cache = model, prompts, read, cache
        self._kept: dict[tuple[object, ...], PackedBatch] | None = {} if reuse else None
        self._active = [write for edit in options.active_edits(model) for write in edit.bind(prompts)]
        self._memory = options.current().memory or default_memory(device_of(model))

    def run(
        self, variants: Sequence[Variant] = ((),), *, grad: bool = False, on_cpu: bool = False
    ) -> Iterator[tuple[int, int, Tensor]]:
        """Yield each variant's and prompt's index with what is read, shaped (layer, position, ...).

        They come in any order, and one may come again after running out of memory. The tensors are views:
        copy what is to be kept. With `grad`, gradients flow to the edits and never to the weights.
        With `on_cpu` they leave the GPU a batch at a time, which waits for it far less than a prompt at a time.
        """
        for v, chunk, values in self.batches(variants, grad=grad):
            with torch.set_grad_enabled(grad):
                counts = [len(self.read.positions[i]) for i in chunk]
                parts = (values.cpu() if on_cpu else values).split(counts, dim=1)
            for i, part in zip(chunk, parts, strict=True):
                yield v, i, part

    def batches(
        self, variants: Sequence[Variant] = ((),), *, grad: bool = False
    ) -> Iterator[tuple[int, list[int], Tensor]]:
        """As `run`, with several prompts at a time: their indices, and their positions one after another."""
        read = self.read
        variants = [[*self._active, *variant] for variant in variants]
        written = {write.site for variant in variants for write in variant}
        fast = options.current().fast and can_pack(self.model, read.site, written) and not is_hooked(self.model)
        fork_layers = [fork_layer(variant) if variant else max(read.layers) + 1 for variant in variants]
        order, keep_from = sorted(range(len(variants)), key=fork_layers.__getitem__), min(fork_layers)
        tokens = {}
        for i, prompt in enumerate(self.prompts):
            if read.positions[i]:  # nothing after the last position read can matter, but a hook may expect it
                tokens[i] = prompt.tokens[: max(max(read.positions[i]) + 1, 0 if fast else prompt.n_prompt)]
        waiting = sorted(tokens, key=tokens.__getitem__)  # neighbours share prefixes
        cost = Cost(self.model, read, max(map(len, tokens.values()), default=0), fast, keep_from, grad)
        cache = self._cache_for(list(tokens.values()), cost.longest) if fast else None
        work = [1 + max(read.layers) - min(layer, max(read.layers)) for layer in fork_layers]

        with task("running the model", len(tokens) * sum(work)) as advance:
            done = 0
            while done < len(waiting):
                chunk = cost.prompts_that_fit(self._memory, waiting, done, tokens)
                chunk = chunk if fast else independent_part(self.model, chunk, tokens, self.prompts)
                own = {i: tokens[i] for i in chunk}
                try:
                    batch = (
                        self._packed(own, variants, keep_from, cache)
                        if cache is not None
                        else PlainBatch(self.model, own, read, cost.longest)
                    )
                    for group in cost.groups(self._memory, order, variants, chunk, tokens):
                        with evaluating(self.model, grad), options.overridden(edits=()):
                            found = batch.run([variants[v] for v in group])
                        self._check_finite(found)
                        for v, values in zip(group, found, strict=True):
                            yield v, chunk, values
                        advance(len(chunk) * sum(work[v] for v in group))
                    done += len(chunk)
                except torch.OutOfMemoryError as error:
                    if self._memory < cost.node:
                        raise ModelError(
                            "one prompt alone runs out of GPU memory. Use bfloat16 or more GPUs."
                        ) from error
                    self._memory //= 2
                finally:
                    batch = found = values = None  # type: ignore[assignment]  # free them before the next are made

    def _cache_for(self, tokens: list[tuple[int, ...]], longest: int) -> KeyValueCache:
        """Without a lasting one, only the prefix that all the prompts share is kept, for the later batches."""
        memo, depth = options.memo_of(self.model), max(self.read.layers)
        if isinstance(memo, RunMemo):  # it keeps whole trees
            return KeyValueCache(depth)
        if isinstance(memo, PrefixMemo):
            with turn_on(self.model):
                lasting = memo.cache()
            if self._cache is None or len(lasting.nodes) < lasting.room:
                return lasting
        cache = self._cache or KeyValueCache(depth, before=shared_length(tokens) if len(tokens) > 1 else 0)
        cache.room = max(longest, self._memory // key_value_bytes(self.model, depth))
        return cache

    def _packed(
        self, tokens: dict[int, tuple[int, ...]], variants: Sequence[Variant], keep_from: int, cache: KeyValueCache
    ) -> PackedBatch:
        used = [self.read.positions, *(write.positions for variant in variants for write in variant)]
        needed_from = {i: min(at for positions in used for at in positions[i]) for i in tokens}
        kept, key = {} if self._kept is None else self._kept, (keep_from, *needed_from.items())
        if key not in kept:
            with evaluating(self.model):
                model = cast(HookedTransformer, self.model)
                kept[key] = PackedBatch(model, tokens, self.read, keep_from, cache, needed_from)
        return kept[key]

    def _check_finite(self, found: Sequence[Tensor]) -> None:
        """A sum is finite only if every term is, and is far quicker to look at. A GPU is waited for once."""
        sums = torch.stack([values.detach().flatten(1).sum(1, dtype=torch.float32) for values in found])
        bad = sums.isnan() if self.read.site in BY_KEY else ~sums.isfinite()  # masked scores are -inf
        if bad.any():
            layer = self.read.layers[int(bad.any(0).int().argmax())]
            raise ModelError(
                f"{self.read.site} holds NaN or infinity at layer {layer}. "
                "Check any edits and hooks, or use float32 if the model is in half precision."
            )


def run_record(model: Model, prompts: Sequence[Encoded]) -> dict[str, Any]:
    """What a result must record about the model and about how these prompts were put to it."""
    first = prompts[0]
    has_template = any(isinstance(prompt.source, Templated) for prompt in prompts)
    return describe(model) | {
        "bos": first.has_bos,
        "template": first.format.get("template", DEFAULT_TEMPLATE) if has_template else None,
        "chat": first.format.get("chat", False),
        "edits": [edit.description for edit in options.active_edits(model)],
        "foreign_hooks": is_hooked(model),
    }
