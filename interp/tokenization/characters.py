"""A tokenizer for models trained from scratch on single characters."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list


class _CharacterTokenizer(PreTrainedTokenizerFast):
    """Refuses the special tokens and padding that TransformerLens asks for, since the model has no rows for them."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in ("bos_token", "eos_token", "pad_token") and value == "<|endoftext|>"):
            super().__setattr__(name, value)

    def __call__(self, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("padding") is True and self.pad_token is None:
            if not isinstance(text, str) and len(set(map(len, text))) > 1:
                raise InputError("these texts differ in length, and there is no token to pad with. Use interp.logits.")
            kwargs["padding"] = False
        return super().__call__(text, *args, **kwargs)


_CharacterTokenizer.__name__ = PreTrainedTokenizerFast.__name__  # so that a saved one is loaded as that class


@checked
def character_tokenizer(characters: str | Iterable[str]) -> PreTrainedTokenizerFast:
    """Make a tokenizer with one token for each character and no special tokens, so that a toy model can take text.

        model.set_tokenizer(interp.character_tokenizer("0123456789+-="))

    Args:
        characters: The vocabulary, in the order of the model's token ids. Text with any other character is refused.
    """
    listed = as_list("characters", list(characters), str)
    for character in listed:
        if len(character) != 1 or listed.count(character) > 1:
            raise InputError(f"a vocabulary holds single characters, each once, and {character!r} is not such.")
    core = Tokenizer(models.WordLevel({character: i for i, character in enumerate(listed)}))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return _CharacterTokenizer(tokenizer_object=core, clean_up_tokenization_spaces=False)
