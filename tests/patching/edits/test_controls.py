"""Patches have the size that is reported, and their controls have it too."""

from dataclasses import replace

import pytest
import torch
from paths import DATA
from planted import EVEN_PROBLEMS, TEMPLATE, Planted, wide_adder
from safetensors import safe_open

import interp
from interp import Feature, InputError, patching

CARRY = Feature.carry("ones")
TRAIN, TEST = interp.split_problems(EVEN_PROBLEMS)
PAIRS = interp.feature_pairs(TEST, CARRY, 40) + interp.feature_pairs(TEST, CARRY, 40, same=True)
BASES, SOURCES = map(list, zip(*PAIRS[:6], strict=True))
FORMAT = {"template": TEMPLATE}


def ones(problem):
    return problem.digit("ones")


@pytest.fixture(scope="module")
def adder():
    return Planted("digits").model


@pytest.fixture(scope="module")
def acts(load):
    """Training activations of the `model` fixture."""
    return interp.capture(load("qwen3"), TRAIN[:200], layers=2)


def change(model, edit, prompts=BASES, **where):
    """What an edit does to each prompt's activations at its own place."""
    where = {"site": edit.site, "layers": edit.layers, "at": edit.at, **where}
    with patching.apply(model, edit):
        edited = interp.capture(model, prompts, **where).values[0]
    return edited - interp.capture(model, prompts, **where).values[0]


def test_a_probes_weights_cancel_noise_and_its_pattern_is_the_signal():
    generator = torch.Generator().manual_seed(0)
    label, noise = torch.arange(4000) % 2, 10 * torch.randn(4000, generator=generator)
    x = torch.stack([label + noise, noise], dim=1) + 0.01 * torch.randn(4000, 2, generator=generator)
    x[:, 1] -= torch.stack([noise[label == k].mean() for k in (0, 1)])[label]  # no class difference by chance
    x[:, 0] -= torch.stack([noise[label == k].mean() for k in (0, 1)])[label]
    weights, pattern = (patching.fit_direction(x, label, kind) for kind in ("probe", "pattern"))
    assert weights.at(0).abs()[0].tolist() == pytest.approx([0.707, 0.707], abs=0.01)
    (w,) = weights.at(0).double()
    expected = torch.cov(x.T.double()) @ w
    torch.testing.assert_close(pattern.reader[0].T @ pattern.at(0), torch.outer(w, expected / (w @ expected)).float())


@pytest.mark.parametrize("label", [CARRY.value, ones])
def test_after_a_patch_along_its_pattern_the_probe_reads_the_source(model, acts, label):
    probe, pattern = (patching.fit_direction(acts, label, kind) for kind in ("probe", "pattern"))
    whole, along_pattern, along_weights = (
        change(model, patching.Replace(layers=2, source=SOURCES, subspace=one)) for one in (None, pattern, probe)
    )
    torch.testing.assert_close(along_pattern @ probe.at(2).T, whole @ probe.at(2).T, atol=1e-3, rtol=1e-3)
    assert (along_pattern.norm(dim=1) > along_weights.norm(dim=1)).all()
    with pytest.raises(InputError, match="was fitted on"):
        pattern.matched().check_unseen(TRAIN)


@pytest.mark.parametrize(
    ("kind", "label"), [("mean-diff", CARRY.value), ("mean-diff", ones), ("pattern", ones), ("probe", CARRY.value)]
)
def test_a_matched_direction_has_each_pairs_size_and_points_elsewhere(model, acts, kind, label):
    direction = patching.fit_direction(acts, label, kind)
    real, control = (
        change(model, patching.Replace(layers=2, source=SOURCES, subspace=one))
        for one in (direction, direction.matched(3))
    )
    torch.testing.assert_close(control.norm(dim=1), real.norm(dim=1), atol=1e-4, rtol=1e-3)
    assert torch.cosine_similarity(real, control).abs().max() < 0.6 and real.norm(dim=1).std() > 0


@pytest.mark.parametrize(("fast", "whole_answer"), [(False, False), (True, False), (True, True)])
def test_interchange_reports_each_patchs_size(model, fast, whole_answer):
    options = {"directions": ["full", "mean-diff", "matched", "random", "pattern"], "train": TRAIN[:100], "layers": 2}
    with interp.configure(fast=fast):
        result = patching.interchange(model, PAIRS[:6], CARRY, whole_answer=whole_answer, **options)
    sizes = result.tables["pairs"].groupby("direction").patch_size.apply(list)
    whole = change(model, patching.Replace(layers=2, at=CARRY.at, source=SOURCES))
    (unit,) = patching.fit_direction(interp.capture(model, TRAIN[:100], at=CARRY.at, layers=2), CARRY.value).at(2)
    assert sizes["full"] == pytest.approx(whole.norm(dim=1).tolist(), rel=1e-3)
    assert sizes["mean-diff"] == pytest.approx((whole @ unit).abs().tolist(), abs=1e-3)
    assert sizes["matched"] == pytest.approx(sizes["mean-diff"], abs=1e-3) and sizes["random"] != sizes["matched"]
    assert result.table.patch_size[0] == pytest.approx(float(whole.norm(dim=1).mean()), rel=1e-3)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("metric", ["logprob", "kl"])
def test_measure_sums_a_variants_changes_up_to_what_is_read(model, fast, metric):
    vector = torch.full((32,), 2 / 32**0.5)
    steer = patching.Steer(layers=[1, 2], at=["a.ones", "b.ones"], vector=vector, scale=1.5)
    variants = {"none": [], "steer": steer, "matched": steer.matched(), "late": replace(steer, at="last")}
    with interp.configure(fast=fast, memory=1):
        table = patching.measure(model, BASES, variants, metric=metric, at="b.ones" if metric == "kl" else None).table
    assert table.patch_size.tolist() == pytest.approx([0, 6, 6, 0 if metric == "kl" else 18**0.5], abs=1e-4)


def test_a_sweep_and_attribution_report_sizes(model):
    pairs = interp.digit_pairs(TEST, "tens", 4)
    bases, sources = map(list, zip(*pairs, strict=True))
    by_head = change(model, patching.Replace(site="z", layers=2, source=sources), bases).norm(dim=-1).mean(0)
    options = {"site": "z", "layers": 2, "at": "last", "min_gap": 0}
    for table in (patching.sweep(model, pairs, **options).table, patching.attribute(model, pairs, **options).table):
        assert table.sort_values("head").patch_size.tolist() == pytest.approx(by_head.tolist(), rel=1e-3)


@pytest.mark.parametrize(
    "edit",
    [
        patching.Steer(layers=1, vector=torch.arange(32.0), scale=0.1),
        patching.Steer(layers=1, vector=torch.arange(32.0), subspace=torch.ones(32)),
        patching.Ablate(layers=2, site="z", heads=[1, 3], kind="zero"),
        patching.Ablate(layers=2, site="post", neurons=range(20), reference=TRAIN[:9]),
        patching.Custom(layers=2, function=lambda acts, layer: -acts),
    ],
    ids=lambda edit: f"{type(edit).__name__} at {edit.site}",
)
def test_any_edit_has_a_control_of_its_size_within_its_units(model, edit):
    real, control = change(model, edit).flatten(1), change(model, edit.matched(1)).flatten(1)
    torch.testing.assert_close(control.norm(dim=1), real.norm(dim=1), atol=1e-4, rtol=1e-3)
    assert torch.cosine_similarity(real, control).abs().max() < 0.7
    if edit.heads or edit.neurons:
        assert torch.equal(control != 0, real != 0)
    alone = change(model, edit.matched(1), BASES[2:3]).flatten(1)
    torch.testing.assert_close(alone, control[2:3], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(change(model, edit.matched(2)).flatten(1), control, atol=1e-2)


def test_the_matched_ablation_fails_where_the_random_one_cannot(adder):
    """In 16 dimensions any change as large as the carry's does harm."""
    tables = []
    for model in (adder, wide_adder()):
        direction = patching.fit_direction(interp.capture(model, TRAIN, at=CARRY.at, layers=1, **FORMAT), CARRY.value)
        result = patching.ablate(model, TEST, subspace=direction, at=CARRY.at, group=lambda _: "all", **FORMAT)
        tables.append(result.table.set_index("direction"))
    narrow, wide = tables
    assert narrow.matched["mean-diff"] < narrow.accuracy["mean-diff"] < 0.7
    assert wide.accuracy["mean-diff"] < 0.7 and wide.matched["mean-diff"] > 0.9
    assert wide.patch_size["random"] < wide.patch_size["mean-diff"] / 10 and wide.matched.isna()["random"]


def test_ablate_keeps_a_directions_reader(model, acts):
    pattern = patching.fit_direction(acts, CARRY.value, "pattern")
    expected = change(model, patching.Ablate(layers=2, subspace=pattern)).norm(dim=1)
    rows = patching.ablate(model, BASES, subspace=pattern).tables["problems"].query("direction == 'pattern'")
    assert rows.patch_size.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_direction_is_saved_in_the_current_format_with_or_without_a_reader(tmp_path):
    """The sample stands for what users have stored. Never write it again."""
    stored = patching.Direction.load(DATA / "format-2/direction.safetensors")
    assert (stored.name, stored.at(3).tolist(), stored.reader.tolist()) == ("pattern", [[0, 1]], [[[2, 1]]])
    assert torch.equal(patching.Direction.load(stored.save(tmp_path / "direction")).reader, stored.reader)
    path = replace(stored, reader=None).save(tmp_path / "direction")
    with safe_open(path, "pt") as file:
        assert '"format_version": 2' in file.metadata()["interp"]
    assert patching.Direction.load(path).reader is None


@pytest.mark.parametrize("kind", ["mean-diff", "pattern"])
def test_a_matched_control_of_several_dimensions_does_not_depend_on_rounding(kind):
    generator = torch.Generator().manual_seed(0)
    states, labels = torch.randn(2, 200, 32, generator=generator), [i % 5 for i in range(200)]
    noisy = states + 1e-6 * torch.randn(states.shape, generator=generator)
    first, second = (patching.fit_direction(x, labels, kind).matched(3) for x in (states, noisy))
    assert torch.allclose(first.reader.mT @ first.basis, second.reader.mT @ second.basis, atol=1e-3)
