"""The Python examples of the README and the manual, run as a reader would run them: a page at a time, in order."""

import re
import textwrap
from pathlib import Path

import pytest
from paths import ROOT

import interp

PYTHON_BLOCK = re.compile(r"^ *```python\b[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def examples(page):
    """Each Python block of a page, compiled so that a traceback shows the page's own lines."""
    text = page.read_text(encoding="utf-8")
    return [
        compile("\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1]), page, "exec")
        for block in PYTHON_BLOCK.finditer(text)
    ]


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if PYTHON_BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.fixture
def shared_models(pretrained, monkeypatch):
    """Pages share the models that they load by hub name. A folder or any option gets a model of its own."""
    load_afresh = interp.load_model

    def load_model(*names, **options):
        if options or any(Path(name).exists() for name in names):
            return load_afresh(*names, **options)
        return pretrained(*names)

    monkeypatch.setattr(interp, "load_model", load_model)


def test_examples_are_found_in_order_with_their_line_numbers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n```bash\nls\n```\n1. Then:\n\n    ```python\n    x / 0\n    ```\n")
    first, second = examples(page)
    exec(first, namespace := {})
    with pytest.raises(ZeroDivisionError) as raised:
        exec(second, namespace)
    assert raised.tb.tb_next.tb_lineno == 10 and PAGES


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.usefixtures("shared_models")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(example, namespace)
