"""`fit_code`: a number's size and residues as a linear code in the states, which can be read and rewritten."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.arguments import checked
from interp.core.errors import InputError, as_ordered, check_count
from interp.core.progress import each
from interp.engine.activations import Activations, ActivationsLike, TensorLike, as_tensor
from interp.measures import inputs
from interp.measures.geometry.bases import circle
from interp.measures.geometry.ridge import Ridge, default_penalties
from interp.measures.inputs import Target
from interp.results import intervals
from interp.results.tensors import check_same_model
from interp.tasks.prompts import name_of, split_key

_HARMONICS = range(1, 6)
"""Five circles for each power of ten. With the periods 10, 5, 10/3, 2.5 and 2, any function of a digit is linear."""
_LARGEST = 10**14 - 1
_MOST_CANDIDATES = 100_000
_WRITER_PENALTY = 1e-3
"""For each prompt. The line is nearly a sum of the slowest circles, so without a penalty their weights would cancel."""
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False, repr=False)
class NumberCode:
    """What `fit_code` returns. Its methods refuse activations of the prompts that it was fitted on.

    The code's columns are the number's size, and then a cosine and a sine for each circle. A *part* is the size, or the
    five circles that go with one power of ten: `mod 10`, `mod 100` and so on.

    Args:
        layers: The layers that were fitted.
        span: From the smallest number that was fitted to the largest.
        reader: The ridge regression from a state to the columns, shaped (layer, column, d).
        bias: That regression's bias, shaped (layer, column).
        writer: The regression from the columns to the state, shaped like `reader`.
        meta: The provenance of the activations.
        fitted_on: The groups of the prompts that were fitted.
    """

    layers: tuple[int, ...]
    span: range
    reader: Float[Tensor, "layer column d"]
    bias: Float[Tensor, "layer column"]
    writer: Float[Tensor, "layer column d"]
    meta: Mapping[str, Any] = field(default_factory=dict)
    fitted_on: frozenset[Hashable] = frozenset()

    @property
    def parts(self) -> dict[str, slice]:
        """The columns of each part, by its name."""
        width, powers = 2 * len(_HARMONICS), range(_n_digits(self.span))
        return {"size": slice(0, 1)} | {
            f"mod {10 ** (k + 1)}": slice(1 + k * width, 1 + (k + 1) * width) for k in powers
        }

    @checked
    def columns(self, numbers: Iterable[Any]) -> Float[Tensor, "number column"]:
        """The code of each number.

        Args:
            numbers: Whole numbers, zero or more.
        """
        return _columns(_whole(as_ordered("numbers", numbers)), self.span).float()

    @checked
    def read(self, acts: ActivationsLike) -> Float[Tensor, "layer prompt column"]:
        """The columns that each state holds, at each layer of `acts`.

        Args:
            acts: Activations of other prompts, at some or all of the code's layers.
        """
        states, index = self._checked(acts)
        read = einsum(
            states.values.float(), self.reader[index], "layer prompt d, layer column d -> layer prompt column"
        )
        return read + self.bias[index][:, None]

    @checked
    def score(self, acts: ActivationsLike, numbers: Target, *, among: int = 1) -> pd.DataFrame:
        """A table of R² by `layer` and `part`: for `size`, for each other part's slowest circle, and for `mod 2`.

        Any states that cluster by residue score well, whatever their shape. So do states that only remember each
        number, unless the numbers here are others than those that were fitted.

        Args:
            acts: Activations of other prompts.
            numbers: The true number of each prompt, or a function from a prompt to it.
            among: How many layers the best will be picked from. The intervals are widened to hold for all at once.
        """
        states = inputs.as_activations(acts)
        values = _numbers(states, numbers)
        true, read = self.columns(values), self.read(acts)
        scored = {name: slice(own.start, min(own.start + 2, own.stop)) for name, own in reversed(self.parts.items())}
        scored = {"size": scored.pop("size"), **scored, "mod 2": slice(2 * len(_HARMONICS) - 1, 2 * len(_HARMONICS))}
        rows = []
        for part, own in scored.items():
            spread = (true[:, own] - true[:, own].mean(0)).square().sum(1)
            for layer, errors in zip(states.layers, (read - true)[:, :, own].square().sum(2), strict=True):
                r2 = intervals.r_squared("r2", errors, spread * (spread.max() > 1e-9), groups=values, among=among)
                rows.append({"layer": layer, "part": part, "n": len(values)} | r2)
        return pd.DataFrame(rows)

    @checked
    def decode(self, acts: ActivationsLike) -> Int[Tensor, "layer prompt"]:
        """The number in `span` whose circles are nearest to those that are read. This needs no label.

        Args:
            acts: Activations of other prompts.
        """
        if len(self.span) > _MOST_CANDIDATES:
            raise InputError(f"decode tries each of at most {_MOST_CANDIDATES:,} numbers, not {len(self.span):,}.")
        candidates, read = self.columns(self.span)[:, 1:], self.read(acts)[..., 1:]
        chunks = rearrange(read, "layer prompt column -> (layer prompt) column").split(256)
        best = torch.cat([(chunk @ candidates.T).argmax(1) for chunk in chunks])
        return self.span.start + best.reshape(read.shape[:2])

    @checked
    def write(self, acts: ActivationsLike, old: Target, new: Target) -> Activations:
        """The states with the fit for `new` added, and that for `old` taken away. Give them to `Replace(values=...)`.

        Args:
            acts: Activations of other prompts.
            old: The number that each state holds, or a function from a prompt to it.
            new: The number that it should hold.
        """
        states, index = self._checked(acts)
        change = self.columns(_numbers(states, new)) - self.columns(_numbers(states, old))
        return replace(states, values=states.values + change @ self.writer[index])

    def _checked(self, acts: ActivationsLike) -> tuple[Activations, list[int]]:
        """The activations, and the index of each of their layers among the code's."""
        states = inputs.as_activations(acts)
        check_same_model("code", self.meta, states.meta)
        if seen := inputs.groups_in(acts) & self.fitted_on:
            prompt = next(prompt for prompt in states.prompts if split_key(prompt) in seen)
            raise InputError(
                f"this code was fitted on the group of {name_of(prompt)!r}, so it cannot be tested there. "
                "interp.split_prompts makes separate sets."
            )
        if absent := [layer for layer in states.layers if layer not in self.layers]:
            raise InputError(f"this code has the layers {list(self.layers)}, not {absent[0]}.")
        if states.values.shape[2:] != self.reader.shape[2:]:
            shape = tuple(states.values.shape[2:])
            raise InputError(f"this code is for vectors of {self.reader.shape[2]} dimensions, not of shape {shape}.")
        return states, [self.layers.index(layer) for layer in states.layers]


@checked
def fit_code(acts: ActivationsLike, numbers: Target, *, covariates: TensorLike | None = None) -> NumberCode:
    """Fit how the states hold a number's size and residues, at each layer and in both directions.

        code = fit_code(training_acts, lambda problem: problem.answer)
        code.decode(test_acts)

    The code has a line, and for each power of ten the circle of that period and its next four harmonics. For three
    digits those are the periods 10, 5, 10/3, 2.5 and 2; 100, 50, 100/3, 25 and 20; and 1000, 500, 1000/3, 250 and 200.
    Each circle's ridge penalty is chosen by leaving out one number at a time.

    Args:
        acts: `Activations`, or a bare tensor shaped (layer, example, d) or (example, d).
        numbers: A whole number for each prompt, zero or more, or a function from a prompt to one.
        covariates: Other things that the states hold, such as the operands' digits, shaped (prompt, column). They are
            regressed out, so that `write` leaves them as they are.
    """
    states = inputs.as_activations(acts)
    if states.values.ndim != 3:
        raise InputError("a code is fitted on vectors, and these activations have one for each head.")
    values = _numbers(states, numbers)
    if len(set(values)) < 5:
        raise InputError(f"a code needs 5 distinct numbers, and there are {len(set(values))}.")
    span = range(min(values), max(values) + 1)
    columns = _columns(values, span)
    others = columns[:, :0] if covariates is None else as_tensor("covariates", covariates).double()
    if others.ndim != 2 or len(others) != len(values) or not others.isfinite().all():
        raise InputError(f"covariates must be finite, and shaped ({len(values)}, column), not {tuple(others.shape)}.")
    design = torch.cat([columns, others], dim=1)
    to_states = Ridge(design)

    fits = []
    for layer in each("fitting the code", states.layers):
        x = inputs.layer_features(states, layer, _CPU).double()
        from_states, penalties = Ridge(x), default_penalties(x)
        reader, bias = from_states.fit(columns, penalties[_best_penalties(from_states, columns, values, penalties)])
        writer, _ = to_states.fit(x, torch.full(x.shape[1:], _WRITER_PENALTY * len(x), dtype=x.dtype))
        fits.append((reader, bias, writer.T[: columns.shape[1]]))
    reader, bias, writer = (torch.stack(by_layer).float() for by_layer in zip(*fits, strict=True))
    return NumberCode(states.layers, span, reader, bias, writer, states.meta, inputs.groups_in(acts))


def _best_penalties(
    ridge: Ridge, columns: Float[Tensor, "n column"], values: Sequence[int], penalties: Float[Tensor, "penalty"]
) -> Int[Tensor, "column"]:
    """The index of each column's penalty. A circle's two share one, so that it does not matter where angles start."""
    errors = ridge.left_out_errors(columns, values, penalties)
    circles = errors[:, 1::2] + errors[:, 2::2]
    return torch.cat([errors[:, :1].argmin(0), circles.argmin(0).repeat_interleave(2)])


def _numbers(acts: Activations, numbers: Target) -> list[int]:
    return _whole(inputs.target_values(acts, "numbers", numbers))


def _whole(values: Iterable[Any]) -> list[int]:
    plain = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    return [check_count("a number", value, _LARGEST, least=0) for value in plain]


def _n_digits(span: range) -> int:
    return len(str(span[-1]))


def _columns(values: Sequence[int], span: range) -> Float[Tensor, "number column"]:
    """The line runs from -1 to 1 over the span, like the circles."""
    n = np.array(values)
    line = 2 * (n - span[0]) / (span[-1] - span[0]) - 1
    circles = [circle(n * harmonic, 10 ** (k + 1)) for k in range(_n_digits(span)) for harmonic in _HARMONICS]
    return torch.from_numpy(np.column_stack([line, *circles]))
