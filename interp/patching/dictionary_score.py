"""`score_dictionary`: how much of a model's activations, and of its behaviour, a sparse dictionary keeps."""

from collections.abc import Iterable
from typing import Any, Unpack

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError
from interp.engine.dictionaries.reconstruction import reconstructions
from interp.engine.runner import run_provenance
from interp.models.dictionary import Dictionary, dictionaries_on
from interp.models.model import Model
from interp.patching.edits.kinds import Ablate, Custom
from interp.patching.measurement import measure
from interp.results import intervals
from interp.results.figures.charts import Dots
from interp.results.result import Result
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import Format, Position


@checked
def score_dictionary(
    model: Model, prompts: Iterable[AnyPrompt], *, at: Position = "last", **format: Unpack[Format]
) -> Result:
    """Measure how much each attached dictionary explains on these prompts. Call it inside `with_dictionary`.

    `explained` is the share of the variance between the prompts, at one position: 1 for a perfect reconstruction, and
    0 for one no better than the prompts' mean. It is usually lower than the figure from training, which also gives
    credit for telling positions apart. `active` is the mean number of latents that are not zero, and `used` counts
    the latents that are active in any prompt.

    `kl` is how far the answer's distribution moves, in nats, when the reconstruction replaces the activation with no
    error added back. Its control, `kl_mean`, puts the prompts' mean there. The nearer `kl` is to it, the more of
    what the model needs is in the error, which edits of latents leave alone.

    Args:
        model: The model.
        prompts: Prompts, problems or texts.
        at: The position. If it has several tokens, the last is taken.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    encoded = encode(model, prompts, **format)
    given, rows = [prompt.source for prompt in encoded], []
    for layer, found in reconstructions(model, encoded, at).items():
        if not found.varies:
            raise InputError(f"these prompts have the same activation at {at!r}, so there is no variance to explain.")
        dictionary = dictionaries_on(model)[layer]
        row = {"site": dictionary.site, "layer": layer, "n": len(given)}
        row |= intervals.r_squared("explained", found.errors, found.deviations, groups=given)
        row |= {"active": float(found.active.double().mean()), "used": found.used}
        rows.append(row | _divergences(model, given, dictionary, at, format))
    meta = run_provenance(model, encoded, dictionary.site) | {"at": at, "n": len(given)}
    chart = Dots(x="explained", y="layer", title="Share of the variance that the dictionary explains, by layer")
    return Result("dictionary", pd.DataFrame(rows), meta, charts=[chart])


def _divergences(
    model: Model, prompts: list[AnyPrompt], dictionary: Dictionary, at: Position, format: Format
) -> dict[str, float]:
    last_token = f"{at}[-1]" if isinstance(at, str) else at
    where: dict[str, Any] = {"site": dictionary.site, "layers": dictionary.layer, "at": last_token}
    variants = {
        "kl": Custom(**where, function=lambda acts, layer: dictionary.reconstruct(acts)),
        "kl_mean": Ablate(**where, kind="mean"),
    }
    columns: dict[str, float] = {}
    for row in measure(model, prompts, variants, metric="kl", **format).table.itertuples():
        columns |= {row.variant: row.value, f"{row.variant}_low": row.low, f"{row.variant}_high": row.high}
    return columns
