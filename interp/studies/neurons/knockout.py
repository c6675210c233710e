"""Knocking out the neurons of each rule on held-out sums, and what is left of the answers."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

import interp
from interp.studies.common.causal import SplitSums
from interp.studies.common.phrases import listed
from interp.studies.neurons.rules import NO_RULE

LARGEST_GROUP, MOST_GROUPS = 30, 8
CONTROLS = ("matched", "next_largest")


def keeps_last_digit(written: int, answer: int) -> bool:
    return written % 10 == answer % 10


def is_within_ten(written: int, answer: int) -> bool:
    return abs(written - answer) < 10


def is_one_digit_off_by_one(written: int, answer: int) -> bool:
    """True if one digit alone is wrong, by one up or down. 9 and 0 are neighbours, as they are under a carry."""
    if len(str(written)) != len(str(answer)):
        return False
    misses = [(int(ours) - int(true)) % 10 for ours, true in zip(str(written), str(answer), strict=True)]
    return [miss for miss in misses if miss] in ([1], [9])


def number_in(written: str, problem: interp.Problem, template: str) -> str:
    """The number that the template would write as this text. It is empty if there is none."""
    digits = re.sub("[^0-9]", "", written)
    for number in (int(digits), int(digits[::-1])) if digits else ():
        with suppress(interp.InputError):  # it is too wide for the template
            if str(problem.prompt(template, answer=number).answer).strip() == written.strip():
                return str(number)
    return ""


def in_groups(sums: SplitSums, neurons: pd.DataFrame) -> pd.Series:
    """Each neuron's group: its family of rules and its position. The weakest groups and neurons are left in none."""
    names = neurons.family.replace(NO_RULE, "no rule")
    if not sums.one_token:
        names = names + ", for the " + neurons.position.map(lambda position: digits_at(sums, position))
    by_strength = neurons.effect.sort_values(ascending=False, kind="stable")
    members = by_strength.groupby(names).head(LARGEST_GROUP)
    strongest = members.groupby(names).sum().nlargest(MOST_GROUPS).index
    return names.where(names.isin(strongest) & names.index.isin(members.index))


def digits_at(sums: SplitSums, position: str) -> str:
    return listed(place for place, at in sums.answer_positions.items() if at == position)


def knock_out(sums: SplitSums, neurons: pd.DataFrame, reference: Sequence[interp.Problem]) -> dict[str, pd.DataFrame]:
    """The table `knockout`, with a row for each group, and `written`, with a row for each sum in each run."""
    settings, groups = sums.settings, dict(list(neurons.groupby("group")))
    problems = sums.test[: settings.pairs or settings.by_preset(160, 800)]
    # Only the answer's own tokens are scored, which spares decoding what follows them.
    prompts = [replace(problem.prompt(settings.template), open_ended=False) for problem in problems]
    with warnings.catch_warnings():  # a group that has no control gets an empty `matched`, and the findings say so
        warnings.filterwarnings("ignore", "the group .* has no control", interp.InterpWarning)
        ablated = interp.patching.ablate_neurons(
            sums.model,
            prompts,
            groups,
            kind="mean",
            reference=reference,
            spare=neurons,
            draws=settings.by_preset(4, 10),
            seed=settings.seed,
            **settings.format,
        )
    runs = ablated.tables["prompts"]
    runs["problem"] = [str(problems[i]) for i in runs.prompt]
    runs["written"] = [number_in(row.written, problems[row.prompt], settings.template) for row in runs.itertuples()]

    def rate(column: str, rows: pd.DataFrame, test: Callable[[int, int], bool]) -> dict[str, float]:
        """How often the model writes a number that passes a test. A sum counts once, however many runs it has."""
        answers = [problems[i].answer for i in rows.prompt]
        passes = [bool(text) and test(int(text), answer) for text, answer in zip(rows.written, answers, strict=True)]
        by_sum = pd.Series(passes, rows.prompt, dtype=float).groupby("prompt").mean().reindex(range(len(problems)))
        return interp.intervals.rate(
            column, by_sum, prefix="" if column == "accuracy" else f"{column}_", groups=problems
        )

    rows = []
    for name, own in groups.items():
        by_run = {run: runs[(runs.group == name) & (runs.run == run)] for run in ("value", *CONTROLS)}
        row = {"group": name, "family": own.family.iloc[0], "position": own.position.iloc[0], "size": len(own)}
        row |= {"layers": " ".join(map(str, sorted(set(own.layer)))), "n": len(problems)}
        row |= rate("accuracy", by_run["value"], int.__eq__)
        row |= rate("last_digit", by_run["value"], keeps_last_digit)
        row |= rate("within_ten", by_run["value"], is_within_ten)
        for control in CONTROLS:
            row |= rate(control, by_run[control], int.__eq__)
            row |= rate(f"{control}_last_digit", by_run[control], keeps_last_digit)
        errors = by_run["value"].query("value == 0")
        rows.append(row | {"errors": len(errors)} | rate("off_by_one", errors, is_one_digit_off_by_one))
    table = pd.DataFrame(rows).sort_values("accuracy", kind="stable", ignore_index=True)
    return {"knockout": table, "written": runs[["group", "run", "draw", "problem", "written"]]}
