"""Which of GPT-2's heads pick the indirect object? The task is from Wang et al., "Interpretability in the Wild".

    python experiments/ioi.py

The script sweeps every head at the last token, and knocks out the strongest on other prompts. Then it repeats the
paper's path patching: which heads reach the logits, and which reach the name movers' queries.
"""

import argparse
import random

import interp
from interp import patching

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
parser.add_argument("--pairs", "--n", type=int, default=64, help="pairs to sweep, and as many prompts to test on")
parser.add_argument("--path-pairs", type=int, default=100, help="pairs for path patching")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="results/ioi", help="where the tables and figures go")
args = parser.parse_args()

# The data is Wang et al.'s, from their Easy-Transformer repository (MIT licence), and like them we add no BOS token.
# The sizes of the effects depend on both.
NAMES = """
Michael Christopher Jessica Matthew Ashley Jennifer Joshua Amanda Daniel David James Robert John Joseph Andrew Ryan
Brandon Jason Justin Sarah William Jonathan Stephanie Brian Nicole Nicholas Anthony Heather Eric Elizabeth Adam
Megan Melissa Kevin Steven Thomas Timothy Christina Kyle Rachel Laura Lauren Amber Brittany Danielle Richard
Kimberly Jeffrey Amy Crystal Michelle Tiffany Jeremy Benjamin Mark Emily Aaron Charles Rebecca Jacob Stephen Patrick
Sean Erin Jamie Kelly Samantha Nathan Sara Dustin Paul Angela Tyler Scott Katherine Andrea Gregory Erica Mary Travis
Lisa Kenneth Bryan Lindsey Kristen Jose Alexander Jesse Katie Lindsay Shannon Vanessa Courtney Christine Alicia Cody
Allison Bradley Samuel
""".split()  # noqa: SIM905
PLACES = ["store", "garden", "restaurant", "school", "hospital", "office", "house", "station"]
THINGS = ["ring", "kiss", "bone", "basketball", "computer", "necklace", "drink", "snack"]
TEMPLATES = [
    "Then, {first} and {second} went to the {place}. {subject} gave a {thing} to",
    "Then, {first} and {second} had a lot of fun at the {place}. {subject} gave a {thing} to",
    "Then, {first} and {second} were working at the {place}. {subject} decided to give a {thing} to",
    "Then, {first} and {second} were thinking about going to the {place}. {subject} wanted to give a {thing} to",
    "Then, {first} and {second} had a long argument, and afterwards {subject} said to",
    "After {first} and {second} went to the {place}, {subject} gave a {thing} to",
    "When {first} and {second} got a {thing} at the {place}, {subject} decided to give it to",
]

model = interp.load_model(args.model)
rng = random.Random(args.seed)


# Prompts about the same two people stay on one side of a split.
def sentence(scene, first, second, subject, answer):
    template, place, thing = scene
    values = {"first": first, "second": second, "subject": subject, "place": place, "thing": thing}
    return interp.Prompt.from_template(template, values, answer=f" {answer}", group={first, second})


# The answer is whichever name is not repeated. Each base gets two sources. One repeats the other name, so its answer
# is the base's subject. The paper's has three other names, and its `answer` only says which logit to subtract.
source_of, unrelated_to = {}, {}
for _ in range(3 * max(args.pairs, args.path_pairs)):
    scene = rng.choice(TEMPLATES), rng.choice(PLACES), rng.choice(THINGS)
    subject, indirect_object, *strangers = rng.sample(NAMES, 5)
    names = rng.sample([subject, indirect_object], 2)
    base = sentence(scene, *names, subject, answer=indirect_object)
    source_of[base] = sentence(scene, *names, indirect_object, answer=subject)
    unrelated_to[base] = sentence(scene, *strangers, answer=subject)
train, test = interp.split_prompts(list(source_of), test_share=0.5, seed=args.seed)

# Patch one head's output at the last token. An effect of 1 would turn the base's answer into the source's.
# Later heads recompute, so this is a head's total effect, and not the direct one that the paper plots.
pairs = [(base, source_of[base]) for base in train[: args.pairs]]
heads = patching.sweep(model, pairs, site="z", at="last", bos=False, seed=args.seed)
ranked = heads.table.sort_values("effect", ascending=False)
print("The strongest heads by total effect. In brackets, block.head as the circuit papers count:")
for row in [*ranked.head(5).itertuples(), *ranked.tail(2).itertuples()]:
    name = f"layer {row.layer:2}, head {row.head:2} ({row.layer - 1}.{row.head})"
    print(f"  {name:<26} {row.effect:+.2f}  [{row.low:+.2f}, {row.high:+.2f}]")


# Knock out the chosen heads by giving them their output from the source. This is tested on held-out names.
def knockout(chosen):
    return [
        patching.Replace(site="z", layers=row.layer, heads=[row.head], at="last", source=source_of)
        for row in chosen.itertuples()
    ]


# The control knocks out the same number of other heads, from the same layers.
top, rest = ranked.head(3), ranked.iloc[3:]
others = rest[rest.layer.isin(top.layer)].sample(3, random_state=args.seed)
variants = {"no edit": [], "top 3 heads": knockout(top), "3 others in their layers": knockout(others)}
options = {"metric": "logit-diff", "against": lambda base: source_of[base].answer, "bos": False, "seed": args.seed}
knockouts = patching.measure(model, test[: args.pairs], variants, **options)
print("\nThe indirect object's logit less the subject's, on other pairs of names:")
print(knockouts.table[["variant", "n", "value", "low", "high"]].round(2).to_string(index=False))


# The paper reports the change in the mean logit difference, as a share of it, so no pair is left out for its gap.
def paths(name, title, to):
    unrelated = [(base, unrelated_to[base]) for base in train[: args.path_pairs]]
    result = patching.path_patch(model, unrelated, to=to, at="last", min_gap=0, bos=False, seed=args.seed)
    table = result.table.assign(relative=result.table.change / result.meta["base"])
    print(f"\nPaths to {title}, by the relative change in the logit difference:")
    for row in table.sort_values("relative", key=abs, ascending=False).head(6).itertuples():
        print(f"  {row.name:<26} {row.relative:+.2f}")
    labels = {"relative": "relative change in the logit difference"}
    chart = interp.charts.Heatmap(y="head", value="relative", title=f"Paths to {title}", labels=labels)
    return interp.Result(name, table, result.meta, charts=[chart])


# The name movers are the heads whose patch lowers the logit difference most.
to_logits = paths("to-logits", "the logits", "logits")
name_movers = to_logits.table.nsmallest(3, "relative")
queries = [("q", row.layer, row.head) for row in name_movers.itertuples()]
to_queries = paths("to-queries", "the three name movers' queries", queries)

for result in (heads, knockouts, to_logits, to_queries):
    result.save(args.out)
print(f"\nTables and figures are in {args.out}")
