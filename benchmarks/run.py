"""Time interp against what a researcher would use instead, both sides in one run, and check that they agree.

python benchmarks/run.py [--model NAME] [--device DEVICE]
"""

import argparse
import os

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from timing import HEADER, row, timed
from transformer_lens.patching import get_act_patch_resid_pre
from transformers import AutoModelForCausalLM

import interp
from interp.engine.kernels import linear
from interp.names import DEFAULT_MODEL
from interp.tasks.splits import held_out


def last_states(model, texts, states_of):
    """A peer used well: batches of prompts that are equally long, so none is padded, at its best batch size."""
    ids = model.tokenizer(texts).input_ids

    def run(chosen, size):
        found = {}
        for length in {len(ids[i]) for i in chosen}:
            alike = [i for i in chosen if len(ids[i]) == length]
            for batch in (alike[i : i + size] for i in range(0, len(alike), size)):
                states = states_of(torch.tensor([ids[i] for i in batch], device=model.cfg.device))
                found |= dict(zip(batch, torch.stack([s[:, -1] for s in states], dim=1).cpu(), strict=True))
        return torch.stack([found[i] for i in chosen], dim=1)

    sizes = (32, 128) if model.cfg.device == "cpu" else (250, 1000)
    best = min(sizes, key=lambda size: timed(lambda: run(range(min(len(ids), sizes[-1])), size))[1])
    return timed(lambda: run(range(len(ids)), best))


def relative(ours, theirs):
    """The last layer is left out, since Hugging Face's is normed."""
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1))[:-1].max())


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
            model, base, cache, lambda out: ((gaps(out) - start) / (end - start)).mean()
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


def share_of_peak(model, texts, seconds):
    """The runner's useful arithmetic, against the best rate of the model's largest matrix product alone."""
    weight = model.blocks[0].mlp.W_in.T
    x = torch.randn(2048, weight.shape[1], device=weight.device)
    fastest = min(timed(lambda: [linear(x, weight) for _ in range(10)][-1][0].cpu())[1] for _ in range(5))
    peak = 10 * 2 * len(x) * weight.numel() / fastest
    ids = model.tokenizer(texts).input_ids
    prefixes = len({tuple(row[: i + 1]) for row in ids for i in range(len(row))})
    rate = 2 * prefixes * sum(w.numel() for name, w in model.blocks.named_parameters() if "W_" in name) / seconds
    print(f"\n{sum(map(len, ids)):,} tokens are {prefixes:,} distinct prefixes. On those the runner does")
    print(f"{rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the {peak / 1e9:.0f} measured for a bare matrix product.")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device")
    options = parser.parse_args()
    model = interp.load_model(options.model, device=options.device)
    hf = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).base_model.to(model.cfg.device)
    names = ["blocks.0.hook_resid_pre", *(f"blocks.{i}.hook_resid_post" for i in range(model.cfg.n_layers))]

    def hugging_face(ids):
        return hf(ids, output_hidden_states=True, use_cache=False).hidden_states

    def run_with_cache(ids):
        cache = model.run_with_cache(ids, names_filter=names, stop_at_layer=model.cfg.n_layers)[1]
        return [cache[name] for name in names]

    problems = interp.sample_problems(1000)
    sums = [f"Calculate: {p} = " for p in problems]
    numbers = [interp.Prompt.marked(interp.CONTEXTS["Total Donation"], n).text for n in range(201)]
    interp.capture(model, sums[:50])  # warm up

    print(f"{options.model}, float32, {model.cfg.device}, {torch.get_num_threads()} threads\n")
    print(HEADER)
    for work, texts, peer, states_of, target in (
        ("201 numbers after a long context", numbers, "Hugging Face", hugging_face, 5),
        ("Last-token states, 1,000 sums", sums, "Hugging Face", hugging_face, 1.4),
        ("The same", sums, "`run_with_cache`", run_with_cache, 1.8),
    ):
        theirs = last_states(model, texts, states_of)
        acts, seconds = row(
            work,
            peer,
            target,
            lambda texts=texts: interp.capture(model, texts),
            theirs,
            lambda a, b: relative(a.values, b),
        )
    sweeps(model)
    probes(interp.Activations(acts.values, acts.layers, tuple(problems), acts.meta))
    share_of_peak(model, sums, seconds)


if __name__ == "__main__":
    main()
