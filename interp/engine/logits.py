"""Logits from the residual stream, computed only at the positions needed and a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Unpack

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn import Module
from transformer_lens.model_bridge import TransformerBridge

from interp.core.arguments import checked
from interp.core.errors import ModelError
from interp.engine.checks.sites import SiteTrial, check_layers
from interp.engine.fast.kernels import FastKernels, linear, to_cpu
from interp.engine.fast.tree import KeyValueCache
from interp.engine.runner import Runner
from interp.models.hooks import Read, Variant, evaluating, is_hooked
from interp.models.model import HookedTransformer, Model, architecture_of, device_of
from interp.models.precision import in_float32
from interp.models.wiring import is_stock, once_per_wiring, replaced_methods
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import At, Encoded, Format, Positions

Score = Callable[[Tensor, int], Tensor]
"""Takes one prompt's logits, shaped (layer, position, d_vocab), and its index, and returns the values to keep."""

_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**26}


@checked
def logits(
    model: Model, prompts: Iterable[AnyPrompt], *, at: At = "last", **format: Unpack[Format]
) -> Float[Tensor, "prompt d_vocab"]:
    """The model's logits at one position of each prompt, in float32 on the CPU, under any edits in force.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        at: The position. If it has several tokens, the last is read. At a position within the answer, the true
            tokens before it are fed in.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    readout = Readout(model, encoded, [prompt.positions(at)[-1:] for prompt in encoded])
    (rows,) = readout.scores(lambda own, _: own[0, 0], on_cpu=True)
    return torch.stack(rows)


class Readout:
    """The logits of some prompts at some positions: the model's own, or the logit lens's at earlier `layers`."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Encoded],
        positions: Positions,
        *,
        layers: tuple[int, ...] | None = None,
        norm: bool = True,
        reuse: bool = False,
        cache: KeyValueCache | None = None,
    ) -> None:
        self.model, self.positions, self.norm = model, positions, norm
        layers = check_layers(model, "resid_post", layers or model.cfg.n_layers)
        if type(model) is not HookedTransformer or any(replaced_methods(model)):
            _check_unembedding(model)
        # A user's hook or module at the end of the model expects whole sequences, as it would anywhere else.
        self.needs_sequences = any(is_hooked(part) or not is_stock(part) for part in last_modules(model).values())
        if self.needs_sequences:
            ends = [max(p.n_prompt, max(at) + 1) if at else 0 for p, at in zip(prompts, positions, strict=True)]
            positions = [range(end) for end in ends]
        read = Read("resid_post", layers, positions)
        self.runner = Runner(model, prompts, read, reuse=reuse, cache=cache)

    def scores(
        self, score: Score, variants: Sequence[Variant] = ((),), *, grad: bool = False, on_cpu: bool = False
    ) -> list[list[Tensor]]:
        """The score of each variant and prompt. A prompt with no position gets an empty tensor."""
        found = [[torch.empty(0)] * len(self.positions) for _ in variants]
        for batch in self.batches(score, variants, grad=grad, on_cpu=on_cpu):
            for v, p, value in batch:
                found[v][p] = value
        return found

    def batches(
        self, score: Score, variants: Sequence[Variant] = ((),), *, grad: bool = False, on_cpu: bool = False
    ) -> Iterator[list[tuple[int, int, Tensor]]]:
        """Yield the scores as they are computed, each after its variant's index and its prompt's."""
        waiting: list[tuple[int, int, Tensor]] = []
        rows, room = 0, _LOGITS_AT_ONCE["cuda" if device_of(self.model).type == "cuda" else "cpu"]

        def scored() -> list[tuple[int, int, Tensor]]:
            with evaluating(self.model, grad):
                pairs = zip(waiting, self._logits(waiting), strict=True)
                values = [score(own, p).clone() for (_, p, _), own in pairs]  # a view would keep all the logits
            values = to_cpu(values) if on_cpu else values
            return [(v, p, value) for (v, p, _), value in zip(waiting, values, strict=True)]

        for v, p, stream in self.runner.run(variants, grad=grad):
            waiting.append((v, p, stream))
            rows += stream.shape[0] * stream.shape[1]
            if self.needs_sequences or rows * self.model.cfg.d_vocab >= room:
                yield scored()
                waiting, rows = [], 0
        if waiting:
            yield scored()

    def _logits(self, waiting: list[tuple[int, int, Tensor]]) -> list[Tensor]:
        if self.needs_sequences:
            ((_, prompt, stream),) = waiting
            return [unembed(self.model, stream, norm=self.norm)[:, list(self.positions[prompt])]]
        streams = [stream for _, _, stream in waiting]
        joined = rearrange(torch.cat(streams, dim=1), "layer token d_model -> token layer d_model")
        parts = unembed(self.model, joined, norm=self.norm).split([stream.shape[1] for stream in streams])
        return [rearrange(part, "token layer d_vocab -> layer token d_vocab") for part in parts]


def top_token(logits: Float[Tensor, "1 pos d_vocab"], prompt: int) -> Tensor:
    """A `Score` that gives the greedy choice at each position."""
    return logits[0].max(-1).indices


def unembed(
    model: Model, stream: Float[Tensor, "batch pos d_model"], *, norm: bool = True
) -> Float[Tensor, "batch pos d_vocab"]:
    """Apply the final norm, the unembedding, and any scaling or soft cap of the logits.

    Without `norm`, this is the addition paper's formula: the bare product with `W_U`.
    """
    *before, unembedding = last_modules(model).values()
    dtype = next(unembedding.parameters()).dtype
    stream = stream.to(device_of(unembedding), dtype)
    for module in before:
        if norm or module is not getattr(model, "ln_final", None):
            stream = module(stream)
    if norm and (dtype.itemsize >= 4 or is_hooked(unembedding) or not is_stock(unembedding)):
        with FastKernels():
            logits = unembedding(stream).float()
    else:  # in float32, since bfloat16 rounds a logit of 20 to the nearest eighth
        logits = torch.cat([linear(stream.float(), rows.float()) for rows in model.W_U.T.split(8192)], dim=-1)
        if not norm:
            return logits
        logits = logits + model.b_U.to(logits)
    return scaled_and_capped(model, logits)


def last_modules(model: Model) -> dict[str, Module]:
    """The modules after the last block: a final norm and a projection, where there are any, and the unembedding."""
    children = dict(model.named_children())
    return {name: children[name] for name in ("ln_final", "project_out", "unembed") if name in children}


def scaled_and_capped(model: Model, logits: Float[Tensor, "*batch token"]) -> Float[Tensor, "*batch token"]:
    """Apply whatever the model does to each logit after the unembedding."""
    if isinstance(model, TransformerBridge):
        return model.adapter.apply_output_logits_transform(logits)
    cap = model.cfg.output_logits_soft_cap
    return cap * torch.tanh(logits / cap) if cap and cap > 0 else logits


@once_per_wiring
def _check_unembedding(model: Model) -> None:
    """Refuse a model whose own output is not what `unembed` gives at the last layer."""
    trial = SiteTrial.run(model, ["resid_post"], {}, {})
    refusal = f"the logits of {architecture_of(model)} cannot be read from the site resid_post"
    try:
        with evaluating(model), in_float32(model), torch.autocast(device_of(model).type, enabled=False):
            ours = unembed(model, trial.left["resid_post", model.cfg.n_layers])
            error = float((ours - trial.logits.to(ours)).norm() / trial.logits.norm().clamp(min=1e-12))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as cause:
        raise ModelError(f"{refusal}: it does not end in a norm and an unembedding.") from cause
    if not error < 1e-3:
        raise ModelError(f"{refusal}: the last layer's lens is {error:.1%} away from its output.")
