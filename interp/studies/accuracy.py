"""Whole-answer accuracy under greedy decoding (Yan, Tables 1 and 2)."""

import pandas as pd

import interp
from interp.studies.common.addition import with_caveat


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    problems = settings.own_problems[: settings.n] or [
        problem
        for digits in range(1, 7)
        for problem in interp.sample_problems(settings.size(60, 4000), digits=digits, seed=settings.seed)
    ]
    trials = pd.DataFrame(
        {"problem": str(p), "op": p.op, "digits": p.width, "carries": p.n_carries if p.op == "+" else None}
        | {"answer": str(p.answer), "written": "" if written is None else str(written), "correct": written == p.answer}
        for p, written in zip(problems, interp.answers(model, problems, **settings.format), strict=True)
    ).astype({"carries": "Int64"})
    table, by_carries = _rates(trials, ["op", "digits"]), _rates(trials, ["digits", "carries"])

    mixed = trials.op.nunique() > 1
    each = ", ".join(f"{row.accuracy:.2f} at {row.digits}" + f" ({row.op})" * mixed for row in table.itertuples())
    findings = [f"The model gets {trials.correct.mean():.0%} of {len(trials)} problems right. By digits: {each}."]
    charts = [
        interp.charts.Bars(
            x="digits",
            y="accuracy",
            hue=["op"] * mixed,
            title="Whole-answer accuracy",
            labels={"digits": "digits in each operand"},
        )
    ]
    if len(by_carries):
        title = "Whole-answer accuracy by the number of carries"
        charts.append(
            interp.charts.Bars(
                name="carries", table="carries", x="carries", y="accuracy", panels=["digits"], title=title
            )
        )
    reading = "An answer counts only if the whole number is right, so chance is close to 0. Lines are 95% intervals."
    tables = {"carries": by_carries, "wrong": trials[~trials.correct].drop(columns="correct")}
    return with_caveat(model, settings, interp.Result("accuracy", table, {}, tables, charts, findings, reading))


def _rates(trials: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return pd.DataFrame(
        dict(zip(keys, key, strict=True)) | {"n": len(rows)} | interp.intervals.rate("accuracy", rows.correct)
        for key, rows in trials.groupby(keys)
    )
