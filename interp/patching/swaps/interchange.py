"""`interchange`: give the base one feature of the source, and see whose answer comes out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import pandas as pd

from interp.core.arguments import checked
from interp.core.errors import InputError, as_list, check_choice
from interp.engine.activations import Activations
from interp.engine.capture import capture_each
from interp.engine.checks.site_checks import check_layers, check_site
from interp.engine.recording import CacheLike
from interp.engine.runner import run_record
from interp.models.model import Model
from interp.models.sites import Layers, Site, site_shape
from interp.patching.edits.directions import Direction, fit_direction, without_provenance
from interp.patching.swaps.das import fit_das
from interp.patching.swaps.outcomes import rival_key, swap_pairs
from interp.patching.swaps.positions import check_fitted_there, position_groups, single_tokens, split_like_the_pairs
from interp.patching.swaps.rates import rates, rival_rates
from interp.patching.swaps.runs import Swap, at_slot, decoded
from interp.results.dependence import numbered_groups
from interp.results.figures.charts import Curves
from interp.results.result import Result
from interp.results.tensors import check_same_model
from interp.tasks.arithmetic.datasets import others_like
from interp.tasks.arithmetic.problem import Problem
from interp.tasks.features import Feature, feature_pairs
from interp.tasks.pairs import Pair, as_pairs
from interp.tasks.prompts import AnyPrompt, as_prompts, name_of
from interp.tokenization.positions import At, Format, Position

DirectionName = Literal["full", "probe", "pattern", "mean-diff", "random", "matched", "das"]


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
    """At each layer and position, swap the activation along each direction.

    Of the pairs whose feature differs, the table gives the share whose answer becomes the `counterfactual`, stays
    the `base` or copies the `source`, and the mean length of the change, `patch_size`. Of those whose feature is the
    same, it gives the share `kept`. Pairs in which those outcomes coincide are left out, and counted in `meta`.

    By default a probe is written along its `pattern`, and the control is `matched` in size to the mean difference.
    Patches along the `probe`'s own weights, or in a `random` direction, are often too small to do anything.

    Args:
        model: The model.
        pairs: (base, source) pairs of problems, or of prompts that have answers. `feature_pairs` makes them.
        feature: What is swapped, where, and what should come of it.
        directions: `full` is the whole vector, and a `Direction` is used as it is. The others are fitted on `train`,
            at each position apart. `matched` has the mean difference's size; `Direction.matched` gives any other's.
        train: Prompts that share no group with the pairs, or what `capture_each` gave for them. For problems the
            default is 800 others like the pairs.
        site: Where in a block to swap.
        layers: One layer, several, or by default all.
        positions: Where to swap, each in turn. A tuple among them is swapped together, as in
            `[("a.ones", "b.ones"), "last"]`. The default is the feature's own. All the tokens of a position are
            swapped, each along a direction of its own, so base and source must have as many there.
        rivals: Other features that the direction might hold. On the pairs where one predicts another answer than
            `feature` does, `tables["rivals"]` gives the share of answers that follow each of the two.
        rank: Of the fitted directions. The default is one less than the number of the feature's values.
        whole_answer: By default one token of the answer is scored. With this, the answer is decoded and scored
            whole. For a feature of one digit, `others_kept` is then the share whose other digits survive.
        other_digits: Check the rest of the answer without decoding, which is far quicker. `whole` is then the share
            that become the counterfactual with all their other digits, or tokens, intact.
        seed: Seeds the default `train`, the controls and DAS.
        cache: A `Cache` or a folder for the activations of `train`.
        **format: `template`, `chat` and `bos`, as `Format` describes.
    """
    listed, rivals = as_pairs(pairs), list(rivals)
    found = swap_pairs(model, listed, feature, format, rivals)
    site = check_site(model, site)
    site_shape(model, site)
    chosen = check_layers(model, site, layers)
    groups = position_groups([feature.at] if positions is None else positions, found)
    meta = run_record(model, [found[0].base])
    tested = [prompt for pair in listed for prompt in pair]

    wanted = as_list("directions", directions, (str, Direction))
    names = {check_choice("direction", name, DirectionName) for name in wanted if isinstance(name, str)}
    if "das" in names and max(map(len, groups)) > 1:
        raise InputError("das learns a subspace at one position, so it cannot swap several together.")
    if names - {"full"}:
        tokens = {at: single_tokens(at, found) for group in groups for at in group}
        needed = list(dict.fromkeys(token for each in tokens.values() for token in each))
        if isinstance(train, Mapping):
            acts = _checked_activations(train, needed, site)
        else:
            train = _default_train(tested, seed) if train is None else as_prompts("training prompts", train)
            if several := [at for at in tokens if len(tokens[at]) > 1]:
                train = split_like_the_pairs(model, train, several, found, format)
            acts = capture_each(model, train, needed, site=site, layers=chosen, cache=cache, **format)

    def fit(name: Any, at: Any) -> Sequence[Direction]:
        if name != "das":
            return [fit_direction(acts[at], feature.value, name, rank=rank, seed=seed)]
        last = acts[tokens[at][-1]]
        teaching = feature_pairs(last.prompts, feature, 256, seed=seed)
        teaching += feature_pairs(last.prompts, feature, 64, same=True, seed=seed)
        size = fit_direction(last, feature.value, rank=rank).rank
        there = replace(feature, at=at)
        return fit_das(model, teaching, there, layers=chosen, site=site, rank=size, seed=seed, **format)

    swaps = []
    for group in groups:
        for one in wanted:
            if one == "full":
                swaps += [Swap("full", site, layer, group, dict.fromkeys(group)) for layer in chosen]
                continue
            if isinstance(one, Direction):
                check_fitted_there(one, group, found)
            is_shared = isinstance(one, Direction) or one == "das"  # one subspace for all of a position's tokens
            where = group if is_shared else [token for at in group for token in tokens[at]]
            fitted = [[one] if isinstance(one, Direction) else fit(one, at) for at in where]
            for by_position in zip(*fitted, strict=True):  # DAS comes with its control
                for direction in by_position:
                    direction.check_unseen(tested)
                    check_same_model("direction", direction.meta, meta)
                subspaces = dict(zip(where, map(without_provenance, by_position), strict=True))
                first = by_position[0]
                swaps += [Swap(first.name, site, layer, group, subspaces) for layer in _shared_layers(first, chosen)]
    if len({(swap.direction, swap.position, swap.layer) for swap in swaps}) < len(swaps):
        raise InputError("two directions have the same name at the same layer, so their rows would be mixed.")

    rows, tried = [], []
    scored = decoded(model, found, feature, swaps) if whole_answer else at_slot(model, found, swaps, other_digits)
    for swap, pair, outcome in scored:
        row = {"direction": swap.direction, "layer": swap.layer}
        row |= {"base_problem": name_of(pair.base.source), "source_problem": name_of(pair.source.source)}
        agreeing = dict.fromkeys({rival_key(rival) for rival in rivals} - pair.disagreeing)
        rows.append(row | {"differs": pair.differs} | outcome | agreeing | {"position": swap.position})
        tried.append((pair.base.source, pair.source.source))
    by_pair = pd.DataFrame(rows).astype({rival_key(rival): "boolean" for rival in rivals})
    by_pair = by_pair.join(pd.DataFrame(numbered_groups(tried)))
    tables = {"pairs": by_pair} | ({"rivals": rival_rates(by_pair, feature, rivals)} if rivals else {})

    meta |= {"feature": feature.name, "site": site, "at": feature.at if positions is None else groups}
    meta |= {"whole_answer": whole_answer, "seeds": [seed], "n": len(found), "left_out": len(listed) - len(found)}
    return Result("interchange", rates(by_pair, feature), meta, tables, [_chart(feature, by_pair.position.unique())])


def _checked_activations(
    train: Mapping[Position, Activations], positions: Sequence[Position], site: str
) -> dict[Position, Activations]:
    for at in positions:
        if not isinstance(train.get(at), Activations) or train[at].meta.get("site", site) != site:
            raise InputError(f"train has no activations of {site} at {at!r}. interp.capture_each makes them.")
    return dict(train)


def _default_train(tested: list[Any], seed: int) -> list[Any]:
    if not all(isinstance(prompt, Problem) for prompt in tested):
        raise InputError("to fit directions for prompts, pass train=. Or pass directions=['full'], which needs none.")
    return others_like(tested, 800, seed)


def _shared_layers(direction: Direction, layers: Sequence[int]) -> list[int]:
    shared = [layer for layer in layers if layer in direction.layers]
    if not shared:
        raise InputError(f"the direction {direction.name!r} has the layers {list(direction.layers)}, not {layers[0]}.")
    return shared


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
