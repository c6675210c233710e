import contextlib
import io
import json
from operator import methodcaller

import pandas as pd
import pytest
from hypothesis import given, strategies as st

import interp
from interp import InputError, Problem

CLEAN = "a,b,op\n123,456,+\n70,8,-\n"


def saved(tmp_path, content, name="file.txt"):
    path = tmp_path / name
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
        "problem\tanswer\n123+456\t579\n70-8\t62\n",
        "id,task\n7,123+456\n9,70-8\n",
        "123+456,579\n70-8,62\n",
        "123+456 579\n70-8 62\n",
        "123,456,579\n70,8,62\n",
        "0,123,+,456\n1,70,-,8\n",
        "a,b,result\n123,456,579\n70,8,62\n",
        "a,sign,b\n123,+,456\n70,-,8\n",
        "Number 1,Number 2,task\n123,456,addition\n70,8,subtraction\n",
        "prompt,operand1,operand2\nAdd 123 to 456.,123,456\nTake 8 from 70.,8,70\n",
        "question,A,B\nWhat is 123 + 456?,579,580\nWhat is 70 minus 8?,61,62\n",
        "| a | b | op |\n|--:|--:|:--|\n| 123 | 456 | + |\n| 70 | 8 | - |\n",
        "What is the sum of 123 and 456?\n579\nSubtract 8 from 70.\n62\n",
        "$123+456=579$\n$70-8=62$\n",
        '{"keywords": ["math"], "examples": [{"input": "What is 123 plus 456?", "target": "579", "scores": {"1": 0}},'
        '{"input": "What is 70 minus 8?", "target": "62"}]}',
        '{"context": "\\n\\nQ: What is 123 plus 456?\\n\\nA:", "completion": " 579"}\n{"context": "70 - 8 ="}',
        '[{"operands": [123, 456]}, {"operands": [70, 8], "operator": "-"}]',
        '{"123+456": 579, "70-8": 62}',
        "a,b,expr\n123,456,123+456\n70,8,070-008\n",
        "a,b,instruction,input\n123,456,Solve this.,123+456\n70,8,Solve this.,70-8\n",
        "a,b,type\n123,456,3-digit addition\n70,8,two-digit subtraction\n",
        "n1,n2,expr\n3,3,123+456\n2,1,70-8\n",
        "Q,A,B,C,correct\n123+456,578,579,580,B\n70-8,62,63,64,A\n",
        '"a" "b" "op"\n"1" 123 456 "+"\n"2" 70 8 "-"\n',
        '[{"instruction": "123+456", "input": "123 + 456"}, {"instruction": "Hey, do 70-8!", "input": "70 - 8"}]',
        '{"inputs": "What is 123 plus 456?\\n  choice: 1\\n  choice: 579\\nA:"}\n{"inputs": "70-8"}',
        '{"messages": [{"role": "user", "content": "123+456"}, {"role": "assistant", "content": "579"}]}\n'
        '{"messages": [{"role": "user", "content": "70-8"}, {"role": "assistant", "content": "62"}]}',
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
        ("1 + 2\nthree + 4\n", "line 2"),
        ("a,b\n12E1,100e2\n", "not a whole number"),
        ("a,b,answer\n1,234,56\n", "line 2: .*is 235, not 56"),
        ("1 + 2 = 4\n", "is 3, not 4"),
        ('{"a": 1, "b": true}', "not a whole number"),
        ('{"a": 1, "b": 2, "a": 3}', "twice"),
        ("a,b\n", "empty"),
        ("0,1\n123,456\n", "header or a problem"),
        ("1,234+567\n2,345+678\n", "thousands, or an id"),
        ("NaN,456\n12,34\n", "line 1: .*neither a header"),
        ("52,\n90,11\n", "line 1: .*unlike the rows below"),
        ("1,5;2,5\n3,5;4,5\n", "not a whole number"),
        ("123+456 578\n", "is 579, not 578"),
        ("a,b,quotient\n12,3,4\n30,6,5\n", "line 2: .*a quotient"),
        ("a,b,difference\n25,52,27\n90,11,79\n", "a difference"),
        ("a,b,sum\n1,2,6\n4,5,16\n", "in no row"),
        ("a,b,c,label\n1,2,4,7\n4,5,7,16\n", "three operands"),
        ("1,5,6\n2,7,9\n3,4,8\n", "line 3: .*is 7, not 8"),
        ("Subtraction problems\na,b\n52,25\n", "says 'subtraction', but no row has an operator"),
        ("# to multiply\n52,25\n90,11\n", "no row has an operator"),
        ('{"name": "2_digit_subtraction", "examples": [{"a": 52, "b": 25}]}', "no row has an operator"),
        ('{"a": 52, "b": 25, "meta": {"op": "-"}}', "no row has an operator"),
        ("a,b,prompt\n52,25,fifty-two minus twenty-five\n", "no row has an operator"),
        ("Give the product of 12 and 34 as an integer\n5+3\n", "line 1"),
        ("What is 12 + 34 multiplied by two?\n", "line 1"),
        ("num1,num2,num3\n1,2,3\n", "third operand"),
        ("Divide 10 by 2.\n1+2\n", "line 1"),
        ("What is minus 5 plus 3?\n", "line 1"),
        ("2\N{SUPERSCRIPT TWO} + 3\n", "line 1"),
        ("What is the difference between 3 and 5?\n", "-2 or for 2"),
        ('{"train": [{"a": 1, "b": 2}], "test": [{"a": 3, "b": 4}]}', "several lists, under train, test"),
        ('[{"a": 1, "b": 2},\n{"a": 3', "line 2: .*not valid JSON"),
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


EXPORTS = {
    "plain.csv": lambda table: table.to_csv(index=False),
    "indexed.csv": lambda table: table.to_csv(),
    "filtered.tsv": lambda table: table.set_axis([7, 2, 5]).to_csv(sep="\t"),
    "twice.csv": lambda table: pd.read_csv(io.StringIO(table.to_csv())).to_csv(sep=";"),
    "printed.txt": lambda table: table.to_string(),
    "lines.jsonl": lambda table: table.to_json(orient="records", lines=True),
    **{f"{orient}.json": methodcaller("to_json", orient=orient) for orient in ("records", "columns", "index", "split")},
    "table.json": lambda table: table.to_json(orient="table", indent=2),
    "lists.json": lambda table: json.dumps(table.to_dict("list")),
    "keyed.json": lambda table: json.dumps({"name": "mine", "entries": table.to_dict("records")}),
}
SIZES, CONTEXTS = ["tiny", "small, but not tiny", "large"], ["It costs [%d]", 'Say, "[%d]"', "[%d] apples"]


@pytest.mark.parametrize("name", EXPORTS)
def test_pandas_exports(tmp_path, name):
    def exported(**columns):
        return saved(tmp_path, EXPORTS[name](pd.DataFrame(columns)), name)

    problems = [Problem(52, 25, "-"), Problem(90, 11, "-"), Problem(7, 9, "-")]
    assert interp.read_problems(exported(x=[52, 90, 7], y=[25, 11, 9], result=[27, 79, -2])) == problems
    assert interp.read_problems(exported(id=[4, 8, 9], question=list(map(str, problems)))) == problems
    assert interp.read_items(exported(item=SIZES)) == tuple(SIZES)
    assert interp.read_items(exported(size=SIZES[::-1], rank=[3, 2, 1])) == tuple(SIZES)
    assert list(interp.read_contexts(exported(context=CONTEXTS))) == CONTEXTS
    named = dict(zip("abc", CONTEXTS, strict=True))
    assert interp.read_contexts(exported(name=list(named), pattern=CONTEXTS)) == named


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("123,456\n12,34\n", ["123+456", "12+34"]),
        ("a,b,carry,note\n11,11,0,-\n22,22,0,-\n", ["11+11", "22+22"]),
        ("a,b,product,sum\n2,5,10,7\n", ["2+5"]),
        ("a,b,product\n2,5,10\n", ["2x5"]),
        ("minuend,subtrahend\n5,2\n", ["5-2"]),
        ('{"op": "-", "a": [52, 90], "b": [25, 11]}', ["52-25", "90-11"]),
        ("a,b,op_symbol\n52,25,-\n90,11,-\n", ["52-25", "90-11"]),
        ("# two digits\n# minuend,subtrahend\n52,25\n", ["52-25"]),
        ('a,b,prompt\n5200,25,"5,200 - 25 ="\n', ["5200-25"]),
        ("a,b,note\n1,2,easy\n3,4,-\n", ["1+2", "3+4"]),
        ("a,b,c,digits\n123,456,1,3x3\n", ["123+456"]),
        ("# no minus signs\na,b\n1,2\n", ["1+2"]),
        ("a,b,source\n12,34,15-4\n", ["12+34"]),
        ("a,b\n1e+05,25\n", ["100000+25"]),
        ("Problems 1-100\n1 000 + 2 000\n", ["1000+2000"]),
    ],
)
def test_which_operation_is_meant(tmp_path, content, expected):
    assert list(map(str, interp.read_problems(saved(tmp_path, content)))) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "items",
    [
        "\xe9 \xe8",
        "\xbd \xbc",
        "caf\xe9 th\xe9",
        "$1,000 $10,000",
        "0,5l 1,5l",
        "0 25% 50%",
        "[0,10] [10,20]",
        "name word",
    ],
)
def test_short_lists_are_read_as_written(tmp_path, items, encoding):
    for ending in ("", "\r\n", "\r\n\x1a"):
        content = (items.replace(" ", "\r\n") + ending).encode(encoding)
        assert interp.read_items(saved(tmp_path, content)) == tuple(items.split())


def test_a_header_or_raw_json_is_no_item(tmp_path):
    for content in (
        "number\n1990\n2000\n",
        '"x"\n"1" 1990\n"2" 2000\n',
        "# Years\n\n| year |\n|---|\n| 1990 |\n| 2000 |\n",
        "0\t1990\n1\t2000\n",
        "[1990, 2000]",
        "```json\n// mine\n[1990, 2000]\n```",
        ",0\n0,1990\n1,2000\n",
    ):
        assert interp.read_items(saved(tmp_path, content, "items.csv")) == ("1990", "2000")
    for content, message in [("['a', 'b']", "not valid JSON"), ("en,fr\none,un\ntwo,deux", "more than one column")]:
        with pytest.raises(InputError, match=message):
            interp.read_items(saved(tmp_path, content, "items.csv"))


@pytest.mark.parametrize(
    "content",
    [
        '{"large": 3, "small": 2, "tiny": 1}',
        "rank,level\ntiny,1\nsmall,2\nlarge,3\n",
        "size,number\ntiny,1\nsmall,2\nlarge,3\n",
        "Sizes\nsize,rank\nsmall,2\ntiny,1\nlarge,3\n",
        "size,count\ntiny,4\nsmall,9\nlarge,2\n",
        "items:\n  - tiny\n  - small\n  - large\n",
    ],
)
def test_items_come_in_their_order(tmp_path, content):
    assert interp.read_items(saved(tmp_path, content, "items.csv")) == ("tiny", "small", "large")


@pytest.mark.parametrize(
    ("kind", "content", "expected", "message"),
    [
        ("items", "size\ntiny\nlarge\n", ["size", "tiny", "large"], "'size', is read as an item"),
        ("items", "Ace\n2\n3\n", ["Ace", "2", "3"], "'Ace', is read as an item"),
        ("items", "year\n1990\n2000\n", ["1990", "2000"], "'year', is read as a header"),
        ("items", "word\nphrase\nsentence\n", ["phrase", "sentence"], "'word', is read as a header"),
        ("items", '{"1": "a", "10": "c", "2": "b"}', ["a", "c", "b"], "not in order"),
        ("contexts", "Well, it is [%d]\nIn 1990,[%d]\n", ["Well, it is [%d]", "In 1990,[%d]"], "each line is one"),
        ("problems", "a,b,note\n1,2,not subtraction\n", ["1+2"], "read as sums"),
    ],
)
def test_a_file_that_could_be_read_two_ways_says_which(tmp_path, kind, content, expected, message):
    with pytest.warns(interp.InterpWarning, match=message):
        found = getattr(interp, f"read_{kind}")(saved(tmp_path, content, "file.csv"))
    assert list(map(str, found)) == expected


def test_spaced_units_are_no_printed_table(tmp_path):
    assert interp.read_items(saved(tmp_path, "0  days\n1  day\n2  days\n")) == ("0  days", "1  day", "2  days")


def test_a_table_may_have_empty_cells_at_the_ends_of_rows(tmp_path):
    path = saved(tmp_path, "name,template,note\nprice,It costs [%d],\nyear,In [%d],old\n", "contexts.csv")
    assert interp.read_contexts(path) == {"price": "It costs [%d]", "year": "In [%d]"}


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
@given(st.binary() | st.text().map(str.encode) | st.text('ab,;"\n\t 12+.={}:[]%d').map(str.encode))
def test_any_file_is_read_or_refused(tmp_path, content):
    for read in (interp.read_problems, interp.read_items, interp.read_contexts):
        with contextlib.suppress(InputError):
            assert len(read(saved(tmp_path, content))) >= 1
