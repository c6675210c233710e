"""What a model is really fed, and the provenance for a result of the user's own."""

import sys
from typing import Any, Unpack

import pandas as pd

from interp.core.arguments import checked
from interp.engine.runner import run_record
from interp.loading.checkpoints import Checkpoint
from interp.models.model import Model, tokenizer_of
from interp.models.special_tokens import any_text, leading_tokens
from interp.tasks.prompts import AnyPrompt, Prompt
from interp.tokenization.encoding import Tokenising, encode
from interp.tokenization.positions import Format, position_labels, token_text


@checked
def tokens(model: Model, prompt: AnyPrompt, **format: Unpack[Format]) -> pd.DataFrame:
    """A row for each token of a prompt and then of its answer, with its names and its label in a sweep.

    Args:
        model: The model.
        prompt: A prompt, a problem or text.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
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
        for i, token in enumerate(encoded.tokens[: encoded.n_prompt] + encoded.answer)
    )


@checked
def provenance(model: Model, **format: Unpack[Format]) -> dict[str, Any]:
    """The `meta` for a `Result`: the model and its revision, dtype, device, BOS, template and versions.

    Args:
        model: The model.
        **format: The `template`, `chat` and `bos` that it was run with. A template is recorded only if given.
    """
    tokenizer = tokenizer_of(model)
    example = Prompt.from_tokens([0]) if tokenizer is None else any_text(tokenizer)
    return run_record(model, encode(model, [example], **format)) | {"template": format.get("template")}


def checkpoint_tokens(name: str, prompt: AnyPrompt, format: Format, trust_remote_code: bool = False) -> pd.DataFrame:
    """`tokens` for a checkpoint, without fetching its weights."""
    tokenizer = Checkpoint(name, None, trust_remote_code).tokenizer()
    tokenising = Tokenising(tokenizer, leading_tokens(tokenizer), sys.maxsize, len(tokenizer), len(tokenizer))
    return _table(tokenising, prompt, format)
