"""Time interp on models other than the default: Granite, OLMo 2, and the default model as a Bridge.

python benchmarks/architectures.py [--device DEVICE] [--dtype DTYPE] [--only PART ...]
"""

from functools import partial

import numpy as np
import torch
from peers import hugging_face, hugging_face_states, last_states, relative
from timing import HEADER, options_parser, row, timed
from transformer_lens.model_bridge import TransformerBridge

import interp

GRANITE, OLMO = "ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct"
PARTS = "granite", "olmo", "bridge"

SUMS = [f"Calculate: {problem} = " for problem in interp.sample_problems(1000)]
PAIRS = [(interp.Problem(123 + 7 * i, 456 - 5 * i), interp.Problem(761 - 3 * i, 132 + 4 * i)) for i in range(32)]


def warmed_up(model):
    interp.capture(model, SUMS[:20])
    return model


def capture(name, model, hf):
    theirs = last_states(model, SUMS, hugging_face_states(hf))
    ours = partial(interp.capture, model, SUMS)
    row(f"{name}: last-token states, 1,000 sums", "Hugging Face", 1.6, ours, theirs, lambda a, b: relative(a.values, b))


def sweep_with_hooks(hf, base, source, gold, layers):
    """Patch the last position after each layer, with all the pairs in one batch and only that position unembedded."""

    def gaps(ids):
        return hf(ids, logits_to_keep=1, use_cache=False).logits[:, -1].gather(1, gold).diff().float()

    blocks, states = {layer: hf.model.layers[layer - 1] for layer in layers}, {}
    hooks = [
        block.register_forward_hook(lambda block, _, out: states.update({block: out[:, -1:]}))
        for block in blocks.values()
    ]
    end = gaps(source)
    for hook in hooks:
        hook.remove()
    start, effects = gaps(base), []
    for block in blocks.values():
        with block.register_forward_hook(lambda block, _, out: torch.cat([out[:, :-1], states[block]], dim=1)):
            effects.append(float(((gaps(base) - start) / (end - start)).mean()))
    return np.array(effects)


def sweep_at_last(name, model, hf):
    layers = range(4, model.cfg.n_layers + 1, 4)
    tables = [[interp.tokens(model, problem) for problem in side] for side in zip(*PAIRS, strict=True)]
    base, source = ([list(table.query("part != 'answer'").id) for table in side] for side in tables)
    gold = list(zip(*([table.query("part == 'answer'").id.iloc[0] for table in side] for side in tables), strict=True))
    base, source, gold = (torch.tensor(ids, device=hf.device) for ids in (base, source, gold))

    def ours():
        return interp.patching.sweep(model, PAIRS, layers=layers, at="last", min_gap=0).table.effect.to_numpy()

    theirs = timed(partial(sweep_with_hooks, hf, base, source, gold, layers), repeats=2)
    work = f"{name}: every fourth layer at `last`, 32 pairs"
    row(work, "Hugging Face with hooks", 4, ours, theirs, largest_difference, repeats=2)


def on_a_bridge(bridge, hooked):
    def sweep(model):
        return interp.patching.sweep(model, PAIRS[:4], min_gap=0).table.effect.to_numpy()

    def states(model):
        return interp.capture(model, SUMS).values

    with interp.configure(fast=False):
        plain = timed(partial(sweep, bridge))
    work = "A Bridge: layer x position sweep, 4 pairs"
    row(work, "Our plain path", 5, partial(sweep, bridge), plain, largest_difference)
    peer = "A `HookedTransformer`"
    row(work, peer, None, partial(sweep, bridge), timed(partial(sweep, hooked)), largest_difference)
    work = "A Bridge: last-token states, 1,000 sums"
    row(work, peer, None, partial(states, bridge), timed(partial(states, hooked)), relative)


def largest_difference(ours, theirs):
    return np.abs(ours - theirs).max()


@torch.no_grad()
def main():
    parser = options_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()

    def load(name):
        return warmed_up(interp.load_model(name, device=options.device, dtype=options.dtype))

    print(HEADER)
    if "granite" in options.only:
        model = load(GRANITE)
        hf = hugging_face(GRANITE, model)
        capture("Granite", model, hf)
        sweep_at_last("Granite", model, hf)
    if "olmo" in options.only:
        model = load(OLMO)
        hf = hugging_face(OLMO, model)
        capture("OLMo 2", model, hf)
    if "bridge" in options.only:
        model = load(options.model)
        bridge = TransformerBridge.boot_transformers(options.model, device=model.cfg.device, dtype=model.cfg.dtype)
        on_a_bridge(warmed_up(bridge), model)


if __name__ == "__main__":
    main()
