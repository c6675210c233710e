"""`interchange` on the planted adder: default directions, positions, rivals and bad input."""

import pytest
from planted import EVEN_PROBLEMS, TEMPLATE, Planted

import interp
from interp import Feature, InputError, Problem, patching
from interp.studies.common.decoys import large_digit

CARRY, DECOY = Feature.carry("ones"), large_digit("b", "ones")
TRAIN, TEST = interp.split_problems(EVEN_PROBLEMS)
PAIRS = interp.feature_pairs(TEST, CARRY, 40) + interp.feature_pairs(TEST, CARRY, 40, same=True)
FORMAT = {"template": TEMPLATE}


@pytest.fixture(scope="module")
def adder():
    return Planted("digits").model


def test_the_default_control_is_as_large_as_the_patch(adder):
    table = patching.interchange(adder, PAIRS, CARRY, train=TRAIN, layers=1, **FORMAT).table.set_index("direction")
    assert list(table.index) == ["full", "pattern", "mean-diff", "matched"]
    assert table.patch_size["matched"] == pytest.approx(table.patch_size["mean-diff"]) != 0


def test_positions_show_where_the_carry_is_and_whether_the_other_digits_survive(adder):
    options = {"directions": ["mean-diff"], "positions": [("a.ones", "b.ones"), CARRY.at, "op"], "layers": [0, 1]}
    quick = patching.interchange(adder, PAIRS, CARRY, train=TRAIN, other_digits=True, **options, **FORMAT)
    acts = interp.capture_each(adder, TRAIN, ["a.ones", "b.ones", CARRY.at, "op"], **FORMAT)
    decoded = patching.interchange(adder, PAIRS, CARRY, train=acts, whole_answer=True, **options, **FORMAT)
    table = quick.table.set_index(["position", "layer"])
    assert table.counterfactual[table.counterfactual > 0].index.tolist() == [("a.ones + b.ones", 0), (CARRY.at, 1)]
    assert table.whole["a.ones + b.ones", 0] < 0.2 and table.whole[CARRY.at, 1] == 1
    assert quick.tables["pairs"].whole.tolist() == decoded.tables["pairs"].counterfactual.tolist()
    assert quick.table.patch_size.tolist() == pytest.approx(decoded.table.patch_size.tolist(), abs=1e-4)
    assert len(quick.plot().axes) == 9


def test_a_rival_is_scored_where_it_disagrees(adder):
    planted = Planted("digits")
    options = {"directions": [planted.direction("real"), planted.direction("decoy")], "layers": 2, **FORMAT}
    rivals = patching.interchange(adder, PAIRS[:60], CARRY, rivals=[DECOY], **options).tables["rivals"]
    disputed = [CARRY.value(s) - CARRY.value(b) != DECOY.value(s) - DECOY.value(b) for b, s in PAIRS[:60]]
    real, idle = rivals.itertuples()
    assert (real.n, real.follows_feature, real.follows_rival) == (sum(disputed), 1, 0)
    assert idle.follows_feature == pytest.approx(0.5) and real.n_differs != real.n / 2  # doing nothing scores 50%

    # Put forward as the feature, the decoy passes the plain swap, and loses to the carry.
    pairs = interp.feature_pairs(TEST, DECOY, 80) + interp.feature_pairs(TEST, DECOY, 80, same=True)
    turned = patching.interchange(adder, pairs, DECOY, rivals=[CARRY], **options)
    assert turned.table.counterfactual[0] > 0.5 and turned.table.kept[0] > 0.5
    assert turned.tables["rivals"].loc[0, ["follows_feature", "follows_rival"]].tolist() == [0, 1]


def test_sources_can_come_from_another_list():
    pairs = interp.feature_pairs(TEST[:20], CARRY, 30, sources=TRAIN)
    assert len(pairs) == 30 and all(base in TEST[:20] and source in TRAIN for base, source in pairs)
    assert interp.feature_pairs(TEST, CARRY, 5, sources=[Problem(9, 5, "-")]) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": [("last", CARRY.at)]}, "swapped twice"),
        ({"positions": ["b.onse"]}, "did you mean 'b.ones'"),
        ({"positions": [("a.ones", "b.ones")], "directions": ["das"]}, "at one position"),
        ({"train": {"last": None}, "directions": ["pattern"]}, "no activations of resid_post at 'answer.tens'"),
        ({"rivals": [DECOY, DECOY]}, "same name"),
        ({"rivals": [DECOY.value]}, "expected a Feature"),
    ],
)
def test_mistakes_are_named(adder, options, message):
    with pytest.raises(InputError, match=message):
        patching.interchange(adder, PAIRS, CARRY, **{"directions": ["full"]} | options, **FORMAT)
