"""Where does GPT-2 work out that a war ends after it begins? A sweep and a circuit search with a custom metric.

    python experiments/greater_than.py

The task and the metric are from Hanna et al., "How does GPT-2 compute greater-than?"
"""

import argparse
import itertools
import random

import pandas as pd

import interp
from interp import patching

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="openai-community/gpt2", help="one with a token for each of 00 to 99")
parser.add_argument(
    "--pairs", "--n", type=int, default=100, help="how many prompts, and as many to test the circuit on"
)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="results/greater-than", help="where the tables and figures go")
args = parser.parse_args()

TEMPLATE = "The {noun} lasted from the year 17{year:02} to the year 17"
NOUNS = ["war", "reign", "voyage", "siege", "dynasty", "rebellion", "expedition", "feud"]

model = interp.load_model(args.model)
spellings = [model.tokenizer.encode(f"{year:02}", add_special_tokens=False) for year in range(100)]
if any(len(spelling) > 1 for spelling in spellings):
    parser.error(f"{args.model} does not have a token for each of 00 to 99, which the metric needs.")
year_tokens = [token for (token,) in spellings]


# Any later year is right, so these prompts have no one answer.
def sentence(noun, year):
    return interp.Prompt.from_template(TEMPLATE, {"noun": noun, "year": year})


# So score them with a metric: the probability of the later years, minus the probability of the rest.
def later_minus_earlier(logits, prompt):
    start = int(prompt.part("year"))
    probability = logits[-1].softmax(-1)[year_tokens]
    return probability[start + 1 :].sum() - probability[: start + 1].sum()


# Keep the years that are a token of their own. A tokenizer may merge some with the century.
def stands_alone(year):
    return year_tokens[year] in interp.tokens(model, sentence("war", year)).id.tolist()


cases = list(itertools.product(NOUNS, filter(stands_alone, range(2, 99))))
random.Random(args.seed).shuffle(cases)
years = list(dict.fromkeys(year for _, year in cases))
held_out_years = set(years[::2])  # the circuit is tested on years that did not choose it
test_cases = [case for case in cases if case[1] in held_out_years][: args.pairs]
cases = [case for case in cases if case[1] not in held_out_years][: args.pairs]
prompts = [sentence(noun, year) for noun, year in cases]
from_1701 = [sentence(noun, 1) for noun, _ in cases]

# Check that the model does the task. The control feeds it another year, and still scores it by the real one.
variants = {"no edit": [], "year replaced by 01": patching.Replace(layers=0, at="year", source=from_1701)}
behaviour = patching.measure(model, prompts, variants, metric=later_minus_earlier, seed=args.seed)
print(behaviour.table[["variant", "n", "value", "low", "high"]].round(2).to_string(index=False))


# To locate the work, run the prompt with 01, and give one component at the last token its output for the real year.
def by_the_sources_year(logits, base, source):
    return later_minus_earlier(logits, source)


pairs = list(zip(from_1701, prompts, strict=True))
sweeps = [
    patching.sweep(model, pairs, site=site, at="last", metric=by_the_sources_year, seed=args.seed)
    for site in ("attn_out", "mlp_out")
]
table = pd.concat([sweep.table for sweep in sweeps], ignore_index=True)
print(f"\nThe share of the behaviour that one component restores, over {sweeps[0].meta['n']} pairs.")
print(f"Left out, since both years score alike: {sweeps[0].meta['left_out']}.")
for row in table.nlargest(6, "effect").itertuples():
    name = f"{row.site} of layer {row.layer} (block {row.layer - 1})"
    print(f"  {name:<32} {row.effect:.2f}  [{row.low:.2f}, {row.high:.2f}]")

# To find a circuit, rank every head and MLP at every position. Then keep the best, and patch the rest from 1701.
test = [(sentence(noun, 1), sentence(noun, year)) for noun, year in test_cases]
options = {"sizes": (5, 10, 20, 30, 50, 100), "draws": 1, "metric": by_the_sources_year, "seed": args.seed}
search = patching.find_circuit(model, pairs, test=test, **options)
circuit = patching.Circuit.from_result(search)
print(f"\n{search.findings[0]}")
for position in dict.fromkeys(node.position for node in circuit.nodes):
    nodes = sorted((node for node in circuit.nodes if node.position == position), key=lambda node: node.layer)
    names = [f"MLP {node.layer - 1}" if node.head is None else f"{node.layer - 1}.{node.head}" for node in nodes]
    print(f"  At {position}, with blocks counted from 0: {', '.join(names)}")

labels = {"effect": "effect (0 as 1701, 1 as the real year)"}
chart = interp.charts.Curves(y="effect", hue=["site"], limits=None, title="Patching at the last token", labels=labels)
interp.Result("components", table, sweeps[0].meta, charts=[chart]).save(args.out)
behaviour.save(args.out)
search.save(args.out)
circuit.save(f"{args.out}/circuit.json")
print(f"\nTables and figures are in {args.out}")
