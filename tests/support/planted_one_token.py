"""Adders that write a three-digit sum as one token, each by a known algorithm.

Layer 1: two heads copy the operands' embeddings to the last token.
Layer 2: the MLP makes what its algorithm needs: a carry, a column's sum, a size, or a vector for the whole sum.
Layer 3: the MLP makes the answer from that, and writes the answer's circles.
Layer 4: the MLP decodes the circles into the number to say, unless the unembedding reads them itself.
"""

import math

import tiny
import torch
from torch.nn.functional import one_hot
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp

SETTINGS = interp.Settings(template="{a}+{b}=", pairs=96)
ALGORITHMS = ("carry", "column sum", "size", "look-up")
WIDTH, EMBEDDED = 256, 32
OWN, A, B, MADE = (slice(k * EMBEDDED, (k + 1) * EMBEDDED) for k in range(4))
CIRCLES, SAY, POSITION = slice(128, 158), 158, slice(159, 167)
NUMBERS = torch.arange(1000)
VECTORS = torch.randn(1000, EMBEDDED, generator=torch.Generator().manual_seed(0))


def circles(numbers):
    periods = torch.tensor([10**k / harmonic for k in (1, 2, 3) for harmonic in range(1, 6)])
    angles = 2 * math.pi * numbers[..., None] / periods
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(-2)


def features(digit, *amounts):
    """A last digit, one-hot, and then some amounts."""
    row = torch.cat([one_hot(digit, 10), torch.stack(amounts, dim=-1)], dim=-1).float()
    return torch.nn.functional.pad(row, (0, EMBEDDED - row.shape[-1]))


def last_digit(part):
    return part[..., :10].argmax(-1)


def nearest_vector(part):
    return (part @ VECTORS.T - VECTORS.square().sum(1) / 2).argmax(-1)


def embed(algorithm):
    """Only the adder that goes by size has the ones in its numbers' size, which is off by up to 1."""
    if algorithm == "look-up":
        return VECTORS
    return features(NUMBERS % 10, (NUMBERS + VECTORS[:, 0].clamp(-1, 1)) / 10 if algorithm == "size" else NUMBERS // 10)


def make(algorithm, a, b):
    if algorithm == "look-up":
        return VECTORS[(nearest_vector(a) + nearest_vector(b)) % 1000]
    column, upper = last_digit(a) + last_digit(b), a[..., 10] + b[..., 10]
    from_the_ones = {"carry": column // 10, "column sum": (column + 0.5) / 10, "size": 0 * column}[algorithm]
    return features(column % 10, upper, from_the_ones.float())


def finish(algorithm, made):
    if algorithm == "look-up":
        return nearest_vector(made)
    digit, upper, from_the_ones = last_digit(made), made[..., 10], made[..., 11]
    if algorithm == "size":
        return 10 * (upper - digit / 10).round() + digit
    return 10 * (upper.round() + (from_the_ones > (0.5 if algorithm == "carry" else 1))) + digit


def decode(state):
    return (state[..., CIRCLES] @ circles(NUMBERS).T).argmax(-1)


class Step(torch.nn.Module):
    """An MLP that adds a function of the state to one part of it."""

    def __init__(self, part, function):
        super().__init__()
        self.part, self.function = part, function

    def forward(self, state):
        out = torch.zeros_like(state)
        out[..., self.part] = self.function(state.detach()).float()
        return out


def adder(algorithm, *, output="decodes", slips=None):
    """The `output` `decodes` the circles in a layer, or the `unembedding` reads them.

    With `slips`, a third of the sums come out ten too high. The fault is in the `circles` of period 20 to 100, or in
    the `output` alone.
    """
    tokenizer = tiny.tokenizer("threes")
    shape = {"n_layers": 4, "d_model": WIDTH, "n_heads": 2, "d_head": EMBEDDED, "d_mlp": 1, "n_ctx": 8}
    cfg = HookedTransformerConfig(**shape, d_vocab=len(tokenizer), act_fn="relu", normalization_type=None, device="cpu")
    model = HookedTransformer(cfg).requires_grad_(False)
    model.tokenizer = tokenizer
    for weight in model.parameters():
        weight.zero_()
    e, ids = torch.eye(WIDTH), tokenizer.convert_tokens_to_ids(list(map(str, range(1000))))
    model.W_pos[:], model.W_E[ids] = 100 * e[POSITION], embed(algorithm) @ e[OWN]

    attention = model.blocks[0].attn
    attention.b_Q[:, 0], attention.W_K[:, :, 0], attention.W_V[:] = 10, e[POSITION][[0, 2]], e[OWN].T
    attention.W_O[0], attention.W_O[1] = e[A], e[B]

    def slip(state, where):
        """It depends on the operands in a way that no linear readout can follow."""
        is_hit = ((state[..., A] + 2 * state[..., B]).round() @ (997 * VECTORS[0]).round()) % 3 == 0
        return 10 * is_hit * (slips == where)

    def write_circles(state):
        number = finish(algorithm, state[..., MADE])
        written = circles(number)
        written[..., 10:20] = circles(number + slip(state, "circles"))[..., 10:20]
        return written

    model.blocks[1].mlp = Step(MADE, lambda state: make(algorithm, state[..., A], state[..., B]))
    model.blocks[2].mlp = Step(CIRCLES, write_circles)
    model.b_U[:] = -1e6
    if output == "decodes":
        model.blocks[3].mlp = Step(SAY, lambda state: (decode(state) + slip(state, "output")) / 100)
        model.W_U[SAY, ids], model.b_U[ids] = 200.0 * NUMBERS, -1.0 * NUMBERS**2  # highest for the n nearest to SAY
    else:
        model.W_U[CIRCLES, ids], model.b_U[ids] = circles(NUMBERS).T, 0
    model.W_U[:, tokenizer.eos_token_id] = 1e5 * e[POSITION][4]
    return model
