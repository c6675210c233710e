"""`fit_erasure`, against the library driven by plain hooks, and on the planted adder."""

import gc
from dataclasses import replace

import planted as adder
import pytest
import torch
from concept_erasure import LeaceEraser

import interp
from interp import InputError, patching

CARRY = interp.Feature.carry("ones")
TRAIN, TEST = interp.split_problems(interp.sample_problems(240, answer_digits=3))
HOOKS = {"resid_post": "hook_resid_post", "mlp_out": "hook_mlp_out"}


def erased(model, erasure, prompts, **options):
    with patching.apply(model, erasure):
        return interp.capture(model, prompts, layers=erasure.layers, site=erasure.site, **options)


@pytest.mark.parametrize(("site", "fast"), [("resid_post", True), ("resid_post", False), ("mlp_out", True)])
def test_each_layer_is_fitted_with_the_earlier_ones_in_place(model, site, fast):
    table = interp.tokens(model, TRAIN[0]).query("part != 'answer'")
    train, test = (model.to_tokens([p.prompt().text for p in some], prepend_bos=False) for some in (TRAIN, TEST))
    at, carries = table.position[table.label == "b.ones"].item(), torch.tensor([CARRY.value(p) for p in TRAIN])
    erasers = {}

    def erase(acts, hook):
        if hook.name not in erasers:
            erasers[hook.name] = LeaceEraser.fit(acts[:, at].double(), carries, constrain_cov_trace=False, svd_tol=1e-6)
        acts[:, at] = erasers[hook.name](acts[:, at].double()).float()

    with torch.no_grad(), model.hooks([(f"blocks.{k}.{HOOKS[site]}", erase) for k in (0, 1)]):
        model(train)
        expected = model(test)[:, -1]
    with interp.configure(fast=fast, memory=2**22):
        erasure = patching.fit_erasure(interp.capture(model, TRAIN, site=site, at="b", layers=[2, 1]), CARRY)
    with patching.apply(model, erasure):
        found = interp.logits(model, TEST)
    assert torch.allclose(found, expected, atol=1e-3)
    assert not torch.allclose(found, interp.logits(model, TEST), atol=1e-2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"at": "answer.tens", "template": "{a}+{b}=", "bos": True}),
        ("qwen3", {"at": "b", "pooling": "mean", "chat": True}),
        ("gpt2", {}),
        ("bridge", {}),
    ],
)
def test_every_class_ends_with_the_same_mean_at_every_layer(load, bridge, family, options):
    model = bridge("qwen3") if family == "bridge" else load(family)
    labels = torch.tensor([problem.b % 10 if i % 50 else 99 for i, problem in enumerate(TRAIN)])  # one class is rare

    def spread(acts):
        means = torch.stack([acts.values[:, labels == label].mean(1) for label in labels.unique()])
        return means.std(0).norm(dim=1)

    acts = interp.capture(model, TRAIN, **options)
    assert (
        spread(erased(model, patching.fit_erasure(acts, labels), TRAIN, **options)) <= 1e-3 * spread(acts) + 1e-5
    ).all()


def test_a_token_that_is_one_prompts_last_and_inside_another_is_erased_only_in_the_first(model):
    texts = [str(n) for n in range(1, 200)]
    labels = torch.tensor([n % 2 for n in range(1, 200)])
    values = erased(model, patching.fit_erasure(interp.capture(model, texts), labels), texts).values
    assert torch.allclose(values[:, labels == 0].mean(1), values[:, labels == 1].mean(1), atol=1e-4)


def test_a_quantity_is_erased_along_one_direction_whatever_its_unit(model):
    acts, sizes = interp.capture(model, TRAIN, at="b"), torch.tensor([1e-9 * problem.b for problem in TRAIN])
    erasure = patching.fit_erasure(acts, sizes, quantity=True)
    z = (sizes - sizes.mean()) / sizes.std()
    before, after = ((z @ one.values).norm(dim=1) for one in (acts, erased(model, erasure, TRAIN, at="b")))
    assert erasure.subspace.rank == 1 and (after < 1e-3 * before).all()


def test_the_control_is_a_random_erasure_as_large(model):
    acts = interp.capture(model, TRAIN, at="b", layers=2)
    erasure = patching.fit_erasure(acts, lambda problem: problem.b % 10 // 3)
    edits = erasure, erasure.matched(), erasure.matched(1)
    real, first, second = (erased(model, edit, TRAIN, at="b").values - acts.values for edit in edits)
    assert [float(one.norm() / real.norm()) for one in (first, second)] == pytest.approx([1, 1], rel=1e-3)
    assert max(torch.cosine_similarity(first.flatten(), other.flatten(), dim=0) for other in (real, second)) < 0.7
    assert (acts.values + first).var(1).sum() < acts.values.var(1).sum()  # it removes, where noise would add


def test_the_control_is_as_large_whatever_the_order_of_the_labels_or_the_pooling(model):
    texts, labels = [f"{n}{'xy'[n % 2]}" for n in range(100, 900)], [0, 1] * 400
    for options in ({}, {"at": "prompt", "pooling": "mean"}):
        erasure = patching.fit_erasure(interp.capture(model, texts, layers=1, **options), labels)
        others = [f"{n}{'xy'[n % 2]}" for n in range(900, 1000)]
        sizes = patching.measure(model, others, {"real": erasure, "random": erasure.matched()}, metric="kl")
        real, control = sizes.tables["prompts"].groupby("variant", sort=False).patch_size.agg(lambda x: x @ x) ** 0.5
        assert control == pytest.approx(real, rel=0.15)


def test_the_planted_carry_is_unreadable_on_new_sums_and_breaks_them_by_ten():
    model, format = adder.wide_adder(), {"template": adder.TEMPLATE}
    train, test = interp.split_problems(adder.EVEN_PROBLEMS, test_share=0.1)
    erasure = patching.fit_erasure(interp.capture(model, train, layers=2, **format), CARRY)
    edits = {"erased": erasure, "random": erasure.matched()}
    probes = {
        name: interp.fit_probes(erased(model, edit, test, **format), CARRY.value, seeds=[0], test_share=0.5).table
        for name, edit in edits.items()
    }
    answers = patching.measure(model, test, edits, metric="accuracy", **format).tables["prompts"]
    wrong = answers.query("variant == 'erased' and value == 0")
    assert probes["erased"].balanced_low.item() < 0.5 and probes["random"].balanced.item() == 1
    assert len(wrong) > 0.3 * len(test)
    assert {abs(int(row.written) - test[row.prompt].answer) for row in wrong.itertuples()} == {10}


def test_what_would_give_a_wrong_number_is_refused(model, load, checkpoint):
    acts = interp.capture(model, TRAIN, layers=[1, 2])
    erasure = patching.fit_erasure(acts, CARRY)
    with pytest.raises(InputError, match="was fitted on the operands"):
        patching.measure(model, TRAIN, {"erased": erasure})
    with pytest.raises(InputError, match="has other weights"):
        patching.measure(load("llama3"), TEST, {"erased": erasure})
    with patching.apply(model, patching.Ablate(layers=1, at="a", kind="zero")):
        edited = interp.capture(model, TRAIN, layers=[1, 2])
        assert patching.fit_erasure(edited, CARRY).layers == (1, 2)
    gone = interp.capture(interp.load_model(checkpoint("neox"), dtype="bfloat16", device="cpu"), TRAIN)
    gc.collect()
    causes = [
        ("none at hand gives these activations", edited),
        ("none at hand gives these activations", gone),
        ("must come from interp.capture", replace(acts, meta={})),
        ("'all' is several tokens", interp.capture(model, TRAIN, at="all")),
        ("z has one for each head", interp.capture(model, TRAIN, site="z")),
        ("at most 8,192 features", replace(acts, values=torch.zeros(2, len(TRAIN), 8193))),
    ]
    for cause, given in causes:
        with pytest.raises(InputError, match=cause):
            patching.fit_erasure(given, CARRY)
