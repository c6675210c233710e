"""`interchange`: give the base one feature of the source, and see whose answer comes out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import pandas as pd
from torch import Tensor

from interp.engine.capture import capture
from interp.engine.decoding import greedy, is_answer, text_after
from interp.engine.model import Model, tokenizer_of
from interp.engine.positions import Format, token_text
from interp.engine.recording import CacheLike
from interp.engine.runner import run_record
from interp.engine.sites import Layers, Site, check_layers, check_site, site_shape
from interp.engine.tokens import with_answer
from interp.errors import InputError, as_list, check_choice, warn
from interp.measures.answers import answers
from interp.patching.applying import apply
from interp.patching.das import fit_das
from interp.patching.directions import Direction, fit_direction
from interp.patching.edits import PerPrompt, Replace
from interp.patching.measurement import greedy_tokens, measure_each
from interp.patching.outcomes import SwapPair, scores_a_digit, swap_pairs
from interp.results import intervals
from interp.results.charts import Curves
from interp.results.result import Result
from interp.results.tensors import check_same_model
from interp.tasks.arithmetic.datasets import others_like
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.arithmetic.scoring import other_digits_kept
from interp.tasks.features import Feature, feature_pairs
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import AnyPrompt, as_prompts, name_of

DirectionName = Literal["full", "probe", "mean-diff", "random", "das"]

_PAIRS_AT_ONCE = 512
"""So that the sources' activations take bounded memory."""


@dataclass(frozen=True)
class _Swap:
    """One row of the table."""

    direction: str
    layer: int
    basis: Tensor | None
    """None is the whole vector."""


_Scored = Iterator[tuple[_Swap, SwapPair, dict[str, Any]]]


def interchange(
    model: Model,
    pairs: Iterable[Pair],
    feature: Feature,
    *,
    directions: Iterable[DirectionName | Direction] = ("full", "probe", "mean-diff", "random"),
    train: Iterable[AnyPrompt] | None = None,
    site: Site = "resid_post",
    layers: Layers = None,
    rank: int | None = None,
    whole_answer: bool = False,
    seed: int = 0,
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> Result:
    """At each layer, swap the activation at the feature's position along each direction.

    Of the pairs whose feature differs, the table gives the share whose answer becomes the `counterfactual`, stays
    the `base` or copies the `source`. Of those whose feature is the same, it gives the share `kept`. Pairs in
    which those outcomes coincide are left out, and counted in `meta`.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems, or of prompts that have answers. `feature_pairs` makes them.
        feature: What is swapped, where, and what should come of it.
        directions: `full` is the whole vector, and a `Direction` is used as it is. The others are fitted on `train`.
        train: Prompts that share no group with the pairs. For problems the default is 800 others like them.
        site: Where in a block to swap.
        layers: One layer, several, or by default all.
        rank: Of the fitted directions. The default is one less than the number of the feature's values.
        whole_answer: By default the position's last token is swapped, and one digit or token of the answer is
            scored. With this, all its tokens are, and the answer is decoded and scored whole. For a feature of one
            digit, `others_kept` is then the share whose other digits survive.
        seed: Seeds the default `train`, the random direction and DAS.
        cache: A `Cache` or a folder for the activations of `train`.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed = as_pairs(pairs)
    found = swap_pairs(model, listed, feature, format)
    site = check_site(model, site)
    site_shape(model, site)
    chosen = check_layers(model, site, layers)
    meta = run_record(model, [found[0].base])
    tested = [prompt for pair in listed for prompt in pair]

    def fit(name: Any) -> Sequence[Direction]:
        if name != "das":
            return [fit_direction(acts, feature.value, name, rank=rank, seed=seed)]
        teaching = feature_pairs(acts.prompts, feature, 256, seed=seed)
        teaching += feature_pairs(acts.prompts, feature, 64, same=True, seed=seed)
        size = fit_direction(acts, feature.value, rank=rank).rank
        return fit_das(model, teaching, feature, layers=chosen, site=site, rank=size, seed=seed, **format)

    wanted = as_list("directions", directions, (str, Direction))
    names = {check_choice("direction", name, DirectionName) for name in wanted if isinstance(name, str)}
    if names - {"full"}:
        train = _default_train(tested, seed) if train is None else as_prompts("training prompts", train)
        acts = capture(model, train, at=feature.at, site=site, layers=chosen, cache=cache, **format)

    swaps = []
    for one in wanted:
        if one == "full":
            swaps += [_Swap("full", layer, None) for layer in chosen]
            continue
        for direction in [one] if isinstance(one, Direction) else fit(one):
            direction.check_unseen(tested)
            check_same_model("direction", direction.meta, meta)
            shared = [layer for layer in chosen if layer in direction.layers]
            if not shared:
                raise InputError(
                    f"the direction {direction.name!r} has the layers {list(direction.layers)}, not {chosen[0]}."
                )
            swaps += [_Swap(direction.name, layer, direction.at(layer)) for layer in shared]
    if len({(swap.direction, swap.layer) for swap in swaps}) < len(swaps):
        raise InputError("two directions have the same name at the same layer, so their rows would be mixed.")

    rows = []
    for swap, pair, outcome in (_decoded if whole_answer else _at_slot)(model, found, feature, site, swaps):
        who = {"base_problem": name_of(pair.base.source), "source_problem": name_of(pair.source.source)}
        rows.append({"direction": swap.direction, "layer": swap.layer, **who, "differs": pair.differs, **outcome})
    by_pair = pd.DataFrame(rows)
    table = pd.DataFrame(
        {"feature": feature.name, "layer": layer, "direction": name, **_rates(group)}
        for (name, layer), group in by_pair.groupby(["direction", "layer"], sort=False)
    )
    meta |= {"feature": feature.name, "site": site, "at": feature.at, "whole_answer": whole_answer, "seeds": [seed]}
    meta |= {"n": len(found), "left_out": len(listed) - len(found)}
    return Result("interchange", table, meta, {"pairs": by_pair}, [_chart(feature)])


def _default_train(tested: list[Any], seed: int) -> list[Any]:
    if not all(isinstance(prompt, Problem) for prompt in tested):
        raise InputError("to fit directions for prompts, pass train=. Or pass directions=['full'], which needs none.")
    return others_like(tested, 800, seed)


def _at_slot(model: Model, pairs: Sequence[SwapPair], feature: Feature, site: str, swaps: Sequence[_Swap]) -> _Scored:
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        batch = pairs[start : start + _PAIRS_AT_ONCE]
        bases, sources = [pair.base for pair in batch], [pair.source for pair in batch]
        at = PerPrompt(
            positions=[base.positions(feature.at)[-1:] for base in bases],
            source_positions=[source.positions(feature.at)[-1:] for source in sources],
        )
        variants = [
            [Replace(site=site, layers=swap.layer, at=at, subspace=swap.basis, source=sources)] for swap in swaps
        ]
        written = measure_each(
            model, bases, variants, [[pair.slot] for pair in batch], greedy_tokens, edited_sources=True
        )
        for swap, row in zip(swaps, written, strict=True):
            for pair, token in zip(batch, map(int, row), strict=True):
                yield swap, pair, {"written": token_text(tokenizer_of(model), token), **pair.outcomes(token)}


def _decoded(model: Model, pairs: Sequence[SwapPair], feature: Feature, site: str, swaps: Sequence[_Swap]) -> _Scored:
    if any(len(pair.base.positions(feature.at)) > 1 for pair in pairs):
        warn(f"{feature.at!r} is several tokens. With whole_answer all are swapped, and without it only the last.")
    sources = [pair.source for pair in pairs]
    score = _whole_numbers if scores_a_digit(feature, pairs[0].base) else _whole_answers
    for swap in swaps:
        with apply(model, Replace(site=site, layers=swap.layer, at=feature.at, subspace=swap.basis, source=sources)):
            outcomes = score(model, pairs, feature)
        yield from ((swap, pair, outcome) for pair, outcome in zip(pairs, outcomes, strict=True))


def _whole_numbers(model: Model, pairs: Sequence[SwapPair], feature: Feature) -> list[dict[str, Any]]:
    problems: list[Any] = [pair.base.source for pair in pairs]
    found = []
    for pair, number in zip(pairs, answers(model, problems, **pairs[0].base.format), strict=True):
        outcomes = {name: number == answer for name, answer in pair.answers.items()}
        others_kept = other_digits_kept(str(feature.place), number, pair.answers["base"])
        found.append({"written": "" if number is None else str(number), **outcomes, "others_kept": others_kept})
    return found


def _whole_answers(model: Model, pairs: Sequence[SwapPair], feature: Feature) -> list[dict[str, Any]]:
    expected = [
        {name: with_answer(model, pair.base, answer) for name, answer in pair.answers.items()} for pair in pairs
    ]
    budgets = [max(len(prompt.slots) for prompt in by_outcome.values()) for by_outcome in expected]
    found = []
    for pair, by_outcome, tokens in zip(
        pairs, expected, greedy(model, [pair.base for pair in pairs], budgets, keep_end=True), strict=True
    ):
        outcomes = {name: is_answer(model, prompt, tokens) for name, prompt in by_outcome.items()}
        found.append({"written": text_after(model, pair.base, tokens), **outcomes})
    return found


def _rates(group: pd.DataFrame) -> dict[str, Any]:
    """Pairs that share a base are not independent, so an interval counts each base once."""
    differing, same = group[group.differs], group[~group.differs]
    bases = differing.base_problem.nunique()
    row = {"n": len(differing), **intervals.rate("counterfactual", differing.counterfactual, n=bases)}
    for name in ("base", "source", "others_kept"):
        if name in group:
            row |= intervals.rate(name, differing[name], prefix=f"{name}_", n=bases)
    kept = intervals.rate("kept", same.base, prefix="kept_", n=same.base_problem.nunique())
    return row | {"n_kept": len(same), **kept}


def _chart(feature: Feature) -> Curves:
    return Curves(
        y="counterfactual",
        beside=["source", "kept"],
        hue=["direction"],
        title=f"Swapping the {feature.name} at {feature.at}",
        labels={
            "counterfactual": "becomes the counterfactual",
            "source": "copies the source",
            "kept": "control pairs kept",
        },
    )
