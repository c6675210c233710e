"""The tokens that start, stop and pad a checkpoint's text."""

from typing import Any


def leading_tokens(tokenizer: Any) -> tuple[int, ...]:
    """What a tokenizer puts before any text. It is usually BOS or nothing, but XGLM's is EOS and GLM's is a pair."""
    text = any_text(tokenizer)
    whole, bare = tokenizer.encode(text), tokenizer.encode(text, add_special_tokens=False)
    return tuple(whole[: whole.index(bare[0])]) if bare and bare[0] in whole else ()


def stop_tokens(tokenizer: Any, generation_config: Any) -> frozenset[int]:
    """EOS, and those that the checkpoint lists, such as a chat model's end of turn.

    A config that nobody filled in lists its architecture's default, which in a toy vocabulary may be a digit.
    """
    listed = getattr(generation_config, "eos_token_id", None)
    listed = [listed] if isinstance(listed, int) else listed or []
    stops = {token for token in listed if 0 <= token < len(tokenizer) and not tokenizer.decode([token]).isalnum()}
    return frozenset((stops | {tokenizer.eos_token_id}) - {None})


def allow_padding(tokenizer: Any) -> None:
    """TransformerLens asks for padding even in `model(text)`, and takes any trailing pad token for padding.

    So where there is no special token to use, it gets one that text does not hold.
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
    """Some text that this tokenizer can spell, however small its vocabulary."""
    texts = (tokenizer.decode([token], skip_special_tokens=True) for token in range(len(tokenizer)))
    return next((text for text in texts if text.strip() and text.isascii()), "1")
