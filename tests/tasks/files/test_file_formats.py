"""What all three kinds of file share: encodings, delimiters, JSON and limits."""

import contextlib
import io
import json
from operator import methodcaller

import pandas as pd
import pytest
from hypothesis import given, strategies as st

import interp
from interp import InputError

KINDS = "problems", "items", "contexts"
TABLE = "a,b,op,item,context\n123,456,+,café,In [%d]\n70,8,-,thé,[%d] €\n"
MEANT = [["123+456", "70-8"], ["café", "thé"], ["In [%d]", "[%d] €"]]


@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(TABLE.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\n", "\n,,\n", ",,\n", "\n# note\n")),
        *(TABLE.replace(",", delimiter) for delimiter in (";", "\t", " , ", "|")),
        *(above + TABLE for above in ("Sums, part 1\n", "Report,,\n,,\nExported,2024-01-31\n", "sep=,\n", "```csv\n")),
        "".join('"' + line.replace(",", '","') + '"\n' for line in TABLE.splitlines()),
        TABLE.replace("é", "e\N{COMBINING ACUTE ACCENT}").replace("In ", "In\xa0") + "\x1a",
    ],
)
def test_a_table_as_people_save_it(read, content):
    assert [read(kind, content) for kind in KINDS] == MEANT


@pytest.mark.parametrize(
    ("encoding", "items"),
    [("cp1251", "один два три"), ("shift_jis", "一月 二月 三月"), ("cp1250", "styczeń luty"), ("cp1252", "café thé")],
)
def test_text_in_an_old_encoding_is_refused(read, encoding, items):
    with pytest.raises(InputError, match=r"line 2: .*old encoding.*UTF-8"):
        read("items", "\n".join(["item", *items.split()]).encode(encoding), "items.csv")


def test_an_old_encoding_does_not_matter_outside_the_columns_that_are_read(read):
    assert read("problems", ("Sums for a café\n" + TABLE).encode("cp1252")) == MEANT[0]


EXPORTS = {
    "plain.csv": lambda table: table.to_csv(index=False),
    "indexed.csv": lambda table: table.to_csv(),
    "filtered.tsv": lambda table: table.set_axis([7, 2, 5]).to_csv(sep="\t"),
    "twice.csv": lambda table: pd.read_csv(io.StringIO(table.to_csv())).to_csv(sep=";"),
    "lines.jsonl": lambda table: table.to_json(orient="records", lines=True),
    **{f"{orient}.json": methodcaller("to_json", orient=orient) for orient in ("records", "columns", "index", "split")},
    "table.json": lambda table: table.to_json(orient="table", indent=2),
    "lists.json": lambda table: json.dumps(table.to_dict("list")),
    "keyed.json": lambda table: json.dumps({"name": "mine", "entries": table.to_dict("records")}),
}
SIZES, CONTEXTS = ["tiny", "small, but not tiny", "large"], ["It costs [%d]", 'Say, "[%d]"', "[%d] apples"]
DIFFERENCES = ["52-25", "90-11", "7-9"]


@pytest.mark.parametrize("name", EXPORTS)
def test_pandas_exports(read, saved, name):
    def exported(**columns):
        return EXPORTS[name](pd.DataFrame(columns))

    assert read("problems", exported(x=[52, 90, 7], y=[25, 11, 9], result=[27, 79, -2]), name) == DIFFERENCES
    assert read("problems", exported(id=[4, 8, 9], question=DIFFERENCES), name) == DIFFERENCES
    assert read("items", exported(item=SIZES), name) == SIZES
    assert read("items", exported(size=SIZES[::-1], rank=[3, 2, 1]), name) == SIZES
    assert read("items", exported(en=SIZES, fr=list("abc")), name, column="en") == SIZES
    assert read("contexts", exported(context=CONTEXTS), name) == CONTEXTS
    named = dict(zip("abc", CONTEXTS, strict=True))
    assert interp.read_contexts(saved(exported(name=list(named), pattern=CONTEXTS), name)) == named


def test_pandas_exports_with_no_names(read):
    assert read("problems", pd.DataFrame([[52, 25], [90, 11]]).to_json(orient="values")) == ["52+25", "90+11"]
    for orient in ("index", "records", "split", "table"):
        assert read("items", pd.Series(SIZES).to_json(orient=orient)) == SIZES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "only a header"),
        (b"PK\x03\x04\x00\x00", "not text"),
        ("a,b,a\n1,2,3\n", "'a' occurs twice"),
        ('a,b,note\n1,2,"open\n3,4,\n', "line 2: a quote is not closed"),
        ('{"a": 1, "b": 2, "a": 3}', "'a' occurs twice"),
        ('[{"a": 1, "b": 2},\n{"a": 3', "line 2: .*not valid JSON"),
        ('{"a": 1, "b": 2}\n[3, 4]', "line 2: .*not a JSON object"),
        ('{"train": [{"a": 1, "b": 2}], "test": [{"a": 3, "b": 4}]}', "several lists, under train, test"),
        ('{"a": [1, 2], "b": [3]}', "entry 2: the column 'b' is empty"),
        ('{"0": {"0": 1, "1": 2}, "1": {"0": 3, "1": 4}}', "rows or columns"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=f"file.txt: .*{message}"):
        read("problems", content)


TOO_LARGE = {
    "rows": ("problems", lambda: "123 + 456\n" * 1_000_001, "1,000,000 rows"),
    "records": ("problems", lambda: '{"a": 1, "b": 2}\n' * 1_000_001, "1,000,000 JSON objects"),
    "items": ("items", lambda: "word\n" * 2_000_000, "100,000 lines"),
    "list": ("items", lambda: json.dumps(["word"] * 50_001), "50,000 rows"),
    "columns": ("items", lambda: json.dumps({"item": dict.fromkeys(range(50_001), "word")}), "50,000 rows"),
    "values": ("items", lambda: json.dumps(["word"] * 2_000_000), "250,000 JSON values"),
    "keys": ("items", lambda: json.dumps([{i: 1} for i in range(9_000)]), "20,000,000 cells"),
    "line": ("problems", lambda: "1" * 100_000 + " + 2\n", "line 1: .*20,000 characters"),
    "cell": ("contexts", lambda: json.dumps(["a" * 100_000 + "[%d]"]), "entry 1: .*20,000 characters"),
    "digits": ("problems", lambda: "a,b\n" + "1" * 10_000 + ",2\n", "line 2: .*30 digits"),
    "exponent": ("items", lambda: "item,rank\na,1\nb,1e999999999\n", "line 3: .*exponent under 100"),
    "depth": ("items", lambda: "[" * 100_000, "nested too deeply"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_file_past_a_limit_is_refused(saved, case):
    kind, content, message = TOO_LARGE[case]
    path, reader = saved(content()), getattr(interp, f"read_{kind}")
    with pytest.raises(InputError, match=message):
        reader(path)


PIECES = ["a", "b", "item", "rank", "context", "[%d]", "1", "2", "null", *',;|"\n\t +-.=#{}:[]']
JSON = st.recursive(
    st.sampled_from([None, 1, "2", "x", "1+2", "[%d]"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b", "item", "0", "", "columns"]), inner),
    max_leaves=8,
)


@given(st.binary() | st.lists(st.sampled_from(PIECES)).map("".join) | JSON.map(json.dumps))
def test_any_file_is_read_or_refused(read, content):
    for kind in KINDS:
        with contextlib.suppress(InputError):
            assert read(kind, content)
