"""Which of GPT-2's heads pick the indirect object? The task is from Wang et al., "Interpretability in the Wild".

    python experiments/ioi.py

It sweeps every head at the last token, then knocks out the strongest on other prompts.
"""

import argparse
import itertools
import random

import interp
from interp import patching

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
parser.add_argument("--pairs", "--n", type=int, default=64, help="pairs to sweep, and as many prompts to test on")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="results/ioi", help="where the tables and figures go")
args = parser.parse_args()

NAMES = "Mary John Tom James Anna Paul Kate David Sarah Mark Alice Peter Laura Daniel Emma Robert".split()  # noqa: SIM905
TEMPLATES = [
    "When {first} and {second} went to the store, {subject} gave a drink to",
    "After {first} and {second} arrived at the school, {subject} handed a book to",
    "While {first} and {second} were working in the garden, {subject} passed a ring to",
]

model = interp.load_model(args.model)
rng = random.Random(args.seed)


# The answer is whichever name is not repeated. Prompts about the same two people stay on one side of a split.
def sentence(template, names, subject):
    (indirect_object,) = set(names) - {subject}
    values = {"first": names[0], "second": names[1], "subject": subject}
    return interp.Prompt.from_template(template, values, answer=f" {indirect_object}", group=set(names))


# A base and its source differ only in which name is repeated, so each one's answer is the other's subject.
source_of = {}
for template, names in itertools.product(TEMPLATES, itertools.permutations(NAMES, 2)):
    subject, other = rng.sample(names, 2)
    source_of[sentence(template, names, subject)] = sentence(template, names, other)
train, test = interp.split_prompts(rng.sample(list(source_of), len(source_of)), test_share=0.5, seed=args.seed)
train, test = train[: args.pairs], test[: args.pairs]

# Patch one head's output at the last token. An effect of 1 would turn the base's answer into the source's.
# Later heads recompute, so this is a head's total effect, and not the direct one that the paper plots.
pairs = [(base, source_of[base]) for base in train]
heads = patching.sweep(model, pairs, site="z", at="last", bos=True, seed=args.seed)
ranked = heads.table.sort_values("effect", ascending=False)
print("The strongest heads. In brackets, block.head as the circuit papers count:")
for row in [*ranked.head(5).itertuples(), *ranked.tail(2).itertuples()]:
    name = f"layer {row.layer:2}, head {row.head:2} ({row.layer - 1}.{row.head})"
    print(f"  {name:<26} {row.effect:+.2f}  [{row.low:+.2f}, {row.high:+.2f}]")


# On other people, give some heads the output that they have in the source.
def knockout(chosen):
    return [
        patching.Replace(site="z", layers=row.layer, heads=[row.head], at="last", source=source_of)
        for row in chosen.itertuples()
    ]


# The control is as many other heads, from the same layers.
top, rest = ranked.head(3), ranked.iloc[3:]
others = rest[rest.layer.isin(top.layer)].sample(3, random_state=args.seed)
variants = {"no edit": [], "top 3 heads": knockout(top), "3 others in their layers": knockout(others)}
knockouts = patching.measure(
    model, test, variants, metric="logit-diff", against=lambda base: source_of[base].answer, bos=True, seed=args.seed
)
print("\nThe indirect object's logit less the subject's, on other pairs of names:")
print(knockouts.table[["variant", "n", "value", "low", "high"]].round(2).to_string(index=False))

heads.save(args.out)
knockouts.save(args.out)
print(f"\nTables and figures are in {args.out}")
