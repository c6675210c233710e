"""Distributed alignment search (Geiger et al.): learn the subspace whose swap gives the counterfactual."""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, check_count
from interp.core.progress import task
from interp.engine.checks.site_checks import check_layers, check_site
from interp.engine.logits import Readout
from interp.engine.runner import run_record
from interp.models.hooks import differentiating
from interp.models.model import Model
from interp.models.sites import Layers, Site, site_shape
from interp.patching.edits.applying import partial_write
from interp.patching.edits.directions import Direction, gaussian, orthonormal
from interp.patching.edits.sources import NewValues, source_values
from interp.patching.resuming import PartialResult
from interp.patching.swaps.outcomes import SwapPair, swap_pairs
from interp.tasks.features import Feature
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import split_key
from interp.tokenization.positions import Format, Positions


@checked
def fit_das(
    model: Model,
    pairs: Iterable[Pair],
    feature: Feature,
    *,
    layers: Layers,
    site: Site = "resid_post",
    rank: int = 1,
    steps: int = 60,
    batch_size: int = 32,
    learning_rate: float = 0.3,
    seed: int = 0,
    **format: Unpack[Format],
) -> tuple[Direction, Direction]:
    """A learned subspace at each layer, and its control, learned alike with the targets shuffled among pairs.

    Each starts at random and is trained by Adam so that the swap yields the counterfactual token. The map is
    an orthogonal projection and nothing more. Where the feature's position is several tokens, one subspace is learned
    with all of them swapped along it.

    Args:
        model: The model.
        pairs: The (base, source) pairs to learn from. Those whose feature is the same teach it to leave the answer be.
        feature: What is swapped, where, and what should come of it.
        layers: One layer, several, or None for all. Each gets a subspace of its own.
        site: Where in a block to swap. It cannot be a site of heads.
        rank: The subspace's rank.
        steps: How many steps of Adam.
        batch_size: The pairs in a step.
        learning_rate: At the first step. It falls linearly to a twentieth of that.
        seed: Chooses the start, the batches and the shuffle.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    found = swap_pairs(model, as_pairs(pairs), feature, format)
    site = check_site(model, site)
    chosen, shape = check_layers(model, site, layers, editing=True), site_shape(model, site)
    if len(shape) > 1:
        raise InputError(f"directions are fitted on vectors, and {site} has one for each head.")
    check_count("rank", rank, shape[0])
    check_count("steps", steps, 100_000)
    if not learning_rate > 0:
        raise InputError(f"learning_rate must be above 0, not {learning_rate!r}.")
    check_count("batch_size", batch_size, 4096)

    rng = random.Random(seed)
    found = rng.sample(found, min(len(found), steps * batch_size))
    shuffled = rng.sample([pair.target for pair in found], len(found))
    start = torch.stack([gaussian((rank, *shape), seed, layer) for layer in chosen])
    swapped = [pair.swapped(feature.at) for pair in found]
    lesson = [(pair.base, pair.source, pair.slot, pair.target) for pair in found], shuffled, swapped, site, chosen
    saved = PartialResult(model, "das", lesson, start, steps, batch_size, learning_rate)
    if (tensors := saved.load()) is None:
        with differentiating(model):
            # Batches stay the same between epochs, so that each one's unedited run is computed only once.
            batches = [
                _Batch.of(model, found[i : i + batch_size], shuffled[i : i + batch_size], feature.at, site, chosen)
                for i in range(0, len(found), batch_size)
            ]
            tensors = {"vectors": _learn(batches, start, feature, site, chosen, steps, learning_rate)}
        if saved.is_due(at_end=True):
            saved.save(tensors)

    seen = frozenset(split_key(prompt.source) for pair in found for prompt in (pair.base, pair.source))
    meta = run_record(model, [found[0].base]) | {"site": site, "at": feature.at, "steps": steps}
    meta |= {"batch_size": batch_size, "seed": seed, "learning_rate": learning_rate}
    learned, control = orthonormal(tensors["vectors"])
    return (
        Direction("das", learned, chosen, meta, fitted_on=seen),
        Direction("das-shuffled", control, chosen, meta, fitted_on=seen),
    )


def _learn(
    batches: Sequence["_Batch"],
    start: Tensor,
    feature: Feature,
    site: str,
    layers: tuple[int, ...],
    steps: int,
    learning_rate: float,
) -> Tensor:
    """The vectors for the true targets, and for the shuffled ones."""
    vectors = torch.stack([start, start]).requires_grad_()
    optimiser = torch.optim.Adam([vectors], lr=learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, total_iters=steps)
    with task("learning directions", steps) as advance:
        for batch in itertools.islice(itertools.cycle(batches), steps):
            loss = batch.loss(site, layers, torch.linalg.qr(vectors.mT).Q.mT)
            if not loss.requires_grad:
                raise InputError(
                    f"{feature.at} comes after the slot that the {feature.name} decides, so it has no effect."
                )
            (vectors.grad,) = torch.autograd.grad(loss, vectors)
            optimiser.step()
            schedule.step()
            advance(1)
    return vectors.detach()


@dataclass(frozen=True)
class _Batch:
    readout: Readout
    positions: Positions
    from_source: NewValues
    targets: list[list[int]]
    """For each pair, its own target and a shuffled one."""

    @classmethod
    def of(
        cls, model: Model, pairs: Sequence[SwapPair], shuffled: list[int], at: str, site: str, layers: tuple[int, ...]
    ) -> "_Batch":
        bases, sources = [pair.base for pair in pairs], [pair.source for pair in pairs]
        in_bases, in_sources = zip(*(pair.swapped(at) for pair in pairs), strict=True)
        return cls(
            Readout(model, bases, [[pair.slot] for pair in pairs], reuse=True),
            in_bases,
            source_values(model, sources, site, layers, in_sources),
            [[pair.target, other] for pair, other in zip(pairs, shuffled, strict=True)],
        )

    def loss(self, site: str, layers: tuple[int, ...], bases: Tensor) -> Tensor:
        """The cross-entropy of each subspace's swap, summed. `bases` is shaped (true or shuffled, layer, rank, d)."""
        variants = [
            [partial_write(site, layer, self.positions, self.from_source, basis=basis)]
            for by_layer in bases
            for layer, basis in zip(layers, by_layer, strict=True)
        ]
        rows = self.readout.scores(
            lambda logits, p: -logits[0, 0].log_softmax(-1)[self.targets[p]], variants, grad=True
        )
        true, shuffled = torch.stack([torch.stack(row).mean(0) for row in rows]).chunk(2)
        return true[:, 0].sum() + shuffled[:, 1].sum()
