"""Distributed alignment search (Geiger et al.): learn the subspace whose swap gives the counterfactual."""

import itertools
import random
from collections.abc import Iterable
from typing import Unpack

import torch
from torch import Tensor

from interp.engine.model import Model
from interp.engine.runner import run_record
from interp.engine.sites import Layers, check_layers, check_site, site_shape
from interp.engine.tokens import Format
from interp.errors import InputError, check_count
from interp.patching.directions import Direction, gaussian, orthonormal
from interp.patching.trials import stage, trials
from interp.patching.writes import confined
from interp.progress import task
from interp.tasks.arithmetic.features import Feature
from interp.tasks.arithmetic.pairs import Pair, as_pairs


def fit_das(
    model: Model,
    pairs: Iterable[Pair],
    feature: Feature,
    *,
    layers: Layers,
    site: str = "resid_post",
    rank: int = 1,
    steps: int = 60,
    batch_size: int = 32,
    learning_rate: float = 0.3,
    seed: int = 0,
    **format: Unpack[Format],
) -> tuple[Direction, Direction]:
    """A learned subspace at each layer, and its control, learned alike with the targets shuffled among pairs.

    Each starts at random and is trained by Adam so that the swap yields the counterfactual token. The map is
    an orthogonal projection and nothing more. Pairs whose feature is the same teach it to leave the answer be.
    """
    found = trials(model, as_pairs(pairs), feature, format)
    site = check_site(model, site)
    chosen, shape = check_layers(model, site, layers), site_shape(model, site)
    if len(shape) > 1:
        raise InputError(f"directions are fitted on vectors, and {site} has one for each head.")
    check_count("rank", rank, shape[0])
    check_count("steps", steps, 100_000)
    check_count("batch_size", batch_size, 4096)
    rng = random.Random(seed)
    found = rng.sample(found, min(len(found), steps * batch_size))
    true = [trial.target for trial in found]
    targets = true, rng.sample(true, len(true))
    # Batches stay the same between epochs, so that each one's unedited run is computed only once.
    starts = range(0, len(found), batch_size)
    batches = [stage(model, found[i : i + batch_size], feature, site, chosen, reuse=True) for i in starts]

    keys = [(control, layer) for control in (0, 1) for layer in chosen]
    vectors = torch.stack([gaussian((rank, *shape), seed, layer) for _, layer in keys]).requires_grad_()
    optimiser = torch.optim.Adam([vectors], lr=learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, total_iters=steps)
    with task("learning directions", steps) as advance, torch.enable_grad():
        for start, (readout, positions, donors) in itertools.islice(
            itertools.cycle(zip(starts, batches, strict=True)), steps
        ):

            def surprise(logits: Tensor, p: int, start: int = start) -> Tensor:
                return -logits[0, 0].log_softmax(-1)[[target[start + p] for target in targets]]

            bases = torch.linalg.qr(vectors.mT).Q.mT
            variants = [
                [confined(site, layer, positions, donors.at(layer), basis=basis)]
                for (_, layer), basis in zip(keys, bases, strict=True)
            ]
            rows = readout.scores(surprise, variants, grad=True)
            loss = torch.stack(
                [torch.stack(row)[:, control].mean() for (control, _), row in zip(keys, rows, strict=True)]
            )
            if not loss.requires_grad:
                raise InputError(
                    f"{feature.at} comes after the slot of the {feature.place} digit, so it has no effect."
                )
            (vectors.grad,) = torch.autograd.grad(loss.sum(), vectors)
            optimiser.step()
            schedule.step()
            advance()

    seen = sorted({problem.operands for trial in found for problem in trial.pair})
    settings = {"site": site, "at": feature.at, "steps": steps, "batch_size": batch_size, "seed": seed}
    meta = run_record(model, [found[0].base]) | settings | {"learning_rate": learning_rate, "fitted_on": seen}
    learned, control = orthonormal(vectors).chunk(2)
    return Direction("das", learned, chosen, meta), Direction("das-shuffled", control, chosen, meta)
