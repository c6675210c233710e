"""What a model is really fed, and the provenance for a result of the user's own."""

import sys
from typing import Any, Unpack

import pandas as pd

from interp.engine.checkpoints import Checkpoint
from interp.engine.model import Model, adds_bos
from interp.engine.runner import run_record
from interp.engine.tokens import AnyPrompt, Format, Tokenising, encode, position_labels, token_text


def tokens(model: Model, prompt: AnyPrompt, **format: Unpack[Format]) -> pd.DataFrame:
    """A row for each token, with its names and its label in a sweep. A problem's answer follows its prompt."""
    return _table(Tokenising.of(model), prompt, format)


def _table(tokenising: Tokenising, prompt: AnyPrompt, format: Format) -> pd.DataFrame:
    encoded = tokenising.encode([prompt], format)[0]
    named = {**encoded.names, "last": encoded.positions("last")}
    labels = position_labels(tokenising.tokenizer, encoded)
    return pd.DataFrame(
        {
            "position": i,
            "id": token,
            "token": token_text(tokenising.tokenizer, token),
            "part": "prompt" if i < encoded.n_prompt else "answer",
            "label": labels[i],
            "names": " ".join(name for name, where in named.items() if i in where),
        }
        for i, token in enumerate(encoded.tokens)
    )


def provenance(model: Model, **format: Unpack[Format]) -> dict[str, Any]:
    """The `meta` for a `Result`: the model and its revision, dtype, device, BOS, template and versions."""
    return run_record(model, encode(model, ["1"], **format))


def checkpoint_tokens(name: str, prompt: AnyPrompt, format: Format, trust_remote_code: bool = False) -> pd.DataFrame:
    """`tokens` for a checkpoint, without fetching its weights."""
    tokenizer = Checkpoint(name, None, trust_remote_code).tokenizer()
    return _table(Tokenising(tokenizer, adds_bos(tokenizer), sys.maxsize, len(tokenizer)), prompt, format)
