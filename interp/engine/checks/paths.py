"""Choosing between the fast path and the plain one, and the trials on which that choice rests.

A Bridge runs somebody else's layers, which may mix positions in ways that the fast path knows nothing of. So it takes
the fast path only after a trial against the plain path, on a prompt at least as long as those that it is to run.
"""

import math
from collections.abc import Collection

import torch

from interp.core.errors import first_line
from interp.engine import options
from interp.engine.checks.reference import Reference
from interp.engine.checks.sites import check_layers
from interp.engine.fast.hooked_blocks import is_standard
from interp.engine.fast.packed import SITES, PackedBatch
from interp.engine.fast.tree import KeyValueCache
from interp.engine.plain import PlainBatch
from interp.models.hooks import Read, Write, has_backward_hooks, is_hooked
from interp.models.model import HookedTransformer, Model, context_of, device_of, longrope_switch
from interp.models.precision import in_float32
from interp.models.wiring import foreign_code, once_per_wiring

SHORTEST_TRIAL = 32
"""The length of the first trial, in tokens."""

MOST_ERROR = 1e-4
"""The distance between the two paths' activations, as a share of their length, beyond which a trial fails."""


def why_plain(model: Model, longest: int = 1, read: str = "resid_post", written: Collection[str] = ()) -> str | None:
    """Why prompts of up to `longest` tokens must take the plain path for these sites, or None if they need not."""
    if not options.current().fast:
        return "the fast path is switched off"
    if unserved := {read, *(site for site in written if site != "attn_scores")} - SITES:
        return f"the fast path has no site {min(unserved)}"
    if is_hooked(model):
        return "the model has hooks, which expect whole prompts"
    if isinstance(model, HookedTransformer):
        return None if is_standard(model) else "its blocks have parts that the fast path does not repeat"
    if has_backward_hooks(model):
        return "the model has backward hooks, which expect whole prompts"
    if code := next(foreign_code(model), None):
        return f"it runs code that its libraries did not ship: {code}"
    trials = [("resid_post", SHORTEST_TRIAL), ("resid_post", _trial_length(longest))]
    trials += [(site, SHORTEST_TRIAL) for site in sorted({read, *written})]
    faults = (_trial(model, site, min(n, context_of(model).length)) for site, n in dict.fromkeys(trials))
    try:
        return next(filter(None, faults), None)
    except torch.OutOfMemoryError:  # this is not remembered, since it may pass
        return "its trial ran out of GPU memory"


def _trial_length(longest: int) -> int:
    """Round a length up, so that few trials serve all lengths, and none is over a quarter longer than a long prompt."""
    step = max(SHORTEST_TRIAL, 2 ** (longest - 1).bit_length() // 8)
    return math.ceil(longest / step) * step


@once_per_wiring
def _trial(model: Model, site: str, length: int) -> str | None:
    """What goes wrong when a site is edited and read on the fast path, or None.

    There is a prompt of `length` tokens and two short ones that branch from it. On the plain path each runs alone, so
    the trial also fails if a prompt's states depend on the others in its batch.
    """
    long = torch.randint(model.cfg.d_vocab, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    tokens = {0: long, 1: (long[:3] + long[-6:])[:length], 2: (long[:1] + long[-5:])[:length]}
    last_few = [range(len(prompt))[-6:] for prompt in tokens.values()]
    try:
        with options.isolated(model), in_float32(model), torch.autocast(device_of(model).type, enabled=False):
            layers = check_layers(model, site, None)
            read_site = "resid_post" if site == "attn_scores" else site
            read = Read(read_site, layers, last_few)
            variant = [Write(site, layers[0], [at[-3:][:1] for at in last_few], lambda acts, _: acts / 2)]
            batch = PackedBatch(model, tokens, read, 0, KeyValueCache(0), dict.fromkeys(tokens, 0))
            (fast,) = batch.run([variant])
            plain = torch.cat([PlainBatch(model, {i: tokens[i]}, read, length).run([variant])[0] for i in tokens], 1)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # somebody else's layers can fail in any way
        return f"it cannot run on a prefix tree: {first_line(error)}"
    distance, size = (x.flatten(2).norm(dim=-1) for x in (fast - plain, plain))
    worst = float((distance / size.clamp(min=1e-12)).max())
    if worst <= MOST_ERROR:
        return None
    return f"on a prefix tree of {length} tokens, its {read_site} is off by {worst:.2%}"


@once_per_wiring
def mixes_rows(model: Model) -> bool:
    """True if other rows or padding change a sequence's states, as they do where experts have a capacity."""
    length = min(model.cfg.n_ctx, longrope_switch(model), 16)
    tokens = torch.randint(model.cfg.d_vocab, (12, length), generator=torch.Generator().manual_seed(0))
    tokens[6:] = tokens[-1].clone()  # copies of a sequence compete for the same experts
    kept = (length + 1) // 2
    alone = Reference.of_model(model, tokens[-1:, :kept]).logits[0]
    among_others = Reference.of_model(model, tokens).logits[-1, :kept]
    return not (among_others - alone).norm() <= 1e-4 * alone.norm()
