"""The hundreds-digit probe, trained on addition and tested on other operations (Yan, Figure 6)."""

import interp
from interp.studies.common.addition import at_prompt, at_slots, peaks, pool, probe_chart, solved, with_caveat


def run(model: interp.Model, settings: interp.Settings) -> interp.Result:
    sums, n = pool(settings), settings.size(300, 1000)
    known = {p.digit("hundreds") for p in sums}  # a probe cannot name a digit that it never saw
    others = {
        "subtraction": interp.sample_problems(n, op="-", answer_digits=3, seed=settings.seed),
        "multiplication": interp.product_problems(n, seed=settings.seed),
    }
    others = {name: [p for p in problems if p.digit("hundreds") in known] for name, problems in others.items()}
    if not all(others.values()):
        raise interp.InputError("transfer needs sums whose answers have a hundreds digit.")
    probes = interp.fit_probes(
        at_slots(model, settings, sums)["last"],
        lambda p: p.digit("hundreds"),
        transfer={name: at_prompt(model, settings, problems) for name, problems in others.items()},
        **settings.probing,
    )
    table = probes.table.drop(columns="label").rename(columns={"test": "operation"})
    table = table.replace({"operation": {"held-out": "addition"}})

    skill = {name: len(solved(model, settings, ps[:100])) / len(ps[:100]) for name, ps in others.items()}
    findings = [
        f"The hundreds-digit probe for addition scores up to {peaks(table, 'operation')}.",
        f"The model itself solves {' and '.join(f'{share:.0%} of the {name}s' for name, share in skill.items())}.",
    ]
    chart = probe_chart("Reading the hundreds digit, with a probe trained on addition", ["operation"])
    reading = (
        "High accuracy on another operation means that its result is written in the same directions as a sum. "
        "It cannot be high for an operation that the model gets wrong."
    )
    meta = {**probes.meta, "counts": {name: len(problems) for name, problems in others.items()}, "solved": skill}
    return with_caveat(model, settings, interp.Result("transfer", table, meta, {}, [chart], findings, reading))
