import pytest

import interp
from interp import InputError

SIZES = ["tiny", "small", "large"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "# Sizes\ntiny\n\nsmall\n\n large,\n"),
        ("a.csv", "Item\ntiny\nsmall\nlarge\n"),
        ("a.csv", "Sizes\n\nitem\ntiny\nsmall\nlarge\n"),
        ("a.csv", "Items\n\nitem\ntiny\nsmall\nlarge\n"),
        ("a.csv", "Items\nitem,rank\ntiny,1\nsmall,2\nlarge,3\n"),
        ("a.csv", ",item\n0,tiny\n1,small\n2,large\n"),
        ("a.csv", ",0\n0,tiny\n1,small\n2,large\n"),
        ("a.csv", "Sizes\nsize;order\nsmall;0,5\ntiny;-1\nlarge;10\n"),
        ("a.csv", "rank,level\ntiny,1\nsmall,2\nlarge,3\n"),
        ("a.csv", "# items\nsize,count\ntiny,4\nsmall,9\nlarge,2\n"),
        ("a.txt", "tiny\t4\nsmall\t9\nlarge\t2\n"),
        ("a.txt", '"x"\n"1" "tiny"\n"2" "small"\n"3" "large"\n'),
        ("a.md", "# Sizes\n\n| size |\n|---|\n| tiny |\n| small |\n| large |\n"),
        ("a.json", '[\n  "tiny",\n  "small",\n  "large"\n]\n'),
        ("a.txt", '```json\n// mine\n["tiny", "small", "large"]\n```'),
        ("a.json", '{"name": "mine", "sizes": ["tiny", "small", "large"]}'),
        ("a.json", '{"tiny": 1, "small": 2, "large": 3}'),
        ("a.json", '{"0": "tiny", "1": "small", "2": "large"}'),
        ("a.jsonl", '{"item": "tiny"}\n{"item": "small"}\n{"item": "large"}\n'),
    ],
)
def test_each_layout_gives_the_same_items(read, name, content):
    assert read("items", content, name) == SIZES


@pytest.mark.parametrize(
    "items",
    [
        ["$1,000", "$10,000"],
        ["0,5l", "1,5l"],
        ["0", "25%", "50%"],
        ["[0,10]", "[10,20]"],
        ["1 km", "2 km", "3 km"],
        ["word", "phrase", "sentence"],
        ["class", "order", "family"],
        ["first item", "second item"],
        ["small, but not tiny", "large, but not huge"],
        ["#1", "#2"],
        ["1 000", "2 000"],
    ],
)
def test_lines_are_items_as_written(read, items):
    assert read("items", "\n".join(items)) == items
    assert read("items", "\n".join(["item", *items]), "items.csv") == items


def test_a_column_of_numbers_needs_no_header(read):
    for content in ("0\n1\n2\n", "id,year\n7,0\n8,1\n9,2\n", "[0, 1,\n2]"):
        assert read("items", content, "numbers.csv") == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "pallet\ncase\npack\nitem\npart\npiece", "line 1: 'pallet' could be a title, or an entry"),
        ("a.txt", "pack\n\nitem\n\npart\n\npiece", "line 1: 'pack' could be a title"),
        ("a.csv", "en,fr\npack,paquet\nitem,article\npart,partie\n", "line 1: .*could be a title"),
        ("a.csv", "item\ntiny\nitem\nlarge\n", "line 3: the header comes again"),
        ("a.csv", "ground\n1\n2\n3\n", "line 1: 'ground' could be a header or an item"),
        ("a.txt", "year\n1990\n2000\n", "could be a header or an item"),
        ("a.csv", "word\nphrase\nsentence\n", "could be a header or an item"),
        ("a.csv", "0\ntiny\nsmall\n", "could be a header or an item"),
        ("a.txt", "Sizes:\nsmall\nmedium\nlarge\n", "could be a header or an item"),
        ("a.txt", "Sizes\n\nsmall\nmedium\nlarge\n", "could be a header or an item"),
        ("a.txt", "item rank\nsmall 2\ntiny 1\n", "could be a header or an item"),
        ("a.txt", 'sizes = [\n"tiny",\n"small",\n]', "could be a header or an item"),
        ("a.txt", "- tiny\n- small\n", "bullets or numbers"),
        ("a.txt", "item\n- tiny\n- small\n", "bullets or numbers"),
        ("a.txt", "1. tiny\n2. small\n", "bullets or numbers"),
        ("a.txt", "    item\n0   tiny\n1  small\n", "bullets or numbers"),
        ("a.txt", "tiny,1\nsmall,2\n", "line 1: .*one item or several cells"),
        ("a.txt", "tiny\nsmall\t2\n", "line 2: .*more cells"),
        ("a.csv", "1,000 km\n2,000 km\n", "put that header above"),
        ("a.tsv", "Sizes\t\ntiny\t1\nsmall\t2\n", "cannot tell which column"),
        ("a.csv", "en,fr\none,un\ntwo,deux", "of en, fr.*--item-column"),
        ("a.csv", "item,rank\ntiny,1\n,2\n", "line 3: the column 'item' is empty"),
        ("a.csv", "item,rank\ntiny,1\nsmall,n/a\n", "line 3: 'n/a' is not a number"),
        ("a.csv", "item,rank\ntiny,1\nsmall,1\n", "line 3: .*before or after line 2"),
        ("a.csv", "item,rank,order\ntiny,1,2\nsmall,2,1\n", "could each give the order"),
        ("a.csv", "item,rank\ntiny,1\nsmall,2\nTotal,3\n", "line 4: .*totals"),
        ("a.json", '{"1": "a", "10": "c", "2": "b"}', "before or after"),
        ("a.json", '{"large": 3, "tiny": 1}', "before or after"),
        ("a.json", '[{"item": "a"}, {"item": ["b", "c"]}]', "entry 2: .*a list or an object"),
    ],
)
def test_no_item_is_dropped_added_or_moved_on_a_guess(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read("items", content, name)


def test_a_named_column_must_be_in_the_header(read):
    with pytest.raises(InputError, match="no header has a column 'column2'"):
        read("items", "en,fr\none,un\ntwo,deux", "a.csv", column="column2")


def test_marks_within_entries_are_kept(read):
    assert read("contexts", "Price | [%d]\nAge | [%d]\n") == ["Price | [%d]", "Age | [%d]"]
    assert read("items", 'item\n","\n";"\n"|"\n.\n', "a.csv") == [",", ";", "|", "."]


@pytest.mark.parametrize("name", ["context", "sentence"])
def test_a_context_may_bear_the_name_of_a_column(read, name):
    assert read("contexts", f'{{"price": "Costs [%d]", "{name}": "I saw [%d]"}}') == ["Costs [%d]", "I saw [%d]"]


def test_a_sheets_header_of_numbers_does_not_become_an_item(read):
    with pytest.raises(InputError, match="cannot tell which column"):
        read("items", "word\t2020\ntiny\t5\nsmall\t7\n", "a.tsv")


def test_the_cures_work(read):
    assert read("items", '"1. Mai"\n"2. Mai"\n') == ["1. Mai", "2. Mai"]
    assert read("items", '["pack", "item", "part"]') == ["pack", "item", "part"]
    assert read("items", "unit\npack\nitem\npart\n", column="unit") == ["pack", "item", "part"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "Well, it is [%d]\nIn 1990,[%d]\n", ["Well, it is [%d]", "In 1990,[%d]"]),
        ("a.txt", '[%d] apples\n"Hi" she said [%d]\n', ["[%d] apples", '"Hi" she said [%d]']),
        ("a.csv", '"Now, say ""go"" [%d]"\n', ['Now, say "go" [%d]']),
        ("a.csv", ",context\n0,It costs [%d]\n", ["It costs [%d]"]),
        ("a.csv", 'context\n"One\n\n# two\n[%d]"\nWell, [%d]\n', ["One\n\n# two\n[%d]", "Well, [%d]"]),
        ("a.csv", "label,phrase\nprice,It costs [%d]\n", ["It costs [%d]"]),
        ("a.jsonl", '{"context": "It costs [%d]"}\n', ["It costs [%d]"]),
    ],
)
def test_contexts(read, name, content, expected):
    assert read("contexts", content, name) == expected


def test_a_percent_sign_is_not_the_item(read):
    (context,) = read("contexts", "A 50%discount on [%d]\n")
    assert interp.Prompt.marked(context, 7).text == "A 50%discount on 7"


def test_contexts_have_names(saved):
    for content in (
        "name,template,note\nprice,It costs [%d]\nyear,In [%d],old\n",
        '{"price": "It costs [%d]", "year": "In [%d]"}',
    ):
        assert interp.read_contexts(saved(content)) == {"price": "It costs [%d]", "year": "In [%d]"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a [%d]\nb %d\n", "line 2: .*brackets"),
        ("In 1990,[%d]\nWell, it is [%d]\n", "put that header above"),
        ("name,context\nx,a [%d]\nx,b [%d]\n", "line 3: two contexts are named 'x'"),
        ("en,fr\nIt is [%d],C'est [%d]\n", "--context-column"),
    ],
)
def test_doubtful_contexts_are_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read("contexts", content, "contexts.csv")


def test_a_named_column_reaches_the_command_and_leaves_the_record_alone(saved):
    table = str(saved("en,fr,low,high,long,short\none,un,1,2,It is [%d],[%d]\ntwo,deux,3,4,It was [%d],=[%d]\n"))
    columns = {"problem_columns": "low,high", "item_column": "FR", "context_column": "short"}
    settings = interp.Settings(problems=table, items=table, contexts=table, **columns)
    problems = [interp.Problem(1, 2), interp.Problem(3, 4)]
    listed = interp.Settings(problems=problems, items=["un", "deux"], contexts=["[%d]", "=[%d]"])
    assert settings.record() == listed.record()
    assert " ".join(settings.flags()).replace(table, "t") == (
        "--problems t --problem-columns low,high --items t --item-column FR --contexts t --context-column short"
    )
    with pytest.raises(InputError, match="give that file as items"):
        interp.Settings(item_column="fr")
