"""A decoy is as readable as the carry that the model uses. Only the causal tests may tell them apart."""

from dataclasses import replace

import pytest
import torch
from planted import PROBLEMS, TEMPLATE

import interp
from interp import Feature, InputError, Problem, patching

CARRY = Feature.carry("ones")
TRAIN, TEST = interp.split_problems(PROBLEMS)


def pairs(problems, n=40):
    return interp.feature_pairs(problems, CARRY, n) + interp.feature_pairs(problems, CARRY, n // 2, same=True)


def by_direction(result, column):
    return result.table.groupby("direction")[column].apply(list).to_dict()


def test_it_adds_and_answers_are_scored_whole(planted):
    assert interp.answers(planted.model, TEST, template=TEMPLATE) == [p.answer for p in TEST]
    assert all(interp.solves(planted.model, TEST, template=TEMPLATE))
    end = planted.model.W_pos[4 if planted.model.cfg.model_name == "threes" else 7]
    with patching.apply(planted.model, patching.Ablate(layers=4, at="all", kind="zero", subspace=end)):
        written = interp.answers(planted.model, [Problem(23, 45)], template=TEMPLATE)  # it runs on past 68
        assert str(written[0]).startswith("68") and written != [68]
        assert interp.solves(planted.model, [Problem(23, 45)], template=TEMPLATE) == [False]


@pytest.mark.parametrize("name", ["real", "decoy"])
def test_probes_find_both(planted, name):
    acts = interp.capture(planted.model, PROBLEMS, template=TEMPLATE, layers=[2, 3, 4])
    along = replace(acts, values=acts.values @ getattr(planted, name)[:, None])
    assert interp.fit_probes(along, CARRY.value).table.accuracy.tolist() == [1, 1, 1]


@pytest.mark.parametrize("whole_answer", [False, True])
def test_interchange_finds_only_the_real_one_at_its_layer(planted, whole_answer):
    directions = ["full", planted.direction("real"), planted.direction("decoy")]
    options = {"directions": directions, "whole_answer": whole_answer, "template": TEMPLATE}
    result = patching.interchange(planted.model, pairs(TEST), CARRY, **options)
    rates = by_direction(result, "counterfactual")
    assert rates["real"] == [0, 0, 1, 0, 0] and rates["decoy"] == [0] * 5
    assert by_direction(result, "kept")["real"] == by_direction(result, "base")["decoy"] == [1] * 5
    if whole_answer:
        assert by_direction(result, "others_kept")["real"] == [1] * 5
    else:
        assert rates["full"] == [0] * 5 and by_direction(result, "source")["full"] == [0, 1, 1, 1, 1]


def test_a_copied_answer_does_not_pass_for_a_moved_carry(planted):
    telling, confounded = (Problem(23, 45), Problem(17, 19)), (Problem(23, 45), Problem(39, 39))  # 36 and 78
    options = {"directions": [planted.direction("real"), "full"], "layers": 2, "template": TEMPLATE}
    result = patching.interchange(planted.model, [telling, confounded], CARRY, whole_answer=True, **options)
    assert result.tables["pairs"].written[0] == "78" and result.meta["left_out"] == 1
    assert by_direction(result, "counterfactual") == {"real": [1], "full": [0]}


def test_ablation_finds_only_the_real_one_and_its_errors_are_one_carry_off(planted):
    options = {"at": CARRY.at, "template": TEMPLATE}
    real, decoy = (
        patching.ablate(planted.model, TEST, subspace=planted.direction(name), **options).table.query(
            "direction == @name"
        )
        for name in ("real", "decoy")
    )
    assert set(decoy.accuracy) == set(real.query("layer != 2").accuracy) == set(real.baseline) == {1}
    assert (real.query("layer == 2").accuracy < 0.8).all() and set(real.query("layer == 2").one_carry_off) == {1}
    zeroed = patching.ablate(planted.model, TEST, subspace=planted.real, layers=2, kind="zero", **options).table
    assert zeroed.query("direction == 'subspace'").set_index("group").accuracy.to_dict() == {"carry": 0, "no carry": 1}
    assert set(zeroed.direction) == {"subspace", "random"}


def test_das_trains_alike_on_both_paths_and_is_not_tested_on_its_own_pairs(model, tmp_path):
    found = []
    for fast, steps in ((True, 6), (False, 6), (True, 1)):
        with interp.configure(fast=fast):
            found.append(patching.fit_das(model, pairs(TRAIN), CARRY, layers=[1, 2], rank=2, steps=steps))
    (fast, control), (plain, _), (early, _) = ([d.basis.mT @ d.basis for d in both] for both in found)
    assert (fast - plain).abs().max() < 1e-3 and min((fast - other).abs().max() for other in (control, early)) > 0.02
    loaded = patching.Direction.load(found[0][0].save(tmp_path / "das"))
    assert torch.equal(loaded.basis, found[0][0].basis)
    with pytest.raises(InputError, match="was fitted on the operands"):
        patching.interchange(model, pairs(TRAIN), CARRY, directions=[loaded])


def test_das_learns_the_same_without_its_control(model):
    options = {"layers": [1, 2], "rank": 2, "steps": 6}
    learned, _ = patching.fit_das(model, pairs(TRAIN), CARRY, **options)
    alone, start = patching.fit_das(model, pairs(TRAIN), CARRY, train_control=False, **options)
    with_control, without, untrained = (one.basis.mT @ one.basis for one in (learned, alone, start))
    assert (with_control - without).abs().max() < 1e-3 and (without - untrained).abs().max() > 0.02
    assert start.name == "das-start"


def test_directions_by_hand(planted):
    acts = interp.capture(planted.model, TRAIN, template=TEMPLATE, layers=2)
    carried = torch.tensor([bool(CARRY.value(p)) for p in TRAIN])
    difference = acts.layer(2)[carried].mean(0) - acts.layer(2)[~carried].mean(0)
    weight = interp.train_probe(acts, CARRY.value).weight[0].diff(dim=0)[0].float()
    for kind, vector in (("mean-diff", difference), ("probe", weight)):
        (unit,) = patching.fit_direction(acts, CARRY.value, kind).at(2)
        assert abs(unit @ vector / vector.norm()) == pytest.approx(1, abs=1e-5)
    basis = patching.fit_direction(acts, lambda p: p.digit("ones"), "random").at(2)
    torch.testing.assert_close(basis @ basis.T, torch.eye(9))


def test_digit_swaps_move_one_digit(planted):
    for feature, layer in ((Feature.operand_digit("b", "tens"), 0), (Feature.answer_digit("tens"), 4)):
        swapped = interp.feature_pairs(TEST, feature, 30)
        options = {"directions": ["full"], "layers": layer, "whole_answer": True, "template": TEMPLATE}
        row = patching.interchange(planted.model, swapped, feature, **options).table.iloc[0]
        at_slot = patching.interchange(planted.model, swapped, feature, **options | {"whole_answer": False}).table
        assert at_slot.counterfactual.item() == row.counterfactual  # the wanted digit in a wrong token is no hit
        if planted.model.cfg.model_name == "digits":
            assert row.counterfactual == row.others_kept == 1
        else:  # the whole vector drags the rest of the group along
            assert row.counterfactual < 0.3 and row.others_kept < 0.3


def test_the_head_that_sums_the_ones_brings_the_carry(planted):
    minimal = interp.digit_pairs(TEST, "ones", 20, flip_carry=True)
    table = patching.sweep(planted.model, minimal, site="z", at="slot", metric="accuracy", template=TEMPLATE).table
    assert table.query("effect > 0.001")[["layer", "head", "accuracy"]].to_numpy()[:, :2].tolist() == [[1, 1]]
    everywhere = patching.sweep(planted.model, minimal, site="z", metric="accuracy", template=TEMPLATE).table
    assert everywhere.set_index(["layer", "head"]).accuracy.pipe(lambda a: a[a > 0]).to_dict() == {(1, 1): 1}


def test_unusable_pairs_are_counted(planted):
    good, unsolved = (Problem(23, 45), Problem(17, 19)), (Problem(23, 45), Problem(99, 99))
    usable = patching.usable_pairs(planted.model, [good, unsolved, (good[0], Problem(1234, 5))], template=TEMPLATE)
    assert usable == patching.Usable([good], misaligned=1, unsolved=1)
