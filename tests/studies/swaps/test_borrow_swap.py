"""`borrow-swap` on a model whose borrow is known, and on input that leaves part of it unmeasured."""

from dataclasses import replace

import pytest
from planted_columns import SETTINGS, SUBTRACTIONS, SUMS, column_adder

import interp
from interp import Problem
from interp.studies.common.decoys import large_digit


@pytest.mark.parametrize("apart", [False, True])
def test_the_carrys_direction_moves_the_borrow_only_where_they_share_it(result_of, apart):
    result = result_of("borrow-swap", "two directions" if apart else "one direction")
    own = result.table.query("direction == 'mean-diff' and layer == 2")
    assert list(own.feature) == ["ones borrow", "tens borrow"] and list(own.counterfactual) == [1, 1]

    table = result.tables["exchange"]
    assert set(table.feature) == {"ones borrow", "ones carry", "tens borrow", "tens carry"}
    table = table.query("layer == 2")  # after it, the two operations' digits are worked out alike
    moved = table.groupby("direction").counterfactual.agg(set)
    assert moved["own"] == {1} and moved["other, full size, reversed"] == {0}
    assert moved["other"] == moved["other, full size"] == {0 if apart else 1}
    assert list(table.cosine) == pytest.approx([0 if apart else 1] * len(table), abs=0.02)
    sizes = table.pivot(index="feature", columns="direction", values="patch_size")
    assert list(sizes["other, full size"]) == pytest.approx(list(sizes["own"]), rel=1e-3)
    assert result.charts[-1].table == "exchange"


@pytest.mark.slow
def test_subtractions_alone_are_swapped_and_not_compared():
    result = interp.run_study(
        "borrow-swap", column_adder("carry"), replace(SETTINGS, problems=SUBTRACTIONS[:300], layers=[2], pairs=24)
    )
    assert result.findings[-2].endswith("None of your problems is a sum.") and "exchange" not in result.tables


@pytest.mark.parametrize(
    ("problems", "template", "reason"),
    [
        (SUMS, SETTINGS.template, "None of your problems is a subtraction"),
        ([Problem(12, 34, "-")], SETTINGS.template, "with an answer of 0 or more"),
        (None, "The sum of {a} and {b} is ", "The template cannot write subtractions"),
    ],
)
def test_a_run_of_all_studies_that_has_no_subtractions_goes_on(problems, template, reason):
    result = interp.run_study(
        "borrow-swap", column_adder("carry"), replace(SETTINGS, problems=problems, template=template)
    )
    assert result.table.empty and reason in result.findings[0]


def test_a_decoy_borrows_where_a_is_small_or_b_is_large():
    base, source = Problem(587, 231, "-"), Problem(582, 238, "-")
    borrow = interp.Feature.borrow("ones").counterfactual(base, source)
    assert (
        [large_digit(operand, "ones", "-").counterfactual(base, source) for operand in "ab"]
        == [borrow] * 2
        == [346] * 2
    )
