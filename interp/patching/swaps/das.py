"""Distributed alignment search (Geiger et al.): learn the subspace whose swap gives the counterfactual."""

import random
from collections.abc import Callable, Iterable
from typing import Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, check_count
from interp.core.progress import each
from interp.engine.checks.sites import check_layers, check_site
from interp.engine.logits import Readout
from interp.engine.runner import run_provenance
from interp.models.hooks import differentiating
from interp.models.model import Model
from interp.models.sites import Layers, Site, site_shape
from interp.patching.edits.applying import partial_write
from interp.patching.edits.directions import Direction, gaussian, orthonormal
from interp.patching.edits.sources import source_values
from interp.patching.partial_results import PartialResult
from interp.patching.swaps.outcomes import SwapPair, swap_pairs
from interp.tasks.features import Feature
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import split_key
from interp.tokenization.positions import Format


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
    train_control: bool = True,
    seed: int = 0,
    **format: Unpack[Format],
) -> tuple[Direction, Direction]:
    """Learn a subspace at each layer by distributed alignment search. Returns that direction and its control.

    A subspace starts at random, and Adam trains it so that the swap gives the counterfactual token. The control is
    trained in the same way with the targets shuffled among the pairs. The map is an orthogonal projection and nothing
    more. If the feature's position is several tokens, all of them are swapped along one subspace.

    Args:
        model: The model.
        pairs: The (base, source) pairs to learn from. Pairs whose feature is the same teach it to keep the answer.
        feature: The variable to swap, its position, and the answer that the swap should give.
        layers: One layer, several, or None for all. Each layer gets its own subspace.
        site: Where in a block to swap. It cannot be a site of heads.
        rank: The subspace's rank.
        steps: The number of steps of Adam.
        batch_size: The number of pairs in a step.
        learning_rate: The rate at the first step. It falls linearly to a twentieth of that.
        train_control: If False, the control is the random start, named `das-start`, and training takes half as long.
            That is enough to show that DAS fails, but not that it succeeds.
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
    copies = 2 if train_control else 1
    targets = [[pair.target, other][:copies] for pair, other in zip(found, shuffled, strict=True)]
    examples = [(pair.base, pair.source, pair.slot, pair.positions(feature.at)) for pair in found]
    saved = PartialResult(model, "das", examples, targets, site, chosen, start, steps, batch_size, learning_rate)
    if (tensors := saved.load()) is None:
        with differentiating(model):
            # Batches stay the same between epochs, so that each one's unedited run is computed only once.
            batches = [slice(i, i + batch_size) for i in range(0, len(found), batch_size)]
            losses = [_batch_loss(model, found[batch], targets[batch], feature, site, chosen) for batch in batches]
            tensors = {"vectors": _minimise(losses, torch.stack([start] * copies), steps, learning_rate)}
        if saved.is_due(at_end=True):
            saved.save(tensors)

    seen = frozenset(split_key(prompt.source) for pair in found for prompt in (pair.base, pair.source))
    meta = run_provenance(model, [pair.base for pair in found], written=[site])
    meta |= {"site": site, "at": feature.at, "steps": steps}
    meta |= {"batch_size": batch_size, "seed": seed, "learning_rate": learning_rate}
    learned, control, *_ = orthonormal(torch.cat([tensors["vectors"], start[None]]))
    return (
        Direction("das", learned, chosen, meta, fitted_on=seen),
        Direction("das-shuffled" if train_control else "das-start", control, chosen, meta, fitted_on=seen),
    )


def _batch_loss(
    model: Model, pairs: list[SwapPair], targets: list[list[int]], feature: Feature, site: str, layers: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    """One batch's cross-entropy, summed over the subspaces. A pair has a target for each copy that is trained."""
    in_bases, in_sources = zip(*(pair.positions(feature.at) for pair in pairs), strict=True)
    readout = Readout(model, [pair.base for pair in pairs], [[pair.slot] for pair in pairs], reuse=True)
    from_source = source_values(model, [pair.source for pair in pairs], site, layers, in_sources)

    def loss(subspaces: Float[Tensor, "copy layer rank d"]) -> Tensor:
        variants = [
            [partial_write(site, layer, in_bases, from_source, basis=basis)]
            for by_layer in subspaces
            for layer, basis in zip(layers, by_layer, strict=True)
        ]
        rows = readout.scores(lambda logits, p: -logits[0, 0].log_softmax(-1)[targets[p]], variants, grad=True)
        by_copy = torch.stack([torch.stack(row).mean(0) for row in rows]).chunk(len(subspaces))
        if not by_copy[0].requires_grad:
            raise InputError(f"{feature.at} comes after the slot that the {feature.name} decides, so it has no effect.")
        return torch.stack([own[:, k].sum() for k, own in enumerate(by_copy)]).sum()

    return loss


def _minimise(
    losses: list[Callable[[Tensor], Tensor]],
    start: Float[Tensor, "copy layer rank d"],
    steps: int,
    learning_rate: float,
) -> Float[Tensor, "copy layer rank d"]:
    """Train the first copy on the true targets, and any second on the shuffled ones, cycling through the batches."""
    vectors = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([vectors], lr=learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, total_iters=steps)
    for step in each("learning directions", range(steps)):
        loss = losses[step % len(losses)](torch.linalg.qr(vectors.mT).Q.mT)
        (vectors.grad,) = torch.autograd.grad(loss, vectors)
        optimiser.step()
        schedule.step()
    return vectors.detach()
