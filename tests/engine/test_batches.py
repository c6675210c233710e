"""A prompt's states do not depend on its batch, nor on earlier calls, and a limit on its length names its cause."""

import pytest
import tiny
import torch
import zoo
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.model_bridge import TransformerBridge

import interp
from interp import InputError, Prompt
from interp.loading import conversion

pytestmark = pytest.mark.filterwarnings("ignore:.*It runs as a TransformerBridge")

LONG_ROPE = tiny.LONG_ROPE | {"original_max_position_embeddings": 48}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}


def tokens(length):
    return [(7 * i + length) % 200 + 2 for i in range(length)]


def prompts(*lengths):
    return [Prompt.from_tokens(tokens(length)) for length in lengths]


@torch.no_grad()
def assert_as_alone(model, folder, *lengths):
    expected = [tiny.hugging_face(folder)(torch.tensor([tokens(length)])).logits[0, -1] for length in lengths]
    assert tiny.relative_error(interp.logits(model, prompts(*lengths)), torch.stack(expected)) < 1e-4


@pytest.mark.parametrize("made_by", ["interp", "user"])
def test_a_long_prompt_does_not_switch_longrope_for_the_others(tmp_path, made_by):
    zoo.save("llama (biases)", tmp_path, rope_parameters=LONG_ROPE)
    load = interp.load_model if made_by == "interp" else TransformerBridge.boot_transformers
    model = load(str(tmp_path), device="cpu")
    assert_as_alone(model, tmp_path, 5, 70, 48, 49, 12)
    with pytest.raises(InputError, match="crosses token 48"):
        interp.generate(model, prompts(47), max_tokens=4)


@pytest.mark.parametrize("name", ["llama", "llama (biases)"])
def test_dynamic_scaling_never_starts(tmp_path, name):
    model = interp.load_model(
        zoo.save(name, tmp_path, rope_parameters=DYNAMIC, max_position_embeddings=64), device="cpu"
    )
    if isinstance(model, TransformerBridge):
        model(torch.tensor([tokens(150)]))  # the user's own call, after which Hugging Face keeps the stretched angles
    assert_as_alone(model, tmp_path, 63, 9)
    model.cfg.n_ctx = 200
    with pytest.raises(InputError, match="dynamic rotary scaling"):
        interp.logits(model, prompts(9, 65))
    assert len(interp.generate(model, prompts(62), max_tokens=8)[0]) <= 3


def test_transformer_lens_own_dynamic_scaling_never_starts():
    sizes = {"n_layers": 1, "d_model": 16, "d_head": 8, "d_vocab": 256, "n_ctx": 64, "attn_only": True}
    rotary = {"positional_embedding_type": "rotary", "use_dynamic_ntk_rope": True, "train_seq_length": 20}
    with pytest.raises(InputError, match=r"holds 20.*dynamic rotary scaling"):
        interp.logits(HookedTransformer(HookedTransformerConfig(**sizes, **rotary, device="cpu")), prompts(5, 21))


@pytest.mark.parametrize("name", ["lfm2", "jamba", "rwkv", "qwen2_moe"])
def test_padding_reaches_no_recurrent_or_expert_layer(tmp_path, name):
    assert_as_alone(interp.load_model(zoo.save(name, tmp_path), device="cpu"), tmp_path, 1, 19, 3)


class WithCapacity(torch.nn.Module):
    """An expert that drops every token of a batch after the first 20."""

    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return self.mlp(x) * (torch.arange(x.shape[0] * x.shape[1]) < 20).view(*x.shape[:2], 1)


def test_prompts_run_alone_only_where_a_part_mixes_them(checkpoint):
    model, sizes = interp.load_model(checkpoint("qwen3"), device="cpu"), []
    expected = interp.logits(model, prompts(9, 12, 15, 11))
    model.embed.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    mlp = model.blocks[1].mlp
    for part, batches in ((torch.nn.Sequential(mlp), [4]), (WithCapacity(mlp), [1, 1, 1, 1])):
        model.blocks[1].mlp, sizes[:] = part, []
        assert tiny.relative_error(interp.logits(model, prompts(9, 12, 15, 11)), expected) < 1e-4
        assert sizes == batches


def test_our_cut_of_the_context_is_named_and_can_be_lifted(checkpoint, monkeypatch):
    monkeypatch.setattr(conversion, "MAX_ROTARY_CONTEXT", 50)
    model = interp.load_model(checkpoint("llama3.1"), device="cpu")
    with pytest.raises(InputError, match=r"holds 50.*checkpoint has 256 positions.*interp's.*model\.cfg\.n_ctx"):
        interp.logits(model, prompts(90))
    model.cfg.n_ctx = 256
    assert_as_alone(model, checkpoint("llama3.1"), 90, 6)
    with pytest.raises(InputError, match=r"the context holds 256\.$"):
        interp.logits(model, prompts(257))
