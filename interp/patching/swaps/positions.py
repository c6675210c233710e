"""Where `interchange` swaps. A position may be several tokens, and then all of them are swapped."""

from collections.abc import Iterable, Sequence

from interp.core.errors import InputError, as_list
from interp.models.model import Model
from interp.patching.edits.directions import Direction
from interp.patching.swaps.outcomes import SwapPair
from interp.tasks.prompts import AnyPrompt
from interp.tokenization.encoding import encode
from interp.tokenization.positions import At, Format, Position, as_positions


def position_groups(positions: Iterable[At], pairs: Sequence[SwapPair]) -> list[list[Position]]:
    """The positions to swap in turn, each as a list of those that are swapped together."""
    groups = [as_positions(at) for at in as_list("positions", [positions] if isinstance(positions, str) else positions)]
    for group in groups:
        for pair in pairs:
            tokens = [token for at in group for token in pair.swapped(at)[0]]
            if len(set(tokens)) < len(tokens):
                raise InputError(f"two of {group} share one token in {pair.base}, which would be swapped twice.")
    return groups


def single_tokens(at: Position, pairs: Sequence[SwapPair]) -> list[Position]:
    """A name for each token of a position, so that each can have a direction that was fitted there."""
    lengths = {len(pair.swapped(at)[0]) for pair in pairs}
    if len(lengths) > 1:
        raise InputError(
            f"{at!r} is {min(lengths)} to {max(lengths)} tokens long in these pairs, and a direction is fitted for "
            f"each token. Use pairs of one length, directions=['full'], or the last token alone: '{at}[-1]'."
        )
    (length,) = lengths
    return [at] if length == 1 else [f"{at}[{i}]" for i in range(length)]


def split_like_the_pairs(
    model: Model, train: list[AnyPrompt], positions: Iterable[Position], pairs: Sequence[SwapPair], format: Format
) -> list[AnyPrompt]:
    """The training prompts that have as many tokens as the pairs do at each position."""
    lengths = {at: len(pairs[0].base.positions(at)) for at in positions}
    encoded = encode(model, train, **format)
    kept = [one.source for one in encoded if all(len(one.positions(at)) == n for at, n in lengths.items())]
    if not kept:
        raise InputError(f"no training prompt has as many tokens as the pairs do at each position: {lengths}.")
    return kept


def check_fitted_there(direction: Direction, group: Sequence[Position], pairs: Sequence[SwapPair]) -> None:
    """Refuse to swap several tokens along a direction that was fitted on one."""
    for at in group:
        if direction.meta.get("pooling") == "last" and any(len(pair.swapped(at)[0]) > 1 for pair in pairs):
            raise InputError(
                f"{at!r} is several tokens, and the direction {direction.name!r} was fitted on one. Name the kind of "
                f"direction, such as 'mean-diff', to have one fitted for each token. Or swap one token, as '{at}[-1]'."
            )
