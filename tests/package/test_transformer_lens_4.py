"""The same numbers under TransformerLens 4. `make test-lens-4` builds that environment and names it in LENS_4_BIN."""

import json
import os
import random
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from paths import ROOT
from transformers import LlamaConfig, LlamaForCausalLM

import interp
from interp import Problem, Result

SUMS = [Problem(a, b) for a in range(10, 90) for b in range(10, 100 - a)]
STUDIES = ["orderliness", "next-token", "lens", "patching", "carry-swap", "ablation", "heads", "circuit", "errors"]
"""Between them, these use the model in every way that a study does."""


def run_under_lens_4(code, *args, cwd):
    python = Path(os.environ["LENS_4_BIN"]) / "python"
    done = subprocess.run([python, "-c", code, *map(str, args)], cwd=cwd, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_two_builds_differ_only_in_the_version_of_transformer_lens():
    usual, other = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "transformer-lens-4")
    )
    del usual["readme"], usual["license-files"]
    for for_developers in ("dev", "docs"):
        usual["optional-dependencies"].pop(for_developers, None)
    assert (usual["dependencies"].pop(0), other["dependencies"].pop(0)) == (
        "transformer-lens>=3.9,<4",
        "transformer-lens>=4,<5",
    )
    assert usual == other


CAPTURE = """
import sys, torch, interp
from transformer_lens.model_bridge import TransformerBridge

found = {}
for folder in sys.argv[1:]:
    model = interp.load_model(folder, device="cpu")
    assert isinstance(model, TransformerBridge)
    acts = interp.capture(model, interp.sample_problems(4), at="answer.tens", template="{a}+{b}=")
    assert acts.meta["path"] == "fast" and not acts.meta["foreign_hooks"], (folder, acts.meta["why_plain"])
    found[folder] = acts.values
torch.save(found, "states.pt")
"""


@pytest.mark.lens4
def test_every_family_loads_as_a_bridge_with_the_same_states(checkpoint, load, tmp_path):
    run_under_lens_4(CAPTURE, *map(checkpoint, tiny.FAMILIES), cwd=tmp_path)
    theirs = torch.load(tmp_path / "states.pt")
    for family in tiny.FAMILIES:
        ours = interp.capture(load(family), interp.sample_problems(4), at="answer.tens", template="{a}+{b}=").values
        assert tiny.relative_error(theirs[str(checkpoint(family))], ours) < 1e-4, family


def train_adder(folder):
    """Train a Llama that adds two-digit numbers, so that no causal study is skipped."""
    tokenizer = tiny.tokenizer("digits")
    texts = [f"{problem}={problem.answer}." for problem in SUMS]
    data = tokenizer(texts, return_tensors="pt").input_ids
    labels = data.where(torch.arange(data.shape[1]) >= len("12+34="), -100)
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 3, "hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**shape, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1))
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98))
    for _ in range(600):
        rows = torch.randint(len(data), (128,))
        optimiser.zero_grad()
        model(data[rows], labels=labels[rows]).loss.backward()
        optimiser.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


RUN_STUDIES = """
import dataclasses, json, sys, interp, interp.cli

model, settings = interp.load_model("adder", device="cpu"), interp.Settings(**json.loads(sys.argv[1]))
for study in sys.argv[2:]:
    dataclasses.replace(interp.run_study(study, model, settings), charts=[]).save("lens-4")
interp.cli.main(["run", "accuracy", "--model", "adder", "--template", settings.template, "--n", "20", "--out", "run"])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lens-4")


@pytest.fixture(scope="module")
def both_results(folder):
    """Each study's results on one trained adder, under this TransformerLens and under version 4."""
    train_adder(folder / "adder")
    (folder / "sums.txt").write_text("\n".join(map(str, random.Random(0).sample(SUMS, 650))))
    options = {"problems": "sums.txt", "template": "{a}+{b}=", "items": "10..49"}
    options |= {"pairs": 24, "probe_seeds": 1}

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setenv("INTERP_CACHE", str(folder / "cache"))
        other_run = pool.submit(run_under_lens_4, RUN_STUDIES, json.dumps(options), *STUDIES, cwd=folder)
        patch.chdir(folder)
        model, settings = interp.load_model("adder", device="cpu"), interp.Settings(**options)
        ours = {study: interp.run_study(study, model, settings) for study in STUDIES}
        other_run.result()
    return {study: (ours[study], Result.load(folder / "lens-4" / f"{study}.json")) for study in STUDIES}


@pytest.mark.lens4
@pytest.mark.usefixtures("both_results")
def test_the_command_writes_its_figures_and_its_report(folder):
    assert list(folder.glob("run/adder/accuracy*.png")) and "adder" in (folder / "run/report.html").read_text()


@pytest.mark.lens4
@pytest.mark.parametrize("study", STUDIES)
def test_a_study_gives_the_same_tables(both_results, study):
    ours, theirs = both_results[study]
    assert (ours.meta["class"], theirs.meta["class"]) == ("HookedTransformer", "TransformerBridge")
    assert len(ours.table) and ours.all_tables.keys() == theirs.all_tables.keys()

    # A probe is fitted to a tolerance, so rounding moves it more than the rest, and a swap along it can tip a near tie.
    along_a_probe = []
    for name, table in ours.all_tables.items():
        other = theirs.all_tables[name]
        assert other.shape == table.shape and other.dtypes.equals(table.dtypes), name
        direction = table.get("direction", pd.Series("", index=table.index))
        is_probe = direction.astype(str).str.startswith(("probe", "pattern"))
        pd.testing.assert_frame_equal(other[~is_probe], table[~is_probe], rtol=1e-3, atol=1e-3, obj=f"{study}.{name}")
        along_a_probe += list(rows_that_agree(other[is_probe], table[is_probe]))
    assert along_a_probe.count(False) <= 0.01 * len(along_a_probe)


def rows_that_agree(first, second):
    floats = first.select_dtypes("float").columns
    close = np.isclose(first[floats], second[floats], rtol=1e-2, atol=1e-2, equal_nan=True).all(axis=1)
    first, second = first.drop(columns=floats), second.drop(columns=floats)
    return close & ((first == second) | (first.isna() & second.isna())).all(axis=1)
