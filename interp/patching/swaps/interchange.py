"""`interchange`: give the base prompt one feature of the source prompt, and see whose answer comes out.

The file follows the method's steps in order: check the arguments, capture the training activations, fit the
directions, run and score the swaps, and tabulate. `outcomes.py` defines the answers that a swap can lead to.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_choice
from interp.engine.activations import Activations
from interp.engine.capture import capture_each
from interp.engine.checks.sites import check_layers, check_site
from interp.engine.collecting import CacheLike
from interp.engine.runner import run_provenance
from interp.models.dictionary import LATENTS
from interp.models.model import Model, tokenizer_of
from interp.models.sites import Layers, Site, site_shape
from interp.patching.edits.applying import apply
from interp.patching.edits.directions import Direction, fit_direction, without_provenance
from interp.patching.edits.kinds import Edit, PerPrompt, Replace
from interp.patching.swaps.das import fit_das
from interp.patching.swaps.outcomes import SwapPair, decode_outcomes, rival_key, swap_pairs
from interp.patching.variants import greedy_tokens, judge_replies, measure_each
from interp.results import intervals
from interp.results.dependence import numbered_groups
from interp.results.figures.charts import Curves
from interp.results.result import Result
from interp.results.tensors import check_same_model
from interp.tasks.arithmetic.datasets import others_like
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.features import Feature, feature_pairs
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import AnyPrompt, as_prompts, name_of
from interp.tokenization.encoding import encode, with_answer
from interp.tokenization.positions import At, Format, Position, as_positions, token_text

DirectionName = Literal["full", "probe", "pattern", "mean-diff", "random", "matched", "das"]

_PAIRS_AT_ONCE = 512
"""Bounds the memory that the sources' activations take."""


@checked
def interchange(
    model: Model,
    pairs: Iterable[Pair],
    feature: Feature,
    *,
    directions: Iterable[DirectionName | Direction] = ("full", "pattern", "mean-diff", "matched"),
    train: Iterable[AnyPrompt] | Mapping[Position, Activations] | None = None,
    site: Site = "resid_post",
    layers: Layers = None,
    positions: Iterable[At] | None = None,
    rivals: Iterable[Feature] = (),
    rank: int | None = None,
    whole_answer: bool = False,
    other_digits: bool = False,
    seed: int = 0,
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> Result:
    """Swap the source's activation into the base along each direction, at each layer and position in turn.

    For pairs whose feature differs, the table gives the share of answers that become the `counterfactual`, stay the
    `base`'s or copy the `source`'s, and `patch_size`, the mean length of the change. For control pairs, whose feature
    is the same, it gives the share of answers that are `kept`. A pair whose outcomes cannot be told apart is left out,
    and counted in `meta`. `tables["pairs"]` has a row for each swap and pair.

    The defaults write a probe along its `pattern`, and use a control `matched` in size to the mean difference.
    A patch along the `probe`'s own weights, or in a `random` direction, is often too small to do anything.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems, or of prompts that have answers. `feature_pairs` makes them.
        feature: The variable to swap, its position, and the answer that the swap should give.
        directions: `full` swaps the whole vector, and a `Direction` is used as it is. The other kinds are fitted on
            `train`, separately at each position. To match another size than the mean difference's, pass
            `Direction.matched()`.
        train: Prompts that share no group with the pairs, or their activations from `capture_each`. For problems,
            the default is 800 other problems like the pairs.
        site: Where in a block to swap.
        layers: One layer, several, or by default all.
        positions: The positions to swap, each in turn. Positions in a tuple are swapped together, as in
            `[("a.ones", "b.ones"), "last"]`. The default is the feature's position. Every token of a position is
            swapped, each along its own direction, so the base and the source must have as many tokens there.
        rivals: Other features that the direction might hold. On the pairs where a rival and `feature` predict
            different answers, `tables["rivals"]` gives the share of answers that follow each.
        rank: The rank of the fitted directions. The default is one less than the number of the feature's values.
        whole_answer: Decode the answer and score all of it, instead of one token. For a feature of one digit,
            the column `others_kept` is then the share of answers whose other digits survive.
        other_digits: Check the rest of the answer without decoding, which is far quicker. The column `whole` is then
            the share of answers that equal the counterfactual in every digit, or token.
        seed: Seeds the default `train`, the controls and DAS.
        cache: A `Cache` or a folder for the activations of `train`.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed, rivals = as_pairs(pairs), list(rivals)
    usable = swap_pairs(model, listed, feature, format, rivals)
    site = check_site(model, site)
    site_shape(model, site)  # refuses a site that cannot be edited
    chosen = check_layers(model, site, layers)
    groups = _position_groups([feature.at] if positions is None else positions, usable)
    kinds = _checked_directions(directions, groups, usable)
    tested = [prompt for pair in listed for prompt in pair]
    meta = run_provenance(model, [pair.base for pair in usable], written=[site])
    setup = _Setup(model, usable, tested, feature, site, chosen, groups, rank, seed, format)

    needs_fitting = any(isinstance(kind, str) and kind != "full" for kind in kinds)
    acts = _capture_training(setup, train, cache) if needs_fitting else {}
    swaps = _plan_swaps(setup, kinds, acts, meta)
    outcomes = _score_whole_answers(setup, swaps) if whole_answer else _score_one_token(setup, swaps, other_digits)

    by_pair = _pair_table(outcomes, rivals)
    tables = {"pairs": by_pair} | ({"rivals": _rival_rates(by_pair, feature, rivals)} if rivals else {})
    meta |= {"feature": feature.name, "site": site, "at": feature.at if positions is None else groups}
    meta |= {"whole_answer": whole_answer, "seeds": [seed], "n": len(usable), "left_out": len(listed) - len(usable)}
    return Result("interchange", _rates(by_pair, feature), meta, tables, [_chart(feature, by_pair.position.unique())])


@dataclass(frozen=True)
class _Setup:
    """The checked arguments of one call."""

    model: Model
    pairs: list[SwapPair]
    tested: list[Any]
    """Every prompt of the given pairs. No direction may have been fitted on these."""
    feature: Feature
    site: Site
    layers: tuple[int, ...]
    groups: list[list[Position]]
    """The positions to swap in turn. The positions within a group are swapped together."""
    rank: int | None
    seed: int
    format: Format


# Step 1: check the positions and the directions against the pairs.


def _position_groups(positions: Iterable[At], pairs: Sequence[SwapPair]) -> list[list[Position]]:
    groups = [as_positions(at) for at in as_list("positions", [positions] if isinstance(positions, str) else positions)]
    for group in groups:
        for pair in pairs:
            tokens = [token for at in group for token in pair.positions(at)[0]]
            if len(set(tokens)) < len(tokens):
                raise InputError(f"two of {group} share one token in {pair.base}, which would be swapped twice.")
    return groups


def _checked_directions(directions: Iterable[Any], groups: list[list[Position]], pairs: list[SwapPair]) -> list[Any]:
    kinds = as_list("directions", directions, (str, Direction))
    several = [at for group in groups for at in group if any(len(pair.positions(at)[0]) > 1 for pair in pairs)]
    for kind in kinds:
        if isinstance(kind, str):
            check_choice("direction", kind, DirectionName)
        elif several and kind.meta.get("pooling") == "last":
            raise InputError(
                f"{several[0]!r} is several tokens, and the direction {kind.name!r} was fitted on one. Name the kind "
                "of direction, such as 'mean-diff', to have one fitted for each token. Or swap one token, as "
                f"'{several[0]}[-1]'."
            )
    if "das" in kinds and max(map(len, groups)) > 1:
        raise InputError("das learns a subspace at one position, so it cannot swap several together.")
    return kinds


# Step 2: capture the activations that the directions are fitted on.


def _capture_training(setup: _Setup, train: Any, cache: CacheLike) -> dict[Position, dict[Position, Activations]]:
    """The training activations, by position and then by each token of that position."""
    tokens = {at: _token_names(at, setup.pairs) for group in setup.groups for at in group}
    needed = list(dict.fromkeys(name for names in tokens.values() for name in names))
    if not isinstance(train, Mapping):
        prompts = _training_prompts(setup, train, {at: len(names) for at, names in tokens.items() if len(names) > 1})
        train = capture_each(
            setup.model, prompts, needed, site=setup.site, layers=setup.layers, cache=cache, **setup.format
        )
    for name in needed:
        if not isinstance(train.get(name), Activations) or train[name].meta.get("site", setup.site) != setup.site:
            raise InputError(f"train has no activations of {setup.site} at {name!r}. interp.capture_each makes them.")
    return {at: {name: train[name] for name in names} for at, names in tokens.items()}


def _token_names(at: Position, pairs: Sequence[SwapPair]) -> list[Position]:
    """A name for each token of a position, such as `b[0]` and `b[1]`."""
    lengths = {len(pair.positions(at)[0]) for pair in pairs}
    if len(lengths) > 1:
        raise InputError(
            f"{at!r} is {min(lengths)} to {max(lengths)} tokens long in these pairs, and a direction is fitted for "
            f"each token. Use pairs of one length, directions=['full'], or the last token alone: '{at}[-1]'."
        )
    (length,) = lengths
    return [at] if length == 1 else [f"{at}[{i}]" for i in range(length)]


def _training_prompts(setup: _Setup, train: Iterable[AnyPrompt] | None, lengths: dict[Position, int]) -> list[Any]:
    """The given or default training prompts that have `lengths` tokens at those positions, as the pairs do."""
    if train is None and not all(isinstance(prompt, Problem) for prompt in setup.tested):
        raise InputError("to fit directions for prompts, pass train=. Or pass directions=['full'], which needs none.")
    prompts = others_like(setup.tested, 800, setup.seed) if train is None else as_prompts("training prompts", train)
    if not lengths:
        return prompts
    encoded = encode(setup.model, prompts, **setup.format)
    kept = [one.source for one in encoded if all(len(one.positions(at)) == n for at, n in lengths.items())]
    if not kept:
        raise InputError(f"no training prompt has as many tokens as the pairs do at each position: {lengths}.")
    return kept


# Step 3: fit the directions, and list the swaps to run.


@dataclass(frozen=True)
class _Intervention:
    """One swap, which becomes one row of the table."""

    direction: str
    layer: int
    position: str
    subspaces: Mapping[Position, Direction | None]
    """The subspace to swap at each position, or at each token. None stands for the whole vector."""
    matched_seed: int | None = None
    """If set, each edit's random control is applied in its place."""

    def edits(self, site: Site, pairs: Sequence[SwapPair]) -> list[Edit]:
        sources = [pair.source for pair in pairs]
        edits: list[Edit] = []
        for name, subspace in self.subspaces.items():
            at = PerPrompt(*zip(*(pair.positions(name) for pair in pairs), strict=True))
            edits.append(Replace(site=site, layers=self.layer, at=at, subspace=subspace, source=sources))
        return edits if self.matched_seed is None else [edit.matched(self.matched_seed) for edit in edits]


def _plan_swaps(setup: _Setup, kinds: list[Any], acts: Mapping[Any, Any], meta: dict[str, Any]) -> list[_Intervention]:
    swaps = []
    for group in setup.groups:
        position = " + ".join(map(str, group))
        for kind in kinds:
            if kind == "full":
                swaps += [_Intervention("full", layer, position, dict.fromkeys(group)) for layer in setup.layers]
                continue
            # A latent's scale is arbitrary, so there the control must match what the swap decodes to.
            by_edit = kind == "matched" and setup.site == LATENTS
            for fitted in _fit(setup, "mean-diff" if by_edit else kind, group, acts):
                for direction in fitted.values():
                    direction.check_unseen(setup.tested)
                    check_same_model("direction", direction.meta, meta)
                first = next(iter(fitted.values()))
                layers = [layer for layer in setup.layers if layer in first.layers]
                if not layers:
                    raise InputError(
                        f"the direction {first.name!r} has the layers {list(first.layers)}, not {setup.layers[0]}."
                    )
                subspaces = {at: without_provenance(direction) for at, direction in fitted.items()}
                name, seed = ("matched", setup.seed) if by_edit else (first.name, None)
                swaps += [_Intervention(name, layer, position, subspaces, seed) for layer in layers]
    if len({(swap.direction, swap.position, swap.layer) for swap in swaps}) < len(swaps):
        raise InputError("two directions have the same name at the same layer, so their rows would be mixed.")
    return swaps


def _fit(setup: _Setup, kind: Any, group: list[Position], acts: Mapping[Any, Any]) -> list[dict[Any, Direction]]:
    """One kind of direction at each position or token of a group. DAS gives a second entry, for its control."""
    feature, rank, seed = setup.feature, setup.rank, setup.seed
    if isinstance(kind, Direction):
        return [dict.fromkeys(group, kind)]
    if kind != "das":
        by_token = {name: own for at in group for name, own in acts[at].items()}
        return [{name: fit_direction(own, feature.value, kind, rank=rank, seed=seed) for name, own in by_token.items()}]

    (at,) = group
    *_, last_token = acts[at].values()
    pairs = feature_pairs(last_token.prompts, feature, 256, seed=seed)
    pairs += feature_pairs(last_token.prompts, feature, 64, same=True, seed=seed)
    rank = fit_direction(last_token, feature.value, rank=rank).rank
    options: dict[str, Any] = {"layers": setup.layers, "site": setup.site, "rank": rank, "seed": seed, **setup.format}
    return [{at: direction} for direction in fit_das(setup.model, pairs, replace(feature, at=at), **options)]


# Step 4: run the swaps, and score what the model writes.

_Outcomes = Iterator[tuple[_Intervention, SwapPair, dict[str, Any]]]


def _score_one_token(setup: _Setup, swaps: list[_Intervention], other_digits: bool) -> _Outcomes:
    """One pass serves every swap. For `other_digits`, the counterfactual is fed in, and all its tokens are checked."""
    model = setup.model
    for start in range(0, len(setup.pairs), _PAIRS_AT_ONCE):
        batch = setup.pairs[start : start + _PAIRS_AT_ONCE]
        if other_digits:
            fed = [with_answer(model, pair.base, pair.answers["counterfactual"]) for pair in batch]
            reads = [prompt.slots for prompt in fed]
        else:
            fed, reads = [pair.base for pair in batch], [(pair.slot,) for pair in batch]
        variants = [swap.edits(setup.site, batch) for swap in swaps]
        written, sizes = measure_each(model, fed, variants, reads, greedy_tokens, edited_sources=True)
        whole = judge_replies(model, fed, variants, written, edited_sources=True) if other_digits else []
        for v, swap in enumerate(swaps):
            for p, pair in enumerate(batch):
                token = int(written[v][p][reads[p].index(pair.slot)])
                outcome: dict[str, Any] = {"written": token_text(tokenizer_of(model), token)}
                outcome |= {name: token == expected for name, expected in pair.tokens.items()}
                if other_digits:
                    outcome["whole"] = whole[v][p]
                yield swap, pair, outcome | {"patch_size": sizes[v, p]}


def _score_whole_answers(setup: _Setup, swaps: list[_Intervention]) -> _Outcomes:
    """Decode greedily under each swap in turn."""
    model, pairs = setup.model, setup.pairs
    bases, variants = [pair.base for pair in pairs], [swap.edits(setup.site, pairs) for swap in swaps]
    _, sizes = measure_each(model, bases, variants, [base.slots[-1:] for base in bases], greedy_tokens)
    for v, swap in enumerate(swaps):
        with apply(model, variants[v]):
            outcomes = decode_outcomes(model, pairs, setup.feature)
        for pair, outcome, size in zip(pairs, outcomes, sizes[v], strict=True):
            yield swap, pair, outcome | {"patch_size": size}


# Step 5: tabulate.


def _pair_table(outcomes: _Outcomes, rivals: list[Feature]) -> pd.DataFrame:
    """A row for each swap and pair. A rival's column is empty where the rival agrees with the feature."""
    rival_columns = [rival_key(rival) for rival in rivals]
    rows, pairs = [], []
    for swap, pair, outcome in outcomes:
        base, source = pair.base.source, pair.source.source
        row = {"direction": swap.direction, "layer": swap.layer}
        row |= {"base_problem": name_of(base), "source_problem": name_of(source), "differs": pair.differs}
        undisputed = {column: None for column in rival_columns if pair.tokens[column] == pair.target}
        rows.append(row | outcome | undisputed | {"position": swap.position})
        pairs.append((base, source))
    table = pd.DataFrame(rows).astype(dict.fromkeys(rival_columns, "boolean"))
    return table.join(pd.DataFrame(numbered_groups(pairs)))


def _rates(by_pair: pd.DataFrame, feature: Feature) -> pd.DataFrame:
    rows = []
    for (position, direction, layer), pairs in by_pair.groupby(["position", "direction", "layer"], sort=False):
        differing, same = pairs[pairs.differs], pairs[~pairs.differs]
        row = {"feature": feature.name, "layer": layer, "direction": direction, "n": len(differing)}
        row |= intervals.rate("counterfactual", differing.counterfactual, pairs=_groups(differing))
        for name in ("base", "source", "others_kept", "whole"):
            if name in pairs:
                row |= intervals.rate(name, differing[name], prefix=f"{name}_", pairs=_groups(differing))
        row |= {"n_kept": len(same)} | intervals.rate("kept", same.base, prefix="kept_", pairs=_groups(same))
        rows.append(row | {"position": position, "patch_size": differing.patch_size.mean()})
    return pd.DataFrame(rows)


def _rival_rates(by_pair: pd.DataFrame, feature: Feature, rivals: list[Feature]) -> pd.DataFrame:
    """On the pairs where the feature and a rival predict different answers, the share of answers that follow each.

    Pairs whose feature differs weigh as much in total as control pairs, so a swap that does nothing scores 50%.
    """
    rows = []
    for (position, direction, layer), pairs in by_pair.groupby(["position", "direction", "layer"], sort=False):
        for rival in rivals:
            disputed = pairs.dropna(subset=rival_key(rival))
            weights = 1 / disputed.groupby("differs").differs.transform("size")
            row = {"feature": feature.name, "rival": rival.name, "position": position, "layer": layer}
            row |= {"direction": direction, "n": len(disputed), "n_differs": int(disputed.differs.sum())}
            for name, column in (("follows_feature", "counterfactual"), ("follows_rival", rival_key(rival))):
                hits = disputed[column]
                row |= intervals.rate(name, hits, prefix=f"{name}_", pairs=_groups(disputed), weights=weights)
            rows.append(row)
    return pd.DataFrame(rows)


def _groups(pairs: pd.DataFrame) -> list[tuple[int, int]]:
    return list(zip(pairs.base_group, pairs.source_group, strict=True))


def _chart(feature: Feature, positions: Sequence[str]) -> Curves:
    return Curves(
        y="counterfactual",
        beside=["source", "kept"],
        hue=["direction"],
        panels=["position"] if len(positions) > 1 else [],
        title=f"Swapping the {feature.name} at {', or at '.join(positions)}",
        labels={
            "counterfactual": "becomes the counterfactual",
            "source": "copies the source",
            "kept": "control pairs kept",
        },
    )
