"""Whole-answer accuracy under greedy decoding (Yan, Tables 1 and 2)."""

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, Verdict, above, all_of
from interp.studies.common.addition import not_addition, own_problems, with_caveat
from interp.studies.common.phrases import percent

READING = "An answer counts only if the whole number is right, so chance is close to 0. Lines are 95% intervals."
CAPTIONS = {
    "main": "Look for the length at which the model starts to fail. An answer counts only if it is wholly right.",
    "carries": "Look for whether accuracy falls with the number of carries, at one length.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Decode the answers to problems of one to six digits, and count the right ones by length and by carries."""
    problems = own_problems(settings)
    if not problems:
        for digits in range(1, 7):
            problems += interp.sample_problems(
                settings.size(60, 4000), digits=digits, op=settings.op, seed=settings.seed
            )
    written = interp.answers(model, problems, **settings.format)
    attempts = pd.DataFrame(map(attempt, problems, written)).astype({"carries": "Int64"})
    with_groups = attempts.assign(group=problems)

    table, by_carries = rates(with_groups, ["op", "digits"]), rates(with_groups, ["digits", "carries"])
    tables = {"carries": by_carries, "wrong": attempts[~attempts.correct].drop(columns="correct")}
    result = interp.Result("accuracy", table, {}, tables, charts(table, by_carries), findings(table), READING)
    return with_caveat(model, settings, result)


def attempt(problem: interp.Problem, written: int | None) -> dict[str, object]:
    return {
        "problem": str(problem),
        "op": problem.op,
        "digits": problem.width,
        "carries": problem.n_carries if problem.op == "+" else None,
        "answer": str(problem.answer),
        "written": "" if written is None else str(written),
        "correct": written == problem.answer,
    }


def rates(attempts: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | {"n": len(rows)}
        | interp.intervals.rate("accuracy", rows.correct, groups=rows.group)
        for key, rows in attempts.groupby(keys)
    )


def findings(table: pd.DataFrame) -> list[str]:
    total, right = table.n.sum(), (table.accuracy * table.n).round().sum()
    each = []
    for row in table.itertuples():
        operation = f" ({row.op})" if table.op.nunique() > 1 else ""
        each.append(f"{row.accuracy:.2f} at {row.digits}{operation}")
    return [f"The model gets {percent(right / total)} of {total} problems right. By digits: {', '.join(each)}."]


def charts(table: pd.DataFrame, by_carries: pd.DataFrame) -> list[interp.charts.Chart]:
    by_length = interp.charts.Bars(
        x="digits",
        y="accuracy",
        hue=["op"] if table.op.nunique() > 1 else [],
        title="Whole-answer accuracy",
        labels={"digits": "digits in each operand"},
    )
    if by_carries.empty:
        return [by_length]
    title = "Whole-answer accuracy by the number of carries"
    return [
        by_length,
        interp.charts.Bars(name="carries", table="carries", x="carries", y="accuracy", panels=["digits"], title=title),
    ]


@run.claim(
    "The model can add three-digit numbers.",
    rule="Whole-answer accuracy is above 0.5.",
    by_layer=False,
    unless=not_addition,
)
def model_can_add(result: interp.Result) -> Verdict:
    rows = result.table.query("digits == 3 and op == '+'")
    return all_of(
        Verdict(above(row.low, row.high, 0.5), f"{row.accuracy:.2f} of {row.n} sums") for row in rows.itertuples()
    )
