"""Redraw the manual's result figures.

    python docs/figures/redraw.py [--results FOLDER]

Each figure is one chart of one study's saved result. If the folder lacks that result, the study is run first, which
takes about half an hour for them all on 2 CPU cores. `explain.png` is a screenshot, which needs Chromium on the PATH.
`layers-sites-positions.svg` is a diagram, and is edited directly.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
from PIL import Image, ImageOps

import interp
from interp.studies.swaps import carry

HERE = Path(__file__).resolve().parent
SMOL_LM = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
FAMILIES = {
    SMOL_LM: "SmolLM2-360M: one digit per token",
    GRANITE: "Granite 350M: one token",
    "allenai/OLMo-2-0425-1B-Instruct": "OLMo 2 1B: one token",
}
GPT_2 = "openai-community/gpt2"


def amount(results):
    """Study `mechanism` (interp/studies/mechanism/pushes.py), chart `thresholds`, without its rarest column sums."""
    result = study_result("mechanism", SMOL_LM, results)
    chart = interp.charts.Curves(
        x="column_sum",
        y="threshold",
        panels=["place"],
        limits=None,
        title="The push that makes a digit take a carry (a bit would give two flat levels)",
        labels={"column_sum": "sum of the column's two digits", "threshold": "push, in mean differences"},
        of_model=False,
    )
    return replace(result, table=result.tables["thresholds"].query("n >= 5"), charts=[chart]).plot()


def readable_versus_used(results):
    """Study `carry-swap` (interp/studies/swaps/carry.py): the figure that opens the report."""
    result = study_result("carry-swap", SMOL_LM, results)
    table, chart = carry.run.summaries["lead"](result)
    return replace(result, table=table, charts=[chart]).plot()


def three_families(results):
    """Study `answer-code` (interp/studies/answer_code/study.py): the figure that opens a report on the three models."""
    tables = [study_result("answer-code", model, results).table.assign(family=name) for model, name in FAMILIES.items()]
    table = pd.concat(tables, ignore_index=True).query("position == 'last'")
    table = table.assign(control=table.control.where(table.part == "mod 100"))
    chart = interp.charts.Curves(
        y="r2",
        hue=["part"],
        panels=["family"],
        references=["control"],
        limits=(-0.1, 1),
        title="What the state holds of a three-digit sum, just before the answer starts",
        labels={"r2": "held-out R²", "control": "control: mod 100, from the inputs' embeddings"},
        of_model=False,
    )
    return interp.Result("families", table, charts=[chart]).plot()


def circuit(results):
    """Study `circuit` (interp/studies/components/circuit.py), chart `diagram`."""
    return study_result("circuit", SMOL_LM, results).plot("diagram")


def neurons(results):
    """Study `neurons` (interp/studies/neurons/study.py) on Granite, chart `plots`."""
    return study_result("neurons", GRANITE, results).plot("plots")


def line_and_helix(results):
    """Study `geometry-swap` (interp/studies/geometry/swap.py) on GPT-2, first chart."""
    return study_result("geometry-swap", GPT_2, results).plot()


def experiment_result(script, path):
    """Load what a script in experiments/ saves at `path`, and run it first if there is nothing there."""
    if not path.exists():
        subprocess.run([sys.executable, HERE.parents[1] / "experiments" / script, "--out", path.parent], check=True)
    return interp.Result.load(path)


def adder(results):
    """Study `follow_the_carry` (experiments/train_adder.py), first chart of its comparison across checkpoints."""
    return experiment_result("train_adder.py", results / "adder/follow_the_carry-compared.json").plot()


def learn_to_carry(results):
    """The chart of experiments/learn_to_carry.py."""
    return experiment_result("learn_to_carry.py", results / "learn-to-carry/learn-to-carry.json").plot()


def screenshot_explanation(results, path):
    """Save the page of `interp explain "286+151"` as a browser 1,280 pixels wide shows it."""
    page = interp.explain(interp.load_model(SMOL_LM), "286+151").save(results / "explanation").with_suffix(".html")
    flags = ["--headless", "--disable-background-networking", "--hide-scrollbars", "--window-size=1280,3000"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)  # as root, it will not start otherwise
    subprocess.run(["chromium", *flags, f"--screenshot={path}", page.resolve().as_uri()], check=True)
    shot = Image.open(path).convert("RGB")
    *_, bottom = ImageOps.invert(shot).getbbox()
    shot.crop((0, 0, shot.width, bottom + 16)).save(path, optimize=True)


def study_result(study, model, results):
    path = results / model.replace("/", "--") / f"{study}.json"
    if not path.exists():
        interp.run([study], [model], out=results)
    return interp.Result.load(path)


FIGURES = {
    "amount.png": amount,
    "readable-versus-used.png": readable_versus_used,
    "three-families.png": three_families,
    "circuit.png": circuit,
    "neurons.png": neurons,
    "line-and-helix.png": line_and_helix,
    "adder.png": adder,
    "learn-to-carry.png": learn_to_carry,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default="results", help="the folder of saved results")
    args = parser.parse_args()

    for name, draw in FIGURES.items():
        print(f"{name}: {draw.__doc__}")
        draw(args.results).savefig(HERE / name, dpi=150)
    screenshot_explanation(args.results, HERE / "explain.png")
