"""Teach the small adder to carry by fine-tuning, and find where the skill went.

    python experiments/learn_to_carry.py

The first checkpoint has seen only sums with no carry. The second goes on from it, on all sums. With `--only-layer`,
fine-tuning may change only that layer, so the right answer is known.
"""

import argparse
from pathlib import Path

import pandas as pd
import transformers
from train_adder import TEMPLATE, new_adder, train, training_sums

import interp
from interp import patching

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=1000, help="of each stage of training")
parser.add_argument("--only-layer", type=int, choices=[1, 2, 3], help="the one layer to fine-tune")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default="results/learn-to-carry", help="for checkpoints and results; replaced")
args = parser.parse_args()
transformers.logging.disable_progress_bar()


def carries(a, b):
    return a % 10 + b % 10 >= 10 or a % 100 + b % 100 >= 100


held_out = interp.sample_problems(400, answer_digits=3, seed=args.seed)
sums, adder = training_sums(held_out), new_adder(args.seed)
train(adder, [pair for pair in sums if not carries(*pair)], {args.steps: args.out / "before"})
if args.only_layer:
    adder.requires_grad_(False).model.layers[args.only_layer - 1].requires_grad_(True)
train(adder, sums, {args.steps: args.out / "after"})

before, after = interp.load_model(args.out / "before"), interp.load_model(args.out / "after")
with_carry = [problem for problem in held_out if carries(*problem.operands)]
without = [problem for problem in held_out if not carries(*problem.operands)]
for name, model in {"before": before, "after": after}.items():
    for kind, problems in {"with no carry": without, "with a carry": with_carry}.items():
        right = sum(interp.solves(model, problems, template=TEMPLATE))
        print(f"{name.capitalize()} fine-tuning, {right} of {len(problems)} unseen sums {kind} are right.")

results = [
    patching.compare_models(before, after, with_carry, site=site, template=TEMPLATE, seed=args.seed)
    for site in ("resid_post", "attn_out", "mlp_out")
]
table = pd.concat([result.table for result in results], ignore_index=True)
chart = interp.charts.Curves(
    y="effect",
    panels=["site"],
    references=["matched", "other_prompt"],
    limits=None,
    title="Patching the adder that cannot carry from the one that can",
    labels=results[0].charts[0].labels,
    of_model=False,
)
path = interp.Result("learn-to-carry", table, results[0].meta, charts=[chart]).save(args.out)
shown = ["site", "layer", "effect", "low", "high", "matched", "other_prompt", "switched", "matched_switched"]
print(table[shown].round(2).to_string(index=False))
print(f"Saved: {path}")
