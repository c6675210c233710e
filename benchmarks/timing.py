"""Timing both sides of a comparison, as a row of a Markdown table."""

import argparse
import time

import torch

import interp
from interp.core.names import DEFAULT_MODEL

HEADER = """| Work | Against | Theirs (s) | Ours (s) | Ratio | Without oneDNN | Target | Largest difference |
|---|---|--:|--:|--:|--:|--:|--:|"""


def options_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32")
    return parser


def load(options):
    """The model, warmed up."""
    model = interp.load_model(options.model, device=options.device, dtype=options.dtype)
    interp.capture(model, interp.sample_problems(20))
    print(f"{options.model}, {options.dtype}, {model.cfg.device}, {torch.get_num_threads()} threads\n")
    return model


def timed(work, repeats=1):
    """The result and the shortest time. Every piece of work ends on the CPU, so a GPU is waited for."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def row(work, peer, target, ours, theirs, difference, repeats=1):
    expected, their_seconds = theirs
    found, seconds = timed(ours, repeats)
    with interp.configure(onednn=False):
        _, stock_seconds = timed(ours, repeats)
    ratios = (
        f"{their_seconds / seconds:.1f}x | {their_seconds / stock_seconds:.1f}x | {f'{target}x' if target else 'None'}"
    )
    print(
        f"| {work} | {peer} | {their_seconds:.2f} | {seconds:.2f} | {ratios} | {difference(found, expected):.0e} |",
        flush=True,
    )
    return found, seconds
