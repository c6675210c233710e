"""`interchange`: give the base one feature of the source, and see whose answer comes out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import pandas as pd

from interp.engine.activations import capture
from interp.engine.decoding import answers
from interp.engine.logits import top_token
from interp.engine.model import Model, tokenizer_of
from interp.engine.recording import CacheLike
from interp.engine.runner import run_record
from interp.engine.sites import Layers, check_layers, check_site, site_shape
from interp.engine.tokens import Format, token_text
from interp.errors import InputError, as_list, check_choice
from interp.patching.das import fit_das
from interp.patching.directions import Direction, fit_direction
from interp.patching.edits import Replace, apply, basis_at
from interp.patching.trials import Trial, stage, trials
from interp.patching.writes import confined
from interp.results import intervals
from interp.results.charts import Curves
from interp.results.result import Result
from interp.results.tensors import check_same_model
from interp.tasks.arithmetic.datasets import sample_problems
from interp.tasks.arithmetic.features import Feature
from interp.tasks.arithmetic.pairs import Pair, as_pairs, feature_pairs
from interp.tasks.arithmetic.problem import Problem, with_digit

_OUTCOMES = ("counterfactual", "base", "source")
_Run = tuple[str, int, Direction | None]


def interchange(
    model: Model,
    pairs: Iterable[Pair],
    feature: Feature,
    *,
    directions: Iterable[str | Direction] = ("full", "probe", "mean-diff", "random"),
    train: Iterable[Problem] | None = None,
    site: str = "resid_post",
    layers: Layers = None,
    rank: int | None = None,
    whole_answer: bool = False,
    seed: int = 0,
    cache: CacheLike = None,
    **format: Unpack[Format],
) -> Result:
    """At each layer, swap the activation at the feature's position along each direction.

    Of the pairs whose feature differs, the table gives the share whose digit at the slot becomes the
    `counterfactual`, stays the `base` or copies the `source`. Of those whose feature is the same, it gives the
    share `kept`. Pairs in which those outcomes coincide are left out, and counted in `meta`.

    A direction is `full` (the whole vector), a fitted `Direction`, or `probe`, `mean-diff`, `random` or `das`,
    to be fitted on `train`. The default for that is 800 other sums of the pairs' length. With `whole_answer`
    the answer is decoded and scored whole, and `others_kept` is the share whose other digits survive.
    """
    if not isinstance(feature, Feature):
        raise InputError(f"expected a Feature, such as interp.Feature.carry('tens'), not {feature!r}.")
    listed = as_pairs(pairs)
    found = trials(model, listed, feature, format)
    site = check_site(model, site)
    site_shape(model, site)
    chosen = check_layers(model, site, layers)
    meta = run_record(model, [found[0].base])
    tested = [problem for pair in listed for problem in pair]

    runs: list[_Run] = []
    wanted = as_list("directions", directions, (str, Direction))
    for direction in _fitted(model, wanted, feature, train, tested, site, chosen, rank, seed, cache, format):
        if direction is None:
            runs += [("full", layer, None) for layer in chosen]
            continue
        direction.check_unseen(tested)
        check_same_model("direction", direction.meta, meta)
        if not (shared := [layer for layer in chosen if layer in direction.layers]):
            direction.at(chosen[0])
        runs += [(direction.name, layer, direction) for layer in shared]
    if len({run[:2] for run in runs}) < len(runs):
        raise InputError("two directions have the same name at the same layer, so their rows would be mixed.")

    outcomes = (
        _decoded(model, found, feature, site, runs, format)
        if whole_answer
        else _at_slot(model, found, feature, site, runs)
    )
    by_pair = pd.DataFrame(
        {"direction": name, "layer": layer, "base_problem": str(trial.pair[0]), "source_problem": str(trial.pair[1])}
        | {"differs": trial.differs, **outcome}
        for (name, layer, _), trial, outcome in outcomes
    )
    table = pd.DataFrame(
        {"feature": feature.name, "layer": layer, "direction": name, **_rates(group)}
        for (name, layer), group in by_pair.groupby(["direction", "layer"], sort=False)
    )
    meta |= {"feature": feature.name, "site": site, "at": feature.at, "whole_answer": whole_answer, "seeds": [seed]}
    meta |= {"n": len(found), "left_out": len(listed) - len(found)}
    chart = Curves(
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
    return Result("interchange", table, meta, {"pairs": by_pair}, [chart])


def _fitted(
    model: Model,
    wanted: list[str | Direction],
    feature: Feature,
    train: Iterable[Problem] | None,
    tested: list[Problem],
    site: str,
    layers: tuple[int, ...],
    rank: int | None,
    seed: int,
    cache: CacheLike,
    format: Format,
) -> Iterator[Direction | None]:
    """Each direction, fitted if it was only named. None is the whole vector."""
    kinds = ("full", "probe", "mean-diff", "random", "das")
    if {check_choice("direction", name, kinds) for name in wanted if isinstance(name, str)} - {"full"}:
        taken, like = {problem.operands for problem in tested}, tested[0]
        if train is None:
            size = len(str(like.answer))
            train = sample_problems(
                800, digits=like.width, answer_digits=size, where=lambda p: p.operands not in taken, seed=seed
            )
        train = as_list("training problems", train, Problem)
        acts = capture(model, train, at=feature.at, site=site, layers=layers, cache=cache, **format)
    for name in wanted:
        if isinstance(name, Direction) or name == "full":
            yield name if isinstance(name, Direction) else None
        elif name == "das":
            pairs = [
                pair
                for n, same in ((256, False), (64, True))
                for pair in feature_pairs(train or (), feature, n, same=same, seed=seed)
            ]
            size = fit_direction(acts, feature.value, rank=rank).rank
            yield from fit_das(model, pairs, feature, layers=layers, site=site, rank=size, seed=seed, **format)
        else:
            yield fit_direction(acts, feature.value, name, rank=rank, seed=seed)


def _at_slot(
    model: Model, found: Sequence[Trial], feature: Feature, site: str, runs: Sequence[_Run]
) -> Iterator[tuple[_Run, Trial, dict[str, Any]]]:
    tokenizer = tokenizer_of(model)
    bases = [basis_at(model, direction, site, layer) for _, layer, direction in runs]
    layers = tuple(sorted({layer for _, layer, _ in runs}))
    for start in range(0, len(found), 512):  # so that the sources' activations take bounded memory
        batch = found[start : start + 512]
        readout, positions, donors = stage(model, batch, feature, site, layers)
        variants = [
            [confined(site, layer, positions, donors.at(layer), basis=basis)]
            for (_, layer, _), basis in zip(runs, bases, strict=True)
        ]
        for run, row in zip(runs, readout.scores(top_token, variants), strict=True):
            for trial, token in zip(batch, map(int, row), strict=True):
                outcome = trial.outcome(tokenizer.decode([token]))
                yield run, trial, {"written": token_text(tokenizer, token), **outcome}


def _decoded(
    model: Model, found: Sequence[Trial], feature: Feature, site: str, runs: Sequence[_Run], format: Format
) -> Iterator[tuple[_Run, Trial, dict[str, Any]]]:
    bases, sources = ([trial.pair[side] for trial in found] for side in (0, 1))
    for run in runs:
        with apply(model, Replace(site=site, layers=run[1], at=feature.at, source=sources, subspace=run[2])):
            written = answers(model, bases, **format)
        for trial, number in zip(found, written, strict=True):
            base, source = trial.pair
            wanted = feature.counterfactual(base, source) if trial.differs else base.answer
            others = number is not None and with_digit(number, feature.place, base.digit(feature.place)) == base.answer
            hits = dict(zip(_OUTCOMES, (number == n for n in (wanted, base.answer, source.answer)), strict=True))
            yield run, trial, {"written": "" if number is None else str(number), **hits, "others_kept": others}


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
