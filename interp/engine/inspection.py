"""The table of `interp.tokens` for a checkpoint, from its tokenizer alone."""

import sys

import pandas as pd

from interp.loading.checkpoints import Checkpoint
from interp.models.model import Context
from interp.models.tokenizer import leading_tokens
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import Encoder
from interp.tokenization.positions import Format


def checkpoint_tokens(name: str, prompt: AnyPrompt, format: Format, trust_remote_code: bool = False) -> pd.DataFrame:
    """The table of `interp.tokens` for a checkpoint, without fetching its weights."""
    tokenizer = Checkpoint(name, None, trust_remote_code).tokenizer()
    size = len(tokenizer)
    return Encoder(tokenizer, leading_tokens(tokenizer), Context(sys.maxsize), size, size, format).table(prompt)
