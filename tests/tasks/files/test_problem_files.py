import pytest

from interp import InputError


@pytest.mark.parametrize(
    "content",
    [
        "123 + 456 = 579\n# a comment\n 70-8 =\n",
        "Calculate: 123+456 = \n70-8\n",
        "What is the sum of 123 and 456?\nSubtract 8 from 70.\n",
        "$123+456=579$\n$70\N{MINUS SIGN}8=62$\n",
        "problem\n123+456\n70-8\n",
        "problem\tanswer\n123+456\t579\n70-8\t62\n",
        "problem,answer\n123+456,579\n70-8,62\n",
        "id\tproblem\n1\t123+456\n2\t70-8\n",
        "id,task\n7,123+456\n9,70-8\n",
        "question,output\n123+456,580\n70-8,62\n",
        "123+456,579\n70-8,62\n",
        "123+456 579\n70-8 62\n",
        "123,+,456\n70,-,8\n",
        "a,sign,b,result\n123,+,456,579\n70,-,8,62\n",
        "Problems\n\na,b,op\n123,456,\n70,8,-\n",
        "sep=;\nOp;B;A;note\n+;456,0;123.0;x\n'-;8;70;\n",
        "a,b,op\n1.23E+02,4.560e2,+\n7.00E+01,8,-\n",
        "Number 1,Number 2,task\n123,456,addition\n70,8,subtraction\n",
        "a,b,type\n123,456,3-digit addition\n70,8,two-digit subtraction\n",
        "prompt,operand1,operand2,label\nAdd 123 to 456.,123,456,579\nTake 8 from 70.,8,70,62\n",
        "a,b,expr\n123,456,123+456\n70,8,070-008\n",
        "a,b,instruction,input\n123,456,Solve this.,123+456\n70,8,Solve this.,70-8\n",
        "| a | b | op |\n|--:|--:|:--|\n| 123 | 456 | + |\n| 70 | 8 | - |\n",
        '"a" "b" "op"\n"1" 123 456 "+"\n"2" 70 8 "-"\n',
        '["123+456", "70-8"]',
        '{"123+456": 579, "70-8": 62}',
        '[{"a": 123.0, "b": "456"}, {"a": 70, "b": 8, "operator": "-"}]',
        '[["a", "op", "b"], [123, "+", 456], [70, "-", 8]]',
        '{"context": "\\n\\nQ: How much is 123 plus 456?\\n\\nA:", "completion": " 579"}\n{"context": "70 - 8 ="}',
        '{"keywords": ["math"], "examples": [{"input": "What is 123 plus 456?", "target": "579", "scores": {"1": 0}},'
        '{"input": "What is 70 minus 8?", "target": "62"}]}',
    ],
)
def test_each_layout_gives_the_same_problems(read, content):
    assert read("problems", content) == ["123+456", "70-8"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("123,456\n12,34\n", ["123+456", "12+34"]),
        ("# Problems\n123, 456\n12, 34\n", ["123+456", "12+34"]),
        ("52,25,27\n90,11,79\n", ["52-25", "90-11"]),
        (",0,1\n0,52,25\n1,90,11\n", ["52+25", "90+11"]),
        ('"V1" "V2"\n"1" 1e+05 25\n', ["100000+25"]),
        ("5.200000000000000000e+01 2.500000000000000000e+01\n", ["52+25"]),
        ("# two digits\n# subtrahend,minuend\n25,52\n", ["52-25"]),
        ("a,b,result\n52,25,27\n90,11,79\n", ["52-25", "90-11"]),
        ("first_factor,second_factor\n2,5\n", ["2x5"]),
        ("a,b,product\n2,5,10\n", ["2x5"]),
        ("a,b,product,sum\n2,5,10,7\n", ["2+5"]),
        ("a,b,carry\n11,11,0\n22,22,0\n", ["11+11", "22+22"]),
        ("a,b,note\n1,2,easy\n3,4,-\n", ["1+2", "3+4"]),
        ("# no minus signs\na,b\n1,2\n", ["1+2"]),
        ('a,b,prompt\n5200,25,"5,200 - 25 ="\n', ["5200-25"]),
        ("a;b\n1\xa0270;\N{FULLWIDTH DIGIT FIVE}\n", ["1270+5"]),
        ('{"a": 1, "b": 2}', ["1+2"]),
    ],
)
def test_operands_and_their_operator(read, content, expected):
    assert read("problems", content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Tom has 12 apples and buys 30 more\nAnn has 3 and gets 4\n12+34\n", "line 1: .*not one operation"),
        ("What is twelve plus 30?\n12+34\n", "line 1: .*not one operation"),
        ("My problems\n12+34\n", "line 1: .*put '# ' before it"),
        ("1 + 2\nthree + 4\n", "line 2"),
        ("123+456 578\n", "line 1: .*is 579, not 578"),
        ("1 000 + 2 000\n", "line 1: .*not one operation"),
        ("Give the product of 12 and 34 as an integer\n5+3\n", "line 1"),
        ("What is 12 + 34 multiplied by two?\n", "line 1"),
        ("What is two more than 3 + 4?\n", "line 1"),
        ("What is minus 5 plus 3?\n", "line 1"),
        ("1+2\n10 / 2\n", "line 2: only the sum"),
        ("2\N{SUPERSCRIPT TWO} + 3\n", "line 1"),
        (".5 + 3\n", "line 1"),
        ("5 + -3\n", "line 1"),
        ("What is the difference between 3 and 5?\n", "-2 or for 2"),
        ("1 + 2 = 4\n", "line 1: .*is 3, not 4"),
        ("a,b\n\n1,234,5\n", "line 3: .*more cells.*1,234"),
        ("a,b,op\n1,234,5\n", "line 2: '5' is not an operator"),
        ("a,b,answer\n1,234,56\n", "line 2: .*is 235, not 56"),
        ("a,b,result\n1,2,3\n4,5,9\n6,7,14\n", "line 4: .*is 13, not 14"),
        ("a,b,result\n123,456,579\n70,8,62\n", "line 3: .*column op"),
        ("a,b,c,label\n1,2,4,7\n", "line 2: .*'c' holds no answers"),
        ("1,5,6\n2,7,9\n3,4,8\n", "line 3: .*is 7, not 8"),
        ("a;b\n1.000;5\n", "line 2: .*thousands or a decimal"),
        ("a,b\n1.5,2\n", "line 2: .*not a whole number"),
        ("a,b\n-1,2\n", "line 2: .*not a whole number"),
        ("a,b\n1.2E+15,2\n", "line 2: .*not a whole number"),
        ("1,5;2,5\n3,5;4,5\n", "line 1: .*not a whole number"),
        ("a,b\n1,\n", "line 2: the column 'b' is empty"),
        ("52,\n90,11\n", "line 1: the column 'b' is empty"),
        ("NaN,456\n12,34\n", "line 1: 'NaN'"),
        ('{"a": 1, "b": true}', "not a number"),
        ("1,2\na,b\n3,4\n", "line 1: .*above the header"),
        ("12+34\n\na,b\n3,4\n", "line 1: .*above the header"),
        ("0,1\n123,456\n", "line 1: .*pandas' header"),
        ("1,234+567\n2,345+678\n", "line 1: .*id,problem"),
        ("x0,x1,x2\n1,2,4\n", "--problem-columns"),
        ("low,high\n1,2\n", "of low, high.*--problem-columns"),
        ("question,A,B\nWhat is 123 + 456?,579,580\n", "--problem-columns"),
        ("before,after\n1+2,3+4\n", "--problem-columns"),
        ("a,b,note\n11,11,-\n22,22,-\n", "operators or marks"),
        ("a,b,quotient\n12,3,4\n30,6,5\n", "'quotient' holds results of another operation"),
        ("a,b,gap\n25,52,27\n90,11,79\n", "'gap' holds results of another operation"),
        ("Subtraction problems\na,b\n52,25\n", "line 1: .*no row has an operator"),
        ("# to multiply\n52,25\n90,11\n", "no row has an operator"),
        ("a,b,prompt\n52,25,fifty-two minus twenty-five\n", "line 2: .*no row has an operator"),
        ('{"name": "2_digit_subtraction", "examples": [{"a": 52, "b": 25}]}', "no row has an operator"),
        ('{"a": 52, "b": 25, "meta": {"op": "-"}}', "no row has an operator"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read("problems", content)


@pytest.mark.parametrize(
    "content",
    [
        '{"op": "sub", "a": [5, 9], "b": [3, 1]}',
        '{"task": "mul", "data": [{"a": 5, "b": 3}]}',
        '{"operator": "\\u00d7", "data": [{"a": 5, "b": 3}]}',
        "a,b,product\n5,3,\n9,2,\n",
        "Times tables\n\na,b\n5,3\n9,2\n",
    ],
)
def test_another_operation_for_the_whole_file_is_never_read_as_sums(read, content):
    with pytest.raises(InputError, match="Add a column op"):
        read("problems", content)


def test_a_table_of_r_may_hold_its_constants(read):
    assert read("problems", '"a" "b" "carry"\n"1" 52 25 NA\n"2" 18 27 TRUE\n') == ["52+25", "18+27"]


def test_the_user_names_the_columns(read):
    content = "Export\nLow,High,kind,question\n52,25,-,1+2\n"
    assert read("problems", content, columns="low, high, kind") == ["52-25"]
    assert read("problems", content, columns=["High", "Low", "kind"]) == ["25-52"]
    assert read("problems", content, columns="question") == ["1+2"]
    with pytest.raises(InputError, match="did you mean 'high'"):
        read("problems", "low,high\n1,2\n", columns="low,hihg")
    with pytest.raises(InputError, match="columns must name"):
        read("problems", content, columns="low,low")
