"""What a model is really fed, and the provenance for a result of the user's own."""

from typing import Any, Unpack

import pandas as pd

from interp.engine.model import Model
from interp.engine.runner import run_record
from interp.engine.tokens import AnyPrompt, Format, Tokenising, encode, token_text


def tokens(model: Model, prompt: AnyPrompt, **format: Unpack[Format]) -> pd.DataFrame:
    """A row for each token, with the names of its position. A problem's answer follows its prompt."""
    return token_table(Tokenising.of(model), prompt, format)


def token_table(tokenising: Tokenising, prompt: AnyPrompt, format: Format) -> pd.DataFrame:
    encoded = tokenising.encode([prompt], format)[0]
    named = {**encoded.names, "last": encoded.positions("last")}
    return pd.DataFrame(
        {
            "position": i,
            "id": token,
            "token": token_text(tokenising.tokenizer, token),
            "part": "prompt" if i < encoded.n_prompt else "answer",
            "names": " ".join(name for name, where in named.items() if i in where),
        }
        for i, token in enumerate(encoded.tokens)
    )


def provenance(model: Model, **format: Unpack[Format]) -> dict[str, Any]:
    """The `meta` for a `Result`: the model and its revision, dtype, device, BOS, template and versions."""
    return run_record(model, encode(model, ["1"], **format))
