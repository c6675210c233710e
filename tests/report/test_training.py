"""Labelled models, checkpoints, and the comparison by step."""

import copy
import shlex
import shutil
import weakref

import pandas as pd
import pytest
import tiny
from planted import PROBLEMS, TEMPLATE, Planted

import interp
from interp import InputError, Result, Settings, charts
from interp.cli import main
from interp.report.training import headline, training_step
from interp.runs import run as runs

SMALL = Settings(n=20, items="0..11", probe_seeds=1)
OWN = Settings(problems=PROBLEMS, template=TEMPLATE, pairs=24, probe_seeds=1)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch, blank_figures):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved_run(tmp_path):
    """Three checkpoints whose embeddings have the size of their step, in a folder with a `=` in its name."""
    source = tiny.save("qwen3", tmp_path / "source")
    for step in (5, 20, 100):
        folder = shutil.copytree(source, tmp_path / "lr=3e-4" / f"checkpoint-{step}")
        model = tiny.hugging_face(folder)
        model.get_input_embeddings().weight.data[0, 0] = step
        model.save_pretrained(folder)
    return tmp_path / "lr=3e-4"


def weight(model, settings):
    table = pd.DataFrame({"layer": [0, 1], "value": [0, model.W_E[0, 0].item()]})
    return Result("weight", table, interp.provenance(model), {"again": table}, [charts.Curves(y="value", limits=None)])


def command(*args):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, args)))
    return stopped.value.code


@pytest.mark.parametrize(
    ("label", "found"),
    [
        ("step 0", ("", 0)),
        ("Step 1,500", ("", 1500)),
        ("step=1000", ("", 1000)),
        ("my-run/200", ("my-run", 200)),
        ("checkpoint-500_128", None),
        ("max_steps=4000/final", None),
        ("2500", ("", 2500)),
        ("ckpt_1.5k", ("", 1500)),
        ("run-2/checkpoint-500", ("run-2", 500)),
        ("global_step300", ("global", 300)),
        ("seed 1, step 100", ("seed 1", 100)),
        ("step 100 (seed 2)", ("seed 2", 100)),
        ("EleutherAI/pythia-70m@step143000", ("EleutherAI/pythia-70m", 143000)),
        ("allenai/OLMo-1B@step1000-tokens4B", ("allenai/OLMo-1B", 1000)),
        ("SmolLM2-135M", None),
        ("checkpoint-7B", None),
        ("step 1e3", None),
        ("step 1.5", None),
        ("footstep 3", None),
        ("final", None),
    ],
)
def test_the_step_that_a_label_names(label, found):
    assert training_step(label) == found


def test_keys_label_the_results_and_each_model_is_freed_before_the_next(saved_run, monkeypatch):
    alive, load_model = [], runs.load_model

    def load_alone(*args, **kwargs):
        assert not any(model() for model in alive)
        alive.append(weakref.ref(model := load_model(*args, **kwargs)))
        return model

    monkeypatch.setattr(runs, "load_model", load_alone)
    models = {
        "step 100": saved_run / "checkpoint-100",
        5: saved_run / "checkpoint-5",
        "step 20": f"{saved_run}/checkpoint-20",
    }
    done = interp.run(weight, models)
    assert not done.failures and len(alive) == 3
    for result, label in zip(done.results, ["step 100", "step 5", "step 20"], strict=True):
        assert {result.meta["model"], *result.table.model, *result.tables["again"].model} == {label}
    assert done.results[0].meta["checkpoint"] == str(saved_run / "checkpoint-100")

    compared = Result.load("results/weight-compared.json")
    assert compared.table[["step", "value"]].to_numpy().tolist() == [[5, 5], [20, 20], [100, 100]]
    (ax,) = compared.plot().axes
    assert ax.get_xlabel() == "training step" and list(ax.lines[0].get_xdata()) == [5, 20, 100]
    assert list(compared.tables["layers"].model.unique()) == ["step 5", "step 20", "step 100"]
    page = done.report.read_text()
    assert page.index("<summary>step 5<") < page.index("<summary>step 20<") and "Evidence: step 100" in page


def test_models_in_memory_keep_their_own_names_and_one_is_not_taken_for_two(model):
    name, later = interp.provenance(model)["model"], copy.deepcopy(model)
    later.W_E.data[0, 0] = 7
    done = interp.run(weight, {"early": model, "late": later})
    assert [result.meta["model"] for result in done.results] == ["early", "late"]
    assert done.results[1].table.value[1] == 7 and interp.provenance(model)["model"] == name
    assert "depth" in interp.compare(done.results).table  # these labels name no step
    with pytest.raises(InputError, match="'step 0' and 'step 9' are the same model"):
        interp.run(weight, {0: model, 9: model})
    with pytest.raises(InputError, match="share a folder"):
        interp.run(weight, {"step 0": model, "Step_0": later})
    with pytest.raises(InputError, match="label is some text"):
        interp.run(weight, {0.5: model})


def test_a_label_that_moves_to_other_weights_does_not_get_the_old_result(saved_run):
    interp.run("lens", {0: saved_run / "checkpoint-5"}, SMALL)
    with pytest.raises(InputError, match="other weights"):
        interp.run("lens", {0: saved_run / "checkpoint-20"}, SMALL)


def test_a_hub_revision_is_loaded_as_one(saved_run, monkeypatch):
    def load_revision(name, revision):
        assert name == "org/model"
        return interp.load_model(saved_run / revision.replace("step", "checkpoint-"))

    monkeypatch.setattr(runs, "load_model", load_revision)
    done = interp.run(weight, ["org/model@step20", "org/model@step5"])
    assert interp.compare(done.results).table.value.tolist() == [5, 20]
    assert done.results[0].meta["command"].endswith("--checkpoint org/model@step20=org/model@step20")
    with pytest.raises(InputError, match="names its own revision"):
        interp.run(weight, ["org/model@step5"], revision="main")


def test_the_command_takes_a_folder_of_checkpoints_and_records_how_to_repeat_each(saved_run, capsys):
    assert command("run", "lens", "--n", 20, "--checkpoint", saved_run, "--checkpoint", "step 0=source") == 0
    table = Result.load("results/lens-compared.json").table
    assert list(zip(table.run, table.step, strict=True)) == [("", 0), ("lr=3e-4", 5), ("lr=3e-4", 20), ("lr=3e-4", 100)]
    first = Result.load("results/lr_3e-4--checkpoint-20/lens.json")
    assert command(*shlex.split(first.meta["command"])[1:], "--out", "again") == 0
    assert Result.load("again/lr_3e-4--checkpoint-20/lens.json").table.equals(first.table)

    assert command("run", "--checkpoint", "a=source", "--checkpoint", f"a={saved_run}/checkpoint-5") == 2
    assert "two checkpoints are called 'a'" in capsys.readouterr().err


def test_a_checkpoint_that_cannot_add_is_a_gap_and_not_a_zero(load):
    done = interp.run(
        ["accuracy", "carry", "patching", "carry-swap"], {0: load("qwen3"), 9: Planted("digits").model}, OWN
    )
    accuracy, carry, patching, swap = (
        Result.load(f"results/{name}-compared.json") for name in ("accuracy", "carry", "patching", "carry-swap")
    )
    assert not done.failures and accuracy.table.groupby("step").accuracy.mean().tolist() == [0, 1]
    assert carry.table.query("step == 9").accuracy.tolist() == done.results[5].tables["best"].accuracy.tolist()
    assert patching.table.layer.fillna(-1).tolist() == [-1, 1]
    assert swap.table.counterfactual.isna().tolist() == [True, False] and "Not measured at step 0" in swap.findings[0]
    assert swap.table.counterfactual[1] == done.results[7].table.query("best").counterfactual.item()


def test_the_headline_of_a_study_of_ones_own():
    by_layer = pd.DataFrame({"kind": list("aabb"), "layer": [0, 1, 0, 1], "score": [0.2, 0.6, 0.9, 0.1]})
    curves = headline(Result("mine", by_layer, charts=[charts.Curves(y="score", hue=["kind"])]))
    assert curves.rows.score.tolist() == [0.6, 0.1] and "at layer 1" in curves.chart.title
    deep = headline(Result("mine", pd.DataFrame({"layer": range(13), "loss": [9, *range(12, 0, -1)]})))
    assert deep.rows.layer.tolist() == [3, 6, 9, 12] and list(deep.chart.panels) == ["layer"]
    assert headline(Result("mine", pd.DataFrame({"score": [0.3]}))).rows.score.item() == 0.3
    assert headline(Result("mine", by_layer, charts=[charts.Heatmap(y="kind", value="score")])) is None
    assert (
        headline(Result("mine", pd.DataFrame([interp.intervals.rate("score", [0, 1]) | {"n": 2}]))).chart.y == "score"
    )


def test_a_best_table_is_filtered_as_its_chart_is():
    rows = pd.DataFrame({"basis": "pca", "rank": [1, 1, 8, 8], "layer": [0, 1, 0, 1], "r2": [0.1, 0.2, 0.7, 0.8]})
    chart = charts.Curves(y="r2", hue=["basis"], where={"rank": [8]})
    assert headline(Result("mine", rows, {}, {"best": rows.query("layer == 0")}, [chart])).rows.r2.tolist() == [0.7]


def test_ablation_is_drawn_where_it_does_most_harm(result_of):
    result = result_of("ablation", "narrow adder")
    assert headline(result).rows.set_index("removed").accuracy["ones carry"] < result.table.accuracy.max() == 1


def test_a_column_of_the_users_is_not_taken_for_the_training_run(saved_run):
    def mine(model, settings):
        table = pd.DataFrame({"run": ["clean", "corrupt"], "layer": 1, "value": [0.9, 0.2]})
        return Result("mine", table, charts=[charts.Curves(y="value", hue=["run"])])

    interp.run(mine, {5: saved_run / "checkpoint-5", 20: saved_run / "checkpoint-20"})
    table = Result.load("results/mine-compared.json").table
    assert table[["step", "run", "value"]].to_numpy().tolist() == [
        [step, *line] for step in (5, 20) for line in (("clean", 0.9), ("corrupt", 0.2))
    ]
    assert "training_run" in table


def test_checkpoints_and_other_models_in_one_folder_are_each_compared(saved_run):
    interp.run(weight, {5: saved_run / "checkpoint-5", 20: saved_run / "checkpoint-20"})
    interp.run(weight, {"a": saved_run / "checkpoint-5", "b": saved_run / "checkpoint-100", "c": "source"})
    assert Result.load("results/weight-compared.json").table.step.tolist() == [5, 20]
    assert set(Result.load("results/weight-models-compared.json").table.model) == {"a", "b", "c"}
