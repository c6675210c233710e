"""Every script in `experiments/`, run as a user runs it, at a small size."""

import ast
import runpy
import sys

import pytest
from paths import ROOT
from planted import PROBLEMS, TEMPLATE, Planted

import interp

FOLDER = ROOT / "experiments"
WITH_STUDIES = {
    "number_line": "order_by_layer orderliness number-line context next-token",
    "four_movements": "read_the_sum accuracy structure sums carry digits transfer lens stages",
    "causal_carry": "swap_the_carry patching carry-swap ablation heads",
    "causal_digits": "swap_a_digit digits digit-swap ablation",
    "mend_errors": "mend_the_carry mechanism errors borrow-swap",
    "answer_code": "rewrite_the_tens answer-code",
    "custom_ablation": "custom_ablation",
}
OTHERS = "ioi", "greater_than", "toy_model", "train_adder", "learn_to_carry"


@pytest.fixture
def script(tmp_path, monkeypatch, blank_figures):
    """Run a script in an empty folder, and return its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)  # as Python does for a script

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        return runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")

    return run


def test_every_script_is_run_here_and_uses_public_names_only():
    assert {path.stem for path in FOLDER.glob("*.py")} == {*WITH_STUDIES, *OTHERS}
    for path in FOLDER.glob("*.py"):
        modules = {node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)}
        assert {module for module in modules if module.startswith("interp.")} <= {"interp.cli"}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_STUDIES)
def test_a_script_takes_the_commands_flags_and_writes_its_studies(script, checkpoint, name, tmp_path):
    small = ["--n", 64, "--layers", "1,3", "--probe-seeds", 1, "--items", "0..11", "--projection", "pca"]
    (tmp_path / "contexts.txt").write_text("It costs [%d]\n")
    with pytest.raises(SystemExit) as stopped:
        script(name, "--model", checkpoint("llama3"), *small, "--contexts", "contexts.txt", "--out", "here")
    assert stopped.value.code == 0 and (tmp_path / "here/report.html").exists()
    assert {path.stem for path in tmp_path.glob("here/*/*.json")} == set(WITH_STUDIES[name].split())


def test_the_causal_scripts_measure_on_a_model_that_adds():
    model, settings = Planted("digits").model, interp.Settings(problems=PROBLEMS, template=TEMPLATE)
    digit = interp.run_study(f"{FOLDER}/causal_digits.py:swap_a_digit", model, settings).table
    assert digit.groupby("position").value.apply(list).to_dict()["b.ones"] == [1, 0, 0, 0, 0]
    assert set(digit.query("position == 'op'").value) == {0}
    carry = interp.run_study(f"{FOLDER}/causal_carry.py:swap_the_carry", model, settings).table
    assert set(zip(carry.direction, carry.n, carry.n_kept, strict=True)) == {("mean-diff", 32, 16), ("matched", 32, 16)}
    assert set(carry.query("layer == 0").base) == {1} and carry.query("layer == 2").base.min() < 1


@pytest.mark.slow
def test_the_toy_model_learns_and_its_last_state_decides(script, tmp_path):
    found = script("toy_model", "--steps", 300, "--n", 160)
    assert found["probes"].table.query("label == 'answer'").accuracy.iloc[-1] > 0.9
    assert found["swaps"].table.query("direction == 'full'").source.iloc[-1] > 0.9
    assert len(list(tmp_path.glob("results/toy-model/*.png"))) == 3


@pytest.mark.slow
def test_the_adder_is_trained_on_other_sums_and_followed_by_step(script, tmp_path):
    found = script("train_adder", "--steps", 60, "--n", 120)
    table = interp.Result.load(tmp_path / "results/adder/follow_the_carry-compared.json").table
    assert table.groupby("step").size().to_dict() == {0: 16, 50: 16, 60: 16}
    untrained = table.query("step == 0").set_index("signal").rate
    assert untrained.filter(regex="^(accuracy|used)").max() == 0 and untrained.filter(like="readable").min() > 0.5
    unseen = {frozenset(problem.operands) for problem in found["held_out"]}
    assert not unseen & set(map(frozenset, found["training_sums"](found["held_out"])))


@pytest.mark.slow
def test_fine_tuning_is_found_in_the_one_layer_that_it_could_change(script):
    effects = script("learn_to_carry", "--steps", 60, "--only-layer", 2)["table"].set_index("site").effect
    assert effects["resid_post"].tolist() == pytest.approx([0, 0, 1, 1], abs=1e-3)


@pytest.mark.real
@pytest.mark.slow
def test_ioi_reproduces_the_published_heads_and_their_senders(script):
    """The figures are from Wang et al., "Interpretability in the Wild", which counts blocks from 0."""
    found = script("ioi", "--pairs", 12, "--path-pairs", 40)
    to_logits, to_queries = (
        {f"{row.layer - 1}.{row.head}": row.relative for row in found[name].table.itertuples()}
        for name in ("to_logits", "to_queries")
    )
    published = {"9.9": -0.67, "9.6": -0.28, "10.0": -0.21, "10.7": 0.46, "11.10": 0.24}
    assert {head: to_logits[head] for head in published} == pytest.approx(published, abs=0.07)
    assert set(sorted(to_queries, key=to_queries.get)[:4]) == {"7.3", "7.9", "8.6", "8.10"}
    ranked = [f"{row.layer - 1}.{row.head}" for row in found["ranked"].itertuples()]
    assert "9.9" in ranked[:4] and set(ranked[-2:]) == {"10.7", "11.10"}
    unedited, top, others = found["knockouts"].table.value
    assert top < unedited / 2 < others


@pytest.mark.real
@pytest.mark.slow
def test_greater_than_finds_the_published_mlps(script):
    found = script("greater_than", "--pairs", 16)
    able, blind = found["behaviour"].table.value
    mlps = found["table"].query("site == 'mlp_out'").nlargest(3, "effect")
    assert able > 0.6 and blind < 0.2 and set(mlps.layer - 1) <= {8, 9, 10, 11}
    assert {(block + 1, "mlp", None, "last") for block in (8, 9, 10, 11)} <= set(found["circuit"].nodes)
    chosen = found["search"].table.query("chosen").iloc[0]
    assert chosen.nodes <= 50 and chosen.faithfulness > 0.8 and chosen.random < 0.1
