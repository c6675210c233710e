"""The runner, through which capture, the lens, decoding and patching all read and write activations.

It cuts the prompts into batches, and hands each to a `PackedBatch` on the fast path or else to a `PlainBatch`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Unpack

import torch
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, ModelError
from interp.core.names import DEFAULT_TEMPLATE
from interp.core.progress import task
from interp.engine import options
from interp.engine.batching import MemoryCost, Tokens, memory_budget, shared_length
from interp.engine.checks.paths import mixes_rows, why_plain
from interp.engine.checks.reference import check_new_precision
from interp.engine.dictionaries.latents import Spliced
from interp.engine.fast.hooked_blocks import is_standard
from interp.engine.fast.packed import PackedBatch, fork_layer
from interp.engine.fast.reuse import KeptPrefixes, KeptRuns, kept_for
from interp.engine.fast.tree import KeyValueCache, key_value_bytes
from interp.engine.plain import PlainBatch
from interp.models.dictionary import LATENTS, model_site
from interp.models.fingerprints import describe, describe_dictionaries
from interp.models.hooks import Read, Variant, evaluating, is_hooked, lock_of
from interp.models.model import Model, longrope_switch, tokenizer_of
from interp.models.sites import BY_KEY
from interp.models.tokenizer import any_text
from interp.tasks.prompts import Prompt, Templated
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Encoded, Format


class Runner:
    """Runs prompts under variants of edits, in batches that fit a memory budget.

    With `reuse`, the fast path keeps the unedited run between calls of `run`. A `cache` shares the prompts' keys and
    values with other runners, which must read the same layers of the same, unchanged model.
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
        check_new_precision(model)
        self.model, self.prompts, self._cache = model, prompts, cache
        self.read, self._reads_latents = replace(read, site=model_site(model, read.site)), read.site == LATENTS
        self._trees: dict[tuple[object, ...], PackedBatch] | None = {} if reuse else None
        self._active = [write for edit in options.active_edits(model) for write in edit.bind(prompts)]
        self._memory = memory_budget(model)

    def run(
        self, variants: Sequence[Variant] = ((),), *, grad: bool = False, on_cpu: bool = False
    ) -> Iterator[tuple[int, int, Tensor]]:
        """Yield a variant's index, a prompt's index and the activations read, shaped (layer, position, ...).

        Results come in any order, and may be repeated after the GPU runs out of memory. The tensors are views, so
        copy any that you keep. With `grad`, gradients flow to the edits and never to the weights. With `on_cpu`,
        the results leave the GPU a batch at a time, which is far quicker than a prompt at a time.
        """
        spliced = [Spliced(self.model, [*self._active, *own], will_read=self._reads_latents) for own in variants]
        for v, batch, acts in self._batches([own.writes for own in spliced], grad):
            for chunk, values in spliced[v].read(self.read, batch, acts) if self._reads_latents else [(batch, acts)]:
                with torch.set_grad_enabled(grad):
                    counts = [len(self.read.positions[i]) for i in chunk]
                    parts = (values.cpu() if on_cpu else values).split(counts, dim=1)
                for i, part in zip(chunk, parts, strict=True):
                    yield v, i, part

    def _batches(self, variants: Sequence[Variant], grad: bool) -> Iterator[tuple[int, list[int], Tensor]]:
        """Yield a variant's index, the indices of a batch's prompts, and their activations, concatenated."""
        read, deepest = self.read, max(self.read.layers)
        written = {write.site for variant in variants for write in variant}
        # Whole prompts count, even past the last position read, since their length may change the rotary angles.
        lengths = [max(p.n_prompt, max(at) + 1) for p, at in zip(self.prompts, read.positions, strict=True) if at]
        fast = not why_plain(self.model, max(lengths, default=1), read.site, written)
        fork_layers = [fork_layer(variant) if variant else deepest + 1 for variant in variants]
        order, keep_from = sorted(range(len(variants)), key=fork_layers.__getitem__), min(fork_layers)

        tokens = {}
        for i, prompt in enumerate(self.prompts):
            if read.positions[i]:  # later tokens cannot matter, but on the plain path a hook may expect the prompt
                tokens[i] = prompt.tokens[: max(max(read.positions[i]) + 1, 0 if fast else prompt.n_prompt)]
        waiting = sorted(tokens, key=tokens.__getitem__)  # neighbours share prefixes
        cost = MemoryCost(self.model, read, max(map(len, tokens.values()), default=0), fast, keep_from, grad)
        cache = self._cache_for(list(tokens.values()), cost.longest) if fast else None
        work = [1 + max(0, deepest - layer) for layer in fork_layers]  # the layers that each variant runs

        batch: PackedBatch | PlainBatch
        with task("running the model", len(tokens) * sum(work)) as advance:
            done = 0
            while done < len(waiting):
                chunk = cost.prompts_that_fit(self._memory, waiting, done, tokens)
                chunk = chunk if fast else _independent_prompts(self.model, chunk, tokens, self.prompts)
                own = {i: tokens[i] for i in chunk}
                try:
                    if cache is not None:
                        batch = self._packed(own, variants, keep_from, cache)
                    else:
                        batch = PlainBatch(self.model, own, read, cost.longest)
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
                        message = "one prompt alone runs out of GPU memory. Use bfloat16 or more GPUs."
                        raise ModelError(message) from error
                    self._memory //= 2
                finally:
                    batch = found = values = None  # type: ignore[assignment]  # free them before the next are made

    def _cache_for(self, tokens: list[tuple[int, ...]], longest: int) -> KeyValueCache:
        """The key-value cache to use. By default it keeps only the prefix that all the prompts share."""
        kept, depth = kept_for(self.model), max(self.read.layers)
        if isinstance(kept, KeptRuns):  # these are whole trees, which borrow nothing
            return KeyValueCache(depth)
        if isinstance(kept, KeptPrefixes):
            with lock_of(self.model):
                lasting = kept.cache()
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
        trees, key = {} if self._trees is None else self._trees, (keep_from, *needed_from.items())
        if key not in trees:
            runs = kept if isinstance(kept := kept_for(self.model), KeptRuns) else None
            with evaluating(self.model):
                trees[key] = PackedBatch(self.model, tokens, self.read, keep_from, cache, needed_from, runs)
        return trees[key]

    def _check_finite(self, found: Sequence[Tensor]) -> None:
        """Refuse NaN and infinity. Checking each layer's sum is far quicker, and waits for a GPU only once."""
        sums = torch.stack([values.detach().flatten(1).sum(1, dtype=torch.float32) for values in found])
        bad = sums.isnan() if self.read.site in BY_KEY else ~sums.isfinite()  # masked scores are -inf
        if bad.any():
            layer = self.read.layers[int(bad.any(0).int().argmax())]
            raise ModelError(
                f"{self.read.site} holds NaN or infinity at layer {layer}. "
                "Check any edits and hooks, or use float32 if the model is in half precision."
            )


def _independent_prompts(model: Model, batch: list[int], tokens: Tokens, prompts: Sequence[Encoded]) -> list[int]:
    """The first prompts of a plain batch: as many as can run together without changing one another's states."""
    switch, first = longrope_switch(model), batch[0]
    if prompts[first].n_prompt <= switch < len(tokens[first]):
        raise InputError(
            f"the answer to {str(prompts[first])[:60]} crosses token {switch:,}, where LongRoPE changes the states "
            "of the prompt too. Make the prompt shorter or longer."
        )
    together = list(takewhile(lambda i: len(tokens[i]) <= switch, batch))
    return together if len(together) > 1 and (is_standard(model) or not mixes_rows(model)) else [first]


def run_provenance(
    model: Model, prompts: Sequence[Encoded], read: str = "resid_post", written: Iterable[str] = ()
) -> dict[str, Any]:
    """The provenance of a result: the model, how these prompts were given to it and run, and any edits or hooks.

    The `path` is the one that the longest prompt takes, given the sites that are read and written.
    """
    first, edits = prompts[0], options.active_edits(model)
    sites = {model_site(model, site) for site in (*written, *(site for edit in edits for site in edit.sites))}
    cause = why_plain(model, max(prompt.n_prompt for prompt in prompts), model_site(model, read), sites)
    has_template = any(isinstance(prompt.source, Templated) for prompt in prompts)
    return describe(model) | {
        "bos": first.has_bos,
        "template": first.format.get("template", DEFAULT_TEMPLATE) if has_template else None,
        "chat": first.format.get("chat", False),
        "edits": [edit.description for edit in edits],
        "foreign_hooks": is_hooked(model),
        "path": "plain" if cause else "fast",
        "why_plain": cause,
        **describe_dictionaries(model),
    }


@checked
def provenance(model: Model, **format: Unpack[Format]) -> dict[str, Any]:
    """Describe a model for the `meta` of your own `Result`: its revision, dtype, device, BOS, template and versions.

    Args:
        model: The model.
        **format: The `template`, `chat` and `bos` that were used. A template is recorded only if given.
    """
    tokenizer = tokenizer_of(model)
    example = Prompt.from_tokens([0]) if tokenizer is None else any_text(tokenizer)
    return run_provenance(model, encode(model, [example], **format)) | {"template": format.get("template")}
