"""The same numbers under TransformerLens 4. `make test-lens-4` builds that environment and names it in LENS_4_BIN."""

import os
import random
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from judging import STUDIES
from paths import ROOT
from transformers import LlamaConfig, LlamaForCausalLM

import interp
from interp import Problem, Result

SUMS = [Problem(a, b) for a in range(10, 90) for b in range(10, 100 - a)]
DIFFERENCES = [Problem(problem.answer, problem.b, "-") for problem in SUMS]


def execute(version, program, *args, cwd):
    """Run a program of the environment that has that version of TransformerLens."""
    folder = Path(sys.executable).parent if version == "3" else Path(os.environ["LENS_4_BIN"])
    done = subprocess.run([folder / program, *map(str, args)], cwd=cwd, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_two_builds_differ_only_in_the_version_of_transformer_lens():
    usual, other = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "transformer-lens-4")
    )
    del usual["readme"], usual["license-files"], usual["optional-dependencies"]["dev"]
    assert (usual["dependencies"].pop(0), other["dependencies"].pop(0)) == (
        "transformer-lens>=3.9,<4",
        "transformer-lens>=4,<5",
    )
    assert usual == other


CAPTURE = """
import sys, torch, interp
from transformer_lens.model_bridge import TransformerBridge
from interp import *

found = {}
for folder in sys.argv[1:]:
    model = interp.load_model(folder, device="cpu")
    assert isinstance(model, TransformerBridge)
    found[folder] = interp.capture(model, interp.sample_problems(4), at="answer.tens", template="{a}+{b}=").values
torch.save(found, "states.pt")
"""


@pytest.mark.lens4
def test_every_family_loads_as_a_bridge_with_the_same_states(checkpoint, load, tmp_path):
    execute("4", "python", "-c", CAPTURE, *map(checkpoint, tiny.FAMILIES), cwd=tmp_path)
    theirs = torch.load(tmp_path / "states.pt")
    for family in tiny.FAMILIES:
        ours = interp.capture(load(family), interp.sample_problems(4), at="answer.tens", template="{a}+{b}=").values
        assert tiny.relative_error(theirs[str(checkpoint(family))], ours) < 1e-4, family


def train_adder(folder):
    """It adds and subtracts two digits, so that no causal study is skipped."""
    tokenizer = tiny.tokenizer("digits")
    texts = [f"{problem}={problem.answer}." for problem in SUMS + DIFFERENCES]
    data = tokenizer(texts, return_tensors="pt").input_ids
    labels = data.where(torch.arange(data.shape[1]) >= len("12+34="), -100)
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 3, "hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**shape, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1))
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98))
    for _ in range(1200):
        rows = torch.randint(len(data), (128,))
        optimiser.zero_grad()
        model(data[rows], labels=labels[rows]).loss.backward()
        optimiser.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def both_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lens-4")
    train_adder(folder / "adder")
    problems = random.Random(0).sample(SUMS, 650) + random.Random(0).sample(DIFFERENCES, 450)
    (folder / "problems.txt").write_text("\n".join(map(str, problems)))
    flags = ["--model", "adder", "--template", "{a}+{b}=", "--device", "cpu", "--probe-seeds", 1]
    sizes = ["--problems", "problems.txt", "--pairs", 24, "--items", "10..49", "--projection", "pca"]

    def run_every_study(version):
        others = [study for study in STUDIES if study != "transfer"]  # which needs a hundreds digit
        execute(version, "interp", "run", *others, *flags, *sizes, "--out", version, cwd=folder)
        execute(version, "interp", "run", "transfer", *flags, "--n", 200, "--out", version, cwd=folder)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setenv("INTERP_CACHE", str(folder / "cache"))
        list(pool.map(run_every_study, "34"))
    return folder


@pytest.mark.lens4
@pytest.mark.parametrize("study", STUDIES)
def test_a_study_gives_the_same_tables(both_runs, study):
    ours, theirs = (Result.load(both_runs / version / "adder" / f"{study}.json") for version in "34")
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
