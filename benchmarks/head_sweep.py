"""Time a sweep and path patching of GPT-2's heads against TransformerLens hooks, and check that they agree.

python benchmarks/head_sweep.py [--pairs N] [--device DEVICE]
"""

import argparse
import functools
import itertools
import random

import numpy as np
import torch
from timing import HEADER, row, timed

import interp

NAMES = ["Mary", "John", "Tom", "James", "Anna", "Paul", "Kate", "David"]


def sentence(first, second, subject):
    answer = first if subject == second else second
    return interp.Prompt(f"When {first} and {second} went to the store, {subject} gave a drink to", answer=f" {answer}")


def with_hooks(model, pairs, positions, tuned, to=None):
    """All pairs in one batch, and a run for each head. `tuned` skips the layers below it, and unembeds one token.

    With `to`, later heads are held. If it names heads, a second run gives them the queries that they got in the first.
    """
    base, source = (model.to_tokens([prompt.text for prompt in side]) for side in zip(*pairs, strict=True))
    answers = torch.tensor([[model.to_single_token(prompt.answer) for prompt in pair] for pair in pairs])

    def gaps(logits):
        return logits[:, -1].cpu().gather(1, answers).diff()

    def run(first, last, hooks):
        """The logit differences. A run that stops short of the last block is only for its hooks."""
        with model.hooks(hooks):
            if not tuned:
                return gaps(model(base))
            stream = model(in_base["resid_pre", first], start_at_layer=first, stop_at_layer=last + 1)
            return gaps(model.unembed(model.ln_final(stream[:, -1:]))) if last == blocks[-1] else None

    base_logits, in_base = model.run_with_cache(base, names_filter=lambda name: name.endswith(("resid_pre", "hook_z")))
    source_logits, in_source = model.run_with_cache(source, names_filter=lambda name: name.endswith("hook_z"))
    start, end, blocks = gaps(base_logits), gaps(source_logits), range(model.cfg.n_layers)
    receivers = [(layer - 1, head) for _, layer, head in to] if isinstance(to, list) else []
    effects, queries = [], {}
    for block, head in itertools.product(
        blocks[: max(receivers)[0]] if receivers else blocks, range(model.cfg.n_heads)
    ):
        hooks = [(f"blocks.{block}.attn.hook_z", writing(in_source, positions, head))]
        if to:
            hooks += [(f"blocks.{k}.attn.hook_z", lambda z, hook: in_base[hook.name]) for k in blocks[block + 1 :]]
        if receivers:
            names = {f"blocks.{k}.attn.hook_q": k for k, _ in receivers if k > block}
            run(
                block,
                max(receivers)[0],
                hooks + [(name, lambda q, hook: queries.update({hook.name: q})) for name in names],
            )
            hooks = [(f"blocks.{k}.attn.hook_q", writing(queries, positions, h)) for k, h in receivers if k > block]
            block = min(names.values())
        effects.append(float(((run(block, blocks[-1], hooks) - start) / (end - start)).mean()))
    return np.array(effects)


def writing(cache, positions, head):
    def hook(acts, hook):
        acts[:, positions, head] = cache[hook.name][:, positions, head]

    return hook


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--device")
    options = parser.parse_args()
    model = interp.load_model("openai-community/gpt2", device=options.device)
    names = random.Random(0).sample(list(itertools.permutations(NAMES, 2)), options.pairs)
    pairs = [(sentence(first, second, first), sentence(first, second, second)) for first, second in names]
    interp.logits(model, [base for base, _ in pairs])  # warm up

    print(f"GPT-2, {len(pairs)} pairs, float32, {model.cfg.device}, {torch.get_num_threads()} threads\n\n{HEADER}")
    name_movers = [("q", 10, 6), ("q", 10, 9), ("q", 11, 0)]
    for work, at, to in (
        ("Sweep of 144 heads at `last`", "last", None),
        ("Sweep of 144 heads at `all`", "all", None),
        ("Paths from 144 heads to the logits", "last", "logits"),
        ("Paths from 120 heads to three heads' queries", "last", name_movers),
    ):

        def ours(at=at, to=to):
            if to:
                return interp.patching.path_patch(model, pairs, to=to, at=at).table.effect.to_numpy()
            return interp.patching.sweep(model, pairs, site="z", at=at).table.effect.to_numpy()

        for peer, tuned, target in (("Plain hooks", False, 5), ("Tuned hooks", True, None)):
            theirs = timed(functools.partial(with_hooks, model, pairs, -1 if at == "last" else slice(None), tuned, to))
            row(work, peer, target, ours, theirs, lambda a, b: np.abs(a - b).max())


if __name__ == "__main__":
    main()
