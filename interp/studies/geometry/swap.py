"""Whether the model uses the shape of numbers: a fit is written in place of a state (Kantamneni and Tegmark)."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import interp
from interp.studies.claims import FAILS, GEOMETRY, HOLDS, UNSURE, USES, Verdict, above, clears, weakest
from interp.studies.common.causal import TooFew, unless_too_few
from interp.studies.common.phrases import with_interval
from interp.studies.geometry.number_tasks import AT, NumberTask, choose_task
from interp.studies.geometry.recovery import MEAN, REAL, SOME, Recovery, random_like, without
from interp.studies.geometry.swap_summary import READING, charts, curves, findings
from interp.studies.number_line.number_lists import at_layers, spellings

FEWEST_NUMBERS, LEAST_GAP = 30, 0.1
AT_EVERY_LAYER = ("line", "shuffled-line", "helix", "last-token", without("line"), random_like("line"))
CAPTIONS = {
    "main": "Look for layers where the line or the helix recovers most of the behaviour, and whether they are the "
    "orderly ones. If the last token alone does as well, the shape is not shown to matter.",
    "bases": "Look for a shape near 1 whose shuffled version and polynomial are not.",
    "removed": "Look for a part whose removal costs more than a random change as large.",
}


@interp.study(topic=GEOMETRY, captions=CAPTIONS)
@unless_too_few("layer", "basis", "rank", "recovered", "low", "high")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Overwrite a number's state, at its last token, with a fit that was made on other numbers.

    The mean state comes first, and shows at which layers anything still depends on that state. There, write the line
    and the helix, and take the line out of the real state. At the most orderly of those layers, do so with every basis
    and every part of the helix. `--layers` or the paper preset does all of it at each layer.
    """
    with interp.reusing_runs(model):
        task = choose_task(model, settings)
        if len(task.numbers) < FEWEST_NUMBERS:
            raise TooFew(f"The fits need {FEWEST_NUMBERS} distinct first operands, and there are {len(task.numbers)}.")
        acts = interp.capture(model, list(task.numbers), at=AT, cache=settings.cache, **settings.format)
        if missing := set(settings.layers or ()) - set(acts.layers):
            raise interp.InputError(f"this model has layers 0 to {acts.layers[-1]}, not {max(missing)}.")
        orderliness = pd.Series(interp.orderliness(acts), acts.layers)
        spelt = spellings(model, settings, task.numbers)
        bases = bases_and_controls(list(task.numbers.values()), spelt, settings.seed)

        baselines, gaps = where_the_state_matters(task, acts)
        layers = gaps.layer[gaps.tested].tolist()
        is_split = any(len(spelling) > 1 for spelling in spelt)  # then the embedding knows the last token alone
        main = int(orderliness[[layer for layer in layers if layer > 0 or not is_split] or layers].idxmax())
        variants: dict[tuple[int, str], Any] = {}
        for layer in layers:
            is_whole = layer == main or settings.layers or settings.preset == "paper"
            edits = swaps_and_removals(task, acts, layer, bases).items()
            variants |= {(layer, state): edit for state, edit in edits if is_whole or state in AT_EVERY_LAYER}
        prompts = pd.concat([baselines, task.scores(variants)])

    ranks = {name: basis if isinstance(basis, int) else basis.shape[1] for name, basis in bases.items()}
    table, removed = shares(Recovery.by_layer(prompts), ranks, acts.values.shape[-1])
    drawn = curves(table, removed, orderliness).assign(task=task.meta["task"])  # compared models can differ in it
    tables = {"removed": removed, "layers": gaps, "curves": drawn, "prompts": prompts}
    meta = task.meta | {"main_layer": main, "n": len(task.tested), "n_numbers": len(task.numbers)}
    meta["tokens_per_number"] = float(np.mean(list(map(len, spelt))))
    figures, sentences = charts(tables, meta), findings(table, tables, meta)
    return interp.Result("geometry-swap", table, meta, tables, figures, sentences, READING)


def bases_and_controls(numbers: list[int], spelt: Sequence[Sequence[int]], seed: int) -> dict[str, Any]:
    """Where numbers share tokens, the shuffled controls relabel the digits, and so keep what the tokens tell.

    There, `last-token` is the mean state of the other numbers that end in the same token.
    """
    bases: dict[str, Any] = interp.number_bases(numbers)
    bases = {name: basis for name, basis in bases.items() if not name.startswith("base")}
    bases |= {"pca-1": 1, "pca-helix": bases["helix"].shape[1]}
    endings, ending = np.unique([spelling[-1] for spelling in spelt], return_inverse=True)
    rng = random.Random(seed)
    if 1 < len(endings) < len(numbers):
        bases["last-token"] = np.eye(len(endings))[ending, 1:]
        relabelled = str.maketrans("0123456789", "".join(rng.sample("0123456789", 10)))
        shuffled = [int(str(number).translate(relabelled)) for number in numbers]
    else:
        shuffled = rng.sample(numbers, len(numbers))
    return bases | {f"shuffled-{name}": interp.number_bases(shuffled)[name] for name in ("line", "helix")}


def write(task: NumberTask, acts: interp.Activations, layer: int, basis: Any, **more: Any) -> interp.patching.Replace:
    """The edit that gives each tested number the state that `fit_basis` gives it."""
    fitted = interp.fit_basis(at_layers(acts, [layer]), task.numbers.values(), basis, seed=task.settings.seed, **more)
    return interp.patching.Replace(layers=layer, at=AT, values=fitted.select(task.tested).layer(layer))


def parts_of_the_helix(bases: dict[str, Any]) -> dict[str, Any]:
    """Less any circle that repeats earlier ones, as period 10 does period 2 among multiples of 5."""
    parts = {"line": bases["line"]}
    for name in (name for name in bases if name.startswith("circle")):
        columns = np.hstack([*parts.values(), bases[name]])
        if np.linalg.matrix_rank((columns - columns.mean(0)) / columns.std(0), tol=1e-6) == columns.shape[1]:
            parts[name] = bases[name]
    return parts


def swaps_and_removals(task: NumberTask, acts: interp.Activations, layer: int, bases: dict[str, Any]) -> dict[str, Any]:
    """A part is removed as the whole helix's fit has it, since a line alone also fits much of a slow circle."""
    edits = {name: write(task, acts, layer, basis) for name, basis in bases.items()}
    parts = parts_of_the_helix(bases)
    for name, removed in [*zip(parts, parts, strict=True), ("helix", list(parts))]:
        edits[without(name)] = write(task, acts, layer, parts, remove=removed)
        edits[random_like(name)] = edits[without(name)].matched(task.settings.seed)
    return edits


def where_the_state_matters(task: NumberTask, acts: interp.Activations) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each number's score with its real state and with the mean, and by layer the `gap` between the two.

    Once later tokens have read the number the gap closes, and a share of it would be noise.
    """
    settings, depth = task.settings, task.model.cfg.n_layers
    layers = list(settings.layers or range(0, depth, settings.by_preset(max(1, depth // 8), 1)))
    scores = task.scores({(0, REAL): []} | {(layer, MEAN): write(task, acts, layer, 0) for layer in [0, *layers]})
    real, rows = scores[scores.state == REAL], []
    for layer, mean in scores[scores.state == MEAN].groupby("layer"):
        gap = interp.intervals.mean("gap", real.value.to_numpy() - mean.value.to_numpy())
        tested = layer in layers and gap["low"] > 0 and gap["gap"] >= LEAST_GAP
        rows.append({"layer": layer, REAL: real.value.mean(), MEAN: mean.value.mean(), **gap, "tested": tested})
    gaps = pd.DataFrame(rows)
    if not gaps.tested.any():
        reason = (
            f"On {task.meta['task']}, at no layer tried does the mean state of {task.meta['number']} lower "
            f"{task.meta['behaviour']} ({real.value.mean():z.2f}) by {LEAST_GAP} or more."
        )
        raise TooFew(" ".join(filter(None, [task.meta.get("cannot_add"), reason])))
    return pd.concat([*(real.assign(layer=layer) for layer in gaps.layer), scores[scores.state == MEAN]]), gaps


def shares(by_layer: dict[int, Recovery], ranks: dict[str, int], width: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """What each fit recovers, and what is lost with each part."""
    recovered, removed = [], []
    for layer, one in by_layer.items():
        for name, rank in {MEAN: 0, **ranks, REAL: width}.items():
            key = {"layer": layer, "basis": "pca" if name.startswith("pca") else name, "rank": rank}
            if name in one.scores:
                more = {"value": one.scores[name].mean(), "fit": f"{key['basis']}, rank {rank}"}
                recovered.append(key | one.lead(name, name="recovered") | more)
            if without(name) in one.scores:
                control = one.lead(REAL, random_like(name), "random", prefix="random_")
                removed.append(key | one.lead(REAL, without(name), "lost") | control)
    return pd.DataFrame(recovered), pd.DataFrame(removed)


def at_some_layer(result: interp.Result, judge: Callable[[Recovery], Verdict]) -> Verdict:
    """It holds if it does at one layer, and fails if it does at all. The intervals are widened for that choice.

    The numbers are those of the main layer, unless another comes out better.
    """
    by_layer = Recovery.by_layer(result.tables["prompts"], widened=True)
    judged = {layer: judge(one) for layer, one in by_layer.items()}
    main = result.meta["main_layer"]
    layer = max(judged, key=lambda layer: ([FAILS, UNSURE, HOLDS].index(judged[layer].outcome), layer == main))
    where = f"{result.meta['task']}, at layer {layer} (layers tried: {len(judged)})"
    return Verdict(judged[layer].outcome, f"{where}: {judged[layer].numbers}")


@run.claim(
    "Written alone in place of the state at a number's last token, a line returns most of the behaviour.",
    rule="At some layer, a line fitted on other numbers recovers 0.5 or more, and more than one fitted to shuffled "
    "values. Removing it from the real state costs more than a random change as large. It fails if, at every layer "
    f"tried, the line recovers less than 0.5 and removing it costs less than {SOME}. Where a number is several "
    "tokens, the line is nearly its leading digit, whose own token is left as it is. A failure then does not show "
    "that size goes unused.",
)
def number_line_is_used(result: interp.Result) -> Verdict:
    def judge(one: Recovery) -> Verdict:
        line, lost, to_random = one.lead("line"), one.lead(REAL, without("line")), one.lead(REAL, random_like("line"))
        outcome = weakest([above(line["low"], line["high"], 0.5), HOLDS if one.line_beats_its_controls() else UNSURE])
        if outcome == FAILS and lost["high"] >= SOME:  # it is not enough alone, but may still be needed
            outcome = UNSURE
        recovers, costs = ("{share:z.2f} ({low:z.2f} to {high:z.2f})".format(**share) for share in (line, lost))
        return Verdict(outcome, f"it recovers {recovers}; removing it costs {costs}, random {to_random['share']:z.2f}")

    return at_some_layer(result, judge)


@run.claim(
    "Periodic parts are used: a helix returns more of the behaviour than a line does.",
    rule=f"At some layer it recovers {SOME} more than the line. It beats a polynomial of its rank, a line for each "
    "digit, a helix of shuffled values and, where numbers share tokens, the last token alone. The quick preset tests "
    "that at one layer. Any code for the last digit is periodic, so this does not show that digits lie on circles.",
)
def periods_are_used(result: interp.Result) -> Verdict:
    def judge(one: Recovery) -> Verdict:
        rivals = ("polynomial", "digit-lines", "shuffled-helix", "last-token")
        controls = [name for name in rivals if name in one.scores]
        lead = one.lead("helix", "line")
        outcomes = [above(lead["low"], lead["high"], SOME), *(clears(one.lead("helix", c)["low"], 0) for c in controls)]
        numbers = ", ".join(f"{name} {one.lead(name)['share']:z.2f}" for name in ("helix", "line", *controls))
        return Verdict(weakest(outcomes if "polynomial" in controls else [*outcomes, UNSURE]), numbers)

    return at_some_layer(result, judge)


@number_line_is_used.answers(USES, "Does it read a number line at a number's last token?")
def about_the_line(result: interp.Result) -> str:
    lines = result.table.query("basis == 'line'")
    by_layer = Recovery.by_layer(result.tables["prompts"], widened=True).values()
    worst = max((one.lead(REAL, without("line")) for one in by_layer), key=lambda lost: lost["high"])
    other_tokens = " Its other tokens were not tested." if result.meta["tokens_per_number"] > 1 else ""
    return (
        f"On {result.meta['task']}, the line alone restores at best {max(0, lines.recovered.max()):.0%} of what a "
        f"number's last token adds. Removing it costs up to {with_interval(*worst.values())}."
        f"{other_tokens}"
    )
