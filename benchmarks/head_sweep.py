"""Time a sweep of GPT-2's heads on indirect-object prompts against TransformerLens hooks, and check that they agree.

python benchmarks/head_sweep.py [--pairs N] [--device DEVICE]
"""

import argparse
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


def with_hooks(model, pairs, positions, tuned):
    """All pairs in one batch, and a run for each head. `tuned` skips the layers below it, and unembeds one token."""
    base, source = (model.to_tokens([prompt.text for prompt in side]) for side in zip(*pairs, strict=True))
    answers = torch.tensor([[model.to_single_token(prompt.answer) for prompt in pair] for pair in pairs])

    def gaps(logits):
        return logits[:, -1].cpu().gather(1, answers).diff()

    base_logits, streams = model.run_with_cache(base, names_filter=lambda name: name.endswith("resid_pre"))
    source_logits, outputs = model.run_with_cache(source, names_filter=lambda name: name.endswith("hook_z"))
    start, end = gaps(base_logits), gaps(source_logits)
    effects = []
    for block, head in itertools.product(range(model.cfg.n_layers), range(model.cfg.n_heads)):

        def patch(z, hook, head=head):
            z[:, positions, head] = outputs[hook.name][:, positions, head]

        with model.hooks([(f"blocks.{block}.attn.hook_z", patch)]):
            if tuned:
                stream = model(streams["resid_pre", block], start_at_layer=block, stop_at_layer=model.cfg.n_layers)
                logits = model.unembed(model.ln_final(stream[:, -1:]))
            else:
                logits = model(base)
        effects.append(float(((gaps(logits) - start) / (end - start)).mean()))
    return np.array(effects)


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

    print(f"GPT-2, float32, {model.cfg.device}, {torch.get_num_threads()} threads\n\n{HEADER}")
    for at, positions in (("last", -1), ("all", slice(None))):

        def ours(at=at):
            return interp.patching.sweep(model, pairs, site="z", at=at).table.effect.to_numpy()

        for peer, tuned, target in (("Plain hooks", False, 5), ("Tuned hooks", True, None)):
            theirs = timed(lambda positions=positions, tuned=tuned: with_hooks(model, pairs, positions, tuned))
            row(
                f"144 heads at `{at}`, {len(pairs)} pairs", peer, target, ours, theirs, lambda a, b: np.abs(a - b).max()
            )


if __name__ == "__main__":
    main()
