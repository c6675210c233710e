"""An adder that writes a sum as one token, through a real MLP whose neurons follow known rules.

Layers 1 and 2 are those of `planted_one_token`: they fetch the operands, and make the sum's last digit and its size.
Layer 3 is the MLP. The unembedding says the number that is nearest to the size and ends in the digit.
"""

import planted_one_token
import torch
from planted_one_token import EMBEDDED, MADE, NUMBERS, VECTORS, A, B, Step, features, last_digit
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp

SETTINGS = interp.Settings(template="{a}+{b}=", n=900)
LAYER, WIDTH = 3, 240
DIGIT_NEURONS, SIZE_NEURONS, DECOY = range(10), range(10, 14), 14
"""The decoy is as large as any and follows the result's last digit, but nothing reads what it writes."""
FILLERS = range(100, WIDTH)
NOISE, SAID, SIZE, UNREAD = slice(170, 202), slice(202, 234), 234, slice(235, 256)


def adder(twist=None):
    """With the twist `hashed`, the neurons hold a random vector for each sum, and so follow no rule.

    With `idle` they do too, and the fillers, which nothing reads, follow the result.
    With `mixed`, the size's neurons hold the whole number, and no neuron serves the last digit alone.
    """
    small, is_hashed = planted_one_token.adder("size"), twist in ("hashed", "idle")
    model = HookedTransformer(HookedTransformerConfig(**vars(small.cfg) | {"d_mlp": WIDTH})).requires_grad_(False)
    model.tokenizer = small.tokenizer
    for weight in model.parameters():
        weight.zero_()
    for name in ("embed", "pos_embed"):
        setattr(model, name, getattr(small, name))
    model.blocks[0].attn = small.blocks[0].attn
    e, ids = torch.eye(256), model.tokenizer.convert_tokens_to_ids(list(map(str, range(1000))))
    model.W_E[ids, 10] = NUMBERS / 10  # the exact size

    def make(state):
        a, b = (10 * state[..., part][..., 10] for part in (A, B))
        out, total = torch.zeros_like(state), (a + b).round().long().clamp(0, 999)
        digit = (last_digit(state[..., A]) + last_digit(state[..., B])) % 10
        out[..., MADE] = VECTORS[total] if is_hashed else features(digit, total / 100)
        noise = VECTORS[(a * 37 + b * b).round().long() % 997]
        out[..., NOISE] = features(digit, total / 100) if twist == "idle" else noise
        return out

    model.blocks[1].mlp = Step(slice(None), make)
    mlp, generator = model.blocks[LAYER - 1].mlp, torch.Generator().manual_seed(0)
    mlp.W_in[NOISE, FILLERS.start :] = torch.randn(EMBEDDED, len(FILLERS), generator=generator)
    mlp.W_out[FILLERS.start :, UNREAD] = torch.randn(len(FILLERS), 21, generator=generator) / 10
    model.b_U[:] = -1e6
    if is_hashed:
        mlp.W_in[:, :EMBEDDED], mlp.b_in[:EMBEDDED], mlp.W_out[:EMBEDDED] = e[MADE].T, 10, e[SAID]
        mlp.b_out[SAID] = -10
        model.W_U[SAID, ids], model.b_U[ids] = VECTORS.T, -VECTORS.square().sum(1) / 2
    else:
        mlp.W_in[:, :10], mlp.W_out[:10] = e[MADE][:10].T, e[SAID][:10]
        mlp.W_in[:, 10:14], mlp.W_out[10:14] = e[MADE][10, :, None], e[SIZE] / 4
        mlp.W_in[:, DECOY], mlp.W_out[DECOY] = e[MADE][3], e[UNREAD][0]
        sharpness = 20_000 if twist == "mixed" else 500  # for a miss of 100
        model.W_U[SIZE, ids], model.b_U[ids] = 2 * sharpness * NUMBERS / 100, -sharpness * (NUMBERS / 100) ** 2
        if twist != "mixed":
            model.W_U[SAID.start + NUMBERS % 10, ids] = 6.0
    model.W_U[:, model.tokenizer.eos_token_id] = small.W_U[:, model.tokenizer.eos_token_id]
    return model
