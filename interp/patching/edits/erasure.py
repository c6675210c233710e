"""`fit_erasure`: remove all that a linear probe could read of a label, by LEACE (Belrose et al., 2023)."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from concept_erasure import LeaceEraser
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.core.progress import each
from interp.engine.activations import Activations
from interp.engine.capture import capture
from interp.engine.fast.stepping import SteppedRun
from interp.measures.inputs import Labels, groups_in, label_values, layer_features, target_values
from interp.measures.probes.cross_validation import classify
from interp.models.dictionary import LATENTS
from interp.models.fingerprints import weights_hash
from interp.models.hooks import TokenIndex
from interp.models.model import Model, latest_call
from interp.patching.edits.applying import apply
from interp.patching.edits.directions import Direction, gaussian, on_orthonormal_basis
from interp.patching.edits.kinds import Edit, EditContext
from interp.patching.edits.sources import NewValues
from interp.tasks.features import Feature
from interp.tokenization.encoding import blind_to_sign, encode
from interp.tokenization.positions import At, Format, Positions, as_positions, is_in_answer

_SAMPLE = 512
"""The most training states that an erasure keeps at each layer, to size its control by."""

_NEGLIGIBLE = 1e-4
"""A correlation with the label that is left alone. The library's default, 0.01, would leave rare classes readable."""


@checked
@dataclass(frozen=True, kw_only=True, eq=False)
class Erasure(Edit):
    """What `fit_erasure` returns: an edit that sets the activations to their mean, within its `subspace`.

    Args:
        means: The mean of the training activations, at each layer of the subspace.
        sizes: The root mean square length of the change, at each layer, on the training prompts.
        sample: The unedited activations of some training prompts, by which the control is sized.
        pooling: That of the activations.
    """

    subspace: Direction = field(repr=False)
    means: Float[Tensor, "layer d"] = field(repr=False)
    sizes: Float[Tensor, "layer"] = field(repr=False)
    sample: Float[Tensor, "layer prompt d"] = field(repr=False)
    pooling: str = field(default="last", repr=False)

    @checked
    def matched(self, seed: int = 0) -> "Erasure":
        """Return the control: the erasure of a random subspace, which at each layer changes the activations as much.

        A label's direction usually varies far more than a random one, so the control erases more dimensions. At
        `latents`, or with `mean` pooling, the training states do not give the size of a token's change. The control is
        then that of any other edit: a change as large in a random direction.

        Args:
            seed: Chooses the subspaces.
        """
        if self.site == LATENTS or self.pooling == "mean":
            return replace(self, matched_seed=seed)
        means, layers = self.sample.mean(1), self.subspace.layers
        drawn = [
            _random_subspace(states - mean, float(size), seed, layer)
            for layer, states, mean, size in zip(layers, self.sample, means, self.sizes, strict=True)
        ]
        basis, reader = (pad_sequence(list(rows), batch_first=True) for rows in zip(*drawn, strict=True))
        subspace = replace(self.subspace, name=f"random, seed {seed}", basis=basis, reader=reader)
        return replace(self, subspace=subspace, means=means)

    def _values(self, call: EditContext) -> tuple[Positions, NewValues]:
        def mean(acts: Tensor, layer: int, indices: list[TokenIndex]) -> Tensor:
            return self.means[self.subspace.layers.index(layer)].to(acts).expand_as(acts)

        return self._positions(call.prompts), mean


@checked
def fit_erasure(
    acts: Activations, label: Labels | Feature, *, quantity: bool = False, model: Model | None = None
) -> Erasure:
    """Fit the edit that removes all linear information about a label, at the site, layers and position of `acts`.

    It is nearly the least change after which every class has the same mean on the training prompts. Over several
    layers, each is fitted with the earlier ones in place, so the model is run again. Compare it with its `matched()`.

    On other prompts the erasure is only as good as its estimate of those means. So fit it on many distinct items,
    and check with a fresh probe on held-out ones. Information that is not linear remains, and the model may use it.

    Args:
        acts: The activations of the training prompts, from `capture`. Where their position has several tokens, the
            edit changes the last alone, or with `pooling="mean"` each of them.
        label: A class for each prompt, a function from a prompt to its class, or a `Feature`.
        quantity: If True the label is a number, and only what a linear regression could read of it is removed.
        model: The model, for several layers. By default it is found from `acts`.
    """
    _check_erasable(acts)
    targets = _targets(acts, label.value if isinstance(label, Feature) else label, quantity)
    layers, fits = sorted(acts.layers), list[tuple[LeaceEraser, Tensor]]()
    sampled = random.Random(0).sample(range(len(acts)), min(len(acts), _SAMPLE))
    sample = torch.stack([acts.layer(layer)[sampled] for layer in layers]).detach().float()

    def erasure() -> Erasure:
        """The erasure at the layers that have been fitted so far."""
        erasers, sizes = zip(*fits, strict=True)
        writers, readers = [one.proj_left.T for one in erasers], [one.proj_right for one in erasers]
        basis, reader = on_orthonormal_basis(torch.stack(writers), torch.stack(readers))
        done = tuple(layers[: len(fits)])
        return Erasure(
            layers=done,
            site=acts.meta["site"],
            at=_tokens_read(acts),
            subspace=Direction("LEACE", basis, done, acts.meta, fitted_on=groups_in(acts), reader=reader),
            means=torch.stack([one.bias for one in erasers]).float(),
            sizes=torch.stack(sizes).float(),
            sample=sample[: len(fits)],
            pooling=acts.meta["pooling"],
        )

    fits.append(_fit_one_layer(layer_features(acts, layers[0], torch.device("cpu")), targets))
    if len(layers) == 1:
        return erasure()
    model = _source_of(acts, model)
    run = _stepped_run(model, acts, layers[0])
    for layer in each("fitting the erasure", layers[1:]):
        if run is None:
            with apply(model, erasure()):
                states = _captured_again(model, acts, acts.prompts, [layer])[0]
        else:
            run.change(partial(_erased, fits[-1][0]))
            states = run.advance_to(layer)
        fits.append(_fit_one_layer(states, targets))
    return erasure()


def _fit_one_layer(states: Float[Tensor, "prompt d"], targets: Float[Tensor, "prompt k"]) -> tuple[LeaceEraser, Tensor]:
    """The eraser, and the root mean square length of its change."""
    # LEACE never adds variance, so the library's guard against that could act only on rounding, and would spoil it.
    eraser = LeaceEraser.fit(states.double(), targets, constrain_cov_trace=False, svd_tol=_NEGLIGIBLE)
    return eraser, (_erased(eraser, states) - states).square().sum(1).mean().sqrt()


def _erased(eraser: LeaceEraser, states: Float[Tensor, "token d"]) -> Float[Tensor, "token d"]:
    return eraser(states.cpu().double()).to(states)


def _check_erasable(acts: Activations) -> None:
    if not {"site", "at", "pooling", "weights"} <= acts.meta.keys():
        raise InputError("an erasure acts where its activations were captured, so they must come from interp.capture.")
    named = as_positions(acts.meta["at"])
    if acts.meta["pooling"] == "last" and (len(named) > 1 or named[0] in ("all", "prompt")):
        raise InputError(
            f"{acts.meta['at']!r} is several tokens, and these activations are of the last alone. Name one token or, "
            "to erase from them all, capture with pooling='mean'."
        )
    if acts.values.ndim != 3:
        raise InputError(f"an erasure is fitted on vectors, and {acts.meta['site']} has one for each head.")
    if (width := acts.values.shape[-1]) > limits.ERASURE_WIDTH:
        raise InputError(f"an erasure takes at most {limits.ERASURE_WIDTH:,} features, and this site has {width:,}.")


def _targets(acts: Activations, label: Labels, quantity: bool) -> Float[Tensor, "prompt k"]:
    """The label as columns of unit variance: the number itself, or an indicator of each class but the first."""
    if isinstance(label, str):
        raise InputError(f"label must be a value for each prompt, or a function of the prompt, not the name {label!r}.")
    if quantity:
        columns = torch.tensor(target_values(acts, "label", label), dtype=torch.float64)[:, None]
        if (columns == columns[0]).all():
            raise InputError("label: every prompt has the same value, which leaves nothing to erase.")
    else:
        values = label_values(acts, label)
        if len({value for value in values if isinstance(value, float) and not value.is_integer()}) > 2:
            raise InputError("label: these look like measurements and not classes. Pass quantity=True, or bin them.")
        columns = torch.nn.functional.one_hot(classify("label", values)[1])[:, 1:].double()
    return columns / columns.std(0)


def _random_subspace(
    centred: Float[Tensor, "prompt d"], size: float, seed: int, layer: int
) -> tuple[Float[Tensor, "rank d"], Float[Tensor, "rank d"]]:
    """The basis and reader that remove a variance of `size**2` along random directions. The last is removed in part."""
    width, total = centred.shape[1], float(centred.square().sum(1).mean())
    plenty = min(width, 32 + 2 * math.ceil(width * size**2 / total)) if total else 1
    basis = torch.linalg.qr(gaussian((plenty, width), seed, layer).T).Q.T  # the first rows do not depend on `plenty`
    variances = (centred @ basis.T).square().mean(0).clamp(min=1e-30)
    shares = ((size**2 - (variances.cumsum(0) - variances)) / variances).clamp(0, 1).sqrt()
    rank = max(1, int(shares.count_nonzero()))
    return basis[:rank], basis[:rank] * shares[:rank, None]


def _tokens_read(acts: Activations) -> At:
    """The tokens that the activations are of, as an edit's `at`."""
    if acts.meta["pooling"] == "mean":
        return acts.meta["at"]
    (at,) = as_positions(acts.meta["at"])
    return f"{at}[-1]" if isinstance(at, str) and at != "last" else at


def _format_of(acts: Activations) -> Format:
    format: Format = {"chat": acts.meta["chat"], "bos": acts.meta["bos"]}
    return format | {"template": acts.meta["template"]} if acts.meta["template"] else format


def _captured_again(model: Model, acts: Activations, prompts: Sequence[Any], layers: Sequence[int]) -> Tensor:
    where = {name: acts.meta[name] for name in ("site", "at", "pooling")}
    return capture(model, prompts, layers=layers, **where, **_format_of(acts)).values


def _source_of(acts: Activations, given: Model | None) -> Model:
    """The model that gives these activations: the one given, or else one of those that have been run."""
    candidates: list[Any] = list(latest_call) if given is None else [given]
    candidates = [one for one in candidates if weights_hash(one, sampled=True) == acts.meta["weights"]]
    expected, tolerance = acts.values[:, :4], 1e-3 if acts.meta["dtype"] == "float32" else 0.05
    for model in candidates:
        found = _captured_again(model, acts, acts.prompts[:4], acts.layers)
        if found.shape == expected.shape and ((found - expected).norm(dim=-1) <= tolerance * found.norm(dim=-1)).all():
            return model
    raise InputError(
        "an erasure at several layers must run the model again, and none at hand gives these activations. Pass the "
        "model that they were captured from as model=, with the same edits and hooks in force."
    )


def _stepped_run(model: Model, acts: Activations, layer: int) -> SteppedRun | None:
    """The prompts as `capture` ran them, advanced to a layer. None if each layer needs a run of its own."""
    if acts.meta["site"] != "resid_post":
        return None
    prompts, at = encode(model, acts.prompts, **_format_of(acts)), acts.meta["at"]
    if not any(is_in_answer(str(one)) for one in as_positions(at)):
        prompts = blind_to_sign(model, prompts)
    run = SteppedRun(model, prompts, [prompt.positions(_tokens_read(acts)) for prompt in prompts])
    if not run.is_possible:
        return None
    run.advance_to(layer)
    return run
