import pytest
import torch
from planted import PROBLEMS, TEMPLATE

import interp
from interp import Problem


@torch.no_grad()
def test_gold_is_the_true_answer_at_every_token(model):
    result = interp.logit_lens(model, [Problem(278, 145)])
    logits = model("Calculate: 278+145 = 423")[0, -4:-1]
    gold = logits[range(3), model.to_tokens("423")[0]]
    last = result.tables["tokens"].query("layer == 3")
    assert last.probability.tolist() == pytest.approx((gold - logits.logsumexp(-1)).exp().tolist(), rel=1e-4)
    assert last["rank"].tolist() == (1 + (logits > gold[:, None]).sum(-1)).tolist()
    assert result.table.top1.tolist() == [0] * 4  # against its own prediction, the last layer would score 1
    assert result.tables["first"].set_index("first_layer").first_top1["never"] == 1


@torch.no_grad()
def test_the_papers_formula_leaves_out_the_norm(model):
    state = interp.capture(model, ["1+2="]).layer(2)[0]
    found = [interp.top_tokens(model, "1+2=", layers=2, k=1, norm=n).table.probability.item() for n in (False, True)]
    assert found[0] == pytest.approx((state @ model.W_U).softmax(-1).max().item(), rel=1e-4) != found[1]


def test_the_answer_surfaces_where_it_was_planted(planted):
    table = interp.logit_lens(planted.model, PROBLEMS[:50], template=TEMPLATE).table
    assert table.top1.tolist() == [0, 0, 0, 1, 1] and table.first_top1.tolist() == [0, 0, 0, 1, 0]
    assert 0 < table.control.iloc[-1] < 0.25
