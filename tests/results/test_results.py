import json
import os
from dataclasses import replace

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from matplotlib.text import Text
from paths import DATA

import interp
from interp import Result, StorageError, charts
from interp.results.result import FORMAT_VERSION, image
from interp.results.tables import from_csv, to_csv

VERSION_1 = DATA / "format-1"
TABLE = pd.DataFrame({"token": ["$5 or $6", "=1+1", "_x"], "layer": [0, 1, 2], "score": [0.1 + 0.2, np.nan, 1e-300]})


def test_a_result_loads_back_as_it_was_saved(tmp_path):
    chart = charts.Curves(y="score", hue=["token"])
    result = Result("mine", TABLE, {"model": "a/b", "seeds": [1]}, {"more": TABLE[:0]}, [chart], ["Found."], "Read.")
    path = result.save(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {
        f"mine.{end}" for end in ("json", "csv", "more.csv", "png", "pdf")
    }
    for source in (path, tmp_path, tmp_path / "mine.csv"):
        loaded = Result.load(source)
        pd.testing.assert_frame_equal(loaded.table, result.table, check_exact=True)
        pd.testing.assert_frame_equal(loaded.tables["more"], result.tables["more"])
        assert (loaded.meta, loaded.findings, loaded.reading) == (result.meta, ["Found."], "Read.")
    assert json.loads(path.read_text())["format_version"] == FORMAT_VERSION
    assert image(loaded.plot(), "png") == (tmp_path / "mine.png").read_bytes()
    assert "<img" in loaded._repr_html_() and "Found." in loaded._repr_html_()


@given(
    st.lists(
        st.text() | st.sampled_from(["", "NA", "nan", "007", "=A1", "+1", "'", "TRUE", "1-2", "a\r\nb"]), min_size=1
    )
)
def test_any_text_survives_csv(texts):
    mixed = pd.Series([[1, None, True, 2.5][i % 4] if i % 2 else text for i, text in enumerate(texts)], dtype=object)
    table = pd.DataFrame(
        {"text": texts, "mixed": mixed, "count": pd.array([None, *range(1, len(texts))], "Int64"), "yes": True}
    )
    pd.testing.assert_frame_equal(from_csv(*to_csv(table)), table)


def test_a_spreadsheet_sees_text_as_text_and_numbers_as_numbers():
    data, _ = to_csv(pd.DataFrame({"text": ["=1+1", "+", "-3", "@x", "007", "$5", "a.tens"], "number": -1.5}))
    assert data.decode().split()[1:] == [f"{t},-1.5" for t in ("'=1+1", "'+", "'-3", "'@x", "'007", "'$5", "a.tens")]


@pytest.mark.parametrize("chart", [charts.Curves(y="score", hue=["token"]), charts.Heatmap(y="token", value="score")])
def test_labels_stay_text_and_no_style_leaks(chart):
    before = dict(mpl.rcParams)
    figure = Result("mine", TABLE, charts=[chart]).plot()
    image(figure, "pdf")
    shown = {text.get_text(): text.get_parse_math() for text in figure.findobj(Text)}
    assert shown["$5 or $6"] is False and "_x" in shown and dict(mpl.rcParams) == before


def test_a_character_that_the_font_lacks_is_drawn_as_an_escape():
    result = Result("mine", TABLE.assign(token=["\u3010", "é", "x"]), charts=[charts.Heatmap(y="token", value="score")])
    assert [label.get_text() for label in result.plot().axes[0].get_yticklabels()] == [r"\u3010", "é", "x"]


def test_a_full_disk_leaves_the_earlier_result_intact(tmp_path, monkeypatch):
    Result("mine", TABLE).save(tmp_path)
    before, written = {file: file.read_bytes() for file in tmp_path.iterdir()}, []

    def fill_up(file):
        if written:
            raise OSError(28, "No space left on device")
        written.append(file)

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(StorageError, match="No space left"):
        Result("mine", TABLE[:1]).save(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_changed_damaged_and_later_files_are_refused(tmp_path):
    path = Result("mine", TABLE).save(tmp_path)
    (tmp_path / "mine.csv").write_text("token,layer,score\n")
    with pytest.raises(StorageError, match="has changed"):
        Result.load(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(StorageError, match="format version 99"):
        Result.load(path)
    path.write_text("{")
    for load in (Result.load, interp.Probe.load, interp.patching.Direction.load):
        with pytest.raises(StorageError):
            load(path)


def test_files_of_format_version_1_open_whole():
    """These files stand for what users have stored. Never write them again: add a folder for a new version."""
    result = Result.load(VERSION_1 / "example.json")
    assert result.table.token.tolist() == ["=1+1", "007"] and result.table.score.tolist() == [0.25, 0.75]
    assert result.tables["more"].layer.tolist() == [0, 1] and result.findings == ["Found."]
    assert [type(chart).__name__ for chart in result.charts] == ["Curves", "Bars", "Heatmap", "Trail", "Dots"]
    assert all(result.plot(chart.name).axes for chart in result.charts)
    probe = interp.Probe.load(VERSION_1 / "probe.safetensors")
    assert (probe.classes, probe.layers, probe.weight.tolist()) == (("even", "odd"), (3,), [[[1, 0], [-1, 0]]])
    direction = interp.patching.Direction.load(VERSION_1 / "direction.safetensors")
    assert (direction.name, direction.at(3).tolist(), direction.meta["fitted_on"]) == ("mean-diff", [[0, 1]], [[1, 2]])


@pytest.mark.parametrize("path", sorted(DATA.glob("[fs]*/*.json")), ids=lambda path: path.stem)
def test_a_stored_result_of_any_version_is_saved_again_whole_in_the_current_one(tmp_path, path):
    record, stored = json.loads(path.read_text()), Result.load(path)
    assert stored.meta == record["meta"] and len(stored.charts) == len(record["charts"])
    again = json.loads(replace(stored, charts=()).save(tmp_path).read_text())
    assert again["format_version"] == FORMAT_VERSION and again["meta"] == record["meta"]
    assert [entry["checksum"] for entry in again["tables"].values()] == [
        entry["checksum"] for entry in record["tables"].values()
    ]


def test_untidy_tables_are_tidied_or_refused(tmp_path):
    table = pd.DataFrame(
        {"layer": [1, 2], "score": [torch.tensor(0.5), torch.tensor(0.25)], "k": pd.Categorical([3, 4])}
    )
    loaded = Result.load(Result("mine", table.set_index("layer"), findings="One.").save(tmp_path))
    assert loaded.table.to_dict("list") == {"layer": [1, 2], "score": [0.5, 0.25], "k": [3, 4]}
    assert loaded.findings == ["One."]
    with pytest.raises(interp.InputError, match="two columns named 'token'"):
        Result("mine", pd.concat([TABLE, TABLE], axis=1))


def test_saving_over_a_result_leaves_none_of_its_parts(tmp_path):
    Result("mine", TABLE, {}, {"more": TABLE}, [charts.Curves(y="score")]).save(tmp_path)
    (tmp_path / "mine.notes.csv").touch()
    Result("mine", TABLE).save(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"mine.json", "mine.csv", "mine.notes.csv"}


def test_a_library_result_that_bears_a_studys_name_is_reported_but_not_judged(model, tmp_path):
    interp.patching.ablate(model, interp.sample_problems(4), layers=1).save(tmp_path)
    page = interp.write_report(tmp_path).read_text()
    assert ">holds<" not in page and ">cannot tell<" not in page and 'download="ablation.csv"' in page


ODD_COLUMNS = {
    "interval": pd.cut([0.1, 0.7], 2),
    "whole interval": pd.arrays.IntervalArray.from_breaks([0, 1, 2], closed="left"),
    "dated": pd.to_datetime(["2026-01-02 03:04:05", None]).tz_localize("Europe/Oslo"),
    "elapsed": pd.to_timedelta([1, None], unit="s"),
    "month": pd.period_range("2026-01", periods=2, freq="M"),
    "complex": [1 + 2j, 3j],
    "tuple": [(10, 9), (10, "a")],
    "list": [[1, 2], []],
    "dict": [{1: "a"}, {"b": (2,)}],
    "problem": [interp.Problem(1, 2), interp.Problem(3, 1, "-")],
    "prompt": [interp.Prompt("a b", {"x": "a"}, answer=" c"), None],
    "mixed": ["1", 1],
    "huge": [10**30, 1],
    "huge or missing": pd.Series([2**60 + 1, None], dtype=object),
    "single": np.array([0.1, np.inf], dtype="float32"),
    "nullable": pd.array([True, None], dtype="boolean"),
    "long": ["x" * 200_000, "\0"],
}


@pytest.mark.parametrize("name", ODD_COLUMNS)
def test_whatever_a_column_holds_loads_back(tmp_path, name):
    column = pd.Series(ODD_COLUMNS[name])
    result = Result("mine", pd.DataFrame({name: column}))
    loaded = Result.load(result.save(tmp_path))
    pd.testing.assert_frame_equal(loaded.table, result.table, check_exact=True)
    assert list(map(str, loaded.table[name])) == list(map(str, column))


def test_row_names_and_interval_keys_load_back(tmp_path):
    values = pd.DataFrame({"x": range(8), "y": range(8)})
    tables = {
        "binned": values.groupby(pd.cut(values.x, 2), observed=True).mean(),
        "stacked": pd.concat({"one": values[:1], "two": values[:1]}),
        "counts": pd.Series([9, 9, 3]).value_counts().to_frame(),
        "filtered": values[values.x > 6],
    }
    path = Result("mine", values.describe(), tables=tables).save(tmp_path)
    loaded = Result.load(path)
    assert loaded.table.set_index("index").x["mean"] == 3.5
    assert loaded.tables["binned"].x_index.tolist() == [pd.Interval(-0.007, 3.5), pd.Interval(3.5, 7.0)]
    assert loaded.tables["stacked"].to_dict("list") == {
        "level_0": ["one", "two"],
        "level_1": [0, 0],
        "x": [0, 0],
        "y": [0, 0],
    }
    assert loaded.tables["counts"].to_dict("list") == {"index": [9, 3], "count": [2, 1]}
    assert loaded.tables["filtered"].to_dict("list") == {"index": [7], "x": [7], "y": [7]}


def test_meta_loads_back_and_what_cannot_is_said(tmp_path):
    meta = {"by layer": {1: 0.5}, "by head": {(10, 9): "mover"}, "at": ("a", "b"), "seen": {3}}
    path = Result("mine", TABLE, meta).save(tmp_path)
    assert Result.load(path).meta == meta
    assert interp.write_report(tmp_path).is_file()
    nested = {"claims": [{"tuple": [1, None, {"exact": 0.1, "figures": {}}], "holds": True}]}
    for meta in (nested, nested | {"at": ("a", "b")}):
        assert Result.load(Result("mine", TABLE, meta).save(tmp_path)).meta == meta
    long = pd.DataFrame({"a": range(100), "b": 0.5}).set_index("a")
    loaded = Result.load(Result("mine", TABLE, {"table": long, "column": long.b}).save(tmp_path)).meta
    assert loaded["table"].equals(long) and loaded["column"].equals(long.b)
    with pytest.warns(interp.InterpWarning, match="saved as its text"):
        Result("mine", TABLE, {"function": len}).save(tmp_path)


def test_an_edited_table_is_kept_whatever_would_replace_it(tmp_path):
    def edit(name):
        (tmp_path / name).write_bytes(edited := (tmp_path / name).read_bytes() + b"my remark\n")
        return edited

    Result("mine", TABLE, tables={"part": TABLE}).save(tmp_path)
    interp.write_report(tmp_path)
    edited = {name: edit(f"{name}.csv") for name in ("mine", "mine.part", "verdicts")}
    with pytest.warns(interp.InterpWarning, match="is kept as"):
        Result("mine", TABLE[:1]).save(tmp_path)
        interp.write_report(tmp_path)
        again = edit("mine.csv")
        Result("mine", TABLE).save(tmp_path)
    assert {name: (tmp_path / f"{name} (edited).csv").read_bytes() for name in edited} == edited
    assert (tmp_path / "mine (edited 2).csv").read_bytes() == again
    Result("mine", TABLE[:1]).save(tmp_path)
    assert len(list(tmp_path.glob("*edited*"))) == 4 and len(Result.load(tmp_path / "mine.json").table) == 1


def test_a_result_changed_in_place_is_checked_before_it_is_saved(tmp_path):
    result = Result("own", pd.DataFrame({"value": [1]}))
    result.tables["layer 0.5"] = result.table
    with pytest.raises(interp.InputError, match="cannot name a file"):
        result.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_users_own_json_is_not_overwritten(tmp_path):
    (tmp_path / "own.json").write_text('{"my": "config"}')
    with pytest.raises(StorageError, match="is in the way"):
        Result("own", pd.DataFrame({"value": [1]})).save(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"own.json": '{"my": "config"}'}


def test_a_grid_of_format_version_4_opens_whole():
    result = Result.load(DATA / "format-4/grid.json")
    cells = result.plot().axes[0].images[0].get_array()
    assert cells.tolist() == [[-1, 2], [0.5, None]] and result.plot().axes[0].get_xlabel() == "a mod 10"
