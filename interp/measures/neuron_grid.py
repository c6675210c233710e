"""`neuron_grid`: what some neurons do as two parts of the input vary."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, Unpack

import pandas as pd

from interp.core import limits
from interp.core.arguments import checked
from interp.core.errors import InputError, as_ordered
from interp.engine.neurons import Neurons, as_neurons, capture_neurons
from interp.engine.runner import run_provenance
from interp.models.model import Model
from interp.results.figures.charts import Grid
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Format, Position


@checked
def neuron_grid(
    model: Model,
    neurons: Neurons,
    prompt: Callable[[Any, Any], AnyPrompt | None],
    xs: Iterable[Any],
    ys: Iterable[Any],
    *,
    at: Position = "last",
    **format: Unpack[Format],
) -> Result:
    """Each neuron's `activation` on a grid of inputs. For the two operands of a sum, this is an operand plot.

        neuron_grid(model, [(25, 218)], Problem, range(100, 200, 3), range(100, 200, 3))

    Args:
        model: The model.
        neurons: Tuples (layer, neuron) or (layer, neuron, position), or a table with columns of those names.
        prompt: Called as `prompt(x, y)` for each cell. It returns a prompt, a problem or text, or None for no cell.
        xs: The values along the x axis: numbers or text.
        ys: The values along the y axis.
        at: The position of a neuron that names none. If a position has several tokens, the last is read.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    xs, ys = (list(dict.fromkeys(as_ordered(name, own, (str, int, float)))) for name, own in (("xs", xs), ("ys", ys)))
    listed = list(dict.fromkeys(as_neurons(model, neurons, at)))
    if (size := len(xs) * len(ys) * len(listed)) > limits.PROMPTS:
        raise InputError(f"these cells and neurons would make {size:,} rows. The limit is {limits.PROMPTS:,}.")
    cells = {cell: made for cell in product(xs, ys) if (made := prompt(*cell)) is not None}
    values = capture_neurons(model, cells.values(), listed, **format)

    has_positions, axes = len({one.position for one in listed}) > 1, pd.DataFrame(cells.keys(), columns=["x", "y"])
    table = pd.concat(
        axes.assign(**one._asdict(), name=f"{one}, at {one.position}" if has_positions else str(one), activation=own)
        for one, own in zip(listed, values.T.double().numpy(), strict=True)
    )[["layer", "neuron", "position", "name", "x", "y", "activation"]]
    meta = run_provenance(model, encode(model, cells.values(), **format), "post") | {"n": len(cells)}
    chart = Grid(x="x", y="y", value="activation", panels=["name"], title="Neurons over a grid of inputs")
    return Result("neuron-grid", table.reset_index(drop=True), meta, charts=[chart])
