"""Time interp against what a researcher would use instead, both sides in one run, and check that they agree.

python benchmarks/run.py [--model NAME] [--device DEVICE] [--dtype DTYPE] [--only PART ...]
"""

import os
from functools import partial

import numpy as np
import torch
from peers import hugging_face, hugging_face_states, last_states, relative
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from timing import HEADER, load, options_parser, row, timed
from transformer_lens.patching import get_act_patch_resid_pre

import interp
from interp.engine.fast.kernels import linear
from interp.tasks.splits import held_out

PARTS = "states", "run-with-cache", "sweep", "probes", "peak", "bfloat16"


def sweeps(model):
    pairs = [(interp.Problem(123 + i, 456), interp.Problem(761 + i, 132)) for i in range(4)]
    base, source = (model.to_tokens([f"Calculate: {p} = " for p in side]) for side in zip(*pairs, strict=True))
    gold = [[interp.tokens(model, p).query("part == 'answer'").id.iloc[0] for p in pair] for pair in pairs]

    def gaps(logits):
        return logits[:, -1].gather(1, torch.tensor(gold, device=logits.device)).diff()

    def theirs():
        logits, cache = model.run_with_cache(source, names_filter=lambda name: name.endswith("resid_pre"))
        start, end = gaps(model(base)), gaps(logits)
        return get_act_patch_resid_pre(
            model, base, cache, lambda out: ((gaps(out) - start) / (end - start)).mean().float()
        ).cpu()

    def ours():
        table = interp.patching.sweep(model, pairs, site="resid_pre", min_gap=0).table
        return table.sort_values("layer", kind="stable").effect.to_numpy().reshape(model.cfg.n_layers, -1)

    row(
        "Layer x position sweep, 4 pairs",
        "`get_act_patch_resid_pre`",
        6,
        ours,
        timed(theirs),
        lambda a, b: np.abs(a - b.numpy()).max(),
    )


def probes(acts):
    layers = acts.layers[1:]  # the last token's embedding is the same for every sum
    acts = interp.Activations(acts.values[1:], layers, acts.prompts, acts.meta)
    labels = {place: [p.carry(place) for p in acts.prompts] for place in ("ones", "tens", "hundreds")}

    def theirs(controls, values=acts.values):
        found = []
        for x in values.numpy():
            for y, test in splits:
                scaler = StandardScaler().fit(x[~test])
                train, held = scaler.transform(x[~test]), scaler.transform(x[test])
                targets = [y[~test], np.random.default_rng(0).permutation(y[~test])][: 1 + controls]
                scores = [LogisticRegression(max_iter=2000).fit(train, t).score(held, y[test]) for t in targets]
                found.append(scores[0])
        return np.reshape(found, (-1, 5)).mean(1)

    def with_threads(count, *args):
        with threadpool_limits(count):
            return timed(lambda: theirs(*args))

    groups = [p.operands for p in acts.prompts]
    splits = [(np.array(y), np.array(held_out(groups, y, 0.2, seed))) for y in labels.values() for seed in range(5)]
    best = min((1, os.cpu_count()), key=lambda count: with_threads(count, False, acts.values[:1])[1])
    for work, controls in ((f"Probes, 3 labels x 5 seeds, {len(layers)} layers", False), ("With controls", True)):

        def ours(controls=controls):
            return interp.fit_probes(acts, labels, controls=controls).table.accuracy

        row(work, "`LogisticRegression`", 10, ours, with_threads(best, controls), lambda a, b: np.abs(a - b).max())


def product_rate(weight):
    """The best FLOP/s of a bare product with this matrix."""
    x = torch.randn(2048 if weight.is_cpu else 16384, weight.shape[1]).to(weight)
    fastest = min(timed(lambda: [linear(x, weight)[0, 0] for _ in range(10)][-1].cpu())[1] for _ in range(5))
    return 10 * 2 * len(x) * weight.numel() / fastest


def share_of_peak(model, texts):
    """The runner's useful arithmetic, against the model's largest matrix product alone."""
    peak, seconds = product_rate(model.blocks[0].mlp.W_in.T), timed(lambda: interp.capture(model, texts))[1]
    ids = model.tokenizer(texts).input_ids
    prefixes = len({tuple(row[: i + 1]) for row in ids for i in range(len(row))})
    rate = 2 * prefixes * sum(w.numel() for name, w in model.blocks.named_parameters() if "W_" in name) / seconds
    print(f"\n{sum(map(len, ids)):,} tokens are {prefixes:,} distinct prefixes. On those the runner does")
    print(f"{rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the {peak / 1e9:.0f} of a bare product (target 70%).")


def in_bfloat16(model, options, texts):
    half = interp.load_model(options.model, device=options.device, dtype="bfloat16")
    interp.capture(half, texts[:2])
    (full_acts, full_seconds), (acts, seconds) = (timed(lambda m=m: interp.capture(m, texts)) for m in (model, half))
    limit = product_rate(half.blocks[0].mlp.W_in.T) / product_rate(model.blocks[0].mlp.W_in.T)
    print(f"\nBfloat16 is {full_seconds / seconds:.2f}x as fast as {options.dtype} (target 1.8x), and its bare")
    print(f"products {limit:.2f}x. The states differ by up to {relative(acts.values, full_acts.values):.0e}.")


@torch.no_grad()
def main():
    parser = options_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    model, problems = load(options), interp.sample_problems(1000)
    sums = [f"Calculate: {p} = " for p in problems]
    numbers = [interp.Prompt.marked(interp.CONTEXTS["Total Donation"], n).text for n in range(201)]
    names = ["blocks.0.hook_resid_pre", *(f"blocks.{i}.hook_resid_post" for i in range(model.cfg.n_layers))]

    def run_with_cache(ids):
        cache = model.run_with_cache(ids, names_filter=names, stop_at_layer=model.cfg.n_layers)[1]
        return [cache[name] for name in names]

    comparisons = []
    if "states" in options.only:
        states_of = hugging_face_states(hugging_face(options.model, model))
        comparisons.append(("201 numbers after a long context", numbers, "Hugging Face", states_of, 5))
        comparisons.append(("Last-token states, 1,000 sums", sums, "Hugging Face", states_of, 1.4))
    if "run-with-cache" in options.only:
        comparisons.append(("Last-token states, 1,000 sums", sums, "`run_with_cache`", run_with_cache, 1.8))
    print(HEADER)
    for work, texts, peer, states_of, target in comparisons:
        theirs = last_states(model, texts, states_of)
        row(work, peer, target, partial(interp.capture, model, texts), theirs, lambda a, b: relative(a.values, b))
    if "sweep" in options.only:
        sweeps(model)
    if "probes" in options.only:
        probes(interp.capture(model, problems))
    if "peak" in options.only:
        share_of_peak(model, sums)
    if "bfloat16" in options.only:
        in_bfloat16(model, options, sums[:200] if model.cfg.device == "cpu" else sums)


if __name__ == "__main__":
    main()
