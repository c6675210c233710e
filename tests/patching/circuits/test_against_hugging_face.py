"""The circuit methods on converted Granite and OLMo 2, against plain hooks on Hugging Face's own models."""

import pandas as pd
import pytest
import tiny
import torch
from by_hand import OPTIONS, PAIR, ByHand, HookedHuggingFace

from interp import Problem
from interp.patching import find_circuit, logit_attribution, path_patch

pytestmark = pytest.mark.parametrize("family", ["granite3", "granite4", "olmo2"])

OTHER = Problem(311, 208), Problem(140, 602)


@pytest.fixture
def hf(checkpoint, family):
    return HookedHuggingFace(tiny.hugging_face(checkpoint(family)))


def block_and_head(row):
    return row.layer - 1, None if pd.isna(row.head) else row.head


@torch.no_grad()
def direct_effect(hand, component, block, head):
    """What a part adds to the logit difference in the base's run, with every norm held at its scale."""
    hf, cache, last = hand.model.hf, hand.in_base, []
    with hf.model.norm.register_forward_pre_hook(lambda _, args: last.append(args[0][0, -1])):
        hf(hand.base)

    def through(norm, part, whole):
        return norm.weight * part / (whole.square().mean() + norm.variance_epsilon).sqrt()

    if component in ("head", "bias"):
        layer, z = hf.model.layers[block], cache[f"blocks.{block}.attn.hook_z"][0, -1]
        project = layer.self_attn.o_proj
        bias = project(torch.zeros_like(z.flatten()))
        added = bias if head is None else project((z * (torch.arange(len(z)) == head)[:, None]).flatten()) - bias
        if hasattr(layer, "residual_multiplier"):
            added = added * layer.residual_multiplier
        else:
            added = through(layer.post_attention_layernorm, added, project(z.flatten()))
    else:
        added = cache["blocks.0.hook_resid_pre" if component == "embedding" else f"blocks.{block}.hook_mlp_out"][0, -1]
    logits = hf.lm_head(through(hf.model.norm, added, last[0])) / getattr(hf.config, "logits_scaling", 1)
    return float(hand.gap(logits[None, None]))


def test_logit_attribution(load, bridge, family, hf):
    hand = ByHand(load(family), hf=hf)
    for model in (load(family), bridge(family)):
        table = logit_attribution(model, [PAIR], **OPTIONS).table
        expected = [direct_effect(hand, row.component, *block_and_head(row)) for row in table.itertuples()]
        assert table.base.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("to", "receivers"), [("logits", []), ([("mlp", 3)], [("mlp", 2, None)])])
def test_path_patching(load, family, hf, to, receivers):
    hand = ByHand(load(family), hf=hf)
    table = path_patch(load(family), [PAIR], to=to, at="all", senders=["head", "mlp"], **OPTIONS).table
    senders = [(row.component, *block_and_head(row)) for row in table.itertuples()]
    expected = [hand.path(sender, receivers, hand.positions("all")) for sender in senders]
    assert table.effect.tolist() == pytest.approx(expected, abs=1e-3) and max(map(abs, expected)) > 5e-3


def test_circuit_search(load, family, hf):
    model = load(family)
    scores, held_out = ByHand(model, hf=hf).scores(steps=3), ByHand(model, OTHER, hf)
    result = find_circuit(model, [PAIR], test=[OTHER], sizes=[4, 30], steps=3, draws=1, **OPTIONS)
    ranking = result.tables["ranking"]
    ranked = [(*block_and_head(row), int(row.token)) for row in ranking.itertuples()]
    assert dict(zip(ranked, ranking.score, strict=True)) == pytest.approx(scores, abs=1e-3)
    for row in result.table.itertuples():
        assert row.faithfulness == pytest.approx(held_out.ablated(ranked[row.nodes :]), abs=1e-3)
