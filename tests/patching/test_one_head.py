"""A path into a head changes that head alone, and an edit to a head's weights takes effect or raises."""

import copy
import pickle

import pytest
import tiny
import torch
import zoo

import interp
from interp import InputError, Problem, patching

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs as a TransformerBridge")

BASE, SOURCE, TEMPLATE = Problem(215, 342), Problem(631, 247), "{a}+{b}="


@pytest.mark.parametrize(("name", "kv_heads"), [("olmoe", 4), ("olmo3", 2), ("olmo2", 2)])
@pytest.mark.parametrize("site", ["q", "k"])
@torch.no_grad()
def test_a_norm_over_all_heads_does_not_spread_a_path(tmp_path, name, kv_heads, site):
    hf = tiny.hugging_face(zoo.save(name, tmp_path, num_key_value_heads=kv_heads))
    model, attention = interp.load_model(tmp_path, device="cpu"), hf.model.layers[1].self_attn
    base, source = (model.to_tokens(TEMPLATE.format(a=p.a, b=p.b)) for p in (BASE, SOURCE))
    old, new = (model.to_single_token(str(p.answer)[0]) for p in (BASE, SOURCE))

    def run(tokens, changed=None, change=None, watched=attention.o_proj):
        """The logit difference, and the input of `watched`, after a change to the input of `changed`."""
        seen = []
        with (
            (changed or hf.lm_head).register_forward_pre_hook(lambda _, args: change and change(args[0])),
            watched.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        ):
            logits = hf(tokens).logits[0, -1]
        return float(logits[new] - logits[old]), seen[0]

    # The sender is head 3 of the first block, and the receivers are heads 0 and 2 of the second.
    def heads(donor, *chosen):
        return lambda z: torch.where(torch.isin(torch.arange(32) // 8, torch.tensor(chosen)), donor, z)

    first, projection = hf.model.layers[0].self_attn.o_proj, getattr(attention, f"{site}_proj")
    stream = run(base, first, heads(run(source, watched=first)[1], 3), watched=projection)[1]
    patched = run(base, attention.o_proj, heads(run(base, projection, lambda _: stream)[1], 0, 2))[0]
    expected = (patched - run(base)[0]) / (run(source)[0] - run(base)[0])

    to, options = [(site, 2, 0), (site, 2, 2)], {"at": "all", "template": TEMPLATE, "min_gap": 0}
    table = patching.path_patch(model, [(BASE, SOURCE)], senders=("head", 1, 3), to=to, **options).table
    assert table.effect.item() == pytest.approx(expected, rel=2e-3, abs=2e-5)


EDITS = {
    "assign": lambda weight: weight.__setitem__(1, 0),
    "view": lambda weight: weight[1].unsqueeze(0).mul_(2),
    "operator": lambda weight: weight.__imul__(2),
    "data": lambda weight: weight.data.zero_(),
    "new data": lambda weight: setattr(weight, "data", torch.zeros(weight.shape)),
    "init": torch.nn.init.normal_,
    "out": lambda weight: torch.neg(weight, out=weight),
    "each": lambda weight: [head.zero_() for head in weight],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_to_a_copy_of_shared_weights_raises(model, edit, mode):
    for owner in (model.blocks[1].attn, model):
        for name in ("W_K", "W_V", "b_K", "b_V"):
            with mode(), pytest.raises(InputError, match=r"copy of the model's weights.*_W_K"):
                EDITS[edit](getattr(owner, name))


@torch.no_grad()
def test_an_edit_to_a_stack_raises_without_shared_keys_too(load):
    for name in ("W_K", "W_V", "W_O", "b_Q"):
        with pytest.raises(InputError, match="copy"):
            getattr(load("gpt2"), name)[0] = 0


@torch.no_grad()
def test_a_bridge_takes_an_edit_to_a_block_and_refuses_one_to_a_stack(checkpoint):
    bridge = interp.load_model(checkpoint("biased-llama"), device="cpu")
    before = interp.logits(bridge, ["12+3"])
    for name in ("W_V", "W_Q", "b_K"):
        with pytest.raises(InputError, match="copy"):
            getattr(bridge, name)[0] = 0
    bridge.blocks[0].attn.W_V[1] = 0
    assert not torch.allclose(interp.logits(bridge, ["12+3"]), before)


def test_shared_weights_can_still_be_read_and_differentiated(model):
    attention = copy.deepcopy(model).blocks[0].attn
    expected = attention._W_V.repeat_interleave(2, dim=0)
    assert torch.equal(attention.OV.AB, expected @ attention.W_O)
    for own in (attention.W_V.clone(), attention.W_V * 1, pickle.loads(pickle.dumps(attention.W_V.detach()))):
        assert type(own) is torch.Tensor and torch.equal(own, expected)
    with pytest.raises(ValueError, match="read-only"):
        attention.W_V.detach().numpy()[0] = 0
    attention.W_V[:3].sum().backward()
    assert attention._W_V.grad[:, 0, 0].tolist() == [2, 1]
