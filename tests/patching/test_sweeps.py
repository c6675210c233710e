import numpy as np
import pytest
import torch
from transformer_lens import patching as reference

import interp
from interp import InputError, Problem
from interp.engine.logits import unembed
from interp.patching import Replace, apply, attribute, sweep

PAIR = Problem(123, 456), Problem(723, 156)
PAIRS = [PAIR, (Problem(311, 208), Problem(140, 602)), (Problem(25, 13), Problem(61, 30))]
OPTIONS = {"template": "Q:{a}+{b}=", "min_gap": 0}


@pytest.mark.parametrize(
    ("site", "noising"),
    [("resid_pre", False), ("attn_out", True), ("mlp_out", False), ("z", False), ("z", True), ("k", False)],
)
@torch.no_grad()
def test_sweeps_equal_transformer_lens(model, site, noising):
    base, source = model.to_tokens("Q:123+456="), model.to_tokens("Q:723+156=")
    five, eight = model.to_tokens("58")[0]

    def gap(logits):
        return logits[0, -1, eight] - logits[0, -1, five]

    start, end = gap(model(base)), gap(model(source))
    name = {"z": "attn_head_out_all_pos", "k": "attn_head_k_all_pos"}.get(site, site)
    running, giving = (source, base) if noising else (base, source)
    expected = getattr(reference, f"get_act_patch_{name}")(
        model, running, model.run_with_cache(giving)[1], lambda logits: (gap(logits) - start) / (end - start)
    )
    table = sweep(model, [PAIR], site=site, noising=noising, at="prompt", **OPTIONS).table
    ours = table.sort_values("layer", kind="stable").effect.to_numpy().reshape(3, -1)
    np.testing.assert_allclose(ours, expected, atol=2e-4)


def test_no_change_is_zero_and_the_last_state_is_one(model):
    result = sweep(model, PAIRS, **OPTIONS)
    cells = result.table.set_index(["layer", "position"])
    assert cells.effect[3, "last"] == pytest.approx(1, abs=1e-4) and cells.effect[0, "op"] == pytest.approx(0, abs=1e-4)
    assert (cells.n[0, "a.tens"], cells.n[0, "a.hundreds"]) == (3, 2)
    each = result.tables["pairs"].query("layer == 1 and position == 'a.tens'").effect
    cell = cells.loc[1, "a.tens"]
    assert cell.low < cell.effect == pytest.approx(each.mean()) and cell.effect < cell.high


def test_patching_a_run_with_itself_changes_nothing(model):
    with apply(model, Replace(layers=None, at="all", source=PAIR[0])):
        patched = interp.capture(model, PAIR[:1]).values
    torch.testing.assert_close(patched, interp.capture(model, PAIR[:1]).values, atol=1e-4, rtol=1e-4)


def test_a_window_patches_its_layers_together(model):
    table = sweep(model, [PAIR], site="attn_out", at="last", window=3, **OPTIONS).table.set_index("layer")
    assert table.effect[2] == pytest.approx(1, abs=1e-4)  # attention is all that tells the two last tokens apart
    assert abs(table.effect[1] - 1) > 0.01


@torch.no_grad()
def test_metrics_by_hand(model):
    options = {"layers": 0, "at": "a.hundreds", **OPTIONS}
    patched, source = (model(text)[0, -4:-1].log_softmax(-1) for text in ("Q:723+456=879", "Q:723+156=879"))
    logprob = patched[range(3), model.to_tokens("879")[0]].sum().item()
    kl = (source[0].exp() * (source[0] - patched[0])).sum().item()
    assert sweep(model, [PAIR], metric="logprob", **options).table.logprob.item() == pytest.approx(logprob, rel=1e-4)
    assert sweep(model, [PAIR], metric="kl", **options).table.kl.item() == pytest.approx(kl, rel=1e-2)
    own = sweep(model, [PAIR], metric=lambda logits, base, source: len(logits) + source.a, **options)
    assert own.table.value.item() == 726


def test_pairs_with_nearly_equal_logit_differences_are_left_out_and_counted(planted):
    near, far, same = ((Problem(20, 30), Problem(a, 30)) for a in (30, 60, 20))
    gap = 300 if planted.model.cfg.model_name == "threes" else 3  # the gap is twice the squared distance
    result = sweep(planted.model, [near, far, same], template="{a}+{b}=", min_gap=gap)
    assert (result.meta["n"], result.meta["left_out"], set(result.tables["pairs"].pair)) == (1, 2, {1})
    with pytest.raises(InputError, match="no pair is left"):
        sweep(planted.model, [same], template="{a}+{b}=")
    with pytest.raises(InputError, match="do not align"):
        sweep(planted.model, [(Problem(1, 2345), Problem(1234, 5))])


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("site", "unit"), [("z", "head"), ("post", "neuron")])
def test_attribution_is_the_gradient_times_the_difference(model, site, unit, fast):
    name, base, source = f"blocks.1.{'attn' if site == 'z' else 'mlp'}.hook_{site}", "Q:123+456=", "Q:723+156="
    five, eight = model.to_tokens("58")[0]
    seen = []
    with model.hooks([(name, lambda acts, hook: seen.append(acts))]):
        start, end = (logits[0, -1, eight] - logits[0, -1, five] for logits in (model(base), model(source)))
    product = torch.autograd.grad(start, seen[0])[0] * (seen[1] - seen[0]) / (end - start)
    expected = product.sum((0, 1, 3) if site == "z" else (0, 1)).tolist()
    with interp.configure(fast=fast), torch.no_grad():
        result = attribute(model, [PAIR], site=site, top=5, **OPTIONS)
    assert result.tables["screen"].query("layer == 2").estimate.tolist() == pytest.approx(expected, abs=1e-4)
    assert result.meta["agreement"]["correlation"] == pytest.approx(
        np.corrcoef(result.table.estimate, result.table.effect)[0, 1]
    )
    if site == "z":
        exact = sweep(model, [PAIR], site="z", **OPTIONS).table.set_index(["layer", unit]).effect
        top = result.table.set_index(["layer", unit]).effect
        assert top.tolist() == pytest.approx(exact[top.index].tolist(), abs=1e-4)


def test_the_effect_does_not_depend_on_the_metric(planted):
    pairs = [(Problem(23, 45), Problem(13, 41)), (Problem(23, 45), Problem(21, 45))]  # 68 against 54 and 66
    for metric in ("logit-diff", "logprob"):
        table = sweep(planted.model, pairs, layers=4, at="answer.ones", metric=metric, template="{a}+{b}=").table
        assert table.effect.item() == pytest.approx(1, abs=1e-3)


def test_a_half_precision_models_logits_are_not_rounded_to_it(checkpoint):
    half = interp.load_model(checkpoint("qwen3"), dtype="bfloat16", device="cpu")
    stream = interp.capture(half, ["12"]).values[-1:]
    logits = unembed(half, stream)
    torch.testing.assert_close(logits, half.ln_final(stream).float() @ half.W_U.float())
    assert not torch.equal(logits, logits.bfloat16().float())
