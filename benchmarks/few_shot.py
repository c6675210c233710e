"""Time 40 sums after about 400 shared tokens: against one of them, and against Hugging Face with a prefix cache.

python benchmarks/few_shot.py [--model NAME] [--device DEVICE] [--dtype DTYPE]
"""

import os
from functools import partial

import torch
from peers import hugging_face, relative
from timing import HEADER, load, options_parser, row, timed

import interp

NEW_TOKENS = 8
BATCH_SIZES = 10, 40


def shots(model, n_tokens=400):
    text = ""
    for problem in interp.sample_problems(200, seed=1):
        if len(model.tokenizer(text).input_ids) >= n_tokens:
            break
        text += f"{problem} = {problem.answer}\n"
    return text


def after_the_prefix(hf, ids, size, work):
    """The prefix is run once. Its cache is widened to one batch, and cut back to the prefix after each."""
    shared = len(os.path.commonprefix(ids))  # noqa: RUF071
    ids = torch.tensor(ids, device=hf.device)
    cache = hf.base_model(ids[:1, :shared], use_cache=True).cache
    cache.batch_repeat_interleave(size)
    found = []
    for tails in ids[:, shared:].split(size):
        found.append(work(hf, tails, cache))
        cache.crop(shared - cache.get_seq_length())
    return torch.cat(found).cpu()


def their_states(hf, tails, cache):
    states = hf.base_model(tails, cache=cache, output_hidden_states=True).hidden_states
    return torch.stack([layer[:, -1] for layer in states], dim=1)


def their_tokens(hf, tails, cache):
    written = [tails]
    for _ in range(NEW_TOKENS):
        written.append(hf(written[-1], cache=cache, logits_to_keep=1).logits.argmax(-1))
    return torch.cat(written[1:], dim=1)


@torch.no_grad()
def main():
    options = options_parser(__doc__).parse_args()
    model, problems = load(options), interp.sample_problems(40, answer_digits=3)
    template = shots(model) + "{a}+{b} = "
    ids = model.tokenizer([problem.prompt(template).text for problem in problems]).input_ids
    prompts = [interp.Prompt.from_tokens(own) for own in ids]
    pairs = list(zip(problems, problems[1:] + problems[:1], strict=True))
    middle = model.cfg.n_layers // 2

    def capture(n=40):
        return interp.capture(model, prompts[:n]).values

    def generate(n=40):
        return interp.generate(model, prompts[:n], max_tokens=NEW_TOKENS)

    def sweep(n=40):
        layers = range(middle, middle + 4)
        return interp.patching.sweep(model, pairs[:n], at="last", layers=layers, min_gap=0, template=template)

    distinct = len({tuple(own[: i + 1]) for own in ids for i in range(len(own))})
    print(f"A prompt has {len(ids[0])} tokens, and all 40 have {distinct} distinct prefixes.\n")
    print("| Work | One (s) | Forty (s) | Ratio | Target |\n|---|--:|--:|--:|--:|")
    for name, work, target in (
        ("Capture", capture, "At most 3x"),
        (f"Decode {NEW_TOKENS} tokens", generate, ""),
        ("Sweep 4 layers at `last`, in pairs", sweep, ""),
    ):
        repeats = 1 if model.cfg.device == "cpu" else 3
        one, forty = timed(partial(work, 1), repeats)[1], timed(work, repeats)[1]
        print(f"| {name} | {one:.2f} | {forty:.2f} | {forty / one:.1f}x | {target} |", flush=True)

    def share_that_differ(ours, theirs):
        return sum(own != other[: len(own)] for own, other in zip(ours, theirs.tolist(), strict=True)) / len(ours)

    hf = hugging_face(options.model, model)
    print(f"\n{HEADER}")
    for name, ours, work, difference in (
        ("Capture 40 few-shot prompts", capture, their_states, lambda a, b: relative(a, b.transpose(0, 1).float())),
        (f"Decode {NEW_TOKENS} tokens after each", generate, their_tokens, share_that_differ),
    ):
        tries = [timed(partial(after_the_prefix, hf, ids, size, work), repeats) for size in BATCH_SIZES]
        row(name, "Hugging Face, prefix cache", 1, ours, min(tries, key=lambda one: one[1]), difference, repeats)


if __name__ == "__main__":
    main()
