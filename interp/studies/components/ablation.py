"""What breaks when a carry, a digit or a component is resampled at one layer, or a carry is erased from all."""

import itertools
from functools import partial
from typing import Any

import pandas as pd

import interp
from interp.studies.claims import CAUSAL, FAILS, UNSURE, Verdict, above, all_of, clears, weakest
from interp.studies.common.addition import carrying_places, middle_place
from interp.studies.common.causal import SplitSums, block_layers, split_sums, unless_too_few
from interp.studies.common.decoys import large_digit
from interp.studies.common.phrases import RANDOM_CHANGE, in_words, percent
from interp.studies.common.selection import at_best_layer
from interp.studies.components import erasure

READING = (
    "Resampling gives a problem another's value, so a carry that is used breaks about half of the answers, each "
    "by exactly one carry. With no edit the accuracy is 1. A large change does harm in any direction, so only a "
    "drop below the broken line is particular to what was removed."
)
CAPTIONS = {
    "main": "Look for a drop below the broken line. A large change does harm in any direction, so only that gap is "
    "particular to what was removed.",
    "erasure": erasure.CAPTION,
}


@interp.study(topic=CAUSAL, captions=CAPTIONS)
@unless_too_few("removed", "direction", "group", "layer", "n", "accuracy", "errors", "one_carry_off")
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """On solved sums, resample each carry's and one digit's mean-difference subspace, then attention and the MLP.

    Then erase all linear information about each carry, from every layer but the last at once.
    """
    sums = split_sums(model, settings)
    problems = sums.test[: settings.pairs or settings.by_preset(80, 400)]
    reference = sums.fit[: settings.by_preset(80, 400)]

    def ablate(**where: Any) -> interp.Result:
        options = {"reference": reference, "seed": settings.seed, **settings.format}
        result = interp.patching.ablate(model, problems, **where, **options)
        interp.advance_study(0.4 / (len(carrying_places(sums.pool)) + 3))
        return result

    def varies(feature: interp.Feature) -> bool:
        return len(set(map(feature.value, sums.fit))) > 1

    results = {}
    for carry in filter(varies, map(interp.Feature.carry, carrying_places(sums.pool))):
        direction = sums.direction(carry, "mean-diff")
        results[carry.name] = ablate(at=carry.at, subspace=direction, group=partial(by_this_carry, carry))
    digit = interp.Feature.answer_digit(middle_place(sums.pool))
    if varies(digit):
        results[digit.name] = ablate(at=digit.at, subspace=sums.direction(digit, "mean-diff"))
    if block_layers(settings) != []:
        results["attention"] = ablate(site="attn_out", at="answer", layers=block_layers(settings))
        results["MLP"] = ablate(site="mlp_out", at="answer", layers=block_layers(settings))

    table = pd.concat(result.table.assign(removed=removed) for removed, result in results.items())
    table.insert(1, "removed", table.pop("removed"))
    worst = pd.DataFrame(at_worst_layer(removed, result, problems) for removed, result in results.items())
    tables = {"worst": worst, "decoys": where_decoys_mislead(sums), **erasure.erase_carries(model, settings)}
    found = findings(worst, sums.one_token) + erasure.findings(tables, sums.one_token)
    return interp.Result("ablation", table, sums.meta, tables, charts() + erasure.charts(tables), found, READING)


def where_decoys_mislead(sums: SplitSums) -> pd.DataFrame:
    """How often the model solves the held-out sums in which a decoy is not the carry.

    A model that adds by the decoy has a direction that looks like the carry's, and breaks alike without it.
    """
    rows, solved = [], set(sums.test)
    for place, operand in itertools.product(carrying_places(sums.pool), "ab"):
        carry, decoy = interp.Feature.carry(place), large_digit(operand, place)
        misled = [problem for problem in sums.unfiltered if carry.value(problem) != decoy.value(problem)]
        row = {"removed": carry.name, "rival": decoy.name, "n": len(misled)}
        row |= interp.intervals.rate("solved", [problem in solved for problem in misled], groups=misled)
        rows.append(row | {"solved_overall": len(solved) / len(sums.unfiltered)})
    return pd.DataFrame(rows, columns=["removed", "rival", "n", "solved", "low", "high", "solved_overall"])


def at_worst_layer(removed: str, result: interp.Result, problems: list[interp.Problem]) -> dict[str, Any]:
    """Each problem is scored at the layer where the ablation does most harm to the other problems."""
    rows = result.tables["problems"].query("direction != 'random'")
    rows = rows.assign(operands=rows.problem.map({str(problem): str(problem.group) for problem in problems}))
    rows, layer, among = at_best_layer(rows, ~rows.correct, ["operands", "problem"])
    errors = rows[~rows.correct]
    row = {"removed": removed, "position": result.meta["at"], "layer": layer, "n": len(rows), "errors": len(errors)}
    row |= interp.intervals.rate("accuracy", rows.correct, groups=rows.operands, among=among)
    row |= interp.intervals.rate("matched", rows.matched, prefix="matched_", groups=rows.operands, among=among)
    row |= interp.intervals.rate(
        "one_carry_off", errors.one_carry_off, prefix="one_carry_off_", groups=errors.operands, among=among
    )
    return row | {"patch_size": rows.patch_size.mean()}


def by_this_carry(carry: interp.Feature, problem: interp.Problem) -> str:
    return "carry" if carry.value(problem) else "no carry"


def findings(worst: pd.DataFrame, one_token: bool) -> list[str]:
    sentences = []
    for row in worst.itertuples():
        if row.position == "answer":
            what = f"the {row.removed} at the answer position{'' if one_token else 's'}"
        else:
            what = f"the {row.removed}'s mean-difference subspace at {in_words(row.position, one_token)}"
        if not row.errors:
            sentences.append(f"Resampling {what} breaks none of {row.n} solved sums.")
            continue
        sentences.append(
            f"Resampling {what} hurts most at layer {row.layer}, chosen on other sums. There "
            f"{percent(row.accuracy)} of {row.n} solved sums stay right, against {percent(row.matched)} under a random "
            f"change as large. Of the {row.errors} errors, {percent(row.one_carry_off)} are exactly one carry off."
        )
    return sentences


def charts() -> list[interp.charts.Chart]:
    return [
        interp.charts.Curves(
            y="accuracy",
            hue=["direction"],
            panels=["removed", "group"],
            references=["matched"],
            title="Resampling a subspace or a component, on solved problems with and without a carry",
            labels={"accuracy": "whole-answer accuracy", "matched": RANDOM_CHANGE},
        )
    ]


@run.claim(
    "It needs the carry's mean-difference direction.",
    rule="At the worst layer, chosen on other sums, resampling it breaks a tenth of the answers or more, most of "
    "them by exactly one carry, and more than a random change as large does. Where a decoy is not the carry, "
    "the model solves sums at least half as often as elsewhere.",
)
def carry_direction_is_needed(result: interp.Result) -> Verdict:
    worst, verdicts = result.tables["worst"], []
    for row in worst[worst.removed.str.endswith("carry")].itertuples():
        numbers = f"{row.removed}: accuracy {row.accuracy:.2f} at layer {row.layer} (matched {row.matched:.2f})"
        by_one_carry = above(row.one_carry_off_low, row.one_carry_off_high, 0.5)
        verdicts.append(Verdict(weakest([breaks_answers(row, row.matched_low), by_one_carry]), numbers))
        verdicts.append(is_no_decoy(result, row.removed))
    return all_of(verdicts)


@run.claim(
    "Erasing the carry at the answer position makes it get the carry wrong.",
    rule="Erasing it from every layer but the last breaks a tenth of the answers or more, and more than a random "
    "erasure as large does. Most of those answers have just that carry flipped. Surviving answers count against the "
    "claim only if a fresh probe has lost most of its lead over chance, and other errors only if most answers survive "
    "the random erasure. Where a decoy is not the carry, the model solves sums at least half as often as elsewhere.",
)
def erasure_flips_the_carry(result: interp.Result) -> Verdict:
    verdicts = []
    for row in result.tables.get("erasure", pd.DataFrame()).itertuples():
        breaks, flips = breaks_answers(row, row.random_low), above(row.flipped_low, row.flipped_high, 0.5)
        if breaks == FAILS and row.probe_erased_most > (0.5 + row.probe_none_most) / 2:
            breaks = UNSURE
        if flips == FAILS and row.random < 0.5:
            flips = UNSURE
        numbers = (
            f"{row.removed}: accuracy {row.accuracy:.2f} (random erasure {row.random:.2f}), "
            f"highest probe accuracy {row.probe_erased_most:.2f} (before, {row.probe_none_most:.2f})"
        )
        if row.errors:
            numbers += f", carry flipped in {row.flipped:.2f} of {row.errors} errors"
        verdicts.append(Verdict(weakest([breaks, flips]), numbers))
        verdicts.append(is_no_decoy(result, row.removed))
    return all_of(verdicts)


def breaks_answers(row: Any, control_low: float) -> str:
    """Whether a removal breaks a tenth of the answers or more, and more than its control does."""
    return weakest([above(1 - row.high, 1 - row.low, 0.1), clears(1 - row.high, 1 - control_low)])


def is_no_decoy(result: interp.Result, carry: str) -> Verdict:
    decoys = result.tables["decoys"].query("removed == @carry")
    outcomes = [above(decoy.low, decoy.high, decoy.solved_overall / 2) for decoy in decoys.itertuples()]
    return Verdict(weakest(outcomes or [UNSURE]), f"{decoys.solved.min():.2f} solved where a decoy misleads")


@run.headline
def worst_layers(result: interp.Result) -> tuple[pd.DataFrame, interp.charts.Curves]:
    title = "Resampling each part, at the layer where it does most harm to other sums"
    labels = {"accuracy": "share of solved sums that stay right", "matched": RANDOM_CHANGE}
    chart = interp.charts.Curves(y="accuracy", panels=["removed"], references=["matched"], title=title, labels=labels)
    return result.tables["worst"], chart
