"""Splitting text as a checkpoint's `tokenizer.json` does.

Most of transformers' tokenizer classes take only the vocabulary from that file, and split by a rule of their own.
`GPT2Tokenizer` then regroups digits that the file takes in threes, and `Qwen2Tokenizer` takes them one by one.
"""

import json
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import cached_file

from interp.core.errors import warn

_RULES = "normalizer", "pre_tokenizer", "model", "decoder"
_SAMPLE = "Calculate: 2047+918273 = 920320.\n\n14 + 5=19  it's 1,234.5"


def read_tokenizer(name: str, **options: Any) -> Any:
    """The checkpoint's tokenizer. The class that transformers picks does the splitting only where there is no file."""
    picked = AutoTokenizer.from_pretrained(name, **options)
    if type(picked) is PreTrainedTokenizerFast or not _has_file(name, options):
        return picked
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, **options)
    # A config may leave its special tokens to the class, as GPT-2's does. Those that the file lacks have no embedding.
    vocabulary = tokenizer.get_vocab()
    tokenizer.add_special_tokens(
        {
            role: token
            for role, token in picked.special_tokens_map.items()
            if role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and role not in tokenizer.special_tokens_map
            if token in vocabulary
        }
    )
    return tokenizer


def restore_splitting(tokenizer: Any, original: Any) -> None:
    """Give a tokenizer the rules of `original`, which `read_tokenizer` made from the same files.

    This undoes only what transformers' class did. A tokenizer whose rules its user has changed keeps them.
    """
    if type(tokenizer) is PreTrainedTokenizerFast or not (tokenizer.is_fast and original.is_fast):
        return
    untouched = type(tokenizer).from_pretrained(tokenizer.name_or_path, local_files_only=True)
    if _rules(tokenizer) != _rules(untouched):
        return
    before = tokenizer.tokenize(_SAMPLE)
    for rule in _RULES:
        setattr(tokenizer.backend_tokenizer, rule, getattr(original.backend_tokenizer, rule))
    if tokenizer.tokenize(_SAMPLE) != before:
        warn(
            f"{type(tokenizer).__name__} split text differently from the tokenizer.json of {tokenizer.name_or_path}. "
            "From now on this model's tokenizer follows that file, in your own calls too."
        )


def _has_file(name: str, options: dict[str, Any]) -> bool:
    found = cached_file(
        name,
        "tokenizer.json",
        revision=options.get("revision"),
        local_files_only=options.get("local_files_only", False),
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return found is not None


def _rules(tokenizer: Any) -> list[Any]:
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    return [whole[rule] for rule in _RULES]
