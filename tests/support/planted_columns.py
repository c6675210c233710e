"""A transformer with hand-set weights that adds and subtracts three-digit numbers, by a hypothesis of one's choice.

It subtracts by adding the nines' complement, so a borrow is a carry.

Layer 1: heads fetch the operands' digits, and the MLP sums each column.
Layer 2: the MLP writes the hypothesis's variable, large, at the slot of the digit above the column.
Layer 3: heads fetch the digits afresh. The MLP makes a carry of the variable, and adds it to the slot's column.
Layer 4: the MLP drops the tens of that total, and writes the digit to say. Layer 5 does nothing.
"""

import tiny
import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp

TEMPLATE = "{a}+{b}="
SUMS = interp.sample_problems(1000, answer_digits=3)
SUBTRACTIONS = interp.sample_problems(500, op="-", answer_digits=3)
SETTINGS = interp.Settings(problems=SUMS, template=TEMPLATE, pairs=40, probe_seeds=1)
OPERANDS = {"a2": 0, "a1": 1, "a0": 2, "b2": 4, "b1": 5, "b0": 6}
"""Each digit's position. The operator is at 3, and the slot of the answer's digit k at 9 - k."""
FETCHED = [*OPERANDS, "minus"]
AXES = [
    *FETCHED,
    *(f"{name} again" for name in FETCHED),
    *(f"at {i}" for i in range(11)),
    *("token", "s0", "s1", "carry", "borrow", "slip", "total", "say"),
    *(f"{name} afresh" for name in FETCHED),
]
LARGE, SHUT = 100.0, 1000.0

# What each model writes for the tens and for the ones, as a line's weights or as (weights, threshold, height) steps.
# Then the level above which layer 3 takes it for a carry.
ONES_BIT = [({"s0": 1}, 10, 1)]
ACCOUNTS = {
    "carry": ([({"s1": 10, "s0": 1}, 100, 1)], ONES_BIT, 0.5),
    "lookahead": ([({"s1": 1}, 10, 1)], ONES_BIT, 0.5),
    "three-way": ([({"s1": 1}, 9, 0.5), ({"s1": 1}, 10, 0.5)], [({"s0": 1}, 9, 0.5), ({"s0": 1}, 10, 0.5)], 0.75),
    "column-sum": ({"s1": 0.1}, {"s0": 0.1}, 0.95),
    "potential": ({"s1": 0.1, "s0": 0.01}, {"s0": 0.1}, 0.995),
    "decoy": ([({"b1": 1}, 5, 1)], [({"b0": 1}, 5, 1)], 0.5),
    "larger threshold": ([({"s1": 1}, 12, 1)], [({"s0": 1}, 12, 1)], 0.5),
}


class Neurons:
    """Fills one MLP. A neuron's `where` names axes that must be 1 or 0 for it to fire."""

    def __init__(self, mlp, axis):
        self.mlp, self.axis, self.used = mlp, axis, 0

    def line(self, reads, bias, writes, where):
        i, self.used = self.used, self.used + 1
        self.mlp.b_in[i] = bias - SHUT * sum(where.values())
        for name, weight in [*reads.items(), *((name, SHUT if on else -SHUT) for name, on in where.items())]:
            self.mlp.W_in[:, i] += weight * self.axis[name]
        self.mlp.W_out[i] = sum(weight * self.axis[name] for name, weight in writes.items())

    def step(self, reads, threshold, writes, where):
        """0 up to `threshold - 1`, and 1 from `threshold`."""
        self.line(reads, 1 - threshold, writes, where)
        self.line(reads, -threshold, {name: -weight for name, weight in writes.items()}, where)

    def column(self, k, to, where, again=""):
        a, b, minus = f"a{k}{again}", f"b{k}{again}", f"minus{again}"
        self.line({a: 1, b: 1}, 0, {to: 1}, where | {minus: 0})
        self.line({a: -1, b: 1}, 9, {to: 1}, where | {minus: 1})


def column_adder(account, *, borrow_apart=False, slips=False, size=LARGE, twist=None, erases=False):
    """With `borrow_apart` the borrow has a direction of its own. At a small `size`, the variable no longer dwarfs the
    column sums that are left over beside it. With `erases`, layer 3 removes the variable. Otherwise a swap works there
    too, by moving the digit's total.

    With `slips`, the last digit is 3 too high when the operands' digit sums are within 1 of each other. That is hard
    to see in the operands, and plain in the state.

    The twists:
    - `noise before` and `noise after` add 0.3 to the variable where those digit sums are within 3 of each other. One
      does so where the variable is written, and the other where it is read, so both make the same errors.
    - `early copy` writes each true carry a layer early, on an axis that nothing reads. Layer 2 starts afresh.
    - `hedged` writes a half for ones that make 8 to 11, and its reader breaks the tie by the digits.
    - `leaky` has a true bit, but its reader also weighs the ones digits.
    - `digits` passes on a column's two digits, whatever the operation, and leaves it to layer 3 to combine them.
    """
    tokenizer = tiny.tokenizer("digits")
    shape = {"n_layers": 5, "d_model": 48, "n_heads": 7, "d_head": 1, "d_mlp": 32, "n_ctx": 64}
    cfg = HookedTransformerConfig(
        **shape, d_vocab=len(tokenizer), act_fn="relu", normalization_type=None, device="cpu", model_name=account
    )
    model = HookedTransformer(cfg).requires_grad_(False)
    model.tokenizer = tokenizer
    for weight in model.parameters():
        weight.zero_()
    axis = dict(zip(AXES, torch.eye(48), strict=False))
    _embed(model, axis)
    copies = {0: "", 2: " again"} | ({1: " afresh"} if twist in ("early copy", "hedged") else {})
    for block, again in ((model.blocks[i], suffix) for i, suffix in copies.items()):
        for head, (name, position) in enumerate([*OPERANDS.items(), ("minus", 3)]):
            block.attn.b_Q[head], block.attn.W_K[head, :, 0] = 100.0, axis[f"at {position}"]
            block.attn.W_V[head, :, 0], block.attn.W_O[head, 0] = axis["token"], axis[name + again]

    columns, variable, total, say = (Neurons(block.mlp, axis) for block in model.blocks[:4])
    for k in (0, 1):
        columns.column(k, f"s{k}", {})

    tens, ones, threshold = ACCOUNTS[account]
    difference = {name: 1 if name[0] == "a" else -1 for name in OPERANDS}
    if twist in ("noise before", "noise after"):
        noise = {"carry": 0.3 * size} if twist == "noise before" else {"slip": 0.3}
        for slot in ("at 7", "at 8"):
            variable.step(difference, -3, noise, {slot: 1})
            variable.step(difference, 4, {name: -weight for name, weight in noise.items()}, {slot: 1})
    elif twist == "early copy":
        columns.step({"a0": 1, "b0": 1}, 10, {"borrow": size}, {"at 8": 1})
        columns.step({"a1": 10, "b1": 10, "a0": 1, "b0": 1}, 100, {"borrow": size}, {"at 7": 1})
        afresh = {"a1 afresh": 10, "b1 afresh": 10, "a0 afresh": 1, "b0 afresh": 1}
        tens, ones = [(afresh, 100, 1)], [({"a0 afresh": 1, "b0 afresh": 1}, 10, 1)]
    elif twist == "hedged":
        ones = [({"a0 afresh": 1, "b0 afresh": 1}, least, 0.5) for least in (8, 12)]
    elif twist == "digits":
        for slot, k in (("at 7", 1), ("at 8", 0)):
            variable.line({f"a{k}": 1}, 0, {"carry": size}, {slot: 1})
            variable.line({f"b{k}": 1}, 0, {"borrow": size}, {slot: 1})
        total.step({"carry": 20 / size, "borrow": 20 / size}, 190.5, {"total": 1}, {"minus again": 0})
        total.step({"carry": -20 / size, "borrow": 20 / size}, 10.5, {"total": 1}, {"minus again": 1})
    for minus in () if twist == "digits" else (0, 1):
        held = "borrow" if minus and borrow_apart else "carry"
        for slot, formula in (("at 7", tens), ("at 8", ones)):
            where = {slot: 1, "minus": minus}
            if isinstance(formula, dict):
                variable.line(formula, 0, {held: size}, where)
            else:
                for reads, least, height in formula:
                    variable.step(reads, least, {held: size * height}, where)
        reads = {held: 200 / size, "slip": 0 if slips else 200}
        leak = {"leaky": 20, "hedged": 5}.get(twist or "", 0)
        reads |= dict.fromkeys(["a0 again", "b0 again"], leak)
        total.step(reads, 200 * threshold + 0.5 + 9.5 * leak, {"total": 1}, {"minus again": minus})
    for held in ("carry", "borrow") if erases else ():
        total.line({held: 1}, 0, {held: -1}, {})
    for k in (0, 1, 2):
        total.column(k, "total", {f"at {9 - k}": 1}, " again")
    if slips:
        variable.step(difference, -1, {"slip": 1}, {})
        variable.step(difference, 2, {"slip": -1}, {})
        total.line({"slip": 3}, 0, {"total": 1}, {"at 9": 1})

    say.line({"total": 1}, 0, {"say": 1}, {"minus again": 0})
    say.step({"total": 1}, 10, {"say": -10}, {"minus again": 0})
    say.line({}, 9, {"say": 1}, {"minus again": 1})
    say.line({"total": 1}, 0, {"say": -1}, {"minus again": 1})
    say.step({"total": 1}, 10, {"say": 10}, {"minus again": 1})
    return model


def _embed(model, axis):
    token_of = model.tokenizer.convert_tokens_to_ids
    model.W_pos[:11] = torch.stack([axis[f"at {i}"] for i in range(11)])
    model.W_E[token_of("-")] = axis["token"]
    model.b_U[:] = -1e4
    for n in range(10):
        model.W_E[token_of(str(n))] = n * axis["token"]
        model.W_U[:, token_of(str(n))], model.b_U[token_of(str(n))] = 2 * n * axis["say"], -(n**2)
    model.W_U[:, model.tokenizer.eos_token_id] = 1e5 * axis["at 10"]
