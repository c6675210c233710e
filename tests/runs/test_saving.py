"""Nothing stale is reused, and nothing that is on disk is lost."""

import copy
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from tokenizers import normalizers

import interp
from interp import InputError, InterpWarning, Result, Settings, StorageError, charts, patching
from interp.core import code_hash
from interp.models import fingerprints
from interp.models.model import origin_of, origins
from interp.studies.addition import lens

SMALL = Settings(n=4, layers=[3], template="{a}+{b}=")
TABLE = pd.DataFrame({"layer": [0, 1], "score": [0.25, 0.75]})
DRAWN = Result("mine", TABLE, tables={"more": TABLE}, charts=[charts.Curves(y="score")])
STUDY = """
import pandas, interp
from parts import offset

def run(model, settings):
    import late
    number = int(open({data!r}).read())
    return interp.Result("a", pandas.DataFrame({{"value": [number + offset.VALUE + late.VALUE]}}))
"""


@pytest.fixture(autouse=True)
def quick_runs(monkeypatch):
    """Drawing figures and collecting garbage would take most of the time."""
    monkeypatch.setattr("interp.runs.run.gc", Mock())
    monkeypatch.setattr(Result, "plot", lambda self, name: Figure((1, 1)))


@pytest.fixture
def computed(monkeypatch):
    """A stand-in for a built-in study, which counts its runs."""
    calls = []
    monkeypatch.setattr(lens, "run", interp.Study(lambda *_: calls.append(1) or Result("lens", TABLE[:0])))
    return calls


def write_study(folder, data=0, offset=0, late=0):
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    (folder / "data.txt").write_text(str(data))
    (folder / "parts/offset.py").write_text(f"VALUE = {offset}")
    (folder / "late.py").write_text(f"VALUE = {late}")
    (folder / "mine.py").write_text(STUDY.format(data=str(folder / "data.txt")))
    return folder / "mine.py"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("change", ["nothing", "code", "library", "normaliser", "stop tokens", "order of contexts"])
def test_a_built_in_result_is_reused_only_if_all_that_made_it_is_unchanged(
    model, computed, tmp_path, monkeypatch, change
):
    model, contexts = copy.deepcopy(model), ["[%d] eggs", "page [%d]"]
    interp.run("lens", model, replace(SMALL, contexts=contexts), out=tmp_path)
    if change == "code":
        monkeypatch.setattr(code_hash, "_hash_of_files", lambda: "edited")
    if change == "library":
        monkeypatch.setattr(fingerprints, "versions", lambda: {"torch": "0"})
    if change == "normaliser":
        model.tokenizer.backend_tokenizer.normalizer = normalizers.Replace("+", " + ")
    if change == "stop tokens":
        origins[model] = replace(origin_of(model), stop_tokens=frozenset({7}))
    again = replace(SMALL, contexts=contexts[::-1] if change == "order of contexts" else contexts)
    if change != "nothing":
        with pytest.warns(InterpWarning, match="lens is run again"):
            interp.run("lens", model, again, out=tmp_path)
    assert not interp.run("lens", model, again, out=tmp_path).failures
    assert len(computed) == (1 if change == "nothing" else 2) and not list(tmp_path.glob("*/set-aside"))


def test_the_code_hash_covers_every_file_and_a_change_under_a_running_process(tmp_path, monkeypatch):
    def in_a_new_process():
        monkeypatch.setattr(code_hash, "_AT_IMPORT", code_hash._hash_of_files())
        return code_hash.code_hash()

    installed = code_hash.code_hash()
    package = shutil.copytree(code_hash.PACKAGE, tmp_path / "interp", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(code_hash, "PACKAGE", package)
    assert in_a_new_process() == installed
    with (package / "studies/common/addition.py").open("a") as file:
        file.write("SIZE = 1\n")
    assert len({installed, code_hash.code_hash(), in_a_new_process()}) == 3


@pytest.mark.parametrize("part", ["data", "offset", "late"])
def test_a_users_study_sees_what_has_changed_and_its_earlier_result_is_kept(model, tmp_path, part):
    def value(**parts):
        return interp.run(write_study(tmp_path, **parts), model, out=tmp_path / "out").results[0].table.value.item()

    assert value() == value() == 0 and not list(tmp_path.glob("out/*/set-aside"))
    with pytest.warns(InterpWarning, match="earlier result of mine is kept"):
        assert value(**{part: 5}) == 5
    (earlier,) = tmp_path.glob("out/*/set-aside/mine-1")
    assert Result.load(earlier).table.value.item() == 0
    assert not {"parts", "parts.offset", "late"} & set(sys.modules)


def test_studies_in_two_folders_share_neither_their_modules_nor_their_result(model, tmp_path):
    first, second = write_study(tmp_path / "a", offset=1), write_study(tmp_path / "b", offset=2)
    assert [interp.run_study(study, model).table.value.item() for study in (first, second)] == [1, 2]
    interp.run(first, model, out=tmp_path / "out")
    with pytest.raises(InputError, match=r"another study of that name, from \.\./a/mine\.py"):
        interp.run(second, model, out=tmp_path / "out")
    assert interp.run(second, model, out=tmp_path / "out", overwrite=True).results[0].table.value.item() == 2


@pytest.mark.parametrize(("differ_in", "overwrite"), [("settings", False), ("settings", True), ("weights", False)])
def test_of_two_runs_that_end_together_one_is_refused_and_neither_result_is_lost(model, tmp_path, differ_in, overwrite):
    together, models = Barrier(2, timeout=60), [copy.deepcopy(model), copy.deepcopy(model)]
    models[1].W_E.data[0, 0] += differ_in == "weights"

    def race(model, settings):
        together.wait()
        return Result("race", pd.DataFrame({"runner": [models.index(model)]}))

    def start(i):
        settings = Settings(n=10 + i * (differ_in == "settings"))
        return interp.run(race, models[i], settings, out=tmp_path, overwrite=overwrite)

    with ThreadPoolExecutor(2) as pool:
        done = list(pool.map(start, range(2)))
    (winner,) = [i for i in range(2) if done[i].results]
    (saved,), (aside,) = tmp_path.glob("*/race.json"), tmp_path.glob("*/set-aside/race-1")
    assert [Result.load(path).table.runner.item() for path in (saved, aside)] == [winner, 1 - winner]
    message = done[1 - winner].failures[0].message
    assert f"other {differ_in}" in message and str(aside) in message


@pytest.mark.parametrize("name", ["mine.json", "mine.csv", "mine.more.csv", "mine.png", "mine.pdf"])
def test_a_result_is_not_saved_over_a_file_that_interp_did_not_write(tmp_path, name):
    (tmp_path / name).write_text('{"my": "work"}')
    before = contents(tmp_path)
    with pytest.raises(StorageError, match=f"{name} is in the way"):
        DRAWN.save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["report.html", "verdicts.csv", "model/lens.json"])
def test_a_run_is_refused_at_once_if_a_file_of_the_users_is_in_its_way(model, computed, tmp_path, name):
    (tmp_path / "model").mkdir()
    (tmp_path / name).write_text("my work")
    before = contents(tmp_path)
    with pytest.raises(StorageError, match="is in the way"):
        interp.run("lens", {"model": model}, SMALL, out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before and not computed


def test_a_result_that_finds_a_file_in_its_way_is_saved_beside_it(model, tmp_path):
    def mine(model, settings):
        return DRAWN

    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.more.csv").write_text("my work")
    (failure,) = interp.run(mine, {"model": model}, out=tmp_path).failures
    assert (tmp_path / "model/mine.more.csv").read_text() == "my work" and "set-aside" in failure.message
    assert Result.load(tmp_path / "model/set-aside/mine-1").tables["more"].score.tolist() == [0.25, 0.75]


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:50]), Path.unlink])
def test_a_result_whose_record_is_damaged_or_deleted_can_be_saved_again(tmp_path, damage):
    damage(DRAWN.save(tmp_path))
    assert Result.load(DRAWN.save(tmp_path)).table.equals(TABLE) and not list(tmp_path.glob("*edited*"))


def test_an_edited_figure_or_report_is_kept(tmp_path):
    DRAWN.save(tmp_path)
    interp.write_report(tmp_path)
    for name in ("mine.pdf", "report.html"):
        (tmp_path / name).write_text("touched up")
    with pytest.warns(InterpWarning, match="is kept as"):
        Result("mine", TABLE).save(tmp_path)
        interp.write_report(tmp_path)
    kept = {path.name: path.read_text() for path in tmp_path.glob("*edited*")}
    assert kept == {"mine (edited).pdf": "touched up", "report (edited).html": "touched up"}


def test_the_report_replaces_no_comparison_but_its_own(tmp_path):
    def save(model, score):
        result = replace(DRAWN, table=TABLE.assign(score=score), meta={"model": model, "n_layers": 1})
        result.save(tmp_path / model)
        return result

    results = [save("a", 0.1), save("b", 0.2)]
    own = Result("mine-compared", TABLE).save(tmp_path)
    with pytest.raises(StorageError, match=r"needs the name mine-compared\.json"):
        interp.write_report(tmp_path)
    assert Result.load(own).table.equals(TABLE)

    interp.compare(results[:1]).save(tmp_path)
    with pytest.warns(InterpWarning, match="is kept in"):
        interp.write_report(tmp_path)
    save("c", 0.3)
    interp.write_report(tmp_path)
    (kept,) = tmp_path.glob("set-aside/*")
    assert [set(Result.load(path).table.model) for path in (kept, own)] == [{"a"}, {"a", "b", "c"}]


def test_a_probe_direction_or_circuit_replaces_only_its_own_kind(checkpoint, tmp_path):
    weights = shutil.copy(Path(checkpoint("qwen3"), "model.safetensors"), tmp_path)
    probe = interp.train_probe(torch.eye(12), [0, 1] * 6)
    direction, circuit = patching.Direction.from_probe(probe), patching.Circuit([(1, "mlp", None, "last")])
    result = Result("circuit", TABLE).save(tmp_path)
    for one in (probe, direction, circuit):
        one.save(one.save(tmp_path / type(one).__name__))
    before = contents(tmp_path)
    for one, path in ((probe, weights), (direction, tmp_path / "Probe"), (circuit, result)):
        with pytest.raises(StorageError, match="is in the way"):
            one.save(path)
    assert contents(tmp_path) == before


def test_a_users_result_is_not_described_as_the_built_in_study_of_its_name(tmp_path):
    Result("heads", TABLE, findings=["Mine."]).save(tmp_path)
    assert interp.studies.catalogue.STUDIES["heads"] not in interp.write_report(tmp_path).read_text()


@pytest.mark.parametrize(
    ("index", "columns"),
    [
        (pd.Index([12, 7]), {"index": [12, 7]}),
        (pd.RangeIndex(1, 3), {"index": [1, 2]}),
        (pd.Index([4, 4]), {"index": [4, 4]}),
        (pd.Index([1, 0]), {"index": [1, 0]}),
        (pd.Index([0, 1], name="head"), {"head": [0, 1]}),
        (pd.Index([5, 6], name="layer"), {"layer_index": [5, 6]}),
        (pd.MultiIndex.from_tuples([(9, 1), (9, 6)]), {"level_0": [9, 9], "level_1": [1, 6]}),
        (pd.Index([0, 1]), {}),
    ],
)
def test_row_names_are_kept_in_every_table_of_a_users_study(model, tmp_path, index, columns):
    table = TABLE.assign(kind=["a", "b"]).set_axis(index)
    result = interp.run_study(lambda model, settings: Result("mine", table, tables={"more": table}), model)
    for loaded in Result.load(result.save(tmp_path)).all_tables.values():
        assert loaded.drop(columns=["model", *table]).to_dict("list") == columns


def test_a_built_in_study_adds_no_column_for_the_rows_that_it_filtered(model):
    result = interp.run_study("orderliness", model, Settings(items="0..11"))
    assert not any("index" in table for table in result.all_tables.values())


def test_what_was_fitted_on_one_model_is_used_on_another_only_on_purpose(model, load):
    problems = interp.sample_problems(12)
    probe = interp.train_probe(interp.capture(model, problems, layers=1), [0, 1] * 6)
    other = load("neox")

    def uses(model):
        edit = patching.Ablate(layers=1, kind="zero", subspace=patching.Direction.from_probe(probe))
        return [
            lambda: probe.predict(interp.capture(model, problems, layers=1)),
            lambda: patching.measure(model, interp.sample_problems(2, seed=9), {"removed": edit}),
        ]

    for use in uses(other):
        with interp.across_models():
            use()
        with pytest.raises(InputError, match=r"has other weights.*across_models"):
            use()


def test_a_result_without_checksums_of_its_figures_still_loads_and_loses_none_of_them(tmp_path):
    path = DRAWN.save(tmp_path)
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "figures"}))
    (tmp_path / "mine.png").write_text("touched up")
    with pytest.warns(InterpWarning, match="is kept as"):
        Result.load(path).save(tmp_path)
    assert [path.read_text() for path in tmp_path.glob("*edited*")] == ["touched up"]


def test_a_probe_is_refused_on_other_weights_of_the_same_name(checkpoint):
    model, problems = interp.load_model(checkpoint("qwen3"), device="cpu"), interp.sample_problems(20)
    probe = interp.train_probe(interp.capture(model, problems, layers=1), [0, 1] * 10)
    model.W_E.data *= 2
    with pytest.raises(InputError, match="has other weights"):
        probe.predict(interp.capture(model, problems, layers=1))
