import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp import InputError, Problem

CLEAN = "a,b,op\n123,456,+\n70,8,-\n"


def saved(tmp_path, content):
    path = tmp_path / "file.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n", ",,\n")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", " , ", "|")),
        ("Sums for a café, part 1\n\n" + CLEAN).encode("cp1252"),
        "sep=;\nOp;B;A;note\n+;456,0;123.0;x\n'-;8;70;\n",
        "a,b,op\n1.23E+02,4.560e2,+\n7.00E+01,8,-\n",
        '"a","b","op"\n"123","456",""\n"70","8","\N{MINUS SIGN}"\n',
        '{"a": 123.000, "b": "456"}\n\n{"A": 70, "B": 8, "operator": "-"}',
        "My problems\n123 + 456 = 579\n# a comment\n 70-8 =\n",
    ],
)
def test_problems_as_people_save_them(tmp_path, content):
    assert interp.read_problems(saved(tmp_path, content)) == [Problem(123, 456), Problem(70, 8, "-")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n\n1,234,5\n", "line 3: .*more cells.*1,234"),
        ("a,b,op\n1,234,5\n", "line 2: .*operator '5'"),
        ("a;b\n1.000;5\n", "line 2: .*thousands or a decimal"),
        ("a,b\n1.5,2\n", "line 2: .*not a whole number"),
        ("a,b\n1.2E+15,2\n", "line 2: .*not a whole number"),
        ("a,b\n1,\n", "line 2: .*no value for b"),
        ("a,b,a\n1,2,3\n", "occurs twice"),
        ("1,2\na,b\n3,4\n", "line 1: .*above the header"),
        ("12,34\n", "line 1: .*no header"),
        ("1 + 2\nthree + 4\n", "line 2"),
        ("a,b\n12E1,100e2\n", "not a whole number"),
        ("a,b,answer\n1,234,56\n", "line 2: .*is 235, not 56"),
        ("1 + 2 = 4\n", "is 3, not 4"),
        ('{"a": 1, "b": true}', "not a whole number"),
        ('{"a": 1, "b": 2, "a": 3}', "twice"),
        ("a,b\n", "empty"),
        (b"PK\x03\x04\x00\x00", "not text"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        interp.read_problems(saved(tmp_path, content))


def test_lists_and_contexts(tmp_path):
    assert interp.read_items(saved(tmp_path, "Months\nItem\r\n May \r\n\r\nJune,\r\n".encode("utf-16"))) == (
        "May",
        "June",
    )
    assert list(interp.read_contexts(saved(tmp_path, '"Now, say ""go"" [%d]"\n'))) == ['Now, say "go" [%d]']
    with pytest.raises(InputError, match="line 2"):
        interp.read_contexts(saved(tmp_path, "a [%d]\nb %d\n"))


@given(st.binary() | st.text().map(str.encode) | st.text('ab,;"\n\t 12+.={}:[]%d').map(str.encode))
def test_any_file_is_read_or_refused(tmp_path, content):
    for read in (interp.read_problems, interp.read_items, interp.read_contexts):
        with contextlib.suppress(InputError):
            assert len(read(saved(tmp_path, content))) >= 1
