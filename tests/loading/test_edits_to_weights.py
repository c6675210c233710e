"""An edit to a head's weights either takes effect or raises."""

import copy
import pickle

import pytest
import torch

import interp
from interp import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs as a TransformerBridge")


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
