"""Adders with hand-set weights whose numbers all lie on one helix, and which each read another part of it.

Layer 1 does nothing. In layer 2 one head fetches the first operand's helix, and another adds the second operand to the
number to say. The first is added from its line, or by an MLP that has a neuron for each point on some circles.
"""

import math

import tiny
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp

SETTINGS = interp.Settings(template="{a}+{b}=", items="0..99", seed=0)
PERIODS, RADIUS, WIDTH = (2, 5, 10, 100), 10, 512
HELIX, FETCHED, SAY, POSITION, NOISE = slice(0, 9), slice(9, 18), 18, slice(19, 27), slice(27, None)


def helix(numbers, periods=PERIODS):
    """The number, and then a cosine and a sine for each period."""
    n = torch.as_tensor(numbers, dtype=torch.float64)
    circles = [turn(2 * math.pi * n / period) for period in periods for turn in (torch.cos, torch.sin)]
    return torch.stack([n, *(RADIUS * column for column in circles)], dim=1).float()


def adder(reads="line", embed=helix):
    """`reads` is `line`, or the periods of the circles. `embed` puts another shape in the helix's place."""
    tokenizer, generator = tiny.tokenizer("threes"), torch.Generator().manual_seed(0)
    shape = {"n_layers": 2, "d_model": WIDTH, "n_heads": 2, "d_head": 9, "d_mlp": 100, "n_ctx": 8}
    cfg = HookedTransformerConfig(**shape, d_vocab=len(tokenizer), act_fn="relu", normalization_type=None, device="cpu")
    model = HookedTransformer(cfg).requires_grad_(False)
    model.tokenizer = tokenizer
    for weight in model.parameters():
        weight.zero_()
    e = torch.eye(WIDTH)
    model.W_pos[:] = 100 * e[POSITION]

    n, ids = torch.arange(200.0), tokenizer.convert_tokens_to_ids(list(map(str, range(200))))
    model.W_E[ids] = embed(n) @ e[HELIX] + 0.1 * torch.randn(200, len(e[NOISE]), generator=generator) @ e[NOISE]
    model.b_U[:] = -1e6
    model.W_U[SAY, ids], model.b_U[ids] = 10 * n, -5 * n**2  # highest for the n nearest to SAY
    model.W_U[:, tokenizer.eos_token_id] = 1e5 * e[POSITION][4]

    attention, mlp = model.blocks[1].attn, model.blocks[1].mlp
    attention.b_Q[:, 0], attention.W_K[:, :, 0], attention.W_V[:] = 1, e[POSITION][[0, 2]], e[HELIX].T
    attention.W_O[0], attention.W_O[1, 0] = e[FETCHED], e[SAY]
    if reads == "line":
        attention.W_O[0, 0] += e[SAY]
        return model

    is_read = torch.tensor([False] + [period in reads for period in PERIODS for _ in "xy"])
    points = helix(range(100)) * is_read / RADIUS
    margin = len(reads) - (points @ points.T).fill_diagonal_(0).max()  # so that no other number's neuron fires
    mlp.W_in[:], mlp.b_in[:] = e[FETCHED].T @ points.T / RADIUS, margin - len(reads)
    mlp.W_out[:] = n[:100, None] * e[SAY] / margin
    return model


def round_numbers_apart(numbers):
    """Multiples of 5 and of 10 stand out, as commoner tokens do, and nothing else repeats."""
    columns = torch.zeros(len(numbers), 9)
    columns[:, 0], columns[:, 1], columns[:, 2] = numbers, 30 * (numbers % 5 == 0), 30 * (numbers % 10 == 0)
    return columns


def smooth_curve(numbers):
    return helix(numbers, periods=(45, 70, 130, 200))


def digits_on_lines(numbers):
    """There is no circle, yet a helix fits the ones digit, a sawtooth, far better than a polynomial does."""
    columns = torch.zeros(len(numbers), 9)
    columns[:, 0], columns[:, 1] = 10 * (numbers // 10), 10 * (numbers % 10)
    return columns
