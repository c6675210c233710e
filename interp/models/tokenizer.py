"""Reading a checkpoint's tokenizer as it was saved: how it splits text, and which tokens start, stop and pad it.

Most of transformers' tokenizer classes take only the vocabulary from `tokenizer.json`, and split by their own rule.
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
    """Read a tokenizer that follows `tokenizer.json`. Without that file, the class that transformers picks decides."""
    picked = AutoTokenizer.from_pretrained(name, **options)
    if type(picked) is PreTrainedTokenizerFast or not _has_tokenizer_json(name, options):
        return picked
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name, **options)
    # A config may leave its special tokens to the class, as GPT-2's does. A token not in the file has no embedding.
    vocabulary = tokenizer.get_vocab()
    unset = set(tokenizer.SPECIAL_TOKENS_ATTRIBUTES) - tokenizer.special_tokens_map.keys()
    defaults = picked.special_tokens_map.items()
    tokenizer.add_special_tokens({role: token for role, token in defaults if role in unset and token in vocabulary})
    return tokenizer


def restore_splitting(tokenizer: Any, original: Any) -> None:
    """Give `tokenizer` the splitting rules of `original`, read from the same files, unless its user has set others."""
    if type(tokenizer) is PreTrainedTokenizerFast or not (tokenizer.is_fast and original.is_fast):
        return
    untouched = type(tokenizer).from_pretrained(tokenizer.name_or_path, local_files_only=True)
    if _splitting_rules(tokenizer) != _splitting_rules(untouched):
        return
    before = tokenizer.tokenize(_SAMPLE)
    for rule in _RULES:
        setattr(tokenizer.backend_tokenizer, rule, getattr(original.backend_tokenizer, rule))
    if tokenizer.tokenize(_SAMPLE) != before:
        warn(
            f"{type(tokenizer).__name__} split text differently from the tokenizer.json of {tokenizer.name_or_path}. "
            "From now on this model's tokenizer follows that file, in your own calls too."
        )


def _has_tokenizer_json(name: str, options: dict[str, Any]) -> bool:
    found = cached_file(
        name,
        "tokenizer.json",
        revision=options.get("revision"),
        local_files_only=options.get("local_files_only", False),
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return found is not None


def _splitting_rules(tokenizer: Any) -> list[Any]:
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    return [whole[rule] for rule in _RULES]


def leading_tokens(tokenizer: Any) -> tuple[int, ...]:
    """The tokens that a tokenizer puts before any text: usually BOS or none, but EOS for XGLM and a pair for GLM."""
    text = any_text(tokenizer)
    whole, bare = tokenizer.encode(text), tokenizer.encode(text, add_special_tokens=False)
    return tuple(whole[: whole.index(bare[0])]) if bare and bare[0] in whole else ()


def stop_tokens(tokenizer: Any, generation_config: Any) -> frozenset[int]:
    """The tokens that end a reply: EOS, and any that the generation config lists, such as a chat model's end of turn.

    Letters and digits are left out. An unfilled config lists a default id, which in a toy vocabulary may be a digit.
    """
    listed = getattr(generation_config, "eos_token_id", None)
    listed = [listed] if isinstance(listed, int) else listed or []
    stops = {token for token in listed if 0 <= token < len(tokenizer) and not tokenizer.decode([token]).isalnum()}
    return frozenset((stops | {tokenizer.eos_token_id}) - {None})


def allow_padding(tokenizer: Any) -> None:
    """Give the tokenizer a pad token, since TransformerLens asks for padding even in `model(text)`.

    Any trailing pad token is taken for padding, so it must be a special token or one that no text contains.
    """
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is not None:
        return
    if special := tokenizer.eos_token or next(iter(tokenizer.all_special_tokens), None):
        tokenizer.pad_token = special
    elif unused := [token for token in range(len(tokenizer)) if tokenizer.decode([token]) == "\0"]:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(unused[0])
    else:
        tokenizer.add_special_tokens({"pad_token": "<pad>"})


def any_text(tokenizer: Any) -> str:
    """A short text that this tokenizer can encode, however small its vocabulary."""
    texts = (tokenizer.decode([token], skip_special_tokens=True) for token in range(len(tokenizer)))
    return next((text for text in texts if text.strip() and text.isascii()), "1")
