"""Train a small HookedTransformer on integer tokens, then probe and patch it. It has no tokenizer.

    python experiments/toy_model.py

The task is to look something up: after `i x0 x1 x2 x3 ?`, the answer is the item that `i` points to.
"""

import argparse

import torch
from transformer_lens import HookedTransformer, HookedTransformerConfig

import interp
from interp import patching

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=600, help="of training")
parser.add_argument("--n", type=int, default=600, help="prompts to study")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="results/toy-model", help="where the tables and figures go")
args = parser.parse_args()

# Tokens 0 to 9 are items, 10 to 13 are pointers, and 14 asks.
N_VALUES, N_ITEMS, ASK = 10, 4, 14
torch.manual_seed(args.seed)

lists = torch.cartesian_prod(*[torch.arange(N_VALUES)] * N_ITEMS)
lists = lists[torch.randperm(len(lists))]
training_lists, unseen_lists = lists[:7000], lists[7000:]


def examples(items):
    pointer = torch.randint(N_ITEMS, (len(items), 1))
    tokens = torch.cat([N_VALUES + pointer, items, torch.full_like(pointer, ASK)], dim=1)
    return tokens, items.gather(1, pointer)[:, 0]


# An ordinary TransformerLens model, trained in an ordinary loop.
shape = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_head": 16, "n_ctx": N_ITEMS + 2}
config = HookedTransformerConfig(
    **shape, d_vocab=ASK + 1, d_vocab_out=N_VALUES, attn_only=True, device="cpu", model_name="toy look-up model"
)
model = HookedTransformer(config)
optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(args.steps):
    tokens, answers = examples(training_lists[torch.randint(len(training_lists), (128,))])
    loss = torch.nn.functional.cross_entropy(model(tokens)[:, -1], answers)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

# Make prompts of token ids, with a name for each position, from lists that training never saw.
names = {"pointer": 0, **{f"item {i}": 1 + i for i in range(N_ITEMS)}}
prompts = [
    interp.Prompt.from_tokens(tokens, answer=answer, positions=names)
    for tokens, answer in zip(*examples(unseen_lists[: args.n]), strict=True)
]
print(f"The model solves {sum(interp.solves(model, prompts))} of {len(prompts)} unseen lists.")


def pointer_of(prompt):
    return prompt.tokens[0] - N_VALUES


# What can be read at the last token? Layer 0 is its embedding, which is the same in every prompt.
acts = interp.capture(model, prompts, at="last")
probes = interp.fit_probes(acts, {"pointer": pointer_of, "answer": lambda prompt: prompt.answer[0]})
print("\nProbes at the last token:")
print(probes.table[["label", "layer", "accuracy", "control"]].round(2).to_string(index=False))


# Is the pointer used there? If so, the source's pointer should pick from the base's list.
def counterfactual(base, source):
    return base.part(f"item {pointer_of(source)}")


pointer = interp.Feature("pointer", value=pointer_of, at="last", counterfactual=counterfactual)
train, test = interp.split_prompts(prompts, test_share=0.4, seed=args.seed)
pairs = interp.feature_pairs(test, pointer, args.n // 4, seed=args.seed)
controls = interp.feature_pairs(test, pointer, args.n // 8, same=True, seed=args.seed)
swaps = patching.interchange(model, pairs + controls, pointer, train=train, directions=["full", "mean-diff", "matched"])
print("\nSwapping the pointer at the last token:")
print(swaps.table[["direction", "layer", "counterfactual", "base", "source", "kept"]].round(2).to_string(index=False))

# With no hypothesis: change the pointer alone, and patch each layer and position in turn.
repointed = [
    (base, interp.Prompt.from_tokens([source.tokens[0], *base.tokens[1:]], answer=counterfactual(base, source)))
    for base, source in pairs
]
sweep = patching.sweep(model, repointed, seed=args.seed)

for result in (probes, swaps, sweep):
    result.save(args.out)
print(f"\nTables and figures are in {args.out}")
