"""A transformer with hand-set weights that adds two-digit numbers, so that the right answers are known.

Layer 1: one head sums the operands' tens digits, and another their ones digits.
Layer 2: the MLP computes the carry, and writes it along two directions, `real` and `decoy`.
Layer 3: the MLP reads `real`, never `decoy`, and writes the number to say. Layer 4 does nothing.
"""

import tiny
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp

TEMPLATE = "{a}+{b}="
PROBLEMS = interp.sample_problems(900, digits=2, where=lambda p: p.answer < 90)  # so that a spurious carry still fits
EVEN_PROBLEMS = interp.sample_problems(900, digits=2, where=lambda p: p.column("tens") <= 7)
"""In these the tens say nothing about the carry, so the mean difference does not move them."""
TENS, ONES, TENS_SUM, ONES_SUM, REAL, DECOY, REMAINDER, SAY, POSITION = range(9)


class Planted:
    def __init__(self, kind):
        tokenizer, grouped = tiny.tokenizer(kind), kind == "threes"
        shape = {"n_layers": 4, "d_model": 16, "n_heads": 2, "d_head": 2, "d_mlp": 4, "n_ctx": 256}
        cfg = HookedTransformerConfig(
            **shape, d_vocab=len(tokenizer), act_fn="relu", normalization_type=None, device="cpu", model_name=kind
        )
        self.model = model = HookedTransformer(cfg).requires_grad_(False)
        model.tokenizer = tokenizer
        for weight in model.parameters():
            weight.zero_()
        e = torch.linalg.qr(torch.randn(16, 16, generator=torch.Generator().manual_seed(0))).Q  # off the axes
        self.axes, self.real, self.decoy, at = e, e[REAL], e[DECOY], e[POSITION:]
        model.W_pos[:8] = at

        model.b_U[:] = -1e4
        for n in range(100 if grouped else 10):
            token = tokenizer.convert_tokens_to_ids(str(n))
            model.W_E[token] = (n // 10 if grouped else n) * e[TENS] + n % 10 * e[ONES]
            model.W_U[:, token], model.b_U[token] = 2 * n * e[SAY], -(n**2)  # highest for the n nearest to SAY
        model.W_U[:, tokenizer.eos_token_id] = 1e5 * at[4 if grouped else 7]

        attention, carry, say = model.blocks[0].attn, model.blocks[1].mlp, model.blocks[2].mlp
        sources = [(0, 2), (0, 2)] if grouped else [(0, 3), (1, 4)]
        for head, (digit, total) in enumerate([(TENS, TENS_SUM), (ONES, ONES_SUM)]):
            attention.b_Q[head, 0], attention.W_K[head, :, 0] = 30.0, at[list(sources[head])].sum(0)
            attention.W_V[head, :, 0], attention.W_O[head, 0] = e[digit], 2 * e[total]

        carry.W_in[:, :3], carry.b_in[:3] = e[ONES_SUM, :, None], torch.tensor([-9.0, -10.0, 0.0])
        step = e[REAL] + e[DECOY] - 10 * e[REMAINDER]
        carry.W_out[:3] = torch.stack([step, -step, e[REMAINDER]])

        tens = e[TENS_SUM] + e[REAL]
        if grouped:
            say.W_in[:, 0] = 10 * tens + e[REMAINDER]
        else:  # each neuron is shut off everywhere but at its digit's slot
            say.W_in[:, 0], say.W_in[:, 1], say.b_in[:2] = tens + 30 * at[5], e[REMAINDER] + 30 * at[6], -30.0
        say.W_out[:2] = e[SAY]

    def direction(self, name):
        return interp.patching.Direction(name, getattr(self, name).expand(5, 1, 16), (0, 1, 2, 3, 4))


SCRATCH_TEMPLATE = "{a:02}+{b:02}={answer:+03:reversed}"


def scratch_adder():
    """The same adder in a format of those trained from scratch: 23+05=+82, in 13 tokens and with no room to spare."""
    digits = Planted("digits").model
    cfg = HookedTransformerConfig(**{**vars(digits.cfg), "d_vocab": 13, "d_vocab_out": 13, "n_ctx": 8})
    model = HookedTransformer(cfg).requires_grad_(False)
    model.tokenizer = interp.character_tokenizer("0123456789+-=")
    ids = digits.tokenizer.convert_tokens_to_ids(list("0123456789+-="))
    model.W_E[:], model.W_U[:], model.b_U[:], model.W_pos[:] = (
        digits.W_E[ids],
        digits.W_U[:, ids],
        digits.b_U[ids],
        digits.W_pos[:8],
    )
    for ours, theirs in zip(model.blocks.parameters(), digits.blocks.parameters(), strict=True):
        ours.copy_(theirs)
    at = model.W_pos
    model.W_U[:, 10] = 1e5 * at[5]  # the sign comes first, and the tens move to after the ones
    model.blocks[2].mlp.W_in[:, 0] += 30 * (at[7] - at[5])
    return model


def scattered_adder(n_heads=300):
    """The adder of single digits, in which every head but the first brings an equal share of the ones' sum."""
    small = Planted("digits").model
    model = HookedTransformer(HookedTransformerConfig(**vars(small.cfg) | {"n_heads": n_heads})).requires_grad_(False)
    model.tokenizer = small.tokenizer
    for ours, theirs in zip(model.parameters(), small.parameters(), strict=True):
        ours.copy_(theirs if ours.shape == theirs.shape else theirs[[0] + [1] * (n_heads - 1)])
    model.blocks[0].attn.W_O[1:] /= n_heads - 1
    return model


def adder_with_a_bit_neuron():
    """The adder of single digits, in which one neuron saturates at 1, and so holds the carry and nothing else."""
    model = Planted("digits").model
    mlp = model.blocks[1].mlp
    mlp.W_out[1] = 0
    mlp.act_fn = lambda x: x.relu().minimum(torch.tensor([1.0, 99, 99, 99]))
    return model


def wide_adder(twist=None):
    """The adder of single digits in 1,536 dimensions, where a random change does as little harm as in a real model.

    `shortcut` adds one when b's ones digit is 5 or more, whatever the carry. In `late` the ones' sum is there to be
    read a layer before anything uses it. In `shared` four heads each bring a quarter of that sum. In `busy` most
    of the variance is in a copy of the tens' sum that nothing reads, so the carry has a small share.
    """
    small = Planted("digits")
    e, sizes = small.axes, {"d_model": 1536, "n_heads": 5, "d_mlp": 5}
    narrow = HookedTransformer(HookedTransformerConfig(**vars(small.model.cfg) | sizes | {"d_model": 16}))
    for ours, theirs in zip(narrow.requires_grad_(False).parameters(), small.model.parameters(), strict=True):
        ours.zero_()[tuple(map(slice, theirs.shape))] = theirs

    attention, carry = narrow.blocks[0].attn, narrow.blocks[1].mlp

    def copy_of_head_1(to, head):
        for name in ("b_Q", "W_K", "W_V", "W_O"):
            getattr(to, name)[head] = getattr(attention, name)[1]

    if twist == "shortcut":
        copy_of_head_1(attention, 2)
        attention.W_K[2, :, 0], attention.W_O[2, 0] = e[POSITION + 4], e[DECOY]
        carry.W_in[:, 3:], carry.b_in[3:] = e[DECOY, :, None], torch.tensor([-4.0, -5.0])
        carry.W_out[:] = torch.stack([-10 * e[REMAINDER], 10 * e[REMAINDER], e[REMAINDER], e[REAL], -e[REAL]])
    elif twist == "shared":
        attention.W_O[1] /= 4
        for head in (2, 3, 4):
            copy_of_head_1(attention, head)
    elif twist == "busy":
        copy_of_head_1(attention, 2)
        attention.W_K[2], attention.W_V[2], attention.W_O[2, 0] = attention.W_K[0], attention.W_V[0], 30 * e[DECOY]
    elif twist == "late":
        copy_of_head_1(narrow.blocks[3].attn, 0)
        narrow.blocks[3].attn.W_O[0, 0] = 2 * e[DECOY]
        narrow.blocks = torch.nn.ModuleList(narrow.blocks[i] for i in (3, 0, 1, 2))

    # Positions are written large and read with small weights, so that noise does not open the gates that they shut.
    scale = torch.tensor([1.0] * POSITION + [100.0] * 8)[:, None]
    axes = torch.linalg.qr(torch.randn(1536, 16, generator=torch.Generator().manual_seed(1))).Q.T
    write, read = e.T @ (scale * axes), (axes / scale).T @ e
    model = HookedTransformer(HookedTransformerConfig(**vars(narrow.cfg) | sizes)).requires_grad_(False)
    model.tokenizer = small.model.tokenizer
    for (name, ours), theirs in zip(model.named_parameters(), narrow.parameters(), strict=True):
        if name.endswith(("W_E", "W_pos", "W_O", "W_out", "b_O", "b_out")):
            ours.copy_(theirs @ write)
        else:
            ours.copy_(read @ theirs if name.endswith(("W_Q", "W_K", "W_V", "W_in", "W_U")) else theirs)
    return model
