"""The site `latents`, against hooks in plain torch and on the planted adder."""

import subprocess
import sys

import planted as adder
import pytest
import torch
from dictionaries import DECOY_LATENT, REAL_LATENT, OfPlantedCarries, TopK
from paths import ROOT

import interp
from interp import InputError, Problem, patching

PROBLEMS = interp.sample_problems(24, answer_digits=3)
CARRY = interp.Feature.carry("ones")
HOOKS = {"resid_post": "hook_resid_post", "mlp_out": "hook_mlp_out", "z": "attn.hook_z", "post": "mlp.hook_post"}


def ids(model, problem):
    return torch.tensor([interp.tokens(model, problem).query("part != 'answer'").id.tolist()])


@torch.no_grad()
def by_hand(model, problem, saes, change, site="resid_post"):
    """The last logits, and each layer's latents, with the dictionaries spliced in and their errors added back."""
    seen = {}

    def splice(acts, hook):
        layer, flat = hook.layer() + 1, acts[0].flatten(1)
        latents = saes[layer].encode(flat)
        error = flat - saes[layer].decode(latents)
        change(latents, layer)
        seen[layer] = latents
        return (saes[layer].decode(latents) + error).view_as(acts)

    hooks = [(f"blocks.{layer - 1}.{HOOKS[site]}", splice) for layer in saes]
    return model.run_with_hooks(ids(model, problem), fwd_hooks=hooks)[0, -1], seen


def close(ours, theirs):
    return torch.allclose(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("site", "width"), [("resid_post", 32), ("mlp_out", 32), ("z", 64), ("post", 48)])
def test_edits_and_reads_equal_plain_torch(model, site, width, fast, monkeypatch):
    monkeypatch.setattr("interp.models.dictionary._LATENTS_AT_ONCE", 5 * 96)  # so that tokens are split into groups
    saes, push = {1: TopK(width), 2: TopK(width, seed=1)}, torch.linspace(-1, 1, 96)
    edits = [
        patching.Steer(site="latents", layers=None, at="last", vector=push, scale=2),
        patching.Ablate(site="latents", layers=2, at="prompt", kind="zero", neurons=range(40)),
    ]

    def change(latents, layer):
        latents[-1] += 2 * push
        latents[:, :40] *= layer != 2

    unedited = interp.logits(model, PROBLEMS[:7])
    with (
        interp.configure(fast=fast),
        interp.with_dictionary(model, saes[2], site=site, layer=2),
        interp.with_dictionary(model, saes[1], site=site, layer=1),
    ):
        assert close(interp.logits(model, PROBLEMS[:7]), unedited)
        plain = interp.capture(model, PROBLEMS[:7], site="latents")
        with patching.apply(model, edits):
            logits, direct = interp.logits(model, PROBLEMS[:7]), model(ids(model, PROBLEMS[0]))[0, -1]
            edited = interp.capture_each(model, PROBLEMS[:7], [-2, -1], site="latents")
    assert plain.meta["path"] == ("fast" if fast else "plain") and not close(logits, unedited)
    assert close(direct, logits[0])
    for p, problem in enumerate(PROBLEMS[:7]):
        expected, seen = by_hand(model, problem, saes, change, site)
        _, before = by_hand(model, problem, saes, lambda latents, layer: None, site)
        assert close(logits[p], expected)
        for layer in saes:
            assert close(plain.layer(layer)[p], before[layer][-1])
            assert all(close(edited[at].layer(layer)[p], seen[layer][at]) for at in edited)


def test_a_bridge_gives_what_the_converted_model_does(load, bridge):
    def run(model):
        with interp.with_dictionary(model, TopK(32), layer=2):
            edit = patching.Ablate(site="latents", layers=2, at="prompt", neurons=range(50))
            return patching.measure(model, PROBLEMS[:5], {"edit": edit}).table

    ours, theirs = run(load("qwen3")), run(bridge("qwen3"))
    assert ours.value[0] == pytest.approx(theirs.value[0], abs=1e-3) and ours.patch_size[0] > 0


def test_a_sweep_and_attribution_equal_plain_torch(model):
    sae, pair = TopK(32), (Problem(123, 456), Problem(723, 156))
    base_token, source_token = model.tokenizer.convert_tokens_to_ids(["5", "8"])

    def gap(problem, change=lambda latents, layer: None):
        logits, seen = by_hand(model, problem, {2: sae}, change)
        return float(logits[source_token] - logits[base_token]), seen[2]

    (start, _), (end, source) = map(gap, pair)

    def effect(columns, share=1.0):
        def change(latents, layer):
            latents[-1, columns] += share * (source[-1, columns] - latents[-1, columns])

        return (gap(pair[0], change)[0] - start) / (end - start)

    with interp.with_dictionary(model, sae, layer=2):
        swept = patching.sweep(model, [pair], site="latents", at="last", min_gap=0).table
        top = patching.attribute(model, [pair], site="latents", at="last", top=3, min_gap=0).table
    assert swept.effect.item() == pytest.approx(effect(slice(None)), abs=1e-3) and sae.encoder.grad is None
    for row in top.itertuples():
        assert row.effect == pytest.approx(effect(row.neuron), abs=1e-3) and "latent" in row.name
        assert row.estimate == pytest.approx((effect(row.neuron, 0.05) - effect(row.neuron, -0.05)) / 0.1, rel=0.03)


def test_the_control_moves_the_models_activation_as_far_as_the_edit(model):
    sae = TopK(32)
    before = interp.capture(model, PROBLEMS, layers=2).layer(2)
    latent = int(sae.encode(before).sum(0).argmax())
    expected = (sae.encode(before)[:, [latent]] * sae.decoder[latent]).detach()
    with interp.with_dictionary(model, sae, layer=2):
        edit = patching.Ablate(site="latents", layers=2, kind="zero", neurons=latent)
        sizes = patching.measure(model, PROBLEMS, {"edit": edit, "twice": [edit, edit], "matched": edit.matched()})
        with patching.apply(model, edit.matched()):
            moved = interp.capture(model, PROBLEMS, layers=2).layer(2) - before
    assert sizes.table.patch_size.tolist() == pytest.approx([expected.norm(dim=1).mean().item()] * 3, rel=1e-3)
    assert close(moved.norm(dim=1), expected.norm(dim=1))
    assert torch.cosine_similarity(moved, expected).abs().max() < 0.8


def test_the_planted_carry_is_the_latent_that_is_used(planted):
    model, format = planted.model, {"template": adder.TEMPLATE}
    problems, where = adder.PROBLEMS[:120], {"site": "latents", "layers": 2}
    carrying = [problem for problem in problems if CARRY.value(problem)]
    pairs = interp.digit_pairs(problems, "ones", 12, flip_carry=True)
    with interp.with_dictionary(model, OfPlantedCarries(planted), layer=2):
        probes = interp.fit_probes(interp.capture(model, problems, **where, **format), CARRY.value)
        zero = {i: patching.Ablate(**where, kind="zero", neurons=i) for i in (REAL_LATENT, DECOY_LATENT)}
        accuracy = patching.measure(model, carrying, zero, metric="accuracy", **format).table.value
        top = patching.attribute(model, pairs, **where, at="slot", top=2, **format).table
        with patching.apply(model, patching.Steer(**where, vector=torch.eye(12)[REAL_LATENT])):
            steered = interp.generate(model, [Problem(23, 45)], **format)
    assert probes.table.accuracy.item() == 1 and accuracy.tolist() == [0, 1] and steered == ["78"]
    assert top.neuron[0] == REAL_LATENT and top.effect[0] > 0.5 and top.effect[1] == pytest.approx(0, abs=1e-3)


def test_the_score_equals_plain_torch(model):
    sae = TopK(32)
    acts = interp.capture(model, PROBLEMS, layers=2).layer(2)
    latents = sae.encode(acts).detach()
    explained = 1 - (acts - sae.decode(latents)).square().sum() / (acts - acts.mean(0)).square().sum()
    texts = [problem.prompt().text for problem in PROBLEMS]
    with patching.apply(model, patching.Replace(layers=2, values=sae.decode(latents).detach())):
        replaced = interp.logits(model, texts).log_softmax(-1)
    kl = torch.nn.functional.kl_div(replaced, interp.logits(model, texts).softmax(-1), reduction="batchmean")
    with interp.with_dictionary(model, sae, layer=2):
        (row,) = interp.score_dictionary(model, texts).table.itertuples()
        meta = interp.capture(model, texts, site="latents").meta
        with pytest.raises(InputError, match="no variance to explain"):
            interp.score_dictionary(model, texts, at=0)
    assert row.explained == pytest.approx(explained.item(), rel=1e-3) == meta["explained"][2]
    assert row.kl == pytest.approx(kl.item(), rel=1e-2) and row.kl_mean > 0
    assert (row.active, row.used) == (12, latents.any(0).sum()) and meta["dictionaries"][0]["latents"] == 96


def test_a_token_that_is_read_twice_is_edited_once(model):
    push = patching.Steer(site="latents", layers=2, vector=torch.eye(96)[3], scale=50)
    with interp.with_dictionary(model, TopK(32), layer=2), patching.apply(model, push):
        first, second = interp.capture_each(model, PROBLEMS, ["last", "answer.hundreds"], site="latents").values()
    assert close(first.values, second.values)


def test_an_edit_of_latents_and_its_control_come_after_the_sites_own_edits(model):
    push = patching.Steer(site="latents", layers=2, vector=torch.eye(96)[3], scale=50)
    lengths = []
    for edit in (push, push.matched()):
        edits = [edit, patching.Ablate(layers=2, kind="zero")]
        with interp.with_dictionary(model, TopK(32), layer=2), patching.apply(model, edits):
            lengths.append(interp.capture(model, PROBLEMS[:1], layers=2).values.norm())
    assert close(*lengths) and lengths[0] > 0


def test_a_swap_of_latents_has_a_control_as_large_and_belongs_to_its_dictionary(model):
    train, test = interp.split_problems(interp.sample_problems(100, answer_digits=3))
    pairs, where = interp.feature_pairs(test, CARRY, 4), {"site": "latents", "layers": 2}
    with interp.with_dictionary(model, TopK(32), layer=2):
        swaps = patching.interchange(model, pairs, CARRY, **where, train=train, directions=["mean-diff", "matched"])
        acts = interp.capture(model, train, **where)
        probe, direction = interp.train_probe(acts, CARRY.value), patching.fit_direction(acts, CARRY.value)
        with pytest.raises(InputError, match="no direction is matched there"):
            patching.ablate(model, test, **where, subspace=direction.matched())
    assert swaps.table.patch_size[0] == pytest.approx(swaps.table.patch_size[1], rel=1e-3)
    with interp.with_dictionary(model, TopK(32, seed=1), layer=2):
        with pytest.raises(InputError, match="latents of another dictionary"):
            probe.predict(interp.capture(model, test, **where))
        with pytest.raises(InputError, match="latents of another dictionary"):
            patching.ablate(model, test, **where, subspace=direction)


def test_no_cache_serves_another_dictionarys_latents(model, tmp_path):
    found = []
    for seed in (0, 1):
        with interp.with_dictionary(model, TopK(32, seed=seed), layer=2):
            found.append(interp.capture(model, PROBLEMS, site="latents", cache=tmp_path))
    assert not torch.equal(found[0].values, found[1].values)
    assert found[0].meta["dictionaries"] != found[1].meta["dictionaries"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss differs")
def test_32000_latents_on_1000_prompts_take_little_memory(checkpoint):
    script = f"""
import resource, interp
from dictionaries import TopK
model, problems = interp.load_model({str(checkpoint("qwen3"))!r}, device="cpu"), interp.sample_problems(1000)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
interp.logits(model, problems)
before = peak()
with interp.with_dictionary(model, TopK(32, 32_000), layer=2):
    interp.fit_probes(interp.capture(model, problems, site="latents"), lambda p: p.b % 2, seeds=[0])
    edit = interp.patching.Ablate(site="latents", layers=2, at="prompt", neurons=range(100))
    interp.patching.measure(model, problems, {{"edit": edit}})
print(peak() - before)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests/support", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1.5  # in GB. The latents of every token would take 2.5, and a matrix of them all 4
