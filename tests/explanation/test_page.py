"""The page: its files, its command, and what a browser makes of it."""

import pytest
from browser import run_in_page
from planted_columns import TEMPLATE, column_adder

import interp
from interp import cli

HOSTILE = '<img src=x onerror="alert(1)"> </style></title> $x^2$ {{ 7*7 }} &amp;'


@pytest.fixture(scope="module")
def wrong():
    return interp.explain(column_adder("lookahead"), "256+147", template=TEMPLATE)


def test_the_page_is_saved_beside_a_result_that_loads_and_an_edited_one_is_kept(wrong, tmp_path):
    loaded = interp.Result.load(wrong.save(tmp_path))
    assert loaded.table.equals(wrong.table) and loaded.meta["logit_diff"] == wrong.meta["logit_diff"]
    page = tmp_path / "explain.html"
    assert wrong._repr_html_() in page.read_text(encoding="utf-8")
    page.write_text("my notes")
    with pytest.warns(interp.InterpWarning, match="edited"):
        wrong.save(tmp_path)
    assert (tmp_path / "explain (edited).html").read_text() == "my notes"


@pytest.mark.usefixtures("blank_figures")
def test_a_page_of_the_users_own_is_not_replaced(wrong, tmp_path):
    (tmp_path / "explain.html").write_text("mine")
    with pytest.raises(interp.StorageError, match="in the way"):
        wrong.save(tmp_path)


def test_it_fits_a_phone_and_keeps_what_was_read_apart_from_what_was_tested(wrong, tmp_path):
    script = """const text = part => page.querySelector(part).innerText;
        return [page.documentElement.scrollWidth, text("header"), text(".read"), text(".tested"),
                [...page.images].every(image => image.naturalWidth), page.querySelectorAll(".squares svg").length]"""
    widths = [360, 1280]
    seen = run_in_page(wrong.save(tmp_path).with_suffix(".html"), script, widths)
    for width, (used, header, read, tested, has_images, n_squares) in zip(widths, seen, strict=True):
        assert used <= width and has_images and n_squares == 12
        assert "256+147 → 303" in header and "Wrong" in header and "403" in header
        assert "departs" in read and "directly" in read and "Control" not in read
        assert "Control" in tested and "lens" not in tested


def test_the_prompt_stays_text(model, tmp_path):
    result = interp.explain(model, HOSTILE, against="<b>")
    script = """return [page.querySelector("h1 bdi").textContent, page.title, page.documentElement.scrollWidth,
        page.querySelectorAll("script, [onerror], img:not([src^='data:'])").length]"""
    ((shown, title, width, foreign),) = run_in_page(result.save(tmp_path).with_suffix(".html"), script, [360])
    assert shown == HOSTILE and title.startswith(HOSTILE[:50]) and width <= 360 and not foreign
    assert "<img src=x" not in result._repr_html_()


@pytest.mark.usefixtures("blank_figures")
def test_the_command_writes_the_page_and_gives_each_sum_a_folder(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for words in (["12+30"], ["12+31", "--against", "44"], ["a b", "--answer", " c", "--out", "here"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main(["explain", *words, "--model", str(checkpoint("qwen3"))])
    assert {path.parent.name for path in tmp_path.rglob("explain.html")} == {"12+30", "12+31", "here"}
    assert "Page: here/explain.html" in capsys.readouterr().out


def test_the_command_refuses_a_slip_before_it_loads_a_model(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["explain", "286+", "--model", "no/such-model"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: cannot read '286+' as a sum")
