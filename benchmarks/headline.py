"""Time `interp run` from a cold cache, in units of Hugging Face reading 1,000 sums, and check what screening costs.

python benchmarks/headline.py [--model NAME] [--seeds 42 1 2] [--device DEVICE] [--dtype DTYPE] [--out FOLDER]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from peers import hugging_face, hugging_face_states, last_states
from timing import load, options_parser, timed

import interp
from interp.studies.answer_code.writing import Digit, write
from interp.studies.common.causal import shared_sums
from interp.studies.common.code import fit_answer_code
from interp.studies.records import study_of

MOST_BEHIND = 0.05


def run_from_cold(options, seed, out):
    """The seconds until the first finding is printed, and until the report is written."""
    command = [sys.executable, "-m", "interp", "run", "--model", options.model, "--out", out, "--overwrite"]
    command += [
        "--seed",
        str(seed),
        "--dtype",
        options.dtype,
        *(["--device", options.device] if options.device else []),
    ]
    with tempfile.TemporaryDirectory() as cache:
        start, env = time.perf_counter(), os.environ | {"INTERP_CACHE": cache}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            printed = [time.perf_counter() - start for line in process.stdout if line.startswith("  ")]
        if process.returncode:
            sys.exit("The run failed.")
        return printed[0], time.perf_counter() - start


def seconds_to_load(options):
    arguments = f"{options.model!r}, device={options.device!r}, dtype={options.dtype!r}"
    command = [sys.executable, "-c", f"import interp, os; interp.load_model({arguments}); os._exit(0)"]
    return timed(lambda: subprocess.run(command, check=True, stderr=subprocess.DEVNULL))[1]


def swaps_at_every_layer(model, settings, result):
    """For each carry: the chosen layer, and the mean difference's rate at every layer on the run's own test pairs."""
    with shared_sums(model, settings) as sums:
        for row in result.table.query("chosen and direction == 'mean-diff'").itertuples():
            carry = interp.Feature.carry(row.place)
            pairs = interp.feature_pairs(sums.test, carry, row.n, seed=settings.seed)
            table = sums.interchange(
                pairs, carry, [sums.direction(carry, "mean-diff")], sums.layers_to_choose_from()
            ).table
            yield carry.name, row.n, row.layer, table.set_index("layer").counterfactual


def edits_at_every_layer(model, settings, result):
    """The same for each digit that `answer-code` writes."""
    with shared_sums(model, settings, test_share=0.2, by_answer=True) as sums:
        for row in result.tables["best"].itertuples():
            (acts,) = sums.states(at := sums.answer_positions[row.digit])
            digit = Digit(
                row.digit, at, acts, fit_answer_code(acts, sums.fit), sorted({p.digit(row.digit) for p in sums.fit})
            )
            trials = write(
                sums, digit, digit.new_answers(sums.test[: row.n], settings.seed), sums.layers_to_choose_from()
            )
            yield f"{row.digit} digit", row.n, row.layer, trials.groupby("layer").counterfactual.mean()


if __name__ == "__main__":
    parser = options_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2])
    parser.add_argument("--out", help="a folder in which to keep each seed's results")
    options = parser.parse_args()
    model, sums = load(options), [f"Calculate: {problem} = " for problem in interp.sample_problems(1000)]
    with torch.no_grad():
        unit = last_states(model, sums, hugging_face_states(hugging_face(options.model, model)))[1]
    loading, answers = seconds_to_load(options), {}
    print(f"One unit is {unit:.1f} s. Starting and loading take {loading:.1f} s.")

    with tempfile.TemporaryDirectory() as folder:
        for seed in options.seeds:
            out = Path(options.out or folder) / f"seed-{seed}"
            first, seconds = run_from_cold(options, seed, out)
            results = {path.stem: interp.Result.load(path) for path in out.glob("*/*.json")}
            is_by_digit = "carry-swap" in results
            print(f"\nSeed {seed}: {seconds:.0f} s, or {seconds / unit:.1f} units (target {7 if is_by_digit else 5}).")
            print(f"The first answer comes {(first - loading) / unit:.2f} units after loading (target 1).")
            print(", ".join(f"{study} {result.meta['seconds']:.0f} s" for study, result in results.items()))

            main, exhaustive = (
                ("carry-swap", swaps_at_every_layer) if is_by_digit else ("answer-code", edits_at_every_layer)
            )
            recorded = results[main].meta["settings"]
            settings = interp.Settings(seed=seed, template=recorded["template"], chat=recorded["chat"])
            for name, n, layer, rates in exhaustive(model, settings, results[main]):
                print(
                    f"The {name}, on {n} tests: {rates[layer]:.3f} at the chosen layer {layer}, and {rates.max():.3f} "
                    f"at the best, {rates.idxmax()} (target: within {MOST_BEHIND}).",
                    flush=True,
                )
            answers[f"seed {seed}"] = {
                claim.question: claim.verdict(result).outcome
                for result in results.values()
                for claim in study_of(result).claims
                if claim.question and not claim.why_inapplicable(result)
            }

    table = pd.DataFrame(answers)
    flips = table.eq(interp.claims.HOLDS).any(axis=1) & table.eq(interp.claims.FAILS).any(axis=1)
    print(f"\n{table.to_string()}\n{flips.sum()} answers flip between yes and no (target 0).")
