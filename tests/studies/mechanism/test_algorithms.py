"""`mechanism` on adders that write their sum as one token."""

from collections import Counter
from dataclasses import replace

import judging
import pytest
from planted_one_token import SETTINGS, adder

import interp
from interp.studies.common.causal import split_sums
from interp.studies.mechanism import rivals
from interp.studies.mechanism.last_digits import last_digit_pairs

NAMES = {
    "carry": rivals.SCHOOLBOOK,
    "column sum": rivals.GRADED,
    "size": rivals.SIZE_AND_DIGIT,
    "look-up": rivals.LOOK_UP,
}


def rate(result, layer, edit, outcome):
    rows = result.table.query("site == 'the answer position' and pairs == 'all'").set_index(
        ["layer", "edit", "outcome"]
    )
    return rows.rate[layer, edit, outcome]


@pytest.mark.parametrize("algorithm", NAMES)
def test_the_planted_algorithm_is_named_with_what_was_tried(result_of, algorithm):
    result = result_of("mechanism", f"one token, {algorithm}")
    assert result.findings[0] == f"Of four rival algorithms, the edits of the ones column fit {NAMES[algorithm]}."
    das = result.tables["carry"].query("method == 'DAS' and feature == 'ones carry'")
    assert set(zip(das.position, das["rank"], strict=True)) == {("last", 16), ("b.ones", 16)}
    assert "slot" not in " ".join(result.findings) and all(judging.opening_answers(result))


def test_the_nearest_number_after_the_tens_are_worked_out_does_not_pass_for_size(result_of):
    """The look-up adder's last code is circles, so a late edit gives what the adder that goes by size gives."""
    result = result_of("mechanism", "one token, look-up")
    assert rate(result, 3, "last digits", "the nearest number that ends so") > 0.9
    assert judging.outcomes(result)["one_token_goes_by_size"] != "holds"
    assert any("tells no rivals apart" in finding for finding in result.findings)


@pytest.mark.parametrize("algorithm", ["carry", "size"])
def test_the_two_edits_together_give_the_true_sum(result_of, algorithm):
    result = result_of("mechanism", f"one token, {algorithm}")
    assert min(rate(result, layer, "both", "the true new sum") for layer in (1, 2, 3)) > 0.9


def test_a_swap_that_works_leaves_the_carry_open(result_of):
    result = result_of("mechanism", "one token, size")
    carry = result.tables["carry"].copy()
    carry.loc[carry.index[(carry.method == "DAS")][0], ["counterfactual", "low", "high"]] = 0.9, 0.8, 0.95
    assert set(judging.outcomes(replace(result, tables={**result.tables, "carry": carry})).values()) == {
        "cannot tell",
        "does not hold",
    }
    assert (
        judging.verdict("one_token_has_a_schoolbook_carry", replace(result, tables={**result.tables, "carry": carry}))[
            0
        ]
        == "cannot tell"
    )


def test_in_every_pair_the_true_sum_is_not_the_nearest_and_half_flip_the_carry():
    sums = split_sums(adder("carry"), SETTINGS, test_share=0.5)
    pairs = last_digit_pairs(sums, 60)
    assert len({base for base, _ in pairs}) == 60 and sum(b.carry("ones") != s.carry("ones") for b, s in pairs) == 30
    assert Counter(abs(base.answer - source.answer) for base, source in pairs) == {6: 20, 7: 20, 8: 20}
    for base, source in pairs:
        assert (base.a // 10, base.b // 10) == (source.a // 10, source.b // 10)
        assert max(abs(base.a - source.a), abs(base.b - source.b)) < 5 < abs(base.answer - source.answer)
    assert not {one.group for pair in pairs for one in pair} & {problem.group for problem in sums.fit}


@pytest.mark.slow
def test_one_layer_names_no_algorithm():
    result = interp.run_study("mechanism", adder("size"), replace(SETTINGS, layers=[2], n=400, pairs=24))
    assert result.findings[0].startswith("No algorithm is named") and set(judging.outcomes(result).values()) == {
        "cannot tell"
    }


@pytest.mark.slow
def test_the_paper_preset_tries_every_rank_and_the_last_digit():
    result = interp.run_study("mechanism", adder("size"), replace(SETTINGS, preset="paper", pairs=8, n=400))
    das = result.tables["carry"].query("method == 'DAS'")
    assert set(das["rank"]) == {1, 4, 16} and das.feature.nunique() == 2
