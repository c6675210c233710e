"""The hundreds-digit probe, trained on addition and tested on other operations (Yan, Figure 6)."""

import pandas as pd

import interp
from interp.studies.claims import FOUR_MOVEMENTS, Verdict
from interp.studies.common.addition import (
    accuracies,
    capture_answer_positions,
    capture_last_token,
    every_probe_reaches,
    pool,
    probe_chart,
    solved,
    with_caveat,
)
from interp.studies.common.phrases import percent

READING = (
    "High accuracy on another operation means that its result is written in the same directions as a sum. "
    "A low one may only mean that the model gets that operation wrong."
)
CAPTIONS = {
    "main": "Look for accuracy above the broken lines on operations that the probe never saw. A low one may only mean "
    "that the model gets them wrong.",
}


@interp.study(topic=FOUR_MOVEMENTS, captions=CAPTIONS)
def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    """Probe sums for their hundreds digit, test on differences and products, and see how many of those it solves."""
    sums, n = pool(settings), settings.size(300, 1000)
    differences = interp.sample_problems(n, op="-", answer_digits=3, seed=settings.seed)
    products = interp.product_problems(n, seed=settings.seed)
    known = set(map(hundreds, sums))  # a probe cannot name a digit that it never saw
    others = {
        "subtraction": [problem for problem in differences if hundreds(problem) in known],
        "multiplication": [problem for problem in products if hundreds(problem) in known],
    }
    if not all(others.values()):
        raise interp.InputError("transfer needs sums whose answers have a hundreds digit.")

    acts = capture_answer_positions(model, settings, sums)["last"]
    transfer = {name: capture_last_token(model, settings, problems) for name, problems in others.items()}
    probes = interp.fit_probes(acts, hundreds, transfer=transfer, **settings.probing)
    skill = {
        name: len(solved(model, settings, some[:100], exact_tokens=False)) / len(some[:100])
        for name, some in others.items()
    }

    table, best = by_operation(probes.table), by_operation(probes.tables["best"])
    meta = {**probes.meta, "counts": {name: len(problems) for name, problems in others.items()}, "solved": skill}
    result = interp.Result("transfer", table, meta, {"best": best}, charts(), findings(best, skill), READING)
    return with_caveat(model, settings, result)


def by_operation(scores: pd.DataFrame) -> pd.DataFrame:
    table = scores.drop(columns="label").rename(columns={"test": "operation"})
    return table.replace({"operation": {"held-out": "addition"}})


def hundreds(problem: interp.Problem) -> int:
    return problem.digit("hundreds")


def findings(best: pd.DataFrame, skill: dict[str, float]) -> list[str]:
    shares = [f"{percent(share)} of the {operation}s" for operation, share in skill.items()]
    return [
        f"At the last prompt token, the hundreds-digit probe for addition scores {accuracies(best, 'operation')}.",
        f"The model itself solves {' and '.join(shares)}.",
    ]


def charts() -> list[interp.charts.Chart]:
    return [probe_chart("Reading the hundreds digit, with a probe trained on addition", ["operation"])]


@run.claim(
    "The digit probe carries over to other operations.",
    rule="Accuracy reaches 0.6, the paper's lowest, on subtraction and on multiplication, and beats all three "
    "controls.",
    needs_addition=True,
)
def probe_transfers(result: interp.Result) -> Verdict:
    return every_probe_reaches(0.6, result.tables["best"].query("operation != 'addition'"), by="operation")
