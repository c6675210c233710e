"""Whether the model uses the shape of numbers: a fit is written in place of a state (Kantamneni and Tegmark)."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import interp
from interp.studies.claims import (
    FAILS,
    FROM_WORST_TO_BEST,
    GEOMETRY,
    HOLDS,
    UNSURE,
    USES,
    Answer,
    Evidence,
    Verdict,
    above,
    clears,
    weakest,
)
from interp.studies.common.causal import FEWEST, TooFew, unless_too_few
from interp.studies.common.phrases import RANDOM_CHANGE
from interp.studies.common.selection import at_layers
from interp.studies.geometry.number_tasks import AT, LEADING, NumberTask, choose_task
from interp.studies.number_line.number_lists import token_ids

FEWEST_NUMBERS, LEAST_GAP = 30, 0.1
CAPTIONS = {
    "main": "Look for layers where the line or the helix recovers most of the behaviour, and whether they are the "
    "orderly ones. If the last token alone does as well, the shape is not shown to matter.",
    "bases": "Look for a shape near 1 whose shuffled version and polynomial are not.",
    "removed": "Look for a part whose removal costs more than a random change as large.",
}
REAL, MEAN = "real", "mean"
TOKENS = {"prompts": "last", "leading": "first"}
"""The token of the number that each table of scores is about."""
SOME = 0.1
"""The least share that counts as a part of the behaviour."""
READING = (
    "A share of 0 is the behaviour with the mean state written at the number, and 1 is that with its real state. A "
    "shape is enough if it returns a high share alone, and needed if removing it costs more than a random change as "
    "large. Orderliness is of the same states. No share is drawn where the mean state does nearly as well."
)


def without(part: str) -> str:
    return f"without {part}"


def random_like(part: str) -> str:
    """The state that is changed as much as by removing a part, in a random direction."""
    return f"random like {part}"


AT_EVERY_LAYER = ("line", "shuffled-line", "helix", "last-token", without("line"), random_like("line"))


@dataclass(frozen=True)
class Recovery:
    """Shares of a behaviour, on the scale from a number's mean state (0) to its real one (1)."""

    scores: pd.DataFrame
    """One layer's scores: a row for each number, and a column for each state that was written there."""
    among: int = 1
    """How many layers the intervals must hold for at once."""
    groups: Sequence[float] | None = None
    """Which numbers have the same state, as those with one first token do there."""

    @classmethod
    def by_layer(cls, prompts: pd.DataFrame, *, widened: bool = False) -> dict[int, "Recovery"]:
        """One for each layer of the table `prompts` at which fits were written."""
        layers = prompts[prompts.state == "line"].layer.unique().tolist()
        tables = {n: prompts[prompts.layer == n].pivot(index="number", columns="state", values="value") for n in layers}
        group_of = prompts.groupby("number").group.first() if "group" in prompts else None
        return {
            layer: cls(table, len(layers) if widened else 1, None if group_of is None else list(group_of[table.index]))
            for layer, table in tables.items()
        }

    def lead(self, state: str, over: str = MEAN, name: str = "share", prefix: str = "") -> dict[str, Any]:
        """How much more of the behaviour one state gives than another, paired by number, with its interval."""
        gain, gap = self.scores[state] - self.scores[over], self.scores[REAL] - self.scores[MEAN]
        return interp.intervals.ratio(name, gain, gap, prefix=prefix, groups=self.groups, among=self.among)

    def line_beats_its_controls(self) -> bool:
        """True if the line beats its control both when it is written alone and when it is removed."""
        leads = self.lead("line", "shuffled-line"), self.lead(random_like("line"), without("line"))
        return all(lead["low"] > 0 for lead in leads)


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
        tokenised = token_ids(model, settings, task.numbers)
        bases = bases_and_controls(list(task.numbers.values()), tokenised, settings.seed)

        baselines, gaps = where_the_state_matters(task, acts)
        layers = gaps.layer[gaps.tested].tolist()
        is_split = any(len(spelling) > 1 for spelling in tokenised)  # then the embedding knows the last token alone
        main = int(orderliness[[layer for layer in layers if layer > 0 or not is_split] or layers].idxmax())
        variants: dict[tuple[int, str], Any] = {}
        for layer in layers:
            is_whole = layer == main or settings.layers or settings.preset == "paper"
            edits = swaps_and_removals(task, acts, layer, bases).items()
            variants |= {(layer, state): edit for state, edit in edits if is_whole or state in AT_EVERY_LAYER}
        prompts = pd.concat([baselines, task.scores(variants)])
        at_first_token = {"leading": line_at_the_first_token(task, tokenised)} if is_split else {}

    ranks = {name: basis if isinstance(basis, int) else basis.shape[1] for name, basis in bases.items()}
    table, removed = shares(Recovery.by_layer(prompts), ranks, acts.values.shape[-1])
    drawn = curves(table, removed, orderliness).assign(task=task.meta["task"])  # compared models can differ in it
    tables = {"removed": removed, "layers": gaps, "curves": drawn, "prompts": prompts, **at_first_token}
    meta = task.meta | {"main_layer": main, "n": len(task.tested), "n_numbers": len(task.numbers)}
    meta["tokens_per_number"] = float(np.mean(list(map(len, tokenised))))
    figures, sentences = charts(tables, meta), findings(table, tables, meta)
    return interp.Result("geometry-swap", table, meta, tables, figures, sentences, READING)


def bases_and_controls(numbers: list[int], tokenised: Sequence[Sequence[int]], seed: int) -> dict[str, Any]:
    """The bases to write, with shuffled controls.

    Where numbers share tokens, the shuffled controls relabel the digits, and so keep what the tokens tell. The basis
    `last-token` is then the mean state of the other numbers that end in the same token.
    """
    bases: dict[str, Any] = interp.number_bases(numbers)
    bases = {name: basis for name, basis in bases.items() if not name.startswith("base")}
    bases |= {"pca-1": 1, "pca-helix": bases["helix"].shape[1]}
    endings, ending = np.unique([spelling[-1] for spelling in tokenised], return_inverse=True)
    rng = random.Random(seed)
    if 1 < len(endings) < len(numbers):
        bases["last-token"] = np.eye(len(endings))[ending, 1:]
        relabelled = str.maketrans("0123456789", "".join(rng.sample("0123456789", 10)))
        shuffled = [int(str(number).translate(relabelled)) for number in numbers]
    else:
        shuffled = rng.sample(numbers, len(numbers))
    return bases | {f"shuffled-{name}": interp.number_bases(shuffled)[name] for name in ("line", "helix")}


def write(
    task: NumberTask, acts: interp.Activations, layer: int, basis: Any, values: Sequence[float] = (), **more: Any
) -> interp.patching.Replace:
    """The edit that gives each tested number the state that `fit_basis` gives it, from other numbers or `values`."""
    held_out = values or task.numbers.values()
    fitted = interp.fit_basis(at_layers(acts, [layer]), held_out, basis, seed=task.settings.seed, **more)
    return interp.patching.Replace(layers=layer, at=acts.meta["at"], values=fitted.select(task.tested).layer(layer))


def parts_of_the_helix(bases: dict[str, Any]) -> dict[str, Any]:
    """The line and the circles, less any that repeats another, as period 10 does period 2 among multiples of 5."""
    parts = {"line": bases["line"]}
    for name in (name for name in bases if name.startswith("circle")):
        columns = np.hstack([*parts.values(), bases[name]])
        if np.linalg.matrix_rank((columns - columns.mean(0)) / columns.std(0), tol=1e-6) == columns.shape[1]:
            parts[name] = bases[name]
    return parts


def swaps_and_removals(task: NumberTask, acts: interp.Activations, layer: int, bases: dict[str, Any]) -> dict[str, Any]:
    """Edits that write each fit, or remove one part of the helix's joint fit: a line alone also fits slow circles."""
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


def line_at_the_first_token(task: NumberTask, tokenised: Sequence[Sequence[int]]) -> pd.DataFrame:
    """The line's test at the token that holds a number's size, as a table like `prompts`.

    That token cannot see the rest of the number, so its line is in the mean of the numbers that start with it. Those
    have one state, so they are held out together, and count as one in the intervals.
    """
    settings, numbers = task.settings, pd.Series(list(task.numbers.values()))
    acts = interp.capture(task.model, list(task.numbers), at=LEADING, cache=settings.cache, **settings.format)
    sizes = numbers.groupby([f"{len(spelling)} {spelling[0]}" for spelling in tokenised]).transform("mean")
    distinct, rng = sorted(set(sizes)), random.Random(settings.seed)
    not_scored = pd.DataFrame(columns=["layer", "state"])
    if len(distinct) < FEWEST:
        return not_scored
    # So few values often stay partly in order by chance, so take the least ordered of several shuffles.
    shuffles = [sizes.map(dict(zip(distinct, rng.sample(distinct, len(distinct)), strict=True))) for _ in range(20)]
    shuffled = min(shuffles, key=lambda one: abs(one.corr(sizes)))
    try:
        baselines, gaps = where_the_state_matters(task, acts)
    except TooFew:
        return not_scored
    variants: dict[tuple[int, str], Any] = {}
    for layer in gaps.layer[gaps.tested].tolist():
        line = sizes.to_numpy()[:, None]
        variants[layer, "line"] = write(task, acts, layer, line, list(sizes))
        variants[layer, "shuffled-line"] = write(task, acts, layer, shuffled.to_numpy()[:, None], list(sizes))
        variants[layer, without("line")] = write(task, acts, layer, {"line": line}, list(sizes), remove="line")
        variants[layer, random_like("line")] = variants[layer, without("line")].matched(settings.seed)
    scores = pd.concat([baselines, task.scores(variants)])
    return scores.assign(group=scores.number.map(dict(zip(numbers, sizes, strict=True))))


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


def curves(table: pd.DataFrame, removed: pd.DataFrame, orderliness: pd.Series) -> pd.DataFrame:
    """The lines of the first chart, in one table."""
    lines = {
        "orderliness": pd.DataFrame({"layer": orderliness.index, "value": orderliness.to_numpy()}),
        "recovered by the line": table.query("basis == 'line'").assign(value=lambda rows: rows.recovered),
        "recovered by the helix": table.query("basis == 'helix'").assign(value=lambda rows: rows.recovered),
        "recovered by the last token": table.query("basis == 'last-token'").assign(value=lambda rows: rows.recovered),
        "lost without the line": removed.query("basis == 'line'").assign(value=lambda rows: rows.lost),
    }
    return pd.concat(lines, names=["measure"]).reset_index("measure")[["measure", "layer", "value", "low", "high"]]


def findings(table: pd.DataFrame, tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[str]:
    layer, gaps = meta["main_layer"], tables["layers"].set_index("layer")
    fits, removed = table[table.layer == layer], tables["removed"].query("layer == @layer")
    sentences = [f"{meta['cannot_add']} So it is tested on greater-than."] if "cannot_add" in meta else []
    sentences.append(
        f"On {meta['task']}, over {meta['n']} of {meta['n_numbers']} numbers, {meta['behaviour']} is "
        f"{gaps.real[layer]:.2f}. With the mean state at {meta['number']} in layer {layer}, the most orderly of those "
        f"tested, it is {gaps['mean'][layer]:z.2f}."
    )
    if meta["tokens_per_number"] > 1:
        sentences.append(
            "A number is several tokens, and only the last is overwritten, where all of it can be known from layer 1 "
            "on. The model can still read the others, so these shares are of what the last token adds."
        )
        if first := Recovery.by_layer(tables["leading"]).values():
            alone, lost, to_random = (
                "{:z.2f} to {:z.2f}".format(
                    *pd.Series([one.lead(*states)["share"] for one in first]).agg(["min", "max"])
                )
                for states in (["line"], [REAL, without("line")], [REAL, random_like("line")])
            )
            sentences.append(
                f"A line is nearly the leading digit. At that digit's own token, over {len(first)} layers, it recovers "
                f"{alone}. Removing it there costs {lost}, and a random change as large {to_random}."
            )
    if "last-token" in set(fits.basis):
        sentences.append(
            "A helix spans most of any ten digits' vectors, so it shows a shape only by beating `shuffled-helix` and "
            "`last-token`."
        )
    shown = fits[~fits.basis.isin(["mean", "real"])].sort_values("recovered", ascending=False)
    each = [f"{row.basis} (rank {row.rank}) {row.recovered:z.2f}" for row in shown.itertuples()]
    sentences.append(f"Written there, the fits recover these shares of that gap: {', '.join(each)}.")
    each = [f"{row.basis} {row.lost:z.2f} ({row.random:z.2f})" for row in removed.itertuples()]
    sentences.append(f"Removing a part costs, with a random change as large in brackets: {', '.join(each)}.")
    if fragile := removed.basis[removed.random >= 0.5].tolist():
        sentences.append(
            f"For {' and '.join(fragile)}, the random change also costs most of the behaviour, so removal cannot show "
            "what is needed."
        )

    lines, lost = table.query("basis == 'line'"), tables["removed"].query("basis == 'line'").lost
    if len(lines) > 1:
        sentences.append(
            f"Over layers {', '.join(map(str, lines.layer))}, the line recovers {lines.recovered.min():z.2f} to "
            f"{lines.recovered.max():z.2f}, and removing it costs {lost.min():z.2f} to {lost.max():z.2f}."
        )
    by_layer = Recovery.by_layer(tables["prompts"], widened=True)
    some = lines.layer[lines.recovered >= SOME]
    if beyond := [str(layer) for layer in some if by_layer[layer].line_beats_its_controls()]:
        sentences.append(
            f"The line plays a part at layers {', '.join(beyond)}: it recovers {SOME} or more, and more than a line of "
            "shuffled values, and removing it costs more than a random change."
        )
    if closed := gaps.index[~gaps.tested & (gaps.index > 0)].tolist():
        sentences.append(f"The mean state changes too little to give a share at layer {' or '.join(map(str, closed))}.")
    return sentences


def charts(tables: Mapping[str, pd.DataFrame], meta: Mapping[str, Any]) -> list[interp.charts.Chart]:
    layer, task = meta["main_layer"], meta["task"]
    drawn = tables["curves"][["value", "low", "high"]].stack().dropna()
    return [
        interp.charts.Curves(
            table="curves",
            y="value",
            hue=["measure"],
            limits=(min(0, float(drawn.min())), max(1, float(drawn.max()))),
            title=f"How orderly the numbers are, and how much of {task} their shape returns",
            labels={"value": "orderliness, or share of the behaviour"},
        ),
        interp.charts.Dots(
            name="bases",
            x="recovered",
            y="fit",
            where={"layer": [layer]},
            title=f"Each fit in place of the state, at layer {layer}",
            labels={"recovered": "share recovered (0 as the mean state, 1 as the real one)"},
        ),
        interp.charts.Dots(
            name="removed",
            table="removed",
            x="lost",
            y="basis",
            beside=["random"],
            where={"layer": [layer]},
            title=f"Each part removed from the real state, at layer {layer}",
            labels={"axis": "share lost", "lost": "the part removed", "random": RANDOM_CHANGE},
        ),
    ]


def at_some_layer(result: interp.Result, judge: Callable[[Recovery], Verdict], table: str = "prompts") -> Verdict:
    """A claim holds if it holds at one layer, and fails if it fails at all. Intervals are widened for that choice.

    The numbers are those of the main layer, unless another comes out better.
    """
    if not (by_layer := Recovery.by_layer(result.tables[table], widened=True)):
        return Verdict(UNSURE, "the state there changes too little to score")
    judged = {layer: judge(one) for layer, one in by_layer.items()}
    main = result.meta["main_layer"]
    layer = max(judged, key=lambda layer: (FROM_WORST_TO_BEST.index(judged[layer].outcome), layer == main))
    where = f"{result.meta['task']}, at layer {layer} (layers tried: {len(judged)})"
    return Verdict(judged[layer].outcome, f"{where}: {judged[layer].numbers}")


@run.claim(
    "Written alone in place of the state at a number's last token or its first, a line returns most of the behaviour.",
    rule="At some layer, a line fitted on other numbers recovers 0.5 or more, and more than one fitted to shuffled "
    "values. Removing it from the real state costs more than a random change as large. It fails if, at every layer "
    f"tried, the line recovers less than 0.5 and removing it costs less than {SOME}. Where a number is several "
    "tokens, the line is nearly its leading digit, so it must fail at that digit's token too.",
)
def number_line_is_used(result: interp.Result) -> Verdict:
    def judge(one: Recovery) -> Verdict:
        line, lost, to_random = one.lead("line"), one.lead(REAL, without("line")), one.lead(REAL, random_like("line"))
        outcome = weakest([above(line["low"], line["high"], 0.5), HOLDS if one.line_beats_its_controls() else UNSURE])
        if outcome == FAILS and lost["high"] >= SOME:  # it is not enough alone, but may still be needed
            outcome = UNSURE
        recovers, costs = ("{share:z.2f} ({low:z.2f} to {high:z.2f})".format(**share) for share in (line, lost))
        return Verdict(outcome, f"it recovers {recovers}; removing it costs {costs}, random {to_random['share']:z.2f}")

    found = {token: at_some_layer(result, judge, table) for table, token in TOKENS.items() if table in result.tables}
    best = max((one.outcome for one in found.values()), key=FROM_WORST_TO_BEST.index)
    return Verdict(best, "; ".join(f"{token} token, {one.numbers}" for token, one in found.items()))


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


@number_line_is_used.answers(
    USES,
    "Does it read a number's size from a line?",
    yes="It reads a number's size, or that of its leading digit, from a line.",
    no="It was not found to read a number's size from a line.",
)
def about_the_line(result: interp.Result) -> Answer:
    quote, sentences = Evidence(), [f"The task is {result.meta['task']}."]
    for table, token in TOKENS.items():
        if table in result.tables and (layers := Recovery.by_layer(result.tables[table], widened=True).values()):
            alone = max((one.lead("line") for one in layers), key=lambda found: found["share"])
            worst = max(layers, key=lambda one: one.lead(REAL, without("line"))["share"])
            lost, to_random = (worst.lead(REAL, state("line")).values() for state in (without, random_like))
            sentences.append(
                f"At a number's {token} token, the line alone restores at best "
                f"{quote.share(f'the line alone, {token} token', *alone.values())} of what that token adds. Removing "
                f"it costs up to {quote.share(f'lost without the line, {token} token', *lost)}, and a random change "
                f"{quote.share(f'{RANDOM_CHANGE}, {token} token', *to_random)}."
            )
    return quote.answer(" ".join(sentences))
