"""Reproduce Liu et al., "Do Large Language Models Perceive Orderly Number Concepts as Humans?"

    python experiments/number_line.py --model openai-community/gpt2 --model HuggingFaceTB/SmolLM2-360M-Instruct

`order_by_layer` is the paper's method from start to finish: copy this file and change it. After it, the
built-in studies draw every figure of the paper. The script takes every flag of `interp run`; see --help.
"""

import random
import sys

import pandas as pd

import interp
from interp.cli import main

STUDIES = ["orderliness", "number-line", "context", "next-token"]


def order_by_layer(model, settings):
    # A prompt for each item, 0 to 200 unless --items says otherwise. Brackets mark the tokens to read.
    items = settings.item_texts
    patterns = {"alone": "[%d]", "after a context": "The total comes to [%d]"}

    curves = []
    for condition, pattern in patterns.items():
        prompts = [interp.Prompt.marked(pattern, item) for item in items]

        # The residual stream at each item's last token, shaped (layer, item, d_model).
        acts = interp.capture(model, prompts, layers=settings.layers, cache=settings.cache, **settings.format)

        # At each layer: how often is an item's neighbour in the list also the nearest vector on that side?
        orderliness = interp.orderliness(acts)

        # The control takes the same vectors in a random order.
        random_order = random.Random(settings.seed).sample(range(len(items)), len(items))
        shuffled = interp.orderliness(acts, labels=random_order)

        columns = {"condition": condition, "layer": acts.layers, "orderliness": orderliness, "shuffled": shuffled}
        curves.append(pd.DataFrame(columns))

    # Items that share their first tokens lie together in any model. The null measures that much order.
    null = interp.orderliness_null([interp.tokens(model, item, bos=False).id for item in items], seed=settings.seed)

    table = pd.concat(curves, ignore_index=True).assign(tokens=null.mean)
    best = table.loc[table.orderliness.idxmax()]
    finding = (
        f"Orderliness is highest at layer {best.layer}, {best.condition}: {best.orderliness:.2f}, against "
        f"{best.shuffled:.2f} in a random order. Their tokens alone can give {null.mean:.2f}, give or take "
        f"{null.std:.2f}."
    )
    chart = interp.charts.Curves(
        y="orderliness", hue=["condition"], references=["shuffled", "tokens"], title="Order by layer"
    )
    return interp.Result("order_by_layer", table, charts=[chart], findings=[finding])


if __name__ == "__main__":
    main(["run", f"{__file__}:order_by_layer", *STUDIES, *sys.argv[1:]])
