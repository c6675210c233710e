"""A tokenizer for models trained from scratch on single characters."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from interp.arguments import checked
from interp.errors import InputError, as_list


@checked
def character_tokenizer(characters: str | Iterable[str]) -> PreTrainedTokenizerFast:
    """A token for each character, and no special ones. With it, `interp` can give a toy model text.

        model.tokenizer = interp.character_tokenizer("0123456789+-=")

    Args:
        characters: The vocabulary, in the order of the model's token ids. Text with any other is refused.
    """
    listed = as_list("characters", list(characters), str)
    for character in listed:
        if len(character) != 1 or listed.count(character) > 1:
            raise InputError(f"a vocabulary holds single characters, each once, and {character!r} is not such.")
    core = Tokenizer(models.WordLevel({character: i for i, character in enumerate(listed)}))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=False)
